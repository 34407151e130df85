"""A split as a source of samples. An episode's columns, and its images' places, are read on first use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.images import deep_channels
from framefeed.codecs.raw import STILL
from framefeed.codecs.stream import CodecConfig, Packets
from framefeed.engine.fetch import fetch_ranges
from framefeed.engine.stills import StillStream
from framefeed.errors import BadValueError, errors_at
from framefeed.formats.late_rows import LateRows, PathSource
from framefeed.formats.rlds.split import Episode, Split
from framefeed.formats.rlds.tfrecord import Span
from framefeed.formats.stored_paths import ItemKeys, Stored
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.samples.source import StreamShare, TaskRuns, places_by_value
from framefeed.samples.spans import edges_of
from framefeed.storage.source import Buffer, Source

Read: TypeAlias = Callable[[Source, Span, int, Sequence[str]], dict[str, Any]]
"""Gives an episode's values by path, from its file, its record's payload and its length."""

SWAPPED = CodecConfig(STILL, b"rgb8")
"""The decoder of image files that hold BGR."""
_DECLARED_IN = "features.json"
_EPISODE_BYTES = 128


class Episodes:
    """Where the chosen episodes lie, by slot. Immutable, and pickles."""

    def __init__(self, split: Split, found: Mapping[int, Episode]) -> None:
        self.split, self.numbers = split, np.fromiter(found, np.int64)
        self.name = f"{split.folder.name} {split.name}"
        self.edges = edges_of([each.length for each in found.values()])
        self.shards = split.shards_of(self.numbers)
        self._payloads = np.array([(each.begin, each.end) for each in found.values()], np.int64)

    def place(self, slot: int) -> tuple[Source, Span]:
        return self.split.file(self.shards.item(slot)), tuple(self._payloads[slot].tolist())

    def open_width(self) -> int:
        return self.split.folder.open_width()

    def identity(self, slot: int) -> str:
        file, payload = self.place(slot)
        return f"{file.identity} {payload}"

    def read(self, reader: Read, slot: int, paths: Sequence[str]) -> dict[str, Any]:
        return reader(*self.place(slot), self.edges.item(slot + 1) - self.edges.item(slot), paths)


class _Images(StillStream):
    """One camera's images in one episode. `places` has each one's offset from `begin`, and its size."""

    def __init__(self, file: Source, begin: int, places: NDArray[Any], config: CodecConfig) -> None:
        self._file, self._begin, self._places, self._config = file, begin, places, config
        self.name = file.name
        self.identity = f"{file.identity}@{begin + places.item(0)}|{config[:2]}"

    def __len__(self) -> int:
        return len(self._places)

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        begin, places = self._begin, self._places
        ranges = ([(begin + at, size) for at, size in places[first:stop].tolist()] for first, stop in spans)
        return [partial(self._packets, read) for read in fetch_ranges(self._file, ranges)]

    def _packets(self, read: Callable[[], list[Buffer]]) -> Packets:
        images = read()
        if self._config.extradata != b"16uc1" and any(map(deep_channels, images)):
            cause = f"{self.name}: an image has 16 bits or more, where {_DECLARED_IN} declares 8."
            raise BadValueError(cause, kind="bad_column", file=self.name, remedy="Correct its dtype.")
        return Packets(self._config, images)


def _stream_bytes(stream: _Images) -> int:
    return 2048


class RLDSSource(PathSource):
    """`configs` has the decoder of each camera's path."""

    def __init__(
        self,
        split: Split,
        found: Mapping[int, Episode],
        keys: ItemKeys,
        configs: Mapping[str, CodecConfig],
        fps: float | None,
    ) -> None:
        self.episodes = episodes = Episodes(split, found)
        columns = {path: split.steps[path].stored for path in keys.column_paths}
        rows = LateRows(episodes, columns, partial(episodes.read, split.columns), _DECLARED_IN)
        tasks = TaskRuns(episodes.edges, (each.tasks for each in found.values()))
        super().__init__(episodes, keys, rows, tasks, fps, split.folder.is_remote)
        self.name, self._configs = split.folder.name, configs
        places = dict.fromkeys(sorted(configs), Stored("numbers", "uint32", (2,)))
        self._places = LateRows(episodes, places, partial(episodes.read, split.images), _DECLARED_IN)
        self._streams = ProcessLocal(partial(dataset_lru, _stream_bytes))
        self.resident_bytes += _EPISODE_BYTES * len(found) + self._places.private_bytes

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterator[StreamShare]:
        self._places.load(episodes)
        path, streams, steps = self._keys.cameras[camera], self._streams.get(), rows - self.edges[episodes]
        for places in places_by_value(episodes):
            slot = episodes.item(places[0])
            stream = streams.get((path, slot), partial(self._stream, camera, slot))
            yield StreamShare(stream, steps[places], places)

    def stored_order(self, camera: str) -> str:
        return "bgr" if self._configs[self._keys.cameras[camera]] == SWAPPED else "rgb"

    def _stream(self, camera: str, slot: int) -> _Images:
        places = self._places.store.of_episode(path := self._keys.cameras[camera], slot)
        assert places
        with errors_at(self.episode_numbers.item(slot), camera):
            file, (begin, _) = self.episodes.place(slot)
        return _Images(file, begin, places.values, self._configs[path])
