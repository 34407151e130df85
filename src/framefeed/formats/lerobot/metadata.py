"""`dataset.meta`: what the meta folder says, under lerobot's names."""

import copy
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from framefeed.arguments import IntArray, one_of
from framefeed.errors import BadValueError, FramefeedError, MissingFileError, counted, warn_of
from framefeed.formats.lerobot.depth import unit_change
from framefeed.formats.lerobot.episodes import EpisodeTable, read_episodes
from framefeed.formats.lerobot.files import bad_metadata, read_json
from framefeed.formats.lerobot.layout import Files, TableFolder
from framefeed.formats.lerobot.locate import GIVE_THE_FOLDER
from framefeed.formats.lerobot.modality import Part
from framefeed.formats.lerobot.numbering import numbered_by_length, numbered_v3
from framefeed.formats.lerobot.renaming import RenamedEpisodes
from framefeed.formats.lerobot.runs import count_rows
from framefeed.formats.lerobot.stats import FeatureStats, read_stats
from framefeed.formats.lerobot.tasks import Tasks
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import DatasetMetadata, Stats
from framefeed.storage.source import Folder

LANGUAGE_COLUMNS = ("language_persistent", "language_events")
_VERSIONS = ("v2.0", "v2.1", "v3.0")
# lerobot's own, Arrow's, and what other writers call columns of Python values.
_DTYPE = re.compile(
    r"video|image|language|(u?int|float)\d*|double|bool(ean)?|(large_)?(string|binary)(_view)?"
    r"|(time|date|duration|decimal|list).*|null|str|bytes|object|dict|json"
)
# What lerobot takes for a field that the file leaves out.
_INFO_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("robot_type", "storage_format", "tools", "data_path", "video_path")),
    **dict.fromkeys(("total_episodes", "total_frames", "total_tasks"), 0),
    "data_files_size_in_mb": 100,
    "video_files_size_in_mb": 200,
    "splits": {},
}


