"""The faults of a recording that lie outside its cameras."""

from collections import defaultdict

import numpy as np

from framefeed.cli.faults import Faults
from framefeed.cli.terminal import progress
from framefeed.errors import FramefeedError
from framefeed.recording.episode import Episode
from framefeed.recording.scan import ScannedLayout


def check_summary(recording: Episode, faults: Faults) -> None:
    container = recording._container
    if isinstance(container._layout, ScannedLayout):
        faults.add(
            f"{container.name} has no summary that indexes all its messages, so it is read from end to end "
            "whenever it is opened. Rewrite it with `mcap recover`.",
            stops_training=False,
        )


def check_other_topics(recording: Episode, faults: Faults) -> None:
    """Their indexes and the chunks that hold them, such as those of joint states."""
    container, cameras = recording._container, recording.cameras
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
                faults.add(
                    f"{container.name} has lost messages of {', '.join(topics)}: {damage}. "
                    "Copy the file again, or leave this part of it out."
                )
            advance(1)
