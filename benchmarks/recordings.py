"""Frames and timestamps from long MCAP recordings, beside hflow and mcap-frames; and opening many.

python benchmarks/recordings.py [every-second] [random] [lengths] [opening] [--hflow-runs 1]
"""

# Every contender imports this file, and its memory is measured. So whatever is large is imported where used.
import argparse
import hashlib
import os
import random
import resource
import shutil
import statistics
import sys
import tempfile
import time
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path

from harness import Contender, in_rotation, save, spread
from tables import markdown, seconds

CAMERA = "/camera/front"
FPS = GOP = 30
MINUTES = {"tenth": 18, "half-hour": 30, "three-hours": 180}
WORKLOADS = {"every-second": "One frame a second", "random": "100 random frames"}
LONG_RUNS = 3
BAGS, BAG_SECONDS, JOINT_HZ = 500, 20, 100
CAMERAS = (CAMERA, "/camera/wrist")


@cache
def clip():
    import inputs
    from support.media import decode_from_start
    from support.recordings import encode

    frames = islice(decode_from_start(inputs.g1_videos()[0]), 30 * FPS)
    return [data for _, data in encode(frames, gop=GOP, size=(480, 640), options={"b": "780k"})]


def recording(name):
    """30 s of G1 footage, encoded once as 640x480 H.264 and repeated, in zstd chunks of 1 MiB."""
    import inputs
    from support.recordings import Message, tick_ns, write_recording

    def build(path):
        messages = (
            Message(
                CAMERA, "foxglove.CompressedVideo", "protobuf", tick_ns(n), {"format": "h264", "data": data}
            )
            for n, data in enumerate(islice(cycle(clip()), MINUTES[name] * 60 * FPS))
        )
        write_recording(path, messages, chunk_size=1 << 20)

    return inputs.built(f"{name}.mcap", build)


