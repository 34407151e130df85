"""Decoded frames kept for later, in the most compact form that gives the same output again."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.codecs import Picture
from framefeed.engine.index import Orientation, Stream
from framefeed.engine.pixels import PixelFormat, convert, plane_view
from framefeed.pixels import kernel

# FFmpeg converts these to RGB without regard to chroma siting, which a rebuilt frame would lose,
# provided that the sides are even. PyAV 15 rebuilds a frame short unless its height is a multiple of 4.
_YUV_LAYOUTS = ("yuv420p", "yuvj420p")
LAYOUTS = (*_YUV_LAYOUTS, "uint8", "uint16", "int32", "float32")
# FFmpeg's vector code reads a little past the end of a plane.
PADDING = 64


class Form(NamedTuple):
    """How a kept frame's bytes are laid out: as YUV planes, or as finished planes of one type."""

    layout: int
    channels: int
    height: int
    width: int
    colorspace: int = 0
    color_range: int = 0

    @property
    def nbytes(self) -> int:
        area, name = self.height * self.width, LAYOUTS[self.layout]
        return area * 3 // 2 if name in _YUV_LAYOUTS else area * self.channels * np.dtype(name).itemsize


def keeps_yuv(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> bool:
    return (
        isinstance(picture, av.VideoFrame)
        and wanted.content == "rgb"
        and wanted.size in (None, (picture.height, picture.width))
        and (wanted.size is None or not orientation.transpose)
        and picture.format.name in _YUV_LAYOUTS
        and picture.height % 4 == picture.width % 2 == 0
        and not picture.interlaced_frame
    )


def compact(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> Picture:
    """The picture itself if its YUV is smaller than what `wanted` makes of it, or else the latter."""
    if wanted.converter:
        return wanted.converter.compact(picture, wanted, orientation)
    if not keeps_yuv(picture, wanted, orientation):
        planes = np.ascontiguousarray(convert(picture, wanted, orientation))
        picture = planes.astype(planes.dtype.newbyteorder("="), copy=False)
    is_due = wanted.shrink and not orientation.transpose and shape_of(picture) == (3, *wanted.shrink[0])
    if wanted.shrink and is_due and getattr(picture, "dtype", np.uint8) == np.uint8:
        return kernel.shrunk(picture, wanted.shrink[1])
    return picture


def shape_of(picture: Picture) -> tuple[int, ...]:
    """A compact picture's channels, height and width."""
    return picture.shape if isinstance(picture, np.ndarray) else (3, picture.height, picture.width)


def pack(picture: Picture) -> tuple[Form, list[NDArray[Any]]]:
    """A compact picture as flat arrays of bytes, which may share its memory."""
    if isinstance(picture, np.ndarray):
        planes = picture.astype(np.uint8) if picture.dtype == bool else picture
        return Form(LAYOUTS.index(planes.dtype.name), *planes.shape), [planes.reshape(-1).view(np.uint8)]
    layout = LAYOUTS.index(picture.format.name)
    form = Form(layout, 3, picture.height, picture.width, picture.colorspace, picture.color_range)
    return form, [plane_view(plane).ravel() for plane in picture.planes]


def unpack(form: Form, data: NDArray[np.uint8]) -> Picture:
    """A picture that borrows the packed bytes. `PADDING` more must be readable after them."""
    name = LAYOUTS[form.layout]
    if name not in _YUV_LAYOUTS:
        return data.view(name).reshape(form.channels, form.height, form.width)
    frame = av.VideoFrame.from_numpy_buffer(data.reshape(-1, form.width), name)
    frame.colorspace, frame.color_range = form.colorspace, form.color_range
    return frame


Load = Callable[[int], Picture | None]
"""Gives the nth picture that was looked for, which must not be written to, or None if it proves damaged."""
Found = tuple[NDArray[np.bool_], Load]


class Shelf(ABC):
    """Where a store takes the frames of one stream in one pixel format, by packet index. Thread-safe."""

    @abstractmethod
    def find(self, packets: IntArray) -> Found: ...

    @abstractmethod
    def key(self, packet: int) -> int:
        """62 bits that stand for a picture, in any process."""

    @abstractmethod
    def has_room(self) -> bool:
        """Whether it is worth decoding pictures for the sake of keeping them."""

    @abstractmethod
    def write(self, packet: int, picture: Picture) -> object:
        """Store a compact picture if there is room. It is unseen until its receipt is published."""

    @abstractmethod
    def publish(self, receipts: list[Any]) -> None:
        """Make pictures findable, once their whole run has decoded without error."""


class FrameStore(ABC):
    """Thread-safe."""

    @abstractmethod
    def find(self, shelves: Sequence[str], shelf_of_packet: IntArray, packets: IntArray) -> Found:
        """Which of these packets' pictures are kept. They come shelf by shelf, each a `shelf_name`."""

    def shelf(self, name: str) -> Shelf | None:
        """None if it takes no more frames."""
        return None


def shelf_name(stream: Stream, wanted: PixelFormat, *, released: bool = False) -> str:
    """All that the bytes of a compact picture depend on, besides its packet and the libraries."""
    identity = stream.released_identity if released else stream.identity
    rotate = wanted.rotate and (stream.released_rotate or not released)
    name = f"{identity}|{wanted.content}|{wanted.size}|{wanted.letterbox}|{rotate}"
    name += f"|shrunk 1 {wanted.shrink}" if wanted.shrink else ""  # The number changes with the filter.
    return f"{name}|{wanted.converter.identity}" if wanted.converter else name
