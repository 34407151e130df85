"""Outputs that are bound for a GPU. They keep 8-bit pictures as uint8, which is a quarter of the floats."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from framefeed.pixels import kernel
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.pixels.output import ArrayOutput, OutputBuffer, check_same_kind
from framefeed.pixels.picture import Orientation, Picture

if TYPE_CHECKING:
    from framefeed.pixels._kernel import Job


@dataclass(frozen=True)
class Levels:
    """uint8 pictures that are wanted as floats from 0 to 1. The GPU divides them by 255."""

    array: NDArray[np.uint8]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def reshape(self, *shape: int) -> "Levels":
        return Levels(self.array.reshape(shape))


class LevelsOutput(OutputBuffer):
    """A block is `Levels` if all its floats come from 8-bit colour. Otherwise it is the finished array."""

    def __init__(self, pixels: PixelFormat, make: Callable[[PixelFormat], ArrayOutput]) -> None:
        self._finished, self._levels = make(pixels), make(replace(pixels, to_float=None))
        super().__init__(pixels, self._finished.block_len)
        self._takes_levels = pixels.content == "rgb" and pixels.to_float is unit_floats
        self._is_blank = False
        self._finished_places: dict[int, set[int]] = defaultdict(set)
        """By block, the frames that are not levels, such as depth or 16-bit grey."""

    def join(self, first: "LevelsOutput") -> None:
        self._finished.join(first._finished)
        self._levels.join(first._levels)
        self._finished_places = first._finished_places
        # Only the zeros of a mixture's missing camera join floats without being converted to them.
        self._is_blank = first._takes_levels and not self.wanted.to_float

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        kernel.render(self.begin_put(picture, orientation, slots))

    def begin_put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> "list[Job]":
        if self._is_blank and isinstance(picture, np.ndarray):
            return self._levels.begin_put(picture.astype(np.uint8), orientation, slots)
        if self._takes_levels and getattr(picture, "dtype", np.uint8) == np.uint8:
            return self._levels.begin_put(picture, orientation, slots)
        for slot in slots:
            self._finished_places[slot // self.block_len].add(slot % self.block_len)
        return self._finished.begin_put(picture, orientation, slots)

    def take(self, block: int) -> Levels | NDArray[Any]:
        if not (places := self._finished_places.pop(block, None)):
            return Levels(self._levels.take(block))
        finished = self._finished.take(block)
        if len(places) < self.block_len:
            levels = self._levels.take(block)
            check_same_kind(finished.shape[1:], finished.dtype, levels.shape[1:], np.dtype(np.float32))
            for place in set(range(self.block_len)) - places:
                unit_floats(levels[place], finished[place])
        return finished
