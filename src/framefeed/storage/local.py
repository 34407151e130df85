"""Files on disk, each pinned to the version that was first seen.

A version is told from another by the file's status, by samples of its bytes, or by all of them.

A descriptor lives for one read. That costs a few microseconds, and in return there are never more
descriptors than threads, nothing to inherit across a fork, and every read sees a replaced file.
"""

import hashlib
import os
import re
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from framefeed.counters import Counters
from framefeed.errors import MissingFileError, StorageError
from framefeed.executor import check_stop
from framefeed.storage.source import (
    Folder,
    Source,
    changed_error,
    check_descriptors,
    ignoring_os_errors,
    removed_error,
)

# Opening takes no longer for a folder with more files than this. The others are judged by their times.
MAX_LISTED = 1000
# This many files, spread over the listing, are fingerprinted with it. A copy of the folder is known by them.
SAMPLED_FILES = 24
MAX_PINS = 4096
_PACKED = struct.Struct("=qqQq32s")
_IDENTITY = re.compile(r"(/.*?):\((\d+), (-?\d+), (\d+)\):(-?\d+)", re.DOTALL)
_PIECE_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 14
USUAL_FOLDERS = ("data", "videos", "meta")

_Rights: TypeAlias = tuple[int, ...]


class Version(NamedTuple):
    size: int
    modified_ns: int
    inode: int
    changed_ns: int
    """It moves with a rewrite that restores the modification time, but also with a chmod or a new link."""

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)


def version_at(path: str, *, follow_links: bool = True) -> Version | None:
    try:
        return Version.of(os.stat(path, follow_symlinks=follow_links))
    except OSError:
        return None


def versions_under(root: str) -> Iterator[tuple[str, Version]]:
    """Each file that is not hidden, by relative path, the usual folders first. Links are followed."""
    waiting, seen = ["", *(f"{name}/" for name in USUAL_FOLDERS)], set[tuple[int, int]]()
    while waiting:
        prefix = waiting.pop()
        with ignoring_os_errors(root), os.scandir(f"{root}/{prefix}") as entries:
            folder = os.stat(f"{root}/{prefix}")
            if (folder.st_dev, folder.st_ino) in seen:
                continue
            seen.add((folder.st_dev, folder.st_ino))
            for entry in entries:
                with suppress(OSError):
                    if entry.name.startswith("."):
                        continue
                    if entry.is_dir():
                        waiting.append(f"{prefix}{entry.name}/")
                    else:
                        yield prefix + entry.name, Version.of(entry.stat())


