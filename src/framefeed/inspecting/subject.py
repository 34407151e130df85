"""What a command or a check was pointed at: a dataset, a recording or a video.

This is the one place outside their own packages that looks behind `Video`, `Episode` and `LeRobotDataset`.
"""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import urlsplit

from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.errors import BadTypeError, BadValueError, MissingFileError
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.lerobot.images import ImageCamera
from framefeed.lerobot.locate import locate_dataset
from framefeed.lerobot.metadata import Metadata
from framefeed.lerobot.selection import Selection
from framefeed.lerobot.source import open_camera
from framefeed.lerobot.table import Table
from framefeed.lerobot.videos import Matching, VideoCamera
from framefeed.loading.dataset import chosen_cameras
from framefeed.loading.samples import Samples
from framefeed.recording.container import Container
from framefeed.recording.episode import Episode
from framefeed.storage.locations import open_source
from framefeed.storage.read_only import lies_in
from framefeed.storage.source import Access, ByteSpan, Location, SourceFile
from framefeed.video.stream import TimedStream
from framefeed.video.video import Video

VIDEO_CAMERA = "video"
_FILE_SUFFIXES = (
    *(".mcap", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi"),
    *(".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc"),
    *(".h5", ".hdf5", ".tfrecord", ".bag", ".db3", ".zstd"),  # So that they are refused by name.
)


class Subject:
    """Its `cameras` are those that the user chose, or else all."""

    kind: Literal["dataset", "recording", "video"]
    meta: Metadata
    """A dataset's, with the chosen cameras."""

    def __init__(
        self,
        location: Location,
        cameras: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        revision: str | None = None,
        *,
        tolerance_s: float = 1e-4,
        frames_by: str = "time",
        decode_parallelism: int | None = None,
    ) -> None:
        self.matching = Matching.of(frames_by, tolerance_s)
        self.engine = Engine(decode_parallelism, Counters())
        self._revision = revision
        self._options: dict[str, Any] = {
            "storage_options": storage_options,
            "decode_parallelism": decode_parallelism,
        }
        self._videos: dict[str, Video] = {}
        self.recording: Episode | None = None
        access = Access(storage_options=storage_options)
        self._location: Any = _absolute_if_folder(location)
        if isinstance(self._location, ByteSpan) or _is_file(self._location):
            source = open_source(location, access)
            self.name = source.name
            if revision is not None:
                raise BadValueError(f"{self.name}: a revision is for datasets. Name it in the file's URL.")
            if SourceFile(source).read(5) == b"\x89MCAP" or _suffix(source.name) == ".mcap":
                self.recording = Episode(location, **self._options)
                self.kind, available = "recording", list(self.recording.cameras)
            else:
                self.kind, available = "video", [VIDEO_CAMERA]
        else:
            folder = locate_dataset(self._location, None, None, access, revision)
            self.meta = Metadata(folder.name, folder, revision, "mm")
            self.kind, self.name, available = "dataset", folder.name, self.meta.camera_keys
        self.cameras = chosen_cameras(cameras, available, self.name)
        self.has_all_cameras = self.cameras == available
        self.refuse_unless_dataset("frames_by", None if frames_by == "time" else frames_by)
        if self.kind == "dataset":
            self.meta._choose_cameras(self.cameras)

    def dataset(self, **options: Any) -> LeRobotDataset:
        defaults: dict[str, Any] = self._options | {"revision": self._revision} | self.matching._asdict()
        defaults |= {"array_type": "numpy", "return_uint8": True}
        return LeRobotDataset(self._location, **(defaults | options))

    @cached_property
    def selection(self) -> Selection:
        """All of a dataset's episodes, but for those whose entries cannot be used."""
        faulty = self.meta.episodes._faults
        usable = (
            [each for each in self.meta.episodes["episode_index"] if each not in faulty] if faulty else []
        )
        return Selection(self.meta, usable or None, None)

    def camera(self, key: str, table: Table) -> VideoCamera | ImageCamera:
        """A dataset's camera, over the episodes of `table`."""
        return open_camera(key, self.meta, table, self.matching)

    def video(self, camera: str) -> Video:
        """A recording's camera, or the video."""
        if camera not in self._videos:
            opened = (
                self.recording.video(camera) if self.recording else Video(self._location, **self._options)
            )
            self._videos[camera] = opened
        return self._videos[camera]

    def stream(self, camera: str) -> TimedStream:
        return self.video(camera)._stream

    @property
    def container(self) -> Container:
        assert self.recording
        return self.recording._container

    def require_cameras(self) -> None:
        if not self.cameras:
            raise BadValueError(
                f"{self.name} has no cameras that can be read.",
                kind="no_cameras",
                file=self.name,
                remedy="Give a source that has pictures.",
            )

    def refuse_unless_dataset(self, option: str, value: object) -> None:
        if value is not None and self.kind != "dataset":
            raise BadValueError(f"{option} is for datasets, and {self.name} is a {self.kind}.")

    def check_output(self, path: Path) -> None:
        if lies_in(path, self.name):
            raise BadValueError(
                f"{path} lies in the source or in a dataset, which are never written to. Pass --output."
            )


def samples_of(dataset: LeRobotDataset) -> Samples:
    return dataset._sample_spec


def _absolute_if_folder(location: Location) -> str | ByteSpan:
    if isinstance(location, ByteSpan):
        return location
    if not isinstance(location, str | os.PathLike):
        raise BadTypeError(f"The source must be a path, a URL or a Hub id, not {type(location).__name__}.")
    path = Path(os.path.expanduser(location))
    if os.path.isdir(path) or (isinstance(location, os.PathLike) and ":/" not in str(path)):
        return os.path.abspath(path)
    return os.fspath(location)


def _suffix(location: str) -> str:
    try:
        return PurePosixPath(urlsplit(location).path if "://" in location else location).suffix.lower()
    except ValueError:
        raise BadValueError("The source is not a valid URL.") from None


def _is_file(location: str) -> bool:
    if "://" in location:
        return _suffix(location) in _FILE_SUFFIXES
    if os.path.exists(path := os.path.expanduser(location)):
        return not os.path.isdir(path)
    # Anything else is looked up on the Hub, whose ids are owner/name.
    if _suffix(location) in _FILE_SUFFIXES or location.count("/") != 1 or location[0] in "./~":
        raise MissingFileError(
            f"{location}: no such file or folder.",
            kind="missing_file",
            file=location,
            remedy="Give a path, a URL or a Hub id.",
        )
    return False
