"""Whether a picture follows on from the one before it, by the numbers in their slice headers.

Note [Lost messages]
A recorder that falls behind drops messages, and a decoder then paints the next pictures over whatever it
has, often with no error. H.264 counts its reference pictures and HEVC lists them, so the loss shows in the
headers. The syntax is that of section 7.3 in ITU-T H.264 and in H.265.
"""

from functools import lru_cache

from framefeed.recording.headers import START_CODE, Bits, ParameterSet
from framefeed.recording.messages import MessageError

_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


def follows(codec: str, sets: tuple[ParameterSet, ...], head: bytes, previous_head: bytes) -> bool:
    """False if a reference picture is surely missing between two slices. An IDR slice's head is all zeros."""
    sequences = [data[len(START_CODE) :] for kind, _, data in sets if kind in (7, 33)]
    if len(sequences) != 1:
        return True
    try:
        if codec == "h264":
            return _h264_follows(sequences[0], head, previous_head)
        order, kept = _hevc_picture(sequences[0], sets, previous_head)
        return _hevc_picture(sequences[0], sets, head)[1] <= kept | {order}
    except MessageError:
        return True  # Whether such headers can be used is for the decoder to say.


def _at_most(value: int, limit: int) -> int:
    if not 0 <= value <= limit:
        raise MessageError("a header in its packet is out of range")
    return value


def _h264_follows(sps: bytes, head: bytes, previous_head: bytes) -> bool:
    plane_bits, width, allows_gaps, has_fields = _h264_sequence(sps)

    def frame_num(slice_head: bytes) -> int:
        if not slice_head[0]:
            return 0
        bits = Bits(slice_head[1:])
        bits.skip_golombs(3)
        bits.take(plane_bits)
        return bits.take(width)

    step = (frame_num(head) - frame_num(previous_head)) % (1 << width)
    return allows_gaps or step == 1 or (has_fields and not step)


@lru_cache(maxsize=64)
def _h264_sequence(sps: bytes) -> tuple[int, int, bool, bool]:
    """The bits before frame_num and in it, whether it may skip, and whether two fields may share one."""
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
    order_type = bits.golomb()
    if order_type == 0:
        bits.golomb()
    elif order_type == 1:
        bits.take(1)
        bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb())
    bits.golomb()
    allows_gaps = bool(bits.take(1))
    bits.skip_golombs(2)
    return plane_bits, width, allows_gaps, not bits.take(1)


def _hevc_picture(sps: bytes, sets: tuple[ParameterSet, ...], head: bytes) -> tuple[int, set[int]]:
    """The low bits of a picture's order count, and of those of the pictures that it keeps for reference."""
    if not any(head):
        return 0, set()
    plane_bits, width, stored = _hevc_sequence(sps)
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
def _hevc_sequence(sps: bytes) -> tuple[int, int, list[list[int]]]:
    """The bits of a slice's colour plane and of its order count, and the reference sets that it may name."""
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
    bits.skip_golombs(3 * (1 + more_layers * bits.take(1)) + 6)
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
    return plane_bits, width, stored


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
