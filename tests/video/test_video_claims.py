"""Containers whose keyframe flags and display times disagree with their bitstream."""

# ruff: noqa: F811

import pickle
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

import framefeed as ff
from framefeed.video.verifier import HEAD_BYTES
from released.test_first_release import ON_RELEASED, released  # noqa: F401
from support.datasets import code, make_dataset
from support.loading import checked, halve, read, run_script
from support.media import painted_numbers, write_video
from support.remote import isolated, serve  # noqa: F401
from support.streams import assert_exact, encode, flagged, in_decode_order, mux, with_sets_once

FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
FLAGS = {
    "all": lambda number, is_key: True,
    "none": lambda number, is_key: False,
    "one too many": lambda number, is_key: is_key or number == 13,
    "not the first": lambda number, is_key: is_key and number,
}
SHAPES = {
    "h264": {"b_frames": 3, "open_gop": True},
    "hevc": {"b_frames": 3, "open_gop": True},
    "mpeg4": {"b_frames": 2},
}


def numbers(video, indices):
    return painted_numbers(video.frames_at_indices(indices).data)


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize(
    "name",
    [
        *(f"{codec}.mp4" for codec in ("h264", "hevc", "av1", "vp9", "mpeg4")),
        *("hevc.mkv", "vp8.webm", "h264.avi", "ffv1.avi"),
    ],
)
def test_keyframe_flags(tmp_path, name, flags):
    codec = name.partition(".")[0]
    packets = encode(codec, **SHAPES.get(codec, {}))
    video = assert_exact(mux(tmp_path / name, codec, flagged(packets, FLAGS[flags])))
    assert video.keyframes.tolist() == sorted(packet.pts for packet in packets if packet.is_key)


@pytest.mark.parametrize("first", [0, 8])
@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4", "mpeg4.mp4", "hevc.mkv", "h264.ts", "h264.f.mp4"])
def test_b_frames_that_claim_to_show_in_decode_order(tmp_path, name, first):
    codec = name.partition(".")[0]
    packets = in_decode_order(encode(codec, b_frames=2), first - (codec == "mpeg4" and first > 0))
    video = assert_exact(mux(tmp_path / name, codec, packets, FRAGMENTED if ".f." in name else None))
    assert numbers(video, range(24)) == list(range(24))
    assert np.allclose(np.diff(video.timestamps_ns), 1e9 / 30, atol=1e6)


@pytest.mark.parametrize("times", [{10: 11, 11: 10}, {7: 8, 8: 7}, {11: 10}, {5: 900}])
@pytest.mark.parametrize("name", ["h264.mp4", "av1.mp4", "vp9.webm", "mjpeg.mp4"])
def test_times_that_are_swapped_repeated_or_wild(tmp_path, name, times):
    codec = name.partition(".")[0]
    packets = [replace(p, pts=times.get(p.pts, p.pts), dts=p.dts - 1) for p in encode(codec)]
    path = mux(tmp_path / name, codec, packets, {"use_editlist": "0"})
    assert numbers(assert_exact(path), range(24)) == list(range(24))


def test_the_picture_after_a_keyframe_claims_to_show_one_later(tmp_path):
    packets = encode("h264", b_frames=2, more="b-bias=-100:b-adapt=1")
    assert [packet.pts for packet in packets[8:11]] == [8, 9, 10]
    packets = [replace(p, pts={9: 10, 10: 9}.get(p.pts, p.pts), dts=p.dts - 1) for p in packets]
    assert_exact(mux(tmp_path / "a.mp4", "h264", packets, {"use_editlist": "0"}))


def test_looking_ahead_takes_only_the_head_of_the_next_keyframe(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (8, 64, 96, 3), np.uint8)
    video = ff.Video(
        write_video(tmp_path / "a.mp4", noise, gop=2, options={"x264-params": "keyint=2:scenecut=0"})
    )
    sizes, before = video._stream.index.sizes, video.counters.bytes_read
    video.frames_at_indices([1])
    assert video.counters.bytes_read - before == sizes[:2].sum() + HEAD_BYTES < sizes[:3].sum()


