"""A long run of the loader that checks every frame, and that nothing leaks.

python benchmarks/soak.py [MINUTES]
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from itertools import cycle, product
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import default_collate

import framefeed as ff
from framefeed.storage.curl import MAX_BACKGROUND_REQUESTS
from framefeed.storage.remote import WAITING_THREADS
from support.datasets import code, make_dataset
from support.loading import eventually, halve, helpers, is_gone
from support.media import painted_numbers
from support.object_server import Fault, ObjectServer

LENGTH, STEPS = 90, np.array([-4, 0, 1])
SIZE = (128, 192)  # Large enough for each sample's window to lie in a helper's memory file.
MODES = [
    {"shuffle": True},
    {"shuffle": True, "collate_fn": default_collate},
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


def checked_frames(batch):
    frames = np.clip(batch["frame_index"].numpy()[:, None] + STEPS, 0, LENGTH - 1)
    for camera, key in enumerate(("cam", "wrist")):
        assert (
            painted_numbers(batch[key])
            == code(batch["episode_index"].numpy()[:, None], frames, camera).tolist()
        )
    return 2 * frames.size


def seconds_to_obey_ctrl_c(root, server=None):
    """With `server`, during a read that has stalled."""
    # A shell starts background jobs with SIGINT ignored, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED, root], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        run.stdout.readline()
        if server:
            server.faults.append(Fault("stall", float("inf")))
        time.sleep(0.5)
        begin = time.perf_counter()
        run.send_signal(signal.SIGINT)
        assert run.wait(10) == -signal.SIGINT
        return time.perf_counter() - begin


def seconds_to_follow_a_killed_parent(root):
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED, root], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        orphans, begin = helpers(run.pid), time.perf_counter()
        run.kill()
        assert orphans and eventually(lambda: all(map(is_gone, orphans)), 10)
        return time.perf_counter() - begin


class Keeper:
    """Keeps some batches across passes and forks, writes to half of those, and checks them in the end."""

    def __init__(self, random):
        self._random, self._kept, self.checked = random, [], 0

    def offer(self, batch):
        if self._random.random() < 0.2:
            mark = int(self._random.integers(256)) if self._random.random() < 0.5 else None
            if mark is not None:
                batch["cam"].fill_(mark)
            self._kept.append((batch, mark))
        if len(self._kept) > 12:
            batch, mark = self._kept.pop(self._random.integers(len(self._kept)))
            assert checked_frames(batch) if mark is None else (batch["cam"] == mark).all()
            self.checked += 1


def one_pass(loader, keeper, random, tally):
    """About half of the passes are abandoned midway. In some that use helpers, one of those is killed."""
    batches = iter(loader)
    kill_at = random.integers(4 * len(loader)) if not loader._workers else -1
    for turn in range(min(len(loader), random.integers(1, 2 * len(loader)))):
        batch = next(batches)
        tally["frames checked"] += checked_frames(batch)
        keeper.offer(batch)
        if turn == kill_at:
            (victim := random.choice(helpers())).kill()
            eventually(lambda: not victim.is_running())
            tally["helpers killed"] += 1


def usage_now():
    """The memory of all; the trainer's descriptors and threads; and the most of each in any helper."""
    trainer, others = psutil.Process(), helpers()
    memory_mb = sum(each.memory_full_info().pss for each in (trainer, *others)) / 1e6
    most = np.max([(0, 0), *((each.num_fds(), each.num_threads()) for each in others)], axis=0).tolist()
    return memory_mb, trainer.num_fds(), trainer.num_threads(), *most


def leaks(usage):
    """Kept batches and connections come and go, so a leak shows in the trainer's lowest counts.

    Helpers' counts are held to what their pools can take.
    """
    memory_mb, descriptors, threads, helper_descriptors, helper_threads = zip(*usage)
    quarter, found = len(usage) // 4, []
    for name, values, measure, allowance in (
        ("PSS with helpers, in MB", memory_mb, statistics.median, 40),
        ("The trainer's fewest descriptors", descriptors, min, 16),
        ("The trainer's fewest threads", threads, min, 2),
    ):
        early, late = measure(values[quarter : 2 * quarter]), measure(values[-quarter:])
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        found += [name] * (late > early + allowance)
    for name, values, pool in (
        ("A helper's most descriptors", helper_descriptors, MAX_BACKGROUND_REQUESTS),
        ("A helper's most threads", helper_threads, WAITING_THREADS),
    ):
        print(f"{name}: {max(values)}")
        found += [name] * (max(values) > pool + 32)
    return found


def soak(root, server, minutes):
    offsets = dict.fromkeys(("cam", "wrist"), STEPS / 30)
    variants = [{}, {"cache": "8MiB"}, {"image_transforms": halve}]
    datasets = [
        ff.LeRobotDataset("soak", place, delta_timestamps=offsets, return_uint8=True, **variant)
        for place, variant in product((root, f"{server.url}/{root.name}"), variants)
    ]
    random, tally, usage, orphans_s = np.random.default_rng(0), Counter(), [], []
    keeper, deadline = Keeper(random), time.monotonic() + 60 * minutes
    for number, (dataset, mode) in enumerate(cycle(product(datasets, MODES))):
        if time.monotonic() > deadline:
            tally |= {"kept batches checked": keeper.checked, "parents killed": len(orphans_s)}
            return tally, usage, max(orphans_s)
        server.faults[:] = injected = [Fault(kind) for kind in (429, 503, "reset", "short")]
        server.seen.clear()
        one_pass(dataset.to_dataloader(16, seed=number, **mode), keeper, random, tally)
        tally["storage faults"] += sum(fault.times == 0 for fault in injected)
        usage.append(usage_now())
        if number % 25 == 0:
            orphans_s.append(seconds_to_follow_a_killed_parent(root))


def main():
    minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 20
    warnings.filterwarnings("ignore", ".*fork.*")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMEFEED_CACHE_HOME"] = f"{folder}/cache"
        root = make_dataset(
            Path(folder, "data"),
            "v2.1",
            [LENGTH] * 12,
            ("cam", "wrist"),
            size=SIZE,
            gop=8,
            b_frames=2,
            open_gop=True,
        )
        with ObjectServer(folder) as server:
            interrupt_s = max(
                seconds_to_obey_ctrl_c(root), seconds_to_obey_ctrl_c(f"{server.url}/data", server)
            )
            server.faults.clear()
            tally, usage, orphans_s = soak(root, server, minutes)
    print(f"{len(usage)} passes,", ", ".join(f"{count} {what}" for what, count in tally.items()))
    print(f"Ctrl-C in {interrupt_s:.2f} s; helpers outlived a killed parent by {orphans_s:.2f} s at most")
    grown = leaks(usage)
    if grown or interrupt_s > 1:
        sys.exit(f"Failed: {', '.join(grown) or 'Ctrl-C'}")


if __name__ == "__main__":
    main()
