"""Deliver: convert each picture once, and write it to its places in the output."""

import threading
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.engine.buffers import BufferPool
from framefeed.engine.codecs import Picture
from framefeed.engine.index import Orientation
from framefeed.engine.pixels import PixelFormat, Planes, convert, planar_converter
from framefeed.errors import BadValueError

_UINT8 = np.dtype(np.uint8)


class Canvas(ABC):
    """The output of a read: blocks of `block_len` frames each. Slots count frames through all blocks.

    A block is one independent array, such as a whole batch or one sample's window. It gets its memory,
    and its shape, from the first picture that reaches it.
    """

    def __init__(self, pixels: PixelFormat, block_len: int) -> None:
        self.pixels = pixels
        self.block_len = block_len

    @abstractmethod
    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        """Called from many decode threads at once, never twice for one slot."""

    @abstractmethod
    def take(self, block: int) -> Any:
        """Hand over a finished block, of shape (block_len, channels, height, width), and forget it."""


def check_same_kind(
    shape: tuple[int, ...], dtype: np.dtype[Any], other_shape: tuple[int, ...], other_dtype: np.dtype[Any]
) -> None:
    if shape != other_shape:
        raise BadValueError(
            f"pictures of shapes {shape} and {other_shape} cannot share one array. "
            "Pass image_size=(height, width), or read them separately."
        )
    if dtype != other_dtype:
        raise BadValueError(
            f"{dtype} and {other_dtype} pictures cannot share one array. Read them separately."
        )


class ArrayCanvas(Canvas):
    """Blocks are NumPy arrays."""

    def __init__(self, pixels: PixelFormat, block_len: int, buffers: BufferPool) -> None:
        super().__init__(pixels, block_len)
        self._buffers = buffers
        self._blocks: dict[int, NDArray[Any]] = {}
        self._lock = threading.Lock()
        self._takes_rgb = pixels.content == "rgb" and not (pixels.bgr or pixels.to_float or pixels.size)

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        wanted = self.pixels
        turned = wanted.rotate and any(orientation)
        is_plain = self._takes_rgb and not turned
        if is_plain and not isinstance(picture, np.ndarray) and (converter := planar_converter(picture)):
            first = self._frame(slots[0], converter.shape, _UINT8)
            converter.convert(picture, first)
        else:
            planes = convert(picture, wanted, orientation)[:: -1 if wanted.bgr else 1]
            first = self._write([_upright(p, orientation) for p in planes] if turned else planes, slots[0])
        for slot in slots[1:]:
            self._frame(slot, first.shape, first.dtype)[...] = first

    def _write(self, planes: Planes, slot: int) -> NDArray[Any]:
        wanted = self.pixels
        height, width = planes[0].shape
        shape = (len(planes), *(wanted.size or (height, width)))
        frame = inner = self._frame(slot, shape, np.dtype(np.float32) if wanted.to_float else planes[0].dtype)
        if shape[1:] != (height, width):
            frame.fill(0)
            top, left = (shape[1] - height) // 2, (shape[2] - width) // 2
            inner = frame[:, top : top + height, left : left + width]
        for channel, plane in enumerate(planes):
            if wanted.to_float:
                wanted.to_float(plane, inner[channel])
            else:
                inner[channel] = plane
        return frame

    def _frame(self, slot: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        number, position = divmod(slot, self.block_len)
        block = self._blocks.get(number)
        if block is None:
            with self._lock:
                if number not in self._blocks:
                    self._blocks[number] = self._buffers.empty((self.block_len, *shape), dtype)
                block = self._blocks[number]
        frame: NDArray[Any] = block[position]
        check_same_kind(frame.shape, frame.dtype, shape, dtype)
        return frame

    def take(self, block: int) -> NDArray[Any]:
        return self._blocks.pop(block)


def _upright(plane: NDArray[Any], orientation: Orientation) -> NDArray[Any]:
    if orientation.transpose:
        plane = plane.T
    return plane[:: -1 if orientation.flip_rows else 1, :: -1 if orientation.flip_columns else 1]
