"""Every camera message type in every encoding, and the public sample recordings."""

import base64
import io
import json
import multiprocessing
import struct
from itertools import groupby

import numpy as np
import pytest
from mcap.reader import make_reader
from PIL import Image

import framefeed as ff
from framefeed.formats.ros.messages import MessageError, Schema, capture_time_ns, decoder_for, field_names
from support.media import paint
from support.recordings import (
    CAMERA,
    Message,
    image_file,
    numbers,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)

RGB = paint(1234)
DEPTH = (np.arange(64 * 96).reshape(64, 96) * 7 % 60_000).astype(np.uint16) * (RGB[..., 0] > 127)
ROS = ("cdr", "ros1")


def spellings(foxglove, *ros_types):
    pairs = [(f"foxglove.{foxglove}", encoding) for encoding in ("protobuf", "json")]
    return pairs + [
        (name, encoding) for name in (f"foxglove_msgs/{foxglove}", *ros_types) for encoding in ROS
    ]


@pytest.fixture
def picture_of(tmp_path):
    def read(type_name, encoding, fields, **options):
        path = write_recording(
            tmp_path / "a.mcap", [Message(CAMERA, type_name, encoding, tick_ns(0), fields)]
        )
        (frame,) = ff.Episode(path).frames(**options)
        return frame.data

    return read


def raw_fields(pixels, encoding, *, padding=0, width=96, height=64):
    rows = np.pad(
        np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, padding))
    )
    return {
        "width": width,
        "height": height,
        "encoding": encoding,
        "step": rows.shape[1],
        "data": rows.tobytes(),
    }


@pytest.mark.parametrize(
    ("type_name", "encoding"),
    spellings("CompressedVideo", "ffmpeg_image_transport_msgs/FFMPEGPacket", "sensor_msgs/CompressedImage"),
)
@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_video_messages(tmp_path, type_name, encoding, codec):
    messages = video_messages(painted_packets(40, codec), codec, type_name=type_name, encoding=encoding)
    episode = ff.Episode(write_recording(tmp_path / "a.mcap", messages))
    assert numbers(episode.frames_at_indices(CAMERA, [39, 0, 17])) == [39, 0, 17]


@pytest.mark.parametrize(
    ("type_name", "encoding"), spellings("CompressedImage", "sensor_msgs/CompressedImage")
)
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_compressed_images_equal_pillows(picture_of, type_name, encoding, kind):
    data = image_file(RGB, kind)
    picture = picture_of(type_name, encoding, {"format": f"rgb8; {kind} compressed bgr8", "data": data})
    assert np.array_equal(picture.transpose(1, 2, 0), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize(("type_name", "encoding"), spellings("RawImage", "sensor_msgs/Image"))
def test_raw_images(picture_of, type_name, encoding):
    assert np.array_equal(picture_of(type_name, encoding, raw_fields(RGB, "rgb8")), RGB.transpose(2, 0, 1))
    assert np.array_equal(picture_of(type_name, encoding, raw_fields(DEPTH, "16UC1")), DEPTH[None])


GREY, ALPHA = RGB[..., :1], np.full((64, 96, 1), 77, np.uint8)


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("bgr8", RGB[..., ::-1], RGB),
        ("8UC3", RGB[..., ::-1], RGB),
        ("rgba8", np.dstack([RGB, ALPHA]), RGB),
        ("bgra8", np.dstack([RGB[..., ::-1], ALPHA]), RGB),
        ("mono8", GREY, GREY.repeat(3, 2)),
        ("mono16", DEPTH, DEPTH[..., None]),
        ("32FC1", DEPTH / np.float32(7), DEPTH[..., None] / np.float32(7)),
    ],
)
def test_raw_encodings_with_padded_rows(picture_of, encoding, stored, expected):
    picture = picture_of("sensor_msgs/Image", "cdr", raw_fields(stored, encoding, padding=5))
    assert picture.dtype == expected.dtype
    assert np.array_equal(picture.transpose(1, 2, 0), expected)


