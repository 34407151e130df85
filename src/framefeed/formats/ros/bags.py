"""Which files make a recording: one file, or the splits in a bag's folder in their order.

Note [The files of a bag]
rosbag2 writes metadata.yaml only when it stops cleanly, and users rename, decompress and convert the files
afterwards. So the list in it is held against the folder. Without it the names tell: rosbag2 calls the splits
FOLDER_0, FOLDER_1, ... and, from version 0.33, 0_NAME_TIME, 1_NAME_TIME, ...

ROS 1 has no folder or list of its own. Its splits are NAME_0, NAME_1, ... or NAME_TIME_0, NAME_TIME_1, ...,
each with the time at which it began.
"""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple

from framefeed.errors import (
    AccessDeniedError,
    BadValueError,
    CannotListError,
    FramefeedError,
    MissingFileError,
    StorageError,
)
from framefeed.executor import map_parallel
from framefeed.formats.ros.container import Container
from framefeed.formats.ros.db3.file import Db3File
from framefeed.formats.ros.index import FileIndex
from framefeed.formats.ros.mcap.file import McapFile
from framefeed.formats.ros.ros1.file import Ros1File
from framefeed.formats.ros.scan_cache import key_of, load_record, save_record
from framefeed.storage import formats
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access, ByteSpan, Folder, Location, Source, SourceFile
from framefeed.storage.urls import WEB_SCHEMES, scheme_of

CONTAINERS: tuple[type[Container], ...] = (McapFile, Db3File, Ros1File)
"""The formats that a recording's files may have. Where a folder has a file in two, the first is read."""
WANTED = "a recording"
METADATA = "metadata.yaml"
MAX_METADATA_BYTES = 1 << 22
MAX_METADATA_DEPTH = 32
_TOP_KEY = "rosbag2_bagfile_information"
# A ROS 1 bag's stem is its whole name. `rosbag reindex` and `rosbag compress` leave a NAME.orig.bag behind.
_SPLIT = re.compile(r"([^.].*?)\.(?:mcap|db3)(?:\.zstd?)?|[^.].*(?<!\.orig)\.bag(?:\.active)?", re.I | re.S)
_TIME = r"\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d"
_COUNTED_FIRST = re.compile(rf"(?P<number>\d{{1,9}})_(?P<series>.*)_{_TIME}", re.DOTALL)
_COUNTED_LAST = re.compile(r"(?P<series>.*)_(?P<number>\d{1,9})", re.DOTALL)
_COUNTED_IN_ROS1 = re.compile(r"(.*?)(?:\d{4}(?:-\d\d){5})?_(\d{1,9})\.bag(?:\.active)?", re.I | re.S)
# What SQLite leaves beside a file after a crash, by suffix: how it begins, what it means, and the cure.
_LOGS = {
    "-wal": (b"\x37\x7f\x06", "its last messages lie in", "PRAGMA wal_checkpoint(TRUNCATE)"),
    "-journal": (b"\xd9\xd5\x05\xf9", "it is half changed, and its old pages lie in", "PRAGMA quick_check"),
}
_REINDEX = "`ros2 bag reindex FOLDER -s mcap`, or `-s sqlite3`, writes it anew."
_ONE_OR_A_LIST = (
    "Give the path of one file, or of one bag's folder. ff.RecordingDataset takes a list of them, "
    "such as sorted(Path(folder).iterdir())."
)


class BagFiles(NamedTuple):
    """A recording's files, in order."""

    name: str
    sources: list[Source]
    is_folder: bool = False
    is_guess: bool = False
    """Whether only their numbering says that they belong together."""
    warnings: tuple[FramefeedError, ...] = ()
    """What to warn of."""


class _Metadata(NamedTuple):
    names: list[str]
    compresses_messages: bool = False
    """It is a part of the stored record, and is not used: each message shows whether it is compressed."""
    fault: str = ""
    """Why it cannot be used."""


def find_files(location: Location, access: Access) -> BagFiles:
    """Thread-safe. It reads no more of a file than its first bytes."""
    source = None
    try:
        source = open_source(location, access)
        # A web server may answer for a folder with a page of its own.
        if not source.is_remote or _container_of(_head(source)):
            if not isinstance(location, ByteSpan):
                _refuse_log_beside(os.fsdecode(location), access)
            return BagFiles(source.name, [source])
    except FramefeedError as error:
        if error.kind in ("unreachable", "unreadable", "cut_short"):
            raise
    folder = None if isinstance(location, ByteSpan) else _folder(location, access)
    if folder and (files := _files_of_bag(folder)):
        return files
    if source is None and folder:
        _refuse_nested(folder)
        if not folder.is_remote and os.path.isdir(folder.name):
            raise formats.wrong_folder(folder, WANTED, StorageError) or _no_recording(folder)
    source = source or formats.open_file(location, access, WANTED)
    return BagFiles(source.name, [source])


