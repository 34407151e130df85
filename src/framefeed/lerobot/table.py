"""The rows of the chosen episodes. Each row group is read when a batch first needs it, and then kept."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError, errors_at, errors_within, or_fault
from framefeed.executor import Gate, map_parallel
from framefeed.lerobot.columns import NumberColumn, integers_to_arrow, new_column
from framefeed.lerobot.doubts import Doubt, OnDoubt, WarnOnce
from framefeed.lerobot.layout import row_rules
from framefeed.lerobot.metadata import LANGUAGE_COLUMNS, Metadata
from framefeed.lerobot.places import DataFile, Group, Places
from framefeed.lerobot.row_checks import RowChecks
from framefeed.lerobot.runs import episode_indexes
from framefeed.lerobot.selection import Selection
from framefeed.lerobot.tasks import EpisodeTasks
from framefeed.process import ProcessLocal

POLICY_INPUTS = ("action", "observation.state", "observation.environment_state")
_REQUIRED = {"timestamp": "float32", "episode_index": "int64", "task_index": "int64"}
# Any other column that a file lacks is None in its items, as in lerobot.
_NEEDED = ("timestamp", "episode_index", *POLICY_INPUTS)


class Table:
    """Thread-safe. A forked child keeps the rows that were read; a pickle leaves them behind.

    A fault in one episode's rows is an error for that episode alone.
    """

    def __init__(self, meta: Metadata, selection: Selection, on_doubt: OnDoubt | None = None) -> None:
        self._folder, self._info_name = meta._folder, meta._info_name
        self._episodes_name = meta.episodes._name
        self.selection, self.on_doubt = selection, on_doubt or WarnOnce()
        features = {key: value for key, value in meta.features.items() if key not in meta.camera_keys}
        self._declares_tasks = "task_index" in features
        features |= {key: {"dtype": dtype, "shape": (1,)} for key, dtype in _REQUIRED.items()}
        self._features = {
            key: {"dtype": each["dtype"], "shape": each["shape"]} for key, each in features.items()
        }
        self._empty()
        self.places = Places(meta, selection, self.on_doubt)
        self.tasks = EpisodeTasks(meta.tasks, meta.episodes, selection.positions)
        self._checks = RowChecks(meta, selection, self.tasks, self.on_doubt)
        self._lengths = np.diff(selection.edges)
        self._lock = ProcessLocal(Gate)

    def _empty(self) -> None:
        self.columns, keeps_dtypes = {}, row_rules(self._folder).keeps_dtypes
        for key, feature in self._features.items():
            with errors_within(f"{self._info_name}, feature {key!r}", file=self._info_name):
                self.columns[key] = new_column(feature, int(self.selection.edges[-1]), keeps_dtypes)
        self._is_loaded = np.zeros(len(self.selection.positions), bool)
        self._loaded_groups: set[Group] = set()
        self._lacking: dict[int, list[str]] = {}
        """By file, the columns that it lacks."""
        self._misplaced: set[int] = set()
        """Slots at whose place another episode's rows were seen."""
        self._faults: dict[int, FramefeedError] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("columns", "_is_loaded", "_loaded_groups", "_faults"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._empty()

    @property
    def nbytes(self) -> int:
        """Of the numbers, once all are read."""
        return sum(each.values.nbytes for each in self.columns.values() if isinstance(each, NumberColumn))

    def numbers(self, key: str, rows: IntArray | slice) -> Any:
        """A required column's values for loaded rows."""
        column = self.columns[key]
        assert isinstance(column, NumberColumn)
        return column.values[rows]

    def file(self, slot: int) -> DataFile:
        """The data file of an episode."""
        with errors_at(self.selection.numbers[slot]):
            return self.places.file(int(self.places.file_of_slot[slot]))

    def load(self, slots: IntArray) -> None:
        """Make sure that these episodes' rows are in the columns."""
        if not self._is_loaded[slots].all():
            for fault in self.try_to_load(slots):
                raise fault

    def try_to_load(self, slots: IntArray) -> list[FramefeedError]:
        """Load those that can be, and give an error for each of the others."""
        with self._lock.get():
            missing = np.unique(slots[~self._is_loaded[slots]]).tolist()
            failed = self._fill(missing)
            if misplaced := [slot for slot in missing if slot in self._misplaced and slot not in failed]:
                failed |= self._fill(misplaced)
            failed |= {slot: self._faults[slot] for slot in missing if slot in self._faults}
            if self._lacking:
                failed |= self._stand_in([slot for slot in missing if slot not in failed])
            filled = np.array([slot for slot in missing if slot not in failed], np.int64)
            failed |= self._checks.run(filled, self.columns, lambda slot: self.file(slot).parquet.name)
            self._is_loaded[[slot for slot in missing if slot not in failed]] = True
        return [failed[slot].at(self.selection.numbers[slot]) for slot in sorted(failed)]

    def _fill(self, slots: list[int]) -> dict[int, FramefeedError]:
        """Read the row groups that have these episodes. Gives the faults that another try may not meet."""
        places, width = self.places, self._folder.open_width()
        failed = places.settle(slots, self._misplaced)
        self._misplaced.difference_update(slot for slot in slots if slot not in failed)
        wanted: dict[Group, list[int]] = {}
        for slot in slots:
            for group in [] if slot in failed else places.groups(slot):
                if group not in self._loaded_groups:
                    wanted.setdefault(group, []).append(slot)
        faults = map_parallel("open", width, partial(or_fault, self._load_group), list(wanted))
        for fault, some in zip(faults, wanted.values()):
            if fault:
                failed |= dict.fromkeys(some, fault)
        return failed

    def _load_group(self, group: Group) -> None:
        file, places = self.places.file(group.file), self.places
        name, names = file.parquet.name, file.parquet.schema.names
        for key in LANGUAGE_COLUMNS:
            if key in names and key not in self.columns:
                cause, remedy = f"{name} has the column {key!r}.", "Declare it in meta/info.json."
                raise BadValueError(cause, kind="bad_column", file=name, remedy=remedy)
        if lacking := [key for key in self.columns if key not in names and key not in _NEEDED]:
            self._lacking[group.file] = lacking
        table = file.parquet.read([key for key in self.columns if key not in lacking], [group.number])
        begin, end = file.group_edges[group.number : group.number + 2].tolist()
        slots = np.flatnonzero((places.file_of_slot == group.file) & ~self._is_loaded)
        starts = places.start_of_slot[slots] - begin
        firsts, stops = starts.clip(0), (starts + self._lengths[slots]).clip(None, end - begin)
        pieces = np.stack([slots, firsts, stops, self.selection.edges[slots] + firsts - starts], axis=1)
        pieces = self._in_place(pieces[firsts < stops], episode_indexes(table["episode_index"], name))
        apart = (np.diff(pieces[:, 0]) != 1) | (pieces[1:, 1] != pieces[:-1, 2])
        for stretch in np.split(pieces, np.flatnonzero(apart) + 1) if len(pieces) else []:
            self._copy(name, table, stretch)
        self._loaded_groups.add(group)

    def _in_place(self, pieces: IntArray, episodes: IntArray) -> IntArray:
        """Those pieces, each a slot, its rows in the group and our row, that are all of their episode."""
        slots, firsts, stops, _ = pieces.T
        changes = np.flatnonzero(episodes[1:] != episodes[:-1]) + 1
        is_right = episodes[firsts] == self.selection.numbers[slots]
        is_right &= changes.searchsorted(firsts, "right") == changes.searchsorted(stops)
        self._misplaced.update(slots[~is_right].tolist())
        right: IntArray = pieces[is_right]
        return right

    def _copy(self, name: str, table: Any, pieces: IntArray) -> None:
        """Pieces that follow one another, in the group and here. A fault is narrowed down by halves."""
        (slot, first, _, first_row), stop = pieces[0].tolist(), int(pieces[-1, 2])
        try:
            for key in table.column_names:
                values, row = table[key].slice(first, stop - first), first_row
                with errors_within(f"{name}, column {key!r}", kind="bad_column", file=name):
                    if key in _REQUIRED and values.null_count:
                        raise BadValueError("some rows have no value.", remedy="Restore the file.")
                    for chunk in values.chunks:
                        self.columns[key].fill(row, chunk)
                        row += len(chunk)
        except BadValueError as error:
            if len(pieces) == 1:
                self._faults[slot] = error.at()  # A copy, whose traceback holds no rows.
                return
        else:
            return
        for half in np.array_split(pieces, 2):
            self._copy(name, table, half)

    def _stand_in(self, slots: list[int]) -> dict[int, FramefeedError]:
        """Fill the columns that these episodes' files lack."""
        failed: dict[int, FramefeedError] = {}
        for slot in slots:
            first, length = int(self.selection.edges[slot]), int(self._lengths[slot])
            for key in self._lacking.get(int(self.places.file_of_slot[slot]), []):
                name, is_task = self.file(slot).parquet.name, key == "task_index"
                task = self.tasks.first_number(slot) if is_task else None
                if is_task and task is None:
                    cause = f"{name} has no column {key!r}, and {self._episodes_name} gives it no task."
                    remedy = "Add one to its tasks."
                    failed[slot] = BadValueError(cause, kind="unknown_task", file=name, remedy=remedy)
                    continue
                values = integers_to_arrow(np.full(length, task)) if is_task else pa.nulls(length)
                self.columns[key].fill(first, values)
                if not is_task or self._declares_tasks or len(self.tasks.listed(slot)) > 1:
                    instead = "its rows get the first of its tasks" if is_task else "it is None in the items"
                    fault = BadValueError(
                        f"{name} has no column {key!r}, so {instead}.",
                        kind="missing_column",
                        file=name,
                        remedy="Add the column." if is_task else "Take the feature out of meta/info.json.",
                    )
                    self.on_doubt(Doubt(fault.at(self.selection.numbers[slot])))
        return failed
