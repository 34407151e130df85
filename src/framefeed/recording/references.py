"""Whether a picture follows on from the one before it, by the numbers in their slice headers.

Note [Lost messages]
A recorder that falls behind drops messages, and a decoder then paints the next pictures over whatever it
has, often with no error. H.264 counts its reference pictures and HEVC lists them, so the loss shows in the
headers. The syntax is that of section 7.3 in ITU-T H.264 and in H.265.

Those numbers wrap, and start again at each keyframe, so a loss can end on just the number that is due. VP9
has none. Then the messages' sequence numbers tell, where the writer counts them (`Container.lost_before`).
What is left is a jump in log time. A camera that pauses makes one too, so it only earns a warning.
"""

from functools import lru_cache
from typing import NamedTuple

from framefeed.recording.headers import START_CODE, Bits, ParameterSet
from framefeed.recording.messages import MessageError

_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


def follows(codec: str, sets: tuple[ParameterSet, ...], head: bytes, previous_head: bytes) -> bool:
    """False if a reference picture is surely missing between two slices. An IDR slice's head is all zeros."""
    if not (sps := _only_sps(sets)):
        return True
    try:
        if codec == "h264":
            return _h264_follows(sps, head, previous_head)
        previous, held = _hevc_picture(sps, sets, previous_head)
        order, kept = _hevc_picture(sps, sets, head)
        return kept <= held | {previous} and order not in held | {previous}
    except MessageError:
        return True  # Whether such headers can be used is for the decoder to say.


def shows_before(codec: str, sets: tuple[ParameterSet, ...], head: bytes, previous_head: bytes) -> bool:
    """Whether a picture is shown before the one that is decoded just before it. Neither is an IDR picture."""
    if not (sps := _only_sps(sets)):
        return False
    try:
        if codec == "h264":
            sequence = _h264_sequence(sps)
            if not (width := sequence.order_bits):
                # Type 2 forbids reordering. Under type 1, any B picture is taken for it.
                return sequence.order_type == 1 and _h264_slice(sequence, head).is_bidirectional
            order, previous = (_h264_slice(sequence, each).order for each in (head, previous_head))
        else:
            _, width, _, reorders = _hevc_sequence(sps)
            if not reorders:
                return False
            order, previous = (_hevc_picture(sps, sets, each)[0] for each in (head, previous_head))
    except MessageError:
        return False
    return (order - previous) % (1 << width) > 1 << width - 1


def _only_sps(sets: tuple[ParameterSet, ...]) -> bytes | None:
    sequences = [data for kind, _, data in sets if kind in (7, 33)]
    return sequences[0][len(START_CODE) :] if len(sequences) == 1 else None


def _at_most(value: int, limit: int) -> int:
    if not 0 <= value <= limit:
        raise MessageError("a header in its packet is out of range")
    return value


class _H264Sequence(NamedTuple):
    plane_bits: int
    frame_num_bits: int
    order_type: int
    order_bits: int
    allows_gaps: bool
    has_fields: bool


class _H264Slice(NamedTuple):
    is_bidirectional: bool = False
    frame_num: int = 0
    is_field: bool = False
    order: int = 0


def _h264_follows(sps: bytes, head: bytes, previous_head: bytes) -> bool:
    sequence = _h264_sequence(sps)
    this, previous = _h264_slice(sequence, head), _h264_slice(sequence, previous_head)
    step = (this.frame_num - previous.frame_num) % (1 << sequence.frame_num_bits)
    return sequence.allows_gaps or step == 1 or (this.is_field and not step)


def _h264_slice(sequence: _H264Sequence, head: bytes) -> _H264Slice:
    if not head[0]:
        return _H264Slice()
    bits = Bits(head[1:])
    _, slice_type, _ = bits.golomb(), bits.golomb(), bits.golomb()
    bits.take(sequence.plane_bits)
    frame_num, is_field = bits.take(sequence.frame_num_bits), bool(bits.take(sequence.has_fields))
    bits.take(is_field)
    return _H264Slice(slice_type % 5 == 1, frame_num, is_field, bits.take(sequence.order_bits))


@lru_cache(maxsize=64)
def _h264_sequence(sps: bytes) -> _H264Sequence:
    bits, plane_bits = Bits(sps[1:]), 0
    profile = bits.take(24) >> 16
    bits.golomb()
    if profile in _H264_HIGH_PROFILES:
        chroma = bits.golomb()
        plane_bits = 2 * bits.take(chroma == 3)
        bits.skip_golombs(2)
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
    bits.golomb()
    allows_gaps = bool(bits.take(1))
    bits.skip_golombs(2)
    return _H264Sequence(plane_bits, width, order_type, order_bits, allows_gaps, not bits.take(1))


def _hevc_picture(sps: bytes, sets: tuple[ParameterSet, ...], head: bytes) -> tuple[int, set[int]]:
    """The low bits of a picture's order count, and of those of the pictures that it keeps for reference."""
    if not any(head):
        return 0, set()
    plane_bits, width, stored, _ = _hevc_sequence(sps)
    bits = Bits(head[2:])
    bits.take(1 + (head[0] >> 1 >= 16))
    wanted = 34, bits.golomb()
    pps = Bits(next((each[2] for each in sets if each[:2] == wanted), b"")[len(START_CODE) + 2 :][:8])
    pps.skip_golombs(2)
    has_output_flag = pps.take(2) & 1
    bits.take(pps.take(3))
    bits.golomb()
    bits.take(has_output_flag + plane_bits)
    order = bits.take(width)
    if bits.take(1):
        distances = stored[_at_most(bits.take((len(stored) - 1).bit_length()), len(stored) - 1)]
    else:
        distances = _hevc_distances(bits, stored, in_slice=True)
    return order, {(order + distance) % (1 << width) for distance in distances}


@lru_cache(maxsize=64)
def _hevc_sequence(sps: bytes) -> tuple[int, int, list[list[int]], bool]:
    """The bits of a slice's colour plane and of its order count, the reference sets that it may name, and
    whether pictures may be reordered."""
    bits = Bits(sps[2:])
    more_layers = bits.take(8) >> 1 & 7
    bits.take(96)
    layer_flags = [bits.take(2) for _ in range(8 if more_layers else 0)][:more_layers]
    bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in layer_flags))
    bits.golomb()
    plane_bits = 2 * bits.take(bits.golomb() == 3)
    bits.skip_golombs(2)
    bits.skip_golombs(4 * bits.take(1) + 2)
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
    return plane_bits, width, stored, reorders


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
