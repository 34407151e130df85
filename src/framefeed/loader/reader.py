"""A pass's batches in the process that decodes them, which is a helper or the trainer's own."""

import weakref
from collections import defaultdict
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

from framefeed.engine.engine import LONG_GOP, Engine, Stores
from framefeed.executor import Job, Scope, ThreadPool, call, next_priority
from framefeed.loader.batch import Batch, Decoded, OutputSpec, SkippingBatch, Stage, plan_batch
from framefeed.samples.indices import BatchIndices
from framefeed.samples.samples import Samples

# Planning a remote batch waits for the indexes of its new files, so several are planned at once.
_LOCAL_PLANNERS = ThreadPool("planning", 1)
_REMOTE_PLANNERS = ThreadPool("planning", 4)
WAITERS = ThreadPool("waiting", 256)
"""Its threads only wait for other thread pools, and hand the results on."""
_read_before: weakref.WeakSet[Samples] = weakref.WeakSet()
"""The datasets that have had a pass in this process."""


class Task(NamedTuple):
    number: int
    indices: BatchIndices


class Reader(Protocol):
    """What a pass asks of a `BatchReader`, wherever that runs. Tasks come in order."""

    @property
    def is_done(self) -> bool:
        """Whether it has been cancelled, and nothing of it runs."""

    def plan(self, task: Task) -> None:
        """Set slow storage fetching a batch, some time before it is decoded."""

    def decode(self, task: Task) -> Future[Decoded]: ...

    def next_stage(self, number: int, is_last: bool) -> Future[Stage]: ...

    def check(self) -> None:
        """Raise `HelperEndedError` if one of its processes has ended."""

    def pass_on_warnings(self) -> None:
        """Give the warnings of its processes on the caller's thread, where the caller's filters apply."""

    def cancel(self) -> None:
        """See Note [Finalisers only signal]."""

    def close(self) -> None:
        """Cancel, and wait until nothing of it runs."""


class BatchReader:
    """Called by one thread at a time."""

    def __init__(self, samples: Samples, engine: Engine, spec: OutputSpec) -> None:
        self._samples, self._engine, self._spec = samples, engine, spec
        self._stores = Stores(finish_gops=LONG_GOP)
        self._planners = _REMOTE_PLANNERS if samples.source.is_remote else _LOCAL_PLANNERS
        self.scope = Scope(detached=True)
        self._priorities: dict[int, int] = defaultdict(next_priority)
        self._planned: dict[int, Job[Batch | SkippingBatch]] = {}
        self._staging: dict[int, Job[Batch | SkippingBatch]] = {}
        self._last: Task | None = None
        """It keeps the table of held frames mapped from one batch to the next."""
        self._first: Job[None] | None = None
        """Later batches are planned once it ends. It does not keep the first."""

    @property
    def is_done(self) -> bool:
        return self.scope.stopped and self.scope.is_idle

    def plan(self, task: Task) -> None:
        priority = self._priorities[task.number]
        self._last = task
        with self.scope.entered():
            plan = partial(self._plan, task.indices)
            self._planned[task.number] = job = call(self._planners, plan, priority, self._first)
            # Later batches would open their files at the cost of the one that the trainer waits for.
            self._first = self._first or call(self._planners, lambda: None, priority, job)

    def _plan(self, indices: BatchIndices) -> Batch | SkippingBatch:
        return plan_batch(self._samples, self._engine, indices, self._spec, self._stores)

    def decode(self, task: Task) -> Future[Decoded]:
        is_cold = self._first is None and self._samples not in _read_before
        if task.number not in self._planned:
            self.plan(task)
        planned, priority = self._planned.pop(task.number), self._priorities.pop(task.number)
        if self._spec.staged:
            self._staging[task.number] = planned
        with self.scope.entered():
            job = call(WAITERS, partial(self._decode, task.number, planned, priority), priority, planned)
            if is_cold:
                # The next batches have files to open. That is all Python, and would keep the interpreter from
                # this one's decoding. In later passes they are better planned at once, for their bytes' sake.
                self._first = call(self._planners, lambda: None, priority, job)
                _read_before.add(self._samples)
            return job.future

    def _decode(self, number: int, planned: Job[Batch | SkippingBatch], priority: int) -> Decoded:
        if not (decoded := planned.wait().decode(priority)).stages:
            self._staging.pop(number, None)
        return decoded

    def next_stage(self, number: int, is_last: bool) -> Future[Stage]:
        batch = self._staging[number].wait()
        # Any earlier batch that is still here has failed.
        self._staging = {n: job for n, job in self._staging.copy().items() if n >= number + is_last}
        with self.scope.entered():
            return call(WAITERS, batch.next_stage).future

    def check(self) -> None:
        """It has no other process."""

    pass_on_warnings = check

    def cancel(self) -> None:
        self.scope.cancel()
        # Dropping a plan cancels the reads that it has announced.
        self._planned, self._staging, self._last = {}, {}, None

    def close(self) -> None:
        self.cancel()
        self.scope.drain()
