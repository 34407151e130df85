"""`Mixture`: its items, shares, refusals and loaders. Painted frames are the oracle."""

# ruff: noqa: F811

import gc
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadTypeError, BadValueError
from support.datasets import code, edit_json, make_dataset
from support.loading import halve, read
from support.media import painted_numbers
from support.mixtures import (  # noqa: F401
    RENAME,
    action_of,
    checked_item,
    checked_pass,
    items_of,
    make_other,
    mixed,
    other,
)
from support.remote import isolated, serve  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EVERY_SAMPLE = [(0, n) for n in range(50)] + [(1, n) for n in range(30)]


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    return make_other(tmp_path_factory.mktemp("larger"), size=(128, 192))


def epoch(mixture, shuffle=True, **options):
    return checked_pass(mixture.to_dataloader(16, shuffle, **options))


def assert_same(batches, expected):
    for batch, twin in zip(batches, expected, strict=True):
        assert batch.keys() == twin.keys()
        assert [key for key in batch if not np.array_equal(batch[key], twin[key])] == []


def test_by_default_it_is_the_sources_one_after_the_other(painted, other):
    mixture = mixed(painted, other)
    assert (len(mixture), mixture.weights, mixture.cumulative_sizes) == (80, [50 / 80, 30 / 80], [50, 80])
    assert list(map(checked_item, mixture[:])) == EVERY_SAMPLE
    assert checked_item(mixture[-1]) == (1, 29)
    added = {"dataset_index", "cam_is_present", "wrist_is_present", "action_mask", "observation.state_mask"}
    assert mixture[60].keys() == mixture.datasets[0][0].keys() | added
    assert "top" in mixture.datasets[1][0] and repr(mixture) == "Mixture(2 sources, 80 samples)"


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_loader_gives_every_sample_once(painted, other, anywhere, shuffle):
    mixture = mixed(painted, other)
    assert sorted(epoch(mixture, shuffle)) == EVERY_SAMPLE
    counters = mixture.counters
    assert counters.packets_decoded >= 130 and counters.bytes_read > 0 and counters.read_requests > 0
    assert [each.counters.packets_decoded for each in mixture.datasets] == [0, 0]


def test_zeros_are_written_over_memory_that_is_reused(painted, other, anywhere):
    """The first source's batches come first, and are dropped before the second's are decoded."""
    loader = mixed(painted, other, image_size=(128, 192)).to_dataloader(5)
    assert checked_pass(loader) == checked_pass(loader) == EVERY_SAMPLE


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"weights": [3, 1]}, [60, 20]),
        ({"weights": np.array([0.1, 0.2]), "samples": 100}, [33, 67]),
        ({"weights": [0, 1], "samples": 45}, [0, 45]),
        ({"size_power": 0}, [40, 40]),
        ({"size_power": 0.5}, [45, 35]),
        ({"samples": 16}, [10, 6]),
    ],
)
def test_shares_are_exact_and_each_source_is_used_up_before_it_repeats(
    painted, other, in_process, options, counts
):
    loader, seen = mixed(painted, other, **options).to_dataloader(16, True), Counter()
    for _ in range(2):
        samples = checked_pass(loader)
        assert np.bincount([source for source, _ in samples], minlength=2).tolist() == counts
        seen.update(samples)
        for source in (0, 1):
            assert np.ptp([seen[each] for each in EVERY_SAMPLE if each[0] == source]) <= 1


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_ranks_share_an_epoch_and_a_state_resumes_it(painted, other, in_process, shuffle):
    mixture = mixed(painted, other, [1, 1], samples=60)
    by_rank = [epoch(mixture, shuffle, rank=rank, world_size=2) for rank in (0, 1)]
    assert Counter(source for each in by_rank for source, _ in set(each)) == {0: 30, 1: 30}
    assert not set(by_rank[0]) & set(by_rank[1])
    loader = mixture.to_dataloader(16, shuffle)
    batches = iter(loader)
    next(batches)
    resumed = mixed(painted, other, [1, 1], samples=60).to_dataloader(16, shuffle)
    resumed.load_state_dict(loader.state_dict())
    assert checked_pass(resumed) == checked_pass(batches)


