"""The layouts of the field's writers, opened with no arguments."""

import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.cli.app import main
from support.datasets import code
from support.hdf5 import (
    actions,
    opencv_jpegs,
    padded,
    painted,
    variable,
    write_aloha,
    write_hdf5,
    write_libero,
)
from support.media import painted_numbers, write_video
from support.recordings import image_file

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("error")]
TOP = "observations/images/top"
INDEXES = {"timestamp", "frame_index", "episode_index", "index", "task_index"}


def opened(files, *arguments, **options):
    return ff.HDF5Dataset(
        files, *arguments, array_type="numpy", return_uint8=True, channels_last=True, **options
    )


def everything(dataset):
    (batch,) = dataset.to_dataloader(len(dataset))
    return batch


def keys(dataset):
    return set(dataset.meta.features) - INDEXES


def by_pillow(files):
    return np.stack([np.asarray(Image.open(io.BytesIO(each))) for each in files])


def by_opencv(files):
    """`cv2.imdecode` gives libjpeg-turbo's pixels, with the channels the other way round."""
    return by_pillow(files)[..., ::-1]


def assumed(path, capsys):
    assert main(["info", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["assumed"]


def test_aloha_in_the_order_of_its_numbers(tmp_path):
    for number in (10, 2, 0):
        write_aloha(tmp_path / f"episode_{number}.hdf5", number, 3 + number % 4)
    (tmp_path / "._episode_0.hdf5").write_bytes(b"macOS")
    (tmp_path / "again.hdf5").symlink_to("episode_2.hdf5")
    write_video(tmp_path / "episode_0_video.mp4", range(3))
    dataset = ff.open_dataset(tmp_path, array_type="numpy", return_uint8=True, channels_last=True)
    assert keys(dataset) == {TOP, "action", "observations/qpos", "observations/qvel"}
    assert dataset.fps is None and "timestamp" not in dataset[0]
    batch, lengths = everything(dataset), {0: 3, 2: 5, 10: 5}
    assert np.array_equal(batch[TOP], np.concatenate([painted(*each) for each in lengths.items()]))
    assert np.array_equal(batch["action"], np.concatenate([actions(*each, 14) for each in lengths.items()]))
    assert batch["episode_index"].tolist() == [0] * 3 + [1] * 5 + [2] * 5 and set(batch["task"]) == {""}
    assert dataset.meta.episodes["file"] == [str(tmp_path / f"episode_{n}.hdf5") for n in lengths]


def test_a_list_keeps_its_order_and_may_name_folders(tmp_path):
    files = [write_aloha(tmp_path / name, n, 2) for n, name in enumerate(["b.data", "in/a.h5", "a.h5"])]
    batch = everything(opened([files[0], files[1].parent, files[2]]))
    assert batch["action"][::2, 0].tolist() == [0, 100, 200]
    assert isinstance(ff.open_dataset(files[0], array_type="numpy"), ff.HDF5Dataset)


def test_videos_with_one_file_of_features_stay_videos(tmp_path):
    write_aloha(tmp_path / "features.h5")
    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", range(3))
    assert isinstance(ff.open_dataset(tmp_path, clip_len=1, array_type="numpy"), ff.ClipDataset)


def test_mobile_aloha_has_its_colours_put_right(tmp_path, capsys):
    path = write_aloha(tmp_path / "episode_0.hdf5", compress=True, cameras=("top", "left"))
    expected = by_opencv(opencv_jpegs(painted(0, 12)))
    assert (
        np.abs(expected - painted(0, 12).astype(int)).mean()
        < np.abs(expected[..., ::-1] - painted(0, 12).astype(int)).mean()
    )
    dataset = opened(path)
    assert "compress_len" not in keys(dataset) and "base_action" in keys(dataset)
    assert np.array_equal(everything(dataset)[TOP], expected)
    cameras = {"usual": TOP, "bgr": ff.Camera(TOP, channels="bgr"), "rgb": ff.Camera(TOP, channels="rgb")}
    for _ in range(2):
        batch = everything(opened(path, cameras=cameras, cache="2MiB", cache_dir=tmp_path / "cache"))
        assert np.array_equal(batch["usual"], expected) and np.array_equal(batch["bgr"], expected)
        assert np.array_equal(batch["rgb"], expected[..., ::-1])
    said = assumed(path, capsys)
    assert f"{TOP} taken as BGR, as Mobile ALOHA" in said and "ff.Camera" in said


def test_each_file_has_its_own_colours(tmp_path, capsys):
    files = opencv_jpegs(pictures := painted(0, 2))
    write_hdf5(tmp_path / "0.h5", {TOP: pictures}, {"/": {"compress": True}})
    write_hdf5(tmp_path / "1.h5", {TOP: padded(files)}, {"/": {"compress": True}})
    write_hdf5(tmp_path / "2.h5", {TOP: padded(files)})
    expected = np.concatenate([pictures, by_opencv(files), by_pillow(files)])
    assert np.array_equal(everything(opened(tmp_path))[TOP], expected)
    assert "taken as RGB" in assumed(tmp_path / "0.h5", capsys) == assumed(tmp_path / "2.h5", capsys)


@pytest.fixture
def robomimic(tmp_path):
    arrays = {"mask/train": np.array([b"demo_10", b"demo_0"]), "mask/valid": ["demo_2"]}
    for number in (0, 2, 10):
        arrays |= {
            f"data/demo_{number}/actions": actions(number, 4),
            f"data/demo_{number}/obs/agentview_image": {"data": painted(number, 4), "compression": "gzip"},
            f"data/demo_{number}/obs/agentview_depth": np.full((4, 8, 8, 1), number + 0.5, "f4"),
            f"data/demo_{number}/next_obs/agentview_image": painted(number, 5)[1:],
        }
    attributes = {f"data/demo_{n}": {"success": n != 2, "model_file": "<mujoco/>"} for n in (0, 2, 10)}
    attributes["data/demo_2"]["ep_meta"] = json.dumps({"lang": "open the drawer"})
    attributes["data"] = {"env_args": json.dumps({"env_kwargs": {"control_freq": 20}})}
    return write_hdf5(tmp_path / "image.hdf5", arrays, attributes)


def test_robomimic(robomimic):
    dataset = opened(robomimic)
    assert (dataset.fps, dataset.meta.depth_keys) == (20, ["obs/agentview_depth"])
    assert dataset.meta.episodes["group"] == ["data/demo_0", "data/demo_2", "data/demo_10"]
    assert (
        dataset.meta.episodes["success"] == [True, False, True] and "model_file" not in dataset.meta.episodes
    )
    batch = everything(dataset)
    assert np.array_equal(batch["obs/agentview_image"], np.concatenate([painted(n, 4) for n in (0, 2, 10)]))
    assert np.array_equal(batch["next_obs/agentview_image"][:3], batch["obs/agentview_image"][1:4])
    assert batch["obs/agentview_depth"][::4, 0, 0, 0].tolist() == [500, 2500, 10500]
    assert batch["task"][::4] == ["", "open the drawer", ""] and batch["timestamp"][3] == np.float32(0.15)
    assert opened(robomimic, fps=5).fps == 5
    assert opened(robomimic, columns=["success"])[5]["success"] == False  # noqa: E712


def test_splits_and_chosen_episodes(robomimic):
    def firsts(*arguments, **options):
        batch = everything(opened(robomimic, *arguments, cameras=[], **options))
        return batch["actions"][::4, 0].tolist(), batch["episode_index"][::4].tolist()

    assert firsts("train") == ([0, 1000], [0, 1]) and firsts("valid") == ([200], [0])
    assert firsts(episodes=[2, 0]) == ([0, 1000], [0, 2]) and firsts("train", episodes=[1]) == ([1000], [1])
    assert opened(robomimic, task=["a", "b", "c"], episodes=[2])[0]["task"] == "c"
    with pytest.raises(ValueError, match=r"image.hdf5: there is no split 'test'.*\['train', 'valid'\]"):
        opened(robomimic, "test")
    with pytest.raises(IndexError, match="no episode 3"):
        opened(robomimic, episodes=[3])
    with h5py.File(robomimic, "a") as file:
        del file["data/demo_2"]
    with pytest.raises(ValueError, match="'mask/valid' names 'demo_2', which is not among"):
        opened(robomimic, "valid")


def test_a_split_may_be_a_folder_or_a_group(tmp_path):
    for number, name in enumerate(["train/a/data/trajectory.hdf5", "val/b/data/trajectory.hdf5"]):
        write_aloha(tmp_path / "set" / name, number, 2)
    assert everything(opened(tmp_path / "set", "val"))["action"][:, 0].tolist() == [100, 101]
    with pytest.raises(ValueError, match="no split 'test'"):
        opened(tmp_path / "set", "test")
    arrays = {"train/ep0/action": actions(0, 2), "val/ep0/action": actions(1, 2)}
    path = write_hdf5(tmp_path / "all.h5", arrays)
    assert len(opened(path)) == 4 and everything(opened(path, "val"))["action"][:, 0].tolist() == [100, 101]


def test_libero(tmp_path, capsys):
    write_libero(tmp_path / "a_demo.hdf5", (3, 2), "open the drawer")
    write_libero(tmp_path / "b_demo.hdf5", (4,), "close it", states=51)
    dataset = opened(tmp_path)
    assert (dataset.fps, dataset.meta.tasks) == (20, ["open the drawer", "close it"])
    assert [dataset[row]["states"].shape for row in (0, 8)] == [(45,), (51,)]
    assert np.array_equal(dataset[4]["obs/agentview_rgb"], painted(1, 2)[1])
    assert 'flip="vertical"' in assumed(tmp_path, capsys)
    assert ff.check(dataset, decode=True).faults == []
    cameras = {name: ff.Camera("obs/agentview_rgb", flip=name) for name in ("vertical", "both")}
    item = opened(tmp_path, cameras=cameras, features={"state": ["obs/joint_states", "obs/gripper_states"]})[
        0
    ]
    assert np.array_equal(item["vertical"], painted(0, 1)[0, ::-1])
    assert np.array_equal(item["both"], painted(0, 1)[0, ::-1, ::-1]) and item["state"].shape == (9,)


def test_files_that_differ_in_rate_give_none(tmp_path):
    for fps in (10, 30):
        write_hdf5(tmp_path / f"{fps}.h5", {"action": actions(0, 2)}, {"/": {"fps": fps}})
    assert (opened(tmp_path / "30.h5").fps, opened(tmp_path).fps) == (30, None)


def test_isaac_lab(tmp_path):
    own = {
        "actions": actions(0, 5),
        "initial_state/articulation/robot/joint_position": actions(0, 1),
        "obs/table_cam": painted(0, 5),
        "obs/table_cam_segmentation": np.zeros((5, 8, 8, 1), "i4"),
    }
    arrays = {f"data/demo_0/{name}": {"data": each, "compression": "gzip"} for name, each in own.items()}
    settings = json.dumps({"env_name": "Stack", "sim_args": {"dt": 0.01, "decimation": 5}})
    dataset = opened(write_hdf5(tmp_path / "a.hdf5", arrays, {"data": {"env_args": settings}}))
    assert (dataset.fps, dataset.meta.camera_keys) == (20, ["obs/table_cam"])
    assert keys(dataset) == {"actions", "obs/table_cam", "obs/table_cam_segmentation"}
    assert np.array_equal(everything(dataset)["obs/table_cam"], own["obs/table_cam"])


def test_maniskill_loses_its_last_observation(tmp_path):
    depth = np.arange(-6, 6 * 64 - 6, dtype="i2").reshape(6, 8, 8, 1)
    own = {
        "actions": actions(0, 5),
        "terminated": np.arange(5) == 4,
        "env_states/actors/cube": actions(1, 6),
        "obs/sensor_data/base_camera/rgb": {"data": painted(0, 6), "compression": "gzip"},
        "obs/sensor_data/base_camera/depth": {"data": depth, "compression": "gzip"},
    }
    path = write_hdf5(
        tmp_path / "trajectory.h5", {f"traj_{n}/{k}": v for k, v in own.items() for n in (0, 1)}
    )
    batch = everything(opened(path, delta_steps={"obs/sensor_data/base_camera/rgb": [0, 1]}))
    assert np.array_equal(batch["env_states/actors/cube"], np.tile(actions(1, 5), (2, 1)))
    assert np.array_equal(batch["obs/sensor_data/base_camera/rgb"][4], painted(0, 5)[[4, 4]])
    assert np.array_equal(batch["obs/sensor_data/base_camera/depth"][5:], depth[:5])
    assert len(opened(path, features={})) == 10


@pytest.mark.parametrize("is_newer", [False, True])
def test_robotwin(tmp_path, is_newer):
    files, place = opencv_jpegs(painted(0, 6)), "vision/cam_head" if is_newer else "observation/head_camera"
    rgb, depth = (f"{place}/{name}" for name in (("colors", "depths") if is_newer else ("rgb", "depth")))
    arrays = {rgb: np.array(files), depth: {"data": np.full((6, 8, 8), 750.5), "compression": "lzf"}}
    if is_newer:
        arrays |= {f"{place}/shape": [64, 96, 3], "instructions": '["lift it", "raise it"]'}
        arrays["action/left_arm_joint_states"] = actions(0, 6)
    else:
        arrays |= {"joint_action/left_arm": actions(0, 6), "pointcloud": np.zeros((6, 0))}
    path = write_hdf5(
        tmp_path / "episode0.hdf5", arrays, {"/": {"source_format": "RoboTwin"} if is_newer else {}}
    )
    batch = everything(dataset := opened(path))
    assert len(keys(dataset)) == 3 and batch["task"][0] == ("lift it" if is_newer else "")
    assert np.array_equal(batch[rgb], by_opencv(files)) and (batch[depth] == 750.5).all()
    assert np.allclose(opened(path, depth_output_unit="m")[0][depth], 0.7505)


@pytest.mark.parametrize(
    "joints, other_camera, is_swapped",
    [(8, None, False), (7, None, False), (16, "left", False), (16, None, True)],
)
def test_robomind(tmp_path, joints, other_camera, is_swapped):
    pictures = painted(0, 3, (480, 640))
    depth = (pictures[..., 0] * np.uint16(9)).astype("<u2")
    files = opencv_jpegs(pictures)
    arrays = {
        "observations/rgb_images/camera_top": variable([files[0], pictures[1].tobytes(), files[2]]),
        "observations/depth_images/camera_top": variable(list(map(image_file, depth))),
        "observations/depth_images/camera_front": variable([each.tobytes() for each in depth], "<u2"),
        "puppet/joint_position": actions(0, 3, joints),
        "language_raw": ["pick up the bread"],
    }
    if other_camera:  # Its Franka with one camera has the others too, with nothing in them.
        arrays[f"observations/rgb_images/camera_{other_camera}"] = variable([b""] * 3)
    batch = everything(
        dataset := opened(write_hdf5(tmp_path / "trajectory.hdf5", arrays, {"/": {"compress": True}}))
    )
    as_its_reader = np.stack([by_opencv(files)[0], pictures[1], by_opencv(files)[2]])
    assert np.array_equal(
        batch["observations/rgb_images/camera_top"], as_its_reader[..., :: 1 if is_swapped else -1]
    )
    assert len(dataset.meta.camera_keys) == 3 and batch["task"][0] == "pick up the bread"
    for key in dataset.meta.depth_keys:
        assert np.array_equal(batch[key][..., 0], depth)


@pytest.mark.parametrize(
    "arrays, groups",
    [
        ({"run10/x": 4, "run9/x": 3, "calibration": 3}, ["run9", "run10"]),
        ({"data/1/x": 3, "data/0/x": 3}, ["data/0", "data/1"]),
        (
            {"task_0/demo_0/x": 3, "task_0/demo_1_retry/x": 4, "task_1/demo_0/x": 3},
            ["task_0/demo_0", "task_0/demo_1_retry", "task_1/demo_0"],
        ),
        ({"handover_0/camera_0/x": 3, "handover_1/camera_0/x": 3}, ["handover_0", "handover_1"]),
        ({"ep0/x": 2, "ep1/x": 2, "lengths": 2}, ["ep0", "ep1"]),
        ({"ep0/x": 2, "ep1/x": 0, "ep2/x": 1}, ["ep0", "ep2"]),
        ({"robot_0/action": 3, "robot_1/action": 3}, [""]),
        ({"views/0/x": 3, "views/1/x": 3, "state": 3}, [""]),
        ({"d435/x": 3, "state": 3}, [""]),
    ],
)
def test_which_groups_are_episodes(tmp_path, arrays, groups):
    path = write_hdf5(tmp_path / "a.h5", {name: actions(0, length) for name, length in arrays.items()})
    assert opened(path).meta.episodes["group"] == groups


def test_tasks(tmp_path):
    arrays = {
        "action": actions(0, 4),
        "prompt": ["a", "a", "é", "a"],
        "note": np.array([b"x"] * 4),
        "goal": "up",
    }
    path = write_hdf5(tmp_path / "a.h5", arrays, {"/": {"long_goal": "lift it up"}})
    for task, expected in {
        None: "aaéa",
        "note": "xxxx",
        "goal": ["up"] * 4,
        "long_goal": ["lift it up"] * 4,
    }.items():
        assert everything(opened(path, task=task))["task"] == list(expected)
    assert opened(path, task="wave at me")[0]["task"] == "wave at me"
    assert opened(path, features={"text": "prompt"})[2]["text"] == "é"
    with pytest.raises(ValueError, match="no text that can be read at 'lang_goal'"):
        opened(path, task="lang_goal")


@pytest.mark.parametrize("dtype", ["S4", h5py.string_dtype()])
def test_a_task_may_have_an_axis_of_one(tmp_path, dtype):
    texts = ["push", "push", "pull", "pull"]
    arrays = {"action": actions(0, 4), "prompt": np.array(texts, dtype)[:, None]}
    assert everything(opened(write_hdf5(tmp_path / "a.h5", arrays)))["task"] == texts


@pytest.mark.parametrize("is_attribute", [False, True])
def test_a_single_value_may_have_several_axes_of_one(tmp_path, is_attribute):
    task = {"task": np.array([[b"lift it"]])}
    arrays, attributes = ({}, task) if is_attribute else (task, {})
    attributes = {"/": attributes | {"fps": np.array([[20.0]])}}
    dataset = opened(write_hdf5(tmp_path / "a.h5", arrays | {"action": actions(0, 4)}, attributes))
    assert everything(dataset)["task"] == ["lift it"] * 4 and dataset.meta.fps == 20


def test_the_nearest_task_and_rate_hold_whatever_their_names(tmp_path):
    groups = ["a/demo_0", "a/demo_1", "a/demo_2", "b/demo_0"]
    attributes = {
        "/": {"language_instruction": "of the file", "fps": 30},
        "a": {"task": "of the group"},
        "a/demo_0": {"prompt": "its own", "frame_rate": 10},
        "a/demo_1": {"ep_meta": json.dumps({"lang": "in its meta"})},
    }
    path = write_hdf5(tmp_path / "a.h5", {f"{each}/action": actions(0, 1) for each in groups}, attributes)
    assert everything(opened(path))["task"] == ["its own", "in its meta", "of the group", "of the file"]
    assert [opened(path, episodes=each).meta.fps for each in ([0], [1, 3], [0, 1])] == [10, 30, None]


@pytest.mark.parametrize("name", ["goals", "number", "aim", "said", "instruction"])
def test_the_name_of_what_is_no_task_does_not_become_the_sentence(tmp_path, name):
    arrays = {"action": actions(0, 8), "goals": ["up", "down"], "meta/aim": "up", "obs/said": ["up"] * 8}
    path = write_hdf5(tmp_path / "a.h5", arrays, {"/": {"number": 3, "instruction": ["up", "down"]}})
    with pytest.raises(ValueError, match=f"no text that can be read at '{name}'"):
        opened(path, task=name)
    assert opened(path, task=[name])[0]["task"] == name


def test_types_are_widened_and_constants_left_out(tmp_path):
    for number, gripper in enumerate([np.ones((8, 1), "i8"), np.full((9, 1), 0.5, ">f4")]):
        write_hdf5(tmp_path / f"{number}.h5", {"action": gripper, "intrinsics": np.eye(3)})
    dataset = opened(tmp_path)
    assert keys(dataset) == {"action"} and everything(dataset)["action"].tolist() == [[1]] * 8 + [[0.5]] * 9


@pytest.mark.parametrize("other", ["u8", "f4"])
def test_widening_rounds_no_integer(tmp_path, other):
    stamps, small = 1_700_000_000_000_000_001 + np.arange(3), np.arange(3).astype(other)
    path = write_hdf5(tmp_path / "a.h5", {"ep0/t": stamps, "ep0/u": small, "ep1/t": small, "ep1/u": small})
    assert everything(opened(path, episodes=[0]))["t"].tolist() == stamps.tolist()
    for read in (
        lambda: opened(path)[0],
        lambda: opened(path, episodes=[0], features={"t": ["t", "u"]})[0],
        lambda: ff.Dataset.from_episodes([{"t": stamps}, {"t": small}], fps=10),
    ):
        with pytest.raises(ValueError, match="'t' has the integer 1700000000000000001 beside"):
            read()


def test_naming_an_array_makes_it_a_camera_or_a_column(tmp_path):
    touch, grey = np.arange(96, dtype="u1").reshape(3, 2, 4, 4), painted(0, 3)[..., 0]
    path = write_hdf5(tmp_path / "a.h5", {"touch": touch, "grey": grey})
    assert opened(path).meta.camera_keys == ["touch"]
    batch = everything(opened(path, cameras=["grey"], features={"touch": "touch"}))
    assert np.array_equal(batch["touch"], touch) and np.array_equal(batch["grey"], np.stack([grey] * 3, -1))


def test_an_episode_under_another_name_is_not_lost_in_silence(tmp_path):
    groups = ("episode_0", "episode_1", "episode_1/try_1", "last", "stats/mean")
    path = write_hdf5(tmp_path / "a.h5", {f"{group}/action": actions(0, 3) for group in groups})
    with pytest.warns(UserWarning, match=r"a\.h5: the groups \['last'\] are left out"):
        assert len(opened(path, features={"action": "action"})) == 6


def test_cameras_of_two_sizes_need_one(tmp_path):
    for number, size in enumerate([(64, 96), (32, 48)]):
        write_aloha(tmp_path / f"{number}.h5", number, 2, size=size, compress=True)
    with pytest.raises(ValueError, match="image_size"):
        everything(opened(tmp_path))
    assert [fault.kind for fault in ff.check(tmp_path).faults] == ["mixed_sizes"]
    pictures = everything(opened(tmp_path, image_size=(48, 72)))[TOP].transpose(0, 3, 1, 2)
    assert painted_numbers(pictures) == [code(episode, frame) for episode in (0, 1) for frame in (0, 1)]


@pytest.mark.parametrize("compress", [False, True])
def test_the_robot_sees_what_training_saw(tmp_path, compress):
    path = write_aloha(tmp_path / "0.h5", compress=compress)
    dataset = opened(path, image_size=(24, 40))
    assert np.array_equal(dataset.preprocessor()(opened(path)[3][TOP], TOP), dataset[3][TOP])


@pytest.mark.parametrize("name, episodes", [("robohive_trace.h5", 10), ("veridex_robomimic_small.h5", 2)])
def test_files_of_other_writers_equal_h5py(data, name, episodes):
    dataset = opened(data / "hdf5" / name)
    batch, groups = everything(dataset), dataset.meta.episodes["group"]
    with h5py.File(data / "hdf5" / name) as file:
        paths = []
        file[groups[0]].visititems(lambda path, each: paths.append(path) if hasattr(each, "shape") else None)
        assert len(groups) == episodes and keys(dataset) == set(paths)
        for path in paths:
            stored = np.concatenate([file[group][path][()] for group in groups])
            assert batch[path].dtype == stored.dtype and np.array_equal(batch[path], stored, equal_nan=True)
        assert batch["task"][0] == file[groups[0]].attrs.get("language_instruction", "")
