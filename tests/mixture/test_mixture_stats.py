"""A mixture's `meta`, and its statistics against those of its samples."""

# ruff: noqa: F811

import shutil

import numpy as np
import pytest

import framefeed as ff
from framefeed.errors import BadValueError
from framefeed.samples.stats import QUANTILES
from support.datasets import edit_json
from support.loading import read
from support.mixtures import mixed, other  # noqa: F401


def test_meta_describes_the_items(painted, other):
    mixture = mixed(painted, other, [1, 2], image_size={"cam": (32, 40)})
    meta, item = mixture.meta, mixture[79]
    assert (meta.fps, meta.total_frames, meta.total_episodes) == (10, 80, 5)
    assert (meta.camera_keys, meta.video_keys, meta.depth_keys) == (["cam", "wrist"], ["cam", "wrist"], [])
    assert meta.shapes == {key: item[key].shape or (1,) for key in meta.features}
    assert meta.features["action"] == {"dtype": "float32", "shape": (5,), "names": None}
    assert {key for key in item if key not in meta.features} == {
        *("task", "cam_is_present", "wrist_is_present", "action_mask", "observation.state_mask")
    }


def test_stored_statistics_are_merged_by_weight_over_real_values(painted, other):
    meta = mixed(painted, other, [3, 1]).meta
    assert meta.stats["action"]["mean"].tolist() == [2, 2, 2, 8, 8]
    np.testing.assert_allclose(meta.stats["action"]["std"], [(0.75 * 5 + 0.25 * 45) ** 0.5] * 3 + [3, 3])
    assert meta.stats["observation.state"]["mean"].tolist() == [1, 1, 1]
    first, second = meta.stats_by_source
    assert (first["action"]["mean"].tolist(), first["action"]["std"].tolist()) == ([0] * 5, [1] * 5)
    assert (second["action"]["mean"].tolist(), second["action"]["std"].tolist()) == ([8] * 5, [3] * 5)


def test_every_kind_of_statistic(painted, other):
    first, second = read(painted), read(other, cameras=["top"])
    for dataset, camera, level in ((first, "cam", 0.2), (second, "top", 0.6)):
        dataset.meta.stats = dataset.compute_stats() | {camera: {"mean": np.full((3, 1, 1), level)}}
    first.meta.stats["wrist"] = {"mean": np.full((3, 1, 1), 0.1), "std": np.full((3, 1, 1), 0.3)}
    del second.meta.stats["action"]["q10"]
    meta = ff.Mixture([first, second], [1, 1], {"top": "cam"}).meta
    action, (own, others) = meta.stats["action"], meta.stats_by_source
    assert action["min"].tolist() == [-49, -49.25, -49.5, 1003, 1004] and action["max"][0] == 1029
    assert (action["q01"][0], action["q99"][0]) == (own["action"]["q01"][0], others["action"]["q99"][0])
    assert action["count"].tolist() == [80] and "q10" not in action
    np.testing.assert_allclose(meta.stats["cam"]["mean"], np.full((3, 1, 1), 0.4))
    padding = {name: values[4] for name, values in own["action"].items() if name != "count"}
    assert padding == {
        "min": -1,
        "q01": -1,
        "q10": -1,
        "mean": 0,
        "q50": 0,
        "std": 1,
        "q90": 1,
        "q99": 1,
        "max": 1,
    }
    assert {name: values.ravel().tolist() for name, values in others["wrist"].items()} == {
        "mean": [0] * 3,
        "std": [1] * 3,
    }
    unheard = ff.Mixture([first, second], [1, 0], {"top": "cam"}).meta
    assert unheard.stats["action"]["max"].tolist() == [0, -0.25, -0.5, 1, 1]
    assert unheard.stats_by_source[1]["action"]["max"][0] == 1029


def assert_describes_its_epoch(stats, mixture):
    (batch,) = mixture.to_dataloader(len(mixture))
    values = np.ma.array(batch["action"].astype(np.float64), mask=~batch["action_mask"])
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(stats["action"][name], getattr(values, name)(0), err_msg=name)
    return values


@pytest.mark.filterwarnings("ignore:.*first epoch's draw")
def test_computed_statistics_are_those_of_an_epoch(painted, other, in_process):
    first, second = read(painted, cameras=[]), read(other, cameras=[])
    inner = ff.Mixture([first.select(range(10, 30)), second], [2, 3], samples=100)
    nested = ff.Mixture([inner, first], [2, 1], samples=150)
    for mixture in (
        inner,
        nested,
        nested.select([0, 5, 70, 140]),
        ff.Mixture([inner.select([1, 2, 99]), first]),
    ):
        stats = mixture.compute_stats()
        values = assert_describes_its_epoch(stats, mixture).filled(np.nan)
        for name, share in QUANTILES.items():
            np.testing.assert_allclose(stats["action"][name], np.nanquantile(values, share, 0), err_msg=name)
    few = ff.Mixture([first, second], [1, 1], samples=2).compute_stats()["action"]
    assert few["q01"][0] < -47 and few["q99"][0] > 1028 and few["count"].tolist() == [80]
    for each in (first, second):
        each.meta.stats = each.compute_stats()
    nested = ff.Mixture([ff.Mixture([first, second], [5, 6], samples=110), second], [11, 3], samples=140)
    assert_describes_its_epoch(nested.meta.stats, nested)
    assert_describes_its_epoch(nested.meta.stats_by_source[0], nested.datasets[0])


def test_statistics_that_a_source_lacks_are_computed_and_bad_ones_named(painted, other, tmp_path):
    bare = shutil.copytree(other, tmp_path / "bare")
    edit_json(bare / "meta/stats.json", lambda stats: stats.pop("action"))
    assert mixed(painted, bare).meta.stats["action"]["mean"][4] == 1018.5
    edit_json(bare / "meta/stats.json", lambda stats: stats.update(action={"mean": [1, 2]}))
    with pytest.raises(BadValueError, match=r"source 1 .*bare.*: the mean of 'action' has the shape \(2,\)"):
        _ = mixed(painted, bare).meta.stats
    (bare / "meta/stats.json").unlink()
    with pytest.warns(UserWarning, match="no statistics"):
        assert mixed(painted, bare).meta.stats_by_source[1]["action"]["max"][0] == 1029
