"""Whole image files. Pillow decodes them, as it does for lerobot: FFmpeg's JPEG pixels differ.

Pillow leaves the rest of a picture blank where a PNG's rows run out. So it does in any format, once some
other library in the process has set `LOAD_TRUNCATED_IMAGES`. The corners of its output are therefore marked
beforehand, and the decoder must paint over the marks.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs import jpeg
from framefeed.codecs.decoder import Codec, CodecError
from framefeed.codecs.stream import CodecConfig
from framefeed.pixels.picture import MAX_PIXELS, Picture
from framefeed.storage.source import Buffer

MANY_PICTURES = "the data holds more than one picture, and a frame is one message"
_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
# By the bit depth and the colour type in the header.
_PNG_DEEP_CHANNELS = {b"\x10\0": 1, b"\x10\4": 2, b"\x10\2": 3, b"\x10\6": 4}
_TIFF_SAMPLE_BITS = 258
# Pillow's modes whose channels are grey or RGB, and then perhaps alpha.
_MODES = re.compile("1|LA?|RGB[AX]?|I(;16.*)?|F")
_MARKS = (91, 166)
_NOT_WHOLE = "it is not a whole PNG, JPEG, TIFF, WebP or BMP image"


class Still(NamedTuple):
    pixels: NDArray[Any]
    """(height, width), or (height, width, channels)."""
    mode: str
    """Pillow's name for what the channels are."""
    has_more: bool
    """Whether the bytes hold further pictures."""


class ImageCodec(Codec):
    def __init__(self, config: CodecConfig) -> None:
        self.config = config

    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        if data is None:
            return []
        pixels = read_image(data).pixels
        return [(tag, pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1))]

    def reset(self) -> None:
        pass


def read_image(data: Buffer, *, roughly: bool = False) -> Still:
    """A file's first picture, or a `CodecError` if any of it is missing. `roughly` lets it be smaller."""
    data = bytes(data)
    versions, end = jpeg.read_jpeg(data) if data.startswith(jpeg.MAGIC) else ([data], len(data))
    roughly &= len(versions) == 1
    still, is_marked = _decoded(versions[0], _MARKS[0], roughly)
    # A corner may have the mark's colour by chance, but not that of both marks.
    if is_marked or len(versions) > 1:
        again, _ = _decoded(versions[-1], _MARKS[1], roughly)
        if still.pixels.tobytes() != again.pixels.tobytes():
            raise CodecError(f"{_NOT_WHOLE} (its data stops before its last rows)")
    return still._replace(has_more=True) if _has_another(data, end) else still


def is_whole(data: Buffer) -> bool:
    try:
        read_image(data, roughly=True)
    except CodecError:
        return False
    return True


def read_samples(data: Buffer, *, roughly: bool = False) -> NDArray[Any]:
    """An image file's (height, width, channels): 8 bits, or one channel of uint16 or float32."""
    pixels, mode, has_more = read_image(data, roughly=roughly)
    if has_more:
        raise CodecError(MANY_PICTURES)
    if not _MODES.fullmatch(mode):
        raise CodecError(f"its channels are {mode}, not grey or RGB")
    if pixels.dtype == bool:
        pixels = np.where(pixels, np.uint8(255), np.uint8(0))
    elif pixels.dtype.kind == "i" and not 0 <= pixels.min() <= pixels.max() < 1 << 16:
        raise CodecError(f"its values, from {pixels.min()} to {pixels.max()}, do not fit 16 unsigned bits")
    elif pixels.itemsize > 1:
        pixels = pixels.astype(np.float32 if pixels.dtype.kind == "f" else np.uint16)
    return pixels.reshape(*pixels.shape[:2], -1)


def image_shape(data: Buffer) -> tuple[int, int, int] | None:
    """From a file's header, if it has one: 1 for depth or else 3, and then the height and the width."""
    with suppress(CodecError), _opened(io.BytesIO(data)) as image:
        return 1 if image.mode.startswith(("I", "F")) else 3, image.height, image.width
    return None


def deep_channels(data: Buffer) -> int:
    """How many channels of more than 8 bits a file's header declares. Of several, Pillow keeps the top 8."""
    head = bytes(data[:26])
    if head.startswith(_PNG_MAGIC):
        return _PNG_DEEP_CHANNELS.get(head[24:], 0)
    if head.startswith((b"II", b"MM")):
        with suppress(CodecError), _opened(io.BytesIO(data)) as image:
            return len(image.getbands()) if max(image.tag_v2.get(_TIFF_SAMPLE_BITS, [1])) > 8 else 0
    return 0


@contextmanager
def _opened(file: io.BytesIO) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError  # Late, since video needs no Pillow.

    try:
        with Image.open(file, formats=["PNG", "JPEG", "TIFF", "WEBP", "BMP"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise CodecError(f"the image is larger than the limit of {MAX_PIXELS} pixels")
            yield image
    except UnidentifiedImageError:
        raise CodecError(_NOT_WHOLE) from None
    except (
        *(OSError, ValueError, SyntaxError, TypeError, LookupError, EOFError, OverflowError, struct.error),
        Image.DecompressionBombError,
    ) as error:
        raise CodecError(f"{_NOT_WHOLE} ({error})") from None


def _decoded(data: bytes, mark: int, roughly: bool) -> tuple[Still, bool]:
    """The picture, and whether a corner of it still looks like the mark."""
    marked: list[tuple[Any, tuple[int, int], Any]] = []
    with _opened(file := io.BytesIO(data)) as image:

        def prepare() -> None:
            del image.load_prepare
            image.load_prepare()
            output, (width, height) = image.im, image.im.size
            # BMP goes upwards, and the last pass of an interlaced PNG has every second row.
            for place in {(width - 1, row) for row in (0, max(height - 2, 0), height - 1)}:
                output.putpixel(place, mark)
                marked.append((output, place, output.getpixel(place)))

        image.load_prepare = prepare
        if roughly:
            image.draft(None, (1, 1))
        if data.startswith(jpeg.MAGIC):
            image.load_read = file.read  # Pillow's own may add an end marker.
        image.decodermaxblock = len(data)
        image.load()
        is_marked = any(output.getpixel(place) == colour for output, place, colour in marked)
        end = {"PNG": file.tell(), "WEBP": 8 + _number(data, 4)}.get(image.format, len(data))
        follows = image.format == "BMP" and data.startswith(b"BM", _number(data, 2) or len(data))
        has_more = follows or _has_another(data, end) or getattr(image, "is_animated", False)
        shown = image.convert("RGB") if image.mode == "P" else image
        return Still(np.asarray(shown), shown.mode, has_more), is_marked


def _has_another(data: bytes, end: int) -> bool:
    """Whether a further file begins after the first one's end, and any padding."""
    return end < len(data) and any(data.find(magic, end) >= 0 for magic in (jpeg.MAGIC, _PNG_MAGIC, b"WEBP"))


def _number(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")
