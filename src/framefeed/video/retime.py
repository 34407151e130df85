"""Times for frames whose order is known, from a container's times that may be missing or out of order."""

import numpy as np

from framefeed.arguments import IntArray
from framefeed.video.verifier import MAX_SHIFT

NO_TIME = -(1 << 62)


def rising_times(times_ns: IntArray, gop_edges: IntArray, frame_ns: float) -> IntArray:
    """`times_ns` itself if it never falls. `frame_ns` is the step where no two times give one."""
    is_known = times_ns != NO_TIME
    if is_known.all() and not (times_ns[1:] < times_ns[:-1]).any():
        return times_ns
    parts = np.split(times_ns, _restarts(times_ns, gop_edges))
    for number, part in enumerate(parts):
        parts[number] = _filled(_in_order(part), frame_ns)
        if number:  # As in FFmpeg, the clock goes on across a join.
            before = parts[number - 1]
            step = before[-1] - before[-2] if len(before) > 1 else round(frame_ns)
            parts[number] += max(0, before[-1] + step - parts[number][0])
    return np.concatenate(parts)


def _restarts(times_ns: IntArray, gop_edges: IntArray) -> list[int]:
    """The keyframes at which the clock is set back, as where files are joined. One wild time is not that."""
    known = times_ns[times_ns != NO_TIME]
    order = known.argsort()
    if np.diff(known[order]).all() and np.abs(order - np.arange(len(order))).max(initial=0) < MAX_SHIFT // 4:
        return []
    restarts, low, high = [], NO_TIME, NO_TIME
    for first, part in zip(gop_edges.tolist(), np.split(times_ns, gop_edges[1:-1])):
        if times := sorted(part[part != NO_TIME].tolist()):
            second = times[:2][-1]
            if second <= low and (second < high or times[0] < low):
                restarts.append(first)
            low, high = second, times[-1]
    return restarts


def _in_order(times_ns: IntArray) -> IntArray:
    """Times that were only dealt to the wrong frames are sorted. Those that cannot have been are dropped."""
    frames = np.flatnonzero(times_ns != NO_TIME)
    known = times_ns[frames]
    if not (known[1:] < known[:-1]).any():
        return times_ns
    order = known.argsort(kind="stable")
    repeats = np.diff(known[order]) == 0
    is_wild = np.append(repeats, False) | np.append(False, repeats)
    is_wild |= np.abs(order - np.arange(len(order))) >= MAX_SHIFT
    kept = order if is_wild.mean() > 0.5 else order[~is_wild]
    times_ns = np.full(len(times_ns), NO_TIME)
    times_ns[frames[np.sort(kept)]] = known[kept]
    return times_ns


def _filled(times_ns: IntArray, frame_ns: float) -> IntArray:
    frames, every = np.flatnonzero(times_ns != NO_TIME), np.arange(len(times_ns))
    if not len(frames):
        return (every * frame_ns + 0.5).astype(np.int64)
    origin = times_ns[frames[0]]
    known = times_ns[frames] - origin
    step = known[-1] / (frames[-1] - frames[0]) if len(frames) > 1 else frame_ns
    guesses = np.interp(every, frames, known) + (every - every.clip(frames[0], frames[-1])) * step
    guesses_ns = origin + np.rint(guesses.clip(-4e18, 4e18)).astype(np.int64)
    return np.where(times_ns == NO_TIME, guesses_ns, times_ns)
