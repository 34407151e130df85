"""Fuzz the MCAP reader: any bytes must give frames or a FramefeedError, quickly and in little memory.

    pip install atheris
    PYTHONPATH=src:tests python fuzz/mcap_reader.py -max_total_time=60 -timeout=10 -rss_limit_mb=2048

The options are libFuzzer's. Seeds are made afresh, without checksums, so that changes reach the parsers.
"""

import struct
import sys
import tempfile
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["framefeed"]):
    import framefeed as ff
    import framefeed.engine.raw_codec
    import framefeed.recording.dataset
    import framefeed.recording.episode

from support.recordings import (
    CAMERA,
    JOINTS,
    Message,
    image_file,
    joint_messages,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)


def write_seeds(folder):
    pixels = np.arange(64, dtype=np.uint16).reshape(8, 8)
    raw = {"width": 8, "height": 8, "step": 16, "data": pixels.tobytes()}
    rvl = struct.pack("<iff4I", 0, 1, 0, 2, 1, 0x02220000, 0)
    pictures = [
        ("sensor_msgs/Image", "cdr", raw | {"encoding": "bayer_rggb8"}),
        ("sensor_msgs/Image", "ros1", raw | {"encoding": "16UC1"}),
        ("foxglove.RawImage", "json", raw | {"encoding": "yuyv"}),
        ("foxglove.CompressedImage", "protobuf", {"format": "png", "data": image_file(pixels)}),
        ("sensor_msgs/CompressedImage", "cdr", {"format": "32FC1; compressedDepth rvl", "data": rvl}),
    ]
    topics = [[Message(CAMERA, name, encoding, tick_ns(0), fields)] for name, encoding, fields in pictures]
    topics += [
        video_messages(painted_packets(6, codec, gop=3), codec) for codec in ("h264", "hevc", "vp9", "av1")
    ]
    layouts = [{"compression": name} for name in ("none", "zstd", "lz4")] + [{"use_chunking": False}]
    for n, messages in enumerate(topics):
        for m, layout in enumerate(layouts):
            write_recording(folder / f"{n}-{m}", messages + joint_messages(3), enable_crcs=False, **layout)


def read(path):
    with suppress(ff.FramefeedError):
        episode = ff.Episode(path, decode_parallelism=1)
        for topic in episode.topics:
            episode.timestamps(topic)
        for camera in episode.cameras:
            with suppress(ff.FramefeedError):
                list(islice(episode.frames(camera, fps=30, image_size=(8, 8)), 8))
            episode.video(camera).frames_at_indices([-1], (8, 8))
    with suppress(ff.FramefeedError):
        features = {"state": f"{JOINTS}.position"}
        ff.RecordingDataset(path, 30, features=features, clock="capture", array_type="numpy")[0]


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        seeds, path = Path(name, "seeds"), Path(name, "input.mcap")
        write_seeds(seeds)

        def try_one(data):
            path.write_bytes(data)
            read(path)

        atheris.Setup([*sys.argv, str(seeds)], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
