"""One picture in each form that a camera topic can carry, as a message's type and fields."""

from fractions import Fraction

import av
import numpy as np

from framefeed.codecs.bitstream import obus
from support.media import ENCODERS, paint, scheduling_kept
from support.recordings import CAMERA, Message, image_file, tick_ns, video_messages, write_recording

RGB = paint(1234)
GREY = RGB[..., 0].copy()
MOSAIC = np.where(
    np.indices((64, 96)).sum(0) % 2,
    RGB[..., 1],
    RGB[..., 0] // 2 + np.arange(64, dtype="u1")[:, None] % 2 * 90,
)
DEPTH = (np.arange(64 * 96).reshape(64, 96) * 7).astype(np.uint16)
LOSSLESS = {
    "h264": {"qp": "0", "preset": "ultrafast"},
    "hevc": {"preset": "ultrafast", "x265-params": "lossless=1:bframes=0:pools=none:log-level=none"},
    "av1": {"preset": "12"},
}


def raw(pixels, encoding, **fields):
    pixels = np.ascontiguousarray(pixels)
    size = {"height": 64, "width": 96, "step": pixels.strides[0]}
    return "sensor_msgs/Image", size | {"encoding": encoding, "data": pixels.tobytes()} | fields


def still(pixels, form, kind="PNG"):
    data = pixels if isinstance(pixels, bytes) else image_file(np.ascontiguousarray(pixels), kind)
    return "sensor_msgs/CompressedImage", {"format": form, "data": data}


@scheduling_kept()
def video(pixels, form, codec, layout, *, source=None, chroma=128):
    """One keyframe, whose luma is `pixels`, or else FFmpeg's conversion of them from `source`."""
    if source:
        frame = av.VideoFrame.from_ndarray(pixels, source).reformat(format=layout)
    else:
        frame = av.VideoFrame(96, 64, layout)
        for number, plane in enumerate(frame.planes):
            shape, strides = (plane.height, plane.width), (plane.line_size, pixels.itemsize)
            np.ndarray(shape, pixels.dtype, plane, 0, strides)[:] = chroma if number else pixels
    context = av.CodecContext.create(ENCODERS[codec], "w")
    context.height, context.width, context.pix_fmt, context.time_base = 64, 96, layout, Fraction(1, 30)
    context.options, context.framerate, frame.pts = dict(LOSSLESS[codec]), Fraction(30), 0
    (packet,) = context.encode(frame) + context.encode(None)
    return still(bytes(packet), form)


def write_pictures(path, *pictures):
    return write_recording(
        path, [Message(CAMERA, name, "cdr", tick_ns(n), fields) for n, (name, fields) in enumerate(pictures)]
    )


SLICED = {
    "h264": {"x264-params": "keyint=12:scenecut=0:bframes=0:slices=2:aud=1"},
    "hevc": {"x265-params": "keyint=12:scenecut=0:bframes=0:slices=2:ctu=16:open-gop=0:log-level=none"},
    "av1": {},
}


def units(codec, data):
    if codec == "av1":
        return [bytes(whole) for _, whole, _ in obus(memoryview(data))]
    return [b"\0\0\1" + unit for unit in data.split(b"\0\0\1")[1:]]


def unit_messages(codec, packets, spacing_ns=1000):
    return [
        whole._replace(fields=whole.fields | {"data": unit}, time_ns=whole.time_ns + n * spacing_ns)
        for whole in video_messages(packets, codec)
        for n, unit in enumerate(units(codec, whole.fields["data"]))
    ]