Y, U, V = 81, 90, 240  # Red, in BT.601's limited range.


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [
        ("yuv422", np.tile(np.uint8([U, Y, V, Y]), (64, 48))),
        ("yuyv", np.tile(np.uint8([Y, U, Y, V]), (64, 48))),
        ("nv12", np.vstack([np.full((64, 96), Y, np.uint8), np.tile(np.uint8([U, V]), (32, 48))])),
        ("nv21", np.vstack([np.full((64, 96), Y, np.uint8), np.tile(np.uint8([V, U]), (32, 48))])),
        ("bayer_rggb8", np.tile(np.uint8([[255, 0], [0, 0]]), (32, 48))),
        ("bayer_gbrg8", np.tile(np.uint8([[0, 0], [255, 0]]), (32, 48))),
        ("bayer_bggr16", np.tile(np.uint16([[0, 0], [0, 65535]]), (32, 48))),
        ("bgr16", np.tile(np.uint16([0, 0, 65535]), (64, 96))),
    ],
)
@pytest.mark.parametrize("image_size", [None, (20, 30)])
@pytest.mark.filterwarnings("ignore:.*keep the top 8")
def test_raw_encodings_that_need_converting(picture_of, encoding, stored, image_size):
    picture = picture_of("sensor_msgs/Image", "ros1", raw_fields(stored, encoding), image_size=image_size)
    assert np.abs(picture.transpose(1, 2, 0) - [255, 0, 0]).max() <= 3


def test_a_fork_after_bayer_pictures_does_not_hang(picture_of):
    picture_of("sensor_msgs/Image", "ros1", raw_fields(np.zeros((64, 96), np.uint8), "bayer_rggb8"))
    child = multiprocessing.get_context("fork").Process(daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_big_endian_depth(picture_of):
    fields = raw_fields(DEPTH.astype(">u2"), "16UC1") | {"is_bigendian": 1}
    picture = picture_of("sensor_msgs/Image", "cdr", fields)
    assert picture.dtype == np.uint16
    assert np.array_equal(picture[0], DEPTH)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(GREY[..., 0], GREY.repeat(3, 2)), (np.dstack([RGB, ALPHA]), RGB), (DEPTH, DEPTH[..., None])],
)
def test_png_kinds(picture_of, stored, expected):
    picture = picture_of(
        "foxglove.CompressedImage", "protobuf", {"format": "png", "data": image_file(stored)}
    )
    assert picture.dtype == expected.dtype
    assert np.array_equal(picture.transpose(1, 2, 0), expected)


def rvl(depth):
    runs = [(filled, list(run)) for filled, run in groupby(depth.reshape(-1).tolist(), bool)]
    runs = [(False, [])] * runs[0][0] + runs + [(True, [])] * (not runs[-1][0])
    values, previous = [], 0
    for filled, run in runs:
        values.append(len(run))
        for value in run * filled:
            values.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
    digits = ""
    for value in values:
        octal = [int(digit) for digit in reversed(f"{value:o}")]
        digits += "".join(f"{digit + 8:x}" for digit in octal[:-1]) + str(octal[-1])
    words = [int(digits[at : at + 8].ljust(8, "0"), 16) for at in range(0, len(digits), 8)]
    return struct.pack(f"<{2 + len(words)}I", *depth.shape[::-1], *words)


