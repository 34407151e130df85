"""The little that must be read from H.264 and HEVC packets to skip pictures and share decoders safely."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from framefeed.codecs.stream import CodecConfig
from framefeed.storage.source import Buffer

_START_CODE = re.compile(b"\x00\x00\x01")
# Encoders escape every run of zeros inside a unit. Only padding at its end, or a start code, has three.
_HOLE = re.compile(b"\x00\x00\x00[^\x00\x01]")


def nal_units(data: Buffer, length_size: int) -> Iterator[Buffer]:
    """The non-empty NAL units of a packet, framed by lengths or, if `length_size` is 0, by start codes."""
    if length_size:
        position = 0
        while position + length_size < len(data):
            begin = position + length_size
            position = begin + int.from_bytes(data[position:begin])
            if position > begin:
                yield data[begin:position]
    else:
        begins = [match.end() for match in _START_CODE.finditer(data)]
        for begin, following in zip(begins, [*begins[1:], len(data) + 3]):
            if following - 3 > begin:
                yield data[begin : following - 3]


def length_size_of(config: CodecConfig) -> int:
    """The bytes of the length before each NAL unit, or 0 where start codes frame them."""
    at, extradata = 21 if config.codec == "hevc" else 4, config.extradata
    in_mp4_form = len(extradata) > at and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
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
        parts = [b"\0\0\0\1" + unit for unit in units]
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
