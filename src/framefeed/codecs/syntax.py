"""The syntax of parameter sets and other headers: section 7.3 of ITU-T H.264 and H.265, and 5.3 of AV1."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from framefeed.storage.source import Buffer

MAX_SET_BYTES = 1 << 12
_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


class HeaderError(Exception):
    """A header cannot be read. The caller knows of which packet."""


class Bits:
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


def at_most(value: int, limit: int) -> int:
    if not 0 <= value <= limit:
        raise HeaderError("a header in its packet is out of range")
    return value


class H264Sequence(NamedTuple):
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
def h264_sequence(sps: bytes) -> H264Sequence:
    bits, plane_bits, chroma, depth = Bits(sps[1:]), 0, 1, 8
    profile, number = bits.take(24) >> 16, at_most(bits.golomb(), 31)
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
    width = at_most(bits.golomb() + 4, 16)
    order_type, order_bits = bits.golomb(), 0
    if order_type == 0:
        order_bits = at_most(bits.golomb() + 4, 16)
    elif order_type == 1:
        bits.take(1)
        bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb())
    references, allows_gaps = bits.golomb(), bool(bits.take(1))
    bits.skip_golombs(2)
    numbering = width, order_type, order_bits, references, allows_gaps
    return H264Sequence(number, profile, chroma, depth, plane_bits, *numbering, not bits.take(1))


def recovery_point(unit: Buffer) -> int | None:
    """The first byte of the recovery point in an H.264 SEI unit. Its top bit says "after 0 frames", and
    the next one then says "exactly"."""
    data, position = bytes(unit[:MAX_SET_BYTES]).replace(b"\0\0\3", b"\0\0"), 1
    while position + 2 < len(data):
        values = [0, 0]
        for which in (0, 1):
            while position < len(data):
                values[which] += data[position]
                position += 1
                if data[position - 1] != 255:
                    break
        if values[0] == 6:
            return int.from_bytes(data[position : position + 1])
        position += values[1]
    return None


class HevcSequence(NamedTuple):
    number: int
    chroma_format: int
    bit_depth: int
    plane_bits: int
    order_bits: int
    reorders: bool
    reference_sets: list[list[int]]


@lru_cache(maxsize=64)
def hevc_sequence(sps: bytes) -> HevcSequence:
    bits = Bits(sps[2:])
    more_layers = bits.take(8) >> 1 & 7
    bits.take(96)
    layer_flags = [bits.take(2) for _ in range(8 if more_layers else 0)][:more_layers]
    bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in layer_flags))
    number, chroma = at_most(bits.golomb(), 15), bits.golomb()
    plane_bits = 2 * bits.take(chroma == 3)
    bits.skip_golombs(2)
    bits.skip_golombs(4 * bits.take(1))
    depth, _ = bits.golomb() + 8, bits.golomb()
    width = at_most(bits.golomb() + 4, 16)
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
    for _ in range(at_most(bits.golomb(), 64)):
        stored.append(hevc_distances(bits, stored, in_slice=False))
    return HevcSequence(number, chroma, depth, plane_bits, width, reorders, stored)


def hevc_distances(bits: Bits, stored: list[list[int]], *, in_slice: bool) -> list[int]:
    """A short-term reference picture set: the earlier pictures and then the later ones, nearest first."""
    distances = []
    if stored and bits.take(1):
        base = stored[-1 - (at_most(bits.golomb(), len(stored) - 1) if in_slice else 0)]
        shift = (1 - 2 * bits.take(1)) * (bits.golomb() + 1)
        distances = [distance + shift for distance in [*base, 0] if bits.take(1) or bits.take(1)]
    else:
        for sign, count in [(sign, at_most(bits.golomb(), 16)) for sign in (-1, 1)]:
            distance = 0
            for _ in range(count):
                distance += sign * (bits.golomb() + 1)
                distances.append(distance)
                bits.take(1)
    return sorted(filter(None, distances), key=lambda distance: (distance > 0, abs(distance)))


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
