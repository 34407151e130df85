"""The frame cache's file. Format version 1, little-endian:

    header   64 bytes: magic "FFFRAMES", u64 version, u64 slots, u64 budget
    table    slots + 32 pairs of u64 key and u64 record offset. A key lies within 32 of key * slots / 2^64,
             before any empty slot. Key 0 is an empty slot, and key 1 one whose record was found damaged.
    records  each a 16-byte shelf digest, u64 packet, six u32 of `Form`, 12 spare bytes and a u32 CRC-32;
             the pixels; and 64 to 127 spare bytes, up to a multiple of 64

The file only grows, and no byte of a record is written twice. A record enters the table after it is
whole, which is enough against `kill -9`. After a power loss the table may point anywhere, so a record
names its own frame, and on disk each process reads it and checks its CRC before it first trusts it.
Only trusted bytes are touched through the mapping, and all writing is by system call: a full or failing
disk is then an error, where through a mapping it would be a crash.
"""

import os
import struct
import threading
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.codecs import Picture
from framefeed.engine.store import LAYOUTS, PADDING, Form, Found, pack, unpack
from framefeed.storage.mapping import map_file
from framefeed.storage.shared_file import locked

VERSION = 1
_MAGIC = b"FFFRAMES"
_HEADER = struct.Struct("<8sQQQ32x")
_ENTRY = struct.Struct("<QQ")
_RECORD = struct.Struct("<16sQ6I12xI")
_REACH = 32
_EMPTY, _DAMAGED = 0, 1
# The golden ratio spreads consecutive packets evenly over the top bits, which choose the slot.
_GOLDEN = 0x9E3779B97F4A7C15


def _table_end(slots: int) -> int:
    return _HEADER.size + _ENTRY.size * (slots + _REACH)


def prepare(slots: int, budget: int, descriptor: int) -> None:
    """Write an empty table, with real zeros so that mapping it never needs new space, and then the header."""
    for offset in range(0, _table_end(slots), 1 << 20):
        _write(descriptor, [bytes(min(1 << 20, _table_end(slots) - offset))], offset)
    _write(descriptor, [_HEADER.pack(_MAGIC, VERSION, slots, budget)], 0)


def is_sound(descriptor: int) -> bool:
    magic, version, slots, _ = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size))
    is_ours = (magic, version) == (_MAGIC, VERSION) and slots.bit_count() == 1
    return bool(is_ours and _table_end(slots) <= os.fstat(descriptor).st_size)


def _write(descriptor: int, parts: Sequence[Any], offset: int) -> None:
    if os.pwritev(descriptor, parts, offset) != sum(memoryview(part).nbytes for part in parts):
        raise OSError("there is no space left")


def _checksum(parts: Sequence[Any]) -> int:
    return reduce(lambda checksum, part: zlib.crc32(part, checksum), parts, 0)


def key_of(digest: bytes, packet: int) -> int:
    return (int.from_bytes(digest[:8]) + packet * _GOLDEN) % (1 << 64) | 2


