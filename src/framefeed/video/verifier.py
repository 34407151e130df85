"""Holds an index against the headers of the packets that reads fetch. See Note [Verified indexes].

Headers number their pictures, and nearly all encoders do so without gaps. A run whose numbers move in step
with the index is then right, whatever follows it. For any other run, a few more packets are looked at.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.headers import NO_POSITION, Header, HeaderReader, Role, header_reader, sort_keys
from framefeed.codecs.stream import StreamIndex
from framefeed.executor import CancellableLock
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer

# An index that shows a picture further than this from its packet's place is not believed.
MAX_SHIFT = 64
# Enough for the text with which x264 signs its first packet, and the slice header after it.
HEAD_BYTES = 1024
_MAX_PAUSED = 16
_TINY_BYTES, _MAX_ODD = 128, 4
_KEY, _OPEN_KEY, _HIDDEN, _UNKNOWN = Role.KEY, Role.OPEN_KEY, Role.HIDDEN, Role.UNKNOWN

ReadPackets = Callable[[int, int], Sequence[Buffer]]


class IndexMismatchError(Exception):
    """The packets disagree with the index."""


def is_plausible(index: StreamIndex) -> bool:
    """False for an index that no sound stream has, as where display times repeat or start again."""
    packets, times_ns = index.packet_of_frame, index.times_ns
    if (times_ns[1:] <= times_ns[:-1]).any() or not index.sizes.all():
        return False
    if not (packets[1:] <= packets[:-1]).any():
        return True
    starts = index.start_of_packet[packets]
    shifts = packets - (np.arange(len(packets)) if len(packets) == len(index.sizes) else np.sort(packets))
    return not (starts[1:] < starts[:-1]).any() and int(np.abs(shifts).max()) < MAX_SHIFT


def agree(headers: list[Header], ranks: Sequence[int]) -> bool:
    """Whether consecutive packets show in the order of their ranks. A negative rank is left out."""
    known = sorted((rank, key) for rank, key in zip(ranks, sort_keys(headers)) if key and rank >= 0)
    return all(before[1] < after[1] for before, after in pairwise(known))


@dataclass
class _Walk:
    """A way through packets from a keyframe, and whether their positions keep in step with their ranks."""

    reader: HeaderReader
    steps: tuple[int, ...]
    key: tuple[int, int] | None = None
    """The last keyframe's rank and position."""
    later: int = 0
    """The pictures so far that show after the first keyframe."""


