"""Mixtures of recordings, clips and depth, and of many kinds of stream."""

import numpy as np
import pytest

import framefeed as ff
from framefeed.codecs.stream import CodecConfig
from framefeed.engine.decode import CodecPool
from framefeed.errors import BadValueError
from support.datasets import code, make_dataset
from support.loading import read
from support.media import painted_numbers, write_video
from support.mixtures import items_of
from support.recordings import (
    CAMERA,
    GRIPPER,
    INSTRUCTION,
    JOINTS,
    Message,
    by_time,
    make_bag,
    tick_ns,
    write_recording,
)

FILE = f"""
return_uint8 = true
array_type = "numpy"
cache = "70MiB"

[[source]]
lerobot = "./set"
delta_steps = {{cam = [0, 1]}}

[[source]]
recordings = "bag*"
fps = 15
cameras = {{cam = "{CAMERA}"}}
features = {{action = ["{JOINTS}.position", {{latest = "{GRIPPER}.data"}}]}}
task = {{latest = "{INSTRUCTION}.data"}}
delta_steps = {{cam = [0, 1]}}

[[source]]
clips = "videos"
clip_len = 2
stride = 3
rename = {{video = "cam"}}
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    make_dataset(folder / "set", lengths=(8,))
    make_bag(folder / "bag")
    write_video(folder / "videos/a.mp4", range(500, 512), gop=6)
    (folder / "mix.toml").write_text(FILE)
    return folder / "mix.toml"


def test_a_dataset_a_recording_and_clips_in_one_batch(file, anywhere):
    mixture = ff.Mixture.from_file(file)
    items = [item for batch in mixture.to_dataloader(16, True) for item in items_of(batch)]
    assert np.bincount([item["dataset_index"] for item in items]).tolist() == [8, len(mixture.datasets[1]), 9]
    for item in items:
        numbers, real = painted_numbers(item["cam"]), item["action_mask"].sum()
        if item["dataset_index"] == 0:
            assert numbers == [code(0, item["index"]), code(0, min(7, item["index"] + 1))] and real == 3
        elif item["dataset_index"] == 1:
            own = mixture.datasets[1][item["index"]]
            assert numbers == painted_numbers(own["cam"]) and item["task"] == own["task"] != ""
            assert item["action"].tolist() == own["action"].tolist() and real == 4
        else:
            assert numbers == (500 + item["frame_indices"]).tolist() and not item["cam_is_pad"].any()
            assert (item["task"], real, item["index_mask"], item["video_index_mask"]) == ("", 0, False, True)
    assert mixture.meta.stats["action"]["mean"].shape == (4,) and mixture.meta.shapes["cam"] == (3, 64, 96)


def test_clips_alone_stay_bare_and_keep_their_windows(file):
    clips = ff.ClipDataset(file.parent / "videos", 2, array_type="numpy")
    added = {"dataset_index", "video_is_present", "frame_indices_mask"}
    assert ff.Mixture([clips, clips])[0].keys() - added == clips[0].keys()
    with pytest.raises(BadValueError, match="gives clips, which are never padded"):
        ff.Mixture([clips], delta_steps={"video": [0, 9]})


def test_depth_is_mixed_in_one_unit_and_never_with_colour(painted, tmp_path, anywhere):
    depth = np.arange(64 * 96, dtype="<u2").reshape(64, 96)
    fields = {"height": 64, "width": 96, "encoding": "16UC1", "step": 192, "data": depth.tobytes()}
    messages = [Message("/depth", "foxglove_msgs/RawImage", "cdr", tick_ns(n), fields) for n in range(4)]
    path = write_recording(tmp_path / "a.mcap", by_time(messages))

    def recording(**options):
        return ff.RecordingDataset(path, 30, {"depth": "/depth"}, array_type="numpy", **options)

    mixture = ff.Mixture([recording(), read(painted).select([0])], return_uint8=True, augment=ff.Augment(0.5))
    (batch,) = mixture.to_dataloader(5)
    assert batch["depth"].dtype == np.float32 and mixture.meta.depth_keys == ["depth"]
    assert np.array_equal(batch["depth"][:, 0], [depth] * 4 + [0 * depth])
    assert batch["cam"].any((1, 2, 3)).tolist() == [False] * 4 + [True]
    with pytest.raises(BadValueError, match=r"'depth' differs in its unit: mm in source 0 .*; m in source 1"):
        ff.Mixture([recording(), recording(depth_output_unit="m")])
    with pytest.raises(BadValueError, match=r"differs in kind: a depth camera in .*; a colour camera in"):
        ff.Mixture([recording(), read(painted)], rename={"cam": "depth"})


def test_idle_decoders_of_many_kinds_are_kept_within_a_bound():
    def kept(side):
        pool, configs = (
            CodecPool(1),
            [CodecConfig("h264", b"", side, side + 2 * n) for n in range(20)],
        )
        codecs = [pool.take(config) for config in configs]
        for codec in codecs:
            pool.give_back(codec)
        return sum(pool.take(config) is codec for config, codec in zip(configs, codecs))

    assert (kept(480), kept(2000)) == (20, 6)