class CacheFile:
    """One process's view of the file. Thread-safe. Raises `OSError` when the disk does."""

    def __init__(self, descriptor: int, *, durable: bool, budget: int | None) -> None:
        """Takes over `descriptor`. A `budget` of None is that of the file's maker."""
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        _, _, self._slots, makers_budget = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))
        self._budget = makers_budget if budget is None else budget
        self._bytes = map_file(descriptor, max(self._budget, os.fstat(descriptor).st_size))
        self._table = self._bytes[_HEADER.size : _table_end(self._slots)].data.cast("Q")
        self._reaches = np.ndarray((self._slots, _REACH), np.uint64, self._table, 0, (_ENTRY.size,) * 2)
        """By home slot, the keys within reach."""
        self._durable = durable
        self._trusted: set[int] = set()
        self._lock = threading.Lock()
        self.is_full = False

    def _slot(self, key: int) -> int | None:
        """The first slot within the key's reach that holds it, or is free."""
        home = key * self._slots >> 64
        for slot in range(home, home + _REACH):
            if self._table[2 * slot] in (key, _EMPTY, _DAMAGED):
                return slot
        return None

    def find(self, digests: Sequence[bytes], digest_of_packet: IntArray, packets: IntArray) -> Found:
        bases = np.array([int.from_bytes(digest[:8]) for digest in digests], np.uint64)
        keys = bases[digest_of_packet] + packets.astype(np.uint64) * np.uint64(_GOLDEN) | np.uint64(2)
        # The slots are a power of two, so a key's home is its top bits.
        homes = (keys >> np.uint64(1) >> np.uint64(64 - self._slots.bit_length())).astype(np.int64)
        matches = self._reaches[homes] == keys[:, None]
        places = list(zip(digest_of_packet.tolist(), packets.tolist(), (homes + matches.argmax(1)).tolist()))

        def load(place: int) -> Picture | None:
            which, packet, slot = places[place]
            with suppress(OSError):
                if (picture := self._load(digests[which], packet, slot)) is not None:
                    return picture
                self._remove(slot)
            return None

        return matches.any(1), load

    def _load(self, digest: bytes, packet: int, slot: int) -> Picture | None:
        """The picture, or None if its record is damaged."""
        offset = self._table[2 * slot + 1]
        if not _table_end(self._slots) <= offset < len(self._bytes) - _RECORD.size:
            return None
        if self._durable and offset not in self._trusted and not self._check(offset):
            return None
        owner, number, *fields, _ = _RECORD.unpack_from(self._bytes.data, offset)
        form, begin = Form(*fields), offset + _RECORD.size
        end = begin + form.nbytes
        if (owner, number) != (digest, packet) or end + PADDING > len(self._bytes):
            return None
        return unpack(form, self._bytes[begin:end])

    def _check(self, offset: int) -> bool:
        header = os.pread(self._descriptor, _RECORD.size, offset).ljust(_RECORD.size, b"\xff")
        _, _, *fields, checksum = _RECORD.unpack(header)
        form, begin = Form(*fields), offset + _RECORD.size
        if form.layout >= len(LAYOUTS) or begin + form.nbytes + PADDING > os.fstat(self._descriptor).st_size:
            return False
        if _checksum([header[:-4], os.pread(self._descriptor, form.nbytes, begin)]) != checksum:
            return False
        self._trusted.add(offset)
        return True

    def append(self, digest: bytes, packet: int, picture: Picture) -> int | None:
        """Write a record and give its offset, or None if the budget is spent."""
        form, arrays = pack(picture)
        header = _RECORD.pack(digest, packet, *form, 0)
        if self._durable:
            header = _RECORD.pack(digest, packet, *form, _checksum([header[:-4], *arrays]))
        padding = bytes(PADDING + -form.nbytes % 64)
        with self._lock, locked(self._descriptor):
            offset = os.fstat(self._descriptor).st_size
            offset += -offset % 64
            end = offset + len(header) + form.nbytes + len(padding)
            if end > self._budget:
                self.is_full = True
                return None
            os.ftruncate(self._descriptor, end)
        _write(self._descriptor, [header, *arrays, padding], offset)
        if self._durable:
            self._trusted.add(offset)
        return offset

    def enter(self, digest: bytes, records: list[tuple[int, int]]) -> None:
        """Put (packet, offset) pairs in the table."""
        with self._lock, locked(self._descriptor):
            for packet, offset in records:
                key = key_of(digest, packet)
                slot = self._slot(key)
                if slot is not None and self._table[2 * slot] != key:
                    # Readers take no lock, so the offset must be there before the key is.
                    self._set(2 * slot + 1, offset)
                    self._set(2 * slot, key)

    def _remove(self, slot: int) -> None:
        with self._lock, locked(self._descriptor):
            self._set(2 * slot, _DAMAGED)

    def _set(self, word: int, value: int) -> None:
        _write(self._descriptor, [struct.pack("<Q", value)], _HEADER.size + 8 * word)
