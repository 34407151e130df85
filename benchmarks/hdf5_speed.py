"""HDF5 under a full shuffle, beside h5py and OpenCV in torch's DataLoader, and from S3 beside a local disk.

    python benchmarks/hdf5_speed.py [batches] [remote]

A sample has a frame of each camera, the state and 16 actions. The peer keeps its files and arrays open.
No decoded frame outlasts its batch, so look-ahead is off, and so is the chunk cache of each of its arrays.
"""

import os
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

import inputs
import servers
from datasets_speed import Batches, first_batch, median, one_pass, summary
from harness import Contender, in_rotation, save, shown
from support.media import decode_from_start
from tables import markdown

BATCH, ACTIONS, LENGTH = 32, 16, 150
OURS, PEER = "framefeed", "h5py"
LOCAL, REMOTE = "local", "remote"
# In this many batches, each helper meets nearly every slab, whose checksums it verifies the first time.
WARM_UP = 40


class Workload(NamedTuple):
    cameras: list[str]
    size: tuple[int, int]
    files: int
    """They are hard links to one."""
    episodes_a_file: int
    batches: int
    """The length of a timed pass."""
    remote_batches: int


_LIBERO = ["obs/agentview_rgb", "obs/eye_in_hand_rgb"]
WORKLOADS = {
    "JPEG": Workload(
        [f"observations/images/cam_{n}" for n in ("high", "left", "right")], (480, 640), 50, 1, 12, 20
    ),
    "raw": Workload(_LIBERO, (128, 128), 5, 10, 200, 80),
    "gzip": Workload(_LIBERO, (128, 128), 5, 10, 8, 12),
}


def build(name, folder):
    """G1's footage, stored as Mobile ALOHA, LIBERO and robomimic store theirs."""
    import cv2

    from support import hdf5

    cameras, (height, width), files, episodes, *_ = WORKLOADS[name]
    frames, arrays = decode_from_start(inputs.g1_videos()[0]), {}
    for camera in cameras:
        pictures = [each.reformat(width, height, "rgb24").to_ndarray() for each in islice(frames, LENGTH)]
        if name == "JPEG":
            arrays[camera] = hdf5.padded(
                [cv2.imencode(".jpg", each, [cv2.IMWRITE_JPEG_QUALITY, 50])[1].tobytes() for each in pictures]
            )
        else:
            arrays[camera] = {"data": np.stack(pictures), "compression": "gzip" if name == "gzip" else None}
    arrays |= dict(zip(("action", "state"), np.random.default_rng(0).random((2, LENGTH, 14), np.float32)))
    if episodes > 1:
        arrays = {f"data/demo_{n}/{path}": each for n in range(episodes) for path, each in arrays.items()}
    first = hdf5.write_hdf5(folder / "0.hdf5", arrays, {"/": {"compress": name == "JPEG"}})
    for number in range(1, files):
        os.link(first, folder / f"{number}.hdf5")


def folder_of(name):
    return inputs.built(f"hdf5-{name}", partial(build, name))


def batches_of(name, seed, count=None):
    workload = WORKLOADS[name]
    order = np.random.default_rng(seed).permutation(workload.files * workload.episodes_a_file * LENGTH)
    return order[: (count or workload.batches) * BATCH].reshape(-1, BATCH).tolist()


@cache
def open_arrays(name, episode, pid):
    """Each process opens them for itself. The numbers are held in memory, as robomimic holds them."""
    import h5py

    workload = WORKLOADS[name]
    file, group = divmod(episode, workload.episodes_a_file)
    root = h5py.File(folder_of(name) / f"{file}.hdf5", rdcc_nbytes=0)
    root = root[f"data/demo_{group}"] if workload.episodes_a_file > 1 else root
    return {key: root[key] for key in workload.cameras}, root["state"][:], root["action"][:]


class H5pySamples:
    def __init__(self, name):
        self.name = name

    def __getitem__(self, index):
        import cv2

        episode, step = divmod(index, LENGTH)
        cameras, state, action = open_arrays(self.name, episode, os.getpid())
        item = {key: each[step] for key, each in cameras.items()}
        if self.name == "JPEG":
            item = {key: cv2.imdecode(each, cv2.IMREAD_COLOR) for key, each in item.items()}
        window = np.minimum(step + np.arange(ACTIONS), LENGTH - 1)
        return item | {"state": state[step], "action": action[window], "index": index}


def open_peer(state, name, workers):
    import cv2
    import torch

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    forked = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    state["batches"] = Batches()
    state["loader"] = torch.utils.data.DataLoader(
        H5pySamples(name), batch_sampler=state["batches"], num_workers=workers, **forked
    )


def open_ours(state, place, environment=()):
    """Pictures keep their channels last, as the peer's do. Gives the seconds that opening took."""
    os.environ.update(environment)
    import h5py  # noqa: F401
    import torch  # noqa: F401

    from framefeed import HDF5Dataset

    state.clear()
    begin, steps = time.perf_counter(), {"action": range(ACTIONS)}
    state["dataset"] = HDF5Dataset(place, delta_steps=steps, return_uint8=True, channels_last=True)
    seconds, state["batches"] = time.perf_counter() - begin, Batches()
    state["loader"] = state["dataset"].to_dataloader(batch_sampler=state["batches"], look_ahead=0)
    return seconds


