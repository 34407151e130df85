"""DROID's shape at 7,500 and 75,000 episodes: first batch, samples/s and memory.

python benchmarks/droid.py [start | later | steady | lerobot | images] [LAYOUT]
"""

import os
import sys
import time
import warnings
from contextlib import ExitStack
from functools import partial
from itertools import islice

import numpy as np
import pyarrow.parquet as pq

import inputs
from datasets_speed import median
from droid_inputs import CAMERAS, FPS, LAYOUTS, LENGTH, droid
from harness import Contender, cold_options, family, in_rotation, save, shown, spread
from tables import markdown

SIZES = (7500, 75_000)
BATCH, EARLY_BATCHES, TIMED_BATCHES, PEER_BATCHES = 32, 20, 40, 4
OPTIONS = {"delta_timestamps": {"action": [step / FPS for step in range(16)]}, "return_uint8": True}
LATER_BATCHES = range(100, 160)
PACKAGES = ["av", "pyarrow", "numpy"]


def name_of(layout, episodes):
    return f"{layout}, {episodes:,} episodes"


def rate(batches):
    begin = time.perf_counter()
    return sum(len(batch["index"]) for batch in batches) / (time.perf_counter() - begin)


def start(state, root, shuffle):
    """From the constructor. Nothing of the dataset is in framefeed's memory yet."""
    import framefeed as ff

    opening, begin = ff.LeRobotDataset, time.perf_counter()
    batches = iter(
        opening(root, array_type="numpy", **OPTIONS).to_dataloader(
            BATCH, shuffle, **({} if shuffle == "blocks" else cold_options())
        )
    )
    next(batches)
    return time.perf_counter() - begin, rate(islice(batches, EARLY_BATCHES)) if shuffle is True else None


def starts(layout):
    def fresh(root, shuffle, _):
        with Contender() as contender:
            return contender(start, root, shuffle)

    cases = [(size, shuffle) for size in SIZES for shuffle in (True, "blocks")]
    runs = in_rotation({case: partial(fresh, droid(layout, case[0]), case[1]) for case in cases})
    return {
        f"start, {name_of(layout, size)}": {
            "first_batch_s": spread([run[0] for run in runs[size, True]], 2),
            "first_batch_by_blocks_s": spread([run[0] for run in runs[size, "blocks"]], 2),
            "early_samples_per_s": spread([run[1] for run in runs[size, True]], 0),
        }
        for size in SIZES
    }


def later(state, root):
    import framefeed as ff

    dataset = ff.LeRobotDataset(root, array_type="numpy", **OPTIONS)
    batches = iter(dataset.to_dataloader(BATCH, True, **cold_options()))
    rate(islice(batches, LATER_BATCHES.start))
    return rate(islice(batches, len(LATER_BATCHES)))


def laters(layout):
    def fresh(root, _):
        with Contender() as contender:
            return contender(later, root)

    rates = in_rotation({size: partial(fresh, droid(layout, size)) for size in SIZES})
    return {f"later, {name_of(layout, size)}": {"samples_per_s": spread(rates[size], 0)} for size in SIZES}


def memory_mb(state):
    """The PSS of this process and its helpers apart from the shared records, and the size of those."""
    maps = [each for process in family() for each in process.memory_maps()]
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    files = [os.stat(link) for link in links if "framefeed-records" in os.path.realpath(link)]
    private = sum(each.pss for each in maps if "framefeed-records" not in each.path)
    return round(private / 1e6), round(sum({each.st_ino: each.st_size for each in files}.values()) / 1e6)


