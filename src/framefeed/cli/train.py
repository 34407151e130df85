"""`framefeed train`: lerobot's trainer on our reader."""

from typing import Annotated

import typer

from framefeed.cli import options
from framefeed.pixels.presets import LEROBOT, preset_of
from framefeed.training import trainer


def train(
    context: typer.Context,
    cache: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep decoded frames: a size such as 8GiB, or auto.")
    ] = None,
    cache_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keep them on disk, between runs.")
    ] = None,
    image_size: options.ImageSize = None,
    letterbox: Annotated[bool, typer.Option("--letterbox", help="Keep the aspect ratio, and pad.")] = False,
    augment: options.AugmentOption = None,
    camera: options.Cameras = None,
    frames_by: options.FramesBy = "time",
    decode_parallelism: options.Parallelism = None,
    tolerance_s: Annotated[float | None, typer.Option(min=0, help="The trainer's --tolerance_s.")] = None,
) -> None:
    """Run lerobot-train on framefeed's reader.

    All other arguments go to the trainer as they are: see `lerobot-train --help`.
    """
    preset = preset_of(augment).sized(options.parse_size(image_size), letterbox)
    reader_options = {
        "cache": cache,
        "cache_dir": cache_dir,
        "image_size": preset.image_size,
        "letterbox": preset.letterbox,
        "cameras": camera or None,
        "frames_by": frames_by,
        "decode_parallelism": decode_parallelism,
    }
    tolerance = [] if tolerance_s is None else [f"--tolerance_s={tolerance_s}"]
    trainer.train(
        context.args + tolerance, reader_options, None if augment is None else preset, augment == LEROBOT
    )
