"""Files on disk, each pinned to the version that was first seen.

A descriptor lives for one read. That costs a few microseconds, and in return there are never more
descriptors than threads, nothing to inherit across a fork, and every read sees a replaced file.
"""

import os
import stat
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, TypeAlias

from framefeed.counters import Counters
from framefeed.errors import MissingFileError, StorageError
from framefeed.executor import default_parallelism
from framefeed.storage.source import Folder, Source, changed_error, removed_error
from framefeed.storage.versions import USUAL_FOLDERS, FileVersion, Pin, Version, version_at, versions_under

# Opening takes no longer for a folder with more files than this. The others are judged by their times.
MAX_LISTED = 1000
# This many files, spread over the listing, are fingerprinted with it. A copy of the folder is known by them.
WITNESSES = 24
MAX_PINS = 4096
_PACKED = struct.Struct("=qqQq32s")

_Rights: TypeAlias = tuple[int, ...]


def _rights(path: str) -> _Rights:
    """All that a chmod, a chown or a new link changes."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_mode, status.st_uid, status.st_gid, status.st_nlink
    return ()


def _packed(pin: Pin) -> bytes | None:
    """None unless it has a fingerprint, and has kept to its first version."""
    with suppress(struct.error):
        if pin.fingerprint and pin.identity == FileVersion(pin.path, pin.version).identity:
            return _PACKED.pack(*pin.version, bytes.fromhex(pin.fingerprint))
    return None


def _unpacked(path: str, packed: bytes) -> Pin:
    *version, fingerprint = _PACKED.unpack(packed)
    pin = Pin.to(path, Version(*version))
    pin.fingerprint = fingerprint.hex()
    return pin


def _storage_error(name: str, error: OSError, *, was_there: bool) -> StorageError:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        remedy = "Check the file's permissions and its disk."
        return StorageError(f"{name}: {error.strerror}.", kind="unreadable", file=name, remedy=remedy)
    if was_there:
        return removed_error(name)
    remedy = "Check the path, or restore the file."
    return MissingFileError(f"{name}: no such file.", kind="missing_file", file=name, remedy=remedy)


def _file_version(path: str, *, was_there: bool = False) -> Version:
    try:
        status = os.stat(path)
    except OSError as error:
        raise _storage_error(path, error, was_there=was_there) from None
    if not stat.S_ISREG(status.st_mode):
        cause = f"{path}: this is a folder, pipe or device."
        raise StorageError(cause, kind="not_a_file", file=path, remedy="Give the path of a file.")
    return Version.of(status)


class LocalFile(Source):
    """A pickle also takes a copy of the file at the same path, as each node of a cluster may hold."""

    def __init__(self, path: str, counters: Counters, pin: Pin | None = None) -> None:
        """The default is to keep to the version that is there now."""
        self.name = path
        self._counters = counters
        now = _file_version(path, was_there=pin is not None)
        self._pin = pin or Pin.to(os.path.abspath(path), now)
        self.size, self.identity = now.size, self._pin.identity
        if not self._pin.holds(now):
            raise changed_error(path)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pin": self._pin.for_travel()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._pin.take_copy()

    def read(self, offset: int, length: int) -> bytes:
        try:
            descriptor = os.open(self._pin.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = os.pread(descriptor, length, offset)
                while len(data) < length and (
                    more := os.pread(descriptor, length - len(data), offset + len(data))
                ):
                    data += more
                now = Version.of(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _storage_error(self.name, error, was_there=True) from None
        if len(data) != length or not self._pin.holds(now):
            raise changed_error(self.name)
        self._counters._count_read(length)
        return data


class LocalFolder(Folder):
    """A dataset's folder as it was when its first file was opened.

    Most of its files are opened long after its metadata was read, and again by each helper and worker. So
    their versions are listed at the start, and the list travels. A pickle also takes a copy of the whole
    folder at the same path, as each node of a cluster may hold.
    """

    def __init__(self, path: str, counters: Counters) -> None:
        self.name = os.path.abspath(path)
        self._counters = counters
        self._pins: dict[str, Pin] = {}
        self._packed: dict[str, bytes] = {}
        """The pins past `MAX_PINS`, in a third of the memory."""
        self._first = ""
        """The first file that was opened, which stands for the dataset."""
        self._listed: dict[str, Version] = {}
        self._witnesses: dict[str, _Rights] = {}
        self._cut_short_at_ns: int | None = None
        """When the listing was made, if it lacks some files."""
        self._inodes: dict[str, int] = {}
        """Those of the usual folders, which are often links to somewhere else."""

    def _list(self) -> None:
        began_ns, files = time.time_ns(), versions_under(self.name)
        folders = {name: version_at(f"{self.name}/{name}") for name in USUAL_FOLDERS}
        self._inodes = {name: version.inode for name, version in folders.items() if version}
        self._listed = dict(islice(files, MAX_LISTED))
        self._cut_short_at_ns = began_ns if next(files, None) else None

    def _open(self, relative: str) -> Source:
        pin = self._pin(relative)
        file = LocalFile(pin.path, self._counters, pin)
        is_spare = len(self._pins) > MAX_PINS and relative in self._pins and relative not in self._witnesses
        if is_spare and (packed := _packed(pin)):
            self._packed[relative] = packed
            self._pins.pop(relative, None)
        return file

    def _pin(self, relative: str) -> Pin:
        if pin := self._pins.get(relative):
            return pin
        path = os.path.join(self.name, relative)
        if packed := self._packed.get(relative):
            return _unpacked(path, packed)
        if (version := self._listed.get(relative)) is None:
            version = self._unlisted(relative)
        return self._pins.setdefault(relative, Pin.to(path, version))

    def _unlisted(self, relative: str) -> Version:
        """Nothing says what this file was, so the dataset must still be the one that was opened."""
        path = os.path.join(self.name, relative)
        try:
            version = _file_version(path)
        except MissingFileError:
            if self._was_removed(relative):
                raise removed_error(path) from None
            raise
        if not self._first:
            self._begin(relative, version)
            return version
        self._open(self._first)
        if self._cut_short_at_ns and (self._was_moved_in(relative) or self._was_written(version)):
            raise changed_error(path)
        return version

    def _is_late(self, time_ns: int) -> bool:
        """Whether it is after a listing that was cut short. A time in the future tells nothing."""
        return self._cut_short_at_ns is not None and self._cut_short_at_ns < time_ns <= time.time_ns()

    def _way_to(self, relative: str) -> list[str]:
        """The root, each folder below it, and the file."""
        return list(accumulate(relative.split("/"), "{}/{}".format, initial=self.name))

    def _was_removed(self, relative: str) -> bool:
        nearest = next(filter(None, map(version_at, reversed(self._way_to(relative)))), None)
        return self._cut_short_at_ns is not None and (
            nearest is None or self._is_late(nearest.modified_ns) or self._was_moved_in(relative)
        )

    def _was_moved_in(self, relative: str) -> bool:
        """Whether the file, or a folder or link on the way to it, may have taken another's place."""
        way = self._way_to(relative)
        inode = self._inodes.get(relative.partition("/")[0])
        if inode and ((top := version_at(way[1])) is None or top.inode != inode):
            return True
        return any(
            (outer := version_at(folder))
            and self._is_late(outer.modified_ns)
            and (inner := version_at(entry, follow_links=False))
            and self._is_late(inner.changed_ns)
            for folder, entry in pairwise(way)
        )

    def _was_written(self, version: Version) -> bool:
        if self._is_late(version.modified_ns):
            return True
        return self._is_late(version.changed_ns) and not self._has_other_rights()

    def _has_other_rights(self) -> bool:
        """Whether a chmod or a link of the whole folder has reached the witnesses, and spared their bytes.

        A copy over the folder that restores the times also moves every status, but changes no rights.
        """
        return self._with_rights(self._witnesses) != self._witnesses and all(
            (now := version_at(pin.path)) and self._is_late(now.changed_ns) and pin.holds(now)
            for pin in map(self._pin, self._witnesses)
        )

    def _with_rights(self, files: Iterable[str]) -> dict[str, _Rights]:
        return {name: _rights(f"{self.name}/{name}") for name in files}

    def _begin(self, first: str, version: Version) -> None:
        self._pins[first], self._first = Pin.to(os.path.join(self.name, first), version), first
        self._list()
        spread = islice(self._listed, 0, None, len(self._listed) // WITNESSES + 1)
        self._witnesses = self._with_rights([first, *spread])
        for pin in map(self._pin, self._witnesses):
            pin.holds(pin.version)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {
            "_pins": self._pins | {name: self._pin(name).for_travel() for name in self._witnesses},
            "_packed": self._packed.copy(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        first = self._pins.get(self._first)
        if first and (now := version_at(first.path)) and not first.holds(now):
            self._take_copy()

    def _take_copy(self) -> None:
        """If all the witnesses agree, keep to the files that are here, but for those of another size."""
        here = {name: copy(pin) for name in self._witnesses if version_at((pin := self._pins[name]).path)}
        if all(pin.take_copy() for pin in here.values()):
            before = self._listed | {name: self._pin(name).version for name in (*self._pins, *self._packed)}
            self._list()
            self._listed |= {
                name: before[name]
                for name, version in self._listed.items()
                if before.get(name, version).size != version.size
            }
            self._pins, self._packed, self._witnesses = here, {}, self._with_rights(here)

    def files_under(self, relative: str) -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self.name).as_posix()
            for folder, _, names in os.walk(os.path.join(self.name, relative), followlinks=True)
            for name in names
        )

    def first_files(self) -> list[str]:
        found, folders, left = list[str](), [""], 2 * MAX_LISTED
        for folder in folders:
            with suppress(OSError), os.scandir(os.path.join(self.name, folder)) as entries:
                for entry in islice(entries, left):
                    left -= 1
                    if not entry.is_dir():
                        found.append(folder + entry.name)
                    elif folder.count("/") < 3:
                        folders.append(f"{folder}{entry.name}/")
        return found

    def files_at_top(self) -> list[str]:
        return sorted(next(os.walk(self.name), ("", [], list[str]()))[2])

    def open_width(self) -> int:
        return default_parallelism()
