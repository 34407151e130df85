"""`dataset.set_epoch`, which must reach torch's persistent workers and nothing else."""

import copy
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
