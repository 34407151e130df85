"""The faults of a recording that lie outside its cameras."""

from collections import defaultdict

import numpy as np

from framefeed.checking.faults import Faults
from framefeed.errors import BadValueError, FramefeedError
from framefeed.inspecting.progress import Progress
from framefeed.recording.container import Container
from framefeed.recording.scan import ScannedLayout


def check_summary(container: Container, faults: Faults) -> None:
    if isinstance(container._layout, ScannedLayout):
        cause = (
            f"{container.name} has no summary that indexes all its messages, so it is read from end to end "
            "whenever it is opened."
        )
        error = BadValueError(cause, kind="no_summary", remedy="Rewrite it with `mcap recover`.")
        faults.add(error, stops_training=False)


def check_other_topics(container: Container, cameras: list[str], faults: Faults, progress: Progress) -> None:
    """Their indexes and the chunks that hold them, such as those of joint states."""
    topics_of_chunk = defaultdict(list)
    for topic in (topic for topic in container.topics if topic not in cameras):
        try:
            for chunk in np.unique(container.places(topic).chunks).tolist():
                topics_of_chunk[chunk].append(topic)
        except FramefeedError as error:
            faults.add(error)
    with progress("Other topics", len(topics_of_chunk)) as advance:
        for chunk, topics in sorted(topics_of_chunk.items()):
            if isinstance(damage := container._load(chunk), str):
                cause = f"{container.name} has lost messages of {', '.join(topics)}: {damage}."
                remedy = "Restore the file from a sound copy, or leave this part of it out."
                faults.add(BadValueError(cause, kind="damaged", remedy=remedy))
            advance(1)
