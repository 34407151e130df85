"""A camera topic as a stream for the engine. Frame n is the picture in message n, and so is packet n."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.index import CodecConfig, Gop, Packets, Places
from framefeed.errors import BadValueError
from framefeed.process import process_lock
from framefeed.recording.cameras import CAMERA_TYPES, VIDEO_CODECS, Packet, camera_type, packet_of
from framefeed.recording.chain import Chain, Fault
from framefeed.recording.clocks import jumps
from framefeed.recording.container import Container, warn
from framefeed.recording.headers import Headers, Role, read_headers
from framefeed.recording.messages import MessageError
from framefeed.storage.source import Buffer
from framefeed.video.stream import TimedStream

MAX_RUN_BYTES = 1 << 30
"""The most encoded bytes from a keyframe to a frame, which are in memory together."""


def camera_topics(container: Container) -> list[str]:
    return [topic for topic in container.topics if any(map(camera_type, container.type_names(topic)))]


def _packet(container: Container, topic: str, number: int) -> Packet:
    return packet_of(*container.message(topic, number))


def _inspect(container: Container, topic: str, number: int) -> tuple[Headers, bytes, int]:
    if container.is_shared(topic, number):
        raise MessageError("two channels take turns on its topic, so their video streams are mixed")
    config, data = _packet(container, topic, number)
    return *read_headers(config.codec, data), container.sequence(topic, number)


class TopicStream(TimedStream):
    """Thread-safe, fork-safe, and pickles with what it has learnt."""

    def __init__(self, container: Container, topic: str) -> None:
        names = container.type_names(topic)
        self.name = f"{container.name}, topic {topic!r}"
        if not any(map(camera_type, names)):
            cause = f"its type, {names[0]!r}, is unknown as a camera's" if names else "it has no messages"
            raise BadValueError(
                f"{self.name}: {cause}. Pictures are read from {CAMERA_TYPES}. "
                f"This recording's cameras are {camera_topics(container)}."
            )
        self.identity = f"{container.source.identity}#{topic}"
        self._container = container
        self._topic = topic
        self._places = container.places(topic)
        self.times_ns = self._places.times_ns
        self._chain = Chain(
            len(self), partial(_inspect, container, topic), partial(container.lost_before, topic)
        )
        self._has_warned = False
        self._lock = process_lock()
        self._last_gop = Gop(0, 0, 0, 0)
        kinds = {camera_type(name) for name in names}
        self._is_video: bool | None = None
        """None while it is open whether `CompressedImage` messages hold video, as some encoders' do."""
        if "CompressedImage" not in kinds:
            self._is_video = not kinds <= {"Image", "RawImage"}

    def __len__(self) -> int:
        return len(self.times_ns)

    def is_video(self, numbers: Iterable[int]) -> bool:
        """Whether pictures rest on one another. Unless the type says, the first readable of these does."""
        for number in numbers:
            if self._is_video is not None:
                break
            with suppress(MessageError):
                self._is_video = _packet(self._container, self._topic, number).config.codec in VIDEO_CODECS
        return bool(self._is_video)

    def starts(self, frame_ids: IntArray) -> list[int]:
        """For each frame, the message at which decoding starts, or a `Fault`."""
        wanted: list[int] = frame_ids.tolist()
        if not wanted or not self.is_video(wanted):
            return wanted
        with self._lock.get():
            unseen = np.unique(self._chain.unseen(frame_ids))
            chunks, firsts = np.unique(self._places.chunks[unseen], return_index=True)
            for _, some in zip(self._container.read_ahead(chunks.tolist()), np.split(unseen, firsts[1:])):
                for number in some.tolist():
                    self._chain.start(number)
            starts = [self._chain.start(number) for number in wanted]
        self._warn_of_jumps(wanted, starts)
        return starts

    @cached_property
    def _jumps(self) -> IntArray:
        return jumps(self.times_ns)

    def _warn_of_jumps(self, frame_ids: list[int], starts: list[int]) -> None:
        """Once, when a frame is to be decoded across a jump in log time. See Note [Lost messages]."""
        if self._has_warned or not len(self._jumps):
            return
        firsts, stops = self._jumps.searchsorted([starts, frame_ids], "right")
        if len(across := firsts[(firsts < stops) & (np.array(starts) >= 0)]):
            self._has_warned, number = True, int(self._jumps[across[0]])
            jump_s = (self.times_ns[number] - self.times_ns[number - 1]) / 1e9
            warn(
                f"{self.name}: the log time jumps by {jump_s:.3f} s "
                f"before frame {number}, which is not a keyframe. If messages were lost there, the pictures "
                f"up to the next keyframe may be wrong. The topic has {len(self._jumps)} such jump(s), and "
                "this is its only warning. Look at those frames, or leave them out."
            )

    def shown_early(self) -> list[tuple[int, int]]:
        """Neighbours, among the frames located so far, of which the second is shown first."""
        with self._lock.get():
            return list(self._chain.shown_early())

    def cause(self, frame_id: int, fault: int) -> str:
        if fault == Fault.NO_KEYFRAME:
            return "the recording lacks the keyframe that it rests on, since it starts in mid-GOP"
        if fault == Fault.NO_PICTURE:
            return "its message holds no picture"
        with self._lock.get():
            first = self._chain.broken_at(frame_id)
            if fault == Fault.NO_PARAMETERS:
                missing = " and no ".join(self._chain.missing_sets(first))
                return f"the recording has no {missing} at or before its keyframe, message {first}"
        if fault == Fault.UNREADABLE:
            try:
                _inspect(self._container, self._topic, first)
            except MessageError as error:
                return str(error) if first == frame_id else f"it rests on message {first}, where {error}"
        return "a picture that it rests on was never recorded, as when a recorder drops messages"

    def _error(self, frame_id: int, cause: str) -> BadValueError:
        return BadValueError(
            f"{self.name}, frame {frame_id} cannot be decoded: {cause}. Leave this part of the recording out."
        )

    def locate(self, frame_ids: IntArray) -> Places:
        starts = np.array(self.starts(frame_ids), np.int64)
        if (lost := starts < 0).any():
            frame_id, fault = int(frame_ids[lost.argmax()]), int(starts[lost.argmax()])
            raise self._error(frame_id, self.cause(frame_id, fault))
        return frame_ids, starts

    def gop(self, frame_id: int) -> Gop:
        """In file order, leading pictures part an open GOP's keyframe from the rest: three GOPs here."""
        gop = self._last_gop
        if gop.first_frame_id <= frame_id < gop.stop_packet:
            return gop
        first, stop = frame_id, frame_id + 1
        (start,) = self.starts(np.array([frame_id]))
        if start < 0 or not self._is_video:
            return Gop(first, 1, first, stop)
        with self._lock.get():
            while first > start and self._chain.start(first - 1) == start:
                first -= 1
            while stop < len(self) and self._chain.start(stop) == start:
                stop += 1
        self._last_gop = gop = Gop(first, stop - first, start, stop)
        return gop

    def keyframes(self) -> IntArray:
        numbers = np.arange(len(self))
        return np.flatnonzero(np.array(self.starts(numbers), np.int64) == numbers)

    def leading_packets(self, first_packet: int, stop_packet: int) -> frozenset[int]:
        """Messages with no picture count too: a decoder must see them, and may complain of them."""
        return frozenset(self._chain.not_shown(first_packet, stop_packet))

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        chunks, announce = self._places.chunks, self._container.announce
        return [
            partial(self._packets, first, stop, [*map(announce, dict.fromkeys(chunks[first:stop].tolist()))])
            for first, stop in spans
        ]

    def _packets(self, first: int, stop: int, announced: object) -> Packets:
        """Holding `announced` keeps the reads of the chunks going."""
        # The configuration matters only to a run that begins at a keyframe.
        config, size = CodecConfig(""), 0
        data: list[Buffer] = []
        for number in range(first, stop):
            try:
                config, part = _packet(self._container, self._topic, number)
            except MessageError as error:
                raise self._error(number, str(error)) from None
            data.append(part)
            if (size := size + len(part)) > MAX_RUN_BYTES:
                raise self._error(
                    stop - 1, f"its keyframe is more than the limit of {MAX_RUN_BYTES} bytes back"
                )
        if config.codec not in VIDEO_CODECS:
            return Packets(config, data)
        if not self._is_video:
            raise self._error(first, "its topic changes from whole images to video")
        # All this is known since `locate`, so decode threads need not wait for one that reads chunks.
        headers = self._chain.headers(first)
        is_key = headers.role in (Role.KEY, Role.OPEN_KEY)
        sets = b"".join(each[2] for each in self._chain.sets(first)) if is_key else b""
        if config.codec != "av1":
            return Packets(config._replace(extradata=sets), data)
        if not headers.sets_before:  # dav1d takes its sequence header only from a packet.
            data[0] = sets + data[0]
        return Packets(config, data)
