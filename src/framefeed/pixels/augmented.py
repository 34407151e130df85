"""The deliver stage under an `Augment`: each slot gets its picture through its own sample's draw."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError
from framefeed.pixels import kernel
from framefeed.pixels.augment import Augment, settings_of
from framefeed.pixels.compact import compact, shape_of
from framefeed.pixels.convert import PixelFormat, Size, convert, fitted_size
from framefeed.pixels.draws import Draws
from framefeed.pixels.output import ArrayOutput, BufferPool, Rendering
from framefeed.pixels.picture import UPRIGHT, Orientation, Picture, upright

if TYPE_CHECKING:
    from framefeed.pixels._kernel import Job

# Pictures are shrunk before they are cropped, cached or not, so that a cache holds less and changes nothing.
# With no more pixels than the smallest crop has, the two resizes would blur. With twice as many, 4:2:0 takes
# the bytes that those would as RGB, and stays well within the tolerance. Below this side it would not.
_MARGIN = math.sqrt(2)
_MIN_KEPT_SIDE = 192
_WORTH_SHRINKING = 0.75
_UINT8 = np.dtype(np.uint8)


def with_augment(pixels: PixelFormat, augment: Augment, stored: Size) -> PixelFormat:
    """The format of a camera whose pictures are declared to be of size `stored`."""
    shares = settings_of(augment)[0].crop.smallest_sides
    needed = (_MARGIN * side / share for side, share in zip(fitted_size(stored, pixels, UPRIGHT), shares))
    height, width = (
        min(most, 4 * math.ceil(max(side, _MIN_KEPT_SIDE) / 4)) for side, most in zip(needed, stored)
    )
    is_worth_it = height * width <= _WORTH_SHRINKING * math.prod(stored)
    shrinks = pixels.content == "rgb" and is_worth_it and max(stored) <= kernel.MAX_SIDE
    return replace(pixels, augment=augment, shrink=(stored, (height, width)) if shrinks else None)


def check_kind(wanted: PixelFormat, channels: int, dtype: np.dtype[Any], size: Size) -> None:
    if wanted.content != "depth" and (channels, dtype) != (3, _UINT8):
        cause = f"takes 8-bit RGB or depth, but this picture has {channels} channel(s) of {dtype}"
    elif wanted.content == "depth" and channels != 1:
        cause = f"takes depth in one channel, but this picture has {channels}"
    elif max(*size, *(wanted.size or ())) > kernel.MAX_SIDE:
        cause = f"takes sides of up to {kernel.MAX_SIDE} pixels"
    else:
        return
    remedy = "Give augment= a dict by camera, without this one."
    raise BadValueError(f"Augment {cause}.", kind="unsupported", remedy=remedy)


class AugmentedOutput(ArrayOutput):
    def __init__(self, pixels: PixelFormat, block_len: int, buffers: BufferPool, draws: Draws) -> None:
        super().__init__(pixels, block_len, buffers)
        self._window_len = draws.window_len
        self._plan = cache(partial(_rendering, pixels, draws))

    def begin_put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> "list[Job]":
        wanted = self.wanted
        picture = compact(picture, self.pixels, orientation)
        if wanted.rotate and any(orientation):
            planes = convert(picture, self.pixels, UPRIGHT)
            picture = np.array([upright(plane, orientation) for plane in planes])
        shape = shape_of(picture)
        rendering = self._plan(shape, getattr(picture, "dtype", _UINT8), not orientation.transpose)
        if wanted.content == "depth" and wanted.to_float and isinstance(picture, np.ndarray):
            codes, picture = picture, np.empty(shape, np.float32)
            wanted.to_float(codes[0], picture[0])
        return self._jobs(picture, rendering, [slot // self._window_len for slot in slots], slots)


def _rendering(
    wanted: PixelFormat, draws: Draws, shape: tuple[int, ...], dtype: np.dtype[Any], may_be_shrunk: bool
) -> Rendering:
    return Rendering.of(wanted, shape[0], *plan_programs(wanted, draws, shape, dtype, may_be_shrunk))


def plan_programs(
    wanted: PixelFormat, draws: Draws, shape: tuple[int, ...], dtype: np.dtype[Any], may_be_shrunk: bool
) -> tuple[Size, NDArray[np.void]]:
    """The size at which upright pictures of one kind leave, and each sample's program for them."""
    size = shape[1], shape[2]
    check_kind(wanted, shape[0], dtype, size)
    whole = wanted.shrink[0] if may_be_shrunk and wanted.shrink and wanted.shrink[1] == size else size
    fitted = fitted_size(whole, wanted, UPRIGHT)
    return fitted, draws.programs(whole, size, fitted)
