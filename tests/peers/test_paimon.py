"""Warehouses that pypaimon wrote, against its own reader."""

import inspect
import os
import pickle
import shutil
import warnings
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pypaimon.multimodal import PaimonLeRobotDataset, VideoFrameDescriptor
from pypaimon.multimodal.lerobot import PaimonLeRobotWriter

import framefeed as ff
from framefeed.formats.lerobot_base import libraries
from support.beside_lerobot import assert_same, assert_same_items, windows
from support.datasets import code, edit_json, make_dataset
from support.loading import checked, run_script
from support.media import paint, painted_numbers, write_video
from support.object_server import Fault
from support.remote import SECRET, isolated, serve  # noqa: F401
from support.tables import (
    EVERY_PROCESS,
    FolderServer,
    connect,
    files_of,
    keys_used,
    to_paimon,
    ways_to_log_in,
)

pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.filterwarnings("error::UserWarning:framefeed"),
]
SET = "default.db/set"


@pytest.fixture(scope="module")
def imported(painted, tmp_path_factory):
    return to_paimon(painted, tmp_path_factory.mktemp("paimon") / "ware house", tag_name="v1").parents[1]


@pytest.fixture
def warehouse(imported, tmp_path):
    return shutil.copytree(imported, tmp_path / "ware house")


@pytest.fixture
def table(warehouse):
    return connect(warehouse).get_table("set")


@pytest.fixture(autouse=True)
def small_groups_and_a_fuller_server(monkeypatch):
    monkeypatch.setattr("support.remote.ObjectServer", FolderServer)
    monkeypatch.setattr(libraries, "GROUP_ROWS", 16)


def read(table, **options):
    return ff.PaimonDataset(table, **{"array_type": "numpy", "return_uint8": True} | options)


def with_holes(table, **options):
    with pytest.warns(UserWarning, match=r"set lacks \d+ rows? that .*set__episodes lists"):
        return read(table, **options)


def indexes(dataset, **options):
    return np.concatenate(checked(dataset.to_dataloader(7, **options))).tolist()


def s3_catalog(served):
    settings = {"endpoint": served.server.url, "accessKeyId": "dummy", "accessKeySecret": SECRET}
    settings |= {"region": "us-east-1", "path-style-access": "true"}
    return {"warehouse": served.base} | {f"fs.s3.{key}": value for key, value in settings.items()}


@pytest.mark.parametrize("name", ["cameras", "columns", "g1", "stills"])
def test_items_are_pypaimons(name, request, tmp_path):
    stills = {"lengths": (9, 5, 7, 6), "images": ("still",)}
    root = make_dataset(tmp_path / name, **stills) if name == "stills" else request.getfixturevalue(name)
    # The files roll, so some videos are stored twice.
    to_paimon(root, tmp_path, options={"blob.target-file-size": "8mb" if name == "g1" else "4kb"})
    table = connect(tmp_path).get_table("set")
    for options in (
        {},
        {"delta_timestamps": windows(root, [0]), "return_uint8": True},
        {"delta_timestamps": windows(root, [2, -3, 0, 0, 11]), "episodes": [3, 1], "return_uint8": True},
    ):
        options |= {"video_backend": "torchcodec"} if name == "g1" else {}
        ours, theirs = ff.PaimonDataset(table, **options), PaimonLeRobotDataset(table, **options)
        assert_same_items(ours, theirs, count=30)
    for attribute in ("repo_id", "fps", "features", "total_frames", "total_tasks", "camera_keys", "shapes"):
        assert_same(getattr(ours.meta, attribute), getattr(theirs.meta, attribute), attribute)
    assert_same(ours.meta.stats, theirs.meta.stats)
    assert dict(ours.absolute_to_relative_idx) == theirs.absolute_to_relative_idx


def test_depth_is_lerobots(depth, tmp_path):
    """pypaimon's own reader takes depth videos for colour, and then refuses their shape."""
    assert_same_items(ff.PaimonDataset(to_paimon(depth, tmp_path)), ff.LeRobotDataset(depth))


