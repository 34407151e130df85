"""Bare pixels. An encoding, in ROS's and Foxglove's words, says what their samples mean.

Colour and 8-bit grey come out as RGB, which FFmpeg resizes. Depth comes out as one finished plane.
"""

import re
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.decoder import CodecError, check_size
from framefeed.codecs.stream import CodecConfig
from framefeed.pixels.convert import reformat
from framefeed.pixels.picture import PackedColour, Picture
from framefeed.storage.source import Buffer

RAW = "robot/raw"

_BAYER = ("rggb", "bggr", "gbrg", "grbg")
# By the encoding's name in ROS and Foxglove: FFmpeg's pixel format, and the bytes of one pixel.
_COLOUR = {
    "rgb8": ("rgb24", 3),
    "bgr8": ("bgr24", 3),
    "8uc3": ("bgr24", 3),
    "rgba8": ("rgba", 4),
    "bgra8": ("bgra", 4),
    "8uc4": ("bgra", 4),
    "rgb16": ("rgb48", 6),
    "bgr16": ("bgr48", 6),
    "16uc3": ("bgr48", 6),
    "rgba16": ("rgba64", 8),
    "bgra16": ("bgra64", 8),
    "16uc4": ("bgra64", 8),
    "mono8": ("gray", 1),
    "8uc1": ("gray", 1),
    "uyvy": ("uyvy422", 2),
    "yuv422": ("uyvy422", 2),
    "yuyv": ("yuyv422", 2),
    "yuv422_yuy2": ("yuyv422", 2),
    "nv12": ("nv12", 1),
    "nv21": ("nv21", 1),
    **{f"bayer_{order}{bits}": (f"bayer_{order}{bits}", bits // 8) for order in _BAYER for bits in (8, 16)},
}
_DEPTH = {"mono16": "u2", "16uc1": "u2", "32fc1": "f4"}
_MEASURE = re.compile("mono16|(16|32|64)[usf]c1")
_DEEP_COLOUR = re.compile(r"(rgba?|bgra?|bayer_\w+)16|(16|32|64)[usf]c[2-4]")
_HIGH_BYTES = {"rgb48": "rgb24", "bgr48": "bgr24", "rgba64": "rgba", "bgra64": "bgra"}
# A driver may round its buffer up to this.
_PAGE_BYTES = 4096


def is_measure(encoding: str) -> bool:
    """Whether an encoding is one channel of more than 8 bits, such as depth."""
    return bool(_MEASURE.fullmatch(encoding))


def is_deep_colour(encoding: str) -> bool:
    return bool(_DEEP_COLOUR.fullmatch(encoding))


def is_encoding(word: str) -> bool:
    return word in _COLOUR or is_measure(word) or is_deep_colour(word)


def packed_size(encoding: str, width: int, height: int) -> tuple[int, int]:
    """The rows of a raw picture, and the bytes in each without padding: 0 for an unknown encoding."""
    pixel_bytes = int(_DEPTH[encoding][1]) if encoding in _DEPTH else _COLOUR.get(encoding, ("", 0))[1]
    return height * 3 // 2 if encoding.startswith("nv") else height, width * pixel_bytes


def raw_config(encoding: str, width: int, height: int, step: int, big_endian: bool) -> CodecConfig:
    layout = f"{'be' if big_endian else 'le'} {step} {encoding}"
    return CodecConfig(RAW, layout.encode(errors="replace"), width, height)


def raw_picture(config: CodecConfig, data: Buffer) -> Picture:
    byte_order, step_text, encoding = config.extradata.decode(errors="replace").split(" ", 2)
    width, height, name = config.width, config.height, encoding.lower()
    check_size(width, height)
    row_count, row_bytes = packed_size(name, width, height)
    if not row_bytes:
        raise CodecError(f"its encoding, {encoding!r}, is none of {', '.join([*_COLOUR, *_DEPTH])}")
    layout = _COLOUR[name][0] if name in _COLOUR else ""
    is_bayer, needs_even_sides = layout.startswith("bayer"), layout.startswith(("nv", "bayer"))
    if (layout.endswith("422") and width % 2) or (needs_even_sides and (width % 2 or height % 2)):
        raise CodecError(f"{encoding} cannot have the odd size {width}x{height}")
    step = int(step_text) or row_bytes
    if step < row_bytes or not step * row_count <= len(data) < max(2 * step * row_count, _PAGE_BYTES + 1):
        raise CodecError(
            f"it declares {width}x{height} {encoding} with {step} bytes a row, but holds {len(data)} bytes"
        )
    rows = np.frombuffer(data, np.uint8, step * row_count).reshape(row_count, step)[:, :row_bytes]
    if not layout:
        dtype = np.dtype((">" if byte_order == "be" else "<") + _DEPTH[name])
        return rows.view(dtype).astype(dtype.newbyteorder("="))[None]
    if layout in _HIGH_BYTES:  # Older FFmpeg goes through YUV, and loses contrast. Keep the high bytes.
        layout, rows = _HIGH_BYTES[layout], rows[:, int(byte_order == "le") :: 2]
    if not is_bayer:
        return picture_of(layout, width, height, rows)
    frame = _frame_of(layout + byte_order if layout.endswith("16") else layout, width, height, rows)
    # Scaling before the colours are interpolated would take another route through FFmpeg.
    return reformat(frame, "rgb24", (height, width))


def picture_of(layout: str, width: int, height: int, rows: NDArray[np.uint8]) -> Picture:
    """`layout` is FFmpeg's name for the rows' pixel format. The picture may share their memory."""
    if layout not in ("rgb24", "bgr24"):
        return _frame_of(layout, width, height, rows)
    planes = np.ascontiguousarray(rows).reshape(height, width, 3).transpose(2, 0, 1).view(PackedColour)
    return planes[::-1] if layout == "bgr24" else planes


def _frame_of(layout: str, width: int, height: int, rows: NDArray[np.uint8]) -> av.VideoFrame:
    try:
        frame = av.VideoFrame(width, height, layout)
    except (av.FFmpegError, ValueError) as error:
        raise CodecError(f"FFmpeg cannot hold a {width}x{height} picture ({error})") from None
    for plane, part in zip(frame.planes, (rows[:height], rows[height:])):
        np.ndarray(part.shape, np.uint8, plane, 0, (plane.line_size, 1))[...] = part  # type: ignore[arg-type]
    return frame


def as_raw(encoding: str, samples: NDArray[Any]) -> Picture:
    """Decoded samples, read as those of a raw image are."""
    if encoding.startswith("bayer"):
        encoding = f"{encoding[:10]}{8 * samples.itemsize}"
    height, width = samples.shape[:2]
    height = height * 2 // 3 if encoding.startswith("nv") else height
    data = samples.astype(samples.dtype.newbyteorder("<"), copy=False).tobytes()
    return raw_picture(raw_config(encoding, width, height, 0, False), data)
