"""Files that change under an open reader are errors, and those whose status alone changes are not."""

import os
import pickle
import shutil
import time
from contextlib import nullcontext
from email.utils import formatdate

import pytest

import framefeed as ff
from framefeed.counters import Counters
from framefeed.storage import local
from support import object_server
from support.datasets import code, edit_column, make_dataset
from support.loading import checked, read
from support.media import painted_numbers, write_video
from support.recordings import CAMERA, make_recording
from support.remote import isolated, serve  # noqa: F401

LATE_VIDEO = "videos/cam/chunk-000/file-001.mp4"
LATE_ROWS = "data/chunk-000/file-001.parquet"


def changed():
    return pytest.raises(OSError, check=lambda error: error.kind == "changed" and error.file and error.remedy)


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "dataset")


@pytest.fixture
def other(root, tmp_path):
    """The same metadata and rows, with other frames. Its files keep their old times when they are moved."""
    other = shutil.copytree(root, tmp_path / "other")
    write_video(other / "videos/cam/chunk-000/file-000.mp4", range(500, 533), gop=2)
    write_video(other / LATE_VIDEO, range(600, 617), gop=2)
    return other


def swap(old, new):
    old.rename(old.with_name("aside"))
    new.rename(old)


def copy_again(old, new):
    shutil.rmtree(old)
    shutil.copytree(new, old)


def relink(old, new):
    old.rename(old.with_name("aside"))
    old.symlink_to(new)


REPLACEMENTS = {
    "swapped": swap,
    "deleted and copied": copy_again,
    "copied over": lambda old, new: shutil.copytree(new, old, dirs_exist_ok=True),
    "linked": relink,
    "videos swapped": lambda old, new: swap(old / "videos", new / "videos"),
    "videos linked": lambda old, new: relink(old / "videos", new / "videos"),
    "camera linked": lambda old, new: relink(old / "videos/cam", new / "videos/cam"),
    "camera removed": lambda old, _: shutil.rmtree(old / "videos/cam"),
    "one video moved": lambda old, new: os.replace(new / LATE_VIDEO, old / LATE_VIDEO),
    "one video copied over": lambda old, new: shutil.copy2(new / LATE_VIDEO, old / LATE_VIDEO),
    "one video cut short": lambda old, _: os.truncate(old / LATE_VIDEO, 900),
    "one video removed": lambda old, _: (old / LATE_VIDEO).unlink(),
}


@pytest.mark.parametrize("how", REPLACEMENTS)
@pytest.mark.parametrize("before", ["unread", "read", "cached"])
def test_a_dataset_replaced_while_open(root, other, how, before):
    dataset = read(root, cache="8MiB" if before == "cached" else None)
    dataset[: 1 if before == "unread" else 50]
    earlier = pickle.dumps(dataset)
    REPLACEMENTS[how](root, other)
    for reader in (dataset, pickle.loads(earlier), pickle.loads(pickle.dumps(dataset))):
        with changed():
            reader[40]


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_loader_meets_the_change(root, other, anywhere, has_begun):
    loader = read(root).to_dataloader(10)
    if has_begun:
        checked(loader)
    swap(root, other)
    with changed():
        checked(loader)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_meet_the_change(root, other, torch, method):
    loader = read(root).to_dataloader(10, num_workers=1, multiprocessing_context=method)
    swap(root, other)
    with changed():
        checked(loader)


def test_rows_and_statistics_that_are_read_late(root):
    dataset = read(root)
    edit_column(root / LATE_ROWS, "action", lambda rows: rows[::-1])
    (root / "meta/stats.json").write_text("{}")
    assert painted_numbers(dataset[3]["cam"]) == 3
    with changed():
        dataset[40]
    with changed():
        assert dataset.meta.stats


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_files_past_the_end_of_the_listing(root, other, monkeypatch, how):
    monkeypatch.setattr(local, "MAX_LISTED", 1)
    dataset = read(root)
    time.sleep(0.02)  # The times of files come from a coarse clock.
    REPLACEMENTS[how](root, other)
    with changed():
        dataset[40]


def test_videos_behind_a_link_that_is_pointed_elsewhere(root, other, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "MAX_LISTED", 1)
    (current := tmp_path / "current").symlink_to((root / "videos").rename(tmp_path / "first"))
    (root / "videos").symlink_to(current)
    dataset = read(root)
    relink(current, other / "videos")
    with changed():
        dataset[40]


def test_a_file_that_was_never_there_is_no_change(root, monkeypatch):
    monkeypatch.setattr(local, "MAX_LISTED", 1)
    (root / LATE_VIDEO).unlink()
    with pytest.raises(FileNotFoundError, check=lambda error: error.kind == "missing_file"):
        read(root)[40]


def test_opening_a_large_file_reads_only_its_ends(tmp_path, monkeypatch):
    (path := tmp_path / "large").write_bytes(bytes(1 << 20))
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: reads.append(arguments[1:]) or pread(*arguments))
    file = local.LocalFile(str(path), Counters())
    assert reads == [(1 << 14, 0), (1 << 14, 63 << 14)]
    pickled = pickle.dumps(file)
    for middle in (0, 1):  # A copy must agree in between too.
        (tmp_path / "copy").write_bytes(bytes(1 << 18) + bytes([middle]) * (1 << 19) + bytes(1 << 18))
        os.replace(tmp_path / "copy", path)
        with changed() if middle else nullcontext():
            assert pickle.loads(pickled).read(1 << 19, 1) == b"\0"