def test_subtasks_are_pypaimons(tmp_path):
    root = make_dataset(tmp_path / "set", lengths=(4, 5))
    (path,) = root.glob("data/*/*")
    pq.write_table(pq.read_table(path).append_column("subtask_index", [np.arange(9) % 3]), path)
    frame = pd.DataFrame({"subtask_index": range(3)}, pd.Index(["reach", "grip", "lift"], name="subtask"))
    frame.to_parquet(root / "meta/subtasks.parquet")
    edit_json(
        root / "meta/info.json", lambda info: info["features"].update(subtask_index=info["features"]["index"])
    )
    to_paimon(root, tmp_path)
    table = connect(tmp_path).get_table("set")
    assert_same_items(ff.PaimonDataset(table), PaimonLeRobotDataset(table))
    assert next(iter(read(table).to_dataloader(4)))["subtask"] == ["reach", "grip", "lift", "reach"]


def test_what_pypaimons_recorder_wrote_is_read(tmp_path):
    features = {"cam": {"dtype": "image", "shape": (64, 96, 3), "names": ["height", "width", "channels"]}}
    features["small"] = {"dtype": "uint8", "shape": (2,), "names": None}
    writer = PaimonLeRobotWriter(connect(tmp_path), "set", fps=30, features=features, episodes_per_commit=1)
    for episode, length in enumerate((5, 4)):
        for row in range(length):
            small = np.array([row, 255], np.uint8)
            writer.add_frame({"cam": paint(code(episode, row)), "small": small, "task": f"task {episode}"})
        writer.save_episode()
    writer.finalize()
    table = connect(tmp_path).get_table("set")
    assert indexes(read(table)) == list(range(9))  # pypaimon's own reader needs an index, which this lacks.
    assert (read(table)[5]["task"], read(table)[5]["small"].dtype) == ("task 1", np.uint8)
    table.update("index = 7", {"small": [0, 256]})
    assert read(table)[0]["small"].tolist() == [0, 255]
    with pytest.raises(ValueError, match=r"episode 1: .*column 'small': it holds values that uint8 cannot"):
        read(table)[7]


def test_it_takes_lerobots_options_but_for_those_that_find_a_folder():
    ours, lerobots = (inspect.signature(kind).parameters for kind in (ff.PaimonDataset, ff.LeRobotDataset))
    assert lerobots.keys() - ours.keys() == {
        *("repo_id", "root", "revision", "force_cache_sync", "download_videos", "repo_type", "token"),
        *("video_decoder_cache_size", "subfolder", "modality_keys", "frames_by"),
    }
    assert all(ours[name].default == lerobots[name].default for name in ours.keys() & lerobots.keys())
    assert inspect.signature(PaimonLeRobotDataset).parameters.keys() <= ours.keys()


def test_every_way_to_name_a_local_table_writes_nothing(warehouse, monkeypatch):
    before = files_of(warehouse)
    monkeypatch.chdir(warehouse.parent)
    tables = [connect(each).get_table("set") for each in (f"file://{warehouse}", "ware house")]
    cell = tables[0].scan().select(["cam"]).to_arrow()["cam"][0].as_py()
    place = VideoFrameDescriptor.deserialize(cell)
    assert place.uri.startswith(f"file:{warehouse}")
    assert len(ff.Video(ff.ByteSpan(place.uri, place.offset, place.length))) == 33
    places = [warehouse / SET, f"ware house/{SET}/", f"file:{warehouse / SET}", (warehouse / SET).as_uri()]
    datasets = list(map(read, [*tables, *places]))
    monkeypatch.chdir("/")
    assert [indexes(dataset) for dataset in datasets] == [list(range(50))] * 6
    assert files_of(warehouse) == before


def test_the_usual_options(table, tmp_path):
    options = {"cameras": {"cam": "cam", "hand": "wrist"}, "cache_dir": tmp_path / "kept", "cache": "64MiB"}
    first, second = read(table, **options), read(table, **options)
    assert sorted(indexes(first, shuffle=True)) == indexes(second) == list(range(50))
    assert painted_numbers(second[21]["hand"]) == code(1, 1, camera=1)
    assert first.counters.packets_decoded and not second.counters.packets_decoded
    assert sorted(indexes(read(table), shuffle="blocks")) == list(range(50))
    assert indexes(read(table).select(range(20, 33))) == list(range(20, 33))
    assert read(table, episodes=[1]).compute_stats()["action"]["max"][0] == -20
    assert read(table, augment=ff.Augment(0.9), image_size=(32, 32))[0]["cam"].shape == (3, 32, 32)


