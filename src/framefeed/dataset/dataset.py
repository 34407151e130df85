"""What every dataset shares: its loader, counters, image sizes and frame cache."""

import copy
import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from framefeed.arguments import checked_indices, of_kind, one_of
from framefeed.cache.folder import Files
from framefeed.cache.frames import FrameCache
from framefeed.counters import Counters
from framefeed.dataset.epoch import Epoch
from framefeed.dataset.items import Delivered, ImageTransforms, Item, ItemDataset, Read, Transform
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, counted, warn_of
from framefeed.loader.arrays import array_type_on, import_torch
from framefeed.loader.loader import Loader
from framefeed.pixels.augment import Augment
from framefeed.pixels.augmented import with_augment
from framefeed.pixels.convert import check_letterbox, checked_size
from framefeed.samples.indices import BatchIndices
from framefeed.samples.population import FIRST_DRAW, Population
from framefeed.samples.samples import CameraSpec, Samples
from framefeed.samples.spans import Spans
from framefeed.samples.stats import Stats, compute_stats
from framefeed.storage.cloud_config import Credentials

ImageSize: TypeAlias = tuple[int, int] | Mapping[str, tuple[int, int]] | None
Augments: TypeAlias = Augment | Mapping[str, Augment | None] | None


class Dataset(ItemDataset):
    """A front checks its arguments, opens a `SampleSource`, and calls this with the samples over it."""

    def __init__(
        self,
        samples: Samples,
        engine: Engine,
        array_type: str,
        image_transforms: ImageTransforms,
        storage_options: Mapping[str, Any] | None,
        population: Population | None = None,
    ) -> None:
        one_of("array_type", array_type, "torch", "numpy")
        if array_type == "torch":
            import_torch('array_type="torch"', 'pass array_type="numpy"')
        self._name = samples.source.name
        self._sample_spec = samples
        self._population = Population.whole(samples.source.edges) if population is None else population
        self._engine, self._epoch = engine, Epoch()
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
        `shard_sampler=True` shares out a sampler's order too. `weights`, one for each sample, say how often
        each comes. `on_error="skip"` leaves damaged samples out, with a warning.
        """
        return Loader(self, batch_size, shuffle, **options)

    def select(self, indices: Iterable[int] | slice) -> "Dataset":
        """A dataset of these samples, in this order, or of those that a boolean array marks.

        Windows still see their whole episodes, and `meta` still describes the whole. It shares this one's
        files, cache and counters, and has its own `image_transforms` and epoch from here on.
        """
        numbers, population = _chosen(indices, len(self), self._name), self._population
        if any(count not in (0, part.size) for part, count in zip(population.parts, population.counts)):
            warn_of(
                f"{self._name} draws from its sources by weight, and select keeps to the first epoch's draw. "
                "That may lack rows, and have others under several numbers. To split or filter, select "
                "from the sources, and mix those."
            )
        return self._selected(numbers)

    def _selected(self, numbers: Spans) -> "Dataset":
        if self._is_overridden or self._overrides("__len__"):
            return _Selection(copy.copy(self), numbers)
        part = copy.copy(self)
        part._population = self._population.select(numbers)
        return part

    def compute_stats(self) -> Stats:
        """Statistics of the columns over this dataset's samples, like `meta.stats`. No picture is read."""
        if self._is_overridden:
            warn_of(
                f"{self._name}: compute_stats reads the stored rows, and does not see what your subclass "
                "changes in its items. Compute the statistics of those keys from the items."
            )
        return self._stored_stats()

    def _stored_stats(self) -> Stats:
        return compute_stats(self._sample_spec, self._population.layout())

    def __add__(self, other: Any) -> Any:
        """The samples of this dataset, and then the other's."""
        # Mixtures are built on this class.
        return importlib.import_module("framefeed.mixture.mixture").joined(self, other)


def _chosen(indices: Any, count: int, source: str) -> Spans:
    given = indices
    try:
        if isinstance(indices, slice):
            given = np.arange(*indices.indices(count))
        elif not hasattr(indices, "shape") and not isinstance(indices, Mapping):
            given = list(indices)
        given = np.asarray(given)
    except (TypeError, ValueError):
        given = np.empty((), object)
    if given.dtype == bool and given.shape != (count,):
        raise BadValueError(f"{source}: select needs {count} booleans, not the shape {given.shape}.")
    numbers = (
        Spans.where(given)
        if given.dtype == bool
        else Spans.of(checked_indices(given, count, source, "sample"))
    )
    if not numbers.size:
        raise BadValueError(f"{source}: select was given no samples.")
    return numbers


