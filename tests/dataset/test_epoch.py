"""The epoch outside a loader: the one of `set_epoch`, or else the next for each of torch's passes."""

import copy
import itertools
import multiprocessing
import pickle

import pytest

import framefeed as ff
from support.loading import read

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
JITTER = ff.Augment(brightness=0.5)


def contents(items):
    return [(int(item["index"]), item["cam"].tobytes()) for item in items]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_persistent_workers_follow_the_epoch(painted, torch, method):
    mix = ff.Mixture([read(painted), read(painted)], weights=[3, 1], samples=8, augment=JITTER)
    plain = read(painted, augment=JITTER).select(range(4))
    both = torch.utils.data.ConcatDataset([mix, plain])
    loader = torch.utils.data.DataLoader(
        both, 4, num_workers=1, persistent_workers=True, multiprocessing_context=method, collate_fn=list
    )
    seen = []
    for epoch in range(3):
        if epoch:  # The workers start before the first call.
            mix.set_epoch(epoch)
            plain.set_epoch(10 * epoch)
        seen.append(contents(item for batch in loader for item in batch))
        assert seen[-1] == contents(mix[:] + plain[:])
    assert len({tuple(each[:8]) for each in seen}) == len({tuple(each[8:]) for each in seen}) == 3


@pytest.mark.parametrize(
    "copy_of", [copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d)), lambda d: d.select([0])]
)
def test_a_copy_takes_the_epoch_along_and_then_has_its_own(painted, copy_of):
    dataset = read(painted, augment=JITTER)
    dataset.set_epoch(1)
    first, copied = contents(dataset[:1]), copy_of(dataset)
    dataset.set_epoch(2)
    second = contents(dataset[:1])
    assert contents(copied[:1]) == first != second
    copied.set_epoch(3)
    assert contents(dataset[:1]) == second


def test_a_forked_rank_does_not_move_its_parents_workers(painted, torch):
    dataset = read(painted, augment=JITTER).select([0])
    expected = contents(dataset[:])
    rank = multiprocessing.get_context("fork").Process(target=dataset.set_epoch, args=(5,))
    rank.start()
    rank.join()
    (batch,) = torch.utils.data.DataLoader(dataset, num_workers=1, collate_fn=list)
    assert rank.exitcode == 0 and contents(batch) == expected


def test_an_epoch_past_64_bits_is_refused(painted):
    with pytest.raises(ff.FramefeedError, match="at most"):
        read(painted).set_epoch(1 << 64)


def mixture(painted):
    """An epoch has 10 of the first source's 50 samples."""
    return ff.Mixture([read(painted), read(painted)], weights=[1, 1], samples=20, augment=JITTER)


def epochs_of(dataset, *epochs):
    """What `set_epoch` gives."""
    dataset = copy.copy(dataset)
    return [dataset.set_epoch(epoch) or sorted(contents(dataset[:])) for epoch in epochs]


def one_pass(loader):
    return sorted(contents(item for batch in loader for item in batch))


class ItemByItem:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, ItemByItem])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_each_pass_of_torchs_loader_is_the_next_epoch(painted, torch, wrap, options):
    mix = mixture(painted)
    loader = torch.utils.data.DataLoader(wrap(mix), 6, shuffle=True, collate_fn=list, **options)
    seen = [one_pass(loader) for _ in range(3)]
    seen += [
        one_pass(torch.utils.data.DataLoader(wrap(mix), 6, collate_fn=list, **options)) for _ in range(2)
    ]
    assert seen == epochs_of(mix, *range(5))
    assert sorted(contents(mix[:])) == seen[0]
    mix.set_epoch(1)
    assert one_pass(loader) == one_pass(loader) == seen[1]


def test_spawned_workers_that_read_item_by_item_move_on_from_the_samplers_epoch(painted, torch):
    wrapped = torch.utils.data.ConcatDataset([mix := mixture(painted)])
    sampler = torch.utils.data.DistributedSampler(wrapped, 1, 0)
    sampler.set_epoch(7)
    spawned = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(wrapped, 8, sampler=sampler, collate_fn=list, **spawned)
    assert [one_pass(loader) for _ in range(3)] == epochs_of(mix, 7, 8, 9)


def test_another_loader_and_single_items_do_not_disturb_a_loaders_epochs(painted, torch):
    mix = mixture(painted)
    training, evaluation = (torch.utils.data.DataLoader(mix, 7, collate_fn=list) for _ in range(2))
    seen = []
    for _ in range(3):
        seen.append(one_pass(training))
        one_pass(evaluation), [mix[n] for n in range(20)]
    assert seen == epochs_of(mix, 0, 1, 2)


def test_direct_calls_of_getitems_move_on_and_so_do_varying_offsets(painted):
    mix = mixture(painted)
    seen = [one_pass(mix.__getitems__(range(at, at + 5)) for at in range(0, 20, 5)) for _ in range(3)]
    assert seen == epochs_of(mix, 0, 1, 2)
    dataset = read(painted, delta_steps={"cam": lambda _, __, random: (random * 1e6).astype(int)[:, None]})
    assert len({int(dataset.__getitems__([3])[0]["cam_steps"][0]) for _ in range(4)}) == 4
    assert len({int(dataset[3]["cam_steps"][0]) for _ in range(4)}) == 1


def test_an_item_of_a_subclass_with_getitems_does_not_move(painted):
    class Batched(ff.LeRobotDataset):
        def __getitems__(self, indices):
            return super().__getitems__(indices)

    dataset = read(painted, Batched, augment=JITTER)
    assert contents([dataset[3]]) == contents([dataset[3]])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_sampler_reaches_every_sample(painted, torch, workers):
    sampler = itertools.cycle(range(20))
    loader = torch.utils.data.DataLoader(
        mixture(painted), 5, sampler=sampler, num_workers=workers, collate_fn=list
    )
    items = [item for batch in itertools.islice(loader, 4 * 10) for item in batch]
    assert {int(item["index"]) for item in items if item["dataset_index"] == 0} == set(range(50))


def test_a_loader_that_is_made_anew_goes_on(painted, in_process):
    def first_pass(dataset, epoch=None, shuffle=True, **options):
        loader = dataset.to_dataloader(10, shuffle, collate_fn=list, **options)
        if epoch is not None:
            loader.set_epoch(epoch)
        return contents(item for batch in loader for item in batch)

    mix = mixture(painted)
    expected = [first_pass(mix, epoch) for epoch in range(4)]
    assert first_pass(mix) == expected[0]
    assert first_pass(mix, seed=0) == first_pass(mix, seed=0) == expected[0]
    assert first_pass(mix, shuffle=False) == first_pass(mix, shuffle=False)
    next(iter(mix.to_dataloader(10, True)))
    shares = [first_pass(mix, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == sorted(expected[0])
    assert [first_pass(mix), first_pass(mix)] == expected[1:3]
    mix.set_epoch(3)
    assert first_pass(mix) == first_pass(mix) == first_pass(mix, seed=0) == expected[3]
