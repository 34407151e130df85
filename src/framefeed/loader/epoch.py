"""One pass of a loader: which batches it reads, and how they are handed over and counted."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadIndexError, BadTypeError, warn_of
from framefeed.loader.arrays import pinned
from framefeed.loader.batch import is_damage
from framefeed.loader.driver import Delivered, Loadable
from framefeed.loader.look_ahead import LookAhead
from framefeed.loader.order import BatchOrder, Order, OwnOrder, ShardOptions
from framefeed.loader.prefetch import PrefetchIterator, PrefetchOptions, usual_ahead
from framefeed.loader.ranks import RankCheck
from framefeed.loader.reader import Reader
from framefeed.loader.samplers import Sampler, SamplerOrder, SamplerState
from framefeed.loader.skipping import SkipTracker
from framefeed.loader.state import EpochPosition, Progress
from framefeed.loader.trainers import RoundSplit, SplitOrder
from framefeed.loader.workers import Workers, WorkersPass
from framefeed.samples.indices import BatchIndices


class PassOptions(NamedTuple):
    """All that a pass takes from its loader, as it is when the pass begins."""

    dataset: Loadable
    order: Order
    sampler: Sampler | None
    sampler_state: SamplerState
    rank: int
    sharding: ShardOptions
    split: RoundSplit | None
    """Under accelerate, `sharding` makes rounds of all ranks' samples, and this takes a batch from each."""
    ranks: tuple[int, int]
    """The rank and the world size, whether there is a `split` or not."""
    rank_check: RankCheck
    skips_damage: bool
    collate_fn: Callable[[list[dict[str, Any]]], Any] | None
    pin: bool
    prefetch: int | None
    timeout_s: float
    workers: Workers | None
    look_ahead: LookAhead

    def start_from(self, position: EpochPosition) -> EpochPosition:
        """The position, with the sampler's state and the sharding that a pass from it would have."""
        if self.sampler:
            state = self.sampler_state._replace(checksum=position.sampler_state.checksum)
            position = position._replace(sampler_state=state)
        return position.sharded_by(self.sharding)


class _RunningPass(NamedTuple):
    order: BatchOrder
    reader: PrefetchIterator | WorkersPass
    template: BatchIndices
    """Indices of no sample, with the fields that all of the epoch's batches have in common."""
    skips: SkipTracker | None


def _start(options: PassOptions, position: EpochPosition, readers: list[Reader]) -> _RunningPass:
    dataset, own, sampler, rank = options.dataset, options.order, options.sampler, options.rank
    epoch, driver = position.epoch, dataset.batch_driver()
    template = BatchIndices(
        np.empty(0, np.int64), own.seed, epoch, None, options.skips_damage, own.draw(epoch)
    )
    order: BatchOrder
    batch_size, look_ahead = options.sharding.batch_size, options.look_ahead
    batch_size //= options.split.world_size if options.split else 1
    if sampler:
        ahead = usual_ahead(options.prefetch, batch_size, driver.samples.source.is_remote)
        ahead = options.workers.batches_ahead if options.workers else ahead
        order = SamplerOrder(sampler, dataset, template, position.segments, rank, ahead)
    else:
        order = OwnOrder(own, template, position.segments, rank)
    if options.split:
        order = SplitOrder(order, options.split)
    look_ahead.begin_pass(order, position.segments[-1].batches)
    skips = SkipTracker(order, driver.engine.counters) if options.skips_damage else None
    if options.workers:
        workers = WorkersPass(options.workers, order, (own.seed, epoch, options.ranks[0]), driver, look_ahead)
        return _RunningPass(order, workers, template, skips)
    prefetching = PrefetchOptions(
        batch_size, options.prefetch, options.collate_fn is None, options.pin, options.timeout_s, look_ahead
    )
    return _RunningPass(order, PrefetchIterator(dataset, order, prefetching, readers), template, skips)


