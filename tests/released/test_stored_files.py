"""What a release stored still opens and still hits, and this code stores the same bytes.

A hit is shown by counters or by requests, beside the same use with nothing stored.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from support import stored_probes as use
from support.datasets import edit_column, edit_json, make_dataset
from support.media import painted_numbers, write_video
from support.probes import DEPTH, digest
from support.recordings import (
    GRIPPER,
    Message,
    by_time,
    joint_messages,
    make_recording,
    on_change,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)
from support.remote import isolated, serve  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(params=["first_release", "latest_release"])
def release(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """`home(name)` makes a folder of that name the cache folder, and gives its path."""

    def switch(name):
        monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(tmp_path / name))
        return tmp_path / name

    return switch


def files_in(folder, pattern="*"):
    found = {str(p.relative_to(folder)): digest(p.read_bytes()) for p in folder.rglob(pattern) if p.is_file()}
    assert found, f"Nothing was stored in {folder}."
    return found


@pytest.mark.parametrize("name", ["a.mp4", "deeper/b.mkv", "z.ts"])
def test_a_gop_bundle_has_the_same_bytes(latest_release, sources, name):
    path, frames = sources / "clips" / name, [13, 2, 3, 13]
    assert use.gop_groups(path, frames) == latest_release(use.gop_groups, path, frames)


def test_a_gop_bundle_decodes_on_either_side(release, sources):
    path, frames = sources / "clips/a.mp4", [13, 2, 3, 13]
    assert painted_numbers(use.decode_groups(release(use.gop_groups, path, frames))) == frames
    assert painted_numbers(release(use.decode_groups, use.gop_groups(path, frames))) == frames


def _resumes(release, root, options, version):
    state, rest = release(use.save_state, root, options, 2)
    assert json.loads(state)["version"] == version and rest
    assert use.save_state(root, options, 2) == (state, rest)
    loader = ff.LeRobotDataset(root, array_type="numpy", cameras=[]).to_dataloader(4, **options)
    loader.load_state_dict(json.loads(state))
    assert [batch["index"].tolist() for batch in loader] == rest


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True, "seed": 3, "rank": 1, "world_size": 2}, {"shuffle": "blocks", "block_size": 4}],
)
def test_a_version_1_state_is_the_same_and_resumes(release, sources, options):
    _resumes(release, sources / "v3.0", options, 1)


@pytest.mark.parametrize(
    "options", [{"weights": np.arange(50) % 3}, {"sampler": list(range(49, 0, -1)), "shard_sampler": True}]
)
def test_a_version_2_state_is_the_same_and_resumes(latest_release, sources, options):
    _resumes(latest_release, sources / "v3.0", options, 2)


@pytest.mark.parametrize(
    ("source", "view"),
    [("v3.0", view) for view in use.VIEWS]
    + [(source, "resized") for source in ("v2.1", "images", "renamed", "mix.toml")]
    + [(source, view) for source in ("recordings", "clips", "nested") for view in ("full size", "augmented")],
)
def test_a_frame_cache_on_disk_hits_on_either_side(latest_release, sources, tmp_path, source, view):
    def arguments(name):
        return sources, source, view, {"cache_dir": tmp_path / name, "cache": "16MiB"}

    cold = use.read_source(*arguments("ours"))
    latest_release(use.read_source, *arguments("theirs"))
    assert (
        cold["packets_decoded"] and files_in(tmp_path / "ours").keys() == files_in(tmp_path / "theirs").keys()
    )
    for warm in (use.read_source(*arguments("theirs")), latest_release(use.read_source, *arguments("ours"))):
        # Opening a recording decodes its first picture.
        assert (warm["packets_decoded"], warm["content"]) == (source == "recordings", cold["content"])


@pytest.mark.parametrize("is_declared", [True, False])
def test_cached_depth_hits_if_its_bits_are_declared(latest_release, sources, tmp_path, is_declared):
    """Where they are not, the release may have cached 16-bit values as 12-bit codes."""
    root = shutil.copytree(sources / "depth", tmp_path / "depth")
    declared = {"video.pix_fmt": "gray12le"} if is_declared else {}
    edit_json(root / "meta/info.json", lambda info: info["features"][DEPTH]["info"].update(declared))

    def arguments(name):
        return tmp_path, "depth", "resized", {"cache_dir": tmp_path / name, "cache": "16MiB"}

    cold = use.read_source(*arguments("ours"))
    latest_release(use.read_source, *arguments("theirs"))
    for warm in (use.read_source(*arguments("theirs")), latest_release(use.read_source, *arguments("ours"))):
        assert (warm["packets_decoded"] == 0, warm["content"]) == (is_declared, cold["content"])


@pytest.mark.parametrize("source", ["v3.0", "images"])
def test_the_notes_of_a_frame_cache_find_a_copy_of_its_dataset(latest_release, sources, tmp_path, source):
    options = {"cache_dir": tmp_path / "frames", "cache": "16MiB"}
    first = shutil.copytree(sources / source, tmp_path / "first")
    cold = latest_release(use.read_dataset, first, options)
    copy = shutil.copytree(first, tmp_path / "copy")
    shutil.rmtree(first)
    warm = use.read_dataset(copy, options)
    assert cold["packets_decoded"] and (warm["packets_decoded"], warm["content"]) == (0, cold["content"])


@pytest.fixture
def holder(latest_release):
    yield latest_release
    latest_release(use.let_go)


def test_a_frame_cache_in_the_memory_of_a_running_release_hits(holder, sources):
    cold = holder(use.read_and_hold, sources / "v3.0", {"cache": "9MiB"})
    warm = use.read_dataset(sources / "v3.0", {"cache": "9MiB"})
    assert cold["packets_decoded"] and (warm["packets_decoded"], warm["content"]) == (0, cold["content"])


def test_shared_rows_and_indexes_do_not_disturb_a_running_release(holder, tmp_path):
    """Their records name classes by module, so each version has its own, and neither can trip on the other's.

    Only a dataset of 4 MiB or more has such records, so this one has very wide actions.
    """
    root, width = make_dataset(tmp_path / "first", lengths=(4, 4)), 50_000
    edit_column(
        root / "data/chunk-000/file-000.parquet", "action", lambda rows: [r[:1] * width for r in rows]
    )
    edit_json(root / "meta/info.json", lambda info: info["features"]["action"].update(shape=[width]))
    theirs = holder(use.read_and_hold, root)
    try:
        ours = use.read_and_hold(root)
        our_next, their_next = use.read_dataset(root), holder(use.read_dataset, root)
    finally:
        use.let_go()
    assert theirs["content"] == ours["content"] == our_next["content"] == their_next["content"]
    for first, later in ((ours, our_next), (theirs, their_next)):
        assert later["read_requests"] < first["read_requests"]


def _hits_and_is_the_same(release, home, probe, places, cost="bytes_read", replaced=0):
    """`places` are two copies of one input, since a process also remembers what it has opened.

    So many stored files are `replaced` by a later version, because the results in them may be wrong.
    """
    ours, cold = home("ours"), probe(places[0])
    theirs, _ = home("theirs"), release(probe, places[0])
    new, old = files_in(ours).items(), files_in(theirs).items()
    assert len(new - old) == len(old - new) == replaced
    release(probe, places[1])
    warm = probe(places[1])
    assert warm["content"] == cold["content"] and warm[cost] < cold[cost]
    return warm


def _copies(path, folder):
    copy = shutil.copytree if path.is_dir() else shutil.copy
    for name in "ab":
        (folder / name).mkdir(parents=True, exist_ok=True)
    return [Path(copy(path, folder / name / path.name)) for name in "ab"]


@pytest.fixture
def long_videos(tmp_path, serve):  # noqa: F811
    """Their indexes lie beyond what a first request brings."""

    def served(name):
        noise = np.random.default_rng(0).integers(0, 256, (24, 128, 192, 3), np.uint8)
        video = write_video(tmp_path / name, noise, size=(128, 192), options={"qp": "1"})
        _copies(video, tmp_path / "videos")
        served = serve("http", tmp_path / "videos")
        return [served.url(f"{copy}/{name}") for copy in "ab"]

    return served


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_a_remote_videos_index(latest_release, home, long_videos, name):
    _hits_and_is_the_same(latest_release, home, use.open_video, long_videos(name))


def test_a_version_1_index_of_a_remote_video_hits(first_release, home, long_videos):
    unknown, known = long_videos("v.mp4")
    folder = home("first")
    first_release(use.open_video, known)
    assert all(name.startswith("indexes/v1/") for name in files_in(folder))
    cold, warm = use.open_video(unknown), use.open_video(known)
    assert warm["content"] == cold["content"] and warm["bytes_read"] < cold["bytes_read"]


def test_the_index_of_a_large_local_video(latest_release, home, tmp_path):
    with write_video(tmp_path / "v.ts", 24).open("ab") as file:
        file.write((b"\x47\x1f\xff\x10" + bytes(184)) * 90_000)  # Null packets, to reach 16 MiB.
    _hits_and_is_the_same(latest_release, home, use.open_video, _copies(tmp_path / "v.ts", tmp_path))


def test_the_scans_of_a_bag(latest_release, home, sources, tmp_path):
    _hits_and_is_the_same(
        latest_release, home, use.open_recording, _copies(sources / "bag", tmp_path), replaced=1
    )


def test_the_scans_of_a_remote_recording(latest_release, home, tmp_path, serve):  # noqa: F811
    """It is longer than what a first request brings."""
    topics = video_messages(painted_packets(60) * 20), joint_messages(1200), on_change(GRIPPER, {0: 1.0})
    _copies(write_recording(tmp_path / "r.mcap", by_time(*topics), compression="none"), tmp_path / "both")
    served = serve("http", tmp_path / "both")
    _hits_and_is_the_same(
        latest_release, home, use.open_recording, [served.url(f"{n}/r.mcap") for n in "ab"], replaced=1
    )


@pytest.mark.filterwarnings("ignore:.*cut off")
def test_the_scan_of_a_recording_that_is_cut_off(latest_release, home, tmp_path):
    path = make_recording(tmp_path / "cut.mcap")
    os.truncate(path, path.stat().st_size * 2 // 3)
    _hits_and_is_the_same(latest_release, home, use.open_episode, _copies(path, tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ["sequence", "frames", "video", "hole"])
def test_a_stored_scan_brings_back_no_corrected_result(latest_release, home, tmp_path, case):
    values = [Message("/v", "V", "json", tick_ns(n), {"v": n}, sequence=n) for n in range(240)]
    if case == "sequence":
        del values[100:110]
    if case == "frames":
        values = [m._replace(fields=m.fields | {"frame_id": "ab"[m.sequence % 2]}) for m in values]
    video = video_messages(painted_packets(60, "vp9") * 4, "vp9") if case == "video" else []
    path = write_recording(tmp_path / "a.mcap", by_time(video[:17], video[18:], joint_messages(240), values))
    if case == "hole":
        data = path.read_bytes()
        path.write_bytes(data[:3000] + bytes(3000) + data[6000 : len(data) * 8 // 10])
    arguments = path, "/v.v", case == "sequence"
    home("ours")
    right = use.count_samples(*arguments)
    home("theirs")
    assert latest_release(use.count_samples, *arguments) != right == use.count_samples(*arguments)


def test_the_catalogue_of_a_folder_of_clips(latest_release, home, sources, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")  # One thread, so that records have one order.
    warm = _hits_and_is_the_same(latest_release, home, use.open_clips, _copies(sources / "clips", tmp_path))
    assert warm["bytes_read"] == 0


def test_the_byte_cache(release, home, long_videos):
    first, second = long_videos("v.mp4")
    ours, cold = home("ours"), use.read_video(first)
    theirs = home("theirs")
    release(use.read_video, first)
    assert files_in(theirs, "*.blocks") == files_in(ours, "*.blocks")
    release(use.read_video, second)
    warm = use.read_video(second)
    assert warm["content"] == cold["content"] and warm["bytes_read"] < cold["bytes_read"] / 4


def test_the_notes_on_the_hubs_files_and_links(latest_release, home, sources, serve):  # noqa: F811
    served = serve("hf", sources / "v3.0")

    def look_ups(read):
        served.hub.seen.clear()
        return read()["content"], [each.path for each in served.hub.resolves if each.path.endswith(".mp4")]

    theirs = home("theirs")
    content, cold = look_ups(lambda: latest_release(use.read_dataset, served.base))
    stored = files_in(theirs / "hub")
    assert len(cold) == 4 and look_ups(lambda: use.read_dataset(served.base)) == (content, [])
    assert files_in(theirs / "hub") == stored
    ours = home("ours")
    assert len(look_ups(lambda: use.read_dataset(served.base))[1]) == 4
    assert files_in(ours / "hub").keys() == stored.keys()
    assert look_ups(lambda: latest_release(use.read_dataset, served.base)) == (content, [])
