"""Plain videos: framefeed beside torchcodec at its best setting. python benchmarks/videos_speed.py"""

import os
import statistics
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

import framefeed as ff
import inputs
from harness import Contender, in_rotation, save, shown, spread, timed, use_newest_torchcodec

CORES = len(os.sched_getaffinity(0))
FRAMES = 500
WORKLOADS = (
    "random frames, one a call",
    "random frames, 8 files a call",
    "4-frame clips from 8 files",
    "in order, 4 a call",
    "in order, one call",
)


def calls_of(workload, gop, seed):
    """A list of calls, each a list of (file number, frame numbers) that the caller waits for together."""
    random = np.random.default_rng(seed)
    if workload == "random frames, 8 files a call":
        return [
            [(file, [frame]) for file, frame in enumerate(row)]
            for row in random.integers(0, FRAMES, (6 if gop == 30 else 2, 8)).tolist()
        ]
    if workload == "random frames, one a call":
        return [[(0, [int(frame)])] for frame in random.integers(0, FRAMES, 48 if gop == 30 else 12)]
    if workload == "4-frame clips from 8 files":
        firsts = random.integers(0, FRAMES - 4, (6 if gop == 30 else 2, 8)).tolist()
        return [[(file, list(range(first, first + 4))) for file, first in enumerate(row)] for row in firsts]
    step = 4 if workload == "in order, 4 a call" else FRAMES
    return [[(0, list(range(first, first + step)))] for first in range(0, FRAMES, step)]


def open_torchcodec(state, paths, threads):
    import torch
    from torchcodec.decoders import VideoDecoder

    torch.set_num_threads(1)
    decoders = [VideoDecoder(path, num_ffmpeg_threads=threads) for path in paths]
    pool = ThreadPoolExecutor(CORES)

    def one(request):
        return decoders[request[0]].get_frames_at(request[1]).data.numpy()

    state["read"] = lambda call: list(pool.map(one, call)) if len(call) > 1 else [one(call[0])]


def open_ours(state, paths):
    videos, decoder = [ff.Video(path) for path in paths], ff.Decoder()

    def read(call):
        if len(call) == 1:
            return [videos[call[0][0]].frames_at_indices(call[0][1]).data]
        groups = ff.gop_groups([(videos[file], frames) for file, frames in call])
        return [frames.data for frames in ff.scatter(groups, decoder.decode_groups(groups))]

    state["read"] = read


def rate(state, calls):
    def read_all():
        for call in calls:
            state["read"](call)

    return sum(len(frames) for call in calls for _, frames in call) / timed(read_all)


def checksums(state, calls):
    return [zlib.crc32(np.ascontiguousarray(data[-1])) for call in calls[:3] for data in state["read"](call)]


def race(ours, theirs, paths, calls):
    rates = {}
    for threads in (1, CORES, CORES + 1):
        theirs(open_torchcodec, paths, threads)
        expected = theirs(checksums, calls(100))
        rates[threads] = theirs(rate, calls(101))
    best = max(rates, key=rates.get)
    theirs(open_torchcodec, paths, best)
    ours(open_ours, paths)
    assert ours(checksums, calls(100)) == theirs(checksums, calls(100)) == expected
    contenders = {"framefeed": ours, "torchcodec": theirs}
    runs = {who: partial(lambda each, n: each(rate, calls(n)), each) for who, each in contenders.items()}
    return {who: spread(values) for who, values in in_rotation(runs).items()} | {"torchcodec_threads": best}


def four_against_one(path):
    decoder = ff.Decoder()

    def read(frames):
        for first in range(0, 480, 30):
            decoder.decode_groups(ff.gop_groups([(path, [first + frame for frame in frames])]))

    seconds = in_rotation(
        {"four": lambda _: timed(read, [6, 13, 20, 27]), "one": lambda _: timed(read, [27])}
    )
    return round(statistics.median(seconds["four"]) / statistics.median(seconds["one"]), 2)


def table(rows):
    lines = ["| Workload | framefeed | torchcodec | Ratio |", "|---|---|---|---|"]
    for name, row in rows.items():
        if "torchcodec" in row:
            ours, theirs = row["framefeed"], row["torchcodec"]
            lines.append(
                f"| {name} | {shown(ours)} | {shown(theirs)} | {ours['median'] / theirs['median']:.2f}× |"
            )
    return "\n".join(lines)


def main():
    use_newest_torchcodec()
    rows = {}
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(Contender()) for _ in range(2))
        for workload in WORKLOADS:
            for codec in ("h264", "hevc"):
                for gop in (30, 250):
                    calls = partial(calls_of, workload, gop)
                    rows[f"{workload}, {codec}, GOP {gop}"] = race(
                        ours, theirs, inputs.clips(codec, gop), calls
                    )
    rows["four frames of a GOP over its last alone"] = {
        c: four_against_one(inputs.clips(c, 30)[0]) for c in ("h264", "hevc")
    }
    hour = inputs.one_hour()
    rows["opening one hour, ms"] = spread([timed(ff.Video, hour) * 1e3 for _ in range(9)])
    save("videos", rows, ["av", "torchcodec"])
    print("Frames/s: median (lowest–highest)\n\n" + table(rows), *list(rows.items())[-2:], sep="\n")


if __name__ == "__main__":
    main()
