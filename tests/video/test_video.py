import pickle
import struct
import tarfile
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framefeed as ff
from support.media import decode_from_start, oracle, paint, painted_numbers, to_rgb, write_video

CONTAINERS = {
    "h264": ["mp4", "mov", "mkv", "avi"],
    "hevc": ["mp4", "mkv"],
    "av1": ["mp4", "mkv", "webm"],
    "vp8": ["webm"],
    "vp9": ["mp4", "webm"],
    "mpeg4": ["mp4", "avi", "mkv"],
    "mjpeg": ["mov", "avi", "mp4"],
    "ffv1": ["mkv", "avi"],
}
MP4_LAYOUTS = [
    "",
    "faststart",
    "frag_keyframe",
    "frag_keyframe+empty_moov+default_base_moof",
    "negative_cts_offsets",
]


def checksum(array):
    return zlib.crc32(np.ascontiguousarray(array))


def assert_every_frame_exact(path):
    expected = oracle(path)
    video = ff.Video(path)
    assert len(video) == len(expected)
    for index in reversed(range(len(video))):
        assert np.array_equal(video.frames_at_indices([index]).data[0], expected[index]), index
    assert np.array_equal(video.frames_at_indices(range(len(video))).data, expected)
    return video


def test_public_videos_equal_a_decode_from_the_start(data):
    paths = [*data.glob("video/*"), *data.glob("droid_clips/*/*.mp4"), *data.glob("lerobot_umi_clip/*.mp4")]
    paths.remove(data / "video/mb_annex-b.mp4")
    assert len(paths) == 41
    random = np.random.default_rng(0)
    for path in sorted(paths):
        video = ff.Video(path, rotate=False)
        shuffled = random.integers(0, len(video), 6).tolist()
        asked = [*shuffled, shuffled[0], len(video) - 1, 0]
        times, expected = [], {}
        for index, frame in enumerate(decode_from_start(path)):
            times.append(frame.time)
            if index in asked:
                expected[index] = checksum(to_rgb(frame))
        np.testing.assert_allclose(video.timestamps_ns / 1e9, times, atol=1e-9, err_msg=path.name)
        assert list(map(checksum, video.frames_at_indices(asked).data)) == [expected[i] for i in asked], (
            path.name
        )
        assert checksum(video.frames_at_indices(asked[:1]).data) == expected[asked[0]], path.name


@pytest.mark.parametrize(
    "name",
    [
        "accv_moving_shape_open_gop_h265.mp4",
        "ax_iibbibb_editlist_videoonly.mp4",
        "tc_h265_video.mp4",
        "tc_discard_first_keyframe.mp4",
    ],
)
def test_open_gops_and_hidden_keyframes_give_every_frame_alone(data, name):
    assert_every_frame_exact(data / "video" / name)


@pytest.mark.parametrize(
    ("codec", "suffix"), [(c, s) for c, suffixes in CONTAINERS.items() for s in suffixes]
)
def test_each_codec_in_each_container(tmp_path, codec, suffix):
    path = write_video(tmp_path / f"a.{suffix}", 19, codec, gop=6, b_frames=2)
    video = assert_every_frame_exact(path)
    assert painted_numbers(video.frames_at_indices([18, 3, 3, -2]).data) == [18, 3, 3, 17]