@pytest.mark.parametrize(("suffix", "compress"), [("", image_file), (" png", image_file), (" rvl", rvl)])
def test_compressed_depth(picture_of, suffix, compress):
    data = struct.pack("<iff", 0, 10100, -1009) + compress(DEPTH)

    def read(encoding, data=data):
        fields = {"format": f"{encoding}; compressedDepth{suffix}", "data": data}
        return picture_of("sensor_msgs/CompressedImage", "cdr", fields)[0]

    assert np.array_equal(read("16UC1"), DEPTH)
    np.testing.assert_allclose(read("32FC1"), np.where(DEPTH, 10100 / (DEPTH + 1009.0), np.nan), rtol=1e-6)
    with pytest.raises(ff.FramefeedError, match="cannot be decoded"):
        read("16UC1", data[: len(data) // 2])


@pytest.mark.parametrize(
    ("type_name", "encoding", "fields", "cause"),
    [
        ("sensor_msgs/Image", "cdr", raw_fields(RGB, "hsv8"), "'hsv8', is none of"),
        ("sensor_msgs/Image", "cdr", raw_fields(RGB, "rgb8", height=65), "but holds"),
        ("sensor_msgs/Image", "cdr", raw_fields(RGB, "rgb8", width=1 << 30), "past the limit"),
        ("sensor_msgs/Image", "cdr", raw_fields(GREY[:1], "bayer_rggb8", height=1), "odd size"),
        ("sensor_msgs/Image", "cdr", b"\0\1\0\0short", "not a whole sensor_msgs"),
        ("foxglove.RawImage", "json", {"data": "AAAA"}, "no field 'width'"),
        ("foxglove.RawImage", "flatbuffer", b"", "none of protobuf, JSON"),
        ("foxglove.CompressedVideo", "json", {"format": "h264", "data": "!"}, "base64"),
        ("foxglove.CompressedVideo", "protobuf", {"format": "theora", "data": b"x"}, "'theora', is none of"),
        ("foxglove.CompressedVideo", "protobuf", b"\xff", "not a whole foxglove"),
        ("acme.Picture", "json", {}, "has no camera.*acme.Picture"),
    ],
)
def test_refusals(picture_of, type_name, encoding, fields, cause):
    with pytest.raises(ff.FramefeedError, match=cause):
        picture_of(type_name, encoding, fields)


def test_big_endian_cdr_and_idl_schemas():
    idl = (
        "=" * 80
        + "\nIDL: a/msg/B\nmodule a { module msg { struct B { double x; sequence<uint8> data; }; }; };"
    )
    for schema in (
        Schema("a/msg/B", "ros2idl", idl.encode()),
        Schema("a/B", "ros2msg", b"float64 x\nuint8[] data"),
    ):
        message = decoder_for(schema, "cdr")(struct.pack(">IdI2s", 0, 1.5, 2, b"ab"))
        assert (message.x, bytes(message.data)) == (1.5, b"ab")


RULE = "=" * 80
DEFINITIONS = {
    "ros2msg": f"# Größe\nint8 ON=1\na/C inner\nuint8[] data\n{RULE}\nMSG: a/C\nfloat64 x\n",
    "ros2idl": f'{RULE}\nIDL: a/msg/B\n#include "a/msg/C.idl"\n'
    "module a { module msg { struct B {\na::msg::C inner;\nsequence<uint8> data; }; }; };\n"
    f"{RULE}\nIDL: a/msg/C\nmodule a {{ module msg {{ struct C {{ double x; }}; }}; }};\n",
}


@pytest.mark.parametrize("language", DEFINITIONS)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n", 3).encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \t\n\n  ").encode(),
        lambda text: text.replace(f"\n{RULE}", RULE).rstrip().encode(),
        lambda text: text.encode("utf-8-sig") + b"\0",
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
    ],
    ids=range(8),
)
def test_ros_schemas_as_editors_save_them(language, save):
    decode = decoder_for(Schema("a/msg/B", language, save(DEFINITIONS[language])), "cdr")
    message = decode(struct.pack(">IdI2s", 0, 1.5, 2, b"ab"))
    assert (message.inner.x, bytes(message.data)) == (1.5, b"ab")


def test_a_byte_is_unsigned_in_ros_2_and_signed_in_ros_1():
    text = b"byte one\nbyte[3] fixed\nbyte[] more"
    members = b"octet one; octet__3 fixed; sequence<octet> more;"  # rosidl gives each array type a name.
    idl = b"module a { module msg { typedef octet octet__3[3]; struct B { %s }; }; };" % members
    payload = bytes([200, 1, 128, 255]) + struct.pack("<IB", 1, 129)
    for language, definition, encoding, header, expected in [
        ("ros2msg", text, "cdr", b"\0\1\0\0", [200, 1, 128, 255, 129]),
        ("ros2idl", idl, "cdr", b"\0\1\0\0", [200, 1, 128, 255, 129]),
        ("ros1msg", text, "ros1", b"", [-56, 1, -128, -1, -127]),
    ]:
        message = decoder_for(Schema("a/msg/B", language, definition), encoding)(header + payload)
        assert [message.one, *message.fixed.tolist(), *message.more.tolist()] == expected
    assert decoder_for(Schema("std_msgs/msg/Byte", "", b""), "cdr")(b"\0\1\0\0\xc8").data == 200


def test_a_time_is_unsigned_in_ros_1_and_a_duration_signed():
    payload = struct.pack("<IIIIii", 0, 3_000_000_000, 7, 0, -1, -5)
    message = decoder_for(Schema("a/B", "ros1msg", b"Header header\nduration late"), "ros1")(payload)
    assert capture_time_ns(message) == 3_000_000_000_000_000_007
    assert (message.late.sec, message.late.nanosec) == (-1, -5)
    in_ros_2 = decoder_for(Schema("a/msg/B", "ros2msg", b"builtin_interfaces/Time at"), "cdr")
    assert in_ros_2(b"\0\1\0\0" + struct.pack("<iI", -2, 7)).at.sec == -2


