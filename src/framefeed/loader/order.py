"""A loader's own order, and how an order is divided among ranks.

The order is a pure function of the seed, the epoch, and how the epoch has been sharded so far.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, check_unmasked
from framefeed.engine.plan import group_edges
from framefeed.errors import BadValueError
from framefeed.loader.blocks import ShuffleBuffer
from framefeed.samples.indices import BatchIndices, IndicesOrError
from framefeed.samples.population import Blocks, Draw, Population, random_of, shuffled
from framefeed.samples.spans import Spans, counting, edges_of

_CHUNK = 1 << 17
_CHEAP_SHUFFLE = 8


class ShardOptions(NamedTuple):
    """How samples are divided among ranks. Each round gives every rank one batch.

    Saved loader states rest on this never changing. A rank that is one sample short of a last batch takes it
    from the round before. A sample is repeated only where that round has none to spare.
    """

    world_size: int
    batch_size: int
    drop_last: bool

    @property
    def round_size(self) -> int:
        return self.world_size * self.batch_size

    @property
    def _kept_for_last(self) -> int:
        return self.world_size if min(self.world_size, self.batch_size) > 1 and not self.drop_last else 0

    def batch_count(self, samples: int) -> int:
        return samples // self.round_size if self.drop_last else -(-samples // self.round_size)

    def samples_given(self, batches: int, samples: int) -> int:
        """How many of the samples this many rounds give."""
        kept = self._kept_for_last if batches < self.batch_count(samples) else 0
        return max(0, min(batches * self.round_size, samples - kept))

    def place(self, batch: int, samples: int, own: int) -> slice:
        """Where a batch lies in a rank's `own` share of the samples."""
        last = self.batch_count(samples) - 1
        begin, end = (min(n * self.batch_size, own - (n == last)) for n in (batch, batch + 1))
        return slice(begin, max(end, begin + 1))

    @property
    def round_supply(self) -> int:
        """Where the number of samples is unknown, how many must be at hand to tell a round's length."""
        return self.round_size + self._kept_for_last

    def round_length(self, at_hand: int) -> int:
        """The samples in the next round. `at_hand` is less than `round_supply` only if no more will come."""
        return at_hand - self._kept_for_last if at_hand > self.round_size else at_hand


class EpochSegment(NamedTuple):
    """A part of an epoch that was sharded in one way. The next segment shards the samples that are left."""

    sharding: ShardOptions
    batches: int


class BatchOrder(Protocol):
    """One rank's batches in a pass, by their numbers. A call that is interrupted may be made again."""

    checksum: int | None
    """For a sharded sampler, a checksum of its first round, once that has been read."""

    @property
    def is_foreseeable(self) -> bool:
        """Whether reading it further ahead moves no random number that the program may use."""

    def batch(self, number: int) -> IndicesOrError | None:
        """None past the last."""

    def release(self, number: int) -> None:
        """`batch` will not be asked for any before this one."""

    def first_sample(self, number: int) -> tuple[int, int]:
        """This batch, or the last if there are fewer, and its first sample. That is -1 if it has none."""

    def foresee(self, first: int, samples: int) -> tuple[int, bool]:
        """Up to which batch the order is known, at most so many samples from `first`, and if that is all."""

    def upcoming(self, first: int, stop: int) -> list[tuple[BatchIndices, IntArray]]:
        """The samples of batches that are known, in a few parts, each with the number of each one's batch."""


