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


def test_statistics_that_a_source_lacks_are_computed(painted, other, tmp_path):
    bare = shutil.copytree(other, tmp_path / "bare")
    edit_json(bare / "meta/stats.json", lambda stats: stats.pop("action"))
    assert mixed(painted, bare).meta.stats["action"]["mean"][4] == 1018.5
    edit_json(bare / "meta/stats.json", lambda stats: stats.update(action={"mean": [1, 2]}))
    assert mixed(painted, bare).meta.stats["action"]["mean"][4] == 1018.5
    (bare / "meta/stats.json").unlink()
    with pytest.warns(UserWarning, match="no statistics"):
        assert mixed(painted, bare).meta.stats_by_source[1]["action"]["max"][0] == 1029


def posed(names, shown=list):
    """Joint jK stands at 100 K + the row, and the second time that it is listed, at 1000 more."""
    places = [100 * int(name[1]) + 1000 * (name in names[:at]) for at, name in enumerate(names)]
    rows = np.arange(4.0)[:, None] + places
    dataset = ff.Dataset.from_episodes([{"action": rows}], array_type="numpy")
    dataset.meta.features["action"]["names"] = shown(names)
    return dataset


@pytest.mark.parametrize(
    "shown",
    [
        list,
        lambda names: [names],
        lambda names: {"motors": names},
        lambda names: {n: names.index(n) for n in sorted(names)},
    ],
    ids=["list", "nested", "grouped", "placed"],
)
def test_joints_are_aligned_by_name(shown, anywhere):
    first, turned, others = posed(["j0", "j1", "j2"]), posed(["j2", "j0", "j1"], shown), posed(["j3", "j1"])
    mixture = ff.Mixture([first, ff.Mixture([turned, first]), others], delta_steps={"action": [0, 1]})
    (batch,) = mixture.to_dataloader(len(mixture))
    assert batch["action"][::4, 1].tolist() == [[1, 101, 201]] * 3 + [[301, 101, 0]]
    pair = ff.Mixture([first, turned], [1, 3])
    assert pair.meta.names["action"] == ["j0", "j1", "j2"]
    for stats in pair.meta.stats, pair.meta.stats_by_source[1], pair.compute_stats():
        assert stats["action"]["mean"].tolist() == [1.5, 101.5, 201.5]
        assert (
            (stats["action"]["q01"] // 100).tolist() == (stats["action"]["max"] // 100).tolist() == [0, 1, 2]
        )


def test_a_joint_that_is_listed_twice_keeps_its_turn():
    mixture = ff.Mixture([posed(["j0", "j1", "j0", "j1"]), posed(["j1", "j0", "j1", "j0"])])
    assert mixture[0]["action"].tolist() == mixture[4]["action"].tolist() == [0, 100, 1000, 1100]


def test_names_in_another_order_that_are_not_one_a_number_are_refused():
    sources = [
        posed(["j0", "j1", "j2"], lambda _, names=names: names)
        for names in (["arm", "hand"], ["hand", "arm"])
    ]
    with pytest.raises(BadValueError, match=r"'action' has the names \['arm', 'hand'\]"):
        ff.Mixture(sources)


@pytest.mark.parametrize("bad", [[0, np.nan], [np.inf, 1], [0], [0, 1, 2]], ids=str)
def test_stored_statistics_that_cannot_be_right_are_computed(bad):
    first, second = posed(["j0", "j1"]), posed(["j0", "j1"])
    second.meta.stats["action"]["std"] = np.array(bad)
    meta = ff.Mixture([first, second], [7, 1]).meta
    for stats in meta.stats, meta.stats_by_source[1]:
        np.testing.assert_allclose(stats["action"]["std"], [1.25**0.5] * 2)


def test_a_cameras_statistics_with_nan_count_for_nothing(painted):
    first, second = read(painted), read(painted)
    first.meta.stats["cam"] = {"mean": np.full((3, 1, 1), 0.25)}
    second.meta.stats["cam"] = {"mean": np.full((3, 1, 1), np.nan)}
    assert ff.Mixture([first, second]).meta.stats["cam"]["mean"].ravel().tolist() == [0.25] * 3


@pytest.mark.parametrize("samples", [(7, 20), (21, 20)], ids=["by size", "weighted"])
def test_padding_in_time_gives_a_source_no_weight(samples):
    sources = [
        ff.Dataset.from_episodes(
            [{"action": first + np.arange(float(length))} for length in lengths],
            delta_steps={"action": range(4)},
            array_type="numpy",
        ).map_columns(lambda batch: batch | {"action": -batch["action"]})
        for first, lengths in [(0, [3, 4]), (100, [20])]
    ]
    mixture = ff.Mixture(sources, samples, samples=sum(samples))
    values, is_pad = (np.stack([item[key] for item in mixture[:]]) for key in ("action", "action_is_pad"))
    by_step, pooled = (mixture.compute_stats(per_step)["action"] for per_step in (True, False))
    cases = [({k: v[n] for k, v in by_step.items()}, values[~is_pad[:, n], n]) for n in range(4)]
    for stats, real in [*cases, (pooled, values[~is_pad])]:
        np.testing.assert_allclose([stats["mean"][0], stats["std"][0]], [real.mean(), real.std()])
        quantiles = [stats[name][0] for name in QUANTILES]
        np.testing.assert_allclose(quantiles, np.quantile(real, list(QUANTILES.values())), atol=1e-9)
