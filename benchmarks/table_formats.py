"""Paimon and Lance tables: framefeed beside each one's own reader.

python benchmarks/table_formats.py [paimon|lance [WORKLOAD ...]]
"""

import multiprocessing
import sys
import warnings
from functools import partial

import inputs
from datasets_speed import (
    WORKLOADS,
    Batches,
    batches_of,
    check_agreement,
    first_batch,
    median,
    one_pass,
    open_peer,
    options_of,
    summary,
    tune,
)
from harness import Contender, cold_options, in_rotation, save, shown
from support.tables import connect, to_paimon
from tables import markdown

FORMATS = ("paimon", "lance")
NAMES = ("act", "window", "overlap")


def warehouse():
    return inputs.built("g1-paimon", partial(to_paimon, inputs.dataset("g1")))


def open_theirs(kind, state, workload, workers):
    if kind == "lance":
        return open_peer(state, "lance", workload, workers)
    from pypaimon.multimodal import PaimonLeRobotDataset

    warnings.simplefilter("ignore")
    state.clear()
    table = connect(warehouse()).get_table("set")
    dataset = PaimonLeRobotDataset(table, video_backend="torchcodec", **options_of(workload))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pypaimon.multimodal", "datasets", "torchcodec.decoders"])
    in_workers = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": context}
    state["batches"] = Batches()
    state["loader"] = dataset.to_dataloader(batch_sampler=state["batches"], **(in_workers if workers else {}))


def open_ours(kind, state, workload, _):
    import framefeed as ff

    state.clear()
    if kind == "lance":
        dataset = ff.LeRobotDataset(inputs.lance("g1"), **options_of(workload))
    else:
        dataset = ff.PaimonDataset(connect(warehouse()).get_table("set"), **options_of(workload))
    state["batches"] = Batches()
    state["loader"] = dataset.to_dataloader(batch_sampler=state["batches"], **cold_options())


def run(kind, workload, ours, theirs):
    cores, contenders = multiprocessing.cpu_count(), {"framefeed": ours, "theirs": theirs}
    openers = {"framefeed": partial(open_ours, kind), "theirs": partial(open_theirs, kind)}
    batches, workers = [], {}
    for who, contender in contenders.items():
        contender(openers[who], workload, 0)
        batches.append(contender(first_batch, batches_of(workload, 0)))
        workers[who] = tune(
            contender, openers[who], workload, [0] if contender is ours else [0, cores + 1, cores]
        )
    assert batches[0].keys() == batches[1].keys()
    check_agreement(workload, *batches)
    runs = {
        who: partial(lambda each, number: each(one_pass, batches_of(workload, number)), contender)
        for who, contender in contenders.items()
    }
    return {who: summary(passes) | {"workers": workers[who]} for who, passes in in_rotation(runs).items()}


def table(rows):
    header = ["Table", "Workload", "framefeed", "Its own reader", "Ratio", "Its workers"]
    header += ["CPU ms a sample", "First batch, ms"]
    cells = []
    for name, row in rows.items():
        (kind, workload), both = name.split(), (row["framefeed"], row["theirs"])
        cells.append([kind.title(), f"`{workload}`", *(shown(each["samples_per_s"]) for each in both)])
        cells[-1] += [f"{median(both[0]) / median(both[1]):.1f}×", both[1]["workers"]]
        cells[-1].append(" / ".join(f"{each['cpu_ms_a_sample']:.1f}" for each in both))
        cells[-1].append(" / ".join(f"{each['first_batch_ms']:.0f}" for each in both))
    return markdown(header, cells)


def main():
    for kind in sys.argv[1:2] or FORMATS:
        inputs.lance("g1") if kind == "lance" else warehouse()
        with Contender() as ours, Contender() as theirs:
            for name in sys.argv[2:] or NAMES:
                row = run(kind, WORKLOADS[name], ours, theirs)
                packages = ["av", "lerobot", "torchcodec", "lancedb", "pypaimon", "torch"]
                rows = save("table_formats", {f"{kind} {name}": row}, packages)
    print("Samples/s: median (lowest–highest)\n\n" + table(rows))


if __name__ == "__main__":
    main()
