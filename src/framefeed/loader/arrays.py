"""The kinds of array that a dataset can give. torch is imported only when it is asked for."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from framefeed.errors import BadValueError, UnavailableError
from framefeed.pixels.output import process_buffers

if TYPE_CHECKING:
    from framefeed.gpu.device import Device

ArrayType: TypeAlias = "str | Device"
"""Either "numpy" or "torch", or else the GPU on which torch's tensors belong."""


def import_torch(purpose: str, alternative: str) -> Any:
    try:
        import torch
    except ImportError:
        raise UnavailableError(f"{purpose} needs torch. Install it, or {alternative}.") from None
    return torch


def array_type_on(device: "Device | None", array_type: str) -> ArrayType:
    if device and array_type == "numpy":
        raise BadValueError('NumPy arrays cannot lie on a GPU. Pass array_type="torch", or device="cpu".')
    return device or array_type


def as_array_type(value: Any, array_type: ArrayType) -> Any:
    """A NumPy array as the kind asked for, sharing its memory on the CPU. So too those in a list."""
    if array_type != "numpy" and type(value) is list:
        return [each if type(each) is str else as_array_type(each, array_type) for each in value]
    if not isinstance(array_type, str):
        return array_type.receive(value)
    if array_type == "numpy" or not isinstance(value, np.ndarray):
        return value
    return import_torch('array_type="torch"', 'pass array_type="numpy"').from_numpy(value)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "new_empty")


def empty_batch(count: int, like: Any) -> Any:
    shape, buffers = (count, *like.shape), process_buffers.get()
    if not is_tensor(like):
        return np.empty(shape, object) if like.dtype.hasobject else buffers.empty(shape, np.dtype(like.dtype))
    if not like.is_cpu or not like.ndim or not like.numel():
        return like.new_empty(shape)
    memory = buffers.empty((count, like.numel() * like.element_size()), np.dtype(np.uint8))
    # Detached, since autograd restricts in-place changes to views.
    return as_array_type(memory, "torch").view(like.dtype).view(shape).detach()


def collated(values: Sequence[Any], array_type: ArrayType, name: str) -> Any:
    """Items as a batch. Arrays and numbers are stacked, and other values, lists too, stay in a list."""
    first = values[0] if len(values) else None
    if isinstance(first, Mapping):
        if any(not isinstance(each, Mapping) or each.keys() != first.keys() for each in values):
            raise BadValueError(f"{name}: items must have the same keys to form a batch. Pass collate_fn.")
        return {
            key: collated([each[key] for each in values], array_type, f"{name}, {key!r}") for key in first
        }
    if type(first) is tuple:
        return [collated(each, array_type, name) for each in zip(*values, strict=True)]
    if not all(is_tensor(each) or isinstance(each, np.ndarray | np.generic | int | float) for each in values):
        return list(values)
    if len({tuple(np.shape(each)) for each in values}) > 1:
        raise BadValueError(
            f"{name}: items must have one shape to form a batch. Pad them, or pass collate_fn."
        )
    if is_tensor(first):
        return sys.modules["torch"].stack(list(values))
    stacked = np.array(values)
    return as_array_type(stacked, array_type) if stacked.dtype.kind in "biufc" else list(values)


def pinned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: pinned(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pinned, value))
    return value.pin_memory() if is_tensor(value) and value.is_cpu else value


def contiguous(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.asarray(value, order="C")
    return value.contiguous() if is_tensor(value) else value


def split_rows(column: Any, array_type: ArrayType) -> list[Any]:
    """Each sample's value, with memory of its own."""
    if isinstance(column, list):
        return [as_array_type(value, array_type) for value in column]
    if not isinstance(array_type, str):
        return [row.clone() for row in array_type.receive(column)]
    return [as_array_type(column[i, ...].copy(), array_type) for i in range(len(column))]
