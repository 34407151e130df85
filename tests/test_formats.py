"""A file of another format is refused by name, with a conversion that works."""

import gzip
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import zstandard
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

import framefeed as ff
from framefeed.storage.formats import wrong_folder, wrong_path
from framefeed.storage.locations import open_folder
from framefeed.storage.source import Access
from support.recordings import make_recording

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
        (HDF5, "HDF5", "h5py"),
        (b"MATLAB 7.3".ljust(512) + HDF5, "HDF5", "h5py"),
        (TFRECORD, "TFRecord", "tensorflow_datasets"),
        (gzip.compress(TFRECORD, mtime=0), "TFRecord", "tensorflow_datasets"),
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


def test_a_ros1_bag_and_a_zipped_zarr_store(tmp_path):
    with rosbag1.Writer(tmp_path / "a.bag"):
        pass
    assert "ROS 1 bag. Convert it with `mcap convert" in str(refusal(tmp_path / "a.bag"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as file:
        file.writestr("data/0.0", bytes(1 << 20))
        file.writestr(".zgroup", ZARR_GROUP)
    assert "Zarr" in refusal(tmp_path / "a.zip").cause


@pytest.mark.parametrize(
    ("storage", "mode", "of_file", "of_folder"),
    [
        ("SQLITE3", None, "(.db3)", "(.db3)"),
        ("SQLITE3", "FILE", "(.db3) form that is compressed with zstd as a whole", "zstd as a whole file"),
        ("SQLITE3", "MESSAGE", "(.db3)", "each message is compressed with zstd"),
        ("MCAP", "FILE", "MCAP bag that is compressed with zstd as a whole", "zstd as a whole file"),
        ("MCAP", "MESSAGE", "each message is compressed with zstd", "each message is compressed with zstd"),
    ],
)
def test_ros2_bags_read_after_the_conversion_that_is_advised(tmp_path, storage, mode, of_file, of_folder):
    path = write_bag(tmp_path / "BAG_FOLDER", storage, mode)
    assert of_file in refusal(path).cause
    error = refusal(path.parent)
    assert error.kind == "wrong_format" and of_folder in error.cause
    (command,) = [part.split() for part in error.remedy.split("`") if part.startswith("rosbags-convert ")]
    subprocess.run([sys.executable, "-m", "rosbags.convert", *command[1:]], cwd=tmp_path, check=True)
    (frame,) = ff.Episode(next((tmp_path / "NEW_FOLDER").glob("*.mcap"))).frames()
    assert frame.data.tolist() == [[[7, 9]]] * 3


def test_a_dataset_names_messages_that_are_compressed(tmp_path):
    with pytest.raises(ff.FramefeedError, match="each message is compressed with zstd") as caught:
        ff.RecordingDataset(write_bag(tmp_path / "bag", "MCAP", "MESSAGE"), 30, array_type="numpy")
    assert caught.value.kind == "wrong_format"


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
        ("run.bag", b"#ROSBAG V2.0\n", "ROS 1 bag"),
    ],
    ids=range(8),
)
def test_a_folder_is_known_by_what_it_holds(tmp_path, inner, content, said):
    (tmp_path / inner).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / inner).write_bytes(content)
    assert said in refusal(tmp_path).cause
    assert said in wrong_folder(open_folder(tmp_path, Access()), "a dataset").cause


def test_a_folder_of_recordings_is_told_apart_from_one_of_nothing_known(tmp_path):
    make_recording(tmp_path / "runs" / "a.mcap", 12)
    assert "Give the path of the .mcap file" in refusal(tmp_path).remedy
    shutil.rmtree(tmp_path / "runs")
    (tmp_path / "notes.hdf5").write_text("not really")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert wrong_path(tmp_path, "a dataset") is None and wrong_path(tmp_path / "absent", "a dataset") is None


@pytest.mark.parametrize("size", [0, 5])
def test_only_a_file_that_is_cut_short_is_to_be_copied_again(tmp_path, size):
    data = make_recording(path := tmp_path / "a.mcap", 12).read_bytes()
    path.write_bytes(data[:size])
    with pytest.raises(ff.FramefeedError, match="Copy the file again") as caught:
        ff.Episode(path)
    assert (caught.value.kind, caught.value.file) == ("cut_short", str(path))
    path.write_bytes(data * 2)
    assert refusal(path).kind == "damaged"
