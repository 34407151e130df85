"""Clips from a folder of videos: framefeed beside torchcodec in a DataLoader.

python benchmarks/clips.py [30] [250] [opening]
"""

import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import zlib
from functools import partial

import numpy as np

import inputs
from harness import (
    Contender,
    cold_options,
    cpu_s,
    in_rotation,
    save,
    shown,
    spread,
    timed,
    use_newest_torchcodec,
)
from tables import markdown

CORES = len(os.sched_getaffinity(0))
CLIP_LEN, STRIDE, BATCH = 16, 4, 8
VIDEOS, FRAMES = 64, 500
CLIPS_A_VIDEO = FRAMES - (CLIP_LEN - 1) * STRIDE
# A block shuffle is timed over a whole epoch, and so over fewer videos.
BLOCK_VIDEOS = 8
OPENED_VIDEOS = 5000


def linked(name, sources, count):
    def build(folder):
        folder.mkdir()
        for number in range(count):
            os.link(sources[number % len(sources)], folder / f"{number:04d}.mp4")

    return inputs.built(name, build)


def batches_of(seed, count):
    return (
        np.random.default_rng(seed)
        .permutation(VIDEOS * CLIPS_A_VIDEO)[: count * BATCH]
        .reshape(-1, BATCH)
        .tolist()
    )


class TorchcodecClips:
    """Each worker keeps every video open, and asks for a whole clip in one call."""

    def __init__(self, paths, threads, seek_mode):
        self.paths, self.decoders = paths, {}
        self.options = {"num_ffmpeg_threads": threads, "seek_mode": seek_mode}

    def __getitem__(self, number):
        from torchcodec.decoders import VideoDecoder

        if not self.decoders:
            self.decoders = [VideoDecoder(path, **self.options) for path in self.paths]
        video, first = divmod(number, CLIPS_A_VIDEO)
        frames = self.decoders[video].get_frames_in_range(first, first + (CLIP_LEN - 1) * STRIDE + 1, STRIDE)
        return {"video": frames.data, "video_index": video}


def open_torchcodec(state, paths, workers, threads, seek_mode):
    import torch

    state.clear()
    options = {}
    if workers:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torchcodec.decoders"])
        options = {"persistent_workers": True, "multiprocessing_context": context}
    state["batches"] = []
    state["loader"] = torch.utils.data.DataLoader(
        TorchcodecClips(paths, threads, seek_mode),
        batch_sampler=state["batches"],
        num_workers=workers,
        **options,
    )


def open_ours(state, paths):
    import framefeed as ff

    state["batches"], state["dataset"] = [], ff.ClipDataset(paths, CLIP_LEN, STRIDE, return_uint8=True)
    state["loader"] = state["dataset"].to_dataloader(batch_sampler=state["batches"], **cold_options())


def measure(loader):
    cpu, begin, first, clips = cpu_s(), time.perf_counter(), None, 0
    for batch in loader:
        first = first or time.perf_counter() - begin
        clips += len(batch["video"])
    rate = clips / (time.perf_counter() - begin)
    return {"rate": rate, "first_batch_ms": first * 1e3, "cpu_ms_a_clip": (cpu_s() - cpu) / clips * 1e3}


def one_pass(state, batches):
    state["batches"][:] = batches
    return measure(state["loader"])


def blocks_epoch(state, seed):
    return measure(state["dataset"].to_dataloader(BATCH, "blocks", seed=seed))


def checksums(state, batches):
    state["batches"][:] = batches
    return [zlib.crc32(clip.contiguous().numpy()) for batch in state["loader"] for clip in batch["video"]]


def first_of_blocks(state):
    """The sample numbers of a block shuffle's first batch, and its checksums."""
    with state["dataset"].to_dataloader(BATCH, "blocks") as loader:
        batch = next(iter(loader))
    numbers = batch["video_index"] * CLIPS_A_VIDEO + batch["frame_indices"][:, 0]
    return numbers.tolist(), [zlib.crc32(clip.numpy()) for clip in batch["video"]]


