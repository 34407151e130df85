"""`framefeed show`: a contact sheet."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from framefeed.arguments import IntArray, checked_indices
from framefeed.cli import options
from framefeed.cli.reels import Reel, encoded, episode_number, open_reels, refuse_existing, write_file
from framefeed.cli.sheet import Tile, check_sheet_size, draw_sheet, tile
from framefeed.cli.subject import Subject
from framefeed.cli.terminal import print_json, progress, say
from framefeed.engine.index import nearest
from framefeed.errors import BadValueError, counted
from framefeed.loading.windows import window_rows

MAX_COLUMNS = 256


def show(
    source: options.SourceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The PNG to write.")] = Path("sheet.png"),
    episode: Annotated[int | None, typer.Option(help="A dataset's episode. Default: the first.")] = None,
    count: Annotated[int, typer.Option(min=1, max=MAX_COLUMNS, help="Frames, spread evenly.")] = 6,
    sample: Annotated[
        int | None, typer.Option(help="Show this sample's window. With --episode, counted within it.")
    ] = None,
    window: Annotated[
        str | None, typer.Option(metavar="STEPS", help="Frames from the sample. Default: -2,-1,0,1,2.")
    ] = None,
    width: Annotated[int, typer.Option(min=64, max=4096, help="Of each picture, in pixels.")] = 256,
    camera: options.Cameras = None,
    tolerance_s: options.Tolerance = 1e-4,
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Draw a contact sheet of an episode or a sample. Cameras go down, time across, and padding is marked."""
    if window is not None and sample is None:
        raise BadValueError("--window counts from a sample. Pass --sample too.")
    if output.suffix.lower() != ".png":
        raise BadValueError(f"The sheet is a PNG, so --output must end in .png, unlike {output}.")
    steps = None if sample is None else options.parse_numbers("--window", window or "-2:3", MAX_COLUMNS)
    subject = Subject(source, camera, storage_option, revision, tolerance_s=tolerance_s)
    subject.check_output(output)
    refuse_existing(output, overwrite)
    check_sheet_size(len(subject.cameras) * (count if steps is None else len(steps)), width)
    title = subject.name if sample is None else f"{subject.name}, sample {sample}"
    if subject.kind == "dataset" and sample is not None and episode is None:
        episode, sample = _place_of_sample(subject, sample)
    reels = open_reels(subject, episode)
    if sample is not None:
        sample = int(checked_indices([sample], len(reels[0].times_ns), subject.name, "frame")[0])
    start_ns = min(int(reel.times_ns.min()) for reel in reels) if subject.kind == "recording" else 0
    tiles: dict[str, list[Tile]] = {}
    shown = {}
    with progress("Drawing", len(reels)) as advance:
        for reel in reels:
            indices, is_padding = _columns(reel, reels[0], count, sample, steps)
            tiles[reel.camera] = []
            for column, index in enumerate(indices):
                caption = f"frame {index}  {(int(reel.times_ns[index]) - start_ns) / 1e9:.3f} s"
                caption = f"[{steps[column]:+}]  {caption}" if steps else caption
                picture = dict(reel.at_indices([index]))[index] if reel.has(index) else None
                tiles[reel.camera].append(tile(picture, width, caption, is_padding[column]))
            shown[reel.camera] = {"indices": indices, "is_padding": is_padding}
            advance(1)
    titles = [title, *_episode_title(subject, episode)]
    write_file(output, encoded(draw_sheet(titles, tiles, width), "PNG"), overwrite)
    if as_json:
        episode = episode_number(subject, episode) if subject.kind == "dataset" else None
        print_json({"output": str(output), "episode": episode, "cameras": shown})
    else:
        say(f"Wrote {output}: {counted(sum(map(len, tiles.values())), 'picture')}.")


def _place_of_sample(subject: Subject, sample: int) -> tuple[int, int]:
    """Its episode, and its frame within that."""
    selection, rows = subject.tables._selection, subject.tables._rows([sample])
    slot = selection.slots_of(rows)[0]
    return int(selection.numbers[slot]), int(rows[0] - selection.edges[slot])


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


def _episode_title(subject: Subject, episode: int | None) -> list[str]:
    if subject.kind != "dataset":
        return []
    episode, selection = episode_number(subject, episode), subject.tables._selection
    row = subject.tables.meta.episodes[int(selection.positions[selection.numbers.searchsorted(episode)])]
    tasks = row.get("tasks") or ""
    tasks = "; ".join(map(str, tasks)) if isinstance(tasks, list) else tasks
    return [f"episode {episode}, {counted(row['length'], 'frame')}" + (f": {tasks}" if tasks else "")]
