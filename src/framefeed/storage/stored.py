"""The user's cache folder, and the one way in which files are stored in it.

Everything here can be worked out again. A file is named by a digest of its key, lies in a folder that names
its format's version, begins with a checksum of its name and content, and takes its place in one step. So
processes and machines may share the folder, and a file that is damaged or cannot be written is only a miss.
"""

import hashlib
import json
import math
import os
import struct
import tempfile
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from framefeed.storage.shared_file import locked, opened
from framefeed.storage.source import Buffer, ignoring_os_errors

T = TypeVar("T")

MAX_FOLDER_BYTES = 1 << 32
_MALFORMED = (OSError, ValueError, TypeError, LookupError, RecursionError, struct.error)


def cache_home() -> Path:
    """$FRAMEFEED_CACHE_HOME, or else framefeed in $XDG_CACHE_HOME or ~/.cache. It may not exist yet."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "framefeed")
    return Path(os.path.expanduser(os.environ.get("FRAMEFEED_CACHE_HOME") or default))


def stored_path(folder: str, key: str, suffix: str) -> Path:
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return cache_home() / folder / (digest + suffix)


def by_last_use(folder: Path, pattern: str = "*") -> list[tuple[Path, os.stat_result]]:
    """The folder's files, beginning with the one that was used longest ago."""
    files = []
    for path in folder.glob(pattern):
        with suppress(OSError):
            files.append((path, path.lstat()))
    return sorted(files, key=lambda file: file[1].st_mtime)


class StoredFormat(ABC):
    """One version of one kind of file. A key must hold the identity of all that the content rests on."""

    _checksum_bytes: int

    def __init__(self, folder: str, suffix: str, max_age_s: float = math.inf) -> None:
        self._folder, self._suffix, self._max_age_s = folder, suffix, max_age_s

    @abstractmethod
    def _checksum(self, name: bytes, body: Buffer) -> bytes: ...

    def _is_usable(self, status: os.stat_result) -> bool:
        return time.time() - status.st_mtime <= self._max_age_s

    def path(self, key: str) -> Path:
        return stored_path(self._folder, key, self._suffix)

    def _read(self, path: Path, parse: Callable[[memoryview], T]) -> T | None:
        with suppress(*_MALFORMED), path.open("rb") as file:
            data = memoryview(file.read() if self._is_usable(os.fstat(file.fileno())) else b"")
            body = data[self._checksum_bytes :]
            if data[: self._checksum_bytes] == self._checksum(path.name.encode(), body):
                return parse(body)
        return None

    def _write(self, key: str, body: bytes) -> None:
        path = self.path(key)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([self._checksum(path.name.encode(), body), body])
                os.replace(partial, path)
            except BaseException:
                os.unlink(partial)
                raise
            # Looking at every file is slow, so it is done about once for each 64 MiB that is written.
            if int(path.name[:8], 16) % (1 << 26) < max(len(body), 4096):
                self.prune()

    def prune(self, limit: int = MAX_FOLDER_BYTES) -> None:
        """Remove the files that are too old, and then those used longest ago, until the rest fit."""
        for path, status in reversed(by_last_use(cache_home() / self._folder)):
            limit -= status.st_size
            if limit < 0 or (path.suffix == self._suffix and time.time() - status.st_mtime > self._max_age_s):
                path.unlink(missing_ok=True)


class IndexFormat(StoredFormat):
    """A u32 CRC-32, the u32 length of a JSON header, that header padded to 8 bytes, and then flat arrays."""

    _checksum_bytes = 4

    def __init__(self, name_and_version: str) -> None:
        super().__init__(f"indexes/{name_and_version}", ".index")

    def _checksum(self, name: bytes, body: Buffer) -> bytes:
        return struct.pack("<I", zlib.crc32(memoryview(body)[4:], zlib.crc32(name)))

    def load(self, key: str, parse: Callable[[Any, memoryview], T]) -> T | None:
        """`parse` gets the header and the bytes after it."""
        path = self.path(key)

        def split(body: memoryview) -> T:
            with suppress(OSError):
                os.utime(path)
            end = 4 + struct.unpack_from("<I", body)[0]
            return parse(json.loads(bytes(body[4:end])), body[end:])

        return self._read(path, split)

    def save(self, key: str, header: Mapping[str, Any], parts: Iterable[bytes]) -> None:
        text = json.dumps(header, default=int).encode()
        text += b" " * (-len(text) % 8)
        self._write(key, b"".join([struct.pack("<I", len(text)), text, *parts]))


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


class PrivateFormat(StoredFormat):
    """Sixteen hexadecimal digits of a SHA-256, a newline, and a JSON value that may be a secret.

    The folder and its files are the user's alone. One that another user could read or write is not used.
    """

    _checksum_bytes = 17

    def _checksum(self, name: bytes, body: Buffer) -> bytes:
        return hashlib.sha256(name + body).hexdigest()[:16].encode() + b"\n"

    def _is_usable(self, status: os.stat_result) -> bool:
        return super()._is_usable(status) and _is_private(status)

    @contextmanager
    def entry(self, key: str, patience_s: float) -> Iterator[tuple[Any, Callable[[Any], None]]]:
        """Gives the stored value or None, and a function that stores another.

        Other threads and processes wait until the block ends, or for `patience_s` at most.
        """
        path, is_private = self.path(key), False
        with ExitStack() as stack:
            with suppress(OSError):
                cache_home().mkdir(parents=True, exist_ok=True)
                for folder in reversed(path.parents[:2]):
                    folder.mkdir(0o700, exist_ok=True)
                if _is_private(path.parent.lstat()):
                    descriptor = stack.enter_context(opened(path, os.O_RDWR | os.O_CREAT))
                    if is_private := _is_private(os.fstat(descriptor)):
                        stack.enter_context(locked(descriptor, patience_s))
            if is_private:
                value = self._read(self.path(key), lambda body: json.loads(bytes(body)))
                yield value, lambda new: self._write(key, json.dumps(new).encode())
            else:
                yield None, lambda _: None


def lies_in(path: str | os.PathLike[str], source: str) -> bool:
    """Whether `path` leads through `source`, to where its links lead, or into any LeRobot dataset.

    This is the guard that keeps framefeed from writing into a user's data.
    """
    guarded, written = _real_places(source), Path(os.path.abspath(path))
    # A folder that ".." steps out of again would still be made.
    made = [folder for folder in Path(path).parents if not os.path.exists(folder)]
    stops = [Path(os.path.realpath(each)) for each in (path, *made, written, *written.parents)]
    return any(
        str(place) in guarded or os.path.isfile(place / "meta/info.json")
        for place in {place for stop in stops for place in (stop, *stop.parents)}
    )


def _real_places(source: str) -> set[str]:
    places = {os.path.realpath(source)}
    waiting = [os.path.join(source, part) for part in ("meta", "data", "videos", "images")]
    while waiting:
        if (place := os.path.realpath(waiting.pop())) not in places:
            places.add(place)
            with ignoring_os_errors(place), os.scandir(place) as entries:
                waiting += [entry.path for entry in entries if entry.is_symlink() or entry.is_dir()]
    return places
