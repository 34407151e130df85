"""Speed where it is used: beside a busy trainer, inside `framefeed train`, and on many cores.

python benchmarks/training.py [trainer] [train] [train-augmented] [transforms] [first-batch] [serial]
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import inputs
from datasets_speed import (
    BATCH,
    WORKLOADS,
    batches_of,
    check_agreement,
    first_batch,
    measure,
    median,
    one_pass,
    open_peer,
    our_dataset,
    summary,
)
from harness import Contender, cold_options, cpu_s, family, in_rotation, save, shown, spread, timed
from tables import markdown

ACT, CORES = WORKLOADS["act"], len(os.sched_getaffinity(0))
STEP_S, STEPS = 0.25, 16
GIL_SAMPLES_A_S = 400
TRANSFORMED, CACHED = "--dataset.image_transforms.enable=true", "--cache=4GiB"
COLD = "--look-ahead=0"


def open_on_one_thread(state):
    state["batches"] = []
    state["loader"] = our_dataset(ACT, decode_parallelism=1).to_dataloader(
        batch_sampler=state["batches"], **cold_options()
    )


def share_of_steps(state, kind, seed, steps=STEPS):
    """The steps' CPU time over the loop's wall time, in percent, from an empty prefetch queue."""
    import torch

    torch.set_num_threads(1)
    state["batches"][:] = [batch[:24] for batch in batches_of(ACT, seed, steps)]
    small, stepping_s, begin = torch.ones(8, 8), 0, time.perf_counter()
    work = {"Python": lambda n: n * n % 7, "torch": lambda _: small @ small + 1}[kind]
    for _ in state["loader"]:
        first = time.thread_time()
        while time.thread_time() - first < STEP_S:
            for n in range(200):
                work(n)
        stepping_s += time.thread_time() - first
    return 100 * stepping_s / (time.perf_counter() - begin)


def trainer():
    with ExitStack() as stack:
        readers = {who: stack.enter_context(Contender()) for who in ("framefeed", "lerobot")}
        readers["framefeed"](open_on_one_thread)
        readers["lerobot"](open_peer, "lerobot", ACT, 1)
        batches = [each(first_batch, batches_of(ACT, 100)) for each in readers.values()]
        check_agreement(ACT, batches[0], batches[-1])
        for each in readers.values():
            each(one_pass, batches_of(ACT, 101, STEPS))
        rows = {}
        for kind in ("Python", "torch"):
            shares = in_rotation({who: partial(each, share_of_steps, kind) for who, each in readers.items()})
            rows[f"trainer, {kind} step"] = {who: spread(values) for who, values in shares.items()}
        return rows


class _Built(BaseException):
    pass


def build_trainer(state, who, *flags):
    """Run the real trainer as far as its loop, and keep the loader that it would cycle through."""
    from lerobot.scripts import lerobot_train

    from framefeed.cli.app import main

    def keep(loader):
        state["loader"] = loader
        raise _Built

    state.clear()
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory() as folder,
        suppress(_Built),
        mock.patch.object(lerobot_train, "cycle", keep),
    ):
        arguments = [
            *(
                "--dataset.repo_id=bench/g1",
                f"--dataset.root={inputs.dataset('g1')}",
                f"--output_dir={folder}/run",
            ),
            *(
                "--policy.type=act",
                "--policy.device=cpu",
                "--policy.push_to_hub=false",
                "--trackio.enable=false",
            ),
            *("--policy.pretrained_backbone_weights=null", f"--batch_size={BATCH}", *flags),
        ]
        sys.argv = ["lerobot-train", *arguments]
        lerobot_train.main() if who == "lerobot" else main(["train", *arguments])


def train_epoch(state, epoch, batches=None):
    state["loader"].set_epoch(epoch)
    return measure(lambda: islice(state["loader"], batches))


def train_batch(state):
    state["loader"].set_epoch(0)
    return {key: value.numpy() for key, value in next(iter(state["loader"])).items() if key != "task"}


def trainers(common, variants):
    """A row for each of our `variants` of flags, beside `lerobot-train` with the `common` ones."""
    with ExitStack() as stack:
        peer, rates = stack.enter_context(Contender()), {}
        for workers in (0, CORES + 1, CORES):
            peer(build_trainer, "lerobot", f"--num_workers={workers}", *common)
            peer(train_epoch, 100, 8)
            rates[workers] = peer(train_epoch, 101, 40)["rate"]
        workers = max(rates, key=rates.get)
        flags = [f"--num_workers={workers}", *common]
        if workers != CORES:
            peer(build_trainer, "lerobot", *flags)
        readers, expected = {("lerobot", ""): peer}, peer(train_batch)
        if TRANSFORMED in common:  # The draws differ. datasets_speed.py compares the pictures for one draw.
            del expected[inputs.CAMERA]
        for name, ours in variants.items():
            readers["framefeed", name] = each = stack.enter_context(Contender())
            each(build_trainer, "framefeed", *flags, *ours)
            check_agreement(ACT, each(train_batch), expected)
        for each in readers.values():
            each(train_epoch, 102)
        passes = in_rotation({name: partial(each, train_epoch) for name, each in readers.items()})
        for each in readers.values():
            each(dict.clear)
    lerobot = summary(passes.pop(("lerobot", ""))) | {"workers": workers}
    return {
        f"train, {name}": {"framefeed": summary(passes["framefeed", name]), "lerobot": lerobot}
        for name in variants
    }


def train():
    return trainers([], {"cold": [COLD], "warm": [CACHED]})


def train_augmented():
    """lerobot's transforms are slow, so an epoch is two episodes."""
    variants = {
        "--augment, cold": ["--augment", COLD],
        "--augment, warm": ["--augment", CACHED],
        "transforms in Python, cold": [COLD],
    }
    return trainers([TRANSFORMED, "--dataset.episodes=[0,1]"], variants)


