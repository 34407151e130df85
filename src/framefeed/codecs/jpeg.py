"""JPEG files, whose syntax is that of ITU-T T.81.

Note [Short JPEGs]
libjpeg takes any marker for the end of a scan's data, and paints the blocks that are still due grey, with a
warning. USB cameras deliver such pictures, complete with an end marker. simplejpeg's strict mode refuses
them. It cannot see that whole scans are missing, or that zeros stand for lost bytes, so the markers are read
for those. It also stops at harmless flaws, such as the spare bytes that many webcams put in a scan, and at
unusual subsampling. Pillow decodes those files, to the same pixels, but it drops the warning. So Pillow gets
a lone scan without its end marker, and runs out of input if the scan is short. Several scans need the marker,
so they are decoded twice, once with spare bytes before it: only a short scan reads those.
"""

import re
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.decoder import CodecError, check_size

MAGIC = b"\xff\xd8\xff"
_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_SEQUENTIAL, _PROGRESSIVE, _TABLES, _SCAN, _INTERVAL, _TAGS = (0xC0, 0xC1), 0xC2, 0xC4, 0xDA, 0xDD, 0xE1
# libjpeg reads 8 bytes ahead. These are no Huffman code, so a short scan uses them up at once.
_READ_AHEAD = b"\xff\0" * 8
_SPARE = bytes(range(1, 255, 3))
_HOLE = bytes(64)
_MAX_SEGMENTS = 4096
_DAMAGE = re.compile("premature end|bad (Huffman|arithmetic) code|instead of RST", re.IGNORECASE)
"""libjpeg's warnings that some blocks are wrong."""
_COLOUR_SPACES = {"Gray": "gray", "YCbCr": "rgb", "RGB": "rgb"}
_Segments = list[tuple[int, bytes, range]]
"""Each segment's kind, its body and the place of the data after it."""


class Jpeg(NamedTuple):
    pixels: NDArray[np.uint8] | None
    """None for a file that Pillow must decode."""
    versions: list[bytes]
    """What Pillow decodes. The picture is whole if each of these is, and they agree."""
    end: int
    """Where the file ends in the data."""
    has_tags: bool
    """Whether it has Exif or XMP data."""


def read_jpeg(data: bytes, roughly: bool) -> Jpeg:
    """Raises `CodecError` if any of the picture is plainly missing. See Note [Short JPEGs]."""
    segments, end = _segments(data)
    # libjpeg would stop at spare bytes in the header, and tell of nothing worse.
    if spares := [after for kind, _, after in segments if after and kind != _SCAN]:
        edges = [0, *(edge for each in spares for edge in (each.start, each.stop)), len(data)]
        data = b"".join(data[begin:stop] for begin, stop in zip(edges[::2], edges[1::2]))
        segments = _segments(data)[0]
    return Jpeg(*_decoded(data, segments, roughly), end, any(kind == _TAGS for kind, _, _ in segments))


def _decoded(data: bytes, segments: _Segments, roughly: bool) -> tuple[NDArray[np.uint8] | None, list[bytes]]:
    kind, frame = next(((k, body) for k, body, _ in segments if k in (*_SEQUENTIAL, _PROGRESSIVE)), (0, b""))
    scans = [(body, stop) for k, body, stop in segments if k == _SCAN]
    if len(frame) < 9 or not scans or min(len(body) for body, _ in scans) < 6:
        return _strictly(data, roughly), [data]  # Whether it can be used is for a decoder to say.
    if not _covers(frame, [body for body, _ in scans], kind == _PROGRESSIVE):
        raise CodecError("its JPEG data stops before the last scan")
    scan = scans[-1][1]
    if kind == _PROGRESSIVE or len(scans) > 1:
        return _strictly(data, roughly), [data, data[: scan.stop] + _SPARE + _END]
    # Where zeros stand for lost bytes, the data ends. A whole scan has ended before any such padding, though
    # its own last bytes may be zeros too.
    hole = data.find(_HOLE, scan.start, scan.stop)
    if hole < 0 or _zeros_are_flat([body for k, body, _ in segments if k == _TABLES]):
        has_no_end = scan.stop == len(data) and data.endswith(b"\0")
        hole = len(data.rstrip(b"\0")) if has_no_end else -1
    head = data[: hole + 2] if hole >= 0 else data[: scan.stop].rstrip(b"\xff")
    if (pixels := _strictly(head + _END, roughly)) is not None:
        return pixels, []
    interval = next((int.from_bytes(body) for k, body, _ in reversed(segments) if k == _INTERVAL), 0)
    if interval and len(_RESTART.findall(data, scan.start, scan.stop)) < (_units(frame) - 1) // interval:
        raise CodecError("its JPEG data lacks some of its restart intervals")
    return None, [head + _READ_AHEAD]


def _strictly(data: bytes, roughly: bool) -> NDArray[np.uint8] | None:
    """The pixels, or None if libjpeg-turbo stops at something else than damage."""
    import simplejpeg

    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
        check_size(width, height)
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
            data, _COLOUR_SPACES[space], min_height=int(roughly), min_width=int(roughly)
        )
    except (ValueError, KeyError) as error:
        if _DAMAGE.search(str(error)):
            raise CodecError(f"it is not a whole JPEG image ({error})") from None
        return None
    return pixels[..., 0] if space == "Gray" else pixels


def _segments(data: bytes) -> tuple[_Segments, int]:
    """The file's segments, and where its picture ends."""
    segments: _Segments = []
    marker = _MARKER.search(data, 2)
    while marker and marker[0] not in (MAGIC[:2], _END):
        if len(segments) == _MAX_SEGMENTS:
            raise CodecError(f"the image is past the limit of {_MAX_SEGMENTS} JPEG segments")
        begin = marker.end()
        stop = begin + int.from_bytes(data[begin : begin + 2])
        marker = _MARKER.search(data, stop)
        after = range(stop, marker.start() if marker else len(data))
        segments.append((data[begin - 1], data[begin + 2 : stop], after))
    return segments, marker.start() if marker else len(data)


def _covers(frame: bytes, scans: list[bytes], is_progressive: bool) -> bool:
    """Whether the scans give the last bit of every coefficient of every component."""
    if not is_progressive:
        return sum(scan[0] for scan in scans) >= frame[5]
    due = {component: set(range(64)) for component in frame[6::3]}
    for scan in scans:
        first, last, bits = scan[-3:]
        for component in scan[1:-3:2] if not bits & 15 else ():
            due.get(component, set()).difference_update(range(first, last + 1))
    return not any(due.values())


def _units(frame: bytes) -> int:
    """How many minimum coded units a scan of all components has."""
    height, width = struct.unpack_from(">HH", frame, 1)
    factors = frame[7::3] if frame[5] > 1 else b""
    across, down = (8 * max([1, *(each >> shift & 15 for each in factors)]) for shift in (4, 0))
    return int(-(-width // across) * -(-height // down))


def _zeros_are_flat(bodies: list[bytes]) -> bool:
    """Whether zero bits end a block under every AC table. Otherwise they are a pattern that no scene has."""
    firsts = []
    for body in bodies:
        position = 0
        while position + 17 < len(body):
            firsts += [body[position + 17]] * (body[position] >> 4)
            position += 17 + sum(body[position + 1 : position + 17])
    return bool(firsts) and not any(firsts)
