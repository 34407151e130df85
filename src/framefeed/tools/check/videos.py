"""The faults of a folder of videos, each of which is an episode."""

from collections import defaultdict

from framefeed.errors import FramefeedError
from framefeed.pixels.convert import Size
from framefeed.tools.check.faults import Faults
from framefeed.tools.check.streams import check_stream, odd_sizes
from framefeed.tools.kinds.videos import VideosSubject
from framefeed.tools.progress import Progress, no_progress
from framefeed.tools.subject import VIDEO_CAMERA


def check_videos(subject: VideosSubject, faults: Faults, decode: bool, progress: Progress) -> list[int]:
    by_size: dict[Size, list[tuple[int, str]]] = defaultdict(list)
    with progress("Videos", len(subject.names)) as advance:
        for number, name in enumerate(subject.names):
            own = faults.of_episode(number, name)
            try:
                stream = subject.stream(number)
                for size in check_stream(subject.engine, stream, VIDEO_CAMERA, own, decode, no_progress):
                    by_size[size[::-1] if stream.orientation.transpose else size].append((number, name))
            except FramefeedError as error:
                own.add(error, VIDEO_CAMERA)
            advance(1)
    for number, fault in odd_sizes(by_size):
        faults.add(fault, VIDEO_CAMERA, [number])
    return list(range(len(subject.names)))
