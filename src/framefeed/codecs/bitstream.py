"""The one parser of video bitstreams: NAL units, parameter sets, slice headers, OBUs and VP9 frames.

The syntax is that of section 7.3 of ITU-T H.264 and H.265, section 5 of AV1, and section 6 of VP9. Nothing
here remembers an earlier packet. `headers` works out what the values mean for a packet's place in its stream.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from framefeed.codecs.stream import CodecConfig
from framefeed.storage.source import Buffer

MAX_SET_BYTES = 1 << 12
START_CODE = b"\0\0\0\1"
SET_NAMES = {
    "h264": {7: "SPS", 8: "PPS"},
    "hevc": {32: "VPS", 33: "SPS", 34: "PPS"},
    "av1": {1: "sequence header"},
}
"""The parameter sets that a decoder needs, by codec and by the type of their unit."""
_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_START_CODE = re.compile(b"\x00\x00\x01")
# Encoders escape every run of zeros inside a unit. Only padding at its end, or a start code, has three.
_HOLE = re.compile(b"\x00\x00\x00[^\x00\x01]")


Units: TypeAlias = list[tuple[int, Buffer]]
"""NAL units, each with its type."""


class HeaderError(Exception):
    """A header cannot be read. The caller adds which packet it belongs to."""


class Bits:
    """Reads a header bit by bit. `escaped` data has the emulation prevention bytes of H.264 and HEVC."""

    __slots__ = ("_left", "_value")

    def __init__(self, data: Buffer, *, escaped: bool = True) -> None:
        plain = bytes(data).replace(b"\0\0\3", b"\0\0") if escaped else bytes(data)
        self._value, self._left = int.from_bytes(plain), 8 * len(plain)

    def take(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise HeaderError("a header in its packet is cut off")
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        zeros = self._left - (self._value & (1 << self._left) - 1).bit_length()
        return self.take(2 * zeros + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def _at_most(value: int, limit: int) -> int:
    if not 0 <= value <= limit:
        raise HeaderError("a header in its packet is out of range")
    return value


def nal_units(data: Buffer, length_size: int) -> Iterator[Buffer]:
    """The non-empty NAL units of a packet, framed by lengths or, if `length_size` is 0, by start codes."""
    if length_size:
        position = 0
        while position + length_size < len(data):
            begin = position + length_size
            position = begin + int.from_bytes(data[position:begin])
            if position == begin:  # FFmpeg refuses a length of 0. What follows a hole would pass for units.
                return
            yield data[begin:position]
    else:
        begins = [match.end() for match in _START_CODE.finditer(data)]
        for begin, following in zip(begins, [*begins[1:], len(data) + 3]):
            if following - 3 > begin:
                yield data[begin : following - 3]


def split_packet(is_hevc: bool, data: Buffer, length_size: int) -> tuple[Units, list[Buffer], Units, bool]:
    """A packet's units before its first slice, its slices, its later units, and whether any unit is damaged.

    Units that a decoder of the base layer ignores, such as those of an alpha layer, are left out.
    """
    before: Units = []
    after: Units = []
    slices: list[Buffer] = []
    is_damaged = False
    for unit in nal_units(data, length_size):
        if is_hevc:
            kind = unit[0] >> 1 & 63
            if len(unit) < 2 + (kind < 35) or unit[0] & 128 or not unit[1] & 7:
                is_damaged |= kind < 35
                continue
            if unit[0] & 1 or unit[1] >> 3:
                continue
            is_slice, is_known = kind < 22, 32 <= kind <= 40
        else:
            kind = unit[0] & 31
            is_slice, is_known = kind in (1, 2, 5), 6 <= kind <= 12
        if is_slice:
            slices.append(unit)
        elif is_known:
            (after if slices else before).append((kind, unit))
    return before, slices, after, is_damaged


def length_size_of(config: CodecConfig) -> int:
    """The bytes of the length before each NAL unit, or 0 where start codes frame them."""
    at, extradata = 21 if config.codec == "hevc" else 4, config.extradata
    in_mp4_form = len(extradata) > at and not extradata.startswith((b"\0\0\1", START_CODE))
    return (extradata[at] & 3) + 1 if in_mp4_form else 0


def parameter_sets(config: CodecConfig) -> Iterator[Buffer]:
    """The NAL units in a configuration's extradata."""
    data, is_hevc = config.extradata, config.codec == "hevc"
    if not length_size_of(config):
        yield from nal_units(data, 0)
        return
    position = 23 if is_hevc else 5
    for array in range(int.from_bytes(data[22:23]) if is_hevc else 2):
        begin, position = (position + 1, position + 3) if is_hevc else (position, position + 1)
        count = int.from_bytes(data[begin:position])
        for _ in range(count if is_hevc or array else count & 31):
            begin = position + 2
            position = begin + int.from_bytes(data[position:begin])
            if not begin < position <= len(data):
                return
            yield data[begin:position]


