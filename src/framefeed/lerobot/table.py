"""The rows of the chosen episodes. Each row group is read when a batch first needs it, and then kept."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, counted, errors_at, errors_within, warn_of
from framefeed.executor import map_parallel
from framefeed.lerobot.columns import NumberColumn, new_column
from framefeed.lerobot.files import ParquetFile
from framefeed.lerobot.layout import Files
from framefeed.lerobot.metadata import LANGUAGE_COLUMNS, Metadata
from framefeed.lerobot.selection import Selection
from framefeed.lru import Lru
from framefeed.process import ProcessLocal, process_lock

MAX_FOOTER_BYTES = 1 << 26
_RATE_SLACK = 0.02
_REQUIRED = {"timestamp": "float32", "episode_index": "int64", "task_index": "int64"}


class DataFile(NamedTuple):
    parquet: ParquetFile
    group_edges: IntArray
    """Each row group's first row in the file, and then the number of rows."""


def _footer_cost(file: DataFile) -> int:
    # A parsed footer takes several times its stored size.
    return 32768 + 8 * int(file.parquet.metadata.serialized_size)


def _new_footers() -> Lru[DataFile]:
    return Lru(MAX_FOOTER_BYTES, _footer_cost)


class Table:
    """Thread-safe. A forked child keeps the rows that were read; a pickle leaves them behind."""

    def __init__(self, meta: Metadata, selection: Selection) -> None:
        self._folder, self._fps = meta._folder, meta.fps
        self._info_name, self._episodes_name = meta._info_name, meta.episodes._name
        self.selection = selection
        features = {key: value for key, value in meta.features.items() if key not in meta.camera_keys}
        features |= {key: {"dtype": dtype, "shape": (1,)} for key, dtype in _REQUIRED.items()}
        self._features = {
            key: {"dtype": each["dtype"], "shape": each["shape"]} for key, each in features.items()
        }
        self._empty()
        self._files = Files(meta, None)
        # Episodes lie in their files in order, so their lengths say where each begins.
        lengths, files = meta.episodes._numbers("length"), self._files.of_episode
        self._file_lengths = np.bincount(files, lengths).astype(np.int64)
        order = np.argsort(files, kind="stable")
        starts = np.empty_like(lengths)
        starts[order] = lengths[order].cumsum() - lengths[order]
        starts -= (self._file_lengths.cumsum() - self._file_lengths)[files]
        self.file_of_slot: IntArray = files[selection.positions]
        self.start_of_slot: IntArray = starts[selection.positions]
        self._stop_of_slot = self.start_of_slot + np.diff(selection.edges)
        self._warned = False
        self._footers = ProcessLocal(_new_footers)
        self._lock = process_lock()

    def _empty(self) -> None:
        self.columns = {}
        for key, feature in self._features.items():
            with errors_within(f"{self._info_name}, feature {key!r}"):
                self.columns[key] = new_column(feature, int(self.selection.edges[-1]))
        self._is_loaded = np.zeros(len(self.selection.positions), bool)
        self._loaded_groups: set[tuple[int, int]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("columns", "_is_loaded", "_loaded_groups"))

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

    def load(self, slots: IntArray) -> None:
        """Make sure that these episodes' rows are in the columns."""
        if self._is_loaded[slots].all():
            return
        with self._lock.get():
            missing = np.unique(slots[~self._is_loaded[slots]]).tolist()
            width = self._folder.open_width()
            groups: dict[tuple[int, int], int] = {}
            for slot, file in zip(missing, map_parallel("open", width, self.file, missing)):
                first, stop = self.start_of_slot[slot], self._stop_of_slot[slot]
                for group in range(
                    file.group_edges.searchsorted(first, "right") - 1, file.group_edges.searchsorted(stop)
                ):
                    groups.setdefault((int(self.file_of_slot[slot]), group), slot)
            wanted = [(slot, key[1]) for key, slot in groups.items() if key not in self._loaded_groups]
            map_parallel("open", width, self._load_group, wanted)
            self._is_loaded[missing] = True
            self._warn_of_rate(missing)

    def _warn_of_rate(self, slots: list[int]) -> None:
        for slot in slots:
            if not self._warned and (cause := self.rate_fault(slot)):
                self._warned = True
                warn_of(cause.at(self.selection.numbers[slot]), "rate")

    def rate_fault(self, slot: int) -> BadValueError | None:
        """What is wrong, if a loaded episode's rows do not come at the declared rate."""
        first, stop = self.selection.edges[slot : slot + 2]
        times_s, fps = self.numbers("timestamp", slice(first, stop)), self._fps
        # Gaps move the mean step, and rounding moves the median. Another rate moves both.
        span_s, steps = float(times_s[-1]) - float(times_s[0]), len(times_s) - 1
        if not steps * _RATE_SLACK < abs(span_s * fps - steps) < np.inf:
            return None
        step_s = float(np.median(np.diff(times_s)))
        if not (step_s > 0 and abs(step_s * fps - 1) > _RATE_SLACK):
            return None
        return BadValueError(
            f"{self._info_name} says fps is {fps}, but the timestamps give {1 / step_s:.3g} rows a "
            f"second. Windows are counted in rows, so an offset of 1 s reaches {step_s * fps:.3g} s.",
            kind="wrong_fps",
            file=self._info_name,
            remedy="Correct fps.",
        )

    def file(self, slot: int) -> DataFile:
        """The data file of an episode."""
        number = int(self.file_of_slot[slot])
        with errors_at(self.selection.numbers[slot]):
            return self._footers.get().get(number, partial(self._open, number))

    def _open(self, number: int) -> DataFile:
        parquet = ParquetFile(self._files.open(number))
        if parquet.metadata.num_rows != self._file_lengths[number]:
            raise BadValueError(
                f"{parquet.name} holds {counted(parquet.metadata.num_rows, 'row')}, but "
                f"{self._episodes_name} puts {self._file_lengths[number]:,} there. "
                "Restore the file, or correct the lengths."
            )
        if undeclared := [
            key for key in LANGUAGE_COLUMNS if key in parquet.schema.names and key not in self.columns
        ]:
            raise BadValueError(
                f"{parquet.name} has the column {undeclared[0]!r}. Declare it in meta/info.json."
            )
        return DataFile(parquet, np.cumsum([0, *parquet.group_lengths()]))

    def _load_group(self, place: tuple[int, int]) -> None:
        slot, group = place
        file, number = self.file(slot), int(self.file_of_slot[slot])
        pieces = list(self._pieces(number, *file.group_edges[group : group + 2].tolist()))
        with errors_at(self.selection.numbers[slot]):
            table = file.parquet.read(list(self.columns), [group])
            for key, column in self.columns.items():
                with errors_within(f"{file.parquet.name}, column {key!r}"):
                    if key in _REQUIRED and table[key].null_count:
                        raise BadValueError("some rows have no value. Restore the file.")
                    for offset, length, row in pieces:
                        for chunk in table[key].slice(offset, length).chunks:
                            column.fill(row, chunk)
                            row += len(chunk)
        for _, length, row in pieces:
            self._check_rows(file.parquet.name, row, row + length)
        self._loaded_groups.add((number, group))

    def _pieces(self, number: int, begin: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The chosen stretches of a file's rows `begin` to `end`, as (offset from begin, length, our row)."""
        slots = np.flatnonzero(
            (self.file_of_slot == number) & (self.start_of_slot < end) & (self._stop_of_slot > begin)
        )
        if not len(slots):
            return
        apart = (np.diff(slots) != 1) | (self.start_of_slot[slots[1:]] != self._stop_of_slot[slots[:-1]])
        for stretch in np.split(slots, np.flatnonzero(apart) + 1):
            start = int(self.start_of_slot[stretch[0]])
            first, stop = max(begin, start), min(end, int(self._stop_of_slot[stretch[-1]]))
            yield first - begin, stop - first, int(self.selection.edges[stretch[0]]) + first - start

    def _check_rows(self, name: str, first: int, stop: int) -> None:
        """Windows are counted in rows, so these must be the right episodes' rows, in order."""
        selection = self.selection
        first_slot, last_slot = selection.slots_of(np.array([first, stop - 1])).tolist()
        lengths = np.diff(selection.edges[first_slot : last_slot + 2].clip(first, stop))
        expected = np.repeat(selection.numbers[first_slot : last_slot + 1], lengths)
        found = self.numbers("episode_index", slice(first, stop))
        if (wrong := found != expected).any():
            raise BadValueError(
                f"episode {expected[wrong.argmax()]}: {name} has a row of episode {found[wrong.argmax()]} "
                f"where {self._episodes_name} puts this one. Restore the file, or correct the metadata."
            )
        index = self.columns.get("index")
        if isinstance(index, NumberColumn) and index.values.ndim == 1:
            backwards = (np.diff(index.values[first:stop]) < 0) & (np.diff(expected) == 0)
            if backwards.any():
                raise BadValueError(
                    f"episode {expected[backwards.argmax()]}: its rows in {name} are out of order. "
                    "Sort the file by its index column."
                )