def test_a_chmod_of_a_folder_that_was_listed_in_part(root, monkeypatch):
    monkeypatch.setattr(local, "MAX_LISTED", 1)
    dataset = read(root)
    time.sleep(0.02)
    for path in root.rglob("*"):
        path.chmod(0o700)
    assert len(dataset[:]) == 50


def test_a_file_that_arrives_late_is_read(root, tmp_path):
    (root / LATE_VIDEO).rename(tmp_path / "late")
    dataset = read(root)
    with pytest.raises(FileNotFoundError):
        dataset[40]
    shutil.copyfile(tmp_path / "late", root / LATE_VIDEO)
    assert len(checked(dataset.to_dataloader(10))) == 5


def test_a_folder_that_links_to_itself_is_listed_once(root):
    (root / "videos/again").symlink_to(root)
    assert len(dict(local.versions_under(str(root)))) == 8


@pytest.mark.parametrize("touch", ["chmod", "same mode", "link", "link and unlink", "touch"])
def test_a_chmod_a_new_link_or_a_touch_is_no_change(root, tmp_path, touch, in_process):
    dataset, video = read(root, cache="8MiB"), ff.Video(root / LATE_VIDEO)
    episode = ff.Episode(make_recording(tmp_path / "a.mcap"))
    dataset[:20]
    for number, path in enumerate([path for path in tmp_path.rglob("*") if path.is_file()]):
        if touch.startswith("link"):
            os.link(path, tmp_path / str(number))
        elif touch == "touch":
            os.utime(path, (number, number))
        else:
            path.chmod(0o400 if touch == "chmod" else path.stat().st_mode)
        if touch == "link and unlink":
            os.unlink(tmp_path / str(number))
    assert painted_numbers(pickle.loads(pickle.dumps(dataset))[40]["cam"]) == code(2, 7)
    hits = dataset.counters.cache_hits
    assert len(checked(dataset.to_dataloader(10))) == 5 and dataset.counters.cache_hits >= hits + 20
    assert painted_numbers(video.frames_at_indices([3]).data) == [2 << 14 | 3]
    assert painted_numbers(episode.video(CAMERA).frames_at_indices([3]).data) == [3]


def test_a_large_file_bears_a_chmod_but_not_a_touch(root, monkeypatch):
    monkeypatch.setattr(local, "_SAMPLE_BYTES", 8)
    dataset = read(root)
    (root / LATE_VIDEO).chmod(0o400)
    assert painted_numbers(dataset[40]["cam"]) == code(2, 7)
    os.utime(root / LATE_VIDEO, (1, 1))
    with changed():
        dataset[40]


def rewrite_in_disguise(path):
    """Other bytes, in the same inode, with the same size and modification time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_rewrite_that_keeps_the_size_and_the_time(root, tmp_path):
    dataset, video = read(root), ff.Video(root / LATE_VIDEO)
    episode = ff.Episode(make_recording(tmp_path / "a.mcap"))
    rewrite_in_disguise(root / LATE_VIDEO)
    rewrite_in_disguise(tmp_path / "a.mcap")
    for reading in (
        lambda: dataset[40],
        lambda: pickle.loads(pickle.dumps(dataset))[40],
        lambda: video.frames_at_indices([3]),
        lambda: [*episode.frames()],
    ):
        with changed():
            reading()


def test_a_pickled_dataset_takes_a_copy_of_its_folder(root, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "SAMPLED_FILES", 1)
    dataset = read(root)
    pickled = pickle.dumps(dataset)
    swap(root, shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile))
    assert len(checked(pickle.loads(pickled).to_dataloader(10))) == 5
    write_video(root / LATE_VIDEO, range(600, 617), gop=1)
    with changed():
        pickle.loads(pickled)[40]
    with changed():  # Here it was replaced, whatever another machine may hold.
        pickle.loads(pickle.dumps(dataset))[3]


@pytest.mark.parametrize("service", ["http", "gs"])
def test_a_remote_file_removed_after_it_was_opened(large, tmp_path, serve, monkeypatch, service):  # noqa: F811
    monkeypatch.setattr("framefeed.storage.remote.HEAD_BYTES", 16)
    served = serve(service, shutil.copytree(large, tmp_path / "large"))
    dataset = ff.LeRobotDataset(served.url(), storage_options=served.options, array_type="numpy")
    dataset[0]
    (served.folder / "videos/cam/chunk-000/file-000.mp4").unlink()
    with changed():
        dataset[30]


@pytest.mark.parametrize("service", ["http", "gs"])
@pytest.mark.parametrize("is_dated", [True, False])
def test_a_remote_file_replaced_while_unread(root, other, serve, monkeypatch, service, is_dated):  # noqa: F811
    served, later = serve(service, root), formatdate(time.time() + 60, usegmt=True)
    if not is_dated:
        monkeypatch.setattr(object_server, "DATE", later)
    dataset = ff.LeRobotDataset(
        served.url(), storage_options=served.options, array_type="numpy", return_uint8=True
    )
    assert painted_numbers(dataset[3]["cam"]) == 3
    monkeypatch.setattr(object_server, "DATE", later)
    REPLACEMENTS["one video moved" if is_dated else "swapped"](served.folder, other)
    with changed():
        dataset[40]
