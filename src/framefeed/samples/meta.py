"""`dataset.meta`: what a policy is built from, under lerobot's names."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import counted
from framefeed.samples.camera import CameraSpec
from framefeed.samples.spans import Spans

Feature: TypeAlias = dict[str, Any]
Stats: TypeAlias = dict[str, dict[str, NDArray[Any]]]
"""By key, and then by name, as in lerobot's meta/stats.json."""

POLICY_INPUTS = ("action", "observation.state", "observation.environment_state")


def camera_info(feature: Feature) -> dict[str, Any]:
    """Older datasets call it `video_info`."""
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def element_names(feature: Feature) -> list[str]:
    """A feature's `names` as one list. Writers also nest them, group them, or map them to places."""
    names = feature.get("names")
    if isinstance(names, dict):
        is_placed = all(type(each) is int for each in names.values())
        names = sorted(names, key=names.__getitem__) if is_placed else list(names.values())
    groups = [each if isinstance(each, list) else [each] for each in names] if isinstance(names, list) else []
    return [str(name) for group in groups for name in group]


def column_feature(dtype: str, shape: tuple[int, ...] = (), names: Any = None) -> Feature:
    return {"dtype": dtype, "shape": shape or (1,), "names": names}


def camera_feature(dtype: str, shape: tuple[int, ...], channels_last: bool, is_depth: bool) -> Feature:
    names = ["height", "width", "channels"] if channels_last else ["channels", "height", "width"]
    return column_feature(dtype, shape, names) | ({"info": {"is_depth_map": True}} if is_depth else {})


def with_red_and_blue_swapped(stats: Mapping[str, Any]) -> dict[str, Any]:
    """A camera's statistics. Those of grey, and the count, stay as they are."""
    return {name: np.flip(each).copy() if np.size(each) == 3 else each for name, each in stats.items()}


class DatasetMetadata:
    """What a dataset holds. It describes all of its episodes, whatever `select` chose. Pickles.

    Attributes:
        features: By key, a dict with its `dtype`, `shape` and `names`. A camera's `dtype` is "video" or
            "image", and a depth camera also has `"info": {"is_depth_map": True}`.
        fps: Rows a second, or None if the files do not say and none was given.
        total_frames: The number of rows.
        total_episodes: The number of episodes.
        tasks: The distinct tasks. A LeRobot dataset has lerobot's table of them.
    """

    _derived_stats: Callable[[], Stats] | None = None
    _sample_rows: Spans | None = None
    """The rows that are samples, if not all are."""
    _swapped: frozenset[str] = frozenset()
    """The cameras whose red and blue a `Camera` exchanges, in the items and so in the statistics."""

    def __init__(
        self,
        features: dict[str, Feature],
        fps: float | None,
        edges: IntArray,
        tasks: Sequence[str] = (),
        stored_stats: Callable[[], Stats] | None = None,
    ) -> None:
        """`edges` has each episode's first row, and then the number of rows."""
        self.features, self.fps = features, fps
        self.tasks: Any = list(tasks)
        self.total_frames, self.total_episodes = int(edges[-1]), len(edges) - 1
        self._edges, self._own_stats = edges, stored_stats

    def _complete(self, cameras: Mapping[str, CameraSpec], compute_stats: Callable[[], Stats]) -> None:
        """The dataset adds what its format may lack: the cameras as the items have them, and statistics."""
        added = {
            key: camera_feature("video", each.frame_shape, each.pixels.channels_last, each.is_depth)
            for key, each in cameras.items()
            if key not in self.features
        }
        self.features = added | self.features
        self._own_stats = self._own_stats or compute_stats

    @cached_property
    def stats(self) -> Any:
        """Statistics by key, and then by name: the stored ones, or else computed on first use.

        You may change them.
        """
        return self._derived_stats() if self._derived_stats else self._find_stats()

    def _find_stats(self) -> Any:
        return self._own_stats and self._own_stats()

    @cached_property
    def episodes(self) -> Any:
        """By column, a value for each episode, as lerobot's samplers take them."""
        return {
            "episode_index": list(range(self.total_episodes)),
            "length": np.diff(self._edges).tolist(),
            "dataset_from_index": self._edges[:-1].tolist(),
            "dataset_to_index": self._edges[1:].tolist(),
        }

    @property
    def task_sentences(self) -> list[str]:
        """The distinct tasks as a list, whatever the format."""
        return list(self.tasks)

    def _keys(self, *dtypes: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature["dtype"] in dtypes]

    @property
    def video_keys(self) -> list[str]:
        """The cameras whose `dtype` is "video"."""
        return self._keys("video")

    @property
    def image_keys(self) -> list[str]:
        """The cameras whose `dtype` is "image"."""
        return self._keys("image")

    @property
    def camera_keys(self) -> list[str]:
        """All cameras, depth included."""
        return self._keys("video", "image")

    @property
    def depth_keys(self) -> list[str]:
        """The cameras that give depth."""
        infos = {key: camera_info(self.features[key]) for key in self.camera_keys}
        return [
            key for key, info in infos.items() if info.get("is_depth_map") or info.get("video.is_depth_map")
        ]

    @property
    def names(self) -> dict[str, Any]:
        """By key, the names of its numbers or axes, or None."""
        return {key: feature.get("names") for key, feature in self.features.items()}

    @property
    def shapes(self) -> dict[str, tuple[Any, ...]]:
        """By key, the shape of one row."""
        return {key: feature["shape"] for key, feature in self.features.items()}

    def __repr__(self) -> str:
        counts = f"{counted(self.total_episodes, 'episode')}, {counted(self.total_frames, 'frame')}"
        return f"{type(self).__name__}({counts})"
