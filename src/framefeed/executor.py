"""The one scheduler of a process: its threads, priorities, memory budget and cancellation.

Everything that runs in the background is a `Job`. What to run, and when, is policy, and lives with whoever
reads: a loader's pass, or a video that is read in order.
"""

import atexit
import fcntl
import heapq
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from framefeed import cgroups
from framefeed.arguments import number_in_environment
from framefeed.process import ProcessLocal

T = TypeVar("T")
R = TypeVar("R")

URGENT = 0
"""The priority of work that a caller is waiting for."""
next_priority = itertools.count(1).__next__
"""That of work ahead of its caller: behind all that was asked for earlier."""

MIN_BUDGET_BYTES = 1 << 30
BUDGET_BYTES_A_THREAD = 1 << 26
POLL_S = 0.05
_RETRY_S = 0.0005
_EXIT_PATIENCE_S = 0.4


class ThreadPool(NamedTuple):
    """At most `width` threads, shared by all jobs that name it. A job must not wait for its own pool."""

    purpose: str
    width: int


class BusyError(Exception):
    """An item cannot go on now, as when another thread has claimed it. It is tried again after the others."""


_Entry: TypeAlias = "tuple[int, int, Job[Any]]"
"""A job in a queue, after its priority and its place among arrivals."""


class _Current(threading.local):
    scope: "Scope | None" = None
    place: tuple[list[_Entry], _Entry] | None = None
    """The queue, and the entry in it, of an item that may be tried again."""
    gives_way = False


_current = _Current()


# Note [Finalisers only signal]
# The collector runs a finaliser on any thread, in the middle of any call, under any lock. So `cancel` takes
# no lock and waits for nothing. Only an explicit call, such as a loader's `close`, goes on to `drain`.
class Scope:
    """Work that ends together: the jobs begun in its `with` block, and all that those begin in turn."""

    def __init__(self, *, detached: bool = False) -> None:
        self._parent = None if detached else _current.scope
        self._cancelled = False
        self._running = 0
        self._executor = _executor.get()

    @property
    def stopped(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.stopped)

    @property
    def is_idle(self) -> bool:
        """Whether no thread works for it. In a forked child, none does."""
        return not self._running or self._executor.pid != os.getpid()

    def cancel(self) -> None:
        """See Note [Finalisers only signal]."""
        self._cancelled = True

    def drain(self) -> None:
        """Wait until it is idle."""
        executor = _executor.get()
        with executor.quiet:
            executor.quiet.wait_for(lambda: self.is_idle)

    @contextmanager
    def entered(self) -> Iterator[Self]:
        outer, _current.scope = _current.scope, self
        try:
            yield self
        finally:
            _current.scope = outer

    def reserve(self, wanted_bytes: int, budget_bytes: int) -> int:
        """As much as keeps all scopes' shares within the budget. It lasts until this one stops."""
        executor = _executor.get()
        with executor.lock:
            spent = sum(n for scope, n in executor.shares.items() if scope is not self and not scope.stopped)
            share = executor.shares[self] = max(0, min(wanted_bytes, budget_bytes - spent))
        return share

    def _count(self, change: int) -> None:
        self._running += change
        if self._parent is not None:
            self._parent._count(change)


