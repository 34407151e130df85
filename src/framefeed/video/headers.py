"""What a packet's own headers say of it: whether decoding can start there, and when its picture shows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from typing import Any, TypeAlias

import av

from framefeed.codecs.bitstream import length_size_of, nal_units, parameter_sets
from framefeed.codecs.stream import CodecConfig
from framefeed.codecs.syntax import (
    MAX_SET_BYTES,
    Bits,
    HeaderError,
    at_most,
    h264_sequence,
    hevc_sequence,
    obus,
    recovery_point,
)
from framefeed.storage.source import Buffer

NO_POSITION = 1 << 62
# Where only the types of pictures are known, this many B pictures fit before each other picture.
_ANCHOR_GAP = 1 << 24


class Role(IntEnum):
    KEY = 0
    OPEN_KEY = 1
    """A keyframe that leading pictures may follow. See Note [Open GOPs]."""
    ENTRY = 2
    """An H.264 I picture that later ones may refer past, or the start of a gradual refresh."""
    INTER = 3
    HIDDEN = 4
    """It shows no picture."""
    UNKNOWN = 5
    """It is damaged, or its codec is one whose headers are not read."""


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

    set_starts: frozenset[int]
    """The first bytes that a parameter set may have."""

    def __init__(self, config: CodecConfig) -> None:
        super().__init__(config)
        self._length_size = length_size_of(config)
        self._base = 0
        """The position from which the next one's low bits are taken to be nearest."""
        self.sets = dict(_configured_sets(type(self), config))
        """By type and number: the unit, and what its slices need of it."""
        self.sent: list[tuple[int, int]] = []
        """The sets in the last packet."""

    @staticmethod
    @abstractmethod
    def parsed_set(unit: bytes) -> tuple[tuple[int, int], Any] | None:
        """None for any other unit."""

    def _units(self, data: Buffer) -> Iterator[Buffer]:
        """Some muxers keep the start codes of a stream that they declare to have lengths."""
        has_start_code = self._length_size == 4 and data[:4] == b"\0\0\0\1"
        return nal_units(data, 0 if has_start_code else self._length_size)

    def may_have_sets(self, data: Buffer) -> bool:
        return any(unit[0] in self.set_starts for unit in self._units(data))

    def _keep(self, unit: Buffer) -> None:
        whole = bytes(unit[:MAX_SET_BYTES]).rstrip(b"\0")
        with suppress(HeaderError, IndexError):
            if parsed := self.parsed_set(whole):
                self.sets[parsed[0]] = whole, parsed[1]
                self.sent.append(parsed[0])
                self.has_met_sets = True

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

    def _without_picture(self, data: Buffer, units: int, unit_bytes: int) -> Header:
        """Sound only if its units fill it. Any other such packet has lost its picture."""
        is_whole = units and (not self._length_size or unit_bytes + units * self._length_size == len(data))
        return Role.HIDDEN if is_whole else Role.UNKNOWN, NO_POSITION


@lru_cache(maxsize=64)
def _configured_sets(
    reader: type[NalReader], config: CodecConfig
) -> dict[tuple[int, int], tuple[bytes, Any]]:
    sets = {}
    for unit in parameter_sets(config):
        with suppress(HeaderError, IndexError):
            if parsed := reader.parsed_set(whole := bytes(unit[:MAX_SET_BYTES]).rstrip(b"\0")):
                sets[parsed[0]] = whole, parsed[1]
    return sets


class _H264(NalReader):
    steps: tuple[int, ...] = (1, 2)
    set_starts = frozenset(byte for byte in range(256) if byte & 31 in (7, 8))

    @staticmethod
    def parsed_set(unit: bytes) -> tuple[tuple[int, int], Any] | None:
        if unit[0] & 31 == 7:
            return (7, (sequence := h264_sequence(unit)).number), sequence
        if unit[0] & 31 == 8:
            bits = Bits(unit[1:8])
            return (8, at_most(bits.golomb(), 255)), bits.golomb()
        return None

    def _read(self, data: Buffer) -> Header:
        self.sent, header, asides, fields = [], None, list[Buffer](), set[int]()
        units = unit_bytes = 0
        for unit in self._units(data):
            kind = unit[0] & 31
            if kind in (1, 2, 5):
                if header is None or fields:
                    header = self._slice(unit, header, asides, fields)
            elif 6 <= kind <= 12:
                units, unit_bytes = units + 1, unit_bytes + len(unit)
                if kind == 6:
                    asides.append(unit)
                elif kind < 9:
                    self._keep(unit)
        self.is_lone_field = len(fields) == 1
        return header or self._without_picture(data, units, unit_bytes)

    def _slice(self, unit: Buffer, first: Header | None, asides: list[Buffer], fields: set[int]) -> Header:
        bits = Bits(unit[1:24])
        _, slice_type, number = bits.golomb(), at_most(bits.golomb(), 9) % 5, bits.golomb()
        sequence, is_idr = self._set(7, self._set(8, number)), unit[0] & 31 == 5
        bits.take(sequence.plane_bits + sequence.frame_num_bits)
        if sequence.has_fields and bits.take(1):
            fields.add(bits.take(1))
        if first:
            return first
        role = Role.KEY
        if is_idr:
            bits.golomb()
            self._base = 0
        else:
            recovery = next((point for point in map(recovery_point, asides) if point is not None), None)
            role = Role.ENTRY if slice_type == 2 or recovery is not None else Role.INTER
            is_only_reference = sequence.reference_frames <= bool(unit[0] & 0x60) and slice_type == 2
            if slice_type == 2 and (is_only_reference if recovery is None else recovery >= 0x80):
                role = Role.OPEN_KEY
        self.reorders = sequence.order_type != 2 and sequence.profile != 66
        if sequence.order_bits:
            return role, self._position(bits.take(sequence.order_bits), sequence.order_bits, unit[0] > 31)
        if not self.reorders:
            return role, self._count
        self.is_exact = False
        return role, self._position_by_type(slice_type == 1)


