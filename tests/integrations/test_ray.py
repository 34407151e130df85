"""The Ray Data sources, on a real local Ray with two workers."""

import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from support.datasets import code, make_dataset
from support.media import painted_numbers, write_video
from support.mixtures import other  # noqa: F401
from support.object_server import ObjectServer
from support.recordings import painted_packets, video_messages, write_recording

# Ray reads these when it is imported. The first keeps it on loopback.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ |= {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_DATA_DISABLE_PROGRESS_BARS": "1"}
ray = pytest.importorskip("ray")
ffray = pytest.importorskip("framefeed.ray")
pytestmark = pytest.mark.timeout(600)  # The first test also waits for Ray to start.


@pytest.fixture(scope="module")
def cluster():
    # The folder's name is short, since it holds Unix sockets.
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        # Even with its dashboard and usage statistics off, this server asks cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init(
            "local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20, _temp_dir=folder
        )
        yield
        ray.shutdown()


def test_frames_by_position_reach_the_workers(cluster, tmp_path):
    root = make_dataset(tmp_path, gop=6, b_frames=2, container_options={"use_editlist": "0"})
    dataset = ff.LeRobotDataset(root, frames_by="position", return_uint8=True, array_type="numpy")
    rows = ffray.read_dataset(dataset, block_rows=16).take_all()
    assert sorted(painted_numbers(row["cam"]) for row in rows) == [
        code(episode, frame) for episode, length in enumerate((20, 13, 17)) for frame in range(length)
    ]


def test_each_row_arrives_once_though_a_worker_is_killed(cluster, tmp_path):
    lengths, notes = (50, 33, 47), str(tmp_path)
    root = make_dataset(tmp_path / "data", lengths=lengths, gop=12, b_frames=2)

    def die_once(frames, calls=[]):  # noqa: B006
        calls.append(None)
        if len(calls) == 30:
            try:
                Path(notes, "killed").touch(exist_ok=False)
            except FileExistsError:
                return frames
            os.kill(os.getpid(), signal.SIGKILL)
        return frames

    windows = {"action": [0, 1 / 30]}
    dataset = ff.LeRobotDataset(
        root, delta_timestamps=windows, image_transforms=die_once, return_uint8=True, array_type="numpy"
    )
    context = ray.data.DataContext.get_current()
    with pytest.MonkeyPatch.context() as patch:
        # Each block then leaves its worker at once, so some have arrived when the worker dies.
        patch.setattr(context, "target_max_block_size", 200_000)
        rows = ffray.read_dataset(dataset, block_rows=12, override_num_blocks=3).take_all()
    assert Path(notes, "killed").exists()
    rows.sort(key=lambda row: row["index"])
    assert [row["index"] for row in rows] == list(range(130))
    wanted = [code(episode, frame) for episode, length in enumerate(lengths) for frame in range(length)]
    assert [painted_numbers(row["cam"]) for row in rows] == wanted
    dataset.clear_image_transforms()
    assert all(np.array_equal(rows[82][key], value) for key, value in dataset[82].items())


def test_videos_from_disk_and_from_a_server(cluster, tmp_path):
    write_video(tmp_path / "a.mp4", 100, "hevc", gop=10, b_frames=2, open_gop=True)
    write_video(tmp_path / "b.mp4", range(500, 507))
    with ObjectServer(tmp_path) as server:
        sources = [f"{server.url}/a.mp4?sig=hidden", tmp_path / "b.mp4"]
        rows = ffray.read_videos(
            sources, image_size=(32, 48), block_rows=16, override_num_blocks=4
        ).take_all()
    found = sorted((row["source_index"], row["frame_index"], painted_numbers(row["frame"])) for row in rows)
    assert found == [(0, n, n) for n in range(100)] + [(1, n, 500 + n) for n in range(7)]
    assert {row["source"] for row in rows} == {f"{server.url}/a.mp4", str(tmp_path / "b.mp4")}


