"""A decoded picture, and how it is turned."""

from typing import Any, NamedTuple, TypeAlias

import av
from numpy.typing import NDArray

Picture: TypeAlias = av.VideoFrame | NDArray[Any]
"""A decoded picture: FFmpeg's frame, or finished planes of shape (channels, height, width)."""

AV_MAJOR = int(av.__version__.partition(".")[0])
MAX_PIXELS = 1 << 26


class Orientation(NamedTuple):
    """What turns a stored picture upright, in the order of the fields."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


UPRIGHT = Orientation()