class LockFreeFuture(Future[T]):
    """A future that Ctrl-C cannot leave locked, which would hang the thread that comes to settle it."""

    def __init__(self) -> None:
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._callbacks: deque[Callable[[Future[T]], object]] = deque()
        self._unsettled = threading.Lock()
        self._unsettled.acquire()

    def __repr__(self) -> str:
        return object.__repr__(self)

    def done(self) -> bool:
        return self._outcome is not None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._outcome is None and self._unsettled.acquire(True, -1 if timeout is None else timeout):
            self._unsettled.release()
        if self._outcome is None:
            raise TimeoutError
        return self._outcome[1]

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is None:
            return self._outcome[0]  # type: ignore[index,no-any-return]
        try:
            raise error
        finally:
            del self, error  # See `Job.wait`.

    def set_result(self, result: T) -> None:
        self._settle(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self._settle(None, exception)

    def _settle(self, result: Any, error: BaseException | None) -> None:
        self._outcome = result, error
        self._unsettled.release()
        self._call_back()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        self._callbacks.append(fn)
        self._call_back()

    def _call_back(self) -> None:
        while self._outcome is not None and self._callbacks:
            with suppress(IndexError):  # Another thread took the last one.
                self._callbacks.popleft()(self)


class Job(Scope, Generic[R]):
    """`function` of each item, on a pool's threads, until one call fails. Lower priorities go first.

    `future` gets a result once all are done, or the first error once none is running. With `after`, it
    begins only when that job has ended, however it did.
    """

    def __init__(
        self,
        pool: ThreadPool,
        function: Callable[[T], R],
        items: Iterable[T],
        priority: int = URGENT,
        after: "Job[Any] | None" = None,
    ) -> None:
        super().__init__()
        self.future = LockFreeFuture[R]()
        self._function: Any = function
        self._items: deque[Any] = deque(items)
        self._threads = 0
        self._result: Any = None
        self._error: BaseException | None = None
        executor = self._executor
        if after is None:
            executor.submit(pool, priority, self)
        else:
            # Handed on one by one, a long chain of cancelled jobs needs no deep stack.
            after.future.add_done_callback(lambda _: executor.enqueue(pool, priority, self))

    def cancel(self) -> None:
        super().cancel()
        self._items.clear()

    def wait(self) -> R:
        try:
            return result_of(self.future)
        except BaseException:
            self.cancel()
            raise
        finally:
            del self  # Else an error's traceback and this job keep each other, and a batch, alive.

    def _work(self, queue: list[_Entry], entry: _Entry) -> None:
        """Take items until there are none, or a more urgent job heads the queue."""
        _current.scope, _current.place = self, (queue, entry)
        while not self.stopped:
            try:
                item = self._items.popleft()
            except IndexError:
                break
            try:
                self._result = self._function(item)
            except BusyError:
                self._items.append(item)
                time.sleep(_RETRY_S)
            except BaseException as error:
                # Its frames hold memory, and reads that go on until they are dropped.
                traceback.clear_frames(error.__traceback__)
                self._error = self._error or (None if isinstance(error, CancelledError) else error)
                self._cancelled = True
            if queue[:1] != [entry]:
                break
        _current.scope = _current.place = item = None

    def _finish(self) -> None:
        result, error = self._result, self._error or (CancelledError() if self.stopped else None)
        self._function = self._result = self._error = None
        self._items.clear()
        if error is None:
            self.future.set_result(result)
        else:
            self.future.set_exception(error)


class _Threads:
    """A pool's queue, and the threads that serve it. They start on demand."""

    def __init__(self) -> None:
        self.queue: list[_Entry] = []
        self.wakes = SimpleQueue[None]()
        """Not a `Condition`: Ctrl-C inside its `notify` leaves a waiter that swallows the next one."""
        self.started = self.idle = 0


class _Executor:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.quiet = threading.Condition(self.lock)
        self.shares: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()
        self.claims: set[int] = set()
        self.claims_descriptor: int | None = None
        self._pools: dict[ThreadPool, _Threads] = {}
        self._busy: list[Job[Any]] = []
        self._arrivals = itertools.count()
        self._is_exiting = False

    def submit(self, pool: ThreadPool, priority: int, job: Job[Any]) -> None:
        if job._items and not self._is_exiting:
            self.enqueue(pool, priority, job)
        else:
            job._cancelled |= self._is_exiting
            job._finish()

    def enqueue(self, pool: ThreadPool, priority: int, job: Job[Any]) -> None:
        wanted = max(1, len(job._items))
        with self.lock:
            threads = self._pools.get(pool) or self._pools.setdefault(pool, _Threads())
            heapq.heappush(threads.queue, (priority, next(self._arrivals), job))
            woken = min(wanted, threads.idle)
            for _ in range(woken):  # This comes first, so that Ctrl-C here loses no thread.
                threads.wakes.put(None)
            threads.idle -= woken
            # Daemons, since one that waits for a stalled server must not keep the process from exiting.
            for _ in range(0 if self._is_exiting else min(wanted - woken, pool.width - threads.started)):
                name = f"framefeed-{pool.purpose}"
                threading.Thread(target=self._serve, args=(threads,), name=name, daemon=True).start()
                threads.started += 1

    def _serve(self, threads: _Threads) -> None:
        while True:
            self._serve_one(threads)  # A call of its own, so that an idle thread holds no job.

    def _serve_one(self, threads: _Threads) -> None:
        queue = threads.queue
        with self.lock:
            if is_idle := not queue or self._is_exiting:
                threads.idle += 1
            else:
                entry = queue[0]
                job = entry[2]
                job._threads += 1
                job._count(1)
                self._busy.append(job)
        if is_idle:
            return threads.wakes.get()
        job._work(queue, entry)
        with self.lock:
            job._threads -= 1
            is_spent = job.stopped or not job._items
            if is_spent and entry in queue:
                queue.remove(entry)
                heapq.heapify(queue)
            elif not is_spent and entry not in queue:  # An item came back after the last was taken.
                heapq.heappush(queue, entry)
            is_last = is_spent and not job._threads
        if is_last:
            job._finish()
        with self.lock:
            job._count(-1)
            self._busy.remove(job)
            self.quiet.notify_all()

    def stop(self) -> None:
        """Get the threads out of FFmpeg and torch, which an interpreter that exits would pull away."""
        with self.lock:
            self._is_exiting = True
            for job in self._busy:
                job.cancel()
            self.quiet.wait_for(lambda: not self._busy, _EXIT_PATIENCE_S)


_executor = ProcessLocal(_Executor)
atexit.register(lambda: _executor.get().stop())


def may_wait() -> bool:
    """False where a finaliser may have brought us to wait for our own thread, or for one that has stopped."""
    return not (sys.is_finalizing() or threading.current_thread().name.startswith("framefeed-"))


def outermost_scope() -> Scope | None:
    """That of the work which this thread does."""
    scope = _current.scope
    while scope and scope._parent:
        scope = scope._parent
    return scope


def check_stop() -> None:
    """Raise `CancelledError` if the work that this thread does is no longer wanted."""
    if (scope := _current.scope) is not None and scope.stopped:
        raise CancelledError


def result_of(future: Future[T]) -> T:
    """Wait for it, unless this thread's work is cancelled first."""
    try:
        while not future.done():
            check_stop()
            with suppress(TimeoutError):
                future.exception(POLL_S)
            if not future.done():
                _give_way()
        return future.result()
    finally:
        del future  # See `Job.wait`.


class CancellableLock:
    """The lock for whatever may read storage while it is held. A wait for it ends as `result_of`'s does."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        while not self._lock.acquire(True, POLL_S):
            check_stop()
            _give_way()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def giving_way(function: Callable[[], R]) -> R:
    """Begin an item with a call that may be repeated. While it waits, more urgent items get the thread.

    Otherwise a later batch, whose bytes are slow to come, could hold every thread from an earlier one.
    """
    _current.gives_way = True
    try:
        return function()
    finally:
        _current.gives_way = False


def _give_way() -> None:
    if _current.gives_way and _current.place is not None:
        queue, entry = _current.place
        if any(other[:2] < entry[:2] and other[2]._items for other in queue.copy()):
            raise BusyError


def run_here(steps: Iterable[Callable[[], None]]) -> None:
    """As a job would, but inside an item, which must not be repeated as a whole for their sake."""
    waiting, outer, _current.place = deque(steps), _current.place, None
    try:
        while waiting:
            try:
                (step := waiting.popleft())()
            except BusyError:
                waiting.append(step)
                check_stop()
                time.sleep(_RETRY_S)
    finally:
        _current.place = outer


def call(
    pool: ThreadPool, function: Callable[[], R], priority: int = URGENT, after: Job[Any] | None = None
) -> Job[R]:
    return Job(pool, lambda _: function(), [None], priority, after)


def map_parallel(purpose: str, width: int, function: Callable[[T], R], items: list[T]) -> list[R]:
    """`function` of each item."""
    if width == 1 or len(items) < 2:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    Job(
        ThreadPool(purpose, width), lambda i: results.__setitem__(i, function(items[i])), range(len(items))
    ).wait()
    return results


def share_claims(descriptor: int) -> None:
    """Make claims hold against all processes that call this with the same file."""
    _executor.get().claims_descriptor = descriptor


@contextmanager
def claimed(key: int) -> Iterator[None]:
    """Be the only one to do the work that has this 62-bit key, or raise `BusyError`."""
    executor = _executor.get()
    with executor.lock:
        if key in executor.claims:
            raise BusyError
        executor.claims.add(key)
    descriptor = executor.claims_descriptor
    try:
        try:
            if descriptor is not None:  # A lock on one byte, which dies with its process.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key)
        except (BlockingIOError, PermissionError):
            raise BusyError from None
        yield
    finally:
        if descriptor is not None:
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, key)
        executor.claims.discard(key)


@cache
def _cgroup_cores() -> int:
    return cgroups.cores() or sys.maxsize


def torch_worker() -> Any:
    """torch's account of the DataLoader worker that this process is, or None. It never imports torch."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info and get_worker_info()


def local_ranks() -> int:
    """The ranks on this machine, also under a launcher that, like Lightning's, does not say their number."""
    if (told := number_in_environment("LOCAL_WORLD_SIZE", 0)) or "LOCAL_RANK" not in os.environ:
        return max(1, told)
    group = sys.modules.get("torch.distributed")
    is_in_group = group and group.is_available() and group.is_initialized()
    ranks = group.get_world_size() if group and is_in_group else number_in_environment("WORLD_SIZE", 1)
    # With more ranks than GPUs there are several machines, each with a rank for each of its GPUs.
    cuda = sys.modules.get("torch.cuda")
    return max(1, int(min(ranks, (cuda and cuda.device_count()) or ranks)))


def default_parallelism() -> int:
    """The cores this process may use, divided among local ranks and DataLoader workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    sharers = local_ranks()
    if worker := torch_worker():
        sharers *= worker.num_workers
    return max(1, min(cores, _cgroup_cores()) // sharers)


def budget_bytes(parallelism: int) -> int:
    """For the pictures that a process and its helpers have decoded and not yet handed over."""
    return max(MIN_BUDGET_BYTES, BUDGET_BYTES_A_THREAD * parallelism)
