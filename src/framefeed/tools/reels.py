"""One camera's frames in a video, a recording or a dataset's episode, as pictures for people."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.engine import Engine
from framefeed.engine.read import Request
from framefeed.errors import BadValueError
from framefeed.formats.ros.episode import Episode
from framefeed.formats.ros.frames import FrameSequence
from framefeed.formats.ros.sampling import sampled_frames
from framefeed.samples.samples import Samples
from framefeed.tools.probe import decodable
from framefeed.video.stream import TimedStream
from framefeed.video.video import Video

Pictures: TypeAlias = Iterator[tuple[int, NDArray[Any]]]
"""Each frame's number, with (height, width, channels) uint8, or (height, width) uint16 millimetres."""

CHUNK_BYTES = 1 << 26


class Reel(ABC):
    camera: str
    times_ns: IntArray

    @abstractmethod
    def at_indices(self, indices: list[int]) -> Pictures: ...

    def at_rate(self, fps: float) -> Pictures:
        return self.at_indices(self.sampled(fps))

    def sampled(self, fps: float) -> list[int]:
        """The frames that `at_rate` gives, if it skips none."""
        return sorted(sampled_frames(self.times_ns, fps, None, None).tolist())

    def has(self, index: int) -> bool:
        """Whether all that the frame rests on is there."""
        return True


class _BatchReel(Reel):
    """Of a video or a dataset, which are read a list of frames at a time."""

    def __init__(
        self, camera: str, times_ns: IntArray, read: Callable[[Sequence[int]], list[NDArray[Any]]]
    ) -> None:
        self.camera, self.times_ns, self._read = camera, times_ns, read

    def at_indices(self, indices: list[int]) -> Pictures:
        done, size = 0, 1
        while chunk := indices[done : done + size]:
            try:
                pictures = self._read(chunk)
            except BadValueError:
                if len(chunk) == 1:
                    raise
                size = len(chunk) // 2  # Closes in on a bad frame, or on a change of size.
                continue
            yield from zip(chunk, pictures)
            done, size = done + size, min(64, max(1, CHUNK_BYTES // pictures[0].nbytes))


class TopicReel(Reel):
    def __init__(self, recording: Episode, camera: str, stream: TimedStream) -> None:
        self.camera, self.times_ns, self._recording, self._stream = camera, stream.times_ns, recording, stream

    def at_indices(self, indices: list[int]) -> Pictures:
        return _of_topic(self._recording.frames_at_indices(self.camera, indices))

    def at_rate(self, fps: float) -> Pictures:
        return _of_topic(self._recording.frames(self.camera, fps))

    def has(self, index: int) -> bool:
        return bool(decodable(self._stream, np.array([index]))[0])


def video_reel(camera: str, video: Video) -> Reel:
    return _BatchReel(camera, video.timestamps_ns, partial(_of_video, video))


def source_reel(engine: Engine, samples: Samples, camera: str, rows: IntArray, times_ns: IntArray) -> Reel:
    """Of rows that are loaded, and have these times."""
    return _BatchReel(camera, times_ns, partial(_of_source, engine, samples, camera, rows))


def _of_video(video: Video, indices: Sequence[int]) -> list[NDArray[Any]]:
    return list(map(_picture, video.frames_at_indices(indices).data))


def _of_topic(frames: FrameSequence) -> Pictures:
    for frame in frames:
        # A recording's depth is in millimetres if it is in integers, and in metres if not.
        data = frame.data * 1000 if frame.data.dtype.kind == "f" else frame.data
        yield frame.index, _picture(data) if data.dtype == np.uint8 else _depth(data)


def _of_source(
    engine: Engine, samples: Samples, key: str, all_rows: IntArray, indices: Sequence[int]
) -> list[NDArray[Any]]:
    source, camera = samples.source, samples.cameras[key]
    rows, output = all_rows[list(indices)], engine.output(camera.pixels, len(indices))
    describe = partial(samples.describe, key, rows, 1)
    shares = source.frames(key, rows, samples.episodes_of(rows))
    engine.read([Request(stream, ids, output, slots, describe) for stream, ids, slots in shares])
    frames = output.take(0)
    # Only 8-bit images are scaled to 1. Deeper ones keep their values, though they are not called depth.
    is_deep = camera.is_depth or (frames.dtype != np.uint8 and frames.max() > 1)
    return list(map(_depth if is_deep else _picture, frames))


def _depth(frame: NDArray[Any]) -> NDArray[np.uint16]:
    return np.asarray(np.rint(np.nan_to_num(frame[0])).clip(0, 65535), np.uint16)


def _picture(frame: NDArray[Any]) -> NDArray[Any]:
    if frame.dtype != np.uint8:
        frame = np.rint(frame * 255).astype(np.uint8)
    return (frame.repeat(3, axis=0) if len(frame) == 1 else frame).transpose(1, 2, 0)
