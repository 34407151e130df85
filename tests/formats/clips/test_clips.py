"""`ClipDataset`: which clips it has, and what it does with videos that are short, unlike or damaged."""

# ruff: noqa: F811

import os
import pickle
import shutil
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from framefeed.formats.clips.catalogue import VideoInfo
from support.media import oracle, painted_numbers, write_video
from support.object_server import Fault
from support.recordings import make_recording
from support.remote import SECRET, isolated, serve  # noqa: F401
from support.streams import encode, mux
from video.test_video_claims import with_a_packet_that_shows_nothing

NAMES = ("a.mp4", "b/c.MKV", "b/d/e.mov", "f.ts")
LENGTHS = (30, 17, 24, 12)
PLAIN = {"array_type": "numpy", "return_uint8": True}


def numbered(path, video, length, **options):
    """Frame n of video v shows 1000 v + n."""
    return write_video(
        path, range(1000 * video, 1000 * video + length), **{"gop": 8, "b_frames": 2} | options
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Do not change it."""
    root = tmp_path_factory.mktemp("clips")
    for video, (name, length) in enumerate(zip(NAMES, LENGTHS)):
        numbered(root / name, video, length)
    (root / ".cache").mkdir()
    for name in ("labels.csv", "._a.mp4", ".cache/a.mp4"):
        (root / name).write_text("not a video")
    return root


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def clips(videos, clip_len=4, stride=2, **options):
    return ff.ClipDataset(videos, clip_len, stride, **PLAIN | options)


def checked(batches):
    """Each clip's video and first frame, after checking every frame against its painted number."""
    found = []
    for batch in batches:
        videos, frames = np.asarray(batch["video_index"]), np.asarray(batch["frame_indices"])
        assert painted_numbers(batch["video"]) == (1000 * videos[:, None] + frames).tolist()
        found += zip(videos.tolist(), frames[:, 0].tolist())
    return found


def every_clip(span=7, step=1, lengths=LENGTHS):
    return [
        (video, first) for video, count in enumerate(lengths) for first in range(0, count - span + 1, step)
    ]


@pytest.mark.parametrize(("clip_len", "stride", "step"), [(4, 2, 1), (1, 1, 1), (12, 1, 5), (2, 11, 100)])
def test_clips_are_numbered_by_video_and_first_frame_and_never_padded(folder, clip_len, stride, step):
    dataset, expected = (
        clips(folder, clip_len, stride, step=step),
        every_clip((clip_len - 1) * stride + 1, step),
    )
    assert dataset.videos == [str(folder / name) for name in NAMES] and dataset.left_out == {}
    assert len(dataset) == len(expected) and checked(dataset.to_dataloader(16)) == expected
    assert dataset.clip_counts.tolist() == np.bincount([video for video, _ in expected]).tolist()
    item, frames = dataset[-1], expected[-1][1] + stride * np.arange(clip_len)
    assert item.keys() == {"video", "video_index", "frame_indices"} and item["video_index"].shape == ()
    np.testing.assert_array_equal(item["frame_indices"], frames, strict=True)
    np.testing.assert_array_equal(item["video"], oracle(folder / "f.ts")[frames], strict=True)
    with pytest.raises(IndexError):
        dataset[len(expected)]


def test_the_defaults_give_tensors_from_0_to_1(tmp_path, torch):
    dataset = ff.ClipDataset(numbered(tmp_path / "a.mp4", 0, 300), clip_len=8, stride=3)
    assert len(dataset) == 279 and repr(dataset).endswith("a.mp4', 1 video, 279 clips)")
    (batch,) = torch.utils.data.DataLoader(dataset, 2, sampler=[278, 5], num_workers=1)
    assert (batch["video"].shape, batch["video"].dtype) == ((2, 8, 3, 64, 96), torch.float32)
    assert checked([batch]) == [(0, 278), (0, 5)]


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_shuffles_ranks_and_resuming(folder, anywhere, shuffle, step):
    dataset = clips(folder, step=step)
    ranks = [checked(dataset.to_dataloader(4, shuffle, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == every_clip(step=step) != ranks[0] + ranks[1]
    first, second = (
        each.to_dataloader(4, shuffle) for each in (dataset, pickle.loads(pickle.dumps(dataset)))
    )
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert checked(second) == checked(batches)


def test_a_block_shuffle_and_a_cache_decode_each_frame_once(folder):
    dataset, cached = clips(folder), clips(folder, cache="16MiB")
    checked(dataset.to_dataloader(4, "blocks", pool_blocks=1))
    for _ in range(2):
        checked(cached.to_dataloader(4, True))
    assert dataset.counters.packets_decoded <= sum(LENGTHS) >= cached.counters.packets_decoded > 0


def test_uneven_offsets_and_a_selection(folder):
    dataset = clips(folder, 16, 1, delta_steps={"video": [-5, 0, 1]})
    assert checked(dataset.to_dataloader(32)) == every_clip()
    assert dataset[1]["frame_indices"].tolist() == [1, 6, 7]
    assert checked(dataset.select([30, 2]).to_dataloader(2)) == [every_clip()[30], every_clip()[2]]


def test_a_clip_shares_one_draw_of_augment(tmp_path):
    still = write_video(tmp_path / "a.mkv", [5] * 6, "ffv1")
    augment = ff.Augment(crop_scale=(0.3, 0.9), brightness=0.5)
    dataset = clips(still, 4, 1, image_size=(32, 40), augment=augment, channels_last=True)
    (batch,) = dataset.to_dataloader(3)
    assert batch["video"].shape == (3, 4, 32, 40, 3) and (batch["video"] == batch["video"][:, :1]).all()
    assert not np.array_equal(batch["video"][0], batch["video"][1])
    assert clips(still, image_transforms=lambda clip: clip[::2], stride=1)[0]["video"].shape == (2, 3, 64, 96)


def test_a_list_keeps_its_order_and_outlasts_the_working_directory(folder, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        archive.add(folder / NAMES[1], "1"), archive.add(folder / NAMES[2], "2")
    with tarfile.open(tmp_path / "shard.tar") as archive:
        spans = [ff.ByteSpan("shard.tar", each.offset_data, each.size) for each in archive]
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / NAMES[0], "z.video")
    dataset = clips(iter([Path("z.video"), *spans, f"file://{folder / NAMES[3]}"]))
    monkeypatch.chdir(folder)
    assert checked(dataset.to_dataloader(16)) == every_clip()


def test_a_video_that_several_links_lead_to_counts_once(tmp_path):
    top, outside = tmp_path / "top", write_video(tmp_path / "outside/b.mp4", 20)
    videos = [write_video(top / name / "cam.mp4", 20) for name in ("run1", "run2")]
    links = {
        "latest": "run2",
        "best.mp4": "latest/cam.mp4",
        "x": outside.parent,
        "y.mp4": outside,
        "a": outside,
    }
    for name, target in links.items():
        (top / name).symlink_to(target)
    (tmp_path / "link").symlink_to(top)
    for root in (top, tmp_path / "link"):
        expected = [*(root / each.relative_to(top) for each in videos), root / "x/b.mp4"]
        assert clips(root).videos == list(map(str, expected))
    assert len(clips([videos[1], top / "latest/cam.mp4"]).videos) == 2


def test_links_are_followed_but_not_in_circles_and_a_broken_one_is_reported(folder, tmp_path):
    (top := tmp_path / "top").mkdir()
    (top / "linked").symlink_to(folder), (top / "again").symlink_to(top)
    assert clips(top).videos == [str(top / "linked" / name) for name in NAMES]
    (top / "z.mp4").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"1 of 5 videos cannot be opened.*z\.mp4: no such file"):
        clips(top)


def test_videos_too_short_keep_their_numbers_and_are_named(folder):
    with pytest.warns(
        UserWarning, match=r"2 of 4 videos are too short.*c\.MKV has 17 frames, and a clip spans 19"
    ):
        dataset = clips(folder, 10)
    assert checked(dataset.to_dataloader(8)) == every_clip(19) and dataset.clip_counts.tolist() == [
        12,
        0,
        6,
        0,
    ]
    assert {number: fault.kind for number, fault in dataset.left_out.items()} == {
        1: "too_short",
        3: "too_short",
    }
    assert (dataset.meta.total_episodes, dataset.meta.total_frames) == (2, 54)
    with pytest.raises(ff.FramefeedError, match=r"gives no clips.*a\.mp4 has 30 frames.*lower clip_len"):
        clips(folder, 16)


def test_unlike_sizes_and_rates(tmp_path):
    for video, (size, fps, length) in enumerate([((48, 64), 10, 8), ((64, 96), 30, 12)]):
        numbered(tmp_path / f"{video}.mkv", video, length, size=size, fps=fps)
    dataset = clips(tmp_path)
    assert [dataset[n]["video"].shape[2:] for n in (0, -1)] == [(48, 64), (64, 96)]
    meta = dataset.meta
    assert (meta.features["video"]["shape"], meta.fps, meta.camera_keys, meta.depth_keys) == (
        (64, 96, 3),
        30,
        ["video"],
        [],
    )
    with pytest.raises(ff.FramefeedError, match=r"cannot share one array.*image_size"):
        next(iter(dataset.to_dataloader(8, on_error="skip")))
    for options in ({}, {"cache": "8MiB"}, {"augment": ff.Augment(brightness=0.01)}):
        loader = clips(tmp_path, image_size=(32, 48), **options).to_dataloader(8, "blocks")
        assert sorted(checked(loader)) == every_clip(lengths=(8, 12))


def test_a_video_of_the_size_to_which_augment_shrinks_the_others_keeps_its_aspect(tmp_path):
    numbered(tmp_path / "a.mp4", 0, 3, size=(384, 512)), numbered(tmp_path / "b.mp4", 1, 1, size=(192, 192))
    look = {"image_size": (64, 64), "letterbox": True, "augment": ff.Augment(hue=(0.1, 0.1))}
    together, alone = (clips(videos, 1, **look)[-1]["video"] for videos in (tmp_path, tmp_path / "b.mp4"))
    np.testing.assert_array_equal(together, alone)


def test_in_a_mixture(folder, painted, tmp_path):
    robot = ff.LeRobotDataset(painted, cameras=["cam"], delta_steps={"cam": range(4)}, **PLAIN)
    mixture = ff.Mixture([clips(folder, step=2), robot], rename=[{}, {"cam": "video"}])
    for shuffle in (True, "blocks"):
        found = []
        for batch in mixture.to_dataloader(16, shuffle):
            if (mine := batch["dataset_index"] == 0).any():
                found += checked(
                    [{key: batch[key][mine] for key in ("video", "video_index", "frame_indices")}]
                )
                assert not batch["video_is_pad"][mine].any()
        assert sorted(found) == every_clip(step=2)


def test_the_size_is_that_of_upright_pictures(data):
    dataset = clips(data / "video/tc_nasa_13013_rotated.mp4", 2, 1)
    assert dataset[0]["video"].shape[2:] == dataset.meta.features["video"]["shape"][:2]


def test_videos_that_cannot_be_opened_are_refused_together_or_skipped(copied):
    (copied / "b/d/e.mov").write_bytes((copied / "b/d/e.mov").read_bytes()[:2000])
    (copied / "g.mp4").touch(), (copied / "h.flv").write_bytes(b"FLV\1" * 20)
    with pytest.raises(
        ff.FramefeedError, match=r'3 of 6 videos .*e\.mov .*cut off.*on_error="skip"'
    ) as raised:
        clips(copied)
    assert (raised.value.kind, raised.value.file) == ("cut_short", str(copied / "b/d/e.mov"))
    for _ in range(2):  # The second time, the others are in the catalogue.
        with pytest.warns(UserWarning, match="3 of 6 videos cannot be opened"):
            dataset = clips(copied, on_error="skip")
        assert list(dataset.left_out) == [2, 4, 5] and "empty" in str(dataset.left_out[4])
    assert checked(pickle.loads(pickle.dumps(dataset)).to_dataloader(8)) == every_clip(
        lengths=(30, 17, 0, 12)
    )
    with pytest.raises(ff.FramefeedError, match="it is empty"):
        clips([copied / "g.mp4"], on_error="skip")


def test_a_video_that_is_cut_off_warns_each_time(copied):
    os.truncate(copied / "f.ts", (copied / "f.ts").stat().st_size - 100)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"f\.ts is cut off"):
            clips(copied, 2)


def test_damage_inside_a_video_fails_only_its_clips(copied):
    index, data = ff.Video(copied / "a.mp4")._stream.index, bytearray((copied / "a.mp4").read_bytes())
    data[index.offsets[8] : index.offsets[8] + index.sizes[8]] = bytes(int(index.sizes[8]))
    (copied / "a.mp4").write_bytes(data)
    dataset = clips(copied)
    with pytest.raises(ff.FramefeedError, match=r"a\.mp4, frame .* cannot be decoded"):
        dataset[8]
    with pytest.warns(UserWarning, match=r"a\.mp4"):
        found = checked(dataset.to_dataloader(8, on_error="skip"))
    assert found == [(video, first) for video, first in every_clip() if video or not 2 <= first < 16]


@pytest.mark.parametrize("shuffle", [False, "blocks"])
def test_a_video_with_fewer_frames_than_its_tables_list(tmp_path, anywhere, shuffle):
    path = mux(tmp_path / "a.mp4", "h264", with_a_packet_that_shows_nothing(encode("h264"), 3))
    dataset = clips(path)
    assert len(dataset) == 25 - 6
    with pytest.warns(UserWarning, match=r"a\.mp4 has 24 frames, where its tables list 25"):
        found = checked(dataset.to_dataloader(4, shuffle, on_error="skip"))
    assert sorted(found) == every_clip(lengths=[24]) and len(dataset) == len(clips(path)) == 19
    with pytest.raises(ff.FramefeedError, match="the clip that needs frame 24 does not exist"):
        dataset.__getitems__([0, 18])


def test_a_video_with_more_frames_than_its_tables_list(folder, monkeypatch):
    true_info = VideoInfo.of
    with monkeypatch.context() as patch:
        patch.setattr(VideoInfo, "of", lambda stream: true_info(stream)._replace(frames=len(stream) - 2))
        dataset = clips(folder / "a.mp4")
    with pytest.warns(UserWarning, match="has 30 frames, where its tables list 28") as warned:
        assert checked(dataset.to_dataloader(8)) == every_clip(lengths=[28])
    assert len(warned) == 1


def test_each_video_is_counted_once_whatever_list_it_is_in(copied):
    assert clips(copied).counters.bytes_read > 0
    again, part = clips(copied, 3), clips([copied / "a.mp4", copied / "f.ts"])
    assert again.counters.bytes_read == part.counters.bytes_read == 0
    assert checked(again.to_dataloader(32)) == every_clip(5)
    numbered(copied / "f.ts", 3, 9)
    changed = clips(copied)
    assert 0 < changed.counters.bytes_read < 4 * (copied / "f.ts").stat().st_size
    assert checked(changed.to_dataloader(32)) == every_clip(lengths=(30, 17, 24, 9))


@pytest.mark.parametrize("fault", ["flipped", "cut", "unwritable"])
def test_a_catalogue_that_cannot_be_used_changes_nothing(folder, monkeypatch, fault):
    clips(folder)
    (path,) = Path(os.environ["FRAMEFEED_CACHE_HOME"]).rglob("clips-v1/*")
    data = path.read_bytes()
    path.write_bytes(data[:-7] if fault == "cut" else data[:-24] + b"\x7f" + data[-23:])
    if fault == "unwritable":
        monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(path))
    assert len(clips(folder)) == len(every_clip())


@pytest.mark.parametrize("change", ["replaced", "emptied", "removed"])
@pytest.mark.parametrize("was_read", [False, True])
def test_a_video_that_changes_after_opening_is_an_error_even_under_skip(copied, anywhere, change, was_read):
    dataset = clips(copied)
    if was_read:
        checked(dataset.to_dataloader(32))
    (copied / "a.mp4").unlink()
    if change != "removed":
        numbered(copied / "a.mp4", 7, 30) if change == "replaced" else (copied / "a.mp4").touch()
    with pytest.raises(OSError, match=r"a\.mp4.* after it was opened"):
        next(iter(dataset.to_dataloader(4, on_error="skip")))
    assert painted_numbers(dataset[-1]["video"]) == [3005, 3007, 3009, 3011]


def test_a_pickle_takes_a_copy_of_the_folder_as_another_node_has_it(folder, copied):
    pickled = pickle.dumps(clips(copied))
    copied.rename(copied.with_name("gone"))
    shutil.copytree(folder, copied, copy_function=shutil.copyfile)
    assert checked(pickle.loads(pickled).to_dataloader(32)) == every_clip()


@pytest.mark.parametrize("service", ["s3", "gs", "az", "hf", "http"])
def test_remote_folders_and_lists(folder, serve, service):
    served = serve(service, folder)
    served.server.faults.append(Fault(503, 2))
    urls = [served.url(name) for name in NAMES]
    for videos in [urls] if service == "http" else [served.url(), urls]:
        dataset = clips(videos, storage_options=served.options)
        assert sorted(checked(dataset.to_dataloader(16, True))) == every_clip()
        assert SECRET not in repr((dataset, dataset.videos))
    assert len(clips(urls[0], storage_options=served.options)) == 24
    if service == "http":
        with pytest.raises(ff.FramefeedError, match="plain HTTP cannot list files"):
            clips(served.url())
    else:
        assert len(clips(served.url("b"), storage_options=served.options)) == 11 + 18


def test_a_server_that_is_down_is_not_a_damaged_video(folder, serve):
    served = serve("s3", folder)
    served.server.faults.append(Fault(503, 100, ".mov"))
    with warnings.catch_warnings(action="error"), pytest.raises(OSError, match="503"):
        clips(served.url(), on_error="skip", storage_options=served.options | {"retries": 1})


def test_folders_of_other_things_say_what_was_found(tmp_path):
    for name in ("empty", "images", "bag"):
        (tmp_path / name).mkdir()
    (tmp_path / "images/0.jpg").touch(), (tmp_path / "images/1.jpg").touch()
    make_recording(tmp_path / "bag/run.mcap")
    for name, message in {
        "empty": "it holds no files",
        "images": r"it holds 2 files \(\.jpg\)",
        "bag": "an MCAP recording",
        "bag/run.mcap": "an MCAP recording",
        "nowhere": "no such file or folder",
    }.items():
        with pytest.raises(ff.FramefeedError, match=message):
            clips(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"videos": []}, "videos is empty"),
        ({"videos": None}, "a folder, a file or a list"),
        ({"videos": b"a.mp4"}, "a folder, a file or a list"),
        ({"videos": {"a.mp4", "b.mp4"}}, "a list of files, not set"),
        ({"videos": [3]}, "a path, a URL or an ff.ByteSpan, not int"),
        ({"videos": ["a\0.mp4"]}, "cannot hold"),
        ({"clip_len": 0}, "clip_len must be"),
        ({"clip_len": 10**12}, "longer than any video"),
        ({"stride": 1.5}, "stride must be"),
        ({"step": 0}, "step must be"),
        ({"delta_steps": {"video": [0]}}, "takes the place of clip_len"),
        ({"delta_steps": {"action": [0]}}, "delta_steps names 'action'"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"image_size": 224}, "image_size must be"),
    ],
)
def test_bad_arguments(folder, options, message):
    with pytest.raises(ff.FramefeedError, match=message):
        clips(**{"videos": folder} | options)
