"""`on_error="skip"`: damaged samples are left out and told of, and nothing else changes."""

import os
import shutil
import warnings
from contextlib import suppress

import numpy as np
import pytest

import framefeed as ff
from support.datasets import edit_column, make_dataset
from support.loading import checked, halve, read
from support.media import zero_packets
from support.object_server import Fault, ObjectServer
from support.recordings import painted_packets, video_messages, write_recording

VIDEO = "videos/cam/chunk-000/file-000.mp4"
# Frame 22 is a keyframe, so 23 goes with it. They are episode 1's.
DAMAGED = {7, 22, 23}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("sound"))


@pytest.fixture(scope="module")
def root(sound, tmp_path_factory):
    """A copy, since x264 does not always give the same pixels twice."""
    root = shutil.copytree(sound, tmp_path_factory.mktemp("damaged"), dirs_exist_ok=True)
    zero_packets(root / VIDEO, 7, 22)
    return root


def without(batches, rows=DAMAGED):
    return [[row for row in batch if row not in rows] for batch in batches]


def stacked(items):
    return {key: np.stack([item[key] for item in items]) for key in items[0] if key != "task"}


@pytest.mark.parametrize(
    ("options", "loading"),
    [
        ({}, {"shuffle": True}),
        ({"cache": "8MiB"}, {"shuffle": True}),
        ({}, {"shuffle": "blocks", "block_size": 6, "pool_blocks": 3}),
        ({}, {"collate_fn": stacked, "sampler": range(49, -1, -1)}),
        ({"image_transforms": np.copy}, {"shuffle": "blocks", "block_size": 6, "pool_blocks": 3}),
    ],
    ids=["plain", "cache", "blocks", "collate_fn", "blocks and transform"],
)
def test_the_other_samples_keep_their_places(sound, root, anywhere, options, loading):
    dataset = read(root, **options)
    clean, loader = (
        read(sound).to_dataloader(8, **loading),
        dataset.to_dataloader(8, on_error="skip", **loading),
    )
    for epoch in (1, 2):
        with pytest.warns(UserWarning) as caught:
            assert checked(loader) == without(checked(clean))
        faults = sorted((each.message.fault.episode, each.message.fault.camera) for each in caught)
        assert faults == [(0, "cam"), (1, "cam")] and dataset.counters.samples_skipped == 3 * epoch
        assert all(f"episode {each.message.fault.episode}" in str(each.message) for each in caught)
        assert all(each.message.fault.file == str(root / VIDEO) for each in caught)
        assert all(str(root / VIDEO) in str(each.message) for each in caught)


@pytest.mark.parametrize(
    "encoding", [{"gop": 10}, {"gop": 10, "b_frames": 2, "codec": "hevc", "open_gop": True}]
)
def test_just_the_samples_that_fail_alone_are_skipped_whatever_the_cache(tmp_path, in_process, encoding):
    zero_packets(make_dataset(tmp_path, **encoding) / VIDEO, 6)
    alone, failing = read(tmp_path), set()
    for row in range(50):
        try:
            alone[row]
        except ValueError:
            failing.add(row)
    assert 0 < len(failing) < 10
    for cache in (None, "8MiB"):
        loader = read(tmp_path, cache=cache).to_dataloader(8, True, on_error="skip")
        for _ in range(2):
            assert set(range(50)) - {row for batch in checked(loader) for row in batch} == failing


def test_an_image_in_a_table(tmp_path):
    path = make_dataset(tmp_path, videos=[], images=["cam"]) / "data/chunk-000/file-001.parquet"
    edit_column(path, "cam", lambda images: [{"bytes": b"no image", "path": None}, *images[1:]])
    with pytest.warns(UserWarning, match="episode 2.*file-001.parquet"):
        batches = read(tmp_path).to_dataloader(50, on_error="skip")
        assert [batch["index"].tolist() for batch in batches] == without([range(50)], {33})


def test_the_default_is_to_raise(root):
    with pytest.raises(ValueError, match="cannot be decoded"):
        checked(read(root).to_dataloader(8))
    with pytest.raises(ValueError, match="on_error"):
        read(root).to_dataloader(8, on_error="ignore")


def test_sound_data_costs_no_more(sound):
    decoded = []
    for on_error in ("raise", "skip"):
        dataset = read(sound, image_transforms=np.copy)
        checked(dataset.to_dataloader(8, True, on_error=on_error))
        decoded.append(dataset.counters.packets_decoded)
    assert decoded[0] == decoded[1]


