"""The faults of a video and of a recording, each of which is one episode."""

from framefeed.errors import FramefeedError
from framefeed.tools.check.faults import Faults
from framefeed.tools.check.recordings import check_other_topics, check_summary
from framefeed.tools.check.streams import check_stream
from framefeed.tools.kinds.files import FileSubject, RecordingSubject
from framefeed.tools.progress import Progress


def check_file(subject: FileSubject, faults: Faults, decode: bool, progress: Progress) -> list[int]:
    try:
        subject.require_cameras()
    except FramefeedError as error:
        faults.add(error)
    for key in subject.cameras:
        try:
            check_stream(subject.engine, subject.stream(key), key, faults, decode, progress)
        except FramefeedError as error:
            faults.add(error, key)
    return [0]


def check_recording(subject: RecordingSubject, faults: Faults, decode: bool, progress: Progress) -> list[int]:
    if not faults.warned:  # Or else the reader has said what became of it.
        check_summary(subject.container, faults)
    check_other_topics(subject.container, subject.recording.cameras, faults, progress)
    return check_file(subject, faults, decode, progress)
