"""Selections, weights, shared samplers, and states that go on at another size. Ranks here are arguments."""

import json
import pickle
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import framefeed as ff
from support.datasets import code
from support.loading import checked, halve, read
from support.media import painted_numbers

pytestmark = pytest.mark.usefixtures("in_process")
BLOCKS = {"shuffle": "blocks", "block_size": 4, "pool_blocks": 3}


def flat(batches):
    return [index for batch in batches for index in batch]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def run_legs(new_loader, legs, look=checked):
    """Each leg is a world size, a batch size and how many batches it takes."""
    seen, state = [], None
    for world_size, batch_size, batches in legs:
        loaders = [new_loader(batch_size, rank=rank, world_size=world_size) for rank in range(world_size)]
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.set_epoch(1)
        taken = [look(islice(loader, batches)) for loader in loaders]
        assert len(set(map(len, taken))) == 1 and all(saved(each) == saved(loaders[0]) for each in loaders)
        seen, state = seen + flat(flat(taken)), saved(loaders[0])
    assert (state["epoch"], state["batches"], state.get("earlier")) == (2, 0, None)
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        BLOCKS,
        {"weights": np.arange(50) % 3},
        {"weights": np.arange(50) % 3, **BLOCKS},
        {"sampler": [*range(49, -1, -1), 7, 7], "shard_sampler": True},
    ],
    ids=["in order", "shuffled", "blocks", "weights", "weighted blocks", "sampler"],
)
def test_samples_and_their_draws_stay_the_same_through_two_changes_of_size(painted, options):
    dataset = read(painted, cameras=["cam"], augment=ff.Augment(brightness=0.5, crop_scale=(0.5, 1)))

    def look(batches):
        return [[(int(n), picture.tobytes()) for n, picture in zip(b["index"], b["cam"])] for b in batches]

    def new(batch_size, **ranks):
        return dataset.to_dataloader(batch_size, **options, **ranks)

    whole = run_legs(new, [(1, 8, None)], look)
    assert len(set(whole)) == len(whole) >= 50
    assert sorted(run_legs(new, [(2, 4, 2), (3, 3, 1), (3, 3, 1), (2, 5, None)], look)) == sorted(whole)


def test_a_version_1_state_goes_on_at_another_size(painted):
    order = {"samples": 50, "batch_size": 8, "drop_last": False, "shuffle": True, "seed": 5}
    order |= {"world_size": 1, "block_size": 64, "pool_blocks": 32}
    loader = read(painted).to_dataloader(3, True, seed=5, rank=1, world_size=2)
    loader.load_state_dict({"version": 1, "epoch": 2, "batches": 5, "order": order})
    assert checked(loader) == [[17, 25, 29], [34, 5]]


