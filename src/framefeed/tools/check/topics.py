"""The faults that only a recording's camera can have."""

from collections import defaultdict

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, counted
from framefeed.formats.ros.chain import Fault
from framefeed.formats.ros.messages import UnsupportedError
from framefeed.formats.ros.stream import TopicStream
from framefeed.tools.check.faults import Faults
from framefeed.tools.probe import decoded_sizes
from framefeed.tools.progress import Progress
from framefeed.tools.words import spans

_FRAMES_AT_ONCE = 512


def check_topic(
    engine: Engine, stream: TopicStream, camera: str, faults: Faults, progress: Progress
) -> IntArray:
    """By its messages' headers and its first picture. Gives the frames that are not worth decoding."""
    found: list[int] = []
    with progress(camera, len(stream)) as advance:
        for first in range(0, len(stream), _FRAMES_AT_ONCE):
            found += stream.starts(np.arange(first, min(first + _FRAMES_AT_ONCE, len(stream))))
            advance(len(found) - first)
    starts = np.array(found, np.int64)
    frame_ids = np.flatnonzero(starts != Fault.NO_PICTURE)
    if len(extras := np.flatnonzero(starts == Fault.NO_PICTURE)):
        cause = f"No picture begins in {counted(len(extras), 'message')}, from message {extras[0]} on."
        remedy = "RecordingDataset and Episode.frames pass over them. Do not ask for them by number."
        error = BadValueError(cause, kind="no_picture", remedy=remedy)
        faults.add(error, camera, stops_training=not len(frame_ids))
    _report_lost(stream, frame_ids, starts[frame_ids], camera, faults)
    skipped = np.flatnonzero(starts < 0)
    if len(usable := np.flatnonzero(starts >= 0)[:1]):
        try:
            decoded_sizes(engine, stream, usable)
            stream.must_be_depth = stream.is_depth(int(usable[0]))
        except BadValueError as error:
            faults.add(error.within(f"In frame {usable[0]}", kind="damaged"), camera)
            skipped = np.union1d(skipped, np.flatnonzero(starts == starts[usable[0]]))
    return skipped


def _report_lost(
    stream: TopicStream, frame_ids: IntArray, starts: IntArray, camera: str, faults: Faults
) -> None:
    lost = np.flatnonzero(starts < 0)
    by_cause: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for run in np.split(lost, np.flatnonzero(np.diff(lost) > 1) + 1) if len(lost) else []:
        why = stream.why(int(frame_ids[run[0]]), int(starts[run[0]]))
        advice = (
            (why.kind, why.remedy)
            if isinstance(why, UnsupportedError)
            else ("lost_frames", "Leave them out.")
        )
        by_cause[str(why), *advice] += frame_ids[run].tolist()
    for (cause, kind, remedy), frames in by_cause.items():
        cause = f"Frames {spans(frames)} cannot be decoded: {cause}."
        faults.add(BadValueError(cause, kind=kind, remedy=remedy), camera)