def with_parameter_sets(config: CodecConfig, units: Sequence[bytes]) -> CodecConfig:
    """`config` with these in its extradata, which keeps its form. They come sorted by type."""
    framed = [len(unit).to_bytes(2) + unit for unit in units]
    if not length_size_of(config):
        parts = [START_CODE + unit for unit in units]
    elif config.codec == "hevc":
        parts = [config.extradata[:22], bytes([len(units)])]
        parts += [bytes([each[2] >> 1, 0, 1]) + each for each in framed]
    else:
        count = sum(unit[0] & 31 == 7 for unit in units)
        parts = [config.extradata[:5], bytes([0xE0 | count]), *framed[:count]]
        parts += [bytes([min(255, len(units) - count)]), *framed[count:]]
    return config._replace(extradata=b"".join(parts))


class Inspection(NamedTuple):
    disposable: bool
    """No other picture depends on this packet."""
    reconfigures: bool
    """It carries parameter sets other than the configuration's, which a decoder would remember."""
    has_hole: bool
    """Part of a picture was zeroed, as by a broken download. FFmpeg's HEVC decoder often misses that."""


class NalInspector:
    """Reads the NAL headers of one H.264 or HEVC configuration's packets."""

    def __init__(self, config: CodecConfig) -> None:
        self._hevc = config.codec == "hevc"
        self._extradata = extradata = config.extradata
        self._length_size = length_size_of(config)
        # An HEVC "non-reference" picture can still serve higher temporal layers, so only those of the
        # top layer may go. The layer count is the sequence parameter set's, or 0 for unknown.
        if self._length_size:
            self._layers = extradata[21] >> 3 & 7 if self._hevc else 0
        else:
            sets = [unit for unit in nal_units(extradata, 0) if len(unit) > 2 and unit[0] >> 1 == 33]
            self._layers = max(((unit[2] >> 1 & 7) + 1 for unit in sets), default=0)

    def inspect(self, data: Buffer) -> Inspection:
        has_picture = needed = reconfigures = has_hole = False
        for unit in nal_units(data, self._length_size):
            if self._hevc:
                kind = unit[0] >> 1 & 63
                is_picture, is_parameters, is_aside = kind < 32, 32 <= kind <= 34, kind in (35, 38, 39, 40)
                unused = kind <= 8 and kind % 2 == 0 and len(unit) > 1 and unit[1] & 7 == self._layers > 0
            else:
                kind = unit[0] & 31
                is_picture, is_parameters, is_aside = 1 <= kind <= 5, kind in (7, 8), kind in (6, 9, 12)
                unused = kind == 1 and not unit[0] & 0x60
            has_picture |= is_picture
            has_hole |= is_picture and _HOLE.search(unit) is not None
            needed |= not (unused or is_aside)
            reconfigures |= is_parameters and bytes(unit).rstrip(b"\0") not in self._extradata
        return Inspection(has_picture and not needed, reconfigures, has_hole)


class Pps(NamedTuple):
    """What a slice header needs of a picture parameter set. Only HEVC has the last two fields."""

    sps_number: int
    has_output_flag: int = 0
    extra_bits: int = 0


def parsed_set(kind: int, unit: bytes) -> tuple[int, Any]:
    """The id of an H.264 or HEVC parameter set of this type, and what slice headers need of it."""
    if kind in (7, 33):
        sps = _h264_sps(unit) if kind == 7 else _hevc_sps(unit)
        return sps.number, sps
    bits = Bits(unit[1:8] if kind == 8 else unit[2:10])
    if kind == 8:
        return _at_most(bits.golomb(), 255), Pps(bits.golomb())
    if kind == 32:
        return bits.take(4), None
    return _at_most(bits.golomb(), 63), Pps(bits.golomb(), bits.take(2) & 1, bits.take(3))


class H264Sps(NamedTuple):
    number: int
    profile: int
    chroma_format: int
    """0 for grey."""
    bit_depth: int
    plane_bits: int
    frame_num_bits: int
    order_type: int
    order_bits: int
    reference_frames: int
    allows_gaps: bool
    has_fields: bool


