"""Frames and timestamps from long MCAP recordings, beside hflow and mcap-frames.

    python benchmarks/recordings.py [PART ...] [--repeats 5] [--hflow-repeats 5]

The parts are "inputs", "every-second", "random" and "long". Each replaces its own rows in the results.
"""

import argparse
import hashlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from functools import cache
from itertools import cycle, islice
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("FRAMEFEED_DATA") or ROOT.parent / "shared/data")
FOOTAGE = DATA / "lerobot/g1_v30/videos/observation.images.cam_high/chunk-000/file-000.mp4"
RESULTS = ROOT / "benchmarks/results/recordings.json"
CAMERA = "/camera/front"
FPS = GOP = 30
MINUTES = {"tenth": 18, "half-hour": 30, "three-hours": 180}
PEERS = ("framefeed", "mcap-frames", "hflow")


def recording(name):
    """30 s of G1 footage, encoded once as 640x480 H.264 and repeated, in zstd chunks of 1 MiB."""
    path = ROOT / f".bench/recordings/{name}.mcap"
    if not path.exists():
        from support.recordings import Message, tick_ns, write_recording

        packets = islice(cycle(clip()), MINUTES[name] * 60 * FPS)
        messages = (
            Message(
                CAMERA, "foxglove.CompressedVideo", "protobuf", tick_ns(n), {"format": "h264", "data": data}
            )
            for n, data in enumerate(packets)
        )
        write_recording(path.with_suffix(".part"), messages, chunk_size=1 << 20).rename(path)
    return path


@cache
def clip():
    from support.media import decode_from_start
    from support.recordings import encode

    frames = islice(decode_from_start(FOOTAGE), 30 * FPS)
    return [data for _, data in encode(frames, gop=GOP, size=(480, 640), options={"b": "780k"})]


def random_frames(count):
    return sorted(random.Random(0).sample(range(count), 100))


def framefeed_reader():
    from google.protobuf import descriptor_pb2, message_factory  # noqa: F401

    import framefeed as ff

    def read(path, work, _):
        episode = ff.Episode(path)
        if work == "random":
            frames = episode.frames_at_indices(CAMERA, random_frames(len(episode.timestamps(CAMERA))))
        else:
            frames = episode.frames(CAMERA, fps=1)
        return ((frame.log_time_ns, frame.data.transpose(1, 2, 0)) for frame in frames)

    return read


def mcap_frames_reader():
    import av  # noqa: F401
    import mcap_frames
    import numpy as np

    def read(path, work, setting):
        video = mcap_frames.open(path).video(CAMERA)
        times = video.log_times_ns
        if work == "random":
            wanted = random_frames(len(times))
        else:
            wanted = times.searchsorted(np.arange(times[0], times[-1] + 1, 10**9)).tolist()
        workers, threads = setting
        frames = video.iter_frames(wanted, workers=workers, decoder_threads=threads)
        return ((frame.log_time_ns, frame.image) for frame in frames)

    return read


def hflow_reader():
    import hflow

    def read(path, work, _):
        with hflow.Episode(path) as episode:
            if work == "random":
                wanted = random_frames(MINUTES["half-hour"] * 60 * FPS)
                frames = episode.frames_at_indices(CAMERA, frame_indices=wanted)
            else:
                frames = episode.frames(CAMERA, fps=1)
            return [(frame.log_time_ns, None) for frame in frames]  # It gives JPEG files.

    return read


