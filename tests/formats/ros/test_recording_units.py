"""Video whose messages are not one picture each."""

import pickle

import numpy as np
import pytest

import framefeed as ff
from support.media import painted_numbers
from support.pictures import SLICED, unit_messages
from support.recordings import CAMERA, encode, numbers, painted_packets, video_messages, write_recording

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COUNT = 24


@pytest.fixture(scope="module", params=SLICED)
def stream(request):
    """A codec, and its packets. Those of H.264 and HEVC have two slices each."""
    codec = request.param
    if codec == "av1":  # Its encoder reorders unless it is told not to.
        return codec, encode(COUNT, codec, options={"svtav1-params": "pred-struct=1"})
    return codec, encode(COUNT, codec, options=SLICED[codec])


def dataset(path, **options):
    return ff.RecordingDataset(path, 30, {"cam": CAMERA}, array_type="numpy", return_uint8=True, **options)


def pixels(source):
    return np.stack([item["cam"] for item in source.__getitems__(range(len(source)))])


@pytest.mark.parametrize(("spacing_ns", "chunk_size"), [(0, 1 << 20), (1000, 1)])
def test_a_message_for_each_unit_gives_the_same_pictures(tmp_path, stream, spacing_ns, chunk_size):
    codec, packets = stream
    expected = pixels(dataset(write_recording(tmp_path / "whole.mcap", video_messages(packets, codec))))
    assert painted_numbers(expected) == list(range(COUNT))
    path = write_recording(
        tmp_path / "a.mcap", unit_messages(codec, packets, spacing_ns), chunk_size=chunk_size
    )
    source = dataset(path)
    assert (len(source.spans), source.gaps) == (1, []) and np.array_equal(pixels(source), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(source))[17]["cam"], expected[17])
    sampled = list(ff.Episode(path).frames(fps=30))
    assert np.array_equal([frame.data for frame in sampled], expected)
    with pytest.warns(UserWarning, match="no picture of its own"):
        assert numbers(ff.Episode(path).frames(fps=None)) == list(range(COUNT))
    for number in (0, 7, 23):
        index = sampled[number].index
        assert np.array_equal(ff.Episode(path).video().frames_at_indices([index]).data[0], expected[number])
        (frames,) = ff.Decoder().decode_groups(ff.gop_groups([(ff.Episode(path).video(), [index])]))
        assert np.array_equal(frames.data[0], expected[number])
    report = ff.check(path, decode=True)
    assert [fault.kind for fault in report.faults] == ["no_picture"] and report.safe_episodes == [0]


def test_a_loader_decodes_such_a_stream_once_into_its_cache(tmp_path, stream, anywhere):
    messages = unit_messages(*stream)
    source = dataset(write_recording(tmp_path / "a.mcap", messages), cache=1 << 22)
    for batch in source.to_dataloader(4, shuffle=True, seed=0):
        assert painted_numbers(batch["cam"]) == batch["index"].tolist()
    assert 0 < source.counters.packets_decoded <= len(messages)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_picture_that_lacks_a_slice_is_never_given(tmp_path, codec):
    packets = encode(6, codec, options=SLICED[codec])
    whole = pixels(dataset(write_recording(tmp_path / "whole.mcap", video_messages(packets, codec))))
    messages = [each._replace(sequence=n) for n, each in enumerate(unit_messages(codec, packets))]
    for lost in range(len(messages)):
        episode = ff.Episode(write_recording(tmp_path / "a.mcap", messages[:lost] + messages[lost + 1 :]))
        for index in range(len(messages) - 1):
            try:
                (frame,) = episode.frames_at_indices(CAMERA, [index])
            except ff.FramefeedError:
                continue
            assert np.array_equal(frame.data, whole[painted_numbers(frame.data)]), (lost, index)


@pytest.mark.parametrize(("lost", "shown"), [(-5, [0, 1, 2]), (-1, [0, 1, 2, 3, 4])])
def test_a_lost_hevc_slice_is_a_gap_where_messages_are_not_counted(tmp_path, lost, shown):
    messages = unit_messages("hevc", encode(6, "hevc", options=SLICED["hevc"]))
    del messages[lost]
    with pytest.warns(UserWarning, match="1 gap.*a slice may be lost"):
        assert painted_numbers(pixels(dataset(write_recording(tmp_path / "a.mcap", messages)))) == shown


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1"])
@pytest.mark.parametrize("together", [2, 12])
def test_several_pictures_in_a_message_are_refused(tmp_path, codec, together):
    data = [data for _, data in painted_packets(COUNT, codec)]
    blocks = [(n, b"".join(data[n : n + together])) for n in range(0, COUNT, together)]
    path = write_recording(tmp_path / "a.mcap", video_messages(blocks, codec))
    for read in (lambda: list(ff.Episode(path).frames(fps=None)), lambda: dataset(path)):
        with pytest.raises(ff.FramefeedError, match="more than one picture"):
            read()
    (fault,) = ff.check(path).faults
    assert (fault.kind, fault.stops_training) == ("unsupported", True) and "ff.Video" in fault.remedy


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "av1"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_picture_that_is_divided_in_mid_unit_is_refused(tmp_path, codec):
    packets = list(painted_packets(COUNT, codec))
    shown, data = packets[12]
    packets[12:13] = [(shown, data[:-60]), (shown, data[-60:])]
    episode = ff.Episode(write_recording(tmp_path / "a.mcap", video_messages(packets, codec)))
    assert numbers(episode.frames_at_indices(CAMERA, [11])) == [11]
    for index in (12, 13, 14):
        with pytest.raises(ff.FramefeedError, match="cannot be decoded"):
            list(episode.frames_at_indices(CAMERA, [index]))
