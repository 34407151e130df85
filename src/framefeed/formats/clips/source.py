"""Plain videos as a source of samples. Each video is an episode, and each frame a row."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, MissingFileError, errors_at, warn_of
from framefeed.executor import map_parallel
from framefeed.formats.clips.catalogue import VideoFile, VideoInfo
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.samples.source import SampleSource, StreamShare, places_by_value
from framefeed.storage.locations import open_source
from framefeed.storage.source import WAITING_THREADS, Access, Source, changed_error, removed_error
from framefeed.video.indexes import FRAME_BYTES, MAX_INDEX_BYTES, cached_stream
from framefeed.video.stream import FileStream

CAMERA = "video"
_MAX_KEPT_FILES = 1 << 16
# A video's names, and what its index takes beyond its frames.
_NAME_BYTES, _INDEX_BYTES = 600, 4096


class ClipSource(SampleSource):
    """`videos` are by `video_index`."""

    column_keys = ("video_index", "frame_indices")
    is_bare = True

    def __init__(self, name: str, videos: Mapping[int, VideoFile], access: Access) -> None:
        self.name, self._videos, self._access = name, list(videos.values()), access
        self.episode_numbers = np.fromiter(videos, np.int64)
        self.edges = np.cumsum([0, *(each.info.frames for each in self._videos)], dtype=np.int64)
        self.is_remote = any(isinstance(each.file, Source) for each in self._videos)
        index_bytes = int(self.edges[-1]) * FRAME_BYTES + len(videos) * _INDEX_BYTES
        self.resident_bytes = min(MAX_INDEX_BYTES, index_bytes) + len(videos) * _NAME_BYTES
        self._files: ProcessLocal[Lru[Source]] = ProcessLocal(partial(Lru, _MAX_KEPT_FILES))
        self._miscounted: set[int] = set()

    def column(self, key: str, rows: IntArray) -> Any:
        episodes = self.episodes_of(rows)
        return self.episode_numbers[episodes] if key == "video_index" else rows - self.edges[episodes]

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return [""] * len(rows)

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterator[StreamShare]:
        frame_ids, by_video = rows - self.edges[episodes], places_by_value(episodes)
        wanted = [int(episodes[slots[0]]) for slots in by_video]
        streams = map_parallel("open", WAITING_THREADS if self.is_remote else 1, self._stream, wanted)
        for episode, stream, slots in zip(wanted, streams, by_video):
            if len(stream) != self._videos[episode].info.frames:
                self._report_miscount(episode, stream, int(frame_ids[slots].max()))
            yield StreamShare(stream, frame_ids[slots], slots)

    def _stream(self, episode: int) -> FileStream:
        with errors_at(self.episode_numbers[episode], CAMERA):
            return cached_stream(self._files.get().get(episode, lambda: self._open(self._videos[episode])))

    def _open(self, video: VideoFile) -> Source:
        """The file, or a copy of it, as each node of a cluster may hold."""
        if isinstance(video.file, Source):
            return video.file
        try:
            source = open_source(video.file, self._access)
        except MissingFileError as error:
            raise removed_error(error.file or self.name) from None
        if source.identity == video.identity:
            return source
        with suppress(BadValueError):
            if VideoInfo.of(cached_stream(source)).signature == video.info.signature:
                return source
        raise changed_error(source.name)

    def _report_miscount(self, episode: int, stream: FileStream, last_frame: int) -> None:
        """The clips were numbered by the file's tables, and stay so: ranks and saved states rest on that."""
        listed, number = self._videos[episode].info.frames, int(self.episode_numbers[episode])
        cause = f"{stream.name} has {len(stream)} frames, where its tables list {listed}"
        remedy = "Rewrite it with `ffmpeg -i IN -c copy OUT.mkv`"
        if last_frame >= len(stream):
            raise BadValueError(
                f"{cause}, so the clip that needs frame {last_frame} does not exist.",
                kind="no_frame",
                file=stream.name,
                remedy=f'{remedy}, or pass on_error="skip" to the loader.',
            ).at(number, CAMERA)
        if len(stream) > listed and episode not in self._miscounted:
            self._miscounted.add(episode)
            cause = f"{cause}, so no clip takes the last of them."
            fault = BadValueError(cause, kind="miscounted", file=stream.name, remedy=f"{remedy}.")
            warn_of(fault, f"miscounted {number}")