def open_container(source: Source, recording: str) -> Container:
    """`recording` is the name of the file, or of the folder that it is a part of."""
    key, named = key_of(source), _container_named(source.name)
    # A stored index spares a remote file its first read. A local one needs it to tell rewrite from chmod.
    if source.is_remote and named and (record := load_record(named.STORED_AS, key)):
        return named(source, recording, key, FileIndex.of_record(record))
    if (container := _container_of(head := _head(source))) is None:
        raise _no_container(source, head)
    record = load_record(container.STORED_AS, key)
    return container(source, recording, key, record and FileIndex.of_record(record))


def _refuse_log_beside(location: str, access: Access) -> None:
    path, mark, query = location.partition("?") if scheme_of(location) in WEB_SCHEMES else (location, "", "")
    # SQLite keeps its log beside the file that a link leads to.
    for name in {path, os.path.realpath(path) if os.path.islink(path) else path}:
        _refuse_pending_log(name, lambda log: open_source(f"{log}{mark}{query}", access))


def _refuse_pending_log(name: str, open_file: Callable[[str], Source]) -> None:
    """Applying a log would write."""
    if _container_named(name) is not Db3File:
        return
    for suffix, (magic, meaning, command) in _LOGS.items():
        with suppress(MissingFileError, AccessDeniedError):
            if SourceFile(log := open_file(name + suffix)).read(len(magic)) == magic:
                cause = f"{meaning} {log.name}, since its writer crashed or is still running"
                remedy = f"Once nothing writes to it, run `sqlite3 FILE.db3 '{command}'` on it."
                raise Db3File.refusal(log.name.removesuffix(suffix), cause, "cut_short", remedy)


def _head(source: Source) -> bytes:
    return SourceFile(source).read(max(len(each.MAGIC) for each in CONTAINERS))


def _container_of(head: bytes) -> type[Container] | None:
    return next((each for each in CONTAINERS if head.startswith(each.MAGIC)), None)


def _container_named(name: str) -> type[Container] | None:
    name = name.lower().removesuffix(".active")
    return next((each for each in CONTAINERS if name.endswith(each.SUFFIX)), None)


def _no_container(source: Source, head: bytes) -> FramefeedError:
    named = _container_named(source.name) or McapFile
    for each in (named, *CONTAINERS):
        if each.MAGIC.startswith(head):
            cause = "it is cut off within its first bytes" if head else "it is empty"
            return each.refusal(source.name, cause, "cut_short", "Copy the file again.")
        if head.startswith(each.MAGIC[:5]):
            cause = f"it begins with {head!r}, so it is of another version, or was copied as text"
            remedy = f"Give a file that begins with {each.MAGIC!r}, byte for byte."
            return each.refusal(source.name, cause, "unsupported", remedy)
    cause, remedy = "it does not begin as one does", "Give the path of an .mcap, .bag or .db3 file."
    return formats.wrong_file(source, WANTED) or named.refusal(source.name, cause, "wrong_format", remedy)


def is_bag(folder: Folder) -> bool:
    """Whether it is for `ff.Episode` to read, or to refuse as a ROS 2 bag of another kind."""
    if _names_by_stem(_listing(folder) or []):
        return True
    metadata = _metadata(folder)
    return bool(metadata and metadata.names)


def _folder(location: Any, access: Access) -> Folder | None:
    with suppress(BadValueError):
        folder = open_folder(location, access)
        name = folder.name.rpartition("/")[2]  # A rosbag2 folder may be called NAME.bag.
        return None if folder.is_remote and _SPLIT.fullmatch(name) and not name.endswith(".bag") else folder
    return None


def _listing(folder: Folder) -> list[str] | None:
    with suppress(CannotListError, AccessDeniedError, MissingFileError):
        return folder.files_at_top()
    return None


def _stem(name: str) -> str:
    return found[1] if (found := _SPLIT.fullmatch(name)) and found[1] else name


def _rank(name: str) -> int:
    """The place of a file's format in `CONTAINERS`. A compressed file comes last."""
    return (*CONTAINERS, None).index(_container_named(name))


def _names_by_stem(listing: list[str]) -> dict[str, str]:
    """A file that was decompressed or converted takes the place of its original."""
    names = sorted(sorted(filter(_SPLIT.fullmatch, listing)), key=_rank, reverse=True)
    of_ros2 = [name for name in names if _container_named(name) is not Ros1File]
    return {_stem(name): name for name in of_ros2 or names}


