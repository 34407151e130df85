"""LeRobot batches: framefeed beside lerobot, its Lance reader and the bare codec.

python benchmarks/datasets_speed.py [WORKLOAD ...]
"""

import gc
import multiprocessing
import statistics
import sys
import time
import warnings
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import av
import numpy as np

import inputs
from harness import Contender, cold_options, cpu_s, in_rotation, save, shown, spread, timed
from transforms import TRANSFORMS

BATCH, SAMPLES = 32, 2868
PEERS = ("lerobot", "lance")


@dataclass(frozen=True)
class Workload:
    frames: int
    actions: int
    batches: int
    """The length of a timed pass."""
    dataset: str = "g1"
    consecutive: bool = False
    uint8: bool = True
    resized: bool = False
    transforms: str | None = None
    """One of `TRANSFORMS`. The peers run it in `image_transforms`, and we as `augment`."""
    in_python: bool = False
    """We run it in `image_transforms` too."""
    extras: tuple[str, ...] = ()
    """Our other modes, which get rows of their own against the same peer figures."""


WORKLOADS = {
    "act": Workload(1, 100, 24, extras=("warm cache", "10 epochs from an empty cache", "blocks")),
    "diffusion": Workload(2, 64, 16),
    "window": Workload(8, 16, 8, extras=("blocks",)),
    "overlap": Workload(8, 16, 8, consecutive=True),
    "small": Workload(2, 16, 88, "small"),
    "cameras": Workload(1, 100, 8, "cameras"),
    "act float32": Workload(1, 100, 16, uint8=False),
    "act 224": Workload(1, 100, 20, resized=True, extras=("warm cache",)),
    "vla": Workload(1, 100, 16, resized=True, transforms="vla", extras=("warm cache",)),
    "vla in Python": Workload(1, 100, 12, transforms="vla", in_python=True),
    "augmented": Workload(1, 100, 8, transforms="lerobot", extras=("warm cache",)),
}


def batches_of(workload, seed, count=None):
    random, count = np.random.default_rng(seed), count or workload.batches
    if workload.consecutive:
        firsts = random.permutation(SAMPLES // BATCH)[:count] * BATCH
        return (firsts[:, None] + np.arange(BATCH)).tolist()
    samples = SAMPLES * inputs.copies_in(workload.dataset)
    epochs = [random.permutation(samples) for _ in range(0, count * BATCH, samples)]
    return np.concatenate(epochs)[: count * BATCH].reshape(count, BATCH).tolist()


def options_of(workload):
    cameras = sorted(path.name for path in inputs.dataset(workload.dataset).glob("videos/*"))
    offsets = {"action": [step / 30 for step in range(workload.actions)]}
    if workload.frames > 1:
        offsets |= {key: [step / 30 for step in range(1 - workload.frames, 1)] for key in cameras}
    return {"delta_timestamps": offsets, "return_uint8": workload.uint8}


class Batches(list):
    """A batch sampler that can be refilled under persistent workers."""


def open_peer(state, name, workload, workers, fixed=False):
    import torch
    from lerobot.datasets import LeRobotDataset
    from torchvision.transforms import v2

    warnings.simplefilter("ignore")
    state.clear()
    root = (inputs.lance if name == "lance" else inputs.dataset)(workload.dataset)
    resize = v2.Resize((224, 224), antialias=True) if workload.resized else None
    transform = TRANSFORMS[workload.transforms].in_python(fixed) if workload.transforms else resize
    # lerobot fails in forked workers once the parent has read an item, and Lance does not survive a fork.
    context = None
    if workers:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["lerobot.datasets", "torchcodec.decoders"])
    state["batches"] = Batches()
    state["loader"] = torch.utils.data.DataLoader(
        LeRobotDataset("bench/g1", root, image_transforms=transform, **options_of(workload)),
        batch_sampler=state["batches"],
        num_workers=workers,
        persistent_workers=bool(workers),
        multiprocessing_context=context,
    )


