"""Contenders in processes of their own, timed in rotation, and results kept as JSON."""

import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import statistics
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

RESULTS = Path(__file__).parent / "results"
NEWEST_TORCHCODEC = Path(__file__).absolute().parents[1] / ".peers/torchcodec"
ROUNDS = 5
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def _serve(pipe):
    state = {}
    for function, arguments in iter(pipe.recv, None):
        try:
            pipe.send((True, function(state, *arguments)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Contender:
    """A process that runs `function(state, *arguments)` on request, and keeps `state` in between."""

    def __init__(self, source=None):
        """With `source`, it imports the framefeed that is in that folder."""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        path = sys.path.copy()
        sys.path[:0] = [str(source)] if source else []
        self._process.start()
        sys.path[:] = path
        theirs.close()

    def __call__(self, function, *arguments):
        self._pipe.send((function, arguments))
        succeeded, value = self._pipe.recv()
        if not succeeded:
            raise RuntimeError(value)
        return value

    def peak_mb(self, function, *arguments):
        """The peak PSS of the process and its children in a call. Sampling is slow: never time this."""
        peak, done = 0, threading.Event()

        def watch():
            nonlocal peak
            while not done.wait(0.03):
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_full_info().pss for each in family(self._process.pid)))

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            self(function, *arguments)
        finally:
            done.set()
            watcher.join()
        return round(peak / 1e6)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(BrokenPipeError):  # It has died, which its caller has been told.
            self._pipe.send(None)
        self._process.join()


def cold_options():
    """The loader's options under which no decoded frame outlasts its batch, in any version of framefeed."""
    import framefeed as ff

    return {"look_ahead": 0} if (Path(ff.__file__).parent / "loader/look_ahead.py").exists() else {}


def use_newest_torchcodec():
    """For this process and its contenders. lerobot needs an older one, so this has a folder of its own."""
    if not NEWEST_TORCHCODEC.is_dir():
        sys.exit(f"{NEWEST_TORCHCODEC} is missing. `make bench` installs it.")
    sys.path.insert(0, str(NEWEST_TORCHCODEC))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(NEWEST_TORCHCODEC), os.environ.get("PYTHONPATH", "")])


def family(pid=None):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_s():
    return sum(sum(each.cpu_times()[:4]) for each in family())


def timed(function, *arguments):
    begin = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - begin


def in_rotation(runs, rounds=ROUNDS):
    """Each of `runs`' results over the rounds. Each round starts with the next contender."""
    names, results = list(runs), {name: [] for name in runs}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(runs[name](number))
    return results


def spread(values, digits=1):
    middle, low, high = (round(f(values), digits) for f in (statistics.median, min, max))
    return {"median": middle, "min": low, "max": high}


def shown(figure):
    return "{median:,.0f} ({min:,.0f}–{max:,.0f})".format(**figure)


def save(name, rows, packages):
    """Replace these rows in results/<name>.json, and return all of its rows."""
    path = RESULTS / f"{name}.json"
    rows = (json.loads(path.read_text())["rows"] if path.exists() else {}) | rows
    versions = {package: importlib.metadata.version(package) for package in packages}
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"cpu": cpu[1] if cpu else platform.machine(), "cores": len(os.sched_getaffinity(0))}
    machine["python"] = platform.python_version()
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "versions": versions, "rows": rows}, indent=1) + "\n")
    return rows
