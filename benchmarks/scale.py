"""How well each kind of shuffle mixes. python benchmarks/scale.py"""

import json

import numpy as np

from framefeed.loader.order import Order, ShardOptions
from framefeed.samples.indices import BatchIndices
from framefeed.samples.population import Population
from harness import save


def mixing(shuffle, block_size, pool_blocks):
    """Over 1,000 episodes of 400 frames, in batches of 32."""
    edges = np.arange(1001) * 400
    order = Order(Population.whole(edges), 400_000, shuffle, 0, block_size, pool_blocks)
    rows = order.shard(0, [], ShardOptions(1, 400_000, False), 0).indices(0, BatchIndices(None)).rows
    batches = np.sort(rows.reshape(-1, 32))
    return {
        "episodes_in_a_batch": round(np.mean([len(set(batch)) for batch in batches // 400]), 1),
        "episodes_in_50_batches": round(np.mean([len(set(part)) for part in rows.reshape(-1, 1600) // 400])),
        "samples_within_a_second_of_a_batch_mate": round((np.diff(batches) <= 30).mean(), 3),
        "median_batches_between_adjacent_frames": int(np.median(np.abs(np.diff(rows.argsort() // 32)))),
    }


def main():
    rows = {"global shuffle": mixing(True, 1, 1)}
    rows |= {
        f"{pool} blocks of {size}": mixing("blocks", size, pool)
        for size, pool in ((64, 8), (64, 32), (16, 128), (64, 128))
    }
    for name, row in save("scale", rows, ["av", "pyarrow"]).items():
        print(f"{name}: {json.dumps(row)}")


if __name__ == "__main__":
    main()
