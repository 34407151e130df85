"""The message types that carry pictures, the packet inside each, and what its `format` says of it.

A picture means the same whether it is raw, compressed or video.

Note [Formats]
ROS writes "ORIGINAL; CODEC compressed [STORED]". ORIGINAL is the raw image's encoding. STORED is that of the
array that OpenCV compressed, where it was converted first. OpenCV takes any array for BGR, so after an RGB
one the file has red and blue exchanged, and ROS's subscriber exchanges them back.

ffmpeg_image_transport writes "CODEC;FFMPEG'S FORMAT;STORED;ORIGINAL". It puts an image of one channel, such
as a Bayer mosaic, into the luma plane as it is.
"""

import base64
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from framefeed.codecs.compressed_depth import encoding_in_header
from framefeed.codecs.encodings import RAW, is_deep_colour, is_encoding, is_measure, packed_size, raw_config
from framefeed.codecs.images import deep_channels
from framefeed.codecs.raw import COMPRESSED_DEPTH, LUMA, MOSAIC, STILL, recast_config
from framefeed.codecs.stream import CodecConfig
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


# Formats name a codec or an encoder, as in "h265", "libx264" or "hevc_nvenc", and some a size, as 3264x2448.
_CODEC_MARKS = {
    "h264": r"(?<!\d)(?<!\dx)264(?!\d|x\d)|\bavc[13]?\b",
    "hevc": r"(?<!\d)(?<!\dx)265(?!\d|x\d)|hevc|\b(hvc1|hev1)\b",
    "vp9": r"vp0?9",
    "av1": r"av0?1",
}
VIDEO_CODECS = tuple(_CODEC_MARKS)
_GREY = ("mono8", "8uc1")


class Caveat(NamedTuple):
    """Why frames that are given may not be all that the camera saw. `Episode` gives them with a warning."""

    kind: str
    cause: str
    remedy: str
    settled_by: str = ""
    """The key in `SETTLING_ARGUMENTS` of the argument with which a dataset's user says what is right."""
    is_unsafe: bool = False
    """Whether the values may be wrong, so that a dataset refuses them without that argument."""


SETTLING_ARGUMENTS = {
    "channels": 'Look at a frame of ff.Episode. Give ff.Camera(topic, channels="rgb") if its colours are '
    'right, and "bgr" if not.',
    "depth_scale": "Give depth_scale=, the metres that a stored 1 stands for: 0.001 for millimetres.",
}
_DEEP_COLOUR = Caveat(
    "narrowed",
    "its colour has more than 8 bits, and frames keep the top 8",
    "If the low bits matter, record it with 8 bits and the gain that you want.",
)
_DEEP_VIDEO = Caveat(
    "narrowed",
    "its video has more than 8 bits of colour, of which uint8 frames and datasets keep the top 8",
    'Episode.video().frames_at_indices(..., dtype="uint16") gives them all.',
)
_LOOK = "Look at a frame. If it is wrong, rewrite the recording with another format."
_RECORD_RAW = "If that matters, record the raw images."
_RECORD_DEPTH = "Record depth raw, as compressedDepth, as 16-bit PNG or as grey video of 10 bits or more."


class ImageFormat(NamedTuple):
    """A `format`, parsed."""

    codec: str
    stored: str = ""
    """The samples' encoding in lower case, where the file or the stream cannot tell it."""
    is_in_luma: bool = False
    """Whether the writer put those samples in the luma plane of colour video, as they are."""
    caveat: Caveat | None = None


@lru_cache(maxsize=64)
def parse_format(text: str, may_be_still: bool) -> ImageFormat:
    name = text.lower()
    original = _first_encoding(name)
    if "compresseddepth" in name:
        if is_measure(original) and original not in ("mono16", "16uc1", "32fc1", "64fc1"):
            raise UnsupportedError(f"its format, {text!r}, is neither 16UC1 nor 32FC1", _RECORD_DEPTH)
        cause = "names no unit, so it counts as 16UC1"
        caveat = None if is_measure(original) else _ambiguous(text, cause, "depth_scale", True)
        return ImageFormat(COMPRESSED_DEPTH, f"{original} {name}", caveat=caveat)
    if codec := next((codec for codec, mark in _CODEC_MARKS.items() if re.search(mark, name)), None):
        return _video_format(text, codec)
    if not (may_be_still or "jpeg" in name):
        raise UnsupportedError(f"its format, {text!r}, is none of H.264, H.265, VP9 and AV1")
    said = _first_encoding(name.partition(" compressed")[2])
    stored, caveat = _stored(text, original, said)
    if said.startswith("rgb"):
        cause = "says that red and blue are exchanged, so they are put back, as in ROS. Some writers err here"
        caveat = _ambiguous(text, cause, "channels", False)
    elif stored.startswith("rgb") and "tiff compressed" not in name:
        # ROS compresses TIFF unconverted. Other writers may mean by "rgb8" only that it is in colour.
        cause = "lacks the order of its channels. They are given as stored; ROS would exchange red and blue"
        stored, caveat = "", _ambiguous(text, cause, "channels", True) if "compressed" in name else caveat
    return ImageFormat(STILL, stored, caveat=caveat)


def _video_format(text: str, codec: str) -> ImageFormat:
    name = text.lower()
    parts = [part.strip() for part in name.split(";")]
    if len(parts) > 2 and is_encoding(parts[2]):
        stored, caveat = _stored(text, parts[-1], parts[2])
        has_one_channel = stored in _GREY or stored.startswith("bayer")
        return ImageFormat(codec, stored, has_one_channel and parts[1] in ("nv12", "yuv420p"), caveat)
    stored, caveat = _stored(text, _first_encoding(name), _first_encoding(name.partition(" compressed")[2]))
    return ImageFormat(codec, stored, caveat=caveat)


