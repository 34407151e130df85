"""Fuzz the reader of ROS 1 bags, or that of SQLite bags. Any exception but ours is a finding.

    pip install atheris
    PYTHONPATH=src:tests python fuzz/bag_readers.py ros1 -max_total_time=600 -timeout=30
    PYTHONPATH=src:tests python fuzz/bag_readers.py db3 -max_total_time=600 -timeout=30

The options are libFuzzer's. It reads each message's bytes. `mcap_reader.py` covers what is made of them.
"""

import os
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["framefeed.formats.ros"]):
    import framefeed as ff
    from framefeed.formats.ros.bags import find_files
    from framefeed.formats.ros.recording import Recording

from framefeed.formats.ros.messages import MessageError
from framefeed.storage.source import Access
from support.bags import write_db3, write_ros1
from support.recordings import GRIPPER, INSTRUCTION, by_time, on_change

MESSAGES = by_time(
    on_change(GRIPPER, {n: float(n) for n in range(24)}), on_change(INSTRUCTION, {0: "a", 5: "long " * 300})
)


def ros1_seeds(folder):
    for compression in ("none", "lz4", "bz2"):
        data = write_ros1(folder / compression, MESSAGES, compression, 700).read_bytes()
        # Most changes would fall on the header's padding, so the seeds are as a crash leaves them too.
        at = data.index(b"index_pos=") + 10
        crashed = data[:at] + bytes(8) + data[at + 8 : data.index(b"    ") - 4] + bytes(4) + data[4109:]
        (folder / f"{compression}-crashed").write_bytes(crashed)
        (folder / f"{compression}-cut").write_bytes(crashed[:2500])


def db3_seeds(folder):
    small = "DROP TABLE metadata; DROP INDEX timestamp_idx; PRAGMA page_size = 512;"
    write_db3(folder / "plain", MESSAGES, then=f"{small} VACUUM")
    write_db3(folder / "zstd", MESSAGES, "zstd", f"{small} DROP TABLE message_definitions; VACUUM")


def read(path, data):
    path.write_bytes(data)
    with suppress(ff.FramefeedError):
        recording = Recording(find_files(path, Access()))
        for topic in recording.topics:
            for number in range(min(len(recording.messages(topic).times_ns), 30)):
                with suppress(MessageError):
                    recording.message(topic, number)


if __name__ == "__main__":
    os.environ["FRAMEFEED_CACHE_HOME"] = os.devnull  # No index can be stored there.
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as folder:
        {"ros1": ros1_seeds, "db3": db3_seeds}[sys.argv.pop(1)](Path(corpus))
        warnings.simplefilter("ignore")
        atheris.Setup([*sys.argv, corpus], lambda data: read(Path(folder, "input"), data))
        atheris.Fuzz()
