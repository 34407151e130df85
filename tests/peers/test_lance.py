"""lerobot's Lance layout, as its converter writes it, against lerobot's own reader."""

import json
import pickle
import shutil
from datetime import timedelta
from itertools import chain

import lancedb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lerobot.datasets import LeRobotDataset
from lerobot.datasets.language import language_events_arrow_type
from lerobot_lancedb.convert import _storage_type

import framefeed as ff
from framefeed.formats.lance.table import LanceTable
from framefeed.formats.lerobot_base import libraries
from support.beside_lerobot import assert_same, assert_same_items, windows
from support.datasets import code, edit_json, make_dataset
from support.loading import checked, read, run_script
from support.media import painted_numbers
from support.object_server import Fault
from support.remote import SECRET, isolated, serve  # noqa: F401
from support.tables import EVERY_PROCESS, files_of, keys_used, to_lance, ways_to_log_in

pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.filterwarnings("ignore:create_scalar_index", "ignore:optimize"),
]


@pytest.fixture(scope="module")
def converted(painted, tmp_path_factory):
    return to_lance(painted, tmp_path_factory.mktemp("lance") / "set")


@pytest.fixture
def root(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "set")


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(libraries, "GROUP_ROWS", 16)


def indexes(dataset, **options):
    return np.concatenate(checked(dataset.to_dataloader(7, **options))).tolist()


def table(root, name):
    return lancedb.connect(root).open_table(name)


@pytest.mark.parametrize("name", ["cameras", "depth", "columns", "language", "g1"])
def test_items_are_lerobots(name, request, tmp_path):
    root = to_lance(request.getfixturevalue(name), tmp_path / "set")
    for options in (
        {},
        {"delta_timestamps": windows(root, [0]), "return_uint8": True},
        {"delta_timestamps": windows(root, [2, -3, 0, 0, 11]), "episodes": [3, 1], "return_uint8": True},
    ):
        ours, theirs = (kind("test/set", root, **options) for kind in (ff.LeRobotDataset, LeRobotDataset))
        assert_same_items(ours, theirs)
    for attribute in ("storage_format", "features", "total_frames", "camera_keys", "stats"):
        assert_same(getattr(ours.meta, attribute), getattr(theirs.meta, attribute), attribute)


def test_tool_calls_that_were_json_are_parsed(language, tmp_path):
    source = shutil.copytree(language, tmp_path / "source")
    for path in source.glob("data/*/*"):
        rows = pq.read_table(path)
        events = rows["language_events"].to_pylist()
        for event in (event for row in events for event in row):
            event["tool_calls"] = list(map(json.dumps, event["tool_calls"]))
        as_text = pa.array(events, _storage_type(language_events_arrow_type()))
        rows = rows.drop_columns("language_events")
        pq.write_table(
            rows.append_column("language_events", as_text.cast(language_events_arrow_type())), path
        )
    root = to_lance(source, tmp_path / "set")
    ours = ff.LeRobotDataset(root)
    assert ours[2]["language_events"][0]["tool_calls"][0]["function"]["name"] == "say"
    assert_same_items(ours, LeRobotDataset("test/set", root))


def test_numbers_come_as_they_are_stored(columns, tmp_path):
    def misdeclare(info):
        for key, dtype in {"wide": "float32", "action": "float64", "count": "uint8"}.items():
            info["features"][key]["dtype"] = dtype

    root = to_lance(columns, tmp_path / "set")
    edit_json(root / "meta/info.json", misdeclare)
    assert_same_items(ff.LeRobotDataset(root), LeRobotDataset("test/set", root))


def test_images_which_lerobots_reader_refuses_are_read(tmp_path):
    source = make_dataset(tmp_path / "source", lengths=(40, 40), videos=(), images=("cam",))
    assert indexes(read(to_lance(source, tmp_path / "set"))) == list(range(80))


def test_reading_writes_nothing_and_takes_the_usual_options(root, tmp_path):
    before = files_of(root)
    options = {"cameras": {"cam": "cam", "hand": "wrist"}, "cache_dir": tmp_path / "kept", "cache": "64MiB"}
    first, second = read(root, **options), read(root, **options)
    assert sorted(indexes(first, shuffle=True)) == indexes(second) == list(range(50))
    assert painted_numbers(second[21]["hand"]) == code(1, 1, camera=1)
    assert first.counters.packets_decoded and not second.counters.packets_decoded
    assert ff.check(root, decode=True).faults == []
    assert files_of(root) == before


