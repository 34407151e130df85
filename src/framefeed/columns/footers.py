"""A Parquet footer in parts, so that reading one row group of thousands does not parse them all.

lerobot writes a row group for each episode. Parsed, the footers of 75,000 take about 500 MB.
The entries of a footer's row groups follow one another, and any of them make a footer too.
"""

import re
from collections.abc import Sequence
from typing import Any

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


def footer_record(tail: bytes, metadata: Any) -> list[Any]:
    """Its parts, in i64: the number of row groups and where their list begins; each one's rows; and where
    each one's entry begins. Then the footer. If it is not split, those places are 0.
    """
    count, footer = metadata.num_row_groups, tail[-8 - metadata.serialized_size : -8]
    places = _entries(footer, metadata) if count >= MIN_GROUPS else None
    list_at, *entries = places or [0] * (1 + count)
    return [np.array([count, list_at, *group_lengths(metadata), *entries], np.int64), footer]


def group_lengths(metadata: Any) -> list[int]:
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def _entries(footer: bytes, metadata: Any) -> list[int] | None:
    """Where the list of row groups begins, and each entry in it. None if they cannot be told for sure."""
    total, header = b"\x16" + _varint(2 * max(0, metadata.num_rows)), _list_header(metadata.num_row_groups)
    if (list_at := footer.find(total + header)) < 0:
        return None
    list_at += len(total)
    # An entry begins with its columns, and the first of those with an offset, a type and its encodings.
    start = re.escape(_list_header(metadata.num_columns)) + rb"\x26[\x80-\xff]{0,9}[\x00-\x7f]\x1c\x15.\x19"
    entries = [found.start() for found in re.compile(start, re.DOTALL).finditer(footer, list_at)]
    is_sure = len(entries) == metadata.num_row_groups and entries[0] == list_at + len(header)
    return [list_at, *entries] if is_sure else None


class KeptFooter:
    def __init__(self, record: NDArray[np.uint8]) -> None:
        count, self._list_at = record[:16].view(np.int64).tolist()
        self.lengths, self._entries = record[16 : 16 + 16 * count].view(np.int64).reshape(2, count)
        self._footer = record[16 + 16 * count :].data
        self.is_split = self._list_at > 0

    def of_groups(self, groups: Sequence[int]) -> bytes:
        """A file's end. If it is split, it lists these row groups first. They must be in order."""
        footer, entries = self._footer, self._entries
        if self.is_split:  # The last entry always stays, since its end is not known.
            parts = [footer[entries[at] : entries[at + 1]] for at in groups if at < len(entries) - 1]
            parts = [footer[: self._list_at], memoryview(_list_header(len(parts) + 1)), *parts]
            footer = memoryview(b"".join([*parts, footer[entries[-1] :]]))
        return b"".join([footer, len(footer).to_bytes(4, "little"), _MAGIC])
