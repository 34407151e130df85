"""The frames that look-ahead holds, in one memory file that a rank's helpers or workers all map.

Time is counted in ticks, one for each batch, and goes on from one pass to the next.
"""

import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Self
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.pixels.compact import PADDING, FrameLayout, pack, unpack
from framefeed.pixels.picture import Picture
from framefeed.process import ProcessLocal
from framefeed.samples.spans import counting
from framefeed.storage.mapping import HAS_MEMORY_FILES, SharedMapping, create_memory_file

# Note [Held frames stay whole]
# A slot gets another frame only if nobody is writing it, and the trainer has been handed every batch that
# has found it. A frame is written without the lock, and marked ready only once its whole run has decoded
# with no damage. After a pass that did not end well, as when a helper died, the table is never used again.
EMPTY, READY, _WRITTEN_BY = 0, 1, 2
"""A slot's state. One that is reserved has `_WRITTEN_BY` plus the tick of the batch that will write it."""
NEVER = 1 << 60

_LIMIT, _USED, _PROMISED, _TOP, _REACH, _HAND, _SCHEDULE, _RUNS = range(8)
_RUN_UNITS = 256
_WAYS = 8
_SIZES = 256
_SCANNED_SLOTS = 4096
_TICK_BITS = 21
_ALIGNMENT = 64
_tables: ProcessLocal["weakref.WeakValueDictionary[str, FrameTable]"] = ProcessLocal(
    weakref.WeakValueDictionary
)


class Clock(NamedTuple):
    tick: int
    """That of the batch that asks."""
    delivered: int
    """The trainer has had every batch before this tick."""


class TableShape(NamedTuple):
    capacity: int
    """The most bytes of frames."""
    slots: int
    horizon: int
    """The most samples in a schedule."""
    least_pixels: int = 0
    """A batch holds nothing unless the later samples near it have this many in their GOPs."""


