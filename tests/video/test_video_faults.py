import contextlib
import os
import struct
import warnings
from contextlib import suppress

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framefeed as ff
from support.media import oracle, painted_numbers, write_video

FASTSTART = {"movflags": "faststart"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"hello, world\n" * 9, "not an MP4"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"ffconcat version 1.0\nfile real.mp4\n", "not an MP4"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.mp4\n", "not an MP4"),
        (b"\0\0\0\x10ftypisom\0\0\0\0\0\0\0\0mdat" + bytes(99), "cut off or never finished"),
        (b"\x1a\x45\xdf\xa3" + bytes(99), "header is damaged"),
    ],
)
def test_files_that_are_not_videos(tmp_path, content, cause):
    write_video(tmp_path / "real.mp4", 2)
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.mp4.*{cause}") as raised:
        ff.Video(tmp_path / "bad.mp4")
    assert isinstance(raised.value, ff.FramefeedError)


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match="folder, pipe or device"):
            ff.Video(path)
    with pytest.raises(FileNotFoundError, match=r"\\x1b\[2Jgone"):
        ff.Video(tmp_path / "\x1b[2Jgone.mp4")


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([4], IndexError),
        ([-5], IndexError),
        ([1.5], TypeError),
        ([True], TypeError),
        (3, TypeError),
        ([[1], [1, 2]], TypeError),
    ],
)
def test_bad_frame_numbers(tmp_path, indices, error):
    with pytest.raises(error, match=r"a\.mp4") as raised:
        ff.Video(write_video(tmp_path / "a.mp4", 4)).frames_at_indices(indices)
    assert isinstance(raised.value, ff.FramefeedError)


def test_the_intact_frames_of_a_public_cut_file_stay_readable(data):
    video = ff.Video(data / "video/mb_annex-b.mp4")
    assert np.array_equal(video.frames_at_indices(range(5)).data, oracle(data / "video/mb_annex-b.mp4")[:5])
    for index in (5, 744):
        with pytest.raises(ValueError, match=f"frame {index}.*cut off"):
            video.frames_at_indices([index])
        with pytest.raises(ValueError, match=f"frame {index}.*cut off"):
            ff.gop_groups([(video, [index])])


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1", "vp9"])
@pytest.mark.parametrize("damage", ["cut", "zeros"])
def test_damage_is_an_error_and_never_a_neighbour(tmp_path, codec, damage):
    path = write_video(tmp_path / "a.mp4", 36, codec, b_frames=2, container_options=FASTSTART)
    expected, index, content = oracle(path), ff.Video(path)._stream.index, bytearray(path.read_bytes())
    content[index.offsets[16] : index.offsets[19]] = bytes(int(index.offsets[19] - index.offsets[16]))
    path.write_bytes(content[: index.offsets[16] + 3] if damage == "cut" else content)
    for order in (range(36), reversed(range(36))):
        video, failed = ff.Video(path), []
        for frame in order:
            try:
                assert np.array_equal(video.frames_at_indices([frame]).data[0], expected[frame]), frame
            except ff.FramefeedError as error:
                assert f"a.mp4, frame {frame} " in str(error)
                failed.append(frame)
        assert set(range(18, 24)) <= set(failed) <= set(range(15, 36 if damage == "cut" else 24))


def damaged_at_each_packet(sound, junk, shift=0):
    """For each of the first packets: a video with `junk` in it, its warnings, and its readable frames.

    None of those may differ from the sound file's. The junk begins `shift` bytes into the packet.
    """
    expected, content = oracle(sound), sound.read_bytes()
    with av.open(str(sound)) as container:
        places = [
            (content.index(bytes(each), each.pos), each.size) for each in container.demux() if each.size
        ]
    for number, (begin, size) in enumerate(places[:13]):
        part, path = junk[: max(0, size - shift)], sound.with_stem(str(number))
        path.write_bytes(content[: begin + shift] + part + content[begin + shift + len(part) :])
        with warnings.catch_warnings(record=True, action="always") as caught, suppress(ValueError):
            video, readable = ff.Video(path), 0
            for index in range(len(video)):
                with suppress(ValueError):
                    assert np.array_equal(video.frames_at_indices([index]).data[0], expected[index]), number
                    readable += 1
            yield video, caught, readable


@pytest.mark.parametrize(
    ("codec", "open_gop"), [("h264", True), ("h264", False), ("hevc", True), ("hevc", False), ("av1", False)]
)
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("junk", [b"\x7f\xff\xff\xff", bytes(4), bytes(9999)], ids=["long", "zero", "hole"])
def test_a_damaged_start_of_a_packet_hides_no_frame(tmp_path, codec, open_gop, name, junk):
    if codec == "av1" and any(junk):
        pytest.skip("AV1's packets do not begin with a length")
    sound = write_video(tmp_path / name, 17, codec, gop=8, b_frames=3, open_gop=open_gop)
    found = [(len(video), readable) for video, _, readable in damaged_at_each_packet(sound, junk)]
    assert len(found) == 13 and all(0 < readable < length == 17 for length, readable in found)


def test_a_hole_inside_an_av1_picture_is_an_error(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (4, 64, 96, 3), np.uint8)
    found = list(
        damaged_at_each_packet(write_video(tmp_path / "a.mp4", noise, "av1", gop=2), bytes(512), 256)
    )
    assert [readable for *_, readable in found] == [2, 3, 2, 3]


