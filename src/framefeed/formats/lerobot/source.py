"""A LeRobot folder as a source of samples."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import FramefeedError
from framefeed.formats.lerobot.images import ImageCamera
from framefeed.formats.lerobot.metadata import Metadata, is_channels_first
from framefeed.formats.lerobot.selection import Selection
from framefeed.formats.lerobot.table import Table
from framefeed.formats.lerobot.videos import Matching, VideoCamera
from framefeed.pixels.convert import Size
from framefeed.samples.source import SampleSource, StreamShare

# What a folder remembers of each file that it has opened.
_FILE_BYTES = 300


class LeRobotSource(SampleSource):
    def __init__(self, meta: Metadata, selection: Selection, matching: Matching) -> None:
        self.name, self.is_remote = meta._folder.name, meta._folder.is_remote
        self.edges, self.episode_numbers = selection.edges, selection.numbers
        self.table = table = Table(meta, selection)
        self.column_keys = list(table.columns)
        self.cameras = self._open_cameras(meta, matching)
        table.records.hold()
        if any(isinstance(camera, ImageCamera) for camera in self.cameras.values()):
            table.image_records.hold()
        files = len(selection.numbers) * (0 if meta._v3 else 1 + len(meta.video_keys))
        self.resident_bytes = (
            0 if table.records.is_shared else table.records.expected_bytes
        ) + files * _FILE_BYTES

    def _open_cameras(self, meta: Metadata, matching: Matching) -> dict[str, VideoCamera | ImageCamera]:
        """A format that finds its frames in another way has none of these."""
        return {key: open_camera(key, meta, self.table, matching) for key in meta.camera_keys}

    def load(self, episodes: IntArray) -> None:
        self.table.load(episodes)

    def column(self, key: str, rows: IntArray) -> Any:
        try:
            return self.table.column(key, rows)
        except FramefeedError as error:
            numbers = np.unique(self.episode_numbers[self.edges.searchsorted(rows, "right") - 1]).tolist()
            place = f"{self.name}, column {key!r}, episodes {numbers}"
            episode = numbers[0] if len(numbers) == 1 else None
            raise error.within(place, kind="bad_column", episode=episode, file=self.name) from None

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        numbers = self.table.numbers("task_index", rows).tolist()
        return list(map(self.table.tasks.sentence, numbers, episodes.tolist()))

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        if self.is_remote:  # The other cameras are asked for next, so they need not each wait in turn.
            for other in self.cameras.values():
                if other is not self.cameras[camera] and isinstance(other, VideoCamera):
                    other.open_ahead(episodes)
        return self.cameras[camera].shares(rows, episodes)


def open_camera(key: str, meta: Metadata, table: Table, matching: Matching) -> VideoCamera | ImageCamera:
    if key in meta.video_keys:
        return VideoCamera(key, meta, table, matching)
    return ImageCamera(meta._stored_key(key), table)


def declared_size(feature: dict[str, Any]) -> Size:
    """A camera's height and width, or the usual ones if its shape does not say."""
    shape = feature["shape"]
    if len(shape) == 3 and is_channels_first(shape):
        shape = shape[1:]
    return (shape[0], shape[1]) if len(shape) >= 2 and not {None, -1} & {*shape[:2]} else (480, 640)