def slot_bytes(frame_bytes: int) -> int:
    return -(-(frame_bytes + PADDING) // _ALIGNMENT) * _ALIGNMENT


class FrameTable:
    """Thread-safe. It pickles as the way to map it again, which gives None once its maker has dropped it.

    A frame's key is two numbers: 128 bits that stand for its stream and pixel format, plus its packet.
    Slot 0 stands for none. Memory is taken only as frames are written.
    """

    def __init__(self, shape: TableShape, name: str, descriptor: int, origin: str) -> None:
        """Takes over `descriptor`. Other processes open the path `origin`."""
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.shape, self._name, self._descriptor, self._origin = shape, name, descriptor, origin
        self._lock = threading.Lock()
        count = shape.slots + 1
        lengths = [8, _SIZES, 2 * (shape.horizon + 2), 7 * count, count * _WAYS // 2, count * 3]
        edges = np.cumsum([0, *lengths])
        self._first_byte = slot_bytes(8 * int(edges[-1]))
        if not os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, self._first_byte + shape.capacity)
        self._mapping = SharedMapping(descriptor, self._first_byte + shape.capacity)
        self._memory, self._has_huge_pages = self._mapping.array(), HAS_MEMORY_FILES
        parts = np.split(self._memory[: 8 * edges[-1]].view(np.int64), edges[1:-1])
        self._header, self._sizes, self._schedules = parts[0], parts[1], parts[2].reshape(2, -1)
        columns = parts[3].reshape(7, count)
        self._high, self._low, self._state, self._due, self._pinned, self._offset, self._size = columns
        self._buckets = parts[4].view(np.int32).reshape(count, _WAYS)
        self._layouts = parts[5].view(np.int32).reshape(count, -1)
        _tables.get()[name] = self

    @classmethod
    def new(cls, shape: TableShape) -> Self:
        name = f"ff-held-{uuid4().hex}"
        if HAS_MEMORY_FILES:
            descriptor = create_memory_file(name)
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        table = cls(shape, name, descriptor, f"/proc/{os.getpid()}/fd/{descriptor}")
        table._header[[_LIMIT, _USED, _REACH]] = shape.capacity, 1, 1 << _TICK_BITS
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return _mapped, (self.shape, self._name, self._origin)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Needed for `find`, `renew` and `reserve`. The trainer's own thread never takes it."""
        with self._lock:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    @property
    def used_bytes(self) -> int:
        return int(self._header[_PROMISED])

    def limit_to(self, size: int) -> None:
        """Take no more memory once this much is used."""
        self._header[_LIMIT] = min(size, self.shape.capacity)

    @property
    def runs_a_batch(self) -> float:
        """How many long GOPs the latest batches have had to decode, on average. It is 0 if none has."""
        return int(self._header[_RUNS]) / _RUN_UNITS

    def count_runs(self, count: int) -> None:
        mean = int(self._header[_RUNS]) or count * _RUN_UNITS
        self._header[_RUNS] = mean + (count * _RUN_UNITS - mean) // 8

    def set_schedule(self, rows: IntArray, ticks: IntArray) -> None:
        """Say when the samples of these rows come, in the order of their ticks. It is only advice."""
        spare = 1 - self._header[_SCHEDULE]
        count = min(self.shape.horizon, int(ticks.searchsorted(ticks[0] + (1 << _TICK_BITS))))
        self._schedules[spare, :2] = ticks[0], count
        self._schedules[spare, 2 : 2 + count] = np.sort((rows << _TICK_BITS | ticks - ticks[0])[:count])
        self._header[_SCHEDULE] = spare

    def scheduled(self, firsts: IntArray, stops: IntArray, clock: Clock) -> tuple[IntArray, IntArray]:
        """The rows and ticks of the other batches' samples in these rising ranges of rows, within reach."""
        schedule = self._schedules[self._header[_SCHEDULE]]
        first_tick, entries = int(schedule[0]), schedule[2 : 2 + schedule[1]]
        begins, ends = entries.searchsorted(firsts << _TICK_BITS), entries.searchsorted(stops << _TICK_BITS)
        begins[1:] = np.maximum(begins[1:], ends[:-1])
        found = entries[counting(begins, np.maximum(0, ends - begins))]
        ticks = (found & (1 << _TICK_BITS) - 1) + first_tick
        is_near = (
            (ticks >= clock.delivered) & (ticks != clock.tick) & (ticks <= clock.tick + self._header[_REACH])
        )
        return found[is_near] >> _TICK_BITS, ticks[is_near]

    def find(self, high: IntArray, low: IntArray) -> IntArray:
        """The slot of each of these keys that is ready or reserved, or else 0."""
        ways = self._buckets[low % len(self._buckets)]
        slots: IntArray = (ways * ((self._low[ways] == low[:, None]) & (self._state[ways] != EMPTY))).max(
            axis=1
        )
        slots *= self._high[slots] == high
        return slots

    def pin(self, slots: IntArray, tick: int) -> None:
        """Keep these slots' frames until the trainer has had this batch."""
        self._pinned[slots] = np.maximum(self._pinned[slots], tick)

    def writers(self, slots: IntArray) -> IntArray:
        """The tick of the batch that is still to write each of these slots, or else a negative number."""
        return self._state[slots] - _WRITTEN_BY

    def is_ready(self, slots: IntArray) -> NDArray[np.bool_]:
        return np.equal(self._state[slots], READY)

    def renew(self, slots: IntArray, dues: IntArray, tick: int) -> None:
        """Note that these slots' frames are needed at these ticks."""
        # A batch that has been planned already has noted the use that comes after its own.
        slots, dues = slots[is_new := dues > self._pinned[slots]], dues[is_new]
        old = self._due[slots]
        self._due[slots] = np.where(old <= tick, dues, np.minimum(old, dues))

    def expected_size(self, camera: int, estimate: int) -> int:
        """The size of slot that the camera with this number last needed."""
        return int(self._sizes[camera % _SIZES]) or slot_bytes(estimate)

    def reserve(self, high: IntArray, low: IntArray, dues: IntArray, size: int, clock: Clock) -> IntArray:
        """Slots for the first few of these frames, which come in the order in which they are needed.

        They take the slots of frames that are needed no more, then fresh ones, and then those of frames
        that are needed later than they are.
        """
        header, used = self._header, int(self._header[_USED])
        old, old_dues = self._replaceable(len(dues), size, clock.delivered)
        spent = int(np.count_nonzero(old_dues == NEVER))
        room = min(self.shape.slots + 1 - used, int(header[_LIMIT] - header[_PROMISED]) // size)
        fresh = np.arange(used, used + max(0, min(len(dues) - spent, room)))
        slots = np.concatenate([old[:spent], fresh, old[spent:]])
        their_dues = np.concatenate([np.full(len(fresh), NEVER), old_dues])
        most = min(len(dues), len(slots))
        count = int(np.count_nonzero(dues[:most] < their_dues[:most]))
        if len(dues) <= spent + len(fresh):
            header[_REACH] = min(1 << _TICK_BITS, header[_REACH] + header[_REACH] // 32 + 1)
        else:  # Frames that are needed later than the last that is held would only be refused.
            latest = max(dues[max(0, count - 1)], their_dues[count] if count < len(slots) else 0)
            header[_REACH] = max(1, latest - clock.tick)
        header[_USED] += len(fresh)
        header[_PROMISED] += len(fresh) * size
        self._size[fresh], slots = size, slots[:count]
        self._high[slots], self._low[slots], self._due[slots] = high[:count], low[:count], dues[:count]
        self._state[slots], self._pinned[slots] = _WRITTEN_BY + clock.tick, clock.tick
        self._enter(slots)
        return slots

    def _replaceable(self, count: int, size: int, delivered: int) -> tuple[IntArray, IntArray]:
        """More than `count` slots if there are, with their frames' next uses, the latest first.

        Of a large table, each call looks at the next stretch.
        """
        used, scanned = int(self._header[_USED]), max(_SCANNED_SLOTS, 4 * count)
        first = max(1, min(int(self._header[_HAND]), used - scanned))
        part = slice(first, min(used, first + scanned))
        self._header[_HAND] = part.stop % used
        is_idle = (self._state[part] <= READY) & (self._pinned[part] < delivered)
        slots = first + (is_idle & (self._size[part] == size)).nonzero()[0]
        dues = self._due[slots]
        dues[(dues < delivered) | (self._state[slots] == EMPTY)] = NEVER
        latest = (-dues).argpartition(count)[: count + 1] if count < len(dues) else np.arange(len(dues))
        latest = latest[(-dues[latest]).argsort()]
        return slots[latest], dues[latest]

    def _enter(self, slots: IntArray) -> None:
        """Put slots in their keys' buckets. One that finds its bucket full is never found."""
        while len(slots):
            buckets = self._low[slots] % len(self._buckets)
            ways = self._buckets[buckets]
            is_stale = self._low[ways] % len(self._buckets) != buckets[:, None]
            is_free = is_stale | (self._state[ways] == EMPTY) | (ways == slots[:, None])
            has_way = is_free.any(axis=1)
            slots, buckets, way = slots[has_way], buckets[has_way], is_free.argmax(axis=1)[has_way]
            self._buckets[buckets, way] = slots
            slots = slots[self._buckets[buckets, way] != slots]

    def write(self, slot: int, camera: int, picture: Picture) -> bool:
        """Copy a compact picture into a reserved slot, and say whether it fitted."""
        layout, arrays = pack(picture)
        self._sizes[camera % _SIZES] = size = slot_bytes(length := layout.nbytes)
        if not self._offset[slot]:
            with self.locked():
                top = int(self._header[_TOP])
                if top + size > self._header[_LIMIT]:
                    return False
                self._header[_PROMISED] += size - self._size[slot]
                self._offset[slot], self._size[slot] = self._first_byte + top, size
                self._header[_TOP] = top + size
                if self._has_huge_pages:  # A refusal can be slow, so the first is taken for all.
                    begin = self._first_byte + top
                    self._has_huge_pages = self._mapping.take_huge_pages(begin, begin + size)
        if size > self._size[slot]:
            return False
        self._layouts[slot] = layout
        # Through the mapping, each fresh page would cost a fault, and be zeroed first.
        with suppress(OSError):
            return (
                os.pwritev(self._descriptor, [each.data for each in arrays], self._offset.item(slot))
                == length
            )
        return False

    def publish(self, slots: list[int]) -> None:
        # Releasing a lock and taking it again orders the frames' bytes before their states on any processor,
        # and unlike `locked` it keeps the interpreter.
        with (fence := threading.Lock()):
            pass
        with fence:
            for slot in slots:
                self._state[slot] = READY

    def release(self, slots: list[int]) -> None:
        """Give up reserved slots. It takes no lock, so a finaliser may call it."""
        self._state[slots] = EMPTY

    def load(self, slot: int) -> Picture | None:
        """The picture in a pinned slot, which borrows its memory, or None if it is not ready."""
        if self._state[slot] != READY:
            return None
        layout = FrameLayout(*self._layouts[slot].tolist())
        return unpack(layout, self._bytes(slot, layout.nbytes))

    def _bytes(self, slot: int, length: int) -> NDArray[np.uint8]:
        offset = int(self._offset[slot])
        return self._memory[offset : offset + length]


def _mapped(shape: TableShape, name: str, origin: str) -> FrameTable | None:
    if table := _tables.get().get(name):
        return table
    # Its maker may have closed the descriptor, and opened another file under the same number.
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, found := os.open(origin, os.O_PATH | os.O_CLOEXEC))
        if name in os.readlink(path := f"/proc/self/fd/{found}"):
            return FrameTable(shape, name, os.open(path, os.O_RDWR | os.O_CLOEXEC), origin)
    return None
