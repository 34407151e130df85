"""Datasets made by lerobot's own writer. These tests need the real lerobot: run `make test-peers`."""

import os
import tempfile

import numpy as np
import pytest

from support.media import paint

_home = tempfile.TemporaryDirectory(prefix="framefeed-peers-")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": _home.name}

LENGTHS = (14, 9, 12, 7)
SIZE = (64, 96)


def _camera(dtype, channels=3):
    feature = {"dtype": dtype, "shape": (*SIZE, channels), "names": ["height", "width", "channels"]}
    return feature | ({"info": {"is_depth_map": True}} if channels == 1 else {})


def _vector(dtype, *shape):
    return {"dtype": dtype, "shape": shape, "names": None}


def _value(key, feature, number, random):
    if feature["dtype"] == "string":
        return f"nöte {number}"
    if feature["dtype"] not in ("video", "image"):
        return (random.random(feature["shape"]) * 100 * (number % 3)).astype(feature["dtype"])
    if feature["shape"][2] == 3:
        return paint(number + len(key) * 1000, SIZE)
    # From nothing to past the far limit, so that the frames of an episode hold every 12-bit code.
    metres = random.random((*SIZE, 1)) * 11
    return metres.astype(np.float32) if key.endswith("_m") else (metres * 1000).astype(np.uint16)


def _record(root, features, **options):
    from lerobot.datasets import LeRobotDataset

    features = {"observation.state": _vector("float32", 4), "action": _vector("float32", 3)} | features
    # Each video file fills up after an episode or two, and each camera's at a different time.
    dataset = LeRobotDataset.create(
        "test/written", 30, features, root, "arm", video_files_size_in_mb=0.007, **options
    )
    random = np.random.default_rng(0)
    for episode, length in enumerate(LENGTHS):
        for frame in range(length):
            values = {key: _value(key, each, episode * 100 + frame, random) for key, each in features.items()}
            dataset.add_frame(values | {"task": ("stack", "unstack")[episode % 2]})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def _annotate(root, staging):
    from lerobot.annotations.steerable_pipeline.reader import iter_episodes
    from lerobot.annotations.steerable_pipeline.staging import EpisodeStaging
    from lerobot.annotations.steerable_pipeline.writer import LanguageColumnsWriter, speech_atom
    from lerobot.datasets.io_utils import load_info, write_info
    from lerobot.datasets.language import language_feature_info

    records = list(iter_episodes(root))
    for record in records[:-1]:
        stage, times = EpisodeStaging(staging, record.episode_index), record.frame_timestamps
        subtask = {"role": "assistant", "content": "reach", "style": "subtask", "timestamp": times[1]}
        stage.write("plan", [subtask])
        stage.write("interjections", [speech_atom(times[2], f"on it, {record.episode_index}")])
    LanguageColumnsWriter().write_all(records, staging, root)
    info = load_info(root)
    info.features |= language_feature_info()
    write_info(info, root)
    return root


@pytest.fixture(scope="session")
def cameras(tmp_path_factory):
    features = {f"observation.images.{name}": _camera("video") for name in ("top", "left", "right_wrist")}
    return _record(tmp_path_factory.mktemp("cameras") / "set", features)


@pytest.fixture(scope="session")
def depth(tmp_path_factory):
    features = {f"observation.images.depth_{unit}": _camera("video", 1) for unit in ("m", "mm")}
    features["observation.images.top"] = _camera("video")
    return _record(tmp_path_factory.mktemp("depth") / "set", features)


@pytest.fixture(scope="session")
def linear_depth(tmp_path_factory):
    from lerobot.configs import DepthEncoderConfig

    encoder = DepthEncoderConfig(depth_min=0.2, depth_max=6.0, use_log=False)
    features = {"observation.images.depth_mm": _camera("video", 1)}
    return _record(tmp_path_factory.mktemp("linear") / "set", features, depth_encoder=encoder)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    features = {f"observation.images.depth_{unit}": _camera("image", 1) for unit in ("m", "mm")}
    features["observation.images.top"] = _camera("image")
    return _record(tmp_path_factory.mktemp("images") / "set", features, use_videos=False)


@pytest.fixture(scope="session")
def columns(tmp_path_factory):
    features = {
        "wide": _vector("float64", 2),
        "small": _vector("uint8", 3),
        "count": _vector("int32", 1),
        "next.done": _vector("bool", 1),
        "next.reward": _vector("float32", 1),
        "grid": _vector("float32", 2, 3),
        "cube": _vector("int16", 2, 1, 2),
        "note": _vector("string", 1),
    }
    return _record(tmp_path_factory.mktemp("columns") / "set", features, data_files_size_in_mb=0.004)


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    return _annotate(
        _record(folder / "set", {"observation.images.top": _camera("video")}), folder / "staging"
    )


@pytest.fixture(scope="session")
def g1(data):
    return data / "lerobot/g1_v30"
