"""`framefeed show`: the frames of a contact sheet, of an episode, or of a sample's window."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices
from framefeed.codecs.stream import nearest_unsorted
from framefeed.inspection.inspector import Inspector, spread
from framefeed.inspection.report import Progress
from framefeed.inspection.tracks import EpisodeTracks, Track
from framefeed.pixels.augmented import with_augment
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.draws import Draws
from framefeed.pixels.picture import UPRIGHT
from framefeed.pixels.presets import Preset
from framefeed.samples.indices import BatchIndices
from framefeed.samples.samples import window_rows
from framefeed.tools.mixtures import MixtureInspector, MixtureSource
from framefeed.tools.output import encoded, refuse_existing, refuse_inside, write_file
from framefeed.tools.sheet import Tile, check_sheet_size, draw_sheet, tile

_GRID_COLUMNS = 4


def write_sheet(
    inspector: Inspector,
    output: Path,
    *,
    episode: int | None,
    count: int,
    sample: int | None,
    steps: list[int] | None,
    preset: Preset | None,
    width: int,
    overwrite: bool,
    progress: Progress,
) -> dict[str, Any]:
    """Draw `count` frames of an episode, `steps` from a sample, or `count` draws of a preset on one frame.

    Gives what each camera shows.
    """
    refuse_inside(output, inspector.locations)
    refuse_existing(output, overwrite)
    inspector.require_cameras()
    episodes, asked_frame = _chosen_episodes(inspector, episode, sample)
    tracks = [(each, track) for each in episodes for track in each.tracks]
    check_sheet_size(len(tracks) * (count + bool(preset) if steps is None else len(steps)), width)
    tiles: dict[str, list[Tile]] = {}
    shown = {}
    with progress("Drawing", len(tracks)) as advance:
        for each, track in tracks:
            frame = _chosen_frame(inspector, each.tracks[0], asked_frame, preset is not None)
            indices, is_padding = _columns(track, each.tracks[0], count, frame, [0] if preset else steps)
            tiles[track.camera] = []
            for column, index in enumerate(indices):
                time_s = (int(track.times_ns[index]) - each.start_ns) / 1e9
                caption = f"frame {index}" + f"  {time_s:.3f} s" * each.has_times
                caption = f"[{steps[column]:+}]  {caption}" if steps else caption
                picture = dict(track.read([index]))[index] if track.is_decodable(index) else None
                tiles[track.camera].append(tile(picture, width, caption, is_padding[column]))
            if preset and picture is not None and picture.ndim == 3:
                drawn = _under_draws(inspector, track.camera, picture, preset, count)
                tiles[track.camera] += [tile(draw, width, f"draw {n}") for n, draw in enumerate(drawn, 1)]
                indices, is_padding = indices * (count + 1), is_padding * (count + 1)
            shown[track.camera] = {"indices": indices, "is_padding": is_padding}
            advance(1)
    titles = [inspector.name if sample is None else f"{inspector.name}, sample {sample}"]
    titles += [each.title for each in episodes if each.title]
    titles += [inspector.assumed] if inspector.assumed else []
    sheet = draw_sheet(titles, tiles, width, _GRID_COLUMNS if preset else None)
    write_file(output, encoded(sheet, "PNG"), overwrite)
    episode = episodes[0].number if len({each.number for each in episodes}) == 1 else None
    return {"output": str(output), "episode": episode, "cameras": shown}


def _chosen_episodes(
    inspector: Inspector, episode: int | None, sample: int | None
) -> tuple[list[EpisodeTracks], int | None]:
    """The episodes to show, and the sample's frame in them. With an episode, `sample` counts within it."""
    sources = inspector.sources if isinstance(inspector, MixtureInspector) else []
    if sample is not None and episode is None:
        if isinstance(inspector, MixtureInspector):
            source, sample = inspector.source_of_sample(sample)
            sources, inspector = [source], source.inspector()
            inspector.require_cameras()
        episode, sample = inspector.locate_sample(sample)
    labelled = [_labelled(each, episode) for each in sources if each.cameras]
    return labelled or [inspector.episode(episode)], sample


def _labelled(source: MixtureSource, number: int | None) -> EpisodeTracks:
    """An episode of a mixture's source, with the source's number before its title and its cameras."""
    episode = source.inspector().episode(number)
    tracks = [
        replace(each, camera=f"{source.number}: {source.cameras[each.camera]}") for each in episode.tracks
    ]
    title = f"{source.number}: {source.name.rpartition('/')[2]}, {episode.title}"
    return EpisodeTracks(tracks, episode.number, title, episode.start_ns, episode.has_times)


def _chosen_frame(inspector: Inspector, track: Track, asked: int | None, needs_one: bool) -> int | None:
    if asked is None:
        return len(track.times_ns) // 2 if needs_one else None
    return int(checked_indices([asked], len(track.times_ns), inspector.name, "frame")[0])


def _under_draws(inspector: Inspector, camera: str, picture: NDArray[Any], preset: Preset, count: int) -> Any:
    """The picture, which has its channels last, augmented as `count` samples would show it."""
    pixels, draws = PixelFormat(size=preset.image_size, letterbox=preset.letterbox, channels_last=True), None
    if augment := preset.of_camera(camera):
        pixels = with_augment(pixels, augment, (picture.shape[0], picture.shape[1]))
        draws = Draws(augment, camera, BatchIndices(np.arange(count)).keys(), 1)
    output = inspector.engine.output(pixels, count, draws)
    output.put(np.ascontiguousarray(picture.transpose(2, 0, 1)), UPRIGHT, list(range(count)))
    return output.take(0)


def _columns(
    track: Track, first_track: Track, count: int, sample: int | None, steps: list[int] | None
) -> tuple[list[int], list[bool]]:
    """The frames to show, and which are padding. A recording's cameras follow the first one's times."""
    last = len(first_track.times_ns) - 1
    indices: IntArray
    if sample is None:
        indices = spread(last + 1, count)
        is_padding = np.zeros(len(indices), bool)
    else:
        held, clamped = window_rows(np.array([sample]), np.array(steps), np.array([0]), np.array([last + 1]))
        indices, is_padding = held[0], clamped[0]
    if not np.array_equal(track.times_ns, first_track.times_ns):
        indices = nearest_unsorted(track.times_ns, first_track.times_ns[indices])
    return indices.tolist(), is_padding.tolist()