def unchanged(window):
    return window


def wait_after_a_step(state, workload, seed):
    """The time in `next()` after a long step, as a percentage of the time to read a batch."""
    batches = batches_of(workload, seed, 6)
    dataset = state.setdefault(workload, our_dataset(workload, image_transforms=unchanged))
    read_s = timed(
        lambda: [None for _ in dataset.to_dataloader(batch_sampler=batches, **cold_options())]
    ) / len(batches)
    passing, waits_s = iter(dataset.to_dataloader(batch_sampler=batches, **cold_options())), []
    next(passing)
    for _ in batches[1:]:
        time.sleep(3 * read_s)
        waits_s.append(timed(next, passing))
    return 100 * sum(waits_s) / len(waits_s) / read_s


def transforms():
    rows = {}
    with Contender() as reader:
        for name in ("act", "diffusion", "window"):
            runs = {"framefeed": partial(reader, wait_after_a_step, WORKLOADS[name])}
            in_rotation(runs, 1)
            rows[f"transforms, {name}"] = {who: spread(values) for who, values in in_rotation(runs).items()}
    return rows


def wait_for_first_batch(state):
    import torch  # noqa: F401

    from framefeed import LeRobotDataset  # noqa: F401

    return timed(lambda: next(iter(our_dataset(ACT).to_dataloader(BATCH, shuffle=True))))


def first_batches():
    waits = []
    for _ in range(5):
        with Contender() as reader:
            waits.append(reader(wait_for_first_batch))
    return {"first batch": {"framefeed": spread(waits, 2)}}


