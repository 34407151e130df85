"""The frame cache's file. Format version 1, little-endian:

    header   64 bytes: magic "FFFRAMES", u64 version, u64 slots, u64 budget
    table    slots + 32 pairs of u64 key and u64 record offset; a key lies within 32 of key % slots
    records  each a 16-byte shelf digest, u64 packet, six u32 of `Form`, u32 CRC-32, and the pixels

The file only grows, and no byte of a record is written twice. A record enters the table after it is
whole, which is enough against `kill -9`. After a power loss the table may point anywhere, so a record
names its own frame, and on disk each process checks its CRC before it first trusts it. All writing and
all reading of records is by system call: a full disk is then an error, where a mapping would be a crash.
"""

import mmap
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.engine.codecs import Picture
from framefeed.engine.index import MAX_PIXELS
from framefeed.engine.store import LAYOUTS, Form, pack, scratch_for
from framefeed.storage.shared_file import locked

VERSION = 1
_MAGIC = b"FFFRAMES"
_HEADER = struct.Struct("<8sQQQ32x")
_ENTRY = struct.Struct("<QQ")
_RECORD = struct.Struct("<16sQ6II")
_REACH = 32
_STEPS = np.arange(_REACH)


def _table_end(slots: int) -> int:
    return _HEADER.size + _ENTRY.size * (slots + _REACH)


def prepare(slots: int, budget: int, descriptor: int) -> None:
    """Write an empty table, with real zeros so that mapping it never needs new space, and then the header."""
    for offset in range(0, _table_end(slots), 1 << 20):
        _write(descriptor, [bytes(min(1 << 20, _table_end(slots) - offset))], offset)
    _write(descriptor, [_HEADER.pack(_MAGIC, VERSION, slots, budget)], 0)


def is_sound(descriptor: int) -> bool:
    magic, version, slots, _ = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size))
    return bool(
        (magic, version) == (_MAGIC, VERSION) and slots and _table_end(slots) <= os.fstat(descriptor).st_size
    )


def _write(descriptor: int, parts: Sequence[Any], offset: int) -> None:
    if os.pwritev(descriptor, parts, offset) != sum(memoryview(part).nbytes for part in parts):
        raise OSError("there is no space left")


def _checksum(parts: Sequence[Any]) -> int:
    return reduce(lambda checksum, part: zlib.crc32(part, checksum), parts, 0)


def _keys(digest: bytes, packets: list[int]) -> NDArray[np.uint64]:
    # Unsigned arithmetic wraps. The multiplier spreads consecutive packets over the table.
    mixed = (np.array(packets, np.uint64) + np.uint64(int.from_bytes(digest[:8]))) * np.uint64(
        0x9E3779B97F4A7C15
    )
    keys: NDArray[np.uint64] = (mixed ^ mixed >> np.uint64(32)) | np.uint64(1 << 63)
    return keys


class CacheFile:
    """One process's view of the file. Thread-safe. Writing raises `OSError` when the disk does."""

    def __init__(self, descriptor: int, *, durable: bool, budget: int | None) -> None:
        """Takes over `descriptor`. A `budget` of None is that of the file's maker."""
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        _, _, self._slots, makers_budget = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))
        self._budget = makers_budget if budget is None else budget
        mapping = mmap.mmap(descriptor, _table_end(self._slots), access=mmap.ACCESS_READ)
        self._table = np.frombuffer(mapping, "<u8", offset=_HEADER.size).reshape(-1, 2)
        self._durable = durable
        self._checked: dict[int, int] = {}
        self._lock = threading.Lock()
        self.is_full = False

    def _reach(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        return (keys % np.uint64(self._slots)).astype(np.int64)[:, None] + _STEPS

    def find(self, digest: bytes, packets: list[int]) -> dict[int, int]:
        """The table slot of each packet that has one."""
        keys = _keys(digest, packets)
        reach = self._reach(keys)
        which, step = np.nonzero(self._table[reach, 0] == keys[:, None])
        return {packets[i]: slot for i, slot in zip(which.tolist(), reach[which, step].tolist())}

    def load(self, digest: bytes, packet: int, slot: int, guess: Form | None) -> tuple[Form, Picture] | None:
        """The picture, or None if its record is damaged. A right `guess` of its form saves a read."""
        offset = int(self._table[slot, 1])
        header = bytearray(_RECORD.size)
        if not _table_end(self._slots) <= offset < 1 << 62:
            return None
        if guess is None:
            os.preadv(self._descriptor, [header], offset)
            owner, number, *fields, _ = _RECORD.unpack(header)
            guess = Form(*fields)
            fits = guess.layout < len(LAYOUTS) and guess.channels <= 4 and guess.colorspace <= 17
            if (owner, number) != (digest, packet) or not fits or guess.color_range > 2:
                return None
            if not 0 < guess.height * guess.width * guess.channels <= 4 * MAX_PIXELS:
                return None
            guessed = False
        else:
            guessed = True
        picture, arrays = scratch_for(guess)
        parts: list[Any] = [
            array if array.flags.c_contiguous else np.empty(array.shape, array.dtype) for array in arrays
        ]
        size = os.preadv(self._descriptor, [header, *parts], offset)
        *identity, checksum = _RECORD.unpack(header)
        if identity != [digest, packet, *guess] or size != len(header) + sum(part.nbytes for part in parts):
            return self.load(digest, packet, slot, None) if guessed else None
        if self._durable and self._checked.get(slot) != offset:
            if _checksum([header[:-4], *parts]) != checksum:
                return None
            self._checked[slot] = offset
        for array, part in zip(arrays, parts):
            if part is not array:
                array[...] = part
        return guess, picture

    def append(self, digest: bytes, packet: int, picture: Picture) -> int | None:
        """Write a record and give its offset, or None if the budget is spent."""
        form, arrays = pack(picture)
        header = _RECORD.pack(digest, packet, *form, 0)
        if self._durable:
            header = _RECORD.pack(digest, packet, *form, _checksum([header[:-4], *arrays]))
        size = len(header) + sum(array.nbytes for array in arrays)
        with self._lock, locked(self._descriptor):
            offset = os.fstat(self._descriptor).st_size
            if offset + size > self._budget:
                self.is_full = True
                return None
            os.ftruncate(self._descriptor, offset + size)
        _write(self._descriptor, [header, *arrays], offset)
        return offset

    def enter(self, digest: bytes, records: list[tuple[int, int]]) -> None:
        """Put (packet, offset) pairs in the table."""
        keys = _keys(digest, [packet for packet, _ in records])
        with self._lock, locked(self._descriptor):
            for key, reach, (_, offset) in zip(keys.tolist(), self._reach(keys), records):
                present = self._table[reach, 0].tolist()
                if key not in present and 0 in present:
                    self._set(int(reach[present.index(0)]), key, offset)

    def remove(self, slot: int) -> None:
        with self._lock, locked(self._descriptor):
            self._set(slot, 0, 0)

    def _set(self, slot: int, key: int, offset: int) -> None:
        _write(self._descriptor, [_ENTRY.pack(key, offset)], _HEADER.size + slot * _ENTRY.size)
