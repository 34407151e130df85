"""The inspector of a mixture. Each source is opened alone, so that a bad one does not hide the others."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from framefeed.arguments import checked_indices
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Options, chosen_cameras
from framefeed.errors import BadValueError, FramefeedError, counted, errors_within, or_fault
from framefeed.formats.registry import format_of
from framefeed.inspection.datasets import DatasetInspector, windows
from framefeed.inspection.inspector import CameraStreams, Inspector, ReadOptions
from framefeed.inspection.report import Checker
from framefeed.inspection.tracks import EpisodeTracks
from framefeed.mixture.file import read_mixture_file
from framefeed.mixture.mixture import Mixture
from framefeed.mixture.samples import MixedSource
from framefeed.pixels.camera import Camera
from framefeed.samples.camera import CameraSpec

WINDOWS = ("delta_steps", "delta_timestamps")
# A command decodes on the CPU, and keeps nothing.
_NOT_FOR_COMMANDS = ("cache", "cache_dir", "device", "hardware_decode", "array_type")


def inspector_of(dataset: Dataset, options: ReadOptions) -> Inspector:
    """The inspector of an open dataset: a mixture's, its format's own, or the general one."""
    # A subclass may number its samples in its own way, so a selection from one stands for the whole.
    while (whole := getattr(dataset.batch_driver(), "dataset", dataset)) is not dataset:
        dataset = whole
    if isinstance(dataset, Mixture):
        return OpenMixtureInspector(dataset, options)
    own = (found := format_of(dataset)) and found.dataset_inspector
    return (resolve_name(own) if own else DatasetInspector)(dataset, options)


@dataclass(frozen=True)
class MixtureSource:
    """One source of a mixture, which is opened on first use."""

    number: int
    name: str
    open: Callable[[], Dataset]
    rename: Mapping[str, str | None]
    is_resized: Callable[[str, CameraSpec], bool]
    """Whether the mixture takes pictures of any size, from its key for a camera and the source's own."""
    options: ReadOptions
    """The mixture's options, with its keys for the chosen cameras."""
    adjustments: Mapping[str, Camera] = field(default_factory=dict)
    """The mixture's `Camera`s, by its keys."""

    @property
    def all_cameras(self) -> dict[str, str]:
        """From the source's own keys to the mixture's, but for the cameras that are dropped."""
        names = {key: self.rename.get(key, key) for key in self.open().batch_driver().samples.cameras}
        return {key: name for key, name in names.items() if name is not None}

    @property
    def cameras(self) -> dict[str, str]:
        chosen = self.options.cameras
        return {key: name for key, name in self.all_cameras.items() if chosen is None or name in chosen}

    def inspector(self) -> Inspector:
        inspector = inspector_of(self.open(), replace(self.options, cameras=list(self.cameras)))
        own, given = self.open().batch_driver().samples.cameras, self.adjustments
        inspector.resized = {key for key, name in self.cameras.items() if self.is_resized(name, own[key])}
        inspector.adjustments = {key: given[name] for key, name in self.cameras.items() if name in given}
        return inspector


class MixtureInspector(Inspector):
    kind = noun = "mixture"
    sources: Sequence[MixtureSource]
    mixture: Mixture | FramefeedError
    """The mixture, or the reason why its sources cannot be read together."""

    def opened(self) -> Mixture:
        if isinstance(self.mixture, FramefeedError):
            raise self.mixture
        return self.mixture

    def facts(self) -> dict[str, Any]:
        return {"samples": len(self.mixture) if isinstance(self.mixture, Mixture) else None}

    def headline(self) -> str:
        samples = self.facts()["samples"]
        epoch = "" if samples is None else f", {counted(samples, 'sample')} an epoch"
        return f"mixture of {counted(len(self.sources), 'source')}{epoch}"

    def source(self, number: int | None) -> Inspector:
        """The inspector of this source, or else of the only one."""
        last = len(self.sources) - 1
        if number is None and last:
            remedy = f"Choose one with --dataset-index, from 0 to {last}."
            raise BadValueError(f"{self.name} has several sources.", remedy=remedy)
        if (number or 0) > last:
            raise BadValueError(f"{self.name} has no source {number}. It has 0 to {last}.")
        inspector = self.sources[number or 0].inspector()
        inspector.locations += self.locations
        return inspector

    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        return self.source(None).camera_streams(camera, limit)

    def episode(self, number: int | None) -> EpisodeTracks:
        return self.source(None).episode(number)

    def source_of_sample(self, sample: int) -> tuple[MixtureSource, int]:
        """The source that a sample of the first epoch comes from, and the sample's row there."""
        population = self.opened().batch_driver().population
        (row,) = population.rows(checked_indices([sample], len(population), self.name, "sample"))
        firsts = np.cumsum(
            [0, *(each.open().batch_driver().samples.source.edges[-1] for each in self.sources)]
        )
        number = int(firsts.searchsorted(row, "right")) - 1
        return self.sources[number], int(row - firsts[number])

    def check(self, checker: Checker) -> list[int]:
        """Check that the sources can be mixed, and that their statistics can be merged."""
        try:
            _ = self.opened().meta.stats
        except FramefeedError as error:
            error.kind = error.kind or "bad_mixture"
            checker.add(error)
        return []


