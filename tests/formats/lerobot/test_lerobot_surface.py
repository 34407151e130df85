"""lerobot's names beyond items. tests/peers/test_same_surface.py compares them with the real ones."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from support.datasets import TASKS, code, edit_json, make_dataset
from support.loading import halve, read
from support.media import painted_numbers


def test_metadata_needs_only_the_meta_folder(painted, tmp_path):
    shutil.copytree(painted / "meta", tmp_path / "meta")
    meta = pickle.loads(pickle.dumps(ff.LeRobotDatasetMetadata("me/robot", tmp_path)))
    assert (meta.repo_id, meta.root, meta.fps, meta.total_frames) == ("me/robot", tmp_path, 30, 50)
    assert (meta.repo_type, meta.subfolder, meta.modality_keys) == ("dataset", None, [])
    assert meta.filter_episodes(lambda row: row["length"] > 13) == [0, 2]
    assert meta.filter_episodes(lambda row: row["length"] > 13, np.array([2, 1, 9])) == [2]
    assert meta.get_data_file_path(1) == Path("data/chunk-000/file-000.parquet")
    assert meta.get_video_file_path(-1, "wrist") == Path("videos/wrist/chunk-000/file-001.mp4")
    assert meta.info.to_dict() == json.loads((painted / "meta/info.json").read_text())
    assert isinstance(read(painted).meta, ff.LeRobotDatasetMetadata)
    for number in (3, -4, 1 << 70):
        with pytest.raises(IndexError, match="It has episodes 0 to 2"):
            meta.get_data_file_path(number)
    with pytest.raises(ValueError, match="no video 'action'"):
        meta.get_video_file_path(0, "action")


def test_paths_go_by_an_episodes_number(tmp_path):
    root = make_dataset(tmp_path, "v2.1", lengths=[2, 2, 2])
    lines = (root / "meta/episodes.jsonl").read_text().splitlines(keepends=True)
    (root / "meta/episodes.jsonl").write_text(lines[0] + lines[2])
    with pytest.warns(UserWarning, match="counts 6 frames"):
        meta = ff.LeRobotDatasetMetadata(root)
    assert meta.get_video_file_path(2, "cam") == Path("videos/chunk-000/cam/episode_000002.mp4")
    with pytest.raises(IndexError, match="no episode 1"):
        meta.get_data_file_path(1)


def test_depth_statistics_are_rescaled_once(painted, tmp_path):
    shutil.copytree(painted / "meta", tmp_path / "meta")
    depth = {"is_depth_map": True, "depth_unit": "m"}
    edit_json(tmp_path / "meta/info.json", lambda info: info["features"]["cam"].update(info=depth))
    edit_json(tmp_path / "meta/stats.json", lambda stats: stats.update(cam={"mean": [2], "count": [5]}))
    meta = ff.LeRobotDatasetMetadata(tmp_path)
    assert meta.stats["cam"] == {"mean": 2, "count": 5}
    for unit, mean in [("mm", 2000), ("mm", 2000), ("m", 2)]:
        meta.rescale_depth_stats(unit)
        assert meta.stats["cam"] == {"mean": mean, "count": 5}
    assert read(tmp_path, cameras={"far": "cam"}).meta.stats["far"]["mean"] == 2000


def test_tasks_need_pandas_only_for_its_own_names(painted, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    tasks = ff.LeRobotDatasetMetadata(painted).tasks
    assert list(tasks) == ["task_index"] and "task_index" in tasks and TASKS[0] not in tasks
    assert tasks.index.tolist() == TASKS and tasks["task_index"] == [0, 1]
    with pytest.raises(AttributeError, match=r"iloc.*pip install pandas"):
        tasks.iloc  # noqa: B018


def test_raw_rows_have_no_window_video_or_transform(tmp_path):
    root = make_dataset(tmp_path, images=["photo"])
    options = {
        "delta_steps": {"action": [0, 1], "still": [0, 1]},
        "image_size": (8, 8),
        "image_transforms": halve,
    }
    dataset = read(root, episodes=[1, 2], cameras={"cam": "cam", "still": "photo"}, **options)
    actions = dataset.select_columns("action")
    assert (len(actions), actions.num_rows, actions.column_names) == (30, 30, ["action"])
    np.testing.assert_equal(actions[-1], {"action": [-49, -49.25, -49.5]})
    assert (
        [row["action"][0] for row in actions]
        == [each[0] for each in actions["action"]]
        == [*range(-20, -50, -1)]
    )
    assert dataset.select_columns(["index", "frame_index"])[[13, 0]] == {
        "index": [33, 20],
        "frame_index": [0, 0],
    }
    assert actions[5:5] == {"action": []} and dataset.counters.packets_decoded == 0
    row = dataset.get_raw_item(np.int64(14))
    assert row.keys() == dataset.features.keys() - {"cam"} and row["action"].shape == (3,)
    assert painted_numbers((row["still"][None] * 255).round().astype(np.uint8)) == [code(2, 1, 1)]
    with pytest.raises(ValueError, match="no column 'cam'"):
        dataset.select_columns(["cam"])
    with pytest.raises(IndexError, match="no sample 30"):
        dataset.get_raw_item(30)


def test_a_selection_answers_for_its_own_samples(painted):
    whole = read(painted, episodes=[0, 2])
    part = whole.select([21, 19, 20, 21])
    assert part.select_columns("index")["index"] == [34, 19, 33, 34] and part.get_raw_item(1)["index"] == 19
    assert dict(part.absolute_to_relative_idx) == {34: 0, 19: 1, 33: 2}
    assert 20 not in part.absolute_to_relative_idx and 35 not in part.absolute_to_relative_idx
    less = part.select([0, 2])
    assert (less.episodes, less.num_episodes, less.num_frames) == ([2], 1, 2)
    assert part.episodes == whole.episodes == [0, 2] and len(whole.absolute_to_relative_idx) == 37
