"""`Mixture`: several datasets as one, with a share of the samples for each."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from framefeed.arguments import is_ordered, whole_number
from framefeed.cache.frames import Contents, FrameCache
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.epoch import Epoch
from framefeed.dataset.options import Augments, Cameras, ImageSize, ImageTransforms, Options, mean_frame_bytes
from framefeed.engine.engine import Engine
from framefeed.errors import BadTypeError, BadValueError, UnavailableError, counted, errors_within, warn_of
from framefeed.loader.arrays import import_torch
from framefeed.loader.driver import NO_TRANSFORMS, BatchDriver, Transforms
from framefeed.mixture.forms import forms_of
from framefeed.mixture.meta import MixtureMetadata, computed_stats, stretches_of
from framefeed.mixture.parts import (
    Leaf,
    Part,
    Rename,
    leaf_of,
    renamed,
    renames_of,
    with_cameras,
    with_pictures,
    with_windows,
)
from framefeed.mixture.samples import MixedSamples, MixedSource
from framefeed.mixture.transforms import MixedTransforms
from framefeed.samples.mapping import UserFunction
from framefeed.samples.meta import Stats
from framefeed.samples.population import Population, apportioned
from framefeed.samples.source import Description
from framefeed.samples.stats import derived_meta
from framefeed.samples.windows import Steps

MAX_SAMPLES = 1 << 32
_MAX_POWER = 8


class Mixture(Dataset):
    """Samples of several datasets, which may differ in cameras, vector widths and rates, in one loader.

    Items add `dataset_index`. A camera that a source lacks is zeros, with `<key>_is_present` False. Vectors
    are padded with zeros to the widest, with `<key>_mask` True on real values.

    Args:
        datasets: Any of framefeed's, also selections and other mixtures. They are not changed.
        weights: Their shares of the samples. The default is by size.
        rename: For each, a dict from its keys to new names, or to None to drop them. Or one dict for all.
        samples: The length of an epoch. The default is the sources' total.
        size_power: In place of `weights`, shares by size to this power: 0 is even, and 1 is by size.

    The other arguments are a dataset's, in the keys after `rename`. Each takes the place of the sources' own
    setting, which holds where it is None. But `image_transforms` runs after theirs.
    """

    meta: MixtureMetadata

    def __init__(
        self,
        datasets: Iterable[Dataset],
        weights: Iterable[float] | None = None,
        rename: Sequence[Rename | None] | Rename | None = None,
        samples: int | None = None,
        *,
        size_power: float | None = None,
        cameras: Cameras = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        delta_steps: Steps | None = None,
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
        options = Options.among(locals())
        self._sources = sources = _checked_sources(datasets)
        self.datasets = list(sources)
        """By `dataset_index`."""
        labels = [f"source {number} ({each._driver.name})" for number, each in enumerate(sources)]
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
        renames = renames_of(rename, keys, labels)
        parts = [renamed(part, renames[n], n) for n, each in enumerate(own_parts) for part in each]
        before, parts = parts, with_windows(parts, delta_timestamps, delta_steps)
        leaves = list(map(leaf_of, parts, before, (leaf for each in sources for leaf in _leaves_of(each))))
        self._leaves = leaves
        parts = with_cameras(with_pictures(parts, options), options.camera_names)
        columns, views = forms_of(parts, [leaf.meta.features for leaf in leaves])
        drivers = [each._driver for each in sources]
        engine = _one_engine(drivers, labels, decode_parallelism)
        contents = Contents.of_several(
            list({id(each): each for each in (leaf.description.contents for leaf in leaves)}.values())
        )
        parts = _with_cache(parts, contents, options)

        name = f"the mixture of {drivers[0].name}" + f" and {len(sources) - 1} more" * (len(sources) > 1)
        self._source = self._item_source = source = MixedSource(
            name, parts, columns, views, renames, engine.counters
        )
        """The latter has its parts as they are after any `map_columns` on the mixture itself."""
        self._as_made = Population.mixed([each.population for each in drivers], shares, samples)
        has_shares = weights is not None or size_power is not None
        self._as_made.has_shares = has_shares or any(each.population.has_shares for each in drivers)
        within = [share for each in sources for share in _shares_of_parts(each)]
        meta = MixtureMetadata(source, [leaf.meta for leaf in leaves], self.weights, within)
        mixed = MixedSamples.of(source)
        description = Description("mixture", source, meta, mixed.cameras, contents)
        credentials = [each for driver in drivers for each in driver.credentials]
        driver = BatchDriver(description, mixed, self._as_made, engine, drivers[0].array_type, credentials)
        super().__init__(description, options, driver)
        MixedTransforms(self._transforms().chains, source=source).check_pictures(driver.array_type)
        if unheard := [label for label, share, count in zip(labels, shares, counts) if share and not count]:
            cause = f"{unheard[0]} is never read, since its share of {samples:,} samples comes to none."
            warn_of(BadValueError(cause, kind="no_share", remedy="Raise its weight, or samples=."))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """The mixture that a TOML file describes.

        Args:
            path: The file's path or URL.
            **options: They take the place of what the file says. They are this class's keyword arguments,
                and those that all sources should get, such as `array_type`.
        """
        from framefeed.mixture.file import read_mixture_file  # It needs msgspec.

        file = read_mixture_file(path, options.get("storage_options"))
        arguments = file.arguments(**options)
        with errors_within(file.path):
            return cls(**arguments)

    def _transforms(self) -> Transforms:
        """Those of each source as they are now, and then the mixture's own."""
        inner, last = [each._transforms() for each in self._sources], super()._transforms().chains
        if not (last or any(each.chains for each in inner)):
            return NO_TRANSFORMS
        renamed_chains = [
            {rename.get(key, key): chain for key, chain in by_camera.items()}
            for source, rename, own in zip(self._sources, self._source.renames, inner)
            for by_camera in own.chains or [{}] * len(_leaves_of(source))
        ]
        chains = [
            {key: own.get(key, ()) + (last[0].get(key, ()) if last else ()) for key in part.cameras}
            for part, own in zip(self._source.parts, renamed_chains)
        ]
        return MixedTransforms(chains, source=self._source)

    def _mapped(self, functions: Sequence[UserFunction]) -> Self:
        """For statistics and for an outer mixture, each part also gets the merge and the functions."""
        mapped, source, parts = super()._mapped(functions), self._source, []
        samples = mapped._driver.samples
        assert samples.mapping and samples.mapping.trial
        drawn = {each.part: each.rows for each in stretches_of(source, self._driver.population)}
        for number, part in enumerate(source.parts):
            rows = drawn[number].at(np.zeros(3, np.int64))[0] if number in drawn else np.zeros(3, np.int64)
            mapping = replace(
                samples.mapping,
                before=partial(source.merge_one, number),
                trial=(samples.mapping.trial[0], rows),
            )
            own = part.samples.mapped(mapping, samples.gathered_forms)
            keys = {key: key for key in own.forms} | {key: part.keys[key] for key in part.cameras}
            parts.append(replace(part, samples=own, keys=keys))
        leaves = [
            leaf._replace(meta=derived_meta(leaf.description.meta, part.samples))
            for leaf, part in zip(self._leaves, parts)
        ]
        mapped._leaves, metas = leaves, [leaf.meta for leaf in leaves]
        mapped._item_source = source.changed(parts, *forms_of(parts, [meta.features for meta in metas]))
        mapped.meta = self.meta.over(mapped._item_source, metas)
        mapped.features = mapped.meta.features = {
            k: v for k, v in mapped.meta.features.items() if k in samples.mapping.layout or k in source.views
        }
        return mapped

    def _sample_stats(self, per_step: bool) -> Stats:
        """Of the columns' real values, with each source at its weight."""
        return computed_stats(self._item_source, self._driver.population, _shares_of_parts(self), per_step)

    def __repr__(self) -> str:
        return f"Mixture({counted(len(self._sources), 'source')}, {counted(len(self), 'sample')})"


