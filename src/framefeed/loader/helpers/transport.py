"""How data passes between the trainer's process and a helper.

- Calls and their answers are pickles on a socket (`Channel`).
- A dataset's large arrays lie in one memory file that every helper maps (`SharedPickle`).
- Each large array of a batch lies in a memory file of its own, which both processes have mapped and neither
  keeps open (`BufferLender` and `BufferBorrower`). The trainer gives one back by setting its byte in a shared
  ledger, which a finaliser can safely do.
"""

import copyreg
import io
import os
import pickle
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.loader.batch import check_fits
from framefeed.pixels.output import MIN_RECYCLED_BYTES, BufferPool
from framefeed.samples.mapping import UserFunction
from framefeed.storage.mapping import SharedMapping, create_memory_file, map_file
from framefeed.storage.shared_answers import is_for_helpers

_LENGTH_BYTES = 8
_RECEIVE_BYTES = 1 << 16


class Channel:
    """Pickled messages and descriptors over a socket. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self.socket = connection
        self.descriptors: deque[int] = deque()
        """The descriptors received so far. Each arrives no later than its message."""
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._sending = threading.Lock()
        self._received = bytearray()

    def send(self, *message: Any, descriptor: int | None = None) -> None:
        """Takes over `descriptor`. It never waits for a lock, since a finaliser may send a warning.

        A failure shows at the receiving end, as the end of the channel.
        """
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outbox.append(
            (len(data).to_bytes(_LENGTH_BYTES) + data, [] if descriptor is None else [descriptor])
        )
        while self._outbox and self._sending.acquire(blocking=False):
            try:
                if self._outbox:
                    self._write(*self._outbox.popleft())
            finally:
                self._sending.release()

    def _write(self, data: bytes, descriptors: list[int]) -> None:
        try:
            sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self.socket.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)
        except BaseException as error:
            self.end()  # Half a message may have gone.
            if not isinstance(error, OSError):
                raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def end(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def receive(self) -> tuple[Any, ...]:
        """Raises `EOFError` or `OSError` once the other end has gone."""
        received = self._received
        while len(received) < (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
            data, descriptors, _, _ = socket.recv_fds(self.socket, _RECEIVE_BYTES, 1)
            if not data:
                raise EOFError
            received += data
            self.descriptors += descriptors
        message: tuple[Any, ...] = pickle.loads(received[_LENGTH_BYTES:end])
        del received[:end]
        return message


# A process may have only so many mappings. A trainer that keeps more arrays than this gets copies.
MAX_BUFFERS = 1024
_RETURNED, _FORKED = 1, 2

PackedValue = tuple[bytes, list[tuple[int, int]]]
"""A pickle, and the number and used length of each buffer that it refers to."""


def memory_file(name: str, size: int) -> int:
    descriptor = create_memory_file(f"ff-{name}")
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class BufferLender(BufferPool):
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
        check_fits(size, "The pictures are larger than the dataset declares")
        with suppress(OSError, IndexError), ExitStack() as undo:
            undo.callback(self._unused.append, number := self._unused.pop())
            undo.callback(os.close, descriptor := memory_file("batch", size))
            mapping = SharedMapping(descriptor, size)
            undo.pop_all()
            mapping.take_huge_pages(0, size)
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

    def pack(self, value: Any) -> PackedValue:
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
_in_use: dict[int, tuple["BufferBorrower", int, SharedMapping]] = {}
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    with suppress(KeyError):
        while True:
            borrower, number, mapping = _in_use.popitem()[1]
            borrower.mappings.pop(number, None)
            mapping.make_private()
            borrower.ledger[number] = _FORKED


os.register_at_fork(before=_before_fork, after_in_parent=_forking.release, after_in_child=_forking.release)


def _give_back(key: int, in_use: dict[int, Any] = _in_use) -> None:
    if entry := in_use.pop(key, None):
        borrower, number, _ = entry
        borrower.ledger[number] = _RETURNED


class BufferBorrower:
    """The trainer's end. Used by the one thread that receives from that helper."""

    def __init__(self, ledger: int) -> None:
        self.ledger = SharedMapping(ledger, MAX_BUFFERS).array()
        self.mappings: dict[int, SharedMapping] = {}

    def add(self, descriptor: int, number: int, size: int) -> None:
        try:
            self.mappings[number] = SharedMapping(descriptor, size, may_go_private=True)
        finally:
            os.close(descriptor)

    def unpack(self, packed: PackedValue) -> Any:
        data, buffers = packed
        with _forking:
            leases = [self._lease(number)[:length] for number, length in buffers]
        return pickle.loads(data, buffers=leases)

    def _lease(self, number: int) -> NDArray[np.uint8]:
        mapping = self.mappings[number]
        _in_use[mapping.address] = self, number, mapping
        weakref.finalize(lease := mapping.array(), _give_back, mapping.address).atexit = False
        return lease


MIN_MAPPED_BYTES = 1 << 16
_ALIGNMENT = 64


class Pickled(NamedTuple):
    stream: bytes
    places: list[tuple[int, int]]
    """Where each array's bytes begin and end in the file, if there is one."""

    def load(self, descriptor: int | None) -> Any:
        """Takes over `descriptor`. Each process's changes to the arrays are its own."""
        if descriptor is None:
            return pickle.loads(self.stream)
        try:
            memory = map_file(descriptor, self.places[-1][1], as_copy=True)
        finally:
            os.close(descriptor)
        return pickle.loads(self.stream, buffers=[memory[begin:end].data for begin, end in self.places])


class SharedPickle:
    """A pickle of a value whose large arrays lie in one memory file, for every helper to map."""

    def __init__(self, value: object) -> None:
        self._descriptor: int | None = None
        self._places: list[tuple[int, int]] = []
        pickler = pickle.Pickler(
            stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL, buffer_callback=self._stays_in_stream
        )
        # A helper imports none of the user's code.
        pickler.dispatch_table = copyreg.dispatch_table | {UserFunction: lambda _: (UserFunction, (None,))}
        (context := copy_context()).run(is_for_helpers.set, True)
        context.run(pickler.dump, value)
        self.pickled = Pickled(stream.getvalue(), self._places)

    def _stays_in_stream(self, buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < MIN_MAPPED_BYTES:
            return True
        if self._descriptor is None:
            self._descriptor = memory_file("description", 0)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        end = self._places[-1][1] if self._places else 0
        with open(self._descriptor, "wb", closefd=False) as file:
            begin = file.seek(end + -end % _ALIGNMENT)
            self._places.append((begin, begin + file.write(data)))
        return False

    def descriptor(self) -> int | None:
        """A new descriptor of the memory file, if there is one."""
        return None if self._descriptor is None else os.dup(self._descriptor)
