"""Every public name of lerobot's classes is ours too and agrees, or the manual says that it is left out."""

import inspect
import re
from pathlib import Path

import pytest
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata

import framefeed as ff
from support.beside_lerobot import META, WRITTEN, assert_same, both, windows

MANUAL = Path(__file__).parents[2] / "docs/reference/lerobot.md"


def left_out(owner):
    section = MANUAL.read_text().partition("## Left out on purpose")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("|")]
    return {name for of, names in rows if of.strip(" `") == owner for name in re.findall(r"`(\w+)`", names)}


def public(thing):
    special = ("__add__", "__contains__", "__getitem__", "__getitems__", "__len__")
    return {name for name in dir(thing) if not name.startswith("_") or name in special}


@pytest.mark.parametrize("owner", ["dataset", "meta", "meta.info"])
def test_the_manual_lists_exactly_the_names_that_we_lack(cameras, owner):
    ours, theirs = both(cameras)
    for name in owner.removeprefix("dataset").split(".") * (owner != "dataset"):
        ours, theirs = getattr(ours, name), getattr(theirs, name)
    assert public(theirs) - public(ours) == left_out(owner)


def test_arguments_have_lerobots_names_order_and_defaults():
    for ours, theirs in [
        (ff.LeRobotDataset, LeRobotDataset),
        (ff.LeRobotDatasetMetadata, LeRobotDatasetMetadata),
    ]:
        have, want = (
            [(each.name, each.kind, each.default) for each in inspect.signature(kind).parameters.values()]
            for kind in (ours, theirs)
        )
        want = [each for each in want if each[0] not in left_out("LeRobotDataset(...)")]
        assert have[: len(want)] == want


@pytest.fixture(params=WRITTEN)
def root(request):
    return request.getfixturevalue(request.param)


def test_metadata_by_itself(root):
    ours, theirs = (
        kind("test/set", root.parent, subfolder=root.name)
        for kind in (ff.LeRobotDatasetMetadata, LeRobotDatasetMetadata)
    )
    for name in (
        *META,
        "repo_type",
        "subfolder",
        "url_root",
        "data_files_size_in_mb",
        "video_files_size_in_mb",
    ):
        assert_same(getattr(ours, name), getattr(theirs, name), name)
    calls = [("get_chunk_settings",), ("rescale_depth_stats", "mm")]
    calls += [("filter_episodes", lambda row: row["length"] > 8, each) for each in (None, [3, 2, 0], [])]
    for episode in range(-1, 4):
        calls += [
            ("get_data_file_path", episode),
            *(("get_video_file_path", episode, k) for k in ours.video_keys),
        ]
    for name, *arguments in calls:
        assert_same(getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments), name)
    assert_same(ours.stats, theirs.stats)
    assert_same(ours.info.to_dict(), theirs.info.to_dict())


def test_tasks(cameras):
    ours, theirs = (dataset.meta.tasks for dataset in both(cameras))
    assert ours.to_pandas().equals(theirs) and ours.to_pandas().index.name == theirs.index.name
    for use in (
        list,
        len,
        lambda tasks: [each in tasks for each in ("task_index", "stack", 0)],
        lambda tasks: (tasks.index.tolist(), tasks["task_index"].tolist(), list(tasks.columns)),
        lambda tasks: (tasks.iloc[1].name, tasks.loc["unstack"].task_index, tasks.to_dict()),
        lambda tasks: [(task, row["task_index"]) for task, row in tasks.iterrows()],
    ):
        assert use(ours) == use(theirs)


def test_raw_rows(root):
    options = {
        "episodes": [3, 1],
        "delta_timestamps": windows(root, [-1, 0]),
        "image_transforms": lambda x: 1 - x,
    }
    ours, theirs = both(root, **options)
    for index in (0, 2, 9, -1, slice(7, 11)):
        assert_same(ours.get_raw_item(index), theirs.get_raw_item(index), str(index))
    for names in ("action", ["index", "observation.state", *ours.meta.image_keys]):
        mine, other = ours.select_columns(names), theirs.select_columns(names)
        assert (len(mine), mine.num_rows, mine.column_names) == (
            len(other),
            other.num_rows,
            other.column_names,
        )
        for key in (3, slice(None, None, 4), [5, 1]):
            assert_same(mine[key], other[key])
        assert_same(list(mine), list(other))
        assert_same(mine[mine.column_names[0]], list(other[mine.column_names[0]]))


def test_adding_datasets(cameras):
    (a, their_a), (b, their_b) = both(cameras, episodes=[2]), both(cameras, image_transforms=lambda x: 1 - x)
    ours, theirs = a + b + a, their_a + their_b + their_a
    assert isinstance(ours, ff.Mixture) and len(ours) == len(theirs)
    for index in (0, 11, 12, 53, 54, -1):
        item, expected = ours[index], theirs[index]
        assert_same({key: item[key] for key in expected}, expected, str(index))
    assert (a + b).cumulative_sizes == (their_a + their_b).cumulative_sizes and (a + b).datasets[1] is b
    assert_same((a + their_b)[20], theirs[20])
