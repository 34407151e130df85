"""The kernel's programs as torch operations, for pictures that lie on a device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import avg_pool2d, interpolate

from framefeed.gpu.colour import MAX_SHRINK
from framefeed.gpu.device import Device
from framefeed.pixels.augment import Op
from framefeed.pixels.convert import Size

_WARP_BITS = 24


def augmented(
    pictures: Sequence[torch.Tensor], programs: NDArray[np.void], size: Size, device: Device
) -> torch.Tensor:
    """Each uint8 picture through its program. No value depends on the others."""
    crops = [
        picture[:, top : top + height, left : left + width]
        for picture, (top, left), (height, width) in zip(
            pictures, programs["begin"].astype(int).tolist(), programs["length"].astype(int).tolist()
        )
    ]
    frames = torch.stack([_resized(crop, size) for crop in crops])
    for kinds, amounts in zip(programs["kinds"].T, programs["amounts"].T):
        for op in set(kinds.tolist()) - {Op.NONE}:
            (chosen,) = (kinds == op).nonzero()
            given = (
                _warps(programs[chosen], size) if op == Op.WARP else amounts[chosen, None].astype(np.float32)
            )
            places, given_here = device.upload([chosen])[0], device.upload([given])[0][:, :, None, None]
            before = frames.index_select(0, places)
            after = (
                _warped(before, given_here) if op == Op.WARP else _levels(_COLOURS[op](before, given_here))
            )
            frames.index_copy_(0, places, after)
    return frames.to(torch.uint8)


def _levels(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(0, 255).round_()


def _resized(crop: torch.Tensor, size: Size) -> torch.Tensor:
    values = crop[None].float()
    while values.shape[2:] != size:
        step = [max(new, -(-old // MAX_SHRINK)) for old, new in zip(values.shape[2:], size)]
        values = interpolate(values, step, mode="bilinear", antialias=True)
    return _levels(values[0])


def _warps(programs: NDArray[np.void], size: Size) -> NDArray[np.int64]:
    """The whole numbers of `warp_of`, in native/prepare.c, so that each pixel takes the same sample."""
    y, x = ((1 - np.array(size)) / 2 - programs["shift"]).T
    cosine, sine = programs["cosine"], programs["sine"]
    parts = size[0] / 2 + x * sine + y * cosine, size[1] / 2 + x * cosine - y * sine, cosine, sine
    return np.asarray(np.floor(np.stack(parts, 1) * (1 << _WARP_BITS) + 0.5), np.int64)


def _warped(frames: torch.Tensor, warps: torch.Tensor) -> torch.Tensor:
    height, width = frames.shape[2:]
    y0, x0, cosine, sine = warps.chunk(4, 1)
    y, x = torch.arange(height, device=frames.device)[:, None], torch.arange(width, device=frames.device)
    rows, columns = (y0 + x * sine + y * cosine) >> _WARP_BITS, (x0 + x * cosine - y * sine) >> _WARP_BITS
    is_outside = (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)
    places = (rows * width + columns).masked_fill_(is_outside, 0).expand_as(frames).flatten(2)
    return frames.flatten(2).gather(2, places).view_as(frames).masked_fill_(is_outside, 0)


def _grey(frames: torch.Tensor) -> torch.Tensor:
    red, green, blue = frames.chunk(3, 1)
    return ((red * 77 + green * 150 + blue * 29 + 128) / 256).floor_()


def _blend(frames: torch.Tensor, base: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    return base + (frames - base) * amounts


def _contrast(frames: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    # Whole numbers add up to the same in any order.
    total, area = _grey(frames).sum((2, 3), keepdim=True, dtype=torch.int64), frames[0, 0].numel()
    return _blend(frames, ((total + area // 2) // area).float(), amounts)


def _hue(frames: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    """The hexagon of native/colour.h."""
    red, green, blue = frames.chunk(3, 1)
    least, most = frames.aminmax(dim=1, keepdim=True)
    side = most - least
    way = torch.where(most == green, 2 * side + blue - red, 4 * side + red - green)
    way = (torch.where(most == red, green - blue, way) + 6 * side * amounts) % (6 * side).clamp(min=1)
    rises = [(way - 3 * side).abs() - side, *(2 * side - (way - peak * side).abs() for peak in (2, 4))]
    return least + torch.cat(rises, 1).clamp_(min=0).minimum(side)


def _sharpness(frames: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    if min(frames.shape[2:]) > 2:
        inner = frames[:, :, 1:-1, 1:-1]
        blurred = ((avg_pool2d(frames, 3, 1, divisor_override=1) + 4 * inner) / 13).round_()
        inner.copy_(_blend(inner, blurred, amounts))
    return frames


_COLOURS: dict[float, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    Op.BRIGHTNESS: torch.mul,
    Op.CONTRAST: _contrast,
    Op.SATURATION: lambda frames, amounts: _blend(frames, _grey(frames), amounts),
    Op.HUE: _hue,
    Op.SHARPNESS: _sharpness,
}
