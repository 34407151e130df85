"""Read shuffled training batches, print the speed, and draw one sample. Needs no torch.

PYTHONPATH=tests python examples/demo.py [DATASET] [--seconds 5] [--fps 10]

The dataset may be of any format that `ff.open_dataset` takes. Without one, the demo makes one in .demo/.
"""

import argparse
import itertools
import shutil
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from rich.progress import Progress

import framefeed as ff
from framefeed.cli.app import main as framefeed

DEMO = Path(".demo")
CAMERAS = ("observation.images.top", "observation.images.wrist")
LENGTHS = (90, 60, 75, 45)
SIZE = (240, 320)
BATCH_SIZE = 32


def scene(camera, episode, progress):
    """A ball on its way across a chequered table, from above or from close by."""
    zoom = 1 + 2 * camera
    ball = np.array([0.5 + 0.25 * np.sin(6 * progress + episode), 0.15 + progress])
    centre = ball - 0.05 if camera else np.array([0.5, 0.67])
    y, x = ((np.arange(side) - side / 2) / (SIZE[0] * zoom) + at for side, at in zip(SIZE, centre))
    squares = np.floor(y * 8).astype(int)[:, None] + np.floor(x * 8).astype(int)
    picture = np.array([(196, 170, 128), (172, 144, 104)], np.uint8)[squares & 1]
    picture[(y[:, None] - ball[0]) ** 2 + (x - ball[1]) ** 2 < 0.005] = np.roll((40, 90, 210), episode)
    return picture


def make_demo_dataset(root):
    from support.datasets import make_dataset
    from support.media import write_video

    print(f"Making a small dataset in {root} ...")
    unfinished = root.with_suffix(".part")
    shutil.rmtree(unfinished, ignore_errors=True)
    make_dataset(unfinished, lengths=LENGTHS, videos=CAMERAS, size=SIZE, episodes_per_file=len(LENGTHS))
    for camera, key in enumerate(CAMERAS):
        pictures = (scene(camera, e, n / length) for e, length in enumerate(LENGTHS) for n in range(length))
        write_video(unfinished / f"videos/{key}/chunk-000/file-000.mp4", pictures, gop=2, size=SIZE)
    unfinished.rename(root)


def readable(open_dataset):
    """The cameras that have files, and whether there are actions."""
    meta = open_dataset().meta
    cameras = []
    for key in meta.camera_keys:
        try:
            with warnings.catch_warnings(action="ignore"):
                open_dataset(cameras=[key])[0]
        except ff.FramefeedError as error:
            if error.kind != "missing_file" or error.camera != key:
                raise
            print(f"Skipping the camera {key!r}, whose file {error.file!r} is missing.")
            continue
        cameras.append(key)
    return cameras, "action" in meta.features


def read_batches(dataset, seconds):
    loader = dataset.to_dataloader(batch_size=BATCH_SIZE, shuffle=True, seed=0)
    print(dataset)
    epochs = (batch for _ in itertools.count() for batch in loader)
    with loader, Progress() as bar:
        task = bar.add_task("Reading shuffled batches", total=seconds)
        start, samples, spent = time.perf_counter(), 0, 0
        while not samples or spent < seconds:
            batch = next(epochs)
            samples, spent = samples + len(next(iter(batch.values()))), time.perf_counter() - start
            bar.update(task, completed=spent)
    for key in [*dataset.meta.camera_keys, "action"]:
        if key in batch:
            print(f"  {key!r}: {batch[key].dtype}{batch[key].shape[1:]} a sample")
    print(f"{samples / spent:,.0f} samples/s ({samples:,} samples in {spent:.1f} s, start-up included)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", help="a path, a URL or a Hub id")
    parser.add_argument("--fps", type=float, help="for a recording, the samples to take a second")
    parser.add_argument("--seconds", type=float, default=5, help="how long to read for")
    arguments = parser.parse_args()
    source = arguments.dataset
    if not source:
        source = str((DEMO / "dataset").absolute())
        if not Path(source).exists():
            make_demo_dataset(Path(source))
    options = {"fps": arguments.fps} if arguments.fps else {}
    open_dataset = partial(ff.open_dataset, source, return_uint8=True, array_type="numpy", **options)
    try:
        cameras, has_actions = readable(open_dataset)
        dataset = open_dataset(cameras=cameras, delta_steps={"action": range(16)} if has_actions else None)
        read_batches(dataset, arguments.seconds)
    except ff.FramefeedError as error:
        sys.exit(f"error: {error}")
    if not cameras:
        print("There is no camera to draw.")
        return 0
    flags = [f"--sample={min(15, len(dataset) - 1)}", "--window=-20:60:15"]
    flags += [f"--camera={key}" for key in cameras]
    return framefeed(["show", *flags, f"--output={DEMO / 'sheet.png'}", "--overwrite", "--", source])


if __name__ == "__main__":
    sys.exit(main())
