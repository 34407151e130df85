"""The compiled kernel as Python sees it. Its source is in native/. Only `Augment` cannot do without it."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError, UnavailableError

if TYPE_CHECKING:
    from framefeed.pixels._kernel import Job, Matrix, Planes

try:
    import framefeed.pixels._kernel as _kernel
except ImportError as error:
    why_missing: str | None = str(error)
else:
    why_missing = None

MAX_SIDE = 1 << 16
FULL_RANGE = 2
YUV_FORMATS = ("yuv420p", "yuvj420p")
# The weights of red and blue in luma, by H.273 matrix number. Like FFmpeg, take BT.601 for "unspecified".
_BT601 = 0.299, 0.114
LUMA_WEIGHTS = {
    0: _BT601,
    1: (0.2126, 0.0722),
    2: _BT601,
    4: (0.30, 0.11),
    5: _BT601,
    6: _BT601,
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}


def require() -> None:
    if why_missing:
        raise UnavailableError(
            f"Augment needs framefeed's compiled kernel, which was not built ({why_missing}).",
            kind="unavailable",
            remedy="Install a C compiler and Python's headers (on Debian, gcc and python3-dev), and then "
            "framefeed again, with pip's --force-reinstall --no-deps --no-cache-dir.",
        )


def paths() -> tuple[str, ...]:
    """The instruction sets that this processor has, the fastest first."""
    return _kernel.paths()


class _Workers(threading.local):
    """Each thread's scratch memory, by the instruction set that FRAMEFEED_SIMD asks for."""

    def __init__(self) -> None:
        self._by_name: dict[str | None, object] = {}

    def get(self) -> object:
        name = os.environ.get("FRAMEFEED_SIMD")
        if name not in self._by_name:
            if name and name not in paths():
                raise UnavailableError(
                    f"FRAMEFEED_SIMD is {name!r}, but this processor has {', '.join(paths())}.",
                    remedy="Name one of those, or unset it.",
                )
            self._by_name = {name: _kernel.worker(name or paths()[0])}
        return self._by_name[name]


_workers = _Workers()


def render(jobs: "Sequence[Job]") -> None:
    """All in one call, without the GIL."""
    if jobs:
        _kernel.render(_workers.get(), tuple(jobs))


def shrunk(picture: av.VideoFrame | NDArray[Any], size: tuple[int, int]) -> av.VideoFrame | NDArray[Any]:
    """The same kind of picture, at another size."""
    if isinstance(picture, np.ndarray):
        smaller: av.VideoFrame | NDArray[Any] = np.empty((3, *size), np.uint8)
    else:
        smaller = frame = av.VideoFrame(size[1], size[0], picture.format.name)
        frame.colorspace, frame.color_range = picture.colorspace, picture.color_range
    _kernel.shrink(_workers.get(), ((planes_of(picture), planes_of(smaller)),))
    return smaller


def can_unpack(planes: object) -> TypeGuard[NDArray[np.uint8]]:
    """Whether these are a view of packed RGB or BGR, as image decoders give. NumPy is slow to copy those."""
    if why_missing or not isinstance(planes, np.ndarray) or planes.flags.c_contiguous or len(planes) != 3:
        return False
    is_packed = (abs(planes.strides[0]), *planes.strides[1:]) == (1, 3 * planes.shape[2], 3)
    return is_packed and planes.dtype == np.uint8 and max(planes.shape) <= MAX_SIDE


def planes_of(picture: av.VideoFrame | NDArray[Any]) -> "Planes":
    """A frame in `YUV_FORMATS`; contiguous planes, three of uint8 or one of float32; or what `can_unpack`."""
    if isinstance(picture, np.ndarray):
        count, height, width = picture.shape
        if can_unpack(picture):
            step = picture.strides[0]
            return (picture[::step].transpose(1, 2, 0),), (3 * width,), height, width, step < 0
        return tuple(picture), (width * picture.itemsize,) * count, height, width, None
    y, u, v = picture.planes
    is_full = picture.color_range == FULL_RANGE or picture.format.name == "yuvj420p"
    strides = y.line_size, u.line_size, v.line_size
    return (y, u, v), strides, picture.height, picture.width, _matrix(picture.colorspace, is_full)


def check_matrix(colorspace: int) -> None:
    if colorspace not in LUMA_WEIGHTS:
        raise BadValueError(
            f"FFmpeg cannot convert its colour matrix, number {colorspace} in H.273, to RGB.",
            kind="unsupported",
            remedy="Encode it with BT.601, BT.709 or BT.2020 (non-constant luminance).",
        )


@cache
def _matrix(colorspace: int, is_full: bool) -> "Matrix":
    """See Note [The same levels as FFmpeg], in native/colour.h."""
    check_matrix(colorspace)
    red, blue = LUMA_WEIGHTS[colorspace]
    unit, green = 1 << 13, 1 - red - blue
    red_v, blue_u = ((2 - 2 * weight) * unit * (1 if is_full else 255 / 224) for weight in (red, blue))
    black, luma = (0, unit) if is_full else (16 * 8, round(unit * 255 / 219))
    green_u, green_v = -blue_u * blue / green, -red_v * red / green
    return black, luma, round(red_v), round(green_u), round(green_v), round(blue_u)
