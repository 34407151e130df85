"""MCAP recordings made with the ecosystem's own writers, from frames that carry their number."""

import base64
import io
import json
import os
import zlib
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import av
import numpy as np
from mcap.writer import CompressionType, Writer

from support.media import ENCODERS, encoder_options, paint, painted_numbers, scheduling_kept

START_NS = 1_700_000_000 * 10**9
CAMERA, JOINTS = "/camera/front", "/joint_states"
GRIPPER, INSTRUCTION = "/gripper_cmd", "/instruction"
FORMATS = {"h264": "h264", "hevc": "h265", "vp9": "vp9", "av1": "av1"}

_FOXGLOVE = "{time} timestamp\nstring frame_id\n"
ROS_TYPES = {
    "foxglove_msgs/CompressedVideo": _FOXGLOVE + "uint8[] data\nstring format",
    "foxglove_msgs/CompressedImage": _FOXGLOVE + "uint8[] data\nstring format",
    "foxglove_msgs/RawImage": _FOXGLOVE
    + "uint32 width\nuint32 height\nstring encoding\nuint32 step\nuint8[] data",
    "sensor_msgs/CompressedImage": "std_msgs/Header header\nstring format\nuint8[] data",
    "sensor_msgs/Image": "std_msgs/Header header\nuint32 height\nuint32 width\nstring encoding\n"
    "uint8 is_bigendian\nuint32 step\nuint8[] data",
    "ffmpeg_image_transport_msgs/FFMPEGPacket": "std_msgs/Header header\nint32 width\nint32 height\n"
    "string encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
    "sensor_msgs/JointState": "std_msgs/Header header\nstring[] name\nfloat64[] position\n"
    "float64[] velocity\nfloat64[] effort",
    "std_msgs/Float64": "float64 data",
    "std_msgs/String": "string data",
}

_READINGS = """
name: "readings.proto" package: "test" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
message_type {
  name: "Readings"
  field { name: "timestamp" number: 1 type_name: ".google.protobuf.Timestamp" }
  field { name: "by_id" number: 2 label: LABEL_REPEATED type_name: "ByIdEntry" }
  field { name: "volts" number: 3 type: TYPE_DOUBLE oneof_index: 0 }
  field { name: "amps" number: 4 type: TYPE_DOUBLE oneof_index: 0 }
  oneof_decl { name: "power" }
  nested_type {
    name: "ByIdEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_INT32 }
    field { name: "value" number: 2 type: TYPE_DOUBLE }
  }
}
"""


class Message(NamedTuple):
    topic: str
    type_name: str
    encoding: str
    time_ns: int
    fields: dict
    stamp_ns: int | None = None
    sequence: int = 0
    publisher: int = 0
    """Each one of a topic gets a channel of its own."""


def tick_ns(number, fps=30):
    return START_NS + round(number * 10**9 / fps)


@scheduling_kept()
def encode(frames, codec="h264", *, gop=12, b_frames=0, open_gop=False, size=(64, 96), options=None):
    """(position shown, bytes) of each packet, in decode order. `frames` is a count, numbers or av frames."""
    context = av.CodecContext.create(ENCODERS[codec], "w")
    context.height, context.width = size
    context.pix_fmt, context.time_base, context.framerate = "yuv420p", Fraction(1, 30), Fraction(30)
    context.options = encoder_options(codec, gop, b_frames, open_gop) | (options or {})
    packets = []
    for position, frame in enumerate(range(frames) if isinstance(frames, int) else frames):
        if isinstance(frame, int):
            frame = av.VideoFrame.from_ndarray(paint(frame, size), "rgb24")
        frame.pts, frame.time_base, frame.pict_type = position, Fraction(1, 30), 0
        packets += context.encode(frame)
    return [(packet.pts, bytes(packet)) for packet in packets + context.encode(None)]


@cache
def painted_packets(count=60, codec="h264", **options):
    return tuple(encode(count, codec, **options))