def _series_and_number(stem: str) -> tuple[str | None, int]:
    """The series that a name belongs to, if any, and its number in it."""
    if found := _COUNTED_FIRST.fullmatch(stem):
        return f"/{found['series']}", int(found["number"])
    if found := _COUNTED_IN_ROS1.fullmatch(stem):
        return f"{found[1]}/", int(found[2])  # No folder has this name, so the times must confirm the series.
    found = _COUNTED_LAST.fullmatch(stem)
    return (found["series"], int(found["number"])) if found else (None, 0)


def _series_of(stems: list[str]) -> str | None:
    """The one series that they are all in, each with a number of its own."""
    counted = set(map(_series_and_number, stems))
    series = {each[0] for each in counted}
    return series.pop() if len(series) == 1 and len(counted) == len(stems) else None


def _files_of_bag(folder: Folder) -> BagFiles | None:
    """None if nothing in it is a bag's. See Note [The files of a bag]."""
    listing = _listing(folder)
    metadata = _metadata(folder) if listing is None or METADATA in listing else None
    listed = {_stem(name): name for name in metadata.names} if metadata else {}
    present = _names_by_stem(listing or [])
    if listing is None:
        if metadata and metadata.fault:
            raise _bad_metadata(folder, f"{metadata.fault}, and the folder cannot be listed")
        present = listed | _guessed_splits(folder, listed)
    if not any(map(_container_named, present.values())):
        if not listed:
            return None
        raise formats.wrong_folder(folder, WANTED, StorageError) or _missing(folder, *listed.values())
    is_listed = not listed.keys().isdisjoint(present)
    stems, warnings = _listed_splits(folder, listed, present) if is_listed else (list(present), [])
    if listing is None and not metadata:
        warnings.append(
            _bad_metadata(folder, "it is missing, so the splits are read as far as their numbers go on")
        )
    elif metadata and not is_listed:
        cause = metadata.fault or "it lists none of the files that are there"
        warnings.append(_bad_metadata(folder, f"{cause}, so the files' names give their order"))
    if (series := _series_of(stems)) is not None:
        stems.sort(key=_series_and_number)
        for before, after in pairwise(stems):
            if _series_and_number(after)[1] - _series_and_number(before)[1] > 1:
                raise _missing_split(folder, present[before], present[after])
    elif len(stems) > 1 and not is_listed:
        raise separate_recordings(folder.name, len(stems), "their names are not those of one bag's splits")
    names = [present[stem] for stem in stems]
    is_named_so = series is not None and (series[:1] == "/" or series == folder.name.rpartition("/")[2])
    is_guess = not (is_listed or is_named_so)
    if is_guess:
        _refuse_nested(folder, min(map(_rank, names)))
    for name in names:
        if listing is None or any(name + suffix in listing for suffix in _LOGS):
            _refuse_pending_log(name, folder.open)
    sources = map_parallel("splits", folder.open_width() if folder.is_remote else 1, folder.open, names)
    return BagFiles(folder.name, sources, True, is_guess, tuple(warnings))


def _refuse_nested(folder: Folder, rank: int = len(CONTAINERS)) -> None:
    """Files of a later `rank` do not count, since those at the top may have been converted from them."""
    with suppress(CannotListError, AccessDeniedError, MissingFileError):
        names = [name for name in folder.first_files() if "/" in name and _container_named(name)]
        names = [name for name in names if _rank(name) <= rank]
        if nested := [name for name in names if _SPLIT.fullmatch(name.rpartition("/")[2])]:
            raise StorageError(
                f"{folder.name} is no single recording: it has some in subfolders, such as {min(nested)}.",
                kind="wrong_format",
                file=folder.name,
                remedy=_ONE_OR_A_LIST,
            )


def _guessed_splits(folder: Folder, listed: dict[str, str]) -> dict[str, str]:
    """In a folder that cannot be listed, the splits that follow these, or all from the first."""
    series, first = folder.name.rpartition("/")[2], 0
    if listed:
        series = _series_of(list(listed)) or "/"
        first = max(_series_and_number(stem)[1] for stem in listed) + 1
    names: dict[str, str] = {}
    for suffix in () if series[:1] == "/" else (McapFile.SUFFIX, Db3File.SUFFIX):
        if names or (listed and not any(suffix in name for name in listed.values())):
            continue
        with suppress(MissingFileError, AccessDeniedError):
            for stem in (f"{series}_{number}" for number in count(first)):
                if not _container_of(_head(folder.open(f"{stem}{suffix}"))):
                    break
                names[stem] = f"{stem}{suffix}"
    return names


