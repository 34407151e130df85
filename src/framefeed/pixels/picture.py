"""A decoded picture, and how it is turned, flipped and cropped."""

from typing import Any, NamedTuple, TypeAlias

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError

Picture: TypeAlias = av.VideoFrame | NDArray[Any]
"""A decoded picture: FFmpeg's frame, or finished planes of shape (channels, height, width)."""
Size: TypeAlias = tuple[int, int]

AV_MAJOR = int(av.__version__.partition(".")[0])
MAX_PIXELS = 1 << 26


class LabelPlanes(np.ndarray[Any, Any]):
    """Planes whose values name classes, as a palette's indexes do. A resize must not blend them."""


class PackedColour(np.ndarray[Any, Any]):
    """A view of packed RGB or BGR as planes in RGB order. It stands for FFmpeg's frame of the same bytes,
    which costs a copy, and so is made only for FFmpeg to resize.
    """

    def as_frame(self) -> av.VideoFrame:
        is_bgr = self.strides[0] < 0
        packed = np.asarray(self[::-1] if is_bgr else self).transpose(1, 2, 0)
        return av.VideoFrame.from_ndarray(packed, "bgr24" if is_bgr else "rgb24")


class Orientation(NamedTuple):
    """What turns a stored picture upright, in the order of the fields."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


UPRIGHT = Orientation()


def upright(planes: NDArray[Any], orientation: Orientation) -> NDArray[Any]:
    """A view of one plane, or of several."""
    if orientation.transpose:
        planes = planes.swapaxes(-2, -1)
    return planes[..., :: -1 if orientation.flip_rows else 1, :: -1 if orientation.flip_columns else 1]


class Adjustment(NamedTuple):
    """What a `Camera` does to an upright picture, in the order of the fields."""

    swap_red_blue: bool = False
    flip_rows: bool = False
    flip_columns: bool = False
    crop: tuple[int, int, int, int] | None = None
    """Top, left, height and width."""

    def box_in(self, size: Size) -> tuple[int, int, int, int]:
        """The part that is kept of an upright picture of this size."""
        top, left, height, width = self.crop or (0, 0, *size)
        if top + height > size[0] or left + width > size[1]:
            raise BadValueError(
                f"crop={self.crop} reaches outside a picture {size[0]} high and {size[1]} wide.",
                remedy="Give a crop=(top, left, height, width) that lies inside every picture.",
            )
        return top, left, height, width

    def as_stored(self, size: Size, turn: Orientation) -> tuple[tuple[slice, ...], tuple[int, ...]]:
        """The same change, for a picture of this size that `turn` has still to make upright.

        It is the rows and columns to keep, and then the axes to reverse, counted from the last.
        """
        step = -1 if turn.transpose else 1
        box = self.box_in((size[1], size[0]) if turn.transpose else size)
        flips, turn_flips = [self.flip_rows, self.flip_columns], [turn.flip_rows, turn.flip_columns]
        spans = []
        for begin, length, side, flip, turn_flip in zip(box[:2], box[2:], [*size][::step], flips, turn_flips):
            first = side - begin - length if flip != turn_flip else begin
            spans.append(slice(first, first + length))
        return tuple(spans[::step]), tuple(axis for axis, flip in zip((-2, -1), flips[::step]) if flip)
