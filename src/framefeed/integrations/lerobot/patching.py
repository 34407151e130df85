"""Finding lerobot's modules, and replacing their names for the length of a run."""

import importlib
import importlib.metadata
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framefeed.errors import UnavailableError

_SUPPORTED = "lerobot[training]>=0.7.1,<0.8"
_REMEDY = f"Run `pip install '{_SUPPORTED}'`, or use framefeed.LeRobotDataset in a loop of your own."


def lerobot_module(name: str) -> Any:
    """`lerobot.<name>`, from a version that this package knows."""
    try:
        version = importlib.metadata.version("lerobot")
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError(f"framefeed train needs lerobot, which is not installed. {_REMEDY}") from None
    if not (0, 7, 1) <= tuple(map(int, re.findall(r"\d+", version)[:3])) < (0, 8):
        raise UnavailableError(
            f"framefeed train works with lerobot 0.7, from 0.7.1, but {version} is installed. {_REMEDY}"
        )
    try:
        return importlib.import_module(f"lerobot.{name}")
    except ImportError as error:
        raise UnavailableError(f"lerobot's trainer cannot be imported ({error}). {_REMEDY}") from None


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    if absent := [name for name in values if not hasattr(owner, name)]:
        where = getattr(owner, "__name__", type(owner).__name__)
        raise UnavailableError(f"This lerobot is not supported: it has no {where}.{absent[0]}. {_REMEDY}")
    originals = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
