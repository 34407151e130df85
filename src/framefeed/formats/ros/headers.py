"""What a video packet's headers say of its place in the stream. Recordings have no keyframe flag.

Note [Split pictures]
Some publishers send each NAL unit or OBU in a message of its own. A picture belongs to the message in which
it begins, and the messages with its further slices are joined to that one for the decoder. Bytes that were
divided in mid-unit cannot be told from damage, and are refused. So are several pictures in one message,
which would have one frame number and one time between them.
"""

from collections import Counter
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from framefeed.codecs.bitstream import nal_units
from framefeed.codecs.syntax import MAX_SET_BYTES, Bits, HeaderError, obus, recovery_point
from framefeed.formats.ros.labels import VIDEO_CODECS, Label
from framefeed.formats.ros.messages import MessageError
from framefeed.storage.source import Buffer

ParameterSet: TypeAlias = tuple[int, int, bytes]
"""Its type, which sorts it after those that it rests on; its id; and its bytes, framed for a decoder."""

NEEDED_SETS = {
    "h264": {7: "SPS", 8: "PPS"},
    "hevc": {32: "VPS", 33: "SPS", 34: "PPS"},
    "av1": {1: "sequence header"},
}
DELIMITERS = {"h264": b"\0\0\1\x09\xf0", "hevc": b"\0\0\1\x46\1\x50", "av1": b"\x12\0"}
"""A packet that does nothing, to stand in for a message whose bytes are joined to an earlier one."""
HEAD_BYTES = 20
_MAX_SETS = 320
START_CODE = b"\0\0\0\1"


class FragmentError(MessageError):
    """The message begins in mid-picture, so the one before it may be cut short."""


class Role(IntEnum):
    KEY = 1
    OPEN_KEY = 2
    """A keyframe that leading pictures may follow. See Note [Open GOPs]."""
    INTER = 3
    LEADING = 4
    BIDIRECTIONAL = 5
    """An H.264 B picture, which leads if only its like lie between it and an open keyframe."""
    NO_PICTURE = 6
    REST = 7
    """More slices of the picture before. See Note [Split pictures]."""
    HIDDEN = 8
    """A VP9 or AV1 picture that others rest on, but that this message does not show."""
    UNREADABLE = 9
    FRAGMENT = 10


class Headers(NamedTuple):
    """Few distinct ones occur in a stream."""

    label: Label
    role: Role
    is_reference: bool = True
    """Whether the next picture's numbering goes on from this one's."""
    sets_before: tuple[ParameterSet, ...] = ()
    sets_after: tuple[ParameterSet, ...] = ()
    """Those that follow the picture, for the next one."""
    pictures: int = 1
    """How many it shows, counting H.264's fields."""

    @property
    def codec(self) -> str:
        return self.label.codec


def read_headers(label: Label, data: Buffer) -> tuple[Headers, bytes]:
    """The headers, and the head of the first slice if that tells what the picture rests on."""
    codec = label.codec
    if codec not in VIDEO_CODECS:
        return Headers(Label(codec), Role.KEY), b""
    if not len(data):
        if codec == "h264":  # If a picture was lost here, the next one's frame_num tells.
            return Headers(label, Role.NO_PICTURE, False), b""
        raise MessageError("its packet is empty")
    try:
        if codec == "vp9":
            return _vp9(label, data), b""
        if codec == "av1":
            return _av1(label, data), b""
        if not bytes(data[:16]).lstrip(b"\0").startswith(b"\1") or data[0] or data[1]:
            raise FragmentError("its packet does not begin with a start code, so it is not in Annex B form")
        return _h264(label, data) if codec == "h264" else _hevc(label, data)
    except HeaderError as error:
        raise MessageError(str(error)) from None


def _add_set(sets: list[ParameterSet], kind: int, number: int, unit: Buffer, prefix: bytes) -> None:
    if len(unit) > MAX_SET_BYTES or len(sets) >= _MAX_SETS or number > 255:
        raise MessageError("its parameter sets are malformed")
    sets.append((kind, number, prefix + (bytes(unit).rstrip(b"\0") if prefix else bytes(unit))))


def _check_not_rest(role: Role) -> None:
    if role is Role.REST:
        raise FragmentError("its packet holds the end of one picture and the start of another")


