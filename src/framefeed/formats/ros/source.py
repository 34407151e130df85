"""Alignment recordings as a source of samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.engine import Engine
from framefeed.engine.read import Request
from framefeed.formats.ros.align import Alignment
from framefeed.formats.ros.features import FieldPath, TextPath
from framefeed.formats.ros.stream import TopicStream
from framefeed.pixels.convert import PixelFormat
from framefeed.samples.samples import SampleSource, StreamShare, places_by_value

COUNTING_KEYS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
# A message's place and time, what its chain knows of it, and the sample that takes it.
_MESSAGE_BYTES = 64


class RecordingSource(SampleSource):
    """`streams`, `parts` and `tasks` are by recording, and `topics` and `fields` by item key."""

    def __init__(
        self,
        name: str,
        fps: float,
        streams: Sequence[Mapping[str, TopicStream]],
        parts: Sequence[Alignment],
        topics: Mapping[str, str],
        fields: Mapping[str, Sequence[FieldPath]],
        tasks: Sequence[str | TextPath],
        is_remote: bool,
    ) -> None:
        self.name, self.is_remote, self._fps = name, is_remote, fps
        self._streams = {key: [each[topic] for each in streams] for key, topic in topics.items()}
        self._recording_of_episode = np.arange(len(parts)).repeat([len(part.starts) for part in parts])
        numbers: dict[str, int] = {}
        by_row = []
        for part, task in zip(parts, tasks):
            if isinstance(task, str):
                by_row.append(np.full(len(part.times_ns), numbers.setdefault(task, len(numbers)), np.int32))
            elif len(part.times_ns):
                used, firsts, places = np.unique(part.values[task], return_index=True, return_inverse=True)
                for each in used[firsts.argsort()]:
                    numbers.setdefault(part.sentences[each], len(numbers))
                by_row.append(np.array([numbers[part.sentences[each]] for each in used], np.int32)[places])
        self.sentences, self._task_of_row = list(numbers), np.concatenate(by_row)
        parts = [part for part in parts if len(part.starts)]
        lengths = [np.diff(part.starts, append=len(part.times_ns)) for part in parts]
        self.edges = np.concatenate([[0], *lengths]).cumsum(dtype=np.int64)
        self.episode_numbers = np.arange(len(self.edges) - 1)
        self._frame_ids = {
            key: np.concatenate([part.frame_ids[topic] for part in parts]) for key, topic in topics.items()
        }
        self.values = {
            key: np.concatenate([np.hstack([part.values[path] for path in each]) for part in parts])
            for key, each in fields.items()
        }
        self.column_keys = [*fields, *COUNTING_KEYS]
        messages = sum(len(stream) for each in self._streams.values() for stream in each)
        self.resident_bytes = sum(each.nbytes for each in self.values.values()) + _MESSAGE_BYTES * messages

    def first_shape(self, camera: str, engine: Engine) -> tuple[int, ...]:
        """Only a picture tells its size, and whether it is depth."""
        first, output = np.zeros(1, np.int64), engine.output(PixelFormat(), 1)
        engine.read(
            [Request(stream, ids, output, slots) for stream, ids, slots in self.frames(camera, first, first)]
        )
        return tuple(output.take(0).shape[1:])

    def column(self, key: str, rows: IntArray) -> Any:
        if key in self.values:
            return self.values[key][rows]
        if key == "task_index":
            return self._task_of_row[rows].astype(np.int64)
        episodes = self.edges.searchsorted(rows, "right").astype(np.int64) - 1
        if key == "episode_index":
            return episodes
        steps = rows - (0 if key == "index" else self.edges[episodes])
        return (steps / self._fps).astype(np.float32) if key == "timestamp" else steps

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return list(map(self.sentences.__getitem__, self._task_of_row[rows].tolist()))

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterator[StreamShare]:
        recordings, frame_ids = self._recording_of_episode[episodes], self._frame_ids[camera][rows]
        for slots in places_by_value(recordings):
            yield StreamShare(self._streams[camera][recordings[slots[0]]], frame_ids[slots], slots)
