"""What has been read or worked out from a dataset's files, in one copy for all of a machine's processes.

The records lie in a file with no path, so the kernel frees it when its last holder exits or is killed. It is
in memory while all such files fit one budget. Otherwise it is in the temporary folder, and the kernel keeps
as much of it in memory as it has room for. Format version 2, in the machine's byte order:

    buckets  a power of two of u64: the offset of the latest record whose digest leads there, or 0
    records  each a 16-byte digest of its key, the u64 offset of the record before it in its bucket, a u64
             length, and then so many bytes, padded to a multiple of 8

No byte of a record is written twice, and its bucket points to it only once it is whole. So readers take no
lock, and a process may be stopped or killed at any point. Writers to one bucket take turns. One that is
stopped in its turn is passed over, and may then drop later records, which whoever misses them makes again.
"""

import errno
import fcntl
import hashlib
import os
import struct
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import StorageError, printable
from framefeed.executor import check_stop
from framefeed.process import ProcessLocal
from framefeed.storage import shared_file
from framefeed.storage.mapping import HAS_MEMORY_FILES, SharedMapping, create_memory_file, map_file
from framefeed.storage.source import check_descriptors

# Raise this too when what any record holds changes. Records hold pickles, which name their classes' modules,
# so that includes moving such a class. Processes of two versions then keep a copy each.
VERSION = 2
# Below this, a copy in each process costs less than a descriptor and the search for the file.
MIN_SHARED_BYTES = 1 << 22
MEMORY_SHARE = 0.25
BUDGET_VARIABLE = "FRAMEFEED_SHARED_MEMORY"
_PREFIX = "framefeed-records-"
_HEADER = struct.Struct("=16sQQ")
_MAX_PARTS = 512
_MAX_PRIVATE_BYTES = 1 << 28
_FIRST_MAPPED_BYTES = 1 << 33
_WRITE_PATIENCE_S = 2.0
POLL_S = 0.002
"""How often to look again for what another process has claimed."""


class Record(NamedTuple):
    offset: int
    """Of its first byte in `Records.memory`. A multiple of 8."""
    data: NDArray[np.uint8]


class _PrivateRegion:
    """Records in this process's own memory. Its methods are those of `_SharedRegion`."""

    def __init__(self, buckets: int, expected_bytes: int) -> None:
        self._size = 8 * buckets
        self.memory = np.empty(self._size + min(expected_bytes, MIN_SHARED_BYTES), np.uint8)
        self.buckets = np.zeros(buckets, np.uint64).data

    def has_room(self) -> bool:
        return self._size < _MAX_PRIVATE_BYTES

    def append(self, parts: Sequence[Any], length: int) -> int:
        offset, self._size = self._size, self._size + length
        self.reach(self._size)
        self.memory.data[offset : offset + length] = b"".join(parts)
        return offset

    def reach(self, end: int) -> None:
        if end > len(self.memory):
            larger = np.empty(2 * end, np.uint8)
            larger[: len(self.memory)] = self.memory
            self.memory = larger

    def lock(self, place: int, operation: int) -> None:
        pass


def _reopened_to_append(descriptor: int) -> int:
    """Give the descriptor a position of its own, which one that a forked child inherits does not have."""
    new = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR | os.O_APPEND)
    os.dup2(new, descriptor, inheritable=False)
    os.close(new)
    return descriptor


