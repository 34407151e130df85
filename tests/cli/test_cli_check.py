import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from mcap.writer import IndexType
from PIL import Image

import framefeed as ff
from support.datasets import code, edit_column, edit_json, make_dataset
from support.media import painted_numbers, write_video
from support.recordings import (
    joint_messages,
    make_recording,
    painted_packets,
    video_messages,
    write_recording,
)

EPISODES = "meta/episodes/chunk-000/file-000.parquet"
ROWS = "data/chunk-000/file-000.parquet"
VIDEO = "videos/cam/chunk-000/file-000.mp4"
FIRST_FILE = [code(e, frame) for e, length in enumerate((20, 13)) for frame in range(length)]
FAST_START = {"movflags": "faststart"}


def put(position, value):
    return lambda values: [value if at == position else each for at, each in enumerate(values)]


def cut(path, frames):
    write_video(path, frames, gop=2, container_options=FAST_START)
    path.write_bytes(path.read_bytes()[:-300])


def damage(path, frame):
    index = ff.Video(path)._stream.index
    with open(path, "r+b") as file:
        file.seek(index.offsets[frame])
        file.write(b"\xff" * int(index.sizes[frame]))


def resize_last_file(root):
    write_video(root / VIDEO.replace("0.mp4", "1.mp4"), [code(2, n) for n in range(17)], size=(32, 48))


def describe(root, **changes):
    edit_json(root / "meta/info.json", lambda info: info["features"]["cam"].update(changes))


FAULTS = {
    "missing video": (lambda r: (r / VIDEO).unlink(), "no such file", "cam", [2]),
    "not a video": (lambda r: (r / VIDEO).write_text("hello"), "cannot be read as a video", "cam", [2]),
    "cut video": (lambda r: cut(r / VIDEO, FIRST_FILE), "cut off", "cam", [0, 2]),
    "short video": (lambda r: write_video(r / VIDEO, FIRST_FILE[:-3]), "lacks frames", "cam", [2]),
    "other size": (resize_last_file, "32x48", "cam", [0, 1]),
    "early offset": (
        lambda r: edit_column(r / EPISODES, "videos/cam/from_timestamp", put(1, 0.5)),
        "overlap", "cam", [0, 1, 2],
    ),
    "offset not reset": (
        lambda r: edit_column(r / EPISODES, "videos/cam/from_timestamp", put(2, 1.1)),
        "past its to_timestamp", "cam", [0, 1, 2],
    ),
    "no offsets": (
        lambda r: edit_column(r / EPISODES, "videos/cam/from_timestamp", lambda _: None), "has no", "cam", [],
    ),
    "time off": (lambda r: edit_column(r / ROWS, "timestamp", put(3, 0.11)), "--tolerance-s", "cam", [1, 2]),
    "time repeats": (lambda r: edit_column(r / ROWS, "timestamp", put(1, 0)), "do not rise", None, [1, 2]),
    "missing rows": (lambda r: (r / ROWS).unlink(), "no such file", None, [2]),
    "missing column": (lambda r: edit_column(r / ROWS, "action", lambda _: None), "no column", None, [2]),
    "stray row": (lambda r: edit_column(r / ROWS, "episode_index", put(25, 0)), "row of", None, [0, 2]),
    "unknown task": (lambda r: edit_column(r / ROWS, "task_index", put(0, 9)), "task_index 9", None, [1, 2]),
    "NaN": (lambda r: edit_column(r / ROWS, "action", put(21, [0, float("nan"), 0])), "NaN", None, [0, 2]),
    "NaN statistics": (
        lambda r: (r / "meta/stats.json").write_text('{"action": {"std": [NaN]}}'), "statistics", None, [],
    ),
    "no statistics": (lambda r: (r / "meta/stats.json").unlink(), "no statistics", None, []),
    "null statistics": (
        lambda r: (r / "meta/stats.json").write_text('{"action": {"std": null}}'), "holds null", None, [],
    ),
    "partial statistics": (
        lambda r: edit_json(r / "meta/stats.json", lambda s: s.pop("action")), "std of 'action'", None, [],
    ),
    "long video": (lambda r: write_video(r / VIDEO, [*FIRST_FILE, 0, 0]), "2 frames after", "cam", [2]),
    "spare frame": (lambda r: write_video(r / VIDEO, [*FIRST_FILE, 0]), "1 frame after", "cam", [0, 1, 2]),
    "length": (lambda r: edit_column(r / EPISODES, "length", put(1, 12)), "length 12", None, [0, 1, 2]),
    "shape": (lambda r: describe(r, shape=[48, 64, 3]), "declares the shape", "cam", [0, 1, 2]),
    "codec": (lambda r: describe(r, info={"video.codec": "av1"}), "says av1", "cam", [0, 1, 2]),
    "fps": (lambda r: describe(r, info={"video.fps": 15}), "says 15", "cam", [0, 1, 2]),
    "totals": (
        lambda r: edit_json(r / "meta/info.json", lambda i: i.update(total_frames=9)),
        "9 frames", None, [0, 1, 2],
    ),
}  # fmt: skip


