"""What a packet's own headers say of it: whether decoding can start there, and when its picture shows.

A file's packets are read in order by a `HeaderReader`, which knows the parameter sets that came before. A
recording's are met in any order, so `packet_headers` reads one alone, and `follows` compares two afterwards.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import av

from framefeed.codecs.bitstream import (
    MAX_SET_BYTES,
    SET_NAMES,
    START_CODE,
    Bits,
    H264Slice,
    H264Sps,
    HeaderError,
    HevcSps,
    Pps,
    Units,
    av1_sample_depth,
    h264_slice,
    hevc_references,
    hevc_slice,
    length_size_of,
    obus,
    parameter_sets,
    parsed_set,
    recovers_exactly,
    split_packet,
    vp9_frames,
)
from framefeed.codecs.stream import CodecConfig
from framefeed.storage.source import Buffer

NO_POSITION = 1 << 62
SLICE_HEAD_BYTES = 20
"""So much of a slice holds all that `follows` reads."""
# Where only the types of pictures are known, this many B pictures fit before each other picture.
_ANCHOR_GAP = 1 << 24
_MAX_SETS = 320


class Role(IntEnum):
    """What a packet is to a decoder. The stored scans of recordings hold these numbers."""

    KEY = 1
    OPEN_KEY = 2
    """A keyframe that leading pictures may follow. See Note [Open GOPs]."""
    INTER = 3
    LEADING = 4
    BIDIRECTIONAL = 5
    """An H.264 B picture, which leads if only other B pictures lie between it and an open keyframe."""
    NO_PICTURE = 6
    CONTINUATION = 7
    """More slices of the picture before. See Note [Split pictures]."""
    HIDDEN = 8
    """It shows no picture, though later pictures may rest on it."""
    UNKNOWN = 9
    """It is damaged, or its codec is one whose headers are not read."""
    FRAGMENT = 10
    """It begins in the middle of a unit, so the packet before it may be cut short."""
    ENTRY = 11
    """An H.264 I picture that later ones may refer past, or the start of a gradual refresh."""


class FragmentError(HeaderError):
    """The packet's role is `FRAGMENT`."""


Header: TypeAlias = tuple[Role, int]
"""A packet's role and position. Positions sort the pictures from one keyframe to the next as they show."""


class HeaderReader(ABC):
    """Takes a stream's packets in decode order, from any keyframe on."""

    reorders = False
    """Whether a later packet may show before the last one that was read."""
    steps: tuple[int, ...] = (1,)
    """What positions may rise by, from a picture to the next, if none can lie between the two."""
    is_exact = True
    """Whether the headers so far can be trusted against a container. If not, a decoder has the last word."""
    is_lone_field = False
    """Whether the last packet had one half of an interlaced picture."""
    has_met_sets = False
    """Whether any packet so far carried a parameter set."""

    def __init__(self, config: CodecConfig) -> None:
        self._count = self._anchor = 0

    def read(self, data: Buffer) -> Header:
        self._count += 1
        try:
            return self._read(data)
        except (HeaderError, IndexError):
            return Role.UNKNOWN, NO_POSITION

    @abstractmethod
    def _read(self, data: Buffer) -> Header: ...

    def _position_by_type(self, is_bidirectional: bool) -> int:
        """B pictures show before the last picture of another type."""
        if is_bidirectional:
            self.reorders = True
            return self._anchor * _ANCHOR_GAP - _ANCHOR_GAP + self._count - self._anchor
        self._anchor = self._count
        return self._anchor * _ANCHOR_GAP