def our_dataset(workload, **options):
    import framefeed as ff

    size = (224, 224) if workload.resized else None
    return ff.LeRobotDataset(
        inputs.dataset(workload.dataset), image_size=size, **options_of(workload), **options
    )


def open_ours(state, cache, workload, workers=0, fixed=False):
    state.clear()
    state["batches"] = Batches()
    transforms, given = TRANSFORMS.get(workload.transforms), {}
    if workload.in_python:
        given = {"image_transforms": transforms.in_python(fixed)}
    elif transforms:
        given = {"augment": transforms.augment(fixed)}
    dataset = our_dataset(workload, cache=cache, **given)
    options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": "spawn"}
    state["loader"] = dataset.to_dataloader(
        batch_sampler=state["batches"], **(options if workers else {}), **cold_options()
    )


def measure(make_batches):
    cpu, begin, first, samples = cpu_s(), time.perf_counter(), None, 0
    for batch in make_batches():
        first = first or time.perf_counter() - begin
        samples += len(batch["index"])
    rate = samples / (time.perf_counter() - begin)
    return {"rate": rate, "first_batch_ms": first * 1e3, "cpu_ms_a_sample": (cpu_s() - cpu) / samples * 1e3}


def one_pass(state, batches):
    state["batches"][:] = batches
    return measure(lambda: state["loader"])


def first_batch(state, batches):
    state["batches"][:] = batches[:1]
    (batch,) = state["loader"]
    return {key: value.numpy() for key, value in batch.items() if key != "task"}


def blocks_epoch(state, workload, seed):
    if "dataset" not in state:
        state["dataset"] = our_dataset(workload)
    # A pool of 8 blocks is 18% of this dataset. The default of 32 would hold most of it.
    return measure(lambda: state["dataset"].to_dataloader(BATCH, "blocks", seed=seed, pool_blocks=8))


def ten_epochs(state, workload, seed):
    def batches():
        loader = our_dataset(workload, cache="3GiB").to_dataloader(BATCH, True, seed=seed)
        for _ in range(10):
            yield from loader

    gc.collect()
    return measure(batches)


def floor_pass(state, workload, batches):
    """The bare codec on each core, over just the packets that each batch needs, already in memory."""
    dataset, runs = our_dataset(workload, array_type="numpy"), []
    for batch in batches:
        for camera in dataset.batch_driver().samples.gather(np.array(batch))[1]:
            for stream, frame_ids, _ in camera.shares:
                stops = {
                    start: packet + 1
                    for packet, start in sorted(np.transpose(stream.locate(frame_ids)).tolist())
                }
                for fetch in stream.fetch(list(stops.items())):
                    config, data = fetch()
                    runs.append([av.Packet(len(part)) for part in data])
                    for packet, part in zip(runs[-1], data):
                        packet.update(part)

    # Processes, since threads would wait for one interpreter.
    cores, forking = dataset.batch_driver().engine.parallelism, multiprocessing.get_context("fork")
    together, taken = forking.Barrier(cores + 1, timeout=120), forking.Value("q")

    def take():
        with taken.get_lock():
            taken.value += 1
            return runs[taken.value - 1 : taken.value]

    def decode():
        context = av.CodecContext.create("libdav1d", "r")
        context.thread_count, context.extradata = 1, config.extradata
        context.options = {"max_frame_delay": "1"}
        context.decode(runs[0][0])
        together.wait()
        for (run,) in iter(take, []):
            for packet in run:
                context.decode(packet)
        together.wait()

    for _ in range(cores):
        forking.Process(target=decode).start()
    together.wait()
    return {"rate": len(batches) * BATCH / timed(together.wait)}


