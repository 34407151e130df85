"""The kinds of array that a dataset can give. torch is imported only when it is asked for."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from framefeed.errors import BadValueError, UnavailableError

if TYPE_CHECKING:
    from framefeed.engine.gpu.device import Device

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
    """A NumPy array as the kind asked for, sharing its memory on the CPU. Anything else as it is."""
    if array_type == "numpy" or not isinstance(value, np.ndarray):
        return value
    if isinstance(array_type, str):
        return import_torch('array_type="torch"', 'pass array_type="numpy"').from_numpy(value)
    return array_type.tensor_of(value)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "new_empty")


def empty_batch(count: int, like: Any) -> Any:
    shape = (count, *like.shape)
    return like.new_empty(shape) if is_tensor(like) else np.empty(shape, like.dtype)


def contiguous(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.asarray(value, order="C")
    return value.contiguous() if is_tensor(value) else value
