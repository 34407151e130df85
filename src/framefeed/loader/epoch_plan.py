"""What one pass of a loader is to read: the loader's own order or a sampler's, from a place on."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.loader.blocks import Pool, ShuffleBuffer
from framefeed.loader.driver import Loadable
from framefeed.loader.order import Order
from framefeed.loader.prefetch import Picked
from framefeed.loader.samplers import Sampled, Sampler
from framefeed.loader.skipping import Skips
from framefeed.loader.state import Place
from framefeed.samples.indices import BatchIndices


class EpochPlan(NamedTuple):
    picked: Iterator[Picked]
    like: BatchIndices
    """What all of its picks have in common."""
    skips: Skips | None
    pool: Pool | None = None
    sampled: Sampled | None = None


def plan_epoch(
    dataset: Loadable, order: Order, sampler: Sampler | None, place: Place, rank: int, skips_damage: bool
) -> EpochPlan:
    """From this place to the end of its epoch."""
    *earlier, (deal, done) = place.legs
    like = BatchIndices(
        np.empty(0, np.int64), order.seed, place.epoch, None, skips_damage, order.draw(place.epoch)
    )
    driver = dataset.batch_driver()
    counters = driver.engine.counters
    if sampler:
        sampled = Sampled(sampler, dataset, like)
        picked = sampled.picks(earlier, deal, rank)
        skips = Skips(picked, 0, int, counters) if skips_damage else None
        return EpochPlan(islice(skips or picked, done, None), like, skips, sampled=sampled)
    share = order.share(place.epoch, earlier, deal, rank)
    picked = (share.picks(batch, like) for batch in range(done, share.batch_count))

    def sample_of(batch: int) -> int:
        return int(share.picks(batch, like).rows[0])

    def rows(positions: IntArray) -> IntArray:
        return driver.rows(like._replace(rows=positions).through(share.numbers)).rows

    skips = Skips(picked, done, sample_of, counters) if skips_damage else None
    if not isinstance(share.order, ShuffleBuffer):
        return EpochPlan(skips or picked, like, skips)
    pool = Pool(
        share.order,
        lambda batch: share.place(done + batch),
        share.batch_count - done,
        lambda index: share.batch_at(index) - done,
        rows,
    )
    return EpochPlan(skips or picked, like, skips, pool)