def test_each_source_has_its_own_windows_at_its_own_rate(painted, other):
    mixture = mixed(
        painted,
        other,
        delta_timestamps={"cam": [-0.2, 0], "wrist": [0, 0.1]},
        delta_steps={"action": range(3)},
    )
    (batch,) = mixture.to_dataloader(sampler=[7, 19, 51, 57], batch_size=4)
    frames = [(0, 1, 7), (0, 13, 19), (2, 0, 1), (2, 5, 7)]
    assert painted_numbers(batch["cam"]) == [[code(0, a, c), code(0, b, c)] for c, a, b in frames]
    assert batch["cam_is_pad"].tolist() == [[False, False], [False, False], [True, False], [False, False]]
    assert batch["wrist_is_pad"].tolist() == [[False, False], [False, True], [True, True], [True, True]]
    assert batch["wrist"].shape == (4, 2, 3, 64, 96) and not batch["wrist"][2:].any()
    assert batch["action"][:, :, 0].tolist() == [
        [-7, -8, -9],
        [-19] * 3,
        [1001, 1002, 1003],
        [1007, 1008, 1009],
    ]
    assert batch["action_is_pad"].sum(1).tolist() == [0, 2, 0, 0]
    assert batch["action_mask"].sum(2).tolist() == [[3] * 3, [3] * 3, [5] * 3, [5] * 3]
    own = [{"delta_steps": {"action": [0, 4]}}, {"delta_steps": {"action": [-1, 0]}}]
    items = mixed(painted, other, sources=own).__getitems__([3, 53])
    assert [item["action"][:, 0].tolist() for item in items] == [[-3, -7], [1002, 1003]]


def test_sources_of_other_sizes_and_formats_give_their_own_pixels(painted, larger, tmp_path, anywhere):
    stills = make_dataset(tmp_path, lengths=(9,), videos=(), images=("cam",), size=(32, 32))
    look = {"image_size": (48, 64), "channels_last": True, "return_uint8": False}
    sources = [
        read(painted, **look),
        read(larger, cameras={"cam": "top"}, letterbox=True, **look),
        read(stills, **look),
    ]
    for mixture in (
        ff.Mixture(sources),
        ff.Mixture(
            [
                read(painted),
                read(larger, cameras={"cam": "top"}, image_size=(8, 8), letterbox=True),
                read(stills),
            ],
            **look,
        ),
    ):
        assert (
            mixture.meta.shapes["cam"] == (48, 64, 3) and mixture.features["cam"]["names"][-1] == "channels"
        )
        for item in (item for batch in mixture.to_dataloader(30, True) for item in items_of(batch)):
            own = sources[item["dataset_index"]][item["index"]]
            assert item["cam"].dtype == np.float32 and np.array_equal(item["cam"], own["cam"])
            assert np.array_equal(item["wrist"], own.get("wrist", np.zeros((48, 64, 3))))


def test_a_window_of_one_has_a_time_axis_for_all_if_images_give_it_one(painted, tmp_path):
    stills = make_dataset(tmp_path, lengths=(4,), videos=(), images=("cam",))
    mixture = ff.Mixture([read(painted), read(stills)], delta_steps={"cam": [-1]}, return_uint8=True)
    assert [painted_numbers(item["cam"]) for item in mixture.__getitems__([5, 52])] == [[4], [1]]


def add_column(root, name, feature, values):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (path,) = root.glob("data/*/*")
    pq.write_table(pq.read_table(path).append_column(name, pa.array(values)), path)
    edit_json(root / "meta/info.json", lambda info: info["features"].update({name: feature}))


