"""Which joints of its input each number of a function's result is made of, found by moving one at a time.

A joint's name, and whether it is only a mixture's padding, then follow it through `map_columns`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.samples.meta import Feature, element_names

Joint: TypeAlias = tuple[str, int]
"""An input's key, and a place in its vector."""
Origins: TypeAlias = Sequence[Sequence[Joint]]
"""For each number of a vector, the joints that move it."""

MOST_JOINTS = 512
"""A wider vector, such as an embedding, is not traced."""
_TRIAL_BYTES = 1 << 24


def traced(
    function: Callable[[dict[str, Any], int], Mapping[str, Any]],
    inputs: Mapping[str, Any],
    widths: Mapping[str, int],
    result_widths: Mapping[str, int],
) -> dict[str, Origins]:
    """The origins of the result's vectors among the input's. Both are given by their widths."""
    joints = [(key, place) for key, width in widths.items() for place in range(width)]
    origins = {key: [list[Joint]() for _ in range(width)] for key, width in result_widths.items()}
    step = max(1, _TRIAL_BYTES // (1 + sum(getattr(each[0], "nbytes", 0) for each in inputs.values())))
    for begin in range(0, len(joints) if origins else 0, step):
        moved = joints[begin : begin + step]
        count = len(moved) + 1  # The last sample stays as it is.
        batch: dict[str, Any] = {
            key: [each[0]] * count if isinstance(each, list) else each[:1].repeat(count, axis=0)
            for key, each in inputs.items()
        }
        with suppress(Exception), np.errstate(all="ignore"):  # The function may refuse the made-up values.
            for row, (key, place) in enumerate(moved):
                values = batch[key][row : row + 1].reshape(-1, widths[key])[:, place]
                values[...] = np.where(np.abs(values) <= 1, 1 + values, 0)
            result = function(batch, count)
            for key, by_place in origins.items():
                values = result[key].reshape(count, -1, len(by_place))
                is_same: Any = np.isclose(values[:-1], values[-1], rtol=0, atol=0, equal_nan=True)
                for row, place in np.argwhere(~is_same.all(axis=1)).tolist():
                    by_place[place].append(moved[row])
    return dict(origins)


def with_unmoved(key: str, origins: Origins) -> Origins:
    """For a vector that has kept its key and width, where each joint stays itself unless others take over."""
    return [
        [(key, place)] if not joints or (key, place) in joints else joints
        for place, joints in enumerate(origins)
    ]


def names_of(key: str, origins: Origins, features: Mapping[str, Feature]) -> list[str] | None:
    """The names of a vector's numbers, if each has one. Joints of the same key count before others."""
    known, names = {name: element_names(each) for name, each in features.items()}, []
    for joints in origins:
        found = {
            known[name][place] if place < len(known.get(name, ())) else ""
            for name, place in [each for each in joints if each[0] == key] or joints
        }
        names.append(found.pop() if len(found) == 1 else "")
    return names if all(names) else None


def real_among(origins: Origins, masks: Mapping[str, NDArray[np.bool_]]) -> NDArray[np.bool_]:
    """A number is padding if it is made only of padding. `masks` has a mixture's, by key, for one row."""
    return np.array(
        [
            not joints or any(key not in masks or masks[key].flat[place] for key, place in joints)
            for joints in origins
        ]
    )
