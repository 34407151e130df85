"""A bounded cache of remote files' bytes on disk, which makes later epochs local.

Each version of an object has one sparse file: a checksum for each block, and then the blocks. A block
counts only if its checksum matches, so readers need no lock, and a torn write or a full disk is a miss.
A shuffled epoch reads everything once, which would flush an LRU cache, so a full cache takes nothing more
until some file has lain unused for a while.
"""

import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from framefeed.process import ProcessLocal
from framefeed.storage.shared_file import available_disk, locked, opened
from framefeed.storage.source import Buffer, Source
from framefeed.storage.stored import by_last_use, stored_path

FOLDER = "bytes/v1"
BLOCK_BYTES = 1 << 14
IDLE_S = 600.0
_RECOUNT_S = 30.0
_PAGE = 4096
_ENTRY = struct.Struct("<I4s")
_PRESENT = b"ffb1"


class _DiskUsage:
    """The bytes in use, which all processes count in one file."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder = folder
        self._asked = limit
        self._limit = 0
        self._is_full = True
        self._recount_at = 0.0

    def has_room(self) -> bool:
        if self._is_full and time.monotonic() >= self._recount_at:
            with suppress(OSError):
                self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._folder.mkdir(0o700, exist_ok=True)
                with self.usage_file() as usage_file:
                    used = self._recount()
                    os.pwrite(usage_file, used.to_bytes(8, "little"), 0)
                self._is_full = used + BLOCK_BYTES > self._limit
            # Set last, or a thread that asked during the count would take an empty cache for a full one.
            self._recount_at = time.monotonic() + _RECOUNT_S
        return not self._is_full

    @contextmanager
    def usage_file(self) -> Iterator[int]:
        """The file that holds the count, locked. Whoever changes the folder holds it."""
        try:
            with opened(self._folder / "used", os.O_RDWR | os.O_CREAT) as descriptor, locked(descriptor):
                yield descriptor
        except OSError:
            self._is_full = True
            raise

    def claim(self, usage_file: int, size: int) -> bool:
        used = int.from_bytes(os.pread(usage_file, 8, 0), "little") + size
        self._is_full = used > self._limit
        if not self._is_full:
            os.pwrite(usage_file, used.to_bytes(8, "little"), 0)
        return not self._is_full

    def _recount(self) -> int:
        found = by_last_use(self._folder, "*.blocks")
        files = [(status.st_mtime, status.st_blocks * 512, path) for path, status in found]
        used = sum(size for _, size, _ in files)
        self._limit = (used + available_disk(self._folder)) // 2 if self._asked is None else self._asked
        for used_at, size, path in files:
            if used > self._limit or (used > 0.9 * self._limit and used_at < time.time() - IDLE_S):
                path.unlink()
                used -= size
        return used


_usages: ProcessLocal[dict[tuple[Path, int | None], _DiskUsage]] = ProcessLocal(dict)


class CachedSource(Source):
    def __init__(self, source: Source, limit: int | None) -> None:
        self._copy_traits(source)
        self.name, self.size, self.identity = source.name, source.size, source.identity
        self._source = source
        path = stored_path(FOLDER, source.identity, ".blocks")
        self._path, self._usage_key = str(path), (path.parent, limit)
        self._blocks_at = -(-(self.size // BLOCK_BYTES + 1) * _ENTRY.size // _PAGE) * _PAGE
        self._touch_at = 0.0

    def _usage(self) -> _DiskUsage:
        usages, key = _usages.get(), self._usage_key
        return usages.get(key) or usages.setdefault(key, _DiskUsage(*key))

    def read(self, offset: int, length: int) -> Buffer:
        return self.start_read(offset, length)()

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        blocks = range(offset // BLOCK_BYTES, -(-(offset + length) // BLOCK_BYTES))
        checksums: list[int | None] = [None] * len(blocks) if length else []
        with suppress(OSError), opened(self._path, os.O_RDONLY) as file:
            checksums = _checksums(file, blocks)
            if time.time() > self._touch_at:
                self._touch_at = time.time() + IDLE_S / 10
                os.utime(file)
        if None not in checksums:
            return partial(self._from_disk, blocks, offset, length)
        if not self._usage().has_room():
            return self._source.start_read(offset, length)
        fetch = self._source.start_read(*self._extent(blocks))
        return lambda: self._store(blocks, fetch(), repair=False)[offset % BLOCK_BYTES :][:length]

    def _extent(self, blocks: range) -> tuple[int, int]:
        begin = blocks.start * BLOCK_BYTES
        return begin, min(self.size, blocks.stop * BLOCK_BYTES) - begin

    def _from_disk(self, blocks: range, offset: int, length: int) -> Buffer:
        if not length:
            return b""
        begin, size = self._extent(blocks)
        with suppress(OSError), opened(self._path, os.O_RDONLY) as file:
            data = memoryview(os.pread(file, size, self._blocks_at + begin))
            if len(data) == size and _checksums(file, blocks) == [zlib.crc32(part) for part in _split(data)]:
                return data[offset - begin :][:length]
        return self._store(blocks, self._source.read(begin, size), repair=True)[offset - begin :][:length]

    def _store(self, blocks: range, fetched: Buffer, *, repair: bool) -> memoryview:
        data, usage = memoryview(fetched), self._usage()
        entries = b"".join(_ENTRY.pack(zlib.crc32(part), _PRESENT) for part in _split(data))
        usage.has_room()
        with (
            suppress(OSError),
            usage.usage_file() as usage_file,
            opened(self._path, os.O_RDWR | os.O_CREAT) as file,
        ):
            missing = _checksums(file, blocks).count(None)
            table_bytes = 0 if os.fstat(file).st_size else self._blocks_at
            if usage.claim(usage_file, table_bytes + missing * BLOCK_BYTES) if missing else repair:
                os.pwrite(file, data, self._blocks_at + blocks.start * BLOCK_BYTES)
                os.pwrite(file, entries, blocks.start * _ENTRY.size)
        return data


def _split(data: memoryview) -> list[memoryview]:
    return [data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES)]


def _checksums(file: int, blocks: range) -> list[int | None]:
    size = len(blocks) * _ENTRY.size
    table = os.pread(file, size, blocks.start * _ENTRY.size).ljust(size, b"\0")
    return [checksum if mark == _PRESENT else None for checksum, mark in _ENTRY.iter_unpack(table)]
