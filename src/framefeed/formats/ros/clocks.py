"""Arithmetic on the times of messages: which ones a tick takes, and where they jump or go back. Pure."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_fps, seconds
from framefeed.codecs.stream import nearest
from framefeed.errors import BadValueError

# A last frame that was logged this much before its tick still has one.
_LAST_TICK_SLACK_NS = 1_000_000
# Messages enough for a burst of late ones to catch up.
_WINDOW = 8
_BURST = 64
_PERIOD_SAMPLES = 1024


def _by_time(times_ns: IntArray) -> tuple[IntArray, Callable[[IntArray], IntArray]]:
    """The times sorted, with ties in file order, and the way from positions in them to message numbers."""
    if not (times_ns[1:] < times_ns[:-1]).any():
        return times_ns, lambda positions: positions
    order = np.argsort(times_ns, kind="stable")
    return times_ns[order], order.take


def nearest_first(times_ns: IntArray, wanted_ns: IntArray) -> IntArray:
    """As `nearest`, for times in any order, and always the first of equal times."""
    times, numbers = _by_time(times_ns)
    return numbers(times.searchsorted(times[nearest(times, wanted_ns)]))


def sampled_frames(times_ns: IntArray, fps: Any, start_s: Any, end_s: Any) -> IntArray:
    """The frames nearest the ticks in [start_s, end_s), by time and each once. All of them if no `fps`."""
    start_ns = 0 if start_s is None else round(seconds("start_s", start_s) * 1e9)
    end_ns = 1 << 63 if end_s is None else round(seconds("end_s", end_s) * 1e9)
    period_ns = None if fps is None else 1e9 / checked_fps(fps)
    if end_ns < start_ns:
        raise BadValueError(f"end_s={end_s!r} lies before start_s={start_s!r}.")
    if not len(times_ns):
        return np.empty(0, np.int64)
    times, numbers = _by_time(times_ns)
    origin = int(times[0])
    length_ns = int(times[-1]) - origin
    if period_ns is None:
        edges = (origin + start_ns, origin + end_ns)
        chosen = np.arange(*(times.searchsorted(at) if at <= int(times[-1]) else len(times) for at in edges))
    else:
        # Half a nanosecond keeps a tick that falls on a bound on the right side of it.
        first = math.ceil((start_ns - 0.5) / period_ns)
        stop = math.ceil((min(end_ns, length_ns + _LAST_TICK_SLACK_NS) - 0.5) / period_ns)
        if stop - first <= 2 * len(times):
            ticks = np.arange(first, stop, dtype=np.float64)
        else:
            # A frame that is nearest to any tick is nearest to one of the two around it.
            before = np.floor((times - origin) / period_ns)
            ticks = np.concatenate([before, before + 1]).clip(first, stop - 1)
        since_ns = np.rint(ticks * period_ns).clip(max=9.2e18).astype(np.int64).clip(max=length_ns)
        chosen = np.unique(nearest_first(times, origin + since_ns))
    return numbers(chosen)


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


def usual_interval_ns(times_ns: IntArray, stride: int = _WINDOW) -> float:
    """The usual time from one message to the next, taken over `stride` of them. 0 if they are too few."""
    stride, every = min(stride, len(times_ns) // 4), max(1, len(times_ns) // _PERIOD_SAMPLES)
    return float(np.median(times_ns[stride::every] - times_ns[:-stride:every])) / stride if stride else 0


def burst_ns(times_ns: IntArray) -> float:
    """Messages that lie no further apart than this were sent together, as the parts of one picture are."""
    return usual_interval_ns(times_ns, _BURST) / 2


def jumps(times_ns: IntArray) -> dict[int, int]:
    """The messages before which there is time for more, which later ones do not make up, and for how many."""
    if (usual_ns := usual_interval_ns(times_ns)) <= 0:
        return {}
    late = np.flatnonzero(np.diff(times_ns) > 1.5 * usual_ns) + 1

    around = (late[:, None] + np.arange(-_WINDOW, _WINDOW)).clip(0, len(times_ns) - 1)
    since_ns = times_ns[around] - times_ns[late, None]
    before_ns, after_ns = np.hsplit(since_ns, 2)
    # A late message is followed by ones that catch up. After a loss, even the promptest stays behind.
    lag_before_ns, lag_after_ns = np.hsplit(since_ns - (around - late[:, None]) * usual_ns, 2)
    is_lasting = lag_after_ns.min(1) - lag_before_ns.min(1) > usual_ns / 2
    found = late[is_lasting & (after_ns.min(1) - before_ns.max(1) > 1.5 * usual_ns)]
    return {n: round((times_ns[n] - times_ns[n - 1]) / usual_ns) - 1 for n in found.tolist()}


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
