"""A pass that decodes ahead of its trainer: how far, and in which processes."""

import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from framefeed.errors import UnavailableError
from framefeed.executor import POLL_S, Scope, budget_bytes, call, result_of
from framefeed.loader.arrays import as_array_type, pinned
from framefeed.loader.batch import Decoded, OutputSpec
from framefeed.loader.driver import BatchDriver, Decoding, Delivered, Loadable
from framefeed.loader.helpers.pool import helper_pool, helpers_wanted
from framefeed.loader.helpers.process import HelperEndedError
from framefeed.loader.look_ahead import LookAhead
from framefeed.loader.order import BatchOrder
from framefeed.loader.reader import WAITERS, BatchReader, Reader, Task
from framefeed.samples.indices import IndicesOrError

DEFAULT_PREFETCH = 2
_REMOTE_BATCHES = 8
_REMOTE_SAMPLES = 64
# Later batches wait in ordinary memory, since pinned memory is scarce and the GPU's is the trainer's.
_MOVED_AHEAD = 2


class PrefetchOptions(NamedTuple):
    batch_size: int
    prefetch: int | None
    collate: bool
    pin: bool
    timeout_s: float
    look_ahead: LookAhead


def usual_ahead(prefetch: int | None, batch_size: int, is_remote: bool) -> int:
    """How many batches of indices are read ahead, with so many being decoded."""
    return (prefetch or DEFAULT_PREFETCH) + (
        max(_REMOTE_BATCHES, _REMOTE_SAMPLES // batch_size) if is_remote else 1
    )


class TimedOutError(UnavailableError):
    """A batch has not come within the loader's `timeout`."""


@dataclass(slots=True)
class _PendingBatch:
    number: int
    indices: IndicesOrError
    task: Task | None = None
    """Once the reader has it."""
    decoded: Future[Decoded] | None = None
    is_moving: bool = False


class PrefetchIterator:
    """Gives each batch, or raises its error, while later ones are decoded. Used by one thread."""

    def __init__(
        self,
        dataset: Loadable,
        order: BatchOrder,
        options: PrefetchOptions,
        readers: list[Reader],
    ) -> None:
        """Each reader that it opens is put in `readers`, for the loader to wait for."""
        self._dataset, self._options, self._readers = dataset, options, readers
        self._order = order
        self.failed: int | None = None
        """The last batch that has raised an error of its own."""
        self.is_stalled = False
        """Whether the last wait timed out."""
        self._next: int | None = None
        """The first of `_pending`, or None if an interruption may have left that in any state."""
        self._pending: deque[_PendingBatch] = deque()
        self._reader: Reader | None = None
        self._scope = Scope(detached=True)
        self._opened_for: tuple[int, OutputSpec] | None = None
        driver = dataset.batch_driver()
        samples, engine = driver.samples, driver.engine
        stays_here = engine.may_use_nvdec or not all(each.can_travel() for each in driver.credentials)
        self._parallelism = engine.parallelism
        self._helpers = 0 if stays_here else helpers_wanted(samples, self._parallelism)
        self._fetches_ahead = samples.source.is_remote
        self._prefetch = options.prefetch or DEFAULT_PREFETCH * max(1, self._helpers)

    @property
    def _indices_ahead(self) -> int:
        # A sampler may share its random numbers with the trainer, so how far it is read ahead never varies.
        ahead = self._prefetch if self._order.is_foreseeable else self._options.prefetch
        return usual_ahead(ahead, self._options.batch_size, self._fetches_ahead)

    def read(self, number: int) -> Delivered | None:
        """None past the last. Any exception leaves the batch to be read again, unless it is `failed`."""
        try:
            return self._read(number, is_alone=False)
        except HelperEndedError:
            pass
        try:  # Any batch may have ended the helper, so this one is now read with no other beside it.
            return self._read(number, is_alone=True)
        except HelperEndedError as error:
            self.failed = number
            raise HelperEndedError(
                f"{error}, the second to end while reading batch {number}.",
                remedy="If memory ran out, lower batch_size or cache. The next batch starts a new helper.",
            ) from None

    def _read(self, number: int, is_alone: bool) -> Delivered | None:
        is_in_step, self._next = self._next == number, None
        if not is_in_step:
            self.cancel()
            self._pending = deque()
        driver = self._dataset.batch_driver()
        self._submit(driver, number, is_alone)
        if not self._pending:
            return None
        if self._pending[0].decoded:
            try:
                self._wait(self._pending[0].decoded)
            except TimedOutError:
                self._next = None if is_alone else number
                raise
        try:
            batch = self._batch(driver, self._pending.popleft())
        except (HelperEndedError, TimedOutError):
            raise
        except Exception:
            self.failed, self._next = number, None if is_alone else number + 1
            raise
        if not is_alone:
            self._submit(driver, number + 1, is_alone)
            self._next = number + 1
        return batch

    def _wait(self, future: Future[Any]) -> None:
        """Until it is done, whether or not with an error."""
        reader, timeout_s = self._reader, self._options.timeout_s
        assert reader
        deadline = time.monotonic() + (timeout_s or math.inf)
        while not future.done():
            reader.pass_on_warnings()  # One may say why the wait is long.
            reader.check()
            if time.monotonic() > deadline:
                self.is_stalled = True
                raise self._timed_out()
            with suppress(TimeoutError):
                future.exception(POLL_S)
        self.is_stalled = False
        reader.pass_on_warnings()
        if isinstance(future.exception(), HelperEndedError):  # A subclass must not meet it as its own.
            reader.check()

    def _timed_out(self) -> TimedOutError:
        name = self._dataset.batch_driver().name
        return TimedOutError(
            f"{name}: no batch came within the timeout of {self._options.timeout_s:g} s.",
            kind="timeout",
            remedy="Check the storage, or raise the timeout. The next call waits for the same batch.",
        )

    def _batch(self, driver: BatchDriver, pending: _PendingBatch) -> Delivered:
        reader, results = self._reader, list[Any]([pending.decoded])
        assert reader and self._opened_for

        def next_stage(is_last: bool) -> Any:
            results.append(reader.next_stage(pending.number, is_last))
            self._wait(results[-1])
            return results.pop().result()

        try:
            if isinstance(pending.indices, Exception):
                raise pending.indices
            assert pending.task
            rows = pending.task.indices.rows
            begun = Decoding(rows, self._opened_for[1], lambda: results.pop().result(), next_stage)
            return driver.read(pending.indices, self._options.collate, begun)
        finally:  # Else an error and its traceback would keep each other, and this pass.
            del pending.indices, pending.decoded

    def _submit(self, driver: BatchDriver, first: int, is_alone: bool) -> None:
        """Have the reader decode a few batches from `first` on, and have slow storage fetch some more."""
        for number in range(first + len(self._pending), first + (1 if is_alone else self._indices_ahead)):
            if (indices := self._order.batch(number)) is None:
                break
            self._pending.append(_PendingBatch(number, indices))
        if not self._pending:
            return self._options.look_ahead.end_pass(self._order, first)
        spec = driver.output_spec(self._options.collate, self._parallelism)
        if self._opened_for != (os.getpid(), spec):
            self._open(driver, spec)
        elif not self._options.prefetch:
            wanted = self._options.look_ahead.batches_to_fill(self._parallelism, driver.samples, self._size)
            if wanted > self._prefetch:
                self._prefetch = wanted
                self._reserve(driver, spec)
        assert self._reader is not None
        for position, pending in enumerate(self._pending):
            is_due = position < self._depth
            if pending.decoded or not (is_due or self._fetches_ahead):
                continue
            if pending.task is None:
                pending.task = self._task(driver, pending, is_alone)
                if pending.task and not is_due:
                    self._reader.plan(pending.task)
            if pending.task and is_due:
                pending.decoded = self._reader.decode(pending.task)
        if move := self._mover(driver, spec):
            for pending in islice(self._pending, _MOVED_AHEAD):
                if pending.decoded and not pending.is_moving:
                    pending.decoded = self._moving(pending.decoded, move, bool(driver.samples.mapping))
                    pending.is_moving = True

    def _task(self, driver: BatchDriver, pending: _PendingBatch, is_alone: bool) -> Task | None:
        if isinstance(pending.indices, Exception):
            return None
        try:
            indices = driver.rows(pending.indices)
        except Exception as error:  # The user's function for offsets raised it.
            pending.indices = error
            return None
        look_ahead, number, delivered = self._options.look_ahead, pending.number, self._pending[0].number
        if not is_alone and (
            ticket := look_ahead.ticket(self._order, driver, number, delivered, self._fetches_ahead)
        ):
            indices = indices._replace(look_ahead=ticket)
        return Task(number, indices)

    def _open(self, driver: BatchDriver, spec: OutputSpec) -> None:
        """At first, and again after an interruption, a helper's end, a fork or a change of transforms."""
        self.cancel()
        self._scope = Scope(detached=True)
        samples, engine = driver.samples, driver.engine
        threads = engine.parallelism
        batches = [each.indices for each in self._pending if not isinstance(each.indices, Exception)]
        self._size = max((len(each.rows) for each in batches), default=1)
        self._reserve(driver, spec)
        count = min(self._helpers, self._depth)
        try:
            arguments = samples, engine.counters, threads, count, spec, self._options.timeout_s
            reader = helper_pool.get().open(*arguments) if count else None
        except TimeoutError:
            raise self._timed_out() from None
        self._reader = reader or BatchReader(samples, engine, spec)
        self._readers.append(self._reader)
        self._opened_for = os.getpid(), spec
        for pending in self._pending:
            pending.task = pending.decoded = None
            pending.is_moving = False

    def _reserve(self, driver: BatchDriver, spec: OutputSpec) -> None:
        """Settle how many batches decode ahead: those that are wanted, as far as the budget holds them."""
        batch_bytes = min(self._size * driver.samples.sample_bytes(spec.staged), spec.hold_bytes)
        wanted = min(self._prefetch, self._indices_ahead) * batch_bytes
        self._depth = max(1, self._scope.reserve(wanted, budget_bytes(self._parallelism)) // batch_bytes)

    def _mover(self, driver: BatchDriver, spec: OutputSpec) -> Callable[[Any], Any] | None:
        """What copies an array ahead of the trainer: to the GPU, or into pinned memory."""
        if device := driver.engine.device:
            return device.send
        if not (self._options.pin and spec.collated and driver.array_type == "torch"):
            return None
        cuda = sys.modules["torch"].cuda
        current = cuda.current_device() if cuda.is_initialized() else -1

        def pin(array: Any) -> Any:
            with cuda.device(current):
                return pinned(as_array_type(array, "torch"))

        return pin

    def _moving(
        self, decoded: Future[Decoded], move: Callable[[Any], Any], is_mapped: bool
    ) -> Future[Decoded]:
        """Columns that a user's function is yet to get are moved later, as is what a transform makes."""

        def moved() -> Decoded:
            plain = result_of(decoded)
            columns = {key: each if is_mapped else move(each) for key, each in plain.columns.items()}
            return plain._replace(columns=columns, pictures={k: move(v) for k, v in plain.pictures.items()})

        with self._scope.entered():
            return call(WAITERS, moved).future

    def cancel(self) -> None:
        """See Note [Finalisers only signal]."""
        self._scope.cancel()
        self._opened_for = None
        if self._reader:
            self._options.look_ahead.cancel_pass(self._order)
            self._reader.cancel()
