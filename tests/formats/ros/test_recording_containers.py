"""ROS 1 bags and SQLite bags give what an MCAP file of the same messages gives, and what rosbags reads."""

# ruff: noqa: F811

import io
import pickle
import random
import shutil
import sqlite3
import struct
import tracemalloc
import warnings
from contextlib import closing
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
import zstandard
from PIL import Image
from rosbags import rosbag1
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

import framefeed as ff
from framefeed.formats.ros import chunks, container
from framefeed.formats.ros.db3.pages import Database
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access
from support.bags import write_db3, write_ros1
from support.media import paint, painted_numbers
from support.recordings import (
    CAMERA,
    GRIPPER,
    INSTRUCTION,
    JOINTS,
    ROS_TYPES,
    Message,
    bag_description,
    by_time,
    image_file,
    joint_messages,
    numbers,
    on_change,
    painted_packets,
    tick_ns,
    video_messages,
    write_recording,
)
from support.remote import isolated, serve  # noqa: F401
from support.tables import files_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HUMBLE = "DROP TABLE message_definitions; DROP TABLE metadata;"
WRITERS = {
    "a.bag": write_ros1,
    "lz4.bag": partial(write_ros1, compression="lz4"),
    "bz2.bag": partial(write_ros1, compression="bz2"),
    "a.db3": write_db3,
    "zstd.db3": partial(write_db3, compression="zstd"),
    "small_pages.db3": partial(write_db3, then="PRAGMA page_size = 512; VACUUM"),
    "large_pages.db3": partial(write_db3, then="PRAGMA page_size = 65536; VACUUM"),
    "pointer_maps.db3": partial(write_db3, then="PRAGMA page_size = 512; PRAGMA auto_vacuum = 1; VACUUM"),
}


def scene():
    return by_time(
        video_messages(painted_packets()),
        joint_messages(60),
        on_change(GRIPPER, {0: 0.0, 30: 1.0}),
        on_change(INSTRUCTION, {0: "pick up the towel", 30: "fold it"}),
    )


@cache
def raw_images(count=24):
    """Image n is painted n, and takes 18 kB."""
    fields = {"height": 64, "width": 96, "encoding": "rgb8", "step": 288}
    return [
        Message(CAMERA, "sensor_msgs/Image", "cdr", tick_ns(n), fields | {"data": paint(n).tobytes()})
        for n in range(count)
    ]


def items(bag, **options):
    features = {"x": [f"{JOINTS}.position", ff.Latest(f"{GRIPPER}.data")]}
    task = ff.Latest(f"{INSTRUCTION}.data")
    dataset = ff.RecordingDataset(bag, 30, features=features, task=task, array_type="numpy", **options)
    dataset = pickle.loads(pickle.dumps(dataset))
    return [{key: np.asarray(each).tobytes() for key, each in item.items()} for item in dataset[:]]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    found = items(write_recording(tmp_path_factory.mktemp("mcap") / "a.mcap", scene()))
    assert len(found) == 60
    return found


def shown(path, **options):
    return numbers(ff.Episode(path, **options).frames(fps=None))


def refusal(location, **options):
    with pytest.raises(ff.FramefeedError) as caught:
        shown(location, **options)
    return caught.value


def write_splits(folder, names):
    messages = scene()
    edges = [0, *(next(at for at, m in enumerate(messages) if m.time_ns >= tick_ns(n)) for n in (17, 41))]
    for name, (first, stop) in zip(names, pairwise([*edges, len(messages)])):
        write = write_db3 if name.endswith(".db3") else write_recording if "mcap" in name else write_ros1
        write(folder / name, messages[first:stop])
    return folder


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_samples_as_mcap_and_no_write_beside_the_bag(tmp_path, name, expected):
    path = WRITERS[name](tmp_path / "data" / name, scene())
    before = files_of(path.parent)
    assert items(path) == items(path) == items(path, clock="capture") == items(path.parent) == expected
    assert ff.check(path, decode=True).faults == [] and files_of(path.parent) == before