def test_columns_of_every_kind_that_sources_lack_or_have_otherwise(tmp_path):
    a, b = (make_dataset(tmp_path / name, lengths=(2,), videos=()) for name in "ab")
    add_column(a, "reward", {"dtype": "float32", "shape": [1]}, [0.5, 1.5])
    add_column(a, "note", {"dtype": "string", "shape": [1]}, ["x", "y"])
    add_column(a, "grip", {"dtype": "int64", "shape": [1]}, [7, 8])
    add_column(b, "grip", {"dtype": "float32", "shape": [2]}, [[0.5, 1.0], None])
    add_column(a, "grid", {"dtype": "int64", "shape": [1, 2]}, [[[1, 2]]] * 2)
    add_column(b, "grid", {"dtype": "int64", "shape": [2, 1]}, [[[3], [4]]] * 2)
    add_column(b, "ragged", {"dtype": "float32", "shape": [None]}, [[1.0], [2.0, 3.0]])
    mixture = ff.Mixture([read(a), read(b)])
    (batch,) = mixture.to_dataloader(3, drop_last=True)
    assert (batch["reward"].tolist(), batch["reward_mask"].tolist()) == ([0.5, 1.5, 0], [True, True, False])
    assert batch["note"] == ["x", "y", None] and "note_mask" not in batch and "index_mask" not in batch
    assert batch["grip"].dtype == np.float32 and batch["grip"].tolist() == [[7, 0], [8, 0], [0.5, 1]]
    assert batch["grid"][1:].tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
    assert np.array_equal(batch["grid_mask"], batch["grid"] > 0)
    assert mixture[3]["ragged"].tolist() == [2, 3] and mixture[0]["ragged"] is None
    (batch,) = mixture.to_dataloader(4)
    assert batch["grip"][3] is None and batch["grip_mask"].sum(1).tolist() == [1, 1, 2, 0]
    assert "grip" not in ff.Mixture([read(a), read(b)], rename={"grip": None})[0]


def test_selections_and_mixtures_are_sources_too(painted, other, anywhere):
    first, second = read(painted), read(other, cameras=["top"])
    assert sorted(epoch(ff.Mixture([first.select([4, 40]), second.select(range(3))], rename=RENAME))) == [
        *((0, 4), (0, 40)),
        *((1, 0), (1, 1), (1, 2)),
    ]
    inner = ff.Mixture([first, second], [1, 3], [{"cam": "base"}, {"top": "base"}], 40)
    outer = ff.Mixture([first.select([9]), inner], [1, 4], [None, {"base": "cam"}], 50)
    items = [item for batch in outer.to_dataloader(16, True) for item in items_of(batch)]
    kinds = Counter((item["dataset_index"], item["wrist_is_present"]) for item in items)
    assert kinds == {(0, True): 10, (1, True): 10, (1, False): 30}
    for item in items:
        checked_item(item | {"dataset_index": int(not item["wrist_is_present"])})
    part = mixed(painted, other).select([70, 2])
    assert isinstance(part, ff.Mixture) and epoch(part, False) == [(1, 20), (0, 2)]


def test_its_rows_are_a_source_like_any_other(painted, other):
    samples = mixed(painted, other).batch_driver().samples
    source, rows = samples.source, np.array([79, 3, 50, 20])
    source.load(episodes := source.episodes_of(rows))
    assert source.episode_numbers[episodes].tolist() == [1, 0, 0, 1]
    assert source.tasks(rows, episodes) == [
        "put it down",
        "pick up the cube",
        "pick up the cube",
        "put it down",
    ]
    actions = source.column("action", rows.reshape(2, 2))
    assert actions.tolist() == [[action_of(1, 29), action_of(0, 3)], [action_of(1, 0), action_of(0, 20)]]
    assert source.column("action", rows[:0]).shape == (0, 5)
    frames = {
        key: {s: f for _, ids, slots in source.frames(key, rows, episodes) for s, f in zip(slots, ids)}
        for key in ("cam", "wrist")
    }
    assert frames == {"cam": {0: 29, 1: 3, 2: 0, 3: 20}, "wrist": {1: 3, 3: 20}}


