"""`framefeed frames`: frames as image files, with a manifest."""

from pathlib import Path
from typing import Annotated

import typer

from framefeed.cli import options
from framefeed.cli.terminal import print_json, say
from framefeed.errors import BadValueError, counted
from framefeed.progress import progress
from framefeed.tools.frames import ImageFormat, export_frames
from framefeed.tools.opening import open_inspector


def frames(
    source: options.SourceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("frames"),
    fps: Annotated[float | None, typer.Option(help="Export this many frames a second.")] = None,
    indices: Annotated[
        str | None, typer.Option(metavar="LIST", help="Export these frames, such as 0,5,10:50:2.")
    ] = None,
    episode: options.EpisodeOption = None,
    dataset_index: options.DatasetIndex = None,
    image_format: Annotated[ImageFormat, typer.Option("--format")] = ImageFormat.png,
    quality: Annotated[int, typer.Option(min=1, max=100, help="Of JPEG.")] = 95,
    camera: options.Cameras = None,
    tolerance_s: options.Tolerance = 1e-4,
    frames_by: options.FramesBy = "time",
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Export frames as PNG or JPEG. A manifest holds their indices and times."""
    if (fps is None) == (indices is None):
        raise BadValueError("Pass either --fps or --indices.")
    asked = [] if indices is None else options.parse_indices(indices)
    read_options = options.read_options(camera, storage_option, revision, frames_by, tolerance_s)
    manifest, count = export_frames(
        open_inspector(source, read_options, dataset_index),
        episode,
        fps,
        asked,
        output,
        image_format=image_format,
        quality=quality,
        overwrite=overwrite,
        progress=progress,
    )
    if as_json:
        print_json({"output": str(output), "manifest": str(manifest), "frames": count})
    else:
        say(f"Wrote {counted(count, 'frame')} and {manifest}.")
