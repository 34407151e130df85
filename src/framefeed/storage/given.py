"""Bytes, arrays and open files that a caller hands over, as sources. A file stays the caller's to close."""

import hashlib
import io
import mmap
import os
import secrets
import tempfile
import zlib
from abc import abstractmethod
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.counters import Counters
from framefeed.errors import BadTypeError, BadValueError, StorageError
from framefeed.executor import BusyError, CancellableLock
from framefeed.process import ProcessLocal
from framefeed.storage.local import LocalFile
from framefeed.storage.source import Buffer, Source, SpanSource, changed_error, check_descriptors
from framefeed.storage.urls import shown

MAX_PICKLED_BYTES = 1 << 30
_HEAD_BYTES = 4096
_OTHERWISE = "or pass a path, an ff.ByteSpan or the file's bytes."


class SeekableFile(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def seek(self, offset: int, whence: int, /) -> object: ...

    def tell(self) -> int: ...


Given: TypeAlias = bytes | bytearray | memoryview | SeekableFile

# One for all file objects, since the members of an archive share their archive's position.
_file_objects = ProcessLocal(CancellableLock)


def open_given(given: Any, counters: Counters) -> Source:
    if type(given) is io.BytesIO and not given.closed:
        given = given.getvalue()  # This copies nothing until the file is written to.
    if hasattr(given, "read"):
        return _open_file(given, counters)
    if hasattr(given, "__array__"):  # An array or a tensor.
        if str(getattr(given, "dtype", "")).removeprefix("torch.") != "uint8" or given.ndim != 1:
            raise BadTypeError("An array must hold the bytes of a video file: uint8, in one dimension.")
        given = np.asarray(given).tobytes()
    if not isinstance(given, bytes | bytearray | memoryview):
        raise BadTypeError(f"Expected a path, a URL, bytes or a seekable file, not {type(given).__name__}.")
    data = bytes(given)
    return MemorySource(data, f"<{len(data):,} bytes>", secrets.token_hex(16), counters)


def _open_file(file: Any, counters: Counters) -> Source:
    label = getattr(file, "name", None)
    name = shown(label) if isinstance(label, str) and label else f"<{type(file).__name__}>"
    if getattr(file, "closed", False):
        raise _closed_error(name)
    if isinstance(file, io.TextIOBase) or not getattr(file, "readable", lambda: True)():
        raise BadTypeError(f'{name} is not open for reading bytes. Open it with mode "rb".')
    if not (hasattr(file, "seek") and hasattr(file, "tell") and getattr(file, "seekable", lambda: True)()):
        raise BadTypeError(f"{name} cannot seek. Read it, and pass its bytes instead.")
    inner: Any = file.file if isinstance(file, tempfile._TemporaryFileWrapper) else file
    raw = inner.raw if type(inner) in (io.BufferedReader, io.BufferedRandom) else inner
    # A gzip file has a descriptor too, but to other bytes than it gives.
    return (_DiskFile if type(raw) is io.FileIO else FileObject)(file, name, counters)


def _closed_error(name: str) -> StorageError:
    remedy = f"Keep it open for as long as the video is read, {_OTHERWISE}"
    return StorageError(f"{name}: the file has been closed.", kind="closed", file=name, remedy=remedy)


class MemorySource(Source):
    is_versioned = False

    def __init__(self, data: bytes, name: str, identity: str, counters: Counters) -> None:
        self.name, self.size, self.identity = name, len(data), identity
        self._data, self._counters = data, counters

    def read(self, offset: int, length: int) -> Buffer:
        self._counters._count_read(length)
        return memoryview(self._data)[offset : offset + length]


class _OpenFile(Source):
    """All of it, from byte 0. It pickles as its bytes."""

    is_versioned = False

    def __init__(self, file: Any, name: str, counters: Counters) -> None:
        self.name, self.identity = name, secrets.token_hex(16)
        self._file, self._counters = file, counters
        self._version = self._checked_read(0, 0)[1]
        self.size = self._version[0]

    @abstractmethod
    def _read(self, offset: int, length: int) -> tuple[bytes, tuple[int, ...]]:
        """As many of these bytes as there are; and then the file's size, and whatever else tells a change."""

    def _checked_read(self, offset: int, length: int) -> tuple[bytes, tuple[int, ...]]:
        try:
            return self._read(offset, length)
        except (StorageError, BusyError, CancelledError):
            raise
        except Exception as error:
            if getattr(self._file, "closed", False):
                raise _closed_error(self.name) from None
            check_descriptors(self.name, error)
            cause = f"{self.name}: reading the file raised {type(error).__name__}."
            remedy = f"Check that it is still open and sound, {_OTHERWISE}"
            raise StorageError(cause, kind="unreadable", file=self.name, remedy=remedy) from error

    def read(self, offset: int, length: int) -> Buffer:
        data, version = self._checked_read(offset, length)
        if len(data) != length or version != self._version:
            raise changed_error(self.name)
        self._counters._count_read(length)
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        if self.size > MAX_PICKLED_BYTES:
            raise BadValueError(
                f"{self.name}: an open file pickles as its bytes, and its {self.size:,} are past the limit "
                f"of {MAX_PICKLED_BYTES:,}. Pass a path or an ff.ByteSpan instead."
            )
        return MemorySource, (self.read(0, self.size), self.name, self.identity, self._counters)


class _DiskFile(_OpenFile):
    """Read through its descriptor, whose position is left alone. So threads and forks may share it."""

    def __init__(self, file: Any, name: str, counters: Counters) -> None:
        file.flush()
        super().__init__(file, name, counters)

    def _read(self, offset: int, length: int) -> tuple[bytes, tuple[int, ...]]:
        data = b""
        while more := os.pread(self._file.fileno(), length - len(data), offset + len(data)):
            data += more
        # Asked for anew, since a descriptor that was closed meanwhile may be another file's.
        status = os.fstat(self._file.fileno())
        return data, (status.st_size, status.st_mtime_ns)


class FileObject(_OpenFile):
    """Read by `seek` and `read`. Its owner may use it between calls, so it must not be read ahead of them."""

    def __init__(self, file: Any, name: str, counters: Counters) -> None:
        self._pid = os.getpid()
        self._left_at: int | None = None
        self._seen: tuple[int, ...] = ()
        super().__init__(file, name, counters)

    def _read(self, offset: int, length: int) -> tuple[bytes, tuple[int, ...]]:
        if os.getpid() != self._pid:
            raise StorageError(
                f"{self.name}: a file object cannot be read after a fork, which may share its position.",
                kind="unsupported",
                file=self.name,
                remedy=f"Open it in the worker, {_OTHERWISE}",
            )
        file = self._file
        with _file_objects.get():
            # A look costs a compressed file a whole pass, so it is taken only once another has used the file.
            if file.tell() != self._left_at:
                file.seek(0, os.SEEK_END)
                self._seen = file.tell(), zlib.crc32(self._bytes(0, _HEAD_BYTES))
            data = self._bytes(offset, length)
            self._left_at = file.tell() if file.tell() < self._seen[0] else None  # A rewrite ends there too.
            return data, self._seen

    def _bytes(self, offset: int, length: int) -> bytes:
        parts = []
        self._file.seek(offset, os.SEEK_SET)
        while length > 0 and (part := self._file.read(length)):
            parts.append(part)
            length -= len(part)
        return b"".join(parts)


def _digest(array: NDArray[Any]) -> str:
    return f"array:{hashlib.sha256(array.data).hexdigest()}"


class _InMemory(Source):
    """It holds an array, and not bytes, since helpers map a source's arrays from one shared copy."""

    def __init__(self, array: NDArray[Any], name: str, is_versioned: bool) -> None:
        self._bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.name, self.size, self.is_versioned = name, len(self._bytes), is_versioned
        self.identity = _digest(self._bytes) if is_versioned else f"array:{secrets.token_hex(16)}"

    def read(self, offset: int, length: int) -> Buffer:
        return self._bytes[offset : offset + length].data


def _has_lost_its_name(whole: np.memmap[Any, Any]) -> bool:
    """Whether the mapped file is known to have been moved or removed since."""
    begin = whole.ctypes.data - whole.offset % mmap.ALLOCATIONGRANULARITY
    end = whole.ctypes.data + whole.nbytes
    with suppress(OSError):
        now = os.readlink(f"/proc/self/map_files/{begin:x}-{end + -end % mmap.PAGESIZE:x}")
        return now != os.path.realpath(whole.filename or "")
    return False


def mapped_file(array: NDArray[Any], counters: Counters, is_versioned: bool = False) -> Source | None:
    """The part of a file that holds just this array's values, in order, if there is one."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # The changes to a copy-on-write mapping are not in its file.
    if not (isinstance(whole, np.memmap) and whole.mode != "c" and array.flags.c_contiguous and array.size):
        return None
    if not (whole.filename and os.path.isfile(whole.filename)) or _has_lost_its_name(whole):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    if is_versioned:  # A write through any mapping moves the file's times only if it finds its page clean.
        with suppress(OSError), open(whole.filename, "rb") as opened:
            os.fsync(opened)
    file = LocalFile(os.fspath(whole.filename), counters)
    if offset + array.nbytes > file.size:
        return None
    span, ends = SpanSource(file, offset, array.nbytes), (array[:1].tobytes(), array[-1:].tobytes())
    # Where the system does not say which file is mapped, only this tells that another has taken the name.
    is_same = ends == (span.read(0, len(ends[0])), span.read(span.size - len(ends[1]), len(ends[1])))
    return span if is_same else None


def array_source(array: NDArray[Any], name: str, counters: Counters, is_versioned: bool) -> Source:
    """If it `is_versioned`, an array in memory is known by a digest, so that a later run finds its frames."""
    if (file := mapped_file(array, counters, is_versioned)) is None:
        return _InMemory(array, name, is_versioned)
    if is_versioned and array.flags.writeable:  # On tmpfs, its writes leave the file's times alone.
        file.identity = _digest(array)
    return file
