"""A stored array, whose first axis is time: where its chunks are, and its values for a range of rows."""

import hashlib
import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import MissingFileError
from framefeed.executor import check_stop
from framefeed.formats.zarr.chunks import Chunk, WholeChunk, open_chunk
from framefeed.formats.zarr.codecs import MAX_CHUNK_BYTES, check_codecs, decoding, unsupported, without_crc32c
from framefeed.formats.zarr.metadata import ArraySpec, Sharding
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.source import Folder, Source, SpanSource

MAX_CHUNKS_A_ROW = 1 << 12
MAX_CHUNKS_A_SHARD = 1 << 22
MAX_CHUNKS_A_READ = 1 << 18
MAX_READ_BYTES = 1 << 30
_NO_CHUNK = (1 << 64) - 1
# A remote chunk that is read whole comes with the request that opens it, if it is no larger than this.
_WITH_OPENING_BYTES = 1 << 18


class Slab(NamedTuple):
    """The chunks that cover the same rows, in the C order of their grid. An absent one is its error."""

    chunks: list[Chunk | MissingFileError]
    identity: str
    """Differs whenever the values may differ. It begins with the identity of the first chunk's file."""
    nbytes: int


def _nbytes(kept: Slab | NDArray[Any]) -> int:
    return kept.nbytes + 256