def _first_encoding(name: str) -> str:
    return next(filter(is_encoding, re.findall(r"\w+", name, re.ASCII)), "")


def _ambiguous(text: str, cause: str, settled_by: str, is_unsafe: bool) -> Caveat:
    return Caveat("ambiguous_format", f"its format, {text!r}, {cause}", _LOOK, settled_by, is_unsafe)


def _stored(text: str, original: str, converted: str) -> tuple[str, Caveat | None]:
    """What the samples must be, and what the recorder lost on the way to them."""
    stored = converted or original
    if is_measure(original) and (original != "mono16" or is_measure(stored)):
        return original, None  # Depth is of no use in fewer bits, whereas a grey picture is.
    if original == "mono16" or (stored in _GREY and original not in ("", *_GREY)):
        lost = "the low bits" if original == "mono16" else "the colour"
        cause = f"its format, {text!r}, says that the recorder dropped {lost}"
        return stored, Caveat("narrowed", cause, _RECORD_RAW)
    return stored, _DEEP_COLOUR if is_deep_colour(original) else None


@lru_cache(maxsize=64)
def video_config(
    form: ImageFormat, sets: bytes, is_grey: bool, bits: int
) -> tuple[CodecConfig, Caveat | None]:
    """How to decode from a keyframe that has these parameter sets, and such samples."""
    config, stored = CodecConfig(form.codec, sets), form.stored
    caveat = form.caveat or (_DEEP_VIDEO if bits > 8 else None)
    is_in_luma = is_grey or form.is_in_luma
    if stored.startswith("bayer"):
        return recast_config(LUMA if is_in_luma else MOSAIC, config, stored), caveat
    if is_in_luma and stored in _GREY and bits == 8:
        return recast_config(LUMA, config, stored), caveat
    if is_grey and bits > 8 and stored in ("", "mono16", "16uc1"):
        cause = f"its format says {stored}, but its video has {bits} bits, so they may be scaled"
        remedy = f"They are given as they are. If the encoder scaled them, multiply by {1 << 16 - bits}."
        fewer = Caveat("narrowed", cause, remedy, "depth_scale", True)
        return recast_config(LUMA, config, "mono16"), fewer if stored and bits < 16 else None
    if is_measure(stored):
        held = f"{bits}-bit {'grey' if is_grey else 'colour'}"
        raise UnsupportedError(
            f"its format says {stored}, but its video is {held}, so the values are lost", _RECORD_DEPTH
        )
    return config, caveat


class Packet(NamedTuple):
    config: CodecConfig
    data: Buffer
    form: ImageFormat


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
        caveat = _raw_caveat(encoding.lower(), width, height, step, len(data))
        if caveat and caveat is not _DEEP_COLOUR:
            _check_padding(encoding.lower(), width, height, step, data)
        return Packet(
            raw_config(encoding, width, height, step, big_endian), data, ImageFormat(RAW, caveat=caveat)
        )
    text = _text(message, "encoding" if kind == "FFMPEGPacket" else "format")
    form = parse_format(text, kind == "CompressedImage")
    if form.codec in VIDEO_CODECS:
        # A GOP's packets wait together, and views would keep all of their chunks in memory.
        return Packet(CodecConfig(form.codec), bytes(data), form)
    if form.codec == COMPRESSED_DEPTH and form.caveat and (encoding := encoding_in_header(data)):
        form = ImageFormat(COMPRESSED_DEPTH, f"{encoding} {text.lower()}")
    if form.codec == STILL and not form.caveat and deep_channels(data) > 1:
        form = form._replace(caveat=_DEEP_COLOUR)
    return Packet(CodecConfig(form.codec, form.stored.encode(errors="replace")), data, form)


@lru_cache(maxsize=64)
def _raw_caveat(encoding: str, width: int, height: int, step: int, size: int) -> Caveat | None:
    """Bytes to spare are padding, or else the size or the encoding is wrong."""
    rows, row_bytes = packed_size(encoding, width, height)
    step = step or row_bytes
    if row_bytes > 0 and (size >= step * (rows + 1) or (step > row_bytes and not step % width)):
        cause = (
            f"it declares {width}x{height} {encoding}, which leaves {size - rows * row_bytes} bytes unread"
        )
        return Caveat("ambiguous_format", cause, "Look at a frame. If it is wrong, correct the publisher.")
    return _DEEP_COLOUR if is_deep_colour(encoding) else None


def _check_padding(encoding: str, width: int, height: int, step: int, data: Buffer) -> None:
    """Refuse a picture whose bytes would just fill a wider encoding, unless the unread ones are blank."""
    rows, row_bytes = packed_size(encoding, width, height)
    step, values = max(step, row_bytes), np.frombuffer(data, np.uint8)
    if rows < 1 or len(data) < step * rows or len(data) % (width * rows):
        return
    unread = np.append(values[: step * rows].reshape(rows, step)[:, row_bytes:], values[step * rows :])
    if np.ptp(unread):
        raise UnsupportedError(
            f"it declares {width}x{height} {encoding}, but holds {len(data) // (width * rows)} bytes a "
            "pixel, and the unread ones are no padding",
            "Rewrite the recording with the right encoding.",
        )


def stored_order(config: CodecConfig) -> str:
    """The order of a whole image's stored colours. It is "bgr" if the decoder exchanges red and blue."""
    form = config.extradata.decode(errors="replace").lower()
    if config.codec == RAW:
        return "bgr" if re.fullmatch(r"bgra?\d+|\d+uc[34]", form.split(" ", 2)[2]) else "rgb"
    return "bgr" if config.codec == STILL and form.startswith("rgb") else "rgb"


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