@settings(max_examples=60)
@given(st.data())
def test_any_gop_shape_and_any_requests(tmp_path_factory, data):
    codec = data.draw(st.sampled_from(["h264", "h264", "hevc", "hevc", "mpeg4", "vp9", "av1"]))
    suffix = data.draw(st.sampled_from(CONTAINERS[codec]))
    count = data.draw(st.integers(4, 45))
    layout = data.draw(st.sampled_from(MP4_LAYOUTS))
    path = write_video(
        tmp_path_factory.mktemp("clip") / f"a.{suffix}",
        count,
        codec,
        gop=data.draw(st.integers(1, 20)),
        b_frames=data.draw(st.integers(0, 4)),
        open_gop=data.draw(st.booleans()),
        container_options={"movflags": layout} if layout and suffix == "mp4" else None,
    )
    expected, video = oracle(path), ff.Video(path)
    assert len(video) == len(expected)
    indices = st.lists(st.integers(0, len(video) - 1), min_size=1, max_size=8)
    step, stride = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 3))
    in_order = [list(range(len(video)))[::stride][i : i + step] for i in range(0, len(video) // stride, step)]
    for asked in [data.draw(indices), *in_order, *data.draw(st.lists(indices, max_size=4))]:
        assert np.array_equal(video.frames_at_indices(asked).data, expected[asked])
    groups = ff.gop_groups([(path, range(len(video)))])
    assert [f for g in groups for f in range(g.first_frame_id, g.first_frame_id + g.gop_len)] == list(
        range(len(video))
    )
    assert np.array_equal(ff.scatter(groups, ff.Decoder().decode_groups(groups))[0].data, expected)


def remux(source, path, keep=lambda position: True, shift=0, **options):
    with av.open(str(source)) as old, av.open(str(path), "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for position, packet in enumerate(packet for packet in old.demux(video=0) if packet.size):
            if keep(position):
                ticks = round(shift / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
                new.mux(packet)
    return path


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("cut", [3, 6, 7, 8])
def test_a_copy_cut_in_mid_stream_numbers_only_what_shows(tmp_path, codec, suffix, cut):
    whole = write_video(tmp_path / "whole.mp4", 32, codec, gop=8, b_frames=2, open_gop=True)
    video = ff.Video(remux(whole, tmp_path / f"cut.{suffix}", lambda position: position >= cut))
    numbers = [painted_numbers(video.frames_at_indices([i]).data)[0] for i in reversed(range(len(video)))]
    assert numbers[::-1] == list(range(numbers[-1], 32))
    assert numbers[-1] in (8, 16)


@pytest.mark.parametrize("shift", [-0.3, 5])
def test_negative_and_late_starts(tmp_path, shift):
    path = remux(write_video(tmp_path / "a.mp4", 30, b_frames=2), tmp_path / "b.mp4", shift=shift)
    video = assert_every_frame_exact(path)
    assert video.timestamps_ns[0] == max(0, shift) * 10**9


def test_times_find_frames_through_real_timestamps(tmp_path):
    times = [0, 0.1, 0.15, 0.9, 1.0, 3.0]
    video = ff.Video(write_video(tmp_path / "a.mp4", 6, times_s=times))
    frames = video.frames_at_times([0.91, 0.15, 0.0, 0.91])
    assert painted_numbers(frames.data) == frames.indices.tolist() == [3, 2, 0, 3]
    assert frames.timestamps_ns.tolist() == [900_000_000, 150_000_000, 0, 900_000_000]
    for bad in (0.5, -1, float("nan"), float("inf"), 1e30):
        with pytest.raises(ValueError, match=r"a\.mp4: no frame lies within 0\.02 s"):
            video.frames_at_times([bad])


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p"])
@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize(
    ("colorspace", "kr", "kb"),
    [(2, 0.299, 0.114), (6, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)],
)
@pytest.mark.parametrize("width", [64, 72])
def test_colours_follow_the_streams_tags(tmp_path, pix_fmt, color_range, colorspace, kr, kb, width):
    red, green, blue = colour = np.array([200, 60, 110])
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    yuv = np.array([luma, (blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)])
    yuv = np.add(yuv, [0, 128, 128]) if color_range == 2 else yuv * [219, 224, 224] / 255 + [16, 128, 128]
    frame = av.VideoFrame(width, 64, pix_fmt)
    for plane, value in zip(frame.planes, yuv):
        plane.update(bytes([round(value)]) * plane.buffer_size)
    tags = {"colorspace": colorspace, "color_range": color_range}
    frame.colorspace, frame.color_range = colorspace, color_range
    path = write_video(
        tmp_path / "a.mp4", [frame], size=(64, width), pix_fmt=pix_fmt, tags=tags, options={"qp": "0"}
    )
    for size in (None, (20, 30)):
        pixels = ff.Video(path).frames_at_indices([0], size).data[0]
        assert np.abs(pixels.astype(int) - colour[:, None, None]).max() <= 3


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4"])
def test_tags_that_are_not_utf8(tmp_path, name):
    path = write_video(tmp_path / name, 5, "mpeg4")
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"Caf\xe9"))
    assert painted_numbers(ff.Video(path).frames_at_indices([4, 0]).data) == [4, 0]


def test_depth_is_kept_on_request(tmp_path, data):
    depth = (np.arange(10 * 64 * 96).reshape(10, 64, 96) * 7).astype(np.uint16)
    frames = [av.VideoFrame.from_ndarray(each, "gray16le") for each in depth]
    video = ff.Video(write_video(tmp_path / "depth.mkv", frames, "ffv1", pix_fmt="gray16le"))
    assert np.array_equal(video.frames_at_indices([9, 2], dtype="uint16").data, depth[[9, 2], None])
    assert np.isin(video.frames_at_indices([1], (9, 7), dtype=np.uint16).data, depth[1]).all()
    video = ff.Video(data / "video/tc_testsrc2_444_12bit_hevc.mp4")
    deep = video.frames_at_indices([3], dtype="uint16").data
    assert len(np.unique(deep)) > 1000
    assert np.abs(deep / 257 - video.frames_at_indices([3]).data).mean() < 1


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((0, 1, -1, 0), lambda a: np.rot90(a, -1, (2, 3))),
        ((0, -1, 1, 0), lambda a: np.rot90(a, 1, (2, 3))),
        ((-1, 0, 0, -1), lambda a: np.rot90(a, 2, (2, 3))),
        ((-1, 0, 0, 1), lambda a: a[..., ::-1]),
        ((0, 1, 1, 0), lambda a: a.swapaxes(2, 3)),
    ],
)
def test_rotation_and_mirroring(tmp_path, matrix, upright):
    path = write_video(tmp_path / "a.mp4", [77, 78])
    stored, content = oracle(path), bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    assert np.array_equal(ff.Video(path).frames_at_indices([0, 1]).data, upright(stored))
    assert np.array_equal(
        ff.Video(remux(path, tmp_path / "a.mkv")).frames_at_indices([0, 1]).data, upright(stored)
    )
    assert np.array_equal(ff.Video(path, rotate=False).frames_at_indices([0, 1]).data, stored)
    assert ff.Video(path).frames_at_indices([0], (20, 30), letterbox=True).data.shape == (1, 3, 20, 30)


