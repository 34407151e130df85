"""One recording's cameras and numbers, on one grid of ticks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.index import MAX_PACKETS
from framefeed.errors import BadValueError
from framefeed.recording.container import Container
from framefeed.recording.features import FieldPath
from framefeed.recording.messages import MessageError, capture_time_ns
from framefeed.recording.sampling import nearest_first
from framefeed.recording.stream import TopicStream

T = TypeVar("T")

# Topics never start and stop together. One that is later or earlier than this has a gap there.
_STAGGER_NS = 10**9


class Gap(NamedTuple):
    """A stretch of a recording that gives no samples. Both times lie on the dataset's clock."""

    recording: str
    topic: str
    start_ns: int
    end_ns: int
    cause: str


class Grid(NamedTuple):
    fps: float
    clock: str
    tolerance_s: float


@dataclass(frozen=True)
class Aligned:
    """The ticks at which every topic has a usable message. All arrays have one row for each."""

    times_ns: IntArray
    starts: IntArray
    """The rows that do not follow the one before by one tick."""
    frame_ids: dict[str, IntArray]
    values: dict[FieldPath, NDArray[np.float32]]
    gaps: list[Gap]


def align(
    container: Container, streams: Mapping[str, TopicStream], paths: list[FieldPath], grid: Grid
) -> Aligned:
    """`streams` is by topic. The ticks fall in step with the first topic."""
    times = _clock_times(container, list(dict.fromkeys([*streams, *(path.topic for path in paths)])), grid)
    ticks = _ticks(container.name, times, grid)
    gaps = _end_gaps(container.name, times)
    picked, usable = {}, np.ones(len(ticks), bool)

    def leave_out(topic: str, bad: NDArray[np.bool_], cause: Callable[[int], str]) -> None:
        usable[bad] = False
        for first, stop in np.flatnonzero(np.diff(bad, prepend=False, append=False)).reshape(-1, 2).tolist():
            gaps.append(Gap(container.name, topic, int(ticks[first]), int(ticks[stop - 1]), cause(first)))

    for topic, times_ns in times.items():
        order = np.argsort(times_ns, kind="stable")
        picked[topic] = order[nearest_first(times_ns[order], ticks)]
        far = np.abs(times_ns[picked[topic]] - ticks) > round(grid.tolerance_s * 1e9)
        leave_out(topic, far, lambda _: f"no message lies within tolerance_s={grid.tolerance_s:g}")

    # One pass over the chunks gives the numbers, and finds the keyframes for all epochs to come.
    wanted = {topic: np.unique(numbers[usable]) for topic, numbers in picked.items()}
    rows: dict[FieldPath, list[NDArray[np.float32]]] = {path: [] for path in paths}

    def read(topic: str, numbers: IntArray) -> None:
        if topic in streams:
            streams[topic].starts(numbers)
        if mine := [path for path in paths if path.topic == topic]:
            found = _each(container, topic, numbers, lambda message: [path.values(message) for path in mine])
            with np.errstate(over="ignore"):
                for path, values in zip(mine, zip(*found)):
                    rows[path].append(np.array(values, np.float32))

    needs_reading = {path.topic for path in paths} | {
        topic for topic, stream in streams.items() if len(wanted[topic]) and stream.is_video(wanted[topic][0])
    }
    _visit(container, {topic: wanted[topic] for topic in wanted if topic in needs_reading}, read)
    near = usable.copy()
    for topic, stream in streams.items():
        starts = np.zeros(len(ticks), np.int64)
        starts[near] = stream.starts(picked[topic][near])
        leave_out(topic, starts < 0, partial(_undecodable, stream, picked[topic], starts))

    kept = np.flatnonzero(usable)
    return Aligned(
        ticks[kept],
        np.flatnonzero(np.diff(kept, prepend=-2) > 1),
        {topic: picked[topic][kept] for topic in streams},
        {
            path: np.concatenate(parts)[wanted[path.topic].searchsorted(picked[path.topic][kept])]
            for path, parts in rows.items()
            if parts
        },
        sorted(gaps, key=lambda gap: gap.start_ns),
    )


