"""A LeRobot folder. It is opened by its metadata alone, so that one bad part does not hide the others."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.formats.lerobot.images import ImageCamera
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.selection import Selection
from framefeed.formats.lerobot.source import open_camera
from framefeed.formats.lerobot.table import Table
from framefeed.formats.lerobot.videos import VideoCamera
from framefeed.samples.samples import Samples
from framefeed.tools.kinds.samples import AS_STORED, PLAIN, Opener, SamplesSubject
from framefeed.tools.subject import Footage, Reading, samples_of, spread


class LeRobotSubject(SamplesSubject):
    """`episodes` are those chosen, if not all."""

    meta: Metadata

    def __init__(
        self,
        meta: Metadata,
        opener: Opener,
        cameras: list[str],
        reading: Reading,
        episodes: Sequence[int] | None = None,
    ) -> None:
        form = f"LeRobot {meta.info['codebase_version']}" + " in Lance" * (meta.storage_format == "lance")
        super().__init__(meta._folder.name, form, meta, opener, cameras, reading)
        self.matching, self.episodes = reading.matching, episodes

    @cached_property
    def selection(self) -> Selection:
        """The chosen episodes, but for those whose entries cannot be used."""
        faulty = self.meta.episodes._faults
        usable = (
            [each for each in self.meta.episodes["episode_index"] if each not in faulty] if faulty else []
        )
        return Selection(self.meta, self.episodes or usable or None, None)

    @property
    def edges(self) -> IntArray:
        return self.selection.edges

    @property
    def episode_numbers(self) -> IntArray:
        return self.selection.numbers

    def camera(self, key: str, table: Table) -> VideoCamera | ImageCamera:
        """Over the episodes of `table`."""
        return open_camera(key, self.meta, table, self.matching)

    @cached_property
    def _table(self) -> Table:
        return Table(self.meta, self.selection)

    def facts(self) -> dict[str, Any]:
        episodes = len(self.episodes) if self.episodes else self.meta.total_episodes
        return super().facts() | {"format": self.meta.info["codebase_version"], "episodes": episodes}

    def footage(self, camera: str, most_files: int | None) -> Footage:
        opened = self.camera(camera, self._table)
        _, slots = np.unique(opened.file_of_slot, return_index=True)
        streams = map(opened.stream, slots[spread(len(slots), most_files)].tolist())
        return Footage(int(self.edges[-1]), self.meta.fps, len(slots), streams)

    def _samples_with(self, episode: int) -> Samples:
        return samples_of(self._open(**PLAIN, **AS_STORED, episodes=[episode]))

    def _tasks(self, samples: Samples, episode: int, rows: IntArray) -> list[str]:
        """As the episode's entry lists them, which holds even where its rows name no known task."""
        episodes = self.meta.episodes
        tasks = episodes[episodes["episode_index"].index(episode)].get("tasks") or []
        return list(map(str, tasks)) if isinstance(tasks, list) else [str(tasks)]
