"""A camera topic as a stream for the engine. Frame n is the picture in message n, and so is packet n."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.bitstream import HeaderError
from framefeed.codecs.images import MANY_PICTURES
from framefeed.codecs.raw import gives_depth, is_recast, is_sound
from framefeed.codecs.stream import CodecConfig, Gop, Packets, Places
from framefeed.errors import BadValueError, warn_of
from framefeed.executor import CancellableLock
from framefeed.formats.ros.cameras import (
    CAMERA_TYPES,
    SETTLING_ARGUMENTS,
    VIDEO_CODECS,
    Caveat,
    Packet,
    camera_type,
    packet_of,
    stored_order,
)
from framefeed.formats.ros.gops import Fault, GopIndex
from framefeed.formats.ros.messages import MessageError, UnsupportedError
from framefeed.formats.ros.messages import frame_id as frame_id_of
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.scan_cache import Record
from framefeed.process import ProcessLocal
from framefeed.storage.source import Buffer
from framefeed.video.stream import TimedStream

MAX_RUN_BYTES = 1 << 30
"""The most encoded bytes from a keyframe to a frame, which are in memory together."""
_CAUSES: dict[int, str] = {
    Fault.NO_KEYFRAME: "the recording lacks the keyframe that it rests on, since it starts in mid-GOP",
    Fault.NO_PICTURE: "its message holds no picture of its own",
    Fault.LOST_MESSAGE: "a picture that it rests on was never recorded, as when a recorder drops messages",
    Fault.CUT: "the end of its picture is missing, or is in a later message that cannot be read",
    Fault.TIME_JUMP: "the log time jumps after its keyframe, so a picture that it rests on may be lost",
    Fault.LOST_SLICE: "it rests on a picture that came in fewer messages than others, so a slice may be lost",
    Fault.MIXED_CAMERAS: "its frame id differs from its keyframe's, so two cameras' streams are mixed",
}


def camera_topics(recording: Recording) -> list[str]:
    return [topic for topic in recording.topics if any(map(camera_type, recording.type_names(topic)))]


def _packet(recording: Recording, topic: str, number: int) -> Packet:
    return packet_of(*recording.message(topic, number)[:2])


class TopicStream(TimedStream):
    """Thread-safe, fork-safe, and pickles with what it has found out."""

    def __init__(self, recording: Recording, topic: str) -> None:
        names = recording.type_names(topic)
        self.name = f"{recording.name}, topic {topic!r}"
        if not any(map(camera_type, names)):
            cause = f"its type, {names[0]!r}, is unknown as a camera's" if names else "it has no messages"
            raise BadValueError(
                f"{self.name}: {cause}.",
                kind="unsupported",
                camera=topic,
                file=recording.name,
                remedy=f"Pictures are read from {CAMERA_TYPES}. "
                f"This recording's cameras are {camera_topics(recording)}.",
            )
        identity = recording.identity(topic)
        self.released_identity = identity if len(recording.files) == 1 else None
        self.identity = f"{identity}|checked"
        self._recording = recording
        self._topic = topic
        self._index = recording.messages(topic)
        self.times_ns = self._index.times_ns
        self._gops = GopIndex(recording, topic)
        self.must_be_depth: bool | None = None
        """Set by a reader that takes all pictures for depth, or all for colour. Others then raise."""
        self.settled: frozenset[str] | None = None
        """Set by a reader that has arguments to settle a `Caveat`: those given. Others then raise."""
        self.camera_name = ""
        """Set by a reader that takes all whole images to have this ROS frame id. Any other then raises."""
        self.gave_declared_size = False
        """Whether its camera's size was taken from it. Other recordings' pictures may have any size."""
        self._warned: set[str] = set()
        self._verified = np.zeros(len(self), bool)
        self._lock = ProcessLocal(CancellableLock)
        self._last_gop = Gop(0, 0, 0, 0)
        kinds = {camera_type(name) for name in names}
        self._is_video: bool | None = None
        """None while it is open whether `CompressedImage` messages hold video, as some encoders' do."""
        if "CompressedImage" not in kinds:
            self._is_video = not kinds <= {"Image", "RawImage"}

    @property
    def file(self) -> str:
        return self._recording.name

    def __len__(self) -> int:
        return len(self.times_ns)

    @property
    def has_unreadable(self) -> bool:
        """Whether a message that was looked at could not be parsed."""
        return self._is_video is None or self._gops.has_unreadable

    def state(self) -> Record:
        """What its messages have shown so far, for `restore` in another run."""
        header, arrays = self._gops.state()
        return Record(header | {"is_video": self._is_video, "camera_name": self.camera_name}, arrays)

    def restore(self, state: Record) -> None:
        """Before any other use."""
        self._gops.restore(state)
        self._is_video, self.camera_name = state.header["is_video"], state.header["camera_name"]

    def picture_sizes(self, declared: tuple[int, int] | None) -> list[tuple[int, int]]:
        return [declared] if declared and self.gave_declared_size else []

    def is_video(self, numbers: Iterable[int]) -> bool:
        """Whether pictures rest on one another. Unless the type says, the first readable of these does."""
        for number in numbers:
            if self._is_video is not None:
                break
            with suppress(MessageError):
                self._is_video = _packet(self._recording, self._topic, number).config.codec in VIDEO_CODECS
        return bool(self._is_video)

    def decodable(self, frame_ids: IntArray) -> NDArray[np.bool_]:
        return np.array(self.starts(frame_ids)) >= 0

    def starts(self, frame_ids: IntArray) -> list[int]:
        """For each frame, the message at which decoding starts, or a `Fault`."""
        wanted: list[int] = frame_ids.tolist()
        if not wanted or not self.is_video(wanted):
            return wanted
        with self._lock.get():
            if len(unseen := self._gops.unseen(frame_ids)):
                self._read_headers(sorted(set(unseen.tolist())))
            return self._gops.starts(frame_ids)

    def _read_headers(self, numbers: list[int]) -> None:
        """Chunk by chunk, while slow storage fetches the next few."""
        by_chunk = {chunk: list(some) for chunk, some in groupby(numbers, self._index.chunks.item)}
        for chunk in self._recording.read_ahead(by_chunk):
            for number in by_chunk[chunk]:
                self._gops.start(number)

    @property
    def has_non_frames(self) -> bool:
        """Whether any message seen so far is no frame, but parameter sets or the rest of a picture."""
        return self._gops.has_non_frames

    def _warn_or_refuse(self, caveat: Caveat | None) -> None:
        """Warn once of each kind, or raise where the reader has an argument that would settle it."""
        if caveat is None or caveat.settled_by in (self.settled or ()):
            return
        if caveat.settled_by and caveat.is_unsafe and self.settled is not None:
            raise UnsupportedError(caveat.cause, SETTLING_ARGUMENTS[caveat.settled_by])
        if caveat.kind not in self._warned:
            self._warned.add(caveat.kind)
            message = f"{self.name}: {caveat.cause}."
            fault = BadValueError(message, kind=caveat.kind, file=self.file, remedy=caveat.remedy)
            warn_of(fault, f"{self.name}: {caveat.kind}", 4)

    def by_frame_id(self, numbers: IntArray) -> IntArray:
        """Enough of these located messages to show each frame id among them, and whether it repeats."""
        return self._gops.by_frame_id(numbers) if self._is_video else numbers

    def shown_early(self) -> list[tuple[int, int]]:
        """Neighbours, among the frames located so far, of which the second is shown first."""
        with self._lock.get():
            return list(self._gops.shown_early())

    def why(self, frame_id: int, fault: int) -> MessageError:
        """What is wrong with a frame for which `starts` gives this `Fault`."""
        if fault in _CAUSES:
            return MessageError(_CAUSES[fault])
        with self._lock.get():
            first = self._gops.broken_at(frame_id)
            if fault == Fault.NO_PARAMETERS:
                missing = " and no ".join(self._gops.missing_sets(first))
                return MessageError(
                    f"the recording has no {missing} at or before its keyframe, message {first}"
                )
        try:
            self._gops.read_message(first)
        except HeaderError as error:
            why = MessageError(str(error))
        except MessageError as error:
            why = error
        else:
            why = UnsupportedError(
                MANY_PICTURES,
                "Publish one picture a message, or join the messages' data in a file for ff.Video.",
            )
        why.args = why.args if first == frame_id else (f"it rests on message {first}, where {why}",)
        return why

    def _error(self, frame_id: int, why: MessageError) -> BadValueError:
        message = f"{self.name}, frame {frame_id} cannot be decoded: {why}."
        return BadValueError(message, kind=why.kind, file=self.file, remedy=why.remedy)

    def locate(self, frame_ids: IntArray) -> Places:
        starts = self.starts(frame_ids)
        if min(starts, default=0) < 0:
            frame_id, fault = next(each for each in zip(frame_ids.tolist(), starts) if each[1] < 0)
            raise self._error(frame_id, self.why(frame_id, fault))
        return frame_ids, np.array(starts, np.int64)

    def gop(self, frame_id: int) -> Gop:
        """In file order, leading pictures part an open GOP's keyframe from the rest: three GOPs here."""
        gop = self._last_gop
        if 0 <= frame_id - gop.first_frame_id < gop.frame_count:
            return gop
        first, stop = frame_id, frame_id + 1
        (start,) = self.starts(np.array([frame_id]))
        if start < 0 or not self._is_video:
            return Gop(first, 1, first, stop)
        with self._lock.get():
            while first > start and self._gops.start(first - 1) == start:
                first -= 1
            while stop < len(self) and self._gops.start(stop) == start:
                stop += 1
            # Messages that are no frame part the frames too, but their packets go on to the GOP's end.
            stop_packet = after = stop
            while after < len(self) and (found := self._gops.start(after)) in (start, Fault.NO_PICTURE):
                after += 1
                stop_packet = after if found == start else stop_packet
        self._last_gop = gop = Gop(first, stop - first, start, stop_packet)
        return gop

    def keyframes(self) -> IntArray:
        numbers = np.arange(len(self))
        return np.flatnonzero(np.array(self.starts(numbers), np.int64) == numbers)

    def leading_packets(self, first_packet: int, stop_packet: int) -> frozenset[int]:
        """Messages with no picture count too: a decoder must see them, and may complain of them."""
        return frozenset(self._gops.not_shown(first_packet, stop_packet))

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        prefetch = partial(self._recording.prefetch, self._topic, is_video=bool(self._is_video))
        return [partial(self._packets, first, stop, prefetch(first, stop)) for first, stop in spans]

    def _packets(self, first: int, stop: int, prefetches: object) -> Packets:
        """Holding `prefetches` keeps the reads of the chunks going."""
        config, size = CodecConfig(""), 0
        data: list[Buffer] = []
        end = self._gops.continuations(stop - 1).stop if self._is_video and first < stop else stop
        for number in range(first, end):
            try:
                schema_name, message = self._recording.message(self._topic, number)[:2]
                self._check_camera(message)
                config, part, form = packet_of(schema_name, message)
                if form.caveat and config.codec not in VIDEO_CODECS:
                    self._warn_or_refuse(form.caveat)
            except MessageError as error:
                raise self._error(number, error) from None
            data.append(part)
            if (size := size + len(part)) > MAX_RUN_BYTES:
                why = UnsupportedError(f"its keyframe is more than the limit of {MAX_RUN_BYTES} bytes back")
                raise self._error(stop - 1, why)
        try:
            if config.codec not in VIDEO_CODECS:
                packets, caveat = Packets(config, data), None
            elif self._is_video:
                packets, caveat = self._gops.packets(first, stop, data)
            else:
                raise UnsupportedError("its topic changes from whole images to video")
            if data and (not self._is_video or self._gops.is_key(first)):
                self._check_kind(packets.config, data[0])
            self._warn_or_refuse(caveat)
        except MessageError as error:
            raise self._error(first, error) from None
        return packets

    def _check_camera(self, message: Any) -> None:
        if self.camera_name and (other := frame_id_of(message)) not in ("", self.camera_name):
            raise UnsupportedError(
                f"its frame id is {other!r:.200}, where its topic began with {self.camera_name!r:.200}",
                f"Choose one camera, as in '{self._topic}[{self.camera_name:.200}]'. If any of them will do, "
                f"give '{self._topic}[*]'.",
            )

    def _check_kind(self, config: CodecConfig, data: Buffer) -> None:
        if self.must_be_depth is not None and gives_depth(config, data) != self.must_be_depth:
            this, first = ("not ", "") if self.must_be_depth else ("", " not")
            raise UnsupportedError(
                f"it is {this}16-bit or float depth, and this camera's first picture is{first}",
                "Train on the two kinds as separate cameras, or leave one of them out.",
            )

    def is_depth(self, frame_id: int) -> bool:
        """By the headers of a frame that can be decoded."""
        (start,) = self.starts(np.array([frame_id]))
        config, data = self._packets(start, start + 1, None)
        return gives_depth(config, data[0])

    def stored_order(self, frame_id: int) -> str:
        """The order in which a frame's colours are taken to be stored: "rgb" or "bgr"."""
        if self._is_video:
            return "rgb"
        try:
            return stored_order(_packet(self._recording, self._topic, frame_id).config)
        except MessageError as error:
            raise self._error(frame_id, error) from None

    def vouch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], bool]]:
        """Those releases joined no messages, heeded no encoding in a `format`, and missed short images."""
        return [partial(self._vouch, first, stop - 1) for first, stop in spans]

    def _vouch(self, key: int, number: int) -> bool:
        if self._verified[number]:
            return True
        gops, is_split = self._gops, False
        data: Buffer = b""
        try:
            if self._is_video:
                config, caveat = gops.config(key, data)
                is_split = gops.has_non_frames and any(map(gops.continuations, range(key, number + 1)))
            else:
                config, data, form = _packet(self._recording, self._topic, number)
                caveat = form.caveat
            self._check_kind(config, data)
            self._warn_or_refuse(caveat)
        except MessageError:
            return False
        if is_split or is_recast(config):
            self.released_identity = None  # So that its frames are stored afresh from here on.
            return False
        is_video = config.codec in VIDEO_CODECS
        self._verified[number] = is_video if self._is_video else not is_video and is_sound(config, data)
        return bool(self._verified[number])
