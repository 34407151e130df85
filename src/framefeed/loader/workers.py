"""Whole batches from worker processes, through torch's DataLoader, for transforms that need many cores."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from framefeed.counters import Counters
from framefeed.errors import UnavailableError, portable
from framefeed.loader.arrays import import_torch
from framefeed.loader.driver import BatchDriver, Delivered, Loadable
from framefeed.loader.look_ahead import LookAhead
from framefeed.loader.order import BatchOrder
from framefeed.samples.indices import BatchIndices


class _Pickled:
    """A value that is pickled at once, and arrives as itself.

    Left to torch, a background thread would move its tensors to shared memory. A failure there hangs the
    trainer, and a worker that is told to stop meanwhile aborts.
    """

    def __init__(self, value: Any) -> None:
        self._data = bytes(ForkingPickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _WholeBatches:
    """A dataset whose keys are whole batches. Each comes with its error, if any, and the work that it took.

    torch would bury an error's message in a traceback.
    """

    def __init__(self, dataset: Loadable, collate_fn: Callable[[Any], Any] | None) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._counting_in: int | None = None
        self._last: BatchIndices | None = None
        """It keeps the table of held frames mapped from one batch to the next."""

    def __getitem__(self, indices: BatchIndices) -> Any:
        driver, self._last = self.dataset.batch_driver(), indices
        counters = driver.engine.counters
        if self._counting_in != os.getpid():
            self._counting_in = os.getpid()
            counters._take()  # These are the parent's.
        try:
            batch, faults, is_empty = driver.read(indices, self._collate_fn is None)
            batch = self._collate_fn(batch) if self._collate_fn and not is_empty else batch
            try:
                return _Pickled(Delivered(batch, faults, is_empty)), None, counters._take()
            except (RuntimeError, OSError) as error:
                raise UnavailableError(
                    f"{driver.name}: a worker cannot put a batch in shared memory ({error}). Enlarge "
                    "/dev/shm, raise the limit on open files, or leave num_workers at 0, which needs neither."
                ) from None
        except Exception as error:
            return None, portable(error), counters._take()


class _PassSampler:
    """A sampler whose batches are set anew for each pass, so that persistent workers can stay."""

    batches: Iterable[BatchIndices] = ()

    def __iter__(self) -> Iterator[BatchIndices]:
        return iter(self.batches)


def _unchanged(value: Any) -> Any:
    return value


class Workers:
    def __init__(
        self, dataset: Loadable, collate_fn: Callable[[Any], Any] | None, options: dict[str, Any]
    ) -> None:
        self._torch = import_torch("num_workers above 0", "leave it at 0, which decodes in helper processes")
        self._batches = _WholeBatches(dataset, collate_fn)
        self._options = options
        self.batches_ahead: int = options["num_workers"] * options["prefetch_factor"]
        self._sampler = _PassSampler()
        self._generator = self._torch.Generator()
        self.seeds_from: Any = None
        """A generator that decides the workers' random numbers, in place of each pass's seed."""
        self.stop()

    def stop(self) -> None:
        """Let go of persistent workers, so that the next pass starts new ones."""
        self._transforms = self._batches.dataset.batch_driver().transforms
        self._loader = self._torch.utils.data.DataLoader(
            self._batches, batch_size=None, sampler=self._sampler, collate_fn=_unchanged, **self._options
        )

    def start(self, batches: Iterator[BatchIndices], seed: int) -> Iterator[Any]:
        if self._transforms != self._batches.dataset.batch_driver().transforms:
            self.stop()
        self._sampler.batches = batches
        self._loader.generator = self.seeds_from or self._generator.manual_seed(seed)
        received: Iterator[Any] = iter(self._loader)
        return received


def _ticketed(
    order: BatchOrder, first: int, driver: BatchDriver, look_ahead: LookAhead, delivered: list[int]
) -> Iterator[BatchIndices]:
    """A sampler's errors stay in this process, and are raised in their batch's place."""
    while (indices := order.batch(first)) is not None:
        if not isinstance(indices, Exception):
            yield indices._replace(look_ahead=look_ahead.ticket(order, driver, first, delivered[0], False))
        first += 1


class WorkersPass:
    """Used as a `PrefetchIterator`."""

    is_stalled = False

    def __init__(
        self,
        workers: Workers,
        order: BatchOrder,
        seed: tuple[int, ...],
        driver: BatchDriver,
        look_ahead: LookAhead,
    ) -> None:
        self._workers, self._order, self._seed, self._driver = workers, order, seed, driver
        self._look_ahead = look_ahead
        self._delivered = [0]
        """In a list that torch's sampler shares, since a reference to this pass would keep it alive."""
        self._received: Iterator[Any] | None = None
        self._next: int | None = None
        """The batch that torch will give next, or None if an interruption has left that unknown."""
        self.failed: int | None = None

    def read(self, number: int) -> Delivered | None:
        is_in_step, self._next = self._next == number, None
        self._delivered[0] = number
        if not is_in_step or self._received is None:
            if self._received is not None:  # A terminal's Ctrl-C ends the workers too.
                self.cancel()
                self._workers.stop()
            seed = hash((*self._seed, number)) % (1 << 63)
            batches = _ticketed(self._order, number, self._driver, self._look_ahead, self._delivered)
            self._received = self._workers.start(batches, seed)
        errors: list[Any] = [self._order.batch(number)]
        batch: Delivered | None = None
        if not isinstance(errors[0], Exception):
            try:
                batch, *errors, counts = next(self._received, (None, None, Counters()))
            except RuntimeError:  # What torch raises itself, such as a timeout, leaves the batch to come.
                self._next = number
                raise
            self._driver.engine.counters._merge(counts)
        if self._order.batch(number + 1) is None:
            self._look_ahead.end_pass(self._order, number + (batch is not None or errors[0] is not None))
        self._next = number + 1
        if errors[0] is not None:
            self.failed = number
            raise errors.pop()  # Under a name, it and its traceback would keep each other, and the workers.
        return batch

    def cancel(self) -> None:
        """torch stops its workers when their iterator is dropped."""
        self._received = None
        self._look_ahead.cancel_pass(self._order)
