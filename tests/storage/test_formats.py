"""A file of another format is refused by name, with a conversion that works."""

import gzip
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import zstandard
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

import framefeed as ff
from framefeed.cli.app import main
from support.recordings import make_recording
from support.remote import SECRET, isolated, serve  # noqa: F401

HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(100)
# A record of 24 bytes: its length, and the masked CRC-32C of that length.
TFRECORD = bytes.fromhex("1800000000000000a37f4b22") + bytes(28)
ZARR_GROUP = b'{"zarr_format": 2}'


def write_bag(folder, storage, mode):
    store = get_typestore(Stores.ROS2_HUMBLE)
    header = store.types["std_msgs/msg/Header"](store.types["builtin_interfaces/msg/Time"](1, 0), "")
    image = store.types["sensor_msgs/msg/Image"](header, 1, 2, "mono8", 0, 2, np.array([7, 9], np.uint8))
    writer = rosbag2.Writer(folder, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
    if mode:
        writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection("/camera", image.__msgtype__, typestore=store)
        writer.write(connection, 5, store.serialize_cdr(image, image.__msgtype__))
    return next(path for path in folder.iterdir() if path.name != "metadata.yaml")


def refusal(path):
    with pytest.raises(ff.FramefeedError) as caught:
        list(ff.Episode(path).frames())
    assert caught.value.file == str(path) and "again" not in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("content", "name", "tool"),
    [
        (HDF5, "HDF5", "ff.HDF5Dataset"),
        (b"MATLAB 7.3".ljust(512) + HDF5, "HDF5", "ff.HDF5Dataset"),
        (TFRECORD, "TFRecord", "ff.RLDSDataset"),
        (gzip.compress(TFRECORD, mtime=0), "TFRecord", "ff.RLDSDataset"),
        (zstandard.compress(b"something else"), "compressed with zstd", "zstd -d"),
        (zstandard.compress(b"something else")[:6], "compressed with zstd", "zstd -d"),
        (TFRECORD[:11] + bytes(29), "does not begin as", ".mcap"),
        (b"\x1f\x8bnot gzip at all", "does not begin as", ".mcap"),
        (b"PK\3\4 with no arrays", "does not begin as", ".mcap"),
    ],
    ids=range(9),
)
def test_a_file_is_known_by_its_bytes_whatever_its_name(tmp_path, content, name, tool):
    (path := tmp_path / "a.mcap").write_bytes(content)
    error = refusal(path)
    assert error.kind == "wrong_format" and name in error.cause and tool in error.remedy


def test_a_zipped_zarr_store(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr("data/0.0", bytes(1 << 20))
        file.writestr(".zgroup", ZARR_GROUP)
    assert "Zarr" in refusal(tmp_path / "a.zip").cause


@pytest.mark.parametrize(
    ("storage", "of_file"),
    [("SQLITE3", "(.db3) form that is compressed with zstd as a whole"), ("MCAP", "MCAP bag that is compr")],
)
def test_ros2_bags_read_after_the_conversion_that_is_advised(tmp_path, storage, of_file):
    path = write_bag(tmp_path / "BAG_FOLDER", storage, "FILE")
    assert of_file in refusal(path).cause
    error = refusal(path.parent)
    assert error.kind == "wrong_format" and "zstd as a whole file" in error.cause
    (command,) = [part.split() for part in error.remedy.split("`") if part.startswith("rosbags-convert ")]
    subprocess.run([sys.executable, "-m", "rosbags.convert", *command[1:]], cwd=tmp_path, check=True)
    (frame,) = ff.Episode(tmp_path / "NEW_FOLDER").frames()
    assert frame.data.tolist() == [[[7, 9]]] * 3


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
def test_messages_that_are_compressed_need_no_conversion(tmp_path, storage):
    path = write_bag(tmp_path / "bag", storage, "MESSAGE")
    for source in (path, path.parent):
        assert [frame.data.tolist() for frame in ff.Episode(source).frames()] == [[[[7, 9]]] * 3]


def test_other_readers_send_a_bag_to_ours(foreign):
    for name, said in BAGS.items():
        for read in (ff.Video, ff.LeRobotDataset):
            with pytest.raises(ff.FramefeedError, match=r"ff\.Episode or ff\.RecordingDataset") as caught:
                read(foreign / name)
            assert said in caught.value.cause and "onvert" not in caught.value.remedy


@pytest.mark.parametrize(
    ("inner", "content", "said"),
    [
        (".zgroup", ZARR_GROUP, "it is a Zarr store"),
        ("zarr.json", b'{"zarr_format": 3}', "it is a Zarr store"),
        ("pusht.zarr/.zgroup", ZARR_GROUP, "it holds pusht.zarr, which is a Zarr store"),
        ("episode_0.hdf5", HDF5, "it holds episode_0.hdf5, which is an HDF5 file"),
        ("task/day/episode_0.h5", HDF5, "HDF5"),
        ("1.0.0/droid-train.tfrecord-00000-of-02048", TFRECORD, "TFRecord"),
        ("dataset_info.json", b'{"fileFormat": "tfrecord"}', "it is TFRecord"),
    ],
    ids=range(7),
)
def test_a_folder_is_known_by_what_it_holds(tmp_path, inner, content, said):
    (tmp_path / inner).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / inner).write_bytes(content)
    assert said in refusal(tmp_path).cause
    with pytest.raises(FileNotFoundError, match=said):
        ff.LeRobotDataset(tmp_path)


