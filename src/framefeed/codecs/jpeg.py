"""Where a JPEG file's data ends, and what its markers show to be missing. The syntax is that of ITU-T T.81.

Note [Short JPEGs]
libjpeg takes any marker for the end of a scan's data, and paints the blocks that are still due grey, with a
warning that Pillow drops. USB cameras deliver such pictures, complete with an end marker. So the decoder gets
a lone scan without that marker, and runs out of input if the scan is short. Several scans need the marker,
so they are decoded twice, once with spare bytes before it: only a short scan reads those.
"""

import re
import struct
from typing import NamedTuple

from framefeed.codecs.decoder import CodecError

MAGIC = b"\xff\xd8\xff"
_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_SEQUENTIAL, _PROGRESSIVE, _TABLES, _SCAN, _INTERVAL = (0xC0, 0xC1), 0xC2, 0xC4, 0xDA, 0xDD
# libjpeg reads 8 bytes ahead. These are no Huffman code, so a short scan uses them up at once.
_READ_AHEAD = b"\xff\0" * 8
_SPARE = bytes(range(1, 255, 3))
_HOLE = bytes(64)
_MAX_SEGMENTS = 4096


class Jpeg(NamedTuple):
    versions: list[bytes]
    """What to decode. The picture is whole if each of these is, and they agree. See Note [Short JPEGs]."""
    end: int


def read_jpeg(data: bytes) -> Jpeg:
    segments, end = _segments(data)
    kind, frame = next(((k, body) for k, body, _ in segments if k in (*_SEQUENTIAL, _PROGRESSIVE)), (0, b""))
    scans = [(body, stop) for k, body, stop in segments if k == _SCAN]
    if len(frame) < 9 or not scans or min(len(body) for body, _ in scans) < 6:
        return Jpeg([data], end)  # Whether it can be used is for the decoder to say.
    if not _covers(frame, [body for body, _ in scans], kind == _PROGRESSIVE):
        raise CodecError("its JPEG data stops before the last scan")
    if kind == _PROGRESSIVE or len(scans) > 1:
        head = data[: scans[-1][1].stop]
        return Jpeg([data, head + _SPARE + _END], end)
    scan = scans[0][1]
    interval = next((int.from_bytes(body) for k, body, _ in reversed(segments) if k == _INTERVAL), 0)
    if interval and len(_RESTART.findall(data, scan.start, scan.stop)) < (_units(frame) - 1) // interval:
        raise CodecError("its JPEG data lacks some of its restart intervals")
    # Where zeros stand for lost bytes, the data ends. A whole scan has ended before any such padding.
    hole = data.find(_HOLE, scan.start, scan.stop)
    if hole < 0 or _zeros_are_flat([body for k, body, _ in segments if k == _TABLES]):
        return Jpeg([data[: scan.stop].rstrip(b"\xff") + _READ_AHEAD], end)
    # The scan's own last bytes may be zeros too.
    return Jpeg([data[: hole + 2] + _READ_AHEAD], end)


def _segments(data: bytes) -> tuple[list[tuple[int, bytes, range]], int]:
    """Each segment's kind, its body and the place of the data after it; and where the picture ends."""
    segments: list[tuple[int, bytes, range]] = []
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