@pytest.mark.parametrize("constant", ["uint8 idle=1", "int8 Mode_2 = -2 # Why.", "string EMPTY="])
def test_ros_1_constants_of_any_name_and_value(constant):
    text = f"{constant}\nint8 x#y=1\na/C modes\n# int8 z=1\nint8 y # = 2\n{RULE}\nMSG: a/C\n{constant}"
    message = decoder_for(Schema("a/B", "ros1msg", text.encode()), "ros1")(b"\3\4")
    assert (message.x, message.y) == (3, 4)
    assert field_names(decoder_for(Schema("a/C", "ros1msg", constant.encode()), "ros1")(b"")) == ()


def test_a_ros_schema_may_leave_out_only_the_standard_definitions():
    payload = struct.pack(">IiI", 0, 3, 4)
    assert (
        decoder_for(Schema("a/B", "ros2msg", b"builtin_interfaces/Time at"), "cdr")(payload).at.nanosec == 4
    )
    with pytest.raises(MessageError, match="lacks the definition of a/msg/C"):
        decoder_for(Schema("a/B", "ros2msg", b"a/C at"), "cdr")(payload)


@pytest.mark.parametrize(
    "text",
    [
        "string[4000000000] x",
        "a/B x",
        "a/B[] x",
        "a/C[] x\n" + "=" * 80 + "\nMSG: a/C\n",
        "not a field at all",
    ],
)
def test_ros_schemas_that_would_never_finish_are_refused(text):
    with pytest.raises(MessageError, match="schema"):
        decoder_for(Schema("a/B", "ros1msg", text.encode()), "ros1")(b"\xff\xff\xff\x7f")


SAMPLES = {
    "driveline_video_h264": [(20, (3, 96, 128))],
    "lichtblick_custom-camera-model": [(10, (3, 360, 520))],
    "rerun_rosbag2_2025_09_10-13_03_56_0": [(1, (3, 480, 640))] * 2,
    "robocodec_test_0": [(1, (3, 480, 640))] * 4,
    "robocodec_test_1": [(1, (3, 480, 640))] * 2,
    "robocodec_test_16": [(1, (1, 720, 1280)), (1, (3, 720, 1280))] * 2,
    "roboto_ros1_tiny": [(4, (3, 260, 346)), (3, (3, 260, 346))],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_recordings(data, name):
    episode = ff.Episode(path := data / f"mcap/{name}.mcap")
    assert len(episode.cameras) == len(SAMPLES[name])
    for camera, (count, shape) in zip(episode.cameras, SAMPLES[name]):
        with open(path, "rb") as file:
            messages = list(make_reader(file).iter_messages([camera], log_time_order=False))
        frames = list(episode.frames_at_indices(camera, range(count)))
        assert [frame.log_time_ns for frame in frames] == [message.log_time for _, _, message in messages]
        for frame, (schema, channel, message) in zip(frames, messages):
            assert frame.data.shape == shape
            pixels, payload = frame.data.transpose(1, 2, 0), message.data
            if "Video" in schema.name:
                assert np.array_equal(
                    ff.Episode(path).video().frames_at_indices([frame.index]).data[0], frame.data
                )
            elif "Compressed" in schema.name:
                if channel.message_encoding == "json":
                    payload = base64.b64decode(json.loads(payload)["data"])
                assert np.array_equal(
                    pixels, Image.open(io.BytesIO(payload[payload.index(b"\xff\xd8\xff") :]))
                )
            else:
                assert payload.endswith((pixels[..., 0] if b"mono8" in payload[:100] else pixels).tobytes())


@pytest.mark.parametrize(
    ("name", "topic", "cause"),
    [
        ("driveline_short.zstd", "/camera/front", "no PPS"),
        ("robocodec_test_3", "/camera/color/compressed/jpg/camid_1", "'robocodec.msg.Image', is unknown"),
        ("rosbagsrs_test_bag_mcap", "/test/sensor_msgs/image", "640x480 rgb8 .* holds 30 bytes"),
        ("rosbagsrs_test_bag_mcap", "/test/sensor_msgs/compressed_image", "not a whole PNG, JPEG"),
    ],
)
def test_sample_recordings_that_are_refused(data, name, topic, cause):
    episode = ff.Episode(data / f"mcap/{name}.mcap")
    assert len(episode.timestamps(topic))
    with pytest.raises(ff.FramefeedError, match=cause):
        list(episode.frames(topic))
