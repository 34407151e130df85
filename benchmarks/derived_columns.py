"""What added and mapped columns, varying offsets and their statistics cost, beside plain samples.

python benchmarks/derived_columns.py [WORKLOAD ...]
"""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

import inputs
from datasets_speed import BATCH, SAMPLES, Batches, first_batch, median, one_pass, summary
from harness import Contender, in_rotation, save, shown
from tables import markdown

ACTIONS = {"action": range(100)}
LATENT_SHAPE = (4, 28, 28)
EPISODE_ROWS, JOINTS, STATISTICS_ROWS = 10_000, 7, (2_500_000, 25_000_000)


@dataclass(frozen=True)
class Pair:
    """A plain dataset, and one like it that derives something."""

    batches: int
    aim: float
    """The derived one's least share of the plain one's rate."""
    samples: int = SAMPLES
    """How many of the samples are drawn from. A cache is warm for these."""


PAIRS = {"columns": Pair(128, 0.9, 512), "latents": Pair(256, 0.4), "goal": Pair(6, 0.9)}


def saved(name, shape, dtype):
    values = partial(np.random.default_rng(0).standard_normal, shape, np.float32)

    def write(path):
        with path.open("wb") as file:
            np.save(file, values().astype(dtype))

    return inputs.built(f"{name}.npy", write)


def relative(batch):
    batch["action"] -= batch["observation.state"][:, None]
    return batch


def future(frame_index, length, random):
    return (random * (length - frame_index)).astype(int)[:, None]


def dataset_of(name, is_derived):
    import framefeed as ff

    g1 = partial(ff.LeRobotDataset, inputs.dataset("g1"), return_uint8=True)
    if name == "goal":
        cameras = {"now": inputs.CAMERA, "goal": inputs.CAMERA}
        return g1(cameras=cameras, delta_steps=ACTIONS | {"goal": future if is_derived else [15]})
    if name == "latents":
        rows, latents = g1(cameras=[], delta_steps=ACTIONS), saved("latents", (SAMPLES, *LATENT_SHAPE), "f2")
        return rows.with_columns({"latent": latents}) if is_derived else rows
    warm = g1(delta_steps=ACTIONS, image_size=(224, 224), cache="1GiB")
    advantages = np.linspace(-1, 1, SAMPLES, dtype=np.float32)
    return warm.with_columns({"advantage": advantages}).map_columns(relative) if is_derived else warm


def batches_of(pair, seed):
    random, count = np.random.default_rng(seed), pair.batches * BATCH
    rows = np.concatenate([random.permutation(pair.samples) for _ in range(-(-count // pair.samples))])
    return rows[:count].reshape(-1, BATCH).tolist()


def open_loader(state, name, is_derived):
    state["dataset"], state["batches"] = dataset_of(name, is_derived), Batches()
    state["loader"] = state["dataset"].to_dataloader(batch_sampler=state["batches"], look_ahead=0)


def counted_pass(state, batches):
    before = state["dataset"].counters.packets_decoded
    figures = one_pass(state, batches)
    packets = state["dataset"].counters.packets_decoded - before
    return figures | {"packets_a_sample": packets / (len(batches) * BATCH)}


def check_agreement(name, plain, derived):
    expected = {key: each for key, each in plain.items() if not key.startswith("goal")}
    if name == "columns":
        expected = relative(expected)
    if name == "latents":
        expected["latent"] = np.load(inputs.WORK / "latents.npy")[plain["index"]]
    for key, each in expected.items():
        assert np.array_equal(derived[key], each), key


def run_pair(name):
    pair, runs, firsts = PAIRS[name], {}, []
    with ExitStack() as stack:
        for who in "plain", "derived":
            contender = stack.enter_context(Contender())
            contender(open_loader, name, who == "derived")
            firsts.append(contender(first_batch, batches_of(pair, 0)))
            runs[who] = partial(lambda each, seed: each(counted_pass, batches_of(pair, seed)), contender)
            runs[who](100)
        check_agreement(name, *firsts)
        return {who: summary(each) for who, each in in_rotation(runs).items()}


def statistics(state, rows):
    """Every episode has the same two files, so that the input is small and is not counted as memory."""
    import framefeed as ff

    episode = {
        key: np.load(saved(name, (EPISODE_ROWS, JOINTS), "f4"), mmap_mode="r")
        for key, name in (("action", "actions"), ("observation.state", "states"))
    }
    dataset = ff.Dataset.from_episodes(
        [episode] * (rows // EPISODE_ROWS), 30, delta_steps={"action": range(16)}, array_type="numpy"
    ).map_columns(relative)
    begin, cpu = time.perf_counter(), time.process_time()
    count = dataset.compute_stats()["action"]["count"].item()
    state["figures"] = {"s": time.perf_counter() - begin, "cpu_s": time.process_time() - cpu}
    assert count == rows * 16 - rows // EPISODE_ROWS * sum(range(16))


def figures_of(state):
    return {name: round(each, 1) for name, each in state["figures"].items()}


def run_statistics():
    """One run of each size, since the larger is long. Its time includes the sampling of its memory."""
    row = {}
    for rows in STATISTICS_ROWS:
        with Contender() as contender:
            row[str(rows)] = {"peak_mb": contender.peak_mb(statistics, rows)} | contender(figures_of)
    return row


def tables(rows):
    pairs = [
        [
            name,
            *(shown(row[who]["samples_per_s"]) for who in ("plain", "derived")),
            f"{median(row['derived']) / median(row['plain']):.0%}",
            f"{PAIRS[name].aim:.0%}",
            *(
                " / ".join(f"{row[who][figure]:.2f}" for who in ("plain", "derived"))
                for figure in ("cpu_ms_a_sample", "packets_a_sample")
            ),
        ]
        for name, row in rows.items()
        if name in PAIRS
    ]
    sizes = [
        [f"{int(count):,}", *(str(each[figure]) for figure in ("s", "cpu_s", "peak_mb"))]
        for count, each in rows.get("statistics", {}).items()
    ]
    header = ["Workload", "Plain", "Derived", "Share", "Aim", "CPU ms a sample", "Packets a sample"]
    return markdown(header, pairs) + "\n\n" + markdown(["Rows", "Seconds", "CPU seconds", "Peak MB"], sizes)


def main():
    for name in sys.argv[1:] or [*PAIRS, "statistics"]:
        row = run_statistics() if name == "statistics" else run_pair(name)
        rows = save("derived_columns", {name: row}, ["av", "numpy", "torch"])
    print("Samples/s: median (lowest–highest)\n\n" + tables(rows))


if __name__ == "__main__":
    main()
