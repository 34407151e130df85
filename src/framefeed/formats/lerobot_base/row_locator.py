"""Where each episode's rows lie: where the metadata puts them, unless the data files say otherwise."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.columns.kinds import NumberColumn
from framefeed.columns.parquet import JoinedFiles, RowFile
from framefeed.errors import BadValueError, FramefeedError, MissingFileError, counted, or_fault
from framefeed.formats.lerobot_base.files import Discrepancy, Reporter
from framefeed.formats.lerobot_base.layout import Layout, Selection
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.records import Records


class DataFiles(ABC):
    """The files that hold a dataset's rows, numbered from 0. A table is one file. Pickles."""

    of_episode: IntArray
    """By position in the list of episodes, the number of the file that the entry names."""
    keeps_dtypes = False
    """Whether numbers come in their declared types, and not as float32 and int64."""
    dtypes: Mapping[str, str] = {}
    """By feature, a type that counts over the declared one."""
    has_holes = False
    """Whether rows were deleted, so that `index` and `frame_index` no longer count those that are left."""

    @abstractmethod
    def rows(self, number: int, footers: Records | None = None) -> RowFile: ...

    def identify(self, number: int) -> tuple[str, str]:
        """A file's name and identity, at the least cost."""
        file = self.rows(number)
        return file.name, file.identity

    def in_stored_order(self) -> list[int]:
        """The files in which to look for misplaced rows. Those that no entry names get the next numbers."""
        return []

    def nearest_first(self, number: int) -> list[int]:
        """The same files, beginning with those next to this one."""
        return []


class Runs(NamedTuple):
    """Stretches of rows with one `episode_index`, sorted by it."""

    episodes: IntArray
    starts: IntArray
    counts: IntArray

    def spans(self, episodes: IntArray) -> tuple[IntArray, IntArray]:
        """Each episode's first run, and the one after its last."""
        return self.episodes.searchsorted(episodes), self.episodes.searchsorted(episodes, "right")

    def of(self, episode: int) -> tuple[IntArray, IntArray]:
        first, stop = self.episodes.searchsorted([episode, episode + 1])
        return self.starts[first:stop], self.counts[first:stop]

    def other_episode(self, episode: int, start: int, stop: int) -> int | None:
        """Another episode that has one of these rows."""
        others = (self.episodes != episode) & (self.starts < stop) & (self.starts + self.counts > start)
        return int(self.episodes[others.argmax()]) if others.any() else None


def whole_numbers(table: Any, column: str, name: str) -> NDArray[np.int64]:
    """A data file's column, with -1 for a null."""
    try:
        numbers, is_null = NumberColumn(np.int64, (1,), "meta/info.json").converted(table[column])
    except BadValueError as error:
        raise error.within(f"{name}, column {column!r}", kind="bad_column", file=name) from None
    return numbers if is_null is None else np.where(is_null, -1, numbers)


def episode_runs(file: RowFile) -> Runs:
    episodes = whole_numbers(file.read(["episode_index"]), "episode_index", file.name)
    starts = np.flatnonzero(np.diff(episodes, prepend=episodes[:1] - 1))
    order = episodes[starts].argsort(kind="stable")
    return Runs(episodes[starts][order], starts[order], np.diff(starts, append=len(episodes))[order])


def count_rows(files: DataFiles, episodes: IntArray, positions: IntArray) -> IntArray:
    """How many rows the named data files have of the entries at these positions, or -1."""
    counts, numbers = np.full(len(positions), -1), files.of_episode[positions]
    for number in np.unique(numbers).tolist():
        with suppress(BadValueError, MissingFileError):  # Reading those episodes reports it.
            runs, here = episode_runs(files.rows(number)), numbers == number
            before, (first, stop) = np.append(0, runs.counts.cumsum()), runs.spans(episodes[positions[here]])
            counts[here] = np.where(stop > first, before[stop] - before[first], -1)
    return counts


