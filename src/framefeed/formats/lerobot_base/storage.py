"""`Storage`: what LeRobot's data model asks of whatever holds a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container
from typing import Any

from framefeed.arguments import IntArray
from framefeed.errors import (
    AccessDeniedError,
    Advice,
    BadValueError,
    MissingFileError,
    errors_at,
    errors_within,
)
from framefeed.formats.lerobot_base.episodes import numbered_by_length, numbered_v3, read_episodes
from framefeed.formats.lerobot_base.files import Reporter, read_json
from framefeed.formats.lerobot_base.info import Info, checked_info
from framefeed.formats.lerobot_base.layout import Layout, Selection
from framefeed.formats.lerobot_base.row_locator import DataFiles, count_rows
from framefeed.formats.lerobot_base.source import CameraFrames, EpisodeRows, ImageCamera, LeRobotSource
from framefeed.formats.lerobot_base.stats import FeatureStats, StoredStats, read_stats
from framefeed.formats.lerobot_base.tasks import read_tasks
from framefeed.formats.lerobot_base.videos import Matching, VideoCamera, VideoFiles
from framefeed.samples.spans import Spans
from framefeed.samples.stats import column_stats
from framefeed.storage.source import Folder

GIVE_THE_FOLDER = Advice(
    "Pass the folder that holds meta/ and data/ as root=.", "Give the folder that holds meta/ and data/."
)


class Storage(ABC):
    """One dataset's metadata, rows and frames. Making it reads only the metadata. Pickles."""

    format: str
    """What `meta.storage_format` gives."""
    gives_uint8_images = False
    """Whether `return_uint8` applies to images. In lerobot, it applies only to video."""
    keeps_single_step = False
    """Whether a video's window of one frame has a time axis. In lerobot, only an image's has."""

    def __init__(self, layout: Layout) -> None:
        """Works out each episode's length and first `index`, which the layout may give twice."""
        self.layout, listed = layout, layout.episodes

        def stored_lengths(positions: IntArray) -> IntArray:
            return count_rows(self.data_files(), listed.numbers("episode_index"), positions)

        layout.episodes = numbered_v3(listed, stored_lengths) if layout.is_v3 else numbered_by_length(listed)

    @property
    def title(self) -> str:
        """The name of the format, for people."""
        return f"LeRobot {self.layout.info['codebase_version']}"

    @abstractmethod
    def read_stats(self, features: Container[str]) -> StoredStats | None:
        """The stored statistics, if any. Faulty ones are dropped, unless they are of `features`."""

    def stats(self, features: Container[str]) -> dict[str, FeatureStats] | None:
        """The stored statistics. If they are of other rows, each column's are computed anew."""
        if (stored := self.read_stats(features)) is None or not stored.is_stale:
            return stored and stored.by_feature
        numbers = self.layout.episodes.numbers("episode_index").tolist()
        usable = Selection(self.layout, [each for each in numbers if each not in self.layout.episodes.faults])
        source = LeRobotSource(self.rows(usable, lambda _: None), {})
        with errors_within("The stored statistics are of other rows, and new ones cannot be computed"):
            computed = column_stats(source, Spans.between(source.edges[:1], source.edges[-1:]))
        return stored.by_feature | {key: each for key, each in computed.items() if key in stored.by_feature}

    def read_modality(self, *, must_exist: bool) -> dict[str, Any]:
        """The content of GR00T's modality.json, which is empty if there is no such file."""
        return {}

    @abstractmethod
    def data_files(self) -> DataFiles:
        """What holds the rows. A table keeps to its present version from the first call on."""

    @abstractmethod
    def camera(self, key: str, rows: EpisodeRows, matching: Matching) -> CameraFrames:
        """The frames of a chosen camera for these rows."""

    def file_path(self, episode: Any, camera: str | None) -> str:
        """The file that holds an episode's rows, or its frames of a camera, relative to the root."""
        cause = f"{self.layout.name} has no data or video files: they are in {self.format.title()} tables."
        raise BadValueError(cause, kind="unsupported", remedy="Read them through the dataset.")

    def rows(
        self, selection: Selection, report: Reporter | None = None, keys: Collection[str] | None = None
    ) -> EpisodeRows:
        return EpisodeRows(self.layout, self.data_files(), selection, report, keys)

    def source(
        self, selection: Selection, matching: Matching, report: Reporter, keys: Collection[str] | None
    ) -> LeRobotSource:
        """With `keys`, it reads only those columns, and those that say where a row lies."""
        rows = self.rows(selection, report, keys)
        return LeRobotSource(rows, {key: self.camera(key, rows, matching) for key in self.layout.camera_keys})


def no_info(folder: Folder) -> MissingFileError:
    name = f"{folder.name}/meta/info.json"
    return MissingFileError(f"{name} does not exist.", kind="missing_file", file=name, remedy=GIVE_THE_FOLDER)


def read_info(folder: Folder) -> Info:
    try:
        return checked_info(read_json(folder.open("meta/info.json")), f"{folder.name}/meta/info.json")
    except MissingFileError:
        raise no_info(folder) from None


class MetaFolderStorage(Storage):
    """A storage with lerobot's meta/ folder, whose list of episodes says where each one's frames are."""

    def __init__(self, folder: Folder, info: Info) -> None:
        self.folder, is_v3 = folder, info["codebase_version"] == "v3.0"
        try:
            episodes, tasks = read_episodes(folder, v3=is_v3), read_tasks(folder, v3=is_v3)
        except (BadValueError, MissingFileError) as error:
            if info.get("total_episodes") != 0:
                raise
            error.remedy = "Open it again once an episode has been saved, and the recording finalized."
            raise error.within(
                f"{folder.name} has no episode yet, as when its first is still being recorded"
            ) from None
        info_name = f"{folder.name}/meta/info.json"
        super().__init__(
            Layout(folder.name, folder.is_remote, info, info_name, episodes, tasks, folder.why_partial)
        )

    @abstractmethod
    def video_files(self, stored_key: str) -> VideoFiles: ...

    @abstractmethod
    def first_missing_file(self, positions: IntArray) -> str | None:
        """A file that these episodes need, and that the local folder lacks."""

    def read_stats(self, features: Container[str]) -> StoredStats | None:
        is_by_episode = self.layout.info["codebase_version"] == "v2.1"
        episodes = self.layout.episodes.numbers("episode_index").tolist() if is_by_episode else None
        return read_stats(self.folder, episodes, features)

    def read_modality(self, *, must_exist: bool) -> dict[str, Any]:
        try:
            return read_json(self.folder.open("meta/modality.json"))
        except (MissingFileError, AccessDeniedError) as error:  # A bucket may answer 403 for what it lacks.
            if must_exist:
                error.remedy = "modality_keys= is for datasets that have GR00T's modality.json."
                raise
            return {}

    def camera(self, key: str, rows: EpisodeRows, matching: Matching) -> VideoCamera | ImageCamera:
        layout, stored_key = self.layout, self.layout.stored_key(key)
        if key in layout.image_keys:
            return ImageCamera(key, stored_key, rows, self.folder)
        with errors_at(camera=key):
            for fault in layout.offset_faults(key, rows.selection.positions):
                raise fault
            return VideoCamera(key, layout, self.video_files(stored_key), rows, matching)
