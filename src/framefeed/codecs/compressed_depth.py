"""Depth as ROS's compressed_depth_image_transport writes it."""

import struct

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.decoder import CodecError, check_size
from framefeed.codecs.images import MANY_PICTURES, read_samples
from framefeed.pixels.picture import Picture
from framefeed.storage.source import Buffer

_DEPTH_HEADER = struct.Struct("<iff")


def is_inverse(form: str) -> bool:
    return form.startswith(("32f", "64f"))


def encoding_in_header(data: Buffer) -> str:
    """What a message's own header says that it holds: "32fc1", "16uc1", or "" if it does not tell.

    Only floats are quantised. Their header has Z * (Z + 1) and 1 less that over the greatest depth in metres.
    For integers it has zeros, or whatever was in the writer's memory.
    """
    if bytes(data[:4]) == b"\x89PNG" or len(data) < _DEPTH_HEADER.size:
        return "16uc1"
    _, scale, offset = _DEPTH_HEADER.unpack_from(data)
    if not scale and not offset:
        return "16uc1"
    return "32fc1" if 2 <= scale < 1e9 and offset < 1 and 0.1 <= scale / (1 - offset) <= 1000 else ""


def compressed_depth(form: str, data: Buffer) -> Picture:
    """A header, and then 16-bit codes as PNG or RVL.

    `form` is the encoding, a space, and the message's whole format.
    """
    if bytes(data[:4]) == b"\x89PNG":  # Some drivers leave the header out.
        scale, offset, body = 0.0, 0.0, data
    elif len(data) > _DEPTH_HEADER.size + 8:
        (_, scale, offset), body = _DEPTH_HEADER.unpack_from(data), data[_DEPTH_HEADER.size :]
    else:
        raise CodecError("it is too short to be compressed depth")
    codes = _rvl(body) if "rvl" in form else read_samples(body).transpose(2, 0, 1)
    if codes.dtype != np.uint16:
        raise CodecError("its depth image is not one 16-bit channel")
    if not is_inverse(form):
        return codes
    if not scale:
        raise CodecError("it lacks the header that turns its codes into metres")
    with np.errstate(all="ignore"):
        metres = np.float32(scale) / (codes.astype(np.float32) - np.float32(offset))
    return np.where(codes == 0, np.float32("nan"), metres)


def _rvl(data: Buffer) -> NDArray[np.uint16]:
    """Wilson's "Fast Lossless Depth Image Compression": runs of zeros and of differences, in nibbles."""
    width, height = struct.unpack_from("<II", data)
    check_size(width, height)
    octets = np.frombuffer(data, "<u4", (len(data) - 8) // 4, 8).astype(">u4").view(np.uint8)
    nibbles = np.stack([octets >> 4, octets & 15], 1).reshape(-1)
    # A number is three bits a nibble, low ones first, and ends at a nibble whose top bit is clear.
    ends = np.flatnonzero(nibbles < 8) + 1
    lengths = np.diff(ends, prepend=0)
    numbers = np.zeros(len(ends), np.int64)
    for place in range(min(int(lengths.max(initial=0)), 11)):
        longer = np.flatnonzero(lengths > place)
        numbers[longer] |= (nibbles[ends[longer] - lengths[longer] + place] & 7).astype(np.int64) << 3 * place
    runs, is_count = [], np.zeros(len(numbers), bool)
    position, left = 0, width * height
    while left > 0 and position + 2 <= len(numbers):
        zeros, filled = numbers[position : position + 2].tolist()
        is_count[position : position + 2] = True
        runs += [zeros, filled]
        position, left = position + 2 + filled, left - zeros - filled
    if left or position > len(numbers):
        raise CodecError(f"its RVL runs do not add up to {width}x{height} pixels")
    if bytes(data[:8]) in bytes(data[8 + ends[position - 1] // 2 :]):
        raise CodecError(MANY_PICTURES)
    steps = numbers[:position][~is_count[:position]]
    codes = np.zeros(width * height, np.uint16)
    codes[(np.arange(len(runs)) % 2 == 1).repeat(runs)] = np.cumsum(steps >> 1 ^ -(steps & 1))
    return codes.reshape(1, height, width)
