"""From episodes to the records of their rows: found, if any process has read them, or else read."""

import os
import time
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.columns.kinds import NumberColumn, Numbers, Objects
from framefeed.columns.parquet import RowFile, damaged_error
from framefeed.columns.store import ColumnStore, Extras, StoredEpisode
from framefeed.errors import BadValueError, FramefeedError, MissingFileError, errors_within
from framefeed.executor import check_stop, map_parallel
from framefeed.formats.lerobot_base.layout import Selection
from framefeed.formats.lerobot_base.row_locator import RowLocator, whole_numbers
from framefeed.formats.lerobot_base.tasks import EpisodeTasks
from framefeed.samples.meta import POLICY_INPUTS
from framefeed.storage.records import POLL_S
from framefeed.storage.source import changed_error

REQUIRED = {"timestamp": "float32", "episode_index": "int64", "task_index": "int64"}
# Any other column that a file lacks is None in its items, as in lerobot.
_NEEDED = ("timestamp", "episode_index", *POLICY_INPUTS)
# Neighbouring row groups are read together, up to this many rows.
_MAX_JOINED_ROWS = 1 << 16
# For another process that is reading the same rows. It may have been stopped.
PATIENCE_S = 10.0
# Of the rows that a process reads at once. Arrow takes some three times as much meanwhile.
_READING_BYTES = 1 << 27


class FoundEpisode(NamedTuple):
    stored: StoredEpisode
    """Its note is what stands in for `task_index`, if the file has no such column."""
    file: str


Outcomes: TypeAlias = dict[int, FoundEpisode | FramefeedError]
"""By slot."""


class _Span(NamedTuple):
    """Consecutive row groups, and the episodes that they are read for."""

    file: int
    groups: range
    slots: list[int]


