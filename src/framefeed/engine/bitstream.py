"""The little that must be read from H.264 and HEVC packets to skip pictures and share decoders safely."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from framefeed.engine.index import CodecConfig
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
        framing_byte = 21 if self._hevc else 4
        in_mp4_form = len(extradata) > framing_byte and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_size = (extradata[framing_byte] & 3) + 1 if in_mp4_form else 0
        # An HEVC "non-reference" picture can still serve higher temporal layers, so only those of the
        # top layer may go. The layer count is the sequence parameter set's, or 0 for unknown.
        if in_mp4_form:
            self._layers = extradata[framing_byte] >> 3 & 7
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
