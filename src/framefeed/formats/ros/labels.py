"""What a message's `format` says of its picture, so that it means the same raw, compressed or as video.

Note [Formats]
ROS writes "ORIGINAL; CODEC compressed [STORED]". ORIGINAL is the raw image's encoding. STORED is that of the
array that OpenCV compressed, where it was converted first. OpenCV takes any array for BGR, so after an RGB
one the file has red and blue exchanged, and ROS's subscriber exchanges them back.

ffmpeg_image_transport writes "CODEC;FFMPEG'S FORMAT;STORED;ORIGINAL". It puts an image of one channel, such
as a Bayer mosaic, into the luma plane as it is.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from framefeed.codecs.encodings import is_deep_colour, is_encoding, is_measure
from framefeed.codecs.raw import COMPRESSED_DEPTH, LUMA, MOSAIC, STILL, recast_config
from framefeed.codecs.stream import CodecConfig
from framefeed.formats.ros.messages import UnsupportedError

# Formats name a codec or an encoder, as in "h265", "libx264" or "hevc_nvenc", and some a size, as 3264x2448.
_CODEC_MARKS = {
    "h264": r"(?<!\d)(?<!\dx)264(?!\d|x\d)|\bavc[13]?\b",
    "hevc": r"(?<!\d)(?<!\dx)265(?!\d|x\d)|hevc|\b(hvc1|hev1)\b",
    "vp9": r"vp0?9",
    "av1": r"av0?1",
}
VIDEO_CODECS = tuple(_CODEC_MARKS)
_GREY = ("mono8", "8uc1")


class Doubt(NamedTuple):
    """Why frames that are given may not be all that the camera saw. It earns a warning."""

    kind: str
    cause: str
    remedy: str


DEEP_COLOUR = Doubt(
    "narrowed",
    "its colour has more than 8 bits, and frames keep the top 8",
    "If the low bits matter, record it with 8 bits and the gain that you want.",
)
_DEEP_VIDEO = Doubt(
    "narrowed",
    "its video has more than 8 bits of colour, of which uint8 frames and datasets keep the top 8",
    'Episode.video().frames_at_indices(..., dtype="uint16") gives them all.',
)
_LOOK = "Look at a frame. If it is wrong, rewrite the recording with another format."
_RECORD_RAW = "If that matters, record the raw images."
_RECORD_DEPTH = "Record depth raw, as compressedDepth, as 16-bit PNG or as grey video of 10 bits or more."


class Label(NamedTuple):
    """A `format`, parsed."""

    codec: str
    stored: str = ""
    """The samples' encoding in lower case, where the file or the stream cannot tell it."""
    is_in_luma: bool = False
    """Whether the writer put those samples in the luma plane of colour video, as they are."""
    doubt: Doubt | None = None


@lru_cache(maxsize=64)
def read_label(text: str, may_be_still: bool) -> Label:
    name = text.lower()
    original = _first_encoding(name)
    if "compresseddepth" in name:
        doubt = None if is_measure(original) else _ambiguous(text, "names no unit, so it counts as 16UC1")
        return Label(COMPRESSED_DEPTH, f"{original} {name}", doubt=doubt)
    if codec := next((codec for codec, mark in _CODEC_MARKS.items() if re.search(mark, name)), None):
        return _video_label(text, codec)
    if not (may_be_still or "jpeg" in name):
        raise UnsupportedError(f"its format, {text!r}, is none of H.264, H.265, VP9 and AV1")
    said = _first_encoding(name.partition(" compressed")[2])
    stored, doubt = _stored(text, original, said)
    if said.startswith("rgb"):
        cause = "says that red and blue are exchanged, so they are put back, as in ROS. Some writers err here"
        doubt = _ambiguous(text, cause)
    elif stored.startswith("rgb") and "tiff compressed" not in name:
        # ROS compresses TIFF unconverted. Other writers may mean by "rgb8" only that it is in colour.
        cause = "lacks the order of its channels. They are given as stored; ROS would exchange red and blue"
        stored, doubt = "", _ambiguous(text, cause) if "compressed" in name else doubt
    return Label(STILL, stored, doubt=doubt)


def _video_label(text: str, codec: str) -> Label:
    name = text.lower()
    parts = [part.strip() for part in name.split(";")]
    if len(parts) > 2 and is_encoding(parts[2]):
        stored, doubt = _stored(text, parts[-1], parts[2])
        has_one_channel = stored in _GREY or stored.startswith("bayer")
        return Label(codec, stored, has_one_channel and parts[1] in ("nv12", "yuv420p"), doubt)
    stored, doubt = _stored(text, _first_encoding(name), _first_encoding(name.partition(" compressed")[2]))
    return Label(codec, stored, doubt=doubt)


def _first_encoding(name: str) -> str:
    return next(filter(is_encoding, re.findall(r"\w+", name, re.ASCII)), "")


def _ambiguous(text: str, cause: str) -> Doubt:
    return Doubt("ambiguous_format", f"its format, {text!r}, {cause}", _LOOK)


def _stored(text: str, original: str, converted: str) -> tuple[str, Doubt | None]:
    """What the samples must be, and what the recorder lost on the way to them."""
    stored = converted or original
    if is_measure(original) and (original != "mono16" or is_measure(stored)):
        return original, None  # Depth is of no use in fewer bits, whereas a grey picture is.
    if original == "mono16" or (stored in _GREY and original not in ("", *_GREY)):
        lost = "the low bits" if original == "mono16" else "the colour"
        cause = f"its format, {text!r}, says that the recorder dropped {lost}"
        return stored, Doubt("narrowed", cause, _RECORD_RAW)
    return stored, DEEP_COLOUR if is_deep_colour(original) else None


@lru_cache(maxsize=64)
def video_config(label: Label, sets: bytes, is_grey: bool, bits: int) -> tuple[CodecConfig, Doubt | None]:
    """How to decode from a keyframe that has these parameter sets, and such samples."""
    config, stored = CodecConfig(label.codec, sets), label.stored
    doubt = label.doubt or (_DEEP_VIDEO if bits > 8 else None)
    is_in_luma = is_grey or label.is_in_luma
    if stored.startswith("bayer"):
        return recast_config(LUMA if is_in_luma else MOSAIC, config, stored), doubt
    if is_in_luma and stored in _GREY and bits == 8:
        return recast_config(LUMA, config, stored), doubt
    if is_grey and bits > 8 and stored in ("", "mono16", "16uc1"):
        cause = f"its format says {stored}, but its video has {bits} bits, which are given as they are"
        fewer = Doubt("narrowed", cause, f"If the encoder scaled them, multiply by {1 << 16 - bits}.")
        return recast_config(LUMA, config, "mono16"), fewer if stored and bits < 16 else None
    if is_measure(stored):
        held = f"{bits}-bit {'grey' if is_grey else 'colour'}"
        raise UnsupportedError(
            f"its format says {stored}, but its video is {held}, so the values are lost", _RECORD_DEPTH
        )
    return config, doubt