def _footer_cost(file: RowFile) -> int:
    # A parsed footer takes several times its stored size.
    return 32768 + 8 * file.footer_bytes + file.group_edges.nbytes


class RowLocator:
    """`file` is thread-safe. `EpisodeRows` calls the rest under its lock."""

    def __init__(
        self, layout: Layout, files: DataFiles, selection: Selection, report: Reporter, records: Records
    ) -> None:
        self._files, self._v3, self._episodes_name = files, layout.is_v3, layout.episodes.name
        self._selection, self._report, self._records = selection, report, records
        # Episodes lie in their files in order, so their lengths say where each begins.
        lengths, numbers = layout.episodes.numbers("length"), files.of_episode
        self._file_lengths = np.bincount(numbers, lengths).astype(np.int64)
        order = np.lexsort((layout.episodes.numbers("dataset_from_index"), numbers))
        starts = np.empty_like(lengths)
        starts[order] = lengths[order].cumsum() - lengths[order]
        starts -= (self._file_lengths.cumsum() - self._file_lengths)[numbers]
        self.file_of_slot: IntArray = numbers[selection.positions]
        self.start_of_slot: IntArray = starts[selection.positions]
        self._lengths = np.diff(selection.edges)
        self._is_found = np.zeros(len(self._lengths), bool)
        """Whether the file's own `episode_index` gave the place."""
        self._order: tuple[IntArray, IntArray, IntArray] | None = None
        """The slots by file and start, with those two."""
        self._runs: dict[int, Runs] = {}
        self.joined: dict[int, list[int]] = {}
        """The files that hold the parts of one episode, under a number that follows all other files'."""
        self._footers = ProcessLocal(partial(dataset_lru, _footer_cost))

    def file(self, number: int) -> RowFile:
        return self._footers.get().get(number, partial(self._open, number))

    def _open(self, number: int) -> RowFile:
        if number in self.joined:
            return JoinedFiles(list(map(self._open, self.joined[number])))
        return self._files.rows(number, self._records)

    def as_listed(self, number: int) -> tuple[str, str, int] | None:
        """The name and identity of a file that the metadata names, and the rows that it gives that file."""
        if number >= len(self._file_lengths):
            return None
        return *self._files.identify(number), int(self._file_lengths[number])

    def groups(self, slot: int) -> range:
        """The row groups that hold an episode."""
        edges, start = self.file(int(self.file_of_slot[slot])).group_edges, self.start_of_slot[slot]
        first, last = edges.searchsorted([start, start + self._lengths[slot] - 1], "right").tolist()
        return range(first - 1, last)

    def slots_within(self, number: int, begin: int, end: int) -> IntArray:
        """The episodes that lie within these rows of a file, in its order."""
        if (order := self._order) is None:
            slots = np.lexsort((self.start_of_slot, self.file_of_slot))
            order = self._order = slots, self.file_of_slot[slots], self.start_of_slot[slots]
        slots, files, starts = order
        first, stop = files.searchsorted([number, number + 1]).tolist()
        slots = slots[slice(*(first + starts[first:stop].searchsorted([begin, end])))]
        within: IntArray = slots[self.start_of_slot[slots] + self._lengths[slots] <= end]
        return within

    def find_misplaced(self, slots: list[int], misplaced: Container[int]) -> dict[int, FramefeedError]:
        """Look for those of these episodes that are not where they should be.

        Gives the faults of those that cannot be found.
        """
        numbers = self.file_of_slot[slots].tolist()
        files = {number: or_fault(self.file, number) for number in dict.fromkeys(numbers)}
        failed = {}
        for slot, file, number in zip(slots, map(files.__getitem__, numbers), numbers):
            if isinstance(file, FramefeedError) and not isinstance(file, MissingFileError):
                failed[slot] = file
            elif isinstance(file, RowFile) and (
                self._is_found[slot]
                or (slot not in misplaced and file.row_count == self._file_lengths[number])
            ):
                continue
            elif fault := or_fault(self._find, slot):
                failed[slot] = fault
        return failed

    def _find(self, slot: int) -> None:
        """Look for the episode's rows by their `episode_index`."""
        episode, length = int(self._selection.numbers[slot]), int(self._lengths[slot])
        number = named = int(self.file_of_slot[slot])
        starts, counts = self._runs_of(episode, named)
        if self._v3 and not len(starts):
            for number in self._files.nearest_first(named):
                with suppress(BadValueError):  # That file's own episodes report it.
                    starts, counts = self._runs_of(episode, number)
                    if len(starts):
                        break
            else:
                number = named
        if self._v3 and len(counts) == 1 and counts[0] < length:
            number = self._with_neighbours(episode, number)
            starts, counts = self._runs_of(episode, number)
        name = self.file(number).name
        if counts.tolist() != [length]:
            raise self._refusal(name, slot, number, counts)
        if number != named:
            self._move(np.array([slot]), number, starts)
            cause = (
                f"Its rows are in {name}, and are read there, but {self._episodes_name} names another file."
            )
            remedy = "Correct its data/chunk_index and data/file_index."
            if number in self.joined:
                cause = f"Its rows start in {name}, and are read on from the file after it."
                remedy = "Keep each episode in one file."
            fault = BadValueError(cause, kind="wrong_data_file", file=self._episodes_name, remedy=remedy)
            self._report(Discrepancy(fault.at(episode)))

    def _with_neighbours(self, episode: int, number: int) -> int:
        """The file, joined to those on either side that have rows of the episode too."""

        def holds_it(other: int) -> bool:
            with suppress(BadValueError):  # That file's own episodes report it.
                return len(self._runs_of(episode, other)[0]) > 0
            return False

        order = self._files.in_stored_order()
        if number not in order:
            return number
        at = order.index(number)
        parts = [*reversed([*takewhile(holds_it, order[at::-1])]), *takewhile(holds_it, order[at + 1 :])]
        if len(parts) > 1:
            number = max(len(self._file_lengths) - 1, *order, *self.joined) + 1
            self.joined[number] = parts
        return number

    def _move(self, slots: IntArray, number: int, starts: IntArray) -> None:
        self.file_of_slot[slots], self.start_of_slot[slots], self._is_found[slots] = number, starts, True
        self._order = None

    def _scan(self, number: int) -> Runs | None:
        """Read a file's runs, and put in place all the episodes that rightly name that file."""
        try:
            runs = episode_runs(self.file(number))
        except MissingFileError as error:
            if error.kind == "changed":
                raise
            return None
        slots = np.flatnonzero(self.file_of_slot == number)
        first, stop = runs.spans(self._selection.numbers[slots])
        slots, first = slots[stop - first == 1], first[stop - first == 1]
        is_whole = runs.counts[first] == self._lengths[slots]
        self._move(slots[is_whole], number, runs.starts[first[is_whole]])
        return runs

    def _runs_of(self, episode: int, number: int) -> tuple[IntArray, IntArray]:
        if (runs := self._runs.get(number) or self._scan(number)) is not None:
            self._runs[number] = runs
        return runs.of(episode) if runs else (self._lengths[:0], self._lengths[:0])

    def _refusal(self, name: str, slot: int, number: int, counts: IntArray) -> BadValueError:
        runs = self._runs.get(number) or episode_runs(self.file(number))
        start, length = self.start_of_slot[slot], self._lengths[slot]
        other = runs.other_episode(int(self._selection.numbers[slot]), int(start), int(start + length))
        if len(counts) != 1 and other is not None:
            cause = f"{name} has a row of episode {other} where {self._episodes_name} puts this one."
        else:
            held = counted(int(counts.sum()), "row") + f" in {len(counts)} places" * (len(counts) > 1)
            cause = f"{name} holds {held} of it, but {self._episodes_name} lists {length:,}."
        remedy = "Restore the file, or correct the metadata."
        return BadValueError(cause, kind="wrong_rows", file=name, remedy=remedy)
