"""Fuzz the readers of TFRecord files, of Examples, and of an RLDS dataset's two JSON files.

Any exception but ours is a finding.

    pip install atheris
    PYTHONPATH=src:tests python fuzz/rlds_reader.py -max_total_time=600 -timeout=30

The options are libFuzzer's. An input's first byte says which file of a sound dataset the rest replaces.
"""

import contextlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["framefeed.formats.rlds"]):
    import framefeed as ff
    from framefeed.formats.rlds.dataset import RLDSDataset

from support import rlds
from support.media import paint
from support.recordings import image_file

SHARD = "set-train.tfrecord-00000-of-00001"
# Most inputs are a payload, which gets its checksums here. Nothing behind a wrong one would be reached.
NAMES = (*[SHARD] * 4, SHARD, "features.json", "dataset_info.json")
PAYLOADS = 4


def write_seeds(folder, corpus):
    steps, episode, _ = rlds.every_kind()
    steps["camera"], episode["camera"] = rlds.image(2, 2, 3), [image_file(paint(1, (2, 2)))] * 3
    others = {"about/id": rlds.tensor("int32"), "about/name": rlds.TEXT}
    episode |= {"about/id": episode["label"][:1], "about/name": ["a"]}
    rlds.write_rlds(folder, steps, [[episode]], others)
    sound = {name: (folder / name).read_bytes() for name in NAMES}
    for number, name in enumerate(NAMES):
        data = sound[name][12:-4] if number < PAYLOADS else sound[name]
        (corpus / str(number)).write_bytes(bytes([number]) + data)
    return sound


def read(folder, sound, data):
    number = data[0] % len(NAMES) if data else 0
    path = folder / NAMES[number]
    path.write_bytes(rlds.record(data[1:]) if number < PAYLOADS else data[1:])
    with contextlib.suppress(ff.FramefeedError):
        features = {"words": "words", "note": "note"} if number == 1 else None
        RLDSDataset(folder, features=features, task="note", array_type="numpy", decode_parallelism=1)[:4]
    path.write_bytes(sound[path.name])


if __name__ == "__main__":
    os.environ["FRAMEFEED_CACHE_HOME"] = os.devnull  # No index can be stored there.
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as folder:
        sound = write_seeds(Path(folder), Path(corpus))
        warnings.simplefilter("ignore")
        atheris.Setup([*sys.argv, corpus], lambda data: read(Path(folder), sound, data))
        atheris.Fuzz()
