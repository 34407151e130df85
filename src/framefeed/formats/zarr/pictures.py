"""A camera that is stored as an array: which arrays are pictures, and each slab of one as a stream."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.slabs import PictureLayout, Tiles
from framefeed.engine.slabs import SlabStream
from framefeed.errors import BadValueError, MissingFileError
from framefeed.formats.zarr.array import Slab, ZarrArray
from framefeed.formats.zarr.chunks import Chunk, PlainChunk, Rows
from framefeed.formats.zarr.codecs import unsupported
from framefeed.formats.zarr.metadata import ArraySpec
from framefeed.pixels.picture import MAX_PIXELS
from framefeed.storage.source import Buffer

# Keypoints and poses also end in an axis of 3, but their other axes are shorter than this.
_MIN_SIDE = 16
_CHANNELS = (1, 3, 4)
_SCALE_REMEDY = (
    "Pass white_level=1 or white_level=255, whichever is white. If it is no picture, name it in features=."
)


def picture_layout(spec: ArraySpec) -> PictureLayout | None:
    """How its rows would be pictures, or None if they cannot be. Colour of any type is given as 8 bits."""
    if (
        len(spec.shape) not in (3, 4)
        or spec.dtype is None
        or spec.dtype.kind not in "iuf"
        or 0 in spec.shape[1:]
    ):
        return None
    shape, tile = (*spec.shape[1:], 1)[:3], (*spec.chunk_shape[1:], 1)[:3]
    layout = PictureLayout(shape, tile, spec.dtype.str, shape[2] not in _CHANNELS)
    layout = replace(layout, dtype="|u1") if layout.planes_shape[0] == 3 else layout
    return layout if layout.is_picture else None


def is_usual_camera(path: str, spec: ArraySpec) -> bool:
    """Whether an array is taken for a camera though the user has not named it as one."""
    if (layout := picture_layout(spec)) is None:
        return False
    if len(spec.shape) == 4 and spec.dtype == np.uint8:
        return True
    return min(layout.planes_shape[1:]) >= _MIN_SIDE and (not layout.is_depth or "depth" in path.lower())


class ArrayCamera:
    """Thread-safe, and pickles. `white_level` is the user's, for colour that is not stored as uint8."""

    def __init__(self, array: ZarrArray, layout: PictureLayout, white_level: float | None) -> None:
        self.array, self.layout, self.shape = (
            array,
            layout,
            (1 if layout.is_depth else 3, *layout.planes_shape[1:]),
        )
        if self.shape[1] * self.shape[2] > MAX_PIXELS:
            raise unsupported(
                array.name, f"its pictures are past the limit of {MAX_PIXELS:,} pixels", "too_large"
            )
        self.is_converted = array.dtype.str != layout.dtype
        self.white_level = white_level if self.is_converted else None
        self.compression = (
            "+".join(each.name.removeprefix("imagecodecs_") for each in array.spec.codecs) or "raw"
        )

    def stream(self, number: int) -> SlabStream:
        """The pictures of the slab with this number."""
        return _SlabPictures(self, number, self.array.slab(number))

    def tile(self, position: int, values: NDArray[Any]) -> Buffer:
        """One row of the chunk at this position in its slab, as the layout takes it."""
        if not self.is_converted:
            return np.ascontiguousarray(values).data
        # What lies past the picture's edge may be anything.
        inside = tuple(slice(each.stop - each.start) for each in self.array.regions[position])
        tile, values = np.zeros(values.shape, np.uint8), values[inside]
        with np.errstate(all="ignore"):
            scale = self.white_level and 255 / self.white_level
            levels = np.rint(np.multiply(values, scale, dtype=np.float32)) if scale else values
            tile[inside] = levels
        if not np.array_equal(tile[inside], levels):
            due = f"from 0 to {self.white_level:g}" if self.white_level else "whole numbers from 0 to 255"
            raise self._wrong_scale(
                f"a picture has values from {values.min():g} to {values.max():g}, not {due}"
            )
        if not self.white_level and tile.max() == 1:
            raise self._wrong_scale("a picture has only 0 and 1, and 1 may be white or nearly black")
        return tile.data

    def _wrong_scale(self, cause: str) -> BadValueError:
        name = self.array.name
        return BadValueError(f"{name}: {cause}.", kind="bad_column", file=name, remedy=_SCALE_REMEDY)


class _SlabPictures(SlabStream):
    def __init__(self, camera: ArrayCamera, number: int, slab: Slab) -> None:
        self._camera, self._chunks = camera, list[Chunk]()
        rows, step = camera.array.spec.shape[0], camera.array.spec.chunk_shape[0]
        first, stop = number * step, min(rows, (number + 1) * step)
        for chunk in slab.chunks:
            if isinstance(chunk, MissingFileError):
                raise MissingFileError(
                    f"{chunk.detail} It has the pictures of rows {first:,} to {stop - 1:,}.",
                    kind=chunk.kind,
                    file=chunk.file,
                    remedy="Copy the store again, or choose other episodes=. If those pictures are black, "
                    "write the store with write_empty_chunks=True.",
                )
            self._chunks.append(chunk)
        together = min(stop - first, max(chunk.rows_together for chunk in self._chunks))
        super().__init__(camera.layout, stop - first, together, camera.compression)
        source = self._chunks[0].source
        self.name, self.identity = source.name, f"{slab.identity}|{camera.white_level}"
        self.is_raw = isinstance(self._chunks[0], PlainChunk) and not (
            source.is_remote or camera.is_converted
        )

    def fetch_tiles(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Tiles]]:
        return [partial(self._fetched, [each.start_read(*span) for each in self._chunks]) for span in spans]

    def _fetched(self, reads: list[Callable[[], Rows]]) -> Tiles:
        chunks, tile = [read() for read in reads], self._camera.tile
        return lambda row: [tile(position, rows(row, row + 1)[0]) for position, rows in enumerate(chunks)]
