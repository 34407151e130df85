"""The table of episodes, in one shape for every layout."""

import warnings
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framefeed.errors import BadValueError, MissingFileError, printable
from framefeed.executor import map_parallel
from framefeed.lerobot.columns import arrow_to_numpy, integers_to_arrow
from framefeed.lerobot.files import ParquetFile, as_json, numbered_files, read_json_lines
from framefeed.storage.source import Folder


class EpisodeTable:
    """`meta.episodes`: a string gives a column as a list, and an integer gives a row as a dict."""

    def __init__(self, table: Any, name: str) -> None:
        self._table = table
        self._name = name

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

    def _numbers(self, column: str, dtype: type[np.generic] = np.int64) -> NDArray[Any]:
        if column not in self._table.column_names:
            raise BadValueError(f"{self._name} has no {column!r}. Restore it from the dataset's source.")
        try:
            array = self._table[column].cast(pa.float64()).combine_chunks()
        except pa.ArrowException as error:
            raise BadValueError(f"{self._name}: {column!r} must hold numbers ({error}).") from None
        values = np.array(array.to_pylist(), np.float64) if array.null_count else arrow_to_numpy(array)
        whole = dtype is np.int64
        good = (np.abs(values) < 1 << 40) & ((values >= 0) & (values == np.floor(values)) if whole else True)
        if not good.all():
            at = int(good.argmin())
            raise BadValueError(
                f"{self._name}: {column!r} is {as_json(self[column][at])} in entry {at + 1}, where "
                f"{'a whole number from 0' if whole else 'a time'} is needed. Correct it."
            )
        numbers: NDArray[Any] = values.astype(dtype)
        return numbers


def read_episodes(folder: Folder, *, v3: bool) -> EpisodeTable:
    """Sorted by episode, with `length`, `dataset_from_index` and `dataset_to_index`."""
    name = f"{folder.name}/meta/episodes" + ("" if v3 else ".jsonl")
    try:
        table = _v3_table(folder, name) if v3 else _v2_table(folder, name)
    except (pa.ArrowException, OverflowError) as error:
        raise BadValueError(f"{name}: its entries disagree in type ({error}). Correct them.") from None
    if not table.num_rows:
        raise BadValueError(f"{name} lists no episodes. Finish or finalize the recording first.")
    numbers = EpisodeTable(table, name)._numbers("episode_index")
    order = np.argsort(numbers, kind="stable")
    numbers, table = numbers[order], table.take(integers_to_arrow(order))
    if len(repeated := numbers[1:][np.diff(numbers) == 0]):
        raise BadValueError(f"{name} lists episode {repeated[0]} twice. Remove one entry.")
    episodes = EpisodeTable(table, name)
    if v3:
        firsts, stops = episodes._numbers("dataset_from_index"), episodes._numbers("dataset_to_index")
        lengths = stops - firsts
        if (lengths < 0).any():
            at = lengths.argmin()
            raise BadValueError(
                f"{name}: episode {numbers[at]} has rows {firsts[at]} to {stops[at]}. "
                "Correct its dataset_from_index or dataset_to_index."
            )
        declared = episodes._numbers("length") if "length" in table.column_names else lengths
        if len(wrong := np.flatnonzero(declared != lengths)):
            # The data files confirm or refute the rows when they are read.
            at, others = wrong[0], f" In all, {len(wrong)} episodes disagree so." * (len(wrong) > 1)
            message = (
                f"{name}: episode {numbers[at]} has length {declared[at]}, but rows {firsts[at]} to "
                f"{stops[at]}.{others} As in lerobot, the rows count. Correct one of them."
            )
            warnings.warn(printable(message), stacklevel=4)
    else:
        lengths = episodes._numbers("length")
        firsts = lengths.cumsum() - lengths
    checked = {"episode_index": numbers, "length": lengths}
    checked |= {"dataset_from_index": firsts, "dataset_to_index": firsts + lengths}
    columns = {key: table[key] for key in table.column_names}
    columns |= {key: integers_to_arrow(values) for key, values in checked.items()}
    return EpisodeTable(pa.table(columns), name)


def _v2_table(folder: Folder, name: str) -> Any:
    rows = read_json_lines(folder.open("meta/episodes.jsonl"))
    for line, row in rows.items():
        for key in ("episode_index", "length"):
            value: Any = row.get(key)
            if type(value) not in (int, float) or not 0 <= value < 1 << 40 or value % 1:
                raise BadValueError(
                    f"{name}, line {line}: {key!r} is {as_json(value) if key in row else 'missing'}, where "
                    "a whole number from 0 is needed. Correct it."
                )
    columns = {}
    for key in dict.fromkeys(key for row in rows.values() for key in row):
        values = [row.get(key) for row in rows.values()]
        if (column := _column(values)) is None:
            at = bisect_left(range(len(values)), True, key=lambda n: _column(values[: n + 1]) is None)
            raise BadValueError(
                f"{name}, line {list(rows)[at]}: {key!r} is {as_json(values[at])}, which does not fit in one "
                "column with the lines before it. Give them all one type."
            )
        columns[key] = column
    return pa.table(columns)


def _column(values: list[Any]) -> Any:
    """None if they have no type in common."""
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return None
    # Among lists, Arrow takes a string for a list of its characters.
    return None if pa.types.is_list(column.type) and str in map(type, values) else column


def _v3_table(folder: Folder, name: str) -> Any:
    def read(path: str) -> Any:
        file = ParquetFile(folder.open(path))
        return file.read([column for column in file.schema.names if not column.startswith("stats/")])

    # Names that start with a dot are what archivers and file managers leave behind.
    paths = [
        path
        for path in numbered_files(folder, "meta/episodes")
        if path.endswith(".parquet") and "/." not in path
    ]
    if not paths:
        raise MissingFileError(f"{name} holds no Parquet files. Copy the dataset's meta folder again.")
    return pa.concat_tables(
        map_parallel("open", folder.open_width(), read, paths), promote_options="permissive"
    )
