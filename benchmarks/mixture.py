"""Eight datasets in one loader, beside one of them, and beside a ConcatDataset of lerobot's.

python benchmarks/mixture.py [WORKLOAD ...]
"""

import multiprocessing
import shutil
import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

import inputs
from datasets_speed import (
    BATCH,
    SAMPLES,
    WORKLOADS,
    Batches,
    check_agreement,
    first_batch,
    median,
    one_pass,
    options_of,
    summary,
)
from harness import Contender, cold_options, in_rotation, save, shown
from tables import markdown

SOURCES, ROUNDS = 8, 9
ACT = WORKLOADS["act"]
# So few of each source's samples that the frames of all eight fit a cache.
WARM_SAMPLES = 512


@dataclass(frozen=True)
class Mix:
    batches: int
    has_peer: bool = False
    is_unlike: bool = False
    """Every other source has its camera under another name, so that half of each batch is blank."""
    is_warm: bool = False


MIXES = {
    "mixture": Mix(16, has_peer=True),
    "mixture, two camera names": Mix(16, is_unlike=True),
    "mixture, 224×224, warm cache": Mix(256, is_warm=True),
}


def roots():
    def copy(root):
        shutil.copytree(inputs.dataset("g1"), root, copy_function=shutil.copyfile)
        root.chmod(0o755)

    return [inputs.built(f"g1-copy-{number}", copy) for number in range(SOURCES)]


def batches_of(mix, seed, sources, count=None):
    """The same rows for any number of sources, each from a source drawn at random."""
    random, count = np.random.default_rng(seed), count or mix.batches
    size = WARM_SAMPLES if mix.is_warm else SAMPLES
    rows = np.concatenate([random.permutation(size) for _ in range(-(-count * BATCH // size))])[
        : count * BATCH
    ]
    return (rows + SAMPLES * random.integers(0, sources, len(rows))).reshape(count, BATCH).tolist()


def open_ours(state, mix, sources):
    import framefeed as ff

    options = {"image_size": (224, 224), "cache": "2GiB"} if mix.is_warm else {}
    if sources == 1:
        dataset = ff.LeRobotDataset(roots()[0], **options_of(ACT), **options)
    else:
        rename = [{inputs.CAMERA: "other"} if mix.is_unlike and n % 2 else None for n in range(sources)]
        datasets = [ff.LeRobotDataset(root, **options_of(ACT)) for root in roots()]
        dataset = ff.Mixture(datasets, rename=rename, **options)
    state["batches"] = Batches()
    state["loader"] = dataset.to_dataloader(batch_sampler=state["batches"], **cold_options())
    if mix.is_warm:
        rows = np.arange(sources)[:, None] * SAMPLES + np.arange(WARM_SAMPLES)
        one_pass(state, rows.reshape(-1, BATCH).tolist())


def open_peer(state, workers):
    import torch
    from lerobot.datasets import LeRobotDataset

    warnings.simplefilter("ignore")
    state.clear()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lerobot.datasets", "torchcodec.decoders"])
    state["batches"] = Batches()
    state["loader"] = torch.utils.data.DataLoader(
        torch.utils.data.ConcatDataset(
            [LeRobotDataset("bench/g1", root, **options_of(ACT)) for root in roots()]
        ),
        batch_sampler=state["batches"],
        num_workers=workers,
        persistent_workers=bool(workers),
        multiprocessing_context=context if workers else None,
    )


def tuned(peer, mix):
    """Leave it at its best number of workers."""
    cores, rates = multiprocessing.cpu_count(), {}
    for workers in (0, cores + 1, cores):
        peer(open_peer, workers)
        peer(one_pass, batches_of(mix, 100, SOURCES, 6))
        rates[workers] = peer(one_pass, batches_of(mix, 101, SOURCES, 12))["rate"]
    if (best := max(rates, key=rates.get)) != cores:
        peer(open_peer, best)
    return best


def run(mix):
    sources = {"framefeed": SOURCES, "one": 1} | ({"lerobot": SOURCES} if mix.has_peer else {})
    with ExitStack() as stack:
        contenders, workers, firsts, runs = (
            {who: stack.enter_context(Contender()) for who in sources},
            {},
            {},
            {},
        )
        for who, contender in contenders.items():
            if who == "lerobot":
                workers[who] = {"workers": tuned(contender, mix)}
            else:
                contender(open_ours, mix, sources[who])
            firsts[who] = contender(first_batch, batches_of(mix, 0, sources[who]))
            runs[who] = partial(
                lambda c, count, n: c(one_pass, batches_of(mix, n, count)), contender, sources[who]
            )
            runs[who](102)
        if mix.is_unlike:
            firsts["framefeed"][inputs.CAMERA] += firsts["framefeed"]["other"]
        for theirs in firsts.values():
            check_agreement(ACT, firsts["framefeed"], theirs)
        return {who: summary(each) | workers.get(who, {}) for who, each in in_rotation(runs, ROUNDS).items()}


def table(rows):
    cells = [
        [
            name,
            *(shown(row[who]["samples_per_s"]) for who in ("framefeed", "one")),
            f"{median(row['framefeed']) / median(row['one']):.0%}",
            shown(row["lerobot"]["samples_per_s"]) if "lerobot" in row else "",
            " / ".join(f"{row[who]['cpu_ms_a_sample']:.2f}" for who in ("framefeed", "one")),
            " / ".join(f"{row[who]['first_batch_ms']:.0f}" for who in ("framefeed", "one")),
        ]
        for name, row in rows.items()
    ]
    header = ["Workload", "Eight datasets", "One of them", "Share", "Eight of lerobot's"]
    return markdown([*header, "CPU ms a sample, eight / one", "First batch, ms, eight / one"], cells)


def main():
    roots()
    for name in sys.argv[1:] or MIXES:
        rows = save("mixture", {name: run(MIXES[name])}, ["av", "lerobot", "torchcodec", "torch"])
    print("Samples/s: median (lowest–highest)\n\n" + table(rows))


if __name__ == "__main__":
    main()
