"""What `framefeed bench` reads: shuffled batches of a dataset, or random frames of a video or recording."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.dataset.dataset import Dataset
from framefeed.engine.engine import Engine, Request
from framefeed.errors import UnavailableError
from framefeed.inspection.inspector import Inspector, StreamInspector
from framefeed.loader.look_ahead import AUTO_BYTES
from framefeed.pixels.convert import PixelFormat, Size
from framefeed.pixels.presets import Preset, preset_of
from framefeed.samples.indices import BatchIndices
from framefeed.storage.shared_file import available_memory, require_memory_files

SMALL = (224, 224)
_REDRAWS = 100
_TRIAL_CACHE_BYTES = 1 << 29


@dataclass(frozen=True)
class Settings:
    batch_size: int
    window: int
    actions: int
    image_size: Size | None
    seconds: float
    augment: str | None = None

    @property
    def preset(self) -> Preset:
        return preset_of(self.augment).sized(self.image_size)


@dataclass(frozen=True)
class Trial:
    setting: str
    samples_per_s: float
    price: str


Batches = Generator[int, None, None]
"""Reads a batch at each step, without end, and gives its number of samples."""


def samples_per_s(batches: Batches, seconds: float) -> float:
    """Over about this long, after half as long in which files are indexed and pools fill."""
    with closing(batches):
        _rate(batches, seconds / 2)
        return _rate(batches, seconds)


def _rate(batches: Batches, seconds: float) -> float:
    start, samples = perf_counter(), next(batches)
    while perf_counter() - start < seconds:
        samples += next(batches)
    return samples / (perf_counter() - start)


class Workload(ABC):
    def __init__(self, inspector: Inspector, settings: Settings) -> None:
        self._inspector, self._settings, self._random = inspector, settings, np.random.default_rng(0)

    @abstractmethod
    def batches(self, image_size: Size | None = None) -> Batches:
        """Read random batches, at `image_size` if that is given."""

    @abstractmethod
    def requests(self, engine: Engine) -> list[Request]:
        """The requests of one random batch, on `engine`'s outputs."""

    @abstractmethod
    def trials(self) -> list[Callable[[], Trial]]:
        """Other settings, each of which is measured when it is called."""

    def _trial(self, setting: str, batches: Batches, price: str) -> Trial:
        return Trial(setting, samples_per_s(batches, self._settings.seconds), price)

    def _resize_trials(self, shapes: Sequence[tuple[int, ...]]) -> list[Callable[[], Trial]]:
        """A trial of smaller pictures, if any of these shapes is large and the user has not set a size."""
        if self._settings.preset.image_size or all(np.prod(each) <= 3 * np.prod(SMALL) for each in shapes):
            return []
        return [lambda: self._trial(f"image_size={SMALL}", self.batches(SMALL), "smaller pictures")]


