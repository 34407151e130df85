"""The inspector of any dataset. It knows a dataset only by its source and its description."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, checked_indices
from framefeed.codecs.stream import seconds_to_ns
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Options, chosen_cameras
from framefeed.engine.engine import Request
from framefeed.errors import BadValueError, counted, errors_at
from framefeed.inspection.dataset_checks import check_camera, check_rows, check_stats
from framefeed.inspection.inspector import CameraStreams, Inspector, ReadOptions, spread
from framefeed.inspection.report import Checker
from framefeed.inspection.tracks import EpisodeTracks, batched_track
from framefeed.loader.driver import BatchDriver
from framefeed.samples.samples import Samples
from framefeed.samples.source import SampleSource

PLAIN: dict[str, Any] = {"array_type": "numpy", "return_uint8": True}
"""The options with which the commands open a dataset."""


def windows(keys: Collection[Any], cameras: list[str], window: int, actions: int) -> dict[str, range]:
    """`delta_steps` for the last `window` frames of each camera, and the next `actions` actions."""
    steps = dict.fromkeys(cameras, range(1 - window, 1))
    return steps | ({"action": range(actions)} if "action" in keys else {})


class DatasetInspector(Inspector):
    kind = noun = "dataset"

    def __init__(self, dataset: Dataset, options: ReadOptions) -> None:
        self._driver = driver = dataset.batch_driver()
        super().__init__(driver.name, options)
        self.format, self.meta = driver.description.format, driver.description.meta
        self.assumed = driver.description.assumed
        self.cameras = chosen_cameras(options.cameras, list(driver.samples.cameras), self.name)
        self.resized = {key for key, camera in driver.samples.cameras.items() if camera.takes_any_size}

    def driver(self, episode: int | None = None) -> BatchDriver:
        """The driver of a dataset that has at least this episode, or else all."""
        return self._driver

    def episode_rows(self) -> tuple[IntArray, IntArray]:
        """By slot, each episode's number, and its first row followed by the number of rows."""
        source = self.driver().samples.source
        return source.episode_numbers, source.edges

    @property
    def colour_cameras(self) -> list[str]:
        return [key for key in self.cameras if key not in self.meta.depth_keys]

    def open_dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        steps = windows(self.meta.features, self.cameras, window, actions)
        return Dataset(
            self.driver().description, Options(delta_steps=steps, **PLAIN, **self.options.common, **options)
        )

    def facts(self) -> dict[str, Any]:
        numbers, edges = self.episode_rows()
        facts = {"format": self.format, "fps": self.meta.fps, "episodes": len(np.unique(numbers))}
        return facts | {"samples": int(edges[-1]), "tasks": getattr(self.meta, "total_tasks", None)}

    def headline(self) -> str:
        facts = self.facts()
        counts = {noun: facts[f"{noun}s"] for noun in ("episode", "sample", "task")}
        return ", ".join([self.format, *(counted(n, noun) for noun, n in counts.items() if n is not None)])

    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        source = self.driver().samples.source
        source.load(slots := spread(len(source.episode_numbers), limit))
        streams = {each.identity: each for each, _, _ in source.frames(camera, source.edges[slots], slots)}
        files = len(streams) if len(slots) == len(source.episode_numbers) else None
        return CameraStreams(int(source.edges[-1]), self.meta.fps, files, streams.values())

    def locate_sample(self, sample: int) -> tuple[int, int]:
        numbers, edges = self.episode_rows()
        row = int(checked_indices([sample], int(edges[-1]), self.name, "sample")[0])
        episode = int(numbers[edges.searchsorted(row, "right") - 1])
        return episode, int(_rows_of(episode, numbers, edges).searchsorted(row))

    def episode(self, number: int | None) -> EpisodeTracks:
        numbers, _ = self.episode_rows()
        number = int(numbers.min()) if number is None else number
        if number not in numbers.tolist():
            raise BadValueError(
                f"{self.name} has no episode {number} with frames. It has {numbers.min()} to {numbers.max()}."
            )
        samples, fps = self.driver(number).samples, self.meta.fps
        source = samples.source
        rows = _rows_of(number, source.episode_numbers, source.edges)
        has_times = "timestamp" in source.column_keys
        with errors_at(number):
            source.load(np.unique(source.episodes_of(rows)))
            stored = source.column("timestamp", rows) if has_times else np.arange(len(rows)) / (fps or 1)
            tasks = "; ".join(self.tasks(source, number, rows))
        times_ns = seconds_to_ns(np.array(stored, np.float64))
        tracks = [
            batched_track(
                key, times_ns, partial(self._read, samples, key, rows), samples.cameras[key].is_depth
            )
            for key in self.cameras
        ]
        title = f"episode {number}, {counted(len(rows), 'frame')}" + (f": {tasks}" if tasks else "")
        return EpisodeTracks(tracks, number, title, has_times=has_times or bool(fps))

    def _read(self, samples: Samples, key: str, episode_rows: IntArray, indices: list[int]) -> Any:
        """Frames at full size and with no augmentation, and depth in millimetres."""
        rows, camera = episode_rows[indices], samples.cameras[key]
        if key in self.adjustments:
            camera = samples.source.adjusted(key, camera, self.adjustments[key])
        camera = camera.shaped(None, False, None, False)
        output = self.engine.output(camera.pixels, len(rows))
        describe = partial(samples.describe, key, rows, 1)
        shares = samples.source.frames(key, rows, samples.source.episodes_of(rows))
        self.engine.read([Request(stream, ids, output, slots, describe) for stream, ids, slots in shares])
        return output.take(0) * 1000 if camera.unit == "m" else output.take(0)

    def tasks(self, source: SampleSource, episode: int, rows: IntArray) -> list[str]:
        return list(dict.fromkeys(source.tasks(rows, source.episodes_of(rows))))

    def check(self, checker: Checker) -> list[int]:
        """Check the episodes that have a sample, which in a selection may not be all."""
        driver = self.driver()
        source, cameras = driver.samples.source, driver.description.cameras
        slots = np.unique(source.episodes_of(driver.population.layout().cut(source.edges).firsts))
        check_stats(checker, self.meta)
        readable = check_rows(checker, source, slots.tolist())
        for key in self.cameras:
            check_camera(checker, self.engine, source, key, cameras[key], readable)
        return sorted(set(source.episode_numbers[slots].tolist()))


def _rows_of(episode: int, numbers: IntArray, edges: IntArray) -> IntArray:
    """An episode's rows. Where rows were deleted from its midst, it has a slot on either side of the gap."""
    return np.concatenate([np.arange(*edges[slot : slot + 2]) for slot in np.flatnonzero(numbers == episode)])
