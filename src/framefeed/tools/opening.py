"""From what the user typed to the subject of its kind."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from framefeed.errors import BadTypeError, BadValueError, FramefeedError, MissingFileError, StorageError
from framefeed.formats.clips.listing import SUFFIXES, list_videos
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.modality import chosen_names
from framefeed.formats.paimon.dataset import PaimonDataset
from framefeed.formats.paimon.warehouse import is_paimon_table
from framefeed.formats.ros.bags import is_bag
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access, ByteSpan, Location, SourceFile
from framefeed.storage.urls import scheme_of
from framefeed.tools.kinds.files import RecordingSubject, VideoSubject
from framefeed.tools.kinds.lerobot import LeRobotSubject
from framefeed.tools.kinds.mixture import MixtureSubject
from framefeed.tools.kinds.samples import SamplesSubject
from framefeed.tools.kinds.videos import VideosSubject
from framefeed.tools.subject import Reading, Subject

_FILE_SUFFIXES = (
    ".mcap",
    *SUFFIXES,
    *(".h5", ".hdf5", ".tfrecord", ".bag", ".db3", ".zstd"),  # So that they are refused by name.
)


def open_subject(location: Location, reading: Reading) -> Subject:
    place = _absolute_if_folder(location)
    if isinstance(place, str) and is_mixture(place):
        return MixtureSubject(place, reading)
    if isinstance(place, ByteSpan) or _is_file(place):
        return _of_file(location, reading)
    try:
        return _of_lerobot(place, reading)
    except StorageError as error:
        url = place if ":/" in place or os.path.isabs(place) else Address(place).hub_url
        if error.kind not in ("missing_file", "wrong_format") or not url:
            raise
        if (kind := kind_of_folder(url, reading.access, reading.revision)) is None:
            raise
    return _OF_FOLDER[kind](url, reading)


def is_mixture(location: str) -> bool:
    return _suffix(location) == ".toml" and not os.path.isdir(os.path.expanduser(location))


def kind_of_folder(location: str, access: Access, revision: str | None = None) -> str | None:
    """A key of `_OF_FOLDER`. None for a LeRobot dataset, whole or not, and for anything else."""
    with suppress(FramefeedError):
        folder = open_folder(location, access, revision=revision if scheme_of(location) == "hf" else None)
        with suppress(MissingFileError):
            folder.open("meta/info.json")
            return None
        if is_paimon_table(folder):
            return "paimon"
        if is_bag(folder):
            return "recording"
        # The videos of a dataset that has lost its metadata must not pass for a sound folder of videos.
        names = folder.first_files()
        if not any(
            name.endswith((".parquet", "meta/info.json")) or name.startswith("meta/") for name in names
        ):
            return "videos" if any(name.lower().endswith(SUFFIXES) for name in names) else None
    return None


def _of_paimon(location: str, reading: Reading) -> Subject:
    """Its tag stands for a revision."""
    options: dict[str, Any] = {
        "cameras": reading.cameras,
        "tolerance_s": reading.matching.tolerance_s,
    } | reading.options
    opener = partial(PaimonDataset, location, reading.revision, **options)
    meta = opener(array_type="numpy").meta
    subject = SamplesSubject(str(meta.root), "Paimon", meta, opener, meta.camera_keys, reading)
    subject.noun = "Paimon table"
    subject.refuse_frames_by()
    return subject


def _of_videos(location: str, reading: Reading) -> Subject:
    return VideosSubject(location, list_videos(location, reading.access), reading)


_OF_FOLDER: dict[str, Callable[[str, Reading], Subject]] = {
    "paimon": _of_paimon,
    "recording": RecordingSubject,
    "videos": _of_videos,
}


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
    opener = partial(LeRobotDataset, location, cameras=cameras, **options)
    return LeRobotSubject(meta, opener, meta.camera_keys, reading)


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
