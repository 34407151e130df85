"""The message types that carry pictures, and the packet inside each."""

import base64
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from framefeed.engine.index import CodecConfig
from framefeed.engine.raw_codec import COMPRESSED_DEPTH, STILL, raw_config
from framefeed.recording.messages import MessageError, field, optional_field, whole_field
from framefeed.storage.source import Buffer

VIDEO_CODECS = ("h264", "hevc", "vp9", "av1")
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
# Formats name a codec or an encoder, as in "h265", "libx264" or "hevc_nvenc;nv12;bgr8".
_CODEC_IN_FORMAT = {"264": "h264", "265": "hevc", "hevc": "hevc", "vp9": "vp9", "av1": "av1"}


class Packet(NamedTuple):
    config: CodecConfig
    data: Buffer


@lru_cache(maxsize=256)
def camera_type(schema_name: str) -> str | None:
    """The short name of a type that carries pictures, in any ecosystem's spelling."""
    package, *rest = re.split(r"[./:]+", schema_name)
    return rest[-1] if rest and rest[-1] in _TYPES.get(package, ()) else None


def packet_of(schema_name: str, message: Any) -> Packet:
    kind = camera_type(schema_name)
    if kind is None:
        raise MessageError(f"its type, {schema_name!r}, is not one that carries pictures")
    data = _bytes(field(message, "data"))
    if kind in ("Image", "RawImage"):
        width, height, step = (whole_field(message, name) for name in ("width", "height", "step"))
        big_endian = bool(optional_field(message, "is_bigendian"))
        return Packet(raw_config(_text(message, "encoding"), width, height, step, big_endian), data)
    config = _config(kind, _text(message, "encoding" if kind == "FFMPEGPacket" else "format"))
    # A GOP's packets wait together, and views would keep all of their chunks in memory.
    return Packet(config, bytes(data) if config.codec in VIDEO_CODECS else data)


@lru_cache(maxsize=64)
def _config(kind: str, text: str) -> CodecConfig:
    name = text.lower()
    if "compresseddepth" in name:
        return CodecConfig(COMPRESSED_DEPTH, name.encode(errors="replace"))
    for mark, codec in _CODEC_IN_FORMAT.items():
        if mark in name:
            return CodecConfig(codec)
    if kind == "CompressedImage" or "jpeg" in name:
        return CodecConfig(STILL)
    raise MessageError(f"its format, {text!r}, is none of H.264, H.265, VP9 and AV1")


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
