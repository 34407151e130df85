"""A video and a recording: one episode, whose cameras each keep their own time."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.dataset.dataset import chosen_cameras
from framefeed.formats.ros.episode import Episode
from framefeed.formats.ros.recording import Recording
from framefeed.storage.source import Location
from framefeed.tools.reels import TopicReel, video_reel
from framefeed.tools.subject import VIDEO_CAMERA, Footage, Reading, Scene, Subject, stream_of
from framefeed.video.stream import TimedStream
from framefeed.video.video import Video


def rate_of(stream: TimedStream) -> float | None:
    span_s = int(np.ptp(stream.times_ns)) / 1e9
    return round((len(stream) - 1) / span_s, 3) if span_s else None


class FileSubject(Subject):
    def __init__(self, name: str, available: list[str], reading: Reading) -> None:
        super().__init__(name, reading)
        self.cameras = chosen_cameras(reading.cameras, available, name)
        self.refuse_lerobots_options()

    @abstractmethod
    def stream(self, camera: str) -> TimedStream: ...

    def footage(self, camera: str, most_files: int | None) -> Footage:
        stream = self.stream(camera)
        return Footage(len(stream), rate_of(stream), 1, iter([stream]))


class VideoSubject(FileSubject):
    kind = noun = "video"

    def __init__(self, location: Location, name: str, reading: Reading) -> None:
        super().__init__(name, [VIDEO_CAMERA], reading)
        self._location = location

    @cached_property
    def _video(self) -> Video:
        return Video(self._location, **self.reading.options)

    def stream(self, camera: str) -> TimedStream:
        return stream_of(self._video)

    def scene(self, episode: int | None) -> Scene:
        self.refuse("--episode", episode)
        return Scene([video_reel(VIDEO_CAMERA, self._video)])


class RecordingSubject(FileSubject):
    """An MCAP file, or a rosbag2 folder."""

    kind = noun = "recording"

    def __init__(self, location: Location, reading: Reading) -> None:
        self.recording = Episode(location, **reading.options)
        super().__init__(self.container.name, list(self.recording.cameras), reading)

    @property
    def container(self) -> Recording:
        return self.recording._container

    def facts(self) -> dict[str, Any]:
        cameras = self.recording.cameras
        return {
            "other_topics": {key: name for key, name in self.recording.topics.items() if key not in cameras}
        }

    def stream(self, camera: str) -> TimedStream:
        return stream_of(self.recording.video(camera))

    def scene(self, episode: int | None) -> Scene:
        self.refuse("--episode", episode)
        reels = [TopicReel(self.recording, camera, self.stream(camera)) for camera in self.cameras]
        return Scene([*reels], start_ns=min(int(reel.times_ns.min()) for reel in reels))