@pytest.mark.parametrize("service", ["local", "s3", "s3 by URL"])
def test_helpers_forks_and_pickles(imported, service, serve, monkeypatch):  # noqa: F811
    monkeypatch.delenv("FRAMEFEED_HELPERS")
    served = serve("s3", imported)
    catalog = s3_catalog(served) if service == "s3" else {"warehouse": str(imported)}
    given = f"connect(options={catalog!r}).get_table('set')"
    if service == "s3 by URL":
        given = f"'{served.base}/{SET}', storage_options={served.options!r}"
    script = f"""
from pypaimon.multimodal import connect
from framefeed.formats.lerobot_base import libraries
libraries.GROUP_ROWS = 16
opened = lambda: ff.PaimonDataset({given}, array_type="numpy")"""
    run_script(script + EVERY_PROCESS, "")
    assert bool(served.server.requests_for(".video")) == (service != "local")


def test_s3_is_read_by_ranges(large, serve, tmp_path):  # noqa: F811
    served = serve("s3", to_paimon(large, tmp_path / "warehouse").parents[1])
    dataset = read(connect(**s3_catalog(served)).get_table("set"))
    assert painted_numbers(dataset[15]["cam"]) == code(0, 15)
    served.server.seen.clear()
    assert painted_numbers(dataset[18]["cam"]) == code(0, 18)
    assert sum(each.sent for each in served.server.seen) < next(large.rglob("*.mp4")).stat().st_size / 8


@pytest.mark.parametrize("suffix", [".parquet", ".video"])
@pytest.mark.parametrize("status, kind", [(403, "access_denied"), (404, "changed")])
def test_s3s_faults_are_named_without_secrets(imported, serve, suffix, status, kind):  # noqa: F811
    served = serve("s3", imported)
    dataset = read(f"{served.base}/{SET}", storage_options=served.options)
    served.server.faults.append(Fault(status, np.inf, suffix))
    with pytest.raises(ff.FramefeedError, match=SET) as caught:
        dataset[0]
    assert caught.value.kind == kind and SECRET not in str(caught.value) and not caught.value.__cause__
    served.server.faults.clear()
    assert indexes(dataset) == list(range(50))


def test_each_way_to_log_in_reaches_pypaimon(imported, serve, tmp_path, monkeypatch):  # noqa: F811
    served = serve("s3", imported)
    public = [("", {"endpoint": served.server.url, "anon": True})]
    for key, options in chain(public, ways_to_log_in(served, tmp_path, monkeypatch)):
        assert read(f"{served.base}/{SET}", storage_options=options)[30]["index"] == 30
        assert keys_used(served.server) == {key}
    # A catalog's own keys come before the environment's.
    assert read(connect(**s3_catalog(served)).get_table("set"))[30]["index"] == 30
    assert keys_used(served.server) == {"dummy"}


def test_a_catalog_that_hides_its_credentials_is_read_through_pypaimon(imported, serve, monkeypatch):  # noqa: F811
    table = connect(**s3_catalog(serve("s3", imported))).get_table("set")
    monkeypatch.setattr("framefeed.formats.paimon.storage.catalog_options", lambda _: None)
    monkeypatch.setattr("framefeed.formats.paimon.cameras.open_source", None)
    assert indexes(pickle.loads(pickle.dumps(read(table)))) == list(range(50))


def test_it_keeps_to_its_snapshot_and_a_tag_to_its_own(table, warehouse, tmp_path, monkeypatch):
    early, tagged = read(table), read(table, tag_name="v1")
    table.delete("episode_index = 1")
    table.replace_video("episode_index = 0", str(write_video(tmp_path / "new.mp4", 20)), video_column="wrist")
    assert indexes(read(table, tag_name="v1")) == list(range(50))
    connection = connect(warehouse)
    for name in connection.catalog.list_tables("default"):
        connection.catalog.delete_tag(f"default.{name}", "v1")
    connection.create_lerobot_tag("set", "v1")
    for number in (1, 2):  # As when they expire.
        os.remove(warehouse / SET / f"snapshot/snapshot-{number}")
    assert len(with_holes(table, tag_name="v1")) == 37
    assert painted_numbers(early[3]["wrist"]) == code(0, 3, camera=1)
    monkeypatch.delenv("FRAMEFEED_HELPERS")
    assert indexes(early) == indexes(tagged) == list(range(50))


