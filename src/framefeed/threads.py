"""The one owner of worker threads: shared pools, and jobs that leave nothing running when they fail."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from framefeed.arguments import number_in_environment
from framefeed.process import ProcessLocal

T = TypeVar("T")
R = TypeVar("R")

_pools: ProcessLocal[dict[tuple[str, int], ThreadPoolExecutor]] = ProcessLocal(dict)
_running = threading.local()


def stop_requested() -> bool:
    """Whether the job whose task this thread runs has failed or been cancelled."""
    stop: threading.Event | None = getattr(_running, "stop", None)
    return stop is not None and stop.is_set()


@cache
def _cgroup_cores() -> int:
    """A container's CPU quota, which the affinity mask does not show."""
    root = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
            if quota > 0:
                return -(-quota // period)
    return sys.maxsize


def default_parallelism() -> int:
    """The cores this process may use, divided among local ranks and DataLoader workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    sharers = max(1, number_in_environment("LOCAL_WORLD_SIZE", 1))
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if get_worker_info and (worker := get_worker_info()):
        sharers *= worker.num_workers
    return max(1, min(cores, _cgroup_cores()) // sharers)


def shared_pool(purpose: str, size: int) -> ThreadPoolExecutor:
    """This process's pool of at most `size` threads for `purpose`. Threads start on demand."""
    pools = _pools.get()
    if (purpose, size) not in pools:
        pools.setdefault((purpose, size), ThreadPoolExecutor(size, f"framefeed-{purpose}"))
    return pools[purpose, size]


class Job:
    """Tasks that run in order on up to `width` threads of a shared pool, until the first one fails.

    A long task should poll `stop`, which is set on failure and on cancellation.
    """

    def __init__(
        self, purpose: str, width: int, tasks: Iterable[Callable[[], object]], stop: threading.Event
    ) -> None:
        self._tasks = deque(tasks)
        self._stop = stop
        self._errors: list[BaseException] = []
        pool = shared_pool(purpose, width)
        # One future a thread, not one a task: on small frames a future costs as much as the decode.
        self._futures = [pool.submit(self._drain) for _ in range(min(width, len(self._tasks)))]

    def _drain(self) -> None:
        _running.stop = self._stop
        while not self._stop.is_set():
            try:
                task = self._tasks.popleft()
            except IndexError:
                return
            try:
                task()
            except BaseException as error:
                self._errors.append(error)
                self._stop.set()

    def wait(self) -> None:
        """Return when all tasks are done, or raise the first error once none is running."""
        try:
            for future in self._futures:
                future.result()
        except BaseException:
            self.cancel()
            raise
        if self._errors:
            self._tasks.clear()
            try:
                raise self._errors[0]
            finally:
                self._errors.clear()  # Else the traceback and this job keep each other, and a batch, alive.

    def cancel(self) -> None:
        """Drop the tasks that have not begun, and wait for those that have."""
        self._stop.set()
        self._tasks.clear()
        wait([future for future in self._futures if not future.cancel()])


def map_parallel(purpose: str, width: int, function: Callable[[T], R], items: list[T]) -> list[R]:
    """`function` of each item. It must not itself wait on the pool for `purpose`."""
    if width == 1 or len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, R] = {}

    def run(position: int) -> None:
        results[position] = function(items[position])

    Job(purpose, width, (partial(run, i) for i in range(len(items))), threading.Event()).wait()
    return [results[i] for i in range(len(items))]
