"""`Latest`, and a recording dataset's `meta`."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import framefeed as ff
from framefeed.formats.ros.clocks import latest_at
from support.media import painted_numbers
from support.recordings import (
    CAMERA,
    GRIPPER,
    INSTRUCTION,
    JOINTS,
    Message,
    by_time,
    joint_messages,
    make_bag,
    on_change,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STATE, GRIP, TASK = f"{JOINTS}.position[0]", ff.Latest(f"{GRIPPER}.data"), ff.Latest(f"{INSTRUCTION}.data")


def load(paths, fps=30, **options):
    return ff.RecordingDataset(
        paths, fps, **{"features": {"x": [STATE, GRIP]}, "array_type": "numpy"} | options
    )


def rows(dataset):
    return [tuple(item["x"].tolist()) for item in dataset[:]]


def late(messages, by_ns):
    return [m._replace(time_ns=m.time_ns + by_ns) for m in messages]


@pytest.fixture
def record(tmp_path):
    return lambda *topics, name="a": write_recording(tmp_path / f"{name}.mcap", by_time(*topics))


@given(st.lists(st.integers(0, 9), min_size=1), st.lists(st.integers(-1, 10)))
def test_the_last_at_or_before_each_tick(times, ticks):
    expected = [max(((t, n) for n, t in enumerate(times) if t <= tick), default=(0, -1))[1] for tick in ticks]
    assert latest_at(np.array(times), np.array(ticks, np.int64)).tolist() == expected


def test_a_value_never_comes_early_and_never_ends_an_episode(record):
    gripper = on_change(GRIPPER, {50: 1.0}) + late(on_change(GRIPPER, {60: 2.0}), 1)
    dataset = load(record(joint_messages(200), gripper), 10, on_gap="raise", tolerance_s=0.001)
    assert rows(dataset) == [(n, 1 if n <= 60 else 2) for n in range(51, 200, 3)]
    assert (dataset.spans[0][1:], dataset.num_episodes, dataset.gaps) == ((tick_ns(51), 50), 1, [])
    assert (dataset[0]["frame_index"], dataset[0]["timestamp"]) == (0, 0)


def test_messages_outside_the_ticks_and_at_one_time(record):
    gripper = on_change(GRIPPER, {-900: 5.0, 900: 7.0}) + on_change(GRIPPER, {-900: 6.0})
    dataset = load(record(joint_messages(4), gripper))
    assert (rows(dataset), dataset.gaps) == ([(n, 6) for n in range(4)], [])


def test_a_value_holds_across_gaps_and_splits_but_not_across_recordings(record, tmp_path):
    joints = joint_messages(12)
    first = record(joints[:2] + joints[3:6] + joints[9:], on_change(GRIPPER, {4: 3.0, 7: 4.0}))
    with pytest.warns(UserWarning, match="1 gap"):
        dataset = load([first, make_bag(tmp_path / "bag")], cameras=[])
    assert rows(dataset) == [(4, 3), (5, 3), (9, 4), (10, 4), (11, 4), *((n, n >= 30) for n in range(60))]


def counted(messages, sequences):
    return [m._replace(sequence=n) for m, n in zip(messages, sequences, strict=True)]


@pytest.mark.parametrize(
    ("sequences", "lost"),
    [([1, 2, 4, 5], range(11, 20)), ([0, 2, 3, 4], range(1, 10)), ([1, 3, 6, 6], range(1, 20))],
)
def test_a_skip_in_sequence_is_a_gap_until_the_next_message(record, sequences, lost):
    gripper = counted(on_change(GRIPPER, {0: 0.0, 10: 1.0, 20: 2.0, 30: 3.0}), sequences)
    path = record(joint_messages(40), gripper)
    for _ in range(2):
        with pytest.warns(UserWarning, match="gripper_cmd.*sequence numbers skip"):
            found = rows(load(path))
        assert found == [(n, n // 10) for n in range(40) if n not in lost or not n % 10]


@pytest.mark.parametrize("kind", ["shared", "shared and filtered", "by twos", "two publishers"])
def test_sequence_numbers_that_show_no_loss_make_no_gap(tmp_path, kind):
    gripper = on_change(GRIPPER, {0: 0.0, 10: 1.0, 20: 2.0, 30: 3.0})
    if kind == "two publishers":
        gripper = [m._replace(publisher=n % 2) for n, m in enumerate(gripper)]
    gripper = counted(gripper, [2, 4, 6, 8] if kind == "by twos" else [1, 70, 2, 3])
    messages = by_time(joint_messages(40), gripper)
    if kind.startswith("shared"):
        messages = counted(messages, range(0, 88, 2) if "filtered" in kind else range(44))
    assert rows(load(write_recording(tmp_path / "a.mcap", messages))) == [(n, n // 10) for n in range(40)]


def test_a_pause_of_the_recorder_is_a_gap_until_the_next_message(record):
    joints = [m for n, m in enumerate(joint_messages(120)) if not 20 <= n < 100]
    gripper, said = on_change(GRIPPER, {0: 0.0, 110: 1.0}), on_change(INSTRUCTION, {0: "lift", 115: "drop"})
    with pytest.warns(UserWarning, match="2 gap"):
        dataset = load(record(joints, gripper, said), task=TASK)
    assert rows(dataset) == [(n, n >= 110) for n in [*range(20), *range(110, 120)]]
    assert dataset.gaps[1][1:4] == (GRIPPER, tick_ns(100), tick_ns(109)) and dataset[20]["task"] == "lift"
    others = joint_messages(120, topic="/other")
    for name, topics in {"published once": [gripper[:1]], "one topic paused": [gripper, others]}.items():
        with pytest.warns(UserWarning, match="1 gap"):
            assert len(load(record(joints, said, *topics, name=name), task=TASK)) == 40


def test_a_real_robots_jitter_makes_no_gap(data):
    features = {"x": ["/joint_state.position", ff.Latest("/joint_state.velocity")]}
    path = data / "mcap/rerun_rosbag2_2025_09_10-13_03_56_0.mcap"
    assert len(load(path, 10, cameras=[], features=features, on_gap="raise")) == 15


def test_one_topic_taken_both_ways(record):
    path = record(video_messages(painted_packets()[:6]), late(joint_messages(6), 1000))
    dataset = load(path, features={"x": [STATE, ff.Latest(STATE)]})
    assert rows(dataset) == [(n, n - 1) for n in range(1, 6)]
    assert painted_numbers(dataset[0][CAMERA]) == 1


@pytest.mark.parametrize("gripper", [{}, {6: 1.0}], ids=["absent", "too late"])
def test_a_recording_with_no_value_yet_gives_no_samples(record, gripper):
    silent = record(joint_messages(5), on_change(GRIPPER, gripper), name="silent")
    sound = record(joint_messages(2), on_change(GRIPPER, {0: 1.0}))
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"1 recording.*silent\.mcap.*gripper_cmd"):
            dataset = load([silent, sound], on_gap="raise")
        assert (rows(dataset), dataset.gaps) == ([(0, 1), (1, 1)], [])
    with pytest.raises(ff.FramefeedError, match="gripper_cmd") as caught:
        load(silent)
    assert caught.value.kind == "missing_topic"


def test_tasks_change_within_an_episode(record):
    said = on_change(INSTRUCTION, {2: "lift", 4.25: "never seen", 4.5: "laisse-le là", 6: "lift"})
    path = record(joint_messages(8), said)
    for _ in range(2):
        dataset = load(
            [path] * 3, features={"x": STATE}, task=[TASK, "lift", TASK], delta_steps={"task_index": [0, 1]}
        )
        own = ["lift"] * 3 + ["laisse-le là", "lift", "lift"]
        assert [item["task"] for item in dataset[:]] == [*own, *["lift"] * 8, *own]
        assert (dataset.tasks, dataset.num_episodes) == (["lift", "laisse-le là"], 3)
        assert (dataset[2]["task_index"].tolist(), dataset[2]["task_index"].dtype) == ([0, 1], np.int64)
    (batch,) = load(path, features={"x": STATE}, task=TASK).to_dataloader(6)
    assert batch["task"] == own


def stamped(values, stamp):
    return [
        Message(GRIPPER, "Command", "json", tick_ns(n), {"data": value}, stamp(n))
        for n, value in values.items()
    ]


@pytest.mark.parametrize(
    ("gripper", "change"),
    [
        (on_change(GRIPPER, {0: 0.0, 50: 1.0}), 50),
        (stamped({0: 0, 50: 1}, lambda _: 0), 50),
        (stamped({0: 0, 50: 1}, lambda n: tick_ns(n - 5 if n else -9000)), 45),
    ],
    ids=["no header", "stamp of 0", "stamped, and latched long before"],
)
def test_the_capture_clock(record, gripper, change):
    dataset = load(record(joint_messages(60), gripper), clock="capture")
    assert rows(dataset) == [(n, n >= change) for n in range(60)]


def test_a_label_on_another_clock_is_refused(record):
    with pytest.raises(ff.FramefeedError, match="another clock"):
        load(record(joint_messages(60), stamped({0: 0, 50: 1}, lambda n: 1000 + n)), clock="capture")
    joints = [m._replace(stamp_ns=m.time_ns + 60 * 10**9) for m in joint_messages(60)]
    with pytest.raises(ff.FramefeedError, match=r'60\.000 s apart.*clock="log"'):
        load(record(joints, on_change(GRIPPER, {0: 0.0, 50: 1.0})), clock="capture")


@pytest.mark.parametrize("back", [20, 70])
def test_a_reset_of_the_clock_brings_no_value_early(tmp_path, back):
    changes = {0: 0.0, 45: 1.0, 55: 2.0, 90: 3.0}
    messages = by_time(on_change(GRIPPER, changes), joint_messages(100))
    messages = [late([m], tick_ns(0) - tick_ns(back))[0] if m.time_ns >= tick_ns(50) else m for m in messages]
    with pytest.warns(UserWarning, match="clock goes back"):
        found = rows(load(write_recording(tmp_path / "a.mcap", messages)))
    # A tick may lie a nanosecond before the message whose number it has.
    assert len(found) >= 10 and all(
        grip == changes[max(n for n in changes if n <= x)] for x, grip in found if x not in changes
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"features": {"x": GRIP}, "cameras": []}, "every feature is a Latest"),
        ({"features": {"x": TASK}}, "where a number should be"),
        ({"task": GRIP}, "0.0 where text should be"),
        ({"task": ff.Latest(INSTRUCTION)}, r"holds the fields \['data'\]"),
        ({"task": ff.Latest("/other.data")}, "not a topic followed by fields"),
        ({"cameras": [ff.Latest(CAMERA)]}, "cameras must be"),
        ({"delta_steps": {"y": [0]}}, "delta_steps"),
    ],
)
def test_bad_arguments(tmp_path, options, cause):
    with pytest.raises(ff.FramefeedError, match=cause):
        load(make_bag(tmp_path / "bag"), **options)


def test_latest_takes_one_path():
    with pytest.raises(TypeError, match="a Latest for each"):
        ff.Latest(["/a.b", "/c.d"])


def test_meta_has_lerobots_features_and_statistics(record):
    depth = np.array([np.nan, 1, 2, 3] * 6, np.float32).tobytes()
    fields = {"width": 6, "height": 4, "encoding": "32FC1", "data": depth}
    depths = [Message("/depth", "sensor_msgs/Image", "cdr", tick_ns(n), fields) for n in range(60)]
    path = record(
        video_messages(painted_packets()), joint_messages(60), on_change(GRIPPER, {10: 0.0, 40: 1.0}), depths
    )
    dataset = load([path, path], image_size=(8, 8), return_uint8=True, delta_steps={"x": range(4)})
    meta = pickle.loads(pickle.dumps(dataset)).meta
    assert (meta.fps, meta.total_frames, meta.total_episodes) == (30, 100, 2)
    assert (meta.camera_keys, meta.depth_keys) == ([CAMERA, "/depth"], ["/depth"])
    assert (meta.shapes[CAMERA], meta.shapes["x"], meta.features["index"]["dtype"]) == (
        (3, 8, 8),
        (2,),
        "int64",
    )
    assert (meta.episodes["dataset_from_index"], meta.episodes["dataset_to_index"]) == ([0, 50], [50, 100])
    assert meta.stats is meta.stats and meta.stats.keys() == meta.features.keys()
    items = load(path)[:]
    values, pixels = (np.stack([item[key] for item in items * 2]).astype(float) for key in ("x", CAMERA))
    for name, function in {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}.items():
        assert meta.stats["x"][name] == pytest.approx(function(values, 0))
        assert meta.stats[CAMERA][name] == pytest.approx(function(pixels, (0, 2, 3)).reshape(3, 1, 1))
    assert meta.stats["x"]["q99"] == pytest.approx(np.quantile(values, 0.99, 0))
    assert (meta.stats["/depth"]["mean"].tolist(), meta.stats["x"]["count"].tolist()) == ([[[2000]]], [100])
