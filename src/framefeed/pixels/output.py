"""The output of a read: its memory, and how each picture is converted once and written to its places."""

import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from functools import cache, partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.errors import Advice, BadValueError
from framefeed.pixels import kernel
from framefeed.pixels.convert import PixelFormat, Planes, Size, convert, kernel_is_exact, unit_floats
from framefeed.pixels.draws import whole_picture
from framefeed.pixels.picture import Orientation, Picture, upright
from framefeed.process import ProcessLocal

if TYPE_CHECKING:
    from framefeed.pixels._kernel import Job, Layout

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


# The allocator recycles smaller blocks by itself.
MIN_RECYCLED_BYTES = 1 << 17
MAX_IDLE_BYTES = 1 << 28


class BufferPool:
    """Memory for outputs, which is used again once the caller has let go of it.

    The first touch of fresh pages costs more than converting a frame into them. The pool keeps up to
    `MAX_IDLE_BYTES` of released memory, or two blocks of each size if that is more. It is thread-safe
    without a lock: a garbage collection may release a block in the middle of any call.
    """

    _MAX_SIZES = 8
    _MIN_IDLE = 2

    def __init__(self) -> None:
        self._idle: dict[int, deque[NDArray[np.uint8]]] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_RECYCLED_BYTES:
            return np.empty(shape, dtype)
        idle = self._idle.get(size)
        if idle is None:
            if len(self._idle) >= self._MAX_SIZES:
                self.clear()
            idle = self._idle[size] = deque(maxlen=max(self._MIN_IDLE, MAX_IDLE_BYTES // size))
        try:
            block = idle.pop()
        except IndexError:
            block = self._allocate(size)
        # The memoryview makes `lease`, not `block`, the base that every view and tensor keeps alive.
        lease = np.frombuffer(block.data, dtype)
        weakref.finalize(lease, self._release, block).atexit = False
        return lease.reshape(shape)

    def clear(self) -> None:
        self._idle = {}

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        return np.empty(size, np.uint8)

    def _may_reuse(self, block: NDArray[np.uint8]) -> bool:
        return True

    def _release(self, block: NDArray[np.uint8]) -> None:
        if (idle := self._idle.get(len(block))) is not None and self._may_reuse(block):
            idle.append(block)


process_buffers = ProcessLocal(BufferPool)


class OutputBuffer(ABC):
    """The output of a read: blocks of `block_len` frames each. Slots count frames through all blocks.

    A block is one independent array, such as a whole batch or one sample's window. It gets its memory,
    and its shape, from the first picture that reaches it.
    """

    def __init__(self, pixels: PixelFormat, block_len: int) -> None:
        self.wanted = pixels
        self.pixels = pixels.before_augment
        """The form in which its frames are kept."""
        self.block_len = block_len

    @abstractmethod
    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        """Called from many decode threads at once, never twice for one slot."""

    def begin_put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> "list[Job]":
        """As `put`, but it may leave jobs for the kernel, which can then do many pictures in one call."""
        self.put(picture, orientation, slots)
        return []

    def join(self, first: Self) -> None:
        """Before any picture: write to the blocks of another output, which is the one to `take` them from."""
        raise NotImplementedError

    @abstractmethod
    def take(self, block: int) -> Any:
        """Hand over a finished block of `block_len` frames, and forget it."""


def check_same_kind(
    shape: tuple[int, ...], dtype: np.dtype[Any], other_shape: tuple[int, ...], other_dtype: np.dtype[Any]
) -> None:
    if shape != other_shape:
        raise BadValueError(
            f"pictures of shapes {shape} and {other_shape} cannot share one array.",
            kind="mixed_sizes",
            remedy=Advice(
                "Pass image_size=(height, width), or read them separately.",
                "Pass --image-size to bench or train.",
            ),
        )
    if dtype != other_dtype:
        raise BadValueError(
            f"{dtype} and {other_dtype} pictures cannot share one array. Read them separately."
        )


class Rendering(NamedTuple):
    """How the kernel writes one kind of picture to an output."""

    programs: NDArray[np.void]
    layout: "Layout"
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, wanted: PixelFormat, channels: int, fitted: Size, programs: NDArray[np.void]) -> "Rendering":
        is_float = wanted.to_float is not None
        layout = (*(wanted.size or fitted), *wanted.corner(fitted), *fitted, is_float, wanted.channels_last)
        return cls(programs, layout, wanted.frame_shape(channels, fitted), _FLOAT32 if is_float else _UINT8)


def _unchanged_rendering(wanted: PixelFormat, size: Size) -> Rendering:
    return Rendering.of(wanted, 3, size, whole_picture(size))


class ArrayOutput(OutputBuffer):
    """Blocks are NumPy arrays."""

    def __init__(self, pixels: PixelFormat, block_len: int, buffers: BufferPool) -> None:
        super().__init__(pixels, block_len)
        self._buffers = buffers
        self._blocks: dict[int, NDArray[Any]] = {}
        self._lock = threading.Lock()
        self._unchanged = cache(partial(_unchanged_rendering, pixels))
        self._renderings: dict[tuple[Any, ...], Rendering | None] = {}
        is_plain = pixels.content == "rgb" and not (pixels.bgr or pixels.adjustment)
        self._is_full_rgb = is_plain and pixels.to_float in (None, unit_floats)

    def join(self, first: "ArrayOutput") -> None:
        self._blocks, self._lock = first._blocks, first._lock

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        kernel.render(self.begin_put(picture, orientation, slots))

    def begin_put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> "list[Job]":
        wanted = self.wanted
        turned = wanted.rotate and any(orientation)
        is_plain = self._is_full_rgb and not turned
        if is_plain and not isinstance(picture, np.ndarray) and (rendering := self._whole_rendering(picture)):
            # Converting again, from planes that are in the processor's cache, is quicker than a copy.
            return self._jobs(picture, rendering, repeat(0), slots)
        planes = convert(picture, wanted, orientation)[:: -1 if wanted.bgr else 1]
        if not turned and wanted.to_float in (None, unit_floats) and kernel.can_unpack(planes):
            return self._jobs(planes, self._unchanged(planes.shape[1:]), repeat(0), slots)
        first = self._write([upright(p, orientation) for p in planes] if turned else planes, slots[0])
        for slot in slots[1:]:
            self._frame(slot, first.shape, first.dtype)[...] = first
        return []

    def _whole_rendering(self, frame: av.VideoFrame) -> Rendering | None:
        """None unless the kernel gives exactly what FFmpeg would."""
        size = frame.height, frame.width
        kind = frame.format.name, size, frame.colorspace, frame.color_range, frame.interlaced_frame
        if kind not in self._renderings:
            is_exact = self.wanted.size in (None, size) and kernel_is_exact(frame)
            self._renderings[kind] = self._unchanged(size) if is_exact else None
        return self._renderings[kind]

    def _jobs(
        self, picture: Picture, rendering: Rendering, numbers: Iterable[int], slots: list[int]
    ) -> "list[Job]":
        """Each slot gets the picture through the program of that number."""
        planes, length = kernel.planes_of(picture), self.block_len
        programs, layout, shape, dtype = rendering
        return [
            (planes, programs, number, layout, self._block(slot // length, shape, dtype), slot % length)
            for number, slot in zip(numbers, slots)
        ]

    def _write(self, planes: Planes, slot: int) -> NDArray[Any]:
        wanted = self.wanted
        height, width = planes[0].shape
        shape = wanted.frame_shape(len(planes), (height, width))
        frame = self._frame(slot, shape, _FLOAT32 if wanted.to_float else planes[0].dtype)
        inner = frame.transpose(2, 0, 1) if wanted.channels_last else frame
        if inner.shape[1:] != (height, width):
            frame.fill(0)
            top, left = wanted.corner((height, width))
            inner = inner[:, top : top + height, left : left + width]
        for channel, plane in enumerate(planes):
            if wanted.to_float:
                wanted.to_float(plane, inner[channel])
            else:
                inner[channel] = plane
        return frame

    def _frame(self, slot: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        frame: NDArray[Any] = self._block(slot // self.block_len, shape, dtype)[slot % self.block_len]
        return frame

    def _block(self, number: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        block = self._blocks.get(number)
        if block is None:
            with self._lock:
                if number not in self._blocks:
                    self._blocks[number] = self._buffers.empty((self.block_len, *shape), dtype)
                block = self._blocks[number]
        check_same_kind(block.shape[1:], block.dtype, shape, dtype)
        return block

    def take(self, block: int) -> NDArray[Any]:
        return self._blocks.pop(block)