def _h264(label: Label, data: Buffer) -> tuple[Headers, bytes]:
    before: list[ParameterSet] = []
    after: list[ParameterSet] = []
    role, is_reference, recovers, head, pictures = Role.NO_PICTURE, False, False, b"", 0
    for unit in nal_units(memoryview(data), 0):
        kind = unit[0] & 31
        if kind in (7, 8):
            number = Bits(unit[1:8]).golomb() if kind == 8 else 0
            _add_set(before if role is Role.NO_PICTURE else after, kind, number, unit, START_CODE)
        elif kind == 6 and role is Role.NO_PICTURE:
            recovers |= (recovery_point(unit) or 0) >= 0xC0
        elif kind not in (1, 2, 5):
            continue
        elif len(unit) > 1 and unit[1] < 0x80:  # Not at the first macroblock.
            role = Role.REST if role is Role.NO_PICTURE else role
        elif (pictures := pictures + 1) > 1:
            head = bytes(unit[:HEAD_BYTES])  # If this is a second field, its head says so.
        else:
            _check_not_rest(role)
            bits = Bits(unit[1:16])
            bits.golomb()
            slice_type, head = bits.golomb() % 5, b"" if kind == 5 else bytes(unit[:HEAD_BYTES])
            is_reference = bool(unit[0] & 0x60)
            if kind == 5:
                role = Role.KEY
            elif slice_type == 2 and recovers:
                role = Role.OPEN_KEY
            else:
                role = Role.BIDIRECTIONAL if slice_type == 1 else Role.INTER
    return Headers(label, role, is_reference, tuple(before), tuple(after), pictures), head


def _hevc(label: Label, data: Buffer) -> tuple[Headers, bytes]:
    before: list[ParameterSet] = []
    after: list[ParameterSet] = []
    role, head, pictures = Role.NO_PICTURE, b"", 0
    for unit in nal_units(memoryview(data), 0):
        kind = unit[0] >> 1 & 63
        if kind < 35 and len(unit) < 3:
            raise MessageError("a header in its packet is cut off")
        if kind > 34 or unit[0] & 1 or unit[1] >> 3:  # Higher layers, such as alpha, are not decoded.
            continue
        if kind >= 32:
            number = Bits(unit[2:8]).golomb() if kind == 34 else 0
            _add_set(before if role is Role.NO_PICTURE else after, kind, number, unit, START_CODE)
        elif not unit[2] & 0x80:
            role = Role.REST if role is Role.NO_PICTURE else role
        elif (pictures := pictures + 1) == 1:
            _check_not_rest(role)
            head = b"" if kind in (19, 20) else bytes(unit[:HEAD_BYTES])
            if 16 <= kind <= 21:
                role = Role.OPEN_KEY if kind == 21 else Role.KEY
            else:
                role = Role.LEADING if kind in (8, 9) else Role.INTER
    return Headers(label, role, pictures > 0, tuple(before), tuple(after), pictures), head


def _vp9(label: Label, data: Buffer) -> Headers:
    flags = []
    for begin in _vp9_frames(data):
        first = data[begin]
        if first >> 6 != 2:
            raise FragmentError("its packet is not a VP9 frame")
        # After the profile: whether it repeats an earlier picture, is no keyframe, and is shown.
        flags.append(first >> (0 if first >> 4 & 3 == 3 else 1) & 7)
    pictures = sum(bool(each & 0b101) for each in flags)
    role = Role.HIDDEN if not pictures else Role.INTER if flags[0] & 0b110 else Role.KEY
    return Headers(label, role, pictures=pictures)


def _vp9_frames(data: Buffer) -> list[int]:
    """Where each frame begins. A superframe lists their sizes at its end."""
    count, width = (data[-1] & 7) + 1, (data[-1] >> 3 & 3) + 1
    index = len(data) - 2 - count * width
    if data[-1] >> 5 != 6 or index < 0 or data[index] != data[-1]:
        return [0]
    begins, end = [], 0
    for at in range(index + 1, len(data) - 1, width):
        begins.append(end)
        end += int.from_bytes(data[at : at + width], "little")
    if end > index:
        raise MessageError("its packet is shorter than the VP9 frames that it lists")
    return begins


def _av1(label: Label, data: Buffer) -> Headers:
    before: list[ParameterSet] = []
    after: list[ParameterSet] = []
    role, is_still, shown_in_layer = Role.NO_PICTURE, False, Counter[int]()
    for kind, whole, body in obus(memoryview(data)):
        if kind == 1 and len(body):
            _add_set(before if role is Role.NO_PICTURE else after, kind, 0, whole, b"")
            is_still = bool(body[0] & 8)
        elif kind == 4 and role is Role.NO_PICTURE:
            role = Role.REST
        elif kind in (3, 6) and len(body):
            _check_not_rest(role)
            if role is Role.NO_PICTURE:
                # Not a repeat of an earlier picture, of the key type, and shown at once.
                role = Role.KEY if is_still or body[0] >> 4 == 0b0001 else Role.INTER
            shown_in_layer[whole[1] >> 3 & 3 if whole[0] & 4 else 0] += is_still or bool(body[0] & 0x90)
    pictures = max(shown_in_layer.values(), default=0)
    role = Role.HIDDEN if role is Role.INTER and not pictures else role
    return Headers(label, role, True, tuple(before), tuple(after), pictures)
