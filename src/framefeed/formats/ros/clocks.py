"""Where a topic's times jump ahead or go back. Pure."""

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray

# Messages enough for a burst of late ones to catch up.
_WINDOW = 8
_BURST = 64
_PERIOD_SAMPLES = 1024


def _period_ns(times_ns: IntArray, stride: int) -> float:
    """The usual time from one message to the next, taken over `stride` of them. 0 if they are too few."""
    stride, every = min(stride, len(times_ns) // 4), max(1, len(times_ns) // _PERIOD_SAMPLES)
    return float(np.median(times_ns[stride::every] - times_ns[:-stride:every])) / stride if stride else 0


def prompt_ns(times_ns: IntArray) -> float:
    """Messages that lie no further apart than this were sent together, as the parts of one picture are."""
    return _period_ns(times_ns, _BURST) / 2


def jumps(times_ns: IntArray) -> IntArray:
    """The messages before which there is time for another, which the ones after do not make up."""
    if len(times_ns) < 4:
        return np.empty(0, np.int64)
    usual_ns = _period_ns(times_ns, _WINDOW)
    late = np.flatnonzero(np.diff(times_ns) > 1.5 * usual_ns) + 1

    around = (late[:, None] + np.arange(-_WINDOW, _WINDOW)).clip(0, len(times_ns) - 1)
    since_ns = times_ns[around] - times_ns[late, None]
    before_ns, after_ns = np.hsplit(since_ns, 2)
    # A late message is followed by ones that catch up. After a loss, even the promptest stays behind.
    lag_before_ns, lag_after_ns = np.hsplit(since_ns - (around - late[:, None]) * usual_ns, 2)
    is_lasting = lag_after_ns.min(1) - lag_before_ns.min(1) > usual_ns / 2
    found: IntArray = late[is_lasting & (after_ns.min(1) - before_ns.max(1) > 1.5 * usual_ns)]
    return found


def clock_resets(times_ns: IntArray, late_messages: int) -> IntArray:
    """The messages at which the clock goes back, and stays behind for more than `late_messages` messages."""
    back = np.flatnonzero(np.diff(times_ns[:-late_messages]) < 0)
    resets: IntArray = back[times_ns[back + 1 + late_messages] <= times_ns[back]] + 1
    return resets


def passed_twice(times_ns: IntArray, ticks: IntArray, resets: IntArray) -> NDArray[np.bool_]:
    """Which ticks lie among, or next to, messages from both before and after a reset of the clock."""
    if not len(resets):
        return np.zeros(len(ticks), bool)
    order = np.argsort(times_ns, kind="stable")
    passes = resets.searchsorted(order, "right")
    # Two messages on each side of the tick: passes at one rate take turns, give or take their jitter.
    around = times_ns[order].searchsorted(ticks)[:, None] + np.arange(-2, 2)
    twice: NDArray[np.bool_] = np.ptp(passes[around.clip(0, len(order) - 1)], axis=1) > 0
    return twice
