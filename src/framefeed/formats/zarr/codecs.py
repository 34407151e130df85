"""The codecs that may run. A store names its own, and numcodecs has one that unpickles, so no other does.

Each decoder is told how many bytes it may give, so that a small chunk cannot take all memory.
"""

import bz2
import lzma
import math
import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.decoder import CodecError
from framefeed.codecs.images import read_samples
from framefeed.errors import BadValueError, FramefeedError, Translating
from framefeed.extras import import_extra
from framefeed.formats.zarr.archive import damaged
from framefeed.formats.zarr.blosc import decode_blosc
from framefeed.storage.source import Buffer

MAX_CHUNK_BYTES = (1 << 31) - 1
MAX_TEXT_BYTES = 1 << 26
MAX_CODECS = 8
TEXT = "vlen-utf8"
_LZMA_MEMORY_BYTES = 1 << 28


class Codec(NamedTuple):
    name: str
    config: Mapping[str, Any]


def _by_imagecodecs(function: str, data: Buffer, limit: int, **options: Any) -> Any:
    import imagecodecs

    return getattr(imagecodecs, function)(data, out=limit, **options)


def _by_standard_library(create: Callable[[], Any], data: Buffer, limit: int) -> Any:
    decoded = (decompressor := create()).decompress(data, limit + 1)
    if not decompressor.eof:
        raise ValueError("its compressed data does not end where it should")
    return decoded


def without_crc32c(data: Buffer, limit: int = 0) -> Buffer:
    if struct.pack("<I", google_crc32c.value(body := bytes(data[:-4]))) != data[-4:]:
        raise ValueError("it does not match its checksum")
    return body


