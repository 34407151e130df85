"""From what the user typed to the subject of its kind."""

import os
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from framefeed.errors import BadTypeError, BadValueError, MissingFileError
from framefeed.inspecting.kinds.files import RecordingSubject, VideoSubject
from framefeed.inspecting.kinds.lerobot import LeRobotSubject
from framefeed.inspecting.subject import Reading, Subject
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.lerobot.locate import Address
from framefeed.lerobot.metadata import Metadata
from framefeed.lerobot.modality import chosen_names
from framefeed.storage.locations import open_source
from framefeed.storage.source import ByteSpan, Location, SourceFile

_FILE_SUFFIXES = (
    *(".mcap", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
    *(".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc"),
    *(".h5", ".hdf5", ".tfrecord", ".bag", ".db3", ".zstd"),  # So that they are refused by name.
)


def open_subject(location: Location, reading: Reading) -> Subject:
    place = _absolute_if_folder(location)
    if isinstance(place, ByteSpan) or _is_file(place):
        return _of_file(location, reading)
    return _of_lerobot(place, reading)


def _of_file(location: Location, reading: Reading) -> Subject:
    source = open_source(location, reading.access)
    if reading.revision is not None:
        raise BadValueError(f"{source.name}: a revision is for datasets. Name it in the file's URL.")
    if SourceFile(source).read(5) == b"\x89MCAP" or _suffix(source.name) == ".mcap":
        return RecordingSubject(location, reading)
    return VideoSubject(location, source.name, reading)


def _of_lerobot(location: str, reading: Reading) -> Subject:
    folder = Address(location, revision=reading.revision).folder(reading.access)
    meta = Metadata(folder.name, folder, reading.revision, "mm")
    cameras = chosen_names(folder, meta.features, reading.cameras, None)[0]
    meta._choose_cameras(cameras)
    options: dict[str, Any] = reading.options | reading.matching._asdict() | {"revision": reading.revision}
    return LeRobotSubject(meta, partial(LeRobotDataset, location, cameras=cameras, **options), reading)


def _absolute_if_folder(location: Location) -> str | ByteSpan:
    if isinstance(location, ByteSpan):
        return location
    if not isinstance(location, str | os.PathLike):
        raise BadTypeError(f"The source must be a path, a URL or a Hub id, not {type(location).__name__}.")
    path = Path(os.path.expanduser(location))
    if os.path.isdir(path) or (isinstance(location, os.PathLike) and ":/" not in str(path)):
        return os.path.abspath(path)
    return os.fspath(location)


def _suffix(location: str) -> str:
    try:
        return PurePosixPath(urlsplit(location).path if "://" in location else location).suffix.lower()
    except ValueError:
        raise BadValueError("The source is not a valid URL.") from None


def _is_file(location: str) -> bool:
    if "://" in location:
        return _suffix(location) in _FILE_SUFFIXES
    if os.path.exists(path := os.path.expanduser(location)):
        return not os.path.isdir(path)
    # Anything else is looked up on the Hub, whose ids are owner/name.
    if _suffix(location) in _FILE_SUFFIXES or location.count("/") != 1 or location[0] in "./~":
        raise MissingFileError(
            f"{location}: no such file or folder.",
            kind="missing_file",
            file=location,
            remedy="Give a path, a URL or a Hub id.",
        )
    return False
