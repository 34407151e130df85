"""What stream copies, cuts, joins and sloppy writers leave behind, and the containers without tables."""

# ruff: noqa: F811

import struct
import tarfile
from dataclasses import replace

import av
import numpy as np
import pytest

import framefeed as ff
from support.media import paint, painted_numbers, write_video
from support.remote import isolated, serve  # noqa: F401
from support.streams import Packet, assert_exact, encode, flagged, mux, played, with_thumbnail

OPEN = {"b_frames": 3, "open_gop": True}
BARE = ["h264.ts", "hevc.ts", "h264.h264", "hevc.hevc"]
# The boxes that hold boxes, and the bytes of their own fields.
PARENTS = dict.fromkeys([b"moov", b"trak", b"mdia", b"minf", b"stbl"], 0) | {b"stsd": 8, b"avc1": 78}


def numbers(video):
    return painted_numbers(video.frames_at_indices(range(len(video)), (64, 96)).data)


def with_box_changed(data, kind, change):
    boxes = []
    while data:
        size, name = struct.unpack_from(">I4s", data)
        body, data = data[8:size], data[size:]
        if name == kind:
            body = change(body)
        elif name in PARENTS:
            body = body[: PARENTS[name]] + with_box_changed(body[PARENTS[name] :], kind, change)
        boxes.append(b"" if body is None else struct.pack(">I4s", 8 + len(body), name) + body)
    return b"".join(boxes)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (b"colr", lambda body: body[:-1]),
        (b"colr", lambda body: b""),
        (b"tkhd", lambda body: None),
        (b"mvhd", lambda body: None),
        (b"ctts", lambda body: None),
        (b"stss", lambda body: None),
        (b"stts", lambda body: body[:8] + struct.pack(">I", 1) + body[12:]),
        (b"ctts", lambda body: body[:4] + struct.pack(">I", 2) + body[8:]),
    ],
)
def test_boxes_that_are_short_or_missing(tmp_path, kind, change):
    tags = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 2}
    options = {"movflags": "write_colr", "use_editlist": "0"}
    path = write_video(tmp_path / "a.mp4", 12, gop=4, b_frames=2, tags=tags, container_options=options)
    whole = path.read_bytes()
    path.write_bytes(with_box_changed(whole, kind, change))
    assert path.read_bytes() != whole and numbers(assert_exact(path)) == list(range(12))


def test_wrong_tables_of_a_million_packets_in_a_small_file_are_not_read_through(tmp_path):
    path = write_video(tmp_path / "a.mp4", 12, container_options={"use_editlist": "0"})
    data, count = path.read_bytes(), 1 << 20
    for kind, fields in ((b"stsz", [9, count]), (b"stts", [1, count, 0]), (b"stsc", [1, 1, count, 1])):
        data = with_box_changed(data, kind, lambda _, row=fields: np.array([0, *row], ">u4").tobytes())
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.mp4 .*far more packets"):
        ff.Video(path)


def test_an_unknown_first_box(tmp_path):
    path = write_video(tmp_path / "a.mp4", 12)
    path.write_bytes(path.read_bytes().replace(b"ftyp", b"abcd", 1))
    assert numbers(ff.Video(path)) == list(range(12))


def write_rare(path, codec, pix_fmt):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=30, options={"g": "4", "qmax": "3"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 64, 96, pix_fmt
        for number in range(9):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(paint(number), "rgb24")))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "pix_fmt"),
    [
        ("png.mov", "rgb24"),
        ("qtrle.mov", "rgb24"),
        ("prores.mov", "yuv422p10le"),
        ("rawvideo.avi", "bgr24"),
        ("msmpeg4.avi", "yuv420p"),
        ("mpeg2video.ts", "yuv420p"),
    ],
)
def test_rarer_codecs(tmp_path, name, pix_fmt):
    assert numbers(assert_exact(write_rare(tmp_path / name, name.partition(".")[0], pix_fmt))) == [*range(9)]


def test_early_ffv1_files_of_one_size_and_different_pixel_formats(tmp_path):
    for pix_fmt in ("bgr0", "gbrp10le", "yuv420p", "gray"):
        path = write_video(tmp_path / f"{pix_fmt}.mkv", 2, "ffv1", pix_fmt=pix_fmt, options={"level": "1"})
        assert numbers(ff.Video(path)) == [0, 1]


