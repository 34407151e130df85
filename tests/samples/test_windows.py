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


def test_other_mistakes_are_named():
    with pytest.raises(BadValueError, match="both delta_timestamps and delta_steps name 'action'"):
        steps_of({"action": [0]}, {"action": [0.0]})
    with pytest.raises(BadValueError, match="delta_steps names 'actoin'"):
        steps_of({"actoin": [0]})
    with pytest.raises(BadValueError, match="more than 1,048,576 offsets"):
        steps_of({"action": itertools.count()})
    with pytest.raises(BadTypeError, match="delta_steps must be a dict"):
        steps_of([0, 1])
