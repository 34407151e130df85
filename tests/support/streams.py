"""Encoded packets, and containers that say what a test wants of them."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import av
import numpy as np

import framefeed as ff
from support.media import (
    ENCODERS,
    decode_from_start,
    encoder_options,
    paint,
    scheduling_kept,
    to_rgb,
    write_video,
)

TICK = Fraction(1, 30)
SIZE = (64, 96)


@dataclass(frozen=True)
class Packet:
    data: bytes
    pts: int
    dts: int
    is_key: bool


@cache
@scheduling_kept()
def encode(codec, count=24, *, first=0, gop=8, b_frames=0, open_gop=False, size=SIZE, more=""):
    """Painted frames from `first` on. Keyframes carry parameter sets. `more` goes to x264 or x265."""
    context = av.CodecContext.create(ENCODERS[codec], "w")
    context.height, context.width, context.time_base, context.framerate = *size, TICK, 1 / TICK
    context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    options = encoder_options(codec, gop, b_frames, open_gop)
    context.options = {k: f"{v}:{more}" if more and "params" in k else v for k, v in options.items()}
    packets = []
    for number in range(first, first + count):
        frame = av.VideoFrame.from_ndarray(paint(number, size), "rgb24")
        frame.pts = number
        packets += context.encode(frame)
    return tuple(Packet(bytes(p), p.pts, p.dts, p.is_keyframe) for p in packets + context.encode(None))


@scheduling_kept()
def mux(path, codec, packets, options=None, size=SIZE):
    """The packets, with just the flags and times that they have. The suffix chooses the container."""
    if path.suffix in (".h264", ".hevc"):
        path.write_bytes(b"".join(packet.data for packet in packets))
        return path
    if codec in ("h264", "hevc"):
        start = next(
            n for n, each in enumerate(packets) if any(is_parameter_set(codec, u) for u in units(each))
        )
        like = mux(path.with_name(f"like.{codec}"), codec, packets[start : start + 1])
    else:
        like = write_video(path.with_name("like.mkv"), 1, codec, b_frames=2, size=size)
    with av.open(str(like)) as template, av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream_from_template(template.streams.video[0], opaque=True)
        stream.time_base = TICK
        for packet in packets:
            container.mux(_packet(stream, packet))
    like.unlink()
    return path


def _packet(stream, packet):
    made = av.Packet(len(packet.data))
    made.update(packet.data)
    made.stream, made.time_base, made.duration = stream, TICK, 1
    made.pts, made.dts, made.is_keyframe = packet.pts, packet.dts, packet.is_key
    return made


def units(packet):
    return [unit.rstrip(b"\0") for unit in packet.data.split(b"\0\0\1")[1:]]


def is_parameter_set(codec, unit):
    return unit[0] & 31 in (7, 8) if codec == "h264" else unit[0] >> 1 in (32, 33, 34)


def with_sets_once(codec, packets):
    """Only the first packet keeps its parameter sets."""
    bare = ([unit for unit in units(each) if not is_parameter_set(codec, unit)] for each in packets[1:])
    later = (b"".join(b"\0\0\0\1" + unit for unit in kept) for kept in bare)
    return [packets[0], *(replace(packet, data=data) for packet, data in zip(packets[1:], later))]


def flagged(packets, is_key):
    """`is_key` takes a packet's number and its true flag."""
    return [replace(packet, is_key=bool(is_key(n, packet.is_key))) for n, packet in enumerate(packets)]


def in_decode_order(packets, first=0):
    """From packet `first` on, they claim to show in the order in which they are decoded."""
    return [*packets[:first], *(replace(p, pts=n) for n, p in enumerate(packets[first:], first))]


def played(path):
    return [to_rgb(frame) for frame in decode_from_start(path)]


def assert_exact(path, expected=None):
    """Every way to read the file gives the frames of a decode from its start."""
    expected = played(path) if expected is None else expected
    every = range(len(expected))

    def same(frame, number):
        assert np.array_equal(frame, expected[number]), f"frame {number} of {path.name}"

    for number in every:  # No earlier read has shown these that anything is wrong.
        same(ff.Video(path).frames_at_indices([number]).data[0], number)
    video = ff.Video(path)
    for number in every:
        same(video.frames_at_indices([number]).data[0], number)
    assert len(video) == len(expected) and (np.diff(video.timestamps_ns) >= 0).all()
    groups = ff.gop_groups([(ff.Video(path), every)])
    assert [number for group in groups for number in group.frame_ids] == list(every)
    for group, frames in zip(groups, ff.Decoder().decode_groups(groups)):
        for number, frame in zip(group.frame_ids, frames.data):
            same(frame, number)
    return video


@scheduling_kept()
def with_thumbnail(path, frames=20, *, is_first=False, options=None):
    """A film, and a larger picture as a track of its own that is not marked as attached."""
    with av.open(str(path), "w", options=options or {}) as container:
        tracks = [("libx264", "yuv420p", SIZE, range(frames)), ("mjpeg", "yuvj420p", (128, 192), [99])]
        streams = []
        for codec, layout, size, numbers in tracks[:: -1 if is_first else 1]:
            stream = container.add_stream(codec, rate=30)
            stream.height, stream.width, stream.pix_fmt = *size, layout
            streams.append((stream, [av.VideoFrame.from_ndarray(paint(n, size), "rgb24") for n in numbers]))
        for stream, pictures in streams:
            for picture in [*pictures, None]:
                container.mux(stream.encode(picture))
    return path
