"""The decode stage: it turns packets into pictures, and matches each to its packet by a tag."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain

from framefeed.codecs.decoder import Codec, CodecError, CodecSource, FfmpegCodec
from framefeed.codecs.images import ImageCodec
from framefeed.codecs.raw import robot_codec
from framefeed.codecs.slabs import SLAB, SlabCodec
from framefeed.codecs.stream import CodecConfig, Packets, Stream
from framefeed.counters import Counters
from framefeed.executor import check_stop
from framefeed.pixels.picture import Picture
from framefeed.storage.source import Buffer

# H.264 and HEVC hold back at most 16 pictures, so this many more packets push any picture out.
MAX_REORDER = 17


# Bounds the memory of idle decoders, which keep their reference pictures' buffers.
SPARE_IDLE_DECODERS = 4
# A mixture goes round many kinds of stream, and a new decoder costs as much as a small keyframe. So more are
# kept while their pictures have this many pixels in all. One of unknown or tiny size counts as these.
IDLE_PIXELS = 1 << 24
_UNKNOWN_PIXELS, _LEAST_PIXELS = 1 << 21, 1 << 16


class CodecPool:
    """Idle decoders. One in use is not in the pool, so it cannot be evicted. Thread-safe."""

    def __init__(self, threads: int) -> None:
        self._limit = 2 * threads + SPARE_IDLE_DECODERS
        self._idle: list[Codec] = []
        self._pixels = 0
        self._lock = threading.Lock()

    def for_stream(self, stream: Stream) -> "CodecPool":
        return self

    def take(self, config: CodecConfig, packets: Sequence[Buffer] = ()) -> Codec:
        with self._lock:
            for position in reversed(range(len(self._idle))):
                if self._idle[position].config == config:
                    self._pixels -= _pixels_of(config)
                    return self._idle.pop(position)
        return self._create(config)

    def _create(self, config: CodecConfig) -> Codec:
        if config.codec.startswith("robot/"):
            return robot_codec(config)
        if config.codec == SLAB:
            return SlabCodec(config)
        return ImageCodec(config) if config.codec == "image" else FfmpegCodec(config)

    def give_back(self, codec: Codec) -> None:
        codec.reset()
        with self._lock:
            self._idle.append(codec)
            self._pixels += _pixels_of(codec.config)
            while len(self._idle) > self._limit and self._pixels > IDLE_PIXELS:
                self._pixels -= _pixels_of(self._idle.pop(0).config)


def _pixels_of(config: CodecConfig) -> int:
    return max(_LEAST_PIXELS, config.width * config.height or _UNKNOWN_PIXELS)


class DecodeError(Exception):
    """The picture of `packet`, or of any later packet, cannot be given."""

    def __init__(self, packet: int, cause: str, kind: str = "damaged") -> None:
        super().__init__(cause)
        self.packet, self.kind = packet, kind


class RunDecoder:
    """One decoder's way from a keyframe through the packets after it. Used by one thread at a time."""

    def __init__(self, pool: CodecSource, counters: Counters, first_packet: int) -> None:
        self._pool = pool
        self._counters = counters
        self._first_packet = self._next_packet = first_packet
        self._codec: Codec | None = None
        self._queue: deque[Buffer] = deque()
        self._leading: frozenset[int] = frozenset()
        self._inside: set[int] = set()
        """Packets whose pictures the decoder still holds."""
        self._ready: dict[int, Picture] = {}
        """Pictures that came out after the last wanted one, kept for the next call."""
        self._finished = False
        self._reusable = True
        self.met_damage = False

    @property
    def stop_packet(self) -> int:
        """The packet after the last one that was added."""
        return self._next_packet + len(self._queue)

    def can_give(self, first_packet: int, wanted: Collection[int]) -> bool:
        """Whether going on from here serves a run that would start at `first_packet`."""
        if self.met_damage:
            return False
        return self._first_packet <= first_packet < self._next_packet and all(
            packet in self._ready
            or (not self._finished and (packet in self._inside or packet >= self._next_packet))
            for packet in wanted
        )

    def add(self, packets: Packets, leading: frozenset[int]) -> None:
        """Queue the packets from `stop_packet` on."""
        if self._codec is None and not self._finished:
            try:
                self._codec = self._pool.take(packets.config, packets.data)
            except CodecError as error:
                raise DecodeError(self._first_packet, str(error)) from None
        self._queue.extend(packets.data)
        self._leading = leading

    def pictures(
        self, wanted: Collection[int], *, everything: bool, stay_open: bool, also: Collection[int] = ()
    ) -> Iterator[tuple[int, Picture]]:
        """Yield (packet, picture) for each wanted packet, or for all queued ones if `everything`.

        The pictures of the packets in `also` are yielded too, but it is no error if they do not come.

        With `stay_open`, queued packets past the last wanted one push the pictures out, in place of a
        drain, and a later call can go on. Either way, every picture that a wanted one may rest on comes out
        and is checked, so the pictures are sound only if the iterator ends without error.
        """
        missing, last = set(wanted), max(wanted)
        if last >= self.stop_packet:
            raise DecodeError(
                self.stop_packet, "the file ends before its data, so it was cut off", "cut_short"
            )
        output: list[tuple[int, Picture]] = list(self._ready.items())
        self._ready = {}
        sent = 0
        try:
            while True:
                for packet, picture in output:
                    if packet in missing or everything or packet in also:
                        missing.discard(packet)
                        yield packet, picture
                    elif stay_open and (not missing or packet > last):
                        self._ready[packet] = picture
                if self._finished or (
                    stay_open and not missing and min(self._inside, default=last + 1) > last
                ):
                    break
                check_stop()
                if not self._queue:
                    output = self._finish(last)
                    continue
                packet, data = self._next_packet, self._queue.popleft()
                self._next_packet += 1
                disposable, has_hole = self._inspect(data)
                output = []
                is_needed = everything or packet in missing or packet in also or (stay_open and packet > last)
                if disposable and not is_needed:
                    continue
                if not len(data) and packet in self._leading:
                    continue
                if has_hole or not len(data):
                    self._damaged(packet, "bytes of it are zeroed or missing", last)
                else:
                    sent += 1
                    output = self._send(packet, data, last)
        finally:
            self._counters._count_packets(sent)
        if missing:
            raise DecodeError(min(missing), "its packet gave no picture")

    def _inspect(self, data: Buffer) -> tuple[bool, bool]:
        """Whether the packet may be skipped, and whether it is plainly damaged."""
        assert self._codec is not None
        if self._codec.inspector is None:
            # To AV1, zeros are a unit of a reserved type, which a decoder passes over.
            is_zeroed = self._codec.config.codec == "av1" and data[:1] == b"\0"
            return not self._codec.needs_earlier_packets, is_zeroed
        disposable, reconfigures, has_hole = self._codec.inspector.inspect(data)
        self._reusable &= not reconfigures
        return disposable and self._reusable, has_hole

    def _send(self, packet: int, data: Buffer | None, last: int) -> list[tuple[int, Picture]]:
        """Decode one packet. Damage is an error only where a picture up to packet `last` may rest on it."""
        assert self._codec is not None
        if data is not None and packet not in self._leading:
            self._inside.add(packet)
        try:
            output = self._codec.decode(data, packet)
        except CodecError as error:
            if packet not in self._leading:
                self._damaged(packet, str(error), last)
            return []
        sound = []
        for tag, picture in output:
            if tag in self._inside:
                self._inside.remove(tag)
                if picture is None:
                    self._damaged(tag, "the decoder marks its picture as damaged", last)
                else:
                    sound.append((tag, picture))
        return sound

    def _damaged(self, packet: int, cause: str, last: int) -> None:
        self._reusable, self.met_damage = False, True
        if packet <= last:
            raise DecodeError(packet, cause)
        self._queue.clear()
        self._inside = {inside for inside in self._inside if inside < packet}

    def _finish(self, last: int) -> list[tuple[int, Picture]]:
        """Drain the pictures that the decoder still holds."""
        assert self._codec is not None
        output = self._send(last, None, last) if self._inside else []
        if self._inside and self._codec.config.codec == "h264":
            # Other codecs have packets that show nothing by design.
            self._damaged(min(self._inside), "its packet gave no picture", last)
        self.close()
        return output

    def close(self) -> None:
        """Return the decoder to the pool, if this still has it."""
        if self._codec is not None and self._reusable:
            self._pool.give_back(self._codec)
        self._codec = None
        self._finished = True


class Cursor:
    """Where a reader of one stream stopped, so that reading on need not start again from the keyframe."""

    def __init__(self) -> None:
        self._parked: deque[RunDecoder] = deque(maxlen=1)

    def park(self, decoder: RunDecoder) -> None:
        self.clear()
        self._parked.append(decoder)

    def clear(self) -> None:
        if parked := self.take():
            parked.close()

    def take(self) -> RunDecoder | None:
        """The parked decoder, for this thread alone."""
        try:
            return self._parked.pop()
        except IndexError:
            return None


def shown_pictures(config: CodecConfig, data: Iterable[Buffer]) -> Iterator[tuple[int, Picture | None]]:
    """Which of these packets a decode from the first one shows, in display order.

    For indexing, where neither a container nor the headers can say.
    """
    codec = FfmpegCodec(config)
    for packet, part in enumerate(chain(data, [None])):
        check_stop()
        # A damaged packet keeps its place in the numbering, and fails when it is read.
        try:
            yield from codec.decode(part, packet) if part is None or len(part) else [(packet, None)]
        except CodecError:
            yield from [] if part is None else [(packet, None)]