@lru_cache(maxsize=64)
def _h264_sps(sps: bytes) -> H264Sps:
    bits, plane_bits, chroma, depth = Bits(sps[1:]), 0, 1, 8
    profile, number = bits.take(24) >> 16, _at_most(bits.golomb(), 31)
    if profile in _H264_HIGH_PROFILES:
        chroma = bits.golomb()
        plane_bits = 2 * bits.take(chroma == 3)
        depth, _ = bits.golomb() + 8, bits.golomb()
        has_matrices = bits.take(2) & 1
        for position in range((12 if chroma == 3 else 8) * has_matrices):
            scale = 8
            for _ in range((16 if position < 6 else 64) * bits.take(1)):
                code = bits.golomb()
                if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
                    break
    width = _at_most(bits.golomb() + 4, 16)
    order_type, order_bits = bits.golomb(), 0
    if order_type == 0:
        order_bits = _at_most(bits.golomb() + 4, 16)
    elif order_type == 1:
        bits.take(1)
        bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb())
    references, allows_gaps = bits.golomb(), bool(bits.take(1))
    bits.skip_golombs(2)
    numbering = width, order_type, order_bits, references, allows_gaps
    return H264Sps(number, profile, chroma, depth, plane_bits, *numbering, not bits.take(1))


class H264Slice(NamedTuple):
    sps: H264Sps
    slice_type: int
    """0 for P, 1 for B and 2 for I."""
    frame_num: int
    field: int | None
    """0 for a top field, 1 for a bottom field, and None for a frame."""
    order: int
    """The low bits of the picture order count, where the SPS gives it any."""


def h264_slice(unit: Buffer, sps_of: Callable[[int], H264Sps]) -> H264Slice:
    """`sps_of` gives the SPS that belongs to the id of a PPS."""
    bits = Bits(unit[1:24])
    _, slice_type, sps = bits.golomb(), _at_most(bits.golomb(), 9) % 5, sps_of(bits.golomb())
    frame_num = bits.take(sps.plane_bits + sps.frame_num_bits) & (1 << sps.frame_num_bits) - 1
    field = bits.take(1) if sps.has_fields and bits.take(1) else None
    if unit[0] & 31 == 5:
        bits.golomb()
    return H264Slice(sps, slice_type, frame_num, field, bits.take(sps.order_bits))


def recovers_exactly(units: Units) -> bool | None:
    """Whether decoding may start at the H.264 picture after these units. None if they have no recovery point.

    A recovery point begins with recovery_frame_cnt, which is one set bit for 0, and exact_match_flag. Without
    that flag, a decode that starts here need only be "approximately correct" (H.264, section D.2.8).
    """
    for unit in (unit for kind, unit in units if kind == 6):
        data, position = bytes(unit[:MAX_SET_BYTES]).replace(b"\0\0\3", b"\0\0"), 1
        while position + 2 < len(data):
            type_and_size = [0, 0]
            for which in (0, 1):
                while position < len(data):
                    type_and_size[which] += data[position]
                    position += 1
                    if data[position - 1] != 255:
                        break
            if type_and_size[0] == 6:
                return int.from_bytes(data[position : position + 1]) >= 0xC0
            position += type_and_size[1]
    return None


class HevcSps(NamedTuple):
    number: int
    chroma_format: int
    bit_depth: int
    plane_bits: int
    order_bits: int
    reorders: bool
    reference_sets: list[list[int]]


@lru_cache(maxsize=64)
def _hevc_sps(sps: bytes) -> HevcSps:
    bits = Bits(sps[2:])
    more_layers = bits.take(8) >> 1 & 7
    bits.take(96)
    layer_flags = [bits.take(2) for _ in range(8 if more_layers else 0)][:more_layers]
    bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in layer_flags))
    number, chroma = _at_most(bits.golomb(), 15), bits.golomb()
    plane_bits = 2 * bits.take(chroma == 3)
    bits.skip_golombs(2)
    bits.skip_golombs(4 * bits.take(1))
    depth, _ = bits.golomb() + 8, bits.golomb()
    width = _at_most(bits.golomb() + 4, 16)
    bits.skip_golombs(3 * more_layers * bits.take(1) + 1)
    reorders = bool(bits.golomb())
    bits.skip_golombs(7)
    if bits.take(1) and bits.take(1):  # Scaling lists.
        for matrices, values in ((6, 16), (6, 64), (6, 65), (2, 65)):
            for _ in range(matrices):
                bits.skip_golombs(values if bits.take(1) else 1)
    if bits.take(3) & 1:  # PCM.
        bits.take(8)
        bits.skip_golombs(2)
        bits.take(1)
    stored: list[list[int]] = []
    for _ in range(_at_most(bits.golomb(), 64)):
        stored.append(_hevc_distances(bits, stored, in_slice=False))
    return HevcSps(number, chroma, depth, plane_bits, width, reorders, stored)


