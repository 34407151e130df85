"""Options that several commands take, and their parsing."""

import json
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from framefeed.errors import BadValueError
from framefeed.inspection.inspector import ReadOptions
from framefeed.pixels.convert import checked_size
from framefeed.pixels.presets import LEROBOT, PRESETS

SourceArgument = Annotated[
    str,
    typer.Argument(
        help="The path, URL or Hub id of a dataset in any format, a mixture's TOML file, a recording, "
        "a video or a folder of videos."
    ),
]
EpisodeOption = Annotated[
    int | None,
    typer.Option("--episode", help="A dataset's episode, or a folder's video. Default: the first."),
]
DatasetIndex = Annotated[int | None, typer.Option(min=0, help="Only this source of a mixture, from 0.")]
Cameras = Annotated[
    list[str] | None, typer.Option("--camera", metavar="NAME", help="Only this camera. May be repeated.")
]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option("--storage-option", metavar="KEY=VALUE", help="For remote storage. May be repeated."),
]
Revision = Annotated[str | None, typer.Option(help="A Hub dataset's branch, tag or commit, or a Paimon tag.")]
Tolerance = Annotated[
    float, typer.Option("--tolerance-s", min=0, help="How far a frame may be from its row's time.")
]
FRAMES_BY_HELP = "time; time_only, which trusts the timestamps; or position: row n gets frame n."
FramesBy = Annotated[str, typer.Option(metavar="MODE", help=FRAMES_BY_HELP)]
ImageSize = Annotated[str | None, typer.Option(metavar="HxW", help="Resize, such as 224x224.")]
AugmentOption = Annotated[
    str | None,
    typer.Option(
        "--augment",
        metavar="[RECIPE]",
        help=f"One of {', '.join(PRESETS)}, or values such as crop_scale=0.9:1,hue=0.05. Alone: {LEROBOT}.",
    ),
]
Parallelism = Annotated[int | None, typer.Option(min=1, help="The most decodes at once.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def with_recipes_named(arguments: Sequence[str]) -> list[str]:
    """`--augment` may stand alone, before another option or the source, which typer has no way to say."""

    def is_recipe(word: str) -> bool:
        return word in PRESETS or not (word.startswith("-") or "/" in word or os.path.exists(word))

    return [
        f"--augment={LEROBOT}" if word == "--augment" and not is_recipe(following) else word
        for word, following in zip(arguments, [*arguments[1:], "-"])
    ]


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})[x×,](\d{1,9})", text.strip().lower())):
        raise BadValueError(f"--image-size must be a height and a width, such as 224x224, not {text!r}.")
    return checked_size((int(match[1]), int(match[2])))


def parse_numbers(option: str, text: str, limit: int) -> list[int]:
    """From a list such as "-2,0,10:50:5", whose ranges are Python's. At most `limit` numbers."""
    numbers: list[int] = []
    for part in text.replace(" ", "").split(","):
        if not re.fullmatch(r"-?\d{1,15}(:-?\d{1,15}(:-?[1-9]\d{0,14})?)?", part):
            raise BadValueError(f"{option} takes numbers and ranges, such as 0,5,10:50:2, not {part!r}.")
        ends = [int(end) for end in part.split(":")]
        more = ends if len(ends) == 1 else range(*ends)
        if not more:
            raise BadValueError(f"{option}: the range {part} is empty. Its end is not included.")
        if len(numbers) + len(more) > limit:
            raise BadValueError(f"{option} is past the limit of {limit:,} numbers.")
        numbers += more
    return numbers


def parse_indices(text: str) -> list[int | slice]:
    """From a list such as "0,-1,10:50:5,-20:", whose ranges are Python's slices."""
    parts: list[int | slice] = []
    for part in text.replace(" ", "").split(","):
        if not re.fullmatch(r"-?\d{1,15}|(-?\d{1,15})?:(-?\d{1,15})?(:(-?[1-9]\d{0,14})?)?", part):
            raise BadValueError(f"--indices takes numbers and ranges, such as 0,5,10:50:2, not {part!r}.")
        parts.append(
            slice(*(int(end) if end else None for end in part.split(":"))) if ":" in part else int(part)
        )
    return parts


def read_options(
    cameras: list[str] | None,
    storage_options: list[str] | None,
    revision: str | None,
    frames_by: str = "time",
    tolerance_s: float = 1e-4,
    decode_parallelism: int | None = None,
) -> ReadOptions:
    options = parse_storage_options(storage_options)
    return ReadOptions(cameras or None, options, revision, frames_by, tolerance_s, decode_parallelism)


def parse_storage_options(pairs: list[str] | None) -> dict[str, Any] | None:
    """Values may be secrets, so errors omit them, and digits are a number only where one is needed."""
    options = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise BadValueError("--storage-option takes KEY=VALUE, such as anon=true.")
        is_json = key in ("retries", "timeout_s") or value in ("true", "false") or value.startswith("{")
        try:
            options[key] = json.loads(value) if is_json else value
        except (ValueError, RecursionError):
            raise BadValueError(f"--storage-option {key}: its value is not valid JSON.") from None
    return options or None
