"""The frame cache's file. Format version 1, little-endian:

    header   64 bytes: magic "FFFRAMES", u64 version, u64 slots, u64 budget
    table    slots + 32 pairs of u64 key and u64 record offset. A key lies within 32 of key * slots / 2^64,
             before any empty slot. Key 0 is an empty slot, and key 1 one whose record was found damaged.
    records  a partition's 16-byte digest, u64 packet, six u32 of `FrameLayout`, 12 spare bytes, u32 CRC-32;
             the pixels; and 64 to 127 spare bytes, up to a multiple of 64

A record whose packet is 2^62 is a note, with text for its pixels. See `notes.py`.

The file only grows, and no byte of a record is written twice. A record enters the table after it is
whole, which is enough against `kill -9`. After a power loss the table may point anywhere, so a record
names its own frame, and on disk each process reads it and checks its CRC before it first trusts it.
Only trusted bytes are touched through the mapping, and all writing is by system call: a full or failing
disk is then an error, where through a mapping it would be a crash.

On a network file system, another machine may write over any bytes, whatever the locks say, or remove the
file. So nothing there is mapped or trusted: each use of a record reads it anew, and checks the bytes it read.
"""

import os
import struct
import threading
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.cache.budget import Budget
from framefeed.engine.store import Found
from framefeed.pixels.compact import KINDS, PADDING, FrameLayout, pack, unpack
from framefeed.pixels.picture import Picture
from framefeed.storage.mapping import is_local, map_file
from framefeed.storage.shared_file import locked

VERSION = 1
_MAGIC = b"FFFRAMES"
_HEADER = struct.Struct("<8sQQQ32x")
_ENTRY = struct.Struct("<QQ")
_RECORD = struct.Struct("<16sQ6I12xI")
_REACH = 32
_EMPTY, _DAMAGED = 0, 1
_NOTE = 1 << 62
# The golden ratio spreads consecutive packets evenly over the top bits, which choose the slot.
_GOLDEN = 0x9E3779B97F4A7C15


def table_end(slots: int) -> int:
    return _HEADER.size + _ENTRY.size * (slots + _REACH)


def prepare(slots: int, budget: int, descriptor: int) -> None:
    """Write an empty table, with real zeros so that mapping it never needs new space, and then the header."""
    for offset in range(0, table_end(slots), 1 << 20):
        _write(descriptor, [bytes(min(1 << 20, table_end(slots) - offset))], offset)
    _write(descriptor, [_HEADER.pack(_MAGIC, VERSION, slots, budget)], 0)


def is_sound(descriptor: int) -> bool:
    magic, version, slots, _ = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size))
    is_ours = (magic, version) == (_MAGIC, VERSION) and slots.bit_count() == 1
    return bool(is_ours and table_end(slots) <= os.fstat(descriptor).st_size)


def _write(descriptor: int, parts: Sequence[Any], offset: int) -> None:
    if os.pwritev(descriptor, parts, offset) != sum(memoryview(part).nbytes for part in parts):
        raise OSError("there is no space left")


def _checksum(parts: Sequence[Any]) -> int:
    return reduce(lambda checksum, part: zlib.crc32(part, checksum), parts, 0)


def key_of(digest: bytes, packet: int) -> int:
    return (int.from_bytes(digest[:8]) + packet * _GOLDEN) % (1 << 64) | 2


def _slot(table: Any, slots: int, key: int) -> int | None:
    """The slot within the key's reach that holds it, or else the first that is free."""
    home, free = key * slots >> 64, None
    for slot in range(home, home + _REACH):
        found = table[2 * slot]
        if found == key:
            return slot
        if free is None and found in (_EMPTY, _DAMAGED):
            free = slot
        if found == _EMPTY:
            break
    return free


def _record_length(layout: FrameLayout) -> int:
    return _RECORD.size + layout.nbytes + PADDING + -layout.nbytes % 64


class Record(NamedTuple):
    offset: int
    length: int
    digest: bytes
    packet: int

    @property
    def is_note(self) -> bool:
        return self.packet == _NOTE


