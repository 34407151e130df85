"""`Latest`: values that hold until their topic's next message."""

from dataclasses import dataclass

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadTypeError


@dataclass(frozen=True)
class Latest:
    """A path whose value at a tick is that of its last message at or before the tick. Immutable; pickles.

    It is for commands and instructions that are published only when they change. Ticks before the topic's
    first message give no sample. It never ends an episode, and `tolerance_s` does not apply to it.
    """

    path: str

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise BadTypeError(
                f'Latest takes one path, such as "/gripper_cmd.data", not {self.path!r:.200}.',
                remedy="To join several, give a list with a Latest for each.",
            )


def latest_at(times_ns: IntArray, ticks: IntArray) -> IntArray:
    """For each tick, the last message at or before it, or -1. Of equal times, the last in the file."""
    order = np.argsort(times_ns, kind="stable")
    return np.append(order, -1)[times_ns[order].searchsorted(ticks, "right") - 1]


def latest_by_pass(times_ns: IntArray, passes: IntArray, ticks: IntArray, tick_passes: IntArray) -> IntArray:
    """As `latest_at`, where the clock was reset: a pass's messages follow all those of the passes before."""
    found = np.full(len(ticks), -1)
    for each in np.unique(passes).tolist():
        (numbers,) = np.nonzero(passes == each)
        wanted = np.where(tick_passes > each, np.iinfo(np.int64).max, ticks)
        picks = latest_at(times_ns[numbers], wanted)
        found = np.where((tick_passes >= each) & (picks >= 0), numbers[picks], found)
    return found
