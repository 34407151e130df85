"""Items, metadata and statistics against the real lerobot's."""

import json
import shutil

import pytest
import torch
from lerobot.datasets import LeRobotDataset

import framefeed as ff
from support.beside_lerobot import META, WRITTEN, assert_same, assert_same_items, both, windows
from support.datasets import edit_column
from support.image_modes import IMAGE_MODES


@pytest.fixture(params=[*WRITTEN, "g1"])
def root(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("return_uint8", [False, True])
def test_items(root, return_uint8):
    assert_same_items(*both(root, return_uint8=return_uint8))


@pytest.mark.parametrize("steps", [[0], [2, -3, 0, 0, 11]], ids=["one", "many"])
def test_windows(root, steps):
    assert_same_items(*both(root, delta_timestamps=windows(root, steps)))


def test_chosen_episodes(root):
    ours, theirs = both(root, episodes=[3, 1], delta_timestamps=windows(root, [-1, 0, 1]), return_uint8=True)
    assert_same_items(ours, theirs)
    for name in ("episodes", "num_episodes", "num_frames"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert dict(ours.absolute_to_relative_idx) == dict(theirs.absolute_to_relative_idx)


def test_episode_filter(cameras):
    ours, theirs = both(cameras, episodes=[0, 1, 2], episode_filter=lambda row: row["length"] < 13)
    assert ours.episodes == theirs.episodes == [1, 2]
    assert_same_items(ours, theirs)


@pytest.mark.parametrize(("name", "atol"), [("depth", 1e-6), ("linear_depth", 0), ("images", 0)])
def test_depth_in_metres(name, atol, request):
    """On the log scale, torch's exp and ours can differ in the last bit."""
    ours, theirs = both(request.getfixturevalue(name), depth_output_unit="m")
    assert_same(ours.meta.stats, theirs.meta.stats)
    assert_same_items(ours, theirs, atol=atol)


@pytest.mark.parametrize("name", ["depth", "images"])
def test_transforms_get_colour_windows_only(name, request):
    root = request.getfixturevalue(name)
    options = {"delta_timestamps": windows(root, [-1, 0]), "image_transforms": lambda x: x.flip(0)[..., 5:]}
    assert_same_items(*both(root, **options))


def test_pyav_backend(cameras):
    assert_same_items(*both(cameras, video_backend="pyav", return_uint8=True))


def test_batches_equal_default_collation(cameras):
    ours, theirs = both(cameras, delta_timestamps=windows(cameras, [-1, 0]))
    expected = list(torch.utils.data.DataLoader(theirs, batch_size=16))
    assert_same(list(ours.to_dataloader(batch_size=16)), expected)


def test_metadata(root):
    ours, theirs = (dataset.meta for dataset in both(root))
    for name in META:
        assert_same(getattr(ours, name), getattr(theirs, name), name)
    for name, value in vars(theirs.info).items():
        assert getattr(ours.info, name) == value, name
    assert list(ours.episodes) == list(theirs.episodes)
    assert ours.episodes["tasks"] == list(theirs.episodes["tasks"])
    assert ours.episodes.to_pandas().equals(theirs.episodes.to_pandas())
    assert ours.tasks.index == list(theirs.tasks.index)
    assert ours.tasks["task_index"] == list(theirs.tasks["task_index"])
    for task in (*ours.tasks.index, "no such task"):
        assert ours.get_task_index(task) == theirs.get_task_index(task)


def test_cameras_roll_over_to_new_files(cameras):
    """Else the other tests would say nothing of file numbers and offsets."""
    episodes = ff.LeRobotDataset(cameras).meta.episodes
    assert max(episodes["videos/observation.images.top/file_index"]) > 0
    assert max(episodes["videos/observation.images.top/from_timestamp"]) > 0


def test_language_rows_are_there(language):
    item = ff.LeRobotDataset(language)[2]
    assert item["language_persistent"][0]["content"] == "reach"
    assert item["language_events"][0]["tool_calls"][0]["function"]["arguments"] == {"text": "on it, 0"}


def test_v21_equals_lerobot_on_its_conversion(data, g1):
    options = {"delta_timestamps": windows(g1, [-1, 0, 3]), "episodes": [0, 4, 7], "return_uint8": True}
    ours = ff.LeRobotDataset("test/set", data / "lerobot/g1_v21", **options)
    theirs = LeRobotDataset("test/set", g1, **options)
    assert_same_items(ours, theirs)
    assert_same(ours.meta.stats, theirs.meta.stats, atol=1e-9)
    for name in ("fps", "shapes", "names", "total_frames", "total_episodes", "camera_keys"):
        assert getattr(ours.meta, name) == getattr(theirs.meta, name)
    for column in ("dataset_from_index", "dataset_to_index", "tasks"):
        assert ours.meta.episodes[column] == list(theirs.meta.episodes[column])


def test_depth_with_no_recorded_unit_is_as_if_it_had_one(images, tmp_path):
    """lerobot then gives metres where millimetres were asked for."""
    root = shutil.copytree(images, tmp_path / "set")
    info = json.loads((root / "meta/info.json").read_text())
    del info["features"]["observation.images.depth_m"]["info"]["depth_unit"]
    (root / "meta/info.json").write_text(json.dumps(info))
    ours, theirs = both(root)[0], both(images)[1]
    assert_same(ours.meta.stats, theirs.meta.stats)
    assert_same_items(ours, theirs)


def test_every_image_mode_and_tag(images, tmp_path):
    """lerobot keeps 32-bit whole numbers as int32, and we give the same values as float32."""
    root, key = shutil.copytree(images, tmp_path / "set"), "observation.images.top"
    cells = [{"bytes": data} for data in IMAGE_MODES.values()]
    edit_column(root / "data/chunk-000/file-000.parquet", key, lambda rows: cells + rows[len(cells) :])
    ours, theirs = both(root)
    for row, name in enumerate(IMAGE_MODES):
        assert_same(ours[row][key], theirs[row][key].float(), name)
