"""A mixture's TOML file. Each source is opened alone, so that a bad one does not hide the others."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from framefeed.arguments import checked_indices
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import chosen_cameras
from framefeed.errors import BadValueError, FramefeedError, counted, errors_within, or_fault
from framefeed.formats.lerobot.checks import LeRobotInspector
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.inspection.datasets import AS_STORED, PLAIN, DatasetInspector, samples_of, windows
from framefeed.inspection.inspector import CameraStreams, Inspector, ReadOptions
from framefeed.inspection.report import Checker
from framefeed.inspection.tracks import EpisodeTracks
from framefeed.mixture.file import MixtureFile, SourceEntry, read_mixture_file
from framefeed.mixture.mixture import Mixture

WINDOWS = ("delta_steps", "delta_timestamps")
_FORMS = {"recordings": "recordings", "clips": "clips", "paimon": "Paimon"}
# A command decodes on the CPU, and keeps nothing.
_NOT_FOR_COMMANDS = ("cache", "cache_dir", "device", "hardware_decode", "array_type")


def adjusted(file: MixtureFile, without: Collection[str], options: ReadOptions) -> MixtureFile:
    """With these options left out everywhere, and the user's `frames_by` and `tolerance_s` put in.

    That goes only to LeRobot datasets: a recording's `tolerance_s` is another thing.
    """
    changed = options.given("frames_by", "tolerance_s")

    def kept(options: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in options.items() if key not in without}

    sources = [
        replace(each, options=kept(each.options) | (changed if each.kind == "lerobot" else {}))
        for each in file.sources
    ]
    return replace(file, options=kept(file.options), sources=sources)


class MixtureSource:
    """`chosen` are the cameras to read, if not all, and `sizes` is the mixture's `image_size`."""

    def __init__(
        self,
        number: int,
        entry: SourceEntry,
        chosen: Collection[str] | None,
        sizes: Any,
        options: ReadOptions,
    ) -> None:
        self.number, self.name, self.entry = number, entry.name, entry
        self.rename = {old: new for old, new in entry.rename.items() if new is not None}
        self._chosen, self._sizes, self._options = chosen, sizes, options

    @cached_property
    def dataset(self) -> Dataset:
        """As the mixture reads it."""
        return self.entry.open(**self._options.common, array_type="numpy")

    @property
    def all_cameras(self) -> dict[str, str]:
        """From its own keys to the mixture's, but for those that are dropped."""
        names = {key: self.entry.rename.get(key, key) for key in samples_of(self.dataset).cameras}
        return {key: name for key, name in names.items() if name is not None}

    @property
    def cameras(self) -> dict[str, str]:
        chosen = self._chosen
        return {key: name for key, name in self.all_cameras.items() if chosen is None or name in chosen}

    def is_resized(self, camera: str) -> bool:
        is_named = not isinstance(self._sizes, Mapping) or self.rename.get(camera, camera) in self._sizes
        return bool((self._sizes and is_named) or samples_of(self.dataset).cameras[camera].pixels.size)

    @cached_property
    def inspector(self) -> DatasetInspector:
        kind, options, cameras = self.entry.kind, self.entry.options, list(self.cameras)
        stored = replace(self.entry, options={k: v for k, v in options.items() if k not in AS_STORED})

        def opener(**changes: Any) -> Dataset:
            return stored.open(**self._options.common, **changes)

        dataset: Any = self.dataset
        if kind != "lerobot":
            name = samples_of(dataset).source.name
            return DatasetInspector(name, _FORMS[kind], dataset.meta, opener, cameras, self._options)
        dataset = opener(**PLAIN) if "image_size" in options else dataset
        assert isinstance(dataset, LeRobotDataset)
        return LeRobotInspector.of(dataset, opener, cameras, self._options)


