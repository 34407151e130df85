"""`Mixture`: several datasets as one, with a share of the samples for each."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from framefeed.arguments import IntArray, of_kind, whole_number
from framefeed.cache.frames import FrameCache
from framefeed.dataset.dataset import Augments, Dataset, ImageSize
from framefeed.dataset.items import ImageTransforms, Read, Transform
from framefeed.engine.engine import Engine
from framefeed.errors import BadTypeError, BadValueError, UnavailableError, counted, errors_within, warn_of
from framefeed.formats.ros.dataset import RecordingDataset
from framefeed.loader.arrays import import_torch
from framefeed.loader.batch import Decoded, Form, Stage
from framefeed.mixture.file import read_mixture_file
from framefeed.mixture.forms import agreed, check_frames, forms_of
from framefeed.mixture.meta import MixtureMetadata
from framefeed.mixture.parts import Part, Pictures, Rename, renamed, renames_of, with_cameras, with_windows
from framefeed.mixture.samples import MixedSamples, MixedSource
from framefeed.mixture.stats import computed_stats, stretches_of
from framefeed.mixture.transforms import Chains
from framefeed.samples.population import Population, apportioned
from framefeed.samples.stats import Stats
from framefeed.storage.cloud_config import Credentials

MAX_SAMPLES = 1 << 32
_MAX_POWER = 8


class Mixture(Dataset):
    """Samples of several datasets, which may differ in cameras, vector widths and rates, in one loader.

    Items add `dataset_index`. A camera that a source lacks is zeros, with `<key>_is_present` False. Vectors
    are padded with zeros to the widest, with `<key>_mask` True on real values. Thread-safe, survives a fork,
    and pickles. The caller owns every array that it returns.

    Args:
        datasets: Any of framefeed's, also selections and other mixtures. They are not changed.
        weights: Their shares of the samples. The default is by size.
        rename: For each, a dict from its keys to new names, or to None to drop them. Or one dict for all.
        samples: The length of an epoch. The default is the sources' total.
        size_power: In place of `weights`, shares by size to this power: 0 is even, and 1 is by size.

    The other arguments are a dataset's, in the keys after `rename`. Each takes the place of the sources' own
    setting, which holds where it is None. But `image_transforms` runs after theirs.
    """

    def __init__(
        self,
        datasets: Iterable[Dataset],
        weights: Iterable[float] | None = None,
        rename: Sequence[Rename | None] | Rename | None = None,
        samples: int | None = None,
        *,
        size_power: float | None = None,
        cameras: Sequence[str] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        delta_steps: Mapping[str, Iterable[int]] | None = None,
        image_size: ImageSize = None,
        letterbox: bool | str | None = None,
        augment: Augments = None,
        channels_last: bool | None = None,
        return_uint8: bool | None = None,
        image_transforms: ImageTransforms = None,
        cache: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        decode_parallelism: int | None = None,
    ) -> None:
        self._sources = sources = _checked_sources(datasets)
        self.datasets = list(sources)
        """By `dataset_index`."""
        labels = [f"source {number} ({each._name})" for number, each in enumerate(sources)]
        sizes = [len(each) for each in sources]
        shares = _shares(weights, size_power, sizes, labels)
        self.weights = [share / sum(shares) for share in shares]
        """Each source's share of the samples. They add up to 1."""
        samples = sum(sizes) if samples is None else whole_number("samples", samples, 1)
        if samples > MAX_SAMPLES:
            raise BadValueError(
                f"samples={samples} is past the limit of {MAX_SAMPLES:,}. Train for more epochs."
            )
        counts = apportioned(samples, shares)
        self.cumulative_sizes = list(accumulate(counts))
        """Where each source's sample numbers end."""

        own_parts = list(map(_parts_of, sources))
        keys = [dict.fromkeys(key for part in each for key in part.keys) for each in own_parts]
        self._renames = renames_of(rename, keys, labels)
        parts = [renamed(part, self._renames[n], n) for n, each in enumerate(own_parts) for part in each]
        parts = with_windows(parts, delta_timestamps, delta_steps)
        parts = Pictures(image_size, letterbox, augment, channels_last, return_uint8).applied(parts)
        parts = with_cameras(parts, cameras)
        self._leaves: list[Any] = [leaf for each in sources for leaf in getattr(each, "_leaves", [each])]
        """The dataset of each part."""
        columns, views = forms_of(parts, [leaf.meta.features for leaf in self._leaves])
        _check_depth_units(parts, self._leaves)
        engine, array_type = _one_engine(sources, labels, decode_parallelism)
        parts = _with_cache(parts, self._leaves, cache, cache_dir)

        name = f"the mixture of {sources[0]._name}" + f" and {len(sources) - 1} more" * (len(sources) > 1)
        self._source = source = MixedSource(name, parts, columns, views, engine.counters)
        self._as_made = Population.mixed([each._population for each in sources], shares, samples)
        super().__init__(MixedSamples(source), engine, array_type, image_transforms, None, self._as_made)
        self._credentials = _AllCredentials([each._credentials for each in sources if each._credentials])
        self._check_pictures()
        within = [share for each in sources for share in _shares_of_parts(each)]
        self.meta = MixtureMetadata(source, [leaf.meta for leaf in self._leaves], self.weights, within)
        self.features, self.fps = self.meta.features, self.meta.fps
        self._is_sum = False
        if unheard := [label for label, share, count in zip(labels, shares, counts) if share and not count]:
            cause = f"{unheard[0]} is never read, since its share of {samples:,} samples comes to none."
            warn_of(BadValueError(cause, kind="no_share", remedy="Raise its weight, or samples=."))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """The mixture that a TOML file describes. `options` take the place of what it says.

        They are this class's keyword arguments, and those that all sources should get, such as `array_type`.
        """
        file = read_mixture_file(path, options.get("storage_options"))
        arguments = file.arguments(**options)
        with errors_within(file.path):
            return cls(**arguments)

    def _check_pictures(self) -> None:
        parts, transforms = self._source.parts, self._chains()
        for key, view in self._source.views.items():
            if key not in transforms or len(set(view.frames.values())) == 1:
                check_frames(parts, key, view.frames)
                continue
            given = {
                number: transforms[key].of_zeros(number, view, self._array_type) for number in view.frames
            }
            forms = {
                n: f"{tuple(getattr(v, 'shape', ()))} {getattr(v, 'dtype', type(v))}"
                for n, v in given.items()
            }
            what, remedy = (
                f"the pictures of {key!r} differ after image_transforms",
                "Give the mixture image_size=.",
            )
            agreed(parts, forms, what, remedy, kind="mixed_sizes", camera=key)

    def _transforms_by_part(self) -> list[dict[str, tuple[Transform, ...]]]:
        """As the sources and this mixture have them now. Empty if none has any."""
        inner = [each._transforms_by_part() if isinstance(each, Mixture) else None for each in self._sources]
        if not any(inner) and all(each.image_transforms is None for each in (self, *self._sources)):
            return []
        chains = []
        for source, rename, by_part in zip(self._sources, self._renames, inner):
            if by_part is None:
                by_part = [{key: (each,) for key, each in source._transform_by_camera().items()}]
            for each in by_part or [{}] * len(_parts_of(source)):
                chains.append({rename.get(key, key): chain for key, chain in each.items()})
        last = {key: (each,) for key, each in super()._transform_by_camera().items()}
        return [
            {key: each.get(key, ()) + last.get(key, ()) for key in part.cameras}
            for part, each in zip(self._source.parts, chains)
        ]

    def _chains(self) -> dict[str, Chains]:
        by_part = self._transforms_by_part()
        return {
            key: Chains({number: by_part[number][key] for number in view.frames})
            for key, view in self._source.views.items()
            if any(each.get(key) for each in by_part)
        }

    def _transform_by_camera(self) -> dict[str, Transform]:
        return dict(self._chains())

    def _finish(
        self, rows: IntArray, form: Form, decoded: Decoded, next_stage: Callable[[bool], Stage]
    ) -> Read:
        if not form.staged:
            return super()._finish(rows, form, decoded, next_stage)
        chains, kind = self._chains(), self._array_type
        parts = self._source.parts_of(np.delete(rows, list(decoded.faults)))

        def transformed(is_last: bool) -> Stage:
            stage = next_stage(is_last)
            for place in range(len(stage)):  # In place, so that each full-size window is let go in turn.
                key, at = stage[place][:2]
                stage[place] = key, at, chains[key].apply(int(parts[at]), stage[place][2], kind)
            return stage

        read, faults = super()._finish(rows, form, decoded, transformed)
        for key, each in chains.items():
            each.blank(read, key, self._source.views[key], parts, kind)
        return read, faults

    def _stored_stats(self) -> Stats:
        """Of the columns' real values, with each source at its weight."""
        return computed_stats(self._source, self._population, _shares_of_parts(self))

    @property
    def num_frames(self) -> int:
        return len(self)

    @property
    def num_episodes(self) -> int:
        return self.meta.total_episodes

    def __repr__(self) -> str:
        return f"Mixture({counted(len(self._sources), 'source')}, {counted(len(self), 'sample')})"


