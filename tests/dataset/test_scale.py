"""Large datasets, in small: what is read once for a machine, and that none of it is ever stale."""

# ruff: noqa: F811

import gc
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import framefeed as ff
from framefeed.columns import footers
from framefeed.columns.parquet import ParquetFile
from framefeed.counters import Counters
from framefeed.formats.lerobot_base import row_reader
from framefeed.loader.helpers import pool
from framefeed.loader.helpers.transport import SharedPickle
from framefeed.storage import local, records
from framefeed.storage.local import LocalFile
from framefeed.video import indexes
from support.datasets import code, edit_column, edit_json, make_dataset
from support.loading import checked, eventually, read, run_script
from support.media import painted_numbers, write_video
from support.remote import isolated, serve  # noqa: F401
from support.streams import encode, flagged, mux

ROWS, VIDEO = "data/chunk-000/file-000.parquet", "videos/cam/chunk-000/file-000.mp4"


@pytest.fixture(autouse=True)
def _shared_however_small(monkeypatch):
    monkeypatch.setattr(records, "MIN_SHARED_BYTES", 0)
    monkeypatch.setattr("framefeed.formats.lerobot_base.source._FILE_BYTES", 1 << 16)


@pytest.fixture
def root(painted, tmp_path):
    return shutil.copytree(painted, tmp_path / "dataset")


def forbid_parsing(monkeypatch):
    monkeypatch.setattr(ParquetFile, "read", None)
    monkeypatch.setattr(indexes, "open_index", None)


def add_column(root, key, dtype, shape, values_of):
    for path in root.glob("data/*/*"):
        table = pq.read_table(path)
        pq.write_table(
            table.append_column(key, pa.array(list(map(values_of, table["index"].to_pylist())))), path
        )
    edit_json(
        root / "meta/info.json", lambda info: info["features"].update({key: {"dtype": dtype, "shape": shape}})
    )


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("memory", ["1TB", "0"])
def test_what_helpers_have_read_serves_another_rank(tmp_path, monkeypatch, version, memory):
    monkeypatch.setenv("FRAMEFEED_SHARED_MEMORY", memory)
    dataset = read(root := make_dataset(tmp_path, version, gop=6, b_frames=2))
    checked(dataset.to_dataloader(8, True))
    script = """
from framefeed.storage import records
from framefeed.columns import parquet
from framefeed.formats.lerobot_base import source
from framefeed.video import indexes
records.MIN_SHARED_BYTES, source._FILE_BYTES, os.environ["FRAMEFEED_HELPERS"] = 0, 1 << 16, "0"
dataset = read(root, delta_steps={"action": [0, 1]})
parquet.ParquetFile.__init__ = indexes.open_index = None
(batch,) = dataset.to_dataloader(50)
assert checked([batch]) == [list(range(50))] and (batch["action"][:, 0, 0] == -np.arange(50)).all()
"""
    run_script(script, root)


def test_values_of_every_kind_are_shared(root, monkeypatch):
    kinds = {
        "same": ("string", [1], lambda n: "text"),
        "differs": ("string", [1], lambda n: None if n == 7 else f"é{n // 3}"),
        "flag": ("bool", [3], lambda n: [n % 2 == 0, True, False]),
        "gappy": ("float32", [2], lambda n: None if n == 21 else [n, 0.5]),
        "ragged": ("int64", [None], lambda n: [n] * (n % 3 + 1)),
        "nested": ("object", [1], lambda n: {"a": [n], "b": str(n)}),
    }
    for key, kind in kinds.items():
        add_column(root, key, *kind)
    first, second = read(root), read(root)
    first[:]
    forbid_parsing(monkeypatch)
    for dataset in (first, second, pickle.loads(pickle.dumps(second))):
        for n, item in enumerate(dataset[:]):
            found = {key: getattr(item[key], "tolist", lambda: item[key])() for key in kinds}  # noqa: B023
            assert found == {key: values_of(n) for key, (_, _, values_of) in kinds.items()}


def test_a_run_that_starts_after_a_change_gets_nothing_of_one_before_it(root):
    before = read(root)
    before[:]
    edit_column(root / ROWS, "action", lambda rows: [[9.0] * 3] * len(rows))
    write_video(root / VIDEO, range(500, 533), gop=5)
    after = read(root)
    assert (
        after.batch_driver().samples.source.rows.store.records._name
        == before.batch_driver().samples.source.rows.store.records._name
    )
    assert painted_numbers(after[23]["cam"]) == 523 and after[23]["action"].tolist() == [9] * 3
    assert painted_numbers(after[40]["cam"]) == code(2, 7)
    for stale in (before, pickle.loads(pickle.dumps(before))):
        with pytest.raises(OSError, match="changed"):
            stale[23]


