"""CPU time for each sample of examples/openpi_loader.py, beside lerobot's under the same transforms.

A sample is one 480×640 camera, letterboxed to 224×224, and 50 actions, in batches of JAX arrays. Helpers'
time counts. lerobot reads in the trainer's process with one thread, which spares it the cost of workers.
"""

from itertools import islice

import jax
import torch

import inputs
from harness import cpu_s, save, spread
from support.openpi_stand_in import lerobots_loader, run_example, train_config

BATCH_SIZE, WARM_BATCHES, BATCHES, ROUNDS = 32, 4, 8, 3


def cpu_ms(batches, count):
    before = cpu_s()
    samples = sum(len(batch["state"]) for batch in islice(batches, count))
    return 1000 * (cpu_s() - before) / samples


def main():
    torch.set_num_threads(1)
    config, (example, _) = train_config(inputs.dataset("g1"), [inputs.CAMERA], BATCH_SIZE, 50), run_example()
    options, rows = {"shuffle": True, "skip_norm_stats": True}, {}
    # lerobot comes first, so that what framefeed decodes ahead is not counted for it.
    theirs = map(jax.device_put, lerobots_loader(config, **options))
    cpu_ms(theirs, WARM_BATCHES)
    rows["lerobot"] = spread([cpu_ms(theirs, BATCHES) for _ in range(ROUNDS)], 2)
    ours = example.create_data_loader(config, **options)
    epoch, batches = len(ours.loader), iter(ours)
    cpu_ms(batches, WARM_BATCHES)
    rounds = [cpu_ms(batches, BATCHES) for _ in range((epoch - WARM_BATCHES) // BATCHES)]
    # Look-ahead costs time while its memory fills, and saves time later, much of it on so small a dataset.
    rows["framefeed, at first"] = spread(rounds[:ROUNDS], 2)
    rows["framefeed, first epoch"] = spread(rounds, 2) | {"mean": round(sum(rounds) / len(rounds), 2)}
    for name, row in rows.items():
        print(f"{name}: ms of CPU time a sample: {row}")
    save("openpi_speed", {"cpu_ms": rows}, ["lerobot", "torchcodec", "jax", "openpi-client", "av"])


if __name__ == "__main__":
    main()