class _Selection(Dataset):
    """Some samples of a user's subclass, whose methods must go on getting its own sample numbers."""

    def __init__(self, whole: Dataset, numbers: Spans) -> None:
        self._whole, self._numbers = whole, numbers
        self._name, self._engine, self._sample_spec = whole._name, whole._engine, whole._sample_spec
        self._array_type, self._credentials = whole._array_type, whole._credentials
        own = Spans.of(numbers.values() % len(whole._population))
        self._population = whole._population.select(own)
        self._epoch = whole._epoch.copied()
        self.set_image_transforms(whole.image_transforms)

    def __getattr__(self, name: str) -> Any:
        if name not in ("meta", "features", "fps", "root", "repo_id", "delta_timestamps"):
            raise AttributeError(f"A selection from a subclass has no {name!r}. Ask the whole dataset.")
        return getattr(self._whole, name)

    def __copy__(self) -> "_Selection":
        copied = _Selection(copy.copy(self._whole), self._numbers)
        copied._epoch = self._epoch.copied()
        return copied

    def __repr__(self) -> str:
        return f"{counted(len(self), 'sample')} of {self._whole!r}"

    @property
    def num_frames(self) -> int:
        return len(self)

    def set_image_transforms(self, image_transforms: ImageTransforms) -> None:
        self._whole.set_image_transforms(image_transforms)
        self.image_transforms = image_transforms

    def compute_stats(self) -> Stats:
        part = copy.copy(self._whole)
        part._population = self._population
        return part.compute_stats()

    def _transform_by_camera(self) -> dict[str, Transform]:
        return self._whole._transform_by_camera()

    @property
    def _is_overridden(self) -> bool:
        return True

    def _in_whole(self, picks: BatchIndices) -> BatchIndices:
        return picks.through(self._numbers)._replace(draw=FIRST_DRAW)

    def _readable(self, picks: BatchIndices) -> BatchIndices:
        return self._whole._readable(self._in_whole(picks))

    def _deliver(
        self, picks: BatchIndices, read: Callable[[BatchIndices, bool], Read], collate: bool
    ) -> Delivered:
        return self._whole._deliver(self._in_whole(picks), read, collate)

    def _finish(self, *arguments: Any) -> Read:
        return self._whole._finish(*arguments)

    def _plain_items(self, indices: Iterable[int]) -> list[Item]:
        numbers = self._rows(indices)
        items: list[Item] = self._read_batch(self._picks(numbers), False) if len(numbers) else []
        return items


def frame_cache(
    name: str,
    cache: int | str | None,
    cache_dir: str | os.PathLike[str] | None,
    frames: int,
    streams: int,
    look: "Look",
    cameras: Mapping[str, CameraSpec],
    files: Files,
) -> FrameCache:
    """`frames` is the most that can be asked for, and `streams` the most files or topics that hold them."""
    of_kind("cache_dir", cache_dir, str | os.PathLike, "a path")
    frame_bytes = sum(each.frame_bytes(is_held=True) for each in cameras.values()) // max(1, len(cameras))
    return FrameCache(name, cache, cache_dir, frames, streams, frame_bytes, repr(look.kept(cameras)), files)


@dataclass(frozen=True)
class Look:
    """The arguments that shape pictures, each for all cameras or by key."""

    image_size: ImageSize
    letterbox: bool | str
    augment: Augments
    channels_last: bool

    def applied(self, cameras: Mapping[str, CameraSpec], source: str) -> dict[str, CameraSpec]:
        check_letterbox(self.letterbox, self.image_size)
        one_of("channels_last", self.channels_last, False, True)
        sizes = _by_camera("image_size", self.image_size, cameras, cameras, source)
        colour = [key for key, camera in cameras.items() if not camera.is_depth]
        augments = _by_camera("augment", self.augment, colour, cameras, source)
        for each in augments.values():
            of_kind("augment", each, Augment, "an ff.Augment, or a dict of them by camera")
        shaped = {}
        for key, camera in cameras.items():
            size, is_last = checked_size(sizes.get(key)), bool(self.channels_last)
            pixels = replace(camera.pixels, size=size, letterbox=self.letterbox, channels_last=is_last)
            if augment := augments.get(key):
                pixels = with_augment(pixels, augment, camera.stored_size)
            shaped[key] = replace(camera, pixels=pixels)
        return shaped

    def kept(self, cameras: Mapping[str, CameraSpec]) -> object:
        """Whatever shapes the frames that a cache keeps of these cameras."""
        shrinks = {key: camera.pixels.shrink for key, camera in cameras.items() if camera.pixels.augment}
        return (self.image_size, self.letterbox, *([shrinks] if shrinks else []))


def _by_camera(
    name: str, given: Any, usual: Iterable[str], cameras: Mapping[str, CameraSpec], source: str
) -> Mapping[str, Any]:
    by_key = given if isinstance(given, Mapping) else dict.fromkeys(usual, given)
    if unknown := [key for key in by_key if key not in cameras]:
        raise BadValueError(f"{source}: {name} names {unknown}, but the cameras are {list(cameras)}.")
    return by_key


def chosen_cameras(cameras: Sequence[str] | None, available: list[str], source: str) -> list[str]:
    """Those of `available` that `cameras=` names, in their own order."""
    if cameras is None:
        return available
    of_kind("cameras", cameras, Iterable, "a list of camera names")
    names = [cameras] if isinstance(cameras, str) else list(cameras)
    if unknown := [name for name in names if name not in available]:
        raise BadValueError(f"{source}: there is no camera {unknown[0]!r}. Choose from {available}.")
    return [name for name in available if name in names]
