"""A long run of the loader that checks every frame, and that nothing leaks.

python benchmarks/soak.py [MINUTES]
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import psutil

import framefeed as ff
from support.datasets import code, make_dataset
from support.media import painted_numbers
from support.object_server import Fault, ObjectServer

LENGTH, STEPS = 90, np.array([-4, 0, 1])
MODES = [
    {"shuffle": True},
    {"shuffle": "blocks", "block_size": 16, "pool_blocks": 4},
    {"shuffle": True, "num_workers": 2, "multiprocessing_context": "fork"},
    {"shuffle": True, "num_workers": 2, "multiprocessing_context": "spawn"},
]
INTERRUPTED = """
import sys, framefeed as ff
loader = ff.LeRobotDataset(sys.argv[1], array_type="numpy").to_dataloader(64, shuffle=True)
print(len(next(iter(loader))), flush=True)
while True:
    for batch in loader:
        pass
"""


def halve(window):
    return window[..., ::2, ::2]


def checked_frames(batch):
    frames = np.clip(batch["frame_index"].numpy()[:, None] + STEPS, 0, LENGTH - 1)
    for camera, key in enumerate(("cam", "wrist")):
        assert (
            painted_numbers(batch[key])
            == code(batch["episode_index"].numpy()[:, None], frames, camera).tolist()
        )
    return 2 * frames.size


def seconds_to_obey_ctrl_c(root):
    # A shell starts background jobs with SIGINT ignored, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED, root], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        run.stdout.readline()
        time.sleep(0.5)
        begin = time.perf_counter()
        run.send_signal(signal.SIGINT)
        assert run.wait(10) == -signal.SIGINT
        return time.perf_counter() - begin


def soak(root, server, minutes):
    offsets = dict.fromkeys(("cam", "wrist"), STEPS / 30)
    variants = [{}, {"cache": "8MiB"}, {"image_transforms": halve}]
    datasets = [
        ff.LeRobotDataset("soak", place, delta_timestamps=offsets, return_uint8=True, **variant)
        for place, variant in product((root, f"{server.url}/{root.name}"), variants)
    ]
    random, process, frames, faults, usage = np.random.default_rng(0), psutil.Process(), 0, 0, []
    deadline = time.monotonic() + 60 * minutes
    for number, (dataset, mode) in enumerate(cycle(product(datasets, MODES))):
        if time.monotonic() > deadline:
            return frames, faults, usage
        server.faults[:] = injected = [Fault(kind) for kind in (429, 503, "reset", "short")]
        server.seen.clear()
        loader = dataset.to_dataloader(16, seed=number, **mode)
        # About half of the passes are abandoned midway.
        frames += sum(map(checked_frames, islice(loader, int(random.integers(1, 2 * len(loader))))))
        faults += sum(fault.times == 0 for fault in injected)
        usage.append((process.memory_info().rss / 1e6, process.num_fds(), threading.active_count()))


def main():
    minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 20
    warnings.filterwarnings("ignore", ".*fork.*")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMEFEED_CACHE_HOME"] = f"{folder}/cache"
        root = make_dataset(
            Path(folder, "data"), "v2.1", [LENGTH] * 12, ("cam", "wrist"), gop=8, b_frames=2, open_gop=True
        )
        interrupt_s = seconds_to_obey_ctrl_c(root)
        with ObjectServer(folder) as server:
            frames, faults, usage = soak(root, server, minutes)
    print(f"{len(usage)} passes, {frames} frames checked, {faults} faults, Ctrl-C in {interrupt_s:.2f} s")
    quarter, grown = len(usage) // 4, []
    for name, values, allowance in zip(("RSS in MB", "descriptors", "threads"), zip(*usage), (40, 16, 4)):
        early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        grown += [name] * (late > early + allowance)
    if grown or interrupt_s > 1:
        sys.exit(f"Failed: {', '.join(grown) or 'Ctrl-C'}")


if __name__ == "__main__":
    main()
