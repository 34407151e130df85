"""Orders as numbers, with no dataset behind them."""

import tracemalloc
from collections import Counter
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framefeed.loader import blocks
from framefeed.loader.order import EpochSegment, Order, OwnOrder, ShardOptions, running_weights
from framefeed.samples.indices import BatchIndices
from framefeed.samples.population import Population, apportioned, random_of, shuffled
from framefeed.samples.spans import Spans
from support.released import FIRST, from_git

lengths = st.lists(st.integers(1, 40), min_size=1, max_size=5)
deals = st.builds(ShardOptions, st.integers(1, 5), st.integers(1, 9), st.booleans())
shuffles = st.sampled_from([False, True, "blocks"])


@pytest.fixture(scope="module", autouse=True)
def short_stretches():
    with mock.patch.multiple(blocks, _NUMBERS_PER_STATE=16, _STRETCH_SAMPLES=8):
        yield


@pytest.fixture(scope="module")
def released_order():
    names = {"__name__": __name__}
    exec(from_git("show", f"{FIRST}:src/framefeed/loading/order.py"), names)
    return names["Order"]


def whole(lengths):
    return Population.whole(np.cumsum([0, *lengths]))


def rounds(order, epoch, sharding, earlier=()):
    """By batch and rank, each sample's row with the count that its draw depends on."""
    layout, like = order.population.layout(order.draw(epoch)), BatchIndices(None)
    shares = [order.shard(epoch, earlier, sharding, rank) for rank in range(sharding.world_size)]

    def samples(picks):
        repeats = np.zeros_like(picks.rows) if picks.repeats is None else picks.repeats
        return list(zip(picks.rows.tolist(), repeats.tolist()))

    return [
        [samples(share.indices(batch, like).through(layout)) for share in shares]
        for batch in range(shares[0].batch_count)
    ]


def flat(rounds):
    return [sample for each in rounds for batch in each for sample in batch]


def rows(order, epoch):
    return [row for row, _ in flat(rounds(order, epoch, ShardOptions(1, 50, False)))]


@settings(max_examples=300)
@given(lengths, deals, shuffles, st.integers(1, 12), st.integers(1, 50), st.integers(0, 3))
def test_orders_are_the_released_ones(released_order, lengths, sharding, shuffle, block_size, pool, more):
    """`more` is the samples that a subclass counts beyond its rows."""
    population, samples = whole(lengths), sum(lengths) + more
    old = released_order(
        samples, sharding.batch_size, sharding.drop_last, shuffle, 7, sharding.world_size, block_size, pool
    )
    new = Order(population, samples, shuffle, 7, block_size, pool)
    for rank in range(sharding.world_size):
        expected, share = old.of_rank(rank, 2, population.episode_edges)[0], new.shard(2, [], sharding, rank)
        found = [share.indices(batch, BatchIndices(None)).rows.tolist() for batch in range(share.batch_count)]
        assert found == [expected[place].tolist() for place in old.batches(len(expected))]


@st.composite
def orders(draw):
    def source():
        population = whole(draw(lengths))
        numbers = st.lists(st.integers(0, len(population) - 1), min_size=1, max_size=30)
        return population.select(Spans.of(np.array(draw(numbers)))) if draw(st.booleans()) else population

    sources, weights = [source() for _ in range(draw(st.integers(1, 3)))], None
    if len(sources) > 1:
        shares = [draw(st.floats(0.1, 5)) for _ in sources]
        population = Population.mixed(sources, shares, draw(st.integers(1, 200)))
    else:
        (population,) = sources
        if draw(st.booleans()):
            values = np.random.default_rng(0).random(len(population)) ** 3
            weights = running_weights(values, population, len(population), "test")
    sizes = draw(st.integers(1, 8)), draw(st.integers(1, 6))
    return Order(population, len(population), draw(shuffles), 3, *sizes, weights)


@settings(max_examples=400)
@given(orders(), st.lists(st.tuples(deals, st.floats(0, 1)), max_size=3), deals)
def test_an_epoch_is_covered_once_through_any_changes_of_size(order, stops, last):
    epoch = flat(rounds(order, 1, ShardOptions(1, 7, False)))
    assert len(set(epoch)) == len(epoch) == order.samples
    earlier, seen, spare = [], [], 0
    for sharding, share in [*stops, (last._replace(drop_last=False), 1)]:
        dealt = rounds(order, 1, sharding, earlier)
        left = len(set(epoch) - set(seen))
        assert len(dealt) == sharding.batch_count(left)
        assert all(1 <= len(batch) <= sharding.batch_size for each in dealt for batch in each)
        if batches := round(share * len(dealt)):
            earlier.append(EpochSegment(sharding, batches))
            seen += flat(dealt[:batches])
            spare += (
                -left % sharding.world_size if sharding.batch_size == 1 or left < sharding.world_size else 0
            )
    assert set(epoch) <= set(seen) and len(seen) <= len(epoch) + spare


@settings(max_examples=200)
@given(deals, st.integers(0, 200))
def test_a_stream_of_unknown_length_is_dealt_in_the_same_rounds(sharding, count):
    edges = [sharding.samples_given(batches, count) for batches in range(sharding.batch_count(count) + 1)]
    expected = [list(range(a, b)) for a, b in pairwise(edges)]
    found, left = [], list(range(count))
    while length := sharding.round_length(min(len(left), sharding.round_supply)):
        found, left = [*found, left[:length]], left[length:]
    assert found[: len(expected)] == expected and sum(map(len, found)) == count


