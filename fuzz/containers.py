"""Fuzz the MP4, Matroska, AVI, NAL and bundle parsers. Any exception but ours is a finding.

PYTHONPATH=tests python fuzz/containers.py -max_total_time=300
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


def write_seeds(folder):
    layouts = ["faststart", "frag_keyframe", "frag_keyframe+empty_moov+default_base_moof"]
    for number, codec in enumerate(["h264", "hevc", "mpeg4"] * 2):
        options = {"movflags": layouts[number // 2]}
        path = write_video(folder / f"{number}.mp4", 6, codec, gop=3, b_frames=1, container_options=options)
        (folder / f"{number}.bundle").write_bytes(ff.gop_groups([(path, [0])])[0].gop_data)
    for name, codec in (("a.mkv", "h264"), ("a.avi", "mpeg4")):
        write_video(folder / name, 6, codec, gop=3, b_frames=1)


def read(path, data):
    with contextlib.suppress(ff.FramefeedError):
        if data.startswith(b"FFGP"):
            # The checksum is made right, or nothing behind it would be reached.
            data = data[:8] + struct.pack("<I", zlib.crc32(data[12:])) + data[12:]
            first = BundleStream(data, "fuzz").first_frame_id
            ff.Decoder().decode_groups([ff.GopGroup(data, 0, "fuzz", [first], [[0]], first, 1)])
        else:
            path.write_bytes(data)
            video = ff.Video(path)
            video.frames_at_indices([min(len(video) - 1, 4)], (16, 16))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus, tempfile.NamedTemporaryFile() as file:
        write_seeds(Path(corpus))
        warnings.simplefilter("ignore")
        atheris.Setup([*sys.argv, corpus], lambda data: read(Path(file.name), data))
        atheris.Fuzz()
