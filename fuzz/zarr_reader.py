"""Fuzz the readers of Zarr's metadata, of zip files, of shards, and of Blosc and text chunks.

Any exception but ours is a finding.

    pip install atheris
    PYTHONPATH=src:tests python fuzz/zarr_reader.py -max_total_time=600 -timeout=30

The options are libFuzzer's. An input's first byte says which file of a sound store the rest replaces.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numcodecs
import numpy as np

with atheris.instrument_imports(include=["framefeed.formats.zarr"]):
    import framefeed as ff
    from framefeed.formats.zarr.dataset import ZarrDataset

from support.media import paint
from support.zarr_stores import blosc, write_store

NAMES = (
    "2/data/img/.zarray",
    "2/data/img/0.0.0.0",
    "2/data/action/.zarray",
    "2/data/task/.zarray",
    "2/data/task/0",
    "2/meta/episode_ends/.zarray",
    "3/data/img/zarr.json",
    "3/data/img/c/0/0/0/0",
    "stored.zip",
    "deflated.zip",
)


def write_seeds(folder, corpus):
    pictures = np.stack([paint(number, (4, 6)) for number in range(4)])
    arrays = {
        "img": (pictures.astype("f4"), {"compressors": blosc(2, "zstd", 2, 512)}),
        "action": (np.ones((4, 2)), {"filters": [numcodecs.Delta("<f8")]}),
        "task": (np.array(["a", "b", "", "cd"]), {"dtype": str, "compressors": None}),
    }
    write_store(folder / "2", arrays, [3, 4])
    write_store(folder / "3", {"img": pictures}, [4], 3, 2, 4)
    # Without its checksum, a changed index of a shard is used.
    document = json.loads((file := folder / NAMES[6]).read_text())
    document["codecs"][0]["configuration"]["index_codecs"].pop()
    file.write_text(json.dumps(document))
    (folder / NAMES[7]).write_bytes((folder / NAMES[7]).read_bytes()[:-4])
    write_store(folder / "stored.zip", {"img": pictures}, [4], compressors=None)
    shutil.make_archive(folder / "deflated", "zip", folder / "3")
    sound = {name: (folder / name).read_bytes() for name in NAMES}
    for number, name in enumerate(NAMES):
        (corpus / str(number)).write_bytes(bytes([number]) + sound[name])
    return sound


def read(folder, sound, data):
    name = NAMES[data[0] % len(NAMES) if data else 0]
    (folder / name).write_bytes(data[1:])
    with contextlib.suppress(ff.FramefeedError):
        store = folder / name.partition("/")[0]
        ZarrDataset(store, cameras=["img"], array_type="numpy", decode_parallelism=1)[:4]
    (folder / name).write_bytes(sound[name])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as folder:
        sound = write_seeds(Path(folder), Path(corpus))
        warnings.simplefilter("ignore")
        atheris.Setup([*sys.argv, corpus], lambda data: read(Path(folder), sound, data))
        atheris.Fuzz()
