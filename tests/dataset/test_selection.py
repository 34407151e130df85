"""What `select` takes. The conformance suite has what it gives."""

import itertools

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadIndexError, BadTypeError, BadValueError


@pytest.mark.parametrize("indices", [range(10**12), itertools.count()], ids=["range", "endless"])
def test_far_too_many_numbers_are_refused_before_they_are_listed(indices):
    dataset = ff.Dataset.from_episodes([{"action": np.arange(100_000)}], array_type="numpy")
    assert len(dataset.select(range(100_000))) == len(dataset.select([True] * 100_000)) == 100_000
    with pytest.raises(BadIndexError, match="It has 100000 samples"):
        dataset.select(indices)


def test_hidden_values_of_a_masked_array_never_count():
    dataset = ff.Dataset.from_episodes([{"reward": np.array([1, 2, 3, 99, 5])}], array_type="numpy")
    is_good = np.ma.masked_equal(dataset.column("reward"), 99) > 2
    for indices in is_good, np.ma.masked_equal([0, 1, 2], 1):
        with pytest.raises(BadValueError, match="masked array"):
            dataset.select(indices)
    assert dataset.select(is_good.filled(False)).column("reward").tolist() == [3, 5]
    assert dataset.select(np.ma.array([4, 0])).column("reward").tolist() == [5, 1]
    mapped = dataset.map_columns(lambda batch: batch | {"known": np.ma.masked_equal(batch["reward"], 99)})
    assert mapped[2]["known"] == 3
    with pytest.raises(BadValueError, match="'known' as a masked array"):
        mapped[3]


def test_a_column_is_chosen_by_one_name():
    with pytest.raises(BadTypeError, match="the name of one column"):
        ff.Dataset.from_episodes([{"action": np.arange(3)}], array_type="numpy").column(["action"])


def test_a_mapped_column_has_the_machines_byte_order():
    table = np.array([10, 20, 300], ">i2")
    dataset = ff.Dataset.from_episodes([{"action": np.arange(3)}], array_type="numpy")
    column = dataset.map_columns(lambda batch: batch | {"goal": table[batch["index"]]}).column("goal")
    assert column.dtype == np.int16 and column.tolist() == [10, 20, 300]
