"""`RecordingDataset`: alignment, gaps, windows, the loader and the cache."""

import pickle
from contextlib import suppress

import numpy as np
import pytest

import framefeed as ff
from support.media import painted_numbers
from support.recordings import (
    CAMERA,
    JOINTS,
    Message,
    by_time,
    encode,
    joint_messages,
    make_recording,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STATE = {"state": f"{JOINTS}.position"}


def load(paths, fps=30, **options):
    return ff.RecordingDataset(paths, fps, **{"features": STATE, "array_type": "numpy"} | options)


def pairs(dataset):
    """Each item's painted number and first joint."""
    return [(painted_numbers(item[CAMERA]), item["state"][0]) for item in dataset[:]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [make_recording(folder / "a.mcap"), make_recording(folder / "b.mcap", 40)]


@pytest.fixture
def record(tmp_path):
    return lambda *topics: write_recording(tmp_path / "a.mcap", by_time(*topics))


def test_items_are_shaped_like_lerobots(runs, painted):
    dataset = load(runs, cameras={"cam": CAMERA}, task=["lift", "drop"])
    item, theirs = dataset[65], ff.LeRobotDataset(painted, array_type="numpy")[0]
    assert (len(dataset), dataset.num_episodes, dataset.gaps) == (100, 2, [])
    for key in item.keys() - {"state", "task"}:
        assert (item[key].dtype, item[key].shape) == (theirs[key].dtype, theirs[key].shape), key
    assert painted_numbers(item.pop("cam")) == 5
    assert item.pop("state").tolist() == [5, 5.25, 5.5]
    counts = {"frame_index": 5, "episode_index": 1, "index": 65, "task_index": 1}
    assert item == counts | {"timestamp": np.float32(5 / 30), "task": "drop"}
    assert dataset.features["state"] == {
        "dtype": "float32",
        "shape": (3,),
        "names": ["base", "elbow", "wrist"],
    }
    assert dataset.spans[1] == (str(runs[1]), tick_ns(0), 40)


def test_windows_stay_inside_their_episode(runs):
    item = load(runs, 10, delta_timestamps={CAMERA: [-0.1, 0], "state": [0, 0.1, 0.2]})[18]
    assert painted_numbers(item[CAMERA]) == [51, 54]
    assert item["state"][:, 0].tolist() == [54, 57, 57]
    assert item["state_is_pad"].tolist() == [False, False, True]


def test_topics_at_other_rates_and_phases(record):
    joints = [
        m._replace(time_ns=m.time_ns - 47 * 10**6) for m in joint_messages(220, fps=100, encoding="ros1")
    ]
    dataset = load(record(video_messages(painted_packets()), joints), 10)
    assert pairs(dataset) == [(3 * n, 10 * n + 5) for n in range(20)]


def test_the_capture_clock_puts_b_frames_and_late_messages_in_place(record):
    joints = [m._replace(time_ns=m.time_ns + 3600 * 10**9, stamp_ns=m.time_ns) for m in joint_messages(40)]
    path = record(video_messages(painted_packets(40, b_frames=2)), joints)
    assert pairs(load(path, clock="capture")) == [(n, n) for n in range(40)]
    with pytest.raises(ff.FramefeedError, match=r'share no stretch of time.*clock="capture"'):
        load(path)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("fps", [30, 2])
def test_b_frames_need_a_clock_in_display_order(tmp_path, codec, fps):
    messages = video_messages(painted_packets(24, codec, b_frames=2), codec)

    def shown(messages, clock):
        dataset = load(write_recording(tmp_path / "a.mcap", messages), fps, features=None, clock=clock)
        return [painted_numbers(item[CAMERA]) for item in dataset[:]]

    with pytest.raises(ff.FramefeedError, match=r'B-frames.*clock="capture"'):
        shown(messages, "log")
    with pytest.raises(ff.FramefeedError, match="B-frames"):
        shown([m._replace(stamp_ns=m.time_ns) for m in messages], "capture")
    expected = list(range(0, 24, round(30 / fps)))
    assert shown(messages, "capture") == expected
    assert shown([m._replace(time_ns=m.stamp_ns) for m in messages], "log") == expected


@pytest.mark.parametrize("clock", ["log", "capture"])
def test_times_that_a_clock_passes_twice_give_no_samples(tmp_path, clock):
    def write(back):
        messages = by_time(video_messages(encode(96)), joint_messages(96))
        messages[96:] = [m._replace(time_ns=m.time_ns - back * 10**8, stamp_ns=None) for m in messages[96:]]
        return write_recording(tmp_path / "a.mcap", messages)

    with pytest.warns(UserWarning, match="clock goes back"):
        dataset = load(write(8), clock=clock)
    assert pairs(dataset) == [(n, n) for n in [*range(24), *range(73, 96)]]
    with pytest.raises(ff.FramefeedError, match=r"gives no samples.*clock goes back"):
        load(write(16), clock=clock)


def test_stamps_that_never_advance_are_refused(record):
    path = record([m._replace(stamp_ns=0) for m in joint_messages(30)])
    with pytest.raises(ff.FramefeedError, match=r'all 30 messages.*same capture time.*clock="log"'):
        load(path, clock="capture")


def test_gaps_end_episodes_and_are_reported(record):
    joints = joint_messages(60)
    path = record(video_messages(painted_packets()), joints[:20] + joints[23:])
    with pytest.warns(UserWarning, match="1 gap.*joint_states"):
        dataset = load(path, delta_timestamps={"index": [1 / 30]})
    assert pairs(dataset) == [(n, n) for n in range(60) if not 20 <= n < 23]
    assert [gap[1:4] for gap in dataset.gaps] == [(JOINTS, tick_ns(20), tick_ns(22))]
    assert (dataset[19]["index_is_pad"], dataset[20]["episode_index"], dataset[20]["frame_index"]) == (
        True,
        1,
        0,
    )
    with pytest.raises(ff.FramefeedError, match="no message lies within"):
        load(path, on_gap="raise")
    assert pairs(load(path, tolerance_s=0.07))[19:24] == [(19, 19), (20, 19), (21, 19), (22, 23), (23, 23)]


def test_undecodable_frames_and_dead_topics_are_gaps(record):
    messages = [m for n, m in enumerate(video_messages(painted_packets())) if n >= 3 and n != 30]
    with pytest.warns(UserWarning, match="4 gap"):
        dataset = load(record(messages, joint_messages(150)))
    assert pairs(dataset) == [(n, n) for n in [*range(12, 30), *range(36, 60)]]
    for gap, cause in zip(dataset.gaps, ["mid-GOP", "no message", "never recorded", "stops before"]):
        assert cause in gap.cause


def test_joints_keep_their_order_by_name(record):
    joints = joint_messages(10)
    joints[4] = joints[4]._replace(fields={key: values[::-1] for key, values in joints[4].fields.items()})
    dataset = load(record(joints), features={"x": [f"{JOINTS}.position", f"{JOINTS}.velocity[0]"]})
    assert dataset[4]["x"].tolist() == [4, 4.25, 4.5, -4]
    joints[6] = joints[6]._replace(fields=joints[6].fields | {"name": ["a", "b", "c"]})
    with pytest.raises(ff.FramefeedError, match="message 6: it lists the joints"):
        load(record(joints))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("points[0].positions", [1, 2]),
        ("points[1].positions[0]", [3]),
        ("points[1]", [3, 4, 9]),
        ("points", [1, 2, 8, 3, 4, 9]),
        ("desired.positions", [5, 6]),
        ("transforms", [1, 2, 3, 4]),
    ],
)
def test_joint_names_reach_the_messages_below_them(record, path, expected):
    def message(n, order):
        fields = {
            "joint_names": ["a", "b"][::order],
            "points": [{"positions": [1, 2][::order], "time": 8}, {"positions": [3, 4][::order], "time": 9}],
            "desired": {"positions": [5, 6][::order]},
            "transforms": [{"xy": [1, 2]}, {"xy": [3, 4]}][::order],
        }
        return Message("/plan", "Plan", "json", tick_ns(n), fields)

    dataset = load(record([message(0, 1), message(1, -1)]), features={"x": f"/plan.{path}"})
    assert [item["x"].tolist() for item in dataset[:]] == [expected] * 2
    assert dataset.features["x"]["names"] == (["a", "b"] if path.endswith("positions") else None)


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_maps_give_their_values_by_key(record, encoding):
    def read(*maps):
        messages = [
            Message("/r", "test.Readings", encoding, tick_ns(n), {"by_id": m}) for n, m in enumerate(maps)
        ]
        return [item["x"].tolist() for item in load(record(messages), features={"x": "/r.by_id"})[:]]

    assert read({1: 0.5, 0: 1.5}, {0: 2.5, 1: 3.5}) == [[1.5, 0.5], [2.5, 3.5]]
    with pytest.raises(ff.FramefeedError, match=r"message 1.*keys"):
        read({0: 0.5, 1: 1.5}, {1: 2.5, 2: 3.5})