class OpenMixtureInspector(MixtureInspector):
    """A mixture that was built in Python."""

    def __init__(self, mixture: Mixture, options: ReadOptions) -> None:
        driver, self.mixture = mixture.batch_driver(), mixture
        super().__init__(driver.name, options)
        self.cameras = chosen_cameras(options.cameras, list(driver.samples.cameras), self.name)
        mixed, options = driver.samples.source, replace(options, cameras=self.cameras)
        assert isinstance(mixed, MixedSource)

        def is_resized(number: int, key: str, _: CameraSpec) -> bool:
            cameras = (part.cameras.get(key) for part in mixed.parts if part.number == number)
            return key in self.resized or all(each.takes_any_size for each in cameras if each)

        self.sources = [
            MixtureSource(
                n,
                each.batch_driver().name,
                partial(mixture.datasets.__getitem__, n),
                mixed.renames[n],
                partial(is_resized, n),
                options,
            )
            for n, each in enumerate(mixture.datasets)
        ]


class MixtureFileInspector(MixtureInspector):
    """A mixture's TOML file."""

    def __init__(self, path: str, options: ReadOptions) -> None:
        file = read_mixture_file(path, options.storage_options)
        self._file = file = file.adjusted(_NOT_FOR_COMMANDS, options.frames_by, options.tolerance_s)
        self._chosen = file.options.get("cameras")
        adjustments = Options(cameras=self._chosen).adjustments
        if options.cameras is not None:
            given = [options.cameras] if isinstance(options.cameras, str) else options.cameras
            self._chosen = [adjustments.get(key, key) for key in given]
        listed = [self._chosen] if isinstance(self._chosen, str) else self._chosen
        names = Options(cameras=listed).camera_names
        super().__init__(file.path, replace(options, cameras=names))
        self.refuse("A revision", options.revision, "one dataset")
        if not isinstance(names, Collection | None) or isinstance(names, Mapping):
            raise BadValueError(f"{self.name}: cameras must be a list of keys, not {self._chosen!r:.200}.")
        places = (each.location for each in file.sources)
        self.locations = [place for each in places for place in ([each] if isinstance(each, str) else each)]
        sizes = file.options.get("image_size")

        def is_resized(key: str, own: CameraSpec) -> bool:
            is_sized = own.pixels.size or (key in sizes if isinstance(sizes, Mapping) else sizes)
            is_cropped = own.uncropped_sizes or (key in adjustments and adjustments[key].crop)
            return bool(is_sized and not is_cropped)

        self.sources = [
            MixtureSource(
                n,
                each.name,
                cache(partial(each.open, **options.common, array_type="numpy")),
                each.rename,
                is_resized,
                self.options,
                adjustments,
            )
            for n, each in enumerate(file.sources)
        ]

    def _datasets(self) -> list[Dataset]:
        datasets = []
        for source in self.sources:
            with errors_within(f"{self.name}, source {source.number}"):
                datasets.append(source.open())
        return datasets

    def _mixed(self, options: Mapping[str, Any]) -> Mixture:
        datasets, entries = self._datasets(), self._file.sources
        weights = [each.weight for each in entries if each.weight is not None] or None
        with errors_within(self.name):
            rename = [each.rename for each in entries]
            return Mixture(datasets, weights, rename, **{**options, "cameras": self._chosen})

    @cached_property
    def mixture(self) -> Mixture | FramefeedError:  # type: ignore[override]
        return or_fault(self._mixed, self._file.options)

    @cached_property
    def cameras(self) -> list[str]:  # type: ignore[override]
        self._datasets()  # This names any source that cannot be opened.
        names = [name for source in self.sources for name in source.all_cameras.values()]
        return chosen_cameras(self.options.cameras, list(dict.fromkeys(names)), self.name)

    @property
    def colour_cameras(self) -> list[str]:
        return [each.cameras[key] for each in self.sources for key in each.inspector().colour_cameras]

    def open_dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        """A source whose format fixes its windows, as clips do, keeps them."""
        columns, fixed = set[str | None](), set[str]()
        for source, dataset in zip(self.sources, self._datasets()):
            description = dataset.batch_driver().description
            columns.update(source.rename.get(key, key) for key in description.source.column_keys)
            fixed.update(source.cameras.values() if description.steps else ())
        steps = windows(columns, [key for key in self.cameras if key not in fixed], window, actions)
        given = {key: each for key, each in self._file.options.items() if key not in WINDOWS}
        return self._mixed(given | {"return_uint8": True, "delta_steps": steps} | options)
