import os
from pathlib import Path

import framefeed as ff
from support.object_server import ObjectServer


def test_frames_are_shown_and_cleared_under_a_running_reader(run, painted):
    dataset = ff.LeRobotDataset(painted, cache="8MiB", cache_dir="kept", array_type="numpy")
    first = dataset[:][7]["cam"]
    Path("kept/notes.txt").write_text("mine")
    (stored,) = Path("kept").glob("*.ffcache")
    expected = [{"kind": "frames", "files": 1, "bytes": stored.stat().st_size}]
    assert run("cache", "kept", "--json").json["entries"] == expected
    assert "cleared 1 file" in run("cache", "kept", "--clear").out
    assert os.listdir("kept") == ["notes.txt"] and "holds nothing" in run("cache", "kept").out
    assert (dataset[7]["cam"] == first).all()


def test_the_home_is_cleared_of_our_files_only(run, tmp_path):
    assert run("cache", "--clear", "--json").json["bytes"] == 0
    ours, theirs = tmp_path / "home/bytes/a/b", tmp_path / "home/photos/c"
    for path in (ours, theirs):
        path.parent.mkdir(parents=True)
        path.write_text("12345")
    (tmp_path / "home/bytes/link").symlink_to(theirs.parent)
    assert run("cache", "--clear", "--json").json["bytes"] == 5
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_indexes_of_remote_videos_are_listed_and_cleared(run, clip, tmp_path):
    with ObjectServer(Path(clip).parent) as server:
        run("info", f"{server.url}/clip.mp4")
    entries = run("cache", "--clear", "--json").json["entries"]
    assert [(entry["kind"], entry["files"]) for entry in entries] == [("video indexes", 1)]
    assert not list(tmp_path.rglob("*.index"))


def test_a_missing_folder(run):
    done = run("cache", "absent")
    assert done.status == 2 and "no such folder" in done.err
