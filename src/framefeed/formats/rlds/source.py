"""A split as a source of samples. An episode's columns, and its images' places, are read on first use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.images import deep_channels
from framefeed.codecs.stream import CodecConfig, Packets
from framefeed.columns.kinds import Column, NumberColumn, Numbers, ObjectColumn, RaggedColumn
from framefeed.columns.store import ColumnStore, Extras
from framefeed.engine.fetch import fetch_ranges
from framefeed.engine.stills import StillStream
from framefeed.errors import BadValueError, errors_at, errors_within
from framefeed.executor import map_parallel
from framefeed.formats.rlds.split import Episode, Split
from framefeed.formats.rlds.tfrecord import Span
from framefeed.formats.stored_paths import ItemKeys
from framefeed.lru import Lru, dataset_lru
from framefeed.process import ProcessLocal
from framefeed.samples.source import NumberedSource, StreamShare, places_by_value
from framefeed.samples.spans import edges_of
from framefeed.storage.source import Buffer, Source

Read: TypeAlias = Callable[[Source, Span, int, Sequence[str]], dict[str, Any]]
"""Gives an episode's values by path, from its file, its record's payload and its length."""

_DECLARED_IN = "features.json"
_EPISODE_BYTES = 128


class Episodes:
    """Where the chosen episodes lie, by slot. Immutable, and pickles."""

    def __init__(self, split: Split, found: Mapping[int, Episode]) -> None:
        self.split, self.numbers = split, np.fromiter(found, np.int64)
        self.edges = edges_of([each.length for each in found.values()])
        self.shards = split.shards_of(self.numbers)
        self._payloads = np.array([(each.begin, each.end) for each in found.values()], np.int64)

    def place(self, slot: int) -> tuple[Source, Span]:
        return self.split.file(self.shards.item(slot)), tuple(self._payloads[slot].tolist())


class _LateRows:
    """Some paths' values for each step, which the first process to need an episode reads for them all."""

    def __init__(self, episodes: Episodes, columns: Mapping[str, Column], read: Read) -> None:
        self._episodes, self._read = episodes, read
        self.store = ColumnStore(
            f"{episodes.split.folder.name} {episodes.split.name}", columns, episodes.edges
        )
        self.store.records.hold()
        self._is_attached = np.zeros(len(episodes.numbers), bool)
        self._turns = ProcessLocal(partial(Lru, 0, int))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_attached": np.zeros_like(self._is_attached)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_attached=state["_is_attached"].copy())

    def load(self, slots: IntArray) -> None:
        if self.store.columns and len(missing := slots[~self._is_attached[slots]]):
            turns, width = self._turns.get(), self._episodes.split.folder.open_width()
            load = lambda slot: turns.get(slot, partial(self._load, slot))  # noqa: E731
            map_parallel("open", width, load, np.unique(missing).tolist())

    def _load(self, slot: int) -> bool:
        if not self._is_attached[slot]:
            episodes, store = self._episodes, self.store
            with errors_at(episodes.numbers.item(slot)):
                file, payload = episodes.place(slot)
                if (stored := store.find(key := f"{file.identity} {payload}", slot)) is None:
                    length = episodes.edges.item(slot + 1) - episodes.edges.item(slot)
                    values = self._read(file, payload, length, list(store.columns))
                    lists = {path: each for path, each in values.items() if isinstance(each, list)}
                    numbers = {path: Numbers(values[path], None) for path in values.keys() - lists.keys()}
                    stored = store.put(key, slot, numbers, Extras(lists))
            store.attach(slot, stored)
            self._is_attached[slot] = True
        return True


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


class RLDSSource(NumberedSource):
    """`configs` has the decoder of each camera's path."""

    def __init__(
        self,
        split: Split,
        found: Mapping[int, Episode],
        keys: ItemKeys,
        configs: Mapping[str, CodecConfig],
        fps: float | None,
    ) -> None:
        self.episodes, self._keys, self._configs = Episodes(split, found), keys, configs
        self.name, self.is_remote, self.fps = split.folder.name, split.folder.is_remote, fps
        self.edges, self.episode_numbers = self.episodes.edges, self.episodes.numbers
        self.column_keys = [*keys.features, *self.index_features]

        # Tasks seldom change within an episode, so they are kept as runs of rows.
        numbers: dict[str, int] = {}
        runs = [
            (first + step, numbers.setdefault(sentence, len(numbers)))
            for first, each in zip(self.edges.tolist(), found.values())
            for step, sentence in each.tasks
        ]
        self._task_starts, self._task_numbers = np.array(runs, np.int64).T.copy()
        self.sentences = list(numbers)

        columns = {path: self._column_of(path) for path in keys.column_paths}
        self._rows = _LateRows(self.episodes, columns, split.columns)
        # The store drops an axis of length 1, as lerobot does. TensorFlow keeps it.
        self._of_one_number = {path for path in columns if split.steps[path].stored[::2] == ("numbers", (1,))}
        places = dict.fromkeys(sorted(configs), NumberColumn(np.uint32, (2,), _DECLARED_IN))
        self._places = _LateRows(self.episodes, places, split.images)
        self._streams = ProcessLocal(partial(dataset_lru, _stream_bytes))
        records = self._rows.store.records, self._places.store.records
        private_bytes = sum(each.expected_bytes for each in records if not each.is_shared)
        self.resident_bytes = _EPISODE_BYTES * len(found) + private_bytes

    def _column_of(self, path: str) -> Column:
        stored: Any = self.episodes.split.steps[path].stored
        if stored.kind == "text":
            return ObjectColumn()
        if not stored.is_array:
            return RaggedColumn(np.dtype(stored.dtype).type, _DECLARED_IN)
        with errors_within(f"{self.name}: {path!r}", remedy="Leave it out with features=."):
            return NumberColumn(np.dtype(stored.dtype).type, stored.shape, _DECLARED_IN)

    def load(self, episodes: IntArray) -> None:
        self._rows.load(episodes)

    def column(self, key: str, rows: IntArray) -> Any:
        if key == "task_index":
            return self._task_numbers[self._task_starts.searchsorted(rows, "right") - 1]
        if key not in self._keys.features:
            return super().column(key, rows)
        return self._keys.column(key, rows, partial(self._values, rows))

    def _values(self, rows: IntArray, path: str) -> Any:
        store = self._rows.store
        values = store.gather(path, store.addresses(rows, self.episodes_of(rows)))
        return values.reshape(*rows.shape, 1) if path in self._of_one_number else values

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return [self.sentences[each] for each in self.column("task_index", rows).tolist()]

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterator[StreamShare]:
        self._places.load(episodes)
        path, streams, steps = self._keys.cameras[camera], self._streams.get(), rows - self.edges[episodes]
        for places in places_by_value(episodes):
            slot = episodes.item(places[0])
            stream = streams.get((path, slot), partial(self._stream, camera, slot))
            yield StreamShare(stream, steps[places], places)

    def _stream(self, camera: str, slot: int) -> _Images:
        places = self._places.store.of_episode(path := self._keys.cameras[camera], slot)
        assert places
        with errors_at(self.episode_numbers.item(slot), camera):
            file, (begin, _) = self.episodes.place(slot)
        return _Images(file, begin, places.values, self._configs[path])