class _Sum(Mixture):
    """`a + b`. It is put together on first use, so that adding up n datasets does not make n mixtures."""

    def __init__(self, terms: list[Any], witnesses: list[Any]) -> None:
        """`witnesses` are a few terms that have every key. What mixes with those mixes with all."""
        self._terms, self._witnesses, self._epoch = terms, witnesses, Epoch()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_terms" not in vars(self) or "_sources" in vars(self):
            raise AttributeError(f"'Mixture' object has no attribute {name!r}")
        self.__dict__ = vars(Mixture(self._terms)) | vars(self)
        return getattr(self, name)

    @property
    def is_just_its_terms(self) -> bool:
        is_changed = "_driver" in vars(self) and (
            self._driver.population is not self._as_made or self._item_source is not self._source
        )
        return not is_changed and vars(self).get("image_transforms") is None


def _concatenated(first: Dataset, second: Any) -> Any:
    """`first + second`: a mixture with the samples of both in order, or else torch's `ConcatDataset`."""
    terms, witnesses = list[Any](), list[Any]()
    for each in first, second:
        if isinstance(each, _Sum) and each.is_just_its_terms:
            terms, witnesses = terms + each._terms, witnesses + each._witnesses
        else:
            terms, witnesses = [*terms, each], [*witnesses, each]
    try:
        try:
            trial = Mixture(witnesses)
        except (BadValueError, BadTypeError):
            trial = Mixture(terms)  # Its refusal numbers the sources as the user does.
    except (BadValueError, BadTypeError) as refusal:
        with suppress(UnavailableError):
            joined = import_torch("", "").utils.data.ConcatDataset([first, second])
            warn_of(
                refusal.within(
                    "`+` gives torch's ConcatDataset, which has no to_dataloader, set_epoch or meta"
                ),
                stacklevel=3,
            )
            return joined
        raise
    holders = {key: part.number for part in reversed(trial._source.parts) for key in part.keys}
    return _Sum(terms, [trial.datasets[number] for number in sorted({*holders.values()})])