def test_nor_after_a_change_to_the_metadata_alone(tmp_path):
    root = make_dataset(tmp_path, "v2.1")
    for path in root.glob("data/*/*"):
        edit_column(path, "task_index", lambda _: None)
    edit_json(root / "meta/info.json", lambda info: info["features"].pop("task_index"))
    before = read(root)
    assert before[0]["task_index"] == 0
    (episodes := root / "meta/episodes.jsonl").write_text(
        episodes.read_text().replace("pick up the cube", "put it down")
    )
    assert (read(root)[0]["task_index"], before[0]["task_index"]) == (1, 0)


def test_each_reader_is_told_of_the_faults_in_rows_that_another_has_read(root):
    edit_column(root / ROWS, "frame_index", lambda rows: [n + 1 for n in rows])
    edit_column(root / ROWS, "index", lambda rows: rows[:20] + rows[:19:-1])
    for dataset in [read(root), read(root)]:
        with pytest.warns(UserWarning, match="has frame_index 1"):
            dataset[0]
        with pytest.raises(ValueError, match=r"episode 1.*out of order"):
            dataset[20]


def test_a_rebuilt_index_takes_the_place_of_a_wrong_one(tmp_path, monkeypatch):
    root = make_dataset(tmp_path, lengths=(24,))
    mux(root / VIDEO, "h264", flagged(encode("h264"), lambda number, is_key: is_key or number == 13))
    first = read(root, tolerance_s=1, frames_by="position")
    assert painted_numbers(first[14]["cam"]) == 14
    second = read(root, tolerance_s=1, frames_by="position")
    forbid_parsing(monkeypatch)
    assert second.batch_driver().samples.source.cameras["cam"].stream(0).index.is_verified
    assert painted_numbers(second[14]["cam"]) == 14


def test_files_whose_indexes_begin_alike_and_then_differ(tmp_path):
    root = make_dataset(tmp_path, "v2.1", (30, 45, 20, 45), gop=12)
    write_video(root / "videos/chunk-000/cam/episode_000003.mp4", [code(3, n) for n in range(45)], gop=9)
    dataset = read(root)
    assert len(checked(dataset.to_dataloader(5))) == 28
    indexes = [dataset.batch_driver().samples.source.cameras["cam"].stream(slot).index for slot in range(4)]
    assert [index.gop(19)[:2] for index in indexes] == [(12, 12), (12, 12), (12, 8), (18, 9)]
    assert np.shares_memory(indexes[1].times_ns, indexes[3].times_ns)


def test_an_index_that_there_is_no_room_for_stays_with_its_process(root, monkeypatch, in_process):
    monkeypatch.setattr(records.Records, "offer", lambda *_: None)
    dataset = read(root)
    checked(dataset.to_dataloader(10))
    forbid_parsing(monkeypatch)
    assert len(checked(dataset.to_dataloader(10))) == 5


def test_a_process_that_never_finishes_its_rows_holds_nobody_up(root, monkeypatch):
    def held(*_):
        raise BlockingIOError(11, "held")

    monkeypatch.setattr(records._SharedRegion, "lock", held)
    monkeypatch.setattr(row_reader, "PATIENCE_S", 0.01)
    assert painted_numbers(read(root)[3]["cam"]) == 3


def test_it_all_goes_with_the_dataset(root):
    dataset = read(root)
    checked(dataset.to_dataloader(10))
    dataset[:]
    name = dataset.batch_driver().samples.source.rows.store.records._name
    processes = [
        os.getpid(),
        *(each.process.pid for each in pool.helper_pool.get()._helpers if each.is_alive()),
    ]

    def holders():
        gc.collect()
        return [pid for pid in processes if name in open(f"/proc/{pid}/maps").read()]

    assert len(holders()) > 1
    del dataset
    assert eventually(lambda: not holders())


@pytest.mark.parametrize("columns", [2, 20])
@pytest.mark.parametrize(
    "options", [{}, {"write_statistics": False, "use_dictionary": False}, {"write_page_index": True}]
)
def test_a_split_footer_gives_the_same_rows(tmp_path, columns, options):
    lengths = np.random.default_rng(0).integers(1, 9, 150).tolist()
    table = pa.table({f"a.{n}": [[row, n] for row in range(sum(lengths))] for n in range(columns)})
    with pq.ParquetWriter(path := tmp_path / "rows.parquet", table.schema, **options) as writer:
        for first, length in zip(np.cumsum([0, *lengths]), lengths):
            writer.write_table(table.slice(first, length))
    kept = records.Records(str(path), 1 << 22, 1, "label")
    for counters in (Counters(), Counters()):
        file = ParquetFile(LocalFile(str(path), counters), kept, 0)
        assert file.footer_bytes < pq.read_metadata(path).serialized_size / 20
        assert file.group_lengths() == lengths and file.read(table.column_names).equals(table)
        assert len(file.read(["a.1"], [])) == 0
        for groups in ([0], [149], [3, 77, 148, 149], range(20, 60)):
            assert file.read(["a.1"], groups).equals(pq.ParquetFile(path).read_row_groups(groups, ["a.1"]))


