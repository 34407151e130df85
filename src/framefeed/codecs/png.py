"""PNG files, whose syntax is that of the W3C's PNG specification.

Inflating is most of the work, and ISA-L does it three times as fast as zlib. The inflated rows also show
whether the picture is whole, which Pillow does not check. FFmpeg then undoes the rows' filters.
"""

import re
import struct
import zlib
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.decoder import CodecError, check_size

MAGIC = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">8x4x4sIIBBxxBI")
_HEADER_END = _HEADER.size
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
"""By colour type."""
_PLAIN_MODES = {(8, 0): "L", (16, 0): "I;16", (8, 2): "RGB", (8, 4): "LA", (8, 6): "RGBA"}
"""By bit depth and colour type, Pillow's names for the kinds whose samples it gives as they are stored."""
_INTERLACED = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)
"""Each pass's first row and column, and its steps down and across."""
_TAG_CHUNKS = b"eXIf", b"tEXt", b"zTXt", b"iTXt"
_TAGS = re.compile(b"eXIf|..Xt(exif|Raw profile type exif|XML:com.adobe.xmp)")
_LAST_FILTER = 4
_BLOCK_BYTES = 0xFFFF


class Png(NamedTuple):
    pixels: NDArray[Any] | None
    """None for a rarer kind, which is whole, and which Pillow must decode."""
    mode: str
    end: int
    """Where the file ends in the data."""
    has_tags: bool
    """Whether it has Exif or XMP data."""


def deep_channels(data: bytes) -> int:
    """How many channels of 16 bits the header declares."""
    return _CHANNELS.get(data[25], 0) if data[24:25] == b"\x10" and len(data) > 25 else 0


def read_png(data: bytes) -> Png:
    """Raises `CodecError` if any of the picture is missing."""
    name, width, height, bits, colour, is_interlaced, crc = _HEADER.unpack_from(data.ljust(_HEADER_END))
    if name != b"IHDR" or colour not in _CHANNELS or crc != zlib.crc32(data[12 : _HEADER_END - 4]):
        raise CodecError("it is not a whole PNG image (its header is damaged)")
    check_size(width, height)
    chunks, end = _chunks(data)
    shapes = [
        (len(range(top, height, down)), 1 + -(-columns * bits * _CHANNELS[colour] // 8))
        for top, left, down, across in (_INTERLACED if is_interlaced else [(0, 0, 1, 1)])
        if (columns := len(range(left, width, across)))
    ]
    rows = _inflated(chunks.get(b"IDAT", []), shapes)
    mode = _PLAIN_MODES.get((bits, colour))
    has_tags = any(_TAGS.match(chunk) for name in _TAG_CHUNKS for chunk in chunks.get(name, ()))
    if mode is None or is_interlaced or b"acTL" in chunks:
        return Png(None, "", end, has_tags)
    plane = _unfiltered(data[:_HEADER_END], rows).planes[0]
    samples = np.asarray(plane).reshape(height, -1)[:, : shapes[0][1] - 1]
    pixels = samples.view(">u2").astype(np.uint16) if bits == 16 else samples
    return Png(pixels.reshape(height, width, -1) if colour else pixels, mode, end, has_tags)


def _chunks(data: bytes) -> tuple[dict[bytes, list[memoryview]], int]:
    """By name, the chunks after the header, each from its name to its checksum; and where they end."""
    chunks, position, name = dict[bytes, list[memoryview]](), _HEADER_END, b""
    while name != b"IEND" and (name := data[position + 4 : position + 8]).isalpha():
        stop = position + 12 + int.from_bytes(data[position : position + 4])
        chunks.setdefault(name, []).append(memoryview(data)[position + 4 : stop])
        position = stop
    return chunks, position


def _inflated(chunks: list[memoryview], shapes: list[tuple[int, int]]) -> memoryview:
    """The filtered rows. `shapes` has each pass's number of rows, and their length in bytes."""
    from isal import igzip_lib

    size = sum(count * length for count, length in shapes)
    inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)
    try:
        rows = inflater.decompress(b"".join(chunk[4:-4] for chunk in chunks), size + 1)
    except igzip_lib.IsalError as error:  # type: ignore[misc]
        raise CodecError(f"it is not a whole PNG image ({error})") from None
    if len(rows) < size:
        raise CodecError("it is not a whole PNG image (its data stops before its last rows)")
    # The stream's own checksum is met only at its end. Where that is not reached, the chunks' must do.
    is_sound = inflater.eof or all(zlib.crc32(each[:-4]) == int.from_bytes(each[-4:]) for each in chunks)
    begin = 0
    for count, length in shapes:
        is_sound &= max(rows[begin : begin + count * length : length], default=0) <= _LAST_FILTER
        begin += count * length
    if not is_sound:
        raise CodecError("it is not a whole PNG image (its rows are damaged)")
    return memoryview(rows)[:size]


def _unfiltered(header: bytes, rows: memoryview) -> av.VideoFrame:
    """FFmpeg gets a file that has only these rows, in blocks that are not compressed."""
    parts: list[bytes | memoryview] = [b"\x78\x01"]
    for begin in range(0, len(rows), _BLOCK_BYTES):
        block = rows[begin : begin + _BLOCK_BYTES]
        parts += struct.pack("<xHH", len(block), len(block) ^ 0xFFFF), block
    size = sum(map(len, parts)).to_bytes(4)
    file = b"".join([header, size, b"IDAT", *parts, bytes(8), b"IEND", bytes(4)])
    packet, context = av.Packet(len(file)), av.CodecContext.create("png", "r")
    packet.update(file)
    context.thread_count = 1
    try:
        (frame,) = context.decode(packet)
    except (av.FFmpegError, ValueError) as error:
        raise CodecError(f"FFmpeg cannot decode this PNG image ({error})") from None
    return frame
