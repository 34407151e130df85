"""Pictures that are the rows of an array, which is stored in chunks, as HDF5 and Zarr store it.

Note [Slabs]
A chunk may hold several steps in time, and only a part of each picture. A slab is all the chunks that cover
the same steps, and a tile is one step of one chunk. A picture needs its whole slab, and the slab's other
pictures then cost little, so a slab is a GOP. Every packet of a run is the same `Slab` object, and its tag
says which picture to cut out. So the packets before a wanted one are skipped.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.decoder import Codec, CodecError, check_size
from framefeed.codecs.encodings import picture_of
from framefeed.codecs.stream import CodecConfig
from framefeed.pixels.picture import Picture
from framefeed.storage.source import Buffer

SLAB = "slab"
Tiles: TypeAlias = Callable[[int], Sequence[Buffer]]
"""From a frame's number to its tiles, in the C order of the grid of chunks. Each has its values in C order,
and is whole even where it reaches past the picture's edge. It raises `CodecError` for damage."""

_COLOUR = {1: "gray", 3: "rgb24", 4: "rgba"}
# The types of depth, each with the one that it is given in.
_DEPTH = {"u2": "u2", "i2": "i4", "i4": "i4", "f2": "f4", "f4": "f4", "f8": "f4"}


@dataclass(frozen=True)
class PictureLayout:
    """How the bytes of a picture's tiles make the picture."""

    shape: tuple[int, ...]
    """(height, width, channels), or (channels, height, width) if `channels_first`."""
    tile: tuple[int, ...]
    """A chunk's shape, without its axis of time."""
    dtype: str
    """NumPy's code with the byte order, such as "|u1" or ">u2"."""
    channels_first: bool = False

    @cached_property
    def planes_shape(self) -> tuple[int, ...]:
        """The channels, height and width as they are stored."""
        return self.shape if self.channels_first else (self.shape[2], *self.shape[:2])

    @cached_property
    def is_depth(self) -> bool:
        return self.planes_shape[0] == 1 and self.dtype[1:] in _DEPTH

    @property
    def is_picture(self) -> bool:
        """Whether it is depth, or else 8-bit grey, RGB or RGBA, which are all given as RGB."""
        return self.is_depth or (self.planes_shape[0] in _COLOUR and self.dtype[1:] == "u1")

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        return tuple(-(-side // part) for side, part in zip(self.shape, self.tile))

    @cached_property
    def tile_bytes(self) -> int:
        return math.prod(self.tile) * np.dtype(self.dtype).itemsize

    @cached_property
    def _checked_bytes(self) -> int:
        """Those of all its tiles, unless the picture is too large."""
        check_size(self.planes_shape[2], self.planes_shape[1])
        return math.prod(self.grid) * self.tile_bytes

    def picture(self, tiles: Sequence[Buffer]) -> Picture:
        """Colour is resized as every raw picture is."""
        if self.is_depth:
            return self.planes(tiles)
        channels, height, width = self.planes_shape
        return picture_of(
            _COLOUR[channels], width, height, self._stored(tiles).transpose(1, 2, 0).reshape(height, -1)
        )

    def planes(self, tiles: Sequence[Buffer]) -> NDArray[Any]:
        """One of depth, or else red, green and blue."""
        planes = self._stored(tiles)
        if self.is_depth:
            return planes.astype(_DEPTH[self.dtype[1:]])
        return planes[:3] if len(planes) > 1 else planes.repeat(3, axis=0)

    def _stored(self, tiles: Sequence[Buffer]) -> NDArray[Any]:
        due, data = self._checked_bytes, tiles[0] if len(tiles) == 1 else b"".join(tiles)
        if (size := memoryview(data).nbytes) != due:
            raise CodecError(f"its chunks hold {size} bytes of it, where its shape calls for {due}")
        if self.tile == self.shape:
            whole: NDArray[Any] = np.ndarray(self.shape, self.dtype, data)
            return whole if self.channels_first else whole.transpose(2, 0, 1)
        axes = (0, 3, 1, 4, 2, 5) if self.channels_first else (2, 5, 0, 3, 1, 4)
        values = np.frombuffer(data, self.dtype).reshape(*self.grid, *self.tile).transpose(axes)
        (a, b, c, d, e, f), (channels, height, width) = values.shape, self.planes_shape
        return values.reshape(a * b, c * d, e * f)[:channels, :height, :width]


@dataclass(frozen=True)
class Slab:
    """What stands for each packet of a run. See Note [Slabs]."""

    layout: PictureLayout
    tiles: Tiles

    def __len__(self) -> int:
        return 1  # An empty packet is a lost one.


class SlabCodec(Codec):
    needs_earlier_packets = False

    def __init__(self, config: CodecConfig) -> None:
        self.config = config

    def decode(self, data: Any, tag: int) -> list[tuple[int, Picture | None]]:
        return [] if data is None else [(tag, data.layout.picture(data.tiles(tag)))]

    def reset(self) -> None:
        pass
