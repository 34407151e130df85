"""Cameras under new names, windows in rows, and GR00T's modality.json."""

import json
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import framefeed as ff
from support.datasets import TASKS, code, edit_column, edit_json, make_dataset
from support.loading import halve, read
from support.media import painted_numbers

SWAP = {"cam": "wrist", "wrist": "cam"}
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
MODALITY = {
    "state": {
        "arm": {"start": 0, "end": 2},
        "grip": {"start": 2, "end": 3},
        "step": {"start": 0, "end": 1, "original_key": "frame_index"},
    },
    "action": {"arm": {"start": 1, "end": 3, "absolute": False}},
    "video": {"front": {"original_key": "cam"}, "hand": {}},
    "annotation": {"human.goal": {"original_key": "task_index"}, "human.step": {}},
}


def assert_shows(item, key, camera):
    assert painted_numbers(item[key][None]) == [code(item["episode_index"], item["frame_index"], camera)]


@pytest.fixture
def copy(painted, tmp_path):
    return shutil.copytree(painted, tmp_path / "copy")


def test_windows_in_rows_equal_those_in_seconds(painted):
    by_time = read(painted, delta_timestamps={"cam": [-1 / 30, 0], "action": [0, 1 / 30, 2 / 30]})
    by_rows = read(painted, delta_steps={"cam": iter([-1, 0]), "action": range(3)})
    np.testing.assert_equal(pickle.loads(pickle.dumps(by_rows))[:], by_time[:])
    assert by_rows.delta_steps == {"cam": [-1, 0], "action": [0, 1, 2]}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_any_camera_takes_any_name(tmp_path, version):
    root = make_dataset(tmp_path, version, videos=["cam", "wrist"], images=["photo", "plan"])
    cameras = {"photo": "wrist", "cam": "plan", "again": "wrist", "wrist": "photo"}
    dataset = read(root, cameras=cameras)
    for item in dataset[::7]:
        assert "plan" not in item
        for key, camera in {"photo": 1, "cam": 3, "again": 1, "wrist": 2}.items():
            assert_shows(item, key, camera)
    meta = dataset.meta
    assert (meta.camera_keys, meta.video_keys) == (list(cameras), ["photo", "again"])
    assert "/wrist/" in str(meta.get_video_file_path(2, "photo"))
    assert dataset.features is meta.features and "plan" in meta.info["features"]


def test_everything_goes_by_the_new_names(copy):
    edit_json(copy / "meta/stats.json", lambda stats: stats.update(cam={"mean": [1]}, wrist={"mean": [2]}))
    edit_column(copy / EPISODES, "videos/wrist/to_timestamp", lambda times: [time + 1e-3 for time in times])
    dataset = read(
        copy,
        cameras={"a": "wrist", "wrist": "cam"},
        delta_steps={"a": [0, 1]},
        image_size={"wrist": (32, 48)},
        augment={"wrist": ff.Augment(brightness=(0, 0))},
        image_transforms={"a": halve},
        episode_filter=lambda row: row["videos/a/to_timestamp"] > row["videos/wrist/to_timestamp"],
    )
    item, meta = dataset[19], dataset.meta
    np.testing.assert_array_equal(item["a"][0], halve(read(copy)[19]["wrist"]))
    assert item["a_is_pad"].tolist() == [False, True] and "cam" not in item
    assert item["wrist"].shape == (3, 32, 48) and not item["wrist"].any()
    assert (meta.shapes["a"], meta.shapes["wrist"]) == ((64, 96, 3), (32, 48, 3))
    assert {key: meta.stats[key]["mean"].item() for key in meta.stats.keys() & {"a", *SWAP}} == {
        "a": 2,
        "wrist": 1,
    }
    assert dataset.episodes == [0, 1, 2] and not [key for key in meta.episodes.column_names if "/cam/" in key]


def test_a_new_name_does_not_inherit_a_left_out_cameras_statistics(copy):
    edit_json(copy / "meta/stats.json", lambda stats: stats.update(cam={"mean": [1]}))
    assert "cam" not in read(copy, cameras={"cam": "wrist"}).meta.stats


