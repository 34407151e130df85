"""The list of episodes, in one shape for every version and storage, and each one's range of rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.columns.kinds import arrow_to_numpy, integers_to_arrow
from framefeed.columns.parquet import ParquetFile
from framefeed.errors import FramefeedError, MissingFileError, warn_of
from framefeed.executor import map_parallel
from framefeed.formats.lerobot_base.files import as_json, bad_metadata, chunk_files, read_json_lines
from framefeed.storage.source import Folder

ROW_RANGE = ("dataset_from_index", "dataset_to_index")


class EpisodeList:
    """An Arrow table with an entry for each episode. A position is an entry's place in it."""

    def __init__(self, table: Any, name: str, faults: Mapping[int, FramefeedError] | None = None) -> None:
        self.table, self.name = table, name
        self.column_names: list[str] = table.column_names
        self.faults = dict(faults or {})
        """By episode, why its entry cannot be used. That is an error only if the episode is chosen."""

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def times(self, column: str) -> NDArray[np.float64]:
        """A column of seconds, with NaN where an entry has none."""
        if column not in self.column_names:
            raise bad_metadata(self.name, f" has no {column!r}", "Restore it from the dataset's source.")
        try:
            array = self.table[column].cast(pa.float64(), safe=False).combine_chunks()
        except pa.ArrowException as error:
            raise bad_metadata(self.name, f": {column!r} must hold numbers ({error})") from None
        values = np.array(array.to_pylist(), np.float64) if array.null_count else arrow_to_numpy(array)
        return np.where(np.abs(values) < 1 << 40, values, np.nan)

    def numbers(self, column: str) -> IntArray:
        """A column of whole numbers from 0, with -1 where an entry has none."""
        values = self.times(column)
        return np.where((values >= 0) & (values == np.floor(values)), values, -1).astype(np.int64)

    def number_faults(self, columns: Iterable[str], positions: IntArray) -> Iterator[FramefeedError]:
        """An error for each of these entries that lacks a number in one of these columns."""
        for column in columns:
            is_time = column.endswith("_timestamp")
            lacks = np.isnan(self.times(column)) if is_time else self.numbers(column) < 0
            if not lacks[positions].any():
                continue
            numbers, needed = self.numbers("episode_index"), "a time" if is_time else "a whole number from 0"
            for at in positions[lacks[positions]].tolist():
                value = as_json(self.table[column][at].as_py())
                cause = f": {column!r} is {value} in entry {at + 1}, where {needed} is needed"
                yield bad_metadata(self.name, cause).at(numbers[at] if numbers[at] >= 0 else None)

    def with_columns(self, numbers: Mapping[str, IntArray]) -> "EpisodeList":
        columns = {key: self.table[key] for key in self.column_names}
        columns |= {key: integers_to_arrow(values) for key, values in numbers.items()}
        return EpisodeList(pa.table(columns), self.name, self.faults)


def read_episodes(folder: Folder, *, v3: bool) -> EpisodeList:
    name = f"{folder.name}/meta/episodes" + ("" if v3 else ".jsonl")
    try:
        listed = EpisodeList(_v3_table(folder, name), name) if v3 else _v2_table(folder, name)
    except (pa.ArrowException, OverflowError) as error:
        raise bad_metadata(name, f": its entries disagree in type ({error})", "Correct them.") from None
    return sorted_episodes(listed, v3=v3)


def sorted_episodes(listed: EpisodeList, *, v3: bool) -> EpisodeList:
    """One entry for each episode, sorted by its number."""
    name = listed.name
    if not len(listed):
        raise bad_metadata(name, " lists no episodes", "Finish or finalize the recording first.")
    if "episode_index" not in listed.column_names:  # lerobot goes by position.
        listed = listed.with_columns({"episode_index": np.arange(len(listed))})
    for refusal in listed.number_faults(["episode_index"], np.arange(len(listed))):
        raise refusal
    numbers = listed.numbers("episode_index")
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
    table = listed.table.take(integers_to_arrow(firsts))
    return EpisodeList(table, name, listed.faults).with_columns({"episode_index": distinct})


def _note_repeats(listed: EpisodeList, numbers: IntArray, first_entries: IntArray) -> None:
    """A copy of an entry does no harm. Of two entries that differ, neither can be trusted."""
    repeats = np.flatnonzero(first_entries != np.arange(len(numbers)))
    content = listed.table.select([key for key in listed.column_names if not key.startswith("meta/")])
    later, earlier = (
        content.take(integers_to_arrow(each)).to_pylist() for each in (repeats, first_entries[repeats])
    )
    copies = []
    for number, one, other in zip(numbers[repeats].tolist(), later, earlier):
        cause = f" lists episode {number} twice"
        fault = bad_metadata(listed.name, cause, "Remove one entry.", "repeated_episode").at(number)
        if one == other:
            copies.append(fault)
        else:
            listed.faults[number] = fault
    if copies:
        warn_of(copies[0], stacklevel=5)


