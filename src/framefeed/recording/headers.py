"""What a video packet's headers say of its place in the stream. Recordings have no keyframe flag."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from framefeed.engine.bitstream import nal_units
from framefeed.recording.messages import MessageError
from framefeed.storage.source import Buffer

ParameterSet: TypeAlias = tuple[int, int, bytes]
"""Its type, which sorts it after those that it rests on; its id; and its bytes, framed for a decoder."""

NEEDED_SETS = {
    "h264": {7: "SPS", 8: "PPS"},
    "hevc": {32: "VPS", 33: "SPS", 34: "PPS"},
    "av1": {1: "sequence header"},
}
HEAD_BYTES = 20
_MAX_SET_BYTES = 1 << 12
_MAX_SETS = 320
START_CODE = b"\0\0\0\1"


class Role(IntEnum):
    KEY = 1
    OPEN_KEY = 2
    """A keyframe that leading pictures may follow. See Note [Open GOPs]."""
    INTER = 3
    LEADING = 4
    BIDIRECTIONAL = 5
    """An H.264 B picture, which leads if only its like lie between it and an open keyframe."""
    NO_PICTURE = 6
    UNREADABLE = 7


class Headers(NamedTuple):
    """Few distinct ones occur in a stream."""

    codec: str
    role: Role
    is_reference: bool = True
    """Whether the next picture's numbering goes on from this one's."""
    sets_before: tuple[ParameterSet, ...] = ()
    sets_after: tuple[ParameterSet, ...] = ()
    """Those that follow the picture, for the next one."""


class Bits:
    def __init__(self, data: Buffer, *, escaped: bool = True) -> None:
        plain = bytes(data).replace(b"\0\0\3", b"\0\0") if escaped else bytes(data)
        self._value, self._left = int.from_bytes(plain), 8 * len(plain)

    def take(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise MessageError("a header in its packet is cut off")
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        zeros = self._left - (self._value & (1 << self._left) - 1).bit_length()
        return self.take(2 * zeros + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def read_headers(codec: str, data: Buffer) -> tuple[Headers, bytes]:
    """The headers, and the head of the first slice if that tells what the picture rests on."""
    if codec not in ("h264", "hevc", "vp9", "av1"):
        return Headers(codec, Role.KEY), b""
    if not len(data):
        if codec == "h264":  # If a picture was lost here, the next one's frame_num tells.
            return Headers(codec, Role.NO_PICTURE, False), b""
        raise MessageError("its packet is empty")
    if codec == "vp9":
        return _vp9(data), b""
    if codec == "av1":
        return _av1(data), b""
    if not bytes(data[:16]).lstrip(b"\0").startswith(b"\1") or data[0] or data[1]:
        raise MessageError("its packet does not begin with a start code, so it is not in Annex B form")
    return _h264(data) if codec == "h264" else _hevc(data)


def _add_set(sets: list[ParameterSet], kind: int, number: int, unit: Buffer, prefix: bytes) -> None:
    if len(unit) > _MAX_SET_BYTES or len(sets) >= _MAX_SETS or number > 255:
        raise MessageError("its parameter sets are malformed")
    sets.append((kind, number, prefix + (bytes(unit).rstrip(b"\0") if prefix else bytes(unit))))


def _h264(data: Buffer) -> tuple[Headers, bytes]:
    before: list[ParameterSet] = []
    after: list[ParameterSet] = []
    role, is_reference, recovers, head = Role.NO_PICTURE, False, False, b""
    for unit in nal_units(memoryview(data), 0):
        kind = unit[0] & 31
        if kind in (7, 8):
            number = Bits(unit[1:8]).golomb() if kind == 8 else 0
            _add_set(before if role is Role.NO_PICTURE else after, kind, number, unit, START_CODE)
        elif kind == 6 and role is Role.NO_PICTURE:
            recovers |= _recovers_at_once(unit)
        elif kind in (1, 2, 5) and role is Role.NO_PICTURE:
            bits = Bits(unit[1:16])
            if bits.golomb():
                raise MessageError("its packet lacks the first slice of its picture")
            slice_type, head = bits.golomb() % 5, b"" if kind == 5 else bytes(unit[:HEAD_BYTES])
            is_reference = bool(unit[0] & 0x60)
            if kind == 5:
                role = Role.KEY
            elif slice_type == 2 and recovers:
                role = Role.OPEN_KEY
            else:
                role = Role.BIDIRECTIONAL if slice_type == 1 else Role.INTER
    return Headers("h264", role, is_reference, tuple(before), tuple(after)), head


def _recovers_at_once(unit: Buffer) -> bool:
    """Whether an SEI unit holds a recovery point after 0 frames, with exact pictures from there on."""
    data, position = bytes(unit[:_MAX_SET_BYTES]).replace(b"\0\0\3", b"\0\0"), 1
    while position + 2 < len(data):
        values = [0, 0]
        for which in (0, 1):
            while position < len(data):
                values[which] += data[position]
                position += 1
                if data[position - 1] != 255:
                    break
        if values[0] == 6:
            return data[position : position + 1] >= b"\xc0"
        position += values[1]
    return False


def _hevc(data: Buffer) -> tuple[Headers, bytes]:
    before: list[ParameterSet] = []
    after: list[ParameterSet] = []
    role, head = Role.NO_PICTURE, b""
    for unit in nal_units(memoryview(data), 0):
        kind = unit[0] >> 1 & 63
        if 32 <= kind <= 34:
            number = Bits(unit[2:8]).golomb() if kind == 34 else 0
            _add_set(before if role is Role.NO_PICTURE else after, kind, number, unit, START_CODE)
        elif kind < 32 and role is Role.NO_PICTURE:
            if len(unit) < 3 or not unit[2] & 0x80:
                raise MessageError("its packet lacks the first slice of its picture")
            head = b"" if kind in (19, 20) else bytes(unit[:HEAD_BYTES])
            if 16 <= kind <= 21:
                role = Role.OPEN_KEY if kind == 21 else Role.KEY
            else:
                role = Role.LEADING if kind in (8, 9) else Role.INTER
    return Headers("hevc", role, role is not Role.NO_PICTURE, tuple(before), tuple(after)), head


def _vp9(data: Buffer) -> Headers:
    bits = Bits(data[:1], escaped=False)
    if bits.take(2) != 2:
        raise MessageError("its packet is not a VP9 frame")
    bits.take(int(bits.take(2) == 3))
    return Headers("vp9", Role.INTER if bits.take(2) else Role.KEY)


def _av1(data: Buffer) -> Headers:
    sets: list[ParameterSet] = []
    is_still = False
    for kind, whole, body in _obus(memoryview(data)):
        if kind == 1 and len(body):
            _add_set(sets, kind, 0, whole, b"")
            is_still = bool(body[0] & 8)
        elif kind in (3, 6) and len(body):
            # Not a repeat of an earlier picture, of the key type, and shown at once.
            role = Role.KEY if is_still or body[0] >> 4 == 0b0001 else Role.INTER
            return Headers("av1", role, True, tuple(sets))
    return Headers("av1", Role.NO_PICTURE, True, tuple(sets))


def _obus(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each AV1 unit's type, all of its bytes, and its body."""
    while len(data):
        begin = 2 if data[0] & 4 else 1
        size = len(data) - begin
        if data[0] & 2:
            size = 0
            for shift, byte in enumerate(data[begin : begin + 8]):
                size, begin = size | (byte & 127) << 7 * shift, begin + 1
                if byte < 128:
                    break
        if data[0] & 128 or size < 0 or begin + size > len(data):
            raise MessageError("its packet is not whole AV1 units")
        yield data[0] >> 3 & 15, data[: begin + size], data[begin : begin + size]
        data = data[begin + size :]