@pytest.fixture
def root(painted, tmp_path):
    return shutil.copytree(painted, tmp_path / "set")


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("flags", [[], ["--decode"]])
def test_a_sound_dataset(run, tmp_path, version, flags):
    root = make_dataset(tmp_path / "set", version, images=["still"], join_gap_s=0.5 / 30)
    done = run("check", root, *flags)
    assert (done.status, done.err) == (0, "") and "no faults" in done.out and "0-2" in done.out


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_found_without_decoding(run, root, name, monkeypatch):
    spoil, words, camera, safe = FAULTS[name]
    spoil(root)
    with monkeypatch.context() as patch:
        patch.delattr("framefeed.engine.decode.RunDecoder.pictures")
        done = run("check", root, "--json")
    assert (done.status, done.json["safe_episodes"]) == (1, safe)
    assert camera in [fault["camera"] for fault in done.json["faults"] if words in fault["message"]]
    if 0 < len(safe) < 3:
        dataset = ff.LeRobotDataset(root, episodes=safe, array_type="numpy")
        (batch,) = dataset.to_dataloader(64)
        assert painted_numbers(batch["cam"]) == code(batch["episode_index"], batch["frame_index"]).tolist()


def test_all_faults_are_listed_with_the_way_round_them(run, root):
    FAULTS["unknown task"][0](root)
    (root / "videos/wrist/chunk-000/file-001.mp4").unlink()
    done = run("check", root)
    assert "episode 0\n" in done.out and "episode 2, camera wrist\n" in done.out and "2 faults" in done.out
    assert "--dataset.exclude_episodes='[0,2]'" in done.out
    assert run("check", root, "--camera=cam", "--json").json["safe_episodes"] == [1, 2]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("fps", [5, 60])
def test_a_wrong_fps_is_the_only_fault(run, tmp_path, version, fps):
    root = make_dataset(tmp_path / "set", version)
    edit_json(root / "meta/info.json", lambda info: info.update(fps=fps))
    (fault,) = run("check", root, "--json").json["faults"]
    assert fault["episodes"] == [0, 1, 2] and "timestamps give 30 rows a second" in fault["message"]


def test_a_v2_video_of_a_longer_episode(run, tmp_path):
    folder = make_dataset(tmp_path / "set", "v2.1") / "videos/chunk-000/cam"
    shutil.copy(folder / "episode_000000.mp4", folder / "episode_000001.mp4")
    report = run("check", tmp_path / "set", "--json").json
    assert report["safe_episodes"] == [0, 2] and "7 frames after" in report["faults"][0]["message"]


def advised_flags(out):
    return re.search(r"^With (.*?):", out, re.M | re.S)[1].split()


def test_the_advised_flags_make_the_episodes_safe(run, root):
    FAULTS["time off"][0](root)
    assert advised_flags(run("check", root).out) == ["--tolerance-s=0.01"]
    shutil.rmtree(root / "videos/wrist")
    out = run("check", root).out
    assert advised_flags(out) == ["--camera=cam", "--tolerance-s=0.01"] and ": 3 episodes, 0-2." in out
    assert run("check", root, *advised_flags(out)).status == 0
    assert all(len(line) <= 100 or " " not in line.strip() for line in out.splitlines())
    assert not re.search(r"(cameras|episodes|tolerance_s)=", out)


def test_going_by_position_is_advised_and_reaches_the_other_commands(run, tmp_path):
    root = make_dataset(tmp_path / "set", gop=6, b_frames=2, container_options={"use_editlist": "0"})
    assert run("check", root, "--json").json["safe_episodes"] == [0, 1, 2]
    (flag,) = advised_flags(run("check", root, "--frames-by=time_only").out)
    assert flag == "--frames-by=position" and run("check", root, flag, "--decode").status == 0
    for command in (["frames", root, "--indices=3"], ["show", root]):
        refused = run(*command, "--episode=1", "--frames-by=time_only")
        assert refused.status == 2 and flag in refused.err
        assert run(*command, "--episode=1", flag, "--overwrite").status == 0
    (path,) = Path("frames").rglob("*.png")
    assert painted_numbers(np.asarray(Image.open(path)).transpose(2, 0, 1)) == code(1, 3)