def test_a_footer_whose_statistics_look_like_an_entry_is_left_whole(tmp_path):
    table = pa.table({"a": [b"\x19\x1c\x26\x00\x1c\x15\x0c\x19%d" % n for n in range(footers.MIN_GROUPS)]})
    pq.write_table(table, path := tmp_path / "rows.parquet", row_group_size=1)
    file = ParquetFile(LocalFile(str(path), Counters()), records.Records(str(path), 1 << 22, 1, "label"), 0)
    assert file._split is None and file.read(["a"], [7]).equals(table.slice(7, 1))


def test_a_damaged_row_group_spares_its_neighbours_episodes(tmp_path):
    root = make_dataset(tmp_path, lengths=(16, 16, 16), episodes_per_file=3)
    chunk = pq.read_metadata(root / ROWS).row_group(1).column(0)
    with open(root / ROWS, "r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * 16)
    faults = read(root).batch_driver().samples.source.rows.try_to_load(np.arange(3))
    assert [(fault.episode, fault.kind) for fault in faults] == [(1, "damaged")]


def test_files_past_the_pins_that_are_kept_whole_are_held_to_their_versions(root, monkeypatch):
    monkeypatch.setattr(local, "MAX_PINS", 0)
    monkeypatch.setattr(local, "SAMPLED_FILES", 1)
    dataset = read(root)
    dataset[:]
    assert VIDEO in dataset.meta._storage.folder._packed
    (root / VIDEO).chmod(0o600)
    assert painted_numbers(dataset[3]["cam"]) == 3
    write_video(root / VIDEO, range(500, 533), gop=2)
    for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
        with pytest.raises(OSError, match="changed"):
            reader[3]


def test_helpers_map_a_sources_large_arrays():
    description = SharedPickle(
        {"large": np.arange(1 << 20), "arrow": pa.array(range(50_000)), "small": np.ones(3)}
    )
    assert len(description.pickled.stream) < 2000
    one, other = (description.pickled.load(description.descriptor()) for _ in range(2))
    one["large"][5] = -1
    assert other["large"][5] == 5 and other["arrow"][49_999].as_py() == 49_999 and other["small"].sum() == 3


def test_an_episodes_first_touch_in_a_remote_v2_dataset(data, serve):
    served = serve("http", data / "lerobot/g1_v21")
    dataset = ff.LeRobotDataset(served.url(), array_type="numpy")
    for row in dataset.meta.episodes["dataset_from_index"]:
        served.server.seen.clear()
        dataset[row + 100]
        first = len(served.server.requests_for("/data/")), len(served.server.requests_for("/videos/"))
        served.server.seen.clear()
        dataset[row + 150]
        # These videos have their index at the end. The third request is for the frame.
        assert (first, len(served.server.seen)) == ((1, 3), 1)


def test_a_video_with_its_index_in_front_takes_two_requests_with_its_frame(tmp_path, serve):
    encoding = {"size": (128, 192), "options": {"qp": "1"}, "container_options": {"movflags": "faststart"}}
    served = serve("http", make_dataset(tmp_path / "v2", "v2.1", (60, 60), ("cam", "wrist"), **encoding))
    assert painted_numbers(read(served.url())[100]["wrist"]) == code(1, 40, 1)
    assert [len(served.server.requests_for(part)) for part in ("/data/", "/cam/", "/wrist/")] == [1, 2, 2]


def test_a_remote_pass_beside_a_local_one_has_all_the_threads(painted, serve):
    remote = read(serve("http", painted).url(), decode_parallelism=5)
    assert pool.helpers_wanted(remote.batch_driver().samples, 5) == 5
    with (
        read(painted, decode_parallelism=5).to_dataloader(2) as local_loader,
        remote.to_dataloader(2) as loader,
    ):
        passes = [iter(local_loader), iter(loader)]
        checked(map(next, passes))
        assert [
            len(each._by_thread)
            for each in pool.helper_pool.get()._readers
            if each.is_open and each.threads == 5
        ] == [5, 5]
        assert len(checked(passes[1])) == 24
