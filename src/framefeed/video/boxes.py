"""The boxes of an MP4 or MOV file.

Callers descend by fixed paths, at most eight boxes deep, so deeper nesting is never looked at.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.storage.source import Buffer, Source
from framefeed.video.track import ContainerError

MAX_INDEX_BYTES = 1 << 29
MAX_CHILDREN = 1 << 14
MAX_TOP_LEVEL_BOXES = 1 << 21
_FIRST_BOX_KINDS = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot", b"styp")


def starts_with_box(head: Buffer, file_size: int) -> bool:
    """One of the usual first boxes, or any other that has a name and a size that no text would give."""
    size, kind = int.from_bytes(head[:4]), bytes(head[4:8])
    return kind in _FIRST_BOX_KINDS or (kind.isalnum() and 8 <= size < min(file_size, 1 << 24))


class Box(NamedTuple):
    kind: bytes
    body: memoryview

    def children(self, skip: int = 0) -> Iterator["Box"]:
        """The boxes inside this one, after `skip` bytes of its own fields."""
        position = skip
        for _ in range(MAX_CHILDREN):
            if position + 8 > len(self.body):
                return
            kind, header, size = _header(self.body[position : position + 16], len(self.body) - position)
            if size < header or position + size > len(self.body):
                return  # Writers pad their boxes. A box that is needed and lost is reported by `need`.
            yield Box(kind, self.body[position + header : position + size])
            position += size
        raise ContainerError(
            f"its {self.kind!r} box holds more than the limit of {MAX_CHILDREN} boxes", "too_large"
        )

    def by_kind(self, skip: int = 0) -> "Boxes":
        return Boxes(reversed([(box.kind, box) for box in self.children(skip)]))

    def fields(self, layout: str, offset: int = 0) -> tuple[Any, ...]:
        try:
            return struct.unpack_from(">" + layout, self.body, offset)
        except struct.error:
            raise ContainerError(f"its {self.kind!r} box is too short") from None

    def versioned(self, narrow: str, wide: str) -> tuple[Any, ...]:
        """The fields after the version and flags, in the layout of version 0 or of version 1."""
        return self.fields(wide if self.fields("B")[0] == 1 else narrow, 4)

    def array(self, dtype: Any, count: int, offset: int) -> NDArray[Any]:
        if offset + count * np.dtype(dtype).itemsize > len(self.body):
            raise ContainerError(f"its {self.kind!r} box is too short for its {count} entries")
        return np.frombuffer(self.body, dtype, count, offset)

    def table(self, columns: int, dtype: str = ">u4") -> NDArray[np.int64]:
        """The rows of a box that holds a version, a count and then the rows."""
        return self.array(dtype, self.fields("I", 4)[0] * columns, 8).astype(np.int64).reshape(-1, columns)


class Boxes(dict[bytes, Box]):
    def need(self, kind: bytes) -> Box:
        if kind not in self:
            raise ContainerError(f"its {kind!r} box is missing or damaged")
        return self[kind]


def _header(data: memoryview, room: int) -> tuple[bytes, int, int]:
    """A box's kind, header size and whole size."""
    size, kind = struct.unpack_from(">I4s", data)
    if size == 1 and len(data) >= 16:
        return kind, 16, struct.unpack_from(">Q", data, 8)[0]
    return kind, 8, size or room


class TopLevel:
    """Walks the top-level boxes, stepping over media data without reading it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._begin, self._data, self._head = 0, memoryview(b""), memoryview(b"")
        self.broken_at: int | None = None
        """Where the boxes stop short of the file's end, once a walk has come to it."""

    def read(self, offset: int, length: int) -> memoryview:
        """Up to `length` bytes. Reading a little ahead saves a request for each small box."""
        length = min(length, self._source.size - offset)
        if length <= 0 or offset + length <= len(self._head):
            return self._head[offset:][: max(0, length)]
        if not self._begin <= offset <= offset + length <= self._begin + len(self._data):
            ahead = min(length + self._source.merge_gap // 8, self._source.size - offset)
            self._begin, self._data = offset, memoryview(self._source.read(offset, ahead))
            self._head = self._head if offset else self._data
        return self._data[offset - self._begin :][:length]

    def boxes(self, *kinds: bytes) -> Iterator[tuple[int, Box]]:
        """Each whole box of those kinds, with its offset in the file."""
        position, file_size = 0, self._source.size
        for _ in range(MAX_TOP_LEVEL_BOXES):
            if position + 8 > file_size:
                self.broken_at = position if position < file_size else None
                return
            kind, header, size = _header(self.read(position, 16), file_size - position)
            if size < header or position + size > file_size or not any(kind):
                self.broken_at = position
                return
            if kind in kinds:
                if size > MAX_INDEX_BYTES:
                    raise ContainerError(
                        f"its {kind!r} box is past the limit of {MAX_INDEX_BYTES} bytes", "too_large"
                    )
                yield position, Box(kind, self.read(position + header, size - header))
            position += size
        raise ContainerError(f"it holds more than the limit of {MAX_TOP_LEVEL_BOXES} boxes", "too_large")