def joined_with_sets_once(path, codec, **second):
    parts = encode(codec), encode(codec, first=24, **second)
    return mux(path, codec, [packet for part in parts for packet in with_sets_once(codec, part)])


@pytest.mark.parametrize("second", [{"size": (96, 128)}, {"more": "crf=12:cbqpoffs=8"}], ids=["size", "pps"])
@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4", "hevc.mkv", "h264.h264"])
def test_parameter_sets_that_a_join_sends_once(tmp_path, name, second):
    assert_exact(joined_with_sets_once(tmp_path / name, name[:4], **second))


@pytest.mark.parametrize(("codec", "clue"), [("hevc", "the first packet"), ("h264", "a failed decode")])
def test_long_files_are_searched_for_such_sets_only_on_a_clue(tmp_path, monkeypatch, codec, clue):
    monkeypatch.setattr("framefeed.video.stream.FEW_KEYFRAMES", 0)
    if clue == "a failed decode":
        monkeypatch.setattr("framefeed.video.containers.sets_sent", lambda config, data: [])
    video = ff.Video(joined_with_sets_once(tmp_path / "a.mp4", codec, size=(96, 128)))
    assert numbers(video, [44]) == [44]
    sound = ff.Video(write_video(tmp_path / "b.mp4", 48, codec, gop=8))
    before = sound.counters.read_requests
    assert numbers(sound, [40]) == [40] and sound.counters.read_requests == before + 1


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1", "vp9"])
def test_a_sound_file_is_never_read_through(tmp_path, codec):
    video = ff.Video(write_video(tmp_path / "a.mp4", 264, codec, gop=4, b_frames=2))
    before = video.counters.read_requests
    assert numbers(video, [263, 7, 130]) == [263, 7, 130]
    assert video.counters.read_requests <= before + 3 and not video._stream.index.is_verified


def with_a_packet_that_shows_nothing(packets, at, size=300):
    """It has only filler, and takes its time from between two frames'."""
    doubled = [replace(packet, pts=2 * packet.pts, dts=2 * packet.dts) for packet in packets]
    filler = b"\0\0\0\1\x0c" + b"\xff" * size + b"\x80"
    empty = replace(doubled[at], data=filler, pts=2 * at - 1, dts=2 * at - 1, is_key=False)
    return [*doubled[:at], empty, *doubled[at:]]


def test_a_packet_that_shows_nothing_takes_no_number_once_a_read_has_met_it(tmp_path):
    video = ff.Video(mux(tmp_path / "a.mp4", "h264", with_a_packet_that_shows_nothing(encode("h264"), 3)))
    assert numbers(video, [5, -1, 3]) == [5, 23, 3] and len(video) == 24
    assert numbers(pickle.loads(pickle.dumps(video)), [20]) == [20]


def test_a_tiny_one_is_found_on_opening(tmp_path):
    video = ff.Video(mux(tmp_path / "a.mp4", "h264", with_a_packet_that_shows_nothing(encode("h264"), 3, 9)))
    assert len(video) == 24 and numbers(video, [20]) == [20]


def faulty_dataset(root, fault):
    """One video, of which the first GOP is sound."""
    make_dataset(root, lengths=(12, 12), fps=15 if fault == "empty packet" else 30)
    (path,) = root.glob("videos/*/*/*.mp4")
    b_frames = 2 * (fault == "order")
    packets = [
        replace(packet, pts=packet.pts - first + 12 * episode, dts=packet.dts - first + 12 * episode)
        for episode, first in enumerate([code(0, 0), code(1, 0)])
        for packet in encode("hevc" if fault == "flags" else "h264", 12, first=first, b_frames=b_frames)
    ]
    if fault == "flags":
        mux(path, "hevc", flagged(packets, lambda number, is_key: is_key or number > 8))
    elif fault == "order":
        mux(path, "h264", in_decode_order(packets, 8))
    else:
        mux(path, "h264", with_a_packet_that_shows_nothing(packets, 14))
    return root


