"""Video topics as encoders and lossy recorders really write them."""

import random
import re
from itertools import islice

import av
import av.bitstream
import numpy as np
import pytest

import framefeed as ff
from framefeed.formats.ros import stream
from framefeed.formats.ros.gops import Fault
from support.media import decode_from_start, to_rgb
from support.recordings import CAMERA, encode, numbers, painted_packets, video_messages, write_recording

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def record(tmp_path):
    return lambda packets, codec="h264", **options: write_recording(
        tmp_path / "a.mcap", video_messages(packets, codec, **options)
    )


def assert_each_reads_cold(path, packets, which=None):
    for n in range(len(packets)) if which is None else which:
        assert numbers(ff.Episode(path).frames_at_indices(CAMERA, [n])) == [packets[n][0]], n


def split_sets(data, codec):
    """A packet's parameter sets, and the rest."""
    units = [b"\0\0\1" + unit for unit in data.split(b"\0\0\1")[1:]]
    is_set = [unit[3] & 31 in (7, 8) if codec == "h264" else 32 <= unit[3] >> 1 <= 34 for unit in units]
    return tuple(b"".join(u for u, each in zip(units, is_set) if each == kept) for kept in (True, False))


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("h264", {}),
        ("h264", {"b_frames": 2}),
        ("h264", {"b_frames": 3, "open_gop": True, "gop": 10}),
        ("hevc", {}),
        ("hevc", {"b_frames": 3, "open_gop": True, "gop": 10}),
        ("vp9", {}),
        ("av1", {}),
    ],
)
def test_frame_n_is_the_picture_in_message_n(record, codec, options):
    packets = painted_packets(40, codec, **options)
    shown = [position for position, _ in packets]
    assert (shown != sorted(shown)) == ("b_frames" in options)
    path = record(packets, codec)
    assert_each_reads_cold(path, packets)
    episode = ff.Episode(path)
    assert numbers(episode.frames(fps=None)) == shown
    video = episode.video()
    assert len(video.keyframes) == 4
    order = random.Random(0).sample(range(40), 40)
    whole = video.frames_at_indices(order).data
    assert np.array_equal(whole, [frame.data for frame in episode.frames_at_indices(CAMERA, order)])
    groups = ff.gop_groups([(video, order)])
    assert np.array_equal(whole, ff.scatter(groups, ff.Decoder().decode_groups(groups))[0].data)
    assert np.array_equal(whole[np.argsort(order)], [video.frames_at_indices([n]).data[0] for n in range(40)])


def test_g1_footage_equals_a_decode_from_the_start(record, data):
    footage = next(data.glob("lerobot/g1_v30/videos/*/chunk-000/file-000.mp4"))
    packets = encode(
        islice(decode_from_start(footage), 45), gop=15, b_frames=2, open_gop=True, size=(480, 640)
    )
    decoder, expected = av.CodecContext.create("h264", "r"), []
    for packet in [*(av.Packet(data + bytes(64)) for _, data in packets), None]:
        expected += map(to_rgb, decoder.decode(packet))
    for frame in ff.Episode(record(packets)).frames_at_indices(CAMERA, range(44, -1, -2)):
        assert np.array_equal(frame.data, expected[packets[frame.index][0]])


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("place", ["once", "after the picture before", "alone", "alone in mid-GOP"])
def test_parameter_sets_sent_earlier(record, codec, place):
    packets = []
    for shown, data in painted_packets(40, codec):
        sets, rest = split_sets(data, codec)
        if sets and place == "alone":
            packets.append((-1, sets))
        elif not shown:
            first_sets, rest = sets, sets + rest
        elif sets and place == "after the picture before":
            packets[-1] = (packets[-1][0], packets[-1][1] + sets)
        elif shown % 12 == 5 and place == "alone in mid-GOP":
            packets.append((-1, first_sets))
        packets.append((shown, rest))
    path = record(packets, codec)
    pictures = [n for n, (shown, _) in enumerate(packets) if shown >= 0]
    assert_each_reads_cold(path, packets, pictures[::3])
    assert numbers(ff.Episode(path).frames_at_indices(CAMERA, pictures)) == list(range(40))
    if place.startswith("alone"):
        with pytest.warns(UserWarning, match="holds no picture"):
            assert numbers(ff.Episode(path).frames(fps=None)) == list(range(40))


