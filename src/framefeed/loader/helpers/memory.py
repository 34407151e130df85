"""Arrays that a helper writes and the trainer keeps, with no copy.

Each large array lies in a memory file of its own, which both have mapped and neither keeps open. The trainer
gives one back by setting its byte in a ledger that both have mapped too, which a finaliser can safely do.
"""

import os
import pickle
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.pixels.output import MIN_RECYCLED_BYTES, BufferPool
from framefeed.storage.mapping import SharedMapping, create_memory_file

# A process may have only so many mappings. A trainer that keeps more arrays than this gets copies.
MAX_BUFFERS = 1024
_RETURNED, _FORKED = 1, 2

Parcel = tuple[bytes, list[tuple[int, int]]]
"""A pickle, and the number and used length of each buffer that it refers to."""


def memory_file(name: str, size: int) -> int:
    descriptor = create_memory_file(f"ff-{name}")
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Lender(BufferPool):
    """A helper's end. `announce` takes a new buffer's number, size and descriptor to the trainer."""

    # Enough for a pass to end, and the next to begin, without touching fresh pages.
    _MIN_IDLE = 4

    def __init__(self, ledger: int, announce: Callable[[int, int, int], None]) -> None:
        super().__init__()
        self._ledger = SharedMapping(ledger, MAX_BUFFERS).array()
        self._announce = announce
        self._unused = list(reversed(range(MAX_BUFFERS)))
        self._numbers: dict[int, int] = {}
        """By address."""
        self._lent: dict[int, Any] = {}
        self._forked: set[int] = set()
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        self.collect()
        return super().empty(shape, dtype)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        with suppress(OSError, IndexError), ExitStack() as undo:
            undo.callback(self._unused.append, number := self._unused.pop())
            undo.callback(os.close, descriptor := memory_file("batch", size))
            mapping = SharedMapping(descriptor, size)
            undo.pop_all()
            self._announce(number, size, descriptor)
            self._numbers[mapping.address] = number
            weakref.finalize(block := mapping.array(), self._free, mapping).atexit = False
            return block
        return super()._allocate(size)

    def _may_reuse(self, block: NDArray[np.uint8]) -> bool:
        return (number := self._numbers.get(block.ctypes.data)) is not None and number not in self._forked

    def _free(self, mapping: SharedMapping) -> None:
        number = self._numbers.pop(mapping.address)
        if number not in self._forked:
            mapping.free_pages()  # The trainer's mapping outlasts this one.
        self._forked.discard(number)
        self._unused.append(number)

    def collect(self) -> None:
        """Take back what the trainer has let go of."""
        with self._lock:
            ledger = self._ledger.copy()  # The trainer may write to it at any moment.
            for number in ledger.nonzero()[0].tolist():
                if ledger[number] == _FORKED:
                    self._forked.add(number)
                self._ledger[number] = 0
                del self._lent[number]

    def pack(self, value: Any) -> Parcel:
        lent: dict[int, NDArray[np.uint8]] = {}

        def goes_inline(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            if len(array) < MIN_RECYCLED_BYTES:
                return True
            if array.ctypes.data not in self._numbers:  # A column.
                array, column = self.empty(array.shape, array.dtype), array
                array[:] = column
            if (number := self._numbers.get(array.ctypes.data)) is not None:
                lent[number] = array
            return number is None

        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=goes_inline)
        self._lent.update(lent)
        return data, [(number, len(array)) for number, array in lent.items()]


# Note [Buffers at a fork]
# Parent and child must each keep a batch as it was, whatever the other writes or drops. So just before a
# fork, every buffer in use becomes a private mapping of its file, and its helper never writes to that again.
_in_use: dict[int, tuple["Borrower", int]] = {}
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    with suppress(KeyError):
        while True:
            borrower, number = _in_use.popitem()[1]
            borrower.mappings.pop(number).make_private()
            borrower.ledger[number] = _FORKED


os.register_at_fork(before=_before_fork, after_in_parent=_forking.release, after_in_child=_forking.release)


def _give_back(key: int, in_use: dict[int, Any] = _in_use) -> None:
    if entry := in_use.pop(key, None):
        borrower, number = entry
        borrower.ledger[number] = _RETURNED


class Borrower:
    """The trainer's end. Used by the one thread that receives from that helper."""

    def __init__(self, ledger: int) -> None:
        self.ledger = SharedMapping(ledger, MAX_BUFFERS).array()
        self.mappings: dict[int, SharedMapping] = {}

    def add(self, descriptor: int, number: int, size: int) -> None:
        try:
            self.mappings[number] = SharedMapping(descriptor, size, may_go_private=True)
        finally:
            os.close(descriptor)

    def unpack(self, parcel: Parcel) -> Any:
        data, buffers = parcel
        with _forking:
            leases = [self._lease(number)[:length] for number, length in buffers]
        return pickle.loads(data, buffers=leases)

    def _lease(self, number: int) -> NDArray[np.uint8]:
        mapping = self.mappings[number]
        _in_use[mapping.address] = self, number
        weakref.finalize(lease := mapping.array(), _give_back, mapping.address).atexit = False
        return lease