def video_messages(
    packets, codec="h264", *, topic=CAMERA, type_name="foxglove.CompressedVideo", encoding="protobuf", fps=30
):
    """Logged at `fps` in file order, and stamped with the time at which each picture shows."""
    name = {"encoding": ENCODERS[codec]} if "FFMPEG" in type_name else {"format": FORMATS[codec]}
    return [
        Message(topic, type_name, encoding, tick_ns(n, fps), name | {"data": data}, tick_ns(shown, fps))
        for n, (shown, data) in enumerate(packets)
    ]


def numbers(frames):
    """What is painted in each of an episode's frames."""
    return [painted_numbers(frame.data) for frame in frames]


def image_file(pixels, kind="PNG"):
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def short_image(data):
    """A JPEG or PNG of Pillow's that ends as its format demands, but lacks the last of its picture."""
    if data.startswith(b"\xff\xd8"):
        return data[: (data.index(b"\xff\xda") + 2 * len(data)) // 3] + data[-2:]
    rows = zlib.decompress(data[41:-16])
    chunk = b"IDAT" + zlib.compress(rows[: len(rows) // 2])
    return data[:33] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + data[-12:]


def joint_messages(count, *, fps=30, topic=JOINTS, encoding="cdr"):
    """Message n has the positions n, n + 0.25 and n + 0.5, and their negatives as velocities."""
    messages = []
    for n in range(count):
        position = [n, n + 0.25, n + 0.5]
        fields = {
            "name": ["base", "elbow", "wrist"],
            "position": position,
            "velocity": [-x for x in position],
        }
        messages.append(Message(topic, "sensor_msgs/JointState", encoding, tick_ns(n, fps), fields))
    return messages


@cache
def _protobuf_type(type_name):
    from importlib import import_module

    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

    if type_name == "test.Readings":
        files, pool = descriptor_pb2.FileDescriptorSet(), descriptor_pool.DescriptorPool()
        timestamp_pb2.DESCRIPTOR.CopyToProto(files.file.add())
        text_format.Parse(_READINGS, files.file.add())
        for file in files.file:
            pool.Add(file)
        return message_factory.GetMessageClass(
            pool.FindMessageTypeByName(type_name)
        ), files.SerializeToString()
    short = type_name.rpartition(".")[2]
    cls = getattr(import_module(f"foxglove_schemas_protobuf.{short}_pb2"), short)
    files = descriptor_pb2.FileDescriptorSet()

    def add(file):
        for dependency in file.dependencies:
            add(dependency)
        file.CopyToProto(files.file.add())

    add(cls.DESCRIPTOR.file)
    return cls, files.SerializeToString()


@cache
def _ros_type(type_name, encoding):
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    time, line = "time" if encoding == "ros1" else "builtin_interfaces/Time", "\n" + "=" * 80 + "\nMSG: "
    text = ROS_TYPES[type_name].format(time=time)
    text += f"{line}std_msgs/Header\n{'uint32 seq' * (encoding == 'ros1')}\n{time} stamp\nstring frame_id"
    if encoding == "cdr":
        text += f"{line}builtin_interfaces/Time\nint32 sec\nuint32 nanosec"
    store, name = get_typestore(Stores.EMPTY), type_name.replace("/", "/msg/")
    store.register(get_types_from_msg(text, name))
    return store, name, text.encode()


def _schema(type_name, encoding):
    if encoding == "protobuf":
        return type_name, "protobuf", _protobuf_type(type_name)[1]
    if encoding in ("cdr", "ros1"):
        _, name, text = _ros_type(type_name, encoding)
        return (name, "ros2msg", text) if encoding == "cdr" else (type_name, "ros1msg", text)
    return type_name, "jsonschema" if encoding == "json" else encoding, b"{}"


def _serialised(message):
    if isinstance(fields := message.fields, bytes):
        return fields
    sec, nanos = divmod(message.time_ns if message.stamp_ns is None else message.stamp_ns, 10**9)
    if message.encoding == "json":
        fields = {"timestamp": {"sec": sec, "nsec": nanos}} | fields
        return json.dumps(fields, default=lambda data: base64.b64encode(data).decode()).encode()
    if message.encoding == "protobuf":
        cls, _ = _protobuf_type(message.type_name)
        return cls(timestamp={"seconds": sec, "nanos": nanos}, **fields).SerializeToString()
    store, name, _ = _ros_type(message.type_name, message.encoding)
    stamp = store.types["builtin_interfaces/msg/Time"](sec, nanos)
    header = store.types["std_msgs/msg/Header"](*[0] * (message.encoding == "ros1"), stamp, "camera")
    values = {"header": header, "timestamp": stamp, "frame_id": "camera", "effort": []} | fields
    values = {key: values.get(key, 0) for key, _ in store.fielddefs[name][1]}
    for key, value in values.items():
        if isinstance(value, bytes):
            values[key] = np.frombuffer(value, np.uint8)
        elif isinstance(value, list) and key != "name":
            values[key] = np.array(value, np.float64)
    serialise = store.serialize_cdr if message.encoding == "cdr" else store.serialize_ros1
    return bytes(serialise(store.types[name](**values), name))


def write_recording(path, messages, *, compression="zstd", chunk_size=4096, **writer_options):
    """Write the messages in the order given. The options are those of `mcap.writer.Writer`."""
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open(path, "wb") as file:
        writer = Writer(file, chunk_size, CompressionType[compression.upper()], **writer_options)
        writer.start()
        channels = {}
        for message in messages:
            key = message.topic, message.type_name, message.encoding, message.publisher
            if key not in channels:
                schema = writer.register_schema(*_schema(message.type_name, message.encoding))
                channels[key] = writer.register_channel(message.topic, message.encoding, schema)
            data = _serialised(message)
            writer.add_message(channels[key], message.time_ns, data, message.time_ns, message.sequence)
        writer.finish()
    return path


def by_time(*topics):
    return sorted((message for messages in topics for message in messages), key=lambda m: m.time_ns)


def make_recording(path, frames=60, **options):
    """30 fps of H.264 on CAMERA, with frame n painted n, and three joints on JOINTS."""
    return write_recording(
        path, by_time(video_messages(painted_packets(frames)), joint_messages(frames)), **options
    )


def on_change(topic, values):
    """A topic with no header, from a dict of its numbers or sentences by tick."""
    return [
        Message(
            topic,
            f"std_msgs/{'String' if isinstance(value, str) else 'Float64'}",
            "cdr",
            tick_ns(n),
            {"data": value},
        )
        for n, value in values.items()
    ]


def bag_description(names, mode=""):
    """A metadata.yaml in rosbag2's layout."""
    paths = "".join(f"\n    - {name}" for name in names)
    files = "".join(f"\n    - path: {name}\n      message_count: 1" for name in names)
    return f"""rosbag2_bagfile_information:
  version: 5
  storage_identifier: mcap
  duration:
    nanoseconds: 2000000000
  topics_with_message_count:
    - topic_metadata:
        name: {JOINTS}
        type: sensor_msgs/msg/JointState
        serialization_format: cdr
        offered_qos_profiles: "- history: 3\\n  depth: 0\\n  reliability: 1"
      message_count: 60
  compression_format: ""
  compression_mode: "{mode}"
  relative_file_paths:{paths}
  files:{files}
"""


def write_bag(folder, messages, splits, name="{folder}_{n}.mcap", **options):
    """A rosbag2 folder, in which a new file begins at each of these ticks."""
    edges = [0, *(next(at for at, m in enumerate(messages) if m.time_ns >= tick_ns(n)) for n in splits)]
    names = [name.format(folder=folder.name, n=n) for n in range(len(edges))]
    for each, (first, stop) in zip(names, pairwise([*edges, len(messages)])):
        write_recording(folder / each, messages[first:stop], **options)
    (folder / "metadata.yaml").write_text(bag_description(names))
    return folder


def make_bag(folder, frames=60, splits=(17, 41), **options):
    """As `make_recording`, split in mid-GOP, with a gripper and an instruction that change half way."""
    half = frames // 2
    messages = by_time(
        video_messages(painted_packets(frames)),
        joint_messages(frames),
        on_change(GRIPPER, {0: 0.0, half: 1.0}),
        on_change(INSTRUCTION, {0: "pick up the towel", half: "fold it"}),
    )
    return write_bag(folder, messages, splits, **options)