class NalReader(HeaderReader):
    """H.264 and HEVC, whose slices need the parameter sets that came before them."""

    def __init__(self, config: CodecConfig) -> None:
        super().__init__(config)
        self._is_hevc, self._set_kinds = config.codec == "hevc", SET_NAMES[config.codec]
        self._length_size = length_size_of(config)
        self._base = 0
        """The position from which the next one's low bits are taken to be nearest."""
        self._has_ended = False
        """Whether an HEVC sequence has ended since the last keyframe."""
        self.sets = dict(_configured_sets(config))
        """By type and id: the unit, and what its slices need of it."""
        self.sent: list[tuple[int, int]] = []
        """The sets in the last packet."""

    def split(self, data: Buffer) -> tuple[Units, list[Buffer], Units, bool]:
        """Some muxers keep the start codes of a stream that they declare to have lengths."""
        has_start_code = self._length_size == 4 and data[:4] == START_CODE
        return split_packet(self._is_hevc, data, 0 if has_start_code else self._length_size)

    def _read(self, data: Buffer) -> Header:
        self.sent, self.is_lone_field = [], False
        before, slices, after, is_damaged = self.split(data)
        if before:
            self.remember(before)
        if slices:
            return self._picture(before, slices, after)
        # A packet is sound only if its units fill it. Any other has lost its picture.
        is_whole = before and not is_damaged and self._fill(before, data)
        return Role.HIDDEN if is_whole else Role.UNKNOWN, NO_POSITION

    def _fill(self, units: Units, data: Buffer) -> bool:
        """A unit whose length is damaged may reach past the packet's end, and swallow its slices."""
        size, last = self._length_size, units[-1][1]
        is_cut = data[:4] != START_CODE and int.from_bytes(data[-len(last) - size :][:size]) != len(last)
        return not size or (sum(len(unit) + size for _, unit in units) == len(data) and not is_cut)

    @abstractmethod
    def _picture(self, before: Units, slices: list[Buffer], after: Units) -> Header: ...

    def remember(self, units: Units) -> None:
        for kind, unit in units:
            if kind in self._set_kinds:
                for name, parsed in _named_set(kind, unit).items():
                    self.sets[name], self.has_met_sets = parsed, True
                    self.sent.append(name)
            elif kind in (36, 37):
                self._has_ended = True

    def _set(self, kind: int, number: int) -> Any:
        if (kind, number) not in self.sets:
            raise HeaderError("its parameter sets are missing")
        return self.sets[kind, number][1]

    def _position(self, low_bits: int, width: int, is_base: bool) -> int:
        half = 1 << width - 1
        position = self._base + half - (self._base + half - low_bits) % (2 * half)
        if is_base:
            self._base = position
        return position


def _named_set(kind: int, unit: Buffer) -> dict[tuple[int, int], tuple[bytes, Any]]:
    """One entry for `NalReader.sets`, or none if the parameter set cannot be read."""
    with suppress(HeaderError):
        number, parsed = parsed_set(kind, whole := bytes(unit[:MAX_SET_BYTES]).rstrip(b"\0"))
        return {(kind, number): (whole, parsed)}
    return {}


@lru_cache(maxsize=64)
def _configured_sets(config: CodecConfig) -> dict[tuple[int, int], tuple[bytes, Any]]:
    sets: dict[tuple[int, int], tuple[bytes, Any]] = {}
    for unit in parameter_sets(config):
        if (kind := unit[0] >> 1 & 63 if config.codec == "hevc" else unit[0] & 31) in SET_NAMES[config.codec]:
            sets |= _named_set(kind, unit)
    return sets


class _H264(NalReader):
    steps: tuple[int, ...] = (1, 2)

    def _sps_of(self, pps_number: int) -> H264Sps:
        sps: H264Sps = self._set(7, self._set(8, pps_number).sps_number)
        return sps

    def _picture(self, before: Units, slices: list[Buffer], after: Units) -> Header:
        sps, slice_type, _, field, order = h264_slice(unit := slices[0], self._sps_of)
        if after:
            self.remember(after)
        if field is not None:
            self.is_lone_field = all(h264_slice(each, self._sps_of).field != 1 - field for each in slices[1:])
        if unit[0] & 31 == 5:
            role, self._base = Role.KEY, 0
        else:
            is_exact = recovers_exactly(before) if before else None
            role = Role.ENTRY if slice_type == 2 or is_exact is not None else Role.INTER
            # With no recovery point, an I picture is a keyframe if it displaces every other reference.
            if slice_type == 2 and (
                sps.reference_frames <= bool(unit[0] & 0x60) if is_exact is None else is_exact
            ):
                role = Role.OPEN_KEY
        self.reorders = sps.order_type != 2 and sps.profile != 66
        if sps.order_bits:
            return role, self._position(order, sps.order_bits, unit[0] > 31)
        if not self.reorders:
            return role, self._count
        self.is_exact = False
        return role, self._position_by_type(slice_type == 1)