def test_cameras_that_are_left_out_are_not_read(painted, other, in_process):
    mixture = mixed(painted, other, cameras=["wrist"], delta_steps={"cam": [0, 1]})
    (batch,) = mixture.to_dataloader(30, sampler=range(50, 80))
    assert "cam" not in batch and batch["wrist"].shape == (30, 3, 64, 96) and not batch["wrist"].any()
    assert mixture.counters.packets_decoded == 0 and mixture.meta.camera_keys == ["wrist"]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_one_cache_serves_all_sources(painted, other, tmp_path, anywhere, shuffle):
    for options in ({"cache": "64MiB"}, {"cache_dir": tmp_path}):
        mixture = mixed(painted, other, **options)
        epoch(mixture, shuffle)
        decoded = mixture.counters.packets_decoded
        assert sorted(epoch(mixture, shuffle)) == EVERY_SAMPLE and mixture.counters.packets_decoded == decoded
        del mixture
        gc.collect()
    assert len(list(tmp_path.iterdir())) == 1
    again = mixed(painted, other, [1, 2], cache_dir=tmp_path)
    assert len(epoch(again)) == 80 and again.counters.packets_decoded == 0


def test_its_cache_has_one_budget_and_stays_out_of_every_source(painted, other, tmp_path, in_process):
    mixture = mixed(painted, other, cache=400_000, cache_dir=tmp_path)
    epoch(mixture)
    assert 300_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 400_000
    with pytest.raises(BadValueError, match="lies inside a dataset"):
        mixed(painted, other, cache_dir=other / "cache")


def test_a_source_keeps_its_own_cache(painted, other, anywhere):
    mixture = mixed(painted, other, sources=({}, {"cache": "65MiB"}))
    epoch(mixture)
    hits = mixture.counters.cache_hits
    assert sorted(epoch(mixture)) == EVERY_SAMPLE and mixture.counters.cache_hits - hits == 30


def test_each_source_keeps_its_augment_unless_the_mixture_has_one(painted, other, anywhere):
    dark, darker = ff.Augment(brightness=(0.5, 0.5)), ff.Augment(brightness=(0.25, 0.25))
    plain = next(iter(mixed(painted, other).to_dataloader(80)))
    for options, factors in [
        ({}, [1, 0.5, 1]),
        ({"augment": darker}, [0.25, 0.25, 0.25]),
        ({"augment": {"wrist": darker}}, [1, 0.5, 0.25]),
        ({"augment": {"cam": None}}, [1, 1, 1]),
    ]:
        (batch,) = mixed(painted, other, sources=({}, {"augment": dark}), **options).to_dataloader(80)
        for (key, rows), factor in zip(
            [("cam", slice(50)), ("cam", slice(50, 80)), ("wrist", slice(80))], factors
        ):
            assert np.abs(batch[key][rows] - plain[key][rows] * float(factor)).max() <= 1


def test_draws_differ_for_each_repeat_and_nothing_else_changes_them(painted, other, monkeypatch):
    def batches(**options):
        mixture = mixed(
            painted, other, [0, 1], samples=60, augment=ff.Augment(0.5, brightness=0.5), **options
        )
        return list(mixture.to_dataloader(20, True, seed=3))

    expected = batches()
    assert len({picture.tobytes() for batch in expected for picture in batch["cam"]}) == 60
    monkeypatch.setenv("FRAMEFEED_HELPERS", "0")
    assert_same(batches(cache="66MiB"), expected)


def invert(window):
    return 255 - window


