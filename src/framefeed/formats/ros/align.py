"""One recording's cameras and numbers, on one options of ticks."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.decode import MAX_REORDER
from framefeed.errors import BadValueError
from framefeed.formats.ros.clocks import clock_resets, latest_at, latest_by_pass, nearest_first, passed_twice
from framefeed.formats.ros.features import FieldPath, TextPath
from framefeed.formats.ros.gops import Fault
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.scan_cache import Record, load_record, save_record
from framefeed.formats.ros.stream import TopicStream
from framefeed.formats.ros.ticks import STAGGER_NS, TickOptions, clock_times, ticks_over

# So many messages in a row may come late without the clock having been reset. B-frames make it more.
_LATE_MESSAGES = 2
_CORRECT_PATH = "Correct the path in features= or task=, or leave the recording out."


class Gap(NamedTuple):
    """A stretch of a recording that gives no samples. Both times lie on the dataset's clock."""

    recording: str
    topic: str
    start_ns: int
    end_ns: int
    cause: str


@dataclass(frozen=True)
class Alignment:
    """The ticks at which every topic has a usable message. All arrays have one row for each."""

    times_ns: IntArray
    starts: IntArray
    """The rows that do not follow the one before by one tick."""
    frame_ids: dict[str, IntArray]
    values: dict[FieldPath, NDArray[Any]]
    """float32 vectors, or for the task's path its place in `sentences`."""
    sentences: list[str]
    gaps: list[Gap]
    silent_topic: str = ""
    """If there are no rows because a `Latest` topic has no message by the last tick, that topic."""


def align(
    recording: Recording, streams: Mapping[str, TopicStream], paths: list[FieldPath], options: TickOptions
) -> Alignment:
    """`streams` is by topic, and none has been used yet.

    The result is stored between runs, with all that the streams and paths found out on the way. Its key holds
    all that it follows from, so a stored one is the same as a fresh one, down to the warnings.
    """
    asked = [(type(path).__name__, path.topic, path.text, path.is_latest, path.state()) for path in paths]
    key = (files := recording.key) and json.dumps([files, options, list(streams), asked])
    if record := load_record("alignment", key):
        alignment = _restored(record, recording, streams, paths)
    else:
        alignment = _fresh_alignment(recording, streams, paths, options)
        # What made a message unreadable may be this machine's memory or libraries, and may pass.
        if not any(stream.has_unreadable for stream in streams.values()):
            save_record("alignment", key, *_record(alignment, streams, paths), recording.name)
    for file in recording.files:
        file.store_index()
    return alignment


def _record(alignment: Alignment, streams: Mapping[str, TopicStream], paths: list[FieldPath]) -> Record:
    state = [stream.state() for stream in streams.values()]
    header = {
        "streams": [(each.header, len(each.arrays)) for each in state],
        "paths": [path.state() for path in paths],
        "gaps": [gap[1:] for gap in alignment.gaps],
        "sentences": alignment.sentences,
        "awaited": alignment.silent_topic,
    }
    arrays = [alignment.times_ns, alignment.starts, *(array for each in state for array in each.arrays)]
    if len(alignment.times_ns):
        arrays += [
            *(alignment.frame_ids[topic] for topic in streams),
            *(alignment.values[path] for path in paths),
        ]
    return Record(header, arrays)


def _restored(
    record: Record, recording: Recording, streams: Mapping[str, TopicStream], paths: list[FieldPath]
) -> Alignment:
    header, arrays = record.header, iter(record.arrays)
    times_ns, starts = islice(arrays, 2)
    for stream, (facts, count) in zip(streams.values(), header["streams"]):
        stream.restore(Record(facts, list(islice(arrays, count))))
    for path, state in zip(paths, header["paths"]):
        path.restore(state)
    gaps = [Gap(recording.name, *gap) for gap in header["gaps"]]
    frame_ids, values = dict(zip(streams, arrays)), dict(zip(paths, arrays))
    return Alignment(times_ns, starts, frame_ids, values, header["sentences"], gaps, header["awaited"])


