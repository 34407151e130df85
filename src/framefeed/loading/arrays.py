"""The two kinds of array that a dataset can give. torch is imported only when it is asked for."""

from typing import Any

import numpy as np

from framefeed.errors import UnavailableError


def import_torch(purpose: str, alternative: str) -> Any:
    try:
        import torch
    except ImportError:
        raise UnavailableError(f"{purpose} needs torch. Install it, or {alternative}.") from None
    return torch


def as_array_type(value: Any, array_type: str) -> Any:
    """A NumPy array as the kind asked for, sharing its memory. Anything else as it is."""
    if array_type == "torch" and isinstance(value, np.ndarray):
        return import_torch('array_type="torch"', 'pass array_type="numpy"').from_numpy(value)
    return value


def is_tensor(value: Any) -> bool:
    return hasattr(value, "new_empty")


def empty_batch(count: int, like: Any) -> Any:
    shape = (count, *like.shape)
    return like.new_empty(shape) if is_tensor(like) else np.empty(shape, like.dtype)


def contiguous(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.asarray(value, order="C")
    return value.contiguous() if is_tensor(value) else value