def test_a_stored_version_2_state_resumes(painted):
    order = {"samples": 50, "batch_size": 3, "drop_last": False, "seed": 5, "world_size": 3, **BLOCKS}
    earlier = [{"world_size": 2, "batch_size": 4, "drop_last": False, "batches": 2}]
    state = {"version": 2, "epoch": 1, "batches": 1, "order": order, "earlier": earlier, "choice": 3907968104}
    loader = read(painted).to_dataloader(4, seed=5, weights=np.arange(50) % 3, rank=1, world_size=2, **BLOCKS)
    loader.load_state_dict(state)
    assert checked(loader) == [[19, 20, 47, 11], [23, 16, 38, 5], [34, 38, 40, 35], [41]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "not a loader state"),
        ({"choice": 1}, "another selection, mixture or weights"),
        ({"shard_sampler": True}, "shard_sampler=True"),
        ({"batches": 8}, "batch 8 of 7"),
        ({"earlier": [{"world_size": 1, "batch_size": 48, "batches": 1}], "batches": 2}, "batch 2 of 1"),
        ({"earlier": [3]}, "world_size must be"),
        ({"sampler": {"epoch": "3"}}, "damaged"),
        ({"earlier": "x"}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(painted, change, message):
    loader = read(painted).to_dataloader(8)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize("by", ["sampler", "batch_sampler"])
def test_a_distributed_sampler_resumes_in_its_own_epoch(painted, torch, by):
    dataset, data = read(painted), torch.utils.data

    def new(world_size=2, batch_size=4):
        sampler = data.DistributedSampler(dataset, world_size, 1)
        given = {"batch_size": batch_size, "sampler": sampler}
        given = given if by == "sampler" else {by: data.BatchSampler(sampler, batch_size, False)}
        return sampler, dataset.to_dataloader(**given, rank=1, world_size=world_size)

    sampler, loader = new()
    sampler.set_epoch(3)
    batches = iter(loader)
    before, state, rest = checked(islice(batches, 2)), saved(loader), checked(batches)
    assert flat(before + rest) == list(sampler)
    for batch_size in (4, 5) if by == "sampler" else (4,):
        resumed = new(2, batch_size)[1]
        resumed.load_state_dict(state)
        assert flat(checked(resumed)) == flat(rest)
    with pytest.raises(ValueError, match="world_size=2"):
        new(3)[1].load_state_dict(state)


def test_a_sampler_that_hides_its_epoch_gets_the_one_that_the_loader_set(painted):
    class Sampler(list):
        def set_epoch(self, epoch):
            self[:] = [epoch, epoch + 1]

    loader, resumed = (read(painted).to_dataloader(sampler=Sampler([0, 1])) for _ in range(2))
    loader.set_epoch(5)
    next(iter(loader))
    resumed.load_state_dict(saved(loader))
    assert checked(resumed) == [[6]]


@pytest.mark.parametrize(("count", "batch_size"), [(50, 8), (49, 8), (17, 8), (18, 3), (2, 4), (7, 1)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_shared_sampler_is_covered_in_equal_batch_counts(painted, count, batch_size, drop_last):
    dataset, options = read(painted), {"shard_sampler": True, "world_size": 3, "drop_last": drop_last}
    loaders = [dataset.to_dataloader(batch_size, sampler=range(count), rank=n, **options) for n in range(3)]
    taken = list(map(checked, loaders))
    assert {len(each) for each in taken} == {len(loaders[0])}
    seen = flat(flat(taken))
    assert sorted(set(seen)) == list(range(count - count % (3 * batch_size) * drop_last))
    assert len(seen) == len(set(seen)) or batch_size == 1 or count < 3


def test_a_shared_batch_sampler_keeps_its_batches_apart(painted):
    dataset, batches = read(painted), [[0, 1], [2], [3, 4], [5, 6, 7, 8, 9]]
    options = {"batch_sampler": batches, "shard_sampler": True, "world_size": 3}
    taken = [checked(dataset.to_dataloader(rank=rank, **options)) for rank in range(3)]
    assert taken == [[[0, 1], [5, 6]], [[2], [7]], [[3, 4], [8, 9]]]


def test_ranks_agree_on_torchs_random_samplers(painted, torch):
    dataset, data = read(painted), torch.utils.data
    sampler = data.RandomSampler(dataset)

    def new(batch_size, **ranks):
        torch.manual_seed(ranks["rank"])
        return dataset.to_dataloader(batch_size, sampler=sampler, shard_sampler=True, **ranks)

    assert sorted(run_legs(new, [(2, 4, 3), (3, 2, None)])) == list(range(50)) and sampler.generator is None
    loader = new(50, rank=0, world_size=1)
    assert checked(loader) != checked(loader)


def test_a_shared_samplers_generator_is_restored_and_another_order_is_noticed(painted, torch):
    dataset, data = read(painted), torch.utils.data

    def new(sampler=None):
        sampler = sampler or data.RandomSampler(dataset, generator=torch.Generator().manual_seed(0))
        return dataset.to_dataloader(8, sampler=sampler, shard_sampler=True, rank=0, world_size=2)

    loader, resumed, other = new(), new(), new(range(50))
    first, batches = checked(loader), iter(loader)
    assert checked(islice(batches, 2)) != first[:2]
    resumed.load_state_dict(saved(loader))
    other.load_state_dict(saved(loader))
    assert [checked(resumed), checked(resumed)] == [checked(batches), checked(loader)]
    with pytest.warns(UserWarning, match="another order than when the state was saved"):
        checked(other)
    with pytest.raises(ValueError, match="shards by itself"):
        new(data.DistributedSampler(dataset, 2, 0))


def test_the_rank_is_looked_up_for_each_pass(painted, monkeypatch):
    loader = read(painted).to_dataloader(25)
    assert len(checked(loader)) == len(loader) == 2
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert checked(loader) == [list(range(1, 50, 2))] and len(loader) == 1
    assert loader.sampler is None and not loader.batch_sampler


def test_a_state_from_between_epochs_leaves_a_sampler_that_was_moved_on(painted, torch):
    dataset = read(painted)
    samplers = [torch.utils.data.DistributedSampler(dataset, 2, 0) for _ in range(3)]
    loader, *resumed = (dataset.to_dataloader(25, sampler=each) for each in samplers)
    samplers[0].set_epoch(2)
    checked(loader)
    samplers[2].set_epoch(3)
    for each in resumed:
        each.load_state_dict(saved(loader))
    assert [each.epoch for each in samplers] == [2, 2, 3]


def test_a_selection_has_its_samples_with_their_whole_windows(painted, anywhere):
    dataset = read(painted, delta_steps={"cam": [0, 2]}, augment={"wrist": ff.Augment(brightness=0.5)})
    part = pickle.loads(pickle.dumps(dataset.select([40, 18, 3, -10])))
    assert len(part) == 4 and part.meta.fps == 30
    (batch,) = part.to_dataloader(4)
    frames = np.array([[7, 9], [18, 19], [3, 5], [7, 9]])
    assert painted_numbers(batch["cam"]) == code(np.array([[2], [0], [0], [2]]), frames).tolist()
    np.testing.assert_array_equal(batch["wrist"][:3], [dataset[n]["wrist"] for n in (40, 18, 3)])
    assert not np.array_equal(batch["wrist"][0], batch["wrist"][3])
    assert part.select([2, 1])[1]["index"] == 18 and part.compute_stats()["index"]["mean"] == 25.25


@pytest.mark.parametrize("options", [{"shuffle": True}, BLOCKS], ids=["shuffled", "blocks"])
def test_a_selection_by_mask_or_slice(painted, options):
    dataset = read(painted)
    for chosen in (np.arange(50) % 7 > 1, slice(45, 3, -2)):
        seen = flat(checked(dataset.select(chosen).to_dataloader(8, **options)))
        assert sorted(seen) == sorted(np.arange(50)[chosen])


def test_a_selection_has_its_own_transforms(painted):
    dataset = read(painted, image_transforms=halve)
    train, held_out = dataset.select(range(40)), dataset.select(range(40, 50))
    held_out.clear_image_transforms()
    assert [each[0]["cam"].shape[-1] for each in (dataset, train, held_out)] == [48, 48, 96]


def test_a_mixtures_offsets_may_be_a_generator_and_within_its_sources_tolerance(painted):
    sources = [read(painted, tolerance_s=0.01) for _ in range(2)]
    mixture = ff.Mixture(sources, delta_timestamps={"index": (n * 0.033 for n in range(2))})
    assert mixture[53]["index"].tolist() == [3, 4]


def test_selecting_from_a_weighted_mixture_warns(painted):
    mixture = ff.Mixture([read(painted), read(painted)], weights=[1, 3])
    with pytest.warns(UserWarning, match="select from the sources"):
        part = mixture.select([3, 90])
    part.set_epoch(4)
    assert [item["index"] for item in part[:]] == [mixture[3]["index"], mixture[90]["index"]]


class Batched(ff.LeRobotDataset):
    def __getitems__(self, indices):
        return super().__getitems__(indices)


@pytest.mark.filterwarnings("ignore:.*skip")
def test_repeats_keep_their_draws_when_a_subclass_is_called_again(painted, tmp_path):
    root = shutil.copytree(painted, tmp_path / "copy")
    (root / "videos/cam/chunk-000/file-001.mp4").unlink()
    dataset = read(root, Batched, augment=ff.Augment(brightness=0.5))
    one, four = (list(dataset.to_dataloader(n, sampler=[3, 3, 3, 40], on_error="skip")) for n in (1, 4))
    np.testing.assert_array_equal(four[0]["cam"], [batch["cam"][0] for batch in one[:3]])


class Labelled(ff.LeRobotDataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return super().__getitem__(index % 50) | {"asked": index}


@pytest.mark.parametrize("options", [{}, BLOCKS], ids=["in order", "blocks"])
def test_a_selection_gives_a_subclass_its_own_numbers(painted, options):
    part = read(painted, Labelled).select([3, 75, 20, 4]).select([1, 2, 3])
    (batch,) = part.to_dataloader(3, **options)
    assert sorted(zip(batch["asked"].tolist(), *checked([batch]))) == [(4, 4), (20, 20), (75, 25)]
    part.select([0]).set_image_transforms(halve)
    assert part[0]["cam"].shape[-1] == 96
    with pytest.warns(UserWarning, match="your subclass"):
        assert (len(part), part[0]["asked"], part.compute_stats()["index"]["max"]) == (3, 75, 25)


@pytest.mark.parametrize(
    ("indices", "kind", "message"),
    [
        ([50], IndexError, "no sample 50"),
        ([], ValueError, "no samples"),
        ([True, False], ValueError, "50 booleans"),
        ([0.5], TypeError, "integers"),
        (3, TypeError, "flat sequence"),
        ({1: True, 2: False}, TypeError, "flat sequence"),
        (slice(1.5, 3), TypeError, "flat sequence"),
        ([[1], [2, 3]], TypeError, "flat sequence"),
    ],
)
def test_a_bad_selection_is_refused(painted, indices, kind, message):
    with pytest.raises(kind, match=message) as caught:
        read(painted).select(indices)
    assert isinstance(caught.value, ff.FramefeedError)


def test_weights_say_how_often_each_sample_comes(painted):
    loader = read(painted).to_dataloader(8, weights=[0] * 40 + [1] * 5 + [4] * 5)
    assert Counter(flat(checked(loader))) == {n: 2 if n < 45 else 8 for n in range(40, 50)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1] * 49}, "50 numbers"),
        ({"weights": dict.fromkeys(range(50), 1)}, "50 numbers"),
        ({"weights": "heavy"}, "50 numbers"),
        ({"weights": [1] * 49 + [-1]}, r"weights\[49\] is -1"),
        ({"weights": [np.nan] * 50}, r"weights\[0\] is nan"),
        ({"weights": [0] * 50}, "all weights are 0"),
        ({"weights": [1] * 50, "sampler": [0]}, "excludes"),
    ],
)
def test_bad_weights_are_refused(painted, options, message):
    with pytest.raises(ValueError, match=message):
        read(painted).to_dataloader(**options)
