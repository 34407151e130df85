"""A mixture's TOML file. Each source is opened alone, so that a bad one does not hide the others."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.arguments import checked_indices
from framefeed.dataset.dataset import Dataset, chosen_cameras
from framefeed.errors import BadValueError, FramefeedError, counted, errors_within
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot.videos import Matching
from framefeed.mixture.file import MixtureFile, SourceEntry, read_mixture_file
from framefeed.mixture.mixture import Mixture
from framefeed.tools.kinds.lerobot import LeRobotSubject
from framefeed.tools.kinds.samples import AS_STORED, PLAIN, SamplesSubject, windows
from framefeed.tools.subject import (
    DEFAULT_MATCHING,
    Footage,
    Part,
    Reading,
    Scene,
    Trainable,
    rows_of,
    samples_of,
)

WINDOWS = ("delta_steps", "delta_timestamps")
_FORMS = {"recordings": "recordings", "clips": "clips", "paimon": "Paimon"}
# A command decodes on the CPU, and keeps nothing.
_NOT_FOR_COMMANDS = ("cache", "cache_dir", "device", "hardware_decode", "array_type")


def adjusted(file: MixtureFile, without: Collection[str], matching: Matching) -> MixtureFile:
    """With these options left out wherever they stand, and what the user changed of `matching` put in.

    That goes only to LeRobot datasets: a recording's `tolerance_s` is another thing.
    """
    changed = {k: v for k, v in matching._asdict().items() if v != getattr(DEFAULT_MATCHING, k)}

    def kept(options: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in options.items() if key not in without}

    sources = [
        replace(each, options=kept(each.options) | (changed if each.kind == "lerobot" else {}))
        for each in file.sources
    ]
    return replace(file, options=kept(file.options), sources=sources)


class Source(Part):
    """`chosen` are the cameras to read, if not all, and `sizes` is the mixture's `image_size`."""

    def __init__(
        self, number: int, entry: SourceEntry, chosen: Collection[str] | None, sizes: Any, reading: Reading
    ) -> None:
        self.number, self.name, self.entry = number, entry.name, entry
        self.rename = {old: new for old, new in entry.rename.items() if new is not None}
        self._chosen, self._sizes, self._reading = chosen, sizes, reading

    @cached_property
    def dataset(self) -> Dataset:
        """As the mixture reads it."""
        return self.entry.open(**self._reading.options, array_type="numpy")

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
    def subject(self) -> SamplesSubject:
        kind, options, cameras = self.entry.kind, self.entry.options, list(self.cameras)
        stored = replace(self.entry, options={k: v for k, v in options.items() if k not in AS_STORED})

        def opener(**changes: Any) -> Dataset:
            return stored.open(**self._reading.options, **changes)

        dataset: Any = self.dataset
        if kind != "lerobot":
            name = samples_of(dataset).source.name
            return SamplesSubject(name, _FORMS[kind], dataset.meta, opener, cameras, self._reading)
        dataset = opener(**PLAIN) if "image_size" in options else dataset
        assert isinstance(dataset, LeRobotDataset)
        meta = copy.copy(dataset.meta)
        meta.features = {key: each for key, each in meta.features.items() if key not in meta._parts}
        reading = replace(self._reading, matching=dataset._matching)
        return LeRobotSubject(meta, opener, cameras, reading, dataset.episodes)


class MixtureSubject(Trainable):
    kind = noun = "mixture"
    parts: list[Source]

    def __init__(self, path: str, reading: Reading) -> None:
        self._file = file = adjusted(read_mixture_file(path), _NOT_FOR_COMMANDS, reading.matching)
        super().__init__(file.path, reading)
        self.refuse("A revision", reading.revision, "one dataset")
        chosen = file.options.get("cameras") if reading.cameras is None else reading.cameras
        self._chosen = [chosen] if isinstance(chosen, str) else chosen
        if not isinstance(self._chosen, Collection | None) or isinstance(self._chosen, Mapping):
            raise BadValueError(f"{self.name}: cameras must be a list of keys, not {chosen!r:.200}.")
        sizes = file.options.get("image_size")
        self.parts = [Source(n, each, self._chosen, sizes, reading) for n, each in enumerate(file.sources)]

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

    def dataset(self, window: int, actions: int, **options: Any) -> Dataset:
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
    def places(self) -> list[str]:
        entries = self._file.sources
        lists = ([each.location] if isinstance(each.location, str) else each.location for each in entries)
        return [place for each in lists for place in each]

    def footage(self, camera: str, most_files: int | None) -> Footage:
        raise self._name_one()

    def scene(self, episode: int | None) -> Scene:
        if len(self.parts) > 1:
            raise self._name_one()
        return self.parts[0].subject.scene(episode)

    def _name_one(self) -> BadValueError:
        remedy = f"Choose one with --dataset-index, from 0 to {len(self.parts) - 1}."
        return BadValueError(f"{self.name} has several sources.", remedy=remedy)

    def scenes(self, episode: int | None, sample: int | None) -> list[Scene]:
        """Of the source that a sample of the first epoch comes from, or else of each."""
        if sample is None or episode is not None:
            return [self._labelled(part, episode, sample) for part in self.parts if part.cameras]
        if isinstance(self.whole, FramefeedError):
            raise self.whole
        numbers = checked_indices([sample], len(self.whole), self.name, "sample")
        (row,) = rows_of(self.whole, numbers)
        firsts = np.cumsum([0, *(samples_of(each).source.edges[-1] for each in self._datasets)])
        part = self.parts[number := int(firsts.searchsorted(row, "right")) - 1]
        part.subject.require_cameras()
        return [self._labelled(part, *part.subject.place_of_sample(int(row - firsts[number])))]

    def _labelled(self, part: Source, episode: int | None, frame: int | None) -> Scene:
        scene = part.subject.scene(episode)
        for reel in scene.reels:
            reel.camera = f"{part.number}: {part.cameras[reel.camera]}"
        title = f"{part.number}: {part.name.rpartition('/')[2]}, {scene.titles[0]}"
        return scene._replace(titles=[title], frame=frame)