@pytest.mark.parametrize("collate_fn", [None, list])
def test_each_sources_transforms_run_and_then_the_mixtures(painted, larger, anywhere, collate_fn):
    mixture = mixed(painted, larger, sources=({}, {"image_transforms": halve}))

    def items():
        batches = mixture.to_dataloader(8, collate_fn=collate_fn)
        return [item for batch in batches for item in (batch if collate_fn else items_of(batch))]

    plain = items()
    assert list(map(checked_item, plain)) == EVERY_SAMPLE
    mixture.set_image_transforms(lambda window: halve(invert(window)))
    mixture.datasets[0].set_image_transforms({"wrist": invert})
    for item, before in zip(items(), plain, strict=True):
        assert np.array_equal(item["cam"], halve(invert(before["cam"])))
        assert np.array_equal(item["wrist"], halve(before["wrist"]))
    outer = ff.Mixture([mixture], rename={"cam": "base"}, image_transforms={"base": invert})
    assert np.array_equal(outer[70]["base"], halve(plain[70]["cam"]))


class Weighed(ff.LeRobotDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"weight": 2.0}


class Tagged(ff.Mixture):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item | {"tag": 10 + item["dataset_index"]}


def test_a_subclass_is_refused_as_a_source_and_works_as_the_mixture(painted, other):
    for source in (read(painted, Weighed), read(painted, Weighed).select([1])):
        with pytest.raises(
            BadTypeError, match=r"Source 1 \(.*painted.*\) is of a subclass with its own __getitem__"
        ):
            ff.Mixture([read(painted), source])
    batches = list(mixed(painted, other, [1, 3], kind=Tagged).to_dataloader(16, True))
    assert [source + 10 for source, _ in checked_pass(batches)] == [tag for b in batches for tag in b["tag"]]


def test_a_selection_of_a_subclass_is_still_mixed(painted, other):
    part = mixed(painted, other, kind=Tagged, sources=[{"image_transforms": halve}] * 2).select([70, 2, 71])
    (batch,) = part.to_dataloader(3)
    assert batch["cam"].shape[2:] == part[0]["wrist"].shape[1:] == (32, 48)
    assert batch["tag"].tolist() == [11, 10, 11]
    with pytest.warns(UserWarning, match="your subclass"):
        assert part.compute_stats()["action"]["mean"][4] == 1024.5


@pytest.mark.parametrize("transform", [None, np.copy])
def test_damaged_samples_fail_their_batch_or_are_skipped(painted, other, tmp_path, anywhere, transform):
    broken = shutil.copytree(painted, tmp_path / "broken")
    (broken / "videos/wrist/chunk-000/file-001.mp4").unlink()
    mixture = mixed(broken, other, image_transforms=transform)
    with pytest.raises(ff.FramefeedError, match=r"broken/videos/wrist/chunk-000/file-001\.mp4") as caught:
        epoch(mixture)
    assert caught.value.episode == 2
    with pytest.warns(UserWarning, match="episode 2"):
        assert sorted(epoch(mixture, on_error="skip")) == EVERY_SAMPLE[:33] + EVERY_SAMPLE[50:]
    assert mixture.counters.samples_skipped == 17


def test_a_copy_reads_and_counts_by_itself(painted, other, in_process):
    mixture = mixed(painted, other, [1, 1], cache="67MiB", image_transforms=np.copy)
    copy, read_before = pickle.loads(pickle.dumps(mixture)), mixture.counters.bytes_read
    samples = epoch(copy)
    assert copy.counters.bytes_read > mixture.counters.bytes_read == read_before
    assert samples == epoch(mixture) and copy.meta.shapes == mixture.meta.shapes


def test_torch_workers_and_its_own_dataloader(painted, other, torch):
    mixture = mixed(painted, other, sources=[{"array_type": "torch"}] * 2)
    assert epoch(mixture, num_workers=2) == epoch(mixed(painted, other))
    assert mixture.counters.bytes_read > 0
    assert checked_pass(torch.utils.data.DataLoader(mixture, 16)) == EVERY_SAMPLE