class RowReader:
    """`EpisodeRows` calls it under its lock."""

    def __init__(
        self,
        store: ColumnStore,
        selection: Selection,
        locator: RowLocator,
        tasks: EpisodeTasks,
        undeclared: Collection[str],
    ) -> None:
        """A file must not have any of the `undeclared` columns."""
        self._undeclared = undeclared
        self._store, self._columns, self._selection = store, store.columns, selection
        self._locator, self._tasks = locator, tasks
        self._misplaced: set[int] = set()
        """Slots at whose place another episode's rows were seen."""
        self._faults: dict[int, FramefeedError] = {}
        """Those that another try would meet again."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_misplaced": set(), "_faults": {}}

    def read(self, by_file: list[list[int]], width: int) -> Outcomes:
        # Processes that need the same files begin at different ones, and so find each other's footers.
        turn = os.getpid() * 0x9E3779B9 % (1 << 32) * len(by_file) >> 32
        outcomes = _merged(map_parallel("open", width, self._already_read, by_file[turn:] + by_file[:turn]))
        rest = [slot for slots in by_file for slot in slots if slot not in outcomes]
        for _ in range(2):  # Again for those that turn out to be elsewhere, which are then found or refused.
            outcomes |= {slot: self._faults[slot] for slot in rest if slot in self._faults}
            rest = [slot for slot in rest if slot not in outcomes]
            outcomes |= self._locator.find_misplaced(rest, self._misplaced)
            rest = [slot for slot in rest if slot not in outcomes]
            self._misplaced.difference_update(rest)
            outcomes |= self._read_spans(list(self._spans(rest)), width)
            rest = [slot for slot in rest if slot not in outcomes]
        for slot in rest:
            outcomes[slot] = changed_error(self._locator.file(self._locator.file_of_slot.item(slot)).name)
        return outcomes

    def _key(self, identity: str, file_rows: int, slot: int) -> str:
        """A record under it says that a file of so many rows has this episode alone at this place."""
        episode, start = self._selection.numbers.item(slot), self._locator.start_of_slot.item(slot)
        length = self._selection.edges.item(slot + 1) - self._selection.edges.item(slot)
        return f"rows {identity} {file_rows} {episode} {start} {length}"

    def _find_stored(self, slots: list[int], name: str, identity: str, file_rows: int) -> Outcomes:
        found: Outcomes = {}
        for slot in slots:
            stored = self._store.find(self._key(identity, file_rows, slot), slot)
            if stored and stored.extras.note == self._default_task(slot, stored.extras.absent):
                found[slot] = FoundEpisode(stored, name)
        return found

    def _default_task(self, slot: int, absent: tuple[str, ...]) -> int | None:
        return self._tasks.first_number(slot) if "task_index" in absent else None

    def _already_read(self, slots: list[int]) -> Outcomes:
        """Those episodes of one file that are kept from where the metadata puts them. It reads no footer."""
        locator, found = self._locator, Outcomes()
        number = int(locator.file_of_slot[slots[0]])
        try:
            if listed := locator.as_listed(number):
                found = self._find_stored(slots, *listed)
            if len(found) < len(slots):
                locator.file(number)  # While a remote file's first bytes are at hand.
        except MissingFileError:
            pass  # They may be in another file.
        except FramefeedError as error:
            return {slot: found.get(slot) or error for slot in slots}
        return found

    def _spans(self, slots: list[int]) -> Iterator[_Span]:
        locator, span = self._locator, None
        for slot in sorted(slots, key=lambda slot: (locator.file_of_slot[slot], locator.start_of_slot[slot])):
            number, groups = int(locator.file_of_slot[slot]), locator.groups(slot)
            if span and span.file == number and groups.start <= span.groups.stop:
                edges, stop = locator.file(number).group_edges, max(groups.stop, span.groups.stop)
                if stop == span.groups.stop or edges[stop] - edges[span.groups.start] <= _MAX_JOINED_ROWS:
                    span.slots.append(slot)
                    span = span._replace(groups=range(span.groups.start, stop))
                    continue
            if span:
                yield span
            span = _Span(number, groups, [slot])
        if span:
            yield span

    def _read_spans(self, spans: list[_Span], width: int) -> Outcomes:
        """Spans that other processes are reading come last, by when their rows should be kept."""
        outcomes, deadline = Outcomes(), None
        largest = max((self._bytes_of(span) for span in spans), default=1)
        if largest * width > _READING_BYTES:
            width = max(1, _READING_BYTES // largest)
        while spans:
            may_wait = deadline is None or time.monotonic() < deadline
            results = map_parallel("open", width, partial(self._read_unless_claimed, may_wait), spans)
            outcomes |= _merged([each for each in results if each is not None])
            if spans := [span for span, result in zip(spans, results) if result is None]:
                deadline = deadline or time.monotonic() + PATIENCE_S
                check_stop()
                time.sleep(POLL_S)
        if largest > _READING_BYTES // 8:
            pa.default_memory_pool().release_unused()
        return outcomes

    def _bytes_of(self, span: _Span) -> int:
        edges = self._locator.file(span.file).group_edges
        return int(edges[span.groups.stop] - edges[span.groups.start]) * self._store.row_bytes

    def _read_unless_claimed(self, may_wait: bool, span: _Span) -> Outcomes | None:
        try:
            file = self._locator.file(span.file)
            with self._store.records.claim(f"{file.identity} {span.groups}") as is_ours:
                found = self._find_stored(span.slots, file.name, file.identity, file.row_count)
                if len(found) == len(span.slots):
                    return found
                return self._read_span(file, span) if is_ours or not may_wait else None
        except FramefeedError as error:
            groups: dict[range, list[int]] = {}
            for slot in span.slots if isinstance(error, BadValueError) else ():
                groups.setdefault(self._locator.groups(slot), []).append(slot)
            if len(groups) < 2:
                return dict.fromkeys(span.slots, error)
        # A damaged row group spares the episodes in the others.
        return _merged(
            [self._read_unless_claimed(False, _Span(span.file, *each)) or {} for each in groups.items()]
        )

    def _read_span(self, file: RowFile, span: _Span) -> Outcomes:
        """Keeps every chosen episode within it. An episode that is not in its place has no outcome."""
        name, names = file.name, file.schema.names
        for key in sorted(self._undeclared):
            if key in names:
                cause, remedy = f"{name} has the column {key!r}.", "Declare it in meta/info.json."
                raise BadValueError(cause, kind="bad_column", file=name, remedy=remedy)
        absent = tuple(key for key in self._columns if key not in names and key not in _NEEDED)
        table = file.read([key for key in self._columns if key not in absent], span.groups)
        begin, end = file.group_edges[[span.groups.start, span.groups.stop]].tolist()
        if len(table) != end - begin:
            cause = f"{name} gives {len(table):,} rows where its footer lists {end - begin:,}."
            raise damaged_error(name, cause)
        slots, edges = self._locator.slots_within(span.file, begin, end), self._selection.edges
        firsts = self._locator.start_of_slot[slots] - begin
        pieces = np.stack([slots, firsts, firsts + edges[slots + 1] - edges[slots]], axis=1)
        pieces = self._rightly_placed(pieces, whole_numbers(table, "episode_index", name))
        outcomes = Outcomes()
        for stretch in np.split(pieces, np.flatnonzero(pieces[1:, 1] != pieces[:-1, 2]) + 1):
            outcomes |= self._store_episodes(file, table, stretch, absent) if len(stretch) else {}
        return {slot: outcomes[slot] for slot in span.slots if slot in outcomes}

    def _rightly_placed(self, pieces: IntArray, episodes: IntArray) -> IntArray:
        """Those pieces, each a slot and its rows in the span, that are all of their episode."""
        slots, firsts, stops = pieces.T
        changes = np.flatnonzero(episodes[1:] != episodes[:-1]) + 1
        is_right = episodes[firsts] == self._selection.numbers[slots]
        is_right &= changes.searchsorted(firsts, "right") == changes.searchsorted(stops)
        self._misplaced.update(slots[~is_right].tolist())
        right: IntArray = pieces[is_right]
        return right

    def _store_episodes(
        self, file: RowFile, table: Any, pieces: IntArray, absent: tuple[str, ...]
    ) -> Outcomes:
        """Keep pieces that follow one another. A fault is narrowed down by halves."""
        name, identity = file.name, file.identity
        begin, end = int(pieces[0, 1]), int(pieces[-1, 2])
        if (numbers := self._numbers(name, table.slice(begin, end - begin), pieces)) is None:
            if len(pieces) == 1:
                return {slot: self._faults[slot] for slot in pieces[:, 0].tolist()}
            return _merged(
                [self._store_episodes(file, table, half, absent) for half in np.array_split(pieces, 2)]
            )
        others = {key: table[key] for key in self._columns if key not in numbers and key not in absent}
        outcomes = self._find_stored(pieces[:, 0].tolist(), name, identity, file.row_count)
        for slot, first, stop in pieces.tolist():
            if slot in outcomes:
                continue
            objects = {key: Objects(column.slice(first, stop - first)) for key, column in others.items()}
            task = self._default_task(slot, absent)
            if "task_index" in absent:
                numbers["task_index"].values[first - begin : stop - begin] = task or 0
            key, extras = self._key(identity, file.row_count, slot), Extras(objects, {}, absent, task)
            outcomes[slot] = FoundEpisode(self._store.put(key, slot, numbers, extras, first - begin), name)
        return outcomes

    def _numbers(self, name: str, table: Any, pieces: IntArray) -> dict[str, Numbers] | None:
        """The columns of numbers, or None after a fault, which is noted if it is one episode's."""
        numbers, present = {}, set(table.column_names)
        for key, column in self._columns.items():
            if not isinstance(column, NumberColumn):
                continue
            if key not in present:
                values, is_null = column.absent(len(table))
                numbers[key] = Numbers(values, None if key in REQUIRED else is_null)
                continue
            try:
                with errors_within(f"{name}, column {key!r}", kind="bad_column", file=name):
                    if (stored := table[key]).null_count and key in REQUIRED:
                        raise BadValueError("some rows have no value.", remedy="Restore the file.")
                    numbers[key] = column.converted(stored)
            except BadValueError as error:
                if len(pieces) == 1:
                    self._faults[int(pieces[0, 0])] = error.at()  # A copy, whose traceback holds no rows.
                return None
        return numbers


def _merged(parts: list[Outcomes]) -> Outcomes:
    return {slot: outcome for part in parts for slot, outcome in part.items()}
