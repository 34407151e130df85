"""The commands on a mixture's file, a rosbag2 folder and a folder of videos."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import framefeed as ff
from framefeed.errors import warn_of
from framefeed.inspection.report import no_progress
from support.datasets import code, edit_column, edit_json
from support.media import painted_numbers, write_video
from support.mixtures import make_other
from support.object_server import ObjectServer
from support.recordings import CAMERA, GRIPPER, JOINTS, make_bag
from support.remote import cloud_options

MIXTURE = f"""
samples = 40
[[source]]
lerobot = "first"
weight = 2
[[source]]
lerobot = "second"
weight = 1
rename = {{top = "cam"}}
drop = ["left", "right"]
[[source]]
recordings = "bag"
weight = 1
fps = 30
cameras = {{cam = "{CAMERA}"}}
features = {{"observation.state" = "{JOINTS}.position", action = {{latest = "{GRIPPER}.data"}}}}
"""
VIDEO = "videos/{}/chunk-000/file-{:03d}.mp4"


@pytest.fixture(scope="module")
def originals(painted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    shutil.copytree(painted, folder / "first")
    make_other(folder / "second")
    make_bag(folder / "bag")
    for number, name in enumerate(["a.mp4", "b/c.mkv", "d.mp4"]):
        write_video(folder / "videos" / name, [code(number, n) for n in range(20 + number)], gop=4)
    (folder / "mix.toml").write_text(MIXTURE)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "data")


def edit(folder, old, new):
    (folder / "mix.toml").write_text(MIXTURE.replace(old, new, 1))
    return folder / "mix.toml"


def painted_in(path):
    with Image.open(path) as image:
        return painted_numbers(np.asarray(image).transpose(2, 0, 1))


def damage(path, frame):
    index = ff.Video(path)._stream.index
    with open(path, "r+b") as file:
        file.seek(index.offsets[index.packet_of_frame[frame]] + 5)
        file.write(b"\xff" * int(index.sizes[index.packet_of_frame[frame]] - 5))


@pytest.mark.parametrize("name", ["mix.toml", "bag", "videos"])
def test_every_command_takes_each_kind(run, originals, name):
    commands = [["info"], ["check", "--decode"], ["show", "--augment"], ["show", "--sample=3", "-o", "w.png"]]
    for command in [*commands, ["bench", "--seconds=0.01", "--batch-size=4", "--window=2"]]:
        done = run(*command, originals / name)
        assert (done.status, done.err) == (0, ""), command
    assert "Speed" in done.out


@pytest.mark.parametrize("name", ["bag", "videos"])
def test_folders_in_a_bucket(run, folder, name):
    with ObjectServer(folder.parent) as server:
        options = cloud_options("s3-public", server.url)
        flags = [f"--storage-option={key}={str(value).lower()}" for key, value in options.items()]
        remote, local = (
            run("info", top + name, "--json", *flags).json for top in ("s3://data/", f"{folder}/")
        )
        assert remote["cameras"] == local["cameras"] != {}
        assert run("check", f"s3://data/{name}", *flags).status == 0


def test_info_gives_each_sources_share_and_cameras(run, originals):
    report = run("info", originals / "mix.toml", "--json").json
    assert (report["kind"], report["samples"]) == ("mixture", 40)
    assert [(s["share"], s["samples"], s["fps"], list(s["cameras"])) for s in report["sources"]] == [
        (0.5, 50, 30, ["cam", "wrist"]),
        (0.25, 30, 10, ["top"]),
        (0.25, 60, 30, ["cam"]),
    ]
    costs = [each["pictures_per_sample"] for each in report["sources"]]
    assert report["pictures_per_sample"] == pytest.approx(np.average(costs, weights=[2, 1, 1]), abs=0.01)
    out = run("info", originals / "mix.toml", "--camera=cam").out
    assert "Source 1, 25.0% of the samples" in out and "top as cam" in out and "wrist" not in out


def test_a_bad_source_does_not_hide_the_others(run, folder):
    shutil.rmtree(folder / "second/meta")
    done = run("info", folder / "mix.toml", "--json")
    assert (done.status, list(done.json["errors"])) == (2, ["1"])
    assert [list(each["cameras"]) for each in done.json["sources"]] == [["cam", "wrist"], [], ["cam"]]
    report = ff.check(folder / "mix.toml")
    assert [each.safe_episodes for each in report.sources] == [[0, 1, 2], [], [0]]
    assert [(f.dataset_index, f.kind, f.stops_training) for f in report.faults] == [(1, "missing_file", True)]
    done = run("check", folder / "mix.toml")
    assert done.status == 1 and done.out.endswith("Not safe to train on as it stands.\n")


def test_a_source_is_checked_as_the_file_reads_it(run, folder):
    (folder / "first" / VIDEO.format("wrist", 1)).unlink()
    shutil.rmtree(folder / "second/videos/left")
    report = ff.check(folder / "mix.toml")
    assert [(f.dataset_index, f.episode, f.camera) for f in report.faults] == [(0, 2, "wrist")]
    assert "episodes = [0, 1]" in run("check", folder / "mix.toml").out
    assert not ff.check(folder / "mix.toml", cameras=["cam"]).faults
    report = ff.check(edit(folder, "weight = 2", "weight = 2\nepisodes = [1]"))
    assert not report.faults and [each.safe_episodes for each in report.sources] == [[1], [0, 1], [0]]
    assert (report.safe_episodes, report.cameras) == ([], ["cam", "wrist"])


def test_only_decoding_finds_a_damaged_picture_in_a_source(run, folder):
    damage(folder / "second" / VIDEO.format("top", 0), 14)
    edit_column(folder / "first/data/chunk-000/file-001.parquet", "action", lambda v: [[np.nan] * 3, *v[1:]])
    assert [each.unsafe_episodes for each in ff.check(folder / "mix.toml").sources] == [[2], [], []]
    report = run("check", folder / "mix.toml", "--decode", "--json").json
    assert [each["unsafe_episodes"] for each in report["sources"]] == [[2], [1], []]
    assert [(f["dataset_index"], f["episodes"]) for f in report["faults"]] == [(0, [2]), (1, [1])]


def test_sources_that_cannot_be_stacked_are_a_fault_until_they_are_resized(run, folder):
    shutil.rmtree(folder / "second")
    make_other(folder / "second", size=(32, 48))
    write_video(folder / "first" / VIDEO.format("cam", 1), [code(2, n) for n in range(17)], size=(48, 48))
    report = ff.check(folder / "mix.toml")
    assert [(f.dataset_index, f.kind) for f in report.faults if f.stops_training] == [
        (None, "mixed_sizes"),
        (0, "mixed_sizes"),
    ]
    assert run("info", folder / "mix.toml").status == 2 and run("show", folder / "mix.toml").status == 0
    assert run("bench", folder / "mix.toml", "--seconds=0.01", "--image-size=32x32").status == 0
    report = ff.check(edit(folder, "samples = 40", "image_size = [32, 32]"))
    assert not [fault for fault in report.faults if fault.stops_training]


def test_statistics_that_a_mixture_computes_do_not_stop_training(folder):
    edit_json(folder / "second/meta/stats.json", lambda stats: stats["action"].update(mean=[0.0, 1.0]))
    assert not ff.check(folder / "mix.toml").faults
    (folder / "second/meta/stats.json").unlink()
    report = ff.check(folder / "mix.toml")
    assert [(f.dataset_index, f.kind, f.stops_training) for f in report.faults] == [(1, "no_stats", False)]


def test_a_mixtures_sample_is_shown_from_its_own_source(run, originals):
    mixture = ff.Mixture.from_file(originals / "mix.toml", array_type="numpy")
    for number in (7, 25, -1):
        item = mixture[number]
        shown = run(
            "show", originals / "mix.toml", f"--sample={number}", "--window=0", "--json", "--overwrite"
        )
        assert shown.json["episode"] == item["episode_index"]
        assert shown.json["cameras"][f"{item['dataset_index']}: cam"]["indices"] == [item["frame_index"]]
    shown = run("show", originals / "mix.toml", "--json", "--overwrite").json
    assert list(shown["cameras"]) == ["0: cam", "0: wrist", "1: cam", "2: cam"]
    assert "never written to" in run("show", originals / "mix.toml", "-o", originals / "bag/sheet.png").err


def test_frames_of_one_source(run, originals):
    export = ["frames", originals / "mix.toml", "--indices=19", "--overwrite"]
    assert "--dataset-index, from 0 to 2" in run(*export).err
    assert "no source 3" in run(*export, "--dataset-index=3").err
    assert run(*export, "--dataset-index=2").status == 0 and painted_in("frames/cam/000019.png") == 19
    assert run(*export[:2], "--indices=4", "--overwrite", "--dataset-index=1", "--episode=1").status == 0
    assert painted_in("frames/top/000004.png") == code(1, 4, 2)
    assert "is for mixtures" in run("show", originals / "first", "--dataset-index=0").err


def test_clips_as_a_source(run, folder):
    path = folder / "clips.toml"
    path.write_text('[[source]]\nclips = "videos"\nclip_len = 4\nimage_size = [32, 32]\n')
    for command in (["info"], ["bench", "--seconds=0.01"], ["frames", "--episode=1", "--indices=20"]):
        assert run(*command, path).status == 0
    assert painted_in("frames/video/000020.png") == code(1, 20)
    damage(folder / "videos/d.mp4", 9)
    assert ff.check(path, decode=True).sources[0].safe_episodes == [0, 1]


def test_a_bag_is_one_recording(run, folder):
    assert run("info", folder / "bag", "--json").json["cameras"][CAMERA]["frames"] == 60
    assert run("frames", folder / "bag", "--indices=18").status == 0
    assert [painted_in(path) for path in Path("frames").rglob("*.png")] == [18]
    sorted(folder.glob("bag/*.mcap"))[1].unlink()
    assert run("check", folder / "bag").status == 2


def test_each_video_of_a_folder_is_an_episode(run, folder):
    videos = folder / "videos"
    report = run("info", videos, "--json").json
    assert (report["videos"], report["cameras"]["video"]["frames"]) == (3, 63)
    assert run("frames", videos, "--episode=1", "--indices=-1").status == 0
    assert painted_in("frames/video/000020.png") == code(1, 20)
    assert "no video 3" in run("show", videos, "--episode=3").err
    (videos / "b/bad.mp4").write_text("hello")
    write_video(videos / "small.mp4", 8, size=(32, 48))
    damage(videos / "d.mp4", 9)
    assert ff.check(videos).safe_episodes == [0, 2, 3]
    report = ff.check(videos, decode=True)
    assert (report.kind, report.safe_episodes) == ("videos", [0, 2])
    assert [(each.episode, Path(each.file).name) for each in report.faults] == [
        (1, "bad.mp4"),
        (3, "d.mp4"),
        (4, "small.mp4"),
    ]
    out = run("check", videos, "--decode").out
    assert "small.mp4" in out and "Safe to train on: 2 of 5 videos, 0, 2." in out


@pytest.mark.parametrize("lost", ["meta", "meta/info.json", "data"])
def test_a_broken_dataset_does_not_pass_for_a_folder_of_videos(run, folder, lost):
    (shutil.rmtree if "." not in lost else Path.unlink)(folder / "first" / lost)
    (folder / "first/meta/info.json").unlink(missing_ok=True)
    done = run("check", folder / "first")
    assert (done.status, done.out) == (2, "") and "meta/info.json" in done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--mixture=mix.toml", "--dataset.root=x"], "Leave one out"),
        (["--mixture=mix.yaml"], "ends in .toml"),
    ],
)
def test_train_refuses_a_mixture_that_it_cannot_take(run, arguments, words):
    done = run("train", *arguments)
    assert done.status == 2 and words in done.err


def test_a_wait_for_the_hubs_quota_is_announced_and_is_no_fault(painted):
    def waiting(label, total):
        warn_of(ff.FramefeedError("Waiting for the quota.", kind="rate_limited"))
        return no_progress(label, total)

    with pytest.warns(UserWarning, match="quota"):
        assert not ff.check(painted, progress=waiting).faults
