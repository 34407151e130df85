"""`framefeed show`: a contact sheet of an episode or of a sample's window, with a row for each camera."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from framefeed.arguments import IntArray, checked_indices
from framefeed.codecs.stream import nearest_unsorted
from framefeed.errors import BadValueError, printable
from framefeed.inspection.inspector import Inspector, spread
from framefeed.inspection.report import Progress
from framefeed.inspection.tracks import EpisodeTracks, Track
from framefeed.pixels.augmented import with_augment
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.draws import Draws
from framefeed.pixels.picture import MAX_PIXELS, UPRIGHT
from framefeed.pixels.presets import Preset
from framefeed.samples.indices import BatchIndices
from framefeed.samples.samples import window_rows
from framefeed.tools.mixtures import MixtureInspector, MixtureSource
from framefeed.tools.output import encoded, refuse_existing, refuse_inside, write_file

PADDING_COLOUR = (255, 92, 72)
_PAPER, _INK, _FAINT_INK = (24, 26, 31), (236, 238, 242), (160, 166, 178)
_GAP, _LINE = 8, 22
# Sensors give 0 where they have no reading, and lerobot's depth video makes that 10 mm.
_NO_READING_MM = 10
_GRID_COLUMNS = 4


class Tile(NamedTuple):
    image: Image.Image
    caption: str
    is_padding: bool


def tile(picture: NDArray[Any] | None, width: int, caption: str, is_padding: bool = False) -> Tile:
    """Depth is shaded from white to black between percentiles, so that a few outliers do not flatten it."""
    if picture is None:
        blank = Image.new("RGB", (width, width // 2), _PAPER)
        ImageDraw.Draw(blank).text((0, _GAP), "cannot be decoded", PADDING_COLOUR, ImageFont.load_default(13))
        return Tile(blank, caption, is_padding)
    if picture.ndim == 2:
        measured = picture > _NO_READING_MM
        near, far = map(int, np.percentile(picture[measured], (2, 98))) if measured.any() else (0, 0)
        shade = 1 - (picture.astype(np.float32) - near) / max(1, far - near)
        picture = (shade.clip(0, 1) * measured * 255).astype(np.uint8)
        caption += f"  {near}-{far} mm"
    scale = min(width / picture.shape[1], 2 * width / picture.shape[0])
    size = max(1, round(picture.shape[1] * scale)), max(1, round(picture.shape[0] * scale))
    return Tile(Image.fromarray(picture).convert("RGB").resize(size), caption, is_padding)


def _check_sheet_size(tiles: int, width: int) -> None:
    if tiles * width * width > MAX_PIXELS:
        raise BadValueError(
            f"{tiles} pictures at --width {width} are past the limit of {MAX_PIXELS} pixels for a sheet. "
            "Show fewer, or smaller."
        )


def _draw_sheet(
    titles: list[str], cameras: dict[str, list[Tile]], width: int, columns: int | None = None
) -> Image.Image:
    """After `columns` tiles, a camera goes on in another row."""
    columns = columns or max(map(len, cameras.values()))
    rows = [
        ("" if begin else camera, tiles[begin : begin + columns])
        for camera, tiles in cameras.items()
        for begin in range(0, len(tiles), columns)
    ]
    heights = [max(each.image.height for each in tiles) for _, tiles in rows]
    sheet_width = max(640, _GAP + columns * (width + _GAP))
    sheet_height = _GAP + _LINE * (len(titles) + len(rows)) + (_GAP + _LINE) * len(cameras) + sum(heights)
    sheet = Image.new("RGB", (sheet_width, sheet_height), _PAPER)
    draw = ImageDraw.Draw(sheet)
    large, small = ImageFont.load_default(15), ImageFont.load_default(13)

    def write(x: int, y: int, text: str, font: Any, colour: tuple[int, int, int], room: int) -> None:
        text = printable(text[:1000])
        while len(text) > 3 and draw.textlength(text, font) > room:
            text = text[: min(len(text) - 4, len(text) * 19 // 20)] + "..."
        draw.text((x, y), text, colour, font)

    for line, title in enumerate(titles):
        write(_GAP, _GAP + line * _LINE, title, large, _FAINT_INK if line else _INK, sheet_width - 2 * _GAP)
    top = _GAP + _LINE * len(titles)
    for (camera, tiles), height in zip(rows, heights):
        if camera:
            write(_GAP, top + _GAP, camera, large, _INK, sheet_width - 2 * _GAP)
            top += _GAP + _LINE
        for column, (image, caption, is_padding) in enumerate(tiles):
            left = _GAP + column * (width + _GAP)
            sheet.paste(image, (left, top))
            if is_padding:
                draw.rectangle(
                    (left, top, left + image.width - 1, top + image.height - 1), None, PADDING_COLOUR, 3
                )
                draw.rectangle((left, top, left + 62, top + 19), PADDING_COLOUR)
                write(left + 6, top + 2, "padding", small, _PAPER, width)
            write(left, top + height + 3, caption, small, _FAINT_INK, width)
        top += height + _LINE
    return sheet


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
    _check_sheet_size(len(tracks) * (count + bool(preset) if steps is None else len(steps)), width)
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
    sheet = _draw_sheet(titles, tiles, width, _GRID_COLUMNS if preset else None)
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