@pytest.mark.parametrize("size", [None, {"cam": (32, 48)}])
@pytest.mark.parametrize("on_disk", [False, True])
def test_swapped_cameras_get_their_own_pictures_from_a_cache(tmp_path, on_disk, size):
    root = make_dataset(tmp_path / "set", lengths=[6], videos=["cam"], images=["wrist"])
    options = {"cache": "8MB", "cache_dir": tmp_path / "frames" if on_disk else None, "image_size": size}
    kept = []
    for cameras in (None, SWAP, None, SWAP):
        kept.append(dataset := read(root, cameras=cameras, **options))
        np.testing.assert_equal(dataset[:], read(root, cameras=cameras, image_size=size)[:])
        assert_shows(dataset[3], "wrist", 0 if cameras else 1)
    assert kept[0].counters.packets_decoded and not kept[-1].counters.packets_decoded


def test_a_loader_gives_swapped_cameras(painted):
    with read(painted, cameras=SWAP).to_dataloader(16, True) as loader:
        for batch in loader:
            assert (
                painted_numbers(batch["cam"])
                == code(batch["episode_index"], batch["frame_index"], 1).tolist()
            )


def test_errors_name_the_new_camera_and_the_stored_file(copy):
    (copy / "videos/wrist/chunk-000/file-001.mp4").unlink()
    with pytest.raises(FileNotFoundError, match=r"camera 'cam'.*videos/wrist/") as caught:
        read(copy, cameras=SWAP)[40]
    assert caught.value.camera == "cam"
    edit_column(copy / EPISODES, "videos/wrist/from_timestamp", lambda times: [None, *times[1:]])
    with pytest.raises(ValueError, match=r"camera 'cam'.*'videos/wrist/from_timestamp' is null"):
        read(copy, cameras=SWAP)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cameras": {"cam": "base"}}, r"no camera 'base'.*from the new name to the camera"),
        ({"cameras": {"action": "cam"}}, "calls 'cam' 'action'"),
        ({"cameras": {"task": "cam"}}, "calls 'cam' 'task'"),
        ({"cameras": {"a": "cam", "a_is_pad": "wrist"}}, "calls 'wrist' 'a_is_pad'"),
        ({"cameras": {"a": None}}, "a dict from new name to camera"),
        ({"cameras": {"": "cam"}}, "a dict from new name to camera"),
        ({"cameras": {"a": "cam"}, "delta_steps": {"cam": [0]}}, "that camera is called 'a'"),
        ({"cameras": {"a": "cam"}, "image_size": {"cam": (8, 8)}}, r"the cameras are \['a'\]"),
        ({"modality_keys": True}, r"modality\.json.*modality_keys= is for"),
    ],
)
def test_bad_names_are_refused(painted, options, message):
    with pytest.raises(ff.FramefeedError, match=message):
        read(painted, **options)


@pytest.fixture(scope="module")
def groot(tmp_path_factory):
    root = make_dataset(tmp_path_factory.mktemp("groot"), "v2.0", videos=["cam", "observation.images.hand"])
    for path in root.glob("data/*/*"):
        table = pq.read_table(path)
        steps = table["frame_index"].to_numpy() % 2
        pq.write_table(table.append_column("annotation.human.step", [steps]), path)

    def declare(info):
        info["features"]["annotation.human.step"] = {"dtype": "int64", "shape": [1]}
        info["features"]["action"]["names"] = {"motors": ["x", "y", "z"]}

    edit_json(root / "meta/info.json", declare)
    stats = {"action": {"mean": [1, 2, 3], "count": [50]}, "annotation.human.step": {"mean": [0.5]}}
    (root / "meta/stats.json").write_text(json.dumps(stats))
    text = json.dumps(MODALITY, indent=2).replace("\n", "\r\n")
    (root / "meta/modality.json").write_bytes(text.encode("utf-8-sig"))
    return root


