"""The kinds of column in a table: what each makes of Arrow's values, and what it gives back."""

import json
import math
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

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


class Numbers(NamedTuple):
    values: NDArray[Any]
    is_null: NDArray[np.bool_] | None
    """None if no row is null."""


class NumberColumn:
    """Numbers of one type and shape, with a shape of [1] as a scalar. Errors name `declared_in`."""

    def __init__(self, dtype: type[np.generic], shape: tuple[int, ...], declared_in: str) -> None:
        if math.prod(shape) > MAX_ROW_VALUES:
            cause = f"its shape {shape} is past the limit of {MAX_ROW_VALUES} values a row."
            raise BadValueError(cause, kind="too_large")
        self.dtype, self.shape = np.dtype(dtype), () if shape == (1,) else shape
        self.row_bytes = self.dtype.itemsize * math.prod(shape)
        self._declared_in = declared_in

    def converted(self, column: Any) -> Numbers:
        """The values of an Arrow table's column. A null row is zeros."""
        parts = [self._values(chunk.drop_null() if chunk.null_count else chunk) for chunk in column.chunks]
        values = parts[0] if len(parts) == 1 else np.concatenate([self.absent(0).values, *parts])
        if not column.null_count:
            return Numbers(values, None)
        is_null = np.concatenate([arrow_to_numpy(chunk.is_null()) for chunk in column.chunks])
        whole = self.absent(len(column)).values
        whole[~is_null] = values
        return Numbers(whole, is_null)

    def absent(self, count: int) -> Numbers:
        return Numbers(np.zeros((count, *self.shape), self.dtype), np.ones(count, bool))

    def _values(self, array: Any) -> NDArray[Any]:
        if not (count := len(array)):
            return self.absent(0).values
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
            array = _flattened(array)
        kind = array.type
        if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            raise BadValueError(
                f"it holds {kind}, not numbers.", remedy=f"Correct its dtype in {self._declared_in}."
            )
        if array.null_count or len(array) != count * math.prod(self.shape):
            raise BadValueError(
                f"its rows hold {(len(array) - array.null_count) / count:g} values, but {self._declared_in} "
                f"declares the shape {list(self.shape or [1])}.",
                remedy="Correct one of them.",
            )
        values = arrow_to_numpy(array).reshape(count, *self.shape)
        if values.dtype.kind == "f" and self.dtype.kind != "f" and (values % 1 != 0).any():
            raise BadValueError(
                f"it holds fractions, but {self._declared_in} declares integers.", remedy="Correct its dtype."
            )
        with np.errstate(invalid="ignore"):
            numbers = values.astype(self.dtype, copy=False)
        may_overflow = self.dtype.kind in "iu" and not np.can_cast(values.dtype, self.dtype)
        if may_overflow and (numbers != values).any():
            raise BadValueError(f"it holds values that {self.dtype} cannot.", remedy="Correct its dtype.")
        return numbers

    def with_nulls(self, values: NDArray[Any], is_null: NDArray[np.bool_]) -> Any:
        if not is_null.any():
            return values
        if is_null.ndim > 1:
            raise BadValueError("a window of it has rows with no value.", remedy=_NO_WINDOW)
        return [None if null else values[at, ...].copy() for at, null in enumerate(is_null)]


def _flattened(lists: Any) -> Any:
    if lists.null_count or isinstance(lists, pa.FixedSizeListArray):
        return lists.flatten()
    # `flatten` would import Arrow's compute functions, which takes longer than a helper's first batch.
    first, stop = arrow_to_numpy(lists.offsets)[[0, -1]].tolist()
    return lists.values.slice(first, stop - first)


class Objects:
    """One episode's values of a column that is not numbers of one shape. Pickles compactly."""

    def __init__(self, column: Any) -> None:
        self._texts: list[str | None] | None = None
        self._codes: NDArray[Any] | None = None
        """Each row's text, if they differ."""
        self._stream = b""
        self._column: Any = None
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            with suppress(UnicodeDecodeError):  # The row that has it reports it.
                encoded = column.combine_chunks().dictionary_encode("encode")
                self._texts = encoded.dictionary.to_pylist()
                if len(encoded.dictionary) > 1:
                    self._codes = arrow_to_numpy(encoded.indices).astype(np.min_scalar_type(len(column)))
                return
        table, sink = pa.Table.from_arrays([column], ["values"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        self._stream = sink.getvalue().to_pybytes()

    def __getitem__(self, step: int) -> Any:
        if self._texts is not None:
            return self._texts[0 if self._codes is None else self._codes[step]]
        if self._column is None:
            self._column = pa.ipc.open_stream(self._stream).read_all()[0]
        return _to_python(self._column[step])


class ObjectColumn:
    """Strings, structures and the like. They stay in Arrow until a sample asks for one."""

    def shaped(self, values: list[Any], shape: tuple[int, ...]) -> Any:
        """The values of rows, grouped into windows if `shape` has two axes."""
        if len(shape) < 2:
            return values
        return [values[n * shape[1] : (n + 1) * shape[1]] for n in range(shape[0])]


class RaggedColumn(ObjectColumn):
    """Numbers whose shape may differ from row to row. Samples of one shape are stacked, and others listed."""

    def __init__(self, dtype: type[np.generic], declared_in: str) -> None:
        self._dtype, self._declared_in = dtype, declared_in

    def shaped(self, values: list[Any], shape: tuple[int, ...]) -> Any:
        values = list(map(self._array, values))
        if len(shape) > 1:
            values = list(map(_stacked, super().shaped(values, shape)))
            if any(isinstance(window, list) for window in values):
                raise BadValueError("a window of it has rows of different shapes.", remedy=_NO_WINDOW)
        return _stacked(values)

    def _array(self, value: Any) -> NDArray[Any] | None:
        try:
            return None if value is None else np.array(value, self._dtype)
        except (ValueError, TypeError, OverflowError):
            cause = f"it holds {value!r:.80}, which is no array of numbers."
            raise BadValueError(cause, remedy=f"Correct its dtype in {self._declared_in}.") from None


Column: TypeAlias = NumberColumn | ObjectColumn


def _stacked(values: list[Any]) -> Any:
    shapes = {None if value is None else value.shape for value in values}
    return np.stack(values) if len(shapes) == 1 and None not in shapes else values


def _to_python(scalar: Any) -> Any:
    """Like `as_py`, but values that Arrow marks as JSON are parsed."""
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
