"""Scans that are kept between runs change speed only."""

# ruff: noqa: F811

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import framefeed as ff
from framefeed.formats.ros import container, messages, scan_cache
from framefeed.storage import local
from support.media import painted_numbers
from support.pictures import SLICED, unit_messages
from support.recordings import (
    CAMERA,
    GRIPPER,
    INSTRUCTION,
    JOINTS,
    by_time,
    encode,
    joint_messages,
    make_bag,
    make_recording,
    numbers,
    painted_packets,
    video_messages,
    write_recording,
)
from support.remote import isolated, serve  # noqa: F401

STATE = {"state": f"{JOINTS}.position"}


def load(paths, fps=30, **options):
    return ff.RecordingDataset(paths, fps, **{"features": STATE, "array_type": "numpy"} | options)


def outcome(paths, **options):
    """All that a user can see, and the bytes that opening read."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = load(paths, return_uint8=True, **options)
        read, said = dataset.counters.bytes_read, [str(each.message) for each in caught]
        items = [{key: np.asarray(each).tobytes() for key, each in item.items()} for item in dataset[:]]
    return (items, dataset.features, dataset.gaps, dataset.spans, dataset.tasks, said), read


def records(tmp_path):
    return sorted((tmp_path / "cache/indexes/recordings-v1").iterdir())


def lossy():
    lost = [m for n, m in enumerate(video_messages(painted_packets())) if n >= 3 and n != 30]
    return by_time(lost, joint_messages(60))


CASES = {
    "lost messages": lossy,
    "a jump in time": lambda: by_time(
        [m for n, m in enumerate(video_messages(painted_packets(60, "vp9"), "vp9")) if n != 30],
        joint_messages(60),
    ),
    "one unit a message": lambda: by_time(
        unit_messages("hevc", encode(24, "hevc", options=SLICED["hevc"])), joint_messages(24)
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_second_opening_gives_the_same_items_gaps_and_warnings(tmp_path, monkeypatch, case, is_cut):
    path = write_recording(tmp_path / "a.mcap", CASES[case](), chunk_size=1024)
    if is_cut:
        os.truncate(path, path.stat().st_size * 2 // 3)
    fresh, read = outcome(path)
    monkeypatch.setattr("framefeed.formats.ros.mcap.file.scanned_index", None)
    monkeypatch.setattr("framefeed.formats.ros.mcap.file.Summary", None)
    monkeypatch.setattr("framefeed.formats.ros.gops.packet_headers", None)
    again, read_again = outcome(path)
    assert again == fresh and read_again < read
    assert fresh[-1] or (case, is_cut) == ("one unit a message", False)


def test_bags_open_again_with_no_chunk_read(tmp_path):
    bags = [make_bag(tmp_path / f"bag{n}") for n in range(3)]
    before = sorted(tmp_path.glob("bag*/**/*"))
    features = {"action": [f"{JOINTS}.position", ff.Latest(f"{GRIPPER}.data")]}
    options = {"features": features, "task": ff.Latest(f"{INSTRUCTION}.data"), "cameras": []}
    fresh, _ = outcome(bags, **options)
    stored = [(path, path.stat().st_ino) for path in records(tmp_path)]
    descriptions = sum(path.stat().st_size for path in tmp_path.glob("*/metadata.yaml"))
    assert outcome(bags, **options) == (fresh, descriptions + 9 * 16)
    assert stored == [(path, path.stat().st_ino) for path in records(tmp_path)]
    assert sorted(tmp_path.glob("bag*/**/*")) == before


def test_other_arguments_never_get_an_earlier_result(tmp_path, monkeypatch):
    joints = [m._replace(stamp_ns=m.time_ns + 10**8) for m in joint_messages(60)]
    path = write_recording(
        tmp_path / "a.mcap", by_time(video_messages(painted_packets()), joints[:20] + joints[22:])
    )
    seen = []
    for number, options in enumerate(
        [
            {},
            {"fps": 10},
            {"clock": "capture"},
            {"tolerance_s": 0.1},
            {"cameras": []},
            {"features": {"state": f"{JOINTS}.velocity"}},
            {"features": {"state": ff.Latest(f"{JOINTS}.position")}},
        ]
    ):
        seen.append(outcome(path, **options)[0])
        with monkeypatch.context() as patch:
            patch.setenv("FRAMEFEED_CACHE_HOME", str(tmp_path / f"empty{number}"))
            assert outcome(path, **options)[0] == seen[-1] not in seen[:-1]


def test_joints_follow_whichever_recording_comes_first(tmp_path):
    joints = joint_messages(3)
    turned = [m._replace(fields={key: each[::-1] for key, each in m.fields.items()}) for m in joints]
    paths = [write_recording(tmp_path / f"{n}.mcap", each) for n, each in enumerate([joints, turned])]
    for step in (1, -1, 1, -1):
        dataset = load(paths[::step])
        assert dataset[0]["state"].tolist() == dataset[3]["state"].tolist() == [0, 0.25, 0.5][::step]
        assert dataset.features["state"]["names"] == ["base", "elbow", "wrist"][::step]


@pytest.mark.parametrize("has_coarse_times", [False, True])
def test_a_file_that_is_rewritten_in_place_is_scanned_again(tmp_path, monkeypatch, has_coarse_times):
    if has_coarse_times:
        monkeypatch.setattr(local.Version, "of", lambda s: local.Version(s.st_size, 0, s.st_ino, 0))
    for value in (1.0, 2.0):
        joints = [m._replace(fields=m.fields | {"position": [value] * 3}) for m in joint_messages(3)]
        path = write_recording(tmp_path / "a.mcap", joints, compression="none")
        os.utime(path, ns=(0, 0))
        assert load(path)[0]["state"].tolist() == [value] * 3


def test_a_failure_that_passes_is_not_kept(tmp_path, monkeypatch):
    path = make_recording(tmp_path / "a.mcap")
    with monkeypatch.context() as patch, pytest.raises(ff.FramefeedError, match="cannot be used"):
        patch.setattr(container, "decoder_for", messages.decoder_for.__wrapped__)
        patch.setattr(messages, "_protobuf", None)
        load(path, features=None)
    assert len(load(path, features=None)) == 60


def test_a_bag_that_grows_is_scanned_again(tmp_path):
    bag = make_bag(tmp_path / "bag")
    (bag / "metadata.yaml").unlink()
    last = (bag / "bag_2.mcap").rename(tmp_path / "last")
    assert len(load(bag)) == 41
    last.rename(bag / "bag_2.mcap")
    assert len(load(bag)) == 60


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-9] + b"\1" + data[-8:], bytes.swapcase],
)
def test_a_torn_record_is_made_again(tmp_path, damage):
    bag = make_bag(tmp_path / "bag")
    fresh, read = outcome(bag)
    for path in records(tmp_path):
        data = path.read_bytes()
        path.write_bytes(damage(data) if damage(data) != data else b"x")
    assert outcome(bag) == (fresh, read)
    assert outcome(bag)[1] < read


def test_a_folder_that_cannot_be_written_or_lies_in_the_bag_keeps_nothing(tmp_path, monkeypatch):
    bag = make_bag(tmp_path / "bag")
    for home in (bag / "cache", tmp_path / "a file/cache"):
        (tmp_path / "a file").touch()
        monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(home))
        assert outcome(bag) == outcome(bag) and not home.exists()


def test_the_records_that_were_used_longest_ago_go_first(tmp_path):
    old, new = (make_recording(tmp_path / name) for name in ("old.mcap", "new.mcap"))
    _, read = outcome(old)
    outcome(new)
    for path in records(tmp_path):
        os.utime(path, (0, 0))
    _, read_again = outcome(new)
    scan_cache.FORMAT.prune(sum(path.stat().st_size for path in records(tmp_path)) // 2)
    assert (outcome(new)[1], outcome(old)[1]) == (read_again, read)


def test_processes_that_open_at_once_agree(tmp_path):
    bags = [make_bag(tmp_path / f"bag{n}") for n in range(12)]
    script = f"""