def warm_up(name, ours):
    ours(one_pass, batches_of(name, 100, WARM_UP if name == "gzip" else None))


def compare(name, ours, peer):
    cores, runs, facts, rates = len(os.sched_getaffinity(0)), {}, {}, {}
    ours(open_ours, folder_of(name))
    warm_up(name, ours)
    for workers in (0, cores + 1, cores):
        peer(open_peer, name, workers)
        peer(one_pass, batches_of(name, 100, WORKLOADS[name].batches // 2))
        rates[workers] = peer(one_pass, batches_of(name, 101, WORKLOADS[name].batches // 2))["rate"]
    peer(open_peer, name, workers := max(rates, key=rates.get))
    batch, expected = (each(first_batch, batches_of(name, 100)) for each in (ours, peer))
    assert all(np.array_equal(batch[key], expected[key]) for key in expected)
    for who, contender in {OURS: ours, PEER: peer}.items():
        peak_mb = contender.peak_mb(one_pass, batches_of(name, 102))
        facts[who] = {"workers": workers * (who == PEER), "peak_pss_mb": peak_mb}
        runs[who] = partial(lambda contender, n: contender(one_pass, batches_of(name, n)), contender)
    return {who: summary(passes) | facts[who] for who, passes in in_rotation(runs).items()}


def batches():
    with Contender() as ours, Contender() as peer:
        return {"batches": {name: compare(name, ours, peer) for name in WORKLOADS}}


def counted_pass(state, batches):
    before, figures = state["dataset"].counters.read_requests, one_pass(state, batches)
    return figures | {
        "reads_a_sample": (state["dataset"].counters.read_requests - before) / (len(batches) * BATCH)
    }


def remote():
    buckets, rows = {f"hdf5-{name.lower()}": folder_of(name) for name in WORKLOADS}, {}
    servers.keep_to_loopback()
    with servers.stand_in(buckets) as server, tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        readers = {place: stack.enter_context(Contender()) for place in (LOCAL, REMOTE)}
        environment = {"AWS_ENDPOINT_URL": server.endpoint, "FRAMEFEED_CACHE_HOME": cache}

        def served(name, reader, seed):
            order = batches_of(name, seed, WORKLOADS[name].remote_batches)
            before, figures = server.cpu_s(), reader(counted_pass, order)
            return figures | {"server_ms": 1e3 * (server.cpu_s() - before) / (len(order) * BATCH)}

        for name, (bucket, folder) in zip(WORKLOADS, buckets.items()):
            opening = {}
            for place, location in {LOCAL: folder, REMOTE: f"s3://{bucket}"}.items():
                opening[place] = [
                    round(readers[place](open_ours, location, environment), 2) for _ in range(2)
                ]
                warm_up(name, readers[place])
            passes = in_rotation({place: partial(served, name, each) for place, each in readers.items()})
            rows[name] = {
                place: summary(each) | {"opening_s": opening[place]} for place, each in passes.items()
            }
    return {"remote": rows}


def _batches_table(rows):
    def cells(name, row):
        rates = [shown(row[who]["samples_per_s"]) for who in (OURS, PEER)]
        costs = (
            f"{row[OURS][k]:,g} / {row[PEER][k]:,g}"
            for k in ("first_batch_ms", "cpu_ms_a_sample", "peak_pss_mb")
        )
        return name, *rates, f"{median(row[OURS]) / median(row[PEER]):.2f}×", row[PEER]["workers"], *costs

    costs = ["First batch, ms", "CPU ms a sample", "Peak PSS, MB"]
    return markdown(["Workload", OURS, PEER, "Ratio", "Its workers", *costs], map(cells, rows, rows.values()))


def _remote_table(rows):
    def cells(name, row):
        near, far = row[LOCAL], row[REMOTE]
        rates = shown(near["samples_per_s"]), shown(far["samples_per_s"]), f"{median(far) / median(near):.0%}"
        limit = near["cpu_ms_a_sample"] / (far["cpu_ms_a_sample"] + far["server_ms"])
        costs = (
            f"{near['cpu_ms_a_sample']:g} / {far['cpu_ms_a_sample']:g} + {far['server_ms']:g}",
            f"{limit:.0%}",
        )
        opening = (" / ".join(map(str, each["opening_s"])) for each in (near, far))
        return name, *rates, far["reads_a_sample"], *costs, *opening

    costs = ["Requests a sample", "CPU ms a sample, local / remote + server", "Limit by CPU"]
    opening = ["Local opening, first / again, s", "Remote opening, s"]
    return markdown(
        ["Workload", "Local", "S3 at 30 ms", "Of local", *costs, *opening], map(cells, rows, rows.values())
    )


def tables(rows):
    return {"hdf5": _batches_table(rows["batches"]), "hdf5_remote": _remote_table(rows["remote"])}


def main():
    for name, part in {"batches": batches, "remote": remote}.items():
        if name in (sys.argv[1:] or [name]):
            rows = save("hdf5_speed", part(), ["h5py", "opencv-python-headless", "torch", "isal"])
            print((_batches_table if part is batches else _remote_table)(rows[name]), flush=True)


if __name__ == "__main__":
    main()