def _hevc_distances(bits: Bits, stored: list[list[int]], *, in_slice: bool) -> list[int]:
    """A short-term reference picture set: the earlier pictures and then the later ones, nearest first."""
    distances = []
    if stored and bits.take(1):
        base = stored[-1 - (_at_most(bits.golomb(), len(stored) - 1) if in_slice else 0)]
        shift = (1 - 2 * bits.take(1)) * (bits.golomb() + 1)
        distances = [distance + shift for distance in [*base, 0] if bits.take(1) or bits.take(1)]
    else:
        for sign, count in [(sign, _at_most(bits.golomb(), 16)) for sign in (-1, 1)]:
            distance = 0
            for _ in range(count):
                distance += sign * (bits.golomb() + 1)
                distances.append(distance)
                bits.take(1)
    return sorted(filter(None, distances), key=lambda distance: (distance > 0, abs(distance)))


def hevc_slice(
    unit: Buffer, sets_of: Callable[[int], tuple[HevcSps, Pps]]
) -> tuple[HevcSps, bool, int, Bits]:
    """A picture's SPS, whether it is shown, the low bits of its order count, and the rest of its header.

    `unit` is the picture's first slice, and `sets_of` gives the parameter sets for the id of a PPS.
    """
    bits, kind = Bits(unit[2:20]), unit[0] >> 1
    if not bits.take(1):
        raise HeaderError("its first slice is missing")
    bits.take(kind >= 16)
    sps, pps = sets_of(bits.golomb())
    bits.take(pps.extra_bits)
    _at_most(bits.golomb(), 2)
    is_shown = not pps.has_output_flag or bool(bits.take(1))
    bits.take(sps.plane_bits)
    return sps, is_shown, 0 if kind in (19, 20) else bits.take(sps.order_bits), bits


def hevc_references(sps: HevcSps, bits: Bits) -> list[int]:
    """The distances to the pictures that a picture keeps for reference, from the rest of its slice header."""
    stored = sps.reference_sets
    if bits.take(1):
        return stored[_at_most(bits.take((len(stored) - 1).bit_length()), len(stored) - 1)]
    return _hevc_distances(bits, stored, in_slice=True)


def obus(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each AV1 unit's type, all of its bytes, and its body. One that is cut off comes before the error."""
    while len(data):
        begin = 2 if data[0] & 4 else 1
        size = len(data) - begin
        if data[0] & 2:
            size = 0
            for shift, byte in enumerate(data[begin : begin + 8]):
                size, begin = size | (byte & 127) << 7 * shift, begin + 1
                if byte < 128:
                    break
        if not data[0] & 128 and size >= 0:
            yield data[0] >> 3 & 15, data[: begin + size], data[begin : begin + size]
        if data[0] & 128 or size < 0 or begin + size > len(data):
            raise HeaderError("its packet is not whole AV1 units")
        data = data[begin + size :]


def av1_sample_depth(body: Buffer) -> tuple[bool, int]:
    """Whether an AV1 sequence header describes grey pictures, and how many bits their samples have."""
    bits = Bits(body, escaped=False)
    profile, is_reduced = bits.take(3), bits.take(2) & 1
    if is_reduced:
        bits.take(5)
    else:
        _skip_operating_points(bits)
    bits.take(bits.take(4) + bits.take(4) + 2)
    bits.take(7 * bits.take(not is_reduced) + 3)
    if not is_reduced:
        has_order_hints = bits.take(5) & 1
        bits.take(2 * has_order_hints)
        if (bits.take(1) or bits.take(1)) and not bits.take(1):  # Screen content, and whole motion vectors.
            bits.take(1)
        bits.take(3 * has_order_hints)
    is_deep = bits.take(4) & 1
    depth = 8 + 2 * is_deep + 2 * bits.take(is_deep and profile == 2)
    return bool(bits.take(profile != 1)), depth


def _skip_operating_points(bits: Bits) -> None:
    delay_bits = 0
    if bits.take(1):  # Timing.
        bits.take(64)
        bits.skip_golombs(bits.take(1))
        if bits.take(1):  # The decoder model.
            delay_bits = bits.take(5) + 1
            bits.take(42)
    has_display_delay = bits.take(1)
    for _ in range(bits.take(5) + 1):
        bits.take(bits.take(17) & 31 > 7)
        bits.take((2 * delay_bits + 1) * bits.take(delay_bits > 0))
        bits.take(4 * bits.take(has_display_delay))


def vp9_frames(data: Buffer) -> list[int]:
    """Where each frame of a VP9 packet begins. A superframe lists their sizes at its end."""
    count, width = (data[-1] & 7) + 1, (data[-1] >> 3 & 3) + 1
    index = len(data) - 2 - count * width
    if data[-1] >> 5 != 6 or index < 0 or data[index] != data[-1]:
        return [0]
    begins, end = [], 0
    for at in range(index + 1, len(data) - 1, width):
        begins.append(end)
        end += int.from_bytes(data[at : at + width], "little")
    if end > index:
        raise HeaderError("its packet is shorter than the VP9 frames that it lists")
    return begins
