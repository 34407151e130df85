"""The epoch of reads outside a loader, as torch's workers must see it.

A persistent worker keeps its copy of a dataset from one epoch to the next, so `set_epoch` would never reach
it. Each process therefore posts its datasets' epochs in a memory file, which its workers inherit.
"""

import itertools
import os
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from framefeed.executor import torch_worker
from framefeed.process import ProcessLocal
from framefeed.storage.mapping import HAS_MEMORY_FILES, create_memory_file

_SLOT_BYTES = 8
MAX_EPOCH = (1 << 8 * _SLOT_BYTES) - 1


class _Board:
    """The file. It is pickled only for a process that is being started."""

    def __init__(self, handed: Any = None) -> None:
        self.descriptor = handed.detach() if handed else create_memory_file("ff-epochs")
        self.offsets = itertools.count(0, _SLOT_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Board, (DupFd(self.descriptor),)


_own_board = ProcessLocal(_Board)


class Epoch:
    """One dataset's. Only torch's workers follow another process's, and only until they set their own."""

    def __init__(self, number: int = 0, slot: tuple[_Board, int] | None = None) -> None:
        self._number, self._slot, self._owner = number, slot, 0
        if slot is None:
            self.set(number)

    def __reduce__(self) -> tuple[Any, ...]:
        return Epoch, (self.get(), self._slot if get_spawning_popen() else None)

    def set(self, number: int) -> None:
        if HAS_MEMORY_FILES and self._owner != os.getpid():
            board = _own_board.get()
            self._slot, self._owner = (board, next(board.offsets)), os.getpid()
        if self._slot:
            os.pwrite(self._slot[0].descriptor, number.to_bytes(_SLOT_BYTES), self._slot[1])
        self._number = number

    def get(self) -> int:
        if self._slot and torch_worker():
            return int.from_bytes(os.pread(self._slot[0].descriptor, _SLOT_BYTES, self._slot[1]))
        return self._number

    def copied(self) -> "Epoch":
        """For a copy of its dataset. One that has come from another process still follows that."""
        return Epoch(self._number, None if self._owner == os.getpid() else self._slot)
