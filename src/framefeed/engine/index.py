"""Index: where each packet lies, when its picture shows, and where decoding can start.

A frame id counts pictures in display order. A packet index counts packets in decode order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.storage.source import Buffer

MAX_PACKETS = 1 << 24
MAX_PACKET_BYTES = 1 << 29
MAX_PIXELS = 1 << 26

Places: TypeAlias = tuple[NDArray[np.signedinteger[Any]], NDArray[np.signedinteger[Any]]]


class CodecConfig(NamedTuple):
    """All that a decoder must know before its first packet. Streams with equal ones share decoders."""

    codec: str
    """FFmpeg's name for the codec, or "image" for whole image files."""
    extradata: bytes = b""
    width: int = 0
    height: int = 0
    colorspace: int = 2
    """The container's matrix tag in H.273 numbering, where 2 is unspecified. The bitstream's own wins."""
    color_range: int = 0
    """0 for unspecified, 1 for limited and 2 for full."""


class Orientation(NamedTuple):
    """What turns a stored picture upright, in the order of the fields."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False


UPRIGHT = Orientation()


class Gop(NamedTuple):
    """Consecutive frames that decode from one keyframe, and the packets that they need."""

    first_frame_id: int
    frame_count: int
    first_packet: int
    stop_packet: int


class Packets(NamedTuple):
    """Consecutive encoded packets. There are fewer than were asked for where the file is cut off."""

    config: CodecConfig
    data: Sequence[Buffer]


class Stream(ABC):
    """One camera's pictures in one container, as a front offers them to the engine. Thread-safe."""

    name: str
    identity: str
    """Differs whenever the packets may differ. Caches are keyed on it."""
    orientation: Orientation = UPRIGHT

    @property
    def whole_name(self) -> str:
        """The name of the stream that this one is all or part of."""
        return self.name

    @abstractmethod
    def __len__(self) -> int:
        """The number of frames."""

    @abstractmethod
    def locate(self, frame_ids: IntArray) -> Places:
        """For each frame, its packet, and the keyframe packet at which decoding must start."""

    @abstractmethod
    def gop(self, frame_id: int) -> Gop: ...

    @abstractmethod
    def fetch(self, spans: Sequence[tuple[int, int]]) -> Sequence[Callable[[], Packets]]:
        """For each (first, stop) range of packets, the call that a decode thread makes to get them."""

    def leading_packets(self, first_packet: int, stop_packet: int) -> frozenset[int]:
        """The packets in this range that may need pictures from before it. See Note [Open GOPs]."""
        return frozenset()


# Note [Open GOPs]
# A leading picture follows a keyframe in decode order but shows before it, and may refer to the GOP
# before. So it belongs to that earlier GOP, whose packets then run on through the next keyframe.
# Frame ranges of GOPs never overlap; packet ranges can.
@dataclass(frozen=True)
class StreamIndex:
    """The index of a stream whose packets are byte ranges of one file."""

    configs: tuple[CodecConfig, ...]
    config_starts: tuple[int, ...]
    """The first packet under each of `configs`."""
    orientation: Orientation
    offsets: IntArray
    sizes: NDArray[np.int32]
    start_of_packet: NDArray[np.int32]
    packet_of_frame: NDArray[np.int32]
    times_ns: IntArray
    """When each frame shows."""
    broken_at: int | None = None
    """The byte at which the file is cut off or damaged, if frames that it does not list may follow."""

    @property
    def nbytes(self) -> int:
        return 16 * len(self.offsets) + 12 * len(self.times_ns)

    @cached_property
    def gop_edges(self) -> IntArray:
        """The first frame of each GOP, and then the number of frames."""
        starts = self.start_of_packet[self.packet_of_frame]
        return np.flatnonzero(np.diff(starts, prepend=-1, append=-1))

    @cached_property
    def has_open_gops(self) -> bool:
        return bool((self.start_of_packet[1:] < self.start_of_packet[:-1]).any())

    def gop(self, frame_id: int) -> Gop:
        after = int(self.gop_edges.searchsorted(frame_id, "right"))
        first, stop = self.gop_edges[after - 1 : after + 1].tolist()
        packets = self.packet_of_frame[first:stop]
        return Gop(first, stop - first, int(self.start_of_packet[packets[0]]), int(packets.max()) + 1)


def start_packets(is_key: NDArray[np.bool_], show_times: IntArray) -> NDArray[np.int32]:
    """For each packet, the last keyframe that comes no later in decode and in display order, or -1."""
    keys = np.flatnonzero(is_key)
    if not len(keys):
        return np.full(len(is_key), -1, np.int32)
    which = np.cumsum(is_key) - 1
    which -= show_times < show_times[keys[np.maximum(which, 0)]]
    return np.where(which < 0, -1, keys[np.maximum(which, 0)]).astype(np.int32)


def nearest(times_ns: IntArray, wanted_ns: IntArray) -> IntArray:
    """The position in sorted, non-empty `times_ns` nearest to each wanted time. Ties go to the earlier."""
    after = np.minimum(times_ns.searchsorted(wanted_ns), len(times_ns) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(wanted_ns - times_ns[before] <= times_ns[after] - wanted_ns, before, after)
