"""CPU time for each sample of examples/openpi_loader.py, beside lerobot's under the same transforms.

A sample is one 480×640 camera, letterboxed to 224×224, and 50 actions, in batches of JAX arrays. Helpers'
time counts. lerobot reads in the trainer's process with one thread, which spares it the cost of workers.
"""

from itertools import islice

import jax
import torch

import inputs
from harness import cpu_s, in_rotation, save, spread
from support.openpi_stand_in import lerobots_loader, run_example, train_config

BATCH_SIZE, WARM_BATCHES, BATCHES, ROUNDS = 32, 4, 8, 3


def measuring(batches):
    def run(_):
        before = cpu_s()
        samples = sum(len(batch["state"]) for batch in islice(batches, BATCHES))
        return 1000 * (cpu_s() - before) / samples

    for _ in range(WARM_BATCHES):  # Helpers start, and files are opened.
        next(batches)
    return run


def main():
    torch.set_num_threads(1)
    config, (example, _) = train_config(inputs.dataset("g1"), [inputs.CAMERA], BATCH_SIZE, 50), run_example()
    contenders = {
        "framefeed": lambda: iter(example.create_data_loader(config, shuffle=True, skip_norm_stats=True)),
        "lerobot": lambda: map(jax.device_put, lerobots_loader(config, skip_norm_stats=True, shuffle=True)),
    }
    rows = {}
    # One after the other, so that what framefeed decodes ahead is not counted for lerobot.
    for name, batches in reversed(contenders.items()):
        rows[name] = spread(in_rotation({name: measuring(batches())}, ROUNDS)[name], 2)
        print("{}: {median} ms of CPU time a sample ({min}–{max})".format(name, **rows[name]))
    save("openpi_speed", {"cpu_ms": rows}, ["lerobot", "torchcodec", "jax", "openpi-client", "av"])


if __name__ == "__main__":
    main()