def _fresh_alignment(
    recording: Recording, streams: Mapping[str, TopicStream], paths: list[FieldPath], options: TickOptions
) -> Alignment:
    """The ticks fall in step with the first topic that is not taken as `Latest`."""
    periodic = dict.fromkeys([*streams, *(path.topic for path in paths if not path.is_latest)])
    held = dict.fromkeys(path.topic for path in paths if path.is_latest)
    times = clock_times(recording, periodic, [topic for topic in held if topic in recording.topics], options)
    periodic_times = {topic: times[topic] for topic in periodic}
    held_times = {topic: times.get(topic, np.empty(0, np.int64)) for topic in held}
    videos = {topic: stream for topic, stream in streams.items() if stream.is_video(range(len(stream)))}
    for stream in videos.values():
        stream.starts(np.zeros(1, np.int64))
    # Most topics have a picture in each message. Where one turns out not to, ticks take only those that do.
    alignment = None
    while alignment is None:
        frames = {topic: _frames(stream) for topic, stream in videos.items() if stream.has_non_frames}
        alignment = _align(recording, streams, videos, paths, options, periodic_times, held_times, frames)
    return alignment


def _frames(stream: TopicStream) -> IntArray:
    """The messages in which a picture begins, or else all."""
    numbers = np.arange(len(stream))
    frames: IntArray = numbers[np.array(stream.starts(numbers)) != Fault.NO_PICTURE]
    return frames if len(frames) else numbers


def _align(
    recording: Recording,
    streams: Mapping[str, TopicStream],
    videos: Mapping[str, TopicStream],
    paths: list[FieldPath],
    options: TickOptions,
    all_times: dict[str, IntArray],
    held_times: dict[str, IntArray],
    frames: dict[str, IntArray],
) -> Alignment | None:
    """`frames` has the messages to choose from, where not all. None if it proves to lack a topic."""
    times = {topic: each[frames[topic]] if topic in frames else each for topic, each in all_times.items()}
    ticks = ticks_over(recording.name, times, options)
    for topic, times_ns in held_times.items():
        if not len(times_ns) or not len(ticks := ticks[ticks >= times_ns.min()]):
            return _without_samples(topic)
    gaps = _end_gaps(recording.name, times)
    picked, latest, usable = {}, {}, np.ones(len(ticks), bool)

    def leave_out(topic: str, bad: NDArray[np.bool_], cause: Callable[[int], str]) -> None:
        usable[bad] = False
        for first, stop in np.flatnonzero(np.diff(bad, prepend=False, append=False)).reshape(-1, 2).tolist():
            gaps.append(Gap(recording.name, topic, int(ticks[first]), int(ticks[stop - 1]), cause(first)))

    def resets(topic: str, times_ns: IntArray) -> IntArray:
        return clock_resets(times_ns, MAX_REORDER if topic in videos else _LATE_MESSAGES)

    reset = (
        f"the {options.clock} clock goes back and passes these times twice (try {options.other_clock}, or "
        "split the recording where it goes back)"
    )
    for topic, times_ns in times.items():
        nearest = nearest_first(times_ns, ticks)
        picked[topic] = frames[topic][nearest] if topic in frames else nearest
        far = np.abs(times_ns[nearest] - ticks) > round(options.tolerance_s * 1e9)
        leave_out(topic, far, lambda _: f"no message lies within tolerance_s={options.tolerance_s:g}")
        leave_out(topic, passed_twice(times_ns, ticks, resets(topic, times_ns)), lambda _: reset)
    first = next(iter(times))
    reference = _Reference(first, all_times[first], resets(first, all_times[first]), picked[first])
    for topic, times_ns in held_times.items():
        latest[topic] = numbers = _latest(recording, topic, times_ns, ticks, reference)
        if numbers.max() < 0:
            return _without_samples(topic)
        usable &= numbers >= 0
        is_stale = recording.losses_before(topic)[numbers] < recording.losses_before(first)[reference.picked]
        leave_out(topic, is_stale & usable, lambda _: "its last message may be lost with the end of a file")

    # One pass over the chunks gives the numbers, and finds the keyframes for all epochs to come.
    picks = {path: (latest if path.is_latest else picked)[path.topic] for path in paths}
    wanted = {}
    for topic, stream in videos.items():
        # Only the next message tells that a picture is decoded ahead of its turn.
        numbers = picked[topic][usable]
        wanted[topic] = np.union1d(numbers, (numbers + 1).clip(max=len(stream) - 1))
    for path, numbers in picks.items():
        wanted[path.topic] = np.union1d(wanted.get(path.topic, numbers[:0]), numbers[usable])
    rows, sentences = _read(recording, streams, paths, wanted)
    if any(stream.has_non_frames and topic not in frames for topic, stream in videos.items()):
        return None
    for topic, stream in videos.items():
        _check_display_order(stream, all_times[topic], options)
    near = usable.copy()
    for topic, stream in streams.items():
        starts = np.zeros(len(ticks), np.int64)
        starts[near] = stream.starts(picked[topic][near])
        leave_out(topic, starts < 0, partial(_undecodable, stream, picked[topic], starts))

    kept = np.flatnonzero(usable)
    return Alignment(
        ticks[kept],
        np.flatnonzero(np.diff(kept, prepend=-2) > 1),
        {topic: picked[topic][kept] for topic in streams},
        {path: values[wanted[path.topic].searchsorted(picks[path][kept])] for path, values in rows.items()},
        sentences,
        sorted(gaps, key=attrgetter("start_ns")),
    )


