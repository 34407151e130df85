"""Colour conversion and resizing of one picture, into planes.

FFmpeg converts and resizes its own frames, and its packed RGB defines our pixels. Pillow resizes pictures
that are arrays already, and depth takes the nearest sample.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, Protocol, TypeAlias

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from framefeed.arguments import whole_number
from framefeed.errors import BadValueError
from framefeed.pixels import kernel
from framefeed.pixels.augment import Augment
from framefeed.pixels.draws import whole_picture
from framefeed.pixels.picture import (
    AV_MAJOR,
    MAX_PIXELS,
    UPRIGHT,
    Adjustment,
    LabelPlanes,
    Orientation,
    PackedColour,
    Picture,
)
from framefeed.pixels.picture import Size as Size

Planes: TypeAlias = Sequence[NDArray[Any]] | NDArray[Any]
_Shortcut: TypeAlias = Callable[[av.VideoFrame], Planes]

TOP_LEFT = "top_left"
_PLANAR_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p", "gbrp")
# Two conversions of a smaller picture could agree by luck.
_FAIR_TRIAL_PIXELS = 4096
# A large mixture has dozens.
_KINDS_OF_PICTURE = 64


class ConvertedPlanes(np.ndarray[Any, Any]):
    """Planes that `convert` has made, kept for later. A second flip or resize would spoil them."""


class Converter(Protocol):
    """A GPU's conversion. Its pixels differ slightly, so its cached frames must come from it too."""

    @property
    def identity(self) -> str: ...

    def compact(self, picture: Picture, wanted: "PixelFormat", orientation: Orientation) -> Picture: ...


@dataclass(frozen=True)
class PixelFormat:
    """What a caller wants of each picture."""

    content: Literal["rgb", "deep", "depth"] = "rgb"
    """8-bit RGB; 16-bit RGB, or a grey stream's own values; or LeRobot's 12-bit depth codes."""
    size: Size | None = None
    letterbox: bool | str = False
    bgr: bool = False
    rotate: bool = True
    to_float: Callable[[NDArray[Any], NDArray[np.float32]], object] | None = None
    """Writes a plane's float32 values. None keeps the plane's own type."""
    converter: Converter | None = None
    channels_last: bool = False
    augment: Augment | None = None
    shrink: tuple[Size, Size] | None = None
    """Before they are augmented, pictures of the first size are brought down to the second."""
    adjustment: Adjustment | None = None
    """A `Camera`'s channel order, flips and crop."""
    depth_bits: int | None = None
    """The bits of a depth video's values, if they are known. A video with others is refused."""
    is_depth_assumed: bool = False
    """Whether nothing declares those bits. Caches of earlier releases may then hold rescaled values."""
    is_one_kind: bool = False
    """Whether colour is refused among depth, and depth or 16-bit grey video among colour."""
    declared_size: Size | None = None
    """The size that a letterboxed camera's pictures are said to have. Only the keys of caches rest on it."""

    @property
    def before_augment(self) -> "PixelFormat":
        """The form in which frames are kept, so that each epoch has fresh draws."""
        return replace(self, size=None, letterbox=False, augment=None) if self.augment else self

    @property
    def is_resized(self) -> bool:
        return bool(self.size or self.shrink)

    def turn(self, orientation: Orientation) -> Orientation:
        """What is done about a stream's orientation."""
        return orientation if self.rotate else UPRIGHT

    def frame_shape(self, channels: int, fitted: Size) -> tuple[int, ...]:
        size = self.size or fitted
        return (*size, channels) if self.channels_last else (channels, *size)

    def corner(self, fitted: Size) -> Size:
        """Where an upright picture begins in its frame."""
        height, width = self.size or fitted
        sides = 1 if self.letterbox == TOP_LEFT else 2
        return (height - fitted[0]) // sides, (width - fitted[1]) // sides


def unit_floats(plane: NDArray[Any], out: NDArray[np.float32]) -> None:
    """8-bit values as 0 to 1; deeper ones as they are."""
    if plane.dtype == np.uint8:
        np.divide(plane, np.float32(255), out=out)
    else:
        out[...] = plane