class FileVersion(NamedTuple):
    path: str
    version: Version

    @property
    def identity(self) -> str:
        """It is part of the keys of stored files, so its form is fixed."""
        return f"{self.path}:{self.version[:3]}:{self.version.changed_ns}"

    @classmethod
    def at_start_of(cls, text: str) -> "FileVersion | None":
        """That whose identity `text` begins with, as the identity of each stream in a local file does."""
        found = _IDENTITY.match(text)
        return cls(found[1], Version(*map(int, found.groups()[1:]))) if found else None

    @property
    def is_current(self) -> bool:
        return version_at(self.path) == self.version

    def fingerprint(self, samples: int = 2) -> str | None:
        """A digest of evenly spread samples, or of all of a small file. None if this version is gone.

        The two ends cost no seek, since a container has its tables there.
        """
        if self.version.size <= _SAMPLES * _SAMPLE_BYTES:
            return self.content()
        last = self.version.size - _SAMPLE_BYTES
        return self._digest([last * n // (samples - 1) for n in range(samples)], _SAMPLE_BYTES)

    def content(self) -> str | None:
        """A digest of every byte. None if this version is gone."""
        return self._digest(range(0, self.version.size, _PIECE_BYTES), _PIECE_BYTES)

    def _digest(self, offsets: Iterable[int], length: int) -> str | None:
        digest = hashlib.sha256(b"%d" % self.version.size)
        with ignoring_os_errors(self.path):
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                for offset in offsets:
                    check_stop()
                    digest.update(os.pread(descriptor, length, offset))
                if Version.of(os.fstat(descriptor)) == self.version:
                    return digest.hexdigest()
            finally:
                os.close(descriptor)
        return None


def files_in(*folders: str) -> Iterator[FileVersion]:
    for folder in folders:
        yield from (FileVersion(f"{folder}/{name}", version) for name, version in versions_under(folder))


def files_of(identities: Iterable[str]) -> list[FileVersion]:
    """The local files that hold the streams with these identities."""
    return list(dict.fromkeys(filter(None, map(FileVersion.at_start_of, identities))))


@dataclass(slots=True)
class Pin:
    """The version of a file that a reader keeps to. Threads may race on it, to the same end."""

    path: str
    version: Version
    """As last seen."""
    identity: str
    fingerprint: str | None = None
    samples: str | None = None
    """A closer fingerprint, by which a copy is known."""

    @classmethod
    def to(cls, path: str, version: Version) -> "Pin":
        return cls(path, version, FileVersion(path, version).identity)

    def matches(self, now: Version) -> bool:
        """Only the bytes can tell a chmod from a rewrite that restores the time, or a touch from any rewrite.

        The first is so rare that samples settle it. The second needs every byte.
        """
        before = self.version
        if now == before and self.fingerprint:
            return True
        if (now.size, now.inode) != (before.size, before.inode):
            return False
        is_touched = now.modified_ns != before.modified_ns
        if is_touched and not (self.fingerprint and now.size <= _SAMPLES * _SAMPLE_BYTES):
            return False
        if (fingerprint := FileVersion(self.path, now).fingerprint()) is None:
            # The status has moved again, or it cannot be read. The next look settles it.
            return not is_touched
        if self.fingerprint not in (None, fingerprint):
            return False
        self.version, self.fingerprint = now, fingerprint
        return True

    def for_pickle(self) -> "Pin":
        """Without its fingerprints if the file has changed here: what replaced it must not pass as a copy."""
        now = version_at(self.path)
        if now and not self.matches(now):
            return replace(self, version=self.version._replace(inode=-1), fingerprint=None, samples=None)
        self.samples = self.samples or FileVersion(self.path, self.version).fingerprint(_SAMPLES)
        return self

    def accept_copy(self) -> bool:
        """Keep to the file that is at the path now, if it is the same or has the same samples."""
        if (now := version_at(self.path)) is None:
            return False
        if self.matches(now):
            return True
        copy = FileVersion(self.path, now)
        if not self.samples or self.samples != copy.fingerprint(_SAMPLES):
            return False
        self.version, self.identity = now, copy.identity
        return True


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
    check_descriptors(name, error)
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        remedy = "Check the file's permissions and its disk."
        return StorageError(f"{name}: {error.strerror}.", kind="unreadable", file=name, remedy=remedy)
    if was_there:
        return removed_error(name)
    remedy = "Check the path, or restore the file."
    return MissingFileError(f"{name}: no such file.", kind="missing_file", file=name, remedy=remedy)


def _unless_absent(error: OSError) -> None:
    """A folder that cannot be listed must not pass for an empty one."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise _storage_error(error.filename, error, was_there=False) from None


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
    """A pickle also accepts a copy of the file at the same path, as each node of a cluster may hold."""

    def __init__(self, path: str, counters: Counters, pin: Pin | None = None) -> None:
        """The default is to keep to the version that is there now."""
        self.name = path
        self._counters = counters
        now = _file_version(path, was_there=pin is not None)
        self._pin = pin or Pin.to(os.path.abspath(path), now)
        self.size, self.identity = now.size, self._pin.identity
        if not self._pin.matches(now):
            raise changed_error(path)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pin": self._pin.for_pickle()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._pin.accept_copy()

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
        if len(data) != length or not self._pin.matches(now):
            raise changed_error(self.name)
        self._counters._count_read(length)
        return data


class LocalFolder(Folder):
    """A dataset's folder as it was when its first file was opened.

    Most of its files are opened long after its metadata was read, and again by each helper and worker. So
    their versions are listed at the start, and the list travels. A pickle also accepts a copy of the whole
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
        self._sampled: dict[str, _Rights] = {}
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
        is_spare = len(self._pins) > MAX_PINS and relative in self._pins and relative not in self._sampled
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
        """Whether a chmod or a link of the whole folder reached the sampled files, and spared their bytes.

        A copy over the folder that restores the times also moves every status, but changes no rights.
        """
        return self._with_rights(self._sampled) != self._sampled and all(
            (now := version_at(pin.path)) and self._is_late(now.changed_ns) and pin.matches(now)
            for pin in map(self._pin, self._sampled)
        )

    def _with_rights(self, files: Iterable[str]) -> dict[str, _Rights]:
        return {name: _rights(f"{self.name}/{name}") for name in files}

    def _begin(self, first: str, version: Version) -> None:
        self._pins[first], self._first = Pin.to(os.path.join(self.name, first), version), first
        self._list()
        spread = islice(self._listed, 0, None, len(self._listed) // SAMPLED_FILES + 1)
        self._sampled = self._with_rights([first, *spread])
        for pin in map(self._pin, self._sampled):
            pin.matches(pin.version)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {
            "_pins": self._pins | {name: self._pin(name).for_pickle() for name in self._sampled},
            "_packed": self._packed.copy(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        first = self._pins.get(self._first)
        if first and (now := version_at(first.path)) and not first.matches(now):
            self._accept_copy()

    def _accept_copy(self) -> None:
        """If all the sampled files agree, keep to the files that are here, but for those of another size."""
        here = {name: copy(pin) for name in self._sampled if version_at((pin := self._pins[name]).path)}
        if all(pin.accept_copy() for pin in here.values()):
            before = self._listed | {name: self._pin(name).version for name in (*self._pins, *self._packed)}
            self._list()
            self._listed |= {
                name: before[name]
                for name, version in self._listed.items()
                if before.get(name, version).size != version.size
            }
            self._pins, self._packed, self._sampled = here, {}, self._with_rights(here)

    def files_under(self, relative: str) -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self.name).as_posix()
            for folder, _, names in os.walk(
                os.path.join(self.name, relative), onerror=_unless_absent, followlinks=True
            )
            for name in names
        )

    def first_files(self) -> list[str]:
        found, folders, left = list[str](), [""], 2 * MAX_LISTED
        for folder in folders:
            with ignoring_os_errors(self.name), os.scandir(os.path.join(self.name, folder)) as entries:
                for entry in islice(entries, left):
                    left -= 1
                    if not entry.is_dir():
                        found.append(folder + entry.name)
                    elif folder.count("/") < 3:
                        folders.append(f"{folder}{entry.name}/")
        return found

    def files_at_top(self) -> list[str]:
        return sorted(next(os.walk(self.name, onerror=_unless_absent), ("", [], list[str]()))[2])

    def folders_in(self, relative: str) -> list[str]:
        walk = os.walk(os.path.join(self.name, relative), onerror=_unless_absent)
        return sorted(next(walk, ("", list[str](), []))[1])
