"""`Episode`: which frames come out, with what times, for how much work."""

import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import framefeed as ff
from framefeed.formats.ros import container
from framefeed.formats.ros import episode as frames_module
from framefeed.formats.ros.clocks import sampled_frames
from support.media import paint, painted_numbers
from support.recordings import (
    CAMERA,
    JOINTS,
    START_NS,
    Message,
    by_time,
    make_recording,
    numbers,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_recording(tmp_path_factory.mktemp("run") / "run.mcap")


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """3,000 frames, of which frame n is painted n % 60, in about 100 plain chunks."""
    path = tmp_path_factory.mktemp("long") / "long.mcap"
    return write_recording(
        path, video_messages(painted_packets() * 50), compression="none", chunk_size=10_000
    )


def test_topics_and_timestamps(run):
    episode = ff.Episode(run)
    assert episode.cameras == [CAMERA]
    assert episode.topics == {CAMERA: "foxglove.CompressedVideo", JOINTS: "sensor_msgs/msg/JointState"}
    for topic in (None, CAMERA, JOINTS):
        times = episode.timestamps(topic)
        assert times.dtype == np.int64
        assert times.tolist() == [tick_ns(n) for n in range(60)]
        times[:] = 0  # It is the caller's own.


def test_timestamps_read_no_chunk(long, monkeypatch):
    monkeypatch.setattr("framefeed.formats.ros.mcap.file.unpacked", None)
    episode = ff.Episode(long)
    assert len(episode.timestamps(CAMERA)) == 3000
    assert episode.counters.bytes_read < 3000 * 16 + 20_000 < long.stat().st_size / 10


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 30]),
        ({"fps": 3}, [0, 10, 20, 30, 40, 50]),
        ({"fps": 3, "start_s": 0.5, "end_s": 5 / 3}, [20, 30, 40]),
        ({"fps": 30}, list(range(60))),
        ({"fps": 1e6}, list(range(60))),
        ({"fps": None, "start_s": 1, "end_s": 1.1}, [30, 31, 32]),
        ({"fps": 0.01, "end_s": float("inf")}, [0]),
        ({"start_s": 100}, []),
        ({"end_s": 0}, []),
    ],
)
def test_sampling(run, options, expected):
    frames = ff.Episode(run).frames(**options)
    assert len(frames) == len(expected)
    assert [(f.index, painted_numbers(f.data), f.log_time_ns) for f in frames] == [
        (n, n, tick_ns(n)) for n in expected
    ]


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=20), st.sampled_from([0.5, 1, 4, 20, 500]))
def test_sampling_takes_the_nearest_frame_to_each_tick(times_ms, fps):
    expected = {}
    for tick in range(min(times_ms), max(times_ms) + 1, round(1000 / fps)):
        expected[min((abs(time - tick), time, n) for n, time in enumerate(times_ms))[2]] = None
    times_ns = START_NS + np.array(times_ms) * 10**6
    assert sampled_frames(times_ns, fps, None, None).tolist() == list(expected)


def test_one_wild_log_time_costs_nothing():
    assert sampled_frames(np.array([0, START_NS, 2**63 - 1]), 1e6, None, None).tolist() == [0, 1, 2]


def test_indices_in_any_order_with_duplicates(run):
    wanted = [59, 5, 5, 13, 3, 4, 58, 0, 5]
    frames = list(ff.Episode(run).frames_at_indices(frame_indices=[*wanted, -1]))
    assert numbers(frames) == [frame.index for frame in frames] == [*wanted, 59]
    assert all(f.data.shape == (3, 64, 96) and f.data.flags.c_contiguous for f in frames)
    assert not np.shares_memory(frames[1].data, frames[2].data)


def test_frames_are_lazy_and_read_only_their_chunks(long):
    episode = ff.Episode(long, decode_parallelism=2)
    frames = episode.frames_at_indices(CAMERA, [2005])
    indexed = episode.counters.bytes_read
    assert (len(frames), episode.counters.packets_decoded) == (1, 0)
    assert numbers(frames) == [25]
    assert episode.counters.packets_decoded == 2
    assert episode.counters.bytes_read - indexed < 25_000
    every = iter(episode.frames(fps=None))
    next(every)
    every.close()
    assert episode.counters.packets_decoded < 100


def test_reading_through_decodes_and_reads_everything_once(long):
    episode = ff.Episode(long)
    assert numbers(episode.frames(fps=None)) == [n % 60 for n in range(3000)]
    assert episode.counters.packets_decoded == 3000
    assert episode.counters.bytes_read < 1.01 * long.stat().st_size


def test_sampling_keyframes_looks_only_at_them_and_at_where_they_end(tmp_path, monkeypatch):
    path = write_recording(tmp_path / "a.mcap", video_messages(painted_packets(90, gop=30, b_frames=2)))
    message, seen = container.Container.message, set()
    monkeypatch.setattr(container.Container, "message", lambda *args: (seen.add(args[2]), message(*args))[1])
    assert numbers(ff.Episode(path).frames(fps=1)) == [0, 30, 60] and seen == {0, 1, 30, 31, 60, 61}


