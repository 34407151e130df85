"""What every dataset shares: its loader, counters, image sizes and frame cache."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from framefeed.arguments import of_kind, one_of
from framefeed.counters import Counters
from framefeed.engine.cache import FrameCache
from framefeed.engine.engine import Engine
from framefeed.engine.pixels import PixelFormat, check_letterbox, checked_size
from framefeed.errors import BadValueError
from framefeed.loading.arrays import array_type_on, import_torch
from framefeed.loading.items import ImageTransforms, ItemDataset
from framefeed.loading.loader import Loader
from framefeed.loading.samples import Samples
from framefeed.storage.cloud_config import Credentials

ImageSize: TypeAlias = tuple[int, int] | Mapping[str, tuple[int, int]] | None


class SampleDataset(ItemDataset):
    """A front checks its arguments, opens a `SampleSource`, and calls this with the samples over it."""

    def __init__(
        self,
        samples: Samples,
        engine: Engine,
        array_type: str,
        image_transforms: ImageTransforms,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        one_of("array_type", array_type, "torch", "numpy")
        if array_type == "torch":
            import_torch('array_type="torch"', 'pass array_type="numpy"')
        self._name = samples.source.name
        self._sample_spec = samples
        self._engine = engine
        self._array_type = array_type_on(engine.device, array_type)
        self._credentials = Credentials(storage_options) if samples.source.is_remote else None
        self.set_image_transforms(image_transforms)

    @property
    def counters(self) -> Counters:
        return self._engine.counters

    @property
    def decode_routes(self) -> Mapping[str, str]:
        """On a GPU, the route that each stream read so far took, and why."""
        return self._engine.decode_routes

    def to_dataloader(self, batch_size: int = 1, shuffle: bool | str = False, **options: Any) -> Loader:
        """Collated batches, decoded ahead in helper processes.

        Takes torch DataLoader's usual arguments, and `seed`. `shuffle="blocks"` takes `block_size` and
        `pool_blocks`. Without a sampler, each rank of a distributed run gets its own share.
        """
        return Loader(self, batch_size, shuffle, **options)


def frame_cache(
    name: str,
    cache: int | str | None,
    cache_dir: str | os.PathLike[str] | None,
    frames: int,
    settings: object,
) -> FrameCache | None:
    """`frames` is the most that can be asked for, and `settings` is whatever shapes them."""
    of_kind("cache_dir", cache_dir, str | os.PathLike, "a path")
    if cache is None and cache_dir is None:
        return None
    return FrameCache(name, cache, cache_dir, frames, repr(settings))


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