@pytest.mark.parametrize("name", WRITERS)
def test_large_messages_are_exact(tmp_path, name):
    episode = ff.Episode(WRITERS[name](tmp_path / name, by_time(raw_images(), joint_messages(80, fps=100))))
    for frame in episode.frames_at_indices(CAMERA, random.Random(0).sample(range(24), 24)):
        assert np.array_equal(frame.data.transpose(1, 2, 0), paint(frame.index))
        assert frame.log_time_ns == tick_ns(frame.index)


@pytest.mark.parametrize("name", ["a.bag", "a.db3"])
@pytest.mark.parametrize("form", ["jpeg", "rgb8; jpeg compressed bgr8", "bgr8; png compressed bgr8"])
def test_colours_equal_pillows(tmp_path, name, form):
    pixels = np.random.default_rng(0).integers(0, 80, (32, 48, 3), np.uint8) + np.uint8([170, 80, 0])
    data = image_file(pixels, "PNG" if "png" in form else "JPEG")
    message = Message(CAMERA, "sensor_msgs/CompressedImage", "cdr", 5, {"format": form, "data": data})
    (frame,) = ff.Episode(WRITERS[name](tmp_path / name, [message])).frames()
    assert np.array_equal(frame.data.transpose(1, 2, 0), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize(
    "name",
    [
        *(f"ros1/cruise_example-{each}.bag" for each in ("bz2", "lz4", "unsorted-chunks")),
        *("ros1/roboto_tiny.bag", "db3/ait_images", "db3/rosbagsrs_test_bag_sqlite3"),
    ],
)
def test_public_bags_equal_rosbags(data, name):
    episode = ff.Episode(data / name)
    with AnyReader([data / name], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
        assert episode.topics.keys() == reader.topics.keys()
        for topic, info in reader.topics.items():
            theirs, times_ns = list(reader.messages(info.connections)), episode.timestamps(topic)
            order = np.argsort(times_ns, kind="stable").tolist()
            assert times_ns[order].tolist() == [time_ns for _, time_ns, _ in theirs]
            (file,) = episode._recording.files
            ours = [bytes(file._stored_message(topic, number)[2]) for number in order]
            assert ours == [bytes(payload) for _, _, payload in theirs]
            # The pictures of the last bag are placeholders.
            for frame in (
                episode.frames(topic, fps=None) if topic in episode.cameras and "test" not in name else ()
            ):
                image = reader.deserialize(theirs[order.index(frame.index)][2], info.msgtype)
                pixels = image.data.reshape(image.height, image.width, -1).transpose(2, 0, 1)
                assert (frame.data == (pixels[::-1] if image.encoding == "bgr8" else pixels)).all()


def test_a_public_bag_with_compressed_messages_and_no_definitions(data):
    path = data / "db3/rosbag2_message_compression_0.db3"
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as database:
        rows = database.execute("SELECT data FROM messages WHERE topic_id = 1 ORDER BY id").fetchall()
    store, recording = get_typestore(Stores.ROS2_FOXY), ff.Episode(path)._recording
    theirs = [store.deserialize_cdr(zstandard.decompress(row), "std_msgs/msg/String").data for (row,) in rows]
    assert theirs and [recording.message("/topic", n)[1].data for n in range(len(rows))] == theirs


@pytest.mark.parametrize(
    "names",
    [
        ["run_0.bag", "run_1.bag", "run_2.bag"],
        ["a_8.bag", "a_9.bag", "a_10.bag.active"],
        [f"a_2020-01-01-12-00-0{n}_{n}.bag" for n in range(3)],
        ["run_0.db3", "run_1.db3", "run_2.db3"],
        ["run_0.db3", "run_1.mcap", "run_2.db3"],
    ],
    ids=range(5),
)
def test_splits_are_one_recording(tmp_path, names, expected):
    folder = write_splits(tmp_path / "run", names)
    shutil.copy(folder / names[0], folder / "run_0.orig.bag")
    assert items(folder) == expected
    (folder / names[1]).unlink()
    assert f"between {names[0]} and {names[2]}" in refusal(folder).cause


@pytest.mark.parametrize("names", [["run_0", "run_1"], ["2020-01-01-12-00-00_0", "2020-01-01-13-00-00_0"]])
def test_separate_ros1_bags_are_not_taken_for_splits(tmp_path, names):
    for name in names:
        write_ros1(tmp_path / "run" / f"{name}.bag", scene())
    assert "takes a list of them" in refusal(tmp_path / "run").remedy


def test_the_original_of_a_converted_bag_is_passed_over(tmp_path, expected):
    write_recording(tmp_path / "run/a.mcap", scene())
    for name in ("a.bag", "a.db3", "raw/a.bag"):
        WRITERS[name[-5:]](tmp_path / "run" / name, raw_images(2))
    assert items(tmp_path / "run") == expected


@pytest.mark.parametrize("service", ["http", "s3", "hf"])
def test_remote_folders(tmp_path, serve, service, expected):
    folder = write_splits(tmp_path / "top/run.bag", names := [f"run.bag_{n}.db3" for n in range(3)])
    (folder / "metadata.yaml").write_text(bag_description(names))
    write_splits(tmp_path / "top/ros1", [f"a_{n}.bag" for n in range(3)])
    served = serve(service, tmp_path / "top")
    for name in ("run.bag", "ros1")[: 1 if service == "http" else 2]:
        assert items(served.url(name), storage_options=served.options) == expected
        assert (
            len(ff.open_dataset(served.url(name), fps=30, array_type="numpy", storage_options=served.options))
            == 60
        )


@pytest.mark.parametrize("name", ["a.bag", "a.db3"])
def test_remotely_only_the_index_and_the_wanted_messages_are_fetched(tmp_path, serve, name):
    large = [
        m._replace(fields=m.fields | {"height": 640, "data": m.fields["data"] * 10}) for m in raw_images()
    ]
    options = {"chunk_size": 768 << 10} if name == "a.bag" else {}
    size = WRITERS[name](tmp_path / "top" / name, large, **options).stat().st_size
    served = serve("s3", tmp_path / "top")
    for most in (0.03 * size, 16 << 10):  # The second opening has the stored index.
        episode = ff.Episode(served.url(name), storage_options=served.options)
        assert len(episode.timestamps()) == 24 and (opened := episode.counters.bytes_read) <= most
        requests = len(served.server.seen)
        (frame,) = episode.frames_at_indices(CAMERA, [14])
        assert painted_numbers(frame.data[:, :64]) == 14 and len(served.server.seen) <= requests + 3
        assert episode.counters.bytes_read - opened < 1.1 * size / 24


@pytest.mark.parametrize("name", WRITERS)
def test_flipped_bytes_give_frames_with_their_own_times_or_an_error(tmp_path, name):
    """No checksum covers the pixels, or a time in SQLite. But no picture may take the place of another."""
    tiny = {"height": 1, "width": 200, "encoding": "mono8", "step": 200}
    times_ns = {random.Random(n).randbytes(200): tick_ns(n) for n in range(24)}
    messages = [m._replace(fields=tiny | {"data": pixels}) for pixels, m in zip(times_ns, raw_images())]
    data, rng, right = WRITERS[name](tmp_path / name, messages).read_bytes(), random.Random(0), 0
    places = [at for at, byte in enumerate(data) if byte not in b" \0" or data[at - 1] not in b" \0"]
    for trial in range(40):
        spoilt = bytearray(data)
        spoilt[rng.choice(places)] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{trial}{name}").write_bytes(spoilt[: rng.choice([None, rng.choice(places)])])
        with warnings.catch_warnings(action="ignore"):
            try:
                frames = list(ff.Episode(path).frames(CAMERA, fps=None))
            except ff.FramefeedError as error:
                assert str(path) in str(error)
                continue
        wrong = [f for f in frames if times_ns.get(f.data[0].tobytes()) not in (None, f.log_time_ns)]
        assert len(wrong) <= name.endswith(".db3")
        right += len(frames) == 24
    assert 0 < right < 40


# ROS 1


def patched(data, field, value, start=0):
    at = data.index(field + b"=", start) + len(field) + 1
    return data[:at] + value + data[at + len(value) :]


def chunks_of(path):
    """Where each chunk's record and data begin, where it ends, and how many frames lie before it."""
    with rosbag1.Reader(path) as reader:
        (camera,) = (each.id for each in reader.connections if each.topic == CAMERA)
        counts = np.cumsum([0, *(each.connection_counts.get(camera, 0) for each in reader.chunk_infos)])
        return [
            (at, c.datapos, c.datapos + c.datasize, n) for (at, c), n in zip(reader.chunks.items(), counts)
        ]


@pytest.mark.parametrize("compression", ["none", "lz4", "bz2"])
@pytest.mark.parametrize("end", ["after a chunk", "in an open chunk", "in zeros", "in a copy"])
def test_a_ros1_bag_after_a_crash(tmp_path, compression, end):
    path = write_ros1(tmp_path / "a.bag.active", raw_images(), compression, 100_000)
    (start, begin, stop, before), data = chunks_of(path)[2], path.read_bytes()
    data = data if end == "in a copy" else patched(data, b"index_pos", bytes(8))
    if end == "after a chunk":
        data = data[:start]
    elif end == "in a copy":
        data = data[: (begin + 3 * stop) // 4]
    else:  # The recorder fills in both sizes when it closes the chunk.
        data = patched(data, b"size", bytes(4), start)
        data = data[: begin - 4] + bytes(4) + data[begin : (begin + 3 * stop) // 4]
    path.write_bytes(data + bytes(50_000 * (end == "in zeros")))
    for _ in range(2):
        with pytest.warns(UserWarning, match="was cut off .* with no index.*rosbag reindex"):
            frames = list(ff.Episode(path).frames(fps=None))
        assert all(np.array_equal(f.data.transpose(1, 2, 0), paint(n)) for n, f in enumerate(frames))
        saved = {"none": [4], "lz4": [0, 3], "bz2": [0]}[compression] if end != "after a chunk" else [0]
        assert len(frames) - before in saved
    assert [fault.kind for fault in ff.check(path).faults] == ["cut_short"]


def test_nothing_rests_on_a_hole_in_a_ros1_bag(tmp_path):
    path = write_ros1(tmp_path / "a.bag", video_messages(painted_packets(60, "vp9"), "vp9"), chunk_size=600)
    ((start, begin, stop, lost), (resumed, _, _, kept)), data = chunks_of(path)[3:5], path.read_bytes()
    path.write_bytes(
        patched(data[: begin + 60] + bytes(stop - begin - 60) + data[stop:], b"index_pos", bytes(8))
    )
    with pytest.warns(UserWarning) as caught:
        assert shown(path) == [*range(lost), *range(-(-kept // 12) * 12, 60)]
    assert f"1 hole, at bytes {start} to {resumed}" in str(caught[0].message)


@pytest.mark.parametrize("compression", ["none", "lz4"])
def test_a_damaged_ros1_index_is_made_again(tmp_path, compression):
    path = write_ros1(tmp_path / "a.bag", raw_images(), compression, 100_000)
    data, stop = path.read_bytes(), chunks_of(path)[1][2]
    for spoilt in (data[:-9], patched(data, b"chunk_pos", b"\7"), patched(data, b"conn", b"\7", stop)):
        path.write_bytes(spoilt)
        with pytest.warns(UserWarning, match="read from end to end"):
            assert shown(path) == list(range(24))
    for offset in (0, 10**6):  # The second entry's offset would move its neighbours.
        path.write_bytes(data[: stop + 75] + struct.pack("<I", offset) + data[stop + 79 :])
        assert numbers(ff.Episode(path).frames_at_indices(CAMERA, range(24))) == list(range(24))
    path.write_bytes(data[: stop + 67] + b"\1" + data[stop + 68 :])
    assert "index disagrees" in refusal(path).cause


def test_an_offset_may_lead_to_the_connection_before_a_message(tmp_path):
    path = write_ros1(tmp_path / "a.bag", raw_images(3), chunk_size=100_000)
    data, stop = path.read_bytes(), chunks_of(path)[0][2]
    path.write_bytes(data[: stop + 63] + bytes(4) + data[stop + 67 :])
    assert data[stop + 63 : stop + 67] != bytes(4) and shown(path) == [0, 1, 2]


@pytest.mark.parametrize("compression", ["lz4", "bz2"])
def test_a_damaged_ros1_chunk_shifts_no_number(tmp_path, compression):
    path = write_ros1(tmp_path / "a.bag", raw_images(), compression, 100_000)
    (_, begin, stop, first), data = chunks_of(path)[1], path.read_bytes()
    path.write_bytes(data[: begin + 30] + bytes(stop - begin - 30) + data[stop:])
    assert numbers(ff.Episode(path).frames_at_indices(CAMERA, [0, 23])) == [0, 23]
    assert f"frame {first} cannot be decoded: the chunk at byte" in refusal(path).cause


def test_a_publisher_that_starts_again_and_times_out_of_order(tmp_path):
    order = [*range(8), 9, 8, *range(10, 24)]
    messages = [raw_images()[n]._replace(publisher=n > 15) for n in order]
    episode = ff.Episode(write_ros1(tmp_path / "a.bag", messages, chunk_size=100_000))
    assert numbers(episode.frames_at_indices(CAMERA, range(24))) == order
    assert numbers(episode.frames(fps=30)) == list(range(24))


def test_ros1_bags_that_are_refused(tmp_path):
    data = write_ros1(path := tmp_path / "a.bag", raw_images(3), "lz4").read_bytes()
    field = b"encryptor=rosbag/AesCbcEncryptor"
    length = struct.pack("<II", data[13] + 4 + len(field), len(field))
    tracemalloc.start()
    try:
        for spoilt, kind, said in [
            (data[:13] + length + field + data[17:], "unsupported", "rosbag decrypt"),
            (data * 2, "damaged", "another bag follows"),
            (data[:40], "damaged", "cut off or damaged"),
            (data[:7], "cut_short", "Copy the file again"),
            (patched(data, b"size", b"\xff" * 4), "too_large", "past the limit"),
            (patched(data, b"size", b"\0\0\0\x10"), "damaged", "bytes that it declares"),
            (patched(data, b"compression", b"xz4"), "too_large", "neither lz4 nor bz2"),
        ]:
            path.write_bytes(spoilt)
            error = refusal(path)
            assert (error.kind, error.file) == (kind, str(path)) and said in str(error)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


# SQLite


@pytest.mark.parametrize("page_size", [512, 4096])
def test_rows_of_every_size_equal_sqlites_after_deletions(tmp_path, page_size):
    """Freed pages are used again, which scatters the chains of later rows."""
    rng = random.Random(page_size)
    with closing(sqlite3.connect(path := tmp_path / "a")) as database:
        database.executescript(f"PRAGMA page_size = {page_size}; CREATE TABLE t (number, data)")
        for sizes in (range(page_size - 60, page_size + 10), range(0, 9 * page_size, page_size // 7)) * 2:
            rows = [
                (rng.getrandbits(rng.randrange(64)) * rng.choice([1, -1]), rng.randbytes(n)) for n in sizes
            ]
            database.executemany("INSERT INTO t VALUES (?, ?)", rows)
            database.execute("DELETE FROM t WHERE rowid % 3 = 0")
            database.commit()
        theirs = [(row[0], list(row[1:])) for row in database.execute("SELECT rowid, * FROM t")]
    ours = Database(open_source(path, Access()))
    assert list(ours.rows(ours.tables()["t"].root_page, 2)) == theirs


def test_the_oldest_layout_and_a_deleted_topic(tmp_path):
    old = "".join(f"ALTER TABLE topics DROP {c};" for c in ("offered_qos_profiles", "type_description_hash"))
    sql = f"{HUMBLE} DROP TABLE schema; {old} DELETE FROM topics WHERE name = '{JOINTS}'"
    path = write_db3(tmp_path / "a.db3", by_time(raw_images(), joint_messages(24)), then=sql)
    assert ff.Episode(path).topics == {CAMERA: "sensor_msgs/msg/Image"} and shown(path) == list(range(24))


def test_topics_keep_their_ids_in_tables_that_were_filtered_with_sql(tmp_path):
    """CREATE TABLE AS makes `id` a plain column, and numbers the rows anew."""
    cameras = {"/a": 0, "/b": 8, "/c": 16}
    images = [m._replace(topic=t) for t, first in cameras.items() for m in raw_images()[first:][:8]]
    sql = "".join(
        f"CREATE TABLE t AS SELECT * FROM {name} WHERE {key} > 1; DROP TABLE {name};"
        f"ALTER TABLE t RENAME TO {name};"
        for name, key in [("topics", "id"), ("messages", "topic_id")]
    )
    episode = ff.Episode(write_db3(tmp_path / "a.db3", images, then=sql))
    found = {topic: numbers(episode.frames(topic, fps=None)) for topic in episode.cameras}
    assert found == {"/b": list(range(8, 16)), "/c": list(range(16, 24))}
    twice = write_db3(tmp_path / "b.db3", images, then=f"{sql} UPDATE topics SET id = 2")
    assert "two different topics share id 2" in refusal(twice).cause


def test_custom_types_are_read_by_the_users_definitions(tmp_path, monkeypatch, expected):
    rename = f"UPDATE topics SET type = 'lab/msg/Grip' WHERE name = '{GRIPPER}'"
    path = write_db3(tmp_path / "a.db3", scene(), then=HUMBLE + rename)
    monkeypatch.setenv("AMENT_PREFIX_PATH", f"{tmp_path}/absent:{tmp_path}/install")
    assert "AMENT_PREFIX_PATH has share/foxglove_msgs/msg/CompressedVideo.msg" in str(refusal(path))

    def install(name, text):
        (file := tmp_path / f"install/share/{name}.msg").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def grips():
        dataset = ff.RecordingDataset(path, 30, features={"x": ff.Latest(GRIPPER)}, array_type="numpy")
        monkeypatch.setenv("AMENT_PREFIX_PATH", "")  # A copy, as in a helper, needs no definitions.
        item = pickle.loads(pickle.dumps(dataset))[59]
        monkeypatch.setenv("AMENT_PREFIX_PATH", f"{tmp_path}/install")
        return painted_numbers(item[CAMERA]), item["x"].tolist()

    video = ROS_TYPES["foxglove_msgs/CompressedVideo"].format(time="builtin_interfaces/Time")
    install("foxglove_msgs/msg/CompressedVideo", video)
    install("lab/msg/Grip", "# How far it is open.\nWidth width")
    with pytest.raises(ff.FramefeedError, match=r"share/lab/msg/Width\.msg"):
        grips()
    install("lab/msg/Width", "float32[2] halves")
    assert grips() == (59, [0, 1.875])
    install("lab/msg/Width", "float64 metres")  # The stored alignment must not outlast its definitions.
    assert grips() == (59, [1])


@pytest.mark.parametrize("service", ["local", "s3", "http"])
def test_messages_in_a_write_ahead_log_are_not_passed_over(tmp_path, serve, service):
    path = write_db3(tmp_path / "live/run_0.db3", raw_images(3), then="PRAGMA journal_mode = WAL")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(
            "INSERT INTO messages SELECT NULL, topic_id, timestamp + 1e9, data FROM messages"
        )
        crashed = shutil.copytree(path.parent, tmp_path / "top/run") / path.name
    (crashed.parent / "metadata.yaml").write_text(bag_description([path.name]))
    served = None if service == "local" else serve(service, tmp_path / "top")
    (link := tmp_path / "link.db3").symlink_to(crashed)
    for source in map(served.url, ("run", "run/run_0.db3")) if served else (crashed.parent, crashed, link):
        error = refusal(source, storage_options=served and served.options)
        assert error.kind == "cut_short" and "run_0.db3-wal" in error.cause
    with closing(sqlite3.connect(crashed)) as database:
        database.execute(error.remedy.split("'")[1])
    crashed.with_name("run_0.db3-wal").touch()
    before = files_of(crashed.parent)
    assert shown(crashed) == [0, 1, 2] * 2 and files_of(crashed.parent) == before


def test_a_half_changed_file_is_refused(tmp_path):
    path = write_db3(tmp_path / "live/run_0.db3", raw_images(12))
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA cache_size = 1")  # So changed pages reach the file before the commit.
        database.execute("UPDATE messages SET data = zeroblob(length(data))")
        crashed = shutil.copytree(path.parent, tmp_path / "run") / path.name
    for source in (crashed.parent, crashed):
        error = refusal(source)
        assert "run_0.db3-journal" in error.cause
    with closing(sqlite3.connect(crashed)) as database:
        database.execute(error.remedy.split("'")[1])
    assert shown(crashed) == list(range(12))


def test_sqlite_files_that_are_refused(tmp_path, monkeypatch):
    data = write_db3(path := tmp_path / "a.db3", raw_images()).read_bytes()
    root = (Database(open_source(path, Access())).tables()["messages"].root_page - 1) * 4096
    overflow = data.index(paint(3).tobytes()[9000:9100], 3 * 18_000 + root) // 4096 * 4096
    for spoilt, kind, said in [
        (data[:-5000], "cut_short", f"cut off at byte {len(data) - 5000} of {len(data)}"),
        (data[:17] + b"\1" + data[18:], "damaged", "header is cut off or damaged"),
        (data.replace(b"topic_id", b"topic_no"), "wrong_format", "no table messages"),
        (data[:root] + bytes(4096) + data[root + 4096 :], "damaged", ".recover"),
        (data[: root + 8] + (root // 4096 + 1).to_bytes(4) + data[root + 12 :], "damaged", "one page twice"),
        (data[:overflow] + bytes(4096) + data[overflow + 4096 :], "damaged", "refers to page 0"),
    ]:
        path.write_bytes(spoilt)
        error = refusal(path)
        assert (error.kind, error.file) == (kind, str(path)) and said in str(error)
    monkeypatch.setattr(chunks, "MAX_CHUNK_BYTES", 10_000)
    assert "past the limit" in refusal(write_db3(tmp_path / "b.db3", raw_images(1), "zstd")).cause


# Any container


@pytest.mark.parametrize("service", ["local", "http"])
@pytest.mark.parametrize("name", ["a.mcap", "a.bag"])
def test_a_batch_reads_a_chunk_once_for_all_its_cameras(tmp_path, monkeypatch, serve, service, name):
    write = write_ros1 if name == "a.bag" else write_recording
    cameras = {"/a": 0, "/b": 7, "/c": 14}
    images = [
        [m._replace(topic=topic, time_ns=tick_ns(n)) for n, m in enumerate(raw_images()[first:][:10])]
        for topic, first in cameras.items()
    ]
    path = write(tmp_path / "top" / name, by_time(*images), compression="lz4", chunk_size=50_000)
    served = serve(service, path.parent) if service == "http" else None
    source, options = (served.url(name), served.options) if served else (path, None)
    dataset = ff.RecordingDataset(source, 30, array_type="numpy", storage_options=options)
    monkeypatch.setattr(container, "CACHED_CHUNK_BYTES", 100_000)  # Two chunks of the ten.
    monkeypatch.setattr(container, "_chunks", container.ProcessLocal(container._chunks._factory))
    loads, load = [], container.Container._load
    monkeypatch.setattr(container.Container, "_load", lambda self, n: loads.append(n) or load(self, n))
    for n, item in enumerate(dataset.__getitems__(range(10))):
        assert {topic: painted_numbers(item[topic]) - n for topic in cameras} == cameras
    assert sorted(loads) == list(range(10))
