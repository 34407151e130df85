"""Batches as NumPy arrays, with no torch. With JAX, `jax.device_put` takes them as they are.

python examples/numpy_loop.py DATASET
"""

import sys

import framefeed as ff

dataset = ff.open_dataset(sys.argv[1], return_uint8=True, array_type="numpy")
camera, samples, brightness = dataset.meta.camera_keys[0], 0, 0.0
for batch in dataset.to_dataloader(batch_size=16, shuffle=True, seed=0):
    batch.pop("task", None)  # The one value that is not an array.
    samples += len(batch[camera])
    brightness += batch[camera].mean(axis=(1, 2, 3)).sum()
print(f"{samples} samples, mean brightness {brightness / samples:.1f}")
