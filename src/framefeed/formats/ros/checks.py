"""A lone recording as the commands see it, and the checks of its topics."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.formats.ros.container import Container
from framefeed.formats.ros.episode import Episode, FrameSequence
from framefeed.formats.ros.gops import Fault
from framefeed.formats.ros.messages import MessageError, UnsupportedError
from framefeed.formats.ros.stream import TopicStream
from framefeed.inspection.inspector import ReadOptions, StreamInspector
from framefeed.inspection.report import Checker, number_ranges
from framefeed.inspection.streams import FRAMES_AT_ONCE, check_stream, decoded_sizes
from framefeed.inspection.tracks import EpisodeTracks, Pictures, Track, as_picture
from framefeed.storage.source import Location

_LOST = "lost_frames", "Leave them out."


class RecordingInspector(StreamInspector):
    """A file of any container, or a folder of splits."""

    kind = noun = "recording"

    def __init__(self, location: Location, options: ReadOptions, is_file: bool) -> None:
        self._episode = Episode(location, **options.common)
        self._recording = self._episode._recording
        super().__init__(self._recording.name, self._episode.cameras, options)

    def facts(self) -> dict[str, Any]:
        cameras, topics = self._episode.cameras, self._episode.topics
        return {"other_topics": {topic: name for topic, name in topics.items() if topic not in cameras}}

    def stream(self, camera: str) -> TopicStream:
        return self._episode._stream(camera)

    def episode(self, number: int | None) -> EpisodeTracks:
        self.refuse("--episode", number)
        tracks = list(map(self._track, self.cameras))
        return EpisodeTracks(tracks, start_ns=min(int(track.times_ns.min()) for track in tracks))

    def _track(self, camera: str) -> Track:
        stream = self.stream(camera)
        return Track(
            camera,
            stream.times_ns,
            lambda indices: _pictures(self._episode.frames_at_indices(camera, indices)),
            lambda fps: _pictures(self._episode.frames(camera, fps)),
            lambda index: bool(stream.decodable(np.array([index]))[0]),
        )

    def check(self, checker: Checker) -> list[int]:
        if not checker.warned:  # If the reader has warned, it has said what became of the summary.
            self._check_summaries(checker)
        self._check_other_topics(checker)
        return super().check(checker)

    def _check_summaries(self, checker: Checker) -> None:
        for file in self._recording.files:
            if file.index.is_scanned:
                cause = (
                    f"{file.name} has no summary that indexes all its messages, so it is read from end to "
                    "end when it is first opened."
                )
                error = BadValueError(cause, kind="no_summary", remedy=f"Rewrite it with `{file.REPAIR}`.")
                checker.add(error, stops_training=False)

    def _check_other_topics(self, checker: Checker) -> None:
        """Read the indexes and the chunks of the topics that are no cameras, such as joint states."""
        topics_of_chunk: dict[tuple[Container, int], list[str]] = {}
        for file in self._recording.files:
            in_file = defaultdict(list)
            for topic in sorted(file.topics.keys() - self._episode.cameras):
                try:
                    for chunk in np.unique(file.messages(topic).chunks).tolist():
                        in_file[chunk].append(topic)
                except FramefeedError as error:
                    checker.add(error)
            topics_of_chunk |= {(file, chunk): in_file[chunk] for chunk in sorted(in_file)}
        with checker.progress("Other topics", len(topics_of_chunk)) as advance:
            for (file, chunk), topics in topics_of_chunk.items():
                try:
                    file.chunk(chunk)
                except MessageError as damage:
                    cause = f"{file.name} has lost messages of {', '.join(topics)}: {damage}."
                    remedy = "Restore the file from a sound copy, or leave this part of it out."
                    checker.add(BadValueError(cause, kind="damaged", remedy=remedy))
                advance(1)

    def check_camera(self, checker: Checker, camera: str) -> None:
        check_messages = partial(self._check_messages, checker, camera)
        check_stream(checker, self.engine, camera, self.stream(camera), check_messages)

    def _check_messages(self, checker: Checker, camera: str) -> IntArray:
        """Check a camera's headers and its first picture, and give the frames not worth decoding."""
        stream, found = self.stream(camera), list[int]()
        with checker.progress(camera, len(stream)) as advance:
            for first in range(0, len(stream), FRAMES_AT_ONCE):
                found += stream.starts(np.arange(first, min(first + FRAMES_AT_ONCE, len(stream))))
                advance(len(found) - first)
        starts = np.array(found, np.int64)
        frame_ids = np.flatnonzero(starts != Fault.NO_PICTURE)
        if len(extras := np.flatnonzero(starts == Fault.NO_PICTURE)):
            cause = f"No picture begins in {counted(len(extras), 'message')}, from message {extras[0]} on."
            remedy = "RecordingDataset and Episode.frames pass over them. Do not ask for them by number."
            error = BadValueError(cause, kind="no_picture", remedy=remedy)
            checker.add(error, camera, stops_training=not len(frame_ids))
        for error in _lost_frames(stream, frame_ids, starts[frame_ids]):
            checker.add(error, camera)
        skipped = np.flatnonzero(starts < 0)
        if len(usable := np.flatnonzero(starts >= 0)[:1]):
            try:
                decoded_sizes(self.engine, stream, usable)
                stream.must_be_depth = stream.is_depth(int(usable[0]))
            except BadValueError as damage:
                checker.add(damage.within(f"In frame {usable[0]}", kind="damaged"), camera)
                skipped = np.union1d(skipped, np.flatnonzero(starts == starts[usable[0]]))
        return skipped


def _lost_frames(stream: TopicStream, frame_ids: IntArray, starts: IntArray) -> list[BadValueError]:
    """One fault for each reason why frames cannot be decoded."""
    lost = np.flatnonzero(starts < 0)
    by_cause: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for run in np.split(lost, np.flatnonzero(np.diff(lost) > 1) + 1) if len(lost) else []:
        why = stream.why(int(frame_ids[run[0]]), int(starts[run[0]]))
        advice = (why.kind, why.remedy) if isinstance(why, UnsupportedError) else _LOST
        by_cause[str(why), *advice] += frame_ids[run].tolist()
    return [
        BadValueError(f"Frames {number_ranges(frames)} cannot be decoded: {cause}.", kind=kind, remedy=remedy)
        for (cause, kind, remedy), frames in by_cause.items()
    ]


def _pictures(frames: FrameSequence) -> Pictures:
    for frame in frames:
        # A recording's depth is in millimetres if it is in integers, and in metres if not.
        data = frame.data * 1000 if frame.data.dtype.kind == "f" else frame.data
        yield frame.index, as_picture(data, is_depth=data.dtype != np.uint8)
