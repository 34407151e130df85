"""JPEG cameras in ROS 1 bags and in SQLite, beside the same messages in MCAP.

python benchmarks/bags_speed.py
"""

import os
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import islice

import numpy as np

import inputs
from datasets_speed import BATCH, WORKLOADS, Batches, check_agreement, first_batch, median, one_pass, summary
from harness import Contender, cold_options, in_rotation, save, shown
from support import bags, recordings
from support.media import decode_from_start
from tables import markdown

CAMERAS = ("/top/compressed", "/left/compressed", "/right/compressed")
FPS, FRAMES, PICTURES, JOINT_HZ = 30, 900, 150, 100
CHUNK_BYTES = 768 << 10
BATCHES = 14
CONTAINERS = {
    "MCAP, plain": ("plain.mcap", partial(recordings.write_recording, compression="none")),
    "MCAP, zstd": ("zstd.mcap", recordings.write_recording),
    "ROS 1, plain": ("plain.bag", bags.write_ros1),
    "ROS 1, lz4": ("lz4.bag", partial(bags.write_ros1, compression="lz4")),
    "ROS 1, bz2": ("bz2.bag", partial(bags.write_ros1, compression="bz2")),
    "SQLite, plain": ("plain.db3", bags.write_db3),
    "SQLite, zstd by message": ("zstd.db3", partial(bags.write_db3, compression="zstd")),
}


def build(folder):
    """Each camera repeats the same pictures, from a start of its own."""
    frames = islice(decode_from_start(inputs.g1_videos()[0]), PICTURES)
    jpegs = [recordings.image_file(frame.to_ndarray(format="rgb24"), "JPEG") for frame in frames]
    fields = [{"format": "bgr8; jpeg compressed bgr8", "data": data} for data in jpegs]
    message = partial(recordings.Message, type_name="sensor_msgs/CompressedImage", encoding="cdr")
    cameras = [
        [
            message(topic, time_ns=recordings.tick_ns(n), fields=fields[(n + 50 * k) % PICTURES])
            for n in range(FRAMES)
        ]
        for k, topic in enumerate(CAMERAS)
    ]
    messages = recordings.by_time(*cameras, recordings.joint_messages(FRAMES * JOINT_HZ // FPS, fps=JOINT_HZ))
    for name, write in CONTAINERS.values():
        write(folder / name, messages, **({} if name.endswith(".db3") else {"chunk_size": CHUNK_BYTES}))


def open_bag(state, path, cache_home):
    os.environ["FRAMEFEED_CACHE_HOME"] = cache_home
    import framefeed as ff

    features = {"action": f"{recordings.JOINTS}.position"}
    state["dataset"] = ff.RecordingDataset(path, FPS, CAMERAS, features, return_uint8=True)
    state["batches"] = Batches()
    state["loader"] = state["dataset"].to_dataloader(batch_sampler=state["batches"], **cold_options())


def batches_for(name, seed):
    count = 1 if "bz2" in name else BATCHES
    return np.random.default_rng(seed).permutation(FRAMES)[: count * BATCH].reshape(count, BATCH).tolist()


def bytes_read(state):
    return state["dataset"].counters.bytes_read


def table(rows):
    best = max(median(row) for name, row in rows.items() if name.startswith("MCAP"))
    header = [
        "Container",
        "Samples/s",
        "Of the faster MCAP",
        "CPU ms a sample",
        "kB read a sample",
        "First batch, ms",
    ]
    cells = [
        [
            name,
            shown(row["samples_per_s"]),
            f"{median(row) / best:.0%}",
            f"{row['cpu_ms_a_sample']:.1f}",
            f"{row['kb_a_sample']:,}",
            f"{row['first_batch_ms']:,.0f}",
        ]
        for name, row in rows.items()
    ]
    return markdown(header, cells)


def main():
    folder = inputs.built("jpeg-bags", build)
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        contenders = {name: stack.enter_context(Contender()) for name in CONTAINERS}
        expected, read = None, {}
        for name, contender in contenders.items():
            contender(open_bag, folder / CONTAINERS[name][0], home)
            batch = contender(first_batch, batches_for(name, 100))
            check_agreement(WORKLOADS["act"], batch, expected := expected or batch)
            contender(one_pass, batches_for(name, 101))
            read[name] = contender(bytes_read)

        def run(name, number):
            return contenders[name](one_pass, batches_for(name, number))

        rows = {}
        for name, passes in in_rotation({name: partial(run, name) for name in contenders}).items():
            samples = len(passes) * np.size(batches_for(name, 0))
            kb = round((contenders[name](bytes_read) - read[name]) / samples / 1e3)
            rows[name] = summary(passes) | {"kb_a_sample": kb}
    print(table(save("bags", rows, ["av", "simplejpeg", "rosbags", "torch"])))


if __name__ == "__main__":
    main()
