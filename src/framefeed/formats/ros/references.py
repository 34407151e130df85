"""Whether a picture follows on from the one before it, by the numbers in their slice headers.

Note [Lost messages]
A recorder that falls behind drops messages, and a decoder then paints the next pictures over whatever it
has, often with no error. H.264 counts its reference pictures and HEVC lists them, so the loss shows in the
headers. The syntax is that of section 7.3 in ITU-T H.264 and in H.265.

Those numbers wrap, and start again at each keyframe, so a loss can end on just the number that is due. VP9
has none. Then the messages' sequence numbers tell, where the writer counts them (`Recording.lost_before`).
What is left is a jump in log time. A camera that pauses makes one too, so it only earns a warning.
"""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from framefeed.codecs.syntax import (
    Bits,
    H264Sequence,
    HeaderError,
    at_most,
    h264_sequence,
    hevc_distances,
    hevc_sequence,
)
from framefeed.formats.ros.headers import START_CODE, ParameterSet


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
    except HeaderError:
        return True  # Whether such headers can be used is for the decoder to say.


def shows_before(codec: str, sets: tuple[ParameterSet, ...], head: bytes, previous_head: bytes) -> bool:
    """Whether a picture is shown before the one that is decoded just before it. Neither is an IDR picture."""
    if not (sps := _only_sps(sets)):
        return False
    try:
        if codec == "h264":
            sequence = h264_sequence(sps)
            if not (width := sequence.order_bits):
                # Type 2 forbids reordering. Under type 1, any B picture is taken for it.
                return sequence.order_type == 1 and _h264_slice(sequence, head).is_bidirectional
            order, previous = (_h264_slice(sequence, each).order for each in (head, previous_head))
        else:
            width = hevc_sequence(sps).order_bits
            if not hevc_sequence(sps).reorders:
                return False
            order, previous = (_hevc_picture(sps, sets, each)[0] for each in (head, previous_head))
    except HeaderError:
        return False
    return (order - previous) % (1 << width) > 1 << width - 1


def is_field(sets: tuple[ParameterSet, ...], head: bytes) -> bool:
    """Whether an H.264 slice is part of a field, two of which make one picture."""
    with suppress(HeaderError):
        sps = _only_sps(sets)
        return sps is not None and _h264_slice(h264_sequence(sps), head).is_field
    return False


def _only_sps(sets: tuple[ParameterSet, ...]) -> bytes | None:
    sequences = [data for kind, _, data in sets if kind in (7, 33)]
    return sequences[0][len(START_CODE) :] if len(sequences) == 1 else None


class _H264Slice(NamedTuple):
    is_bidirectional: bool = False
    frame_num: int = 0
    is_field: bool = False
    order: int = 0


def _h264_follows(sps: bytes, head: bytes, previous_head: bytes) -> bool:
    sequence = h264_sequence(sps)
    this, previous = _h264_slice(sequence, head), _h264_slice(sequence, previous_head)
    step = (this.frame_num - previous.frame_num) % (1 << sequence.frame_num_bits)
    return sequence.allows_gaps or step == 1 or (this.is_field and not step)


@lru_cache(maxsize=8)  # Each slice is compared with the one before it, and then with the next.
def _h264_slice(sequence: H264Sequence, head: bytes) -> _H264Slice:
    if not head[0]:
        return _H264Slice()
    bits = Bits(head[1:])
    _, slice_type, _ = bits.golomb(), bits.golomb(), bits.golomb()
    bits.take(sequence.plane_bits)
    frame_num, is_field = bits.take(sequence.frame_num_bits), bool(bits.take(sequence.has_fields))
    bits.take(is_field)
    return _H264Slice(slice_type % 5 == 1, frame_num, is_field, bits.take(sequence.order_bits))


@lru_cache(maxsize=8)
def _hevc_picture(sps: bytes, sets: tuple[ParameterSet, ...], head: bytes) -> tuple[int, frozenset[int]]:
    """The low bits of a picture's order count, and of those of the pictures that it keeps for reference."""
    if not any(head):
        return 0, frozenset()
    sequence = hevc_sequence(sps)
    plane_bits, width, stored = sequence.plane_bits, sequence.order_bits, sequence.reference_sets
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
        distances = stored[at_most(bits.take((len(stored) - 1).bit_length()), len(stored) - 1)]
    else:
        distances = hevc_distances(bits, stored, in_slice=True)
    return order, frozenset((order + distance) % (1 << width) for distance in distances)