class OwnOrder:
    """The `BatchOrder` of a loader that has no sampler. It foresees the next epoch after its own."""

    checksum: int | None = None
    is_foreseeable = True

    def __init__(
        self, order: "Order", template: BatchIndices, segments: Sequence[EpochSegment], rank: int
    ) -> None:
        self._order, self._template = order, template
        self._shard = order.shard(template.epoch, segments[:-1], segments[-1].sharding, rank)
        self._following: OwnOrder | None = None

    def batch(self, number: int) -> BatchIndices | None:
        return self._shard.indices(number, self._template) if number < self._shard.batch_count else None

    def release(self, number: int) -> None:
        """It keeps none."""

    def first_sample(self, number: int) -> tuple[int, int]:
        number = min(number, self._shard.batch_count - 1)
        return number, int(self._shard.indices(number, self._template).rows[0])

    def foresee(self, first: int, samples: int) -> tuple[int, bool]:
        sharding, total = self._shard.sharding, self._shard.batch_count
        # To know a rank's part of the next epoch, the samples of all ranks must be shuffled.
        if self._order.samples <= _CHEAP_SHUFFLE * samples:
            total += sharding.batch_count(self._order.samples)
        stop = first + max(1, samples // sharding.batch_size)
        return min(stop, total), stop >= total

    def upcoming(self, first: int, stop: int) -> list[tuple[BatchIndices, IntArray]]:
        shard, count, parts = self._shard, self._shard.batch_count, []
        if first < (end := min(stop, count)):
            place = slice(shard.place(first).start, shard.place(end - 1).stop)
            numbers = (np.arange(place.start, place.stop) // shard.sharding.batch_size).clip(first, end - 1)
            numbers[-1] = end - 1
            parts.append((self._template._replace(rows=shard.numbers.at(shard.positions(place))[0]), numbers))
        if stop > count:
            if self._following is None:
                epoch, segments = self._template.epoch + 1, [EpochSegment(shard.sharding, 0)]
                template = self._template._replace(epoch=epoch, draw=self._order.draw(epoch))
                self._following = OwnOrder(self._order, template, segments, shard.rank)
            parts += [(each, numbers + count) for each, numbers in self._following.upcoming(0, stop - count)]
        return parts


class RankShard(NamedTuple):
    """One rank's batches in one segment of an epoch."""

    sharding: ShardOptions
    rank: int
    samples: int
    """The samples of all ranks together."""
    order: "IntArray | ShuffleBuffer"
    """Positions in `numbers`."""
    numbers: Spans
    is_spare: bool
    """Whether there are fewer samples than ranks, and an earlier rank has this one's."""

    @property
    def batch_count(self) -> int:
        return self.sharding.batch_count(self.samples)

    def place(self, batch: int) -> slice:
        return self.sharding.place(batch, self.samples, self.order.size)

    def positions(self, place: slice) -> IntArray:
        return self.order.at(place) if isinstance(self.order, ShuffleBuffer) else self.order[place]

    def indices(self, batch: int, template: BatchIndices) -> BatchIndices:
        place = self.place(batch)
        positions = self.positions(place)
        # A sample that only evens out the ranks' batch counts gets a draw of its own.
        is_again = self.is_spare or (batch and self.place(batch - 1).stop > place.start)
        repeats = np.full(len(positions), self.rank + batch) if is_again else None
        return template._replace(rows=positions, repeats=repeats).through(self.numbers)


@dataclass(frozen=True, eq=False)
class Order:
    """The order of every epoch. Saved loader states rest on it never changing."""

    population: Population
    samples: int
    """A subclass may count other samples than its population has."""
    shuffle: bool | str
    seed: int
    block_size: int = 64
    pool_blocks: int = 32
    weights: NDArray[np.float64] | None = None
    """The running total of the weights, which ends at `samples`."""

    @cached_property
    def checksum(self) -> int | None:
        """A checksum of the selection, mixture or weights, if there are any."""
        if self.weights is not None:
            return zlib.crc32(self.weights.data, self.population.checksum)
        return None if self.population.is_whole else self.population.checksum

    @property
    def is_random(self) -> bool:
        return bool(self.shuffle) or self.weights is not None or not self.population.is_fixed

    def draw(self, epoch: int) -> Draw:
        is_pooled = self.weights is not None and not (
            self.population.is_fixed and len(self.weights) == self.samples
        )
        return Draw(self.seed, epoch, self.block_size if self.shuffle == "blocks" else 1, is_pooled)

    def shard(
        self, epoch: int, earlier: Sequence[EpochSegment], sharding: ShardOptions, rank: int
    ) -> RankShard:
        numbers, left = self._numbers(epoch), self.samples
        for segment in earlier:
            left -= segment.sharding.samples_given(segment.batches, left)
        if self.shuffle == "blocks" and left:
            is_spare = rank * left // sharding.world_size == (rank - 1) * left // sharding.world_size
            return RankShard(
                sharding,
                rank,
                left,
                self._shuffle_buffer(epoch, numbers, earlier, sharding, rank),
                numbers,
                is_spare,
            )
        first = self.samples - left + rank % max(1, left)
        if self.shuffle or self.weights is not None:
            order = self._shuffled(epoch, first, sharding.world_size)
            order = np.ascontiguousarray(order)  # Lets go of the other ranks' shares.
        else:
            order = np.arange(first, self.samples, sharding.world_size)
        return RankShard(sharding, rank, left, order, numbers, rank >= left)

    def _numbers(self, epoch: int) -> Spans:
        """The epoch's samples. With weights, each comes as often as its share says, to within one."""
        if self.weights is None:
            return Spans.range(0, self.samples)
        offset = random_of(self.seed, epoch, 0, 0).random_sample()
        counts = np.diff((self.weights + offset).astype(np.int64).clip(0, self.samples), prepend=0)
        again = np.flatnonzero(counts > 1)
        numbers, copies = again.repeat(counts[again] - 1), counting(1, counts[again] - 1)
        by_copy = copies.argsort(kind="stable")
        return Spans.joined([Spans.where(counts > 0), Spans.of(numbers[by_copy], copies[by_copy])])

    def _shuffled(self, epoch: int, first: int, step: int) -> Any:
        """Every `step`th sample of the epoch's order, from `first` on.

        A mixture's sources alternate at random, and each uses up a permutation before it repeats. The
        permutations are made one after another, and never all kept.
        """
        random, counts = random_of(self.seed, epoch, 0), self.population.counts
        is_counted_alike = self.weights is None and self.samples == len(self.population)
        lengths = np.concatenate(list(self.population.permutation_lengths(epoch)))
        if not is_counted_alike or (len(counts) == 1 and len(lengths) <= 1):
            return shuffled(random, self.samples)[first::step]
        dtype = np.int32 if self.samples < 1 << 31 else np.int64
        if len(counts) == 1:
            places = np.arange(first, self.samples, step, dtype=dtype)
            return _pick_permuted(random, lengths, places)
        for _ in _permutations(random, lengths):  # The sources are shuffled with the numbers after these.
            pass
        sources = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
        random.shuffle(sources)
        order, next_places = np.empty(len(sources[first::step]), dtype), edges_of(counts)[:-1]
        for begin in range(0, self.samples, _CHUNK):
            chunk = sources[begin : begin + _CHUNK]
            sizes, places = np.bincount(chunk, minlength=len(counts)), np.empty(len(chunk), dtype)
            places[chunk.argsort(kind="stable")] = counting(next_places, sizes)
            next_places += sizes
            done = len(range(first, begin, step))
            own = places[first + done * step - begin :: step]
            order[done : done + len(own)] = own
        sources = chunk = sources[first::step].copy()  # This lets go of the other ranks' sources.
        rising = sources.argsort(kind="stable")
        order[rising] = _pick_permuted(random_of(self.seed, epoch, 0), lengths, order[rising])
        return order

    def _shuffle_buffer(
        self, epoch: int, numbers: Spans, earlier: Sequence[EpochSegment], sharding: ShardOptions, rank: int
    ) -> ShuffleBuffer:
        population = self.population
        is_counted_alike = self.samples == len(population)
        rows = population.layout(self.draw(epoch)).take(numbers) if is_counted_alike else numbers
        blocks = Blocks.of(rows, population.grid(self.block_size)).shuffled(random_of(self.seed, epoch, 0))

        def buffer_of(segment: int, rank: int, world_size: int) -> ShuffleBuffer:
            random = random_of(self.seed, epoch, 1 + rank, *([segment] if segment else []))
            return ShuffleBuffer(blocks, rank, world_size, self.pool_blocks, random)

        for number, (old, batches) in enumerate(earlier):
            is_left = np.zeros(blocks.positions.size, bool)
            for each in range(old.world_size):
                theirs = buffer_of(number, each, old.world_size)
                theirs.mark_left(old.place(batches - 1, len(is_left), theirs.size).stop, is_left)
            blocks = blocks.where(is_left)
        return buffer_of(len(earlier), rank, sharding.world_size)


def _permutations(random: np.random.RandomState, lengths: IntArray) -> Iterator[tuple[int, Any]]:
    """`shuffled(random, *lengths)` in pieces. Each comes with where it begins, and counts from there."""
    edges = edges_of(lengths)
    for first, stop in pairwise(group_edges(edges[:-1] // _CHUNK).tolist()):
        yield int(edges[first]), shuffled(random, *lengths[first:stop].tolist())


def _pick_permuted(random: np.random.RandomState, lengths: IntArray, rising: Any) -> Any:
    """Replace rising places in `shuffled(random, *lengths)` with the numbers that lie there."""
    done = 0
    for begin, piece in _permutations(random, lengths):
        own = rising[done:][: rising[done:].searchsorted(rising.dtype.type(begin + len(piece)))]
        own -= begin
        own[:] = piece[own]
        own += begin
        done += len(own)
    return rising


def running_weights(weights: Any, population: Population, samples: int, source: str) -> NDArray[np.float64]:
    """In a mixture with shares of its own, there is a weight for each sample of each source in turn."""
    check_unmasked(weights, f"{source}: weights", "Give its filled(0).")
    try:
        is_listed = hasattr(weights, "shape") or isinstance(weights, Mapping | Set)
        values = np.asarray(weights if is_listed else list(weights), np.float64)
    except (TypeError, ValueError, RuntimeError):
        values = np.empty(())
    is_numbered = population.is_fixed and (values.shape == (samples,) or len(population.parts) == 1)
    sizes = population.counts if is_numbered else [part.size for part in population.parts]
    if values.shape != (count := samples if is_numbered else sum(sizes),):
        raise BadValueError(
            f"{source}: weights must be {count} numbers, one for each sample in turn.",
            remedy="Give a list, an array, or a detached tensor on the CPU.",
        )
    if not (is_usable := (values >= 0) & (values < np.inf)).all():
        at = int(is_usable.argmin())
        raise BadValueError(
            f"{source}: weights must be finite and from 0, but weights[{at}] is {values[at]}."
        )
    if not values.any():
        raise BadValueError(f"{source}: all weights are 0, so there is no sample to give.")
    if not population.has_shares or samples != len(population):
        return _running(values, samples)
    shares = []
    for own, count, before in zip(
        np.split(values, np.cumsum(sizes)[:-1]), population.counts, edges_of(population.counts)
    ):
        if count and not own.any():
            cause = f"{source}: all weights of one source are 0, so it cannot have its share."
            raise BadValueError(cause, remedy="Give that source a weight of 0 in the mixture.")
        shares.append(before + (_running(own, count) if count else np.zeros(len(own))))
    return np.concatenate(shares)


def _running(weights: NDArray[np.float64], samples: int) -> NDArray[np.float64]:
    total: NDArray[np.float64] = (weights / weights.max()).cumsum()
    total /= total[-1]
    total *= samples
    return total
