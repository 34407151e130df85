"""What every dataset front shares: items, batches, the loader, image sizes and the frame cache."""

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from framefeed.arguments import IntArray, checked_indices, of_kind, one_of
from framefeed.counters import Counters
from framefeed.engine.cache import FrameCache
from framefeed.engine.engine import Engine
from framefeed.engine.pixels import PixelFormat, check_letterbox, checked_size
from framefeed.engine.store import FrameStore
from framefeed.errors import BadTypeError, BadValueError
from framefeed.loading.arrays import array_type_on, import_torch
from framefeed.loading.batch import Delivery, Gathered, PendingBatch
from framefeed.loading.loader import Loader

ImageSize: TypeAlias = tuple[int, int] | Mapping[str, tuple[int, int]] | None


class SampleDataset(ABC):
    """A map-style dataset of episodes. A front says which rows and frames make up each sample."""

    _edges: IntArray
    """Each episode's first sample, and then the number of samples."""
    _is_remote = False

    def __init__(
        self,
        name: str,
        engine: Engine,
        array_type: str,
        image_transforms: Callable[[Any], Any] | None,
    ) -> None:
        one_of("array_type", array_type, "torch", "numpy")
        if array_type == "torch":
            import_torch('array_type="torch"', 'pass array_type="numpy"')
        self._name = name
        self._engine = engine
        self._array_type = array_type_on(engine.device, array_type)
        self._cache: FrameCache | None = None
        self.set_image_transforms(image_transforms)

    @abstractmethod
    def _gather(self, rows: IntArray) -> Gathered:
        """The columns of these samples, and the frames that they need. Called from any thread."""

    def _use_cache(
        self, cache: int | str | None, cache_dir: str | os.PathLike[str] | None, frames: int, settings: object
    ) -> None:
        """`frames` is the most that can be asked for, and `settings` is whatever shapes them."""
        of_kind("cache_dir", cache_dir, str | os.PathLike, "a path")
        if cache is not None or cache_dir is not None:
            self._cache = FrameCache(self._name, cache, cache_dir, frames, repr(settings))

    @property
    def counters(self) -> Counters:
        return self._engine.counters

    @property
    def decode_routes(self) -> Mapping[str, str]:
        """On a GPU, the route that each stream read so far took, and why."""
        return self._engine.decode_routes

    def set_image_transforms(self, image_transforms: Callable[[Any], Any] | None) -> None:
        """Set what is called on each colour camera's whole window."""
        of_kind("image_transforms", image_transforms, Callable, "callable")
        self.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        self.image_transforms = None

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: Any) -> Any:
        """One item, or a list of items for a slice."""
        if isinstance(index, slice):
            return self.__getitems__(range(*index.indices(len(self))))
        try:
            index = operator.index(index)
        except TypeError:
            raise BadTypeError(f"{self._name}: a sample number must be an integer, not {index!r}.") from None
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """These items, read as one batch. torch's DataLoader calls this."""
        rows = self._rows(indices)
        items: list[dict[str, Any]] = self._plan(rows, False, self._cache).finish() if len(rows) else []
        return items

    def _rows(self, indices: Iterable[int]) -> IntArray:
        return checked_indices(indices, len(self), self._name, "sample")

    def _plan(self, rows: IntArray, collated: bool, store: FrameStore | None) -> PendingBatch:
        delivery = Delivery(self._array_type, collated, self.image_transforms)
        return PendingBatch(self._engine, self._gather(rows), delivery, store)

    def to_dataloader(self, batch_size: int = 1, shuffle: bool | str = False, **options: Any) -> Loader:
        """Collated batches, prefetched on threads.

        Takes torch DataLoader's usual arguments, and `seed`. `shuffle="blocks"` takes `block_size` and
        `pool_blocks`. Without a sampler, each rank of a distributed run gets its own share.
        """
        return Loader(self, batch_size, shuffle, **options)


def sized_formats(
    formats: dict[str, PixelFormat], image_size: ImageSize, letterbox: bool, source: str
) -> dict[str, PixelFormat]:
    """The cameras' formats with `image_size` applied, to all of them or by key."""
    check_letterbox(letterbox, image_size)
    sizes = image_size if isinstance(image_size, Mapping) else dict.fromkeys(formats, image_size)
    if unknown := [key for key in sizes if key not in formats]:
        raise BadValueError(f"{source}: image_size names {unknown}, but the cameras are {list(formats)}.")
    return {
        key: replace(pixels, size=checked_size(sizes.get(key)), letterbox=letterbox)
        for key, pixels in formats.items()
    }


def chosen_cameras(cameras: Sequence[str] | None, available: list[str], source: str) -> list[str]:
    """Those of `available` that `cameras=` names, in their own order."""
    if cameras is None:
        return available
    of_kind("cameras", cameras, Iterable, "a list of camera names")
    names = [cameras] if isinstance(cameras, str) else list(cameras)
    if unknown := [name for name in names if name not in available]:
        raise BadValueError(f"{source}: there is no camera {unknown[0]!r}. Choose from {available}.")
    return [name for name in available if name in names]
