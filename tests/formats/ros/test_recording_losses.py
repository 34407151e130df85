"""Video topics that lose messages, or that two publishers share."""

import warnings

import pytest

import framefeed as ff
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
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert numbers(episode.frames_at_indices(CAMERA, [16, -1])) == [16, 59]
            assert not caught
            try:
                list(episode.frames_at_indices(CAMERA, [17]))
            except ff.FramefeedError:
                continue
        assert [("may be wrong" in str(each.message)) for each in caught] == [True] * bool(stop % 12), stop


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_the_headers_show_any_dropout_but_whole_gops(record, codec):
    packets = painted_packets(60, codec)
    for stop in set(range(18, 36)) - {24, 29}:
        episode = ff.Episode(record(video_messages(packets[:17] + packets[stop:], codec)))
        with pytest.raises(ff.FramefeedError, match="never recorded"):
            list(episode.frames_at_indices(CAMERA, [17]))


def test_a_dataset_warns_of_a_jump_on_opening(record):
    messages = camera()
    with pytest.warns(UserWarning, match="may be wrong"):
        ff.RecordingDataset(record(messages[:17] + messages[29:]), 2, array_type="numpy")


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
