"""Comparing items and metadata with the real lerobot's. This needs the peers."""

import json

import numpy as np
import torch
from lerobot.datasets import LeRobotDataset

import framefeed as ff

WRITTEN = ["cameras", "depth", "linear_depth", "images", "columns", "language"]
META = [
    "repo_id", "root", "fps", "robot_type", "features", "names", "shapes", "storage_format", "chunks_size",
    "total_episodes", "total_frames", "total_tasks", "camera_keys", "video_keys", "image_keys", "depth_keys",
    "has_language_columns", "data_path", "video_path", "stats",
]  # fmt: skip


def both(root, **options):
    return ff.LeRobotDataset("test/set", root, **options), LeRobotDataset("test/set", root, **options)


def assert_same(ours, theirs, where="", atol=0.0):
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}/{key}", atol)
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for position, pair in enumerate(zip(ours, theirs)):
            assert_same(*pair, f"{where}/{position}", atol)
    elif isinstance(theirs, torch.Tensor | np.ndarray):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, err_msg=where, strict=True)
    else:
        assert ours == theirs, where


def assert_same_items(ours, theirs, count=60, atol=0.0):
    """Every sample of a small dataset; of a large one, each episode's edges and some others."""
    assert len(ours) == len(theirs)
    stops = np.cumsum([theirs.meta.episodes[e]["length"] for e in sorted(theirs.episodes or [0, 1])])
    others = np.random.default_rng(0).permutation(len(theirs))[: count if len(theirs) <= count else 8]
    indices = [0, *(stops - 1).tolist(), *(stops[:-1]).tolist(), *others.tolist()]
    for index, item in zip(indices, ours.__getitems__(indices)):
        assert_same(item, theirs[index], f"sample {index}", atol)


def windows(root, steps):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    keys = [key for key, feature in features.items() if feature["dtype"] not in ("string", "language")]
    return {key: [step / 30 for step in steps] for key in keys if key not in ("timestamp", "task_index")}