Dataset._concatenate = _concatenated


def _checked_sources(datasets: Any) -> tuple[Dataset, ...]:
    if isinstance(datasets, Dataset | os.PathLike) or not (
        isinstance(datasets, Iterable) and is_ordered(datasets)
    ):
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
        if each._changes_items or each._overrides("__len__"):
            raise BadTypeError(
                f"Source {number} ({each._driver.name}) is of a subclass with its own __getitem__, "
                "__getitems__ or __len__. A mixture would not call those, since it decodes all sources "
                "together. Override them in a subclass of Mixture, where dataset_index tells the sources "
                "apart, or use torch's ConcatDataset."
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
    given = list(given) if is_ordered(given) else []
    if len(given) != len(sizes) or not all(_is_number(each, 1e100) for each in given) or not any(given):
        raise BadValueError(
            f"weights must be a number from 0 for each of the {counted(len(sizes), 'source')}, "
            f"in their order, and not all 0, but is {weights!r:.200}."
        )
    for weight, size, label in zip(given, sizes, labels):
        if weight and not size:
            raise BadValueError(
                f"{label} has no samples, but a weight of {weight}. Leave it out, or make that 0."
            )
    return list(map(float, given))


def _parts_of(dataset: Dataset) -> Sequence[Part]:
    return dataset._item_source.parts if isinstance(dataset, Mixture) else [Part.of(dataset._driver)]


def _leaves_of(dataset: Dataset) -> Sequence[Leaf]:
    return (
        dataset._leaves if isinstance(dataset, Mixture) else [Leaf(dataset._driver.description, dataset.meta)]
    )


def _shares_of_parts(dataset: Dataset) -> list[float]:
    if not isinstance(dataset, Mixture):
        return [1.0]
    if dataset._driver.population is dataset._as_made:
        return dataset.meta._weights
    shares = [0.0] * len(dataset._source.parts)
    for each in stretches_of(dataset._source, dataset._driver.population):
        shares[each.part] += each.samples / len(dataset)
    return shares


def _one_engine(drivers: Sequence[BatchDriver], labels: list[str], parallelism: int | None) -> Engine:
    """It keeps within each source's own `decode_parallelism`."""
    settings = [
        {
            "array_type": "numpy" if each.array_type == "numpy" else "torch",
            "device": f"cuda:{each.engine.device.place.index or 0}" if each.engine.device else "cpu",
            "hardware_decode": each.engine.hardware_decode if each.engine.device else "auto",
        }
        for each in drivers
    ]
    for name, first in settings[0].items():
        for label, each in zip(labels, settings):
            if each[name] != first:
                raise BadValueError(
                    f"The sources cannot be mixed, since {labels[0]} has {name}={first!r}, and {label} has "
                    f"{each[name]!r}. Open them all with the same."
                )
    if parallelism is None:
        parallelism = min(filter(None, (each.engine._parallelism for each in drivers)), default=None)
    # One source that needs the CPU keeps the helpers for all.
    return min((each.engine for each in drivers), key=lambda each: each.may_use_nvdec).another(parallelism)


def _with_cache(parts: list[Part], contents: Contents, options: Options) -> list[Part]:
    """One cache for all, in place of any that they have."""
    if options.cache is None and options.cache_dir is None:
        return parts
    cameras = [each for part in parts for each in part.cameras.values()]
    kept = [each.pixels.before_augment for each in cameras]
    # The name of a cache's file is made from this text, so any change to it orphans stored frames.
    forms = {
        repr((each.size, each.letterbox, each.shrink, *filter(None, [each.adjustment]))) for each in kept
    }
    cache = FrameCache(
        contents, options.cache, options.cache_dir, mean_frame_bytes(cameras), repr(sorted(forms))
    )
    return [replace(part, samples=replace(part.samples, cache=cache)) for part in parts]