def checked_size(image_size: Any) -> Size | None:
    if image_size is None:
        return None
    if not isinstance(image_size, tuple | list) or len(image_size) != 2:
        raise BadValueError(f"image_size must be (height, width), not {image_size!r}.")
    height, width = (whole_number("Each side of image_size", side, 1) for side in image_size)
    if height * width > MAX_PIXELS:
        raise BadValueError(f"image_size {image_size!r} is past the limit of {MAX_PIXELS} pixels.")
    return height, width


def check_letterbox(letterbox: bool | str, image_size: Any) -> None:
    if isinstance(letterbox, str) and letterbox not in ("", TOP_LEFT):
        raise BadValueError(f"letterbox must be True, False or {TOP_LEFT!r}, not {letterbox!r:.200}.")
    if letterbox and image_size is None:
        raise BadValueError("letterbox pads to image_size, so give that too.")


def fitted_size(stored: Size, wanted: PixelFormat, orientation: Orientation) -> Size:
    """The size to scale a picture to, before it is turned upright and padded."""
    if wanted.size is None:
        return stored
    height, width = wanted.size[::-1] if orientation.transpose and wanted.rotate else wanted.size
    if wanted.letterbox:  # openpi, pi0 and SmolVLA round down, after this very arithmetic.
        ratio = max(stored[0] / height, stored[1] / width)
        return max(1, int(stored[0] / ratio)), max(1, int(stored[1] / ratio))
    return height, width


def check_depth_or_colour(picture: Picture, wanted: PixelFormat) -> None:
    is_depth = isinstance(picture, np.ndarray) and len(picture) == 1
    if wanted.is_one_kind and isinstance(picture, av.VideoFrame) and picture.format.name.startswith("gray16"):
        raise BadValueError(
            "it is 16-bit grey video, and would lose its values as 8-bit colour.",
            kind="unsupported",
            remedy="Give depth as 16-bit PNG files or as an array, or leave the camera out with cameras=.",
        )
    if wanted.is_one_kind and is_depth != (wanted.content == "depth"):
        kinds = ("depth", "colour or grey") if is_depth else ("colour or grey", "depth")
        raise BadValueError(
            "it is {}, but the camera's first picture is {}.".format(*kinds),
            kind="mixed_sizes",
            remedy="Keep depth in a camera of its own, or leave this part of it out.",
        )


