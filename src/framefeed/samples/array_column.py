"""A column that the user gave as arrays, which may be in memory or mapped from files."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, check_unmasked
from framefeed.counters import Counters
from framefeed.errors import BadValueError
from framefeed.samples.spans import edges_of
from framefeed.storage.given import mapped_file
from framefeed.storage.source import Source


def common_dtype(dtypes: Collection[np.dtype[Any]]) -> np.dtype[Any]:
    """The type in which columns of these types are put together. Whole numbers do not widen a float32."""
    floats = [each for each in dtypes if each.kind in "fc"]
    has_integers = any(each.kind in "iu" for each in dtypes)  # A float16 cannot count past 2,048.
    return np.result_type(*floats, *[np.float32] * has_integers) if floats else np.result_type(*dtypes)


def check_widening(values: NDArray[Any], dtype: np.dtype[Any], name: str) -> None:
    """Integers become floats beside floats, and a uint64 beside an int64. That must round none of them."""
    if dtype.kind not in "fc" or values.dtype.kind not in "iu":
        return
    with np.errstate(invalid="ignore"):
        rounded = values[values.astype(dtype).real.astype(values.dtype) != values]
    if rounded.size:
        raise _rounding_error(name, rounded[0], dtype)


def _rounding_error(name: str, integer: int, dtype: np.dtype[Any]) -> BadValueError:
    return BadValueError(
        f"{name} has the integer {integer} beside numbers of another type, and the {dtype.name} that "
        "they share would round it.",
        kind="bad_column",
        remedy="Give them all one type, or keep them under different keys.",
    )


def check_conversion(given: Any, array: NDArray[Any], name: str) -> None:
    """`array` is what NumPy made of a user's values. That must have dropped no mask, and rounded none."""
    check_unmasked(given, name, "Give its filled(), and its mask as a column.", "bad_column", array.ndim)
    is_converted = array.dtype.kind in "fc" and not isinstance(given, np.ndarray | np.generic)
    if is_converted and (is_large := abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)).any():
        for each, made in zip(_as_objects(given)[is_large], array[is_large]):
            if (type(each) is int or np.asarray(each).dtype.kind in "iu") and int(each) != int(made.real):
                raise _rounding_error(name, int(each), array.dtype)


def _as_objects(given: Any) -> NDArray[Any]:
    """pandas and Arrow would go through floats, for the sake of other columns or of missing values."""
    if hasattr(given, "to_pylist") and not hasattr(given, "columns"):
        return np.array(given.to_pylist(), object)
    return np.array(given.astype(object) if hasattr(given, "iloc") else given, object)


class ArrayColumn:
    """The rows of several arrays, end to end. Thread-safe, and pickles.

    Those in memory are joined into one array, which helpers share. The mapped ones stay in their files.
    """

    def __init__(self, name: str, arrays: Sequence[NDArray[Any]], counters: Counters) -> None:
        """All must have rows of one shape."""
        self.shape: tuple[int, ...] = arrays[0].shape[1:]
        self.dtype = np.result_type(*{each.dtype for each in arrays}).newbyteorder("=")
        for each in arrays:
            check_widening(each, self.dtype, f"The column {name!r}")
        self._files: dict[int, tuple[Source, np.dtype[Any]]] = {
            number: (file, each.dtype)
            for number, each in enumerate(arrays)
            if (file := mapped_file(each, counters))
        }
        in_memory = [each[:0] if number in self._files else each for number, each in enumerate(arrays)]
        self._values = np.concatenate(in_memory, dtype=self.dtype).view(np.ndarray)
        self._edges, self._starts = edges_of(list(map(len, arrays))), edges_of(list(map(len, in_memory)))

    def take(self, rows: IntArray) -> NDArray[Any]:
        if not (self._files and rows.size):
            return self._values.take(rows, axis=0)
        first, last = int(rows.min()), int(rows.max())
        if last - first < rows.size:  # Windows that overlap need no sorting.
            return self._read(np.arange(first, last + 1)).take(rows - first, axis=0)
        wanted = np.unique(rows)
        return self._read(wanted).take(wanted.searchsorted(rows), axis=0)

    def _read(self, rows: IntArray) -> NDArray[Any]:
        """These rows, which rise. Each run of consecutive rows in one array is one read."""
        found = np.empty((len(rows), *self.shape), self.dtype)
        numbers = self._edges.searchsorted(rows, "right") - 1
        is_new = (rows[1:] != rows[:-1] + 1) | (numbers[1:] != numbers[:-1])
        begins = np.concatenate([[0], np.flatnonzero(is_new) + 1])
        numbers = numbers[begins]
        firsts, size = rows[begins] - self._edges[numbers], prod(self.shape)
        flat, runs = found.reshape(-1), pairwise([*begins.tolist(), len(rows)])
        for number, first, (begin, end) in zip(numbers.tolist(), firsts.tolist(), runs):
            if number in self._files:
                file, dtype = self._files[number]
                data = file.read(first * size * dtype.itemsize, (end - begin) * size * dtype.itemsize)
                flat[begin * size : end * size] = np.frombuffer(data, dtype)
            else:
                found[begin:end] = self._values[self._starts[number] + first :][: end - begin]
        return found