@pytest.mark.parametrize(
    ("type_name", "fields", "path", "unset"),
    [
        ("foxglove.PoseInFrame", {}, "pose.position.x", "pose"),
        ("foxglove.PoseInFrame", {"pose": {"position": {"x": 1}}}, "pose", "orientation"),
        ("test.Readings", {"amps": 1}, "volts", "volts"),
    ],
)
def test_an_unset_protobuf_field_is_not_zero(record, type_name, fields, path, unset):
    with pytest.raises(ff.FramefeedError, match=f"leaves its field '{unset}' unset"):
        load(record([Message("/r", type_name, "protobuf", tick_ns(0), fields)]), features={"x": f"/r.{path}"})


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_nested_fields(record, encoding):
    poses = [
        Message(
            "/arm.tip",
            "foxglove.PoseInFrame",
            encoding,
            tick_ns(n),
            {"pose": {"position": {"z": 2, "y": 0, "x": n}}},
        )
        for n in range(5)
    ]
    features = {"xyz": "/arm.tip.pose.position", "z": "/arm.tip.pose.position.z"}
    item = load(record(poses), features=features, clock="capture")[3]
    assert (item["xyz"].tolist(), item["z"].tolist()) == ([3, 0, 2], [2])


@pytest.mark.parametrize(("encoding", "value"), [("16UC1", np.uint16(1500)), ("32FC1", np.float32(1.5))])
def test_depth_is_float32_in_the_unit_asked_for_and_skips_transforms(record, encoding, value):
    fields = {"width": 6, "height": 4, "encoding": encoding, "data": np.full(24, value).tobytes()}
    depth = [Message("/depth", "sensor_msgs/Image", "cdr", tick_ns(n), fields) for n in range(5)]
    path = record(video_messages(painted_packets()[:5]), depth)
    for unit, expected in (("mm", 1500), ("m", 1.5)):
        item = load(path, features=None, depth_output_unit=unit, image_transforms=lambda x: x * 0)[2]
        assert (item["/depth"].dtype, item["/depth"].tolist()) == (np.float32, [[[expected] * 6] * 4])
        assert not item[CAMERA].any()


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_the_loader_and_the_cache(runs, shuffle):
    dataset = load(runs, cache="16MiB", image_size=(32, 48), return_uint8=True)
    loader = pickle.loads(pickle.dumps(dataset)).to_dataloader(16, shuffle, seed=0)
    for _ in range(2):
        decoded, seen = loader.dataset.counters.packets_decoded, []
        for batch in loader:
            assert (batch[CAMERA].dtype, batch[CAMERA].shape[1:]) == (np.uint8, (3, 32, 48))
            assert painted_numbers(batch[CAMERA]) == batch["state"][:, 0].tolist()
            seen += batch["index"].tolist()
        assert sorted(seen) == list(range(100)) != seen
    assert loader.dataset.counters.packets_decoded == decoded


