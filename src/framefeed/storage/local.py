"""Files on disk.

A descriptor lives for one read. That costs a few microseconds, and in return there are never more
descriptors than threads, nothing to inherit across a fork, and every read sees a replaced file.
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from framefeed.counters import Counters
from framefeed.errors import MissingFileError, StorageError
from framefeed.storage.source import Folder, Source
from framefeed.threads import default_parallelism

_SAMPLES = 16
_SAMPLE_BYTES = 1 << 14


def _storage_error(path: str, error: OSError) -> StorageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingFileError(f"{path}: no such file. Check the path, or copy the file again.")
    return StorageError(f"{path}: {error.strerror}. Check the file's permissions and its disk.")


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _fingerprint(path: str, version: tuple[int, int, int]) -> bytes | None:
    """A digest of the size and of evenly spread samples, with both ends. None if this version is gone."""
    with suppress(OSError), open(path, "rb", 0, opener=lambda *_: os.open(path, os.O_NONBLOCK)) as file:
        digest, last = hashlib.sha256(b"%d" % version[0]), max(0, version[0] - _SAMPLE_BYTES)
        for offset in sorted({last * n // (_SAMPLES - 1) for n in range(_SAMPLES)}):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        if _version(os.fstat(file.fileno())) == version:
            return digest.digest()
    return None


class LocalFile(Source):
    """A pickle also takes a copy of the file at the same path, as each node of a cluster may hold."""

    _fingerprint: bytes | None = None

    def __init__(self, path: str, counters: Counters) -> None:
        self.name = path
        self._path = os.path.abspath(path)
        self._counters = counters
        try:
            status = os.stat(path)
        except OSError as error:
            raise _storage_error(path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{path}: this is a folder, pipe or device. Give the path of a file.")
        self.size = status.st_size
        self._version = _version(status)
        # The change time also catches a rewrite that kept the size and restored the modification time.
        self.identity = f"{self._path}:{self._version}:{status.st_ctime_ns}"

    def __getstate__(self) -> dict[str, Any]:
        self._fingerprint = self._fingerprint or _fingerprint(self._path, self._version)
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with suppress(OSError):
            here = _version(os.stat(self._path))
            if (
                here != self._version
                and self._fingerprint
                and self._fingerprint == _fingerprint(self._path, here)
            ):
                self._version = here

    def read(self, offset: int, length: int) -> bytes:
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = os.pread(descriptor, length, offset)
                while len(data) < length and (
                    more := os.pread(descriptor, length - len(data), offset + len(data))
                ):
                    data += more
                version = _version(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _storage_error(self.name, error) from None
        if version != self._version or len(data) != length:
            raise StorageError(f"{self.name}: the file changed after it was opened. Open it again.")
        self._counters._count_read(length)
        return data


class LocalFolder(Folder):
    def __init__(self, path: str, counters: Counters) -> None:
        self.name = os.path.abspath(path)
        self._counters = counters

    def _open(self, relative: str) -> Source:
        return LocalFile(os.path.join(self.name, relative), self._counters)

    def files_under(self, relative: str) -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self.name).as_posix()
            for folder, _, names in os.walk(os.path.join(self.name, relative), followlinks=True)
            for name in names
        )

    def open_width(self) -> int:
        return default_parallelism()
