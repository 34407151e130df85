"""An array's place in its file, and the reading of its rows from there, with no h5py where that can be."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
from isal import igzip_lib
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.slabs import Tiles
from framefeed.codecs.stream import MAX_PACKET_BYTES
from framefeed.engine.fetch import fetch_ranges
from framefeed.errors import BadValueError
from framefeed.executor import check_stop
from framefeed.formats.hdf5.heap import HEADER_BYTES, POINTER, collection_bytes, heap_objects, likely_bytes
from framefeed.formats.hdf5.library import COPY_AGAIN, Library, bad_file
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer, Source

GZIP, SHUFFLE = 1, 2
OWN_FILTERS = ((), (GZIP,), (SHUFFLE, GZIP))
CHUNK = np.dtype([("number", "<u8"), ("offset", "<u8"), ("size", "<u4"), ("skipped", "<u4")])
"""A stored chunk. Numbers run through the grid in C order. Bit n of `skipped` says that filter n was."""

_ISAL_BUFFER_BYTES = 1 << 16
_libraries: ProcessLocal[Lru[Library]] = ProcessLocal(partial(Lru, 16))


class Array(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One HDF5 dataset of numbers or strings, with at least one axis. It is part of the stored index."""

    path: bytes
    shape: tuple[int, ...]
    dtype: str
    """NumPy's code for a value, or for an element of a value whose length varies. Such a string has "|S1"."""
    is_variable: bool
    chunk: tuple[int, ...]
    """A contiguous array is one chunk."""
    filters: tuple[int, ...]
    chunks: bytes | None
    """Those that were written, by number, as `CHUNK`s. None if HDF5 does not say where the values lie."""
    fill: bytes
    """What stands for each value that was never written."""
    needs_h5py: bool
    base: int
    """Where the addresses in its `POINTER`s count from."""
    has_unknown_gaps: bool = False
    """Whether some chunks were never written, and HDF5 does not say which."""
    is_virtual: bool = False
    image: tuple[int, int, int] | None = None
    """If its rows are image files, the channels, height and width of one."""
    pointers: bytes = b""
    """If those files lie in the heap, each row's `POINTER`."""

    @property
    def holds_bytes(self) -> bool:
        """Whether each row is one string of bytes, as an image file is."""
        if self.is_variable or self.dtype[1] in "SV":
            return len(self.shape) == 1
        return len(self.shape) == 2 and self.dtype == "|u1"


