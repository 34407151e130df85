"""What a read asks of anything that keeps decoded frames for later."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.decoder import CodecError
from framefeed.codecs.stream import Stream
from framefeed.counters import Counters
from framefeed.errors import FramefeedError
from framefeed.pixels.convert import TOP_LEFT, PixelFormat, Size, fitted_size
from framefeed.pixels.picture import Orientation, Picture

Load = Callable[[int], Picture | None]
"""Gives the nth picture that was looked for, which must not be written to, or None if it proves damaged."""
Found = tuple[NDArray[np.bool_], Load]


class Partition(ABC):
    """Where a store takes the frames of one stream in one pixel format, by packet index. Thread-safe."""

    @abstractmethod
    def find(self, packets: IntArray) -> Found: ...

    @abstractmethod
    def key(self, packet: int) -> int:
        """62 bits that stand for a picture, in any process."""

    @abstractmethod
    def has_room(self) -> bool:
        """Whether it is worth decoding pictures for the sake of keeping them."""

    @abstractmethod
    def write(self, packet: int, picture: Picture) -> object:
        """Store a compact picture if there is room. It is unseen until its receipt is published."""

    @abstractmethod
    def publish(self, receipts: list[Any]) -> None:
        """Make pictures findable, once their whole run has decoded without error."""


class FrameStore(ABC):
    """Thread-safe."""

    @abstractmethod
    def find(self, partitions: Sequence[str], partition_of_packet: IntArray, packets: IntArray) -> Found:
        """Which of these packets' pictures are kept. They come in the order of their `partition_key`s."""

    def partition(self, name: str) -> Partition | None:
        """None if it takes no more frames."""
        return None


class RawFrames(FrameStore):
    """Frames that lie in their files as they are wanted, so that the files serve as a store."""

    def __init__(self, streams: Sequence[Stream | None], counters: Counters) -> None:
        """`streams` has, for each partition, a stream that `is_raw`, or else None."""
        self._streams, self._counters = streams, counters

    def find(self, partitions: Sequence[str], partition_of_packet: IntArray, packets: IntArray) -> Found:
        streams, frame_ids = [self._streams[n] for n in partition_of_packet.tolist()], packets.tolist()

        def load(place: int) -> Picture | None:
            stream: Stream | None = streams[place]
            assert stream is not None
            with suppress(FramefeedError, CodecError):  # Decoding the frame meets it again, and reports it.
                picture = stream.raw_frame(frame_ids[place])
                self._counters._count_packets(1)
                return picture
            return None

        return np.array([each is not None for each in streams], bool), load


class Reservation(ABC):
    """Room for some pictures of one GOP that later batches need. Dropping it gives the room up."""

    packets: Mapping[int, object]
    """Its keys are the packets of those pictures."""

    @abstractmethod
    def write(self, packet: int, picture: Picture, orientation: Orientation) -> Mapping[str, Picture]:
        """Store a decoded picture, unseen for now. Returns its compact forms, by `partition_key`."""

    @abstractmethod
    def settle(self, is_sound: bool) -> None:
        """Make the pictures findable if their whole run has decoded with no damage, and free the rest."""


class HeldFrames(NamedTuple):
    """What look-ahead has for the frames that a read asked about."""

    is_found: NDArray[np.bool_]
    is_late: NDArray[np.bool_]
    """Marks those of the found frames that another batch is still decoding."""
    load: Load
    wait: Callable[[], None]
    """Returns once the late frames are there, or will not come."""
    reservations: dict[tuple[str, int], Reservation]
    """By their stream's identity and their keyframe's packet, for the GOPs of frames that were not found."""


def partition_key(stream: Stream, wanted: PixelFormat, *, released: bool = False) -> str:
    """All that the bytes of a compact picture depend on, besides its packet and the libraries."""
    identity = stream.released_identity if released else stream.identity
    rotate = wanted.rotate and (stream.released_rotate or not released)
    name = f"{identity}|{wanted.content}|{wanted.size}|{wanted.letterbox}|{rotate}"
    if wanted.letterbox and wanted.letterbox != TOP_LEFT and wanted.size:
        sizes = stream.picture_sizes(wanted.declared_size)
        if not sizes or any(_was_rounded_up(size, wanted, stream.orientation) for size in sizes):
            name += "|rounded down"
    name += f"|shrunk 1 {wanted.shrink}" if wanted.shrink else ""  # The number changes with the filter.
    name += f"|{wanted.depth_bits} bits" if wanted.depth_bits == 16 or wanted.is_depth_assumed else ""
    name += f"|camera 1 {tuple(wanted.adjustment)}" if wanted.adjustment else ""
    return f"{name}|{wanted.converter.identity}" if wanted.converter else name


def _was_rounded_up(stored: Size, wanted: PixelFormat, orientation: Orientation) -> bool:
    """Whether caches may hold such a picture at another size, from when a letterbox took the nearest size."""
    height, width = (wanted.size or stored)[:: -1 if wanted.turn(orientation).transpose else 1]
    scale = min(height / stored[0], width / stored[1])
    return fitted_size(stored, wanted, orientation) != tuple(max(1, round(side * scale)) for side in stored)