_DECOMPRESSORS: dict[str, Callable[[Buffer, int], Buffer]] = {
    "blosc": decode_blosc,
    "zstd": partial(_by_imagecodecs, "zstd_decode"),
    "zlib": partial(_by_imagecodecs, "zlib_decode"),
    "gzip": partial(_by_imagecodecs, "gzip_decode"),
    "lz4": partial(_by_imagecodecs, "lz4_decode", header=True),
    "bz2": partial(_by_standard_library, bz2.BZ2Decompressor),
    "lzma": partial(_by_standard_library, partial(lzma.LZMADecompressor, memlimit=_LZMA_MEMORY_BYTES)),
    "crc32c": without_crc32c,
    "bitround": lambda data, limit: data,
}
# numcodecs undoes these, which turn numbers into other numbers.
NUMBER_FILTERS = ("delta", "fixedscaleoffset", "astype", "quantize", "packbits")
_BY_NUMCODECS = (*NUMBER_FILTERS, "shuffle", "crc32", "adler32", "fletcher32")
IMAGES = tuple(f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png"))
# With any of these, a codec's data is not a file that its usual decoder reads as it was meant.
_UNUSUAL = {
    "imagecodecs_jpeg": ("header", "tables", "colorspace_data"),
    "imagecodecs_jpegxl": ("index",),
    "lzma": ("filters",),
}


def check_codecs(codecs: Sequence[Codec], dtype: np.dtype[Any], name: str) -> None:
    """Refuse the codecs of the array `name` unless all are known, and their libraries are there."""
    for position, codec in enumerate(codecs):
        is_first_only = codec.name in (*IMAGES, TEXT)
        if not (is_first_only or codec.name in _DECOMPRESSORS or codec.name in _BY_NUMCODECS):
            raise unsupported(name, f"its codec {codec.name!r:.80} is not one that framefeed runs")
        if (is_first_only and position) or position == MAX_CODECS:
            raise unsupported(name, f"its codec {codec.name!r} follows others")
        for option in filter(codec.config.get, _UNUSUAL.get(codec.name, ())):
            raise unsupported(name, f"its codec {codec.name!r} has the option {option!r}")
        is_filter = codec.name in _BY_NUMCODECS
        import_extra(
            "numcodecs" if is_filter else "imagecodecs", "zarr", f"{name} has the codec {codec.name}"
        )
        if is_filter:
            try:
                _filter(codec)
            except (TypeError, ValueError, SyntaxError, OverflowError) as error:
                raise unsupported(name, f"its codec {codec.name!r} has wrong options ({error})") from None
    if dtype.hasobject != any(codec.name == TEXT for codec in codecs):
        raise unsupported(name, f"its codecs do not give values of the type {dtype}")


def unsupported(name: str, cause: str, kind: str = "unsupported") -> BadValueError:
    remedy = "Leave it out with cameras= and features=, or write it again with zarr's defaults."
    return BadValueError(f"{name}: {cause}.", kind=kind, file=name, remedy=remedy)


def _filter(codec: Codec) -> Any:
    import numcodecs

    found = numcodecs.get_codec({**codec.config, "id": codec.name})
    if any(each.kind not in "biuf" for each in vars(found).values() if isinstance(each, np.dtype)):
        raise ValueError("its types are not numbers")
    return found


_LIBRARY_ERRORS: tuple[type[Exception], ...] = (
    *(ValueError, RuntimeError, OSError, TypeError, LookupError, ArithmeticError, AssertionError),
    *(struct.error, zlib.error, lzma.LZMAError, CodecError),
)


def decoding(name: str) -> Translating[Exception]:
    """Blame the chunk `name` for what the libraries raise in the block."""

    def blamed(error: Exception) -> FramefeedError | None:
        return None if isinstance(error, FramefeedError) else damaged(name, f"it cannot be decoded: {error}")

    return Translating(_LIBRARY_ERRORS, blamed)


def encoded_limit(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """The most bytes that a chunk may have at any stage. A filter may store bytes as 64-bit floats."""
    return MAX_TEXT_BYTES if dtype.hasobject else 9 * math.prod(shape) * dtype.itemsize + (1 << 16)


def decode(
    data: Buffer, codecs: Sequence[Codec], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """A chunk's values in their stored order. `codecs` are in the order in which they encoded it."""
    size, most = math.prod(shape) * dtype.itemsize, min(MAX_CHUNK_BYTES, encoded_limit(shape, dtype))
    for position, codec in reversed(list(enumerate(codecs))):
        if codec.name == TEXT:
            return _texts(data, math.prod(shape)).reshape(shape)
        if codec.name in IMAGES:
            return _image(data, codec, shape, dtype)
        if codec.name in _DECOMPRESSORS:
            data = _DECOMPRESSORS[codec.name](data, most if position else size)
        else:
            data = np.frombuffer(_filter(codec).decode(data), np.uint8).data
        if len(data) > most:
            break
    if len(data) != size:
        raise ValueError(f"it holds {len(data):,} bytes, where its shape calls for {size:,}")
    return np.frombuffer(data, dtype).reshape(shape)


def _texts(data: Buffer, count: int) -> NDArray[Any]:
    """There is a u32 count, and then each text behind its u32 length."""
    if struct.unpack_from("<I", data)[0] != count or 4 * count > len(data):
        raise ValueError(f"it does not hold {count:,} texts")
    texts, at = np.empty(count, object), 4
    for number in range(count):
        begin, at = at + 4, at + 4 + struct.unpack_from("<I", data, at)[0]
        texts[number] = bytes(data[begin:at]).decode()
    if at > len(data):
        raise ValueError("its last text is cut off")
    return texts


def _image(data: Any, codec: Codec, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The writer drops a chunk's axes of length 1. Given `out`, imagecodecs refuses any other shape."""
    import imagecodecs

    out, option = np.empty(shape, dtype), codec.config.get
    if codec.name == "imagecodecs_jpegxl":
        pixels = imagecodecs.jpegxl_decode(
            data, keeporientation=option("keeporientation"), numthreads=1, out=out
        )
    elif codec.name == "imagecodecs_jpeg2k":
        _check_jpeg2k(data := bytes(data), out.size)
        pixels = imagecodecs.jpeg2k_decode(data, planar=option("planar"), numthreads=1, out=out)
    else:  # imagecodecs would paint over the end of a short JPEG.
        pixels = read_samples(data)
    if (pixels.squeeze().shape, pixels.dtype) != (out.squeeze().shape, dtype):
        raise ValueError(f"it holds {pixels.dtype} of shape {pixels.shape}, and not {dtype} of shape {shape}")
    return pixels.reshape(shape)


def _check_jpeg2k(data: bytes, values: int) -> None:
    """OpenJPEG allocates the picture that the SIZ marker declares before anything compares it with `out`.

    Older versions of imagecodecs also give a blurred picture for data that is cut off.
    """
    if not data.endswith(b"\xff\xd9"):
        raise ValueError("it is cut off before its end marker")
    at = data.index(b"\xff\x4f\xff\x51")
    right, bottom, left, top, channels = struct.unpack_from(">8xIIII16xH", data, at)
    if (right - left) * (bottom - top) * channels != values:
        raise ValueError(f"its picture is {right - left}x{bottom - top}, which is not its shape")
