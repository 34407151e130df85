"""The message types that carry pictures, and the packet inside each."""

import base64
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from framefeed.codecs.encodings import RAW, is_deep_colour, packed_size, raw_config
from framefeed.codecs.images import deep_channels
from framefeed.codecs.raw import STILL
from framefeed.codecs.stream import CodecConfig
from framefeed.formats.ros.labels import DEEP_COLOUR, VIDEO_CODECS, Doubt, Label, read_label
from framefeed.formats.ros.messages import MessageError, UnsupportedError, field, optional_field, whole_field
from framefeed.storage.source import Buffer

CAMERA_TYPES = (
    "Foxglove's CompressedVideo, CompressedImage and RawImage, and ROS's Image, CompressedImage and "
    "FFMPEGPacket"
)

_TYPES = {
    "foxglove": ("CompressedVideo", "CompressedImage", "RawImage"),
    "foxglove_msgs": ("CompressedVideo", "CompressedImage", "RawImage"),
    "sensor_msgs": ("Image", "CompressedImage"),
    "ffmpeg_image_transport_msgs": ("FFMPEGPacket",),
}


class Packet(NamedTuple):
    config: CodecConfig
    data: Buffer
    label: Label


@lru_cache(maxsize=256)
def camera_type(schema_name: str) -> str | None:
    """The short name of a type that carries pictures, in any ecosystem's spelling."""
    package, *rest = re.split(r"[./:]+", schema_name)
    return rest[-1] if rest and rest[-1] in _TYPES.get(package, ()) else None


def packet_of(schema_name: str, message: Any) -> Packet:
    kind = camera_type(schema_name)
    if kind is None:
        raise UnsupportedError(f"its type, {schema_name!r}, is not one that carries pictures")
    data = _bytes(field(message, "data"))
    if kind in ("Image", "RawImage"):
        width, height, step = (whole_field(message, name) for name in ("width", "height", "step"))
        encoding, big_endian = _text(message, "encoding"), bool(optional_field(message, "is_bigendian"))
        doubt = _raw_doubt(encoding.lower(), width, height, step, len(data))
        return Packet(raw_config(encoding, width, height, step, big_endian), data, Label(RAW, doubt=doubt))
    text = _text(message, "encoding" if kind == "FFMPEGPacket" else "format")
    label = read_label(text, kind == "CompressedImage")
    if label.codec in VIDEO_CODECS:
        # A GOP's packets wait together, and views would keep all of their chunks in memory.
        return Packet(CodecConfig(label.codec), bytes(data), label)
    if label.codec == STILL and not label.doubt and deep_channels(data) > 1:
        label = label._replace(doubt=DEEP_COLOUR)
    return Packet(CodecConfig(label.codec, label.stored.encode(errors="replace")), data, label)


@lru_cache(maxsize=64)
def _raw_doubt(encoding: str, width: int, height: int, step: int, size: int) -> Doubt | None:
    """Bytes to spare are padding, or else the size or the encoding is wrong."""
    rows, row_bytes = packed_size(encoding, width, height)
    step = step or row_bytes
    if row_bytes > 0 and (size >= step * (rows + 1) or (step > row_bytes and not step % width)):
        cause = (
            f"it declares {width}x{height} {encoding}, which leaves {size - rows * row_bytes} bytes unread"
        )
        return Doubt("ambiguous_format", cause, "Look at a frame. If it is wrong, correct the publisher.")
    return DEEP_COLOUR if is_deep_colour(encoding) else None


def _text(message: Any, name: str) -> str:
    if not isinstance(value := field(message, name), str):
        raise MessageError(f"its field {name!r} is not text")
    return value[:200]


def _bytes(value: Any) -> Buffer:
    try:
        if isinstance(value, np.ndarray) and value.itemsize == 1:
            return value.view(np.uint8).data
        if isinstance(value, str):
            return base64.b64decode(value, validate=True)
        if isinstance(value, bytes | list):
            return bytes(value)
    except (ValueError, TypeError):
        pass
    raise MessageError("its field 'data' holds neither bytes nor base64")
