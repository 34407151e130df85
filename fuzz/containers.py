"""Fuzz the MP4, Matroska, AVI, MPEG-TS, packet header and bundle parsers.

Any exception but ours is a finding.

    pip install atheris
    PYTHONPATH=src:tests python fuzz/containers.py -max_total_time=600 -timeout=30

The options are libFuzzer's.
"""

import contextlib
import struct
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["framefeed"]):
    import framefeed as ff
    from framefeed.video.bundle import BundleStream

from support.media import write_video
from support.streams import encode, flagged, in_decode_order, mux, with_sets_once

OTHER_CONTAINERS = (
    *("h264.mkv", "hevc.mkv", "vp8.webm", "vp9.webm", "av1.mp4", "h264.avi", "mpeg4.avi", "ffv1.avi"),
    *("mjpeg.avi", "h264.ts", "hevc.ts", "h264.m2ts", "h264.h264", "hevc.hevc"),
)


def write_seeds(folder):
    layouts = ["faststart", "frag_keyframe", "frag_keyframe+empty_moov+default_base_moof"]
    for number, codec in enumerate(["h264", "hevc", "mpeg4"] * 2):
        options = {"movflags": layouts[number // 2]}
        path = write_video(folder / f"{number}.mp4", 6, codec, gop=3, b_frames=1, container_options=options)
        (folder / f"{number}.bundle").write_bytes(ff.gop_groups([(path, [0])])[0].gop_data)
    for name in OTHER_CONTAINERS:
        codec = name.partition(".")[0]
        mux(folder / name, codec, encode(codec, 6, gop=3, b_frames=int(name != "h264.avi"), open_gop=True))
    for codec in ("h264", "hevc"):  # These have their indexes rebuilt.
        packets = encode(codec, 8, gop=4, b_frames=2)
        mux(
            folder / f"{codec} flags.mp4",
            codec,
            flagged(packets, lambda number, is_key: is_key or number > 3),
        )
        mux(folder / f"{codec} order.mp4", codec, in_decode_order(packets))
        parts = encode(codec, 2), encode(codec, 6, first=2, gop=2, size=(96, 128))
        mux(folder / f"{codec} join.mp4", codec, [p for part in parts for p in with_sets_once(codec, part)])


def read(path, data):
    with contextlib.suppress(ff.FramefeedError):
        if data.startswith(b"FFGP"):
            # The checksum is made right, or nothing behind it would be reached.
            data = data[:8] + struct.pack("<I", zlib.crc32(data[12:])) + data[12:]
            first = BundleStream(data, "fuzz", 0).first_frame_id
            ff.Decoder().decode_groups([ff.GopGroup(data, 0, "fuzz", [first], [[0]], first, 1)])
        else:
            path.write_bytes(data)
            video = ff.Video(path)
            ff.gop_groups([(video, [-1])])
            video.frames_at_indices([min(len(video) - 1, 4)], (16, 16))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus, tempfile.NamedTemporaryFile() as file:
        write_seeds(Path(corpus))
        warnings.simplefilter("ignore")
        atheris.Setup([*sys.argv, corpus], lambda data: read(Path(file.name), data))
        atheris.Fuzz()