class _AllCredentials(Credentials):
    def __init__(self, credentials: Sequence[Credentials]) -> None:
        self._credentials = credentials

    def can_travel(self) -> bool:
        return all(each.can_travel() for each in self._credentials)


def joined(first: Dataset, second: Any) -> Any:
    """`first + second`: a mixture with the samples of both in order, or else torch's `ConcatDataset`."""
    sources, operands = list[Any](), list[Any]((first, second))
    for each in operands:
        is_sum = isinstance(each, Mixture) and each._is_sum and each._population is each._as_made
        sources += each._sources if is_sum and each.image_transforms is None else [each]
    try:
        mixture = Mixture(sources)
    except (BadValueError, BadTypeError):
        with suppress(UnavailableError):
            return import_torch("", "").utils.data.ConcatDataset(operands)
        raise
    mixture._is_sum = True
    return mixture


def _checked_sources(datasets: Any) -> tuple[Dataset, ...]:
    if isinstance(datasets, Dataset | str | os.PathLike | Mapping) or not isinstance(datasets, Iterable):
        raise BadTypeError(
            f"datasets must be a list of datasets, not {datasets!r:.200}. For a file, use from_file."
        )
    if not (sources := tuple(datasets)):
        raise BadValueError("datasets is empty. Give one or more.")
    for number, each in enumerate(sources):
        if not isinstance(each, Dataset):
            raise BadTypeError(
                f"Source {number} must be one of framefeed's datasets, not {each!r:.200}. "
                "For some of a dataset's samples, use its select()."
            )
        if each._is_overridden or each._overrides("__len__"):
            raise BadTypeError(
                f"Source {number} ({each._name}) is of a subclass with its own __getitem__, __getitems__ or "
                "__len__. A mixture would not call those, since it decodes all sources together. Override "
                "them in a subclass of Mixture, where dataset_index tells the sources apart, or use torch's "
                "ConcatDataset."
            )
    return sources


