"""`framefeed train`: lerobot's trainer on our reader."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from framefeed.cli import options
from framefeed.errors import BadValueError
from framefeed.integrations.lerobot import trainer
from framefeed.integrations.lerobot.checkpoints import Flags
from framefeed.pixels.presets import preset_of


def train(
    context: typer.Context,
    mixture: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Train on the sources that this TOML file describes.")
    ] = None,
    cache: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep decoded frames: a size such as 8GiB, or auto.")
    ] = None,
    cache_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keep them on disk, between runs.")
    ] = None,
    look_ahead: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Memory for the frames that later batches need, or 0.")
    ] = None,
    image_size: options.ImageSize = None,
    letterbox: Annotated[bool, typer.Option("--letterbox", help="Keep the aspect ratio, and pad.")] = False,
    augment: options.AugmentOption = None,
    camera: options.Cameras = None,
    frames_by: Annotated[
        str | None,
        typer.Option(metavar="MODE", help=options.FRAMES_BY_HELP),
    ] = None,
    decode_parallelism: options.Parallelism = None,
    tolerance_s: Annotated[float | None, typer.Option(min=0, help="The trainer's --tolerance_s.")] = None,
) -> None:
    """Run lerobot-train on framefeed's reader.

    All other arguments go to the trainer as they are: see `lerobot-train --help`. With --resume, these
    flags default to those of the checkpoint.
    """
    preset_of(augment)  # A mistake in it is reported before lerobot is imported, which takes seconds.
    flags = Flags(
        cache=cache,
        cache_dir=cache_dir and os.path.abspath(os.path.expanduser(cache_dir)),
        look_ahead=look_ahead,
        image_size=options.parse_size(image_size),
        letterbox=letterbox or None,
        augment=augment,
        cameras=camera or None,
        frames_by=frames_by,
        decode_parallelism=decode_parallelism,
    )
    tolerance = [] if tolerance_s is None else [f"--tolerance_s={tolerance_s}"]
    arguments = [*context.args, *tolerance, *([] if mixture is None else _as_dataset(mixture, context.args))]
    trainer.train(arguments, flags)


def _as_dataset(mixture: Path, arguments: list[str]) -> list[str]:
    """As the trainer's own flags, which a checkpoint records. The id is only a label."""
    given = {each.partition("=")[0] for each in arguments}
    if "--dataset.root" in given:
        raise BadValueError("--mixture and --dataset.root each say what to train on. Leave one out.")
    if mixture.suffix.lower() != ".toml":
        raise BadValueError(f"--mixture takes a TOML file whose name ends in .toml, unlike {mixture}.")
    label = re.sub(r"[^A-Za-z0-9]+", "-", f"mixture {mixture.stem}").strip("-")
    named = [] if "--dataset.repo_id" in given else [f"--dataset.repo_id={label}"]
    return [f"--dataset.root={os.path.abspath(os.path.expanduser(mixture))}", *named]