def test_modality_keys_add_slices_cameras_and_sentences(groot):
    dataset = read(
        groot, modality_keys=True, delta_steps={"action.arm": [0, 1], "annotation.human.step": [0, 1]}
    )
    item, meta = dataset[32], dataset.meta
    expected = {
        "state.arm": np.float32([32, 32.25]),
        "state.grip": np.float32([32.5]),
        "state.step": np.int64([12]),
        "action.arm": np.float32([[-32.25, -32.5]] * 2),
        "action.arm_is_pad": np.array([False, True]),
        "action": np.float32([-32, -32.25, -32.5]),
    }
    for key, value in expected.items():
        np.testing.assert_array_equal(item[key], value, strict=True)
    assert item["annotation.human.goal"] == TASKS[1] and dataset[0]["annotation.human.step"] == TASKS
    assert_shows(item, "video.front", 0)
    assert_shows(item, "video.hand", 1)
    assert meta.camera_keys == ["video.front", "video.hand"] and set(meta.modality_keys) <= item.keys()
    assert meta.features["action.arm"] == {"dtype": "float32", "shape": (2,), "names": ["y", "z"]}
    np.testing.assert_equal(meta.stats["action.arm"], {"mean": [2, 3], "count": [50]})
    assert meta.features["annotation.human.step"]["dtype"] == "string" and len(meta.stats) == 2
    with dataset.to_dataloader(50) as loader:
        (batch,) = loader
    np.testing.assert_equal({key: values[32] for key, values in batch.items()}, item)


def test_only_what_is_asked_for_changes(groot):
    plain = read(groot)[1]
    assert plain["annotation.human.step"] == 1 and not [
        key for key in plain if key.startswith(("state", "video"))
    ]
    assert read(groot, modality_keys=["state.arm"])[1].keys() == {*plain, "state.arm"}
    for options, cameras in [
        ({"modality_keys": "video.hand"}, {"video.hand": 1}),
        ({"modality_keys": ["video.hand"], "cameras": ["cam"]}, {"cam": 0, "video.hand": 1}),
        ({"modality_keys": True, "cameras": ["front"]}, {"front": 0}),
        ({"cameras": {"a": "hand", "b": "video.front"}}, {"a": 1, "b": 0}),
    ]:
        dataset = read(groot, **options)
        assert dataset.meta.camera_keys == list(cameras)
        for key, camera in cameras.items():
            assert_shows(dataset[25], key, camera)


@pytest.mark.parametrize(
    ("section", "entry", "message"),
    [
        ("state", {"start": 3, "end": 4}, "start 3 and end 4, which name none of the 3 values"),
        ("state", {"start": 2, "end": 1}, "start 2 and end 1"),
        ("state", {"start": 0.5, "end": 2}, "start 0.5"),
        ("state", {"start": 0, "end": 1, "original_key": "absent"}, "is no column of"),
        ("state", {"start": "0"}, 'start "0" and end null'),
        ("state", {"start": 0, "end": 1, "original_key": "cam"}, "not a vector"),
        ("action", {"start": 0, "end": 1, "original_key": ["x"]}, "does not declare"),
        ("action", [0, 1], "an object is needed"),
        ("video", {}, "observation.images.odd.*does not declare"),
        ("video", {"original_key": "action"}, "no camera"),
        ("annotation", {"original_key": "action"}, "neither a task's number nor text"),
    ],
)
def test_a_faulty_entry_stops_only_those_who_ask_for_it(groot, tmp_path, section, entry, message):
    root = shutil.copytree(groot, tmp_path / "copy")
    (root / "meta/modality.json").write_text(
        json.dumps(MODALITY | {section: MODALITY[section] | {"odd": entry}})
    )
    assert read(root, modality_keys=["state.grip", "video.front"])[0]["state.grip"] == [0.5]
    with pytest.raises(ValueError, match=rf"modality\.json: '{section}\.odd'.*{message}"):
        read(root, modality_keys=[f"{section}.odd"])