class CacheFile:
    """One process's view of the file. Thread-safe. Raises `OSError` when the disk does."""

    def __init__(self, descriptor: int, budget: Budget, *, durable: bool) -> None:
        """Takes over `descriptor`."""
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.slots: int = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))[2]
        self._budget = budget
        self._is_mapped = not durable or is_local(descriptor)
        self._bytes = (
            map_file(descriptor, max(budget.limit, os.fstat(descriptor).st_size))
            if self._is_mapped
            else np.zeros(table_end(self.slots), np.uint8)
        )
        """The whole file if it is mapped, and otherwise the parts of its table that were last read."""
        self._table = self._bytes[_HEADER.size : table_end(self.slots)].data.cast("Q")
        self._reaches = np.ndarray((self.slots, _REACH), np.uint64, self._table, 0, (_ENTRY.size,) * 2)
        """By home slot, the keys within reach."""
        self._durable = durable
        self._trusted: set[int] = set()
        self._lock = threading.Lock()
        self.is_full = False
        self.is_crowded_out = False
        """Whether it is full because other files have taken the budget."""

    def _read_table(self, first: int, count: int) -> None:
        """Bring these slots up to date. If that fails, their records are checked like any others."""
        if not self._is_mapped:
            begin = _HEADER.size + _ENTRY.size * first
            with suppress(OSError):
                os.preadv(self._descriptor, [self._bytes[begin : begin + _ENTRY.size * count].data], begin)

    def _slot(self, key: int) -> int | None:
        self._read_table(key * self.slots >> 64, _REACH)
        return _slot(self._table, self.slots, key)

    def _entries(self) -> NDArray[np.uint64]:
        self._read_table(0, self.slots + _REACH)
        entries = np.asarray(self._table).reshape(-1, 2)
        return entries[entries[:, 0] > _DAMAGED]

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def find(self, digests: Sequence[bytes], digest_of_packet: IntArray, packets: IntArray) -> Found:
        bases = np.array([int.from_bytes(digest[:8]) for digest in digests], np.uint64)
        keys = bases[digest_of_packet] + packets.astype(np.uint64) * np.uint64(_GOLDEN) | np.uint64(2)
        # The slots are a power of two, so a key's home is its top bits.
        homes = (keys >> np.uint64(1) >> np.uint64(64 - self.slots.bit_length())).astype(np.int64)
        if not self._is_mapped:
            for home in homes.tolist():
                self._read_table(home, _REACH)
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
        offset, data = self._table[2 * slot + 1], None
        if self._durable and offset not in self._trusted:
            if (data := self._checked_record(offset)) is None:
                return None
            if self._is_mapped:
                self._trust(offset, len(data))
        data, offset = (self._bytes, offset) if data is None else (data, 0)
        owner, number, *fields, _ = _RECORD.unpack_from(data.data, offset)
        layout, begin = FrameLayout(*fields), offset + _RECORD.size
        end = begin + layout.nbytes
        if (owner, number) != (digest, packet):
            return None
        return unpack(layout, data[begin:end])

    def _record_at(self, offset: int) -> tuple[Record, FrameLayout] | None:
        """The record and its layout, if it lies within the file."""
        size = os.fstat(self._descriptor).st_size
        if not table_end(self.slots) <= offset < size - _RECORD.size:
            return None
        header = os.pread(self._descriptor, _RECORD.size, offset).ljust(_RECORD.size, b"\xff")
        digest, packet, *fields, _ = _RECORD.unpack(header)
        layout = FrameLayout(*fields)
        if layout.kind >= len(KINDS) or offset + _record_length(layout) > size:
            return None
        return Record(offset, _record_length(layout), digest, packet), layout

    def _checked_record(self, offset: int) -> NDArray[np.uint8] | None:
        """A copy of the record, aligned as in the file, if its checksum holds."""
        if (found := self._record_at(offset)) is None:
            return None
        record, layout = found
        room = np.empty(record.length + 64, np.uint8)
        data = room[-room.ctypes.data % 64 :][: record.length]
        if os.preadv(self._descriptor, [data.data], offset) != record.length:
            return None
        data.flags.writeable = False
        *fields, checksum = _RECORD.unpack_from(data.data)[2:]
        parts = [data[: _RECORD.size - 4], data[_RECORD.size :][: layout.nbytes]]
        return data if (FrameLayout(*fields), checksum) == (layout, _checksum(parts)) else None

    def _trust(self, offset: int, length: int) -> None:
        # Notes, and other runs with a larger budget, take the file past the end of this one's mapping.
        with self._lock:
            if offset + length > len(self._bytes):
                self._bytes = map_file(self._descriptor, 2 * (offset + length))
        self._trusted.add(offset)

    def append(self, digest: bytes, packet: int, picture: Picture) -> int | None:
        """Write a record and give its offset, or None if the budget is spent or the table has no slot."""
        layout, arrays = pack(picture)
        header, length = _RECORD.pack(digest, packet, *layout, 0), _record_length(layout)
        if self._durable:
            header = _RECORD.pack(digest, packet, *layout, _checksum([header[:-4], *arrays]))
        with self._lock, locked(self._descriptor):
            size = os.fstat(self._descriptor).st_size
            offset = size + -size % 64
            if self._slot(key_of(digest, packet)) is None:
                self.is_full = True
                return None
            if packet != _NOTE and not self._budget.take(size, offset + length - size):
                self.is_full, self.is_crowded_out = True, self._budget.is_crowded_out(size)
                return None
            os.ftruncate(self._descriptor, offset + length)
        _write(self._descriptor, [header, *arrays, bytes(length - len(header) - layout.nbytes)], offset)
        if self._durable and self._is_mapped:
            self._trust(offset, length)
        return offset

    def enter(self, digest: bytes, records: list[tuple[int, int]]) -> None:
        """Put (packet, offset) pairs in the table. A frame that is there stays, and a note is replaced."""
        with self._lock, locked(self._descriptor):
            for packet, offset in records:
                key = key_of(digest, packet)
                slot = self._slot(key)
                if slot is not None and (self._table[2 * slot] != key or packet == _NOTE):
                    # Readers take no lock, so the offset must be there before the key is.
                    self._set(2 * slot + 1, offset)
                    self._set(2 * slot, key)

    def read_note(self, digest: bytes) -> bytes | None:
        key = key_of(digest, _NOTE)
        slot = self._slot(key)
        if slot is not None and self._table[2 * slot] == key:
            with suppress(OSError):
                text = self._load(digest, _NOTE, slot)
                return text.tobytes() if isinstance(text, np.ndarray) else None
        return None

    def write_note(self, digest: bytes, text: bytes) -> None:
        if offset := self.append(digest, _NOTE, np.frombuffer(text, np.uint8)[None, None]):
            self.enter(digest, [(_NOTE, offset)])

    def entry_count(self) -> int:
        return len(self._entries())

    def records(self, at_most: int | None = None) -> list[Record | None]:
        """What all entries point to, or a fair sample of them. None where that is not their record."""
        entries = self._entries()
        records: list[Record | None] = []
        for key, offset in entries[:: len(entries) // at_most + 1 if at_most else 1].tolist():
            found = self._record_at(offset)
            records.append(found[0] if found and key_of(found[0].digest, found[0].packet) == key else None)
        return records

    def copy_to(self, descriptor: int, records: Sequence[Record], slots: int) -> None:
        """Make another file hold just these. They keep their checksums, unchecked."""
        os.ftruncate(descriptor, 0)
        table, end = np.zeros(2 * (slots + _REACH), np.uint64), table_end(slots)
        for record in sorted(records):
            key = key_of(record.digest, record.packet)
            if (slot := _slot(table.data, slots, key)) is not None:
                end += -end % 64
                _write(descriptor, [os.pread(self._descriptor, record.length, record.offset)], end)
                table[2 * slot], table[2 * slot + 1], end = key, end, end + record.length
        for begin in range(0, len(table), 1 << 20):
            _write(descriptor, [table[begin : begin + (1 << 20)]], _HEADER.size + 8 * begin)
        budget = _HEADER.unpack(os.pread(self._descriptor, _HEADER.size, 0))[3]
        _write(descriptor, [_HEADER.pack(_MAGIC, VERSION, slots, budget)], 0)

    def _remove(self, slot: int) -> None:
        with self._lock, locked(self._descriptor):
            self._set(2 * slot, _DAMAGED)

    def _set(self, word: int, value: int) -> None:
        _write(self._descriptor, [struct.pack("<Q", value)], _HEADER.size + 8 * word)
