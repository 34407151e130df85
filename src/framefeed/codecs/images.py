"""Whole image files, as the pixels that Pillow gives, since lerobot uses it. FFmpeg's JPEG pixels differ.

Faster libraries decode the usual kinds of JPEG and PNG. Pillow itself leaves the rest of a short picture
blank once any library in the process has set its `LOAD_TRUNCATED_IMAGES`, so nothing here relies on its
refusal. These libraries are imported when they are first used, since video needs none of them.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs import jpeg, png
from framefeed.codecs.decoder import Codec, CodecError, check_size
from framefeed.codecs.stream import CodecConfig
from framefeed.errors import Translating
from framefeed.pixels.picture import UPRIGHT, LabelPlanes, Orientation, Picture, upright
from framefeed.storage.source import Buffer

MANY_PICTURES = "the data holds more than one picture, and a frame is one message"
_TIFF_SAMPLE_BITS = 258
# Pillow's modes whose channels are grey or RGB, and then perhaps alpha.
_MODES = re.compile("1|LA?|RGB[AX]?|I(;16.*)?|F")
_LABEL_MODES = ("1", "P", "PA")
_EXIF_ORIENTATION_TAG = 274
_EXIF_ORIENTATIONS = {
    2: Orientation(False, False, True),
    3: Orientation(False, True, True),
    4: Orientation(False, True, False),
    5: Orientation(True, False, False),
    6: Orientation(True, False, True),
    7: Orientation(True, True, True),
    8: Orientation(True, True, False),
}
_NOT_WHOLE = "it is not a whole PNG, JPEG, TIFF, WebP or BMP image"
_STOPS_EARLY = f"{_NOT_WHOLE} (its data stops before its last rows)"


class Still(NamedTuple):
    pixels: NDArray[Any]
    """(height, width), or (height, width, channels)."""
    mode: str
    """Pillow's name for what the channels are."""
    has_more: bool
    """Whether the bytes hold further pictures."""
    has_tags: bool
    """Whether Exif or XMP data may ask for the picture to be turned."""


class ImageCodec(Codec):
    """Gives what lerobot gives: the file's own channels, turned as its tags ask, and a palette's indexes."""

    def __init__(self, config: CodecConfig) -> None:
        self.config = config

    def decode(self, data: Buffer | None, tag: int) -> list[tuple[int, Picture | None]]:
        if data is None:
            return []
        pixels, mode, _, has_tags = read_image(data)
        if mode == "I" and not np.array_equal(pixels, pixels.astype(np.float32)):
            raise CodecError("it has whole numbers of more than 24 bits, which float32 cannot hold")
        planes = pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
        if has_tags:
            planes = upright(planes, _orientation(data))
        return [(tag, planes.view(LabelPlanes) if mode in _LABEL_MODES else planes)]

    def reset(self) -> None:
        pass


def read_image(data: Buffer, *, roughly: bool = False, palette_colours: bool = False) -> Still:
    """A file's first picture, as it is stored. `roughly` lets it be smaller.

    Raises `CodecError` if any of it is missing.
    """
    data = bytes(data)
    if data.startswith(jpeg.MAGIC):
        pixels, versions, end, has_tags = jpeg.read_jpeg(data, roughly)
        if pixels is None:
            pixels, mode = _jpeg_by_pillow(data, versions)
        else:
            mode = "RGB" if pixels.ndim == 3 else "L"
    elif data.startswith(png.MAGIC):
        pixels, mode, end, has_tags = png.read_png(data)
    else:
        is_webp = data.startswith(b"RIFF")
        pixels, end = None, 8 + _number(data, 4) if is_webp else len(data)
        # Only WebP's extended form has tags. Pillow turns a TIFF picture by itself.
        has_tags = is_webp and data.startswith(b"VP8X", 12)
    has_more = _has_another(data, end)
    if pixels is None:
        pixels, mode, is_followed = _by_pillow(data, palette_colours)
        has_more |= is_followed
    return Still(pixels, mode, has_more, has_tags)


def is_plain(data: Buffer) -> bool:
    """Whether a file is whole, and `ImageCodec` gives the picture that earlier releases cached of it.

    They gave a palette's colours, stored white as 1 in a picture of one bit, and heeded no tags.
    """
    try:
        _, mode, _, has_tags = read_image(data, roughly=True)
    except CodecError:
        return False
    return mode not in (*_LABEL_MODES, "I") and not (has_tags and any(_orientation(data)))


def _orientation(data: Buffer) -> Orientation:
    """Tags that cannot be read ask for nothing."""
    with suppress(CodecError), _pillow_errors(), _opened(io.BytesIO(data)) as image:
        return _EXIF_ORIENTATIONS.get(image.getexif().get(_EXIF_ORIENTATION_TAG), UPRIGHT)
    return UPRIGHT


