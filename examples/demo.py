"""Read shuffled training batches, print the speed, and draw one sample. Needs no torch.

PYTHONPATH=tests python examples/demo.py [DATASET]

Without a dataset, it makes a small one under .demo/.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from rich.progress import Progress

import framefeed as ff
from framefeed.cli.app import main as framefeed

DEMO = Path(".demo")
CAMERAS = ("observation.images.top", "observation.images.wrist")
LENGTHS = (90, 60, 75, 45)
SIZE = (240, 320)
MAX_BATCHES = 200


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


def read_batches(source):
    plain = ff.LeRobotDataset(source, array_type="numpy")
    actions = {"action": [step / plain.fps for step in range(16)]} if "action" in plain.features else None
    dataset = ff.LeRobotDataset(source, delta_timestamps=actions, return_uint8=True, array_type="numpy")
    loader = dataset.to_dataloader(batch_size=32, shuffle=True, seed=0)
    print(dataset)

    batches, samples = min(MAX_BATCHES, 5 * len(loader)), 0
    epochs = (batch for _ in range(5) for batch in loader)
    start = time.perf_counter()
    with Progress() as bar:
        for _, batch in zip(bar.track(range(batches), description="Reading shuffled batches"), epochs):
            samples += len(batch["task"])
    seconds = time.perf_counter() - start
    for key in [*dataset.meta.camera_keys, *(actions or ())]:
        print(f"  {key!r}: {batch[key].dtype}{batch[key].shape[1:]} a sample")
    print(f"{samples / seconds:,.0f} samples/s ({samples:,} samples in {seconds:.1f} s)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", help="a LeRobot dataset: a path, a URL or a Hub id")
    source = parser.parse_args().dataset
    if not source:
        source = str((DEMO / "dataset").absolute())
        if not Path(source).exists():
            make_demo_dataset(Path(source))
    try:
        read_batches(source)
    except ff.FramefeedError as error:
        sys.exit(f"error: {error}")
    window = ["--sample=15", "--window=-20:60:15"]
    return framefeed(["show", *window, f"--output={DEMO / 'sheet.png'}", "--overwrite", "--", source])


if __name__ == "__main__":
    sys.exit(main())
