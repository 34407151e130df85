"""Aligned recordings as a source of samples."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError
from framefeed.formats.ros.align import Alignment
from framefeed.formats.ros.features import FieldPath, TextPath
from framefeed.formats.ros.stream import TopicStream
from framefeed.samples.source import NumberedSource, StreamShare, places_by_value

# A message's place and time, what its GOP index knows of it, and the sample that takes it.
_MESSAGE_BYTES = 68


class RecordingSource(NumberedSource):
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
        self.name, self.is_remote, self.fps = name, is_remote, fps
        self.streams = {key: [each[topic] for each in streams] for key, topic in topics.items()}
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
        self.sentences, self.task_of_row = list(numbers), np.concatenate(by_row)
        parts = [part for part in parts if len(part.starts)]
        lengths = [np.diff(part.starts, append=len(part.times_ns)) for part in parts]
        self.edges = np.concatenate([[0], *lengths]).cumsum(dtype=np.int64)
        self.episode_numbers = np.arange(len(self.edges) - 1)
        self._frame_ids = {
            key: np.concatenate([part.frame_ids[topic] for part in parts]) for key, topic in topics.items()
        }
        counts = (1 + int(np.count_nonzero(np.diff(each))) for each in self._frame_ids.values())
        self.rows_a_frame = max((-(-int(self.edges[-1]) // each) for each in counts), default=1)
        self.values = {
            key: np.concatenate([np.hstack([part.values[path] for path in each]) for part in parts])
            for key, each in fields.items()
        }
        self.column_keys = [*fields, *self.index_features]
        messages = sum(len(stream) for each in self.streams.values() for stream in each)
        self.resident_bytes = sum(each.nbytes for each in self.values.values()) + _MESSAGE_BYTES * messages

    def column(self, key: str, rows: IntArray) -> Any:
        return self.values[key][rows] if key in self.values else super().column(key, rows)

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterator[StreamShare]:
        recordings, frame_ids = self._recording_of_episode[episodes], self._frame_ids[camera][rows]
        for slots in places_by_value(recordings):
            yield StreamShare(self.streams[camera][recordings[slots[0]]], frame_ids[slots], slots)

    def stored_order(self, camera: str) -> str:
        """All the recordings must share it."""
        recordings, episodes = np.unique(self._recording_of_episode, return_index=True)
        streams = [self.streams[camera][each] for each in recordings]
        firsts = self._frame_ids[camera][self.edges[episodes]].tolist()
        found: dict[str, str] = {
            stream.stored_order(first): stream.name for stream, first in zip(streams, firsts)
        }
        if len(found) > 1:
            raise BadValueError(
                f"channels= cannot suit both {found['rgb']}, in RGB, and {found['bgr']}, in BGR.",
                remedy="Make a dataset of each kind, and mix them.",
            )
        return next(iter(found))
