"""The statistics that `framefeed train` gives a policy are those of the values that it gets."""

import numpy as np

import framefeed as ff
from framefeed.integrations.lerobot.statistics import count_padding_in
from support.loading import read
from support.mixtures import other  # noqa: F401


def test_they_count_the_zeros_that_pad_a_mixtures_vectors(painted, other):  # noqa: F811
    sources = [read(painted, cameras=[]), read(other, cameras=[])]
    for each in sources:
        each.meta.stats.update(each.compute_stats())
    mixture = ff.Mixture(sources, [5, 9], [{"observation.state": None}, None], samples=140)
    count_padding_in(mixture)
    items = mixture[:]
    for key in ("action", "observation.state"):
        values, stats = np.array([item[key] for item in items], np.float64), mixture.meta.stats[key]
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(stats[name], getattr(values, name)(axis=0), rtol=1e-5)
        assert (stats["q01"][-2:] == 0).all()
