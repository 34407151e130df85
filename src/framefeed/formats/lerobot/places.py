"""Where each episode's rows lie: where the metadata puts them, unless the data files say otherwise."""

from bisect import bisect_left
from collections.abc import Container
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError, MissingFileError, counted, or_fault
from framefeed.formats.lerobot.doubts import Doubt, OnDoubt
from framefeed.formats.lerobot.files import JoinedFiles, ParquetFile, chunk_files
from framefeed.formats.lerobot.layout import TableFolder
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.row_file import RowFile
from framefeed.formats.lerobot.runs import Runs, episode_runs
from framefeed.formats.lerobot.selection import Selection
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.records import Records


class DataFile(NamedTuple):
    parquet: RowFile
    group_edges: IntArray
    """Each row group's first row in the file, and then the number of rows."""

    @property
    def row_count(self) -> int:
        return int(self.group_edges[-1])


def _footer_cost(file: DataFile) -> int:
    # A parsed footer takes several times its stored size.
    return 32768 + 8 * file.parquet.footer_bytes + file.group_edges.nbytes


class Places:
    """`file` is thread-safe. The table calls the rest under its lock."""

    def __init__(self, meta: Metadata, selection: Selection, on_doubt: OnDoubt, records: Records) -> None:
        self._folder, self._v3, self._episodes_name = meta._folder, meta._v3, meta.episodes._name
        self._selection, self._on_doubt, self._records = selection, on_doubt, records
        self._files = meta._files(None)
        # Episodes lie in their files in order, so their lengths say where each begins.
        lengths, files = meta.episodes._numbers("length"), self._files.of_episode
        self._file_lengths = np.bincount(files, lengths).astype(np.int64)
        order = np.lexsort((meta.episodes._numbers("dataset_from_index"), files))
        starts = np.empty_like(lengths)
        starts[order] = lengths[order].cumsum() - lengths[order]
        starts -= (self._file_lengths.cumsum() - self._file_lengths)[files]
        self.file_of_slot: IntArray = files[selection.positions]
        self.start_of_slot: IntArray = starts[selection.positions]
        self._lengths = np.diff(selection.edges)
        self._is_found = np.zeros(len(self._lengths), bool)
        """Whether the file's own `episode_index` gave the place."""
        self._order: tuple[IntArray, IntArray, IntArray] | None = None
        """The slots by file and start, with those two."""
        self._runs: dict[int, Runs] = {}
        self._stored: list[tuple[str, int]] | None = None
        self._unnamed: list[str] = []
        """Data files that no episode names. Their numbers follow the others'."""
        self.joined: dict[int, list[int]] = {}
        """The files that hold the parts of one episode, under a number that follows all those."""
        self._footers = ProcessLocal(partial(dataset_lru, _footer_cost))

    def file(self, number: int) -> DataFile:
        return self._footers.get().get(number, partial(self._open, number))

    def _open(self, number: int) -> DataFile:
        if number < len(self._files):
            parquet = self._files.rows(number, self._records)
        elif number in self.joined:
            parquet = JoinedFiles([self._open(part).parquet for part in self.joined[number]])
        else:
            parquet = ParquetFile(self._folder.open(self._unnamed[number - len(self._files)]))
        return DataFile(parquet, np.cumsum([0, *parquet.group_lengths()]))

    def as_listed(self, number: int) -> tuple[str, str, int] | None:
        """The name and identity of a file that the metadata names, and the rows that it gives that file."""
        if number >= len(self._files):
            return None
        is_table = isinstance(self._folder, TableFolder)
        file = self.file(number).parquet if is_table else self._files.open(number)
        return file.name, file.identity, int(self._file_lengths[number])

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

    def settle(self, slots: list[int], misplaced: Container[int]) -> dict[int, FramefeedError]:
        """Look for those of these episodes that are not where they should be.

        Gives the faults of those that cannot be found.
        """
        numbers = self.file_of_slot[slots].tolist()
        files = {number: or_fault(self.file, number) for number in dict.fromkeys(numbers)}
        failed = {}
        for slot, file, number in zip(slots, map(files.__getitem__, numbers), numbers):
            if isinstance(file, FramefeedError) and not isinstance(file, MissingFileError):
                failed[slot] = file
            elif isinstance(file, DataFile) and (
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
            for number in self._others(named):
                with suppress(BadValueError):  # That file's own episodes report it.
                    starts, counts = self._runs_of(episode, number)
                    if len(starts):
                        break
            else:
                number = named
        if self._v3 and len(counts) == 1 and counts[0] < length:
            number = self._with_neighbours(episode, number)
            starts, counts = self._runs_of(episode, number)
        name = self.file(number).parquet.name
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
            self._on_doubt(Doubt(fault.at(episode)))

    def _with_neighbours(self, episode: int, number: int) -> int:
        """The file, joined to those on either side that have rows of the episode too."""

        def holds_it(other: int) -> bool:
            with suppress(BadValueError):  # That file's own episodes report it.
                return len(self._runs_of(episode, other)[0]) > 0
            return False

        order = [each for _, each in self._listing()]
        if number not in order:
            return number
        at = order.index(number)
        parts = [*reversed([*takewhile(holds_it, order[at::-1])]), *takewhile(holds_it, order[at + 1 :])]
        if len(parts) > 1:
            number = len(self._files) + len(self._unnamed) + len(self.joined)
            self.joined[number] = parts
        return number

    def _move(self, slots: IntArray, number: int, starts: IntArray) -> None:
        self.file_of_slot[slots], self.start_of_slot[slots], self._is_found[slots] = number, starts, True
        self._order = None

    def _survey(self, number: int) -> Runs | None:
        """Also puts in place all the episodes that rightly name this file."""
        try:
            runs = episode_runs(self.file(number).parquet)
        except MissingFileError:
            return None
        slots = np.flatnonzero(self.file_of_slot == number)
        first, stop = runs.spans(self._selection.numbers[slots])
        slots, first = slots[stop - first == 1], first[stop - first == 1]
        is_whole = runs.counts[first] == self._lengths[slots]
        self._move(slots[is_whole], number, runs.starts[first[is_whole]])
        return runs

    def _runs_of(self, episode: int, number: int) -> tuple[IntArray, IntArray]:
        if (runs := self._runs.get(number) or self._survey(number)) is not None:
            self._runs[number] = runs
        return runs.of(episode) if runs else (self._lengths[:0], self._lengths[:0])

    def _listing(self) -> list[tuple[str, int]]:
        """The paths and numbers of the data files that lerobot would read, in its order."""
        if self._stored is None:
            numbers = {self._files.path(number): number for number in range(len(self._files))}
            try:
                paths = chunk_files(self._folder, "data")
            except FramefeedError:  # A server that cannot list them, and lacks the first.
                paths = sorted(numbers)
            self._unnamed = [path for path in paths if path not in numbers]
            numbers |= {path: number for number, path in enumerate(self._unnamed, len(self._files))}
            self._stored = [(path, numbers[path]) for path in paths]
        return self._stored

    def _others(self, named: int) -> list[int]:
        """Those files, nearest to this one first."""
        stored = self._listing()
        here = bisect_left(stored, (self._files.path(named),))
        return [stored[at][1] for at in np.abs(np.arange(len(stored)) - here).argsort(kind="stable").tolist()]

    def _refusal(self, name: str, slot: int, number: int, counts: IntArray) -> BadValueError:
        runs = self._runs.get(number) or episode_runs(self.file(number).parquet)
        start, length = self.start_of_slot[slot], self._lengths[slot]
        other = runs.stranger(int(self._selection.numbers[slot]), int(start), int(start + length))
        if len(counts) != 1 and other is not None:
            cause = f"{name} has a row of episode {other} where {self._episodes_name} puts this one."
        else:
            held = counted(int(counts.sum()), "row") + f" in {len(counts)} places" * (len(counts) > 1)
            cause = f"{name} holds {held} of it, but {self._episodes_name} lists {length:,}."
        remedy = "Restore the file, or correct the metadata."
        return BadValueError(cause, kind="wrong_rows", file=name, remedy=remedy)