@pytest.mark.parametrize("suffix", ["parquet", "video"])
def test_files_that_vanish_are_never_skipped_as_damage(warehouse, suffix):
    dataset = read(warehouse / SET)
    for path in (warehouse / SET).glob(f"bucket-0/*.{suffix}"):
        path.unlink()
    with pytest.raises(OSError, match="open it again") as raised:
        indexes(dataset, on_error="skip")
    assert raised.value.kind == "changed"
    with pytest.raises(FileNotFoundError) as raised:
        indexes(read(warehouse / SET))
    assert raised.value.kind == "missing_file"


def test_a_replacement_that_older_files_outrank_takes_effect_and_is_reported(painted, tmp_path):
    to_paimon(painted, tmp_path, options={"blob.target-file-size": "1kb"})
    table = connect(tmp_path).get_table("set")
    assert indexes(read(table)) == list(range(50))
    for episode, first in ((1, 900), (2, 700), (1, 800)):
        new = write_video(tmp_path / f"{first}.mp4", range(first, first + 20))
        table.replace_video(f"episode_index = {episode}", str(new), video_column="wrist")
    with pytest.warns(UserWarning, match=r"\['wrist'\] were replaced, but older files outrank"):
        dataset = pickle.loads(pickle.dumps(read(table)))
    expected = [*(code(0, row, 1) for row in range(20)), *range(800, 813), *range(700, 717)]
    assert [painted_numbers(item["wrist"]) for item in dataset[:]] == expected


def test_descriptors_count_over_the_list_of_episodes(table, tmp_path):
    new = str(write_video(tmp_path / "new.mp4", range(900, 930), gop=10, b_frames=2))
    table.replace_video("index >= 15 AND index < 25", new, video_column="wrist", first_frame=7)
    table.replace_video("index >= 48", new, video_column="wrist", first_frame=29)
    dataset = read(table)
    expected = [code(episode, row, 1) for episode, count in enumerate((20, 13, 17)) for row in range(count)]
    expected[15:25], expected[48:] = range(907, 917), [929]
    assert [painted_numbers(item["wrist"]) for item in dataset.__getitems__(range(49))] == expected
    assert_same(ff.PaimonDataset(table)[22], PaimonLeRobotDataset(table)[22])
    window = read(table, delta_steps={"wrist": [-1, 0, 1]})[15]["wrist"]
    assert painted_numbers(window) == [code(0, 14, 1), 907, 908]
    with pytest.raises(
        ValueError, match=r"episode 2, camera 'wrist': row 16 needs frame 30 of .* has 30 frames"
    ):
        dataset[49]


@pytest.mark.parametrize("episode", [0, 1, 2])
def test_a_deleted_episode_is_left_out(table, episode):
    table.delete(f"episode_index = {episode}")
    dataset = with_holes(table)
    left = [index for index in range(50) if (index >= 20) + (index >= 33) != episode]
    assert indexes(dataset) == left
    assert (len(dataset), dataset.meta.total_frames, dataset.num_episodes) == (len(left), len(left), 2)
    assert dataset.meta.episodes["episode_index"] == sorted({0, 1, 2} - {episode})
    assert dataset.meta.episodes["dataset_to_index"][-1] == len(left)
    assert dataset.meta.stats["action"]["mean"][0] == pytest.approx(-np.mean(left))


@pytest.mark.parametrize("episodes", [None, [1], [0, 2]])
def test_no_window_spans_deleted_rows(table, episodes):
    gone = {0, 5, 6, 19, 25, 27, 40, 49}
    table.delete(f"index IN {tuple(gone)}")
    steps = [-2, -1, 0, 1, 2]
    dataset = with_holes(table, episodes=episodes, delta_steps={"wrist": steps, "action": steps})
    ranges = {0: range(20), 1: range(20, 33), 2: range(33, 50)}
    left = [(e, index) for e in episodes or ranges for index in ranges[e] if index not in gone]
    assert len(dataset) == len(left)
    for (episode, index), item in zip(left, dataset.__getitems__(range(len(left)))):
        first = last = index
        while (episode, first - 1) in left:
            first -= 1
        while (episode, last + 1) in left:
            last += 1
        window = np.clip(index + np.array(steps), first, last)
        assert (item["index"], item["action"][:, 0].tolist()) == (index, (-window).tolist())
        assert painted_numbers(item["wrist"]) == code(episode, window - ranges[episode].start, 1).tolist()
        assert item["action_is_pad"].tolist() == (window != index + np.array(steps)).tolist()
    assert sorted(indexes(dataset, shuffle="blocks")) == [index for _, index in left]


