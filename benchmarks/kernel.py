"""The pixel kernel alone: its time a frame on each instruction set, and its distance from torchvision.

python benchmarks/kernel.py
"""

import os
import statistics
import time
from functools import partial
from itertools import islice

import numpy as np

import framefeed as ff
import inputs
from framefeed.pixels import kernel
from framefeed.pixels.augmented import plan_programs, with_augment
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.draws import Draws
from harness import in_rotation, save
from support.media import decode_from_start
from support.pixels import beside_torchvision, errors_beside_torchvision
from tables import markdown
from transforms import Vla

STORED, SMALL, FRAMES = (480, 640), (224, 224), 32
PATHS = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "Portable"}


def rendering(frames, augment, size=None, dtype=np.uint8, channels_last=False, is_kept=False):
    """A batch of decoded frames to finished pixels. With `is_kept`, they begin as a cache holds them."""
    wanted = with_augment(PixelFormat(size=size, channels_last=channels_last), augment, STORED)
    kept = wanted.shrink[1] if wanted.shrink else STORED
    draws = Draws(augment, "camera", np.arange(FRAMES, dtype=np.uint64), 1)
    fitted, programs = plan_programs(wanted, draws, (3, *kept), np.dtype(np.uint8), True)
    batch = np.ones((FRAMES, *wanted.frame_shape(3, fitted)), dtype)
    layout = (*fitted, 0, 0, *fitted, dtype == np.float32, channels_last)

    def jobs():
        pictures = [kernel.shrunk(each, kept) for each in frames] if wanted.shrink else frames
        return [(kernel.planes_of(each), programs, n, layout, batch, n) for n, each in enumerate(pictures)]

    return partial(kernel.render, jobs()) if is_kept else lambda: kernel.render(jobs())


def ms_a_frame(path, run, _):
    os.environ["FRAMEFEED_SIMD"] = path
    run()
    begin = time.thread_time()
    run()
    return (time.thread_time() - begin) / FRAMES * 1e3


def times():
    frames = list(islice(decode_from_start(inputs.g1_videos()[0]), 0, 8 * FRAMES, 8))
    cases = {
        "YUV to RGB": (ff.Augment(),),
        "YUV to RGB, float32": (ff.Augment(), None, np.float32),
        "YUV to RGB, channels last": (ff.Augment(), None, np.uint8, True),
        "Crop of 90% to 224×224": (ff.Augment(0.9), SMALL),
        "`vla`: that, and four colour changes": (Vla.augment(), SMALL),
        "`vla`, from the cache": (Vla.augment(), SMALL, np.uint8, False, True),
        "Crop of 90%, back to full size": (ff.Augment(0.9),),
        "`Augment.lerobot()`": (ff.Augment.lerobot(),),
    }
    rows = {}
    for name, arguments in cases.items():
        run = rendering(frames, *arguments)
        passes = in_rotation({path: partial(ms_a_frame, path, run) for path in kernel.paths()}, 9)
        rows[name] = {path: round(statistics.median(each), 3) for path, each in passes.items()}
    del os.environ["FRAMEFEED_SIMD"]
    return rows


def errors():
    found = {name: errors_beside_torchvision(inputs.G1, each) for name, each in beside_torchvision().items()}
    return {name: [round(float(mean), 2), int(most)] for name, (mean, most) in found.items()}


def tables(rows):
    times = rows["ms a frame"]
    paths = [path for path in PATHS if any(path in row for row in times.values())]
    cells = [[name, *(f"{row[path]:.2f}" for path in paths)] for name, row in times.items()]
    return {
        "kernel": markdown(["ms a frame", *(PATHS[path] for path in paths)], cells),
        "kernel_errors": markdown(
            ["Operation", "Mean", "Worst pixel"],
            [[name, f"{mean:.2f}", most] for name, (mean, most) in rows["levels"].items()],
        ),
    }


def main():
    rows = save("kernel", {"ms a frame": times(), "levels": errors()}, ["av", "torchvision"])
    print("\n\n".join(tables(rows).values()))


if __name__ == "__main__":
    main()
