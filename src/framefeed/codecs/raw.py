"""Decoders for the pictures that robots publish: bare pixels, image files, compressed depth, and video that
does not show what it means. All end in `encodings.py`, so a picture is the same however it was stored.
"""

from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.compressed_depth import compressed_depth, is_inverse
from framefeed.codecs.decoder import Codec, CodecError, FfmpegCodec
from framefeed.codecs.encodings import RAW, as_raw, is_measure, picture_of, raw_picture
from framefeed.codecs.images import deep_channels, read_samples
from framefeed.codecs.slabs import SLAB
from framefeed.codecs.stream import CodecConfig
from framefeed.pixels.convert import PixelFormat, convert, plane_view
from framefeed.pixels.picture import UPRIGHT, Picture
from framefeed.storage.source import Buffer

STILL, COMPRESSED_DEPTH = "robot/still", "robot/depth"
LUMA = "robot/luma"
"""Video whose luma plane has a raw image's samples, as they are."""
MOSAIC = "robot/mosaic"
"""Video of a Bayer camera, which shows the mosaic in grey unless the recorder has made colour of it."""
FLOAT_AS_RGBA = "32f in rgba"
"""The encoding of an image file whose four channels are the bytes of one float32."""

_RECAST = ("bayer", "rgb", "yu", "uy", "nv")
"""The encodings under which an image file may show something else than it means."""
_GREY_NOISE = 4
_CODEC_NAMES = {STILL: "image", RAW: "raw", COMPRESSED_DEPTH: "compressedDepth"}


def recast_config(kind: str, video: CodecConfig, encoding: str) -> CodecConfig:
    """`kind` is `LUMA` or `MOSAIC`."""
    return CodecConfig(kind, f"{video.codec} {encoding} ".encode() + video.extradata)


def robot_codec(config: CodecConfig) -> Codec:
    return _RecastCodec(config) if config.codec in (LUMA, MOSAIC) else _SingleCodec(config)


def codec_name(config: CodecConfig) -> str:
    """For people."""
    if config.codec in (LUMA, MOSAIC, SLAB):
        return config.extradata.partition(b" ")[0].decode(errors="replace")
    return _CODEC_NAMES.get(config.codec, config.codec)


def gives_depth(config: CodecConfig, data: Buffer) -> bool:
    """Whether a packet's picture is one plane of more than 8 bits. Nothing is decoded."""
    form = config.extradata.decode(errors="replace").lower()
    if config.codec == STILL:
        return is_measure(form) or (not form.startswith("bayer") and deep_channels(data) == 1)
    if config.codec in (RAW, LUMA):
        return is_measure(form.split(" ", 2)[2 if config.codec == RAW else 1])
    return config.codec == COMPRESSED_DEPTH


def is_recast(config: CodecConfig) -> bool:
    """Whether its pictures may be others to a reader that heeds only how `format` begins."""
    if config.codec in (LUMA, MOSAIC):
        return True
    form = config.extradata.decode(errors="replace")
    if config.codec == COMPRESSED_DEPTH:
        return is_inverse(form) != form.partition(" ")[2].startswith("32f")
    return config.codec == STILL and form.startswith(_RECAST)


def is_sound(config: CodecConfig, data: Buffer) -> bool:
    """Whether a single picture can be decoded. That is quicker to find out than to do."""
    try:
        if config.codec == STILL:
            _still(config.extradata.decode(errors="replace"), data, roughly=True)
        else:
            _SingleCodec(config).decode(data, 0)
    except CodecError:
        return False
    return True


class _SingleCodec(Codec):
    def __init__(self, config: CodecConfig) -> None:
        self.config = config

    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        if data is None:
            return []
        if self.config.codec == RAW:
            return [(tag, raw_picture(self.config, data))]
        read = compressed_depth if self.config.codec == COMPRESSED_DEPTH else _still
        return [(tag, read(self.config.extradata.decode(errors="replace"), data))]

    def reset(self) -> None:
        pass


class _RecastCodec(Codec):
    def __init__(self, config: CodecConfig) -> None:
        self.config = config
        codec, _, rest = config.extradata.partition(b" ")
        encoding, _, extradata = rest.partition(b" ")
        self._encoding = encoding.decode(errors="replace")
        self._video = FfmpegCodec(CodecConfig(codec.decode(errors="replace"), extradata))
        self.inspector = self._video.inspector

    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        recast = self._luma if self.config.codec == LUMA else self._mosaic
        return [
            (shown, recast(frame) if isinstance(frame, av.VideoFrame) else None)
            for shown, frame in self._video.decode(data, tag)
        ]

    def _luma(self, frame: av.VideoFrame) -> Picture:
        bits, is_depth = frame.format.components[0].bits, is_measure(self._encoding)
        if not frame.format.name.startswith(("gray", "yuv")) or (bits == 8 and is_depth):
            raise CodecError(f"its {frame.format.name} video does not hold {self._encoding} samples")
        plane = plane_view(frame.planes[0], np.uint8 if bits == 8 else np.uint16)
        return as_raw(self._encoding, plane if bits == 8 or is_depth else plane << 16 - bits)

    def _mosaic(self, frame: av.VideoFrame) -> Picture:
        shown = np.dstack(list(convert(frame, PixelFormat(), UPRIGHT)))
        return as_raw(self._encoding, shown[..., 1]) if _is_grey(shown) else frame

    def reset(self) -> None:
        self._video.reset()


def _is_grey(pixels: NDArray[Any]) -> bool:
    return pixels.shape[2] < 3 or bool(np.ptp(pixels[::4, ::4, :3], axis=2).max() <= _GREY_NOISE)


def _still(encoding: str, data: Buffer, *, roughly: bool = False) -> Picture:
    """`encoding` is that of the array that was compressed, or empty."""
    pixels = read_samples(data, roughly=roughly)
    height, width, channels = pixels.shape
    if encoding == FLOAT_AS_RGBA:
        if channels != 4:
            raise CodecError(f"it holds {channels} channel(s), and not the four bytes of a float32")
        return np.ascontiguousarray(pixels).view("<f4").reshape(1, height, width)
    is_deep, is_float = pixels.itemsize > 1, pixels.dtype.kind == "f"
    is_mosaic = encoding.startswith("bayer") and _is_grey(pixels)
    must_be_deep = is_measure(encoding) or (is_mosaic and encoding.endswith("16"))
    if must_be_deep and (not is_deep or is_float != ("fc" in encoding)):
        raise CodecError(
            f"its format says {encoding}, but it holds {channels} channel(s) of {pixels.dtype}, so the "
            "values are lost. Only PNG and TIFF hold 16 bits, and only TIFF floats"
        )
    if is_mosaic:
        return as_raw(encoding, pixels[..., 0])
    is_packed = encoding.startswith(("yu", "uy")) and channels == 2
    is_stacked = encoding.startswith("nv") and channels == 1 and not (height % 3 or is_deep)
    if is_packed or is_stacked:
        return as_raw(encoding, pixels)
    if is_deep:
        return pixels.reshape(1, height, width)
    layouts = ("bgr24", "bgra") if encoding.startswith("rgb") else ("rgb24", "rgba")
    layout, pixels = (layouts[channels - 3], pixels) if channels > 2 else ("gray", pixels[..., 0])
    return picture_of(layout, width, height, pixels.reshape(height, -1))