def test_streams_are_chosen_by_index(data):
    path = data / "video/tc_nasa_13013.mp4"
    assert (len(ff.Video(path)), len(ff.Video(path, stream_index=0))) == (390, 325)
    with pytest.raises(ValueError, match=r"stream_index=1 .* \[0, 3\]"):
        ff.Video(path, stream_index=1)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_video_inside_a_tar(tmp_path, name):
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        tar.add(write_video(tmp_path / name, 20), name)
    with tarfile.open(tmp_path / "shard.tar") as tar:
        member = tar.getmember(name)
    video = ff.Video(ff.ByteSpan(tmp_path / "shard.tar", member.offset_data, member.size))
    assert painted_numbers(video.frames_at_indices([19, 4]).data) == [19, 4]
    with pytest.raises(ValueError, match="span ends past"):
        ff.Video(ff.ByteSpan(tmp_path / "shard.tar", 512, 10**9))


@pytest.mark.parametrize("layout", ["", "faststart"])
def test_an_mp4_is_indexed_without_its_media(tmp_path, layout):
    noise = np.random.default_rng(0).integers(0, 255, (60, 128, 128, 3), np.uint8)
    path = write_video(
        tmp_path / "a.mp4", noise, size=(128, 128), container_options={"movflags": layout} if layout else None
    )
    counters = ff.Video(path).counters
    assert counters.read_requests <= 3
    assert counters.bytes_read < 4000 < path.stat().st_size / 20
    assert counters.packets_decoded == 0


def test_decoding_stops_at_the_last_target(tmp_path):
    video = ff.Video(write_video(tmp_path / "a.mp4", 40, gop=20))
    video.frames_at_indices([25, 22, 25])
    assert video.counters.packets_decoded == 6
    assert video.keyframes.tolist() == [0, 20]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_pictures_that_nothing_depends_on_are_skipped(tmp_path, codec):
    video = ff.Video(write_video(tmp_path / "a.mp4", 60, codec, gop=60, b_frames=3))
    assert painted_numbers(video.frames_at_indices([56]).data) == [56]
    assert video.counters.packets_decoded <= 32


def test_hevc_temporal_layers_stay_exact(tmp_path):
    params = "keyint=32:bframes=3:b-adapt=0:temporal-layers=3:log-level=none:pools=none:rc-lookahead=10"
    assert_every_frame_exact(write_video(tmp_path / "a.mp4", 33, "hevc", options={"x265-params": params}))


@pytest.mark.parametrize(("codec", "b_frames"), [("h264", 0), ("h264", 3), ("hevc", 3), ("av1", 0)])
@pytest.mark.parametrize("step", [1, 4])
def test_reading_in_order_goes_on_where_it_stopped(tmp_path, codec, b_frames, step):
    video = ff.Video(write_video(tmp_path / "a.mp4", 120, codec, gop=60, b_frames=b_frames))
    for first in range(0, 120, step):
        assert painted_numbers(video.frames_at_indices(range(first, first + step)).data) == list(
            range(first, first + step)
        )
    assert 120 <= video.counters.packets_decoded <= 121


def test_hevc_gives_no_stale_frame_after_the_end(tmp_path):
    video = ff.Video(
        write_video(tmp_path / "a.mp4", 161, "hevc", gop=3, b_frames=2, open_gop=True), decode_parallelism=1
    )
    assert [painted_numbers(video.frames_at_indices([i]).data)[0] for i in (159, 35, 160, 0)] == [
        159,
        35,
        160,
        0,
    ]