def test_rows_added_again_go_by_their_index_and_strangers_are_left_out(tmp_path):
    to_paimon(make_dataset(tmp_path / "set", videos=()), tmp_path)
    table = connect(tmp_path).get_table("set")
    rows = table.scan().to_arrow()
    table.delete("index >= 10 AND index < 25")
    table.add(rows.slice(10, 15))
    assert [item["index"] for item in read(table).__getitems__(range(50))] == list(range(50))
    table.add(pa.Table.from_pylist([rows.to_pylist()[0] | {"episode_index": 3, "index": 50}], rows.schema))
    with pytest.warns(UserWarning, match="has 1 row that .*set__episodes does not list"):
        assert len(read(table)) == 50
    table.add(rows.slice(7, 1))
    with pytest.raises(ValueError, match="has two rows with index 7"):
        read(table)


def test_a_changed_column_is_read_anew(table):
    assert read(table)[21]["task_index"] == 1
    table.update("episode_index = 1", {"task_index": 0})
    with pytest.warns(UserWarning, match="Its rows get the task 'pick up the cube'"):
        assert read(table)[21]["task_index"] == 0


def test_nothing_is_kept_for_each_row(table):
    dataset = read(table)
    indexes(dataset)
    source = dataset.batch_driver().samples.source
    assert [len(camera._runs.first_rows) for camera in source.cameras.values()] == [3, 3]
    assert len(dataset.meta._storage._rows._row_ids) == 3


def test_what_is_not_such_a_table_is_described(table, warehouse):
    other = connect(warehouse).create_table("words", pa.table({"word": ["a"]}))
    for given, message in [
        (other, r"default\.words is a Paimon table with the columns \['word'\], but not a LeRobot"),
        (warehouse / f"{SET}__tasks", r"Open default\.set, whose tasks it holds"),
        (table.raw_table, "not FileStoreTable"),
    ]:
        with pytest.raises(ff.FramefeedError, match=message):
            read(given)
    with pytest.raises(ff.FramefeedError, match=r"it is a Paimon table.*ff\.PaimonDataset"):
        ff.LeRobotDataset(warehouse / SET)
    with pytest.raises(ValueError, match=r"set has no tag 'v2'\. Its tags are \['v1'\]"):
        read(table, tag_name="v2")
    with pytest.raises(ValueError, match="set: delta_steps names 'nothing'"):
        read(table, delta_steps={"nothing": [0]})
    connect(warehouse).catalog.delete_tag("default.set__stats", "v1")
    with pytest.raises(ValueError, match="set__stats has no tag 'v1'"):
        read(table, tag_name="v1")
    shutil.rmtree(warehouse / f"{SET}__tasks")
    with pytest.raises(FileNotFoundError, match=r"default\.set__tasks"):
        read(table)


def test_a_table_with_no_rows_left_is_refused(table):
    table.delete("index >= 0")
    with pytest.raises(ValueError, match="set has no rows of the episodes in"):
        read(table)


@pytest.mark.parametrize("pattern", ["bucket-0/*.video", "bucket-0/*.parquet", "manifest/*"])
@pytest.mark.parametrize("harm", ["cut", "removed"])
def test_a_harmed_file_is_an_error_that_names_its_table(warehouse, pattern, harm):
    for path in (warehouse / SET).glob(pattern):
        path.write_bytes(path.read_bytes()[:100]) if harm == "cut" else path.unlink()
    with warnings.catch_warnings(action="error"), pytest.raises(ff.FramefeedError, match=SET):
        indexes(read(warehouse / SET))


def test_an_episode_with_deleted_rows_takes_one_entry_of_an_added_column(table):
    table.delete("index IN (5, 25)")
    by_row = [np.arange(length) for length in (19, 12, 17)]
    dataset = with_holes(table).with_columns({"won": [7, 8, 9], "step": by_row})
    assert np.array_equal(dataset.column("won"), dataset.column("episode_index") + 7)
    assert np.array_equal(dataset.column("step"), np.concatenate(by_row))
