"""A lone video and a folder of videos, as the commands and `ff.check` see them."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import chosen_cameras
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, FramefeedError, counted, errors_at
from framefeed.formats.clips.dataset import ClipDataset
from framefeed.formats.clips.listing import list_videos, name_of
from framefeed.formats.clips.source import CAMERA
from framefeed.inspection.datasets import PLAIN
from framefeed.inspection.inspector import (
    CameraStreams,
    Inspector,
    ReadOptions,
    StreamInspector,
    frame_rate,
    spread,
)
from framefeed.inspection.report import Checker
from framefeed.inspection.streams import check_stream, odd_sizes, upright
from framefeed.inspection.tracks import EpisodeTracks, Track, batched_track
from framefeed.pixels.convert import PixelFormat, Size
from framefeed.storage.formats import open_file
from framefeed.storage.locations import open_source
from framefeed.storage.source import Location
from framefeed.video.indexes import open_stream
from framefeed.video.sequential import SequentialReader
from framefeed.video.stream import FileStream, TimedStream, with_current


def open_inspector(location: Location, options: ReadOptions, is_file: bool) -> Inspector:
    return (VideoInspector if is_file else VideoFolderInspector)(location, options)


def _track(engine: Engine, stream: TimedStream) -> Track:
    reader = SequentialReader(engine, reads_ahead=True)

    def read(indices: list[int]) -> Any:
        return with_current([stream], lambda now: reader.read(now[0], np.array(indices), PixelFormat()))

    return batched_track(CAMERA, stream.times_ns, read)


class VideoInspector(StreamInspector):
    kind = noun = "video"

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(open_source(location, options.access).name, [CAMERA], options)
        self._location = location

    @cached_property
    def _stream(self) -> FileStream:
        return open_stream(open_file(self._location, self.options.access, "a video"), None)

    def stream(self, camera: str) -> TimedStream:
        return self._stream.current()

    def episode(self, number: int | None) -> EpisodeTracks:
        self.refuse("--episode", number)
        return EpisodeTracks([_track(self.engine, self.stream(CAMERA))])


class VideoFolderInspector(Inspector):
    """Each video is an episode, numbered by `video_index`. Only those that are asked for are opened."""

    kind, noun = "videos", "folder of videos"

    def __init__(self, location: Location, options: ReadOptions) -> None:
        self._location, self._listing = location, list_videos(location, options.access)
        self._names = list(map(name_of, self._listing.locations))
        super().__init__(self._listing.name, options)
        self.cameras = chosen_cameras(options.cameras, [CAMERA], self.name)
        self.refuse_dataset_options()

    def _stream(self, number: int) -> FileStream:
        with errors_at(number):
            return open_stream(self._listing.open(number), None)

    def open_dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        return ClipDataset(self._location, window, **(PLAIN | self.options.common | options))

    def facts(self) -> dict[str, Any]:
        return {"videos": len(self._names)}

    def headline(self) -> str:
        return counted(len(self._names), "video")

    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        streams = list(map(self._stream, spread(len(self._names), limit).tolist()))
        frames = sum(map(len, streams)) if len(streams) == len(self._names) else None
        rates = set(map(frame_rate, streams))
        return CameraStreams(frames, rates.pop() if len(rates) == 1 else None, len(self._names), streams)

    def episode(self, number: int | None) -> EpisodeTracks:
        if not 0 <= (number := number or 0) < len(self._names):
            raise BadValueError(f"{self.name} has no video {number}. It has 0 to {len(self._names) - 1}.")
        stream, name = self._stream(number), self._names[number].replace(f"{self.name}/", "")
        title = f"video {number}, {counted(len(stream), 'frame')}: {name}"
        return EpisodeTracks([_track(self.engine, stream)], number, title)

    def check(self, checker: Checker) -> list[int]:
        by_size: dict[Size, list[tuple[int, str]]] = defaultdict(list)
        with checker.progress("Videos", len(self._names)) as advance:
            for number, name in enumerate(self._names):
                of_video = checker.of_episode(number, name)
                try:
                    stream = self._stream(number)
                    for size in check_stream(of_video, self.engine, CAMERA, stream):
                        by_size[upright(size, stream)].append((number, name))
                except FramefeedError as error:
                    of_video.add(error, CAMERA)
                advance(1)
        for number, fault in odd_sizes(by_size):
            checker.add(fault, CAMERA, [number])
        return list(range(len(self._names)))
