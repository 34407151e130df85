"""Fuzz the reading of HDF5 files. Any exception but ours is a finding.

    pip install atheris h5py
    PYTHONPATH=src:tests python fuzz/hdf5_reader.py rows -max_total_time=600 -timeout=30
    PYTHONPATH=src:tests python fuzz/hdf5_reader.py file -max_total_time=600 -timeout=30

The other options are libFuzzer's. An input is a whole file. `rows` reads it by the index of a sound one, so
it reaches only framefeed's own readers of chunks and of the heap. `file` has h5py index it, so a crash or a
hang may also be the HDF5 library's own. To go on past those, add -fork=1 -ignore_crashes=1.
"""

import contextlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["framefeed.formats.hdf5", "framefeed.codecs.slabs"]):
    import framefeed as ff
    from framefeed.formats.hdf5 import episodes, index
    from framefeed.formats.hdf5.dataset import HDF5Dataset

from framefeed.storage.locations import open_source
from framefeed.storage.source import Access
from support import hdf5
from support.recordings import image_file


def write_seed(path):
    pictures = hdf5.painted(0, 3, (6, 6))
    files, gzip = list(map(image_file, pictures)), {"compression": "gzip", "shuffle": True}
    arrays = {
        "demo_0/actions": {"data": hdf5.actions(0, 3), "chunks": (2, 4), **gzip},
        "demo_0/rgb": {"data": pictures, "chunks": (2, 4, 6, 3), **gzip},
        "demo_0/depth": pictures[..., 0].astype(">u2"),
        "demo_0/padded": hdf5.padded(files),
        "demo_0/variable": hdf5.variable(files),
        "demo_0/task": ["lift", "lift", "drop"],
        "mask/train": ["demo_0"],
    }
    # The older layout has no checksums, behind which nothing would be reached.
    return hdf5.write_hdf5(path, arrays, {"/": {"env_args": '{"env_kwargs": {"control_freq": 20}}'}})


def by_sound_index(sound, file):
    """The pointers into the heap are data, so they come from the input."""
    camera = index.replace(sound.arrays["demo_0/variable"], image=None, pointers=b"")
    return index.FileIndex(sound.arrays | {"demo_0/variable": index._with_image(file, camera)}, sound.values)


def read(path, data):
    path.write_bytes(data)
    with contextlib.suppress(ff.FramefeedError):
        dataset = HDF5Dataset(
            path, "train" if len(data) % 4 else None, array_type="numpy", decode_parallelism=1
        )
        dataset[:3], dataset[0]


if __name__ == "__main__":
    os.environ["FRAMEFEED_CACHE_HOME"] = os.devnull  # No index can be stored there.
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as folder:
        seed = write_seed(Path(corpus, "seed"))
        if sys.argv[1] == "rows":
            sound = index.file_index(open_source(seed, Access()))
            episodes.file_index = lambda file: by_sound_index(sound, file)
        warnings.simplefilter("ignore")
        # With -fork, libFuzzer runs this command again, and names a corpus of its own.
        has_corpus = any(map(os.path.exists, sys.argv[2:]))
        arguments = [
            f"{sys.executable} {sys.argv[0]} {sys.argv[1]}",
            *sys.argv[2:],
            *[corpus] * (not has_corpus),
        ]
        atheris.Setup(arguments, lambda data: read(Path(folder, "a.h5"), data))
        atheris.Fuzz()
