"""What a command was pointed at: a dataset, a recording or a video."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import urlsplit

from framefeed.cli.options import parse_storage_options
from framefeed.errors import BadValueError, FramefeedError, MissingFileError
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.loading.dataset import chosen_cameras
from framefeed.recording.episode import Episode
from framefeed.storage.locations import open_source
from framefeed.storage.read_only import lies_in
from framefeed.storage.source import Access, SourceFile
from framefeed.video.video import Video

VIDEO_CAMERA = "video"
_FILE_SUFFIXES = (".mcap", ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")


class Subject:
    """Its `cameras` are those that the user chose, or else all."""

    kind: Literal["dataset", "recording", "video"]

    def __init__(
        self,
        location: str,
        cameras: list[str] | None = None,
        storage_pairs: list[str] | None = None,
        revision: str | None = None,
        *,
        tolerance_s: float = 1e-4,
        decode_parallelism: int | None = None,
    ) -> None:
        path = Path(os.path.expanduser(location))
        self._location = os.path.abspath(path) if os.path.isdir(path) else location
        storage_options = parse_storage_options(storage_pairs)
        self._options: dict[str, Any] = {
            "storage_options": storage_options,
            "decode_parallelism": decode_parallelism,
        }
        self._dataset_options: dict[str, Any] = {"revision": revision, "tolerance_s": tolerance_s}
        self._dataset_options |= {"array_type": "numpy", "return_uint8": True}
        self.recording: Episode | None = None
        if _is_file(location, path):
            source = open_source(location, Access(storage_options=storage_options))
            self.name = source.name
            if revision is not None:
                raise BadValueError(f"{self.name}: --revision is for datasets. Name it in the file's URL.")
            if SourceFile(source).read(5) == b"\x89MCAP" or _suffix(location) == ".mcap":
                self.recording = Episode(location, **self._options)
                self.kind, available = "recording", list(self.recording.cameras)
            else:
                self.kind, available = "video", [VIDEO_CAMERA]
        else:
            self.kind = "dataset"
            self.tables = self.dataset(cameras=[])
            """The dataset with no camera, which opens whatever is wrong with them."""
            self.name = self.tables._name
            features = self.tables.meta.info["features"]
            available = [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]
        self.cameras = chosen_cameras(cameras or None, available, self.name)
        self.has_all_cameras = self.cameras == available

    def dataset(self, **options: Any) -> LeRobotDataset:
        defaults = self._options | self._dataset_options
        return LeRobotDataset(self._location, **(defaults | options))

    def readable_dataset(self, **options: Any) -> tuple[LeRobotDataset, dict[str, FramefeedError]]:
        """The dataset with those of `cameras` that its metadata can place, and why it cannot the others."""
        try:
            return self.dataset(cameras=self.cameras, **options), {}
        except FramefeedError:
            errors = {}
            for camera in self.cameras:
                try:
                    self.dataset(cameras=[camera], **options)
                except FramefeedError as error:
                    errors[camera] = error
            return self.dataset(cameras=[c for c in self.cameras if c not in errors], **options), errors

    def video(self, camera: str) -> Video:
        """A recording's camera, or the video."""
        return self.recording.video(camera) if self.recording else Video(self._location, **self._options)

    def require_cameras(self) -> None:
        if not self.cameras:
            raise BadValueError(
                f"{self.name} has no cameras that can be read. Give a source that has pictures, "
                "or copy this one again if it should have some."
            )

    def refuse_unless_dataset(self, option: str, value: object) -> None:
        if value is not None and self.kind != "dataset":
            raise BadValueError(f"{option} is for datasets, and {self.name} is a {self.kind}.")

    def check_output(self, path: Path) -> None:
        if lies_in(path, self.name):
            raise BadValueError(
                f"{path} lies in the source or in a dataset, which are never written to. Pass --output."
            )


def _suffix(location: str) -> str:
    try:
        return PurePosixPath(urlsplit(location).path if "://" in location else location).suffix.lower()
    except ValueError:
        raise BadValueError("The source is not a valid URL.") from None


def _is_file(location: str, path: Path) -> bool:
    if "://" in location:
        return _suffix(location) in _FILE_SUFFIXES
    if os.path.exists(path):
        return not os.path.isdir(path)
    # Anything else is looked up on the Hub, whose ids are owner/name.
    if _suffix(location) in _FILE_SUFFIXES or location.count("/") != 1 or location[0] in "./~":
        raise MissingFileError(f"{location}: no such file or folder. Give a path, a URL or a Hub id.")
    return False
