"""A full shuffle with room for a tenth of the frames, beside our own cold rate.

python benchmarks/look_ahead.py [--peers] [ROW ...]

Each figure is over whole epochs, the first apart. The cold ones are over a few batches of the same shuffle.
`--peers` adds lerobot and its Lance reader, which take several minutes more.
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
    SAMPLES,
    WORKLOADS,
    batches_of,
    check_agreement,
    measure,
    one_pass,
    open_peer,
    our_dataset,
    summary,
)
from harness import Contender, in_rotation, save, shown
from tables import markdown

ROUNDS = 3
# Each has its input, and the batches in a cold pass.
ENCODINGS = {
    "AV1, GOP 2": ("g1", 20),
    "H.264, GOP 30": ("g1-h264-30", 16),
    "H.264, GOP 250": ("g1-h264-250", 4),
}
ROWS = {
    f"{name}, {encoding}": replace(WORKLOADS[name], dataset=dataset, batches=batches)
    for (encoding, (dataset, batches)), name in product(ENCODINGS.items(), ("act", "diffusion"))
}


def open_ours(state, workload):
    dataset = state["dataset"] = our_dataset(workload, array_type="numpy")
    _, height, width = dataset[0][inputs.CAMERA].shape[-3:]
    state["loader"] = dataset.to_dataloader(BATCH, True, look_ahead=SAMPLES * height * width * 3 // 2 // 10)


def counted(state, loader):
    before = state["dataset"].counters.packets_decoded
    figures, samples = measure(lambda: loader), sum(map(len, loader.batch_sampler or ())) or SAMPLES
    return figures | {"packets_a_sample": (state["dataset"].counters.packets_decoded - before) / samples}


def epoch(state):
    return counted(state, state["loader"])


def cold_pass(state, batches):
    return counted(state, state["dataset"].to_dataloader(batch_sampler=batches, look_ahead=0))


def first_epoch(state):
    """Its last full batch, much of which comes from held frames, must equal a cold read of its samples."""
    for batch in state["loader"]:
        if len(batch["index"]) == BATCH:
            last = batch
    (expected,) = state["dataset"].to_dataloader(batch_sampler=[last["index"]], look_ahead=0)
    check_agreement(WORKLOADS["act"], last, {inputs.CAMERA: expected[inputs.CAMERA]})


def run(workload, ours, peers):
    inputs.dataset(workload.dataset)
    ours(open_ours, workload)
    ours(first_epoch)
    runs = {"framefeed": lambda _: ours(epoch), "cold": lambda n: ours(cold_pass, batches_of(workload, n))}
    for name, peer in peers.items():
        if name == "lance":
            inputs.lance(workload.dataset)
        peer(open_peer, name, workload, len(os.sched_getaffinity(0)))
        peer(one_pass, batches_of(workload, 100))
        runs[name] = partial(lambda contender, n: contender(one_pass, batches_of(workload, n)), peer)
    return {who: summary(passes) for who, passes in in_rotation(runs, ROUNDS).items()}


def table(rows):
    lines, peers = [], [peer for peer in PEERS if any(peer in row for row in rows.values())]
    for name, row in rows.items():
        ours, cold = row["framefeed"], row["cold"]
        cells = [f"{each['packets_a_sample']:.2f}" for each in (ours, cold)]
        cells += [shown(each["samples_per_s"]) for each in (ours, cold)]
        cells.append(f"{ours['samples_per_s']['median'] / cold['samples_per_s']['median']:.2f}×")
        cells += [shown(row[peer]["samples_per_s"]) if peer in row else "" for peer in peers]
        lines.append([name, *cells])
    header = ["Workload", "Packets a sample", "Cold", "Samples/s", "Cold", "Over cold", *peers]
    return markdown(header, lines)


def main():
    names = [each for each in sys.argv[1:] if each != "--peers"] or ROWS
    with ExitStack() as stack:
        ours = stack.enter_context(Contender())
        peers = {name: stack.enter_context(Contender()) for name in PEERS if "--peers" in sys.argv}
        rows = {name: run(ROWS[name], ours, peers) for name in names}
    print(table(save("look_ahead", rows, ["av"])))


if __name__ == "__main__":
    main()
