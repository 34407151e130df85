"""MCAP files of every legal layout, and damaged ones."""

import random
import struct
import tracemalloc
import warnings

import pytest
from mcap.reader import make_reader
from mcap.writer import IndexType

import framefeed as ff
from support.recordings import (
    CAMERA,
    GRIPPER,
    JOINTS,
    Message,
    by_time,
    joint_messages,
    make_recording,
    numbers,
    on_change,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NO_SUMMARY = {
    "index_types": IndexType.NONE,
    "repeat_channels": False,
    "repeat_schemas": False,
    "use_statistics": False,
    "use_summary_offsets": False,
}
LAYOUTS = {
    "zstd": {},
    "lz4": {"compression": "lz4"},
    "plain": {"compression": "none"},
    "no summary": NO_SUMMARY,
    "no statistics": {"use_statistics": False},
    "no message indexes": {"index_types": IndexType.CHUNK},
    "no chunk indexes": {"index_types": IndexType.MESSAGE},
    "no channels in the summary": {"repeat_channels": False},
    "no schemas in the summary": {"repeat_schemas": False},
    "no chunks": {"use_chunking": False},
    "no checksums": {"enable_crcs": False},
}


def chunks_of(path):
    with open(path, "rb") as file:
        return make_reader(file).get_summary().chunk_indexes


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def assert_whole(episode, count=60):
    assert episode.timestamps(CAMERA).tolist() == [tick_ns(n) for n in range(count)]
    assert numbers(episode.frames(fps=None)) == list(range(count))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    episode = ff.Episode(make_recording(tmp_path / "a.mcap", **LAYOUTS[layout]))
    assert len(episode.timestamps(JOINTS)) == 60
    assert_whole(episode)


def test_a_scan_reads_the_file_once(tmp_path):
    path = write_recording(tmp_path / "a.mcap", video_messages(painted_packets() * 300), use_chunking=False)
    episode = ff.Episode(path)
    assert len(episode.timestamps()) == 18_000
    assert episode.counters.bytes_read < 1.1 * path.stat().st_size
    scanned = episode.counters.bytes_read
    assert numbers(episode.frames_at_indices(CAMERA, [17_000])) == [20]
    assert episode.counters.bytes_read - scanned < 600_000


def test_channels_that_share_a_topic(tmp_path):
    messages = video_messages(painted_packets())
    messages[30:] = [
        m._replace(type_name="foxglove_msgs/CompressedVideo", encoding="cdr") for m in messages[30:]
    ]
    assert_whole(ff.Episode(write_recording(tmp_path / "a.mcap", messages)))


def test_loose_messages_and_private_records_among_indexed_chunks(tmp_path):
    path = make_recording(tmp_path / "a.mcap", enable_crcs=False, use_summary_offsets=False)
    data, last = path.read_bytes(), chunks_of(path)[-1]
    end = last.chunk_start_offset + last.chunk_length + last.message_index_length
    loose = struct.pack("<BQ3s", 0x80, 3, b"abc") + struct.pack("<BQHIQQ", 5, 22, 2, 0, tick_ns(60), 0)
    (summary_start,) = struct.unpack("<Q", data[-28:-20])
    path.write_bytes(
        data[:end] + loose + data[end:-28] + struct.pack("<Q", summary_start + len(loose)) + data[-20:]
    )
    episode = ff.Episode(path)
    assert episode.timestamps(JOINTS).tolist() == [tick_ns(n) for n in range(61)]
    assert_whole(episode)


def test_message_indexes_in_any_order(tmp_path):
    path = make_recording(tmp_path / "a.mcap")
    data = path.read_bytes()
    for chunk in chunks_of(path):
        start = chunk.message_index_offsets[1] + 15
        (length,) = struct.unpack_from("<I", data, start - 4)
        patch(path, start, b"".join(data[at : at + 16] for at in range(start + length - 16, start - 1, -16)))
    assert_whole(ff.Episode(path))


@pytest.mark.parametrize("layout", ["zstd", "lz4", "plain", "no chunks"])
@pytest.mark.parametrize("tail", [b"", bytes(5000)], ids=["cut", "zeroed"])
def test_a_crash_leaves_the_whole_messages(tmp_path, layout, tail):
    data = make_recording(tmp_path / "whole.mcap", **LAYOUTS[layout]).read_bytes()
    counts = []
    for cut in [*range(len(data) // 3, len(data), 701), len(data) - 1]:
        (path := tmp_path / f"{cut}.mcap").write_bytes(data[:cut] + tail)
        with pytest.warns(UserWarning, match="was cut off"):
            episode = ff.Episode(path)
        counts.append(len(episode.timestamps(CAMERA)))
        assert_whole(episode, counts[-1])
    assert counts == sorted(counts)
    assert 0 < counts[0] < counts[-1] == 60


@pytest.mark.parametrize("enable_crcs", [False, True])
@pytest.mark.parametrize("whole", [2, 4])
@pytest.mark.parametrize("zeros", [0, 100, 500, 50_000])
def test_zeros_left_by_a_crash_are_never_pixels(tmp_path, enable_crcs, whole, zeros):
    fields = {"width": 20, "height": 20, "step": 20, "encoding": "mono8"}
    pictures = [bytes([200 + n]) * 400 for n in range(5)]
    messages = [
        Message(CAMERA, "sensor_msgs/Image", "ros1", tick_ns(n), fields | {"data": data})
        for n, data in enumerate(pictures)
    ]
    path = write_recording(tmp_path / "a.mcap", messages, compression="none", enable_crcs=enable_crcs)
    data = path.read_bytes()
    cut = data.index(pictures[whole]) + 300
    path.write_bytes(data[:cut] + bytes(zeros))
    with pytest.warns(UserWarning, match=f"cut off at byte {cut}{f' of {cut + zeros}' if zeros else ''},"):
        episode = ff.Episode(path)
    assert [frame.data[0].tobytes() for frame in episode.frames(fps=None)] == pictures[:whole]


@pytest.mark.parametrize("compression", ["none", "zstd", "lz4"])
@pytest.mark.parametrize("sizes", [None, 0, 2**64 - 1], ids=["written", "zero", "placeholder"])
def test_messages_in_the_unfinished_chunk_are_saved(tmp_path, compression, sizes):
    messages = video_messages(painted_packets() * 30)
    path = write_recording(tmp_path / "a.mcap", messages, compression=compression, chunk_size=1 << 20)
    (chunk,) = chunks_of(path)
    path.write_bytes(path.read_bytes()[: chunk.chunk_start_offset + chunk.chunk_length - 10])
    if sizes is not None:
        patch(path, chunk.chunk_start_offset + 1, struct.pack("<Q", 2**64 - 1))
        patch(path, chunk.chunk_start_offset + 25, struct.pack("<Q", sizes))
        patch(path, chunk.chunk_start_offset + 41 + len(chunk.compression), struct.pack("<Q", sizes))
    with pytest.warns(UserWarning, match="was cut off"):
        episode = ff.Episode(path)
    count = len(episode.timestamps())
    assert 1200 < count < 1800
    assert numbers(episode.frames_at_indices(CAMERA, [-1])) == [(count - 1) % 60]


@pytest.mark.parametrize(
    ("layout", "fill"),
    [(layout, 0) for layout in ("zstd", "lz4", "plain", "no checksums", "no message indexes", "no chunks")]
    + [("zstd", 0xAB), ("plain", 0xAB)],
)
def test_reading_goes_on_after_a_hole_in_an_unfinished_file(tmp_path, layout, fill):
    options = LAYOUTS[layout] | ({"compression": "none"} if layout == "no checksums" else {})
    messages = by_time(joint_messages(600), on_change(GRIPPER, {n: float(n) for n in range(0, 600, 50)}))
    data = write_recording(tmp_path / "whole.mcap", messages, chunk_size=1024, **options).read_bytes()
    features = {"x": [f"{JOINTS}.position", f"{JOINTS}.velocity", ff.Latest(f"{GRIPPER}.data")]}
    for begin in range(len(data) // 5, len(data) // 5 + 1200, 171):
        spoilt = data[:begin] + bytes([fill]) * 4096 + data[begin + 4096 : len(data) * 8 // 10]
        (path := tmp_path / f"{begin}.mcap").write_bytes(spoilt)
        with pytest.warns(UserWarning, match=r"1 hole, at bytes|gap") as caught:
            dataset = ff.RecordingDataset(path, 30, features=features, array_type="numpy")
        rows = [item["x"].tolist() for item in dataset[:]]
        assert "1 hole" in str(caught[0].message) and len(rows) > 300 and rows[-1][0] > 450
        for n, *others, grip in rows:
            assert others == [n + 0.25, n + 0.5, -n, -n - 0.25, -n - 0.5] and grip == n // 50 * 50


def test_a_hole_with_nothing_whole_after_it_is_named(tmp_path):
    path = make_recording(tmp_path / "a.mcap")
    begin = chunks_of(path)[2].chunk_start_offset
    path.write_bytes(path.read_bytes()[:begin] + bytes(500) + b"rest")
    with pytest.warns(UserWarning, match=f"1 hole, at bytes {begin} to {begin + 504}"):
        ff.Episode(path)


@pytest.mark.parametrize("layout", ["zstd", "lz4", "plain", "no chunk indexes"])
def test_a_damaged_chunk_shifts_no_numbers(tmp_path, layout):
    chunk = chunks_of(
        make_recording(tmp_path / "a.mcap", **(LAYOUTS[layout] | {"index_types": IndexType.ALL}))
    )[2]
    path = make_recording(tmp_path / "a.mcap", **LAYOUTS[layout])
    patch(path, chunk.chunk_start_offset + chunk.chunk_length // 2, b"damage")
    episode = ff.Episode(path)
    assert numbers(episode.frames_at_indices(CAMERA, [0, 59])) == [0, 59]
    inside = episode.timestamps(CAMERA).tolist().index(chunk.message_start_time) + 1
    with pytest.raises(ff.FramefeedError, match=f"frame {inside} .*chunk at byte {chunk.chunk_start_offset}"):
        list(episode.frames_at_indices(CAMERA, [inside]))


def test_a_damaged_chunk_that_nothing_counts_is_refused(tmp_path):
    path = make_recording(tmp_path / "a.mcap", **NO_SUMMARY)
    patch(path, path.stat().st_size // 2, b"damage")
    with pytest.raises(ff.FramefeedError, match="chunk at byte"):
        ff.Episode(path)


@pytest.mark.parametrize("part", ["summary", "message index"])
def test_damaged_indexes_give_way_to_a_scan(tmp_path, part):
    path = make_recording(tmp_path / "a.mcap")
    first = chunks_of(path)[0].message_index_offsets[1]
    patch(path, path.stat().st_size - 300 if part == "summary" else first + 11, b"\x10\0\0\0")
    with pytest.warns(UserWarning, match="read from end to end"):
        assert_whole(ff.Episode(path))


def test_an_index_that_points_at_another_message_gives_no_frame(tmp_path):
    path = make_recording(tmp_path / "a.mcap")
    start, data = chunks_of(path)[0].message_index_offsets[1] + 15, path.read_bytes()
    patch(path, start + 8, data[start + 40 : start + 48])
    with pytest.raises(ff.FramefeedError, match="index disagrees"):
        list(ff.Episode(path).frames_at_indices(CAMERA, [0]))


@pytest.mark.parametrize("layout", ["zstd", "lz4", "no message indexes"])
@pytest.mark.parametrize(
    ("size", "cause"), [(1 << 40, "past the limit"), (500 << 20, "declares"), (10, "declares")]
)
def test_a_chunk_that_lies_about_its_size_allocates_nothing(tmp_path, layout, size, cause):
    path = make_recording(tmp_path / "a.mcap", **LAYOUTS[layout])
    patch(path, chunks_of(path)[0].chunk_start_offset + 25, struct.pack("<Q", size))
    tracemalloc.start()
    try:
        with pytest.raises(ff.FramefeedError, match=cause):
            list(ff.Episode(path).frames())
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_files_joined_end_to_end_are_refused(tmp_path):
    path = make_recording(tmp_path / "a.mcap")
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(ff.FramefeedError, match="more messages follow"):
        ff.Episode(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"#ROSBAG V1.2\n#ROSRECORD", "another version"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"anything else", "does not begin as"),
    ],
)
def test_other_files(tmp_path, content, cause):
    (tmp_path / "a.mcap").write_bytes(content)
    with pytest.raises(ff.FramefeedError, match=rf"a\.mcap.*{cause}"):
        ff.Episode(tmp_path / "a.mcap")


def test_a_recording_with_no_messages(tmp_path):
    episode = ff.Episode(write_recording(tmp_path / "a.mcap", []))
    assert (episode.cameras, episode.topics) == ([], {})
    with pytest.raises(ff.FramefeedError, match="has no camera"):
        episode.frames()


def test_a_log_time_past_int64_is_refused(tmp_path):
    messages = [m._replace(time_ns=1 << 63) for m in video_messages(painted_packets()[:2])]
    with pytest.raises(ff.FramefeedError, match="does not fit"):
        ff.Episode(write_recording(tmp_path / "a.mcap", messages)).timestamps()


@pytest.mark.parametrize("layout", ["zstd", "plain", "no summary"])
def test_flipped_bytes_give_the_right_frame_or_an_error(tmp_path, layout):
    data, rng, right = (
        make_recording(tmp_path / "a.mcap", **LAYOUTS[layout]).read_bytes(),
        random.Random(0),
        0,
    )
    for trial in range(100):
        spoilt = bytearray(data)
        spoilt[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{trial}.mcap").write_bytes(spoilt)
        with warnings.catch_warnings(action="ignore"):
            try:
                assert numbers(ff.Episode(path).frames_at_indices(CAMERA, [3, 27, 50])) == [3, 27, 50]
                right += 1
            except ff.FramefeedError:
                pass
    assert 0 < right < 100
