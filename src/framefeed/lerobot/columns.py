"""One table column for all chosen rows: filled piece by piece, and read by array gathers."""

import json
import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError

MAX_ROW_VALUES = 1 << 24
_NO_WINDOW = "Leave it out of delta_timestamps."


def arrow_to_numpy(array: Any) -> NDArray[Any]:
    """A read-only view of numbers or flags with no nulls.

    PyArrow's own conversions import pandas if it is installed, which takes a second and swallows Ctrl-C.
    """
    if pa.types.is_boolean(array.type):
        return arrow_to_numpy(array.cast(pa.uint8())).view(bool)
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    dtype = np.dtype(f"{kind}{array.type.bit_width // 8}")
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)


def integers_to_arrow(values: IntArray) -> Any:
    data = pa.py_buffer(np.ascontiguousarray(values, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, data])


class NumberColumn:
    """As lerobot gives them: floats as float32, integers as int64, and a shape of [1] as a scalar."""

    def __init__(self, dtype: type[np.generic], shape: tuple[int, ...], rows: int) -> None:
        self._shape = () if shape == (1,) else shape
        if math.prod(shape) > MAX_ROW_VALUES:
            cause = f"its shape {shape} is past the limit of {MAX_ROW_VALUES} values a row."
            raise BadValueError(cause, kind="too_large")
        # The system gives memory only to the pages that get filled.
        self.values: NDArray[Any] = np.empty((rows, *self._shape), dtype)
        self._is_null = np.zeros(rows, bool)
        self._has_nulls = False

    def fill(self, first_row: int, array: Any) -> None:
        place: Any = slice(first_row, first_row + len(array))
        if array.null_count:
            self._is_null[place] = nulls = np.array(array.is_null().to_pylist())
            self._has_nulls = True
            place, array = first_row + np.flatnonzero(~nulls), array.drop_null()
        elif self._has_nulls:
            self._is_null[place] = False
        if not (count := len(array)):
            return
        while True:
            if isinstance(array, pa.ExtensionArray):
                array = array.storage
            if not (isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)):
                break
            if not isinstance(array, pa.FixedSizeListArray):
                lengths = np.diff(arrow_to_numpy(array.offsets))
                if len(lengths) and lengths.min() != lengths.max():
                    raise BadValueError(
                        "its rows differ in length.", remedy="Pad them, or declare the shape as [null]."
                    )
            array = array.flatten()
        kind = array.type
        if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            raise BadValueError(
                f"it holds {kind}, not numbers.", remedy="Correct its dtype in meta/info.json."
            )
        if array.null_count or len(array) != count * math.prod(self._shape):
            raise BadValueError(
                f"its rows hold {(len(array) - array.null_count) / count:g} values, but meta/info.json "
                f"declares the shape {list(self._shape or [1])}.",
                remedy="Correct one of them.",
            )
        values = arrow_to_numpy(array).reshape(count, *self._shape)
        if values.dtype.kind == "f" and self.values.dtype.kind != "f" and (values % 1 != 0).any():
            raise BadValueError(
                "it holds fractions, but meta/info.json declares integers.", remedy="Correct its dtype."
            )
        self.values[place] = values

    def has_nulls(self, first: int, stop: int) -> bool:
        return self._has_nulls and bool(self._is_null[first:stop].any())

    def gather(self, rows: IntArray) -> Any:
        values = self.values.take(rows, axis=0)
        if not (self._has_nulls and self._is_null[rows].any()):
            return values
        if rows.ndim > 1:
            raise BadValueError("a window of it has rows with no value.", remedy=_NO_WINDOW)
        return [None if self._is_null[row] else values[i, ...].copy() for i, row in enumerate(rows)]


class ObjectColumn:
    """Strings, language rows and the like. They stay in Arrow until a sample asks for one."""

    def __init__(self, rows: int) -> None:
        self._pieces: dict[int, tuple[int, Any]] = {}
        """Each with its first row. They are kept by identity, since rows may be filled again."""
        self._piece_of_row = np.empty(rows, np.int64)

    def fill(self, first_row: int, array: Any) -> None:
        piece = first_row, array
        self._pieces[id(piece)] = piece
        self._piece_of_row[first_row : first_row + len(array)] = id(piece)

    def gather(self, rows: IntArray) -> Any:
        if rows.ndim > 1:
            return [self.gather(window) for window in rows]
        pieces = map(self._pieces.__getitem__, self._piece_of_row[rows].tolist())
        return [_to_python(array[row - first]) for (first, array), row in zip(pieces, rows.tolist())]


class RaggedColumn(ObjectColumn):
    """Numbers whose shape may differ from row to row. Samples of one shape are stacked, and others listed."""

    def __init__(self, dtype: type[np.generic], rows: int) -> None:
        super().__init__(rows)
        self._dtype = dtype

    def gather(self, rows: IntArray) -> Any:
        values = list(map(self._array, super().gather(rows.reshape(-1))))
        if rows.ndim > 1:
            length = rows.shape[1]
            values = [_stacked(values[at : at + length]) for at in range(0, len(values), length)]
            if any(isinstance(window, list) for window in values):
                raise BadValueError("a window of it has rows of different shapes.", remedy=_NO_WINDOW)
        return _stacked(values)

    def _array(self, value: Any) -> NDArray[Any] | None:
        try:
            return None if value is None else np.array(value, self._dtype)
        except (ValueError, TypeError, OverflowError):
            cause = f"it holds {value!r:.80}, which is no array of numbers."
            raise BadValueError(cause, remedy="Correct its dtype in meta/info.json.") from None


def _stacked(values: list[Any]) -> Any:
    shapes = {None if value is None else value.shape for value in values}
    return np.stack(values) if len(shapes) == 1 and None not in shapes else values


def _to_python(scalar: Any) -> Any:
    """Like `as_py`, but JSON values, such as a language row's tool calls, are parsed."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.StructScalar):
        return {name: _to_python(value) for name, value in scalar.items()}
    if isinstance(scalar, pa.ListScalar) and not isinstance(scalar, pa.MapScalar):
        return [_to_python(value) for value in scalar.values]
    if getattr(scalar.type, "extension_name", None) == "arrow.json":
        try:
            return json.loads(scalar.as_py())
        except (ValueError, RecursionError) as error:
            raise BadValueError(
                f"it holds a value that is not JSON ({error}).", remedy="Correct it."
            ) from None
    return scalar.as_py()


def new_column(feature: dict[str, Any], rows: int, keeps_dtype: bool = False) -> NumberColumn | ObjectColumn:
    if keeps_dtype and re.fullmatch(r"u?int(8|16|32)|float(16|64)", feature["dtype"]):
        return NumberColumn(np.dtype(feature["dtype"]).type, feature["shape"], rows)
    for prefixes, dtype in (
        (("float", "double"), np.float32),
        (("int", "uint"), np.int64),
        ("bool", np.bool_),
    ):
        if feature["dtype"].startswith(prefixes):
            is_ragged = None in feature["shape"] or -1 in feature["shape"]
            return RaggedColumn(dtype, rows) if is_ragged else NumberColumn(dtype, feature["shape"], rows)
    return ObjectColumn(rows)
