"""ROS 1 bags and rosbag2's SQLite files, which rosbags writes from the messages of `support.recordings`."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from rosbags import rosbag1, rosbag2

from support.recordings import _ros_type, _serialised


def _write(writer, messages, encoding, options):
    """`options(message)` gives the arguments for its connection that only one version of ROS has."""
    connections = {}
    with writer:
        for message in messages:
            name = message.type_name.replace("foxglove.", "foxglove_msgs/")
            message = message._replace(type_name=name, encoding=encoding)
            if (key := (message.topic, message.publisher)) not in connections:
                _, name, text = _ros_type(name, encoding)
                connections[key] = writer.add_connection(
                    message.topic, name, msgdef=text.decode(), **options(message)
                )
            writer.write(connections[key], message.time_ns, _serialised(message))


def write_ros1(path, messages, compression="none", chunk_size=4096):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = rosbag1.Writer(path)
    writer.chunk_threshold = chunk_size
    if compression != "none":
        writer.set_compression(writer.CompressionFormat[compression.upper()])
    _write(writer, messages, "ros1", lambda each: {"md5sum": "0" * 32, "callerid": f"/node{each.publisher}"})
    return path


def write_db3(path, messages, compression="none", then=""):
    """`compression` is "none", or "zstd" for each message. `then` is SQL that is run on the result."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        writer = rosbag2.Writer(Path(folder, "bag"), version=8)
        if compression != "none":
            writer.set_compression(rosbag2.CompressionMode.MESSAGE, rosbag2.CompressionFormat.ZSTD)
        _write(writer, messages, "cdr", lambda _: {"rihs01": "RIHS01_" + "0" * 64})
        Path(folder, "bag/bag.db3").rename(path)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(then)
    return path
