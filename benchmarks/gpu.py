"""Random frames of 1600x900 HEVC at GOP 30 on a GPU, idle and beside a matmul loop.

    python benchmarks/gpu.py              # needs only torch, NumPy, PyArrow and av
    python benchmarks/gpu.py --stand-in   # checks this script on a CPU, at a tiny size, and saves nothing

PyNvVideoCodec takes part if it is installed. Each contender and load has a process of its own, and its
best number of threads. Every frame read carries its number in its pixels, which is checked before timing.
"""

import argparse
import json
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]

import av  # noqa: E402
import numpy as np  # noqa: E402

import framefeed as ff  # noqa: E402
from support.media import paint, painted_numbers, write_video  # noqa: E402

GOP = 30
PEER = "PyNvVideoCodec"
MODES = {"nvdec": "require", "upload": "off"}
LOADS = ("idle", "matmul")


class Scale(NamedTuple):
    size: tuple[int, int]
    frames: int
    threads: tuple[int, ...]
    passes: int
    pass_s: float
    matrix: int


FULL = Scale((900, 1600), 960, (1, 7, 14), 5, 1.5, 8192)
TINY = Scale((64, 96), 120, (1, 2), 2, 0.01, 256)


def textured_frames(count, size):
    """The painted number under a panning texture, so that inter frames are not empty."""
    grain = np.random.default_rng(0).integers(0, 20, (size[0] // 4, size[1] // 4, 1), np.uint8)
    texture = grain.repeat(4, 0).repeat(4, 1)
    return (paint(n, size) + np.roll(texture, 3 * n, 1) for n in range(count))


def clip(scale):
    height, width = scale.size
    path = ROOT / f".bench/gpu/hevc-{width}x{height}-{scale.frames}.mp4"
    if not path.exists():
        frames = textured_frames(scale.frames, scale.size)
        shape = f"keyint={GOP}:min-keyint={GOP}:scenecut=0:bframes=0:open-gop=0:log-level=none"
        partial = path.with_suffix(".partial.mp4")
        write_video(partial, frames, "hevc", size=scale.size, options={"x265-params": shape}).rename(path)
    return path


def framefeed_reader(path, mode, threads):
    video = ff.Video(path, device="cuda", hardware_decode=mode, decode_parallelism=threads)
    return lambda frame_ids: video.frames_at_indices(frame_ids).data


def peer_reader(path, threads):
    """One SimpleDecoder a thread, each asked for whole GOPs' worth of the batch, in planar RGB."""
    import PyNvVideoCodec as nvc
    import torch

    decoders = [
        nvc.SimpleDecoder(str(path), use_device_memory=True, output_color_type=nvc.OutputColorType.RGBP)
        for _ in range(threads)
    ]
    pool = ThreadPoolExecutor(threads)

    def read_share(decoder, frame_ids):
        frames = decoder.get_batch_frames_by_index(frame_ids) if frame_ids else []
        return {n: torch.from_dlpack(frame) for n, frame in zip(frame_ids, frames)}

    def read(frame_ids):
        gops = sorted({n // GOP for n in frame_ids})
        shares = [sorted({n for n in frame_ids if n // GOP in gops[k::threads]}) for k in range(threads)]
        frames = {n: frame for share in pool.map(read_share, decoders, shares) for n, frame in share.items()}
        return torch.stack([frames[n] for n in frame_ids])

    return read


class Trainer:
    """Keeps the default stream busy with steps of matrix products, as a training loop would."""

    def __init__(self, torch, place, side):
        self.steps = 0
        self._torch = torch
        self._matrix = torch.rand(side, side, device=place, dtype=torch.bfloat16)

    @contextmanager
    def running(self):
        stop = threading.Event()

        def train():
            while not stop.is_set():
                for _ in range(10):
                    product = self._torch.mm(self._matrix, self._matrix)
                product[0, 0].item()
                self.steps += 1

        with ThreadPoolExecutor(1) as pool:
            loop = pool.submit(train)
            try:
                yield
            finally:
                stop.set()
            loop.result()


def timed(scale, requests, read, trainer):
    """Frames and training steps a second. Reading a pixel waits for the request's last kernel."""
    frames_per_s, steps_per_s = [], []
    for _ in range(scale.passes):
        frames, steps, begin = 0, trainer.steps, time.perf_counter()
        while (elapsed := time.perf_counter() - begin) < scale.pass_s or not frames:
            for frame_ids in next(requests):
                data = read(frame_ids)
                frames += len(frame_ids)
            data[-1, 0, 0, 0].item()
        frames_per_s.append(frames / elapsed)
        steps_per_s.append((trainer.steps - steps) / elapsed)
    return {
        "frames_per_s": statistics.median(frames_per_s),
        "low": min(frames_per_s),
        "high": max(frames_per_s),
        "steps_per_s": statistics.median(steps_per_s),
    }


def workload(name, scale):
    """An endless, seeded series of lists of requests."""
    random = np.random.default_rng(0)
    gops = scale.frames // GOP
    for turn in count():
        if name == "random":
            # A frame from each GOP, as in a long recording, where no two of a batch would share one.
            yield [(random.permutation(gops) * GOP + random.integers(GOP, size=gops)).tolist()]
        else:
            # Descending, so that no separate request can go on from where the last one stopped.
            four = (np.sort(random.choice(GOP, 4, replace=False))[::-1] + -2 * turn % gops * GOP).tolist()
            yield [four] if name == "four together" else [[n] for n in four]


def measure(contender, load, scale, stand_in):
    import torch

    path = clip(scale)
    with ExitStack() as stack:
        if stand_in:
            from support.stand_in_gpu import stand_in_gpu

            stack.enter_context(stand_in_gpu())
            torch.set_num_threads(1)
        trainer = Trainer(torch, "cpu" if stand_in else "cuda", scale.matrix)
        rows = []
        if load == "matmul":
            stack.enter_context(trainer.running())
            time.sleep(scale.pass_s)
            steps = trainer.steps
            time.sleep(scale.pass_s)
            alone = (trainer.steps - steps) / scale.pass_s
        jobs = [("random", threads) for threads in scale.threads]
        if contender == "nvdec":
            jobs += [("four together", 1), ("four apart", 1)]
        for name, threads in jobs:
            if contender == PEER:
                read = peer_reader(path, threads)
            else:
                read = framefeed_reader(path, MODES[contender], threads)
            requests = workload(name, scale)
            for frame_ids in next(requests) + next(requests):
                if painted_numbers(read(frame_ids).cpu()) != frame_ids:
                    raise SystemExit(f"{contender} gave other frames than {frame_ids}")
            row = {"contender": contender, "load": load, "workload": name, "threads": threads}
            row |= timed(scale, requests, read, trainer)
            steps_per_s = row.pop("steps_per_s")
            rows.append(row | {"trainer_speed": steps_per_s / alone if load == "matmul" and alone else None})
            del read
        return rows


def report(rows):
    print(
        f"{'contender':16}{'load':8}{'workload':15}{'threads':>8}{'frames/s':>10}{'range':>16}{'trainer':>9}"
    )
    best = {}
    for row in rows:
        key, rate = (row["contender"], row["load"], row["workload"]), row["frames_per_s"]
        best[key] = max(rate, best.get(key, 0))
        spread = f"{row['low']:.0f}-{row['high']:.0f}"
        speed = "" if row["trainer_speed"] is None else f"{row['trainer_speed']:.0%}"
        print(f"{key[0]:16}{key[1]:8}{key[2]:15}{row['threads']:8}{rate:10.0f}{spread:>16}{speed:>9}")
    for load in LOADS:
        if ours := best.get(("nvdec", load, "random")):
            grouping = best["nvdec", load, "four together"] / best["nvdec", load, "four apart"]
            peer = best.get((PEER, load, "random"))
            versus = f"{ours / peer:.2f}x {PEER}" if peer else f"{PEER} not measured"
            print(
                f"{load}: {ours:.0f} random frames/s; {versus}; four of a GOP together {grouping:.2f}x apart"
            )


def card_name():
    try:
        return ff.Decoder("cuda")._engine.device.model
    except ff.FramefeedError as error:
        raise SystemExit(str(error)) from None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/gpu.json")
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "LOAD"), help="measure one, and print JSON")
    options = parser.parse_args()
    scale = TINY if options.stand_in else FULL
    if options.only:
        print(json.dumps(measure(*options.only, scale, options.stand_in)))
        return
    card = None if options.stand_in else card_name()
    clip(scale)
    contenders = [*MODES, PEER] if find_spec(PEER) else [*MODES]
    if card and (missing := ff.Decoder("cuda")._engine.device.missing_nvdec()):
        print(f"framefeed's NVDEC is left out: {missing}.")
        contenders.remove("nvdec")
    rows, failed = [], []
    for turn, load in enumerate(LOADS):
        for name in contenders[turn:] + contenders[:turn]:
            command = [sys.executable, __file__, "--only", name, load, *["--stand-in"] * options.stand_in]
            try:
                output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=65).stdout
                rows += json.loads(output.splitlines()[-1])
            except subprocess.SubprocessError:
                failed.append(f"{name}, {load}")
    report(rows)
    if card:
        results = {
            "gpu": card,
            "torch": version("torch"),
            "av": av.__version__,
            "rows": rows,
            "failed": failed,
        }
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(results, indent=1) + "\n")
    else:
        print("That was a stand-in on the CPU. These figures say nothing about any GPU.")
    if failed:
        raise SystemExit(f"Failed or ran out of time: {failed}")


if __name__ == "__main__":
    main()