@pytest.fixture(params=[1, 3, 40])
def in_parts(request, monkeypatch):
    """The read tasks run in this process, and a read gives the list of their blocks."""
    for name in ("put", "get", "cloudpickle.dumps", "cloudpickle.loads"):
        monkeypatch.setattr(f"ray.{name}", lambda value: value)
    monkeypatch.setattr(
        ray.data, "read_datasource", lambda source: [b for r in source._split(request.param) for b in r()]
    )


def assert_same_rows(blocks, dataset):
    items = dataset[:]
    for key in items[0]:
        values = [value for block in blocks for value in block[key]]
        assert len(values) == len(items) and all(map(np.array_equal, values, (item[key] for item in items)))


def test_selections_and_mixtures_give_their_items_in_order(painted, other, in_parts):  # noqa: F811
    first, second = (ff.LeRobotDataset(each, array_type="numpy") for each in (painted, other))
    mixture = ff.Mixture([first.select([7, 3, 3, 4, 40, 41]), second], [1, 2], augment=ff.Augment(hue=0.2))
    mixture.set_epoch(3)

    class Twice(ff.LeRobotDataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return {"number": index, "cam": super().__getitem__(index % 50)["cam"]}

    for dataset in (first.select(slice(None, None, -3)), mixture):
        assert_same_rows(ffray.read_dataset(dataset, block_rows=5), dataset)
    blocks = ffray.read_dataset(Twice(painted, array_type="numpy"), block_rows=8)
    assert np.concatenate([block["number"] for block in blocks]).tolist() == list(range(100))


def test_any_format_is_opened_and_cut_at_its_keyframes(tmp_path, in_parts):
    write_video(tmp_path / "a.mp4", 300, gop=280, size=(32, 96))
    write_video(tmp_path / "b.mp4", 25, gop=10)
    blocks = ffray.read_dataset(tmp_path, clip_len=1, return_uint8=True, block_rows=12)
    found = [(block["video_index"][0], block["frame_indices"][0, 0], len(block["video"])) for block in blocks]
    assert found == [(0, 0, 280), (0, 280, 20), (1, 0, 10), (1, 10, 10), (1, 20, 5)]
    run = write_recording(tmp_path / "run.mcap", video_messages(painted_packets(40)))
    dataset = ff.RecordingDataset(run, 30, array_type="numpy")
    before = dataset.counters.packets_decoded
    blocks = ffray.read_dataset(dataset, block_rows=4)
    assert dataset.counters.packets_decoded - before == 40
    assert_same_rows(blocks, dataset)
    assert_same_rows(ffray.read_dataset(run, fps=30), dataset)


def test_blocks_begin_at_keyframes_and_no_packet_is_decoded_twice(tmp_path, in_parts):
    root = make_dataset(tmp_path, lengths=(48, 33, 47), gop=12)
    dataset = ff.LeRobotDataset(root, array_type="numpy")
    blocks = ffray.read_dataset(dataset, block_rows=3)
    assert np.concatenate([block["index"] for block in blocks]).tolist() == list(range(128))
    assert dataset.counters.packets_decoded == 128
    blocks = ffray.read_videos([root / "videos/cam/chunk-000/file-000.mp4"], block_rows=30)
    assert np.concatenate([block["frame_index"] for block in blocks]).tolist() == list(range(81))
    assert all(block["frame_index"][0] % 12 == 0 and len(block["frame"]) <= 30 for block in blocks)


def test_bad_arguments(tmp_path, painted):
    for call in (
        lambda: ffray.read_videos("a.mp4"),
        lambda: ffray.read_videos([]),
        lambda: ffray.read_videos([tmp_path / "missing.mp4"]),
        lambda: ffray.read_dataset(tmp_path / "missing"),
        lambda: ffray.read_dataset(ff.LeRobotDataset(painted), image_size=(8, 8)),
    ):
        with pytest.raises(ff.FramefeedError):
            call()
