"""Files on disk, each pinned to the version that was first seen.

A descriptor lives for one read. That costs a few microseconds, and in return there are never more
descriptors than threads, nothing to inherit across a fork, and every read sees a replaced file.
"""

import os
import stat
import time
from contextlib import suppress
from copy import copy
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from framefeed.counters import Counters
from framefeed.errors import MissingFileError, StorageError
from framefeed.storage.source import Folder, Source, changed_error
from framefeed.storage.versions import Pin, Version, version_at, versions_under
from framefeed.threads import default_parallelism

# A listing takes in this many files, and then as many more as its time allows.
ALWAYS_LISTED = 1000
LISTING_S = 0.05
# This many files, spread over the listing, are fingerprinted with it. A copy of the folder is known by them.
WITNESSES = 24


def _storage_error(name: str, error: OSError, *, was_there: bool) -> StorageError:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        remedy = "Check the file's permissions and its disk."
        return StorageError(f"{name}: {error.strerror}.", kind="unreadable", file=name, remedy=remedy)
    if was_there:
        cause, remedy = "no such file: it was removed after it was opened", "Restore it, and open it again."
        return MissingFileError(f"{name}: {cause}.", kind="changed", file=name, remedy=remedy)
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
        self._first = ""
        """The first file that was opened, which stands for the dataset."""
        self._listed: dict[str, Version] = {}
        self._witnesses: list[str] = []
        self._cut_short_at_ns: int | None = None
        """When the listing was made, if it lacks some files."""

    def _list(self) -> None:
        began_ns, deadline = time.time_ns(), time.monotonic() + LISTING_S
        listed, cut_short_at_ns = dict[str, Version](), None
        for relative, version in versions_under(self.name):
            if len(listed) >= ALWAYS_LISTED and time.monotonic() > deadline:
                cut_short_at_ns = began_ns
                break
            listed[relative] = version
        self._listed, self._cut_short_at_ns = listed, cut_short_at_ns

    def _open(self, relative: str) -> Source:
        pin = self._pin(relative)
        return LocalFile(pin.path, self._counters, pin)

    def _pin(self, relative: str) -> Pin:
        if pin := self._pins.get(relative):
            return pin
        path = os.path.join(self.name, relative)
        if (version := self._listed.get(relative)) is None:
            version = _file_version(path)
            if not self._first:
                self._begin(relative, version)
            # Nothing says what this file was, so the dataset must still be the one that was opened.
            self._open(self._first)
            if self._cut_short_at_ns and self._is_new(relative, version, self._cut_short_at_ns):
                raise changed_error(path)
        return self._pins.setdefault(relative, Pin.to(path, version))

    def _is_new(self, relative: str, version: Version, listed_ns: int) -> bool:
        """Whether a file that the listing did not reach may have been written or moved into place since."""

        def is_late(time_ns: int) -> bool:
            return listed_ns < time_ns <= time.time_ns()  # A time in the future tells nothing.

        above = Path(self.name, relative).parents[: relative.count("/") + 1]
        if is_late(version.modified_ns) or any(
            inner and outer and is_late(inner.changed_ns) and is_late(outer.modified_ns)
            for inner, outer in pairwise([version, *(version_at(str(folder)) for folder in above)])
        ):
            return True
        # A chmod or a link of the whole folder has reached the witnesses too, and left their bytes alone.
        return is_late(version.changed_ns) and not all(
            (now := version_at(pin.path)) and is_late(now.changed_ns) and pin.holds(now)
            for pin in map(self._pin, self._witnesses)
        )

    def _begin(self, first: str, version: Version) -> None:
        self._pins[first], self._first = Pin.to(os.path.join(self.name, first), version), first
        self._list()
        self._witnesses = [first, *islice(self._listed, 0, None, len(self._listed) // WITNESSES + 1)]
        for pin in map(self._pin, self._witnesses):
            pin.holds(pin.version)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {
            "_pins": self._pins | {name: self._pin(name).for_travel() for name in self._witnesses}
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
            before = self._listed | {name: pin.version for name, pin in self._pins.items()}
            self._list()
            self._listed |= {
                name: before[name]
                for name, version in self._listed.items()
                if before.get(name, version).size != version.size
            }
            self._pins, self._witnesses = here, list(here)

    def files_under(self, relative: str) -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self.name).as_posix()
            for folder, _, names in os.walk(os.path.join(self.name, relative), followlinks=True)
            for name in names
        )

    def first_files(self) -> list[str]:
        found, folders, left = list[str](), [""], 2 * ALWAYS_LISTED
        for folder in folders:
            with suppress(OSError), os.scandir(os.path.join(self.name, folder)) as entries:
                for entry in islice(entries, left):
                    left -= 1
                    if not entry.is_dir():
                        found.append(folder + entry.name)
                    elif folder.count("/") < 3:
                        folders.append(f"{folder}{entry.name}/")
        return found

    def open_width(self) -> int:
        return default_parallelism()