def test_local_and_remote_sources_share_a_loader(painted, other, serve, anywhere):
    served = serve("s3", other)
    remote = ff.LeRobotDataset(
        served.url(), storage_options=served.options, cameras=["top"], array_type="numpy", return_uint8=True
    )
    mixture = ff.Mixture([read(painted), remote], rename=RENAME)
    assert sorted(epoch(mixture)) == EVERY_SAMPLE and served.server.requests_for("top")


def test_on_a_gpu(painted, larger, torch):
    from support.stand_in_gpu import stand_in_gpu

    on_gpu = {"device": "cuda", "array_type": "torch"}
    with stand_in_gpu():
        own = [on_gpu, on_gpu | {"image_size": (64, 96), "augment": ff.Augment(brightness=0.1)}]
        mixture = mixed(painted, larger, sources=own)
        batches = [*mixture.to_dataloader(16, True), *mixture.to_dataloader(16, sampler=range(60, 70))]
        assert len(mixture.decode_routes) == 5
        on_host = [{k: v if k == "task" else v.cpu().numpy() for k, v in batch.items()} for batch in batches]
        assert sorted(checked_pass(on_host)[:80]) == EVERY_SAMPLE
        with pytest.raises(BadValueError, match=r"has device='cuda:0', and source 1 .* has 'cpu'"):
            mixed(painted, larger, sources=[on_gpu, {"array_type": "torch"}], image_size=(8, 8))


def test_adding_datasets_joins_them_in_order(painted, other):
    first, second = read(painted), read(other, cameras={"cam": "top"})
    total = first + second + first.select([7])
    assert isinstance(total, ff.Mixture) and total.cumulative_sizes == [50, 80, 81]
    assert total.datasets[:2] == [first, second] and list(map(checked_item, total[:80])) == EVERY_SAMPLE
    assert (total[80]["dataset_index"], total[80]["index"]) == (2, 7)
    assert (total.select([80]) + second)[0]["index"] == 7


def test_a_long_sum_is_put_together_once(painted, other, monkeypatch):
    terms = [read(painted), read(other, cameras={"cam": "top"})] * 20
    sizes, make = [], ff.Mixture.__init__
    monkeypatch.setattr(
        ff.Mixture, "__init__", lambda self, given: (sizes.append(len(given)), make(self, given))[1]
    )
    total = sum(terms)
    assert max(sizes) <= 3
    assert (len(total), total.datasets, total[-1]["dataset_index"]) == (20 * 80, terms, 39)
    assert sizes[-1] == 40 and len(sizes) == 40


def test_a_sum_is_refused_for_a_key_that_only_an_earlier_term_has(painted, other, torch):
    wide = read(other, cameras={"cam": "top"}, delta_steps={"action": [0, 1]})
    rows = ff.Dataset.from_episodes([{"z": np.zeros(3)}], array_type="numpy")
    with pytest.warns(UserWarning, match=r"no window in source 0 .*window of 2 in source 3"):
        read(painted) + rows + rows + wide


