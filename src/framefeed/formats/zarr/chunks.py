"""One stored chunk, and the least that must be read and decoded for some of its rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.formats.zarr.blosc import HEADER, BloscHeader, decode_blosc
from framefeed.formats.zarr.codecs import decode, decoding, encoded_limit
from framefeed.formats.zarr.metadata import ArraySpec
from framefeed.storage.source import Buffer, Source, SpanSource

Rows: TypeAlias = Callable[[int, int], NDArray[Any]]
"""Decodes the rows from first to stop, which must be among those that were read. Used by one thread."""

# This holds the offsets of 1,020 Blosc blocks, which is all that a usual chunk has.
_HEAD_BYTES = 4096


class Chunk(ABC):
    """Rows count from the chunk's first. Thread-safe."""

    rows_together: int
    """About how many rows come from decoding one."""
    nbytes = 1024
    """About what the object takes."""

    def __init__(self, source: Source, spec: ArraySpec) -> None:
        self.source, self._spec, self._dtype = source, spec, np.dtype(spec.dtype)
        self._row_bytes = math.prod(spec.chunk_shape[1:]) * self._dtype.itemsize

    @abstractmethod
    def start_read(self, first: int, stop: int) -> Callable[[], Rows]:
        """Announce the read of these rows. The call waits for their bytes, and decodes nothing."""

    def _as_rows(self, data: Buffer) -> NDArray[Any]:
        return np.frombuffer(data, self._dtype).reshape(-1, *self._spec.chunk_shape[1:])


class WholeChunk(Chunk):
    def __init__(self, source: Source, spec: ArraySpec) -> None:
        super().__init__(source, spec)
        self.rows_together = spec.chunk_shape[0]

    def start_read(self, first: int, stop: int) -> Callable[[], Rows]:
        read = self.source.start_read(0, self.source.size)
        return lambda: partial(_sliced, cache(partial(self._decoded, read())))

    def _decoded(self, data: Buffer) -> NDArray[Any]:
        shape, axes = self._spec.chunk_shape, self._spec.axes
        with decoding(self.source.name):
            stored_shape = tuple(shape[each] for each in axes) if axes else shape
            values = decode(data, self._spec.codecs, stored_shape, self._dtype)
        return values.transpose(np.argsort(axes)) if axes else values


def _sliced(decoded: Callable[[], NDArray[Any]], first: int, stop: int) -> NDArray[Any]:
    return decoded()[first:stop]


class PlainChunk(Chunk):
    """Its rows lie end to end, as they are."""

    rows_together = 1

    def start_read(self, first: int, stop: int) -> Callable[[], Rows]:
        read = self.source.start_read(first * self._row_bytes, (stop - first) * self._row_bytes)

        def complete() -> Rows:
            rows = self._as_rows(read())
            return lambda begin, end: rows[begin - first : end - first]

        return complete


class BloscChunk(Chunk):
    """Only the blocks that hold the wanted rows are read and decoded."""

    def __init__(self, source: Source, spec: ArraySpec, header: BloscHeader, head: Buffer) -> None:
        super().__init__(source, spec)
        self._header, self.rows_together = header, max(1, header.block_bytes // self._row_bytes)
        begins = np.frombuffer(head, "<u4", header.blocks, HEADER.size).astype(np.int64)
        rising = np.append(np.sort(begins), source.size)
        if rising[0] < header.data_at or (np.diff(rising) <= 0).any():
            raise ValueError("the offsets of its Blosc blocks are damaged")
        self._places = np.stack([begins, rising[rising.searchsorted(begins, "right")]], axis=1)
        self.nbytes += self._places.nbytes

    def _blocks_of(self, first: int, stop: int) -> range:
        size = self._header.block_bytes
        return range(first * self._row_bytes // size, -(-stop * self._row_bytes // size))

    def start_read(self, first: int, stop: int) -> Callable[[], Rows]:
        blocks = self._blocks_of(first, stop)
        begins, ends = zip(*self._places[blocks.start : blocks.stop].tolist())
        # Blocks that follow each other lie near each other, so one read takes them all.
        read = self.source.start_read(begin := min(begins), max(ends) - begin)
        return lambda: partial(self._rows, memoryview(read()), begin, {})

    def _rows(self, data: Buffer, at: int, last: dict[int, Buffer], first: int, stop: int) -> NDArray[Any]:
        """`data` begins at `at` in the chunk. `last` has the latest block, which the next row may need."""
        header, blocks = self._header, self._blocks_of(first, stop)
        parts = []
        for number in blocks:
            if number not in last:
                begin, end = (self._places[number] - at).tolist()
                last.clear()
                with decoding(self.source.name):
                    alone = header.chunk_of_block(number, data[begin:end])
                    last[number] = decode_blosc(alone, header.block_bytes)
            offset = number * header.block_bytes
            begin, end = max(0, first * self._row_bytes - offset), stop * self._row_bytes - offset
            parts.append(memoryview(last[number])[begin:end])
        return self._as_rows(parts[0] if len(parts) == 1 else b"".join(parts))


def open_chunk(source: Source, spec: ArraySpec) -> Chunk:
    """It reads the header of a Blosc chunk of several rows, and nothing of any other."""
    dtype, names = np.dtype(spec.dtype), [codec.name for codec in spec.codecs]
    size = math.prod(spec.chunk_shape) * dtype.itemsize
    with decoding(source.name):
        if source.size > encoded_limit(spec.chunk_shape, dtype) or (not names and source.size != size):
            raise ValueError(f"it has {source.size:,} bytes, where its shape calls for {size:,}")
        if not (names or spec.axes):
            return PlainChunk(source, spec)
        if names != ["blosc"] or spec.axes or spec.chunk_shape[0] == 1:
            return WholeChunk(source, spec)
        header = BloscHeader.of(head := source.read(0, min(source.size, _HEAD_BYTES)), source.size)
        if header.decoded_bytes != size:
            raise ValueError(f"it holds {header.decoded_bytes:,} bytes, where its shape calls for {size:,}")
        if header.is_copied:
            return PlainChunk(SpanSource(source, HEADER.size, size), spec)
        head = head if header.data_at <= len(head) else source.read(0, header.data_at)
        return BloscChunk(source, spec, header, head)
