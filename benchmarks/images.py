"""`act` from PNG and from JPEG in Parquet, at 256×256: framefeed beside its last release and lerobot.

python benchmarks/images.py
"""

import multiprocessing
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import inputs
from datasets_speed import (
    WORKLOADS,
    batches_of,
    check_agreement,
    first_batch,
    median,
    one_pass,
    reopened,
    summary,
    tune,
)
from harness import Contender, in_rotation, save, shown
from remote import set_environment
from tables import markdown

RELEASE = inputs.WORK / "framefeed-0cc1f624b18a9a5cc3442c5cc3a8ffe2e88ccf5e"
READERS = ("framefeed", "0cc1f62", "lerobot")


def race(workload, peer):
    inputs.dataset(workload.dataset)
    with ExitStack() as stack:
        readers = dict(zip(READERS, [*map(stack.enter_context, (Contender(), Contender(RELEASE))), peer]))
        expected, cores = None, multiprocessing.cpu_count()
        for who, reader in readers.items():
            reader(
                set_environment, {"FRAMEFEED_CACHE_HOME": stack.enter_context(tempfile.TemporaryDirectory())}
            )
            tune(reader, partial(reopened, who), workload, [0, cores + 1, cores] if reader is peer else [0])
            batch = reader(first_batch, batches_of(workload, 0))
            check_agreement(workload, expected := expected or batch, batch)
        runs = {
            who: partial(lambda each, seed: each(one_pass, batches_of(workload, seed)), each)
            for who, each in readers.items()
        }
        return {who: summary(passes) for who, passes in in_rotation(runs).items()}


def table(rows):
    cells = [
        [
            name,
            *(shown(row[who]["samples_per_s"]) for who in READERS),
            *(f"{median(row['framefeed']) / median(row[who]):.1f}×" for who in READERS[1:]),
        ]
        for name, row in rows.items()
    ]
    return markdown(["Images", *READERS, *(f"Over {who}" for who in READERS[1:])], cells)


def main():
    with Contender() as peer:
        workloads = {kind: replace(WORKLOADS["act"], dataset=f"g1-{kind}") for kind in ("PNG", "JPEG")}
        rows = {kind: race(workload, peer) for kind, workload in workloads.items()}
    print(table(save("images", rows, ["lerobot", "pillow", "simplejpeg", "isal"])))


if __name__ == "__main__":
    main()