class _SharedRegion:
    """Records are written by system call, so a full disk is an error, and no crash.

    The caller of `append` and `reach` holds the process's lock.
    """

    def __init__(self, name: str, buckets: int, expected_bytes: int, on_disk: bool) -> None:
        def is_sound(descriptor: int) -> bool:
            # One that has outgrown its share holds a dataset's past versions. It ends with its holders.
            return 8 * buckets <= os.fstat(descriptor).st_size <= 8 * buckets + 3 * expected_bytes

        def prepare(descriptor: int) -> None:
            os.posix_fallocate(descriptor, 0, 8 * buckets)

        create, self._limit = partial(_new_file, expected_bytes, on_disk), 8 * buckets + 2 * expected_bytes
        self._descriptor = shared_file.open_memory_file(name, is_sound, prepare, create)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._appender = ProcessLocal(partial(_reopened_to_append, self._descriptor))
        """The same descriptor. Reopening it would drop this process's locks, so it comes before any."""
        self.buckets = SharedMapping(self._descriptor, 8 * buckets).array().view(np.uint64).data
        self.memory = map_file(self._descriptor, 8 * buckets + min(2 * expected_bytes, _FIRST_MAPPED_BYTES))

    def has_room(self) -> bool:
        """For records that their makers can do without."""
        size, disk = os.fstat(self._descriptor).st_size, os.fstatvfs(self._descriptor)
        # Memory has no blocks. Of a disk, it leaves as much as it takes.
        return size < self._limit and not (disk.f_blocks and disk.f_bavail * disk.f_frsize < size)

    def append(self, parts: Sequence[Any], length: int) -> int:
        descriptor = self._appender.get()
        while True:
            if os.writev(descriptor, parts if len(parts) <= _MAX_PARTS else [b"".join(parts)]) != length:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            end = os.lseek(descriptor, 0, os.SEEK_CUR)
            if end % 8 == 0:
                return end - length
            os.write(descriptor, bytes(-end % 8))  # Another's write was cut short.

    def reach(self, end: int) -> None:
        if end > len(self.memory):
            self.memory = map_file(self._descriptor, 2 * end)

    def lock(self, place: int, operation: int) -> None:
        fcntl.lockf(self._appender.get(), operation, 1, place)


_Region: TypeAlias = _PrivateRegion | _SharedRegion
_claims = ProcessLocal(list[tuple[_Region, int]])
"""A lock is its whole process's, so only the last of the threads that claim one key may give it up."""


def memory_budget() -> int:
    if (given := os.environ.get(BUDGET_VARIABLE, "").strip()) not in ("", "auto"):
        return shared_file.byte_count(f"The environment variable {BUDGET_VARIABLE}", given)
    return int(shared_file.available_memory() * MEMORY_SHARE)


def _new_file(expected_bytes: int, on_disk: bool, name: str) -> int:
    """Each name ends with the size that its file is expected to reach."""
    promised = sum(int(each.rpartition("-")[2]) for each, _ in shared_file.memory_files(_PREFIX))
    if not on_disk and promised + expected_bytes <= memory_budget():
        return create_memory_file(name)
    descriptor, path = tempfile.mkstemp(prefix=f"{name}.")
    os.unlink(path)
    return descriptor


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=16).digest()


