"""A full shuffle with room for a tenth of the frames, beside our own cold rate, lerobot and Lance.

python benchmarks/look_ahead.py [ROW ...]

Each figure is over whole epochs, the first apart. The cold ones and the peers' are over a few batches.
"""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product

import inputs
from datasets_speed import (
    BATCH,
    PEERS,
    WORKLOADS,
    batches_of,
    check_agreement,
    first_batch,
    measure,
    one_pass,
    our_dataset,
    reopened,
    summary,
    tune,
)
from harness import Contender, in_rotation, save, shown
from tables import markdown

CORES = len(os.sched_getaffinity(0))
# Each has its input, and the batches in a cold pass.
ENCODINGS = {
    "AV1, GOP 2": ("g1", 20),
    "H.264, GOP 30": ("g1-h264-30", 16),
    "H.264, GOP 250": ("g1-h264-250-x8", 4),
}
ROWS = {
    f"{name}, {encoding}": replace(WORKLOADS[name], dataset=dataset, batches=batches)
    for (encoding, (dataset, batches)), name in product(ENCODINGS.items(), ("act", "diffusion"))
}


def open_ours(state, workload):
    dataset = state["dataset"] = our_dataset(workload, array_type="numpy")
    _, height, width = dataset[0][inputs.CAMERA].shape[-3:]
    state["loader"] = dataset.to_dataloader(
        BATCH, True, look_ahead=len(dataset) * height * width * 3 // 2 // 10
    )


def counted(state, loader):
    before = state["dataset"].counters.packets_decoded
    figures = measure(lambda: loader)
    samples = sum(map(len, loader.batch_sampler or ())) or len(state["dataset"])
    return figures | {"packets_a_sample": (state["dataset"].counters.packets_decoded - before) / samples}


def epoch(state):
    return counted(state, state["loader"])


def cold_pass(state, batches):
    return counted(state, state["dataset"].to_dataloader(batch_sampler=batches, look_ahead=0))


def cold_batch(state, batches):
    (batch,) = state["dataset"].to_dataloader(batch_sampler=batches, look_ahead=0)
    return batch


def first_epoch(state):
    """Its last full batch, much of which comes from held frames, must equal a cold read of its samples."""
    for batch in state["loader"]:
        if len(batch["index"]) == BATCH:
            last = batch
    expected = cold_batch(state, [last["index"]])
    check_agreement(WORKLOADS["act"], last, {inputs.CAMERA: expected[inputs.CAMERA]})


def run(workload, ours, peers):
    inputs.dataset(workload.dataset)
    ours(open_ours, workload)
    ours(first_epoch)
    runs = {"framefeed": lambda _: ours(epoch), "cold": lambda n: ours(cold_pass, batches_of(workload, n))}
    first = batches_of(workload, 0, 1)
    for name, peer in peers.items():
        if name == "lance":
            inputs.lance(workload.dataset)
        tune(peer, partial(reopened, name), workload, [0, CORES + 1, CORES])
        check_agreement(workload, ours(cold_batch, first), peer(first_batch, first))
        runs[name] = partial(lambda contender, n: contender(one_pass, batches_of(workload, n)), peer)
    return {who: summary(passes) for who, passes in in_rotation(runs).items()}


def table(rows):
    lines = []
    for name, row in rows.items():
        ours, cold = row["framefeed"], row["cold"]
        cells = [f"{each['packets_a_sample']:.2f}" for each in (ours, cold)]
        cells += [shown(each["samples_per_s"]) for each in (ours, cold)]
        cells.append(f"{ours['samples_per_s']['median'] / cold['samples_per_s']['median']:.2f}×")
        cells += [shown(row[peer]["samples_per_s"]) for peer in PEERS]
        lines.append([name, *cells])
    header = ["Workload", "Packets a sample", "Cold", "Samples/s", "Cold", "Over cold", "lerobot", "Lance"]
    return markdown(header, lines)


def main():
    with ExitStack() as stack:
        ours = stack.enter_context(Contender())
        peers = {name: stack.enter_context(Contender()) for name in PEERS}
        for name in sys.argv[1:] or ROWS:
            rows = save("look_ahead", {name: run(ROWS[name], ours, peers)}, ["av", "lerobot", "lancedb"])
    print(table(rows))


if __name__ == "__main__":
    main()
