"""Weights by sample within a mixture's shares, and saved states of a dataset that has grown."""

import json
from collections import Counter

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadValueError, FramefeedError
from support.datasets import make_dataset


def rows(*lengths):
    return ff.Dataset.from_episodes([{"action": np.zeros(each)} for each in lengths], array_type="numpy")


def samples(loader):
    return [
        pair for batch in loader for pair in zip(batch["dataset_index"].tolist(), batch["index"].tolist())
    ]


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize(
    ("shares", "count", "expected"), [([3, 1], None, 30), ([1, 1], None, 20), ([1, 3], 16, 4)]
)
def test_each_source_keeps_its_share(shuffle, shares, count, expected):
    mixture = ff.Mixture([rows(20), rows(20)], shares, samples=count)
    weights = np.concatenate([np.arange(20) % 2, 100 * (np.arange(20) >= 18)])
    ranks = [mixture.to_dataloader(3, shuffle, weights=weights, rank=rank, world_size=2) for rank in (0, 1)]
    for _ in range(2):
        seen = Counter(samples(ranks[0]) + samples(ranks[1]))
        first = {index: times for (source, index), times in seen.items() if source == 0}
        assert sum(first.values()) == expected and all(index % 2 for index in first)
        assert max(first.values()) - min(first.values()) <= 1
        assert seen[1, 18] == seen[1, 19] == (len(mixture) - expected) // 2


def test_weights_must_leave_each_source_something():
    mixture = ff.Mixture([rows(4), rows(6)], [1, 1], samples=8)
    with pytest.raises(BadValueError, match="must be 10 numbers"):
        mixture.to_dataloader(weights=np.ones(8))
    with pytest.raises(BadValueError, match="cannot have its share"):
        mixture.to_dataloader(weights=[0] * 4 + [1] * 6)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: dataset.select(slice(1, None))])
def test_a_state_from_between_epochs_holds_after_growth(wrap):
    before, grown = (wrap(each).to_dataloader(4, True) for each in (rows(8), rows(8, 5)))
    batches = iter(before)
    states = [(next(batches), before.state_dict())[1] for _ in range(2)]
    assert list(batches) == []
    grown.set_epoch(1)
    expected = [batch["index"].tolist() for batch in grown]
    for state in states[1], before.state_dict():
        grown.load_state_dict(state)
        assert [batch["index"].tolist() for batch in grown] == expected
    with pytest.raises(BadValueError, match=r"mid-epoch.*saved between epochs"):
        grown.load_state_dict(states[0])
    with pytest.raises(BadValueError, match="samples="):
        before.load_state_dict(grown.state_dict())


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_first_episode_that_is_still_being_recorded_is_named(tmp_path, version):
    info = json.loads((make_dataset(tmp_path / "whole", version, videos=()) / "meta/info.json").read_text())
    (tmp_path / "new/meta").mkdir(parents=True)
    (tmp_path / "new/meta/info.json").write_text(json.dumps(info | {"total_episodes": 0, "total_frames": 0}))
    with pytest.raises(FramefeedError, match="first is still being recorded"):
        ff.LeRobotDataset(tmp_path / "new", array_type="numpy")
