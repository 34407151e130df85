"""Decoded frames, and the options that shape them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, one_of
from framefeed.engine.engine import Engine
from framefeed.pixels.convert import PixelFormat, check_letterbox, checked_size


@dataclass(frozen=True, eq=False)
class Frames:
    """Pictures with their frame numbers and times. The caller owns the memory, and it pickles.

    Attributes:
        data: The pictures, of shape (N, channels, height, width): a NumPy array on the CPU, and a torch
            tensor on a GPU.
        indices: Each picture's frame number.
        timestamps_ns: When each picture shows, in nanoseconds.
    """

    data: Any
    indices: IntArray
    timestamps_ns: IntArray

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        indices = np.array2string(self.indices, threshold=8, separator=", ")
        return f"Frames(data={self.data.dtype}{tuple(self.data.shape)}, indices={indices})"


def pixel_format(
    image_size: Any, letterbox: bool, dtype: Any, *, rotate: bool, bgr: bool = False
) -> PixelFormat:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
    one_of("dtype", name, "uint8", "uint16")
    check_letterbox(letterbox, image_size)
    return PixelFormat("rgb" if name == "uint8" else "deep", checked_size(image_size), letterbox, bgr, rotate)


def no_frames(pixels: PixelFormat, engine: Engine) -> Frames:
    data = np.empty((0, 3, *(pixels.size or (0, 0))), np.uint8 if pixels.content == "rgb" else np.uint16)
    nothing = np.empty((2, 0), np.int64)
    return Frames(engine.device.receive(data) if engine.device else data, *nothing)