def test_workers_skip_and_the_trainer_hears_of_it(root, torch):
    dataset = read(root)
    loader = dataset.to_dataloader(2, num_workers=2, collate_fn=stacked, sampler=range(26), on_error="skip")
    with pytest.warns(UserWarning, match="episode 1"):
        batches = checked(loader)
    assert batches[3] == [6] and batches[10:] == [[20, 21], [20], [24, 25]]
    assert dataset.counters.samples_skipped == 3


@pytest.mark.parametrize("hold_bytes", [1 << 30, 1])
def test_a_window_takes_its_sample_out_before_any_transform(root, monkeypatch, in_process, hold_bytes):
    monkeypatch.setattr("framefeed.loader.driver.budget_bytes", lambda _: 2 * hold_bytes)
    calls = []
    dataset = read(
        root, delta_timestamps={"cam": [-1 / 30, 0]}, image_transforms=lambda x: calls.append(1) or halve(x)
    )
    rows = [row for batch in dataset.to_dataloader(8, on_error="skip") for row in batch["index"].tolist()]
    assert rows == sorted(set(range(50)) - DAMAGED - {8, 24}) and len(calls) == 45


def test_augmentation_draws_stay_with_their_samples(sound, root):
    options = {"augment": ff.Augment(crop_scale=(0.5, 1), brightness=0.5), "image_size": (32, 32)}
    loading = {"sampler": [5, 7, 9, 5, 22, 9, 30], "on_error": "skip"}
    (clean,), (batch,) = (read(each, **options).to_dataloader(7, **loading) for each in (sound, root))
    assert np.array_equal(batch["cam"], clean["cam"][[0, 2, 3, 5, 6]])


def test_each_stand_in_has_a_draw_of_its_own(root):
    dataset = read(root, augment=ff.Augment(crop_scale=(0.3, 1), brightness=0.5))
    batches = list(dataset.to_dataloader(sampler=[5, 7, 22, 23, 5], on_error="skip"))
    assert [batch["index"].tolist() for batch in batches] == [[5]] * 5
    assert len({batch["cam"].tobytes() for batch in batches}) == 5


def test_an_epoch_with_nothing_sound_is_an_error(tmp_path):
    shutil.rmtree(make_dataset(tmp_path) / "videos")
    with pytest.raises(FileNotFoundError, match=r"every sample.*file-001.mp4"):
        list(read(tmp_path).to_dataloader(8, on_error="skip"))


def test_a_recording(tmp_path):
    packets = list(painted_packets(60))
    packets[15] = packets[15][0], packets[15][1][:7] + b"\xff" * 9
    dataset = ff.RecordingDataset(
        write_recording(tmp_path / "a.mcap", video_messages(packets)), 30, array_type="numpy"
    )
    with pytest.warns(UserWarning, match=r"episode 0.*a\.mcap"):
        rows = [row for batch in dataset.to_dataloader(8, on_error="skip") for row in batch["index"].tolist()]
    assert rows == [*range(15), *range(24, 60)] and dataset.counters.samples_skipped == 9


class Backwards(ff.LeRobotDataset):
    def __getitem__(self, index):
        return super().__getitem__(49 - index)


class BackwardsInBatches(ff.LeRobotDataset):
    def __getitems__(self, indices):
        return super().__getitems__([49 - index for index in indices])


class Catching(ff.LeRobotDataset):
    def __getitem__(self, index):
        try:
            return super().__getitem__(index)
        except ValueError:
            return super().__getitem__(0)


@pytest.mark.parametrize("kind", [Backwards, BackwardsInBatches])
def test_a_subclass_loses_the_samples_that_it_could_not_make(sound, root, kind):
    dataset = read(root, kind)
    expected = without(checked(read(sound, kind).to_dataloader(8)))
    assert checked(dataset.to_dataloader(8, on_error="skip")) == expected
    assert dataset.counters.samples_skipped == 3


def test_a_subclass_may_handle_the_error_itself(root):
    dataset = read(root, Catching)
    assert checked(dataset.to_dataloader(50, on_error="skip")) == [
        [0 if n in DAMAGED else n for n in range(50)]
    ]
    assert dataset.counters.samples_skipped == 0


def test_errors_of_the_users_own_code_are_raised(sound, root):
    def reads_another(value):
        return read(root)[7]

    class Own(ff.LeRobotDataset):
        def __getitem__(self, index):
            return reads_another(index)

    for dataset, options in (
        (read(sound, image_transforms=reads_another), {}),
        (read(sound), {"collate_fn": reads_another}),
        (read(sound, Own), {}),
    ):
        with pytest.raises(ValueError, match="cannot be decoded"):
            next(iter(dataset.to_dataloader(4, on_error="skip", **options)))
        assert dataset.counters.samples_skipped == 0
    with pytest.raises(IndexError):
        checked(read(sound).to_dataloader(sampler=[50], on_error="skip"))


