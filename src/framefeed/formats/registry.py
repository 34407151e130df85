"""The one list of formats. The package's names, `open_dataset`, the TOML file and the commands follow it."""

import importlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from framefeed.errors import BadTypeError, BadValueError, StorageError
from framefeed.formats.format import Format, Place
from framefeed.storage.source import ByteSpan
from framefeed.storage.urls import shown

# Each module has a `FORMAT`. They are asked in this order, and the last takes any file for a video.
_MODULES = (
    "framefeed.formats.lerobot.format",
    "framefeed.formats.paimon.format",
    "framefeed.formats.ros.format",
    "framefeed.formats.rlds.format",
    "framefeed.formats.zarr.format",
    "framefeed.formats.hdf5.format",
    "framefeed.formats.clips.format",
)
FORMATS: dict[str, Format] = {
    each.name: each for each in (importlib.import_module(module).FORMAT for module in _MODULES)
}
# No format reads the last few. They count as files so that they are refused by name.
_FILE_SUFFIXES = {suffix for each in FORMATS.values() for suffix in each.suffixes}
_FILE_SUFFIXES |= {".tfrecord", ".zstd"}


class Found(NamedTuple):
    format: Format
    location: Any
    """As the format's class takes it."""
    is_file: bool
    """Whether it is one file, and not a folder or a list."""


def recognise(location: Any, options: Mapping[str, Any]) -> Found:
    """The format of what lies at `location`.

    A list has the format of its first member. Of the dataset's `options`, only those that say where it is
    are read, such as `storage_options` and `revision`.
    """
    if isinstance(location, list | tuple):
        return _of_list(list(location), options)
    place = Place(_absolute_if_folder(location), options, _FILE_SUFFIXES)
    reasons = []
    for each in FORMATS.values():
        try:
            if each.recognises(place):
                if each.takes_hub_ids:  # With `root`, the location is only a name, and is not looked at.
                    return Found(each, place.location, False)
                return Found(each, place.url, place.is_file)
        except StorageError as error:
            if error.kind not in ("missing_file", "wrong_format"):
                raise
            reasons.append(error)
    if not reasons:
        raise BadTypeError(f"The source must be a path, a URL or a Hub id, not {type(location).__name__}.")
    if reasons[0].kind == "missing_file" and place.first_files:
        *others, last = (each.noun for each in FORMATS.values())
        raise reasons[0].within(f"{name_of(place.location)} is not {', '.join(others)} or {last}")
    raise reasons[0]


def format_of(dataset: object) -> Format | None:
    """The format of an open dataset, by the nearest of its classes that a format names."""
    by_class = {next(iter(each.public_names.items())): each for each in FORMATS.values()}
    classes = ((each.__name__, each.__module__) for each in type(dataset).__mro__)
    return next((by_class[each] for each in classes if each in by_class), None)


def name_of(location: Any) -> str:
    """What messages call a location or a list of them, without a URL's secrets."""
    if isinstance(location, list | tuple):
        return name_of(location[0]) + f" and {len(location) - 1} more" * (len(location) > 1)
    if isinstance(location, ByteSpan):
        return f"{name_of(location.source)}[{location.offset}:{location.offset + location.length}]"
    return shown(os.fsdecode(location)) if isinstance(location, str | os.PathLike) else "The source"


def _of_list(locations: list[Any], options: Mapping[str, Any]) -> Found:
    if not locations:
        raise BadValueError("The list of files is empty. Give one or more.")
    found = recognise(locations[0], options).format
    if not found.takes_lists:
        raise BadTypeError(
            f"The list begins with {found.noun}, and those are opened one at a time.",
            remedy="Open each, and join them with ff.Mixture.",
        )
    return Found(found, locations, False)


def _absolute_if_folder(location: Any) -> Any:
    """A folder that is there, or a `Path`, is never taken for an id on the Hub."""
    if not isinstance(location, str | os.PathLike):
        return location
    text = os.fsdecode(location)
    path = os.path.expanduser(text)
    is_path = os.path.isdir(path) or (isinstance(location, os.PathLike) and ":/" not in text)
    return os.path.abspath(path) if is_path else text
