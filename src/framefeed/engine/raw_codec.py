"""Decoders for the single pictures that robots publish: bare pixels, image files and compressed depth.

Colour and 8-bit grey come out as FFmpeg frames, and so as RGB. Depth comes out as one finished plane.
"""

import struct
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.engine.codecs import Codec, CodecError, ImageCodec, Picture
from framefeed.engine.index import MAX_PIXELS, CodecConfig
from framefeed.engine.pixels import reformat
from framefeed.storage.source import Buffer

RAW, STILL, COMPRESSED_DEPTH = "robot/raw", "robot/still", "robot/depth"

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
_DEPTH_HEADER = struct.Struct("<iff")


def raw_config(encoding: str, width: int, height: int, step: int, big_endian: bool) -> CodecConfig:
    layout = f"{'be' if big_endian else 'le'} {step} {encoding}"
    return CodecConfig(RAW, layout.encode(errors="replace"), width, height)


class RobotCodec(Codec):
    def __init__(self, config: CodecConfig) -> None:
        self.config = config

    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        if data is None:
            return []
        if self.config.codec == RAW:
            return [(tag, _raw(self.config, data))]
        if self.config.codec == COMPRESSED_DEPTH:
            return [(tag, _compressed_depth(self.config.extradata, data))]
        return [(tag, _still(data))]

    def reset(self) -> None:
        pass


def _check_size(width: int, height: int) -> None:
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise CodecError(f"a {width}x{height} picture is empty or past the limit of {MAX_PIXELS} pixels")


def _raw(config: CodecConfig, data: Buffer) -> Picture:
    byte_order, step_text, encoding = config.extradata.decode(errors="replace").split(" ", 2)
    width, height, name = config.width, config.height, encoding.lower()
    _check_size(width, height)
    if name in _DEPTH:
        dtype = np.dtype((">" if byte_order == "be" else "<") + _DEPTH[name])
        layout, pixel_bytes = "", dtype.itemsize
    elif name in _COLOUR:
        layout, pixel_bytes = _COLOUR[name]
    else:
        raise CodecError(f"its encoding, {encoding!r}, is none of {', '.join([*_COLOUR, *_DEPTH])}")
    has_chroma_rows, is_bayer = layout.startswith("nv"), layout.startswith("bayer")
    if (layout.endswith("422") and width % 2) or (
        (has_chroma_rows or is_bayer) and (width % 2 or height % 2)
    ):
        raise CodecError(f"{encoding} cannot have the odd size {width}x{height}")
    row_count, row_bytes = height * 3 // 2 if has_chroma_rows else height, width * pixel_bytes
    step = int(step_text) or row_bytes
    if step < row_bytes or len(data) < step * row_count:
        raise CodecError(
            f"it declares {width}x{height} {encoding} with {step} bytes a row, but holds {len(data)} bytes"
        )
    rows = np.frombuffer(data, np.uint8, step * row_count).reshape(row_count, step)[:, :row_bytes]
    if not layout:
        return rows.view(dtype).astype(dtype.newbyteorder("="))[None]
    if layout.endswith("48"):  # Older FFmpeg goes through YUV, and loses contrast. Keep the high bytes.
        layout, rows = layout.replace("48", "24"), rows[:, int(byte_order == "le") :: 2]
    frame = _frame(layout + byte_order if layout.endswith("16") else layout, width, height, rows)
    # Scaling before the colours are interpolated would take another route through FFmpeg.
    return reformat(frame, "rgb24", (height, width)) if is_bayer else frame


def _frame(layout: str, width: int, height: int, rows: NDArray[np.uint8]) -> av.VideoFrame:
    try:
        frame = av.VideoFrame(width, height, layout)
    except (av.FFmpegError, ValueError) as error:
        raise CodecError(f"FFmpeg cannot hold a {width}x{height} picture ({error})") from None
    for plane, part in zip(frame.planes, (rows[:height], rows[height:])):
        np.ndarray(part.shape, np.uint8, plane, 0, (plane.line_size, 1))[...] = part  # type: ignore[arg-type]
    return frame


def _planes(data: Buffer) -> NDArray[Any]:
    ((_, planes),) = ImageCodec(CodecConfig("image")).decode(data, 0)
    assert isinstance(planes, np.ndarray)
    return planes


def _still(data: Buffer) -> Picture:
    planes = _planes(data)
    channels, height, width = planes.shape
    if planes.itemsize > 1:
        return planes.astype(np.float32 if planes.dtype.kind == "f" else np.uint16)
    if planes.dtype == bool:
        planes = np.where(planes, np.uint8(255), np.uint8(0))
    if channels == 4 and bytes(data[:2]) == b"\xff\xd8":
        raise CodecError("it is a CMYK JPEG")
    pixels = (planes[:1] if channels == 2 else planes).transpose(1, 2, 0)
    layout = {1: "gray", 3: "rgb24", 4: "rgba"}[pixels.shape[2]]
    return _frame(layout, width, height, pixels.reshape(height, -1))


def _compressed_depth(form: bytes, data: Buffer) -> Picture:
    """ROS's compressed_depth_image_transport: a header, and then 16-bit codes as PNG or RVL."""
    if bytes(data[:4]) == b"\x89PNG":  # Some drivers leave the header out.
        scale, offset, body = 0.0, 0.0, data
    elif len(data) > _DEPTH_HEADER.size + 8:
        (_, scale, offset), body = _DEPTH_HEADER.unpack_from(data), data[_DEPTH_HEADER.size :]
    else:
        raise CodecError("it is too short to be compressed depth")
    codes = _rvl(body) if b"rvl" in form else _planes(body)
    if len(codes) != 1 or codes.itemsize == 1:
        raise CodecError("its depth image is not one 16-bit channel")
    if not form.startswith(b"32f"):
        return codes.astype(np.uint16)
    if not scale:
        raise CodecError("it lacks the header that turns its codes into metres")
    with np.errstate(all="ignore"):
        metres = np.float32(scale) / (codes.astype(np.float32) - np.float32(offset))
    return np.where(codes == 0, np.float32("nan"), metres)


def _rvl(data: Buffer) -> NDArray[np.uint16]:
    """Wilson's "Fast Lossless Depth Image Compression": runs of zeros and of differences, in nibbles."""
    width, height = struct.unpack_from("<II", data)
    _check_size(width, height)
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
    steps = numbers[:position][~is_count[:position]]
    codes = np.zeros(width * height, np.uint16)
    codes[(np.arange(len(runs)) % 2 == 1).repeat(runs)] = np.cumsum(steps >> 1 ^ -(steps & 1))
    return codes.reshape(1, height, width)