def test_what_a_mixture_refuses_is_added_as_torch_would(painted, larger, torch):
    first = read(painted)
    for second in (
        read(larger, cameras={"cam": "top"}),
        read(painted, Weighed),
        torch.utils.data.Subset(first, [3]),
    ):
        with pytest.warns(UserWarning, match="ConcatDataset.*: (The sources cannot|Source 1)"):
            total = first + second
        assert type(total) is torch.utils.data.ConcatDataset and total[50].keys() == second[0].keys()


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (
            [{}, {"image_size": (32, 48)}],
            r"'cam' differ in size: \(64, 96\) in {0}; \(32, 48\) in {1}\. .*image_size=",
        ),
        ([{}, {"return_uint8": False}], "'cam' differ in type: uint8 in {0}; float32 in {1}"),
        ([{"channels_last": True}, {}], "channels_last: True in {0}; False in {1}"),
        (
            [{"delta_steps": {"cam": [0, 1]}}, {}],
            "'cam' differs in its window: a window of 2 in {0}; no window in {1}",
        ),
        (
            [{"delta_steps": {"action": [0]}}, {"delta_steps": {"action": [0, 1]}}],
            "of 1 in {0}; a window of 2 in {1}",
        ),
        (
            [{"image_transforms": halve}, {"image_size": (8, 8)}],
            r"after image_transforms: \(3, 32, 48\) uint8 in {0}",
        ),
    ],
)
def test_what_cannot_be_stacked_is_refused_at_once_by_name(painted, other, sources, message):
    with pytest.raises(
        BadValueError, match=message.format(rf"source 0 \({painted}\)", rf"source 1 \({other}\)")
    ):
        mixed(painted, other, sources=sources)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"weights": each}, "weights must be a number from 0 for each of the 2") for each in (
            [1], [0, 0], [1, -1], [1, float("nan")], [1, float("inf")], [1, True],
            "31", 3, [1, "2"], {0: 1, 1: 1}, {3, 1}, b"31",
        )),
        ({"weights": [1, 1], "size_power": 1}, "Leave one out"),
        ({"size_power": -1}, "size_power must be"),
        ({"samples": 0}, "samples must be a whole number"),
        ({"samples": 10**18}, "past the limit"),
        ({"rename": [None]}, "each of the 2 sources, not 1"),
        ({"rename": "top"}, "rename must be a list"),
        ({"rename": [{"top": "cam"}, None]}, r"names 'top', which source 0 \(.*\) does not have"),
        ({"rename": {"tpo": "cam"}}, "names 'tpo', which no source has"),
        ({"rename": {"top": 3}}, r"rename\['top'\] must be its new name"),
        ({"rename": {"wrist": "cam"}}, r"\['cam', 'wrist'\] would all be 'cam'"),
        ({"rename": {"top": "action_mask"}}, "the key 'action_mask', which a mixture's items need"),
        ({"rename": {"top": "task"}}, "the key 'task', which a mixture's items need"),
        ({"rename": [None, {"action": "wrist"}]}, "'wrist' differs in kind: a colour camera .*; a column"),
        ({"cameras": ["top"]}, "cameras names 'top', but after rename"),
        ({"cameras": {"a": "cam"}}, "To name them, use rename"),
        ({"image_size": {"top": (8, 8)}}, "image_size names 'top', but after rename"),
        ({"augment": "lerobot"}, "augment must be an ff.Augment"),
        ({"letterbox": True}, "letterbox pads to image_size"),
        ({"delta_steps": {"top": [0]}}, "delta_steps names 'top', but after rename"),
        ({"delta_timestamps": {"cam": [1 / 30]}}, r"source 1 .* multiple of 1/10"),
    ],
)  # fmt: skip
def test_bad_arguments(painted, other, options, message):
    with pytest.raises(ff.FramefeedError, match=message):
        mixed(painted, other, **options)


def test_bad_sources(painted, other):
    for datasets, message in [([], "is empty"), (read(painted), "must be a list"), ([[1]], "use its select")]:
        with pytest.raises(ff.FramefeedError, match=message):
            ff.Mixture(datasets)
    with pytest.raises(ff.FramefeedError, match="must be a list"):
        ff.Mixture({read(painted), read(other)}, [3, 1])
    with pytest.warns(UserWarning, match=r"source 1 .* is never read, since its share of 80 samples"):
        mixed(painted, other, [1000, 1])


def test_a_size_that_was_declared_wrongly_is_an_error_and_no_wrong_picture(painted, larger, tmp_path):
    liar = shutil.copytree(larger, tmp_path / "liar")
    edit_json(liar / "meta/info.json", lambda info: info["features"]["top"].update(shape=[64, 96, 3]))
    with pytest.raises(BadValueError, match=r"camera 'cam'.*cannot share one array"):
        epoch(mixed(painted, liar))
