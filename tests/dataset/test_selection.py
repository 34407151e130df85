"""What `select` takes. The conformance suite has what it gives."""

import itertools

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadIndexError


@pytest.mark.parametrize("indices", [range(10**12), itertools.count()], ids=["range", "endless"])
def test_far_too_many_numbers_are_refused_before_they_are_listed(indices):
    dataset = ff.Dataset.from_episodes([{"action": np.arange(100_000)}], array_type="numpy")
    assert len(dataset.select(range(100_000))) == len(dataset.select([True] * 100_000)) == 100_000
    with pytest.raises(BadIndexError, match="It has 100000 samples"):
        dataset.select(indices)