def test_a_folder_of_recordings_is_told_apart_from_one_of_nothing_known(tmp_path):
    make_recording(tmp_path / "runs" / "a.mcap", 12)
    assert "Give the path of one file" in refusal(tmp_path).remedy
    shutil.rmtree(tmp_path / "runs")
    (tmp_path / "notes.hdf5").write_text("not really")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert refusal(tmp_path).kind == "not_a_file" and refusal(tmp_path / "absent").kind == "missing_file"


@pytest.mark.parametrize("size", [0, 5])
def test_only_a_file_that_is_cut_short_is_to_be_copied_again(tmp_path, size):
    data = make_recording(path := tmp_path / "a.mcap", 12).read_bytes()
    path.write_bytes(data[:size])
    with pytest.raises(ff.FramefeedError, match="Copy the file again") as caught:
        ff.Episode(path)
    assert (caught.value.kind, caught.value.file) == ("cut_short", str(path))
    path.write_bytes(data * 2)
    assert refusal(path).kind == "damaged"


FOREIGN = {
    "aloha/episode_0.hdf5": "HDF5",
    "pusht.zarr": "Zarr",
    "pusht.zarr.zip": "Zarr",
    "rlds/1.0.0": "TFRecord",
    "rlds/1.0.0/a.tfrecord-00000-of-00001": "TFRecord",
    "by_file": "zstd as a whole file",
    "by_file/by_file.mcap.zstd": "zstd as a whole file",
    "by_file/metadata.yaml": "zstd as a whole file",
}
BAGS = {"ros1/a.bag": "ROS 1 bag", "ros1": "ROS 1 bag", "db3": "(.db3)", "db3/db3.db3": "(.db3)"}
ONLY_BY_LISTING = {"aloha": "HDF5", "rlds": "TFRecord"}
READERS = [
    ff.Video,
    ff.Episode,
    ff.LeRobotDataset,
    lambda source, **options: ff.RecordingDataset(source, 30, **options),
    lambda source, **options: ff.gop_groups([(source, [0])], **options),
]
COMMANDS = [["info"], ["check"], ["show"], ["frames", "--fps=1"], ["bench"]]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    top = tmp_path_factory.mktemp("foreign")
    for name, content in {
        "aloha/episode_0.hdf5": HDF5,
        "pusht.zarr/.zgroup": ZARR_GROUP,
        "rlds/1.0.0/dataset_info.json": b'{"fileFormat": "tfrecord"}',
        "rlds/1.0.0/a.tfrecord-00000-of-00001": TFRECORD,
        "ros1/a.bag": b"#ROSBAG V2.0\n",
    }.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)
    shutil.make_archive(top / "pusht.zarr", "zip", top / "pusht.zarr")
    write_bag(top / "db3", "SQLITE3", None)
    write_bag(top / "by_file", "MCAP", "FILE")
    return top


@pytest.mark.parametrize("service", ["local", "http", "s3", "hf"])
def test_every_way_in_names_the_format(foreign, serve, service, capsys, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    served = None if service == "local" else serve(service, foreign)
    options = served.options if served else {}
    flags = [f"--storage-option={key}={value}" for key, value in options.items()]
    for name, said in (FOREIGN | ({} if service == "http" else ONLY_BY_LISTING)).items():
        source = served.url(name) if served else str(foreign / name)
        for read in READERS:
            with pytest.raises(ff.FramefeedError) as caught:
                read(source, storage_options=options)
            assert caught.value.kind == "wrong_format" and said in caught.value.cause, (name, read)
            assert SECRET not in str(caught.value)
        for command in COMMANDS if said != "HDF5" else ():  # The commands read that.
            status, output = main([*command, source, *flags]), " ".join("".join(capsys.readouterr()).split())
            assert status and said in output and "again" not in output, (name, command, output)


def test_a_hub_id_is_named_by_one_page_of_its_files(foreign, serve):  # noqa: F811
    hub = serve("hf", foreign).hub
    hub.page_size = 1
    with pytest.raises(FileNotFoundError, match=r"aloha/episode_0\.hdf5, which is an HDF5 file"):
        ff.LeRobotDataset(hub.repo)
    assert len(hub.requests_for("/tree/")) == 1


def test_a_relative_path_that_looks_like_a_hub_id(foreign, monkeypatch):
    monkeypatch.chdir(foreign)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("ros1/a.bag", "rlds/1.0.0"):
        with pytest.raises(FileNotFoundError, match=(FOREIGN | BAGS)[name]):
            ff.LeRobotDataset(name)