class _Hevc(NalReader):
    set_starts = frozenset(kind << 1 for kind in (32, 33, 34))
    _has_ended = _drops_leading = False

    @staticmethod
    def parsed_set(unit: bytes) -> tuple[tuple[int, int], Any] | None:
        kind = unit[0] >> 1 & 63
        if kind == 32:
            return (32, unit[2] >> 4), None
        if kind == 33:
            return (33, (sequence := hevc_sequence(unit)).number), sequence
        if kind == 34:
            bits = Bits(unit[2:10])
            number, sequence_number = at_most(bits.golomb(), 63), bits.golomb()
            return (34, number), (sequence_number, bits.take(2) & 1, bits.take(3))
        return None

    def _read(self, data: Buffer) -> Header:
        self.sent, header = [], None
        units = unit_bytes = 0
        for unit in self._units(data):
            kind = unit[0] >> 1
            if len(unit) < 2 or unit[0] & 1 or not 0 < unit[1] < 8:
                continue  # It is damaged, or of a layer that is not decoded.
            if kind < 22:
                header = header or self._slice(kind, unit)
            elif 32 <= kind <= 40:
                units, unit_bytes = units + 1, unit_bytes + len(unit)
                self._has_ended |= kind in (36, 37)
                if kind <= 34:
                    self._keep(unit)
        return header or self._without_picture(data, units, unit_bytes)

    def _slice(self, kind: int, unit: Buffer) -> Header:
        bits = Bits(unit[2:16])
        if not bits.take(1):
            raise HeaderError("its first slice is missing")
        bits.take(kind >= 16)
        number, has_output_flag, extra_bits = self._set(34, bits.golomb())
        sequence = self._set(33, number)
        bits.take(extra_bits)
        at_most(bits.golomb(), 2)
        shows = not has_output_flag or bits.take(1)
        bits.take(sequence.plane_bits)
        self.reorders, role = sequence.reorders, Role.INTER
        if kind >= 16:
            role = Role.KEY if kind in (18, 20) or not self.reorders else Role.OPEN_KEY
            # Where streams were spliced, the pictures that lead on from the lost one are not shown.
            self._drops_leading, self._has_ended = kind < 21 or self._has_ended, False
        if kind in (19, 20):
            position = self._base = 0
        else:
            is_base = unit[1] == 1 and (kind >= 16 or kind in (1, 3, 5))
            position = self._position(bits.take(sequence.order_bits), sequence.order_bits, is_base)
        if not shows or (kind in (8, 9) and self._drops_leading):
            return Role.HIDDEN, NO_POSITION
        return role, position


class _Av1(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        is_still = False
        for kind, _, body in obus(memoryview(data)):
            if kind == 1:
                is_still = bool(body[0] & 8)
            elif kind in (3, 6):
                # Not a repeat of an earlier picture, of the key type, and shown at once.
                return Role.KEY if is_still or body[0] >> 4 == 0b0001 else Role.INTER, self._count
        raise HeaderError("it has no frame")


class _Vp8(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        if not data[0] & 1 and data[3:6] != b"\x9d\x01\x2a":
            raise HeaderError("it is not a VP8 frame")
        if not data[0] & 0x10:
            return Role.HIDDEN, NO_POSITION
        return Role.INTER if data[0] & 1 else Role.KEY, self._count


class _Vp9(HeaderReader):
    def _read(self, data: Buffer) -> Header:
        flags = data[0] << (data[0] & 0x30 == 0x30)
        if data[0] >> 6 != 2:
            raise HeaderError("it is not a VP9 frame")
        if flags & 0x08:  # It shows an earlier picture.
            return Role.INTER, self._count
        if not flags & 0x02 and data[-1] & 0xE0 != 0xC0:  # Else the packet has more frames.
            self.is_exact = False
            return Role.HIDDEN, NO_POSITION
        return Role.INTER if flags & 0x04 else Role.KEY, self._count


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
        self.reorders = not (
            self._is_part_2 and re.search(b"\0\0\1[ -/][\0\x80][\x80-\xff]", config.extradata)
        )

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
    if not isinstance(reader := header_reader(config), NalReader) or not reader.may_have_sets(data):
        return []
    configured = reader.sets.copy()
    reader.read(data)
    return [reader.sets[name] != configured.get(name) for name in reader.sent]


def sort_keys(headers: list[Header]) -> list[tuple[int, int] | None]:
    """For consecutive packets, values that sort their pictures as they show. None where that is unknown."""
    keys: list[tuple[int, int] | None] = []
    keyframes = 0
    for role, position in headers:
        keyframes += role <= Role.OPEN_KEY
        keys.append(None if position == NO_POSITION else (keyframes, position))
    return keys
