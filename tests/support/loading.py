"""Reading painted datasets, and looking at the processes that do it."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import framefeed as ff
from support.datasets import code
from support.media import painted_numbers

PRELUDE = """
import atexit, os, sys, time, warnings, numpy as np, framefeed as ff
from support.loading import *
warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning, "__main__")
root = sys.argv[1]
atexit.register(join_queue_threads)
"""


def read(root, kind=None, **options):
    return (kind or ff.LeRobotDataset)(
        "test", root, **{"array_type": "numpy", "return_uint8": True} | options
    )


def checked(batches):
    """Each batch's indexes, after checking every frame against its painted number."""
    indexes = []
    for batch in batches:
        expected = code(np.asarray(batch["episode_index"]), np.asarray(batch["frame_index"]))
        assert painted_numbers(batch["cam"]) == expected.tolist()
        indexes.append(batch["index"].tolist())
    return indexes


def halve(window):
    return window[..., ::2, ::2]


def helpers(pid=None):
    """The living helpers of a process."""
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * ("helpers.server" in " ".join(child.cmdline()))
    return found


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def eventually(condition, patience_s=30):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.01)
    return True


def join_queue_threads():
    """torch does not. One that the exit stops as it frees its semaphores makes Python report them leaked."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(10)


def start_script(script, root, *arguments, **options):
    """A program with no `__main__` guard, which has `root`, and this module's names."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    command = [sys.executable, "-c", PRELUDE + script, root, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes | options)


def run_script(script, root, *arguments):
    """Its output, once it has ended well and with no complaint."""
    with start_script(script, root, *arguments) as run:
        try:
            output, complaints = run.communicate(timeout=100)
        finally:
            run.kill()
    assert (run.returncode, complaints) == (0, ""), complaints
    return output
