"""A replay buffer as a source of samples."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import errors_at
from framefeed.executor import map_parallel
from framefeed.formats.late_rows import LateRows, PathSource, task_changes
from framefeed.formats.stored_paths import ItemKeys, Stored
from framefeed.formats.zarr.array import ZarrArray
from framefeed.formats.zarr.codecs import decoding
from framefeed.formats.zarr.pictures import ArrayCamera
from framefeed.formats.zarr.store import Store
from framefeed.formats.zarr.videos import VideoCamera
from framefeed.samples.source import StreamShare, TaskRuns, places_by_value
from framefeed.samples.spans import edges_of


class Episodes:
    """The chosen episodes, by slot, and the arrays of their columns. Thread-safe, and pickles."""

    def __init__(self, store: Store, numbers: IntArray, arrays: Mapping[str, ZarrArray]) -> None:
        self.name, self.folder, self.numbers, self.arrays = store.name, store.folder, numbers, arrays
        self.firsts, self.lengths = store.edges[numbers], np.diff(store.edges)[numbers]
        """Each one's first row in the store, and its number of rows."""
        self.edges = edges_of(self.lengths)

    def open_width(self) -> int:
        return self.folder.open_width()

    def span(self, slot: int) -> tuple[int, int]:
        """The episode's rows in the store, as first and stop."""
        return self.firsts.item(slot), self.firsts.item(slot) + self.lengths.item(slot)

    def identity(self, slot: int) -> str:
        span = self.span(slot)
        slabs = [each.slab(n).identity for each in self.arrays.values() for n in each.slab_numbers(*span)]
        return hashlib.sha256(ascii([span, slabs]).encode()).hexdigest()

    def read(self, slot: int, paths: Sequence[str]) -> dict[str, Any]:
        return {path: self.values(self.arrays[path], slot) for path in paths}

    def values(self, array: ZarrArray, slot: int) -> Any:
        """An episode's numbers as an array, or its text as a list."""
        values = array.read(*self.span(slot))
        if values.dtype.kind not in "OSU":
            return values
        values = values.reshape(-1) if set(values.shape[1:]) == {1} else values
        with decoding(array.name):
            if values.dtype.kind == "U" and values.view(np.uint32).max(initial=0) > 0x10FFFF:
                raise ValueError("it is not UTF-32")
            is_bytes = values.dtype.kind == "S"
            return (np.char.decode(values, "utf-8", "surrogateescape") if is_bytes else values).tolist()

    def task_changes(self, texts: ZarrArray, slot: int) -> list[tuple[int, str]]:
        """Each step at which the episode's text changes, and the text from there on."""
        with errors_at(self.numbers.item(slot)):
            return task_changes(self.values(texts, slot))


class ZarrSource(PathSource):
    """`cameras` is by path."""

    may_share_frames = True

    def __init__(
        self,
        episodes: Episodes,
        keys: ItemKeys,
        stored: Mapping[str, Stored],
        cameras: Mapping[str, ArrayCamera | VideoCamera],
        tasks: TaskRuns,
        fps: float | None,
    ) -> None:
        rows = LateRows(episodes, {path: stored[path] for path in episodes.arrays}, episodes.read, "Zarr")
        super().__init__(episodes, keys, rows, tasks, fps, episodes.folder.is_remote)
        self.episodes, self._cameras = episodes, cameras

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> list[StreamShare]:
        stored, steps = self._cameras[self._keys.cameras[camera]], rows - self.edges[episodes]
        streams = episodes
        if isinstance(stored, ArrayCamera):
            streams, steps = np.divmod(
                steps + self.episodes.firsts[episodes], stored.array.spec.chunk_shape[0]
            )

        def share(places: IntArray) -> StreamShare:
            slot = episodes.item(places[0])
            with errors_at(number := self.episode_numbers.item(slot), camera):
                if isinstance(stored, ArrayCamera):
                    return StreamShare(stored.stream(streams.item(places[0])), steps[places], places)
                video, length = stored.stream(number), self.episodes.lengths.item(slot)
                return StreamShare(video, stored.frame_ids(video, steps[places], length), places)

        width = self.episodes.open_width() if self.is_remote else 1
        return map_parallel("open", width, share, places_by_value(streams))