def tune(contender, reopen, workload, settings):
    """Leave a reader at its best number of workers, warmed by a pass as long as a timed one."""
    rates = {}
    for workers in settings:
        contender(reopen, workload, workers)
        contender(one_pass, batches_of(workload, 100, max(3, workload.batches // 3)))
        rates[workers] = contender(one_pass, batches_of(workload, 101, max(6, workload.batches // 2)))["rate"]
    best = max(rates, key=rates.get)
    if best != settings[-1]:
        contender(reopen, workload, best)
    contender(one_pass, batches_of(workload, 102))
    return best


def check_agreement(workload, ours, theirs):
    for key, value in theirs.items():
        if (workload.resized or workload.transforms) and not workload.in_python and value.ndim == 4:
            assert ours[key].shape == value.shape and np.abs(ours[key].astype(int) - value).mean() < 2, key
        else:
            assert (ours[key].shape, zlib.crc32(ours[key])) == (value.shape, zlib.crc32(value)), key


def summary(passes):
    figures = {"samples_per_s": spread([each["rate"] for each in passes])}
    return figures | {
        key: round(statistics.median(each[key] for each in passes), 2) for key in passes[0] if key != "rate"
    }


def reopened(who, state, *arguments):
    return open_peer(state, who, *arguments) if who in PEERS else open_ours(state, None, *arguments)


def run(name, workload, peers):
    with ExitStack() as stack:
        ours = {"framefeed": stack.enter_context(Contender())}
        cold, floor = ours | peers, stack.enter_context(Contender())
        expected, workers, cores = None, {}, multiprocessing.cpu_count()
        for who, contender in cold.items():
            reopen = partial(reopened, who)
            contender(reopen, workload, 0, True)
            batch = contender(first_batch, batches_of(workload, 0))
            check_agreement(workload, expected := expected or batch, batch)
            settings = [0, cores + 1, cores] if who in peers or workload.in_python else [0]
            workers[who] = tune(contender, reopen, workload, settings)
        runs = {
            who: partial(lambda c, n: c(one_pass, batches_of(workload, n)), each)
            for who, each in cold.items()
        }
        runs["floor"] = lambda n: floor(floor_pass, workload, batches_of(workload, n))
        for extra in workload.extras:
            other = stack.enter_context(Contender())
            if extra == "warm cache":
                other(open_ours, "4GiB", workload)
                other(one_pass, np.array_split(np.arange(SAMPLES), SAMPLES // BATCH) * 2)
                runs[extra] = partial(
                    lambda c, n: c(one_pass, batches_of(workload, n, SAMPLES // BATCH)), other
                )
            else:
                runs[extra] = partial(other, blocks_epoch if extra == "blocks" else ten_epochs, workload)
        figures = {who: summary(passes) for who, passes in in_rotation(runs).items()}
        for who, contender in cold.items():
            figures[who] |= {"workers": workers[who]}
            if name in ("act", "window"):
                figures[who]["peak_pss_mb"] = contender.peak_mb(one_pass, batches_of(workload, 0))
    rows = {name: {who: figures[who] for who in (*cold, "floor")}}
    return rows | {
        f"{name}, {x}": {"framefeed": figures[x]} | {p: figures[p] for p in PEERS} for x in workload.extras
    }


def median(figures):
    return figures["samples_per_s"]["median"]


def ratio(row):
    return median(row["framefeed"]) / max(median(row[peer]) for peer in PEERS)


def table(rows):
    lines = ["| Workload | framefeed | lerobot | Lance | Ratio | Of the floor |", "|---|---|---|---|---|---|"]
    for name, row in rows.items():
        rates = " | ".join(shown(row[who]["samples_per_s"]) for who in ("framefeed", *PEERS))
        floor = f"{median(row['framefeed']) / median(row['floor']):.0%}" if "floor" in row else ""
        lines.append(f"| {name} | {rates} | {ratio(row):.1f}× | {floor} |")
    return "\n".join(lines)


def main():
    with Contender() as lerobot, Contender() as lance:
        for name in sys.argv[1:] or WORKLOADS:
            inputs.lance(WORKLOADS[name].dataset)
            begin = time.perf_counter()
            rows = run(name, WORKLOADS[name], {"lerobot": lerobot, "lance": lance})
            rows = save("datasets", rows, ["av", "lerobot", "torchcodec", "lancedb", "torch"])
            print(f"{name}: done in {time.perf_counter() - begin:.0f} s", file=sys.stderr)
    print("Samples/s: median (lowest–highest)\n\n" + table(rows))


if __name__ == "__main__":
    main()
