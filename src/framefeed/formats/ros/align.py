"""One recording's cameras and numbers, on one grid of ticks."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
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
from framefeed.formats.ros.features import CameraPath, FieldPath, TextPath
from framefeed.formats.ros.gops import Fault
from framefeed.formats.ros.messages import MessageError
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.scan_cache import Record, load_record, save_record
from framefeed.formats.ros.stream import TopicStream
from framefeed.formats.ros.ticks import STAGGER_NS, Series, TickOptions, read_series, ticks_over

# So many messages in a row may come late without the clock having been reset. B-frames make it more.
_LATE_MESSAGES = 2
# So many of a camera's first messages are read for their frame ids, even if nothing else needs their chunks.
_FIRST_MESSAGES = 8
_CORRECT_PATH = (
    "Correct the path in features= or task=, or leave the recording out. A name in brackets chooses one "
    'thing, as in "/joint_states.position[elbow]".'
)
# Raise this version when aligning the same files would give another result. Earlier ones lack what would
# tell whether their samples are sound: the names in messages, and the losses of `Latest`. Version 3 took
# ROS 2's bytes as signed.
_STORED_AS = "alignment-v4"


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
    """`streams` is by the cameras' paths, and none has been used yet.

    The result is stored between runs, with all that the streams and paths found out on the way. Its key holds
    all that it follows from, so a stored one is the same as a fresh one.
    """
    asked = [(type(path).__name__, path.topic, path.text, path.is_latest, path.state()) for path in paths]
    key = (files := recording.key) and json.dumps([files, options, list(streams), asked])
    if record := load_record(_STORED_AS, key):
        alignment = _restored(record, recording, streams, paths)
    else:
        alignment = _fresh_alignment(recording, streams, paths, options)
        # What made a message unreadable may be this machine's memory or libraries, and may pass.
        if not any(stream.has_unreadable for stream in streams.values()):
            save_record(_STORED_AS, key, *_record(alignment, streams, paths), recording.name)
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
        "silent_topic": alignment.silent_topic,
    }
    arrays = [alignment.times_ns, alignment.starts, *(array for each in state for array in each.arrays)]
    if len(alignment.times_ns):
        arrays += [alignment.frame_ids[topic] for topic in streams]
        arrays += [alignment.values[path] for path in paths]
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
    return Alignment(times_ns, starts, frame_ids, values, header["sentences"], gaps, header["silent_topic"])


def _fresh_alignment(
    recording: Recording, streams: Mapping[str, TopicStream], paths: list[FieldPath], options: TickOptions
) -> Alignment:
    cameras = {CameraPath(text, recording.topics, recording.name): stream for text, stream in streams.items()}
    series = read_series(recording, [*cameras, *paths], options)
    videos = {path.series: stream for path, stream in cameras.items() if stream.is_video(range(len(stream)))}
    for stream in videos.values():
        stream.starts(np.zeros(1, np.int64))
    # Most topics have a picture in each message. Where one turns out not to, ticks take only those that do.
    while True:
        split = {name for name, stream in videos.items() if stream.has_non_frames}
        pictures = {name: _pictures(series[name], videos[name]) for name in split}
        alignment = _Aligner(recording, cameras, videos, paths, options, series | pictures).run(split)
        if alignment:
            return alignment


def _pictures(series: Series, stream: TopicStream) -> Series:
    """The messages in which a picture begins, or else all."""
    has_picture = np.array(stream.starts(series.numbers)) != Fault.NO_PICTURE
    return series.only(has_picture) if has_picture.any() else series


class _Aligner:
    """One attempt at an alignment. The ticks fall in step with the first path that is no `Latest`."""

    def __init__(
        self,
        recording: Recording,
        cameras: Mapping[CameraPath, TopicStream],
        videos: Mapping[str, TopicStream],
        paths: list[FieldPath],
        options: TickOptions,
        series: dict[str, Series],
    ) -> None:
        self._recording, self._cameras, self._videos = recording, cameras, videos
        self._paths, self._options, self._series = paths, options, series
        self._periodic = {
            path.series: series[path.series] for path in [*cameras, *paths] if not path.is_latest
        }
        self._reference = next(iter(self._periodic))
        times = {name: each.times_ns for name, each in self._periodic.items()}
        self._ticks = ticks_over(recording.name, times, options)
        self._usable = np.ones(len(self._ticks), bool)
        self._gaps = _end_gaps(recording.name, list(self._periodic.values()))

    def run(self, split: set[str]) -> Alignment | None:
        """None if a video other than those that are `split` proves to have messages with no picture."""
        held = [path for path in self._paths if path.is_latest]
        for path in held:
            times_ns = self._series[path.series].times_ns
            if not len(times_ns) or not (is_after := self._ticks >= times_ns.min()).any():
                return _without_samples(path.series)
            self._ticks, self._usable = self._ticks[is_after], self._usable[is_after]
        nearest = {name: self._nearest(name) for name in self._periodic}
        picks = {path: nearest[path.series] for path in [*self._cameras, *self._paths] if not path.is_latest}
        for path in held:
            picks[path] = self._latest(path, nearest[self._reference])
            if picks[path].max() < 0:
                return _without_samples(path.series)
        numbers = {path: self._series[path.series].numbers[each] for path, each in picks.items()}

        # One pass over the chunks gives the values, and finds the keyframes for all epochs to come.
        wanted = {path: np.unique(each[self._usable]) for path, each in numbers.items()}
        followers = {path: self._followers(path, wanted[path]) for path in held}
        rows, sentences, losses = self._read(wanted, followers)
        for camera, stream in self._cameras.items():
            stream.camera_name = "" if camera.series in self._videos else camera.steady_frame_id()
        for path in numbers:
            path.check_names(self._recording.name)
        if any(stream.has_non_frames and name not in split for name, stream in self._videos.items()):
            return None
        for path in held:
            self._leave_out_losses(path, picks[path], losses[path])
        for name, stream in self._videos.items():
            _check_display_order(stream, self._series[name], self._options)
        near = self._usable.copy()
        for path, stream in self._cameras.items():
            starts = np.zeros(len(near), np.int64)
            starts[near] = stream.starts(numbers[path][near])
            self._leave_out(path.series, starts < 0, partial(_undecodable, stream, numbers[path], starts))
        ticks = np.flatnonzero(self._usable)
        return Alignment(
            self._ticks[ticks],
            np.flatnonzero(np.diff(ticks, prepend=-2) > 1),
            {path.text: numbers[path][ticks] for path in self._cameras},
            {path: values[wanted[path].searchsorted(numbers[path][ticks])] for path, values in rows.items()},
            sentences,
            sorted(self._gaps, key=attrgetter("start_ns")),
        )

    def _leave_out(self, name: str, bad: NDArray[np.bool_], cause: str | Callable[[int], str]) -> None:
        """Make a gap of each run of `bad` ticks. `cause` may be a function of its first tick."""
        self._usable[bad] = False
        for first, stop in np.flatnonzero(np.diff(bad, prepend=False, append=False)).reshape(-1, 2).tolist():
            begin_ns, end_ns = self._ticks[[first, stop - 1]].tolist()
            why = cause if isinstance(cause, str) else cause(first)
            self._gaps.append(Gap(self._recording.name, self._series[name].topic, begin_ns, end_ns, why))

    def _resets(self, name: str) -> IntArray:
        return clock_resets(
            self._series[name].times_ns, MAX_REORDER if name in self._videos else _LATE_MESSAGES
        )

    def _nearest(self, name: str) -> IntArray:
        """For each tick, the position in a series of its nearest message."""
        times_ns, ticks, options = self._series[name].times_ns, self._ticks, self._options
        picks = nearest_first(times_ns, ticks)
        is_far = np.abs(times_ns[picks] - ticks) > round(options.tolerance_s * 1e9)
        self._leave_out(name, is_far, f"no message lies within tolerance_s={options.tolerance_s:g}")
        cause = (
            f"the {options.clock} clock goes back and passes these times twice (try {options.other_clock}, "
            "or split the recording where it goes back)"
        )
        self._leave_out(name, passed_twice(times_ns, ticks, self._resets(name)), cause)
        return picks

    def _latest(self, path: FieldPath, nearest: IntArray) -> IntArray:
        """For each tick, the position of the last message at or before it, or -1."""
        recording, both = self._recording, (self._series[path.series], self._series[self._reference])
        own, reference = both
        if len(resets := self._resets(self._reference)):
            # A topic that seldom speaks cannot show a reset of the clock. Its neighbours in the file do.
            ours, theirs = (recording.messages(each.topic).positions[each.numbers] for each in both)
            around = (theirs.searchsorted(ours) + np.array([[-1], [0]])).clip(0, len(theirs) - 1)
            before_ns, after_ns = np.abs(reference.times_ns[around] - own.times_ns)
            passes = resets.searchsorted(np.where(before_ns < after_ns, *around), "right")
            picks = latest_by_pass(own.times_ns, passes, self._ticks, resets.searchsorted(nearest, "right"))
        else:
            picks = latest_at(own.times_ns, self._ticks)
        self._usable &= picks >= 0
        ours, theirs = (recording.losses_before(each.topic)[each.numbers] for each in both)
        cause = "its last message may be lost with the end of a file, or in a hole"
        self._leave_out(path.series, self._usable & (ours[picks] < theirs[nearest]), cause)
        # Nobody repeats a task or a constant when recording goes on, and it is still true.
        if not isinstance(path, TextPath) and len(own.numbers) > 1:
            positions, ends_ns = recording.pauses(reference.log_ns)
            is_stale = own.log_ns[picks] < np.append(0, ends_ns)[positions.searchsorted(nearest, "right")]
            cause = "the whole recorder paused after its last message, so a later one may be lost"
            self._leave_out(path.series, self._usable & is_stale, cause)
        return picks

    def _followers(self, path: FieldPath, taken: IntArray) -> IntArray:
        """The topic's messages after each of these, up to and with the next one of the path's series."""
        numbers = self._series[path.series].numbers
        later = np.arange(numbers[0] + 1, len(self._recording.messages(path.topic).times_ns))
        followers: IntArray = later[np.isin(numbers[numbers.searchsorted(later) - 1], taken)]
        return followers

    def _leave_out_losses(self, path: FieldPath, picks: IntArray, after_losses: list[int]) -> None:
        """A lost message came at some time after the one before it, so the ticks from then on are unsure."""
        own, log_ns = self._series[path.series], self._recording.messages(path.topic).times_ns
        sure_until_ns = np.full(len(own.numbers), np.iinfo(np.int64).max)
        for number in reversed(after_losses):
            at = own.numbers.searchsorted(number) - 1
            sure_until_ns[at] = own.times_ns[at] + log_ns[number - 1] - own.log_ns[at]
        cause = "its sequence numbers skip, so a message was lost"
        self._leave_out(path.series, self._usable & (self._ticks > sure_until_ns[picks]), cause)

    def _read(
        self, wanted: dict[FieldPath, IntArray], followers: dict[FieldPath, IntArray]
    ) -> tuple[dict[FieldPath, NDArray[Any]], list[str], dict[FieldPath, list[int]]]:
        """Each path's values in its `wanted` messages, the sentences, and the `followers` of losses."""
        recording, wanted = self._recording, wanted | self._camera_messages(wanted)
        by_topic: dict[str, IntArray] = {}
        for path, numbers in [*wanted.items(), *followers.items()]:
            by_topic[path.topic] = np.union1d(by_topic.get(path.topic, numbers), numbers)
        rows: dict[FieldPath, list[NDArray[Any]]] = {path: [] for path in self._paths}
        losses: dict[FieldPath, list[int]] = {path: [] for path in followers}
        sentences: dict[str, int] = {}
        groups = defaultdict(list)
        for path in self._paths:
            groups[path.topic, path.series, path.is_latest].append(path)
        for topic, numbers in recording.scan(by_topic):
            for camera, stream in self._cameras.items():
                if camera.topic == topic:
                    if camera.series in self._videos:
                        stream.starts(numbers)
                    for number in stream.by_frame_id(_among(wanted[camera], numbers)).tolist():
                        with suppress(MessageError):  # Damage is for whoever decodes the picture.
                            camera.values(recording.message(topic, number)[1])
            for paths in (paths for key, paths in groups.items() if key[0] == topic):
                mine = _among(wanted[paths[0]], numbers)
                found = recording.extract(topic, mine, partial(_values, paths), _CORRECT_PATH)
                for path, values in zip(paths, zip(*found)):
                    if isinstance(path, TextPath):
                        rows[path].append(np.array([sentences.setdefault(s, len(sentences)) for s in values]))
                    else:
                        with np.errstate(over="ignore"):
                            rows[path].append(np.array(values, np.float32))
            for path in (path for path in followers if path.topic == topic):
                losses[path] += filter(
                    partial(_follows_loss, recording, topic), _among(followers[path], numbers).tolist()
                )
        return {path: np.concatenate(parts) for path, parts in rows.items() if parts}, list(sentences), losses

    def _camera_messages(self, wanted: dict[FieldPath, IntArray]) -> dict[FieldPath, IntArray]:
        """Those to look at. Whole images need no index, so few chunks are read for their frame ids alone."""
        messages, found = self._recording.messages, dict[FieldPath, IntArray]()
        needed = (path for path in wanted if path not in self._cameras or path.series in self._videos)
        chunks = np.concatenate([[-1], *(messages(path.topic).chunks[wanted[path]] for path in needed)])
        for path, stream in self._cameras.items():
            numbers, every = wanted[path], self._series[path.series].numbers
            if path.series in self._videos:  # Only the next message tells that a picture is decoded early.
                numbers = np.union1d(numbers, (numbers + 1).clip(max=len(stream) - 1))
            else:
                numbers = np.union1d(
                    numbers[np.isin(messages(path.topic).chunks[numbers], chunks)], every[-1:]
                )
            found[path] = np.union1d(numbers, every[:_FIRST_MESSAGES])
        return found


