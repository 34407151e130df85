"""Fuzz the MCAP reader: any bytes must give frames or a FramefeedError, quickly and in little memory.

    pip install atheris
    PYTHONPATH=src:tests python fuzz/mcap_reader.py -max_total_time=60 -timeout=10 -rss_limit_mb=2048

The options are libFuzzer's. Seeds are made afresh, without checksums, so that changes reach the parsers.
An input that begins with "P" is a format, a newline and a picture; one with "S" is a ROS schema. These go
straight to their parsers, since few changes to a whole file leave its lengths right.
"""

import io
import os
import struct
import sys
import tempfile
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

with atheris.instrument_imports(include=["framefeed"]):
    import framefeed as ff
    import framefeed.codecs.raw
    import framefeed.formats.ros.checks
    import framefeed.formats.ros.dataset
    import framefeed.formats.ros.episode
    import framefeed.tools.check

from framefeed.codecs.bitstream import HeaderError
from framefeed.codecs.decoder import CodecError
from framefeed.codecs.headers import packet_headers, sample_depth
from framefeed.codecs.raw import gives_depth, is_sound, robot_codec
from framefeed.codecs.stream import CodecConfig
from framefeed.formats.ros.cameras import VIDEO_CODECS, parse_format, video_config
from framefeed.formats.ros.messages import MessageError, Schema, decoder_for
from support.pictures import DEPTH, GREY, MOSAIC, RGB, SLICED, still, unit_messages, video
from support.recordings import (
    CAMERA,
    JOINTS,
    Message,
    encode,
    image_file,
    joint_messages,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)


def image_seeds():
    for kind, pixels, options in [
        ("JPEG", RGB, {}),
        ("JPEG", RGB, {"progressive": True}),
        ("JPEG", GREY, {"restart_marker_blocks": 1, "optimize": True}),
        *[(kind, RGB, {}) for kind in ("PNG", "WEBP", "BMP", "TIFF")],
        *[(kind, DEPTH, {}) for kind in ("PNG", "TIFF")],
    ]:
        Image.fromarray(pixels[:18, :24]).save(file := io.BytesIO(), kind, **options)
        for form in (
            "jpeg",
            "16UC1; png",
            "bayer_rggb8; png compressed",
            "rgb8; tiff compressed rgb8",
            "nv12",
        ):
            yield still(file.getvalue(), form)
    yield still(struct.pack("<iff", 0, 1, 2) + image_file(DEPTH[:4, :4]), "32FC1; compressedDepth png")


def write_seeds(folder):
    videos = [
        video(DEPTH % 1024, "16UC1; h264", "h264", "gray10le"),
        video(DEPTH % 4096, "h265", "hevc", "gray12le"),
        video(MOSAIC, "hevc;nv12;bayer_grbg8;bayer_grbg8", "hevc", "yuv420p"),
        video(RGB, "av1/bayer_rggb8", "av1", "yuv420p10le", source="rgb24"),
    ]
    for n, (_, fields) in enumerate([*image_seeds(), *videos]):
        (folder / f"picture-{n}").write_bytes(f"P{fields['format']}\n".encode() + fields["data"])
    rule = b"=" * 80
    (folder / "msg").write_bytes(b"SHeader h\r\nint8 A=1\na/C[2] c\n" + rule + b"\nMSG: a/C\nfloat64 x # y")
    (folder / "idl").write_bytes(b"S\nIDL: a/msg/B\nmodule a { module msg { struct B { double x; }; }; };")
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
    topics += [[Message(CAMERA, name, "cdr", tick_ns(0), fields)] for name, fields in videos]
    topics += [unit_messages(codec, encode(3, codec, options=options)) for codec, options in SLICED.items()]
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
        features = {"state": f"{JOINTS}.position", "last": ff.Latest(f"{JOINTS}.velocity")}
        for _ in range(2):  # The second takes the kept scan.
            ff.RecordingDataset(path, 30, features=features, clock="capture", array_type="numpy")[0]
    with suppress(ff.FramefeedError):
        ff.check(path)


def read_picture(text, data):
    with suppress(MessageError, HeaderError, CodecError):
        form = parse_format(text, True)
        config = CodecConfig(form.codec, form.stored.encode(errors="replace"))
        if form.codec in VIDEO_CODECS:
            sets = packet_headers(form.codec, data)[0].sets_before
            config, _ = video_config(form, b"", *sample_depth(form.codec, sets, data))
        is_depth = gives_depth(config, data)
        if config.codec not in VIDEO_CODECS:
            is_sound(config, data)
            codec = robot_codec(config)
            for _, picture in codec.decode(data, 0) + codec.decode(None, 0):
                assert picture is None or (getattr(picture, "itemsize", 1) > 1) == is_depth


def read_schema(text):
    for language in ("ros1msg", "ros2idl" if b"module" in text else "ros2msg"):
        with suppress(MessageError):
            decoder_for(Schema("a/msg/B", language, text), "cdr")(b"\0\1" + bytes(200))


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        seeds, path = Path(name, "seeds"), Path(name, "input.mcap")
        os.environ["FRAMEFEED_CACHE_HOME"] = f"{name}/cache"
        seeds.mkdir()
        write_seeds(seeds)

        def try_one(data):
            if data.startswith(b"P"):
                text, _, picture = data[1:].partition(b"\n")
                read_picture(text[:200].decode(errors="replace"), picture)
            elif data.startswith(b"S"):
                read_schema(data[1:])
            else:
                path.write_bytes(data)
                read(path)

        atheris.Setup([*sys.argv, str(seeds)], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
