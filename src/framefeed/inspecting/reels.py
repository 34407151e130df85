"""One camera's frames in a video, a recording or a dataset's episode, as pictures for people."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, StorageError
from framefeed.inspecting.probe import decodable
from framefeed.inspecting.subject import Subject
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.lerobot.selection import Selection
from framefeed.lerobot.table import Table
from framefeed.recording.episode import Episode
from framefeed.recording.frames import FrameSequence
from framefeed.recording.sampling import sampled_frames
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


class _TopicReel(Reel):
    def __init__(self, recording: Episode, camera: str, stream: TimedStream) -> None:
        self.camera, self.times_ns, self._recording, self._stream = camera, stream.times_ns, recording, stream

    def at_indices(self, indices: list[int]) -> Pictures:
        return _of_topic(self._recording.frames_at_indices(self.camera, indices))

    def at_rate(self, fps: float) -> Pictures:
        return _of_topic(self._recording.frames(self.camera, fps))

    def has(self, index: int) -> bool:
        return bool(decodable(self._stream, np.array([index]))[0])


def open_reels(subject: Subject, episode: int | None) -> list[Reel]:
    """A reel for each chosen camera. In a dataset, of this episode or else the first."""
    subject.require_cameras()
    subject.refuse_unless_dataset("--episode", episode)
    if subject.recording:
        return [_TopicReel(subject.recording, camera, subject.stream(camera)) for camera in subject.cameras]
    if subject.kind == "video":
        video = subject.video(subject.cameras[0])
        return [_BatchReel(subject.cameras[0], video.timestamps_ns, partial(_of_video, video))]
    episode = episode_number(subject, episode)
    table = Table(subject.meta, Selection(subject.meta, [episode], None))
    table.load(np.zeros(1, np.int64))
    times_s = np.nan_to_num(table.numbers("timestamp", slice(None)).astype(np.float64)).clip(-4e9, 4e9)
    times_ns = np.rint(times_s * 1e9).astype(np.int64)
    datasets = {camera: subject.dataset(cameras=[camera], episodes=[episode]) for camera in subject.cameras}
    return [
        _BatchReel(camera, times_ns, partial(_of_dataset, dataset, camera))
        for camera, dataset in datasets.items()
    ]


def episode_number(subject: Subject, asked: int | None) -> int:
    numbers = sorted(subject.selection.numbers.tolist())
    if asked is not None and asked not in numbers:
        raise BadValueError(
            f"{subject.name} has no episode {asked} with frames. It has {numbers[0]} to {numbers[-1]}."
        )
    return int(numbers[0]) if asked is None else asked


def _of_video(video: Video, indices: Sequence[int]) -> list[NDArray[Any]]:
    return list(map(_picture, video.frames_at_indices(indices).data))


def _of_topic(frames: FrameSequence) -> Pictures:
    for frame in frames:
        # A recording's depth is in millimetres if it is in integers, and in metres if not.
        data = frame.data * 1000 if frame.data.dtype.kind == "f" else frame.data
        yield frame.index, _picture(data) if data.dtype == np.uint8 else _depth(data)


def _of_dataset(dataset: LeRobotDataset, camera: str, indices: Sequence[int]) -> list[NDArray[Any]]:
    frames = [item[camera] for item in dataset.__getitems__(indices)]
    # Only 8-bit images are scaled to 1. Deeper ones keep their values, though they are not called depth.
    is_deep = dataset.meta.depth_keys or any(f.dtype != np.uint8 and f.max() > 1 for f in frames)
    return list(map(_depth if is_deep else _picture, frames))


def _depth(frame: NDArray[Any]) -> NDArray[np.uint16]:
    return np.asarray(np.rint(np.nan_to_num(frame[0])).clip(0, 65535), np.uint16)


def _picture(frame: NDArray[Any]) -> NDArray[Any]:
    if frame.dtype != np.uint8:
        frame = np.rint(frame * 255).astype(np.uint8)
    return (frame.repeat(3, axis=0) if len(frame) == 1 else frame).transpose(1, 2, 0)


def refuse_existing(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise StorageError(f"{path} exists. Pass --overwrite to replace it, or choose another --output.")


def write_file(path: Path, data: bytes | memoryview, overwrite: bool) -> None:
    """The whole file or none of it. A link is replaced, never followed."""
    target = path.with_name(f".{path.name}.{os.getpid()}.part") if overwrite else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = target.open("xb")
        try:
            with file:
                file.write(data)
            target.replace(path)
        except BaseException:
            with suppress(OSError):
                target.unlink()
            raise
    except (OSError, ValueError) as error:
        raise StorageError(f"{path} cannot be written: {error}. Choose another --output.") from None


def encoded(image: Any, image_format: str, **options: Any) -> memoryview:
    """A Pillow image as a file's bytes."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getbuffer()