def test_a_tolerance_is_not_advised_for_frames_far_away(run, root):
    FAULTS["short video"][0](root)
    assert "With " not in run("check", root).out


def test_damaged_pictures_need_decode(run, tmp_path):
    root = make_dataset(tmp_path / "set", images=["still"])
    damage(root / VIDEO, 24)
    edit_column(
        root / ROWS.replace("0.parquet", "1.parquet"), "still", put(4, {"bytes": b"no", "path": None})
    )
    assert run("check", root).status == 0
    faults = run("check", root, "--decode", "--json").json["faults"]
    assert [(fault["episodes"], fault["camera"]) for fault in faults] == [([1], "cam"), ([2], "still")]


def test_a_video(run, clip):
    assert run("check", clip, "--decode").status == 0
    for frame in (12, 48):
        damage(Path("bad.mp4") if frame > 12 else shutil.copy(clip, "bad.mp4"), frame)
    faults = run("check", "bad.mp4", "--decode", "--json").json["faults"]
    assert [fault["message"].partition(":")[0] for fault in faults] == ["In frames 12-23", "In frames 48-59"]
    cut(Path("cut.mp4"), 60)
    done = run("check", "cut.mp4", "--decode")
    assert done.status == 1 and "-59. Copy it again" in done.out and "1 fault " in done.out


def test_a_video_whose_list_of_frames_breaks_off(run):
    whole = write_video(Path("cut.mkv"), 60).read_bytes()
    Path("cut.mkv").write_bytes(whole[: len(whole) * 3 // 4])
    (fault,) = run("check", "cut.mkv", "--json").json["faults"]
    assert "is cut off or damaged at byte" in fault["message"] and fault["stops_training"]


@pytest.mark.parametrize("flags", [[], ["--decode"]])
def test_a_recording(run, recording, flags):
    (fault,) = run("check", recording, "--json", *flags).json["faults"]
    assert fault["camera"] == "/side" and fault["message"].startswith("Frames 0-8 cannot be decoded")
    assert run("check", recording, "--camera=/front", *flags).status == 0
    Path("cut.mcap").write_bytes(Path(recording).read_bytes()[:-6000])
    assert run("check", "cut.mcap", "--camera=/front", *flags).status == 1


def test_a_damaged_chunk_of_joint_states(run):
    messages = video_messages(painted_packets(60)) + joint_messages(300)
    path = Path(write_recording("run.mcap", messages, compression="none"))
    assert run("check", path).status == 0
    head, _, tail = path.read_bytes().rpartition(b"elbow")
    path.write_bytes(head + b"ELBOW" + tail)
    (fault,) = run("check", path, "--json").json["faults"]
    assert fault["stops_training"] and "lost messages of /joint_states" in fault["message"]


def test_a_recording_with_no_summary(run):
    make_recording("run.mcap", index_types=IndexType.NONE)
    (fault,) = run("check", "run.mcap", "--json").json["faults"]
    assert not fault["stops_training"] and "no summary" in fault["message"]


@pytest.mark.parametrize("kept", [100, 9000])
def test_a_cut_is_reported_wherever_it_is(run, recording, kept):
    Path("cut.mcap").write_bytes(Path(recording).read_bytes()[:kept])
    done = run("check", "cut.mcap")
    assert done.status == 1 and "was cut off" in " ".join(done.out.split()) and "summary" not in done.out


def test_real_datasets(run, data):
    assert [run("check", data / "lerobot" / name).status for name in ("g1_v21", "g1_v30")] == [0, 0]
    root = data / "lerobot/gr00t_sim_v20"
    assert advised_flags(run("check", root).out) == ["--camera=observation.images.ego_view"]
    flags = advised_flags(run("check", root, "--frames-by=time_only").out)
    assert flags == ["--camera=observation.images.ego_view", "--frames-by=position"]
    report = run("check", root, "--json", *flags).json
    assert (report["faults"], report["safe_episodes"]) == ([], [0, 1, 2, 3, 4])
    report = run("check", root, "--json", flags[0], "--tolerance-s=0.06", "--frames-by=time_only").json
    assert all("1 frame late" in fault["message"] for fault in report["faults"]) and report["faults"]