def _is_number(value: Any, highest: float) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and bool(0 <= value <= highest)


def _shares(weights: Any, power: Any, sizes: list[int], labels: list[str]) -> list[float]:
    if not any(sizes):
        raise BadValueError("No source has any sample.")
    if weights is None:
        if power is not None and not _is_number(power, _MAX_POWER):
            raise BadValueError(
                f"size_power must be a number from 0 to {_MAX_POWER}, such as 0.5, not {power!r:.200}."
            )
        return [float(size) ** (1 if power is None else float(power)) if size else 0.0 for size in sizes]
    if power is not None:
        raise BadValueError("weights and size_power each give the shares. Leave one out.")
    given = weights.tolist() if hasattr(weights, "tolist") else weights
    given = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping | str) else []
    if len(given) != len(sizes) or not all(_is_number(each, 1e100) for each in given) or not any(given):
        raise BadValueError(
            f"weights must be a number from 0 for each of the {counted(len(sizes), 'source')}, "
            f"and not all 0, but is {weights!r:.200}."
        )
    for weight, size, label in zip(given, sizes, labels):
        if weight and not size:
            raise BadValueError(
                f"{label} has no samples, but a weight of {weight}. Leave it out, or make that 0."
            )
    return list(map(float, given))


def _parts_of(dataset: Any) -> Sequence[Part]:
    if isinstance(dataset, Mixture):
        return dataset._source.parts
    # That of recordings is how far a message may lie from its tick, and not an offset from the grid.
    tolerance_s = None if isinstance(dataset, RecordingDataset) else getattr(dataset, "tolerance_s", None)
    return [Part.of(dataset._sample_spec, dataset.meta.fps, dataset.counters, tolerance_s)]