def read_samples(data: Buffer, *, roughly: bool = False) -> NDArray[Any]:
    """An image file's (height, width, channels): 8 bits, or one channel of uint16 or float32."""
    pixels, mode, has_more, _ = read_image(data, roughly=roughly, palette_colours=True)
    if has_more:
        raise CodecError(MANY_PICTURES)
    if not _MODES.fullmatch(mode):
        raise CodecError(f"its channels are {mode}, not grey or RGB")
    if pixels.dtype.kind == "i" and not 0 <= pixels.min() <= pixels.max() < 1 << 16:
        raise CodecError(f"its values, from {pixels.min()} to {pixels.max()}, do not fit 16 unsigned bits")
    elif pixels.itemsize > 1:
        pixels = pixels.astype(np.float32 if pixels.dtype.kind == "f" else np.uint16)
    return pixels.reshape(*pixels.shape[:2], -1)


def image_shape(data: Buffer) -> tuple[int, int, int] | None:
    """From a file's header, if it has one: 1 for depth or else 3, and then the height and the width."""
    with suppress(CodecError), _pillow_errors(), _opened(io.BytesIO(data)) as image:
        return 1 if image.mode.startswith(("I", "F")) else 3, image.height, image.width
    return None


def deep_channels(data: Buffer) -> int:
    """How many channels of more than 8 bits a file's header declares. Of several, Pillow keeps the top 8."""
    head = bytes(data[:26])
    if head.startswith(png.MAGIC):
        return png.deep_channels(head)
    if head.startswith((b"II", b"MM")):
        with suppress(CodecError), _pillow_errors(), _opened(io.BytesIO(data)) as image:
            return len(image.getbands()) if max(image.tag_v2.get(_TIFF_SAMPLE_BITS, [1])) > 8 else 0
    return 0


def _pillow_errors() -> Translating[Exception]:
    from PIL import Image, UnidentifiedImageError

    def ours(error: Exception) -> CodecError:
        detail = "" if isinstance(error, UnidentifiedImageError) else f" ({error})"
        return CodecError(f"{_NOT_WHOLE}{detail}")

    kinds = OSError, ValueError, SyntaxError, TypeError, LookupError, EOFError, OverflowError, struct.error
    return Translating((*kinds, Image.DecompressionBombError), ours)


@contextmanager
def _opened(file: io.BytesIO) -> Iterator[Any]:
    from PIL import Image

    with Image.open(file, formats=["PNG", "JPEG", "TIFF", "WEBP", "BMP"]) as image:
        check_size(*image.size)
        yield image


def _jpeg_by_pillow(data: bytes, versions: list[bytes]) -> tuple[NDArray[Any], str]:
    """See Note [Short JPEGs]. Unlike `load`, `frombytes` always refuses data that runs out."""
    from PIL import Image

    with _pillow_errors(), _opened(io.BytesIO(data)) as image:
        first, *others = (
            np.asarray(Image.frombytes(image.mode, image.size, each, "jpeg", image.tile[0][3]))
            for each in versions
        )
        if not all(np.array_equal(first, other) for other in others):
            raise CodecError(_STOPS_EARLY)
        return first, image.mode


def _by_pillow(data: bytes, palette_colours: bool) -> tuple[NDArray[Any], str, bool]:
    """The pixels, their mode, and whether further pictures follow. One bit becomes 0 or 255."""
    with _pillow_errors(), _opened(file := io.BytesIO(data)) as image:

        def read(size: int) -> bytes:
            if not (part := file.read(size)):
                raise CodecError(_STOPS_EARLY)
            return part

        # The other decoders refuse a short file by themselves.
        if boxes := [tile[1] for tile in image.tile if tile[0] == "raw" and image.format != "WEBP"]:
            if max(box[2:][::-1] for box in boxes) not in (image.size, image.size[::-1]):
                raise CodecError(_STOPS_EARLY)
            image.load_read = read
        image.load()
        follows = image.format == "BMP" and data.startswith(b"BM", _number(data, 2) or len(data))
        shown = image.convert("RGB") if image.mode == "P" and palette_colours else image
        pixels = np.asarray(shown.convert("L") if shown.mode == "1" else shown)
        return pixels, shown.mode, follows or getattr(image, "is_animated", False)


def _has_another(data: bytes, end: int) -> bool:
    """Whether a further file begins after the first one's end, and any padding."""
    return end < len(data) and any(data.find(magic, end) >= 0 for magic in (jpeg.MAGIC, png.MAGIC, b"WEBP"))


def _number(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")