def _v2_table(folder: Folder, name: str) -> EpisodeList:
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
    return EpisodeList(pa.table(columns), name, faults)


def _column(values: list[Any]) -> Any:
    """An Arrow column, or None if the values have no type in common."""
    if (plain := _plain_column(values)) is not None:
        return plain
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return None
    # Among lists, Arrow takes a string for a list of its characters.
    return None if pa.types.is_list(column.type) and str in map(type, values) else column


def _plain_column(values: list[Any]) -> Any:
    """A column of integers or of lists of texts, or None. `pa.array` would import pandas."""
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


def numbered_by_length(episodes: EpisodeList) -> EpisodeList:
    lengths = episodes.numbers("length").clip(0)
    return _with_ranges(episodes, lengths.cumsum() - lengths, lengths)


def numbered_v3(episodes: EpisodeList, count_rows: Callable[[IntArray], IntArray]) -> EpisodeList:
    """`count_rows` gives the rows that the data files hold of the entries at some positions."""
    name, numbers = episodes.name, episodes.numbers("episode_index")
    has_ranges = set(ROW_RANGE) <= set(episodes.column_names)
    for refusal in episodes.number_faults(ROW_RANGE if has_ranges else ["length"], np.arange(len(numbers))):
        assert refusal.episode is not None
        episodes.faults.setdefault(refusal.episode, refusal)
    if not has_ranges:
        return numbered_by_length(episodes)
    firsts, stops = map(episodes.numbers, ROW_RANGE)
    for at in np.flatnonzero(stops < firsts).tolist():
        cause = f": episode {numbers[at]} has rows {firsts[at]} to {stops[at]}"
        remedy = "Correct its dataset_from_index or dataset_to_index."
        episodes.faults.setdefault(int(numbers[at]), bad_metadata(name, cause, remedy).at(numbers[at]))
    has_range = (firsts >= 0) & (stops >= firsts)
    declared = episodes.numbers("length") if "length" in episodes.column_names else np.full(len(numbers), -1)
    lengths = np.where(has_range, stops - firsts, declared.clip(0))
    if len(disputed := np.flatnonzero((declared != lengths) & (declared >= 0))):
        is_right = count_rows(disputed) == declared[disputed]
        lengths[disputed[is_right]] = declared[disputed[is_right]]
        at, others = disputed[0], f" In all, {len(disputed)} episodes disagree so." * (len(disputed) > 1)
        which = "The data file confirms the length" if is_right[0] else "As in lerobot, the rows count"
        cause = (
            f": episode {numbers[at]} has length {declared[at]}, but rows {firsts[at]} to {stops[at]}."
            f"{others} {which}"
        )
        warn_of(bad_metadata(name, cause, "Correct the other.", "wrong_length").at(numbers[at]), stacklevel=4)
    summed = lengths.cumsum() - lengths
    firsts = np.where(firsts < 0, summed, firsts)
    return _with_ranges(episodes, _without_overlaps(name, numbers, firsts, lengths), lengths)


def _without_overlaps(name: str, numbers: IntArray, firsts: IntArray, lengths: IntArray) -> IntArray:
    """Samplers draw from these ranges, so no row may be in two. Only an unlisted episode explains a gap."""
    order = np.flatnonzero(lengths)
    order = order[firsts[order].argsort(kind="stable")]
    gaps = firsts[order] - np.append(0, (firsts + lengths)[order])[:-1]
    lists_all = numbers[-1] == len(numbers) - 1
    if not (wrong := gaps != 0 if lists_all else gaps < 0).any():
        return firsts
    summed: IntArray = lengths.cumsum() - lengths
    at = int((firsts != summed).argmax()) if lists_all else int(order[wrong.argmax()])
    cause = (
        f": the episodes' ranges of rows {'overlap' if (gaps < 0).any() else 'leave gaps'}. Episode "
        f"{numbers[at]} starts at {firsts[at]}, after episodes that hold {summed[at]} rows. meta.episodes "
        "gives ranges that follow one another, so that a sampler draws each row once"
    )
    remedy = "Correct dataset_from_index and dataset_to_index."
    warn_of(bad_metadata(name, cause, remedy, "wrong_range").at(numbers[at]), stacklevel=5)
    return summed


def _with_ranges(episodes: EpisodeList, firsts: IntArray, lengths: IntArray) -> EpisodeList:
    return episodes.with_columns({"length": lengths} | dict(zip(ROW_RANGE, (firsts, firsts + lengths))))