@pytest.mark.parametrize("fault", ["flags", "order", "empty packet"])
@pytest.mark.parametrize(
    ("options", "shuffle"),
    [({}, True), ({"image_transforms": halve}, True), ({"cache": "9MB"}, False), ({}, "blocks")],
    ids=["plain", "staged", "cached", "blocks"],
)
def test_loaders(tmp_path, anywhere, fault, options, shuffle):
    loader = read(faulty_dataset(tmp_path, fault), **options).to_dataloader(5, shuffle=shuffle)
    for _ in range(2):
        assert sorted(chain.from_iterable(checked(loader))) == list(range(24))


@pytest.mark.parametrize("fault", ["flags", "order"])
def test_items_and_check(tmp_path, fault):
    dataset = read(faulty_dataset(tmp_path / "a", fault))
    assert painted_numbers(dataset[17]["cam"]) == code(1, 5)
    report = ff.check(faulty_dataset(tmp_path / "b", fault), decode=True)
    assert report.safe_episodes == [0, 1]


FILL = """
dataset = ff.LeRobotDataset(root, cache_dir=root + "-cache", array_type="numpy", return_uint8=True)
frames = []
for row in range(24):
    try:
        frames.append(painted_numbers(dataset[row]["cam"]))
    except ff.FramefeedError:
        frames.append(None)
print(frames)
"""


@pytest.mark.parametrize("fault", ["flags", "order"])
def test_wrong_frames_that_the_release_cached_are_not_used(released, tmp_path, fault):
    root, script = faulty_dataset(tmp_path / "a", fault), "from support.media import painted_numbers" + FILL
    right = f"{[code(*divmod(row, 12)) for row in range(24)]}\n"
    assert run_script(ON_RELEASED + script, root, released) != right
    for _ in range(2):
        dataset = read(root, cache_dir=f"{root}-cache")
        assert f"{[painted_numbers(dataset[row]['cam']) for row in range(24)]}\n" == right
    assert dataset.counters.cache_hits


def test_remote_files_and_what_the_release_kept_of_them(released, serve, tmp_path):
    (folder := tmp_path / "files").mkdir()
    mux(folder / "flags.mkv", "hevc", flagged(encode("hevc"), FLAGS["all"]))
    mux(folder / "order.mp4", "h264", in_decode_order(encode("h264", b_frames=2)))
    mux(folder / "empty.mkv", "h264", with_a_packet_that_shows_nothing(encode("h264"), 3, 9))
    mux(folder / "sound.mp4", "h264", encode("h264", b_frames=2))
    served, names = serve("http", folder), ["flags.mkv", "order.mp4", "empty.mkv", "sound.mp4"]
    script = f"""
import pickle
for url in {[served.url(name) for name in names]}:
    groups = ff.gop_groups([(url, [10])])
    open(root + url.partition("?")[0].rpartition("/")[2], "wb").write(pickle.dumps(groups))
"""
    run_script(ON_RELEASED + script, tmp_path / "group of ", released)
    assert len(list((tmp_path / "cache/indexes/v1").iterdir())) == 4
    assert ff.Video(served.url("sound.mp4")).counters.read_requests == 1
    for name in names:
        assert numbers(ff.Video(served.url(name)), [10]) == [10]
        again = ff.Video(served.url(name))
        assert again.counters.read_requests == 1 and len(again) == 24
        assert again.keyframes.tolist() == [0, 8, 16] and numbers(again, range(24)) == list(range(24))

    def decoded(name):
        return ff.Decoder().decode_groups(pickle.loads((tmp_path / f"group of {name}").read_bytes()))

    assert painted_numbers(decoded("sound.mp4")[0].data) == [10]
    for name in names[:2]:
        with pytest.raises(ValueError, match="Fetch the group again"):
            decoded(name)
