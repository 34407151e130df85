import shutil

from support.datasets import make_dataset
from support.media import paint
from support.recordings import Message, image_file, make_bag, write_recording


def test_a_video(run, clip):
    assert run("info", clip, "--json").json["cameras"] == {
        "video": {
            "frames": 60,
            "fps": 30.0,
            "files": 1,
            "files_opened": 1,
            "codecs": ["h264"],
            "sizes": [{"height": 64, "width": 96}],
            "gop": {"min": 12, "median": 12, "max": 12},
            "pictures_per_frame": 6.5,
        }
    }
    assert "video h264 64x96 30 60 1 12 6.5" in " ".join(run("info", clip).out.split())


def test_a_dataset_of_video_and_images(run, tmp_path):
    root = make_dataset(tmp_path / "set", "v2.1", [2] * 18, ["cam"], ["still"])
    report = run("info", root, "--json").json
    assert (report["format"], report["episodes"], report["samples"]) == ("v2.1", 18, 36)
    assert (report["cameras"]["still"]["codecs"], report["pictures_per_sample"]) == (["image"], 2.5)
    assert [report["cameras"]["cam"][key] for key in ("files", "files_opened")] == [18, 16]
    assert run("info", root, "--json", "--all-files").json["cameras"]["cam"]["files_opened"] == 18


def test_a_recording_is_known_by_its_content(run, recording):
    cameras = run("info", shutil.copy(recording, "nameless"), "--json").json["cameras"]
    assert {key: (each["frames"], each["fps"], each["gop"]["max"]) for key, each in cameras.items()} == {
        "/front": (60, 30.0, 12),
        "/side": (27, 15.0, 12),
    }


def test_pictures_that_are_not_video_have_plain_codec_names(run):
    pixels = paint(1, (64, 96))
    raw = {"width": 96, "height": 64, "encoding": "rgb8", "step": 288, "data": pixels.tobytes()}
    still = {"format": "png", "data": image_file(pixels)}
    kinds = {"/raw": ("foxglove.RawImage", raw), "/still": ("foxglove.CompressedImage", still)}
    write_recording(
        "run.mcap", [Message(key, name, "protobuf", 1, each) for key, (name, each) in kinds.items()]
    )
    assert [each["codecs"] for each in run("info", "run.mcap", "--json").json["cameras"].values()] == [
        ["raw"],
        ["image"],
    ]


def test_one_of_each_is_singular(run, tmp_path):
    out = run("info", make_dataset(tmp_path / "set", lengths=[1])).out
    assert "1 episode, 1 sample, 2 tasks" in out and "1 decoded picture " in out


def test_a_missing_camera_does_not_hide_the_others(run, painted):
    shutil.rmtree(shutil.copytree(painted, "set") + "/videos/wrist")
    done = run("info", "set", "--json")
    assert (done.status, list(done.json["cameras"]), list(done.json["errors"])) == (2, ["cam"], ["wrist"])


def test_a_recordings_other_topics_are_listed_with_their_types(run, tmp_path):
    bag = make_bag(tmp_path / "bag")
    topics = run("info", bag, "--json").json["other_topics"]
    assert set(topics) == {"/joint_states", "/gripper_cmd", "/instruction"}
    assert topics["/joint_states"].endswith("JointState")
    assert f"/joint_states {topics['/joint_states']}" in " ".join(run("info", bag).out.split())


def test_a_folder_of_bags_is_refused_in_the_commands_terms(run, tmp_path):
    for name in "ab":
        make_bag(tmp_path / "bags" / name)
    result = run("info", tmp_path / "bags")
    assert result.status == 2 and "TOML" in result.err and "ff." not in result.err
