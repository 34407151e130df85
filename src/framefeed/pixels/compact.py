"""A decoded picture in the most compact form that gives the same output again."""

from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.pixels import kernel
from framefeed.pixels.convert import ConvertedPlanes, PixelFormat, contiguous, convert, plane_view
from framefeed.pixels.picture import Orientation, Picture

# FFmpeg converts these to RGB without regard to chroma siting, which a rebuilt frame would lose,
# provided that the sides are even. PyAV 15 rebuilds a frame short unless its height is a multiple of 4.
_YUV_KINDS = ("yuv420p", "yuvj420p")
KINDS = (*_YUV_KINDS, "uint8", "uint16", "int32", "float32")
# FFmpeg's vector code reads a little past the end of a plane.
PADDING = 64


class MarkedPlanes(ConvertedPlanes):
    """Cached planes that no earlier release stored. See Note [Marked frames]."""


class FrameLayout(NamedTuple):
    """How a stored frame's bytes are laid out: as YUV planes, or as finished planes of one type."""

    kind: int
    channels: int
    height: int
    width: int
    colorspace: int = 0
    """For finished planes, 1 if they are `MarkedPlanes`."""
    color_range: int = 0

    @property
    def nbytes(self) -> int:
        area, name = self.height * self.width, KINDS[self.kind]
        return area * 3 // 2 if name in _YUV_KINDS else area * self.channels * np.dtype(name).itemsize


def keeps_yuv(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> bool:
    return (
        isinstance(picture, av.VideoFrame)
        and wanted.content == "rgb"
        and wanted.adjustment is None
        and wanted.size in (None, (picture.height, picture.width))
        and (wanted.size is None or not orientation.transpose)
        and picture.format.name in _YUV_KINDS
        and picture.height % 4 == picture.width % 2 == 0
        and not picture.interlaced_frame
    )


def compact(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> Picture:
    """The picture itself if its YUV is smaller than what `wanted` makes of it, or else the latter."""
    if wanted.converter:
        picture = wanted.converter.compact(picture, wanted, orientation)
    elif not keeps_yuv(picture, wanted, orientation):
        planes = contiguous(convert(picture, wanted, orientation))
        picture = planes.astype(planes.dtype.newbyteorder("="), copy=False)
    is_due = wanted.shrink and not orientation.transpose and shape_of(picture) == (3, *wanted.shrink[0])
    if wanted.shrink and is_due and getattr(picture, "dtype", np.uint8) == np.uint8:
        picture = kernel.shrunk(picture, wanted.shrink[1])
    return picture.view(ConvertedPlanes) if isinstance(picture, np.ndarray) else picture


def shape_of(picture: Picture) -> tuple[int, ...]:
    """A compact picture's channels, height and width."""
    return picture.shape if isinstance(picture, np.ndarray) else (3, picture.height, picture.width)


def pack(picture: Picture) -> tuple[FrameLayout, list[NDArray[Any]]]:
    """A compact picture as flat arrays of bytes, which may share its memory."""
    if isinstance(picture, np.ndarray):
        channels, height, width = picture.shape
        mark = int(isinstance(picture, MarkedPlanes))
        layout = FrameLayout(KINDS.index(picture.dtype.name), channels, height, width, mark)
        return layout, [picture.reshape(-1).view(np.uint8)]
    kind = KINDS.index(picture.format.name)
    layout = FrameLayout(kind, 3, picture.height, picture.width, picture.colorspace, picture.color_range)
    return layout, [plane_view(plane).ravel() for plane in picture.planes]


def unpack(layout: FrameLayout, data: NDArray[np.uint8]) -> Picture:
    """A picture that borrows the packed bytes. `PADDING` more must be readable after them."""
    name = KINDS[layout.kind]
    if name not in _YUV_KINDS:
        planes = data.view(name, MarkedPlanes if layout.colorspace else ConvertedPlanes)
        return planes.reshape(layout.channels, layout.height, layout.width)
    frame = av.VideoFrame.from_numpy_buffer(data.reshape(-1, layout.width), name)
    frame.colorspace, frame.color_range = layout.colorspace, layout.color_range
    return frame
