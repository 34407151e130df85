"""Checks on what callers pass, shared by all of the public classes."""

import difflib
import operator
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadIndexError, BadTypeError, BadValueError

IntArray = NDArray[np.int64]
MAX_FPS = 1e6


def whole_number(name: str, value: Any, minimum: int) -> int:
    try:
        if not isinstance(value, bool) and operator.index(value) >= minimum:
            return int(operator.index(value))
    except TypeError:
        pass
    raise BadValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def number_in_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise BadValueError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text)


def seconds(name: str, value: Any) -> float:
    """Capped, so that its nanoseconds fit 64 bits."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.integer | np.floating)
        or not value >= 0
    ):
        raise BadValueError(f"{name} must be a number of seconds from 0, not {value!r}.")
    return float(min(value, 9e9))


def checked_fps(fps: Any) -> float:
    if isinstance(fps, bool) or not isinstance(fps, Real) or not 1 / MAX_FPS <= float(fps) <= MAX_FPS:
        raise BadValueError(f"fps must be a number from {1 / MAX_FPS:f} to {MAX_FPS:.0f}, not {fps!r}.")
    return float(fps)


def of_kind(name: str, value: Any, kind: Any, description: str) -> None:
    """None always passes."""
    if value is not None and not isinstance(value, kind):
        raise BadTypeError(f"{name} must be {description}, not {value!r:.200}.")


def one_of(name: str, value: Any, *allowed: Any) -> None:
    if isinstance(value, np.ndarray) or value not in allowed:
        raise BadValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def is_ordered(value: Any) -> bool:
    """Whether it gives its values in the order written. A set does not, and a dict or text gives others."""
    return np.iterable(value) and not isinstance(value, set | frozenset | Mapping | str | bytes)


def one_or_several(value: Any) -> list[Any]:
    """A list of what was given. A string is one value, as is anything that cannot be iterated."""
    return [value] if isinstance(value, str) or not np.iterable(value) else list(value)


def one_for_each(value: Any, count: int) -> list[Any]:
    """A list of what was given, or one value `count` times. A string, a dict or a set is one value."""
    return list(value) if is_ordered(value) else [value] * count


def name_pairs(names: Any) -> list[tuple[Any, Any]]:
    """Each new name with the old one, from a dict of them, or from one or several names that stay."""
    if isinstance(names, Mapping):
        return list(names.items())
    return [(name, name) for name in one_or_several(names)]


def check_keys(keys: Iterable[str], known: Collection[str], subject: str) -> None:
    """Refuse the first of `keys` that is not known, and suggest the nearest that is."""
    for key in keys:
        if key not in known:
            near = difflib.get_close_matches(key[:200], known, 1)
            remedy = f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(sorted(known))}."
            raise BadValueError(f"{subject} takes no {key!r:.200}.", remedy=remedy)


def check_unmasked(given: Any, name: str, remedy: str, kind: str | None = None, depth: int = 0) -> None:
    """NumPy drops the mask of an array that it converts, also of one that lies up to `depth` lists deep."""
    if type(given) is np.ndarray:  # As each batch's rows are. NumPy 2 imports `np.ma` when it is first named.
        return
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        cause = f"{name} is a masked array, and its hidden values would count as real."
        raise BadValueError(cause, kind=kind, remedy=remedy)
    is_list = depth and isinstance(given, Sequence) and not isinstance(given, str | memoryview)
    # The types of a long list of numbers are quicker to look through than the numbers.
    if is_list and (depth > 1 or any(issubclass(each, np.ma.MaskedArray) for each in set(map(type, given)))):
        for each in given:
            check_unmasked(each, name, remedy, kind, depth - 1)


def checked_indices(indices: Any, count: int, source: str, noun: str) -> IntArray:
    """`indices` as a fresh array within `range(count)`. Negative ones count from the end."""
    if hasattr(indices, "__iter__") and not hasattr(indices, "shape"):
        indices = list(indices)
    check_unmasked(indices, f"{source}: the list of {noun}s", "Give its compressed().")
    try:
        array = np.asarray(indices)
    except ValueError:
        array = np.array(indices, object)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise BadTypeError(
            f"{source}: {noun} numbers must be a flat sequence of 64-bit integers, "
            f"not {array.dtype} of shape {array.shape}."
        )
    if array.size:
        low, high = int(array.min()), int(array.max())
        if low < -count or high >= count:
            raise BadIndexError(
                f"{source}: there is no {noun} {high if high >= count else low}. "
                f"It has {count} {noun}s, numbered from 0."
            )
        if low < 0:
            return array.astype(np.int64) % count
    return array.astype(np.int64)
