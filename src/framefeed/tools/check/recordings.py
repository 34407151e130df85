"""The faults of a recording that lie outside its cameras."""

from collections import defaultdict

import numpy as np

from framefeed.errors import BadValueError, FramefeedError
from framefeed.formats.ros.container import Container
from framefeed.formats.ros.messages import MessageError
from framefeed.formats.ros.recording import Recording
from framefeed.tools.check.faults import Faults
from framefeed.tools.progress import Progress


def check_summary(recording: Recording, faults: Faults) -> None:
    for file in recording.files:
        if file.layout.is_scanned:
            cause = (
                f"{file.name} has no summary that indexes all its messages, so it is read from end to end "
                "when it is first opened."
            )
            error = BadValueError(cause, kind="no_summary", remedy="Rewrite it with `mcap recover`.")
            faults.add(error, stops_training=False)


def check_other_topics(recording: Recording, cameras: list[str], faults: Faults, progress: Progress) -> None:
    """Their indexes and the chunks that hold them, such as those of joint states."""
    topics_of_chunk: dict[tuple[Container, int], list[str]] = {}
    for file in recording.files:
        in_file = defaultdict(list)
        for topic in sorted(file.topics.keys() - cameras):
            try:
                for chunk in np.unique(file.places(topic).chunks).tolist():
                    in_file[chunk].append(topic)
            except FramefeedError as error:
                faults.add(error)
        topics_of_chunk |= {(file, chunk): in_file[chunk] for chunk in sorted(in_file)}
    with progress("Other topics", len(topics_of_chunk)) as advance:
        for (file, chunk), topics in topics_of_chunk.items():
            try:
                file.chunk(chunk)
            except MessageError as damage:
                cause = f"{file.name} has lost messages of {', '.join(topics)}: {damage}."
                remedy = "Restore the file from a sound copy, or leave this part of it out."
                faults.add(BadValueError(cause, kind="damaged", remedy=remedy))
            advance(1)
