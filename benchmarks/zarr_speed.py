"""Replay buffers in Zarr under a full shuffle, beside the zarr library in torch's DataLoader.

    python benchmarks/zarr_speed.py [WORKLOAD ...]

A sample has two frames and 16 actions. The peers hold the numbers in memory, as diffusion_policy does.
"""

import os
import shutil
import sys
import zipfile
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

import inputs
from datasets_speed import Batches, first_batch, one_pass, summary
from harness import Contender, in_rotation, save, shown, timed
from support import zarr_stores
from support.media import decode_from_start
from tables import markdown

BATCH, ACTIONS = 64, 16
OURS, IN_PLACE, IN_MEMORY = "framefeed", "zarr", "copy in memory"


class Workload(NamedTuple):
    store: str
    camera: str
    samples: int
    stride: int
    """The steps between a sample's frames, and between its actions."""
    batches: dict
    """The length of each reader's timed pass."""


WORKLOADS = {
    "Push-T": Workload("pusht.zarr", "img", 25_650, 1, {OURS: 80, IN_PLACE: 4, IN_MEMORY: 160}),
    "UMI": Workload("umi.zarr.zip", "camera0_rgb", 4000, 3, {OURS: 10, IN_PLACE: 8, IN_MEMORY: 8}),
}


def build_push_t(path):
    """The sample has the first 14 chunks of pictures, which are repeated in place of the rest."""
    sample = inputs.G1.parents[1] / "zarr/pusht_cchi_v7_replay.zarr"
    for file in filter(os.path.isfile, sample.rglob("*")):
        (copy := path / file.relative_to(sample)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    for number in range(14, 160):
        shutil.copyfile(path / f"data/img/{number % 14}.0.0.0", path / f"data/img/{number}.0.0.0")


def build_umi(path):
    """200 frames of G1's footage, encoded as UMI's pipeline encodes them, and repeated."""
    rows, codec = WORKLOADS["UMI"].samples, zarr_stores.image_codec("Jpegxl", level=99, lossless=False)
    frames = islice(decode_from_start(inputs.g1_videos()[0]), 200)
    chunks = [codec.encode(frame.reformat(224, 224, "rgb24").to_ndarray()) for frame in frames]
    actions = np.random.default_rng(0).random((rows, 7), np.float32)
    named = zarr_stores.write_store(
        path.with_name(f"{path.name}.zip"), {"action": actions}, range(250, rows + 1, 250), rows=rows
    )
    with zarr_stores.opened(named, "a") as root:
        shape = (224, 224, 3)
        root.create_array(
            "data/camera0_rgb", shape=(rows, *shape), chunks=(1, *shape), dtype="u1", compressors=codec
        )
    with zipfile.ZipFile(named, "a") as file:
        for row in range(rows):
            file.writestr(f"data/camera0_rgb/{row}.0.0.0", chunks[row % len(chunks)])
    named.rename(path)


class ZarrSamples:
    """Each process opens the store itself. A sample's frames are one selection, so a chunk decodes once."""

    def __init__(self, workload, in_memory):
        self.workload, self.pid, self.copy = workload, None, None
        root = self.opened()
        self.actions, self.edges = root["data/action"][:], np.r_[0, root["meta/episode_ends"][:]]
        if in_memory and workload.store.endswith(".zip"):  # UMI copies its chunks as they are encoded.
            with zipfile.ZipFile(inputs.WORK / workload.store) as file:
                self.copy = {name: file.read(name) for name in file.namelist()}
        elif in_memory:
            self.copy = root[f"data/{workload.camera}"][:]

    def opened(self):
        import numcodecs.blosc
        import zarr
        from zarr.core.buffer.cpu import Buffer

        numcodecs.blosc.use_threads = False
        zarr_stores.image_codec("Jpegxl")
        path = inputs.WORK / self.workload.store
        if isinstance(self.copy, dict):
            path = zarr.storage.MemoryStore(
                {name: Buffer.from_bytes(data) for name, data in self.copy.items()}
            )
        elif path.suffix == ".zip":
            path = zarr.storage.ZipStore(path)
        return zarr.open_group(path, mode="r")

    def __getitem__(self, index):
        if self.pid != os.getpid():
            is_decoded = isinstance(self.copy, np.ndarray)
            self.pid, self.pictures = (
                os.getpid(),
                self.copy if is_decoded else self.opened()[f"data/{self.workload.camera}"],
            )
        episode, stride = self.edges.searchsorted(index, "right"), self.workload.stride
        first, stop = self.edges[episode - 1 : episode + 1]
        earlier = max(first, index - stride)
        frames = self.pictures[earlier : index + 1 : max(1, index - earlier)]
        frames = frames if len(frames) == 2 else frames.repeat(2, axis=0)
        return {
            self.workload.camera: np.ascontiguousarray(frames.transpose(0, 3, 1, 2), np.uint8),
            "action": self.actions[np.minimum(index + stride * np.arange(ACTIONS), stop - 1)],
            "index": index,
        }


def open_reader(state, who, workload):
    """Gives the seconds that it took, without imports."""
    import torch

    import framefeed as ff

    def open_ours(create=ff.ZarrDataset):
        steps = {
            workload.camera: [-workload.stride, 0],
            "action": [workload.stride * n for n in range(ACTIONS)],
        }
        path = inputs.WORK / workload.store
        state["dataset"] = create(path, features={"action": "action"}, delta_steps=steps, return_uint8=True)

    torch.set_num_threads(1)
    zarr_stores.image_codec("Jpegxl"), zarr_stores.blosc(3)
    state["batches"] = Batches()
    return timed(
        open_ours if who == OURS else lambda: state.update(dataset=ZarrSamples(workload, who == IN_MEMORY))
    )


def make_loader(state, workers):
    import torch

    dataset, batches = state["dataset"], state["batches"]
    if isinstance(dataset, ZarrSamples):
        forked = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
        state["loader"] = torch.utils.data.DataLoader(
            dataset, batch_sampler=batches, num_workers=workers, **forked
        )
    else:
        state["loader"] = dataset.to_dataloader(batch_sampler=batches, look_ahead=0)


def run(workload):
    def batches(who, seed):
        order = np.random.default_rng(seed).permutation(workload.samples)
        return order[: workload.batches[who] * BATCH].reshape(-1, BATCH).tolist()

    cores, runs, facts, expected = len(os.sched_getaffinity(0)), {}, {}, None
    with ExitStack() as stack:
        for who in (IN_PLACE, IN_MEMORY, OURS):
            reader, rates = stack.enter_context(Contender()), {}
            opening_s = reader(open_reader, who, workload)
            for workers in [0] if who == OURS else [0, cores]:
                reader(make_loader, workers)
                batch = reader(first_batch, batches(who, 100))
                expected = expected or batch
                assert all(np.array_equal(batch[key], expected[key]) for key in expected), who
                rates[workers] = reader(one_pass, batches(who, 101))["rate"]
            reader(make_loader, workers := max(rates, key=rates.get))
            peak_mb = reader.peak_mb(one_pass, batches(who, 102))
            facts[who] = {"workers": workers, "opening_s": round(opening_s, 2), "peak_pss_mb": peak_mb}
            runs[who] = partial(lambda who, reader, n: reader(one_pass, batches(who, n)), who, reader)
        return {who: summary(passes) | facts[who] for who, passes in in_rotation(runs).items()}


def table(rows):
    keys, lines = ("workers", "opening_s", "first_batch_ms", "cpu_ms_a_sample", "peak_pss_mb"), []
    for name, row in rows.items():
        for who in (OURS, IN_PLACE, IN_MEMORY):
            rate = row[who]["samples_per_s"]
            ratio = rate["median"] / row[IN_PLACE]["samples_per_s"]["median"]
            lines.append([name, who, shown(rate), f"{ratio:.1f}×", *(f"{row[who][key]:g}" for key in keys)])
    costs = ["Workers", "Opening, s", "First batch, ms", "CPU ms a sample", "Peak PSS, MB"]
    return markdown(["Workload", "Reader", "Samples/s", "Over zarr", *costs], lines)


def main():
    inputs.built(WORKLOADS["Push-T"].store, build_push_t)
    inputs.built(WORKLOADS["UMI"].store, build_umi)
    rows = {name: run(WORKLOADS[name]) for name in sys.argv[1:] or WORKLOADS}
    print(table(save("zarr_speed", rows, ["zarr", "numcodecs", "imagecodecs", "torch"])))


if __name__ == "__main__":
    main()