# Note [Ctrl-C loses nothing]
# A signal's handler may raise between any two statements of the trainer's thread. So a pass counts a batch
# in the statement before it returns it, where Python runs no handler. All that comes earlier can be done
# again: orders and readers are asked for a batch by its number, and an interrupted reader starts over.
class Batches:
    """One pass of a loader. Nothing is read until the first batch is asked for."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, progress: Progress, options: Callable[[], PassOptions], closing: list[Reader]) -> None:
        """`options` is called when the pass begins. At its end, readers that still work go to `closing`."""
        self._running: _RunningPass | None = None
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

    def _begin(self) -> _RunningPass:
        if self._token is None:
            self._position = self._progress.position
            self._token = self._progress.current_pass = object()
        self._options = options = self._get_options()
        self._position = position = options.start_from(self._position)
        self._has_begun = True
        self._first = self._number = position.segments[-1].batches
        self._gave_nothing = position.segments == ((options.sharding, 0),)
        """Whether the epoch has yet to give a sample."""
        sampler, has_ranks = options.sampler, options.ranks[1] > 1
        self._has_peers = has_ranks or sampler is not None
        """Whether other ranks may count on its number of batches. A sampler may be sharding by itself."""
        self._is_sharded = has_ranks and (sampler is None or sampler.is_sharded)
        return _start(options, position, self._readers)

    def __next__(self) -> Any:
        """See Note [Ctrl-C loses nothing]."""
        if self._is_closed:
            raise StopIteration
        running = self._running = self._running or self._begin()
        self._compare(running.order, self._number, (self._number - self._first).bit_count() <= 1)
        try:
            while (batches := self._read(running, self._number)) is not None:
                self._check_sampler(running.order)
                self._compare(running.order, self._number + 1, False)
                position = self._position.after(self._number + 1)
                progress = self._progress if self._is_current else Progress()
                self._number, progress.position = self._number + 1, position
                if batches:
                    return batches[0]
        except StopIteration as error:
            raise RuntimeError("Code that the loader calls raised StopIteration.") from error
        self._compare(running.order, self._number + 1, True)
        for each in self._readers:
            each.close()
        self.close()
        if self._is_current:
            self._progress.go_to(self._progress.position.epoch + 1)
            self._progress.finished_passes[self._options.ranks] = self._progress.position.epoch
        if self._is_sharded:
            self._options.rank_check.end_pass(self._options.ranks[1])
        if running.skips and self._gave_nothing:
            running.skips.refuse_if_any()
        raise StopIteration

    def last_round(self) -> tuple[bool, int]:
        """Whether the batch just given was the last, and if it was split off a round, that round's length."""
        if not (self._running and self._is_current) or self._running.order.batch(self._number) is not None:
            return False, -1
        order = self._running.order
        whole = order.rounds.batch(self._number - 1) if isinstance(order, SplitOrder) else None
        return True, len(whole.rows) if isinstance(whole, BatchIndices) else -1

    def _read(self, running: _RunningPass, number: int) -> list[Any] | None:
        """The batch in a list, which is empty if it lost every sample. None past the last."""
        order, reader, template, skips = running
        order.release(number)
        is_finishing = False
        try:
            if (delivered := reader.read(number)) is None:
                return None
            if skips:
                skips.report(number, [delivered.faults[place] for place in sorted(delivered.faults)])
            if delivered.is_empty and not (skips and self._has_peers):
                return []
            self._gave_nothing, is_finishing = False, True
            if skips and delivered.is_empty:
                return [self._finished(skips.substitute(number, partial(self._read_here, template)).batch)]
            return [delivered.batch if self._options.workers else self._finished(delivered.batch)]
        except Exception as error:
            if is_finishing or reader.failed == number:
                # The pass goes on with the next batch. Until then, a saved state keeps a sound one.
                self._number = number + 1
                order.release(self._number)
                if self._is_current and (is_damage(error) or isinstance(error, BadIndexError | BadTypeError)):
                    self._progress.position = self._position.after(number + 1)
            raise

    def _read_here(self, template: BatchIndices, numbers: IntArray, repeats: IntArray) -> Delivered:
        indices = template._replace(rows=numbers, repeats=repeats)
        return self._options.dataset.batch_driver().read(indices, self._options.collate_fn is None)

    def _finished(self, batch: Any) -> Any:
        batch = self._options.collate_fn(batch) if self._options.collate_fn else batch
        return pinned(batch) if self._options.pin else batch

    def _check_sampler(self, batches: BatchOrder) -> None:
        """Record the checksum of the sampler's order, and warn if a loaded state has another."""
        state = self._position.sampler_state
        if batches.checksum not in (None, state.checksum):
            self._position = self._position._replace(sampler_state=state._replace(checksum=batches.checksum))
            if state.checksum is not None:
                warn_of(
                    f"{self._options.dataset.batch_driver().name}: the sampler gives another order than when "
                    "the state was saved, so this epoch repeats some samples and loses others. "
                    "Seed it as it was then.",
                    stacklevel=3,
                )

    def _compare(self, batches: BatchOrder, taken: int, with_others: bool) -> None:
        """Record this rank's progress, and compare it with the next rank's if `with_others`."""
        if not self._is_sharded:
            return
        check, order = self._options.rank_check, self._options.order
        check.record(self._position.epoch, taken)
        if with_others:
            seed = order.seed if order.is_random else None
            checksum = batches.checksum if self._options.sampler else (seed, order.checksum)
            check.compare(self._position.epoch, None if checksum is None else str(checksum))

    def close(self) -> None:
        """Cancel the pass. The loader's `close` also waits for its work.

        The finaliser of a generator that yields from this calls it. See Note [Finalisers only signal].
        """
        if self._is_finalizing():  # Any module may have been emptied, and helpers end with the process.
            return
        if self._running:
            self._running.reader.cancel()
            if self._running.reader.is_stalled:  # Closing the loader must not wait for it without end.
                self._readers.clear()
        self._closing[:] = [reader for reader in (*self._closing, *self._readers) if not reader.is_done]
        self._running, self._readers, self._is_closed = None, [], True

    __del__ = close