def tune(theirs, paths, count):
    """Leave torchcodec at its best workers, threads and seek mode."""
    settings = [
        (0, CORES + 1, "exact"),
        (CORES, 1, "exact"),
        (CORES, 1, "approximate"),
        (CORES + 1, 1, "exact"),
    ]
    rates = {}
    for setting in settings:
        theirs(open_torchcodec, paths, *setting)
        theirs(one_pass, batches_of(100, CORES + 1))
        rates[setting] = theirs(one_pass, batches_of(101, count))["rate"]
    print("torchcodec by workers, threads and seek mode:", rates, file=sys.stderr)
    theirs(open_torchcodec, paths, *(best := max(rates, key=rates.get)))
    return dict(zip(("workers", "threads", "seek_mode"), best))


def summary(passes):
    others = {
        key: round(statistics.median(each[key] for each in passes), 1) for key in passes[0] if key != "rate"
    }
    return {"clips_per_s": spread([each["rate"] for each in passes])} | others


def race(gop):
    paths = sorted(linked(f"clips-{gop}", inputs.clips("h264", gop), VIDEOS).iterdir())
    count = 6 * CORES
    with Contender() as ours, Contender() as blocks, Contender() as theirs:
        best = tune(theirs, paths, count)
        ours(open_ours, paths)
        blocks(open_ours, paths[:BLOCK_VIDEOS])
        numbers, found = blocks(first_of_blocks)
        check = [numbers, *batches_of(0, 1)]
        expected = theirs(checksums, check)
        assert ours(checksums, check) == expected and found == expected[:BATCH]
        runs = {
            "framefeed": lambda n: ours(one_pass, batches_of(n, count)),
            "torchcodec": lambda n: theirs(one_pass, batches_of(n, count)),
            "blocks": partial(blocks, blocks_epoch),
        }
        # These passes also warm each contender up.
        peaks = {
            "framefeed": ours.peak_mb(one_pass, batches_of(102, count)),
            "torchcodec": theirs.peak_mb(one_pass, batches_of(102, count)),
            "blocks": blocks.peak_mb(blocks_epoch, 102),
        }
        figures = {
            who: summary(each) | {"peak_pss_mb": peaks[who]} for who, each in in_rotation(runs).items()
        }
    peer = {"torchcodec": figures["torchcodec"] | best}
    return {
        f"GOP {gop}, full shuffle": {"framefeed": figures["framefeed"]} | peer,
        f"GOP {gop}, blocks": {"framefeed": figures["blocks"]} | peer,
    }


def opening():
    import framefeed as ff

    folder, first, again = linked("clips-many", inputs.clips("h264", 30), OPENED_VIDEOS), [], []
    for _ in range(3):
        os.environ["FRAMEFEED_CACHE_HOME"] = home = tempfile.mkdtemp()
        for seconds in (first, again):
            seconds.append(timed(partial(ff.ClipDataset, folder, array_type="numpy")))
        shutil.rmtree(home)
    return {"opening": {"videos": OPENED_VIDEOS, "first_s": spread(first, 2), "again_s": spread(again, 2)}}


def table(rows):
    cells = []
    for name, row in rows.items():
        if "torchcodec" in row:
            ours, theirs = row["framefeed"], row["torchcodec"]
            ratio = ours["clips_per_s"]["median"] / theirs["clips_per_s"]["median"]
            costs = [
                f"{ours[key]:,g} / {theirs[key]:,g}"
                for key in ("first_batch_ms", "cpu_ms_a_clip", "peak_pss_mb")
            ]
            cells.append(
                [name, shown(ours["clips_per_s"]), shown(theirs["clips_per_s"]), f"{ratio:.2f}×", *costs]
            )
    header = [
        "Workload",
        "framefeed",
        "torchcodec",
        "Ratio",
        "First batch, ms",
        "CPU ms a clip",
        "Peak PSS, MB",
    ]
    text = markdown(header, cells)
    if opened := rows.get("opening"):
        text += (
            f"\n\nA folder of {opened['videos']:,} such files opens in {opened['first_s']['median']} s, "
            f"and again in {opened['again_s']['median']} s."
        )
    return text


def main():
    use_newest_torchcodec()
    for name in sys.argv[1:] or ("30", "250", "opening"):
        rows = save(
            "clips", opening() if name == "opening" else race(int(name)), ["av", "torchcodec", "torch"]
        )
    print("Clips/s: median (lowest–highest). Costs are framefeed's / torchcodec's.\n\n" + table(rows))


if __name__ == "__main__":
    main()
