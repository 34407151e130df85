"""Cold LeRobot batches on all of a large machine's cores, beside the bare codec and lerobot.

python benchmarks/cores.py [WORKLOAD ...]

The workloads are those of datasets_speed.py, with passes that are longer by as much as there are more cores.
lerobot takes part if it is installed.
"""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("src", "tests")]

from datasets_speed import (  # noqa: E402
    WORKLOADS,
    batches_of,
    check_agreement,
    first_batch,
    floor_pass,
    median,
    one_pass,
    reopened,
    summary,
    tune,
)
from harness import Contender, in_rotation, save, shown  # noqa: E402
from tables import markdown  # noqa: E402

CORES = len(os.sched_getaffinity(0))
PEERS = ["lerobot"] * any(distributions(name="lerobot"))


def run(workload, readers, floor):
    workload = replace(workload, batches=workload.batches * max(1, CORES // 2))
    runs, expected = {"floor": lambda n: floor(floor_pass, workload, batches_of(workload, n))}, None
    for who, reader in readers.items():
        reader(partial(reopened, who), workload, 0, True)
        batch = reader(first_batch, batches_of(workload, 0))
        check_agreement(workload, expected := expected or batch, batch)
        tune(reader, partial(reopened, who), workload, [CORES // 2, CORES] if who in PEERS else [0])
        runs[who] = partial(lambda reader, n: reader(one_pass, batches_of(workload, n)), reader)
    return {who: summary(passes) for who, passes in in_rotation(runs).items()}


def table(rows):
    lines = []
    for name, row in rows.items():
        ours, peer = row["framefeed"], row.get("lerobot")
        beside = [shown(peer["samples_per_s"]), f"{median(ours) / median(peer):.1f}×"] if peer else ["", ""]
        lines.append(
            [name, shown(ours["samples_per_s"]), *beside, f"{median(ours) / median(row['floor']):.0%}"]
        )
    return markdown(["Workload", "framefeed", "lerobot", "Ratio", "Of the floor"], lines)


def main():
    with ExitStack() as stack:
        floor = stack.enter_context(Contender())
        readers = {who: stack.enter_context(Contender()) for who in ("framefeed", *PEERS)}
        for name in sys.argv[1:] or ("act", "diffusion", "vla", "small"):
            packages = ["av", *PEERS, *["torchcodec"] * len(PEERS)]
            rows = save("cores", {name: run(WORKLOADS[name], readers, floor)}, packages)
    print(table(rows))


if __name__ == "__main__":
    main()