@pytest.mark.parametrize("service", ["local", "s3"])
def test_helpers_forks_and_pickles(converted, service, serve, monkeypatch):  # noqa: F811
    monkeypatch.delenv("FRAMEFEED_HELPERS")
    served = serve("s3", converted)
    place, options = (converted, None) if service == "local" else (served.base, served.options)
    run_script(f"opened = lambda: read(root, storage_options={options!r})" + EVERY_PROCESS, place)


def test_s3_is_read_by_ranges_and_needs_no_meta_folder(large, serve, tmp_path):  # noqa: F811
    served = serve("s3", to_lance(large, tmp_path / "set"))
    shutil.rmtree(served.folder / "meta")
    dataset = read(served.base, storage_options=served.options)
    assert painted_numbers(dataset[25]["cam"]) == code(1, 5)
    before = dataset.counters.bytes_read
    assert painted_numbers(dataset[10]["cam"]) == code(0, 10)
    assert 0 < dataset.counters.bytes_read - before < next(large.rglob("*.mp4")).stat().st_size / 8
    assert set(dataset.meta.stats) == {"action", "observation.state"}


def test_a_batchs_local_reads_of_one_video_share_a_call(large, tmp_path, monkeypatch):
    dataset, calls, real = read(to_lance(large, tmp_path / "set")), [], LanceTable.read_blob
    dataset[0]
    monkeypatch.setattr(LanceTable, "read_blob", lambda *given: calls.append(given[-1]) or real(*given))
    items = dataset.__getitems__([38, 2, 20])
    assert [painted_numbers(item["cam"]) for item in items] == [code(1, 18), code(0, 2), code(1, 0)]
    ranges = [each for call in calls for each in call]
    assert max(map(len, calls)) == 3 and len(set(ranges)) == len(ranges), calls


def test_a_second_run_on_s3_finds_the_videos_bytes_on_disk(converted, serve):  # noqa: F811
    served = serve("s3", converted)
    options = {"storage_options": served.options | {"disk_cache": "64MiB"}}
    assert indexes(read(served.base, **options)) == list(range(50))
    again = read(served.base, **options)
    before = again.counters.bytes_read
    assert indexes(again) == list(range(50)) and again.counters.bytes_read == before


@pytest.mark.parametrize("status, kind", [(403, "access_denied"), (404, "changed"), (500, "unreachable")])
def test_s3s_faults_are_named_without_secrets(converted, serve, status, kind):  # noqa: F811
    served = serve("s3", converted)
    dataset = read(served.base, storage_options=served.options | {"retries": 1})
    served.server.faults.append(Fault(status, np.inf, "videos.lance/data"))
    with pytest.raises(ff.FramefeedError, match=r"videos\.lance") as caught:
        dataset[0]
    assert caught.value.kind == kind and SECRET not in str(caught.value) and not caught.value.__cause__
    served.server.faults.clear()
    assert indexes(dataset) == list(range(50))


def test_each_way_to_log_in_reaches_lancedb(converted, serve, tmp_path, monkeypatch):  # noqa: F811
    served = serve("s3", converted)
    public = [("", {"endpoint": served.server.url, "anon": True})]
    for key, options in chain(public, ways_to_log_in(served, tmp_path, monkeypatch)):
        assert read(served.base, storage_options=options)[30]["index"] == 30
        assert keys_used(served.server) == {key}


def test_a_web_server_is_refused(converted, serve):  # noqa: F811
    with pytest.raises(ValueError, match=r"Lance layout, which cannot be read from a web server"):
        read(serve("http", converted).url())


def test_it_keeps_to_the_versions_that_it_opened(root):
    dataset = read(root)
    packed = pickle.dumps(dataset)
    table(root, "frames").delete("episode_index = 0")
    videos = table(root, "videos")
    videos.delete("video_key = 'cam' AND file_index = 0")
    videos.optimize()
    script = "import pickle; print(sum(checked(pickle.load(open(root, 'rb')).to_dataloader(7)), []))"
    (root.parent / "pickle").write_bytes(packed)
    assert run_script(script, root.parent / "pickle").strip() == str(indexes(dataset)) == str(list(range(50)))

    now = read(root)
    assert now[49]["index"] == 49
    with pytest.raises(ValueError, match=r"episode 0: .*frames\.lance has a row of episode 1"):
        now[0]
    with pytest.raises(
        FileNotFoundError, match=r"episode 1, camera 'cam'.*cam/chunk-000/file-000.*no such video"
    ):
        now[20]