def _shares_of_parts(dataset: Dataset) -> list[float]:
    if not isinstance(dataset, Mixture):
        return [1.0]
    if dataset._population is dataset._as_made:
        return dataset.meta._weights
    shares = [0.0] * len(dataset._source.parts)
    for each in stretches_of(dataset._source, dataset._population):
        shares[each.part] += each.samples / len(dataset)
    return shares


def _check_depth_units(parts: Sequence[Part], leaves: Sequence[Any]) -> None:
    for key in dict.fromkeys(key for part in parts for key, each in part.cameras.items() if each.is_depth):
        units = {n: leaves[n].depth_output_unit for n, part in enumerate(parts) if key in part.keys}
        agreed(
            parts, units, f"{key!r} differs in its unit", "Open them with one depth_output_unit.", camera=key
        )


def _one_engine(sources: Sequence[Dataset], labels: list[str], parallelism: int | None) -> tuple[Engine, str]:
    """And the sources' `array_type`. It keeps within each source's own `decode_parallelism`."""
    settings = [
        {
            "array_type": "numpy" if each._array_type == "numpy" else "torch",
            "device": f"cuda:{each._engine.device.place.index or 0}" if each._engine.device else "cpu",
            "hardware_decode": each._engine.hardware_decode if each._engine.device else "auto",
        }
        for each in sources
    ]
    for name, first in settings[0].items():
        for label, each in zip(labels, settings):
            if each[name] != first:
                raise BadValueError(
                    f"The sources cannot be mixed, since {labels[0]} has {name}={first!r}, and {label} has "
                    f"{each[name]!r}. Open them all with the same."
                )
    if parallelism is None:
        parallelism = min(filter(None, (each._engine._parallelism for each in sources)), default=None)
    return sources[0]._engine.another(parallelism), settings[0]["array_type"]


def _with_cache(parts: list[Part], leaves: Sequence[Any], size: int | str | None, folder: Any) -> list[Part]:
    """One cache for all, in place of any that they have."""
    of_kind("cache_dir", folder, str | os.PathLike, "a path")
    if size is None and folder is None:
        return parts
    contents = list({id(leaf._sample_spec): leaf._sample_spec.cache.contents for leaf in leaves}.values())
    cameras = [each for part in parts for each in part.cameras.values()]
    frame_bytes = sum(each.frame_bytes(is_held=True) for each in cameras) // max(1, len(cameras))
    kept = (each.pixels.before_augment for each in cameras)
    settings = repr(sorted({repr((each.size, each.letterbox, each.shrink)) for each in kept}))
    cache = FrameCache.of_several(contents, size, folder, frame_bytes, settings)
    return [replace(part, samples=replace(part.samples, cache=cache)) for part in parts]