def convert(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> Planes:
    """A picture's planes in RGB order, adjusted and at `fitted_size`. They are not yet turned upright."""
    if isinstance(picture, ConvertedPlanes):
        return picture
    check_depth_or_colour(picture, wanted)
    if isinstance(picture, PackedColour) and (wanted.size or wanted.content != "rgb"):
        picture = picture.as_frame()
    if isinstance(picture, np.ndarray):
        planes = _adjusted(picture, wanted, orientation)
    else:
        stored, adjustment = (picture.height, picture.width), wanted.adjustment
        # FFmpeg is quickest if it resizes as it converts. A crop must come first, as must a flip of depth.
        if adjustment is None or (wanted.content == "rgb" and not adjustment.crop):
            planes = _frame_planes(picture, wanted, fitted_size(stored, wanted, orientation))
            return _adjusted(planes, wanted, orientation)
        planes = _adjusted(_frame_planes(picture, wanted, stored), wanted, orientation)
    size = fitted_size(planes[0].shape, wanted, orientation)
    if isinstance(picture, av.VideoFrame) and wanted.content == "rgb" and size != planes[0].shape:
        greys = (av.VideoFrame.from_ndarray(np.ascontiguousarray(plane), "gray") for plane in planes)
        return [plane_view(reformat(grey, "gray", size).planes[0]) for grey in greys]
    return _resize(planes, size, wanted)


def _adjusted(planes: Planes, wanted: PixelFormat, orientation: Orientation) -> Planes:
    """The planes with a `Camera`'s changes, if there are any."""
    if wanted.adjustment is None:
        return planes
    spans, axes = wanted.adjustment.as_stored(planes[0].shape, wanted.turn(orientation))
    changed = [np.flip(plane[spans], axes) for plane in planes]
    if wanted.adjustment.swap_red_blue and len(changed) >= 3:
        changed[0], changed[2] = changed[2], changed[0]
    return changed


def _frame_planes(picture: av.VideoFrame, wanted: PixelFormat, size: Size) -> Planes:
    stored = picture.height, picture.width
    name = picture.format.name
    if wanted.content == "depth" or (wanted.content == "deep" and name.startswith("gray")):
        is_depth = wanted.content == "depth"
        bits = _depth_bits(picture, wanted) if is_depth else picture.format.components[0].bits
        grey = "gray" if bits == 8 else f"gray{bits}le"
        frame = picture if name == grey else reformat(picture, grey, stored)
        plane = plane_view(frame.planes[0], np.uint8 if bits == 8 else np.uint16)
        return _resize(plane.astype(np.uint16, copy=False)[None], size, wanted)
    if wanted.content == "deep":
        # Not packed: FFmpeg's rgb48 is wrong at odd widths.
        return _planar_rgb(picture, "gbrp16le", size, np.uint16)
    # Planar output saves a transposition that costs three times the conversion.
    if size != stored or (name in _PLANAR_FORMATS and _is_exact(_full_planar_rgb, picture)):
        return _planar_rgb(picture, "gbrp", size, np.uint8)
    return picture.to_ndarray().transpose(2, 0, 1)[::-1] if name == "bgr24" else _packed_rgb(picture)


def _depth_bits(picture: av.VideoFrame, wanted: PixelFormat) -> int:
    """Converting other pictures would rescale their values."""
    stored, bits = picture.format, wanted.depth_bits
    is_grey = stored.name.startswith("gray") or (bits == 12 and picture.color_range == kernel.FULL_RANGE)
    if bits and (stored.components[0].bits != bits or stored.is_rgb or not is_grey):
        raise BadValueError(
            f"the depth video is {stored.name}, where its metadata calls for {bits}-bit grey.",
            kind="unsupported",
            remedy='If it is 16-bit grey in millimetres, declare "video.pix_fmt": "gray16le". To go without '
            "the camera, pass cameras=.",
        )
    return bits or 12


def plane_view(plane: av.video.plane.VideoPlane, dtype: type[np.generic] = np.uint8) -> NDArray[Any]:
    strides = plane.line_size, 1 if dtype is np.uint8 else 2
    return np.ndarray((plane.height, plane.width), dtype, plane, 0, strides)  # type: ignore[arg-type]


def _planar_rgb(frame: av.VideoFrame, target: str, size: Size, dtype: type[np.generic]) -> Planes:
    green, blue, red = (plane_view(plane, dtype) for plane in reformat(frame, target, size).planes)
    return red, green, blue


def _packed_rgb(frame: av.VideoFrame) -> NDArray[Any]:
    return reformat(frame, "rgb24", (frame.height, frame.width)).to_ndarray().transpose(2, 0, 1)


def _full_planar_rgb(frame: av.VideoFrame) -> Planes:
    return _planar_rgb(frame, "gbrp", (frame.height, frame.width), np.uint8)


def _kernel_rgb(picture: Picture) -> NDArray[np.uint8]:
    size = (source := kernel.planes_of(picture))[2:4]
    planes, layout = np.empty((3, *size), np.uint8), (*size, 0, 0, *size, False, False)
    kernel.render([(source, whole_picture(size), 0, layout, planes, 0)])
    return planes


def contiguous(planes: Planes) -> NDArray[Any]:
    return _kernel_rgb(planes) if kernel.can_unpack(planes) else np.ascontiguousarray(planes)


def kernel_is_exact(frame: av.VideoFrame) -> bool:
    """Whether the kernel can make this frame's full-size RGB."""
    fits = frame.format.name in kernel.YUV_FORMATS and max(frame.height, frame.width) <= kernel.MAX_SIDE
    return fits and not kernel.why_missing and _is_exact(_kernel_rgb, frame)


def _is_exact(shortcut: _Shortcut, frame: av.VideoFrame) -> bool:
    """Whether a quicker conversion gives the very bytes of FFmpeg's packed RGB, for frames of this kind.

    That depends on the format, the size, the processor and FFmpeg's version, so each kind is tried on noise.
    """
    kind = frame.format.name, frame.height, frame.width, frame.colorspace, frame.color_range
    return not frame.interlaced_frame and _is_exact_on_noise(shortcut, *kind)


@lru_cache(maxsize=512)
def _is_exact_on_noise(
    shortcut: _Shortcut, name: str, height: int, width: int, colorspace: int, color_range: int
) -> bool:
    if height * width < _FAIR_TRIAL_PIXELS:
        return False
    noise = av.VideoFrame(width, height, name)
    noise.colorspace, noise.color_range = colorspace, color_range
    random = np.random.default_rng(0)
    for plane in noise.planes:
        plane.update(random.bytes(plane.buffer_size))
    return np.array_equal(shortcut(noise), _packed_rgb(noise))


class _Scalers(threading.local):
    """Each thread keeps a scaler for each kind of picture, since setting one up costs more than a frame."""

    def __init__(self) -> None:
        self.reformatter = lru_cache(maxsize=_KINDS_OF_PICTURE)(_new_reformatter)


def _new_reformatter(
    name: str, stored: Size, colorspace: int, color_range: int, target: str, size: Size
) -> tuple[VideoReformatter, dict[str, Any]]:
    options: dict[str, Any] = {"format": target, "height": size[0], "width": size[1]}
    if not target.startswith("gray"):
        kernel.check_matrix(colorspace)
        # Untagged, older FFmpeg squeezes RGB to 16-235 as it resizes.
        is_rgb = av.VideoFormat(name).is_rgb or name == "pal8"
        is_full = is_rgb or name.startswith(("yuvj", "gray"))
        options["src_color_range"] = kernel.FULL_RANGE if is_full else color_range
        options["dst_color_range"] = kernel.FULL_RANGE
        if AV_MAJOR < 17 and not is_rgb:
            # These versions apply the source's matrix only if the destination's differs, and RGB has none.
            # An RGB source that is resized would go to YUV by one matrix, and come back by the other.
            options["dst_colorspace"] = 5 if colorspace == 1 else 1
    if AV_MAJOR >= 17:
        options["threads"] = 1
    return VideoReformatter(), options


_scalers = _Scalers()


def reformat(frame: av.VideoFrame, target: str, size: Size) -> av.VideoFrame:
    """In place of PyAV's own method, whose scaler starts threads, and hangs a forked child that frees it."""
    stored = frame.height, frame.width
    reformatter, options = _scalers.reformatter(
        frame.format.name, stored, frame.colorspace, frame.color_range, target, size
    )
    return reformatter.reformat(frame, **options)


def _resize(planes: Planes, size: Size, wanted: PixelFormat) -> Planes:
    stored = planes[0].shape
    if stored == size:
        return planes
    if planes[0].dtype == np.uint8 and wanted.content == "rgb" and not isinstance(planes[0], LabelPlanes):
        from PIL import Image  # Late, since video needs no Pillow.

        if isinstance(planes, np.ndarray) and planes.strides == (1, 3 * stored[1], 3) and len(planes) == 3:
            packed = Image.fromarray(planes.transpose(1, 2, 0))  # It gives the same bytes in half the time.
            return np.asarray(packed.resize(size[::-1], Image.Resampling.BILINEAR)).transpose(2, 0, 1)
        return [np.asarray(Image.fromarray(p).resize(size[::-1], Image.Resampling.BILINEAR)) for p in planes]
    # Depth and labels take the nearest sample: a blend is a surface, or a class, that does not exist.
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(stored, size))
    return [plane[rows[:, None], columns] for plane in planes]
