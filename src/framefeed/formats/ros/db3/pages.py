"""The rows of SQLite's tables, as https://sqlite.org/fileformat2.html lays them out in pages.

SQLite itself reads a page at a time, and waits for each. Here the place of every row is known, so remote
rows are fetched side by side, and a large one takes two reads. Nothing is locked, and nothing is written.
"""

import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from framefeed.formats.ros.chunks import ContainerError, check_size, read_each
from framefeed.storage.source import Buffer, Source

MAGIC = b"SQLite format 3\0"
_HEADER = struct.Struct(">16xH2xB3xII60xI4x")
"""The size of a page, its reserved bytes, a count of changes, the pages, and the change that counted them."""
_INTERIOR, _LEAF = 5, 13
_FIXED_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)
"""By a value's serial type. From 12 on, the type gives the size of a blob or a text."""
_FLOAT, _ZERO, _ONE = 7, 8, 9


class Cell(NamedTuple):
    """A row in a leaf page."""

    row_id: int
    head: Buffer
    """The part of the row that lies in the leaf."""
    size: int
    overflow_page: int
    """The first of a chain of pages with the rest. Each begins with the number of the next."""


class Table(NamedTuple):
    root_page: int
    columns: list[str]


class Database:
    """Thread-safe, and pickles. Pages are numbered from 1."""

    def __init__(self, source: Source) -> None:
        self._source = source
        header = bytes(source.read(0, min(_HEADER.size, source.size))).ljust(_HEADER.size, b"\0")
        size, reserved, changes, pages, counted_at = _HEADER.unpack(header)
        self.page_bytes: int = 1 << 16 if size == 1 else size
        self._usable: int = self.page_bytes - reserved
        if self.page_bytes.bit_count() != 1 or self._usable < 480:
            raise ContainerError("its header is cut off or damaged")
        self.declared_bytes: int = self.page_bytes * (pages if changes == counted_at else 1)
        self._page_count = source.size // self.page_bytes

    def tables(self) -> dict[str, Table]:
        tables = {}
        for kind, name, _, root_page, sql in (row for _, row in self.rows(1, 5)):
            if kind == b"table" and isinstance(root_page, int):
                tables[text(name)] = Table(root_page, re.findall(r"[(,]\W{0,200}(\w+)", text(sql)))
        return tables

    def rows(self, root_page: int, columns: int) -> Iterator[tuple[int, list[Any]]]:
        """The id and first values of each row of a small table."""
        for _, cells in self.leaves(root_page):
            for cell in cells:
                yield cell.row_id, values(self.whole(cell), columns)

    def leaves(self, root_page: int) -> Iterator[tuple[int, list[Cell]]]:
        """A table's leaf pages with their cells, in the order of the rows. No overflow page is read."""
        level, seen, last_id = [root_page], set[int](), -1
        while level:
            count, children = len(seen) + len(level), []
            seen.update(level)
            if len(seen) != count:
                raise ContainerError("a table has one page twice")
            has_leaves = False
            for number, page in zip(level, read_each(self._source, [self.range_of(n) for n in level])):
                start = _HEADER.size if number == 1 else 0
                if page[start] == _INTERIOR and not has_leaves:
                    pointers = [*self._pointers(page, start, 12), start + 8]
                    children += [int.from_bytes(page[at : at + 4]) for at in pointers]
                    if len(children) > self._page_count:
                        raise ContainerError("a table has more pages than the file")
                elif page[start] == _LEAF and not children:
                    has_leaves, cells = True, [self._cell(page, at) for at in self._pointers(page, start, 8)]
                    for cell in cells:
                        if cell.row_id <= last_id:
                            raise ContainerError(f"the rows in page {number} are out of order")
                        last_id = cell.row_id
                    yield number, cells
                else:
                    raise ContainerError(f"page {number} is damaged")
            level = children

    def range_of(self, page: int, count: int = 1) -> tuple[int, int]:
        """The offset and length of so many pages, or of fewer at the end of the file."""
        if not 0 < page <= self._page_count:
            raise ContainerError(f"it refers to page {page}, but has {self._page_count}")
        return (page - 1) * self.page_bytes, min(count, self._page_count - page + 1) * self.page_bytes

    def overflow_range(self, cell: Cell) -> tuple[int, int]:
        """Where the rest of a row lies if its pages follow one another, as a recorder's nearly always do."""
        return self.range_of(cell.overflow_page, self._overflow_pages(cell))

    def _overflow_pages(self, cell: Cell) -> int:
        return -((len(cell.head) - cell.size) // (self._usable - 4))

    def _pointers(self, page: Buffer, start: int, header_bytes: int) -> tuple[int, ...]:
        count = int.from_bytes(page[start + 3 : start + 5])
        if start + header_bytes + 2 * count > self._usable:
            raise ContainerError("a page counts more rows than it can hold")
        return struct.unpack_from(f">{count}H", page, start + header_bytes)

    def cell(self, leaf: Buffer, number: int) -> Cell:
        """The nth cell of a leaf that is not the file's first page."""
        return self._cell(leaf, int.from_bytes(leaf[8 + 2 * number : 10 + 2 * number]))

    def _cell(self, leaf: Buffer, position: int) -> Cell:
        size, position = _varint(leaf, position)
        row_id, position = _varint(leaf, position)
        usable, end = self._usable, position + size
        if size <= usable - 35:
            if end <= usable:
                return Cell(row_id, leaf[position:end], size, 0)
        else:
            least = (usable - 12) * 32 // 255 - 23
            local = least + (size - least) % (usable - 4)
            end = position + (local if local <= usable - 35 else least)
            if (
                end + 4 <= usable
                and size <= self._source.size
                and (page := int.from_bytes(leaf[end : end + 4]))
            ):
                return Cell(row_id, leaf[position:end], size, page)
        raise ContainerError("a row does not fit its page")

    def whole(self, cell: Cell, overflow: Buffer = b"") -> Buffer:
        """A row's bytes. `overflow` is those of its `overflow_range`, if they have been read."""
        if not cell.overflow_page:
            return cell.head
        check_size("a row", cell.size)
        due, filled, width = self._overflow_pages(cell), len(cell.head), self._usable - 4
        row = np.empty(filled + due * width, np.uint8)
        row[:filled] = np.frombuffer(cell.head, np.uint8)
        page, count = cell.overflow_page, due
        while due:
            data = overflow or self._source.read(*self.range_of(page, count))
            pages = np.frombuffer(data, np.uint8).reshape(-1, self.page_bytes)
            links = np.frombuffer(data, ">u4")[:: self.page_bytes // 4].tolist()
            count = next((n for n, link in enumerate(links, 1) if link != page + n), len(links))
            row[filled : filled + count * width].reshape(count, width)[:] = pages[:count, 4 : self._usable]
            page, due, filled, overflow = links[count - 1], due - count, filled + count * width, b""
            count = min(2 * count, due)  # Where pages are scattered, little is read in vain.
        if page:
            raise ContainerError("a row's pages go on past its end")
        return row[: cell.size].data


def values(row: Buffer, columns: int) -> list[Any]:
    """A row's first values. Texts and blobs are slices of it, and a float or a NULL is None."""
    start, position = _varint(row, 0)
    header_end, found = start, list[Any]()
    for _ in range(columns):
        kind, position = _varint(row, position)
        end = start + (_FIXED_SIZES[kind] if kind < 12 else (kind - 12) // 2)
        if position > header_end or end > len(row):
            raise ContainerError("a row is shorter than its values")
        if kind >= 12:
            found.append(row[start:end])
        elif 0 < kind < _FLOAT:
            found.append(int.from_bytes(row[start:end], signed=True))
        else:
            found.append(kind - _ZERO if kind in (_ZERO, _ONE) else None)
        start = end
    return found


def text(value: Any) -> str:
    return str(value, "utf-8", "replace") if isinstance(value, bytes | memoryview) else ""


def _varint(data: Buffer, position: int) -> tuple[int, int]:
    """The number here, and where it ends. It has 7 bits in each byte, and 8 in a ninth."""
    number = 0
    for count, byte in enumerate(data[position : position + 9], 1):
        if count == 9:
            return number << 8 | byte, position + count
        number = number << 7 | byte & 0x7F
        if byte < 0x80:
            return number, position + count
    raise ContainerError("a row is cut off")