class DatasetWorkload(Workload):
    def __init__(self, inspector: Inspector, settings: Settings) -> None:
        super().__init__(inspector, settings)
        self._dataset = self._open()
        self._driver = self._dataset.batch_driver()

    def _open(self, **changes: Any) -> Dataset:
        """An option that the settings do not give stays as a mixture's file has it."""
        settings = self._settings
        shaping = settings.preset.options(self._inspector.colour_cameras)
        options = {name: value for name, value in shaping.items() if value}
        if settings.augment is None:
            options.pop("augment", None)
        return self._inspector.open_dataset(settings.window, settings.actions, **(options | changes))

    def _read(self, dataset: Dataset, **order: Any) -> Batches:
        order = order or {"shuffle": True, "seed": int(self._random.integers(1 << 30))}
        order.setdefault("look_ahead", 0)  # It has a trial of its own.
        loader = dataset.to_dataloader(self._settings.batch_size, **order)
        camera = next(iter(self._driver.samples.cameras))
        while True:
            yield from map(len, map(itemgetter(camera), loader))  # No name holds a batch's memory.

    def batches(self, image_size: Size | None = None) -> Batches:
        return self._read(self._open(image_size=image_size) if image_size else self._dataset)

    def requests(self, engine: Engine) -> list[Request]:
        rows = self._driver.population.rows(self._some_samples(self._settings.batch_size))
        return [
            request
            for each in self._driver.samples.gather(rows)[1]
            for request in each.requests(
                engine.output(each.camera.pixels, each.window_len * len(rows), each.draws(BatchIndices(rows)))
            )
        ]

    def _some_samples(self, count: int) -> IntArray:
        return self._random.choice(len(self._dataset), min(count, len(self._dataset)), replace=False)

    def trials(self) -> list[Callable[[], Trial]]:
        cameras = self._driver.samples.cameras.values()
        shapes = [(3, *(camera.pixels.size or camera.stored_size)) for camera in cameras]
        trials: list[Callable[[], Trial]] = [self._look_ahead, self._blocks, *self._resize_trials(shapes)]
        try:
            require_memory_files()
        except UnavailableError:
            return trials
        return [self._cached, *trials]

    def _look_ahead(self) -> Trial:
        """Advise room for a tenth of the frames, and time a part of the data with the same share held."""
        row_bytes, count = self._cached_bytes(), len(self._dataset)
        size = min(max(AUTO_BYTES, count * row_bytes / 10), available_memory() / 4, count * row_bytes)
        share = size / (count * row_bytes)
        part = max(1, int(min(count, 64 * self._settings.batch_size, _TRIAL_CACHE_BYTES / row_bytes / share)))
        with warnings.catch_warnings(action="ignore"):  # See `_cached`.
            dataset = self._dataset.select(slice(part))
        # Each held frame takes a little more than its own bytes.
        batches = self._read(dataset, shuffle=True, look_ahead=int(share * part * (row_bytes + 256)))
        setting = 'look_ahead="auto"' if size <= AUTO_BYTES else f'look_ahead="{byte_size(size)}"'
        price = f"{byte_size(size)} of memory holds {share:.0%} of the frames"
        return self._trial(setting, batches, f"the default; {price}" if size <= AUTO_BYTES else price)

    def _blocks(self) -> Trial:
        # The pool's size sets the mixing and the first wait, not the decoding, and a small one fills quickly.
        size = int(2 * 4 * (64 + self._settings.window) * self._cached_bytes())
        batches = self._read(self._dataset, shuffle="blocks", pool_blocks=4, look_ahead=size)
        return self._trial('shuffle="blocks"', batches, "batches mix fewer episodes")

    def _cached(self) -> Trial:
        """Time a few cached batches, and scale that to the share of the data that `cache="auto"` holds."""
        settings = self._settings
        sample_bytes = self._cached_bytes() * (settings.window + 1)
        room = available_memory() // 2
        budget = min(_TRIAL_CACHE_BYTES, room // 2)
        # Frames on the way to a target are kept too, so most of the budget is left for them.
        count = max(1, min(8 * settings.batch_size, int(budget / sample_bytes / 4)))
        # Any samples will do here, so a weighted mixture's warning about `select` does not apply.
        dataset = self._open(cache=budget)
        with warnings.catch_warnings(action="ignore"):
            dataset = dataset.select(self._some_samples(count))
        sampler = np.resize(np.arange(len(dataset)), max(len(dataset), 64 * settings.batch_size)).tolist()
        for _ in dataset.to_dataloader(settings.batch_size):
            pass
        warm = samples_per_s(self._read(dataset, sampler=sampler), settings.seconds)
        needed = int(self._driver.samples.source.edges[-1]) * self._cached_bytes()
        if needed <= room:
            return Trial('cache="auto"', warm, f"{byte_size(needed)} of memory; after the first epoch")
        share, cold = room / needed, samples_per_s(self.batches(), settings.seconds / 2)
        price = (
            f"{byte_size(room)} of memory holds {share:.0%} of the frames; estimated, after the first epoch"
        )
        return Trial('cache="auto"', 1 / (share / warm + (1 - share) / cold), price)

    def _cached_bytes(self) -> float:
        """About what one frame of each camera takes."""
        cameras = self._driver.samples.cameras.values()
        return max(1, sum(camera.frame_bytes(is_held=True) for camera in cameras))


class StreamWorkload(Workload):
    """A sample is a window of consecutive frames from each camera."""

    def __init__(self, inspector: StreamInspector, settings: Settings) -> None:
        super().__init__(inspector, settings)
        inspector.refuse("--augment", settings.augment)
        self._streams = [inspector.stream(camera) for camera in inspector.cameras]
        self._pixels = PixelFormat(size=settings.image_size)

    def _requests(self, engine: Engine, pixels: PixelFormat, places: Any) -> list[Request]:
        """`places` says how far through the source each sample lies, from 0 to 1."""
        requests = []
        for stream in self._streams:
            lasts = (places * len(stream)).astype(np.int64)
            frame_ids = (lasts[:, None] - np.arange(self._settings.window)).clip(0).reshape(-1)
            for _ in range(_REDRAWS):  # After these, reading a lost frame says why it is lost.
                if not (lost := ~stream.decodable(frame_ids)).any():
                    break
                frame_ids[lost] = self._random.integers(len(stream), size=lost.sum())
            output = engine.output(pixels, len(frame_ids))
            requests.append(Request(stream, frame_ids, output, np.arange(len(frame_ids))))
        return requests

    def requests(self, engine: Engine) -> list[Request]:
        return self._requests(engine, self._pixels, self._random.random(self._settings.batch_size))

    def _read(self, pixels: PixelFormat, *, together: bool = False) -> Batches:
        engine, count = self._inspector.engine, self._settings.batch_size
        while True:
            places = self._random.random(count)
            if together:
                places = (places[0] + (np.arange(count) / len(self._streams[0]))) % 1
            engine.read(self._requests(engine, pixels, places))
            yield count

    def batches(self, image_size: Size | None = None) -> Batches:
        return self._read(PixelFormat(size=image_size) if image_size else self._pixels)

    def trials(self) -> list[Callable[[], Trial]]:
        engine = self._inspector.engine
        engine.read(requests := self.requests(engine))
        shapes = [request.output.take(0).shape[1:] for request in requests]
        batches, price = self._read(self._pixels, together=True), "no shuffle within a batch"
        return [
            partial(self._trial, "neighbouring frames in each call", batches, price),
            *self._resize_trials(shapes),
        ]


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
