"""Rows as they are stored, with no window, video or transform: what lerobot reads from its `hf_dataset`."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from framefeed.arguments import IntArray, checked_indices, one_or_several
from framefeed.errors import BadTypeError, BadValueError

ReadRows: TypeAlias = Callable[[Sequence[str], IntArray], dict[str, list[Any]]]
"""From columns and sample numbers to a list of values for each column."""
_ROWS_AT_ONCE = 64


class RawRows:
    """Some columns of a dataset. It reads only what it is asked for, and the caller owns what it returns.

    A number gives a row as a dict, a name gives a column as a list, and a slice or a list of numbers gives
    a dict of lists.
    """

    def __init__(self, name: str, column_names: Iterable[str], num_rows: int, read: ReadRows) -> None:
        self.column_names, self.num_rows = list(column_names), num_rows
        self._name, self._read = name, read

    def select_columns(self, column_names: str | Iterable[str]) -> "RawRows":
        names = one_or_several(column_names)
        if unknown := [name for name in names if name not in self.column_names]:
            raise BadValueError(
                f"{self._name}: there is no column {unknown[0]!r}. Choose from {self.column_names}."
            )
        return RawRows(self._name, dict.fromkeys(names), self.num_rows, self._read)

    def __len__(self) -> int:
        return self.num_rows

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.select_columns(key)[:][key]
        if isinstance(key, slice):
            return self._rows(np.arange(*key.indices(self.num_rows)))
        if isinstance(key, Iterable) and getattr(key, "ndim", None) != 0:
            return self._rows(key)
        try:
            index = operator.index(key)
        except TypeError:
            raise BadTypeError(
                f"{self._name}: a sample number must be an integer, not {key!r:.200}."
            ) from None
        return {name: values[0] for name, values in self._rows([index]).items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for first in range(0, self.num_rows, _ROWS_AT_ONCE):
            columns = self[first : first + _ROWS_AT_ONCE]
            yield from (dict(zip(columns, values)) for values in zip(*columns.values()))

    def _rows(self, indices: Any) -> dict[str, list[Any]]:
        checked = checked_indices(indices, self.num_rows, self._name, "sample")
        return self._read(self.column_names, checked) if len(checked) else {k: [] for k in self.column_names}

    def __repr__(self) -> str:
        return f"RawRows({self.column_names}, num_rows={self.num_rows})"