@settings(max_examples=150)
@given(
    st.lists(st.tuples(lengths, st.floats(0.05, 5)), min_size=2, max_size=4), st.integers(1, 300), shuffles
)
def test_a_mixture_keeps_its_shares_and_uses_up_each_permutation(sources, samples, shuffle):
    populations, shares = [whole(each) for each, _ in sources], [share for _, share in sources]
    order = Order(Population.mixed(populations, shares, samples), samples, shuffle, 0, 4, 3)
    epochs = [rows(order, epoch) for epoch in range(4)]
    for (first, stop), share in zip(pairwise(np.cumsum([0, *map(len, populations)])), shares):
        stream, size = [], stop - first
        for epoch in epochs:
            own = [row - first for row in epoch if first <= row < stop]
            assert abs(len(own) - samples * share / sum(shares)) < 1
            stream += own
            assert np.ptp(np.bincount(stream, minlength=size)) <= 1
        for begin in range(0, len(stream), size) if shuffle != "blocks" else ():
            assert len(set(turn := stream[begin : begin + size])) == len(turn)


def test_a_mixtures_sources_take_turns_and_its_draws_move_on():
    order = Order(Population.mixed([whole([900]), whole([100])], [1, 1], 400), 400, True, 0)
    first, second = (np.array(rows(order, epoch)) for epoch in range(2))
    assert all(10 <= (part < 900).sum() <= 40 for part in np.split(first, 8))
    assert first[first < 900].max() > 800 and not set(first[first < 900]) & set(second)


def test_a_mixture_by_blocks_takes_whole_blocks():
    order = Order(Population.mixed([whole([80] * 10), whole([80])], [1, 1], 320), 320, "blocks", 0, 8, 4)
    assert set(Counter(row // 8 for row in rows(order, 0) if row < 800).values()) == {8}


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_weights_give_each_sample_its_share(shuffle):
    population, weights = whole([60, 40]), np.tile([0, 0.1, 1, 2.9], 25)
    order = Order(population, 100, shuffle, 0, 8, 4, running_weights(weights, population, 100, "test"))
    counts = np.array([np.bincount(rows(order, epoch), minlength=100) for epoch in range(100)])
    assert (abs(counts - weights) < 1).all() and (counts.sum(axis=1) == 100).all()
    assert abs(counts.mean(axis=0) - weights).max() < 0.1 and rows(order, 0) != sorted(rows(order, 0))


def test_a_mixture_within_another_keeps_its_shares_unrounded():
    inner = Population.mixed([whole([9]), whole([9])], [1, 3], 6)
    assert Population.mixed([inner], [1], 6000).counts == [1500, 4500]


def test_shares_add_up():
    assert apportioned(10, [1, 1, 1]) == [4, 3, 3] and apportioned(7, [0, 1e-300, 1e300]) == [0, 0, 7]


@settings(max_examples=150)
@given(orders(), deals, st.floats(0, 0.99))
def test_what_an_order_foresees_is_what_it_gives_in_this_epoch_and_the_next(order, sharding, share):
    def of_epoch(epoch):
        template = BatchIndices(None, epoch=epoch, draw=order.draw(epoch))
        return OwnOrder(order, template, [EpochSegment(sharding, 0)], sharding.world_size - 1)

    count, own = sharding.batch_count(order.samples), of_epoch(0)
    first = int(share * count)
    assert own.foresee(first, 10_000) == (2 * count, True)
    given = [each.batch(number).rows.tolist() for each in (own, of_epoch(1)) for number in range(count)]
    parts = own.upcoming(first, 2 * count)
    foreseen = {pair for each, numbers in parts for pair in zip(numbers.tolist(), each.rows.tolist())}
    expected = {(number, row) for number in range(first, 2 * count) for row in given[number]}
    # A sample that comes again to even out the ranks is foreseen once.
    assert foreseen <= expected and len(expected - foreseen) <= 2


@settings(max_examples=100)
@given(st.lists(st.tuples(lengths, st.floats(0.05, 5)), min_size=1, max_size=4), st.integers(1, 300), deals)
def test_a_mixtures_order_is_its_permutations_taken_in_a_shuffled_turn(sources, samples, sharding):
    population = Population.mixed([whole(each) for each, _ in sources], [w for _, w in sources], samples)
    random = random_of(3, 2, 0)
    permutations = shuffled(random, *np.concatenate(list(population.permutation_lengths(2))).tolist())
    parts, expected = np.arange(len(sources)).repeat(population.counts), np.empty(samples, int)
    random.shuffle(parts)
    expected[parts.argsort(kind="stable")] = permutations
    with mock.patch("framefeed.loader.order._CHUNK", 16):
        for rank in range(min(samples, sharding.world_size)):
            found = Order(population, samples, True, 3).shard(2, [], sharding, rank).order
            assert found.tolist() == expected[rank :: sharding.world_size].tolist()


def test_a_mixtures_order_takes_about_a_byte_for_each_sample_of_the_other_ranks():
    samples = 8_000_000
    order = Order(Population.mixed([whole([9000]), whole([7000])], [3, 1], samples), samples, True, 0)
    tracemalloc.start()
    try:
        order.shard(0, [], ShardOptions(64, 32, False), 5)
        assert tracemalloc.get_traced_memory()[1] < 2 * samples
    finally:
        tracemalloc.stop()