class ArrayReader:
    """Thread-safe. Each `fetch_` method announces its reads, and gives the calls that complete them.

    Attributes:
        slab_len: The rows that must be decompressed together.
        tile: The shape of each part in which `fetch_tiles` gives a row.
    """

    def __init__(self, file: Source, array: Array) -> None:
        self.file, self.array, self.path = file, array, array.path[1:].decode(errors="backslashreplace")
        self._dtype = POINTER if array.is_variable else np.dtype(array.dtype)
        self._rows_a_chunk, self.slab_len = array.chunk[0], array.chunk[0] if array.filters else 1
        self.tile = array.shape[1:] if array.needs_h5py else array.chunk[1:]
        self._grid = [-(-side // part) for side, part in zip(array.shape, array.chunk)]
        self._chunks_a_slab = math.prod(self._grid[1:])
        self._tile_bytes = math.prod(array.chunk[1:]) * self._dtype.itemsize
        self._chunks = np.frombuffer(array.chunks or b"", CHUNK)
        self.is_complete = array.chunks is None or len(self._chunks) == math.prod(self._grid)
        self._verified: set[int] = set()
        slab_bytes = self._chunks_a_slab * self._tile_bytes * self.slab_len
        self._check_size(slab_bytes, "one row or slab")
        if self._chunks["size"].sum(dtype=np.uint64) > file.size:
            raise self._fault("has chunks of more bytes than the file has")

    def _fault(self, cause: str, kind: str = "damaged", remedy: str = COPY_AGAIN) -> BadValueError:
        return bad_file(self.file, f"{self.path!r} {cause}", kind, remedy)

    def _check_size(self, size: int, what: str) -> None:
        if size > MAX_PACKET_BYTES:
            cause = f"has {size} bytes in {what}, past the limit of {MAX_PACKET_BYTES}"
            raise self._fault(cause, "too_large", "Leave it out with cameras= or features=.")

    def require_written(self, rows: IntArray) -> None:
        """HDF5 gives a fill value for a chunk that is absent, which would make a black picture."""
        if not self.is_complete:
            slabs, counts = np.unique(self._chunks["number"] // self._chunks_a_slab, return_counts=True)
            is_whole = np.isin(rows // self._rows_a_chunk, slabs[counts == self._chunks_a_slab])
            if not is_whole.all():
                cause, remedy = f"has no data for row {rows[is_whole.argmin()]}", "Leave the episode out."
                raise self._fault(f"{cause}: it was never written", "missing_frames", remedy)

    def _slab(self, row: int) -> list[tuple[int, int, int, int]]:
        """The chunks that hold a row."""
        first = row // self._rows_a_chunk * self._chunks_a_slab
        if not self.is_complete:
            self.require_written(np.array([row]))
            first = int(self._chunks["number"].searchsorted(np.uint64(first)))
        chunks: list[Any] = self._chunks[first : first + self._chunks_a_slab].tolist()
        return chunks

    def _fetch(self, groups: Sequence[Sequence[tuple[int, int]]]) -> list[Callable[[], list[Buffer]]]:
        """As `fetch_ranges`, but all must be there. They may be in any order, as a slab's chunks are."""
        in_file_order = [sorted(each) if len(each) > 1 else each for each in groups]
        reads = fetch_ranges(self.file, in_file_order)
        return [partial(self._fetched, *each) for each in zip(groups, in_file_order, reads)]

    def _fetched(self, wanted: Any, asked: Any, read: Callable[[], list[Buffer]]) -> list[Buffer]:
        if len(parts := read()) < len(asked):
            raise self._fault("has data past the end of the file, which was cut off", "cut_short")
        return parts if wanted == asked else list(map(dict(zip(asked, parts)).__getitem__, wanted))

    def fetch_tiles(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Tiles]]:
        """As `SlabStream.fetch_tiles`."""
        if self.array.needs_h5py:
            return [partial(self._tiles_by_h5py, *span) for span in spans]
        if not self.array.filters:
            return [
                partial(_same_tiles, read)
                for read in self._fetch([self.tile_ranges(row) for row, _ in spans])
            ]
        slabs = [self._slab(first) for first, _ in spans]
        reads = self._fetch([[chunk[1:3] for chunk in slab] for slab in slabs])
        return [partial(self._inflated_tiles, *each) for each in zip(spans, slabs, reads)]

    def tile_ranges(self, row: int) -> list[tuple[int, int]]:
        """The offset and size of each tile of a row, in an array with no filters."""
        size = self._tile_bytes
        return [(chunk[1] + row % self._rows_a_chunk * size, size) for chunk in self._slab(row)]

    def _inflated_tiles(
        self, span: tuple[int, int], slab: Sequence[tuple[int, ...]], read: Callable[[], list[Buffer]]
    ) -> Tiles:
        stored, size, chunks = read(), self._tile_bytes, list[memoryview]()
        number, first = divmod(span[0], self._rows_a_chunk)

        def tiles(row: int) -> list[Buffer]:
            if not chunks:
                # A checksum lies at its chunk's end. Once those have passed, the later rows are left alone.
                rows = first + span[1] - span[0] if number in self._verified else self._rows_a_chunk
                chunks.extend([self._inflated(data, chunk[3], rows) for data, chunk in zip(stored, slab)])
                self._verified.add(number)
            begin = row % self._rows_a_chunk * size
            return [chunk[begin : begin + size] for chunk in chunks]

        return tiles

    def _inflated(self, data: Buffer, skipped: int, rows: int) -> memoryview:
        """A chunk's values, or at least those of its first `rows`."""
        filters, width = self.array.filters, self._dtype.itemsize
        if skipped:
            filters = tuple(each for bit, each in enumerate(filters) if not skipped >> bit & 1)
        is_shuffled = width > 1 and SHUFFLE in filters
        is_whole = rows == self._rows_a_chunk or is_shuffled or GZIP not in filters
        size = (self._rows_a_chunk if is_whole else rows) * self._tile_bytes
        if GZIP in filters:
            # ISA-L is quicker than zlib, but it fills its whole buffer however little is wanted.
            is_little = not is_whole and 2 * rows <= self._rows_a_chunk and size < _ISAL_BUFFER_BYTES
            inflater: Any = (
                zlib.decompressobj() if is_little else igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)
            )
            try:
                data = inflater.decompress(data, size + is_whole)
            except (zlib.error, igzip_lib.IsalError) as error:  # type: ignore[misc]
                raise self._fault(f"has a damaged chunk ({error})") from None
            if is_whole and not inflater.eof:
                raise self._fault("has a chunk that does not end where it should")
        if len(data) != size:
            raise self._fault(f"has a chunk of {len(data)} bytes, where its shape calls for {size}")
        return memoryview(
            np.frombuffer(data, np.uint8).reshape(width, -1).T.tobytes() if is_shuffled else data
        )

    def fetch_values(self) -> Callable[[], NDArray[Any]]:
        """The whole array, as it is stored."""
        array, width = self.array, self._dtype.itemsize
        self._check_size(math.prod(array.shape) * width, "all")
        chunks, size = self._chunks.tolist(), self._rows_a_chunk * self._tile_bytes
        if array.needs_h5py:
            return partial(self._by_h5py, 0, array.shape[0], chunks)
        (read,) = self._fetch([[(chunk[1], chunk[2] if array.filters else size) for chunk in chunks]])

        def values() -> NDArray[Any]:
            whole = np.empty(array.shape, self._dtype)
            if not self.is_complete:
                whole[...] = np.frombuffer(array.fill or bytes(width), self._dtype)
            corners = np.transpose(np.unravel_index(self._chunks["number"].astype(np.intp), self._grid))
            for data, chunk, corner in zip(read(), chunks, (corners * array.chunk).tolist()):
                check_stop()
                place = whole[tuple(slice(at, at + side) for at, side in zip(corner, array.chunk))]
                part = np.frombuffer(self._inflated(data, chunk[3], self._rows_a_chunk), self._dtype)
                place[...] = part.reshape(array.chunk)[tuple(map(slice, place.shape))]
            return whole

        return values

    def fetch_strings(self, rows: Sequence[int]) -> list[Callable[[], Buffer]]:
        """For an array that `holds_bytes`, each row's. They keep any zeros that pad them."""
        if self.array.needs_h5py or not self.array.is_variable:
            reads = self.fetch_tiles([(row, row + 1) for row in rows])
            return [partial(_joined, read, row) for row, read in zip(rows, reads)]
        pointers, ranges = np.frombuffer(self.array.pointers, POINTER), []
        located = [self._located(*pointers[row].tolist()) for row in rows]
        for size, address, number in located:
            head_bytes = max(HEADER_BYTES, min(likely_bytes(number, size), self.file.size - address))
            ranges.append([(address, head_bytes)] if 0 < size <= MAX_PACKET_BYTES else [])
        return [partial(self._object, *each, read) for each, read in zip(located, self._fetch(ranges))]

    def _located(self, count: int, address: int, number: int) -> tuple[int, int, int]:
        return count * np.dtype(self.array.dtype).itemsize, self.array.base + address, number

    def _object(self, size: int, address: int, number: int, read: Callable[[], list[Buffer]]) -> Buffer:
        self._check_size(size, "one row")
        if not size:
            return b""
        objects = heap_objects(read()[0])
        return self._among(objects if number in objects else self._collection(address), number, size)

    def _among(self, objects: dict[int, memoryview], number: int, size: int) -> Buffer:
        if len(found := objects.get(number, b"")) != size:
            raise self._fault(f"has a row of {size} bytes that is not in the file's heap")
        return found

    def _collection(self, address: int) -> dict[int, memoryview]:
        size = collection_bytes(self._fetch([[(address, HEADER_BYTES)]])[0]()[0])
        self._check_size(size, "one collection of the heap")
        return heap_objects(self._fetch([[(address, size)]])[0]()[0])

    def texts(self) -> list[str]:
        """An array of strings."""
        values = self.fetch_values()().reshape(-1).tolist()
        if self.array.is_variable and not self.array.needs_h5py:
            self._check_size(sum(count for count, _, _ in values), "all")
            collection = cache(self._collection)
            located = (self._located(*each) for each in values)
            values = [self._among(collection(at) if size else {}, n, size) for size, at, n in located]
        return [bytes(each).decode(errors="surrogateescape") for each in values]

    def _tiles_by_h5py(self, first: int, stop: int) -> Tiles:
        rows = self._by_h5py(first, stop, self._slab(first))
        return lambda row: [bytes(rows[row - first]) if rows.ndim == 1 else rows[row - first].tobytes()]

    def _by_h5py(self, first: int, stop: int, chunks: Iterable[tuple[int, ...]]) -> NDArray[Any]:
        library = _libraries.get().get(self.file.identity, partial(Library, self.file))
        library.require_filters(self.path, self.array.filters)
        ranges = [(chunk[1], chunk[2]) for chunk in chunks]
        rows: NDArray[Any] = library.each(lambda at: library.root[at][first:stop], [self.array.path], ranges)[
            0
        ]
        return rows


def _same_tiles(read: Callable[[], list[Buffer]]) -> Tiles:
    tiles = read()
    return lambda _: tiles


def _joined(read: Callable[[], Tiles], row: int) -> Buffer:
    tiles = read()(row)
    return tiles[0] if len(tiles) == 1 else b"".join(tiles)