class _Hevc(NalReader):
    _drops_leading = False

    def _sets_of(self, pps_number: int) -> tuple[HevcSps, Pps]:
        pps = self._set(34, pps_number)
        return self._set(33, pps.sps_number), pps

    def _picture(self, before: Units, slices: list[Buffer], after: Units) -> Header:
        sps, is_shown, order, _ = hevc_slice(unit := slices[0], self._sets_of)
        kind, role, self.reorders = unit[0] >> 1, Role.INTER, sps.reorders
        if kind >= 16:
            role = Role.KEY if kind in (18, 20) or not self.reorders else Role.OPEN_KEY
            # Where streams were spliced, the pictures that lead on from the lost one are not shown.
            self._drops_leading, self._has_ended = kind < 19 or (kind == 21 and self._has_ended), False
        elif kind < 6:  # Leading pictures that come after this one belong to a keyframe that is damaged.
            self._drops_leading = False
        if after:
            self.remember(after)
        if kind in (19, 20):
            position = self._base = 0
        else:
            is_base = unit[1] == 1 and (kind >= 16 or kind in (1, 3, 5))
            position = self._position(order, sps.order_bits, is_base)
        if not is_shown or (kind in (8, 9) and self._drops_leading):
            return Role.HIDDEN, NO_POSITION
        return role, position


def _av1_role(frame_header: Buffer, is_still: bool) -> Role:
    """A keyframe is no repeat of an earlier picture, has the key type, and is shown at once."""
    return Role.KEY if is_still or frame_header[0] >> 4 == 0b0001 else Role.INTER