class ZarrArray:
    """Thread-safe, and pickles. Creating one refuses an array that cannot be read, but opens no chunk."""

    def __init__(self, folder: Folder, path: str, spec: ArraySpec) -> None:
        self.name, self.spec, self.dtype = f"{folder.name}/{path}", spec, np.dtype(spec.dtype)
        self._folder, self._path = folder, path
        if spec.why_unreadable:
            raise unsupported(self.name, spec.why_unreadable)
        check_codecs(spec.codecs, self.dtype, self.name)
        inner = list(zip(spec.shape[1:], spec.chunk_shape[1:]))
        self._grid = [-(-side // part) for side, part in inner]
        is_decoded = spec.codecs or spec.axes
        slab_bytes = (
            math.prod(self._grid) * math.prod(spec.chunk_shape[not is_decoded :]) * self.dtype.itemsize
        )
        self._check_limit(max([math.prod(self._grid), *self._grid]), MAX_CHUNKS_A_ROW, "chunks across a row")
        self._check_limit(slab_bytes, MAX_CHUNK_BYTES, "bytes that must be decoded together")
        self._check_limit(
            math.prod(spec.sharding.grid if spec.sharding else ()), MAX_CHUNKS_A_SHARD, "chunks a shard"
        )
        self.regions = [
            tuple(slice(n * part, min(side, (n + 1) * part)) for n, (side, part) in zip(place, inner))
            for place in product(*map(range, self._grid))
        ]
        """The part of a row that each chunk of a slab holds."""
        self._digest = hashlib.sha256(repr(spec).encode(errors="backslashreplace")).hexdigest()[:16]
        self._kept = ProcessLocal(partial(dataset_lru, _nbytes))

    def _check_limit(self, count: int, limit: int, noun: str) -> None:
        if count > limit:
            raise unsupported(self.name, f"it has {count:,} {noun}, and the limit is {limit:,}", "too_large")

    def slab(self, number: int) -> Slab:
        found: Any = self._kept.get().get(number, partial(self._open_slab, number))
        return found  # type: ignore[no-any-return]

    def _open_slab(self, number: int) -> Slab:
        chunks: list[Chunk | MissingFileError] = []
        for place in product([number], *map(range, self._grid)):
            try:
                chunks.append(open_chunk(self._source(place), self.spec))
            except MissingFileError as error:
                if error.kind != "missing_file" or self._folder.why_partial:
                    raise
                chunks.append(error.with_traceback(None))
        # A row that has no values has no chunks.
        first, *others = [each.source.identity if isinstance(each, Chunk) else "" for each in chunks] or [""]
        rest = hashlib.sha256(repr(others).encode(errors="backslashreplace")).hexdigest() if others else ""
        nbytes = sum(each.nbytes if isinstance(each, Chunk) else Chunk.nbytes for each in chunks)
        return Slab(chunks, f"{first}|{self._digest}{rest}", nbytes)

    def _file(self, place: tuple[int, ...], head_bytes: int = 0) -> Source:
        key = self.spec.key_prefix + self.spec.separator.join(map(str, place))
        return self._folder.open(f"{self._path}/{key}", head_bytes)

    def _source(self, place: tuple[int, ...]) -> Source:
        if (sharding := self.spec.sharding) is None:
            return self._file(place, _WITH_OPENING_BYTES if self.spec.chunk_shape[0] == 1 else 0)
        shard_place, inside = zip(*map(divmod, place, sharding.grid))
        shard = self._file(shard_place)
        index: Any = self._kept.get().get(shard_place, partial(_shard_index, shard, sharding))
        offset, size = index[inside].tolist()
        if offset == size == _NO_CHUNK:
            cause = f"{shard.name}: it has no chunk at {list(inside)}."
            raise MissingFileError(cause, kind="missing_file", file=shard.name)
        return SpanSource(shard, offset, size)

    def slab_numbers(self, first: int, stop: int) -> range:
        """Those of the slabs that hold these rows."""
        numbers = range(first // self.spec.chunk_shape[0], -(-stop // self.spec.chunk_shape[0]))
        self._check_limit(
            len(numbers) * max(1, len(self.regions)), MAX_CHUNKS_A_READ, "chunks in one episode"
        )
        return numbers

    def read(self, first: int, stop: int) -> NDArray[Any]:
        """These rows in the machine's byte order, with the fill value where a chunk is absent."""
        shape, step = (stop - first, *self.spec.shape[1:]), self.spec.chunk_shape[0]
        self._check_limit(math.prod(shape) * self.dtype.itemsize, MAX_READ_BYTES, "bytes in one episode")
        values = np.empty(shape, self.dtype.newbyteorder("="))
        for number in self.slab_numbers(first, stop):
            check_stop()
            begin, end = max(first, number * step), min(stop, (number + 1) * step)
            for chunk, region in zip(self.slab(number).chunks, self.regions):
                part = values[(slice(begin - first, end - first), *region)]
                if isinstance(chunk, Chunk):
                    rows = self._rows(chunk, begin - number * step, end - number * step)
                    part[...] = rows[tuple(map(slice, part.shape))]
                elif self.spec.fill_value is None:
                    raise chunk.within(f"{self.name} has no fill value", remedy="Copy the store again.")
                else:
                    part[...] = self.spec.fill_value
        return values

    def _rows(self, chunk: Chunk, first: int, stop: int) -> NDArray[Any]:
        if not isinstance(chunk, WholeChunk):
            return chunk.start_read(first, stop)()(first, stop)
        # It is kept, since it may hold many more episodes.
        count = chunk.rows_together
        whole: Any = self._kept.get().get(
            chunk.source.identity, lambda: chunk.start_read(0, count)()(0, count)
        )
        return np.asarray(whole[first:stop])


def _shard_index(shard: Source, sharding: Sharding) -> NDArray[np.uint64]:
    size = 16 * math.prod(sharding.grid) + 4 * sharding.index_has_checksum
    with decoding(shard.name):
        if size > shard.size:
            raise ValueError("it is shorter than its index")
        data = shard.read(0 if sharding.index_is_first else shard.size - size, size)
        data = without_crc32c(data) if sharding.index_has_checksum else data
        index = np.frombuffer(data, "<u8").reshape(*sharding.grid, 2)
        places = index[(index != _NO_CHUNK).any(axis=-1)]
        if (places > shard.size).any() or (places.sum(axis=-1) > shard.size).any():
            raise ValueError("its index places a chunk past its end")
    return index
