"""How much of the machine a process takes by default: threads, and memory for work ahead of its caller."""

import os
import sys
from functools import cache
from typing import Any

from framefeed import cgroups
from framefeed.arguments import number_in_environment

MIN_BUDGET_BYTES = 1 << 30
BUDGET_BYTES_A_THREAD = 1 << 26


@cache
def _cgroup_cores() -> int:
    return cgroups.cores() or sys.maxsize


def torch_worker() -> Any:
    """torch's account of the DataLoader worker that this process is, or None. It never imports torch."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info and get_worker_info()


def default_parallelism() -> int:
    """The cores this process may use, divided among local ranks and DataLoader workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    sharers = max(1, number_in_environment("LOCAL_WORLD_SIZE", 1))
    if worker := torch_worker():
        sharers *= worker.num_workers
    return max(1, min(cores, _cgroup_cores()) // sharers)


def budget_bytes(parallelism: int) -> int:
    """For the pictures that a process and its helpers have decoded and not yet handed over."""
    return max(MIN_BUDGET_BYTES, BUDGET_BYTES_A_THREAD * parallelism)
