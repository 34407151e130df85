"""A stream and its index: where each packet lies, when its picture shows, and where decoding can start.

A frame id counts pictures in display order. A packet index counts packets in decode order.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.pixels.picture import UPRIGHT, Orientation, Picture, Size
from framefeed.storage.source import Buffer

MAX_PACKETS = 1 << 24
MAX_PACKET_BYTES = 1 << 29
RENUMBERED = "renumbered"
"""The kind of error after which frame numbers must be worked out again, from a stream's `current()`."""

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
    tag: str = ""
    bits_per_pixel: int = 0
    """This and the container's four-letter `tag` tell some rarer codecs their pixel format."""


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


class Transport(NamedTuple):
    """Where a stream's bytes lie in an MPEG-TS file, which cuts them into cells among other streams'."""

    first_cell: int
    cell_bytes: int
    pid: int


class ReindexedError(Exception):
    """Ask the stream's `current()` for the same frames."""


# Note [Verified indexes]
# A container's keyframe flags and display times can be wrong, and the bitstream is right. Packets are
# held against the index before they are decoded. If they disagree, the index is rebuilt from the headers
# of all packets, and a new stream takes the place of the old one.
# So a frame that is stored under `identity` has been checked, and a hit on it needs no packet. Frames
# under `released_identity` have not, and are used only once their packets' headers have passed.
class Stream(ABC):
    """One camera's pictures in one container, as a format offers them to the engine. Thread-safe."""

    name: str
    identity: str
    """Differs whenever the packets, or the frames that they are taken for, may differ. Keys the caches."""
    released_identity: str | None = None
    """What releases that checked no index filed the same frames under. See Note [Verified indexes]."""
    released_rotate = True
    """False if what those releases stored without `PixelFormat.rotate` also serves with it."""
    marks_frames = False
    """Whether a cached frame needs a mark, or else `vouch`. See Note [Marked frames]."""
    orientation: Orientation = UPRIGHT
    is_raw = False
    """Whether reading a picture is no more work than copying it."""

    @property
    def whole_name(self) -> str:
        """The name of the stream that this one is all or part of."""
        return self.name

    @property
    def file(self) -> str:
        """The name of the file that holds it."""
        return self.whole_name

    def raw_frame(self, frame_id: int) -> Picture:
        """Of a stream that `is_raw`, a frame that is wanted at full size. It may view the stored bytes."""
        raise NotImplementedError

    def picture_sizes(self, declared: Size | None) -> Sequence[Size]:
        """The sizes of its pictures as stored, or none if that is unknown. `declared` is its camera's."""
        return [declared] if declared and all(declared) else []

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
        """For each (first, stop) range of packets, the call that a decode thread makes to get them.

        It raises `ReindexedError` if they prove the stream's index wrong.
        """

    def vouch(self, spans: Sequence[tuple[int, int]]) -> Sequence[Callable[[], bool]]:
        """For each range of packets from a keyframe, a call that tells whether the picture of the last one,
        as an earlier release stored it, may be used. If not, it is decoded. The calls raise as `fetch`'s.
        """
        return [lambda: False] * len(spans)

    def decodable(self, frame_ids: IntArray) -> NDArray[np.bool_]:
        """Which frames have every packet that they need. A recording can start in mid-GOP, or lose some."""
        return np.ones(len(frame_ids), bool)

    def blames_index(self, first_packet: int) -> bool:
        """A run from this keyframe failed to decode. Whether to ask `current()` for the same frames."""
        return False

    def current(self) -> "Stream":
        """This stream, or the one that has taken its place since its index proved wrong."""
        return self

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
    transport: Transport | None = None
    """If given, a packet's range also has the headers of cells, and other streams' cells."""
    is_verified: bool = False
    """Whether the headers of all packets agree with it."""
    correction: str | None = None
    """What the container's own tables got wrong."""
    changes_frames: bool = False
    """Whether a reader that trusts those tables gets other frames."""
    starts_with_sets: bool = False
    """Whether the first packet carries parameter sets, as later ones then may."""
    chosen_stream: int | None = None
    """The stream's number, if it was chosen over a larger thumbnail. Earlier releases cached the thumbnail
    as the file's default stream, so these frames are cached under the number."""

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
        starts = self.start_of_packet
        return bool(starts[0] < 0 or (starts[1:] < starts[:-1]).any())

    @cached_property
    def is_in_order(self) -> bool:
        """Whether packet n is frame n."""
        packets = self.packet_of_frame
        return len(packets) == len(self.sizes) and not (packets[1:] <= packets[:-1]).any()

    def config_of(self, packet: int) -> CodecConfig:
        return self.configs[bisect_right(self.config_starts, packet) - 1]

    def gop(self, frame_id: int) -> Gop:
        if self.is_in_order and not self.has_open_gops:  # This needs no `gop_edges` in each process.
            key = self.start_of_packet[frame_id]
            first, stop = (int(self.start_of_packet.searchsorted(key, side)) for side in ("left", "right"))
            return Gop(first, stop - first, int(key), stop)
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


def seconds_to_ns(times_s: NDArray[np.float64]) -> IntArray:
    """Times in the unit of a stream's. NaN counts as 0, and times that would overflow are capped."""
    known_s = np.where(np.isnan(times_s), 0, times_s)
    times_ns: IntArray = np.rint(known_s.clip(-4e9, 4e9) * 1e9).astype(np.int64)
    return times_ns


def nearest_unsorted(times_ns: IntArray, wanted_ns: IntArray) -> IntArray:
    """As `nearest`, for times that may run backwards, as a recording's can."""
    if not (times_ns[1:] < times_ns[:-1]).any():
        return nearest(times_ns, wanted_ns)
    order = times_ns.argsort(kind="stable")
    return order[nearest(times_ns[order], wanted_ns)]