def peak_rss_mb():
    """Of this process, or of its largest child. getrusage would count the memory of whoever started it."""
    import resource

    status = Path("/proc/self/status").read_text()
    own_kib = int(status.partition("VmHWM:")[2].split()[0])
    return round(max(own_kib, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024 / 1e6, 1)


def run_one(peer, path, work, setting, check):
    """Runs in a process of its own. The time is from opening the file, after all imports, even late ones."""
    if work == "timestamps":
        import framefeed as ff

        began = time.perf_counter()
        times = (episode := ff.Episode(path)).timestamps(CAMERA)
        result = {"seconds": time.perf_counter() - began, "frames": len(times)}
        share = episode.counters.bytes_read / os.path.getsize(path)
        return result | {"percent_read": round(100 * share, 2), "peak_rss_mb": peak_rss_mb()}
    read = {"framefeed": framefeed_reader, "mcap-frames": mcap_frames_reader, "hflow": hflow_reader}[peer]()
    times, pixels = [], hashlib.sha256()
    began, cpu_began = time.perf_counter(), sum(os.times()[:4])
    for time_ns, picture in read(path, work, setting):
        times.append(int(time_ns))
        if check:
            pixels.update(picture.tobytes())
    return {
        "seconds": time.perf_counter() - began,
        "cpu_seconds": sum(os.times()[:4]) - cpu_began,
        "peak_rss_mb": peak_rss_mb(),
        "frames": len(times),
        "log_times": hashlib.sha256(repr(times).encode()).hexdigest()[:12],
        "pixels": pixels.hexdigest(),
    }


def in_process(peer, name, work, setting=None, check=False):
    job = json.dumps([peer, str(recording(name)), work, setting, check])
    return json.loads(subprocess.check_output([sys.executable, __file__, "--one", job]))


def summary(runs):
    seconds = sorted(round(run["seconds"], 3) for run in runs)
    row = {"seconds": statistics.median(seconds), "range": [seconds[0], seconds[-1]], "runs": len(runs)}
    for key in ("cpu_seconds", "peak_rss_mb"):
        if key in runs[0]:
            row[key] = round(statistics.median(run[key] for run in runs), 2)
    return row | {key: runs[0][key] for key in ("frames", "log_times", "percent_read") if key in runs[0]}


def compare(work, repeats):
    """`repeats` is by peer."""
    cores, best = len(os.sched_getaffinity(0)), None
    if repeats["mcap-frames"]:
        settings = [(cores, 1), (2 * cores, 1), (1, cores)]
        best = min(settings, key=lambda each: in_process("mcap-frames", "tenth", work, each)["seconds"])
        ours, theirs = (in_process(peer, "tenth", work, best, check=True) for peer in PEERS[:2])
        assert (ours["pixels"], ours["log_times"]) == (theirs["pixels"], theirs["log_times"])
    runs = {peer: [] for peer in PEERS if repeats[peer]}
    for turn in range(max(repeats.values())):
        for peer in PEERS[turn % 3 :] + PEERS[: turn % 3]:
            if turn < repeats[peer]:
                runs[peer].append(in_process(peer, "half-hour", work, best))
    rows = {f"{work}, {peer}": summary(each) for peer, each in runs.items()}
    if best:
        rows[f"{work}, mcap-frames"]["workers_and_threads"] = best
    return rows


def lengths(repeats):
    rows = {}
    for name in ("tenth", "three-hours"):
        size = {"file_mb": round(recording(name).stat().st_size / 1e6)}
        for work, count in (("timestamps", repeats), ("every-second", min(repeats, 1))):
            rows[f"{name}, {work}"] = (
                summary([in_process("framefeed", name, work) for _ in range(count)]) | size
            )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["every-second", "random", "long"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--hflow-repeats", type=int, default=5)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(run_one(*json.loads(options.one))))
    rows = json.loads(RESULTS.read_text())["rows"] if RESULTS.exists() else {}
    for part in options.parts:
        if part == "inputs":
            print({name: recording(name).stat().st_size for name in MINUTES})
        elif part == "long":
            rows |= lengths(options.repeats)
        elif part in ("every-second", "random"):
            rows |= compare(part, dict(zip(PEERS, [options.repeats] * 2 + [options.hflow_repeats])))
        else:
            parser.error(f"there is no part called {part!r}")
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps({"version": 1, "rows": dict(sorted(rows.items()))}, indent=1) + "\n")
    for name, row in sorted(rows.items()):
        print(f"{name:28}", "  ".join(f"{key}={value}" for key, value in row.items()))


if __name__ == "__main__":
    main()