@pytest.mark.parametrize(
    ("declared", "value", "span", "expected"),
    [
        (("float32", [3]), [1.0, 2.0, 3.0], (0, 3), [1, 2, 3]),
        (("float32", [3]), [1.0, 2.0, 3.0], (1, 9), [2, 3]),
        (("float32", [3]), [1.0, 2.0, 3.0], (-1, None), [3]),
        (("float32", [3]), [1.0, 2.0, 3.0], ("1", 2.0), [2]),
        (("float32", [3]), [1.0, 2.0, 3.0], (2, 2), []),
        (("float32", [3, 1]), [[1.0], [2.0], [3.0]], (1, 3), [[2], [3]]),
        (("float32", [1]), 4.0, (6, 7), [4]),
        (("float32", [None]), [1.0, 2.0, 3.0], (1, 3), [2, 3]),
        (("object", [3]), [1.0, 2.0, 3.0], (1, 3), [2, 3]),
        (None, [1.0, 2.0, 3.0], (1, 3), [2, 3]),
        (("string", [1]), "left", (0, 1), "left"),
    ],
)
@pytest.mark.parametrize("column", ["action.own", "other"])
def test_every_slice_that_gr00t_takes(groot, tmp_path, column, declared, value, span, expected):
    root = shutil.copytree(groot, tmp_path / "copy")
    for path in root.glob("data/*/*"):
        table = pq.read_table(path)
        pq.write_table(table.append_column(column, [[value] * len(table)]), path)
    if declared:
        feature = dict(zip(("dtype", "shape"), declared))
        edit_json(root / "meta/info.json", lambda info: info["features"].update({column: feature}))
    entry = dict(zip(("start", "end"), span), original_key=column)
    (root / "meta/modality.json").write_text(json.dumps({"action": {"own": entry}}))
    dataset = read(root, modality_keys=True, cameras=[], delta_steps={"action.own": [0, 1]})
    assert np.array(dataset[3]["action.own"]).tolist() == [expected] * 2
    assert dataset.meta.shapes["action.own"] == (np.shape(expected) or (1,))


def test_an_annotation_needs_no_declaration_and_a_camera_may_go_by_its_own_name(groot, tmp_path):
    root = shutil.copytree(groot, tmp_path / "copy")
    edit_json(root / "meta/info.json", lambda info: info["features"].pop("annotation.human.step"))
    (root / "meta/modality.json").write_text(json.dumps(MODALITY | {"video": {"cam": {}}}))
    item = read(root, modality_keys=True)[1]
    assert item["annotation.human.step"] == TASKS[1]
    assert_shows(item, "video.cam", 0)


def test_other_faults_of_modalities(groot, tmp_path):
    with pytest.raises(ValueError, match=r"has no 'arm'\. Choose from \['state\.arm'"):
        read(groot, modality_keys=["arm"])
    root = shutil.copytree(groot, tmp_path / "copy")
    edit_column(
        root / "data/chunk-000/episode_000001.parquet", "annotation.human.step", lambda n: [7] * len(n)
    )
    with pytest.raises(ValueError, match=r"episode 1.*'annotation\.human\.step' is task 7"):
        read(root, modality_keys=True)[20]
    (root / "meta/modality.json").write_text("{")
    assert len(read(root, cameras=["cam"])) == 50
    with pytest.raises(ValueError, match=r"modality\.json is not valid JSON"):
        read(root, modality_keys=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gr00ts_own_dataset(data):
    root, camera = data / "lerobot/gr00t_sim_v20", "observation.images.ego_view"
    plain = read(root, cameras=[camera], frames_by="position")
    dataset = read(root, modality_keys=True, frames_by="position")
    item, whole = dataset[500], plain[500]
    np.testing.assert_array_equal(item["video.ego_view"], whole[camera])
    np.testing.assert_array_equal(item["state.right_hand"], whole["observation.state"][29:35])
    np.testing.assert_array_equal(
        dataset.meta.stats["action.waist"]["q99"], plain.meta.stats["action"]["q99"][41:]
    )
    assert (
        item["annotation.human.validity"] == "valid"
        and "sweet potato" in item["annotation.human.coarse_action"]
    )
    assert dataset.meta.names["state.neck"] == ["motor_19", "motor_20", "motor_21"]
    assert (root / dataset.meta.get_video_file_path(3, "video.ego_view")).is_file()


def test_statistics_are_computed_for_slices(groot):
    stats = read(groot, modality_keys=True).select(range(11)).compute_stats()
    np.testing.assert_allclose(stats["state.arm"]["mean"], [5, 5.25])
    assert stats["state.grip"]["max"].tolist() == [10.5] and "annotation.human.step" not in stats