import sys, framefeed as ff
print(flush=True)
sys.stdin.read()
for _ in range(2):
    dataset = ff.RecordingDataset(sys.argv[1:], 30, [], {STATE}, array_type="numpy")
    print(sum(int(item["state"][0]) for item in dataset[:]))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-c", script, *bags], **pipes) for _ in range(2)]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.close()
    for run in runs:
        with run:
            assert run.stdout.read().split() == [b"%d" % (12 * sum(range(60)))] * 2
    assert {path.suffix for path in records(tmp_path)} == {".index"}


def test_an_episode_scans_a_file_with_no_indexes_once(tmp_path):
    path = make_recording(tmp_path / "a.mcap", use_chunking=False)
    assert ff.Episode(path).counters.bytes_read > 0.9 * path.stat().st_size
    episode = ff.Episode(path)
    assert (len(episode.timestamps(JOINTS)), episode.counters.bytes_read) == (60, 16)
    assert numbers(episode.frames(fps=None)) == list(range(60))


def test_topics_that_were_not_kept_are_read_from_the_indexes(tmp_path):
    path = make_recording(tmp_path / "a.mcap")
    load(path, cameras=[])
    assert numbers(ff.Episode(path).frames(fps=None)) == list(range(60))


def test_a_remote_recording_opens_again_with_one_request_until_it_is_replaced(tmp_path, serve):
    write_recording(tmp_path / "runs/a.mcap", joint_messages(2000), compression="none")
    served = serve("s3", tmp_path / "runs")

    def opened():
        dataset = load(served.url("a.mcap"), storage_options=served.options)
        return len(dataset), dataset.counters.read_requests

    assert opened()[1] > 50
    assert opened() == (2000, 1)
    make_recording(served.folder / "a.mcap")
    dataset = load(served.url("a.mcap"), storage_options=served.options)
    assert [painted_numbers(item[CAMERA]) for item in dataset[:]] == list(range(60))
