"""Start-up time and memory on large datasets, and how shuffles mix. python benchmarks/scale.py"""

import json
import time

import numpy as np

import framefeed as ff
import inputs
from framefeed.loading.order import Order
from harness import Contender, family, save, spread

SIZES = {
    "v3.0, 1,000 episodes, 0.5M rows": ("v3.0", 1000, 500, 500),
    "v3.0, 10,000 episodes, 5M rows": ("v3.0", 10_000, 500, 500),
    "v2.1, 300 files": ("v2.1", 300, 50, 1),
    "v2.1, 3,000 files": ("v2.1", 3000, 50, 1),
    "v2.1, 10,000 episodes, 5M rows": ("v2.1", 10_000, 500, 1),
}


def start_and_read(state, root, count):
    begin, seen, processes = time.perf_counter(), [], None
    offsets = {"action": [step / 30 for step in range(100)]}
    dataset = ff.LeRobotDataset(root, delta_timestamps=offsets, return_uint8=True, array_type="numpy")
    for _, _ in zip(range(count), dataset.to_dataloader(32, shuffle=True)):
        seconds, processes = time.perf_counter() - begin, processes or family()
        usage = [(each.memory_info().rss / 1e6, each.num_fds()) for each in processes]
        seen.append((seconds, *map(sum, zip(*usage))))
    return seen


def at_size(root):
    runs = []
    for count in (1, 1, 1, 1, 400):
        with Contender() as fresh:
            runs.append(fresh(start_and_read, root, count))
    seconds, rss_mb, descriptors = zip(*runs[-1])
    return {
        "first_batch_s": spread([run[0][0] for run in runs], 2),
        "samples_per_s_of_400_batches": round(32 * 399 / (seconds[-1] - seconds[0])),
        "rss_mb_at_batches_10_200_400": [round(rss_mb[i]) for i in (9, 199, 399)],
        "most_descriptors": max(descriptors),
    }


def mixing(shuffle, block_size, pool_blocks):
    """Over 1,000 episodes of 400 frames, in batches of 32."""
    edges = np.arange(1001) * 400
    rows, _ = Order(400_000, 32, False, shuffle, 0, 1, block_size, pool_blocks).of_rank(0, 0, edges)
    batches = np.sort(rows.reshape(-1, 32))
    return {
        "episodes_in_a_batch": round(np.mean([len(set(batch)) for batch in batches // 400]), 1),
        "episodes_in_50_batches": round(np.mean([len(set(part)) for part in rows.reshape(-1, 1600) // 400])),
        "samples_within_a_second_of_a_batch_mate": round((np.diff(batches) <= 30).mean(), 3),
        "median_batches_between_adjacent_frames": int(np.median(np.abs(np.diff(rows.argsort() // 32)))),
    }


def main():
    rows = {name: at_size(inputs.large(*size)) for name, size in SIZES.items()}
    rows["global shuffle"] = mixing(True, 1, 1)
    rows |= {
        f"{pool} blocks of {size}": mixing("blocks", size, pool)
        for size, pool in ((64, 8), (64, 32), (16, 128), (64, 128))
    }
    for name, row in save("scale", rows, ["av", "pyarrow"]).items():
        print(f"{name}: {json.dumps(row)}")


if __name__ == "__main__":
    main()
