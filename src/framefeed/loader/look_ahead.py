"""Look-ahead: when a GOP is decoded for one batch, its frames that later batches need soonest are held.

The trainer's process writes the coming order into a `FrameTable` (`LookAhead`). Whichever process plans a
batch then looks its frames up there, and reserves slots for the others in its GOPs (`BatchLookAhead`).
Holding only ever saves time: a frame that is not held is decoded, and that read reports any error.
"""

import hashlib
import math
import os
import struct
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from framefeed import cgroups
from framefeed.arguments import IntArray
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine, Request
from framefeed.engine.plan import Targets, group_edges
from framefeed.engine.store import HeldFrames, Load, Reservation, partition_key
from framefeed.errors import FramefeedError
from framefeed.executor import check_stop, local_ranks
from framefeed.loader.frame_table import NEVER, Clock, FrameTable, TableShape, slot_bytes
from framefeed.loader.order import BatchOrder
from framefeed.pixels.compact import compact
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.picture import Orientation, Picture
from framefeed.process import ProcessLocal
from framefeed.samples.indices import BatchIndices
from framefeed.samples.samples import Samples
from framefeed.storage.mapping import HAS_MEMORY_FILES
from framefeed.storage.shared_file import available_memory, byte_count

AUTO_BYTES = 1 << 30
# The order is looked at this many times as far as the memory holds samples, within these bounds.
_HORIZON_FACTOR, _MIN_HORIZON, _MAX_HORIZON = 64, 1 << 15, 1 << 20
_MAX_SLOTS = 1 << 21
# With fewer later samples near a batch than this share of its own, finding their frames would not pay.
_LEAST_SHARE = 1 / 16
# Nor does it pay to spare the decoder fewer pixels than this, where "auto" cannot hold the whole dataset.
# A packet costs as much as some pixels, whatever its size.
_LEAST_PIXELS, _PACKET_PIXELS = 250_000, 16_000
# With GOPs this long, a batch that finds most of its frames is left with a few long runs. To keep the
# threads busy, each needs several among the batches that are under way.
_SPARSE_RUNS_GOP, _RUNS_A_THREAD = 16, 5
_MAX_NEARBY_FRAMES = 1 << 17
_WRITER_PATIENCE_S = 60
_POLL_S = 0.001
_sharers: ProcessLocal["weakref.WeakSet[LookAhead]"] = ProcessLocal(weakref.WeakSet)
"""Those that divide this rank's `AUTO_BYTES`."""


class _Driver(Protocol):
    @property
    def samples(self) -> Samples: ...

    def rows(self, indices: BatchIndices, *, with_offsets: bool) -> BatchIndices: ...


class Ticket(NamedTuple):
    """What goes with a batch to the process that plans it."""

    table: FrameTable | None
    clock: Clock
    is_planned_early: bool
    """Whether later batches may have reserved slots long before they are decoded."""


def _window_span(samples: Samples) -> int:
    """How many rows apart two samples can be that need one frame."""
    steps = [samples.steps[key] if key in samples.steps else np.zeros(1) for key in samples.cameras]
    return int(np.ptp(np.concatenate(steps))) if steps else 0


def _spare_memory(samples: Samples) -> int:
    """This rank's part of a quarter of the memory that the cache and the rows leave."""
    free = available_memory() if HAS_MEMORY_FILES else cgroups.total_memory() // 2
    left = free - samples.source.resident_bytes - (samples.cache.memory_to_come() if samples.cache else 0)
    return max(0, left) // 4 // local_ranks()