def test_resizing_is_near_torchs_and_letterbox_keeps_the_shape(data, torch):
    video = ff.Video(next(data.glob("lerobot/g1_v30/videos/*/*/file-000.mp4")))
    full = torch.from_numpy(video.frames_at_indices([0, 301, 700]).data).float()
    expected = torch.nn.functional.interpolate(full, (224, 224), mode="bilinear", antialias=True).numpy()
    difference = np.abs(video.frames_at_indices([0, 301, 700], (224, 224)).data - expected)
    assert difference.mean() < 1.5
    assert np.percentile(difference, 99.9) < 6
    boxed = video.frames_at_indices([0], (224, 224), letterbox=True).data
    assert not boxed[..., :28, :].any() and not boxed[..., 196:, :].any()
    assert np.array_equal(boxed[..., 28:196, :], video.frames_at_indices([0], (168, 224)).data)


def test_outputs_are_independent_and_never_reused_while_held(tmp_path):
    video = ff.Video(write_video(tmp_path / "a.mp4", 12, size=(256, 256)))
    kept = video.frames_at_indices([5, 5]).data[1:, ::2][0]
    before = kept.copy()
    for index in range(12):
        frames = video.frames_at_indices([index, index]).data
        assert frames.flags.c_contiguous
        frames[0] = 0
        assert painted_numbers(frames[1]) == index
    assert np.array_equal(kept, before)


def test_one_video_serves_many_threads_and_pickles(tmp_path):
    video = ff.Video(write_video(tmp_path / "a.mp4", 60, gop=30, b_frames=2))
    with ThreadPoolExecutor(4) as pool:
        numbers = list(
            pool.map(lambda i: painted_numbers(video.frames_at_indices([i % 60]).data)[0], range(240))
        )
    assert numbers == list(range(60)) * 4
    assert painted_numbers(pickle.loads(pickle.dumps(video)).frames_at_indices([31]).data) == [31]


def test_a_thousand_opens_hold_no_descriptors_threads_or_memory(tmp_path):
    path = write_video(tmp_path / "a.mp4", [paint(1)] * 4, "hevc")
    process, kept = psutil.Process(), []
    for count in range(1000):
        if count == 100:
            before = process.num_fds(), threading.active_count(), process.memory_info().rss
        kept.append(ff.Video(path, decode_parallelism=1))
        kept[-1].frames_at_indices([2])
    assert process.num_fds() <= before[0] and threading.active_count() <= before[1]
    assert process.memory_info().rss - before[2] < 20e6


def test_deep_colour_at_an_odd_width(tmp_path):
    video = ff.Video(write_video(tmp_path / "a.mkv", [1234567] * 2, "vp9", size=(97, 127)))
    deep = video.frames_at_indices([0], dtype="uint16").data
    assert np.abs(deep / 257 - video.frames_at_indices([0]).data).mean() < 2


def test_a_matrix_that_ffmpeg_cannot_convert_is_refused(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", [av.VideoFrame(96, 64)], options={"x264-params": "colormatrix=bt2020c"}
    )
    with pytest.raises(ValueError, match=r"a\.mp4, frame 0: .*colour matrix, number 10"):
        ff.Video(path).frames_at_indices([0])


@pytest.mark.parametrize("pix_fmt", ["bgr0", "gbrp10le"])
def test_resized_rgb_video_keeps_its_full_range(tmp_path, pix_fmt):
    frames = [np.full((64, 96, 3), level, np.uint8) for level in (0, 255)]
    video = ff.Video(write_video(tmp_path / "a.mkv", frames, "ffv1", pix_fmt=pix_fmt))
    black, white = video.frames_at_indices([0, 1], image_size=(32, 48)).data
    assert black.max() <= 1 and white.min() >= 254


def test_a_read_deep_in_a_gop_keeps_its_place_until_another_video_has_one(tmp_path):
    path = write_video(tmp_path / "long.mp4", 120, "h264", gop=120)

    def packets(video, frame):
        before = video.counters.packets_decoded
        assert painted_numbers(video.frames_at_indices([frame]).data) == [frame]
        return video.counters.packets_decoded - before

    first, second, third = (ff.Video(path) for _ in range(3))
    assert [packets(first, frame) for frame in (70, 100, 80)] == [71, 30, 81]
    assert [packets(second, 90), packets(first, 100), packets(third, 10), packets(third, 20)] == [
        91,
        101,
        11,
        21,
    ]
