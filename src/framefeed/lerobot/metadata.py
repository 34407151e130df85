"""`dataset.meta`: what the meta folder says, under lerobot's names."""

import math
import re
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

from framefeed.errors import BadValueError, MissingFileError, counted, printable
from framefeed.lerobot.depth import is_depth, unit_change
from framefeed.lerobot.episodes import read_episodes
from framefeed.lerobot.files import read_json
from framefeed.lerobot.stats import FeatureStats, read_stats
from framefeed.lerobot.tasks import Tasks
from framefeed.storage.source import Folder

LANGUAGE_COLUMNS = ("language_persistent", "language_events")
_VERSIONS = ("v2.0", "v2.1", "v3.0")
# lerobot's own, Arrow's, and what other writers call columns of Python values.
_DTYPE = re.compile(
    r"video|image|language|(u?int|float)\d*|double|bool(ean)?|(large_)?(string|binary)(_view)?"
    r"|(time|date|duration|decimal|list).*|null|str|bytes|object|dict|json"
)
_OPTIONAL_INFO = ("robot_type", "storage_format", "tools", "data_path", "video_path")


class Info(dict[str, Any]):
    """meta/info.json, by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in _OPTIONAL_INFO:
            raise AttributeError(name)
        return self.get(name)


class Metadata:
    """Describes all episodes, whatever `episodes=` chose, but only the cameras that are read. Pickles."""

    storage_format = "lerobot"

    def __init__(self, repo_id: str, folder: Folder, revision: str | None, depth_unit: str) -> None:
        self.repo_id = repo_id
        self.revision = revision
        self.root: Path | str = folder.name if "://" in folder.name else Path(folder.name)
        self._folder = folder
        self._depth_unit = depth_unit
        self._info_name = f"{folder.name}/meta/info.json"
        try:
            self.info = _checked_info(read_json(folder.open("meta/info.json")), self._info_name)
        except MissingFileError:
            raise MissingFileError(
                f"{self._info_name} does not exist. Pass the folder that holds meta/ and data/ as root=."
            ) from None
        self._v3 = self.info["codebase_version"] == "v3.0"
        self.fps: float = self.info["fps"]
        self.robot_type: str | None = self.info.robot_type
        self.chunks_size: int = self.info.chunks_size
        self.data_path: str | None = self.info.data_path
        self.video_path: str | None = self.info.video_path
        self.features: dict[str, dict[str, Any]] = dict(self.info["features"])
        self.episodes = read_episodes(folder, v3=self._v3)
        self.tasks = Tasks(folder, v3=self._v3)
        self.total_episodes = len(self.episodes)
        self.total_frames = int(self.episodes._numbers("length").sum())
        self.total_tasks = len(self.tasks)
        if self.info.get("total_frames", self.total_frames) != self.total_frames:
            message = (
                f"{self._info_name} counts {self.info['total_frames']!r} frames, but the episodes that are "
                f"listed hold {self.total_frames}. Only those are read.{folder.why_partial}"
            )
            warnings.warn(printable(message), stacklevel=3)

    @cached_property
    def stats(self) -> dict[str, FeatureStats] | None:
        """By feature. It may be changed. It is read on first use, since v2.1 stores it by episode."""
        by_episode = self.info["codebase_version"] == "v2.1"
        stats = read_stats(self._folder, self.episodes["episode_index"] if by_episode else None)
        if stats is None:
            warnings.warn(printable(self._no_stats()), stacklevel=3)
        for key in self.depth_keys:
            if stats and key in stats and (change := unit_change(self.features[key], self._depth_unit)):
                factor = 1000.0**change
                stats[key] = {name: v if name == "count" else v * factor for name, v in stats[key].items()}
        return stats

    def _no_stats(self) -> str:
        file = "episodes_stats.jsonl" if self.info["codebase_version"] == "v2.1" else "stats.json"
        return (
            f"{self._folder.name}/meta/{file} does not exist, so there are no statistics for a policy to "
            "normalise with. Restore it, or compute them."
        )

    def get_task_index(self, task: str) -> int | None:
        return self.tasks._number(task)

    def _keys(self, *dtypes: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature["dtype"] in dtypes]

    @property
    def video_keys(self) -> list[str]:
        return self._keys("video")

    @property
    def image_keys(self) -> list[str]:
        return self._keys("image")

    @property
    def camera_keys(self) -> list[str]:
        return self._keys("video", "image")

    @property
    def depth_keys(self) -> list[str]:
        return [key for key in self.camera_keys if is_depth(self.features[key])]

    @property
    def has_language_columns(self) -> bool:
        return any(key in self.features for key in LANGUAGE_COLUMNS)

    @property
    def names(self) -> dict[str, Any]:
        return {key: feature.get("names") for key, feature in self.features.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: feature["shape"] for key, feature in self.features.items()}

    def __repr__(self) -> str:
        counts = f"{counted(self.total_episodes, 'episode')}, {counted(self.total_frames, 'frame')}"
        return f"Metadata({self.repo_id!r}, {counts})"


def _checked_info(info: dict[str, Any], name: str) -> Info:
    def refuse(what: str, value: Any, needed: str) -> BadValueError:
        return BadValueError(f"{name}: {what} is {value!r:.200}, where {needed} is needed. Correct it.")

    if info.get("codebase_version") not in _VERSIONS:
        raise refuse("codebase_version", info.get("codebase_version"), f"one of {_VERSIONS}")
    if info.get("storage_format") not in (None, "lerobot"):
        raise refuse("storage_format", info["storage_format"], "the ordinary Parquet and video layout")
    if type(fps := info.get("fps")) not in (int, float) or not 0 < info["fps"] < math.inf:
        raise refuse("fps", fps, "a positive number")
    chunks_size = info.get("chunks_size", 1000)
    if type(chunks_size) not in (int, float) or not 1 <= chunks_size < math.inf:
        raise refuse("chunks_size", chunks_size, "a positive number")
    if not isinstance(info.get("features"), dict):
        raise refuse("features", info.get("features"), "an object")
    for key, feature in info["features"].items():
        if not (
            isinstance(feature, dict)
            and isinstance(feature.get("dtype"), str)
            and isinstance(shape := feature.get("shape"), list)
            and all(type(side) in (int, float) and side >= 0 and side % 1 == 0 for side in shape)
            and all(isinstance(feature.get(part) or {}, dict) for part in ("info", "video_info"))
        ):
            raise refuse(f"the feature {key!r}", feature, "an object with a dtype and a shape")
        if not _DTYPE.fullmatch(feature["dtype"]):
            needed = "video, image, string, language, bool or a number type such as float32"
            raise refuse(f"the dtype of {key!r}", feature["dtype"], needed)
        feature["shape"] = tuple(map(int, shape))
    return Info(info, chunks_size=int(chunks_size))