class MixtureInspector(Inspector):
    kind = noun = "mixture"

    def __init__(self, path: str, options: ReadOptions) -> None:
        self._file = file = adjusted(
            read_mixture_file(path, options.storage_options), _NOT_FOR_COMMANDS, options
        )
        super().__init__(file.path, options)
        self.refuse("A revision", options.revision, "one dataset")
        chosen = file.options.get("cameras") if options.cameras is None else options.cameras
        self._chosen = [chosen] if isinstance(chosen, str) else chosen
        if not isinstance(self._chosen, Collection | None) or isinstance(self._chosen, Mapping):
            raise BadValueError(f"{self.name}: cameras must be a list of keys, not {chosen!r:.200}.")
        sizes = file.options.get("image_size")
        self.parts = [
            MixtureSource(n, each, self._chosen, sizes, options) for n, each in enumerate(file.sources)
        ]

    @cached_property
    def _datasets(self) -> list[Dataset]:
        datasets = []
        for part in self.parts:
            with errors_within(f"{self.name}, source {part.number}"):
                datasets.append(part.dataset)
        return datasets

    @cached_property
    def cameras(self) -> list[str]:  # type: ignore[override]
        names = [name for part, _ in zip(self.parts, self._datasets) for name in part.all_cameras.values()]
        return chosen_cameras(self._chosen, list(dict.fromkeys(names)), self.name)

    def _mixed(self, options: Mapping[str, Any]) -> Mixture:
        datasets, entries = self._datasets, self._file.sources
        weights = [each.weight for each in entries if each.weight is not None] or None
        with errors_within(self.name):
            rename = [each.rename for each in entries]
            return Mixture(datasets, weights, rename, **{**options, "cameras": self._chosen})

    @cached_property
    def whole(self) -> Mixture | FramefeedError:
        """As the file describes it, or why its sources cannot be read together."""
        try:
            return self._mixed(self._file.options)
        except FramefeedError as error:
            return error

    def shares(self) -> list[float]:
        if isinstance(self.whole, FramefeedError):
            raise self.whole
        return self.whole.weights

    @property
    def colour_cameras(self) -> list[str]:
        return [
            name
            for part, dataset in zip(self.parts, self._datasets)
            for key, name in part.cameras.items()
            if not samples_of(dataset).cameras[key].is_depth
        ]

    def open_dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        """A source of clips keeps their length."""
        given = {key: each for key, each in self._file.options.items() if key not in WINDOWS}
        given |= {"return_uint8": True} | options
        clips = {name for part in self.parts if part.entry.kind == "clips" for name in part.cameras.values()}
        keys = {
            part.entry.rename.get(key, key)
            for part, dataset in zip(self.parts, self._datasets)
            for key in samples_of(dataset).source.column_keys
        }
        cameras = [key for key in self.cameras if key not in clips]
        return self._mixed(given | {"delta_steps": windows(keys, cameras, window, actions)})

    def facts(self) -> dict[str, Any]:
        return {"samples": None if isinstance(self.whole, FramefeedError) else len(self.whole)}

    def headline(self) -> str:
        samples = self.facts()["samples"]
        epoch = "" if samples is None else f", {counted(samples, 'sample')} an epoch"
        return f"mixture of {counted(len(self.parts), 'source')}{epoch}"

    @property
    def locations(self) -> list[str]:
        entries = self._file.sources
        lists = ([each.location] if isinstance(each.location, str) else each.location for each in entries)
        return [place for each in lists for place in each]

    def source(self, number: int) -> Inspector:
        if number >= len(self.parts):
            raise BadValueError(f"{self.name} has no source {number}. It has 0 to {len(self.parts) - 1}.")
        return self.parts[number].inspector

    def _only_source(self) -> Inspector:
        if len(self.parts) > 1:
            remedy = f"Choose one with --dataset-index, from 0 to {len(self.parts) - 1}."
            raise BadValueError(f"{self.name} has several sources.", remedy=remedy)
        return self.source(0)

    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        return self._only_source().camera_streams(camera, limit)

    def episode(self, number: int | None) -> EpisodeTracks:
        return self._only_source().episode(number)

    def source_of_sample(self, sample: int) -> tuple[MixtureSource, int]:
        """The source that a sample of the first epoch comes from, and its row there."""
        if isinstance(self.whole, FramefeedError):
            raise self.whole
        (row,) = self.whole.batch_driver().population.rows(
            checked_indices([sample], len(self.whole), self.name, "sample")
        )
        firsts = np.cumsum([0, *(samples_of(each).source.edges[-1] for each in self._datasets)])
        number = int(firsts.searchsorted(row, "right")) - 1
        return self.parts[number], int(row - firsts[number])

    def check(self, checker: Checker) -> list[int]:
        """Check that the sources can be mixed. A mixture has no episodes of its own."""
        if isinstance(self.whole, FramefeedError):
            self.whole.kind = self.whole.kind or "bad_mixture"
            checker.add(self.whole)
        return []

    def check_stats(self, checker: Checker) -> None:
        """Check that the sources' statistics can be merged."""
        if isinstance(self.whole, Mixture) and isinstance(
            error := or_fault(attrgetter("stats"), self.whole.meta), FramefeedError
        ):
            error.kind = error.kind or "bad_mixture"
            checker.add(error)