def _without_samples(topic: str) -> Alignment:
    return Alignment(np.empty(0, np.int64), np.empty(0, np.int64), {}, {}, [], [], topic)


class _Reference(NamedTuple):
    """The topic that the ticks are in step with."""

    topic: str
    times_ns: IntArray
    resets: IntArray
    picked: IntArray


def _latest(
    recording: Recording, topic: str, times_ns: IntArray, ticks: IntArray, reference: _Reference
) -> IntArray:
    """A topic that seldom speaks cannot show a reset of the clock. Its neighbours in the file do."""
    if not len(reference.resets):
        return latest_at(times_ns, ticks)
    own, theirs = (recording.messages(each).positions for each in (topic, reference.topic))
    before, after = (theirs.searchsorted(own) + np.array([[-1], [0]])).clip(0, len(theirs) - 1)
    is_before = np.abs(reference.times_ns[before] - times_ns) < np.abs(reference.times_ns[after] - times_ns)
    passes = reference.resets.searchsorted(np.where(is_before, before, after), "right")
    return latest_by_pass(times_ns, passes, ticks, reference.resets.searchsorted(reference.picked, "right"))


def _read(
    recording: Recording,
    streams: Mapping[str, TopicStream],
    paths: list[FieldPath],
    wanted: dict[str, IntArray],
) -> tuple[dict[FieldPath, NDArray[Any]], list[str]]:
    """Each path's values in its topic's `wanted` messages, and the sentences that the task's stand for."""
    rows: dict[FieldPath, list[NDArray[Any]]] = {path: [] for path in paths}
    sentences: dict[str, int] = {}
    for topic, numbers in recording.scan(wanted):
        if topic in streams:
            streams[topic].starts(numbers)
        if mine := [path for path in paths if path.topic == topic]:
            found = recording.extract(topic, numbers, partial(_values, mine), _CORRECT_PATH)
            for path, values in zip(mine, zip(*found)):
                if isinstance(path, TextPath):
                    rows[path].append(
                        np.array([sentences.setdefault(each, len(sentences)) for each in values])
                    )
                else:
                    with np.errstate(over="ignore"):
                        rows[path].append(np.array(values, np.float32))

    return {path: np.concatenate(parts) for path, parts in rows.items() if parts}, list(sentences)


def _values(paths: list[FieldPath], message: Any) -> list[Any]:
    return [path.values(message) for path in paths]


def _check_display_order(stream: TopicStream, times_ns: IntArray, options: TickOptions) -> None:
    for before, number in stream.shown_early():
        if times_ns[number] >= times_ns[before]:
            raise BadValueError(
                f"{stream.name} has B-frames, and its {options.clock} times are in decode order: frame "
                f"{number} is shown before frame {before}, but its time is no earlier. Pictures would be "
                "matched with the wrong moments.",
                kind="bad_times",
                file=stream.file,
                remedy=f"Try {options.other_clock}, or record without B-frames.",
            )


def _undecodable(stream: TopicStream, frame_ids: IntArray, faults: IntArray, tick: int) -> str:
    return f"frame {frame_ids[tick]} cannot be decoded: {stream.why(int(frame_ids[tick]), int(faults[tick]))}"


def _end_gaps(name: str, times: dict[str, IntArray]) -> list[Gap]:
    spans = {topic: (int(times_ns.min()), int(times_ns.max())) for topic, times_ns in times.items()}
    begin, end = min(span[0] for span in spans.values()), max(span[1] for span in spans.values())
    gaps = []
    for topic, (first, last) in spans.items():
        if first - begin > STAGGER_NS:
            gaps.append(Gap(name, topic, begin, first, "it starts after the other topics"))
        if end - last > STAGGER_NS:
            gaps.append(Gap(name, topic, last, end, "it stops before the other topics"))
    return gaps