class Info(dict[str, Any]):
    """meta/info.json, by key or by attribute. Its features are the file's, whatever the dataset reads."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in _INFO_DEFAULTS:
            raise AttributeError(name)
        return self[name] if name in self else copy.copy(_INFO_DEFAULTS[name])

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self, *_INFO_DEFAULTS})

    def to_dict(self) -> dict[str, Any]:
        """A copy that is plain JSON, with lists for shapes."""
        return dict(json.loads(json.dumps(self)))


class Metadata(DatasetMetadata):
    """Describes all episodes, whatever `episodes=` chose, but only the cameras that are read. Pickles."""

    fps: float
    tasks: Tasks
    episodes: EpisodeTable

    def __init__(self, repo_id: str, folder: Folder, revision: str | None, depth_unit: str | None) -> None:
        """With no `depth_unit`, the statistics of depth are in the unit in which they are stored."""
        self.repo_id = repo_id
        self.revision = revision
        self.root: Path | str = folder.name if "://" in folder.name else Path(folder.name)
        self._folder = folder
        self.storage_format = folder.storage_format if isinstance(folder, TableFolder) else "lerobot"
        self._depth_unit = depth_unit
        name_of = folder.name_of if isinstance(folder, TableFolder) else partial("{}/{}".format, folder.name)
        self._info_name = name_of("meta/info.json")
        try:
            self.info = _checked_info(read_json(folder.open("meta/info.json")), self._info_name)
        except MissingFileError:
            raise MissingFileError(
                f"{self._info_name} does not exist.",
                kind="missing_file",
                file=self._info_name,
                remedy=GIVE_THE_FOLDER,
            ) from None
        self._v3 = self.info["codebase_version"] == "v3.0"
        self.fps = self.info["fps"]
        self.robot_type: str | None = self.info.robot_type
        self.chunks_size: int = self.info.chunks_size
        self.data_path: str | None = self.info.data_path
        self.video_path: str | None = self.info.video_path
        self.features: dict[str, dict[str, Any]] = dict(self.info["features"])
        self._renamed: dict[str, str] = {}
        """From a camera's new name to its stored key."""
        self._parts: Mapping[str, Part] = {}
        self._file_lists: dict[str | None, Files] = {}
        self.episodes = self._stored_episodes = episodes = read_episodes(folder, v3=self._v3)
        if isinstance(folder, TableFolder):
            episodes._name = name_of("meta/episodes")
        self.episodes = numbered_v3(episodes, self._count_rows) if self._v3 else numbered_by_length(episodes)
        self._stored_episodes, self._file_lists = self.episodes, {}
        self.tasks = Tasks(folder, v3=self._v3)
        self.total_episodes = len(self.episodes)
        self.total_frames = int(self.episodes._numbers("length").sum())
        self.total_tasks = len(self.tasks)
        for fault in list(self._wrong_totals("frames", "episodes"))[:1]:
            warn_of(fault, stacklevel=3)

    def _wrong_totals(self, *nouns: str) -> Iterator[FramefeedError]:
        for noun in () if self.episodes._faults else nouns:  # An entry that cannot be used has no length.
            found = getattr(self, f"total_{noun}")
            if (declared := self.info.get(f"total_{noun}", found)) != found:
                cause = f" counts {declared!r:.80} {noun}, but the lists hold {found}. Only those are read"
                remedy = self._folder.why_partial.strip() or f"Correct total_{noun}."
                yield bad_metadata(self._info_name, cause, remedy, "wrong_total")

    def _stored_key(self, camera: str) -> str:
        return self._renamed.get(camera, camera)

    def _files(self, camera: str | None) -> Files:
        key = camera and self._stored_key(camera)
        if key not in self._file_lists:
            self._file_lists[key] = Files(self._folder, self.info, self._stored_episodes, key)
        return self._file_lists[key]

    def _count_rows(self, positions: IntArray) -> IntArray:
        return count_rows(self._files(None), self.episodes._numbers("episode_index"), positions)

    def _choose_cameras(self, cameras: Collection[str] | Mapping[str, str]) -> None:
        """Forget the others, with whatever is wrong with them. A dict gives new names, in its own order."""
        stored, all_cameras = self.features, self.camera_keys
        names = (
            cameras if isinstance(cameras, Mapping) else {key: key for key in all_cameras if key in cameras}
        )
        for key in names.values():
            _check_feature(key, stored[key], self._info_name)
        self.features, in_order = {}, iter(names)
        for key, feature in stored.items():
            if key not in all_cameras:
                self.features[key] = feature
            for name in islice(in_order, list(names.values()).count(key)):
                self.features[name] = stored[names[name]]
        if any(name != key for name, key in names.items()):
            self._renamed = dict(names)
            self.episodes = RenamedEpisodes(self._stored_episodes, self._renamed)

    def _add_parts(self, parts: Mapping[str, Part]) -> None:
        self._parts = parts
        self.features |= {
            key: part.feature(self.features.get(part.column, {})) for key, part in parts.items()
        }

    def complete(self, cameras: Mapping[str, CameraSpec], compute_stats: Callable[[], Stats]) -> None:
        """Policies are built from the declared shapes, so those must be the shapes that they will get."""
        for key, camera in cameras.items():
            is_cropped = camera.pixels.adjustment and camera.pixels.adjustment.crop
            shape, size = (
                self.features[key]["shape"],
                camera.pixels.size or (is_cropped and camera.stored_size),
            )
            if size and len(shape) == 3:
                shape = (shape[0], *size) if is_channels_first(shape) else (*size, shape[2])
                self.features[key] = self.features[key] | {"shape": shape}

    @cached_property
    def stats(self) -> dict[str, FeatureStats] | None:
        """By feature. It may be changed. It is read on first use, since v2.1 stores it by episode."""
        episodes = self.episodes["episode_index"] if self.info["codebase_version"] == "v2.1" else None
        stored = read_stats(self._folder, episodes, set(map(self._stored_key, self.features)))
        if stored is None:
            warn_of(self._no_stats(), stacklevel=3)
            return None
        replaced = {*self._renamed, *self._renamed.values(), *self._parts}
        stats = {key: each for key, each in stored.items() if key not in replaced}
        stats |= {name: copy.deepcopy(stored[key]) for name, key in self._renamed.items() if key in stored}
        for key, part in self._parts.items():
            if part.span and part.column in stored:
                stats[key] = part.stats(stored[part.column], self.features[part.column])
        self._rescale(stats, None, self._depth_unit)
        return stats

    def rescale_depth_stats(self, output_unit: str) -> None:
        """Put the statistics of each depth camera that records its unit into "mm" or "m"."""
        one_of("output_unit", output_unit, "mm", "m")
        self._rescale(vars(self).get("stats") or {}, self._depth_unit, output_unit)
        self._depth_unit = output_unit

    def _rescale(self, stats: dict[str, FeatureStats], old_unit: str | None, unit: str | None) -> None:
        for key in filter(stats.__contains__, self.depth_keys):
            if change := unit_change(self.features[key], unit) - unit_change(self.features[key], old_unit):
                factor = 1000.0**change
                stats[key] = {name: v if name == "count" else v * factor for name, v in stats[key].items()}

    def _no_stats(self) -> FramefeedError:
        file = "episodes_stats.jsonl" if self.info["codebase_version"] == "v2.1" else "stats.json"
        cause = " does not exist, so there are no statistics for a policy to normalise with"
        return bad_metadata(
            f"{self._folder.name}/meta/{file}", cause, "Restore it, or compute them.", "no_stats"
        )

    @property
    def task_sentences(self) -> list[str]:
        return list(dict.fromkeys(self.tasks._by_number.values()))

    def get_task_index(self, task: str) -> int | None:
        return self.tasks._number(task)

    @property
    def has_language_columns(self) -> bool:
        return any(key in self.features for key in LANGUAGE_COLUMNS)

    def __repr__(self) -> str:
        counts = f"{counted(self.total_episodes, 'episode')}, {counted(self.total_frames, 'frame')}"
        return f"{type(self).__name__}({self.repo_id!r}, {counts})"


