"""A pass that decodes ahead of its trainer: how far, and in which processes."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from framefeed.executor import Scope, budget_bytes, call, result_of
from framefeed.loader.arrays import as_array_type, pinned
from framefeed.loader.batch import Decoded, OutputSpec
from framefeed.loader.blocks import Block, Pool
from framefeed.loader.driver import BatchDriver, Decoding, Delivered, Loadable
from framefeed.loader.helpers.helper import HelperEndedError
from framefeed.loader.helpers.pool import crew, helpers_wanted
from framefeed.loader.reader import WAITERS, BatchReader, Reader, Task
from framefeed.samples.indices import BatchIndices

DEFAULT_PREFETCH = 2
_REMOTE_BATCHES = 8
_REMOTE_SAMPLES = 64

Picked = BatchIndices | Exception
"""A batch's samples, or why the sampler could not give them."""


class Settings(NamedTuple):
    batch_size: int
    prefetch: int | None
    collate: bool
    pin: bool
    has_users_sampler: bool
    blocks: Pool | None


@dataclass(slots=True)
class _Turn:
    number: int
    picks: Picked
    task: Task | None = None
    """Once the feed has it."""
    decoded: Future[Decoded] | None = None


class PrefetchIterator:
    """Gives each batch, or raises its error, and then goes on to the next. Used by one thread."""

    def __init__(
        self, dataset: Loadable, picked: Iterator[Picked], settings: Settings, feeds: list[Reader]
    ) -> None:
        """Each feed that it opens is put in `feeds`, for the loader to wait for."""
        self._dataset, self._settings, self._feeds = dataset, settings, feeds
        self.taken = 0
        """The batches that have been given, or have failed."""
        self._picked = enumerate(picked)
        self._turns: deque[_Turn] = deque()
        self._feed: Reader | None = None
        self._scope = Scope(detached=True)
        self._opened_for: tuple[int, OutputSpec] | None = None
        driver = dataset.batch_driver()
        samples, engine = driver.samples, driver.engine
        stays_here = engine.device or not all(each.can_travel() for each in driver.credentials)
        self._helpers = 0 if stays_here else helpers_wanted(samples, engine.parallelism)
        if settings.blocks:
            self._helpers = min(self._helpers, 1)  # The pool is in one process.
        self._fetches_ahead = samples.source.is_remote and not settings.blocks
        further = max(_REMOTE_BATCHES, _REMOTE_SAMPLES // settings.batch_size) if self._fetches_ahead else 1
        self._prefetch = settings.prefetch or DEFAULT_PREFETCH * max(1, self._helpers)
        # A sampler may share its random numbers with the trainer, so how far it is read ahead never varies.
        ahead = (settings.prefetch or DEFAULT_PREFETCH) if settings.has_users_sampler else self._prefetch
        self._picked_ahead = ahead + further

    def next_batch(self) -> Delivered | None:
        """None after the last."""
        self._pick()
        if not self._turns:
            return None
        try:
            driver = self._dataset.batch_driver()
            self._feed_turns(driver)
            batch = self._batch(driver, self._turns[0])
        except Exception as error:
            if isinstance(error, HelperEndedError):
                self.cancel()
            self._end_turn()
            raise
        except BaseException:
            self.cancel()  # Such as Ctrl-C. Should the pass go on, it begins this batch again.
            raise
        self._end_turn()
        self._pick()
        self._feed_turns(driver)
        return batch

    def _end_turn(self) -> None:
        turn = self._turns.popleft()
        del turn.picks, turn.decoded  # Else an error and its traceback would keep each other, and this pass.
        self.taken += 1

    def _pick(self) -> None:
        self._turns += (_Turn(*each) for each in islice(self._picked, self._picked_ahead - len(self._turns)))

    def _batch(self, driver: BatchDriver, turn: _Turn) -> Delivered:
        if isinstance(turn.picks, Exception):
            raise turn.picks
        feed = self._feed
        assert feed and self._opened_for
        begun = Decoding(
            self._opened_for[1],
            lambda: feed.wait(turn.decoded),  # type: ignore[arg-type]
            lambda is_last: feed.wait(feed.next_stage(turn.number, is_last)),
        )
        return driver.read(turn.picks, self._settings.collate, begun)

    def _feed_turns(self, driver: BatchDriver) -> None:
        """Have the feed decode the first batches, and slow storage fetch the others."""
        if not self._turns:
            return
        form = driver.output_spec(self._settings.collate)
        if self._opened_for != (os.getpid(), form):
            self._open(driver, form)
        assert self._feed is not None
        for position, turn in enumerate(self._turns):
            is_due = position < self._depth
            if isinstance(turn.picks, Exception) or turn.decoded or not (is_due or self._fetches_ahead):
                continue
            if turn.task is None:
                turn.task = Task(turn.number, driver.rows(turn.picks), next(self._arrivals, ()))
                if not is_due:
                    self._feed.plan(turn.task)
            if is_due:
                turn.decoded = self._pinning(driver, self._feed.decode(turn.task), form)

    def _open(self, driver: BatchDriver, form: OutputSpec) -> None:
        """At first, and again after a helper's end, a fork or a change of transforms."""
        self.cancel()
        self._scope = Scope(detached=True)
        samples, engine, blocks = driver.samples, driver.engine, self._settings.blocks
        threads = engine.parallelism
        size = max(
            (len(turn.picks.rows) for turn in self._turns if not isinstance(turn.picks, Exception)), default=1
        )
        batch_bytes = min(size * samples.sample_bytes(form.staged), form.hold_bytes)
        depth = min(self._prefetch, self._picked_ahead)
        self._depth = max(1, self._scope.reserve(depth * batch_bytes, budget_bytes(threads)) // batch_bytes)
        count = min(self._helpers, self._depth)
        feed = crew.get().open(samples, engine.counters, threads, count, form) if count else None
        self._feed = feed or BatchReader(samples, engine, form)
        self._feeds.append(self._feed)
        self._arrivals: Iterator[list[Block]] = blocks.arrivals(self._turns[0].number) if blocks else iter(())
        self._opened_for = os.getpid(), form
        for turn in self._turns:
            turn.task = turn.decoded = None

    def _pinning(self, driver: BatchDriver, decoded: Future[Decoded], form: OutputSpec) -> Future[Decoded]:
        """The copy into pinned memory, made ahead. What a transform or `collate_fn` makes is pinned later."""
        if not (self._settings.pin and form.collated and driver.array_type == "torch"):
            return decoded
        cuda = sys.modules["torch"].cuda
        device = cuda.current_device() if cuda.is_initialized() else -1

        def pin() -> Decoded:
            plain = result_of(decoded)
            with cuda.device(device):
                columns, pictures = (
                    {k: pinned(as_array_type(v, "torch")) for k, v in part.items()} for part in plain[:2]
                )
            return plain._replace(columns=columns, pictures=pictures)

        with self._scope.entered():
            return call(WAITERS, pin).future

    def cancel(self) -> None:
        """See Note [Finalisers only signal]."""
        self._scope.cancel()
        self._opened_for = None
        if self._feed:
            self._feed.cancel()