def test_opening_reads_each_chunk_once(runs):
    assert load(runs[0]).counters.bytes_read < 1.1 * runs[0].stat().st_size


def test_a_real_robots_joints(data):
    features = {"state": "io_teleop/joint_states.position"}
    item = load(data / "mcap/robocodec_test_0.mcap", features=features, clock="capture")[0]
    assert (item["state"].shape, item["/camera/cam_high"].shape) == ((28,), (3, 480, 640))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fps": 0}, "fps must be"),
        ({"paths": []}, "paths is empty"),
        ({"paths": 3}, "Expected a path"),
        ({"clock": "wall"}, "clock must be"),
        ({"tolerance_s": -1}, "tolerance_s must be"),
        ({"task": None}, "task must be"),
        ({"task": {"first.mcap": "pick", "second.mcap": "place"}}, "task must be"),
        ({"task": {"pick", "place"}}, "task must be"),
        ({"cameras": 1}, "cameras must be"),
        ({"cameras": {1: CAMERA}}, "cameras must be"),
        ({"features": {1: f"{JOINTS}.position"}}, "must be a dict"),
        ({"task": ["one"]}, "each of the 2"),
        ({"cameras": [JOINTS]}, "unknown as a camera's"),
        ({"cameras": [], "features": None}, "one or more"),
        ({"features": [JOINTS]}, "must be a dict"),
        ({"features": {"index": f"{JOINTS}.position"}}, "distinct keys"),
        ({"features": {"x": "/other.position"}}, "not a topic followed by fields"),
        ({"features": {"x": f"{JOINTS}.pos"}}, "no field 'pos', only .'header', 'name', 'position'"),
        ({"features": {"x": f"{JOINTS}.name"}}, "where a number should be"),
        ({"features": {"x": f"{JOINTS}.effort"}}, "holds 0 numbers"),
        ({"features": {"x": f"{JOINTS}.position[3]"}}, "element 3"),
        ({"delta_timestamps": {"state": [0.01]}}, "multiple of 1/30"),
    ],
)
def test_bad_arguments(runs, options, cause):
    with pytest.raises(ff.FramefeedError, match=cause):
        load(**{"paths": runs} | options)


@pytest.mark.parametrize("value", [None, 1, 1.5, b"x", object(), [[1]], {1: [2]}, np.zeros(2)])
def test_an_argument_of_any_kind_works_or_gives_a_framefeed_error(runs, value):
    names = "paths fps cameras features delta_timestamps clock tolerance_s on_gap task depth_output_unit"
    for name in names.split():
        with suppress(ff.FramefeedError):
            load(**{"paths": runs[1], name: value})


def test_a_wild_time_is_refused_quickly(record):
    joints = joint_messages(5)
    with pytest.raises(ff.FramefeedError, match="past the limit"):
        load(record([joints[0]._replace(time_ns=0), *joints]))


def test_a_mistyped_field_is_not_taken_for_damage(tmp_path):
    with pytest.raises(ff.FramefeedError, match="no field 'pos'") as caught:
        ff.RecordingDataset(
            make_recording(tmp_path / "a.mcap"), 30, features={"s": "/joint_states.pos"}, array_type="numpy"
        )
    assert caught.value.kind == "missing_field"
