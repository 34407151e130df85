"""Episodes in HDF5 files as a source of samples. An episode's columns are read on first use."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, errors_at
from framefeed.formats.hdf5.arrays import Array, ArrayReader
from framefeed.formats.hdf5.episodes import Found, checked_length
from framefeed.formats.hdf5.files import Files
from framefeed.formats.hdf5.images import ImageRows, PixelRows, stored_orders
from framefeed.formats.late_rows import LateRows, PathSource
from framefeed.formats.stored_paths import ItemKeys, Stored
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.samples.array_column import check_widening
from framefeed.samples.source import StreamShare, TaskRuns, places_by_value
from framefeed.samples.spans import edges_of


class Episodes:
    """Where the chosen episodes' chosen arrays lie, by slot. Immutable, and pickles.

    The arrays are packed into one string of bytes, since helpers share that, and not Python's objects.
    """

    def __init__(self, files: Files, found: list[Found], paths: Mapping[str, Stored]) -> None:
        self.name, self._width, self._paths = files.name, files.open_width(), dict(paths)
        self.numbers = np.array([each.number for each in found], np.int64)
        self.edges = edges_of([checked_length(each, paths) for each in found])
        self._members = [each.member for each in found]
        self._groups = [each.episode.group for each in found]
        self._places = {path: place for place, path in enumerate(paths)}
        packed = [msgspec.msgpack.encode(each.episode.arrays[path]) for each in found for path in paths]
        self.packed, self._starts = (
            np.frombuffer(b"".join(packed), np.uint8),
            edges_of(list(map(len, packed))),
        )

    def open_width(self) -> int:
        return self._width

    def identity(self, slot: int) -> str:
        return f"{self._members[slot].open().identity} {self._groups[slot]!r} {self._length(slot)}"

    def _length(self, slot: int) -> int:
        return self.edges.item(slot + 1) - self.edges.item(slot)

    def array(self, slot: int, path: str) -> Array:
        begin, end = self._starts[slot * len(self._places) + self._places[path] :][:2]
        return msgspec.msgpack.decode(self.packed[begin:end].data, type=Array)

    def readers(self, slot: int, paths: Sequence[str]) -> list[ArrayReader]:
        file = self._members[slot].open()
        return [ArrayReader(file, self.array(slot, path)) for path in paths]

    def read(self, slot: int, paths: Sequence[str]) -> dict[str, Any]:
        """As `LateRows` takes them. All the reads of numbers are announced before any is waited for."""
        readers = dict(zip(paths, self.readers(slot, paths)))
        reads = {
            path: reader.texts if self._paths[path].kind == "text" else reader.fetch_values()
            for path, reader in readers.items()
        }
        found: dict[str, Any] = {path: read()[: self._length(slot)] for path, read in reads.items()}
        for path in (path for path in paths if self._paths[path].kind == "numbers"):
            dtype = np.dtype(self._paths[path].dtype)
            check_widening(found[path], dtype, f"{readers[path].file.name}: {path!r}")
            values = found[path].astype(dtype, copy=False)
            found[path] = values if self._paths[path].is_array else list(values)
        return found


def _stream_bytes(stream: ImageRows | PixelRows) -> int:
    array = stream.reader.array
    return 2048 + len(array.chunks or b"") + len(array.pointers)


class HDF5Source(PathSource):
    """`tasks` is as `TaskRuns` takes it. `swaps` has `is_swapped` for `ImageRows`, by camera and slot."""

    def __init__(
        self,
        episodes: Episodes,
        stored: Mapping[str, Stored],
        keys: ItemKeys,
        tasks: Sequence[Sequence[tuple[int, str]]],
        swaps: Mapping[str, Sequence[bool | None]],
        fps: float | None,
        is_remote: bool,
    ) -> None:
        rows = LateRows(episodes, {path: stored[path] for path in keys.column_paths}, episodes.read, "HDF5")
        super().__init__(episodes, keys, rows, TaskRuns(episodes.edges, tasks), fps, is_remote)
        self._episodes, self._swaps = episodes, swaps
        self._streams = ProcessLocal(partial(dataset_lru, _stream_bytes))

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterator[StreamShare]:
        streams, steps = self._streams.get(), rows - self.edges[episodes]
        for places in places_by_value(episodes):
            slot = episodes.item(places[0])
            stream = streams.get((camera, slot), partial(self._stream, camera, slot))
            if not stream.reader.is_complete:
                with errors_at(self.episode_numbers.item(slot), camera):
                    stream.reader.require_written(steps[places])
            yield StreamShare(stream, steps[places], places)

    def stored_order(self, camera: str) -> str:
        path, orders = self._keys.cameras[camera], set[str]()
        for slot, is_swapped in enumerate(self._swaps[camera]):
            orders |= stored_orders(self._episodes.array(slot, path), is_swapped)
        if len(orders) > 1:
            raise BadValueError(
                f"some pictures of {path!r} may be taken as RGB and others as BGR, which a mixture's "
                "channels= cannot change.",
                remedy="Give channels= in this source's own cameras.",
            )
        return orders.pop()

    def _stream(self, camera: str, slot: int) -> ImageRows | PixelRows:
        with errors_at(self.episode_numbers.item(slot), camera):
            (reader,) = self._episodes.readers(slot, [self._keys.cameras[camera]])
        return ImageRows(reader, self._swaps[camera][slot]) if reader.array.image else PixelRows(reader)
