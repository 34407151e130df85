"""The table of episodes, in one shape for every layout."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import FramefeedError, MissingFileError, warn_of
from framefeed.executor import map_parallel
from framefeed.formats.lerobot.columns import arrow_to_numpy, integers_to_arrow
from framefeed.formats.lerobot.files import ParquetFile, as_json, bad_metadata, chunk_files, read_json_lines
from framefeed.storage.source import Folder


class EpisodeTable:
    """`meta.episodes`: a string gives a column as a list, and an integer gives a row as a dict."""

    def __init__(self, table: Any, name: str, faults: Mapping[int, FramefeedError] | None = None) -> None:
        self._table = table
        self._name = name
        self._faults = dict(faults or {})
        """By episode, why its entry cannot be used. That is an error only if the episode is chosen."""

    @property
    def column_names(self) -> list[str]:
        return list(self._table.column_names)

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str):
            return self._table[key].to_pylist()
        return self._table.slice(range(len(self))[key], 1).to_pylist()[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row for batch in self._table.to_batches(1024) for row in batch.to_pylist())

    def to_pandas(self) -> Any:
        """Needs pandas."""
        return self._table.to_pandas()

    def _times(self, column: str) -> NDArray[np.float64]:
        """NaN where an entry has none."""
        if column not in self._table.column_names:
            raise bad_metadata(self._name, f" has no {column!r}", "Restore it from the dataset's source.")
        try:
            array = self._table[column].cast(pa.float64(), safe=False).combine_chunks()
        except pa.ArrowException as error:
            raise bad_metadata(self._name, f": {column!r} must hold numbers ({error})") from None
        values = np.array(array.to_pylist(), np.float64) if array.null_count else arrow_to_numpy(array)
        return np.where(np.abs(values) < 1 << 40, values, np.nan)

    def _numbers(self, column: str) -> IntArray:
        """-1 where an entry has no whole number from 0."""
        values = self._times(column)
        return np.where((values >= 0) & (values == np.floor(values)), values, -1).astype(np.int64)

    def _refusals(self, columns: Iterable[str], positions: IntArray) -> Iterator[FramefeedError]:
        """An error for each of these entries that lacks a number in one of these columns."""
        for column in columns:
            is_time = column.endswith("_timestamp")
            lacks = np.isnan(self._times(column)) if is_time else self._numbers(column) < 0
            if not lacks[positions].any():
                continue
            numbers, needed = self._numbers("episode_index"), "a time" if is_time else "a whole number from 0"
            for at in positions[lacks[positions]].tolist():
                value = as_json(self._table[column][at].as_py())
                cause = f": {column!r} is {value} in entry {at + 1}, where {needed} is needed"
                yield bad_metadata(self._name, cause).at(numbers[at] if numbers[at] >= 0 else None)

    def _with(self, numbers: Mapping[str, IntArray]) -> "EpisodeTable":
        columns = {key: self._table[key] for key in self._table.column_names}
        columns |= {key: integers_to_arrow(values) for key, values in numbers.items()}
        return EpisodeTable(pa.table(columns), self._name, self._faults)


def read_episodes(folder: Folder, *, v3: bool) -> EpisodeTable:
    """One entry for each episode, sorted by its number."""
    name = f"{folder.name}/meta/episodes" + ("" if v3 else ".jsonl")
    try:
        listed = EpisodeTable(_v3_table(folder, name), name) if v3 else _v2_table(folder, name)
    except (pa.ArrowException, OverflowError) as error:
        raise bad_metadata(name, f": its entries disagree in type ({error})", "Correct them.") from None
    if not len(listed):
        raise bad_metadata(name, " lists no episodes", "Finish or finalize the recording first.")
    if "episode_index" not in listed.column_names:  # lerobot goes by position.
        listed = listed._with({"episode_index": np.arange(len(listed))})
    for refusal in listed._refusals(["episode_index"], np.arange(len(listed))):
        raise refusal
    numbers = listed._numbers("episode_index")
    distinct, firsts = np.unique(numbers, return_index=True)
    if len(distinct) < len(numbers):
        _note_repeats(listed, numbers, firsts[distinct.searchsorted(numbers)])
    elif v3 and (np.diff(numbers) < 0).any():
        at = int((np.diff(numbers) < 0).argmax())
        cause = (
            f" lists episode {numbers[at + 1]} after episode {numbers[at]}. framefeed goes by their numbers, "
            "but lerobot by their positions, so it gives them each other's frames"
        )
        warn_of(bad_metadata(name, cause, "Sort the list.", "episode_order"), stacklevel=4)
    table = listed._table.take(integers_to_arrow(firsts))
    return EpisodeTable(table, name, listed._faults)._with({"episode_index": distinct})


def _note_repeats(listed: EpisodeTable, numbers: IntArray, first_entries: IntArray) -> None:
    """A copy of an entry does no harm. Of two entries that differ, neither can be trusted."""
    repeats = np.flatnonzero(first_entries != np.arange(len(numbers)))
    content = listed._table.select([key for key in listed.column_names if not key.startswith("meta/")])
    later, earlier = (
        content.take(integers_to_arrow(each)).to_pylist() for each in (repeats, first_entries[repeats])
    )
    copies = []
    for number, one, other in zip(numbers[repeats].tolist(), later, earlier):
        cause = f" lists episode {number} twice"
        fault = bad_metadata(listed._name, cause, "Remove one entry.", "repeated_episode").at(number)
        if one == other:
            copies.append(fault)
        else:
            listed._faults[number] = fault
    if copies:
        warn_of(copies[0], stacklevel=5)


def _v2_table(folder: Folder, name: str) -> EpisodeTable:
    rows, faults = read_json_lines(folder.open("meta/episodes.jsonl")), {}
    for line, row in rows.items():
        for key in ("episode_index", "length"):
            value: Any = row.get(key)
            if type(value) not in (int, float) or not 0 <= value < 1 << 40 or value % 1:
                found = as_json(value) if key in row else "missing"
                cause = f", line {line}: {key!r} is {found}, where a whole number from 0 is needed"
                if key == "episode_index":
                    raise bad_metadata(name, cause)
                number, row["length"] = int(row["episode_index"]), 0
                faults[number] = bad_metadata(name, cause).at(number)
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(rows.values())):
        values = [row.get(key) for row in rows.values()]
        if (column := _column(values)) is None:
            at = bisect_left(range(len(values)), True, key=lambda n: _column(values[: n + 1]) is None)
            cause = (
                f", line {list(rows)[at]}: {key!r} is {as_json(values[at])}, which does not fit in one "
                "column with the lines before it"
            )
            raise bad_metadata(name, cause, "Give them all one type.")
        columns[key] = column
    return EpisodeTable(pa.table(columns), name, faults)


def _column(values: list[Any]) -> Any:
    """None if they have no type in common."""
    if (plain := _plain_column(values)) is not None:
        return plain
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return None
    # Among lists, Arrow takes a string for a list of its characters.
    return None if pa.types.is_list(column.type) and str in map(type, values) else column


def _plain_column(values: list[Any]) -> Any:
    """Of the usual kinds, integers and lists of texts, for which `pa.array` need not import pandas."""
    with suppress(OverflowError, UnicodeError, pa.ArrowException):
        kinds = set(map(type, values))
        if kinds == {int}:
            return integers_to_arrow(np.array(values, np.int64))
        if kinds == {list} and set(map(type, chain.from_iterable(values))) == {str}:
            texts = list(map(str.encode, chain.from_iterable(values)))
            buffers = [None, _edges(texts), pa.py_buffer(b"".join(texts))]
            children = [pa.Array.from_buffers(pa.string(), len(texts), buffers)]
            return pa.Array.from_buffers(
                pa.list_(pa.string()), len(values), [None, _edges(values)], children=children
            )
    return None


def _edges(parts: list[Any]) -> Any:
    return pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int32))


def _v3_table(folder: Folder, name: str) -> Any:
    def read(path: str) -> Any:
        file = ParquetFile(folder.open(path))
        return file.read([column for column in file.schema.names if not column.startswith("stats/")])

    if not (paths := chunk_files(folder, "meta/episodes")):
        raise MissingFileError(
            f"{name} holds no Parquet files.",
            kind="missing_file",
            file=name,
            remedy="Restore the dataset's meta folder.",
        )
    return pa.concat_tables(
        map_parallel("open", folder.open_width(), read, paths), promote_options="permissive"
    )