@pytest.mark.parametrize("change", ["cleaned up", "converted again"])
def test_a_version_that_is_gone_is_an_error_and_never_other_frames(root, tmp_path, change, monkeypatch):
    dataset = read(root)
    if change == "cleaned up":
        table(root, "frames").delete("episode_index = 0")
        table(root, "frames").optimize(cleanup_older_than=timedelta(0))
    else:
        shutil.rmtree(root)
        to_lance(make_dataset(tmp_path / "other", lengths=(13, 20, 17), videos=("cam", "wrist")), root)
    monkeypatch.delenv("FRAMEFEED_HELPERS")
    with pytest.raises(OSError, match=r"(?i)open it again"):
        indexes(dataset)


@pytest.mark.parametrize("compact", [False, True])
def test_rows_that_an_update_moved_are_read_in_their_places(root, compact):
    frames = table(root, "frames")
    for index in (40, 5, 21, 20, 49):
        frames.update(f"index = {index}", {"observation_state": [float(index), 0.5, -1.0]})
    if compact:
        frames.optimize()
    dataset = read(root)
    assert indexes(dataset) == list(range(50)) and not ff.check(root).faults
    assert [at for at, item in enumerate(dataset[:]) if item["observation.state"][2] == -1] == [
        5,
        20,
        21,
        40,
        49,
    ]


@pytest.mark.parametrize("name", ["frames", "videos"])
def test_files_that_vanish_are_never_skipped_as_damage(root, name):
    dataset = read(root)
    shutil.rmtree(root / f"{name}.lance/data")
    with pytest.raises(OSError, match=r"(?i)open it again") as raised:
        indexes(dataset, on_error="skip")
    assert raised.value.kind == "changed"


def test_a_dataset_converted_again_gets_none_of_the_old_ones_cached_frames(root, tmp_path):
    options = {"cache_dir": tmp_path / "kept", "cache": "64MiB"}
    indexes(read(root, **options))
    shutil.rmtree(root)
    to_lance(make_dataset(tmp_path / "other", lengths=(13, 20, 17), videos=("cam", "wrist")), root)
    assert indexes(read(root, **options)) == list(range(50))


def test_the_first_converters_left_the_format_unsaid(root):
    edit_json(root / "meta/info.json", lambda info: info.pop("storage_format"))
    assert indexes(read(root)) == list(range(50))


def test_tables_of_the_wrong_kind_are_described(root):
    with pytest.raises(ff.FramefeedError, match=r"it is a Lance table.*folder that holds"):
        read(root / "frames.lance")
    with pytest.raises(ValueError, match="no data or video files: they are in Lance tables"):
        read(root).meta.get_data_file_path(0)
    database = lancedb.connect(root)
    row = {"video_key": "cam", "chunk_index": 0, "file_index": 0, "video_bytes": b"0"}
    database.create_table("videos", [row], mode="overwrite")
    with pytest.raises(ValueError, match=r"videos\.lance: 'video_bytes' is not a blob column"):
        read(root)
    shutil.rmtree(root / "videos.lance")
    with pytest.raises(FileNotFoundError, match=r"videos\.lance.*does not exist"):
        read(root)
    assert read(root, cameras=[])[49]["index"] == 49
    database.create_table("frames", pa.table({"word": ["a"]}), mode="overwrite")
    with pytest.raises(ValueError, match=r"frames\.lance is not lerobot's: it has the columns \['word'\]"):
        read(root)


@pytest.mark.parametrize(
    "pattern", ["frames.lance/data/*", "videos.lance/data/*", "frames.lance/_versions/*fest"]
)
def test_a_file_that_is_cut_short_is_an_error_that_names_its_table(root, pattern):
    for path in filter(lambda path: path.is_file(), root.glob(pattern)):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ff.FramefeedError, match=pattern.partition("/")[0]):
        indexes(read(root))