class IndexVerifier:
    """An index, and how much of it has been checked. Thread-safe, and pickles."""

    def __init__(self, index: StreamIndex, *, is_start_checked: bool = True) -> None:
        self.index = index
        self.is_start_checked = is_start_checked
        """Whether the first packet is known to be what the index says. Every frame's number rests on it."""
        self.has_met_sets = index.starts_with_sets
        self.sets_hold_until = 0 if index.configs[0].codec in ("h264", "hevc") else len(index.sizes)
        """No keyframe before this packet changes the parameter sets."""
        self.successor: IndexVerifier | None = None
        self.on_rebuilt: Callable[[StreamIndex], None] | None = None
        self.rebuilding = ProcessLocal(CancellableLock)
        self._checked = bytearray(0 if index.is_verified else len(index.sizes))
        self._paused: dict[int, _Walk] = {}
        """By the packet with which a reader in order will go on."""
        self._second_reads = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_paused": {}, "on_rebuilt": None}

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + 5 * len(self._checked)

    @property
    def own_bytes(self) -> int:
        """About what it comes to hold besides its index."""
        is_plain = self.index.is_in_order and self.sets_hold_until >= len(self.index.sizes)
        return len(self.index.sizes) * (1 if is_plain else 9)

    def are_checked(self, first: int, stop: int) -> bool:
        return self._checked.find(0, first, stop) < 0

    @cached_property
    def keys(self) -> IntArray:
        """The packets that are flagged as keyframes."""
        return np.flatnonzero(self.index.start_of_packet == np.arange(len(self.index.sizes)))

    @cached_property
    def _ranks(self) -> NDArray[np.int32] | None:
        """Each packet's place in display order, or -1 if it is not shown. None if that is its own place."""
        if self.index.is_in_order:
            return None
        packets, count = self.index.packet_of_frame, len(self.index.sizes)
        ranks = np.full(count, -1, np.int32)
        ranks[packets] = np.arange(count) if len(packets) == count else np.sort(packets)
        return ranks

    def _ranks_of(self, first: int, stop: int) -> Sequence[int]:
        return range(first, stop) if self._ranks is None else self._ranks[first:stop].tolist()

    def fetch_stop(self, first: int, stop: int) -> int:
        """How far to fetch. Once looking ahead proves to be a stream's habit, it joins the run's read."""
        return stop if self._second_reads < 2 or self.are_checked(first, stop) else self._ahead(first, stop)

    def _ahead(self, first: int, stop: int) -> int:
        """Past all that is said to show before these packets, and one packet more."""
        index = self.index
        latest, end = max(self._ranks_of(first, stop)), stop
        for packet, rank in enumerate(self._ranks_of(stop, stop + MAX_SHIFT), stop):
            end = packet + 1 if 0 <= rank < latest else end
        config_stop = (*index.config_starts, len(index.sizes))[bisect_right(index.config_starts, first)]
        return max(stop, min(end + 1, config_stop))

    def check(self, first: int, stop: int, data: Sequence[Buffer], read: ReadPackets) -> None:
        """`data` has the packets from `first` to at least `stop`, unless the file ends sooner."""
        if (begin := self._checked.find(0, first, stop)) < 0:
            return
        index = self.index
        if walk := self._paused.pop(begin, None):
            self._follow(walk, begin, data[begin - first : stop - first])
            if walk.steps:
                return self._mark_checked(walk, begin, stop)
        if first and index.start_of_packet[first] != first:
            # A reader goes on in mid-GOP, and may well read all of it.
            keys = self.keys
            before, after = keys.searchsorted([first, stop]).tolist()
            first = int(keys[before - 1]) if before else 0
            stop = int(np.append(keys, len(index.sizes))[after])
            data = read(first, self._ahead(first, stop))
        reader = header_reader(index.config_of(first))
        walk = _Walk(reader, reader.steps)
        headers = self._follow(walk, first, data[: stop - first])
        if self._proves_order(walk, headers):
            return self._mark_checked(walk, first, stop)
        end = self._ahead(first, stop)
        if (reader.reorders or self._ranks is not None) and len(headers) == stop - first:
            if len(data) < end - first:
                self._second_reads += 1
                data = [*data, *read(first + len(data), end)]
            headers += map(reader.read, data[stop - first : end - first])
        if not agree(headers, self._ranks_of(first, end)):
            raise IndexMismatchError
        self._checked[first:stop] = b"\1" * (stop - first)

    def _follow(self, walk: _Walk, first: int, data: Sequence[Buffer]) -> list[Header]:
        headers, stop = list(map(walk.reader.read, data)), first + len(data)
        if walk.reader.has_met_sets:
            self.has_met_sets = True
        listed = self.index.start_of_packet[first:stop].tolist(), self._ranks_of(first, stop)
        for packet, ((role, position), start, rank) in enumerate(zip(headers, *listed), first):
            is_key = role <= _OPEN_KEY
            if role is not _UNKNOWN and (is_key != (start == packet) or (role is _HIDDEN and rank >= 0)):
                raise IndexMismatchError
            if position == NO_POSITION or rank < 0:
                walk.steps = ()
            elif role is _KEY:
                walk.steps = walk.steps if rank == packet else ()
            elif walk.key:
                ranks_on, positions_on = rank - walk.key[0], position - walk.key[1]
                walk.later += ranks_on > 0
                step, rest = divmod(positions_on, ranks_on or 1)
                walk.steps = (step,) if step in walk.steps and not rest else ()
            if is_key:
                walk.key = rank, position
        return headers

    def _proves_order(self, walk: _Walk, headers: list[Header]) -> bool:
        if not walk.steps or not walk.reader.reorders:
            return bool(walk.steps)
        if headers[0][0] is not _KEY and not walk.later:
            return False  # Leading pictures may follow.
        if walk.later != 1 or len(walk.reader.steps) == 1:
            return True
        # One step alone proves little. A 2 may be one over a B picture, if the index knows of none, and a 1
        # may be a 2 to a picture that claims to show later than it does.
        return walk.steps == (2,) and self._ranks is not None

    def _mark_checked(self, walk: _Walk, first: int, stop: int) -> None:
        self._checked[first:stop] = b"\1" * (stop - first)
        if stop < len(self._checked) and self.index.start_of_packet[stop] != stop:
            if len(self._paused) >= _MAX_PAUSED:
                self._paused = {}
            self._paused[stop] = walk


def odd_packets(index: StreamIndex) -> list[int]:
    """A few that are tiny and crowd another frame, as those do that hold only parameter sets."""
    times_ns, packets = index.times_ns, index.packet_of_frame
    if index.configs[0].codec not in ("h264", "hevc") or len(packets) < 3:
        return []
    crowded = np.flatnonzero(np.diff(times_ns) < (times_ns[-1] - times_ns[0]) / len(packets) * 0.7)
    packets = packets[np.union1d(crowded, crowded + 1)] if len(crowded) else packets[:0]
    packets = packets[index.sizes[packets] <= _TINY_BYTES]
    odd: list[int] = packets[index.sizes[packets].argsort(kind="stable")[:_MAX_ODD]].tolist()
    return odd


def starts_as_indexed(index: StreamIndex, read_head: Callable[[int, int], Buffer]) -> bool:
    """Whether the first keyframe is the first, and is one. So for the second packet, if it is flagged too.

    Also whether its `odd_packets` have pictures. `read_head` gives up to so many bytes of a packet.
    """
    for packet in odd_packets(index):
        if header_reader(index.config_of(packet)).read(read_head(packet, HEAD_BYTES))[0] is _HIDDEN:
            return False
    first_key = int((index.start_of_packet >= 0).argmax()) if index.start_of_packet[0] else 0
    flags = [start == packet for packet, start in enumerate(index.start_of_packet[: first_key + 2].tolist())]
    reader = header_reader(index.configs[0])
    for packet, is_flagged in enumerate(flags if flags[-1] else flags[:-1]):
        role, _ = reader.read(read_head(packet, HEAD_BYTES))
        if role in (_HIDDEN, _UNKNOWN):
            role, _ = reader.read(read_head(packet, int(index.sizes[packet])))
        if role is not _UNKNOWN and (role > _OPEN_KEY if is_flagged else role is not Role.INTER):
            return False
    return True