@pytest.mark.parametrize("b_frames", [0, 3])
@pytest.mark.parametrize("shift", [-7, -4, -3, -2, -1])
def test_a_hole_in_a_matroska_blocks_header_shifts_no_frame(tmp_path, b_frames, shift):
    sound = write_video(tmp_path / "a.mkv", 17, gop=8, b_frames=b_frames)
    found = list(damaged_at_each_packet(sound, bytes(24), shift))
    assert len(found) > 10 and all(len(video) == 17 or caught for video, caught, _ in found)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_a_hole_inside_one_packet_is_found(tmp_path, codec):
    path = write_video(tmp_path / "a.mp4", range(0, 12000, 1001), codec)
    index, whole = ff.Video(path)._stream.index, path.read_bytes()
    for packet in range(1, 8):
        middle = int(index.offsets[packet] + index.sizes[packet] // 2)
        path.write_bytes(whole[:middle] + bytes(8) + whole[middle + 8 :])
        with pytest.raises(ValueError, match=f"frame 11 cannot be decoded. At packet {packet},"):
            ff.Video(path).frames_at_indices([11])


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4"])
def test_a_cut_recording_keeps_its_first_frames(tmp_path, name):
    options = {"movflags": "frag_keyframe+empty_moov"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, 120, container_options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.warns(RuntimeWarning, match="cut off"):
        assert painted_numbers(ff.Video(path).frames_at_indices([40, 0]).data) == [40, 0]


def test_a_file_replaced_after_opening_is_noticed(tmp_path):
    video = ff.Video(write_video(tmp_path / "a.mp4", 12))
    os.replace(write_video(tmp_path / "b.mp4", range(100, 112)), tmp_path / "a.mp4")
    with pytest.raises(OSError, match="changed after it was opened"):
        video.frames_at_indices([3])


@pytest.mark.parametrize(
    ("box", "offset", "values", "cause"),
    [
        (b"stsz", 8, (1, 2**32 - 1), "4294967295 packets, past the limit"),
        (b"stsz", 8, (0, 2**23), "too short"),
        (b"stsz", 16, (2**31,), "larger than"),
        (b"stsd", 44, (0xFFFFFFFF,), "65535x65535 pictures are past the limit"),
        (b"mdhd", 16, (0,), "time scale is 0"),
        (b"stsc", 12, (7,), "out of order"),
    ],
)
def test_limits_and_broken_tables(tmp_path, box, offset, values, cause):
    path = write_video(tmp_path / "a.mp4", 12)
    content = bytearray(path.read_bytes())
    struct.pack_into(f">{len(values)}I", content, content.rindex(box) + offset, *values)
    path.write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        ff.Video(path)


def test_deep_nesting_is_not_followed(tmp_path):
    depth = 200_000
    (tmp_path / "a.mp4").write_bytes(
        b"".join(struct.pack(">I4s", 8 * (depth - i), b"moov") for i in range(depth))
    )
    with pytest.raises(ValueError, match="no video stream"):
        ff.Video(tmp_path / "a.mp4")


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    layouts = [
        ("a.mp4", "h264", FASTSTART),
        ("b.mp4", "mpeg4", FASTSTART),
        ("c.mkv", "h264", None),
        ("d.avi", "mpeg4", None),
    ]
    layouts.append(("e.mp4", "hevc", {"movflags": "frag_keyframe+empty_moov"}))
    return [
        write_video(folder / n, 8, codec, gop=4, b_frames=1, container_options=o) for n, codec, o in layouts
    ]


@pytest.mark.filterwarnings("ignore:.*cut off or damaged")
@settings(max_examples=400)
@given(
    st.integers(0, 4),
    st.lists(st.tuples(st.integers(0, 1100), st.sampled_from([0, 1, 127, 128, 255])), max_size=6),
)
def test_damaged_headers_give_only_our_errors(seeds, which, changes):
    content = bytearray(seeds[which].read_bytes())
    for position, value in changes:
        content[position] = value
    path = seeds[0].with_name("changed")
    path.write_bytes(content)
    with contextlib.suppress(ff.FramefeedError):
        video = ff.Video(path)
        assert len(video.frames_at_indices([0, len(video) - 1])) == 2


@pytest.mark.parametrize("damage", ["cut", "zeros"])
@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "h264"), ("a.webm", "vp9"), ("a.avi", "mpeg4")])
def test_frames_lost_by_a_demuxer_are_reported_and_shift_no_number(tmp_path, name, codec, damage):
    path = write_video(tmp_path / name, 60, codec, b_frames=2)
    whole, index = path.read_bytes(), ff.Video(path)._stream.index
    for packet in range(26, 34):
        begin, end = int(index.offsets[packet] + index.sizes[packet] // 2), int(index.offsets[packet + 9])
        path.write_bytes(whole[:begin] + (b"" if damage == "cut" else bytes(end - begin) + whole[end:]))
        with pytest.warns(RuntimeWarning, match=rf"{name} is cut off or damaged at byte \d+") as warned:
            video = ff.Video(path)
        assert (warned[0].message.fault.kind, warned[0].message.fault.file) == ("cut_short", str(path))
        assert packet - 2 <= len(video) <= packet
        assert painted_numbers(video.frames_at_indices(range(len(video))).data) == list(range(len(video)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "options"), [("a.mkv", None), ("a.mkv", {"live": "1"}), ("a.avi", None)])
def test_whole_files_give_no_warning(tmp_path, name, options):
    path = write_video(tmp_path / name, 30, b_frames=2, container_options=options)
    if not options:
        path.write_bytes(path.read_bytes() + bytes(512))
    assert len(ff.Video(path)) == 30


def test_a_recording_is_sent_to_episode(tmp_path):
    (tmp_path / "a.mcap").write_bytes(b"\x89MCAP0\r\n" + bytes(99))
    with pytest.raises(ValueError, match=r"MCAP recording\..*ff\.Episode"):
        ff.Video(tmp_path / "a.mcap")
