"""Any dataset, by the source protocol alone."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, checked_indices
from framefeed.codecs.stream import Stream
from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadValueError, counted, errors_at
from framefeed.samples.samples import Samples
from framefeed.tools.reels import source_reel
from framefeed.tools.subject import Footage, Reading, Scene, Trainable, samples_of, spread

Opener = Callable[..., Dataset]
"""Opens the dataset, with the arguments that it is given changed."""

AS_STORED: dict[str, Any] = {
    "image_size": None,
    "letterbox": False,
    "augment": None,
    "channels_last": False,
    "depth_output_unit": "mm",
}
PLAIN: dict[str, Any] = {"array_type": "numpy", "return_uint8": True, "cache": None, "cache_dir": None}


def windows(keys: Collection[Any], cameras: list[str], window: int, actions: int) -> dict[str, range]:
    steps = dict.fromkeys(cameras, range(1 - window, 1))
    return steps | ({"action": range(actions)} if "action" in keys else {})


class SamplesSubject(Trainable):
    """`form` is the name of its format, and `meta` its dataset's."""

    kind = noun = "dataset"

    def __init__(
        self, name: str, form: str, meta: Any, opener: Opener, cameras: list[str], reading: Reading
    ) -> None:
        super().__init__(name, reading)
        self.form, self.meta, self._open, self.cameras = form, meta, opener, cameras

    @cached_property
    def samples(self) -> Samples:
        return samples_of(self._open(**PLAIN, **AS_STORED))

    @property
    def edges(self) -> IntArray:
        return self.samples.source.edges

    @property
    def episode_numbers(self) -> IntArray:
        return self.samples.source.episode_numbers

    @property
    def colour_cameras(self) -> list[str]:
        return [key for key in self.cameras if key not in self.meta.depth_keys]

    def dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        return self._open(
            **(PLAIN | options), delta_steps=windows(self.meta.features, self.cameras, window, actions)
        )

    def facts(self) -> dict[str, Any]:
        facts = {"format": self.form, "fps": self.meta.fps, "episodes": len(np.unique(self.episode_numbers))}
        return facts | {"samples": int(self.edges[-1]), "tasks": getattr(self.meta, "total_tasks", None)}

    def headline(self) -> str:
        facts = self.facts()
        counts = (
            counted(facts[f"{noun}s"], noun)
            for noun in ("episode", "sample", "task")
            if facts[f"{noun}s"] is not None
        )
        return ", ".join([self.form, *counts])

    def footage(self, camera: str, most_files: int | None) -> Footage:
        slots = spread(len(self.episode_numbers), most_files)
        streams = {stream.identity: stream for stream in self._streams(camera, slots)}
        files = len(streams) if len(slots) == len(self.episode_numbers) else None
        return Footage(int(self.edges[-1]), self.meta.fps, files, iter(streams.values()))

    def _streams(self, camera: str, slots: IntArray) -> Iterator[Stream]:
        source = self.samples.source
        source.load(slots)
        return (share.stream for share in source.frames(camera, self.edges[slots], slots))

    def place_of_sample(self, sample: int) -> tuple[int, int]:
        row = int(checked_indices([sample], int(self.edges[-1]), self.name, "sample")[0])
        slot = self.edges.searchsorted(row, "right") - 1
        episode = int(self.episode_numbers[slot])
        return episode, int(_rows_of(episode, self.episode_numbers, self.edges).searchsorted(row))

    def scene(self, episode: int | None) -> Scene:
        numbers = self.episode_numbers
        if episode is not None and episode not in numbers.tolist():
            raise BadValueError(
                f"{self.name} has no episode {episode} with frames. "
                f"It has {numbers.min()} to {numbers.max()}."
            )
        episode = int(numbers.min()) if episode is None else episode
        samples = self._samples_with(episode)
        source = samples.source
        rows = _rows_of(episode, source.episode_numbers, source.edges)
        with errors_at(episode):
            source.load(np.unique(samples.episodes_of(rows)))
            is_timed = "timestamp" in source.column_keys
            stored = source.column("timestamp", rows) if is_timed else np.arange(len(rows)) / self.meta.fps
            times_s = np.array(stored, np.float64)
            tasks = "; ".join(self._tasks(samples, episode, rows))
        times_ns = np.rint(np.nan_to_num(times_s).clip(-4e9, 4e9) * 1e9).astype(np.int64)
        reels = [source_reel(self.engine, samples, key, rows, times_ns) for key in self.cameras]
        title = f"episode {episode}, {counted(len(rows), 'frame')}" + (f": {tasks}" if tasks else "")
        return Scene(reels, episode, [title])

    def _samples_with(self, episode: int) -> Samples:
        return self.samples

    def _tasks(self, samples: Samples, episode: int, rows: IntArray) -> list[str]:
        return list(dict.fromkeys(samples.source.tasks(rows, samples.episodes_of(rows))))


def _rows_of(episode: int, numbers: IntArray, edges: IntArray) -> IntArray:
    """Where rows were deleted, a source has a stretch with the episode's number on either side."""
    return np.concatenate([np.arange(*edges[slot : slot + 2]) for slot in np.flatnonzero(numbers == episode)])
