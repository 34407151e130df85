"""Reads real tables where only framefeed, one extra and psutil are installed: no torch, and no lerobot.

python tests/peers/plain_tables.py write FOLDER          in the peers' environment
python tests/peers/plain_tables.py paimon|lance FOLDER   in the plain one
"""

import importlib.util
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

from support.datasets import make_dataset
from support.loading import run_script
from support.tables import EVERY_PROCESS, FolderServer, connect, to_lance, to_paimon

PLACES = {"paimon": "warehouse/default.db/set", "lance": "lance"}
FRONTS = {"paimon": "ff.PaimonDataset", "lance": "ff.LeRobotDataset"}


def write(folder):
    source = make_dataset(folder / "source", codec="av1")
    to_lance(source, folder / "bucket/lance")
    to_paimon(source, folder / "bucket/warehouse")
    # An edit that leaves the frames as they were, but spreads them over two files.
    table = connect(folder / "bucket/warehouse").get_table("set")
    table.replace_video("episode_index = 0", str(source / "videos/cam/chunk-000/file-000.mp4"))


def read(kind, folder):
    assert not any(map(importlib.util.find_spec, ("torch", "lerobot")))
    with FolderServer(folder) as server:
        keys = {"endpoint": server.url, "access_key_id": "dummy", "secret_access_key": "dummy"}
        for root, options in ((folder / "bucket", None), ("s3://bucket", keys)):
            script = f"opened = lambda: {FRONTS[kind]}(root, array_type='numpy', storage_options={options!r})"
            run_script(script + EVERY_PROCESS, f"{root}/{PLACES[kind]}")
            print(f"{root}/{PLACES[kind]}: every frame is right")


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2]).absolute()
    write(folder) if kind == "write" else read(kind, folder)
