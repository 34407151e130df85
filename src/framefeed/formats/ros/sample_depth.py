"""Whether a video stream is grey, and how many bits its samples have, before anything is decoded."""

from contextlib import suppress
from functools import lru_cache

from framefeed.codecs.syntax import Bits, HeaderError, h264_sequence, hevc_sequence, obus
from framefeed.formats.ros.headers import START_CODE, ParameterSet
from framefeed.storage.source import Buffer


def sample_depth(codec: str, sets: tuple[ParameterSet, ...], keyframe: Buffer) -> tuple[bool, int]:
    if codec == "vp9" and len(keyframe) > 4 and keyframe[0] & 0x10:
        # Profiles 2 and 3 go on after the sync code with a bit for 12, and 3 has one bit more before it.
        return False, 12 if keyframe[4] & (0x40 if keyframe[0] & 0x20 else 0x80) else 10
    return _of_sets(codec, sets)


@lru_cache(maxsize=64)
def _of_sets(codec: str, sets: tuple[ParameterSet, ...]) -> tuple[bool, int]:
    # Whether headers that cannot be read can be used is for the decoder to say.
    with suppress(HeaderError):
        for kind, _, data in sets:
            if codec == "av1":
                return _av1(next(obus(memoryview(data)))[2])
            if kind in (7, 33):
                sequence = (h264_sequence if kind == 7 else hevc_sequence)(data[len(START_CODE) :])
                return not sequence.chroma_format, min(sequence.bit_depth, 16)
    return False, 8


def _av1(body: Buffer) -> tuple[bool, int]:
    """From the colour configuration, near the end of the sequence header. See section 5.5 of AV1."""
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
