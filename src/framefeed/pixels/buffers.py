"""Output memory, recycled once its caller has let go.

The first touch of fresh pages costs more than converting a frame into them.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.process import ProcessLocal

# The allocator recycles smaller blocks by itself.
MIN_RECYCLED_BYTES = 1 << 17
MAX_IDLE_BYTES = 1 << 28


class BufferPool:
    """Keeps up to `MAX_IDLE_BYTES` of released memory, or two blocks of each size if that is more.

    Thread-safe without a lock: a garbage collection may release a block in the middle of any call.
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
