"""Video topics that lose messages, or that two publishers share."""

import numpy as np
import pytest

import framefeed as ff
from support.media import painted_numbers
from support.recordings import (
    CAMERA,
    by_time,
    encode,
    joint_messages,
    numbers,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CODECS = ["h264", "hevc", "vp9", "av1"]


@pytest.fixture
def record(tmp_path):
    return lambda messages: write_recording(tmp_path / "a.mcap", messages)


def camera(codec="h264", **options):
    return video_messages(painted_packets(60, codec, **options), codec)


def counted(messages, step=1):
    return [message._replace(sequence=n * step) for n, message in enumerate(messages)]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("joints_first", [False, True])
def test_sequence_numbers_show_the_loss_of_a_whole_gop(record, codec, joints_first):
    messages = counted(camera(codec))
    topics = [messages[:17] + messages[29:], counted(joint_messages(60))]
    path = record(by_time(*topics[:: -1 if joints_first else 1]))
    with pytest.raises(ff.FramefeedError, match="never recorded"):
        list(ff.Episode(path).frames_at_indices(CAMERA, [19]))
    with pytest.warns(UserWarning, match="never recorded"):
        assert numbers(ff.Episode(path).frames(fps=None)) == [*range(17), *range(36, 60)]


@pytest.mark.parametrize("joints_fps", [3, 30, 100])
def test_a_counter_that_all_topics_share_shows_no_loss(record, joints_fps):
    messages = counted(by_time(camera("vp9"), joint_messages(2 * joints_fps, fps=joints_fps)))
    assert numbers(ff.Episode(record(messages)).frames(fps=None)) == list(range(60))


def test_a_counter_that_never_goes_up_by_one_shows_no_loss(record):
    assert numbers(ff.Episode(record(counted(camera("vp9"), 2))).frames(fps=None)) == list(range(60))


@pytest.mark.parametrize("codec", CODECS)
def test_no_dropout_gives_a_wrong_picture_in_silence(record, codec):
    messages = camera(codec)
    for stop in range(18, 45):
        episode = ff.Episode(record(messages[:17] + messages[stop:]))
        assert numbers(episode.frames_at_indices(CAMERA, [16, -1])) == [16, 59]
        if stop % 12:
            with pytest.raises(ff.FramefeedError, match=r"never recorded|log time jumps"):
                list(episode.frames_at_indices(CAMERA, [17]))
        else:
            assert numbers(episode.frames_at_indices(CAMERA, [17])) == [stop]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_the_headers_show_any_dropout_but_whole_gops(record, codec):
    packets = painted_packets(60, codec)
    for stop in set(range(18, 36)) - {24, 29}:
        episode = ff.Episode(record(video_messages(packets[:17] + packets[stop:], codec)))
        with pytest.raises(ff.FramefeedError, match="never recorded"):
            list(episode.frames_at_indices(CAMERA, [17]))


def shown(dataset):
    return [painted_numbers(item[CAMERA]) for item in dataset[:]]


def load(path, **options):
    return ff.RecordingDataset(path, 30, array_type="numpy", **options)


@pytest.mark.parametrize(("codec", "stop"), [("h264", 29), ("hevc", 29), ("vp9", 18), ("av1", 18)])
@pytest.mark.parametrize("numbered", [list, counted], ids=["uncounted", "counted by the recorder"])
def test_a_loss_that_only_the_log_times_show_is_a_gap(record, codec, stop, numbered):
    messages = camera(codec)
    path = record(numbered(messages[:17] + messages[stop:]))
    for _ in range(2):
        with pytest.warns(UserWarning, match="2 gap"):
            dataset = load(path)
        assert shown(dataset) == [*range(17), *range(stop // 12 * 12 + 12, 60)]
        assert "log time jumps" in dataset.gaps[1].cause
    with pytest.raises(ff.FramefeedError, match="on_gap"):
        load(path, on_gap="raise", tolerance_s=1)
    assert [(fault.kind, fault.stops_training) for fault in ff.check(path).faults] == [("lost_frames", True)]


def delayed(messages, first, ticks):
    """As when a camera skips frames before it encodes them."""
    by_ns = tick_ns(ticks) - tick_ns(0)
    later = [m._replace(time_ns=m.time_ns + by_ns, stamp_ns=m.stamp_ns + by_ns) for m in messages[first:]]
    return messages[:first] + later


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("first", [1, 17, 50])
def test_a_camera_that_skips_frames_in_a_full_gop_loses_no_picture(record, codec, first):
    assert numbers(ff.Episode(record(delayed(camera(codec), first, 3))).frames(fps=None)) == list(range(60))


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_slice_headers_rule_out_a_short_loss(record, codec):
    messages = delayed(camera(codec)[:12], 8, 1)
    assert numbers(ff.Episode(record(messages)).frames(fps=None)) == list(range(12))


def test_the_loss_of_one_keyframe_where_frame_num_wraps(record):
    messages = camera(gop=17)
    with pytest.warns(UserWarning, match="log time jumps"):
        found = numbers(ff.Episode(record(messages[:17] + messages[18:])).frames(fps=None))
    assert found == [*range(17), *range(34, 60)]


def test_steady_capture_times_rule_out_a_loss(record):
    messages = camera("vp9")
    slower = [late._replace(stamp_ns=m.stamp_ns) for m, late in zip(messages, delayed(messages, 17, 20))]
    assert numbers(ff.Episode(record(slower)).frames(fps=None)) == list(range(60))


@pytest.mark.parametrize("codec", CODECS)
def test_jitter_costs_no_samples(record, codec):
    for seed in range(5):
        offsets = np.random.default_rng(seed).uniform(-0.35, 0.35, 60)
        messages = [
            m._replace(time_ns=tick_ns(n + offsets[n]), stamp_ns=None) for n, m in enumerate(camera(codec))
        ]
        dataset = load(record(messages), on_gap="raise")
        assert shown(dataset)[0] == 0 and len(dataset) >= 59


@pytest.mark.parametrize(
    ("name", "fps", "samples"),
    [("driveline_video_h264.mcap", 10, 20), ("lichtblick_custom-camera-model.mcap", 10, 10)],
)
def test_real_cameras_lose_no_samples(data, name, fps, samples):
    assert len(ff.RecordingDataset(data / "mcap" / name, fps, on_gap="raise", array_type="numpy")) == samples


def in_frame(messages, name):
    return [m._replace(fields=m.fields | {"frame_id": name(n)}) for n, m in enumerate(messages)]


def test_two_cameras_on_one_channel_give_no_mixed_picture(record):
    other = [m._replace(publisher=0) for m in second_camera("vp9", 0)]
    path = record(by_time(in_frame(camera("vp9")[:36], lambda _: "left"), in_frame(other, lambda _: "right")))
    for n in range(2, 24):
        with pytest.raises(ff.FramefeedError, match="two cameras"):
            list(ff.Episode(path).frames_at_indices(CAMERA, [n]))
    with pytest.raises(ff.FramefeedError, match="jumps between"):
        load(path)


def test_a_frame_id_that_counts_the_pictures_names_no_camera(record):
    assert shown(load(record(in_frame(camera("vp9"), str)))) == list(range(60))


def test_messages_that_are_late_and_catch_up_are_no_jump(record):
    messages = [m._replace(time_ns=tick_ns(n | 3) + n) for n, m in enumerate(camera())]
    assert numbers(ff.Episode(record(messages)).frames(fps=None)) == list(range(60))


def second_camera(codec, first_tick):
    return [
        message._replace(publisher=1, time_ns=tick_ns(first_tick + n))
        for n, message in enumerate(video_messages(encode(range(100, 136), codec), codec))
    ]


@pytest.mark.parametrize("codec", CODECS)
def test_two_publishers_at_once_give_no_frame(record, codec):
    episode = ff.Episode(record(by_time(camera(codec), second_camera(codec, 48))))
    assert numbers(episode.frames_at_indices(CAMERA, [47, 72, -1])) == [47, 112, 135]
    for n in range(49, 71):
        with pytest.raises(ff.FramefeedError, match="two channels"):
            list(episode.frames_at_indices(CAMERA, [n]))


def test_a_publisher_that_starts_again_is_read(record):
    episode = ff.Episode(record(camera()[:50] + second_camera("h264", 90)))
    assert numbers(episode.frames(fps=None)) == [*range(50), *range(100, 136)]


def test_video_in_image_messages_of_which_the_first_is_unreadable(record):
    messages = video_messages(painted_packets(), type_name="foxglove.CompressedImage")
    path = record([messages[0]._replace(fields=b"\xff"), *messages[1:]])
    with pytest.warns(UserWarning, match="1 gap.*not a whole"):
        dataset = ff.RecordingDataset(path, 30, array_type="numpy")
    assert dataset.spans[0][1:] == (tick_ns(12), 48)
    assert ff.Episode(path).video().keyframes.tolist() == [12, 24, 36, 48]
