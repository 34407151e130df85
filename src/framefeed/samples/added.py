"""`with_columns` and `columns=`: a source with more columns than it stores."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.errors import BadValueError, MissingFileError, counted
from framefeed.samples.array_column import ArrayColumn, check_conversion, check_widening, common_dtype
from framefeed.samples.meta import Feature, column_feature, element_names
from framefeed.samples.source import SampleSource, StreamShare


class Column(Protocol):
    def take(self, rows: IntArray) -> Any: ...


class _Text:
    """Each distinct text is kept once."""

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        numbers: dict[str, int] = {}
        codes = (numbers.setdefault(each, len(numbers)) for part in parts for each in part.flat)
        self._codes = np.fromiter(codes, np.int32).reshape(-1, *parts[0].shape[1:])
        self._texts = np.array(list(map(str, numbers)), object)

    def take(self, rows: IntArray) -> Any:
        return self._texts[self._codes[rows]].tolist()


class _ByEpisode:
    def __init__(self, values: Column, edges: IntArray) -> None:
        self._values, self._edges = values, edges

    def take(self, rows: IntArray) -> Any:
        return self._values.take(self._edges.searchsorted(rows, "right") - 1)


class Joined(NamedTuple):
    """Vectors and numbers of the source, side by side. It may take the place of a stored column."""

    keys: tuple[str, ...]

    def of(self, source: SampleSource, rows: IntArray) -> NDArray[Any]:
        parts = [source.column(key, rows) for key in self.keys]
        for key, each in zip(self.keys, parts):
            if isinstance(each, list) or each.ndim > rows.ndim + 1:
                cause = f"{key!r} cannot be joined, since not every row has a vector or a number."
                raise BadValueError(f"{source.name}: {cause}", kind="bad_column", remedy="Leave it out.")
        vectors = [each if each.ndim > rows.ndim else each[..., None] for each in parts]
        dtype = common_dtype([each.dtype for each in parts])
        for key, each in zip(self.keys, parts):
            check_widening(each, dtype, f"{source.name}: {key!r}")
        return np.concatenate(vectors, axis=-1, dtype=dtype)

    def feature(self, source: SampleSource, features: Mapping[str, Feature]) -> Feature:
        for key in (key for key in self.keys if key not in source.column_keys):
            cause = f"{source.name} has no column {key!r:.200}."
            remedy = f"Choose from {list(source.column_keys)}."
            raise BadValueError(cause, kind="missing_column", remedy=remedy)
        empty = self.of(source, np.empty(0, np.int64))
        names = [name for key in self.keys for name in element_names(features.get(key, {})) or [key]]
        return column_feature(
            empty.dtype.name, empty.shape[1:], names if len(names) == empty.shape[1] else None
        )


class ExtendedSource(SampleSource):
    """Another source, with more columns under these keys. A subclass gives those in `column`."""

    def __init__(self, whole: SampleSource, keys: Iterable[str]) -> None:
        self._whole, self.column_keys = whole, list(dict.fromkeys([*whole.column_keys, *keys]))
        self.name, self.edges, self.episode_numbers = whole.name, whole.edges, whole.episode_numbers
        self.is_remote, self.is_bare, self.rows_a_frame = whole.is_remote, whole.is_bare, whole.rows_a_frame
        self.resident_bytes, self.may_share_frames = whole.resident_bytes, whole.may_share_frames

    def load(self, episodes: IntArray) -> None:
        self._whole.load(episodes)

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return self._whole.tasks(rows, episodes)

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        return self._whole.frames(camera, rows, episodes)

    def stored_order(self, camera: str) -> str:
        return self._whole.stored_order(camera)


class WithColumns(ExtendedSource):
    def __init__(self, whole: SampleSource, columns: Mapping[str, Column | Joined]) -> None:
        super().__init__(whole, columns)
        self._columns = columns
        self.added_keys = whole.added_keys | {*columns}

    def narrowed(self, keys: Collection[str]) -> Self:
        columns = {key: each for key, each in self._columns.items() if key in keys}
        needed = [key for each in columns.values() if isinstance(each, Joined) for key in each.keys]
        narrowed = type(self)(self._whole.narrowed({*keys, *needed}), columns)
        narrowed.column_keys = [key for key in narrowed.column_keys if key in keys]
        return narrowed

    def for_seconds(self) -> Self:
        source = super().for_seconds()
        source._whole = self._whole.for_seconds()
        return source

    def column(self, key: str, rows: IntArray) -> Any:
        if (column := self._columns.get(key)) is None:
            return self._whole.column(key, rows)
        return column.of(self._whole, rows) if isinstance(column, Joined) else column.take(rows)


def feature_of(column: Column) -> Feature:
    empty = column.take(np.empty(0, np.int64))
    is_text = not isinstance(empty, np.ndarray)
    return column_feature("string") if is_text else column_feature(empty.dtype.name, empty.shape[1:])


def given_column(key: str, given: Any, source: SampleSource, counters: Counters) -> Column:
    """From a value for each row, or from a list with each episode's values, or with one value for each."""
    # An episode with deleted rows in its midst is several stretches of the source, which have one number.
    firsts = np.flatnonzero(np.diff(source.episode_numbers, prepend=-1))
    edges = np.append(source.edges[firsts], source.edges[-1])
    numbers = source.episode_numbers[firsts].tolist()
    name, lengths, rows = f"{source.name}: the column {key!r}", np.diff(edges).tolist(), int(edges[-1])
    if (
        not isinstance(given, list | tuple)
        or len(given) != len(lengths)
        or (rows == len(lengths) and not any(map(_is_rows, given)))
    ):
        if (count := len(array) if (array := _array(given, name)).ndim else 1) != rows or not array.ndim:
            cause = f"{name} has {counted(count, 'value')}, but the dataset has {counted(rows, 'row')}."
            remedy = f"Give a value for each row, or a list for its {counted(len(lengths), 'episode')}."
            raise BadValueError(cause, kind="wrong_length", remedy=remedy)
        return _joined([array], name, counters)
    if not any(map(_is_rows, given)):
        return _ByEpisode(_joined([_array(given, name)], name, counters), edges)
    parts = []
    for number, length, each in zip(numbers, lengths, given):
        array = _array(each, f"{name} of episode {number}")
        array = array if array.ndim else np.broadcast_to(array, length)
        if len(array) != length:
            values = counted(len(array), "value")
            cause = f"{name} has {values} for episode {number}, which has {counted(length, 'row')}."
            raise BadValueError(cause, kind="wrong_length", episode=number, remedy="Give one for each row.")
        parts.append(array)
    return _joined(parts, name, counters)


