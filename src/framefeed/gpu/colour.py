"""Colour conversion and resizing of a batch of pictures, as torch operations."""

from dataclasses import dataclass, replace

import av
import numpy as np
import torch
from torch.nn.functional import interpolate

from framefeed.gpu.device import Device
from framefeed.gpu.yuv import YuvFormat, on_host, yuv_format, yuv_planes
from framefeed.pixels.compact import compact, keeps_yuv
from framefeed.pixels.convert import PixelFormat, Size, fitted_size
from framefeed.pixels.kernel import LUMA_WEIGHTS
from framefeed.pixels.picture import Orientation, Picture

# torch's CUDA kernel keeps its filter in shared memory, and refuses to shrink by much more than this.
MAX_SHRINK = 64


def converted_on(device: Device, pixels: PixelFormat) -> PixelFormat:
    """The format for a stream that takes NVDEC. The GPU augments its pictures at their full size."""
    return replace(pixels, converter=DeviceConverter(device), shrink=None)


def convertible(picture: Picture, wanted: PixelFormat, orientation: Orientation) -> YuvFormat | None:
    """The picture's format if `to_rgb` makes what is wanted of it. Any other is converted on the CPU."""
    if isinstance(picture, np.ndarray) or wanted.content == "depth":
        return None
    stored = yuv_format(picture)
    if stored is None or stored.colorspace not in LUMA_WEIGHTS:
        return None
    size = converted_size(stored.size, wanted, orientation)
    return None if any(old > MAX_SHRINK * new for old, new in zip(stored.size, size)) else stored


def converted_size(stored: Size, wanted: PixelFormat, orientation: Orientation) -> Size:
    """The size that `converted` gives."""
    if wanted.adjustment:
        rows, columns = wanted.adjustment.as_stored(stored, wanted.turn(orientation))[0]
        stored = rows.stop - rows.start, columns.stop - columns.start
    return fitted_size(stored, wanted, orientation)


def converted(
    luma: torch.Tensor, chroma: torch.Tensor, stored: YuvFormat, wanted: PixelFormat, orientation: Orientation
) -> torch.Tensor:
    """What `convert` does on the CPU, for a batch of pictures. The shapes are those of `to_rgb`."""
    size, adjustment = converted_size(stored.size, wanted, orientation), wanted.adjustment
    is_cropped = adjustment and adjustment.crop
    rgb = to_rgb(luma, chroma, stored, stored.size if is_cropped else size, deep=wanted.content == "deep")
    if adjustment is None:
        return rgb
    spans, axes = adjustment.as_stored((rgb.shape[2], rgb.shape[3]), wanted.turn(orientation))
    rgb = rgb[:, :, *spans].flip([*axes, 1] if adjustment.swap_red_blue else axes)
    return rgb if rgb.shape[2:] == size else _resized(rgb.float(), size).round_().to(torch.uint8)


def to_rgb(
    luma: torch.Tensor, chroma: torch.Tensor, stored: YuvFormat, size: Size, *, deep: bool
) -> torch.Tensor:
    """From (N, 1, H, W) and (N, 2, h, w) to (N, 3, *size): uint8, or the bits of uint16 as int16.

    No value depends on N, and there is no matrix product for autocast or TF32 to round.
    """
    bits, top = stored.bits, 65535 if deep else 255
    step = 1 << bits - 8
    black, luma_span, chroma_span = 16 * step, 219 * step, 224 * step
    if stored.full_range:
        black, luma_span, chroma_span = 0, (1 << bits) - 1, (1 << bits) - 1
    y = _resized(luma.float(), size).sub_(black).mul_(top / luma_span)[:, 0]
    u, v = _spread(chroma.float().sub_(128 * step).mul_(top / chroma_span), stored, size, deep).unbind(1)
    red, blue = LUMA_WEIGHTS[stored.colorspace]
    v, u = v * (2 - 2 * red), u * (2 - 2 * blue)
    green = y - v * (red / (1 - red - blue)) - u * (blue / (1 - red - blue))
    rgb = torch.stack([v.add_(y), green, u.add_(y)], 1).clamp_(0, top).round_()
    return rgb.to(torch.int32).to(torch.int16) if deep else rgb.to(torch.uint8)


def _resized(planes: torch.Tensor, size: Size) -> torch.Tensor:
    """FFmpeg's bilinear filter widens as it shrinks, which torch calls antialiasing."""
    return planes if planes.shape[2:] == size else interpolate(planes, size, mode="bilinear", antialias=True)


def _spread(chroma: torch.Tensor, stored: YuvFormat, size: Size, deep: bool) -> torch.Tensor:
    """Chroma for every output pixel. FFmpeg repeats samples in some cases and blends them in others.

    The two differ by tens of levels at a coloured edge, so this makes the same choice.
    """
    if deep or size != stored.size:
        return _resized(chroma, size)
    if stored.bits > 8:
        chroma = _resized(chroma, (size[0], size[1] // 2))
    doubled = chroma[:, :, :, None, :, None].expand(-1, -1, -1, size[0] // chroma.shape[2], -1, 2)
    return doubled.flatten(4).flatten(2, 3)


@dataclass(frozen=True)
class DeviceConverter:
    """Makes the form in which a frame is kept, such that a hit gives the very pixels of a miss."""

    device: Device

    @property
    def identity(self) -> str:
        return f"torch {torch.__version__} on {self.device.model}"

    def compact(self, picture: Picture, wanted: PixelFormat, orientation: Orientation) -> Picture:
        if isinstance(picture, np.ndarray) or not (stored := convertible(picture, wanted, orientation)):
            host = picture if isinstance(picture, np.ndarray) else on_host(picture, self.device)
            return compact(host, replace(wanted, converter=None), orientation)
        is_whole = not wanted.adjustment and fitted_size(stored.size, wanted, orientation) == stored.size
        if is_whole and stored.bits == 8:
            frame: av.VideoFrame = on_host(picture, self.device)
            if keeps_yuv(frame, wanted, orientation):
                return frame
        with self.device.working():
            y, u, v = yuv_planes(picture, stored.bits, self.device)
            planes = converted(y[None, None], torch.stack([u, v])[None], stored, wanted, orientation)[0].cpu()
        return planes.numpy().view(np.uint16 if wanted.content == "deep" else np.uint8)
