"""`framefeed show`: a contact sheet."""

from pathlib import Path
from typing import Annotated

import typer

from framefeed.cli import options
from framefeed.cli.terminal import print_json, say
from framefeed.errors import BadValueError, counted
from framefeed.pixels.presets import preset_of
from framefeed.progress import progress
from framefeed.tools.opening import open_inspector
from framefeed.tools.show import write_sheet

MAX_COLUMNS = 256


def show(
    source: options.SourceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The PNG to write.")] = Path("sheet.png"),
    episode: options.EpisodeOption = None,
    dataset_index: options.DatasetIndex = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=MAX_COLUMNS, help="Frames, spread evenly: 6. Or draws: 11.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(help="Show this sample's window. With --episode, counted within it.")
    ] = None,
    window: Annotated[
        str | None, typer.Option(metavar="STEPS", help="Frames from the sample. Default: -2,-1,0,1,2.")
    ] = None,
    width: Annotated[int, typer.Option(min=64, max=4096, help="Of each picture, in pixels.")] = 256,
    augment: options.AugmentOption = None,
    camera: options.Cameras = None,
    tolerance_s: options.Tolerance = 1e-4,
    frames_by: options.FramesBy = "time",
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Draw a contact sheet of an episode or a sample. Cameras go down, time across, and padding is marked.

    With --augment, it is one frame under a grid of draws.
    """
    if window is not None and augment is not None:
        raise BadValueError("--augment shows one frame, since a window shares its draw. Leave out --window.")
    if window is not None and sample is None:
        raise BadValueError("--window counts from a sample. Pass --sample too.")
    if output.suffix.lower() != ".png":
        raise BadValueError(f"The sheet is a PNG, so --output must end in .png, unlike {output}.")
    preset = None if augment is None else preset_of(augment)
    steps = (
        None if sample is None or preset else options.parse_numbers("--window", window or "-2:3", MAX_COLUMNS)
    )
    read_options = options.read_options(camera, storage_option, revision, frames_by, tolerance_s)
    shown = write_sheet(
        open_inspector(source, read_options, dataset_index),
        output,
        episode=episode,
        count=count or (11 if preset else 6),
        sample=sample,
        steps=steps,
        preset=preset,
        width=width,
        overwrite=overwrite,
        progress=progress,
    )
    if as_json:
        print_json(shown)
    else:
        pictures = sum(len(each["indices"]) for each in shown["cameras"].values())
        say(f"Wrote {output}: {counted(pictures, 'picture')}.")
