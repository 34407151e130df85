"""A column that the user gave as arrays, which may be in memory or mapped from files."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.engine.fetch import fetch_ranges
from framefeed.errors import BadValueError
from framefeed.samples.source import places_by_value
from framefeed.samples.spans import edges_of
from framefeed.storage.arrays import mapped_file
from framefeed.storage.source import Source


def common_dtype(dtypes: Collection[np.dtype[Any]]) -> np.dtype[Any]:
    """The type in which columns of these types are put together. Whole numbers do not widen a float32."""
    floats = [each for each in dtypes if each.kind in "fc"]
    has_integers = any(each.kind in "iu" for each in dtypes)  # A float16 cannot count past 2,048.
    return np.result_type(*floats, *[np.float32] * has_integers) if floats else np.result_type(*dtypes)


class ArrayColumn:
    """The rows of several arrays, end to end. Thread-safe, and pickles.

    Those in memory are joined into one array, which helpers share. The mapped ones stay in their files.
    """

    def __init__(self, arrays: Sequence[NDArray[Any]], counters: Counters) -> None:
        """All must have rows of one shape."""
        if any(map(np.ma.is_masked, arrays)):
            cause = "A column is a masked array, and its hidden values would count as real."
            raise BadValueError(
                cause, kind="bad_column", remedy="Give its filled(), and its mask as a column."
            )
        self.shape: tuple[int, ...] = arrays[0].shape[1:]
        self.dtype = np.result_type(*{each.dtype for each in arrays}).newbyteorder("=")
        self._files: dict[int, tuple[Source, np.dtype[Any]]] = {
            number: (file, each.dtype)
            for number, each in enumerate(arrays)
            if (file := mapped_file(each, counters))
        }
        in_memory = [each[:0] if number in self._files else each for number, each in enumerate(arrays)]
        self._values = np.concatenate(in_memory, dtype=self.dtype).view(np.ndarray)
        self._edges, self._starts = edges_of(list(map(len, arrays))), edges_of(list(map(len, in_memory)))

    def take(self, rows: IntArray) -> NDArray[Any]:
        if not self._files:
            return self._values[rows]
        flat, found = rows.reshape(-1), np.empty((rows.size, *self.shape), self.dtype)
        numbers = self._edges.searchsorted(flat, "right") - 1
        for places in places_by_value(numbers) if rows.size else ():
            number = int(numbers[places[0]])
            own = flat[places] - self._edges[number]
            found[places] = (
                self._read(number, own) if number in self._files else self._values[self._starts[number] + own]
            )
        return found.reshape(*rows.shape, *self.shape)

    def _read(self, number: int, rows: IntArray) -> NDArray[Any]:
        file, dtype = self._files[number]
        size = file.size // int(self._edges[number + 1] - self._edges[number])
        wanted, order = np.unique(rows, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        (read,) = fetch_ranges(file, [[(int(run[0]) * size, len(run) * size) for run in runs]])
        values: NDArray[Any] = np.frombuffer(b"".join(read()), dtype).reshape(-1, *self.shape)[order]
        return values
