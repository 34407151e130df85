"""Whole batches from worker processes, through torch's DataLoader, for transforms that need many cores."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from framefeed.counters import Counters
from framefeed.errors import UnavailableError, portable
from framefeed.loader.arrays import import_torch
from framefeed.loader.driver import Delivered, Loadable
from framefeed.samples.indices import BatchIndices, IndicesOrError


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

    def __getitem__(self, indices: BatchIndices) -> Any:
        driver = self.dataset.batch_driver()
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

    def read(self, upcoming: Iterator[IndicesOrError], seed: int) -> "WorkersPass":
        if self._transforms != self._batches.dataset.batch_driver().transforms:
            self.stop()
        errors_due: deque[Exception | None] = deque()
        self._sampler.batches = _without_errors(upcoming, errors_due)
        self._loader.generator = self.seeds_from or self._generator.manual_seed(seed)
        return WorkersPass(
            iter(self._loader), errors_due, self._batches.dataset.batch_driver().engine.counters
        )


def _without_errors(
    upcoming: Iterator[IndicesOrError], errors_due: deque[Exception | None]
) -> Iterator[BatchIndices]:
    """A sampler's errors stay in this process, and are raised in their batch's place."""
    for each in upcoming:
        errors_due.append(each if isinstance(each, Exception) else None)
        if not isinstance(each, Exception):
            yield each


class WorkersPass:
    def __init__(
        self, received: Iterator[Any], errors_due: deque[Exception | None], counters: Counters
    ) -> None:
        self._received, self._errors_due, self._counters = received, errors_due, counters
        self.taken = 0

    def next_batch(self) -> Delivered | None:
        # torch reads its sampler ahead, so a batch that is still to come has its entry here already.
        errors: list[Any] = [self._errors_due[0] if self._errors_due else None]
        batch: Delivered | None = None
        if errors[0] is None:
            # What torch raises itself, such as a timeout, leaves the batch still to come.
            batch, *errors, counts = next(self._received, (None, None, Counters()))
            self._counters._merge(counts)
        if batch is not None or errors[0] is not None:
            self._errors_due.popleft()
            self.taken += 1
        if errors[0] is not None:
            raise errors.pop()  # Under a name, it and its traceback would keep each other, and the workers.
        return batch

    def cancel(self) -> None:
        """torch stops its workers when their iterator is dropped."""
        self._received = iter(())