def is_channels_first(shape: tuple[Any, ...]) -> bool:
    return shape[0] in range(5) and shape[2] not in range(5)


def _refusal(name: str, what: str, value: Any, needed: str) -> BadValueError:
    return bad_metadata(name, f": {what} is {value!r:.200}, where {needed} is needed")


def _checked_info(info: dict[str, Any], name: str) -> Info:
    refuse = partial(_refusal, name)
    spelt = re.fullmatch(r"v?(\d)(\.\d+)?(\.\d+)?", str(info.get("codebase_version")))
    version = spelt and f"v{spelt[1]}{spelt[2] or '.0'}"
    if version not in _VERSIONS:
        if not (spelt and spelt[1] == "3"):
            raise refuse("codebase_version", info.get("codebase_version"), f"one of {_VERSIONS}")
        cause = f": codebase_version is {version:.20}, which is read as v3.0, as in lerobot"
        warn_of(bad_metadata(name, cause, "Look for a newer framefeed.", "newer_version"), stacklevel=4)
        version = "v3.0"
    if info.get("storage_format") not in (None, "lerobot", "lance"):
        cause = (
            f": storage_format is {info['storage_format']!r:.200}, and only 'lerobot' and 'lance' are read"
        )
        raise bad_metadata(name, cause, "Convert the dataset to one of them, or look for a newer framefeed.")
    if type(fps := info.get("fps")) not in (int, float) or not 0 < info["fps"] < math.inf:
        raise refuse("fps", fps, "a positive number")
    chunks_size = info.get("chunks_size", 1000)
    if type(chunks_size) not in (int, float) or not 1 <= chunks_size < math.inf:
        raise refuse("chunks_size", chunks_size, "a positive number")
    if not isinstance(info.get("features"), dict):
        raise refuse("features", info.get("features"), "an object")
    for key, feature in info["features"].items():
        is_camera = isinstance(feature, dict) and feature.get("dtype") in ("video", "image")
        with suppress(*[BadValueError] * is_camera):  # It is checked again if it is chosen.
            _check_feature(key, feature, name)
    return Info(info, codebase_version=version, chunks_size=int(chunks_size))


def _check_feature(key: str, feature: Any, name: str) -> None:
    """Its shape becomes a tuple. A side of None or -1 varies from row to row."""
    if not (
        isinstance(feature, dict)
        and isinstance(feature.get("dtype"), str)
        and isinstance(shape := feature.get("shape"), list | tuple)
        and all(
            side is None or (type(side) in (int, float) and side >= -1 and side % 1 == 0) for side in shape
        )
        and all(isinstance(feature.get(part) or {}, dict) for part in ("info", "video_info"))
    ):
        raise _refusal(name, f"the feature {key!r}", feature, "an object with a dtype and a shape")
    if not _DTYPE.fullmatch(feature["dtype"]):
        needed = "video, image, string, language, bool or a number type such as float32"
        raise _refusal(name, f"the dtype of {key!r}", feature["dtype"], needed)
    feature["shape"] = tuple(None if side is None else int(side) for side in shape)
