"""A Parquet footer in parts, so that reading one row group of thousands does not parse them all.

lerobot writes a row group for each episode. Parsed, the footers of 75,000 take 500 MB, and a second for each
few dozen files. The entries of a footer's row groups follow one another, and any of them make a footer too.
"""

import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.storage.source import Source

_TAIL_BYTES = 1 << 16
_MAGIC = b"PAR1"
MIN_GROUPS = 32


def read_footer(source: Source) -> bytes:
    """The end of a file, from at least the start of its footer if it has one."""
    length = min(source.size, _TAIL_BYTES)
    tail = bytes(source.read(source.size - length, length))
    whole = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(_MAGIC) and length < whole <= source.size:
        return bytes(source.read(source.size - whole, whole - length)) + tail
    return tail


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _list_header(count: int) -> bytes:
    """In Thrift's compact protocol: of the next field, as a list of so many structures."""
    return bytes([0x19, count << 4 | 0xC]) if count < 15 else b"\x19\xfc" + _varint(count)


class SplitFooter:
    """As a record: i64 the number of row groups and where their list begins; where each one's entry begins,
    and its rows; and then the footer.
    """

    def __init__(self, record: NDArray[np.uint8]) -> None:
        count, self._list_at = record[:16].view(np.int64).tolist()
        self._entries, self.lengths = record[16 : 16 + 16 * count].view(np.int64).reshape(2, count)
        self._footer = record[16 + 16 * count :].data
        self.record = record

    @classmethod
    def of(cls, tail: bytes, metadata: Any) -> Self | None:
        """None if it has few row groups, or their entries cannot be told for sure."""
        count, footer = metadata.num_row_groups, tail[-8 - metadata.serialized_size : -8]
        total = b"\x16" + _varint(2 * max(0, metadata.num_rows))
        if count < MIN_GROUPS or (list_at := footer.find(total + _list_header(count))) < 0:
            return None
        list_at += len(total)
        # An entry begins with its columns, and the first of those with an offset, a type and its encodings.
        start = (
            re.escape(_list_header(metadata.num_columns)) + rb"\x26[\x80-\xff]{0,9}[\x00-\x7f]\x1c\x15.\x19"
        )
        entries = [found.start() for found in re.compile(start, re.DOTALL).finditer(footer, list_at)]
        if len(entries) != count or entries[0] != list_at + len(_list_header(count)):
            return None
        lengths = [metadata.row_group(group).num_rows for group in range(count)]
        table = np.array([count, list_at, *entries, *lengths], np.int64)
        return cls(np.concatenate([table.view(np.uint8), np.frombuffer(footer, np.uint8)]))

    def of_groups(self, groups: Sequence[int]) -> bytes:
        """A file's end that lists these row groups, and then the last, whose entry's end is not known."""
        footer, entries = self._footer, self._entries
        parts = [footer[entries[group] : entries[group + 1]] for group in groups if group < len(entries) - 1]
        if any(group == len(entries) - 1 for group in groups[:-1]):
            raise ValueError("the last row group must come last")
        body = b"".join(
            [footer[: self._list_at], _list_header(len(parts) + 1), *parts, footer[entries[-1] :]]
        )
        return body + len(body).to_bytes(4, "little") + _MAGIC