def _among(numbers: IntArray, in_chunk: IntArray) -> IntArray:
    """Those of the sorted `numbers` that lie in a chunk."""
    return numbers[numbers.searchsorted(in_chunk[0]) : numbers.searchsorted(in_chunk[-1], "right")]


def _follows_loss(recording: Recording, topic: str, number: int) -> bool:
    """Publishers that take turns have a counter each, and these say nothing of one another."""
    if recording.channels_overlap(topic, number):
        return False
    return recording.lost_before(topic, number, is_sparse=True)


def _without_samples(topic: str) -> Alignment:
    return Alignment(np.empty(0, np.int64), np.empty(0, np.int64), {}, {}, [], [], topic)


def _values(paths: list[FieldPath], message: Any) -> list[Any]:
    return [path.values(message) for path in paths]


def _check_display_order(stream: TopicStream, series: Series, options: TickOptions) -> None:
    times_ns = np.full(len(stream), -1)
    times_ns[series.numbers] = series.times_ns
    for before, number in stream.shown_early():
        if times_ns[number] >= times_ns[before] >= 0:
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


def _end_gaps(name: str, series: list[Series]) -> list[Gap]:
    spans = [(each.topic, int(each.times_ns.min()), int(each.times_ns.max())) for each in series]
    begin, end = min(span[1] for span in spans), max(span[2] for span in spans)
    gaps = []
    for topic, first, last in spans:
        if first - begin > STAGGER_NS:
            gaps.append(Gap(name, topic, begin, first, "it starts after the other topics"))
        if end - last > STAGGER_NS:
            gaps.append(Gap(name, topic, last, end, "it stops before the other topics"))
    return gaps
