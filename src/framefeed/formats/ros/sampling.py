"""Which frames a rate and a stretch of time select. Pure."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, seconds
from framefeed.codecs.stream import nearest
from framefeed.errors import BadValueError

MAX_FPS = 1e6
# A last frame that was logged this much before its tick still has one.
_LAST_TICK_SLACK_NS = 1_000_000


def checked_fps(fps: Any) -> float:
    if isinstance(fps, bool) or not isinstance(fps, Real) or not 1 / MAX_FPS <= float(fps) <= MAX_FPS:
        raise BadValueError(f"fps must be a number from {1 / MAX_FPS:f} to {MAX_FPS:.0f}, not {fps!r}.")
    return float(fps)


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
