"""One recording's cameras and numbers, on one grid of ticks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.decode import MAX_REORDER
from framefeed.engine.index import MAX_PACKETS
from framefeed.errors import BadValueError
from framefeed.recording.chain import Fault
from framefeed.recording.clocks import passed_twice
from framefeed.recording.container import Container
from framefeed.recording.features import FieldPath
from framefeed.recording.messages import MessageError, capture_time_ns
from framefeed.recording.sampling import nearest_first
from framefeed.recording.stream import TopicStream

T = TypeVar("T")

# Topics never start and stop together. One that is later or earlier than this has a gap there.
_STAGGER_NS = 10**9
# So many messages in a row may come late without the clock having been reset. B-frames make it more.
_LATE_MESSAGES = 2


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

    @property
    def other_clock(self) -> str:
        return f'clock="{"capture" if self.clock == "log" else "log"}"'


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
    videos = {topic: stream for topic, stream in streams.items() if stream.is_video(range(len(stream)))}
    for stream in videos.values():
        stream.starts(np.zeros(1, np.int64))
    # Most topics have a picture in each message. Where one turns out not to, ticks take only those that do.
    aligned = None
    while aligned is None:
        frames = {topic: _frames(stream) for topic, stream in videos.items() if stream.has_extras}
        aligned = _align(container, streams, videos, paths, grid, times, frames)
    return aligned


def _frames(stream: TopicStream) -> IntArray:
    """The messages in which a picture begins, or else all."""
    numbers = np.arange(len(stream))
    frames: IntArray = numbers[np.array(stream.starts(numbers)) != Fault.NO_PICTURE]
    return frames if len(frames) else numbers


def _align(
    container: Container,
    streams: Mapping[str, TopicStream],
    videos: Mapping[str, TopicStream],
    paths: list[FieldPath],
    grid: Grid,
    all_times: dict[str, IntArray],
    frames: dict[str, IntArray],
) -> Aligned | None:
    """`frames` has the messages to choose from, where not all. None if it proves to lack a topic."""
    times = {topic: each[frames[topic]] if topic in frames else each for topic, each in all_times.items()}
    ticks = _ticks(container.name, times, grid)
    gaps = _end_gaps(container.name, times)
    picked, usable = {}, np.ones(len(ticks), bool)

    def leave_out(topic: str, bad: NDArray[np.bool_], cause: Callable[[int], str]) -> None:
        usable[bad] = False
        for first, stop in np.flatnonzero(np.diff(bad, prepend=False, append=False)).reshape(-1, 2).tolist():
            gaps.append(Gap(container.name, topic, int(ticks[first]), int(ticks[stop - 1]), cause(first)))

    reset = (
        f"the {grid.clock} clock goes back and passes these times twice (try {grid.other_clock}, or split "
        "the recording where it goes back)"
    )
    for topic, times_ns in times.items():
        nearest = nearest_first(times_ns, ticks)
        picked[topic] = frames[topic][nearest] if topic in frames else nearest
        far = np.abs(times_ns[nearest] - ticks) > round(grid.tolerance_s * 1e9)
        leave_out(topic, far, lambda _: f"no message lies within tolerance_s={grid.tolerance_s:g}")
        leave_out(
            topic,
            passed_twice(times_ns, ticks, MAX_REORDER if topic in videos else _LATE_MESSAGES),
            lambda _: reset,
        )

    # One pass over the chunks gives the numbers, and finds the keyframes for all epochs to come.
    wanted = {topic: np.unique(numbers[usable]) for topic, numbers in picked.items()}
    for topic, stream in videos.items():
        # Only the next message tells that a picture is decoded ahead of its turn.
        wanted[topic] = np.union1d(wanted[topic], (wanted[topic] + 1).clip(max=len(stream) - 1))
    rows: dict[FieldPath, list[NDArray[np.float32]]] = {path: [] for path in paths}

    def read(topic: str, numbers: IntArray) -> None:
        if topic in streams:
            streams[topic].starts(numbers)
        if mine := [path for path in paths if path.topic == topic]:
            found = _each(container, topic, numbers, lambda message: [path.values(message) for path in mine])
            with np.errstate(over="ignore"):
                for path, values in zip(mine, zip(*found)):
                    rows[path].append(np.array(values, np.float32))

    needs_reading = {*videos, *(path.topic for path in paths)}
    _visit(container, {topic: wanted[topic] for topic in wanted if topic in needs_reading}, read)
    if any(stream.has_extras and topic not in frames for topic, stream in videos.items()):
        return None
    for topic, stream in videos.items():
        _check_display_order(stream, all_times[topic], grid)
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


def _check_display_order(stream: TopicStream, times_ns: IntArray, grid: Grid) -> None:
    for before, number in stream.shown_early():
        if times_ns[number] >= times_ns[before]:
            raise BadValueError(
                f"{stream.name} has B-frames, and its {grid.clock} times are in decode order: frame "
                f"{number} is shown before frame {before}, but its time is no earlier. Pictures would be "
                "matched with the wrong moments.",
                kind="bad_times",
                file=stream.file,
                remedy=f"Try {grid.other_clock}, or record without B-frames.",
            )


def _undecodable(stream: TopicStream, frame_ids: IntArray, faults: IntArray, tick: int) -> str:
    return f"frame {frame_ids[tick]} cannot be decoded: {stream.why(int(frame_ids[tick]), int(faults[tick]))}"


def _clock_times(container: Container, topics: list[str], grid: Grid) -> dict[str, IntArray]:
    times = {topic: container.places(topic).times_ns for topic in topics}
    for topic, times_ns in times.items():
        if not len(times_ns):
            message, remedy = f"{container.name}: {topic!r} has no messages.", "Leave the recording out."
            raise BadValueError(message, kind="missing_topic", file=container.name, remedy=remedy)
    if grid.clock == "capture":
        times = _capture_times(container, times)
    for topic, times_ns in times.items():
        if len(times_ns) > 1 and times_ns.min() == times_ns.max():
            raise BadValueError(
                f"{container.name}: all {len(times_ns)} messages of {topic!r} have the same {grid.clock} "
                f"time, {times_ns[0]} ns.",
                kind="bad_times",
                file=container.name,
                remedy=f"Try {grid.other_clock}, or leave the recording out.",
            )
    return times


def _capture_times(container: Container, times: dict[str, IntArray]) -> dict[str, IntArray]:
    stamps = {topic: np.empty_like(times_ns) for topic, times_ns in times.items()}

    def read(topic: str, numbers: IntArray) -> None:
        stamps[topic][numbers] = _each(container, topic, numbers, capture_time_ns, 'Try clock="log".')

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
    raise BadValueError(
        f"{name}: on the {grid.clock} clock its topics {cause}: {spans}.",
        kind="bad_times",
        file=name,
        remedy=f"Try {grid.other_clock}, or leave the recording out.",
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
                f"{container.name}, topic {topic!r}, message {number}: {error}.",
                kind=error.kind,
                file=container.name,
                remedy=hint or "Correct features=, or leave the recording out.",
            ) from None
    return found
