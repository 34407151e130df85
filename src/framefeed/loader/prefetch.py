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
from framefeed.loader.helpers.pool import helper_pool, helpers_wanted
from framefeed.loader.helpers.process import HelperEndedError
from framefeed.loader.reader import WAITERS, BatchReader, Reader, Task
from framefeed.samples.indices import IndicesOrError

DEFAULT_PREFETCH = 2
_REMOTE_BATCHES = 8
_REMOTE_SAMPLES = 64


class PrefetchOptions(NamedTuple):
    batch_size: int
    prefetch: int | None
    collate: bool
    pin: bool
    has_users_sampler: bool
    blocks: Pool | None


@dataclass(slots=True)
class _PendingBatch:
    number: int
    indices: IndicesOrError
    task: Task | None = None
    """Once the reader has it."""
    decoded: Future[Decoded] | None = None


class PrefetchIterator:
    """Gives each batch, or raises its error, and then goes on to the next. Used by one thread."""

    def __init__(
        self,
        dataset: Loadable,
        upcoming: Iterator[IndicesOrError],
        options: PrefetchOptions,
        readers: list[Reader],
    ) -> None:
        """Each reader that it opens is put in `readers`, for the loader to wait for."""
        self._dataset, self._options, self._readers = dataset, options, readers
        self.taken = 0
        """The batches that have been given, or have failed."""
        self._upcoming = enumerate(upcoming)
        self._pending: deque[_PendingBatch] = deque()
        self._reader: Reader | None = None
        self._scope = Scope(detached=True)
        self._opened_for: tuple[int, OutputSpec] | None = None
        driver = dataset.batch_driver()
        samples, engine = driver.samples, driver.engine
        stays_here = engine.device or not all(each.can_travel() for each in driver.credentials)
        self._helpers = 0 if stays_here else helpers_wanted(samples, engine.parallelism)
        if options.blocks:
            self._helpers = min(self._helpers, 1)  # The pool is in one process.
        self._fetches_ahead = samples.source.is_remote and not options.blocks
        further = max(_REMOTE_BATCHES, _REMOTE_SAMPLES // options.batch_size) if self._fetches_ahead else 1
        self._prefetch = options.prefetch or DEFAULT_PREFETCH * max(1, self._helpers)
        # A sampler may share its random numbers with the trainer, so how far it is read ahead never varies.
        ahead = (options.prefetch or DEFAULT_PREFETCH) if options.has_users_sampler else self._prefetch
        self._indices_ahead = ahead + further

    def next_batch(self) -> Delivered | None:
        """None after the last."""
        self._read_indices()
        if not self._pending:
            return None
        try:
            driver = self._dataset.batch_driver()
            self._submit(driver)
            batch = self._batch(driver, self._pending[0])
        except Exception as error:
            if isinstance(error, HelperEndedError):
                self.cancel()
            self._drop_first()
            raise
        except BaseException:
            self.cancel()  # Such as Ctrl-C. Should the pass go on, it begins this batch again.
            raise
        self._drop_first()
        self._read_indices()
        self._submit(driver)
        return batch

    def _drop_first(self) -> None:
        pending = self._pending.popleft()
        del (
            pending.indices,
            pending.decoded,
        )  # Else an error and its traceback would keep each other, and this pass.
        self.taken += 1

    def _read_indices(self) -> None:
        self._pending += (
            _PendingBatch(*each) for each in islice(self._upcoming, self._indices_ahead - len(self._pending))
        )

    def _batch(self, driver: BatchDriver, pending: _PendingBatch) -> Delivered:
        if isinstance(pending.indices, Exception):
            raise pending.indices
        reader = self._reader
        assert reader and self._opened_for
        begun = Decoding(
            self._opened_for[1],
            lambda: reader.wait(pending.decoded),  # type: ignore[arg-type]
            lambda is_last: reader.wait(reader.next_stage(pending.number, is_last)),
        )
        return driver.read(pending.indices, self._options.collate, begun)

    def _submit(self, driver: BatchDriver) -> None:
        """Have the reader decode the first batches, and slow storage fetch the others."""
        if not self._pending:
            return
        spec = driver.output_spec(self._options.collate)
        if self._opened_for != (os.getpid(), spec):
            self._open(driver, spec)
        assert self._reader is not None
        for position, pending in enumerate(self._pending):
            is_due = position < self._depth
            if (
                isinstance(pending.indices, Exception)
                or pending.decoded
                or not (is_due or self._fetches_ahead)
            ):
                continue
            if pending.task is None:
                pending.task = Task(pending.number, driver.rows(pending.indices), next(self._arrivals, ()))
                if not is_due:
                    self._reader.plan(pending.task)
            if is_due:
                pending.decoded = self._pinning(driver, self._reader.decode(pending.task), spec)

    def _open(self, driver: BatchDriver, spec: OutputSpec) -> None:
        """At first, and again after a helper's end, a fork or a change of transforms."""
        self.cancel()
        self._scope = Scope(detached=True)
        samples, engine, blocks = driver.samples, driver.engine, self._options.blocks
        threads = engine.parallelism
        size = max(
            (
                len(pending.indices.rows)
                for pending in self._pending
                if not isinstance(pending.indices, Exception)
            ),
            default=1,
        )
        batch_bytes = min(size * samples.sample_bytes(spec.staged), spec.hold_bytes)
        depth = min(self._prefetch, self._indices_ahead)
        self._depth = max(1, self._scope.reserve(depth * batch_bytes, budget_bytes(threads)) // batch_bytes)
        count = min(self._helpers, self._depth)
        reader = helper_pool.get().open(samples, engine.counters, threads, count, spec) if count else None
        self._reader = reader or BatchReader(samples, engine, spec)
        self._readers.append(self._reader)
        self._arrivals: Iterator[list[Block]] = (
            blocks.arrivals(self._pending[0].number) if blocks else iter(())
        )
        self._opened_for = os.getpid(), spec
        for pending in self._pending:
            pending.task = pending.decoded = None

    def _pinning(self, driver: BatchDriver, decoded: Future[Decoded], spec: OutputSpec) -> Future[Decoded]:
        """The copy into pinned memory, made ahead. What a transform or `collate_fn` makes is pinned later."""
        if (
            not (self._options.pin and spec.collated and driver.array_type == "torch")
            or driver.samples.mapping
        ):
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
        if self._reader:
            self._reader.cancel()
