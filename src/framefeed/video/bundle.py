"""The bytes of `GopGroup.gop_data`: one GOP's packets, with all that is needed to decode them.

Format version 1, little-endian:

    magic "FFGP", u32 version, u32 CRC-32 of all that follows
    u32 length, and that many bytes of JSON: codec, width, height, colorspace, color_range,
        orientation, first_frame_id, and the counts extradata, packets, frames and leading. Also tag,
        bits_per_pixel and checked, which the first release did not write.
    i64[packets]  each packet's size
    i64[frames]   each frame's packet, counted from the first
    i64[frames]   each frame's time in nanoseconds
    i64[leading]  the packets that may need the GOP before
    the extradata, and then the packets

A frame whose packet is not below `packets` was cut off the end of the source.
"""

import json
import secrets
import struct
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.headers import Role, header_reader
from framefeed.codecs.stream import CodecConfig, Gop, Packets, Places, Stream
from framefeed.errors import BadValueError
from framefeed.pixels.picture import Orientation
from framefeed.video.stream import TimedStream
from framefeed.video.verifier import agree

VERSION = 1
_MAGIC = b"FFGP"
_PREFIX = struct.Struct("<4sII")
_MAX_HEADER_BYTES = 512


def pack_bundle(stream: TimedStream, gop: Gop, packets: Packets) -> bytes:
    frame_ids = np.arange(gop.first_frame_id, gop.first_frame_id + gop.frame_count)
    leading = sorted(stream.leading_packets(gop.first_packet, gop.stop_packet))
    header = json.dumps(
        packets.config._asdict()
        | {
            "orientation": [bool(step) for step in stream.orientation],
            "first_frame_id": gop.first_frame_id,
            "extradata": len(packets.config.extradata),
            "packets": len(packets.data),
            "frames": gop.frame_count,
            "leading": len(leading),
            "checked": True,
        }
    ).encode()
    tables = (
        [len(data) for data in packets.data],
        stream.locate(frame_ids)[0] - gop.first_packet,
        stream.times_ns[frame_ids],
        np.array(leading) - gop.first_packet,
    )
    parts = [
        struct.pack("<I", len(header)),
        header,
        *(np.asarray(table, "<i8").tobytes() for table in tables),
        packets.config.extradata,
        *packets.data,
    ]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([_PREFIX.pack(_MAGIC, VERSION, checksum), *parts])


class BundleStream(Stream):
    """A bundle as a stream of one GOP, whose frames keep their numbers. It borrows the bytes."""

    def __init__(self, gop_data: bytes, source_name: str, first_frame_id: int) -> None:
        self.name = name = f"{source_name} (GOP of frame {first_frame_id})"
        self.identity, self._source_name = f"bundle:{secrets.token_hex(16)}", source_name
        try:
            self._parse(memoryview(gop_data).cast("B"))
        except (ValueError, TypeError, KeyError, struct.error) as error:
            raise BadValueError(
                f"{name}: gop_data cannot be used: {error}.",
                kind="damaged",
                file=name,
                remedy="Fetch the group again with gop_groups.",
            ) from None

    def _parse(self, data: memoryview) -> None:
        magic, version, self.checksum = _PREFIX.unpack_from(data)
        if magic != _MAGIC:
            raise ValueError("it is not a framefeed bundle")
        if version != VERSION:
            raise ValueError(f"it is damaged, or its format version {version} needs a newer framefeed")
        if zlib.crc32(data[_PREFIX.size :]) != self.checksum:
            raise ValueError("it is damaged or cut off, since its checksum does not match")
        (length,) = struct.unpack_from("<I", data, _PREFIX.size)
        position = _PREFIX.size + 4 + length
        header = json.loads(bytes(data[_PREFIX.size + 4 : position][:_MAX_HEADER_BYTES]))
        counts = [header[key] for key in ("packets", "frames", "frames", "leading", "extradata")]
        numbers = [header[key] for key in ("first_frame_id", "width", "height", "colorspace", "color_range")]
        numbers.append(header.get("bits_per_pixel", 0))
        if any(type(n) is not int or not 0 <= n < 1 << 31 for n in counts + numbers) or not header["frames"]:
            raise ValueError("its header is out of range")
        values = np.frombuffer(data, "<i8", sum(counts[:4]), position).astype(np.int64)
        sizes, self._packet_of_frame, self.times_ns, leading = np.split(values, np.cumsum(counts[:3]))
        edges = list(accumulate([header["extradata"], *sizes.tolist()], initial=position + values.nbytes))
        if edges[-1] != len(data) or sizes.min(initial=0) < 0 or self._packet_of_frame.min() < 0:
            raise ValueError("its tables do not match its length")
        extradata, *self._packets = (data[begin:end] for begin, end in pairwise(edges))
        self._config = CodecConfig(str(header["codec"]), bytes(extradata), *numbers[1:5])._replace(
            tag=str(header.get("tag", "")), bits_per_pixel=numbers[5]
        )
        self._leading = frozenset(leading.tolist())
        self.orientation = Orientation(*map(bool, header["orientation"]))
        self.first_frame_id: int = header["first_frame_id"]
        if not header.get("checked") and not self._agrees_with_headers():
            raise ValueError("it was fetched by a keyframe flag or display times that its packets belie")

    def _agrees_with_headers(self) -> bool:
        """See Note [Verified indexes]."""
        headers = list(map(header_reader(self._config).read, self._packets))
        ranks = {packet: rank for rank, packet in enumerate(self._packet_of_frame.tolist())}
        is_inter = bool(headers) and headers[0][0] is Role.INTER
        return not is_inter and agree(headers, [ranks.get(packet, -1) for packet in range(len(headers))])

    @property
    def whole_name(self) -> str:
        return self._source_name

    def __len__(self) -> int:
        return len(self.times_ns)

    def locate(self, frame_ids: IntArray) -> Places:
        return self._packet_of_frame[frame_ids - self.first_frame_id], np.zeros_like(frame_ids)

    def gop(self, frame_id: int) -> Gop:
        return Gop(self.first_frame_id, len(self), 0, len(self._packets))

    def leading_packets(self, first_packet: int, stop_packet: int) -> frozenset[int]:
        return self._leading

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        return [partial(Packets, self._config, self._packets[first:stop]) for first, stop in spans]