def test_av1_sequence_header_sent_once(record):
    packets = list(painted_packets(40, "av1"))
    first = packets[0][1]
    header = first[2 : 4 + first[3]]
    packets[1:] = [(shown, data.replace(header, b"")) for shown, data in packets[1:]]
    assert packets != list(painted_packets(40, "av1"))
    assert_each_reads_cold(record(packets, "av1"), packets, [39, 13, 0])


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "av1"])
def test_a_change_of_size(record, codec):
    large = encode(range(40, 64), codec, size=(128, 192))
    packets = [*painted_packets(40, codec), *((40 + shown, data) for shown, data in large)]
    if codec in ("h264", "hevc"):  # Each size's parameter sets are sent only once.
        packets = [(n, data if n in (0, 40) else split_sets(data, codec)[1]) for n, data in packets]
    episode = ff.Episode(record(packets, codec))
    frames = list(episode.frames_at_indices(CAMERA, [63, 39, 40, 13]))
    assert numbers(frames) == [63, 39, 40, 13]
    assert [frame.data.shape[1] for frame in frames] == [128, 64, 128, 64]
    assert numbers(episode.frames(fps=None, image_size=(32, 48))) == list(range(64))


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "av1"])
def test_a_start_in_mid_gop_keeps_the_numbering(record, codec):
    episode = ff.Episode(record(painted_packets(40, codec)[5:], codec))
    assert numbers(episode.frames_at_indices(CAMERA, [7, 34])) == [12, 39]
    frames = iter(episode.frames_at_indices(CAMERA, [8, 6]))
    assert next(frames).index == 8
    with pytest.raises(ff.FramefeedError, match=r"frame 6 cannot be decoded.*mid-GOP"):
        next(frames)
    sampled = episode.frames(fps=6)
    with pytest.warns(UserWarning, match="skipping 2 sampled"):
        assert len(sampled) == 5
    assert numbers(sampled) == [15, 20, 25, 30, 35]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_leading_pictures_of_the_first_keyframe_are_skipped(record, codec):
    packets = painted_packets(40, codec, b_frames=3, open_gop=True, gop=10)
    packets = packets[[shown for shown, _ in packets].index(10) :]
    assert packets[1][0] < 10
    with pytest.warns(UserWarning, match="mid-GOP"):
        assert sorted(numbers(ff.Episode(record(packets, codec)).frames(fps=None))) == list(range(10, 40))


def test_no_keyframe_at_all(record):
    with pytest.raises(ff.FramefeedError, match="lacks the keyframe"):
        list(ff.Episode(record(painted_packets()[1:12])).frames())


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("lost", [12, 13, 17, 22])
def test_frames_after_a_dropped_message_are_never_given(record, codec, lost):
    episode = ff.Episode(
        record([packet for packet in painted_packets(40, codec) if packet[0] != lost], codec)
    )
    with pytest.raises(ff.FramefeedError, match="never recorded"):
        list(episode.frames_at_indices(CAMERA, [22]))
    with pytest.warns(UserWarning, match="never recorded"):
        assert numbers(episode.frames(fps=None)) == [*range(lost), *range(24, 40)]


@pytest.mark.parametrize(
    "name",
    [
        "accv_moving_shape_open_gop_h265.mp4",
        "ax_bbb_800x640_768kbps_30fps_avc_pyramid_3b.mp4",
        "ax_bt601.mov",
        "ax_iibbibb_editlist_videoonly.mp4",
        "ax_sample_fragmented.mp4",
        "ax_sample_rotate_and_reflect.mp4",
        "mb_cursed-vfr.mp4",
        "tc_h265_10bits.mp4",
        "tc_h265_video.mp4",
        "tc_nasa_13013.mp4",
        "tc_testsrc2_444_12bit_hevc.mp4",
    ],
)
def test_other_encoders_streams_show_a_loss_only_where_there_is_one(record, data, name):
    with av.open(str(data / "video" / name)) as file:
        video = file.streams.best("video")
        codec = video.codec_context.name
        annex_b = av.bitstream.BitStreamFilterContext(f"{codec}_mp4toannexb", video)
        packets = [
            (0, bytes(out)) for packet in file.demux(video) if packet.size for out in annex_b.filter(packet)
        ]

    def faults(kept):
        starts = ff.Episode(record(kept, codec))._stream(None).starts(np.arange(len(kept)))
        return {start for start in starts if start < 0}

    assert not faults(packets)
    if "accv" in name or "nasa" in name or "h265_10" in name:
        assert faults(packets[:1] + packets[2:]) == {Fault.LOST_MESSAGE}


def test_a_dropped_picture_that_nothing_rests_on_costs_nothing(record):
    packets = list(painted_packets(40, b_frames=2))
    packets.remove(next(packet for packet in packets if packet[1].lstrip(b"\0")[1] == 1))
    assert numbers(ff.Episode(record(packets)).frames(fps=None)) == [shown for shown, _ in packets]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda data: b"\0\0\x10\0" + data[4:], "Annex B"), (lambda data: data[: len(data) // 2], "packet 14")],
)
def test_a_damaged_packet_spoils_only_the_rest_of_its_gop(record, spoil, cause):
    episode = ff.Episode(record([(n, spoil(data) if n == 14 else data) for n, data in painted_packets()]))
    assert numbers(episode.frames_at_indices(CAMERA, [13, 24])) == [13, 24]
    for frames in (episode.frames_at_indices(CAMERA, [20]), episode.frames(fps=3)):
        with pytest.raises(ff.FramefeedError, match=f"frame 20 cannot be decoded.*{cause}"):
            list(frames)


def test_a_keyframe_too_far_back_is_refused(record, monkeypatch):
    monkeypatch.setattr(stream, "MAX_RUN_BYTES", 1000)
    with pytest.raises(ff.FramefeedError, match=re.escape("limit of 1000 bytes")):
        list(ff.Episode(record(painted_packets())).frames_at_indices(CAMERA, [11]))
