"""One pass of a loader: which batches it reads, and how they are handed over and counted."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import warn_of
from framefeed.loader.arrays import pinned
from framefeed.loader.blocks import Pool, ShuffleBuffer
from framefeed.loader.driver import Delivered, Loadable
from framefeed.loader.order import Order, ShardOptions
from framefeed.loader.prefetch import PrefetchIterator, PrefetchOptions
from framefeed.loader.ranks import RankCheck
from framefeed.loader.reader import Reader
from framefeed.loader.samplers import Sampler, SamplerReader, SamplerState
from framefeed.loader.skipping import SkipTracker
from framefeed.loader.state import EpochPosition, Progress
from framefeed.loader.workers import Workers, WorkersPass
from framefeed.samples.indices import BatchIndices, IndicesOrError


class PassOptions(NamedTuple):
    """All that a pass takes from its loader, as it is when the pass begins."""

    dataset: Loadable
    order: Order
    sampler: Sampler | None
    sampler_state: SamplerState
    rank: int
    sharding: ShardOptions
    rank_check: RankCheck
    skips_damage: bool
    collate_fn: Callable[[list[dict[str, Any]]], Any] | None
    pin: bool
    prefetch: int | None
    timeout_s: float
    workers: Workers | None

    def start_from(self, position: EpochPosition) -> EpochPosition:
        """The position, with the sampler's state and the sharding that a pass from it would have."""
        if self.sampler:
            state = self.sampler_state._replace(checksum=position.sampler_state.checksum)
            position = position._replace(sampler_state=state)
        return position.sharded_by(self.sharding)


class EpochPlan(NamedTuple):
    """The batches that remain in an epoch."""

    upcoming: Iterator[IndicesOrError]
    template: BatchIndices
    """Indices of no sample, with the fields that all of the epoch's batches have in common."""
    skips: SkipTracker | None
    pool: Pool | None = None
    sampler_reader: SamplerReader | None = None


def plan_epoch(options: PassOptions, position: EpochPosition) -> EpochPlan:
    dataset, order, sampler, rank = options.dataset, options.order, options.sampler, options.rank
    skips_damage = options.skips_damage
    *earlier, (sharding, done) = position.segments
    template = BatchIndices(
        np.empty(0, np.int64), order.seed, position.epoch, None, skips_damage, order.draw(position.epoch)
    )
    driver = dataset.batch_driver()
    counters = driver.engine.counters
    if sampler:
        sampler_reader = SamplerReader(sampler, dataset, template)
        upcoming = sampler_reader.batches(earlier, sharding, rank)
        skips = SkipTracker(upcoming, 0, int, counters) if skips_damage else None
        return EpochPlan(
            islice(skips or upcoming, done, None), template, skips, sampler_reader=sampler_reader
        )
    shard = order.shard(position.epoch, earlier, sharding, rank)
    upcoming = (shard.indices(batch, template) for batch in range(done, shard.batch_count))

    def sample_of(batch: int) -> int:
        return int(shard.indices(batch, template).rows[0])

    def rows(positions: IntArray) -> IntArray:
        return driver.rows(template._replace(rows=positions).through(shard.numbers)).rows

    skips = SkipTracker(upcoming, done, sample_of, counters) if skips_damage else None
    if not isinstance(shard.order, ShuffleBuffer):
        return EpochPlan(skips or upcoming, template, skips)
    pool = Pool(
        shard.order,
        lambda batch: shard.place(done + batch),
        shard.batch_count - done,
        lambda index: shard.batch_at(index) - done,
        rows,
    )
    return EpochPlan(skips or upcoming, template, skips, pool)