def test_a_server_that_is_down_and_a_changed_file_are_raised(sound, tmp_path):
    with ObjectServer(sound) as server:
        dataset = ff.LeRobotDataset(server.url, array_type="numpy", storage_options={"retries": 0})
        server.faults.append(Fault(503, float("inf"), ".mp4"))
        with pytest.raises(OSError, check=lambda error: error.kind == "unreachable"):
            checked(dataset.to_dataloader(8, on_error="skip"))
    for change in (os.unlink, lambda path: os.truncate(path, 100)):
        dataset = read(make_dataset(tmp_path))
        change(tmp_path / VIDEO)
        with pytest.raises(OSError, check=lambda error: error.kind == "changed"):
            checked(dataset.to_dataloader(8, on_error="skip"))


@pytest.mark.parametrize("file", ["videos/cam/chunk-000/file-001.mp4", "data/chunk-000/file-001.parquet"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_whole_file_is_skipped_with_one_warning(sound, tmp_path, file, is_cut):
    make_dataset(tmp_path)
    os.truncate(tmp_path / file, 100) if is_cut else os.unlink(tmp_path / file)
    dataset = read(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = checked(dataset.to_dataloader(10, True, on_error="skip"))
    assert batches == without(checked(read(sound).to_dataloader(10, True)), range(33, 50))
    assert [each.message.fault.episode for each in caught] == [2] and file in str(caught[0].message)
    assert dataset.counters.samples_skipped == 17


def test_one_rank_drops_a_batch_that_has_lost_all(root):
    assert checked(read(root).to_dataloader(on_error="skip")) == [[n] for n in range(50) if n not in DAMAGED]


@pytest.mark.parametrize("sharding", ["ours", "sampler"])
def test_ranks_keep_equal_counts_and_resume_alike(root, in_process, sharding):
    def loader(rank):
        share = [22, 7, 23, 1, 3, 5] if rank else [0, 2, 4, 6, 8, 10]
        options = {"sampler": iter(share)} if sharding == "sampler" else {"rank": rank, "world_size": 2}
        return read(root).to_dataloader(on_error="skip", **options)

    ranks = [checked(loader(rank)) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1]) == (6 if sharding == "sampler" else 25)
    first, second = ({row for (row,) in batches} for batches in ranks)
    assert not first & second and first | second == (
        {0, 1, 2, 3, 4, 5, 6, 8, 10} if sharding == "sampler" else set(range(50)) - DAMAGED
    )
    for given in (1, 3, 4):
        stopped, resumed = loader(0), loader(1)
        batches = iter(stopped)
        checked(next(batches) for _ in range(given))
        resumed.load_state_dict(stopped.state_dict())
        assert checked(resumed) == ranks[1][given:]


def test_a_rank_with_nothing_sound_says_so(root):
    with pytest.raises(ValueError, match="no sound sample"):
        checked(read(root).to_dataloader(sampler=[7, 22], on_error="skip"))


@pytest.mark.parametrize("options", [{}, {"cache": "8MiB"}], ids=["plain", "cache"])
@pytest.mark.parametrize("look_ahead", [0, "1MiB"])
@pytest.mark.parametrize("open_gop", [False, True])
def test_what_is_skipped_does_not_depend_on_the_batch_or_the_stores(tmp_path, options, look_ahead, open_gop):
    sound = make_dataset(tmp_path / "sound", lengths=[24], gop=8, b_frames=3, open_gop=open_gop)
    for packet in range(9, 18):
        root = shutil.copytree(sound, tmp_path / str(packet))
        index = ff.Video(root / VIDEO)._stream.index
        with open(root / VIDEO, "r+b") as file:  # Its header stays, and so says whether others rest on it.
            file.seek(int(index.offsets[packet]))
            file.write(b"\x7f\xff\xff\xff")
        plain, readable = read(root), []
        for row in range(24):
            with suppress(ValueError):
                readable.append(int(plain[row]["index"]))
        assert 0 < len(readable) < 24
        loader = read(root, **options).to_dataloader(12, True, on_error="skip", look_ahead=look_ahead)
        for _ in range(2):
            assert sorted(row for batch in checked(loader) for row in batch) == readable
