"""One camera of a dataset: what is stored, and what each picture is turned into."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.pixels.augment import Augment
from framefeed.pixels.augmented import with_augment
from framefeed.pixels.camera import Camera, with_camera
from framefeed.pixels.convert import PixelFormat, Size, unit_floats


@dataclass(frozen=True)
class LiveDepth:
    """What a `Preprocessor` does to a depth camera's values. Each pair is a factor and a divisor."""

    whole_numbers: tuple[float, float] = (1, 1)
    floats: tuple[float, float] = (1, 1)
    limits: tuple[float, float] | None = None
    """The range of the result, where the dataset's encoding could hold no more."""

    def __call__(self, plane: NDArray[Any], out: NDArray[np.float32]) -> None:
        factor, divisor = self.floats if plane.dtype.kind == "f" else self.whole_numbers
        out[...] = plane
        out *= factor
        out /= divisor
        if self.limits:
            out.clip(*self.limits, out=out)


@dataclass(frozen=True)
class DepthValues:
    """Depth in `unit`, by the usual convention: stored whole numbers are millimetres, and floats metres."""

    unit: str
    scale: float | None = None
    """The metres that a stored value of 1 stands for, in place of the convention."""

    def __call__(self, plane: NDArray[Any], out: NDArray[np.float32]) -> None:
        out[...] = plane
        if self.scale:
            out *= self.scale * (1000 if self.unit == "mm" else 1)
        elif plane.dtype.kind == "f" and self.unit == "mm":
            out *= 1000
        elif plane.dtype.kind != "f" and self.unit == "m":
            out /= 1000

    def for_live(self) -> LiveDepth:
        per_metre = 1000 if self.unit == "mm" else 1
        if self.scale:
            return LiveDepth(*[(self.scale * per_metre, 1)] * 2)
        return LiveDepth((1, 1000 // per_metre), (per_metre, 1))


@dataclass(frozen=True)
class CameraSpec:
    pixels: PixelFormat
    stored_size: Size
    """As the source declares it, and after any `Camera`'s crop. Only estimates rest on it."""
    keeps_single_step: bool = False
    """Whether a window of one frame has a time axis. In lerobot, that of an image does, and a video's not."""
    is_video: bool = True
    """Whether its frames are held as YUV, which takes half the memory of an image's planes."""
    unit: str | None = None
    """The unit of a depth camera's values."""
    other_sizes: frozenset[Size] = frozenset()
    """The sizes that its pictures are known to have besides `stored_size`."""
    is_raw: bool = False
    """Whether its pictures are not video, but are decoded to FFmpeg's frames, and so resized by FFmpeg."""
    uncropped_sizes: tuple[Size, ...] = ()
    """The sizes of its pictures before a `Camera`'s crop, if there is one."""

    @classmethod
    def of_shape(cls, shape: tuple[int, ...], return_uint8: bool, depth_unit: str) -> Self:
        """The camera whose decoded pictures have this (channels, height, width). One channel is depth."""
        size = shape[1], shape[2]
        if shape[0] == 1:
            pixels = PixelFormat("depth", to_float=DepthValues(depth_unit), is_one_kind=True)
            return cls(pixels, size, unit=depth_unit)
        return cls(PixelFormat(to_float=None if return_uint8 else unit_floats, is_one_kind=True), size)

    @property
    def is_depth(self) -> bool:
        return self.pixels.content == "depth"

    @property
    def takes_any_size(self) -> bool:
        """Whether pictures of every size are resized to one. A crop may reach outside a small picture."""
        return bool(self.pixels.size) and not (self.pixels.adjustment and self.pixels.adjustment.crop)

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.pixels.frame_shape(1 if self.is_depth else 3, self.stored_size)

    @property
    def is_swapped(self) -> bool:
        """Whether a `Camera` exchanges the red and blue that its decoder gives."""
        return bool(self.pixels.adjustment and self.pixels.adjustment.swap_red_blue)

    def adjusted(self, camera: Camera, decoded_as: str = "rgb") -> Self:
        """The camera with these changes over those of any earlier `Camera`. Call `shaped` after it."""
        sizes = self.uncropped_sizes or (self.stored_size, *sorted(self.other_sizes))
        pixels, size = with_camera(self.pixels, camera, sizes[0], decoded_as=decoded_as)
        if not (pixels.adjustment and pixels.adjustment.crop):
            return replace(self, pixels=pixels)
        return replace(self, pixels=pixels, stored_size=size, uncropped_sizes=sizes, other_sizes=frozenset())

    def shaped(
        self, size: Size | None, letterbox: bool | str, augment: Augment | None, channels_last: bool
    ) -> Self:
        """The same camera with these settings in place of its own."""
        pixels = replace(self.pixels, size=size, letterbox=letterbox, channels_last=channels_last)
        pixels = replace(
            pixels, augment=None, shrink=None, declared_size=self.stored_size if letterbox else None
        )
        if augment:
            pixels = with_augment(pixels, augment, self.stored_size)
        if pixels.shrink and pixels.shrink[1] in self.other_sizes:
            # Pictures of that size would pass for shrunk ones, and take on the others' aspect.
            pixels = replace(pixels, shrink=None)
        return replace(self, pixels=pixels)

    def frame_bytes(self, *, is_held: bool) -> int:
        """About what a frame takes when it is held as YUV or planes, or else when it is finished."""
        pixels = self.pixels.before_augment if is_held else self.pixels
        height, width = pixels.size or (pixels.shrink[1] if pixels.shrink else self.stored_size)
        held_bits = 16 if self.is_depth else 12 if self.is_video and not pixels.size else 24
        bits = (1 if self.is_depth else 3) * (32 if pixels.to_float else 8)
        return max(1, height * width * (held_bits if is_held else bits) // 8)
