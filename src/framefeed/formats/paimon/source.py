"""A Paimon table as a source of samples."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.formats.lerobot.files import bad_metadata
from framefeed.formats.lerobot.images import ImageCamera
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.selection import Selection
from framefeed.formats.lerobot.source import LeRobotSource
from framefeed.formats.lerobot.videos import Matching, VideoCamera
from framefeed.formats.paimon.cameras import PaimonCamera
from framefeed.formats.paimon.folder import PaimonFolder
from framefeed.samples.source import StreamShare


class PaimonSource(LeRobotSource):
    """An episode with rows deleted from its midst is several here, so that no window spans the gap."""

    def __init__(self, meta: Metadata, selection: Selection, matching: Matching) -> None:
        super().__init__(meta, selection, matching)
        folder = meta._folder
        assert isinstance(folder, PaimonFolder)
        self._described = {
            key: PaimonCamera(key, meta._stored_key(key), key in meta.video_keys, folder, selection)
            for key in meta.camera_keys
        }
        holes = folder.rows().holes
        slots = (selection.first_indexes.searchsorted(holes, "right") - 1).clip(0)
        rows = holes - selection.first_indexes[slots] + selection.edges[slots]
        is_chosen = (rows > selection.edges[slots]) & (rows < selection.edges[slots + 1])
        self.edges = np.union1d(selection.edges, rows[is_chosen])
        self._slots = selection.slots_of(self.edges[:-1])
        self.episode_numbers = selection.numbers[self._slots]
        self._subtasks = folder.subtasks if "subtask_index" in self.column_keys else None
        self._subtasks_name = folder.names.get("subtasks", "")
        if self._subtasks is not None:
            self.column_keys = [*self.column_keys, "subtask"]

    def _open_cameras(self, meta: Metadata, matching: Matching) -> dict[str, VideoCamera | ImageCamera]:
        return {}

    def load(self, episodes: IntArray) -> None:
        super().load(self._slots[episodes])

    def column(self, key: str, rows: IntArray) -> Any:
        if key != "subtask" or self._subtasks is None:
            return super().column(key, rows)
        numbers = [None if each is None else int(each) for each in super().column("subtask_index", rows)]
        if unknown := [number for number in numbers if number not in self._subtasks]:
            cause = f" lacks subtask_index {unknown[0]}, which {self.name} uses"
            raise bad_metadata(self._subtasks_name, cause, "Add it.", "unknown_task")
        return [self._subtasks[number] for number in numbers if number is not None]

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return super().tasks(rows, self._slots[episodes])

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        return self._described[camera].shares(rows, self._slots[episodes])