class Batches:
    """One pass of a loader. Nothing is read until the first batch is asked for."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, progress: Progress, options: Callable[[], PassOptions], closing: list[Reader]) -> None:
        """`options` is called when the pass begins. At its end, readers that still work go to `closing`."""
        self._running: tuple[EpochPlan, PrefetchIterator | WorkersPass] | None = None
        self._readers: list[Reader] = []
        self._has_begun = self._is_closed = False
        self._progress, self._get_options, self._closing = progress, options, closing
        if progress.current_pass is not None:
            progress.go_to(progress.position.epoch + 1)
        self._position = progress.position
        self._token: object | None = object()
        """None if this is to be whichever pass is due when it begins."""
        progress.current_pass = self._token

    def __iter__(self) -> Self:
        return self

    def follow_loader(self) -> None:
        """If this pass has not begun, let it take whichever epoch the loader is at when it does."""
        if self._is_current and not self._has_begun:
            self._token = self._progress.current_pass = None

    @property
    def _is_current(self) -> bool:
        return self._progress.current_pass is self._token

    def _begin(self) -> tuple[EpochPlan, PrefetchIterator | WorkersPass]:
        if self._token is None:
            self._position = self._progress.position
            self._token = self._progress.current_pass = object()
        self._options = options = self._get_options()
        self._position = position = options.start_from(self._position)
        self._has_begun, self._done = True, position.segments[-1].batches
        self._gave_nothing = position.segments == ((options.sharding, 0),)
        """Whether the epoch has yet to give a sample."""
        sampler, has_ranks = options.sampler, options.sharding.world_size > 1
        self._has_peers = has_ranks or sampler is not None
        """Whether other ranks may count on its number of batches. A sampler may be sharding by itself."""
        self._is_sharded = has_ranks and (sampler is None or sampler.is_sharded)
        plan = plan_epoch(options, position)
        if options.workers:
            seed = hash((plan.template.seed, plan.template.epoch, options.rank, self._done)) % (1 << 63)
            return plan, options.workers.read(plan.upcoming, seed)
        is_users = sampler is not None and not isinstance(sampler.given, Sequence | np.ndarray)
        prefetching = PrefetchOptions(
            options.sharding.batch_size,
            options.prefetch,
            options.collate_fn is None,
            options.pin,
            is_users,
            plan.pool,
        )
        return plan, PrefetchIterator(options.dataset, plan.upcoming, prefetching, self._readers)

    def __next__(self) -> Any:
        if self._is_closed:
            raise StopIteration
        plan, reader = self._running = self._running or self._begin()
        skips = plan.skips
        # This comes before the batch, so that a warning that is raised as an error loses no batch.
        self._compare(plan, reader.taken, reader.taken.bit_count() <= 1)
        try:
            while delivered := reader.next_batch():
                if skips:
                    skips.report([delivered.faults[place] for place in sorted(delivered.faults)])
                if not delivered.is_empty:
                    self._gave_nothing = False
                    return delivered.batch if self._options.workers else self._finished(delivered.batch)
                if skips and self._has_peers:
                    self._gave_nothing = False
                    number, read = self._done + reader.taken - 1, partial(self._read_here, plan.template)
                    return self._finished(skips.substitute(number, read).batch)
        except StopIteration as error:
            raise RuntimeError("Code that the loader calls raised StopIteration.") from error
        finally:
            self._compare(plan, reader.taken, False)
            self._check_sampler(plan)
            if self._is_current:
                self._progress.position = self._position.after(self._done + reader.taken)
        self._compare(plan, reader.taken + 1, True)
        for each in self._readers:
            each.close()
        self.close()
        if self._is_current:
            self._progress.go_to(self._progress.position.epoch + 1)
        if skips and self._gave_nothing:
            skips.refuse_if_any()
        raise StopIteration

    def _read_here(self, template: BatchIndices, numbers: IntArray, repeats: IntArray) -> Delivered:
        indices = template._replace(rows=numbers, repeats=repeats)
        return self._options.dataset.batch_driver().read(indices, self._options.collate_fn is None)

    def _finished(self, batch: Any) -> Any:
        batch = self._options.collate_fn(batch) if self._options.collate_fn else batch
        return pinned(batch) if self._options.pin else batch

    def _check_sampler(self, plan: EpochPlan) -> None:
        """Record the checksum of the sampler's order, and warn if a loaded state has another."""
        state = self._position.sampler_state
        if plan.sampler_reader and plan.sampler_reader.checksum not in (None, state.checksum):
            self._position = self._position._replace(
                sampler_state=state._replace(checksum=plan.sampler_reader.checksum)
            )
            if state.checksum is not None:
                warn_of(
                    f"{self._options.dataset.batch_driver().name}: the sampler gives another order than when "
                    "the state was saved, so this epoch repeats some samples and loses others. "
                    "Seed it as it was then.",
                    stacklevel=3,
                )

    def _compare(self, plan: EpochPlan, taken: int, with_others: bool) -> None:
        """Record this rank's progress, and compare it with the next rank's if `with_others`."""
        if not self._is_sharded:
            return
        check, order = self._options.rank_check, self._options.order
        check.record(self._position.epoch, self._done + taken)
        if with_others:
            seed = order.seed if order.is_random else None
            checksum = plan.sampler_reader.checksum if plan.sampler_reader else (seed, order.checksum)
            check.compare(self._position.epoch, None if checksum is None else str(checksum))

    def close(self) -> None:
        """Cancel the pass. The loader's `close` also waits for its work.

        The finaliser of a generator that yields from this calls it. See Note [Finalisers only signal].
        """
        if self._is_finalizing():  # Any module may have been emptied, and helpers end with the process.
            return
        if self._running:
            self._running[1].cancel()
        self._closing[:] = [reader for reader in (*self._closing, *self._readers) if not reader.is_done]
        self._running, self._readers, self._is_closed = None, [], True

    __del__ = close
