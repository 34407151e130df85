"""Unlike painted datasets, and a check of a mixture's samples against their paint."""

import json

import numpy as np
import pytest

import framefeed as ff
from support.datasets import code, edit_column, edit_json, make_dataset
from support.loading import read
from support.media import painted_numbers

SIZE = (64, 96)
RENAME = [None, {"top": "cam"}]
# By dataset_index, the number that each camera has in its paint.
PAINT = [{"cam": 0, "wrist": 1}, {"cam": 2}]
WIDTHS = [3, 5]


def make_other(root, **options):
    """30 rows at 10 fps, with the camera "top" and actions of five numbers. "left" and "right" are spare."""
    make_dataset(root, "v3.0", (11, 19), ("left", "right", "top"), fps=10, **options)
    for path in root.glob("data/*/*"):
        edit_column(path, "action", lambda rows: [[1000 - row[0] + n for n in range(5)] for row in rows])
    edit_json(root / "meta/info.json", lambda info: info["features"]["action"].update(shape=[5]))
    stats = {
        "action": {"mean": [8.0] * 5, "std": [3.0] * 5},
        "observation.state": {"mean": [4.0] * 3, "std": [1.0] * 3},
    }
    (root / "meta/stats.json").write_text(json.dumps(stats))
    return root


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    return make_other(tmp_path_factory.mktemp("other"))


def mixed(first, second, *arguments, sources=({}, {}), kind=ff.Mixture, **options):
    datasets = [read(first, **sources[0]), read(second, cameras=["top"], **sources[1])]
    return kind(datasets, *arguments, **{"rename": RENAME} | options)


def action_of(source, index):
    return [1000 + index + n for n in range(5)] if source else [-index, -index - 0.25, -index - 0.5, 0, 0]


def checked_item(item):
    """Its source and index, after checking all that it has."""
    source, index = int(item["dataset_index"]), int(item["index"])
    for key in ("cam", "wrist"):
        picture = np.asarray(item[key])
        assert bool(item[f"{key}_is_present"]) == (key in PAINT[source])
        if key in PAINT[source]:
            expected = code(int(item["episode_index"]), int(item["frame_index"]), PAINT[source][key])
            assert painted_numbers(picture) == expected
        else:
            assert picture.shape == tuple(item["cam"].shape) and not picture.any()
    assert item["action"].tolist() == action_of(source, index)
    assert item["action_mask"].tolist() == [n < WIDTHS[source] for n in range(5)]
    assert item["task"] == ["pick up the cube", "put it down"][int(item["episode_index"]) % 2]
    return source, index


def items_of(batch):
    return [{key: values[n] for key, values in batch.items()} for n in range(len(batch["dataset_index"]))]


def checked_pass(batches):
    return [checked_item(item) for batch in batches for item in items_of(batch)]