def _listed_splits(
    folder: Folder, listed: dict[str, str], present: dict[str, str]
) -> tuple[list[str], list[FramefeedError]]:
    """The listed files, and any others of their series."""
    if missing := [name for stem, name in listed.items() if stem not in present]:
        raise _missing(folder, *missing)
    series, numbers = _series_of(list(listed)), {_series_and_number(stem)[1] for stem in listed}
    unlisted = [stem for stem in present if stem not in listed]
    more = [
        stem
        for stem in unlisted
        if series is not None
        and _series_and_number(stem)[0] == series
        and _series_and_number(stem)[1] not in numbers
    ]
    warnings = []
    for stems, fate in (more, "read in turn"), (sorted({*unlisted} - {*more}), "left out, being no split"):
        if stems:
            names = ", ".join(present[stem] for stem in stems)
            warnings.append(_bad_metadata(folder, f"it does not list {names:.400}, which is {fate}"))
    return [*listed, *more], warnings


def _bad_metadata(folder: Folder, cause: str) -> FramefeedError:
    name = f"{folder.name}/{METADATA}"
    return BadValueError(f"{name}: {cause}.", kind="bad_metadata", file=name, remedy=_REINDEX)


def _missing(folder: Folder, *names: str) -> FramefeedError:
    return MissingFileError(
        f"{folder.name} lacks {', '.join(names):.400}, which its {METADATA} lists.",
        kind="missing_file",
        file=f"{folder.name}/{names[0]}",
        remedy=f"Restore it. If it was removed on purpose, take it out of {METADATA}.",
    )


def _missing_split(folder: Folder, before: str, after: str) -> FramefeedError:
    return MissingFileError(
        f"{folder.name} lacks the split between {before} and {after}.",
        kind="missing_file",
        file=folder.name,
        remedy="Restore it, or give the files as a list, in which each is a recording of its own.",
    )


def separate_recordings(name: str, count: int, cause: str) -> FramefeedError:
    return StorageError(
        f"{name} cannot be read as one recording: it holds {count} files, no {METADATA} lists them, "
        f"and {cause}.",
        kind="wrong_format",
        file=name,
        remedy=_ONE_OR_A_LIST,
    )


def _no_recording(folder: Folder) -> FramefeedError:
    return StorageError(
        f"{folder.name} is a folder with no .mcap, .bag or .db3 file and no bag's {METADATA}.",
        kind="not_a_file",
        file=folder.name,
        remedy="Give such a file or a bag's folder. Others are for ff.LeRobotDataset or ff.ClipDataset.",
    )


def _metadata(folder: Folder) -> _Metadata | None:
    try:
        source = folder.open(METADATA)
    except StorageError as error:
        # Where listing is denied, so is a look at a file that is not there.
        if error.kind in ("missing_file", "access_denied", "not_a_file", "unsupported"):
            return None
        raise
    if source.size > MAX_METADATA_BYTES:
        return _Metadata([], fault=f"it is past the limit of {MAX_METADATA_BYTES} bytes")
    # With its topics' QoS profiles, parsing it takes longer than opening all the stored scans of its files.
    key = hashlib.sha256(data := SourceFile(source).read()).hexdigest()
    if record := load_record("description", key):
        return _Metadata(**record.header)
    metadata = _parsed(data)
    save_record("description", key, metadata._asdict(), [], folder.name)
    return metadata


def _parsed(data: bytes) -> _Metadata:
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # Every value is text, a list or a dict.
    try:
        steps = (
            isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            for event in yaml.parse(data, loader)
        )
        if any(depth > MAX_METADATA_DEPTH for depth in accumulate(steps)):
            return _Metadata([], fault=f"it nests past the limit of {MAX_METADATA_DEPTH} levels")
        whole = yaml.load(data, loader)
    except yaml.YAMLError as error:
        return _Metadata([], fault=f"it is not YAML ({' '.join(str(error).split()):.200})")
    said = whole.get(_TOP_KEY) if isinstance(whole, dict) else None
    paths = said.get("relative_file_paths") if isinstance(said, dict) else None
    if not (said and paths and isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
        return _Metadata([], fault=f"it has no list of relative_file_paths under {_TOP_KEY}")
    # Up to version 3, each path begins with the name that the folder had.
    names = [re.split(r"[/\\]", path)[-1] for path in paths]
    mode = said.get("compression_mode")
    return _Metadata(names, isinstance(mode, str) and mode.lower() == "message")