def touch_every_episode(state, root, part=slice(None)):
    """As a run's first half per cent does, but with no decoding. Gives this process's memory after that."""
    import framefeed as ff

    dataset = ff.LeRobotDataset(root, array_type="numpy", **OPTIONS)
    firsts = np.arange(0, len(dataset), LENGTH)[part]
    for rows in np.array_split(firsts, len(firsts) // 250):
        dataset.batch_driver().samples.gather(rows)
    return memory_mb(state)[0]


def open_ours(state, root):
    import framefeed as ff

    state["batches"] = []
    state["loader"] = ff.LeRobotDataset(root, **OPTIONS).to_dataloader(
        batch_sampler=state["batches"], **cold_options()
    )


def batches_of(episodes, seed, count):
    return np.random.default_rng(seed).choice(episodes * LENGTH, (count, BATCH), replace=False).tolist()


def one_pass(state, batches):
    state["batches"][:] = batches
    return rate(state["loader"])


def pass_of(contender, episodes, count, seed):
    return contender(one_pass, batches_of(episodes, seed, count))


def steady(layout):
    with ExitStack() as stack:
        ranks, touched = {size: stack.enter_context(Contender()) for size in SIZES}, {}
        for size, rank in ranks.items():
            rank(open_ours, droid(layout, size))
            with Contender() as another_rank:
                touched[size] = another_rank(touch_every_episode, droid(layout, size))
            pass_of(rank, size, TIMED_BATCHES, 99)
        rates = in_rotation({size: partial(pass_of, ranks[size], size, TIMED_BATCHES) for size in SIZES})
        return {
            f"steady, {name_of(layout, size)}": {
                "samples_per_s": spread(rates[size], 0),
                "private_and_shared_mb": ranks[size](memory_mb),
                "private_mb_of_a_process_that_has_touched_every_episode": touched[size],
            }
            for size in SIZES
        }


def open_lerobot(state, root, workers):
    os.environ["HF_DATASETS_CACHE"] = str(inputs.WORK / "lerobot-rows")
    import torch
    from lerobot.datasets import LeRobotDataset

    warnings.simplefilter("ignore")
    begin, state["batches"] = time.perf_counter(), []
    state["dataset"] = state.get("dataset") or LeRobotDataset("bench/droid", root, **OPTIONS)
    state["loader"] = torch.utils.data.DataLoader(
        state["dataset"],
        batch_sampler=state["batches"],
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    one_pass(state, [list(range(BATCH))])
    return time.perf_counter() - begin


def tensors(state, batches):
    state["batches"][:] = batches
    (batch,) = state["loader"]
    return {key: batch[key].numpy() for key in (*CAMERAS, "action", "index")}


def beside_lerobot(layout):
    """It reads only v3.0. Its first batch waits for a copy of the rows, which later runs find."""
    cores = len(os.sched_getaffinity(0))
    for size in SIZES:
        with Contender() as ours, Contender() as peer:
            ours(open_ours, droid(layout, size))
            first_s, trials = peer(open_lerobot, droid(layout, size), cores), {}
            mine, theirs = (each(tensors, batches_of(size, 98, 1)) for each in (ours, peer))
            assert all(np.abs(mine[key].astype(float) - theirs[key]).max() <= 1 for key in mine)
            for workers in (cores, 2 * cores):
                peer(open_lerobot, None, workers)
                trials[workers] = pass_of(peer, size, PEER_BATCHES, 100 + workers)
            peer(open_lerobot, None, best := max(trials, key=trials.get))
            rates = in_rotation(
                {
                    who: partial(pass_of, each, size, PEER_BATCHES)
                    for who, each in (("ours", ours), ("peer", peer))
                }
            )
            row = {
                "first_batch_s": round(first_s, 1),
                "workers": best,
                "samples_per_s": spread(rates["peer"], 0),
                "framefeed_samples_per_s_from_its_start": spread(rates["ours"], 0),
                "memory_mb": peer(memory_mb)[0],
            }
        save("droid", {f"lerobot, {name_of(layout, size)}": row}, PACKAGES)  # The next size takes minutes.
    return {}


def image_dataset():
    return inputs.built("small-images", lambda root: inputs.with_images(root, "PNG", (72, 96), [48] * 100))


def image_bytes(state, root):
    """With the bound on row groups in memory at a tenth of the dataset."""
    os.environ["FRAMEFEED_HELPERS"] = "0"
    import framefeed as ff
    from framefeed.columns import images

    pictures = pq.read_table(root / "data/chunk-000/file-000.parquet")[inputs.CAMERA].to_pylist()
    stored = sum(len(each["bytes"]) for each in pictures)
    images.MAX_GROUP_BYTES = stored // 10
    dataset, totals = ff.LeRobotDataset(root, array_type="numpy"), [0]
    for seed in range(3):
        rate(dataset.to_dataloader(BATCH, True, seed=seed, **cold_options()))
        totals.append(dataset.counters.bytes_read)
    return {"stored": stored // len(dataset), "read_in_each_pass": (np.diff(totals) // len(dataset)).tolist()}


def images(_):
    with Contender() as contender:
        return {"bytes of an image": contender(image_bytes, image_dataset())}


def _cells(row, *keys):
    """A dash stands for a part that has not been run."""

    def cell(figure):
        if not isinstance(figure, dict):
            return " / ".join(f"{each:,}" for each in np.atleast_1d(figure).tolist())
        return shown(figure) if figure["max"] > 50 else "{median:.1f} ({min:.1f}–{max:.1f})".format(**figure)

    return [cell(row[key]) if row else "–" for key in keys]


def tables(rows):
    names = [name_of(layout, size) for layout in LAYOUTS for size in SIZES]
    early = {"first_batch_s": "First batch, s", "first_batch_by_blocks_s": "By blocks, s"}
    early["early_samples_per_s"] = "Early samples/s"
    later = {"samples_per_s": "Steady samples/s", "private_and_shared_mb": "Private / shared, MB"}
    later["private_mb_of_a_process_that_has_touched_every_episode"] = "One process at its most, MB"
    peer = {"first_batch_s": "lerobot's first batch, s", "memory_mb": "Its memory, MB", "workers": "Workers"}
    peer |= {"samples_per_s": "Its samples/s", "framefeed_samples_per_s_from_its_start": "Ours, early"}
    image = {"stored": "Bytes of an image", "read_in_each_pass": "Read for it in epochs 1 / 2 / 3"}
    ours = [
        [name, *_cells(rows.get(f"start, {name}"), *early), *_cells(rows.get(f"steady, {name}"), *later)]
        for name in names
    ]
    theirs = [[name, *_cells(row, *peer)] for name in names if (row := rows.get(f"lerobot, {name}"))]
    pairs = {layout: [rows.get(f"later, {name_of(layout, size)}") for size in SIZES] for layout in LAYOUTS}
    hundredth = [
        [layout, *(shown(each["samples_per_s"]) for each in pair), f"{median(pair[1]) / median(pair[0]):.0%}"]
        for layout, pair in pairs.items()
        if all(pair)
    ]
    return {
        "droid_later": markdown(["Layout", *(f"{size:,} episodes" for size in SIZES), "Share"], hundredth),
        "scale": markdown(["Dataset", *early.values(), *later.values()], ours),
        "droid_lerobot": markdown(["Dataset", *peer.values()], theirs),
        "image_bytes": markdown(list(image.values()), [_cells(rows.get("bytes of an image"), *image)]),
    }


def main(*chosen):
    parts = {"start": (starts, LAYOUTS), "later": (laters, LAYOUTS), "steady": (steady, LAYOUTS)}
    parts |= {"lerobot": (beside_lerobot, ["v3.0"]), "images": (images, [None])}
    for part in chosen[:1] or parts:
        measure, layouts = parts[part]
        for layout in chosen[1:] or layouts:
            print(rows := measure(layout), flush=True)
            save("droid", rows, PACKAGES)


if __name__ == "__main__":
    main(*sys.argv[1:])
