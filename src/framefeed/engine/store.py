"""Decoded frames kept for later, in the most compact form that gives the same output again."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.engine.codecs import Picture
from framefeed.engine.index import Orientation, Stream
from framefeed.engine.pixels import PixelFormat, convert, plane_view

# FFmpeg converts these to RGB without regard to chroma siting, which a rebuilt frame would lose,
# provided that the height is even.
_YUV_LAYOUTS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
LAYOUTS = (*_YUV_LAYOUTS, "uint8", "uint16", "int32", "float32")


class Form(NamedTuple):
    """How a kept frame's bytes are laid out: as YUV planes, or as finished planes of one type."""

    layout: int
    channels: int
    height: int
    width: int
    colorspace: int = 0
    color_range: int = 0


def keeps_yuv(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> bool:
    return (
        isinstance(picture, av.VideoFrame)
        and wanted.content == "rgb"
        and wanted.size in (None, (picture.height, picture.width))
        and (wanted.size is None or not orientation.transpose)
        and picture.format.name in _YUV_LAYOUTS
        and picture.height % 2 == 0
        and not picture.interlaced_frame
    )


def compact(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> Picture:
    """The picture itself if its YUV is smaller than what `wanted` makes of it, or else the latter."""
    if wanted.converter:
        return wanted.converter.compact(picture, wanted, orientation)
    if keeps_yuv(picture, wanted, orientation):
        return picture
    planes = np.ascontiguousarray(convert(picture, wanted, orientation))
    return planes.astype(planes.dtype.newbyteorder("="), copy=False)


def pack(picture: Picture) -> tuple[Form, list[NDArray[Any]]]:
    """A compact picture as contiguous arrays, which may share its memory."""
    if isinstance(picture, np.ndarray):
        planes = picture.astype(np.uint8) if picture.dtype == bool else picture
        return Form(LAYOUTS.index(planes.dtype.name), *planes.shape), [planes]
    layout = LAYOUTS.index(picture.format.name)
    form = Form(layout, 3, picture.height, picture.width, picture.colorspace, picture.color_range)
    return form, [np.ascontiguousarray(plane_view(plane)) for plane in picture.planes]


class Scratch(NamedTuple):
    """A picture to unpack into, with views of its memory in the order that `pack` gives."""

    picture: Picture
    arrays: list[NDArray[Any]]


def _new_scratch(form: Form) -> Scratch:
    name = LAYOUTS[form.layout]
    if name not in _YUV_LAYOUTS:
        planes = np.empty((form.channels, form.height, form.width), name)
        return Scratch(planes, [planes])
    frame = av.VideoFrame(form.width, form.height, name)
    frame.colorspace, frame.color_range = form.colorspace, form.color_range
    return Scratch(frame, [plane_view(plane) for plane in frame.planes])


class _Scratches(threading.local):
    def __init__(self) -> None:
        self.of = lru_cache(maxsize=8)(_new_scratch)


_scratches = _Scratches()


def scratch_for(form: Form) -> Scratch:
    """This thread's picture of that form. It is overwritten by the thread's next load."""
    return _scratches.of(form)


def unpack(form: Form, arrays: list[NDArray[Any]], into: Scratch | None = None) -> Picture:
    scratch = into or scratch_for(form)
    for source, destination in zip(arrays, scratch.arrays):
        destination[...] = source
    return scratch.picture


def copy_of(picture: Picture) -> Picture:
    """A loaded picture in memory of its own."""
    if isinstance(picture, av.VideoFrame) and picture.pts is not None:
        return picture  # It is a decoder's, not a scratch picture.
    form, arrays = pack(picture)
    return unpack(form, arrays, _new_scratch(form))


Loader = Callable[[], Picture | None]
"""Gives a kept picture, valid until the thread's next load, or None if it turns out to be damaged."""


class Shelf(ABC):
    """The kept frames of one stream in one pixel format, by packet index. Thread-safe."""

    @abstractmethod
    def find(self, packets: list[int]) -> dict[int, Loader]:
        """Those of the packets whose pictures are kept."""


class WritableShelf(Shelf):
    @abstractmethod
    def has_room(self) -> bool:
        """Whether it is worth decoding pictures for the sake of keeping them."""

    @abstractmethod
    def write(self, packet: int, picture: Picture) -> object | None:
        """Store a compact picture, unseen until its receipt is published. None if it is not stored."""

    @abstractmethod
    def publish(self, receipts: list[Any]) -> None:
        """Make pictures findable, once their whole run has decoded without error."""


class FrameStore(ABC):
    @abstractmethod
    def shelf(self, stream: Stream, wanted: PixelFormat) -> Shelf: ...


def shelf_name(stream: Stream, wanted: PixelFormat) -> str:
    """All that the bytes of a compact picture depend on, besides its packet and the libraries."""
    name = f"{stream.identity}|{wanted.content}|{wanted.size}|{wanted.letterbox}|{wanted.rotate}"
    return f"{name}|{wanted.converter.identity}" if wanted.converter else name
