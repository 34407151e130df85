"""What every `dataset.meta` shares, under lerobot's names, and one for sources that have no meta folder."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import counted
from framefeed.samples.stats import Stats

POLICY_INPUTS = ("action", "observation.state", "observation.environment_state")


def camera_info(feature: dict[str, Any]) -> dict[str, Any]:
    """Older datasets call it `video_info`."""
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def _is_depth(feature: dict[str, Any]) -> bool:
    info = camera_info(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


class Features:
    """What follows from `features` alone."""

    features: dict[str, dict[str, Any]]
    """By key: its dtype, shape and names. A depth camera has `"info": {"is_depth_map": True}`."""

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
        return [key for key in self.camera_keys if _is_depth(self.features[key])]

    @property
    def names(self) -> dict[str, Any]:
        return {key: feature.get("names") for key, feature in self.features.items()}

    @property
    def shapes(self) -> dict[str, tuple[Any, ...]]:
        return {key: feature["shape"] for key, feature in self.features.items()}


class Meta(Features):
    """Describes all episodes, whatever `select` chose. Pickles if `compute_stats` does."""

    def __init__(
        self,
        features: dict[str, dict[str, Any]],
        fps: float,
        edges: IntArray,
        compute_stats: Callable[[], Stats],
        depth_keys: Collection[str] = (),
    ) -> None:
        """`edges` has each episode's first row, and then the number of rows."""
        self.features = {
            key: each | ({"info": {"is_depth_map": True}} if key in depth_keys else {})
            for key, each in features.items()
        }
        self.fps = fps
        self.total_frames, self.total_episodes = int(edges[-1]), len(edges) - 1
        self._edges = edges
        self._compute_stats = compute_stats

    @cached_property
    def stats(self) -> Stats:
        """By feature. It is computed on first use, and may be changed."""
        return self._compute_stats()

    @cached_property
    def episodes(self) -> dict[str, list[int]]:
        """The columns that lerobot's samplers take."""
        return {
            "episode_index": list(range(self.total_episodes)),
            "length": np.diff(self._edges).tolist(),
            "dataset_from_index": self._edges[:-1].tolist(),
            "dataset_to_index": self._edges[1:].tolist(),
        }

    def __repr__(self) -> str:
        return f"Meta({counted(self.total_episodes, 'episode')}, {counted(self.total_frames, 'frame')})"
