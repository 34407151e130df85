"""An episode's frames as pictures for people, which `show` draws and `frames` exports."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError

Pictures: TypeAlias = Iterator[tuple[int, NDArray[Any]]]
"""Each frame's number, with (height, width, channels) uint8, or (height, width) uint16 millimetres."""


@dataclass(frozen=True)
class Track:
    """One camera's frames in one episode."""

    camera: str
    times_ns: IntArray
    read: Callable[[list[int]], Pictures]
    read_at_rate: Callable[[float], Pictures] | None = None
    """For a stream that may have lost frames: read at this fps, and skip those."""
    is_decodable: Callable[[int], bool] = lambda index: True


class EpisodeTracks(NamedTuple):
    """An episode, with a track for each camera."""

    tracks: list[Track]
    number: int | None = None
    title: str = ""
    start_ns: int = 0
    """The time from which captions count."""
    has_times: bool = True
    """False for a dataset with no fps and no timestamps, whose `times_ns` only put the frames in order."""


def chunk_length(picture: NDArray[Any]) -> int:
    """How many pictures like this one to hold at a time, which is about 64 MiB at most."""
    return min(64, max(1, (1 << 26) // picture.nbytes))


def as_picture(frame: NDArray[Any], is_depth: bool = False) -> NDArray[Any]:
    """A frame that has its channels first, in the form that `Pictures` has. Depth is in millimetres."""
    # Only 8-bit images are scaled to 1. Deeper ones keep their values, though they are not called depth.
    if is_depth or (frame.dtype != np.uint8 and frame.max() > 1):
        return np.asarray(np.rint(np.nan_to_num(frame[0])).clip(0, 65535), np.uint16)
    if frame.dtype != np.uint8:
        frame = np.rint(frame * 255).astype(np.uint8)
    return (frame.repeat(3, axis=0) if len(frame) == 1 else frame).transpose(1, 2, 0)


def batched_track(
    camera: str, times_ns: IntArray, read: Callable[[list[int]], Sequence[Any]], is_depth: bool = False
) -> Track:
    """The track of a video or a dataset, whose `read` gives a batch of frames with their channels first."""
    return Track(camera, times_ns, partial(_in_chunks, read, is_depth))


def _in_chunks(read: Callable[[list[int]], Sequence[Any]], is_depth: bool, indices: list[int]) -> Pictures:
    done, size = 0, 1
    while chunk := indices[done : done + size]:
        try:
            frames = read(chunk)
        except BadValueError:
            if len(chunk) == 1:
                raise
            size = len(chunk) // 2  # This closes in on a bad frame, or on a change of size.
            continue
        yield from zip(chunk, (as_picture(frame, is_depth) for frame in frames))
        done, size = done + size, chunk_length(frames[0])