def serial_costs(state, workload):
    """Microseconds a sample: of all processes, of the trainer's, and of a helper holding its interpreter."""
    loader = our_dataset(workload, decode_parallelism=1).to_dataloader(BATCH, shuffle=True, **cold_options())

    def read(until):
        samples = 0
        while not until():
            samples += sum(len(batch["task"]) for batch in islice(loader, 40))
        return samples

    def for_seconds(seconds):
        end = time.monotonic() + seconds
        return read(lambda: time.monotonic() > end)

    for_seconds(2)
    (helper,) = family()[1:]
    all_s, own_s = cpu_s(), time.process_time()
    samples = for_seconds(4)
    all_us, own_us = (
        (now - then) / samples * 1e6 for now, then in ((cpu_s(), all_s), (time.process_time(), own_s))
    )
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", "--gil", "--format=raw"]
    spy += [f"--pid={helper.pid}", f"--rate={GIL_SAMPLES_A_S}", "--duration=5", f"--output={os.devnull}"]
    with subprocess.Popen(spy, stdout=subprocess.PIPE, text=True) as run:
        read(lambda: run.poll() is not None)
        held, missed = map(int, re.search(r"Samples: (\d+) Errors: (\d+)", run.stdout.read()).groups())
    # The helper has one thread and is never idle. A look that failed counts against it.
    share = (held + missed) / (5 * GIL_SAMPLES_A_S)
    return {"all_us": all_us, "trainer_us": own_us, "helper_gil_us": share * (all_us - own_us)}


def serial():
    from framefeed.loader.helpers.pool import MAX_HELPERS, threads_a_helper

    rows = {}
    for name in ("act", "small"):
        with Contender() as reader:
            costs = reader(serial_costs, WORKLOADS[name])
        threads = threads_a_helper(our_dataset(WORKLOADS[name], array_type="numpy").batch_driver().samples)
        by_helpers = MAX_HELPERS * min(threads, costs["all_us"] / costs["helper_gil_us"])
        cores = min(costs["all_us"] / costs["trainer_us"], by_helpers)
        rows[f"serial, {name}"] = {k: round(v, 1) for k, v in costs.items()} | {
            "threads": threads,
            "cores": int(cores),
        }
    return rows


def of_kind(rows, kind):
    return {name.partition(", ")[2]: row for name, row in rows.items() if name.startswith(f"{kind}, ")}


def percent(figure):
    return "{median:.0f}% ({min:.0f}–{max:.0f})".format(**figure)


def train_ratio(row):
    return median(row["framefeed"]) / median(row["lerobot"])


def trainer_ratio(row):
    return row["framefeed"]["median"] / row["lerobot"]["median"]


def tables(rows):
    both = ("framefeed", "lerobot")
    steps = [[name, *(percent(row[who]) for who in both)] for name, row in of_kind(rows, "trainer").items()]
    rates = [
        [name, *(shown(row[who]["samples_per_s"]) for who in both), f"{train_ratio(row):.1f}×"]
        for name, row in of_kind(rows, "train").items()
    ]
    waits = [[f"`{name}`", percent(row["framefeed"])] for name, row in of_kind(rows, "transforms").items()]
    costs = [
        [f"`{name}`", *(f"{value:,g}" for value in row.values())]
        for name, row in of_kind(rows, "serial").items()
    ]
    first = (
        "{median} s ({min}–{max})".format(**rows["first batch"]["framefeed"]) if "first batch" in rows else ""
    )
    return {
        "trainer": markdown(["Step", "framefeed", "lerobot, one worker"], steps),
        "train": markdown(["Run", "`framefeed train`", "`lerobot-train`", "Ratio"], rates),
        "transforms": markdown(["Workload", "`next()`, of the time to read a batch"], waits),
        "start": f"The first batch of `act` comes {first} after the constructor is called.",
        "serial": markdown(
            ["Workload", "All CPU, µs", "Trainer, µs", "A helper's GIL, µs", "Threads a helper", "Cores"],
            costs,
        ),
    }


def main():
    parts = {
        "trainer": trainer,
        "train": train,
        "train-augmented": train_augmented,
        "transforms": transforms,
        "first-batch": first_batches,
        "serial": serial,
    }
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"There is no part called {unknown.pop()!r}. The parts are {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        begin = time.perf_counter()
        rows = save("training", parts[name](), ["av", "lerobot", "torchcodec", "torch", "accelerate"])
        print(f"{name}: done in {time.perf_counter() - begin:.0f} s", file=sys.stderr)
    print(*tables(rows).values(), sep="\n\n")


if __name__ == "__main__":
    main()
