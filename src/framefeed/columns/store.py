"""Episodes' rows as records that a machine's processes share, and gathers from them.

A record has each column of numbers in turn, with room for a multiple of 8 rows, and then the pickle of its
`Extras` if it has any. The version of `storage/records.py` covers this too.
"""

import pickle
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.columns.kinds import Column, NumberColumn, Numbers, ObjectColumn, Objects
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.records import Record, Records

# The estimated size of a value that is no number.
_OBJECT_BYTES = 16


class Extras(NamedTuple):
    """What an episode has besides numbers."""

    objects: Mapping[str, Objects | list[Any]] = {}
    nulls: Mapping[str, NDArray[np.bool_]] = {}
    absent: tuple[str, ...] = ()
    """The columns that the episode's file lacks."""
    note: Any = None
    """Anything that the format wants to find again with the rows."""


class StoredEpisode(NamedTuple):
    record: Record
    extras: Extras


class RowAddresses(NamedTuple):
    """For each of some rows: its episode, its number in it, and the offset and capacity of that record."""

    episodes: IntArray
    steps: IntArray
    offsets: IntArray
    capacities: IntArray


def _extras_cost(kept: tuple[Extras, int]) -> int:
    return 1024 + 3 * kept[1]


class ColumnStore:
    """The rows of a source's episodes, which are numbered from 0.

    A format looks for an episode with `find`. If no process has read it, the format reads it and calls `put`.
    After `attach`, its rows can be gathered. Thread-safe, if no two threads attach the same episode. A pickle
    finds the records again, but has no episode attached.
    """

    def __init__(
        self, name: str, columns: Mapping[str, Column], edges: IntArray, other_bytes: int = 0, others: int = 0
    ) -> None:
        """`edges` has each episode's first row, and then the number of rows.

        The format may keep `others` records of its own in `records`, of about `other_bytes` in all.
        """
        self.columns, self._edges = columns, edges
        self._numbers = {key: each for key, each in columns.items() if isinstance(each, NumberColumn)}
        widths = [each.row_bytes for each in self._numbers.values()]
        self.row_bytes = sum(widths)
        self._bytes_before = dict(zip(self._numbers, accumulate(widths, initial=0)))
        self._whole_rows = {key: np.dtype(f"V{width}") for key, width in zip(self._numbers, widths)}
        count, objects = len(edges) - 1, len(columns) - len(widths)
        expected = (int(edges[-1]) + 8 * count) * (self.row_bytes + objects * _OBJECT_BYTES) + other_bytes
        kinds = [(key, type(each).__name__, vars(each)) for key, each in columns.items()]
        subject = f"{__name__} {name} {kinds} {np.__version__} {pa.__version__}"
        self.records = Records(subject, expected, count + others, name)
        self._extras = ProcessLocal(partial(dataset_lru, _extras_cost))
        self._detach_all()

    def _detach_all(self) -> None:
        lengths = np.diff(self._edges)
        self._capacities = lengths + -lengths % 8
        self._offsets, self._ends = np.zeros((2, len(lengths)), np.int64)
        self._has_nulls = np.zeros(len(lengths), bool)
        self._any_has_nulls = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_capacities", "_offsets", "_ends", "_has_nulls"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._detach_all()

    def find(self, key: str, episode: int) -> StoredEpisode | None:
        """The episode's rows, if a process has put them under this key."""
        record = self.records.get(key)
        return record and StoredEpisode(record, self._extras_in(record, episode))

    def put(
        self, key: str, episode: int, numbers: Mapping[str, Numbers], extras: Extras, first: int = 0
    ) -> StoredEpisode:
        """Keep an episode, whose rows begin at `first` in `numbers`. `key` must differ if they may differ."""
        stop = first + self._edges.item(episode + 1) - self._edges.item(episode)
        parts, nulls = list[Any](), {}
        for name, column in self._numbers.items():
            values, is_null = numbers[name]
            parts += values[first:stop].reshape(-1).data, bytes((first - stop) % 8 * column.row_bytes)
            if is_null is not None and is_null[first:stop].any():
                nulls[name] = is_null[first:stop]
        if nulls or extras.objects or extras.absent or extras.note is not None:
            parts.append(pickle.dumps(extras._replace(nulls=nulls), pickle.HIGHEST_PROTOCOL))
        record = self.records.put(key, parts)
        return StoredEpisode(record, self._extras_in(record, episode))

    def attach(self, episode: int, stored: StoredEpisode) -> None:
        """Gather this episode's rows from this record."""
        record, extras = stored
        self._offsets[episode], self._ends[episode] = record.offset, record.offset + len(record.data)
        if extras.nulls:
            self._has_nulls[episode] = self._any_has_nulls = True

    def _extras_in(self, record: Record, episode: int) -> Extras:
        rest = record.data[int(self._capacities[episode]) * self.row_bytes :]
        return pickle.loads(rest.data) if len(rest) else Extras()

    def _extras_of(self, episode: int) -> Extras:
        def load() -> tuple[Extras, int]:
            offset, end = int(self._offsets[episode]), int(self._ends[episode])
            extras = self._extras_in(Record(offset, self.records.memory[offset:end]), episode)
            return extras, end - offset - int(self._capacities[episode]) * self.row_bytes

        return self._extras.get().get(episode, load)[0]

    def of_episode(self, key: str, episode: int) -> Numbers | None:
        """A view of an attached episode's values, or None if `key` is no column of numbers."""
        if (column := self._numbers.get(key)) is None:
            return None
        offset = self._offsets.item(episode) + self._capacities.item(episode) * self._bytes_before[key]
        shape = (self._edges.item(episode + 1) - self._edges.item(episode), *column.shape)
        values = np.ndarray(shape, column.dtype, self.records.memory, offset)
        return Numbers(values, self._extras_of(episode).nulls.get(key) if self._has_nulls[episode] else None)

    def addresses(self, rows: IntArray, episodes: IntArray) -> RowAddresses:
        """Where these rows of attached episodes are. One result serves every column."""
        steps = rows - self._edges[episodes]
        return RowAddresses(episodes, steps, self._offsets[episodes], self._capacities[episodes])

    def gather(self, key: str, addresses: RowAddresses) -> Any:
        """Fresh values that begin with the shape of the rows."""
        column, (episodes, steps, offsets, capacities) = self.columns[key], addresses
        if isinstance(column, ObjectColumn):
            objects = [self._extras_of(episode).objects.get(key) for episode in episodes.reshape(-1).tolist()]
            values = [each and each[step] for each, step in zip(objects, steps.reshape(-1).tolist())]
            return column.shaped(values, episodes.shape)
        if not (steps.size and (width := column.row_bytes)):
            numbers = np.zeros((*steps.shape, *column.shape), column.dtype)
        else:
            memory = self.records.memory
            at_each_byte = np.ndarray(len(memory) - width + 1, self._whole_rows[key], memory, 0, (1,))
            taken = at_each_byte[offsets + capacities * self._bytes_before[key] + steps * width]
            numbers = taken.view(column.dtype).reshape(steps.shape + column.shape)
        if not self._any_has_nulls:
            return numbers
        is_null = np.zeros(episodes.shape, bool)
        for episode in np.unique(episodes[self._has_nulls[episodes]]).tolist():
            if (nulls := self._extras_of(episode).nulls.get(key)) is not None:
                is_null[episodes == episode] = nulls[steps[episodes == episode]]
        return column.with_nulls(numbers, is_null)
