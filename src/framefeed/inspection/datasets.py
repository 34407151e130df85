"""The inspector of any dataset. It knows a dataset only by its source and its description."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, checked_indices
from framefeed.dataset.dataset import Dataset
from framefeed.engine.engine import Request
from framefeed.errors import BadValueError, counted, errors_at
from framefeed.inspection.dataset_checks import check_camera, check_rows, check_stats
from framefeed.inspection.inspector import CameraStreams, Inspector, ReadOptions, spread
from framefeed.inspection.report import Checker
from framefeed.inspection.tracks import EpisodeTracks, batched_track
from framefeed.samples.samples import Samples

Opener = Callable[..., Dataset]
"""Opens a dataset, with the arguments that it is given changed."""

AS_STORED: dict[str, Any] = {
    "image_size": None,
    "letterbox": False,
    "augment": None,
    "channels_last": False,
    "depth_output_unit": "mm",
}
PLAIN: dict[str, Any] = {"array_type": "numpy", "return_uint8": True, "cache": None, "cache_dir": None}


def samples_of(dataset: Dataset) -> Samples:
    return dataset.batch_driver().samples


def windows(keys: Collection[Any], cameras: list[str], window: int, actions: int) -> dict[str, range]:
    """`delta_steps` for the last `window` frames of each camera, and the next `actions` actions."""
    steps = dict.fromkeys(cameras, range(1 - window, 1))
    return steps | ({"action": range(actions)} if "action" in keys else {})


class DatasetInspector(Inspector):
    kind = noun = "dataset"

    def __init__(
        self, name: str, form: str, meta: Any, opener: Opener, cameras: list[str], options: ReadOptions
    ) -> None:
        super().__init__(name, options)
        self.form, self.meta, self._open, self.cameras = form, meta, opener, cameras

    @cached_property
    def samples(self) -> Samples:
        return samples_of(self._open(**PLAIN, **AS_STORED))

    @property
    def episodes(self) -> tuple[IntArray, IntArray]:
        """By slot, each episode's number, and its first row followed by the number of rows."""
        return self.samples.source.episode_numbers, self.samples.source.edges

    @property
    def colour_cameras(self) -> list[str]:
        return [key for key in self.cameras if key not in self.meta.depth_keys]

    def open_dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        steps = windows(self.meta.features, self.cameras, window, actions)
        return self._open(**(PLAIN | options), delta_steps=steps)

    def facts(self) -> dict[str, Any]:
        numbers, edges = self.episodes
        facts = {"format": self.form, "fps": self.meta.fps, "episodes": len(np.unique(numbers))}
        return facts | {"samples": int(edges[-1]), "tasks": getattr(self.meta, "total_tasks", None)}

    def headline(self) -> str:
        facts = self.facts()
        counts = {noun: facts[f"{noun}s"] for noun in ("episode", "sample", "task")}
        return ", ".join([self.form, *(counted(n, noun) for noun, n in counts.items() if n is not None)])

    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        source = self.samples.source
        source.load(slots := spread(len(source.episode_numbers), limit))
        streams = {each.identity: each for each, _, _ in source.frames(camera, source.edges[slots], slots)}
        files = len(streams) if len(slots) == len(source.episode_numbers) else None
        return CameraStreams(int(source.edges[-1]), self.meta.fps, files, streams.values())

    def locate_sample(self, sample: int) -> tuple[int, int]:
        numbers, edges = self.episodes
        row = int(checked_indices([sample], int(edges[-1]), self.name, "sample")[0])
        episode = int(numbers[edges.searchsorted(row, "right") - 1])
        return episode, int(_rows_of(episode, numbers, edges).searchsorted(row))

    def episode(self, number: int | None) -> EpisodeTracks:
        numbers, _ = self.episodes
        number = int(numbers.min()) if number is None else number
        if number not in numbers.tolist():
            raise BadValueError(
                f"{self.name} has no episode {number} with frames. It has {numbers.min()} to {numbers.max()}."
            )
        samples = self._samples_with(number)
        source = samples.source
        rows = _rows_of(number, source.episode_numbers, source.edges)
        with errors_at(number):
            source.load(np.unique(samples.source.episodes_of(rows)))
            is_timed = "timestamp" in source.column_keys
            stored = source.column("timestamp", rows) if is_timed else np.arange(len(rows)) / self.meta.fps
            times_s = np.array(stored, np.float64)
            tasks = "; ".join(self._tasks(samples, number, rows))
        times_ns = np.rint(np.nan_to_num(times_s).clip(-4e9, 4e9) * 1e9).astype(np.int64)
        tracks = [
            batched_track(key, times_ns, partial(self._read, samples, key, rows), camera.is_depth)
            for key, camera in samples.cameras.items()
            if key in self.cameras
        ]
        title = f"episode {number}, {counted(len(rows), 'frame')}" + (f": {tasks}" if tasks else "")
        return EpisodeTracks(tracks, number, title)

    def _read(self, samples: Samples, key: str, episode_rows: IntArray, indices: list[int]) -> Any:
        rows, output = episode_rows[indices], self.engine.output(samples.cameras[key].pixels, len(indices))
        describe = partial(samples.describe, key, rows, 1)
        shares = samples.source.frames(key, rows, samples.source.episodes_of(rows))
        self.engine.read([Request(stream, ids, output, slots, describe) for stream, ids, slots in shares])
        return output.take(0)

    def _samples_with(self, episode: int) -> Samples:
        return self.samples

    def _tasks(self, samples: Samples, episode: int, rows: IntArray) -> list[str]:
        return list(dict.fromkeys(samples.source.tasks(rows, samples.source.episodes_of(rows))))

    def check(self, checker: Checker) -> list[int]:
        source = self.samples.source
        check_stats(checker, self.meta)
        readable = check_rows(checker, source, list(range(len(source.episode_numbers))))
        for key in self.cameras:
            check_camera(checker, self.engine, source, key, self.samples.cameras[key], readable)
        return sorted(set(source.episode_numbers.tolist()))


def _rows_of(episode: int, numbers: IntArray, edges: IntArray) -> IntArray:
    """An episode's rows. Where rows were deleted from its midst, it has a slot on either side of the gap."""
    return np.concatenate([np.arange(*edges[slot : slot + 2]) for slot in np.flatnonzero(numbers == episode)])
