"""Clips that carry a number in their pixels, and a decode from the start as the oracle."""

import os
import pickle
import sys
from contextlib import contextmanager
from fractions import Fraction
from functools import wraps
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

os.environ.setdefault("SVT_LOG", "0")

BITS = 24
ENCODERS = {
    "h264": "libx264",
    "hevc": "libx265",
    "av1": "libsvtav1",
    "vp8": "libvpx",
    "vp9": "libvpx-vp9",
    "mpeg4": "mpeg4",
    "mjpeg": "mjpeg",
    "ffv1": "ffv1",
}


def paint(number, size=(64, 96)):
    """An (H, W, 3) picture: `number` as a 4 x 6 grid of light and dark cells, under a drifting tint."""
    height, width = size
    rows, columns = np.arange(height) * 4 // height, np.arange(width) * 6 // width
    cells = (number >> (rows[:, None] * 6 + columns)) & 1
    tint = (np.arange(width)[:, None] * [1, 2, 3] + number * 5) % 40
    return (cells[..., None] * 170 + 20 + tint).astype(np.uint8)


def painted_numbers(frames):
    """The numbers in frames of shape (..., C, H, W), uint8 or 0 to 1, as nested lists."""
    frames = np.asarray(frames)
    height, width = frames.shape[-2:]
    rows, columns = (2 * np.arange(4) + 1) * height // 8, (2 * np.arange(6) + 1) * width // 12
    cells = frames[..., 0, :, :][..., rows[:, None], columns].reshape(*frames.shape[:-3], BITS)
    return ((cells > (127 if frames.dtype == np.uint8 else 0.5)) @ (1 << np.arange(BITS))).tolist()


def encoder_options(codec, gop, b_frames, open_gop):
    shape = f"keyint={gop}:min-keyint={gop}:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop={int(open_gop)}"
    return {
        "h264": {"preset": "veryfast", "x264-params": shape},
        "hevc": {"preset": "ultrafast", "x265-params": f"{shape}:rc-lookahead=8:pools=none:log-level=none"},
        "av1": {"g": str(gop), "crf": "30", "preset": "12"},
        "vp8": {"g": str(gop), "b": "1M", "cpu-used": "8"},
        "vp9": {"g": str(gop), "b": "1M", "cpu-used": "8"},
        "mpeg4": {"g": str(gop), "bf": str(b_frames), "b": "2M", "sc_threshold": "1000000000"},
        "mjpeg": {"b": "4M"},
        "ffv1": {"g": str(gop)},
    }[codec]


@contextmanager
def scheduling_kept():
    """As root, SVT-AV1 makes its caller a real-time thread. Busy children of that can freeze the machine."""
    before = (os.sched_getscheduler(0), os.sched_getparam(0)) if sys.platform == "linux" else None
    try:
        yield
    finally:
        if before:
            os.sched_setscheduler(0, *before)


def _the_same_each_time(write):
    """x264 does not always encode a clip to the same bytes, and tests compare clips that they made alike."""
    encoded = {}

    @wraps(write)
    def written(path, frames, *arguments, **options):
        is_listed = isinstance(frames, range | list) and all(type(each) is int for each in frames)
        if not (is_listed or isinstance(frames, int)):
            return write(path, frames, *arguments, **options)
        if (key := pickle.dumps((Path(path).suffix, frames, arguments, options))) in encoded:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(encoded[key])
        elif os.path.getsize(write(path, frames, *arguments, **options)) < 1 << 17:
            encoded[key] = Path(path).read_bytes()
        return path

    return written


@_the_same_each_time
@scheduling_kept()
def write_video(
    path,
    frames,
    codec="h264",
    *,
    gop=12,
    b_frames=0,
    open_gop=False,
    size=(64, 96),
    fps=30,
    pix_fmt=None,
    times_s=None,
    options=None,
    container_options=None,
    tags=None,
):
    """`frames` is a count, or an iterable of numbers to paint, (H, W, 3) arrays or av frames of `size`."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    time_base = Fraction(1, fps) if times_s is None else Fraction(1, 60000)
    with av.open(str(path), "w", options=container_options or {}) as container:
        settings = encoder_options(codec, gop, b_frames, open_gop) | (options or {})
        stream = container.add_stream(ENCODERS[codec], rate=fps, options=settings)
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = pix_fmt or ("yuvj420p" if codec == "mjpeg" else "yuv420p")
        stream.codec_context.time_base = time_base
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        for position, frame in enumerate(range(frames) if isinstance(frames, int) else frames):
            if isinstance(frame, int | np.integer):
                frame = paint(int(frame), size)
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(frame, "rgb24")
            frame.pts = position if times_s is None else round(times_s[position] / time_base)
            frame.time_base, frame.pict_type = time_base, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def zero_packets(path, *numbers):
    with av.open(str(path)) as container:
        places = [(packet.pos, packet.size) for packet in container.demux(video=0)]
    with open(path, "r+b") as file:
        for begin, size in map(places.__getitem__, numbers):
            file.seek(begin)
            file.write(bytes(size))


def to_rgb(frame):
    """FFmpeg's packed RGB by the frame's colour tags, as (3, H, W)."""
    options = {}
    if int(av.__version__.partition(".")[0]) < 17:  # These ignore the tags unless told otherwise.
        options = {"src_color_range": frame.color_range, "dst_color_range": 2}
        options["dst_colorspace"] = 5 if frame.colorspace == 1 else 1
    else:
        options["threads"] = 1
    return VideoReformatter().reformat(frame, format="rgb24", **options).to_ndarray().transpose(2, 0, 1)


def decode_from_start(path, stream_index=None):
    """Yield FFmpeg's own frames of the file."""
    with av.open(str(path)) as container:
        stream = container.streams.best("video") if stream_index is None else container.streams[stream_index]
        stream.codec_context.thread_count = 1
        yield from container.decode(stream)


def oracle(path):
    return np.stack([to_rgb(frame) for frame in decode_from_start(path)])