def bags():
    """rosbag2 folders of three splits, cut in mid-GOP. Each is a copy, with its own metadata.yaml."""
    import inputs
    from support import recordings as made

    def build(path):
        kind, frames = ("foxglove_msgs/CompressedVideo", "cdr"), BAG_SECONDS * FPS
        messages = made.by_time(
            *(
                [
                    made.Message(topic, *kind, made.tick_ns(n), {"format": "h264", "data": clip()[n]})
                    for n in range(frames)
                ]
                for topic in CAMERAS
            ),
            made.joint_messages(BAG_SECONDS * JOINT_HZ, fps=JOINT_HZ),
            made.on_change(made.GRIPPER, {n: float(n % 2) for n in range(0, frames, 75)}),
            made.on_change(made.INSTRUCTION, {0: "pick up the towel", frames // 2: "fold it"}),
        )
        model = made.write_bag(path / "model", messages, [205, 410], chunk_size=768 << 10, compression="none")
        for number in range(BAGS):
            (folder := path / f"run{number:03}").mkdir()
            names = [f"{folder.name}_{n}.mcap" for n in range(3)]
            for n, name in enumerate(names):
                shutil.copyfile(model / f"model_{n}.mcap", folder / name)
            (folder / "metadata.yaml").write_text(made.bag_description(names))
        shutil.rmtree(model)

    return sorted(inputs.built("bags", build).iterdir())


def in_page_cache(path):
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    return path


def random_frames(count):
    return sorted(random.Random(0).sample(range(count), 100))


def framefeed_reader():
    from google.protobuf import descriptor_pb2, message_factory  # noqa: F401

    import framefeed as ff

    def read(path, work):
        episode = ff.Episode(path)
        if work == "random":
            frames = episode.frames_at_indices(CAMERA, random_frames(len(episode.timestamps(CAMERA))))
        else:
            frames = episode.frames(CAMERA, fps=1)
        return ((frame.log_time_ns, frame.data.transpose(1, 2, 0)) for frame in frames)

    return read


def mcap_frames_reader(workers, threads):
    import av  # noqa: F401
    import mcap_frames
    import numpy as np

    def read(path, work):
        video = mcap_frames.open(path).video(CAMERA)
        times = video.log_times_ns
        if work == "random":
            wanted = random_frames(len(times))
        else:
            wanted = times.searchsorted(np.arange(times[0], times[-1] + 1, 10**9)).tolist()
        frames = video.iter_frames(wanted, workers=workers, decoder_threads=threads)
        return ((frame.log_time_ns, frame.image) for frame in frames)

    return read


def hflow_reader():
    # hflow does not look on the PATH. Without these, it downloads a build of its own.
    for tool in ("ffmpeg", "ffprobe"):
        if (variable := f"HFLOW_{tool.upper()}") not in os.environ:
            os.environ[variable] = shutil.which(tool) or tool
    import hflow

    def read(path, work):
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
    own_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return max(own_kib, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024 / 1e6


def sample(state, reader, path, work, hash_pixels=False):
    """The time is from opening the file, after all imports, even late ones."""
    read, times, pixels = reader(), [], hashlib.sha256()
    begin, cpu_begin = time.perf_counter(), sum(os.times()[:4])
    for time_ns, picture in read(str(path), work):
        times.append(int(time_ns))
        if hash_pixels:
            pixels.update(picture.tobytes())
    return {
        "seconds": time.perf_counter() - begin,
        "cpu_s": sum(os.times()[:4]) - cpu_begin,
        "peak_rss_mb": peak_rss_mb(),
        "log_times_ns": times,
        "pixels": pixels.hexdigest(),
    }


def timestamps(state, path):
    import framefeed as ff

    begin = time.perf_counter()
    times = (episode := ff.Episode(path)).timestamps(CAMERA)
    figures = {"seconds": time.perf_counter() - begin, "messages": len(times)}
    return figures | {"percent_read": 100 * episode.counters.bytes_read / path.stat().st_size}


def open_bags(state, paths, cache_home):
    os.environ["FRAMEFEED_CACHE_HOME"] = cache_home
    import framefeed as ff

    features = {
        "observation.state": "/joint_states.position",
        "action": ["/joint_states.velocity", ff.Latest("/gripper_cmd.data")],
    }
    begin, cpu_begin = time.perf_counter(), sum(os.times()[:4])
    dataset = ff.RecordingDataset(
        paths, FPS, CAMERAS, features, task=ff.Latest("/instruction.data"), array_type="numpy"
    )
    figures = {"seconds": time.perf_counter() - begin, "cpu_s": sum(os.times()[:4]) - cpu_begin}
    figures |= {"peak_rss_mb": peak_rss_mb(), "read_mb": dataset.counters.bytes_read / 1e6}
    items = [
        {
            key: hashlib.sha256(repr(each).encode() if key == "task" else each).hexdigest()
            for key, each in item.items()
        }
        for item in dataset[::9973]
    ]
    return figures | {"samples": len(dataset), "items": items}


def afresh(function, *arguments):
    """A run for `in_rotation`, in a new process each time."""

    def run(_=None):
        with Contender() as contender:
            return contender(function, *arguments)

    return run


def summary(runs):
    figures = {"seconds": spread([run["seconds"] for run in runs], 4), "runs": len(runs)}
    return figures | {
        key: round(statistics.median(run[key] for run in runs), 2)
        for key in ("cpu_s", "peak_rss_mb", "messages", "percent_read", "read_mb", "samples")
        if key in runs[0]
    }


def best_mcap_frames_setting(path, work):
    cores = len(os.sched_getaffinity(0))
    runs = {
        setting: afresh(sample, partial(mcap_frames_reader, *setting), path, work)
        for setting in ((cores, 1), (2 * cores, 1), (1, cores))
    }
    results = in_rotation(runs, 3)
    return min(results, key=lambda setting: summary(results[setting])["seconds"]["median"])


def compare(work, hflow_runs):
    short, path = (in_page_cache(recording(name)) for name in ("tenth", "half-hour"))
    best = best_mcap_frames_setting(short, work)
    readers = {"framefeed": framefeed_reader, "mcap-frames": partial(mcap_frames_reader, *best)}
    ours, theirs = (afresh(sample, reader, short, work, True)() for reader in readers.values())
    assert ours["pixels"] == theirs["pixels"], "mcap-frames gives other pixels"
    results = in_rotation({who: afresh(sample, reader, path, work) for who, reader in readers.items()})
    if hflow_runs:
        results |= in_rotation({"hflow": afresh(sample, hflow_reader, path, work)}, hflow_runs)
    expected = results["framefeed"][0]["log_times_ns"]
    for who, runs in results.items():
        assert all(run["log_times_ns"] == expected for run in runs), f"{who} gives other log times"
    row = {who: summary(runs) | {"frames": len(expected)} for who, runs in results.items()}
    row["mcap-frames"]["workers_and_threads"] = best
    return row


def lengths():
    row = {}
    for name in ("tenth", "three-hours"):
        path = in_page_cache(recording(name))
        results = in_rotation({"timestamps": afresh(timestamps, path)})
        results |= in_rotation(
            {"sampling": afresh(sample, framefeed_reader, path, "every-second")}, LONG_RUNS
        )
        row[name] = {key: summary(runs) for key, runs in results.items()}
        row[name]["file_mb"] = round(path.stat().st_size / 1e6)
    return row


def opening():
    paths = bags()
    size = sum(in_page_cache(file).stat().st_size for path in paths for file in path.iterdir())
    with tempfile.TemporaryDirectory(dir=paths[0].parents[1]) as home:
        run = afresh(open_bags, paths, home)
        results = {"first": [run()]} | in_rotation({"again": run})
        kept = sum(file.stat().st_size for file in Path(home).rglob("*.index"))
    assert all(each["items"] == results["first"][0]["items"] for each in results["again"]), "other items"
    row = {key: summary(runs) for key, runs in results.items()}
    return row | {"bags_mb": round(size / 1e6), "kept_mb": round(kept / 1e6)}


def opening_table(rows):
    if not (row := rows.get("opening")):
        return ""
    cells = [
        [
            name,
            seconds(each["seconds"]),
            f"{each['read_mb']:,.1f}",
            f"{each['peak_rss_mb']:.0f}",
            each["runs"],
        ]
        for name, each in (("The first time", row["first"]), ("Again", row["again"]))
    ]
    sizes = f"The bags take {row['bags_mb']:,} MB and give {row['again']['samples']:,.0f} samples."
    table = markdown([f"Opening {BAGS} bags", "Seconds", "MB read from them", "Peak RSS, MB", "Runs"], cells)
    return f"{table}\n\n{sizes} Their kept scans take {row['kept_mb']:,} MB."


def peers_table(rows):
    cells = [
        [
            WORKLOADS[work],
            who,
            f"{row['frames']:,}",
            seconds(row["seconds"]),
            f"{row['seconds']['median'] / rows[work]['framefeed']['seconds']['median']:.1f}×",
            f"{row['cpu_s']:.1f}",
            f"{row['peak_rss_mb']:.0f}",
            row["runs"],
        ]
        for work in WORKLOADS
        for who, row in rows.get(work, {}).items()
    ]
    header = ["Workload", "Reader", "Frames", "Seconds", "Over framefeed's", "CPU s", "Peak RSS, MB", "Runs"]
    return markdown(header, cells)


def lengths_table(rows):
    cells = [
        [
            f"{MINUTES[name]} minutes, {row['file_mb']:,} MB",
            f"{row['timestamps']['messages']:,.0f}",
            seconds(row["timestamps"]["seconds"], 3),
            f"{row['timestamps']['percent_read']:.2f}%",
            seconds(row["sampling"]["seconds"], 1),
            f"{row['sampling']['peak_rss_mb']:.0f}",
        ]
        for name, row in rows.get("lengths", {}).items()
    ]
    header = ["Recording", "Messages", "`timestamps`, s", "Share of the file read", "One frame a second, s"]
    return markdown([*header, "Peak RSS while sampling, MB"], cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all by default; each replaces its own rows in the results")
    parser.add_argument("--hflow-runs", type=int, default=1, help="each takes about a minute")
    options = parser.parse_args()
    parts = {work: partial(compare, work, options.hflow_runs) for work in WORKLOADS}
    parts |= {"lengths": lengths, "opening": opening}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part called {unknown.pop()!r}. The parts are {', '.join(parts)}.")
    for name in options.parts or parts:
        begin = time.perf_counter()
        rows = save("recordings", {name: parts[name]()}, ["av", "mcap-frames", "hflow"])
        print(f"{name}: done in {time.perf_counter() - begin:.0f} s", file=sys.stderr)
    print(peers_table(rows), lengths_table(rows), opening_table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