class Records:
    """Bytes by key, which must hold the identity of all that they rest on. Nothing is ever removed.

    Thread-safe. A forked child keeps them. A pickle finds them again if any process of its user holds them.
    """

    memory: NDArray[np.uint8]
    """It holds every record that has been given. Touching any other part of it may be a crash."""

    def __init__(
        self, subject: str, expected_bytes: int, expected_count: int, label: str, on_disk: bool = False
    ) -> None:
        """Those with the same `subject` and expectations are one. `label` is what messages call them."""
        self._arguments = subject, expected_bytes, expected_count, label, on_disk
        self._label, self._on_disk = label, on_disk
        self._buckets = 1 << expected_count.bit_length()
        self.expected_bytes = expected_bytes + (_HEADER.size + 8) * expected_count
        self.is_shared = HAS_MEMORY_FILES and self.expected_bytes >= MIN_SHARED_BYTES
        digest = _digest(f"{subject} {self._buckets}").hex()
        self._name = f"{_PREFIX}v{VERSION}-{digest}-{self.expected_bytes}"
        self._region: _Region | None = None
        self._lock = ProcessLocal(threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, self._arguments, {"is_shared": self.is_shared}

    def hold(self) -> None:
        """Keep them from now on, so that they outlast the helpers and workers that fill them."""
        self._opened()

    def _opened(self) -> _Region:
        if self._region is None:
            with self._lock.get():
                region = self._region or self._open()
                self.memory, self._region = region.memory, region
        return self._region

    def _open(self) -> _Region:
        try:
            if self.is_shared:
                return _SharedRegion(self._name, self._buckets, self.expected_bytes, self._on_disk)
        except OSError as error:
            self.is_shared = False
            # One warning then stands for all of the datasets that follow.
            label = "Further datasets" if error.errno == errno.EMFILE else self._label
            message = f"{label}: each process keeps its own rows and indexes, since none can be shared"
            warnings.warn(printable(f"{message} ({error})."), RuntimeWarning, stacklevel=2)
        return _PrivateRegion(self._buckets, self.expected_bytes)

    def _bucket(self, digest: bytes) -> int:
        return int.from_bytes(digest[:8]) % self._buckets

    def _part(self, region: _Region, begin: int, end: int) -> NDArray[np.uint8]:
        if end > len(self.memory):
            with self._lock.get():
                region.reach(end)
                self.memory = region.memory
        part = self.memory[begin:end]
        part.flags.writeable = False
        return part

    def get(self, key: str) -> Record | None:
        """The latest under this key."""
        region, digest = self._opened(), _digest(key)
        offset = region.buckets[self._bucket(digest)]
        while offset:
            begin = offset + _HEADER.size
            owner, offset, length = _HEADER.unpack(self._part(region, offset, begin).data)
            if owner == digest:
                return Record(begin, self._part(region, begin, begin + length))
        return None

    def put(self, key: str | None, parts: Sequence[Any]) -> Record:
        """`parts` are contiguous buffers. With no key, it is for another record to point to."""
        region, digest = self._opened(), bytes(16) if key is None else _digest(key)
        bucket, length = self._bucket(digest), sum(memoryview(part).nbytes for part in parts)
        padding = bytes(-length % 8)
        turn = nullcontext() if key is None else self.turn_to_make(f"bucket {bucket}", _WRITE_PATIENCE_S)
        try:
            with turn, self._lock.get():
                whole = [_HEADER.pack(digest, region.buckets[bucket], length), *parts, padding]
                offset = region.append(whole, _HEADER.size + length + len(padding))
                self.memory = region.memory
                if key is not None:
                    region.buckets[bucket] = offset
        except OSError as error:
            check_descriptors(self._label, error)
            raise StorageError(
                f"{self._label}: its rows and indexes cannot be kept: {error.strerror}.",
                kind="no_room",
                file=self._label,
                remedy=f"Set TMPDIR to a local disk that has {self.expected_bytes:,} bytes free, or give "
                f"them memory with {BUDGET_VARIABLE}.",
            ) from None
        begin = offset + _HEADER.size
        return Record(begin, self._part(region, begin, begin + length))

    def offer(self, key: str | None, parts: Sequence[Any]) -> Record | None:
        """As `put`, for what its maker can do without: None if there is no room, or they have outgrown it."""
        with suppress(StorageError):
            if self._opened().has_room():
                return self.put(key, parts)
        return None

    @contextmanager
    def claim(self, key: str) -> Iterator[bool]:
        """Whether no other process is making what this key stands for. A claim dies with its holder."""
        region, place = self._opened(), int.from_bytes(_digest(key)[:7])
        is_ours, claims = True, _claims.get()
        with self._lock.get():
            claims.append((region, place))
        try:
            try:
                region.lock(place, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                is_ours = error.errno not in (errno.EAGAIN, errno.EACCES)
            yield is_ours
        finally:
            with self._lock.get(), suppress(OSError):
                claims.remove((region, place))
                if (region, place) not in claims:
                    region.lock(place, fcntl.LOCK_UN)

    @contextmanager
    def turn_to_make(self, key: str, patience_s: float) -> Iterator[Record | None]:
        """The record, once any other process that is making it has done so. With None, the block makes it.

        That process may have been stopped, so the wait ends after `patience_s`.
        """
        deadline = time.monotonic() + patience_s
        while True:
            with self.claim(key) as is_ours:
                if (record := self.get(key)) or is_ours or time.monotonic() > deadline:
                    yield record
                    return
            check_stop()
            time.sleep(POLL_S)