class LookAhead:
    """A loader's held frames, in the trainer's process. One pass at a time has it. It pickles empty."""

    def __init__(self, size: int | str | None, blocks: tuple[int, int] | None) -> None:
        """`blocks` has the number and size of the blocks that a block shuffle mixes."""
        self._given, self._blocks = size, blocks
        self._size = None if isinstance(size, str) and size == "auto" else byte_count("look_ahead", size or 0)
        self._table: FrameTable | None = None
        self._order: BatchOrder | None = None
        """That of the pass that has it."""
        self._pid, self._next_tick = os.getpid(), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return LookAhead, (self._given, self._blocks)

    def begin_pass(self, order: BatchOrder, first: int) -> None:
        """Take it over, from any pass that has not come to its end."""
        if self._order or self._pid != os.getpid():
            self._table = None
        self._pid, self._first, self._first_tick = os.getpid(), first, self._next_tick - first
        self._scheduled_until, self._looked_at, self._has_no_room = 0, -1, False
        self._order = order
        if self._table:
            _divide_memory()

    def end_pass(self, order: BatchOrder, stop: int) -> None:
        """The pass has had all of its batches, the last before `stop`. It leaves its frames for the next."""
        if order is self._order:
            self._order, self._next_tick = None, self._first_tick + stop
            _divide_memory()

    def cancel_pass(self, order: BatchOrder) -> None:
        """See Note [Held frames stay whole] and Note [Finalisers only signal]."""
        if order is self._order:
            self._table = self._order = None

    def clear(self) -> None:
        """Let go of the frames. Batches that are under way keep them until they end."""
        self._table = None

    def ticket(
        self, order: BatchOrder, driver: "_Driver", number: int, delivered: int, is_planned_early: bool
    ) -> Ticket | None:
        """For a batch that is about to be planned, when the trainer has had those before `delivered`."""
        if self._size == 0 or not order.is_foreseeable:
            return None
        if self._order is None:
            self.begin_pass(order, delivered)
        if order is not self._order or self._has_no_room:
            return None
        if (table := self._table) is None:
            if number == self._first and not self._blocks:  # Holding would delay the first batch.
                return None
            self._scheduled_until, self._looked_at = 0, -1
            self._table = table = self._new_table(driver.samples)
            self._has_no_room = table is None
            _divide_memory()
        if table and self._looked_at != delivered:
            self._looked_at = delivered
            self._schedule(table, order, driver, delivered)
        return Ticket(table, Clock(self._first_tick + number, self._first_tick + delivered), is_planned_early)

    def batches_to_fill(self, threads: int, samples: Samples, batch_size: int) -> int:
        """How many batches must be under way for every thread to have work, or 0 if the usual few do.

        Their frames cannot be replaced meanwhile, so they may take only a quarter of the table.
        """
        if (table := self._table) is None or not (runs := table.runs_a_batch):
            return 0
        fitting = table.shape.capacity // 4 // (batch_size * samples.sample_bytes(samples.cameras))
        return min(round(_RUNS_A_THREAD * threads / runs), fitting)

    def _schedule(self, table: FrameTable, order: BatchOrder, driver: "_Driver", delivered: int) -> None:
        """Write the coming order anew whenever twice as much of it is known as the table has left."""
        # A short look keeps the trainer's thread free for the first batch.
        samples = _MIN_HORIZON if delivered == self._first else table.shape.horizon
        known, is_all = order.foresee(delivered, samples)
        news = known - self._scheduled_until
        if news > 0 and (is_all or news >= self._scheduled_until - delivered):
            self._scheduled_until = known
            if parts := order.upcoming(delivered, known):
                rows = np.concatenate([driver.rows(indices, with_offsets=False).rows for indices, _ in parts])
                table.set_schedule(rows, np.concatenate([numbers for _, numbers in parts]) + self._first_tick)

    def _new_table(self, samples: Samples) -> FrameTable | None:
        sizes = [slot_bytes(camera.frame_bytes(is_held=True)) for camera in samples.cameras.values()]
        row_bytes, capacity = sum(sizes), self._size
        _sharers.get().discard(self)
        if capacity is None:
            blocks, length = self._blocks or (0, 0)
            # Blocks that end overlap with those that begin, and with the batches that are under way.
            needed = blocks * (length + _window_span(samples)) * row_bytes * 5 // 4
            capacity = min(max(AUTO_BYTES, needed), _spare_memory(samples))
            if capacity <= AUTO_BYTES:
                _sharers.get().add(self)
        if not sizes or capacity < min(sizes):
            return None
        rows = int(samples.source.edges[-1])
        slots = min(2 * capacity // min(sizes), 2 * rows * len(sizes), _MAX_SLOTS)
        horizon = min(max(_MIN_HORIZON, _HORIZON_FACTOR * capacity // row_bytes), _MAX_HORIZON)
        must_pay = self._size is None and not self._blocks and rows * row_bytes > capacity
        try:
            return FrameTable.new(TableShape(capacity, slots, horizon, must_pay * _LEAST_PIXELS))
        except OSError:  # The process has no descriptor or address space to spare.
            return None

    @staticmethod
    def divide(sharers: list["LookAhead"]) -> None:
        """Running passes share what idle loaders leave. A table that is past its share starts afresh."""
        tables = [(each, table) for each in sharers if (table := each._table)]
        left = max((table.shape.capacity for _, table in tables), default=0)
        running = [(each, table) for each, table in tables if each._order]
        fair = left // max(1, len(tables))
        for each, table in tables:
            if running and not each._order and table.used_bytes > fair:
                each.clear()
            elif not each._order:
                left -= table.used_bytes
        for each, table in running:
            table.limit_to(left // len(running))
            if table.used_bytes > left // len(running):
                each.clear()


def _divide_memory() -> None:
    with suppress(RuntimeError):  # Another thread's loader has just joined, and divides it again.
        LookAhead.divide(list(_sharers.get()))


@lru_cache(1 << 12)
def _digest(key: str) -> tuple[int, ...]:
    high, low = struct.unpack(
        "qq", hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=16).digest()
    )
    return high, low >> 2


def _frame_keys(keys: Sequence[str], owners: IntArray, packets: IntArray) -> tuple[IntArray, IntArray]:
    high, low = np.array(list(map(_digest, keys)), np.int64).T
    return high[owners], low[owners] + packets


class _Form(NamedTuple):
    """How one stream's frames are held for one camera."""

    key: str
    pixels: PixelFormat
    camera: int
    """A number for the camera, under which the table learns the size of its frames."""
    frame_bytes: int


class _Nearby(NamedTuple):
    """The distinct frames that later samples near a batch's own need."""

    forms: list[_Form]
    form: IntArray
    gop: IntArray
    packet: IntArray
    high: IntArray
    low: IntArray
    due: IntArray


class _Reservation(Reservation):
    def __init__(self, table: FrameTable) -> None:
        self.packets: dict[int, list[tuple[int, _Form]]] = {}
        self._table, self._pid = table, os.getpid()
        self._written: list[int] = []

    def write(self, packet: int, picture: Picture, orientation: Orientation) -> dict[str, Picture]:
        compacted = {}
        for slot, form in self.packets[packet]:
            try:
                compacted[form.key] = compact(picture, form.pixels, orientation)
            except FramefeedError:  # The batch that needs it will meet this again.
                continue
            if self._table.write(slot, form.camera, compacted[form.key]):
                self._written.append(slot)
        return compacted

    def settle(self, is_sound: bool) -> None:
        slots, self.packets = {slot for each in self.packets.values() for slot, _ in each}, {}
        if is_sound:
            self._table.publish(self._written)
            slots.difference_update(self._written)
        if slots:
            self._table.release(list(slots))

    def __del__(self, pid: Any = os.getpid) -> None:
        """Its run was cancelled, or failed."""
        if self.packets and self._pid == pid():
            self.settle(False)


class BatchLookAhead:
    """One batch's `LookAheadStore`. Its calls may come from several threads."""

    def __init__(
        self, samples: Samples, engine: Engine, rows: IntArray, table: FrameTable, ticket: Ticket
    ) -> None:
        self._samples, self._engine, self._rows = samples, engine, rows
        self._table, self._clock, self._is_planned_early = table, ticket.clock, ticket.is_planned_early
        self._streams: dict[str, int] = defaultdict(count().__next__)
        self._nearby: _Nearby | None = None
        self._radius = -1

    def exchange(
        self, requests: Sequence[Request], keys: Sequence[str], targets: Targets, chosen: IntArray
    ) -> HeldFrames | None:
        table, tick, owners = self._table, self._clock.tick, targets.request[chosen]
        slots, wanted, is_new = np.zeros_like(chosen), None, False
        if table.used_bytes:
            wanted = _frame_keys(keys, owners, targets.packet[chosen])
            slots = table.find(*wanted)  # Without the lock this is a guess, of how far to look.
        if (radius := self._radius_for(requests, targets, chosen[slots == 0])) > self._radius:
            self._nearby, self._radius, is_new = self._find_nearby(radius), radius, True
        nearby, reservations = self._nearby, {}
        if nearby is None and not slots.any():
            return None
        with table.locked():
            slots = table.find(*wanted or _frame_keys(keys, owners, targets.packet[chosen]))
            if self._is_planned_early:
                slots[table.writers(slots) > tick] = 0
            table.pin(slots, tick)
            # A writer that meets damage gives its slots up without the lock, even now.
            is_late = (slots > 0) & ~table.is_ready(slots)
            if nearby and (is_new or not slots.all()):
                streams = np.array([self._streams[each.stream.identity] for each in requests])
                gops = (streams[owners] << 32 | targets.start[chosen])[slots == 0]
                reservations = self._reserve(nearby, gops)
        names = {number: identity for identity, number in self._streams.copy().items()}
        by_gop: dict[tuple[str, int], Reservation] = {
            (names[gop >> 32], gop & 0xFFFF_FFFF): each for gop, each in reservations.items()
        }
        return HeldFrames(slots > 0, is_late, self._load(slots), partial(self._wait, slots[is_late]), by_gop)

    def _load(self, slots: IntArray) -> Load:
        table, listed = self._table, slots.tolist()
        return lambda place: table.load(listed[place])

    def _wait(self, slots: IntArray) -> None:
        deadline = time.monotonic() + _WRITER_PATIENCE_S
        while self._table.writers(slots).max() >= 0 and time.monotonic() < deadline:
            check_stop()
            time.sleep(_POLL_S)

    def _radius_for(self, requests: Sequence[Request], targets: Targets, missing: IntArray) -> int:
        """How many rows from the batch's own the samples may lie that share a GOP that it must decode."""
        rows_a_frame = self._samples.source.rows_a_frame
        if not len(missing):
            return rows_a_frame - 1
        depths = targets.packet[missing] - targets.start[missing]
        # The deepest target lies in one of the longest GOPs, unless all are keyframes.
        target = missing[depths.argmax()]
        stream: Stream = requests[targets.request[target]].stream
        return stream.gop(int(targets.frame_id[target])).frame_count * rows_a_frame - 1

    def _find_nearby(self, radius: int) -> _Nearby | None:
        samples, tick, rows = self._samples, self._clock.tick, np.sort(self._rows)
        edges, reach = samples.source.edges, radius + _window_span(samples)
        episodes = samples.source.episodes_of(rows)
        firsts, stops = (
            np.maximum(rows - reach, edges[episodes]),
            np.minimum(rows + reach + 1, edges[episodes + 1]),
        )
        rows, ticks = self._table.scheduled(firsts, stops, self._clock)
        pixels = sum(math.prod(each.stored_size) + _PACKET_PIXELS for each in samples.cameras.values())
        least_rows = self._table.shape.least_pixels / pixels / (radius + 1)
        if len(rows) < max(_LEAST_SHARE * len(self._rows), least_rows):
            return None
        frames = sum(len(samples.steps.get(key, [0])) for key in samples.cameras)
        if len(rows) * frames > _MAX_NEARBY_FRAMES:
            soonest = ticks.argsort()[: 1 + _MAX_NEARBY_FRAMES // frames]
            rows, ticks = rows[soonest], ticks[soonest]
        # An earlier batch may not have been planned yet. It counts only if no later one needs the frame.
        ticks[ticks < tick] = NEVER
        try:
            forms, parts = self._frames_of(rows, ticks)
        except FramefeedError:  # The batches that it concerns will meet it again.
            return None
        if not forms:
            return None
        form = np.arange(len(forms)).repeat([len(each[0]) for each in parts])
        gop, packet, due = (np.concatenate(each, dtype=np.int64) for each in zip(*parts))
        high, low = _frame_keys([each.key for each in forms], form, packet)
        order = np.lexsort((due, low))
        first = order[group_edges(low[order])[:-1]]
        due[due == NEVER] = tick
        first = first[due[first].argsort()]
        return _Nearby(forms, form[first], gop[first], packet[first], high[first], low[first], due[first])

    def _frames_of(self, rows: IntArray, ticks: IntArray) -> tuple[list[_Form], list[tuple[Any, Any, Any]]]:
        """For each stream of each camera, the GOPs, packets and ticks of the frames worth holding."""
        forms, parts = [], []
        for windows in self._samples.gather(rows, with_columns=False)[1]:
            output, cache = self._engine.output(windows.camera.pixels, 1), windows.cache
            frame_bytes = windows.camera.frame_bytes(is_held=True)
            camera = zlib.crc32(f"{windows.key!r} {frame_bytes}".encode())
            for stream, frame_ids, slots in windows.shares:
                pixels = self._engine.routed(output, stream).pixels
                if stream.is_raw and not pixels.is_resized:
                    continue
                key, (packets, starts) = partition_key(stream, pixels), stream.locate(frame_ids)
                part = (
                    starts + np.full(1, self._streams[stream.identity] << 32),
                    packets,
                    ticks[slots // windows.window_len],
                )
                if cache:
                    is_cached = cache.find([key], np.zeros_like(frame_ids), packets.astype(np.int64))[0]
                    part = part[0][~is_cached], part[1][~is_cached], part[2][~is_cached]
                if len(part[0]):
                    forms.append(_Form(key, pixels, camera, frame_bytes))
                    parts.append(part)
        return forms, parts

    def _reserve(self, nearby: _Nearby, gops: IntArray) -> dict[int, _Reservation]:
        """Renew the nearby frames that are held, and reserve slots for those in these GOPs that are not."""
        table, clock, reservations = self._table, self._clock, dict[int, _Reservation]()
        held = table.find(nearby.high, nearby.low)
        is_later = (held > 0) & (nearby.due > clock.tick)
        table.renew(held[is_later], nearby.due[is_later], clock.tick)
        if not len(gops):
            return reservations
        gops = np.unique(gops)
        if self._radius >= _SPARSE_RUNS_GOP * self._samples.source.rows_a_frame:
            table.count_runs(len(gops))
        is_decoded = gops[gops.searchsorted(nearby.gop).clip(max=len(gops) - 1)] == nearby.gop
        new = (is_decoded & (held == 0)).nonzero()[0]
        by_form = [table.expected_size(each.camera, each.frame_bytes) for each in nearby.forms]
        sizes = np.array(by_form)[nearby.form[new]]
        for size in set(sizes.tolist()):
            own = new[sizes == size]
            slots = table.reserve(nearby.high[own], nearby.low[own], nearby.due[own], size, clock)
            facts = (each[own].tolist() for each in (nearby.gop, nearby.packet, nearby.form))
            for slot, gop, packet, form in zip(slots.tolist(), *facts):
                if gop not in reservations:
                    reservations[gop] = _Reservation(table)
                reservations[gop].packets.setdefault(packet, []).append((slot, nearby.forms[form]))
        return reservations