def test_a_gop_longer_than_the_frames_in_hand_is_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(frames_module, "MAX_AHEAD_FRAMES", 8)
    packets = painted_packets(90, gop=250, b_frames=2)
    episode = ff.Episode(write_recording(tmp_path / "a.mcap", video_messages(packets)))
    assert numbers(episode.frames(fps=None)) == [shown for shown, _ in packets]
    assert episode.counters.packets_decoded == 90


def test_chunks_that_each_span_the_whole_time_are_not_held(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "CACHED_CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr(container, "_chunks", container.ProcessLocal(container._chunks._factory))
    order = [step * 200 + chunk for chunk in range(200) for step in range(2)]
    fields = {"width": 192, "height": 128, "step": 576, "encoding": "rgb8"}
    messages = (
        Message(
            CAMERA,
            "foxglove.RawImage",
            "protobuf",
            tick_ns(n),
            fields | {"data": paint(n, (128, 192)).tobytes()},
        )
        for n in order
    )
    episode = ff.Episode(
        write_recording(tmp_path / "a.mcap", messages, chunk_size=100_000), decode_parallelism=2
    )
    assert episode.timestamps().tolist() == [tick_ns(n) for n in order]
    next(iter(episode.frames()))
    tracemalloc.start()
    try:
        assert numbers(episode.frames(fps=30)) == list(range(400))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # The chunks add up to 29 MB.
    finally:
        tracemalloc.stop()


def test_log_times_out_of_order_do_not_scramble_decoding(tmp_path):
    messages = [m._replace(time_ns=tick_ns(n ^ 1)) for n, m in enumerate(video_messages(painted_packets()))]
    episode = ff.Episode(write_recording(tmp_path / "a.mcap", messages))
    frames = list(episode.frames(fps=30))
    assert [frame.log_time_ns for frame in frames] == [tick_ns(n) for n in range(60)]
    assert numbers(frames) == [frame.index for frame in frames] == [n ^ 1 for n in range(60)]


def test_video_and_gop_groups(run):
    episode = ff.Episode(run)
    video = episode.video()
    assert (len(video), video.keyframes.tolist()) == (60, [0, 12, 24, 36, 48])
    assert video.counters is episode.counters
    assert painted_numbers(video.frames_at_times([tick_ns(7) / 1e9]).data) == [7]
    groups = ff.gop_groups([(video, [40, 2, 41])])
    (frames,) = ff.scatter(groups, ff.Decoder().decode_groups(groups))
    assert painted_numbers(frames.data) == [40, 2, 41]


def test_resizing_and_byte_spans(run, tmp_path):
    (tmp_path / "tar").write_bytes(b"12345" + run.read_bytes() + b"678")
    episode = ff.Episode(ff.ByteSpan(tmp_path / "tar", 5, run.stat().st_size))
    frames = list(episode.frames(image_size=(32, 48)))
    assert (numbers(frames), frames[0].data.shape) == ([0, 30], (3, 32, 48))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_pickles_and_forks(run):
    episode = ff.Episode(run)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: numbers(episode.frames_at_indices(CAMERA, [n])), range(59, -1, -1))
        assert list(found) == [[n] for n in range(59, -1, -1)]
    assert numbers(pickle.loads(pickle.dumps(episode)).frames()) == [0, 30]
    if not (child := os.fork()):
        try:
            os._exit(numbers(episode.frames()) != [0, 30])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda e: e.frames(), ValueError, "2 cameras. Name one of"),
        (lambda e: e.timestamps("/b"), ValueError, "no topic '/b'"),
        (lambda e: e.frames(["/a"]), ValueError, "no topic"),
        (lambda e: e.frames("/a", fps=0), ValueError, "fps must be"),
        (lambda e: e.frames("/a", fps=float("nan")), ValueError, "fps must be"),
        (lambda e: e.frames("/a", start_s=-1), ValueError, "start_s must be"),
        (lambda e: e.frames("/a", start_s=2, end_s=1), ValueError, "lies before"),
        (lambda e: e.frames_at_indices("/a", [60]), IndexError, "no frame 60"),
        (lambda e: e.frames_at_indices("/a", [0.5]), TypeError, "integers"),
        (lambda e: e.frames_at_indices([1]), TypeError, "frame_indices="),
    ],
)
def test_bad_arguments(tmp_path, call, kind, text):
    cameras = [video_messages(painted_packets(), topic=topic) for topic in ("/a", "/\x1b[2J")]
    with pytest.raises(kind, match=text) as caught:
        call(ff.Episode(write_recording(tmp_path / "a.mcap", by_time(*cameras))))
    assert isinstance(caught.value, ff.FramefeedError)
    assert "\x1b" not in str(caught.value)
