"""`LeRobotDatasetMetadata`: what users see of a dataset's metadata, under lerobot's names."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from framefeed.arguments import of_kind, one_of
from framefeed.errors import BadValueError, counted, warn_of
from framefeed.formats.lerobot.locate import Address, open_storage
from framefeed.formats.lerobot.metadata_tables import EpisodeTable, Tasks
from framefeed.formats.lerobot_base.depth import stats_unit
from framefeed.formats.lerobot_base.info import LANGUAGE_COLUMNS, is_channels_first
from framefeed.formats.lerobot_base.layout import episode_number
from framefeed.formats.lerobot_base.modality import Modality, Part
from framefeed.formats.lerobot_base.stats import FeatureStats
from framefeed.formats.lerobot_base.storage import Storage
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import DatasetMetadata, Stats, with_red_and_blue_swapped
from framefeed.storage.source import Access


class LeRobotDatasetMetadata(DatasetMetadata):
    """What a LeRobot dataset's meta folder says. Making it reads no video, and writes nothing. Pickles.

    As a dataset's `meta`, it describes all episodes, whatever `episodes=` chose, but only the cameras that
    are read.

    Args:
        repo_id: A folder, a URL, or an id on the Hub. With `root`, it is only a name.
        root: The dataset's folder or URL.
        revision: A branch, tag or commit on the Hub.
        force_cache_sync: Ask the Hub, even if the dataset has been downloaded.
        metadata_buffer_size: It has no effect.
        repo_type: "dataset" or "bucket", on the Hub.
        token: A token for the Hub, or False to send none.
        subfolder: Where the dataset lies within the repository or folder.
        storage_options: Settings and credentials for remote storage.

    Attributes:
        info: meta/info.json, by key or by attribute. Its features are the file's, whatever is read.
        episodes: A table with a row for each episode. A name gives a column, and a number gives a row.
        tasks: lerobot's table of tasks, whose `index` holds the sentences.
        storage_format: "lerobot", "lance" or "paimon".
        root: The folder or URL that is read.
    """

    fps: float
    tasks: Tasks
    episodes: EpisodeTable

    def __init__(
        self,
        repo_id: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        force_cache_sync: bool = False,
        metadata_buffer_size: int = 10,
        *,
        repo_type: str = "dataset",
        token: str | bool | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        address = Address(repo_id, root, revision, force_cache_sync, repo_type, token, subfolder)
        access = Access(storage_options=storage_options)
        self._describe(open_storage(address.folder(access), access), address, {}, None)

    def _describe(
        self, storage: Storage, address: Address, parts: Mapping[str, Part], depth_unit: str | None
    ) -> None:
        layout, info = storage.layout, storage.layout.info
        self._storage, self._parts, self._depth_unit = storage, parts, depth_unit
        self._stats_units: dict[str, str | None] = {}
        self.repo_id, self.revision, self.repo_type = address.label, address.revision, address.repo_type
        self.subfolder = None if address.subfolder is None else os.fspath(address.subfolder)
        self.root: Path | str = layout.name if "://" in layout.name else Path(layout.name)
        self.storage_format, self.info, self.fps = storage.format, info, layout.fps
        self.robot_type, self.chunks_size = info.robot_type, info.chunks_size
        self.data_path, self.video_path = info.data_path, info.video_path
        added = {key: part.feature(layout.features) for key, part in parts.items()}
        self.features = layout.features | added
        self.episodes = EpisodeTable(layout.episodes.table, layout.renamed)
        self.tasks = Tasks(layout.tasks.sentences, layout.tasks.numbers)
        self.total_episodes, self.total_frames = len(self.episodes), layout.total_frames
        self.total_tasks = len(self.tasks)
        for fault in list(layout.wrong_totals("frames", "episodes"))[:1]:
            warn_of(fault, stacklevel=3)

    def _complete(self, cameras: Mapping[str, CameraSpec], compute_stats: Callable[[], Stats]) -> None:
        """Policies are built from the declared shapes, so those must be the shapes that they will get."""
        for key, camera in cameras.items():
            is_cropped = camera.pixels.adjustment and camera.pixels.adjustment.crop
            shape = self.features[key]["shape"]
            size = camera.pixels.size or (is_cropped and camera.stored_size)
            if size and len(shape) == 3:
                shape = (shape[0], *size) if is_channels_first(shape) else (*size, shape[2])
                self.features[key] = self.features[key] | {"shape": shape}

    def _find_stats(self) -> dict[str, FeatureStats] | None:
        """The stored statistics by feature, or None if there are none. You may change them.

        They are read on first use, since v2.1 stores them by episode. If they are of other rows than the
        dataset has, the columns' statistics are computed from the rows.
        """
        layout, renamed = self._storage.layout, self._storage.layout.renamed
        if (stored := self._storage.stats(set(map(layout.stored_key, self.features)))) is None:
            warn_of(layout.no_stats(), stacklevel=4)
            return None
        replaced = {*renamed, *renamed.values(), *self._parts}
        stats = {key: each for key, each in stored.items() if key not in replaced}
        stats |= {name: copy.deepcopy(stored[key]) for name, key in renamed.items() if key in stored}
        stats |= {key: with_red_and_blue_swapped(stats[key]) for key in self._swapped & stats.keys()}
        for key, part in self._parts.items():
            if part.span and part.column in stored:
                stats[key] = part.stats(stored[part.column], layout.features)
        self._stats_units = {
            key: stats_unit(self.features[key], stats[key]) for key in self.depth_keys if key in stats
        }
        self._rescale(stats)
        return stats

    def rescale_depth_stats(self, output_unit: str) -> None:
        """Put the statistics of each depth camera into another unit.

        Args:
            output_unit: "mm" or "m".
        """
        one_of("output_unit", output_unit, "mm", "m")
        self._depth_unit = output_unit
        if stats := vars(self).get("stats"):
            self._rescale(stats)

    def _rescale(self, stats: dict[str, FeatureStats]) -> None:
        for key, unit in self._stats_units.items():
            if key in stats and unit and self._depth_unit not in (None, unit):
                factor = 1000.0 if unit == "m" else 1000.0**-1
                stats[key] = {name: v if name == "count" else v * factor for name, v in stats[key].items()}
                self._stats_units[key] = self._depth_unit

    @property
    def task_sentences(self) -> list[str]:
        """The distinct tasks, as a list."""
        return list(dict.fromkeys(self._storage.layout.tasks.by_number.values()))

    def get_task_index(self, task: str) -> int | None:
        """The number of a task, or None if the dataset has no such task.

        Args:
            task: The task's sentence.
        """
        tasks = self._storage.layout.tasks
        return tasks.numbers[tasks.sentences.index(task)] if task in tasks.sentences else None

    @property
    def has_language_columns(self) -> bool:
        """Whether it has lerobot's columns of language rows."""
        return any(key in self.features for key in LANGUAGE_COLUMNS)

    @property
    def url_root(self) -> str:
        """Where `repo_id` is on the Hub, wherever the dataset is read from."""
        return f"hf://{self.repo_type}s/{self.repo_id}/{self.subfolder or ''}".rstrip("/")

    @property
    def data_files_size_in_mb(self) -> Any:
        """The size at which the writer began a new data file."""
        return self.info.data_files_size_in_mb

    @property
    def video_files_size_in_mb(self) -> Any:
        """The size at which the writer began a new video file."""
        return self.info.video_files_size_in_mb

    def get_chunk_settings(self) -> dict[str, Any]:
        """`chunks_size`, `data_files_size_in_mb` and `video_files_size_in_mb`, as a dict."""
        names = ("chunks_size", "data_files_size_in_mb", "video_files_size_in_mb")
        return {name: getattr(self, name) for name in names}

    @property
    def modality_keys(self) -> list[str]:
        """What GR00T's modality.json offers to `modality_keys=`. Empty if there is no such file."""
        return list(Modality(self._storage, must_exist=False).entries)

    def filter_episodes(
        self, predicate: Callable[[dict[str, Any]], bool], candidates: Iterable[int] | None = None
    ) -> list[int]:
        """The sorted numbers of the episodes that a function accepts.

        Args:
            predicate: A function that takes a row of `episodes`, and says whether to keep that episode.
            candidates: The numbers of the episodes to ask about. The default is all.
        """
        of_kind("predicate", predicate, Callable, "a function of an episode's row")
        of_kind("candidates", candidates, Iterable, "a list of episode numbers")
        allowed = None if candidates is None else set(map(episode_number, candidates))
        rows = (row for row in self.episodes if allowed is None or row["episode_index"] in allowed)
        return [row["episode_index"] for row in rows if predicate(row)]

    def get_data_file_path(self, ep_index: int) -> Path:
        """The Parquet file that holds an episode's rows, relative to `root`.

        Args:
            ep_index: The episode's number. A negative one counts from the end.
        """
        return Path(self._storage.file_path(ep_index, None))

    def get_video_file_path(self, ep_index: int, vid_key: str) -> Path:
        """The video that holds an episode's frames, relative to `root`.

        Args:
            ep_index: The episode's number. A negative one counts from the end.
            vid_key: One of `video_keys`.
        """
        if vid_key not in self.video_keys:
            raise BadValueError(f"{self.root}: there is no video {vid_key!r}. Choose from {self.video_keys}.")
        return Path(self._storage.file_path(ep_index, vid_key))

    def __repr__(self) -> str:
        counts = f"{counted(self.total_episodes, 'episode')}, {counted(self.total_frames, 'frame')}"
        return f"{type(self).__name__}({self.repo_id!r}, {counts})"


def metadata_of(
    storage: Storage, address: Address, parts: Mapping[str, Part], depth_unit: str
) -> LeRobotDatasetMetadata:
    """The `meta` of a storage whose cameras have been chosen."""
    meta = LeRobotDatasetMetadata.__new__(LeRobotDatasetMetadata)
    meta._describe(storage, address, parts, depth_unit)
    return meta


def storage_of(meta: LeRobotDatasetMetadata) -> Storage:
    """What lies behind a `meta`, for the checks and the trainer."""
    return meta._storage
