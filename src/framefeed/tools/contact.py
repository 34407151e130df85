"""The frames of a contact sheet: of an episode, or of a sample's window."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices
from framefeed.codecs.stream import nearest
from framefeed.pixels.augmented import with_augment
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.draws import Draws
from framefeed.pixels.picture import UPRIGHT
from framefeed.pixels.presets import Preset
from framefeed.samples.indices import BatchIndices
from framefeed.samples.windows import window_rows
from framefeed.tools.output import encoded, refuse_existing, write_file
from framefeed.tools.progress import Progress
from framefeed.tools.reels import Reel
from framefeed.tools.sheet import Tile, check_sheet_size, draw_sheet, tile
from framefeed.tools.subject import Scene, Subject

_GRID_COLUMNS = 4


def write_sheet(
    subject: Subject,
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
    subject.check_output(output)
    refuse_existing(output, overwrite)
    subject.require_cameras()
    scenes = subject.scenes(episode, sample)
    reels = [(scene, reel) for scene in scenes for reel in scene.reels]
    check_sheet_size(len(reels) * (count + bool(preset) if steps is None else len(steps)), width)
    tiles: dict[str, list[Tile]] = {}
    shown = {}
    with progress("Drawing", len(reels)) as advance:
        for scene, reel in reels:
            frame = _chosen_frame(subject, scene, preset is not None)
            indices, is_padding = _columns(reel, scene.reels[0], count, frame, [0] if preset else steps)
            tiles[reel.camera] = []
            for column, index in enumerate(indices):
                caption = f"frame {index}  {(int(reel.times_ns[index]) - scene.start_ns) / 1e9:.3f} s"
                caption = f"[{steps[column]:+}]  {caption}" if steps else caption
                picture = dict(reel.at_indices([index]))[index] if reel.has(index) else None
                tiles[reel.camera].append(tile(picture, width, caption, is_padding[column]))
            if preset and picture is not None and picture.ndim == 3:
                drawn = _under_draws(subject, reel.camera, picture, preset, count)
                tiles[reel.camera] += [tile(each, width, f"draw {n}") for n, each in enumerate(drawn, 1)]
                indices, is_padding = indices * (count + 1), is_padding * (count + 1)
            shown[reel.camera] = {"indices": indices, "is_padding": is_padding}
            advance(1)
    titles = [subject.name if sample is None else f"{subject.name}, sample {sample}"]
    titles += [title for scene in scenes for title in scene.titles]
    write_file(
        output, encoded(draw_sheet(titles, tiles, width, _GRID_COLUMNS if preset else None), "PNG"), overwrite
    )
    episode = scenes[0].episode if len({scene.episode for scene in scenes}) == 1 else None
    return {"output": str(output), "episode": episode, "cameras": shown}


def _chosen_frame(subject: Subject, scene: Scene, needs_one: bool) -> int | None:
    length = len(scene.reels[0].times_ns)
    if scene.frame is None:
        return length // 2 if needs_one else None
    return int(checked_indices([scene.frame], length, subject.name, "frame")[0])


def _under_draws(subject: Subject, camera: str, picture: NDArray[Any], preset: Preset, count: int) -> Any:
    """The picture, which has its channels last, as `count` samples would show it."""
    pixels, draws = PixelFormat(size=preset.image_size, letterbox=preset.letterbox, channels_last=True), None
    if augment := preset.of_camera(camera):
        pixels = with_augment(pixels, augment, (picture.shape[0], picture.shape[1]))
        draws = Draws(augment, camera, BatchIndices(np.arange(count)).keys(), 1)
    output = subject.engine.output(pixels, count, draws)
    output.put(np.ascontiguousarray(picture.transpose(2, 0, 1)), UPRIGHT, list(range(count)))
    return output.take(0)


def _columns(
    reel: Reel, leader: Reel, count: int, sample: int | None, steps: list[int] | None
) -> tuple[list[int], list[bool]]:
    """The frames to show, and which are padding. A recording's cameras follow the first one's times."""
    last = len(leader.times_ns) - 1
    indices: IntArray
    if sample is None:
        indices = np.unique(np.linspace(0, last, count).round().astype(np.int64))
        is_padding = np.zeros(len(indices), bool)
    else:
        held, clamped = window_rows(np.array([sample]), np.array(steps), np.array([0]), np.array([last + 1]))
        indices, is_padding = held[0], clamped[0]
    if not np.array_equal(reel.times_ns, leader.times_ns):
        order = reel.times_ns.argsort(kind="stable")
        indices = order[nearest(reel.times_ns[order], leader.times_ns[indices])]
    return indices.tolist(), is_padding.tolist()
