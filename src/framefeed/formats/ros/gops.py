"""Which keyframe each message of a video topic decodes from, worked out only where it is asked for.

Recordings have no keyframe flag, so the packets' own headers tell.

Note [Split pictures]
Some publishers send each NAL unit or OBU in a message of its own. A picture belongs to the message in which
it begins, and the messages with its further slices are joined to that one for the decoder. Bytes that were
divided in mid-unit cannot be told from damage, and are refused. So are several pictures in one message,
which would have one frame number and one time between them.

Note [Lost messages]
A recorder that falls behind drops messages, and a decoder then paints the next pictures over whatever it
has, often with no error. The numbers in H.264's and HEVC's slice headers show most such losses.

Those numbers wrap, and start again at each keyframe, so a loss can end on just the number that is due. VP9
has none. Then the messages' sequence numbers tell, where the writer counts them (`Recording.lost_before`).
What is left is a jump in log time. A camera that skips frames before it encodes them makes one too, and its
pictures are sound. So a jump counts as a loss unless the stream rules one out (`GopIndex._may_hide_loss`).
Sequence numbers that go on by one do not, since a recorder may number the messages that it receives.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Generic, TypeVar
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.bitstream import SET_NAMES, HeaderError
from framefeed.codecs.headers import (
    SLICE_HEAD_BYTES,
    FragmentError,
    PacketHeaders,
    ParameterSets,
    Role,
    follows,
    is_field,
    least_hidden_loss,
    packet_headers,
    sample_depth,
    shows_before,
)
from framefeed.codecs.stream import CodecConfig, Packets
from framefeed.formats.ros.cameras import VIDEO_CODECS, Caveat, ImageFormat, packet_of, video_config
from framefeed.formats.ros.clocks import burst_ns, jumps, usual_interval_ns
from framefeed.formats.ros.messages import MessageError, UnsupportedError, capture_time_ns, frame_id
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.scan_cache import Record
from framefeed.storage.source import Buffer

T = TypeVar("T")

_KEYS = (Role.KEY, Role.OPEN_KEY)
_NO_FRAME = (Role.NO_PICTURE.value, Role.CONTINUATION.value, Role.HIDDEN.value)
_NOT_SHOWN = frozenset([Role.LEADING.value, Role.NO_PICTURE.value, Role.CONTINUATION.value])
_LEADING = Role.LEADING.value
_UNREADABLE = (Role.UNKNOWN, Role.FRAGMENT)
_MAX_LOOK_BACK = 64
_WHOLE = 1
# The usual length of a GOP is taken from so many of them, within so many messages of the start.
_SAMPLED_GOPS, _SAMPLED_MESSAGES = 3, 4096
# FFmpeg's decoders for these seldom notice that a picture stops early.
_MISS_SHORT_PICTURES = ("hevc", "vp9")
_DELIMITERS = {"h264": b"\0\0\1\x09\xf0", "hevc": b"\0\0\1\x46\1\x50", "av1": b"\x12\0"}
"""A packet that does nothing, to stand in for a message whose bytes are joined to an earlier one."""
_COLUMNS = (
    "_headers_id",
    "_heads",
    "_sequence",
    "_camera_hashes",
    "_sets_id",
    "_keyframe",
    "_roles",
    "_ending",
)


class Fault(IntEnum):
    """Why a frame has no keyframe to start from. Negative, to stand in for one."""

    NO_KEYFRAME = -1
    LOST_MESSAGE = -2
    NO_PICTURE = -3
    NO_PARAMETERS = -4
    UNREADABLE = -5
    MANY_PICTURES = -6
    CUT = -7
    TIME_JUMP = -8
    LOST_SLICE = -9
    MIXED_CAMERAS = -10


class _ValueTable(Generic[T]):
    """Numbers distinct values from 1."""

    def __init__(self, values: Iterable[T] = ()) -> None:
        self.values = list(values)
        self._ids = {value: number for number, value in enumerate(self.values, 1)}

    def id_of(self, value: T) -> int:
        if value not in self._ids:
            self.values.append(value)
            self._ids[value] = len(self.values)
        return self._ids[value]

    def __getitem__(self, number: Any) -> T:
        return self.values[int(number) - 1]


class GopIndex:
    """The GOPs of one video topic.

    It keeps 42 bytes for each message that it has seen. Not thread-safe; pickles.
    """

    def __init__(self, recording: Recording, topic: str) -> None:
        self._recording, self._topic = recording, topic
        self._times_ns, self._chunks, _ = recording.messages(topic)
        self._after_losses = recording.after_losses(topic)
        self._burst_ns, count = burst_ns(self._times_ns), len(self._times_ns)
        self._jumps_by_burst: dict[bool, dict[int, int]] = {}
        self.has_non_frames = False
        """Whether any message seen so far is no frame."""
        self._has_whole_key = False
        # In all of these 0 means "not known yet", so untouched pages take no memory.
        self._headers_id = np.zeros(count, np.int32)
        self._heads = np.zeros((count, SLICE_HEAD_BYTES), np.uint8)
        self._sequence = np.zeros(count, np.uint32)
        self._camera_hashes = np.zeros(count, np.uint32)
        """A checksum of the frame id, which names the camera. It is 0 where there is none."""
        self._sets_id = np.zeros(count, np.int32)
        """For a keyframe, the parameter sets in force."""
        self._keyframe = np.zeros(count, np.int32)
        """One more than the last keyframe, if all is sound from there to here, or else a `Fault`."""
        self._roles = np.zeros(count, np.uint8)
        self._ending = np.zeros(count, np.int8)
        """`_WHOLE` if the messages after a picture's show nothing of it to be missing, or else a `Fault`."""
        self._headers: _ValueTable[tuple[PacketHeaders, ImageFormat]] = _ValueTable()
        self._sets: _ValueTable[ParameterSets] = _ValueTable()

    @property
    def has_unreadable(self) -> bool:
        return any(each.role is Role.UNKNOWN for each, _ in self._headers.values)

    def state(self) -> Record:
        """What has been worked out so far, for `restore` in another run."""
        header = {
            "facts": (self.has_non_frames, self._has_whole_key),
            "headers": [
                (form, *each[1:3], _as_hex(each.sets_before), _as_hex(each.sets_after), each.pictures)
                for each, form in self._headers.values
            ],
            "sets": list(map(_as_hex, self._sets.values)),
        }
        return Record(header, [getattr(self, name) for name in _COLUMNS] if self._headers.values else [])

    def restore(self, state: Record) -> None:
        header = state.header
        self.has_non_frames, self._has_whole_key = header["facts"]
        self._headers = _ValueTable(
            (
                PacketHeaders(form[0], Role(role), is_reference, _from_hex(before), _from_hex(after), count),
                ImageFormat(*form)._replace(caveat=caveat and Caveat(*caveat)),
            )
            for (*form, caveat), role, is_reference, before, after, count in header["headers"]
        )
        self._sets = _ValueTable(map(_from_hex, header["sets"]))
        vars(self).update(zip(_COLUMNS, state.arrays))

    def by_frame_id(self, numbers: IntArray) -> IntArray:
        """Of these messages, which have been seen, the first and the last with each frame id."""
        firsts, lasts = (
            each[np.unique(self._camera_hashes[each], return_index=True)[1]]
            for each in (numbers, numbers[::-1])
        )
        return np.union1d(firsts, lasts)

    def unseen(self, numbers: IntArray) -> IntArray:
        unseen: IntArray = numbers[self._headers_id[numbers] == 0]
        return unseen

    def headers(self, number: int) -> PacketHeaders:
        known: int = self._headers_id.item(number)
        if not known:
            try:
                headers, form = self.read_message(number)
            except (MessageError, HeaderError) as error:
                role = Role.FRAGMENT if isinstance(error, FragmentError) else Role.UNKNOWN
                headers, form = PacketHeaders("", role), ImageFormat("")
            self.has_non_frames |= headers.role in _NO_FRAME
            self._headers_id[number] = known = self._headers.id_of((headers, form))
        return self._headers.values[known - 1][0]

    def read_message(self, number: int) -> tuple[PacketHeaders, ImageFormat]:
        """Fill in a message's row, or raise what is wrong with it."""
        if self._recording.channels_overlap(self._topic, number):
            raise UnsupportedError("two channels take turns on its topic, so their video streams are mixed")
        type_name, message, sequence = self._recording.message(self._topic, number)
        _, data, form = packet_of(type_name, message)
        headers, head = PacketHeaders(form.codec, Role.KEY), b""
        if form.codec in VIDEO_CODECS:
            headers, head = packet_headers(form.codec, data)
        self._heads[number].data[: len(head)] = head
        self._sequence[number] = sequence
        self._camera_hashes[number] = crc32(frame_id(message).encode(errors="replace"))
        return headers, form if form.codec in VIDEO_CODECS else ImageFormat(form.codec)

    def starts(self, numbers: IntArray) -> list[int]:
        """As `start`, for each. A picture that is known to be sound starts at its keyframe."""
        keys: list[int] = (self._keyframe[numbers] - 1).tolist()
        facts = zip(numbers.tolist(), keys, self._ending[numbers].tolist(), self._roles[numbers].tolist())
        return [
            key if key >= 0 and ending == _WHOLE and role != _LEADING else self.start(number)
            for number, key, ending, role in facts
        ]

    def start(self, number: int) -> int:
        """The message at which decoding must start for this one's picture, or a `Fault`."""
        key = self._resolve(number)
        role = self._roles.item(number)
        if role in _NO_FRAME:
            return Fault.NO_PICTURE
        if key < 0:
            return key
        ending: int = self._ending.item(number)
        if not ending:
            self._ending[number] = ending = self._end(number)
        if ending < 0:
            return ending
        if role != _LEADING:
            return key
        if not key or self._roles[key] == Role.KEY.value:
            return Fault.NO_KEYFRAME
        earlier = self._resolve(key - 1)
        return earlier if earlier < 0 else self._link_fault(key, earlier) or earlier

    def is_key(self, number: int) -> bool:
        return self.headers(number).role in _KEYS

    def continuations(self, number: int) -> range:
        """The messages that go on with this one's picture, once `start` has been asked for it."""
        stop, ids = number + 1, self._headers_id
        while stop < len(ids) and ids[stop] and self._headers[ids[stop]][0].role is Role.CONTINUATION:
            stop += 1
        return range(number + 1, stop)

    def _end(self, number: int) -> int:
        """See Note [Split pictures]."""
        stop, count = number + 1, len(self._keyframe)
        misses_cuts = (headers := self.headers(number)).codec in _MISS_SHORT_PICTURES
        # Otherwise a stream that sends its keyframes whole is not worth a chunk's read for each look ahead.
        is_plain = stop < count and self._has_whole_key and not (self.has_non_frames or misses_cuts)
        if is_plain and self._chunks[stop] != self._chunks[number] and not self._is_in_burst(stop):
            return _WHOLE
        role = None
        while stop < count and (role := self.headers(stop).role) is Role.CONTINUATION:
            if (fault := self._resolve(stop)) < 0:
                return fault
            stop += 1
        if role is Role.FRAGMENT:
            return Fault.CUT if misses_cuts or self._is_in_burst(stop) else _WHOLE
        more, is_lost = stop - number - 1, stop < count and self._loss_before(stop)
        if is_lost and (more or self._continuations_before(number) or (misses_cuts and self.has_non_frames)):
            return Fault.LOST_MESSAGE
        if stop == count and more < (self._continuations_before(number) or 0):
            return Fault.CUT
        self._has_whole_key |= headers.role in _KEYS
        return _WHOLE

    def _continuations_before(self, number: int) -> int | None:
        """Over how many further messages the picture before this one was split, if there is one."""
        count = 0
        for previous in range(number - 1, max(number - _MAX_LOOK_BACK, -1), -1):
            if (role := self.headers(previous).role) not in (Role.CONTINUATION, Role.NO_PICTURE):
                return count
            count += role is Role.CONTINUATION
        return None

    def broken_at(self, number: int) -> int:
        """The first message of the stretch that shares this one's fault."""
        if self._resolve(number) >= 0 and self._roles[number] == _LEADING:
            number = max(self._resolve(number) - 1, 0)
        fault = self._resolve(number)
        while number and fault < 0 and self._keyframe[number - 1] == fault:
            if self.headers(number).role in (*_KEYS, *_UNREADABLE):
                break
            number -= 1
        return number

    def not_shown(self, first: int, stop: int) -> list[int]:
        """The messages of a sound run that give no picture when decoding starts at `first`."""
        roles, keyframes = self._roles[first:stop], self._keyframe[first:stop]
        if _NOT_SHOWN.isdisjoint(roles.tobytes()):
            return []
        leading = (roles == _LEADING) & (keyframes == first + 1)
        numbers: list[int] = (first + np.flatnonzero(leading | _are_non_frames(roles))).tolist()
        return numbers

    def shown_early(self) -> Iterator[tuple[int, int]]:
        """Neighbours, among the sound pictures seen so far, of which the second is shown first."""
        pictures = np.flatnonzero((self._keyframe > 0) & ~_are_non_frames(self._roles))
        previous, numbers = pictures[:-1], pictures[1:]
        # An IDR picture, whose head is empty, is shown first. Only H.264 and HEVC have heads at all.
        paired = (self._keyframe[previous] == self._keyframe[numbers]) & (self._heads[previous].any(1))
        for before, number in zip(previous[paired].tolist(), numbers[paired].tolist()):
            key, heads = self._key_of(number), (self._heads[n].tobytes() for n in (number, before))
            if shows_before(self.headers(key).codec, self.sets(key), *heads):
                yield before, number

    def _resolve(self, number: int) -> int:
        if self._keyframe.item(number):
            return self._key_of(number)
        first = number
        while first and not self._keyframe.item(first) and self.headers(first).role not in _KEYS:
            first -= 1
        for each in range(first + bool(self._keyframe.item(first)), number + 1):
            key = self._step(each)
            self._keyframe[each] = key + (key >= 0)
        return self._key_of(number)

    def _key_of(self, number: int) -> int:
        keyframe: int = self._keyframe.item(number)
        return keyframe - (keyframe > 0)

    def _step(self, number: int) -> int:
        """A message's keyframe, given that it is one or that the message before it is resolved."""
        headers = self.headers(number)
        role = headers.role
        if role is Role.BIDIRECTIONAL:
            before = (int(self._roles[n]) for n in range(number - 1, max(number - _MAX_LOOK_BACK, -1), -1))
            last_picture = next((each for each in before if each not in _NO_FRAME), 0)
            role = Role.LEADING if last_picture in (Role.OPEN_KEY, Role.LEADING) else Role.INTER
        self._roles[number] = role
        if role in _UNREADABLE:
            return Fault.UNREADABLE
        if role in _KEYS:
            key = Fault.NO_PARAMETERS if self.missing_sets(number) else number
        else:
            key = self._key_of(number - 1) if number else Fault.NO_KEYFRAME
        if key >= 0 and headers.pictures > 1 and not self._is_field_pair(number, key):
            return Fault.MANY_PICTURES
        if key >= 0 and role not in _KEYS and (fault := self._link_fault(number, key)):
            return fault
        return (
            Fault.LOST_SLICE
            if key >= 0 and headers.codec == "hevc" and self._may_lack_slices(number)
            else key
        )

    def _link_fault(self, number: int, key: int) -> Fault | None:
        """Why a message may not go on from the one before it. See Note [Lost messages]."""
        own, of_key = self._camera_hashes.item(number), self._camera_hashes.item(key)
        if own and of_key and own != of_key and self._names_cameras(number):
            return Fault.MIXED_CAMERAS
        if not self._follows(number, key):
            return Fault.LOST_MESSAGE
        return Fault.TIME_JUMP if number in self._jumps() and self._may_hide_loss(number, key) else None

    def _pictures(self, first: int, stop: int) -> Iterator[int]:
        """The messages of this stretch in which a picture begins, or might."""
        numbers = range(max(first, 0), min(stop, len(self._times_ns)))
        return (n for n in numbers if self.headers(n).role not in (Role.NO_PICTURE, Role.CONTINUATION))

    def _names_cameras(self, number: int) -> bool:
        """Whether the frame ids around a message repeat. Some drivers count their pictures in that field."""
        frames = [
            frame for n in self._pictures(number - 8, number + 8) if (frame := self._camera_hashes.item(n))
        ]
        return len(set(frames)) < len(frames)

    def _is_in_burst(self, number: int) -> bool:
        return bool(abs(self._times_ns[number] - self._times_ns[number - 1]) <= self._burst_ns)

    def _jumps(self) -> dict[int, int]:
        """The messages before which the log time jumps, each with how many pictures would fit there."""
        if (in_bursts := self.has_non_frames) not in self._jumps_by_burst:
            # Where a picture comes in several messages, only the first of them keeps time.
            is_late = np.abs(np.diff(self._times_ns)) > (self._burst_ns if in_bursts else -1)
            numbers = np.flatnonzero(np.append(True, is_late))
            found = jumps(self._times_ns[numbers])
            self._jumps_by_burst[in_bursts] = {int(numbers[at]): count for at, count in found.items()}
        return self._jumps_by_burst[in_bursts]

    def _may_hide_loss(self, number: int, key: int) -> bool:
        """Whether pictures may be lost in the jump before a message, for all that the stream shows."""
        missing = self._jumps()[number]
        picture = next(self._pictures(number, number + _MAX_LOOK_BACK), number)
        if (role := self.headers(picture).role) is Role.KEY:
            return False
        head = self._heads[picture].tobytes()
        codec = self.headers(key).codec
        if role not in _UNREADABLE and missing < least_hidden_loss(codec, self.sets(key), head) - 1:
            return False
        return not (self._has_steady_stamps(number, missing) or self._is_full_gop(key))

    def _has_steady_stamps(self, number: int, missing: int) -> bool:
        """Whether the capture times go on evenly through a delay, and the burst that may follow it."""
        numbers = range(number - 1, min(number + 8 + min(missing, _MAX_LOOK_BACK), len(self._times_ns)))
        with suppress(MessageError):
            stamps = [capture_time_ns(self._recording.message(self._topic, n)[1]) for n in numbers]
            steps = np.diff(stamps) / (usual_interval_ns(self._times_ns) or 1)
            return bool((np.abs(steps - 1) < 0.5).all())
        return False

    def _is_full_gop(self, key: int) -> bool:
        """Whether a GOP has as many pictures as those without a jump, and no room for a whole one more."""
        if not (usual := self._usual_gop_length):
            return False
        pictures = list(islice(self._pictures(key + 1, len(self._times_ns)), usual))
        stop = next(filter(self.is_key, pictures), len(self._times_ns) if len(pictures) < usual else None)
        if stop is None or sum(n < stop for n in pictures) != usual - 1:
            return False
        return sum(self._jumps().get(n, 0) for n in range(key + 1, stop + 1)) < usual - 1

    @cached_property
    def _usual_gop_length(self) -> int:
        """The pictures in each of the first GOPs that have no jump. It is 0 if they differ, or are none."""
        keys = ((at, n) for at, n in enumerate(self._pictures(0, _SAMPLED_MESSAGES)) if self.is_key(n))
        lengths = (
            stop_at - at
            for (at, key), (stop_at, stop) in pairwise(keys)
            if self._jumps().keys().isdisjoint(range(key + 1, stop + 1))
        )
        distinct = set(islice(lengths, _SAMPLED_GOPS))
        return distinct.pop() if len(distinct) == 1 else 0

    def _may_lack_slices(self, number: int) -> bool:
        """Whether an HEVC picture came in fewer messages than its neighbours, which a decoder would miss.

        Where the messages are counted, the encoder may vary its slices, so both neighbours must agree.
        """
        headers = self.headers(number)
        may_be_split = self.has_non_frames or headers.role in _KEYS
        if headers.role in _NO_FRAME or not may_be_split:
            return False
        following = next(self._pictures(number + 1, number + _MAX_LOOK_BACK), None)
        after = None if following is None else self._continuations_after(following)
        if not self.has_non_frames:
            return False
        own, before = self._continuations_after(number), self._continuations_before(number)
        if any(self._sequence[max(number - 1, 0) : number + 2]):
            return own < (before or 0) and before == after
        return own < max(before or 0, after or 0)

    def _continuations_after(self, number: int) -> int:
        limit = min(number + _MAX_LOOK_BACK, len(self._times_ns))
        stop = next(self._pictures(number + 1, limit), limit)
        return sum(self.headers(n).role is Role.CONTINUATION for n in range(number + 1, stop))

    def _is_field_pair(self, number: int, key: int) -> bool:
        headers, head = self.headers(number), self._heads[number].tobytes()
        return headers.pictures == 2 and headers.codec == "h264" and is_field(self.sets(key), head)

    def _loss_before(self, number: int) -> bool:
        """Whether the files or the sequence numbers show a loss just before this message."""
        if number in self._after_losses:
            return True
        step = self._sequence.item(number) - self._sequence.item(number - 1)
        return step > 1 and self._recording.lost_before(self._topic, number)

    def _follows(self, number: int, key: int) -> bool:
        """Whether the files, sequence numbers and slice headers show nothing missing before a message."""
        if self._loss_before(number):
            return False
        headers, codec = self.headers(number), self.headers(key).codec
        if headers.role is Role.NO_PICTURE:
            return True
        if headers.codec != codec:
            return False
        if headers.role is Role.CONTINUATION:
            return self.headers(number - 1).role is not Role.NO_PICTURE
        for previous in range(number - 1, max(key, number - _MAX_LOOK_BACK) - 1, -1):
            if self.headers(previous).is_reference:
                heads = self._heads
                return follows(codec, self.sets(key), heads[number].tobytes(), heads[previous].tobytes())
        return True

    def missing_sets(self, key: int) -> list[str]:
        present = {kind for kind, _, _ in self.sets(key)}
        needed = SET_NAMES.get(self.headers(key).codec, {})
        return [name for kind, name in needed.items() if kind not in present]

    def sets(self, key: int) -> ParameterSets:
        """The parameter sets in force at a keyframe.

        Where they are not repeated, only reading back to their message proves that they have not changed.
        """
        if not self._sets_id.item(key):
            codec, first = self.headers(key).codec, key
            needed = SET_NAMES.get(codec, {}).keys()
            missing = needed - {kind for kind, _, _ in self.headers(key).sets_before}
            sets: ParameterSets = ()
            while missing and first:
                first -= 1
                if (headers := self.headers(first)).codec == codec:
                    missing -= {kind for kind, _, _ in headers.sets_before + headers.sets_after}
                    if self._sets_id[first]:
                        sets = self._sets[self._sets_id[first]]
                        break
            for number in range(first, key + 1):
                if (headers := self.headers(number)).codec == codec:
                    sets = _updated(sets, headers.sets_before)
                    if headers.role in _KEYS and (not first or needed <= {kind for kind, _, _ in sets}):
                        self._sets_id[number] = self._sets.id_of(sets)
                    if number < key:
                        sets = _updated(sets, headers.sets_after)
            self._sets_id[key] = self._sets.id_of(sets)
        return self._sets[self._sets_id.item(key)]

    def packets(self, first: int, stop: int, parts: list[Buffer]) -> tuple[Packets, Caveat | None]:
        """What a decoder gets for these messages. They have been located, so decode threads need no lock.

        `parts` is their data, and that of any later messages with the rest of the last picture.
        """
        headers = self.headers(first)
        data = self._joined(first, parts)[: stop - first] if self.has_non_frames else parts
        if headers.role not in _KEYS:
            # The configuration matters only to a run that begins at a keyframe.
            return Packets(CodecConfig(headers.codec), data), None
        config, caveat = self.config(first, data[0])
        if headers.codec == "av1" and not headers.sets_before:
            data[0] = b"".join([*(each[2] for each in self.sets(first)), data[0]])
        return Packets(config, data), caveat

    def config(self, key: int, data: Buffer) -> tuple[CodecConfig, Caveat | None]:
        """How to decode from a keyframe, whose packet is `data`."""
        sets, (_, form) = self.sets(key), self._headers[self._headers_id[key]]
        # dav1d takes its sequence header only from a packet.
        extradata = b"" if form.codec == "av1" else b"".join(each[2] for each in sets)
        return video_config(form, extradata, *sample_depth(form.codec, sets, data))

    def _joined(self, first: int, parts: list[Buffer]) -> list[Buffer]:
        """One packet a message, with each picture whole in its first. See Note [Split pictures]."""
        joined: list[Buffer] = []
        while (at := len(joined)) < len(parts):
            headers, more = self.headers(first + at), len(self.continuations(first + at))
            nothing = _DELIMITERS.get(headers.codec, b"")
            whole = b"" if headers.role is Role.CONTINUATION else b"".join(parts[at : at + 1 + more])
            joined += [whole or nothing] + [nothing] * more
        return joined


def _as_hex(sets: ParameterSets) -> list[tuple[int, int, str]]:
    return [(kind, number, data.hex()) for kind, number, data in sets]


def _from_hex(sets: list[tuple[int, int, str]]) -> ParameterSets:
    return tuple((kind, number, bytes.fromhex(data)) for kind, number, data in sets)


def _are_non_frames(roles: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Hidden pictures are not: damage to one must be noticed."""
    extra: NDArray[np.bool_] = (roles == Role.NO_PICTURE.value) | (roles == Role.CONTINUATION.value)
    return extra


def _updated(old: ParameterSets, new: ParameterSets) -> ParameterSets:
    if not new:
        return old
    replaced = {each[:2] for each in new}
    others = [each for each in old if each[:2] not in replaced]
    return tuple(sorted(dict.fromkeys([*others, *new]), key=lambda each: each[0]))