class _Av1(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        is_still = False
        for kind, _, body in obus(memoryview(data)):
            if kind == 1:
                is_still = bool(body[0] & 8)
            elif kind in (3, 6):
                return _av1_role(body, is_still), self._count
        raise HeaderError("it has no frame")


class _Vp8(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        if not data[0] & 1 and data[3:6] != b"\x9d\x01\x2a":
            raise HeaderError("it is not a VP8 frame")
        if not data[0] & 0x10:
            return Role.HIDDEN, NO_POSITION
        return Role.INTER if data[0] & 1 else Role.KEY, self._count


def _vp9_role(data: Buffer) -> tuple[Role, int]:
    """A packet's role, and how many pictures it shows."""
    flags, pictures = [], 0
    for begin in vp9_frames(data):
        if (first := data[begin]) >> 6 != 2:
            raise FragmentError("its packet is not a VP9 frame")
        # After the profile come three bits: it repeats an earlier picture, is no keyframe, and is shown.
        flags.append(first >> (0 if first >> 4 & 3 == 3 else 1) & 7)
        pictures += bool(flags[-1] & 0b101)
    return Role.HIDDEN if not pictures else Role.INTER if flags[0] & 0b110 else Role.KEY, pictures


class _Vp9(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        role, pictures = _vp9_role(data)
        self.is_exact &= pictures > 0
        return role, self._count if pictures else NO_POSITION


class _Ffv1(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        # The range coder's first decision, at even odds.
        return Role.KEY if data[0] << 8 | data[1] >= 0x7F80 else Role.INTER, self._count


class _Mpeg(HeaderReader):
    """MPEG-1, MPEG-2 and MPEG-4 part 2."""

    steps = ()
    is_exact = False

    def __init__(self, config: CodecConfig) -> None:
        super().__init__(config)
        self._is_part_2 = config.codec == "mpeg4"
        self._picture = re.compile(b"\0\0\1\xb6(.)" if self._is_part_2 else b"\0\0\1\0.(.)", re.DOTALL)
        # The simple object type has no B pictures.
        is_simple = self._is_part_2 and re.search(b"\0\0\1[ -/][\0\x80][\x80-\xff]", config.extradata)
        self.reorders = not is_simple

    def _read(self, data: Buffer) -> Header:
        if not (found := self._picture.search(data)):
            raise HeaderError("it has no picture")
        kind = found[1][0] >> 6 if self._is_part_2 else (found[1][0] >> 3 & 7) - 1
        position = self._position_by_type(kind == 2)
        return Role.INTER if kind else Role.OPEN_KEY if self.reorders else Role.KEY, position


class _Stills(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        return Role.KEY, self._count


class _Unread(HeaderReader):
    is_exact = False

    def _read(self, data: Buffer) -> Header:
        raise HeaderError("its codec is not known")


_READERS: dict[str, type[HeaderReader]] = {
    "h264": _H264,
    "hevc": _Hevc,
    "av1": _Av1,
    "vp8": _Vp8,
    "vp9": _Vp9,
    "ffv1": _Ffv1,
    "png": _Stills,
    "mjpeg": _Stills,
    **dict.fromkeys(("mpeg1video", "mpeg2video", "mpeg4"), _Mpeg),
}
READ_CODECS = frozenset(_READERS)


def header_reader(config: CodecConfig) -> HeaderReader:
    if config.codec in _READERS:
        return _READERS[config.codec](config)
    with suppress(ValueError):
        if av.Codec(config.codec, "r").intra_only:
            return _Stills(config)
    return _Unread(config)


def sets_sent(config: CodecConfig, data: Buffer) -> list[bool]:
    """For each parameter set in a packet, whether it differs from the configuration's."""
    if not isinstance(reader := header_reader(config), NalReader):
        return []
    before, _, after, _ = reader.split(data)
    reader.remember(before + after)
    return [reader.sets[name] != _configured_sets(config).get(name) for name in reader.sent]


def sort_keys(headers: list[Header]) -> list[tuple[int, int] | None]:
    """For consecutive packets, values that sort their pictures as they show. None where that is unknown."""
    keys: list[tuple[int, int] | None] = []
    keyframes = 0
    for role, position in headers:
        keyframes += role <= Role.OPEN_KEY
        keys.append(None if position == NO_POSITION else (keyframes, position))
    return keys


ParameterSets: TypeAlias = tuple[tuple[int, int, bytes], ...]
"""Each set's type, which sorts it after those it rests on; its id; and its bytes, framed for a decoder."""


class PacketHeaders(NamedTuple):
    """What a packet says when it is read alone. Few distinct ones occur in a stream."""

    codec: str
    role: Role
    is_reference: bool = True
    """Whether the next picture's numbering goes on from this one's."""
    sets_before: ParameterSets = ()
    sets_after: ParameterSets = ()
    """Those that follow the picture, for the next one."""
    pictures: int = 1
    """How many it shows, counting H.264's fields."""


def packet_headers(codec: str, data: Buffer) -> tuple[PacketHeaders, bytes]:
    """The headers of a VP9, AV1 or Annex B packet, and the head of its first slice if it rests on others."""
    if not len(data):
        if codec == "h264":  # If a picture was lost here, the next one's frame_num tells.
            return PacketHeaders(codec, Role.NO_PICTURE, False), b""
        raise HeaderError("its packet is empty")
    if codec == "vp9":
        role, pictures = _vp9_role(data)
        return PacketHeaders(codec, role, pictures=pictures), b""
    if codec == "av1":
        return _av1_headers(data), b""
    if not bytes(data[:16]).lstrip(b"\0").startswith(b"\1") or data[0] or data[1]:
        raise FragmentError("its packet does not begin with a start code, so it is not in Annex B form")
    return _nal_headers(codec, data)


_TWO_PICTURES = "its packet holds the end of one picture and the start of another"


def _nal_headers(codec: str, data: Buffer) -> tuple[PacketHeaders, bytes]:
    before, slices, after, is_damaged = split_packet(codec == "hevc", memoryview(data), 0)
    if is_damaged:
        raise HeaderError("a header in its packet is cut off, or damaged")
    # In both codecs, the first bit after the unit's header says whether the slice begins a picture.
    at = 2 if codec == "hevc" else 1
    firsts = [unit for unit in slices if len(unit) <= at or unit[at] & 0x80]
    sets = _framed_sets(codec, before), _framed_sets(codec, after)
    if not firsts:
        return PacketHeaders(codec, Role.CONTINUATION if slices else Role.NO_PICTURE, False, *sets, 0), b""
    if (unit := firsts[0]) is not slices[0]:
        raise FragmentError(_TWO_PICTURES)
    if codec == "hevc":
        kind, is_reference = unit[0] >> 1, True
        role = Role.OPEN_KEY if kind == 21 else Role.KEY if kind >= 16 else Role.INTER
        role, is_idr = Role.LEADING if kind in (8, 9) else role, kind in (19, 20)
    else:
        bits, is_idr, is_reference = Bits(unit[1:16]), unit[0] & 31 == 5, bool(unit[0] & 0x60)
        _, slice_type = bits.golomb(), bits.golomb() % 5
        role = Role.KEY if is_idr else Role.BIDIRECTIONAL if slice_type == 1 else Role.INTER
        if not is_idr and slice_type == 2 and recovers_exactly(before):
            role = Role.OPEN_KEY
        if len(firsts) > 1:  # If the last is a second field, its head says so.
            unit, is_idr = firsts[-1], False
    head = b"" if is_idr else bytes(unit[:SLICE_HEAD_BYTES])
    return PacketHeaders(codec, role, is_reference, *sets, len(firsts)), head


def _framed_sets(codec: str, units: Units) -> ParameterSets:
    """Only a PPS is told apart by its id. Any other set replaces all earlier ones of its type."""
    sets: list[tuple[int, int, bytes]] = []
    for kind, unit in units:
        if kind in SET_NAMES[codec]:
            number = parsed_set(kind, bytes(unit[:10]))[0] if kind in (8, 34) else 0
            if len(unit) > MAX_SET_BYTES or len(sets) >= _MAX_SETS:
                raise HeaderError("its parameter sets are malformed")
            framed = bytes(unit) if codec == "av1" else START_CODE + bytes(unit).rstrip(b"\0")
            sets.append((kind, number, framed))
    return tuple(sets)


def _av1_headers(data: Buffer) -> PacketHeaders:
    before: Units = []
    after: Units = []
    role, is_still, shown_in_layer = Role.NO_PICTURE, False, Counter[int]()
    for kind, whole, body in obus(memoryview(data)):
        if kind == 1 and len(body):
            (before if role is Role.NO_PICTURE else after).append((kind, whole))
            is_still = bool(body[0] & 8)
        elif kind == 4 and role is Role.NO_PICTURE:
            role = Role.CONTINUATION
        elif kind in (3, 6) and len(body):
            if role is Role.CONTINUATION:
                raise FragmentError(_TWO_PICTURES)
            role = _av1_role(body, is_still) if role is Role.NO_PICTURE else role
            shown_in_layer[whole[1] >> 3 & 3 if whole[0] & 4 else 0] += is_still or bool(body[0] & 0x90)
    pictures = max(shown_in_layer.values(), default=0)
    role = Role.HIDDEN if role is Role.INTER and not pictures else role
    return PacketHeaders("av1", role, True, _framed_sets("av1", before), _framed_sets("av1", after), pictures)


def follows(codec: str, sets: ParameterSets, head: bytes, previous_head: bytes) -> bool:
    """False if a reference picture is surely missing between two slices. An IDR slice's head is all zeros.

    H.264 counts its reference pictures, and HEVC lists them. VP9 and AV1 have no such numbers.
    """
    with suppress(HeaderError):  # Whether such headers can be used is for the decoder to say.
        if codec == "h264":
            this, before = _h264_head(sets, head), _h264_head(sets, previous_head)
            step = (this.frame_num - before.frame_num) % (1 << this.sps.frame_num_bits)
            return this.sps.allows_gaps or step == 1 or (this.field is not None and not step)
        if codec == "hevc":
            (previous, held), (order, needed) = _hevc_head(sets, previous_head), _hevc_head(sets, head)
            return needed <= held | {previous} and order not in held | {previous}
    return True


def least_hidden_loss(codec: str, sets: ParameterSets, head: bytes) -> int:
    """How many pictures must be lost just before a slice for `follows` to miss it. 0 if any loss may pass.

    The numbers must come round to the one that is due: by wrapping, or by starting again at a lost keyframe.
    """
    with suppress(HeaderError):
        if codec == "h264" and not (this := _h264_head(sets, head)).sps.allows_gaps:
            return this.frame_num or 1 << this.sps.frame_num_bits
        if codec == "hevc":  # Order counts may rise by two, and run ahead of the pictures decoded so far.
            return max(_hevc_head(sets, head)[0] // 2 - 8 * int(_only_sps(sets).reorders), 0)
    return 0


def shows_before(codec: str, sets: ParameterSets, head: bytes, previous_head: bytes) -> bool:
    """Whether a picture is shown before the one that is decoded just before it. Neither is an IDR picture."""
    try:
        sps = _only_sps(sets)
        if codec == "hevc":
            if not sps.reorders:
                return False
            step = _hevc_head(sets, head)[0] - _hevc_head(sets, previous_head)[0]
        elif sps.order_bits:
            step = _h264_head(sets, head).order - _h264_head(sets, previous_head).order
        else:  # Type 2 forbids reordering. Under type 1, any B picture is taken for it.
            return sps.order_type == 1 and _h264_head(sets, head).slice_type == 1
    except HeaderError:
        return False
    return bool(step % (1 << sps.order_bits) > 1 << sps.order_bits - 1)


def is_field(sets: ParameterSets, head: bytes) -> bool:
    """Whether an H.264 slice is part of a field, two of which make one picture."""
    with suppress(HeaderError):
        return _h264_head(sets, head).field is not None
    return False


def _parsed_sets(sets: ParameterSets, *kinds: int) -> list[tuple[int, Any]]:
    return [parsed_set(kind, data[len(START_CODE) :]) for kind, _, data in sets if kind in kinds]


@lru_cache(maxsize=64)
def _only_sps(sets: ParameterSets) -> Any:
    if len(found := _parsed_sets(sets, 7, 33)) != 1:
        raise HeaderError("it has no single SPS")
    return found[0][1]


@lru_cache(maxsize=8)  # Each slice is compared with the one before it, and then with the next.
def _h264_head(sets: ParameterSets, head: bytes) -> H264Slice:
    sps = _only_sps(sets)
    return h264_slice(head, lambda _: sps) if head[0] else H264Slice(sps, 2, 0, None, 0)


@lru_cache(maxsize=8)
def _hevc_head(sets: ParameterSets, head: bytes) -> tuple[int, frozenset[int]]:
    """The low bits of a picture's order count, and of those of the pictures that it keeps for reference."""

    def sets_of(pps_number: int) -> tuple[HevcSps, Pps]:
        for number, pps in _parsed_sets(sets, 34):
            if number == pps_number:
                return _only_sps(sets), pps
        raise HeaderError("its parameter sets are missing")

    if not any(head):
        return 0, frozenset()
    sps, _, order, rest = hevc_slice(head, sets_of)
    return order, frozenset((order + each) % (1 << sps.order_bits) for each in hevc_references(sps, rest))


def sample_depth(codec: str, sets: ParameterSets, keyframe: Buffer) -> tuple[bool, int]:
    """Whether a stream is grey, and how many bits its samples have, before anything is decoded."""
    if codec == "vp9" and len(keyframe) > 4 and keyframe[0] & 0x10:
        # Profiles 2 and 3 go on after the sync code with a bit for 12, and 3 has one bit more before it.
        return False, 12 if keyframe[4] & (0x40 if keyframe[0] & 0x20 else 0x80) else 10
    return _depth_in_sets(codec, sets)


@lru_cache(maxsize=64)
def _depth_in_sets(codec: str, sets: ParameterSets) -> tuple[bool, int]:
    with suppress(HeaderError):  # Whether such headers can be used is for the decoder to say.
        if codec == "av1" and sets:
            return av1_sample_depth(next(obus(memoryview(sets[0][2])))[2])
        for _, sps in _parsed_sets(sets, 7, 33):
            return not sps.chroma_format, min(sps.bit_depth, 16)
    return False, 8