def test_a_webcam_that_leaves_huffman_tables_out_after_a_file_with_its_own(tmp_path):
    def packets(huffman):
        options = {"huffman": huffman, "threads": "1", "thread_type": "frame"}
        with av.open(str(write_video(tmp_path / "own.avi", 3, "mjpeg", options=options))) as container:
            return [bytes(packet) for packet in container.demux() if packet.size]

    def bare(data):
        at = data.index(b"\xff\xc4") + 2
        return data[: at - 2] + data[at + int.from_bytes(data[at : at + 2]) :]

    for name, data in (("a.mkv", packets("optimal")), ("b.mkv", map(bare, packets("default")))):
        assert_exact(mux(tmp_path / name, "mjpeg", [Packet(each, n, n, True) for n, each in enumerate(data)]))


@pytest.mark.parametrize("at", [0, 3, 24])
@pytest.mark.parametrize("codec", ["h264", "av1", "mpeg4", "mjpeg"])
def test_a_sample_of_no_bytes_is_no_frame(tmp_path, codec, at):
    def with_one_more(body):
        return struct.pack(">8xI", 25) + body[12 : 12 + 4 * at] + bytes(4) + body[12 + 4 * at :]

    path = mux(tmp_path / "a.mp4", codec, encode(codec), {"use_editlist": "0"})
    expected, data = played(path), with_box_changed(path.read_bytes(), b"stsz", with_one_more)
    for table in (b"stts", b"stsc"):  # Each has one row, with the count of samples.
        data = with_box_changed(data, table, lambda body: body.replace((24).to_bytes(4), (25).to_bytes(4)))
    path.write_bytes(data)
    assert_exact(path, expected)