def episode_column(key: str, episodes: Any, source: SampleSource, counters: Counters) -> Column:
    """A field of `meta.episodes`, whose value each of the episode's rows has."""
    by_number = dict(zip(episodes["episode_index"], episodes[key]))
    name = f"{source.name}: the episodes' {key!r}"
    values = _array([by_number[number] for number in source.episode_numbers.tolist()], name)
    return _ByEpisode(_joined([values], name, counters), source.edges)


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith(".npy"))


def _is_rows(value: Any) -> bool:
    return _is_path(value) or isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _array(value: Any, name: str) -> NDArray[Any]:
    array: NDArray[Any]
    try:
        if _is_path(value):
            array = np.lib.format.open_memmap(os.path.expanduser(value), "r")
        else:  # An array of text would give each row the room of the longest.
            is_text = isinstance(value, list | tuple) and any(isinstance(each, str) for each in value)
            array = np.asanyarray(value, object if is_text else None)
    except FileNotFoundError:
        cause = f"{name} is to come from {os.fspath(value)}, which does not exist."
        raise MissingFileError(
            cause, kind="missing_file", file=os.fspath(value), remedy="Correct the path."
        ) from None
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        raise _unusable(name, f"cannot be read as an array: {error}") from None
    if array.dtype.kind not in "biufcU" and not all(isinstance(each, str) for each in array.flat):
        raise _unusable(name, "has values that are neither numbers nor text, or some of each")
    check_conversion(array if _is_path(value) else value, array, name)
    return array


def _joined(parts: list[NDArray[Any]], name: str, counters: Counters) -> Column:
    kinds = {(part.shape[1:], part.dtype.kind in "UO") for part in parts}
    if len(kinds) > 1:
        raise _unusable(
            name, f"differs by episode, in its kind or among the shapes {sorted({each[0] for each in kinds})}"
        )
    return _Text(parts) if parts[0].dtype.kind in "UO" else ArrayColumn(name, parts, counters)


def _unusable(name: str, cause: str) -> BadValueError:
    return BadValueError(
        f"{name} {cause}.", kind="bad_column", remedy="Give numbers of one shape, text, or a .npy file."
    )
