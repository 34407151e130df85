"""Things that messages identify by a string, and standard types that are recorded with no definition."""

import numpy as np
import pytest
from mcap.writer import Writer
from rosbags.typesys import Stores, get_typestore

import framefeed as ff
from support.media import paint, painted_numbers
from support.recordings import (
    CAMERA,
    JOINTS,
    Message,
    by_time,
    image_file,
    joint_messages,
    tick_ns,
    write_recording,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def column(paths, path, **options):
    dataset = ff.RecordingDataset(paths, 30, [], {"x": path}, array_type="numpy", **options)
    return [item["x"].tolist() for item in dataset[:]]


@pytest.fixture
def record(tmp_path):
    def write(*contents, name="a"):
        """Each of `contents` gives a message for every tick."""
        topics = [[Message("/t", "T", "json", tick_ns(n), each(n)) for n in range(6)] for each in contents]
        return write_recording(tmp_path / f"{name}.mcap", by_time(*topics))

    return write


def write_undefined(path, store, messages, language="unknown", encoding="cdr"):
    """`messages` are pairs of a log time and an object of rosbags, on the topic /t."""
    name = messages[0][1].__msgtype__
    serialise = store.serialize_cdr if encoding == "cdr" else store.serialize_ros1
    with open(path, "wb") as file:
        writer = Writer(file)
        writer.start()
        channel = writer.register_channel("/t", encoding, writer.register_schema(name, language, b""))
        for time_ns, message in messages:
            writer.add_message(channel, time_ns, bytes(serialise(message, name)), time_ns)
        writer.finish()
    return path


def header(store, time_ns, frame):
    stamp = store.types["builtin_interfaces/msg/Time"](*divmod(time_ns, 10**9))
    return store.types["std_msgs/msg/Header"](stamp, frame)


@pytest.fixture
def tf(tmp_path):
    """Two publishers, of which one lists its two frames in either order."""
    store, messages = get_typestore(Stores.LATEST), []
    types = {name.rpartition("/")[2]: kind for name, kind in store.types.items()}

    def transform(n, parent, child, x):
        pose = types["Transform"](types["Vector3"](x, 0, 0), types["Quaternion"](0, 0, 0, 1))
        return types["TransformStamped"](header(store, tick_ns(n), parent), child, pose)

    for n in range(6):
        arm = [transform(n, "base", "elbow", n), transform(n, "elbow", "hand", 10 + n)][:: (-1) ** n]
        messages.append((tick_ns(n), types["TFMessage"](arm)))
        messages.append((tick_ns(n) + 9, types["TFMessage"]([transform(n, "map", "base", 20 + n)])))
    return write_undefined(tmp_path / "tf.mcap", store, messages)


@pytest.mark.parametrize("clock", ["log", "capture"])
@pytest.mark.parametrize(("name", "first"), [("elbow", 0), ('"hand"', 10), ("base", 20), ("base, map", 20)])
def test_a_transform_is_chosen_by_its_child_frame(tf, name, first, clock):
    path = f"/t.transforms[{name}].transform.translation.x"
    for _ in range(2):
        assert column(tf, path, clock=clock) == [[first + n] for n in range(6)]


def test_a_position_that_jumps_between_frames_is_refused_with_the_path_that_chooses(tf):
    with pytest.raises(
        ff.FramefeedError, match=r"jumps between.*'/t.transforms\[elbow\].transform'"
    ) as caught:
        column(tf, "/t.transforms[0].transform")
    assert caught.value.kind == "ambiguous_path"
    assert column(tf, "/t.transforms[0][*].transform.translation.x") == [[0], [11], [2], [13], [4], [15]]
    with pytest.raises(ff.FramefeedError, match=r"no messages.*'elbow'.*'hand'"):
        column(tf, "/t.transforms[wrist].transform")


def test_latest_takes_the_last_message_with_the_name(tf):
    paths = [
        "/t.transforms[hand].transform.translation.x",
        ff.Latest("/t.transforms[base].transform.translation.x"),
    ]
    assert column(tf, paths) == [[10 + n, 19 + n] for n in range(1, 6)]


NAMINGS = {
    "header": lambda name: {"header": {"frame_id": name}},
    **{
        key: lambda name, key=key: {key: name}
        for key in ("frame_id", "child_frame_id", "frameId", "name", "robot_id")
    },
}


@pytest.mark.parametrize("naming", NAMINGS)
def test_messages_are_chosen_by_name_and_refused_where_they_take_turns(record, naming):
    named = NAMINGS[naming]
    both = record(lambda n: named("left") | {"v": n}, lambda n: named("right arm") | {"v": -n})
    assert column(both, ["/t[left].v", '/t["right arm"].v']) == [[n, -n] for n in range(6)]
    turns = record(lambda n: named(["left", "right"][n % 2]) | {"v": n}, name="b")
    for path in ("/t.v", ["/t[*].v", ff.Latest("/t.v")]):
        with pytest.raises(ff.FramefeedError, match=r"'/t\[left\].v'.*'/t\[\*\].v'"):
            column(turns, path)
    assert column(turns, "/t[*].v") == [[n] for n in range(6)]


@pytest.mark.parametrize(
    ("key", "names"), [("name", "ab"), ("label", "ab"), ("finger", "ab"), ("id", (3, 4))]
)
def test_elements_of_any_list_are_chosen_by_name(record, key, names):
    def content(n):
        elements = [{key: names[0], "status": str(n), "v": n}, {key: names[1], "status": "ok", "v": -n}]
        return {"all": elements[:: (-1) ** n], "steady": elements}

    path = record(content)
    assert column(path, [f'/t.all["{names[1]}"].v', "/t.steady[0].v"]) == [[-n, n] for n in range(6)]
    with pytest.raises(ff.FramefeedError, match="jumps between"):
        column(path, "/t.all[0].v")


def test_a_name_that_two_elements_have_is_refused(record):
    with pytest.raises(ff.FramefeedError, match="several elements named a"):
        column(record(lambda n: {"all": [{"name": "a", "v": 1}, {"name": "a", "v": 2}]}), "/t.all[a].v")


@pytest.mark.parametrize("key", ["names", "link_names", "interface_names", "labels"])
def test_any_list_of_names_orders_the_lists_beside_it(record, key):
    path = record(lambda n: {key: ["a", "b"][:: (-1) ** n], "v": [1, 2][:: (-1) ** n]})
    assert column(path, ["/t.v", "/t.v[b]"]) == [[1, 2, 2]] * 6


def test_joints_of_two_publishers_are_chosen_by_name(tmp_path):
    fields = {"name": ["finger"], "velocity": []}
    hand = [m._replace(fields=fields | {"position": [-n]}) for n, m in enumerate(joint_messages(6))]
    path = write_recording(tmp_path / "a.mcap", by_time(hand, joint_messages(6)))
    features = {"x": [f"{JOINTS}[base].position", f"{JOINTS}.position[finger]"]}
    dataset = ff.RecordingDataset(path, 30, features=features, array_type="numpy")
    assert dataset[2]["x"].tolist() == [2, 2.25, 2.5, -2]
    assert dataset.features["x"]["names"] == ["base", "elbow", "wrist", "finger"]


def test_recordings_must_agree_on_frames_but_not_on_other_names(record):
    def pair(key):
        return [record(lambda n, name=name: {key: name, "v": n}, name=key + name) for name in "ab"]

    assert len(column(pair("robot_id"), "/t.v")) == 12
    paths = pair("frame_id")
    for _ in range(2):
        with pytest.raises(ff.FramefeedError, match=r"frame_idb.mcap.*\['a', 'b'\]"):
            column(paths, "/t.v")


def test_serial_numbers_and_other_text_name_no_thing(record):
    path = record(lambda n: {"id": f"f3-{n}", "frame_id": str(n), "mode": "ab"[n % 2], "name": "", "v": n})
    assert len(column(path, "/t.v")) == 6
    said = record(lambda n: {"task_name": "ab"[n % 2], "text": "cd"[n % 2], "v": n}, name="b")
    dataset = ff.RecordingDataset(
        said, 30, [], {"x": "/t[*].v"}, task=ff.Latest("/t.text"), array_type="numpy"
    )
    assert dataset.tasks == ["c", "d"]


def test_cameras_that_share_a_topic_are_chosen_by_frame_id(tmp_path):
    def images(frame, first):
        fields = [
            {"frame_id": frame, "format": "png", "data": image_file(paint(first + n))} for n in range(6)
        ]
        return [
            Message(CAMERA, "foxglove.CompressedImage", "json", tick_ns(n), f) for n, f in enumerate(fields)
        ]

    path = write_recording(tmp_path / "a.mcap", by_time(images("left", 0), images("right", 100)))
    with pytest.raises(ff.FramefeedError, match=r"front\[left\]"):
        ff.RecordingDataset(path, 30, array_type="numpy")
    cameras = {side: f"{CAMERA}[{side}]" for side in ("left", "right")}
    for item in ff.RecordingDataset(path, 30, cameras, array_type="numpy", cache="1MiB")[:]:
        assert painted_numbers(item["right"]) - 100 == painted_numbers(item["left"]) == item["index"]
    with pytest.raises(ff.FramefeedError, match="a camera is a topic"):
        ff.RecordingDataset(path, 30, [f"{CAMERA}[0]"], array_type="numpy")


def test_a_second_camera_in_the_middle_of_a_topic_is_not_taken_for_the_first(tmp_path):
    fields = [
        {"frame_id": "other" if n == 15 else "front", "format": "png", "data": image_file(paint(n))}
        for n in range(30)
    ]
    messages = [
        Message(CAMERA, "foxglove.CompressedImage", "json", tick_ns(n), f) for n, f in enumerate(fields)
    ]
    path = write_recording(tmp_path / "a.mcap", messages, chunk_size=1)
    for _ in range(2):  # The second opening finds the stored alignment.
        dataset = ff.RecordingDataset(path, 30, {"cam": CAMERA}, array_type="numpy")
        assert painted_numbers(dataset[14]["cam"]) == 14
        with pytest.raises(ff.FramefeedError, match=r"frame 15 .*'other'.*front\[front\]"):
            dataset[15]
    either = ff.RecordingDataset(path, 30, {"cam": f"{CAMERA}[*]"}, array_type="numpy")
    assert painted_numbers(either[15]["cam"]) == 15


@pytest.mark.parametrize("language", ["", "unknown", "ros2msg", "ros2idl", "omgidl"])
def test_a_standard_type_with_no_definition(tmp_path, language):
    store = get_typestore(Stores.LATEST)
    pixels = np.full(48, 7, np.uint8)
    image = store.types["sensor_msgs/msg/Image"](header(store, 1, ""), 4, 4, "rgb8", 0, 12, pixels)
    (frame,) = ff.Episode(write_undefined(tmp_path / "a.mcap", store, [(1, image)], language)).frames()
    assert frame.data.shape == (3, 4, 4) and (frame.data == 7).all()


def test_standard_types_of_older_distributions_with_no_definition(tmp_path):
    store = get_typestore(Stores.ROS2_HUMBLE)
    reading = store.types["sensor_msgs/msg/Range"](header(store, 1, "a"), 0, 1.0, 2.0, 4.0, 3.0)
    assert column(write_undefined(tmp_path / "a.mcap", store, [(1, reading)]), "/t.range") == [[3]]
    store = get_typestore(Stores.ROS1_NOETIC)
    number = store.types["std_msgs/msg/Float64"](2.5)
    assert column(write_undefined(tmp_path / "b.mcap", store, [(1, number)], "", "ros1"), "/t.data") == [
        [2.5]
    ]