def test_a_transport_stream_that_gains_streams_after_its_start(tmp_path):
    parts = [
        mux(tmp_path / "a.ts", "h264", encode("h264", 200), {"mpegts_start_pid": pid}).read_bytes()
        for pid in ("256", "300")
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert numbers(ff.Video(tmp_path / "a.ts")) == list(range(200))


def test_a_palette_that_only_the_container_has_is_refused(tmp_path):
    with pytest.raises(ff.FramefeedError) as raised:
        ff.Video(write_rare(tmp_path / "a.mov", "qtrle", "gray"))
    assert raised.value.kind == "unsupported"


@pytest.mark.parametrize("shape", [{}, OPEN], ids=["closed", "open"])
@pytest.mark.parametrize("name", [*BARE, "h264.m2ts"])
def test_transport_and_raw_streams(tmp_path, name, shape):
    video = assert_exact(mux(tmp_path / name, name[:4], encode(name[:4], **shape)))
    assert video.keyframes.tolist() == [0, 8, 16]
    assert np.allclose(np.diff(video.timestamps_ns), 1e9 / 30, atol=2)


@pytest.mark.parametrize(("name", "faults"), [("a.h264", []), ("a.ts", []), ("a.mp4", ["wrong_tables"])])
def test_intra_refresh_reads_exactly_and_only_a_container_with_flags_is_blamed(tmp_path, name, faults):
    assert_exact(path := mux(tmp_path / name, "h264", encode("h264", more="intra-refresh=1")))
    assert [fault.kind for fault in ff.check(path).faults] == faults


@pytest.mark.parametrize("name", BARE)
def test_they_are_read_from_a_server(serve, tmp_path, name):
    (folder := tmp_path / "files").mkdir()
    mux(folder / name, name[:4], encode(name[:4], **OPEN))
    url = serve("http", folder).url(name)
    first, again = ff.Video(url), ff.Video(url)
    assert again.counters.read_requests == 1 and numbers(first) == numbers(again) == list(range(24))


@pytest.mark.parametrize("name", BARE)
def test_they_are_known_by_their_content_even_inside_a_tar(tmp_path, name):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(mux(tmp_path / name, name[:4], encode(name[:4])), "clip")
    with tarfile.open(tmp_path / "a.tar") as tar:
        member = tar.getmember("clip")
    assert numbers(ff.Video(ff.ByteSpan(tmp_path / "a.tar", member.offset_data, member.size))) == [*range(24)]


@pytest.mark.parametrize("name", [*BARE, "h264.mp4", "vp9.mp4"])
def test_files_joined_byte_by_byte_keep_their_order_and_a_rising_clock(tmp_path, name):
    codec, path = name.partition(".")[0], tmp_path / name
    options = {"movflags": "frag_keyframe+empty_moov+default_base_moof"} if "mp4" in name else None
    shape = {} if codec == "vp9" else OPEN
    parts = [encode(codec, **shape), encode(codec, first=24, **shape)]
    restarted = [replace(packet, pts=packet.pts - 24, dts=packet.dts - 24) for packet in parts[1]]
    path.write_bytes(b"".join(mux(path, codec, part, options).read_bytes() for part in (parts[0], restarted)))
    video = ff.Video(path)
    assert numbers(video) == list(range(48))
    assert np.allclose(np.diff(video.timestamps_ns), 1e9 / 30, atol=2)


@pytest.mark.parametrize("name", [*BARE[1:3], "h264.mp4", "hevc.mkv", "h264.avi", "av1.mp4", "vp9.webm"])
def test_a_size_that_changes_in_mid_file(tmp_path, name):
    codec = name.partition(".")[0]
    packets = [*encode(codec), *encode(codec, first=24, size=(96, 128))]
    assert numbers(assert_exact(mux(tmp_path / name, codec, packets))) == list(range(48))


@pytest.mark.parametrize("is_flagged", [False, True])
@pytest.mark.parametrize("name", [*BARE, "h264.mp4", "hevc.mp4", "hevc.mkv", "av1.mp4", "vp9.webm"])
def test_frames_before_the_first_keyframe_have_no_number(tmp_path, name, is_flagged):
    codec = name.partition(".")[0]
    packets = encode(codec, **(OPEN if codec in ("h264", "hevc") else {}))[2:]
    packets = flagged(packets, lambda number, is_key: is_key or (is_flagged and not number))
    assert numbers(ff.Video(mux(tmp_path / name, codec, packets))) == list(range(8, 24))


@pytest.mark.parametrize("name", BARE)
def test_a_capture_that_begins_at_any_byte(tmp_path, name):
    path = mux(tmp_path / name, name[:4], encode(name[:4], b_frames=2))
    whole = path.read_bytes()
    path.write_bytes(whole[int(ff.Video(path)._stream.index.offsets[3]) + 7 :])
    assert numbers(ff.Video(path)) == list(range(8, 24))


@pytest.mark.parametrize("damage", ["cut", "lost cell", "lost sync"])
def test_a_broken_transport_stream_ends_before_the_break(tmp_path, damage):
    path = mux(tmp_path / "a.ts", "h264", encode("h264", b_frames=2))
    whole, expected = path.read_bytes(), played(path)
    at = int(ff.Video(path)._stream.index.offsets[13]) // 188 * 188
    rest = {"cut": whole[at : at + 99], "lost cell": whole[at + 188 :], "lost sync": whole[at + 50 :]}
    path.write_bytes(whole[:at] + rest[damage])
    with pytest.warns(RuntimeWarning, match="cut off or damaged"):
        video = ff.Video(path)
    assert 9 <= len(video) <= 13
    assert np.array_equal(video.frames_at_indices(range(len(video))).data, expected[: len(video)])


def test_a_transport_clock_that_wraps(tmp_path):
    late = (1 << 33) // 3000 - 10
    packets = [replace(p, pts=p.pts + late, dts=p.dts + late) for p in encode("h264", b_frames=2)]
    video = assert_exact(mux(tmp_path / "a.ts", "h264", packets))
    assert np.allclose(np.diff(video.timestamps_ns), 1e9 / 30, atol=2)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("name", ["a.mp4", "fragments.mp4", "a.mkv", "a.avi"])
def test_a_thumbnail_track_is_not_taken_for_the_film(tmp_path, name, is_first):
    options = {"movflags": "frag_every_frame+empty_moov"} if name.startswith("fragments") else {}
    path = with_thumbnail(tmp_path / name, is_first=is_first, options=options)
    assert numbers(ff.Video(path)) == list(range(20))
    assert numbers(ff.Video(path, stream_index=int(not is_first))) == [99]
    assert numbers(ff.Video(with_thumbnail(path, 1, is_first=is_first, options=options))) == [99]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_leading_pictures_after_a_join_are_errors_and_not_a_blend_of_two_recordings(tmp_path, codec):
    """Their numbering runs on across this join, so a decoder sees nothing wrong."""
    first, second = (encode(codec, first=number, **OPEN) for number in (500, 100))
    cut = [number for number, packet in enumerate(second) if packet.is_key][1]
    before, after = (mux(tmp_path / "part.ts", codec, each).read_bytes() for each in (first[:cut], second))
    with av.open(str(tmp_path / "part.ts")) as container:
        offset = list(container.demux())[cut].pos
    (path := tmp_path / "joined.ts").write_bytes(before + after[offset:])
    video, sound = ff.Video(path), [*range(cut), *range(8, 24)]
    assert len(video) == 24 and cut < 8
    assert painted_numbers(video.frames_at_indices(sound).data) == [
        n + (500 if n < 8 else 100) for n in sound
    ]
    for number in range(cut, 8):
        with pytest.raises(ff.FramefeedError, match=f"frame {number} cannot be decoded"):
            video.frames_at_indices([number])
