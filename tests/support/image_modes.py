"""Image files in each of Pillow's modes, and with each way to ask for a turn."""

import io

import numpy as np
from PIL import Image, PngImagePlugin

from support.datasets import edit_column, make_dataset

_NOISE = np.random.default_rng(0).integers(0, 256, (16, 24, 4), np.uint8)
_RGB = Image.fromarray(_NOISE[..., :3].copy())
_DEEP = _NOISE[..., 0].astype(np.uint16) * 200
_XMP = '<rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="3"/>'


def _saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _turned(kind, orientation, image=_RGB):
    (exif := Image.Exif())[274] = orientation
    return _saved(image, kind, exif=exif)


def _with_text(name, text):
    (info := PngImagePlugin.PngInfo()).add_itxt(name, text)
    return _saved(_RGB, "PNG", pnginfo=info)


IMAGE_MODES = {
    **{f"{mode} PNG": _saved(_RGB.convert(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    **{f"{mode} TIFF": _saved(_RGB.convert(mode), "TIFF") for mode in ("1", "P", "CMYK", "I", "F")},
    **{f"{mode} JPEG": _saved(_RGB.convert(mode), "JPEG") for mode in ("L", "RGB", "CMYK")},
    "PA TIFF": _saved(_RGB.convert("P").convert("PA"), "TIFF"),
    "P BMP": _saved(_RGB.convert("P"), "BMP"),
    "P of 2 bits": _saved(_RGB.quantize(3), "PNG"),
    "P with transparency": _saved(_RGB.convert("P"), "PNG", transparency=0),
    "RGB with transparency": _saved(_RGB, "PNG", transparency=tuple(_NOISE[0, 0, :3].tolist())),
    "RGBA WEBP": _saved(Image.fromarray(_NOISE), "WEBP"),
    "16 bits": _saved(Image.fromarray(_DEEP), "PNG"),
    "16 bits, big-endian": _saved(Image.fromarray(_DEEP.astype(">u2")), "TIFF"),
    **{f"JPEG turned {number}": _turned("JPEG", number) for number in range(10)},
    **{f"{kind} turned {n}": _turned(kind, n) for kind in ("PNG", "WEBP", "TIFF") for n in (3, 6)},
    "P turned": _turned("PNG", 8, _RGB.convert("P")),
    "turned by XMP": _with_text("XML:com.adobe.xmp", _XMP),
    "other text": _with_text("Software", _XMP),
}


def write_images(root, files):
    """A dataset whose camera "cam" has these files."""
    make_dataset(root, lengths=(len(files),), videos=(), images=["cam"], size=_NOISE.shape[:2])
    rows = [{"bytes": data} for data in files]
    edit_column(root / "data/chunk-000/file-000.parquet", "cam", lambda _: rows)
    return root
