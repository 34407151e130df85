"""Columns that are read episode by episode on first use, for formats that hold arrays under paths."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from framefeed.arguments import IntArray
from framefeed.columns.kinds import Column, NumberColumn, Numbers, ObjectColumn, RaggedColumn
from framefeed.columns.store import ColumnStore, Extras
from framefeed.errors import errors_at, errors_within
from framefeed.executor import map_parallel
from framefeed.formats.stored_paths import ItemKeys, Stored
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.samples.source import NumberedSource, TaskRuns


class StoredEpisodes(Protocol):
    """A source's episodes, by slot. Thread-safe, and pickles."""

    name: str
    numbers: IntArray
    edges: IntArray

    def open_width(self) -> int:
        """How many are worth reading at once."""

    def identity(self, slot: int) -> str:
        """Differs whenever the episode's values may differ."""


class LateRows:
    """Some paths' values for each step, which the first process to need an episode reads for them all.

    `read` gives an episode's values of some paths, from its slot: for each, a contiguous array of the stored
    type, or a list. Thread-safe, and pickles if `read` does.
    """

    def __init__(
        self,
        episodes: StoredEpisodes,
        stored: Mapping[str, Stored],
        read: Callable[[int, Sequence[str]], Mapping[str, Any]],
        declared_in: str,
    ) -> None:
        self._episodes, self._read = episodes, read
        columns = {}
        for path, each in stored.items():
            with errors_within(f"{episodes.name}: {path!r}", remedy="Leave it out with features=."):
                columns[path] = _column_of(each, declared_in)
        self.store = ColumnStore(episodes.name, columns, episodes.edges)
        self.store.records.hold()
        # The store drops an axis of length 1, as lerobot does. These formats' own readers keep it.
        self._of_one_number = {path for path, each in stored.items() if each[::2] == ("numbers", (1,))}
        self._is_attached = np.zeros(len(episodes.numbers), bool)
        self._turns = ProcessLocal(partial(Lru, 0, int))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_attached": np.zeros_like(self._is_attached)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_attached=state["_is_attached"].copy())

    @property
    def private_bytes(self) -> int:
        """What each process comes to hold, which is nothing where they can share the rows."""
        return 0 if self.store.records.is_shared else self.store.records.expected_bytes

    def load(self, slots: IntArray) -> None:
        if self.store.columns and len(missing := slots[~self._is_attached[slots]]):
            turns = self._turns.get()
            load = lambda slot: turns.get(slot, partial(self._load, slot))  # noqa: E731
            map_parallel("open", self._episodes.open_width(), load, np.unique(missing).tolist())

    def _load(self, slot: int) -> bool:
        if not self._is_attached[slot]:
            store = self.store
            with errors_at(self._episodes.numbers.item(slot)):
                if (stored := store.find(key := self._episodes.identity(slot), slot)) is None:
                    values = self._read(slot, list(store.columns))
                    lists = {path: each for path, each in values.items() if isinstance(each, list)}
                    numbers = {path: Numbers(values[path], None) for path in values.keys() - lists.keys()}
                    stored = store.put(key, slot, numbers, Extras(lists))
            store.attach(slot, stored)
            self._is_attached[slot] = True
        return True

    def values(self, rows: IntArray, slots: IntArray, path: str) -> Any:
        """As `SampleSource.column`. `slots` has each row's episode, which must have been loaded."""
        values = self.store.gather(path, self.store.addresses(rows, slots))
        return values.reshape(*rows.shape, 1) if path in self._of_one_number else values


class PathSource(NumberedSource):
    """A source whose items' keys stand for stored paths. A format adds `frames`."""

    def __init__(
        self,
        episodes: StoredEpisodes,
        keys: ItemKeys,
        rows: LateRows,
        tasks: TaskRuns,
        fps: float | None,
        is_remote: bool,
    ) -> None:
        self.name, self.edges, self.episode_numbers = episodes.name, episodes.edges, episodes.numbers
        self._keys, self._rows, self.fps, self.is_remote = keys, rows, fps, is_remote
        self.column_keys = [*keys.features, *self.index_features]
        self.task_of_row, self.sentences = tasks, tasks.sentences
        self.resident_bytes = rows.private_bytes

    def load(self, episodes: IntArray) -> None:
        self._rows.load(episodes)

    def column(self, key: str, rows: IntArray) -> Any:
        if key not in self._keys.features:
            return super().column(key, rows)
        return self._keys.column(key, rows, partial(self._rows.values, rows, self.episodes_of(rows)))


def task_changes(sentences: Iterable[str]) -> list[tuple[int, str]]:
    """From an episode's task at each step, as `TaskRuns` takes it."""
    return [next(run) for _, run in groupby(enumerate(sentences), key=itemgetter(1))]


def _column_of(stored: Any, declared_in: str) -> Column:
    if stored.kind == "text":
        return ObjectColumn()
    dtype = np.dtype(stored.dtype).type
    return (
        NumberColumn(dtype, stored.shape, declared_in)
        if stored.is_array
        else RaggedColumn(dtype, declared_in)
    )
