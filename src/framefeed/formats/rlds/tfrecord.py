"""TFRecord files, and the `tf.train.Example` in each record, read without touching the values passed over.

A record is a u64 length, the checksum of that, a payload, and the payload's checksum. An Example is a
protocol buffer that maps each key to one list, of bytes, of float32 or of int64.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeAlias

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError, counted
from framefeed.executor import check_stop
from framefeed.storage.formats import masked_crc
from framefeed.storage.source import Source

Span: TypeAlias = tuple[int, int]
"""The offsets in a file of a first byte, and of the byte after the last."""

BYTES, FLOATS, INTEGERS = 1, 2, 3
"""The field numbers of the three kinds of list."""
MAX_RECORD_BYTES = (1 << 31) - 1
"""The limit of protocol buffers themselves."""
MAX_VALUES = 1 << 27
"""In one list of one episode."""
COPY_AGAIN = "Copy the file again, or leave the episode out of episodes=."

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_UNPACKED = {BYTES: _SIZED, FLOATS: _FIXED32, INTEGERS: _VARINT}
_HEADER_BYTES, _CRC_BYTES, _MAX_VARINT_BYTES = 12, 4, 10
_MAX_KEY_BYTES, _MAX_KEYS = 4096, 1 << 16
_CHECKED_AT_ONCE = 1 << 23


class RecordReader:
    """Reads at least `ahead` bytes at a time, and keeps the last of those reads. Not thread-safe."""

    def __init__(self, file: Source, ahead: int) -> None:
        self.file, self._ahead = file, ahead
        self._begin, self._data, self._limit = 0, b"", file.size

    def fault(self, cause: str, kind: str = "damaged") -> BadValueError:
        name = self.file.name
        return BadValueError(f"{name}: {cause}.", kind=kind, file=name, remedy=COPY_AGAIN)

    def _hold(self, begin: int, end: int) -> int:
        """Have these bytes at hand, and give the place of the first in `_data`."""
        if begin < self._begin or end > self._begin + len(self._data):
            check_stop()
            length = max(end - begin, min(self._ahead, self._limit - begin))
            self._begin, self._data = begin, bytes(self.file.read(begin, length))
        return begin - self._begin

    def read(self, begin: int, end: int) -> bytes:
        at = self._hold(begin, end)
        return self._data[at : at + end - begin]

    def records(self, count: int) -> Iterator[Span]:
        """The payloads of a file that must have `count` records."""
        position, size = 0, self.file.size
        for number in range(count):
            cut_short = f"the file ends within record {number} of {count}, so it was cut off"
            if position + _HEADER_BYTES > size:
                raise self.fault(cut_short, "cut_short")
            header = self.read(position, begin := position + _HEADER_BYTES)
            if header[8:] != masked_crc(google_crc32c.value(header[:8])):
                raise self.fault(f"the length of the record at byte {position} fails its checksum")
            if (length := int.from_bytes(header[:8], "little")) > MAX_RECORD_BYTES:
                raise self.fault(f"the record at byte {position} is past the limit of 2 GiB", "too_large")
            if (position := begin + length + _CRC_BYTES) > size:
                raise self.fault(cut_short, "cut_short")
            yield begin, begin + length
        if position != size:
            listed = counted(count, "record")
            raise self.fault(f"it goes on after the {listed} that dataset_info.json lists", "wrong_length")

    def verify(self, begin: int, end: int) -> None:
        """Hold a payload against its checksum."""
        crc = 0
        for at in range(begin, end, _CHECKED_AT_ONCE):
            crc = google_crc32c.extend(crc, self.read(at, min(at + _CHECKED_AT_ONCE, end)))
        if self.read(end, end + _CRC_BYTES) != masked_crc(crc):
            raise self.fault(f"the record at byte {begin - _HEADER_BYTES} fails its checksum")

    def _varint(self, position: int, end: int) -> tuple[int, int]:
        """A number, and the offset after it."""
        if 0 <= (at := position - self._begin) < len(self._data) and position < end and self._data[at] < 0x80:
            return self._data[at], position + 1
        count, value = min(_MAX_VARINT_BYTES, end - position), 0
        at = self._hold(position, position + count)
        for place, byte in enumerate(self._data[at : at + count]):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value, position + place + 1
        raise self.fault(f"the number at byte {position} has no end")

    def _fields(self, position: int, end: int) -> Iterator[tuple[int, int, Span]]:
        """Each field of a message: its number, its wire type, and its value's bytes."""
        while position < end:
            tag, begin = self._varint(position, end)
            if (wire_type := tag & 7) == _SIZED:
                length, begin = self._varint(begin, end)
            elif wire_type == _VARINT:
                length = self._varint(begin, end)[1] - begin
            else:
                length = {_FIXED32: 4, _FIXED64: 8}.get(wire_type, end)
            if begin + length > end or tag < 8:
                raise self.fault(f"the field at byte {position} is not part of a tf.train.Example")
            yield tag >> 3, wire_type, (begin, position := begin + length)

    def _messages(self, span: Span) -> Iterator[Span]:
        return (each for number, wire_type, each in self._fields(*span) if (number, wire_type) == (1, _SIZED))

    def entries(self, payload: Span) -> Iterator[tuple[str, Span]]:
        """Each key of an Example, and its value. Of two with one key, the later counts."""
        entries = (entry for features in self._messages(payload) for entry in self._messages(features))
        for count, entry in enumerate(entries):
            parts = {number: span for number, wire, span in self._fields(*entry) if wire == _SIZED}
            begin, end = parts.get(1, (entry[0], entry[0]))
            if end - begin > _MAX_KEY_BYTES or count >= _MAX_KEYS:
                raise self.fault(f"the key at byte {begin} is too long, or one of too many", "too_large")
            yield self.read(begin, end).decode(errors="replace"), parts.get(2, (end, end))

    def pieces(self, value: Span, kind: int) -> Iterator[Span]:
        """The members of a list of bytes, or the stretches in which a list's numbers lie."""
        self._limit = value[1]
        try:
            for found, wire_type, members in self._fields(*value):
                if (found, wire_type) != (kind, _SIZED):
                    raise self.fault(f"the list at byte {value[0]} is not of the type in features.json")
                for number, wire_type, span in self._fields(*members):
                    if number != 1 or wire_type not in (_SIZED, _UNPACKED[kind]):
                        raise self.fault(f"the list at byte {value[0]} has a member of another type")
                    yield span
        finally:
            self._limit = self.file.size

    def values(self, value: Span, kind: int) -> Any:
        """A list of bytes, or a flat array."""
        self._hold(*value)
        if kind == BYTES and (repeated := self._repeated(value)):
            return repeated
        parts = [self.read(*span) for span in islice(self.pieces(value, kind), MAX_VALUES + 1)]
        self._check_count(len(parts), value)
        if kind == BYTES:
            return parts
        data = np.frombuffer(b"".join(parts), np.uint8)
        if len(data) % 4 if kind == FLOATS else len(data) and data[-1] >= 0x80:
            raise self.fault(f"the list at byte {value[0]} ends within a number")
        self._check_count(len(data) // 4 if kind == FLOATS else int(np.count_nonzero(data < 0x80)), value)
        return data.view("<f4") if kind == FLOATS else self._integers(data, value[0])

    def _check_count(self, count: int, value: Span) -> None:
        if count > MAX_VALUES:
            cause = f"the list at byte {value[0]} is past the limit of {MAX_VALUES} values"
            raise self.fault(cause, "too_large")

    def _repeated(self, value: Span) -> list[bytes] | None:
        """A list of bytes whose members are all the same, as an instruction's are, without a walk."""
        match list(islice(self._fields(*value), 2)):
            case [(number, wire_type, (begin, end))] if (number, wire_type) == (
                BYTES,
                _SIZED,
            ) and begin < end:
                first = next(self.pieces(value, BYTES))
                count = (end - begin) // (first[1] - begin)
                if self.read(begin, first[1]) * count == self.read(begin, end):
                    self._check_count(count, value)
                    return [self.read(*first)] * count
        return None

    def _integers(self, data: NDArray[np.uint8], offset: int) -> NDArray[np.int64]:
        lasts = np.flatnonzero(data < 0x80)
        values, lengths = data[lasts].astype(np.uint64), np.diff(lasts, prepend=-1)
        if (longest := int(lengths.max(initial=0))) > _MAX_VARINT_BYTES:
            raise self.fault(f"the list at byte {offset} has a number of more than 64 bits")
        for back in range(1, longest):
            longer = np.flatnonzero(lengths > back)
            values[longer] = values[longer] << np.uint64(7) | data[lasts[longer] - back] & 0x7F
        return values.view(np.int64)