def _undecodable(stream: TopicStream, frame_ids: IntArray, faults: IntArray, tick: int) -> str:
    return (
        f"frame {frame_ids[tick]} cannot be decoded: {stream.cause(int(frame_ids[tick]), int(faults[tick]))}"
    )


def _clock_times(container: Container, topics: list[str], grid: Grid) -> dict[str, IntArray]:
    times = {topic: container.places(topic).times_ns for topic in topics}
    for topic, times_ns in times.items():
        if not len(times_ns):
            raise BadValueError(f"{container.name}: {topic!r} has no messages. Leave the recording out.")
    if grid.clock == "log":
        return times
    stamps = {topic: np.empty_like(times_ns) for topic, times_ns in times.items()}

    def read(topic: str, numbers: IntArray) -> None:
        stamps[topic][numbers] = _each(container, topic, numbers, capture_time_ns, ' Try clock="log".')

    _visit(container, {topic: np.arange(len(times_ns)) for topic, times_ns in times.items()}, read)
    return stamps


def _ticks(name: str, times: dict[str, IntArray], grid: Grid) -> IntArray:
    period_ns = 1e9 / grid.fps
    slack_ns = int(min(grid.tolerance_s * 1e9, period_ns / 2))
    begin = max(int(times_ns.min()) for times_ns in times.values()) - slack_ns
    end = min(min(int(times_ns.max()) for times_ns in times.values()) + slack_ns, (1 << 63) - 1)
    leader = next(iter(times.values()))
    inside = leader[(leader >= begin) & (leader <= end)]
    count = int((end - int(inside.min())) / period_ns) + 1 if len(inside) else 0
    if 0 < count <= MAX_PACKETS:
        since_ns = np.rint(np.arange(count) * period_ns).astype(np.int64)
        # A last tick that only the slack lets in must not repeat the first topic's last message.
        ticks: IntArray = int(inside.min()) + since_ns
        return ticks[ticks - int(leader.max()) < max(1, min(slack_ns, period_ns / 4))]
    spans = "; ".join(
        f"{topic!r} from {t.min() / 1e9:.3f} to {t.max() / 1e9:.3f} s" for topic, t in times.items()
    )
    cause = f"make {count} ticks, past the limit of {MAX_PACKETS}" if count else "share no stretch of time"
    other = "capture" if grid.clock == "log" else "log"
    raise BadValueError(
        f"{name}: on the {grid.clock} clock its topics {cause}: {spans}. "
        f'Try clock="{other}", or leave the recording out.'
    )


def _end_gaps(name: str, times: dict[str, IntArray]) -> list[Gap]:
    spans = {topic: (int(times_ns.min()), int(times_ns.max())) for topic, times_ns in times.items()}
    begin, end = min(span[0] for span in spans.values()), max(span[1] for span in spans.values())
    gaps = []
    for topic, (first, last) in spans.items():
        if first - begin > _STAGGER_NS:
            gaps.append(Gap(name, topic, begin, first, "it starts after the other topics"))
        if end - last > _STAGGER_NS:
            gaps.append(Gap(name, topic, last, end, "it stops before the other topics"))
    return gaps


def _visit(container: Container, wanted: dict[str, IntArray], read: Callable[[str, IntArray], None]) -> None:
    """Call `read` for each topic's sorted message numbers, chunk by chunk, so that each chunk loads once."""
    chunks = {topic: container.places(topic).chunks[numbers] for topic, numbers in wanted.items()}
    for chunk in container.read_ahead(
        sorted({c for each in chunks.values() for c in np.unique(each).tolist()})
    ):
        for topic, numbers in wanted.items():
            first, stop = chunks[topic].searchsorted(np.array([chunk, chunk + 1], np.int32))
            if first < stop:
                read(topic, numbers[first:stop])


def _each(
    container: Container, topic: str, numbers: IntArray, pick: Callable[[Any], T], hint: str = ""
) -> list[T]:
    found = []
    for number in numbers.tolist():
        try:
            found.append(pick(container.message(topic, number)[1]))
        except MessageError as error:
            raise BadValueError(
                f"{container.name}, topic {topic!r}, message {number}: {error}."
                + (hint or " Correct features=, or leave the recording out.")
            ) from None
    return found
