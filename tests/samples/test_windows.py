"""Windows in rows."""

import itertools

import numpy as np
import pytest

from framefeed.errors import BadTypeError, BadValueError
from framefeed.samples.windows import window_steps

KEYS = ["action", "camera"]


def steps_of(delta_steps, delta_timestamps=None):
    steps = window_steps(delta_timestamps, KEYS, 10, 1e-4, "set", delta_steps=delta_steps)
    return {key: each.tolist() for key, each in steps.items()}


@pytest.mark.parametrize("given", [range(-1, 2), [-1, 0, 1], np.arange(-1, 2, dtype=np.int8)])
def test_steps_are_rows_and_go_with_seconds_for_other_keys(given):
    assert steps_of({"action": given}, {"camera": [-0.2, 0]}) == {"camera": [-2, 0], "action": [-1, 0, 1]}


@pytest.mark.parametrize("given", [[], 5, [0.1], [1.0], [True], "01", [[0]], [2**70], None])
def test_steps_that_are_not_whole_rows_are_refused(given):
    with pytest.raises(BadValueError, match=r"delta_steps\['action'\] must be one or more whole numbers"):
        steps_of({"action": given})


@pytest.mark.parametrize("given", [{-2, -1, 0}, frozenset({-1, 0}), {0: 1}, "12", b"12"])
def test_offsets_that_are_not_values_in_order_are_refused(given):
    with pytest.raises(BadValueError, match=r"delta_steps\['action'\] must be"):
        steps_of({"action": given})
    with pytest.raises(BadValueError, match=r"delta_timestamps\['action'\] must be a list"):
        steps_of(None, {"action": given})
    assert steps_of({"action": {0: 5, -2: 6}.keys()}, {"camera": iter([0, -0.1])}) == {
        "action": [0, -2],
        "camera": [0, -1],
    }


def test_other_mistakes_are_named():
    with pytest.raises(BadValueError, match="both delta_timestamps and delta_steps name 'action'"):
        steps_of({"action": [0]}, {"action": [0.0]})
    with pytest.raises(BadValueError, match="delta_steps names 'actoin'"):
        steps_of({"actoin": [0]})
    with pytest.raises(BadValueError, match="more than 1,048,576 offsets"):
        steps_of({"action": itertools.count()})
    with pytest.raises(BadTypeError, match="delta_steps must be a dict"):
        steps_of([0, 1])
