"""Added, mapped and chosen columns, offsets that vary, and whole columns and episodes."""

import os
import pickle

import numpy as np
import pytest

import framefeed as ff
from framefeed.counters import Counters
from framefeed.errors import BadIndexError, BadTypeError, BadValueError, MissingFileError
from framefeed.mixture.derived import Derived
from framefeed.samples.added import Joined
from framefeed.samples.array_column import ArrayColumn
from framefeed.samples.stats import QUANTILES
from support.datasets import edit_column, edit_json, make_dataset
from support.loading import read
from support.media import paint, painted_numbers, write_video

LENGTHS = (9, 5, 7)
WINDOW = {"action": range(4)}


def robot(width=2, first=0, names=None, pictures=False, **options):
    """Row n has n + 1000 j in joint j of its state, and its square there in its action."""
    rows = np.split(np.arange(first, first + sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
    joints = 1000 * np.arange(width)
    episodes = [
        {
            "state": np.float32(each[:, None] + joints),
            "action": np.float32(each[:, None] ** 2 + joints),
            "task": f"task {n}",
        }
        | ({"cam": np.stack([paint(row) for row in each])} if pictures else {})
        for n, each in enumerate(rows)
    ]
    dataset = ff.Dataset.from_episodes(
        episodes, 10, **{"array_type": "numpy", "return_uint8": True} | options
    )
    for key in {"state", "action"} & dataset.features.keys():
        dataset.features[key]["names"] = names
    return dataset


def relative(batch):
    batch["action"] -= batch["state"][:, None]
    return batch


def everything(dataset, **options):
    (batch,) = dataset.to_dataloader(len(dataset), **options)
    return batch


def assert_describes(stats, values):
    expected = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    for name, each in (
        expected | {name: np.quantile(values, at, 0) for name, at in QUANTILES.items()}
    ).items():
        np.testing.assert_allclose(stats[name], each, 1e-6, 1e-6, err_msg=name)


def test_a_function_runs_once_a_batch_in_the_trainers_process(anywhere):
    calls = []

    def noted(batch):
        calls.append((os.getpid(), len(batch["task"]), "cam" in batch))
        return relative(batch) | {"task": [each.upper() for each in batch["task"]]}

    plain = robot(pictures=True, delta_steps=WINDOW)
    mapped = plain.map_columns(noted)
    calls.clear()
    for before, after in zip(plain.to_dataloader(8, True), mapped.to_dataloader(8, True), strict=True):
        assert np.array_equal(after["action"], before["action"] - before["state"][:, None])
        assert np.array_equal(after["cam"], before["cam"]) and after["task"][0] == before["task"][0].upper()
    assert calls == [(os.getpid(), count, False) for count in (8, 8, 5)]
    assert mapped[3]["action"][1].tolist() == [13, 13] and plain[3]["action"][1].tolist() == [16, 1016]


def test_mapped_columns_in_torchs_workers(torch):
    dataset = robot(delta_steps=WINDOW, array_type="torch").map_columns(relative)
    for each in dataset, pickle.loads(pickle.dumps(dataset)).select(range(21)):
        assert everything(each, num_workers=1)["action"][3, 1].tolist() == [13, 13]


def joined(batch):
    return {"both": np.concatenate([batch["action"], batch["state"]], -1), "index": batch["index"]}


def test_features_and_statistics_describe_a_joined_window():
    plain = robot(delta_steps={"action": range(4), "state": range(4)})
    dataset, is_real = plain.map_columns(joined), ~everything(plain)["action_is_pad"]
    assert dataset.meta.shapes == {"both": (4,), "index": (1,)} and dataset[0].keys() == {"both", "index"}
    values = everything(dataset)["both"].astype(np.float64)
    for stats in dataset.meta.stats, dataset.compute_stats():
        assert stats.keys() == {"both", "index"} and stats["both"]["count"] == is_real.sum()
        assert_describes(stats["both"], values[is_real])
    by_step = dataset.compute_stats(per_step=True)["both"]
    assert by_step["count"].tolist() == [21, 18, 15, 12]
    for step in range(4):
        assert_describes({name: each[step] for name, each in by_step.items()}, values[is_real[:, step], step])


def test_a_vector_as_long_as_a_window_has_no_time_axis():
    dataset = robot(4, delta_steps=WINDOW).map_columns(lambda batch: batch | {"last": batch["action"][:, -1]})
    assert dataset.meta.shapes["last"] == dataset.compute_stats(per_step=True)["last"]["mean"].shape == (4,)


def test_only_the_columns_that_change_are_counted_over_their_windows():
    plain = robot(delta_steps={"action": range(4), "state": range(4)})
    plain.meta.stats["state"]["mean"] += 1
    late = plain.map_columns(lambda batch: batch | {"action": batch["action"].clip(max=1350)})
    assert np.array_equal(late.meta.stats["state"]["mean"], plain.meta.stats["state"]["mean"])
    assert late.meta.stats["action"]["max"].tolist() == [400, 1350]
    stats = late.select(range(9)).compute_stats()
    assert stats["state"]["count"] == stats["action"]["count"] == 9
    assert late.compute_stats()["action"]["count"] == 66


def test_a_step_that_is_always_padding_normalises_to_zero():
    stats = robot(delta_steps={"action": [0, 50]}).compute_stats(per_step=True)["action"]
    assert (stats["count"].tolist(), stats["mean"][1].tolist(), stats["std"][1].tolist()) == (
        [21, 0],
        [0, 0],
        [1, 1],
    )


def test_relative_actions_on_real_data(data):
    def relative(batch):
        return batch | {"action": batch["action"] - batch["observation.state"][:, None]}

    plain = read(data / "lerobot/g1_v30", delta_steps={"action": range(16)})
    spread = plain.map_columns(relative).compute_stats(per_step=True)["action"]["std"].mean(1)
    assert np.round([plain.meta.stats["action"]["std"].mean(), spread[0], spread[15]], 3).tolist() == [
        0.081,
        0.027,
        0.058,
    ]
    assert plain.counters.packets_decoded == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: {key: each[:3] for key, each in batch.items()}, "given 8 samples, and gave 3"),
        (
            lambda batch: batch | ({"late": batch["index"]} if batch["index"][-1] > 3 else {}),
            "key 'late' for some",
        ),
        (
            lambda batch: batch | {"state": batch["state"][:, : 1 + (len(batch["index"]) > 3)]},
            r"shape \(1,\), and now",
        ),
    ],
)
def test_a_function_must_give_the_same_for_every_batch(function, message):
    with pytest.raises(BadValueError, match=message):
        next(iter(robot().map_columns(function).to_dataloader(8)))


def test_functions_that_cannot_work_are_refused_at_once():
    with pytest.raises(BadTypeError, match="return batch"):
        robot().map_columns(lambda batch: None)
    with pytest.raises(BadValueError, match="no key at all"):
        robot().map_columns(lambda batch: {})
    with pytest.raises(BadValueError, match="gave a single value under 'one'"):
        robot().map_columns(lambda batch: batch | {"one": 1})
    with pytest.raises(BadValueError, match="'cam', which is a camera"):
        robot(pictures=True).map_columns(lambda batch: batch | {"cam": batch["state"]})


def test_a_functions_outputs_are_independent():
    constant = np.zeros((21, 2))
    batch = everything(
        robot().map_columns(
            lambda batch: batch | {"copy": batch["state"], "zeros": constant[: len(batch["state"])]}
        )
    )
    assert not np.shares_memory(batch["copy"], batch["state"]) and not np.shares_memory(
        batch["zeros"], constant
    )


def test_each_source_of_a_mixture_has_its_own_function(anywhere):
    narrow = robot(2, pictures=True, delta_steps=WINDOW).map_columns(relative)
    wide = robot(3, 30, delta_steps={"action": range(4), "state": range(4)}).map_columns(joined)
    plain = robot(1, 60, delta_steps=WINDOW)
    mixture = ff.Mixture([narrow, wide, plain], rename=[None, {"both": "action"}, None])
    batch = everything(mixture, shuffle=True)
    assert mixture.meta.shapes["action"] == (6,)
    for number, (source, key) in enumerate([(narrow, "action"), (wide, "both"), (plain, "action")]):
        (places,) = np.nonzero(batch["dataset_index"] == number)
        places, own = places[batch["index"][places].argsort()], everything(source)[key]
        assert np.array_equal(batch["action"][places, :, : own.shape[-1]], own)
        assert (batch["action_mask"][places].sum(-1) == own.shape[-1]).all()
        assert np.array_equal(batch["action_is_pad"][places], everything(plain)["action_is_pad"])
    own = mixture.meta.stats_by_source
    assert np.array_equal(own[0]["action"]["mean"][:2], narrow.meta.stats["action"]["mean"])
    assert np.array_equal(own[1]["action"]["std"], wide.meta.stats["both"]["std"])
    assert mixture.compute_stats(per_step=True)["action"]["q99"].shape == (4, 6)


def test_a_mixtures_window_comes_before_its_sources_functions():
    source = robot(delta_steps={"action": range(2)}).map_columns(relative)
    mixture, expected = (
        ff.Mixture([source], delta_steps=WINDOW),
        robot(delta_steps=WINDOW).map_columns(relative),
    )
    assert np.array_equal(everything(mixture)["action"], everything(expected)["action"])
    np.testing.assert_allclose(mixture.meta.stats["action"]["mean"], expected.meta.stats["action"]["mean"])
    made = robot(delta_steps={"action": range(4), "state": range(4)}).map_columns(joined)
    assert ff.Mixture([made], delta_steps={"both": range(4)})[0]["both"].shape == (4, 4)
    with pytest.raises(BadValueError, match=r"makes 'both' with map_columns.*Give the window to that source"):
        ff.Mixture([made], delta_steps={"both": range(2)})


def test_a_mapped_mixture_has_statistics_and_can_be_mixed(anywhere):
    inner = ff.Mixture([robot(2), robot(3, 30)], delta_steps=WINDOW).map_columns(relative)
    batch = everything(inner)
    assert batch["action"][3, 1].tolist() == [13, 13, 0] and batch["action"][21, 0].tolist() == [870] * 3
    real = batch["action"][~batch["action_is_pad"]].astype(np.float64)
    for stats in inner.meta.stats, inner.compute_stats():
        np.testing.assert_allclose(stats["action"]["mean"], [real[:, 0].mean()] * 2 + [real[66:, 2].mean()])
    assert inner.meta.stats_by_source[0]["action"]["std"][2] == 1
    outer = everything(ff.Mixture([robot(4, delta_steps=WINDOW), inner]))
    assert np.array_equal(outer["action"][21:, :, :3], batch["action"])
    assert outer["action_mask"][::21, 0].sum(1).tolist() == [4, 2, 3]
    assert outer["dataset_index"][::21].tolist() == [0, 1, 1]


def test_joints_keep_their_names_through_a_function():
    first, turned = (robot(3, names=list(names), delta_steps=WINDOW) for names in ("abc", "bca"))
    by_hand = turned.map_columns(lambda batch: batch | {"state": batch["state"][:, [2, 0, 1]]})
    assert (by_hand.meta.names["state"], turned.map_columns(relative).meta.names["action"]) == (
        list("abc"),
        list("bca"),
    )
    assert (
        ff.Mixture([first, by_hand])[21]["state"].tolist()
        == ff.Mixture([first, turned])[21]["state"].tolist()
        == [2000, 0, 1000]
    )


@pytest.mark.parametrize("form", ["array", "path", "mapped", "arrays", "paths"])
def test_added_columns_have_windows_and_keep_their_type(painted, tmp_path, form, anywhere):
    values = np.arange(100, dtype=np.float16).reshape(50, 2)
    parts = np.split(values, [20, 33])
    for number, each in enumerate([*parts, values]):
        np.save(tmp_path / f"{number}.npy", each)
    whole, paths = tmp_path / "3.npy", [str(tmp_path / f"{n}.npy") for n in range(3)]
    given = {
        "array": values,
        "path": whole,
        "mapped": np.load(whole, mmap_mode="r"),
        "arrays": parts,
        "paths": paths,
    }
    plain = read(painted)
    dataset = plain.with_columns({"z": given[form]}, delta_steps={"z": [-1, 0]})
    batch = everything(dataset, shuffle=True)
    assert batch.keys() - plain[0].keys() == {"z", "z_is_pad"}
    rows = np.stack([batch["index"] - (batch["frame_index"] > 0), batch["index"]], 1)
    assert batch["z"].dtype == np.float16 and np.array_equal(batch["z"], values[rows])
    assert (
        dataset.meta.features["z"] == {"dtype": "float16", "shape": (2,), "names": None}
        and "z" not in plain.features
    )
    assert_describes(dataset.meta.stats["z"], batch["z"][~batch["z_is_pad"]].astype(np.float64))
    assert np.array_equal(dataset.meta.stats["action"]["std"], plain.meta.stats["action"]["std"])


def test_text_and_one_value_for_an_episode():
    labels = [f"step {n}" for n in range(21)]
    dataset = robot().with_columns(
        {"label": labels, "who": ["a", "b", "c"], "won": [1, 0, 1]}, delta_steps={"label": [0, 1]}
    )
    assert [dataset[8][key] for key in ("label", "who", "won")] == [["step 8", "step 8"], "a", 1]
    mixture = ff.Mixture([robot(), dataset.select([9])])
    assert everything(mixture)["who"][-2:] == [None, "b"]


def test_a_column_added_after_a_function_goes_round_it():
    dataset = robot().map_columns(lambda batch: {"count": np.full(len(batch["task"]), len(batch))})
    added = dataset.with_columns({"z": np.arange(21)})
    assert added[5] == {"count": dataset[5]["count"], "z": 5} and added.features.keys() == {"count", "z"}


def test_columns_that_do_not_fit_are_refused(tmp_path):
    dataset = robot()
    for given, message in (
        (np.zeros(20), "20 values, but the dataset has 21 rows"),
        ([np.zeros(n) for n in (9, 6, 7)], "6 values for episode 1, which has 5 rows"),
        ([np.zeros((n, n)) for n in LENGTHS], "differs by episode"),
        ([None] * 21, "neither numbers nor text"),
    ):
        with pytest.raises(BadValueError, match=message):
            dataset.with_columns({"z": given})
    with pytest.raises(MissingFileError, match=r"absent\.npy"):
        dataset.with_columns({"z": tmp_path / "absent.npy"})
    with pytest.raises(BadValueError, match="has the key 'state' already"):
        dataset.with_columns({"state": np.zeros(21)})
    for other in dataset.select(range(21)), ff.Mixture([dataset]):
        with pytest.raises(BadValueError, match="Add the columns first"):
            other.with_columns({"z": np.zeros(21)})


def test_columns_are_chosen_and_may_be_fields_of_the_episodes(tmp_path):
    root = make_dataset(tmp_path, "v2.1", videos=())
    lines = (root / "meta/episodes.jsonl").read_text().splitlines()
    (root / "meta/episodes.jsonl").write_text(
        "\n".join(f'{line[:-1]}, "success": {won}}}' for line, won in zip(lines, ("true", "false", "true")))
    )
    dataset = read(root, columns=["action", "success"], episodes=[1, 2])
    assert (
        dataset[0].keys() - {"task"}
        == dataset.features.keys()
        == {*("action", "success", "timestamp", "frame_index", "episode_index", "index", "task_index")}
    )
    assert dataset.column("success").tolist() == [False] * 13 + [True] * 17
    with pytest.raises(BadValueError, match="has no column 'sucess'"):
        read(root, columns=["sucess"])


def test_a_column_that_is_left_out_is_not_read(tmp_path, in_process):
    root, random = make_dataset(tmp_path, lengths=(25, 25), videos=()), np.random.default_rng(0)
    edit_column(
        root / "data/chunk-000/file-000.parquet",
        "observation.state",
        lambda rows: random.random((len(rows), 8000)).tolist(),
    )
    edit_json(
        root / "meta/info.json", lambda info: info["features"]["observation.state"].update(shape=[8000])
    )
    whole = read(root)
    for dataset in (
        read(root, columns=["action"]),
        ff.Mixture([read(root)], rename={"observation.state": None}),
    ):
        assert np.array_equal(everything(dataset)["action"], everything(whole)["action"])
        assert (
            "observation.state" not in dataset[0]
            and dataset.counters.bytes_read < whole.counters.bytes_read / 5
        )


def test_a_column_has_a_row_for_each_sample_and_no_window():
    plain = robot(delta_steps={"action": [-1, 0, 1]})
    assert plain.select([4, 2]).column("action").tolist() == [[16, 1016], [4, 1004]]
    assert plain.map_columns(relative).column("action")[:, 0].tolist() == [n * n - n for n in range(21)]
    assert plain.select(plain.column("task") == "task 1").column("index").tolist() == list(range(9, 14))
    both = plain + robot(3, delta_steps={"action": [-1, 0, 1]})
    assert both.column("action")[[2, 23]].tolist() == [[4, 1004, 0], [4, 1004, 2004]]
    assert both.column("dataset_index").sum() == 21
    with pytest.raises(BadValueError, match="other samples in each epoch"):
        ff.Mixture([plain, plain], [1, 2]).column("action")
    with pytest.raises(BadValueError, match="has no column 'cam'"):
        plain.column("cam")


def future(frame_index, length, random):
    return (random * (length - frame_index + 1)).astype(int)[:, None]


def goals(dataset, **options):
    found = {}
    for batch in dataset.to_dataloader(**{"batch_size": 4, "shuffle": True, "seed": 0} | options):
        found |= dict(zip(batch["index"].tolist(), batch["goal_steps"][:, 0].tolist()))
    return found


def test_offsets_vary_by_sample_and_pad_at_the_edge(anywhere):
    cameras = {"now": "cam", "goal": "cam"}
    dataset = robot(
        pictures=True, cameras=cameras, delta_steps={"goal": lambda *given: future(*given), "action": [0]}
    )
    batch = everything(dataset)
    last = np.repeat(np.cumsum(LENGTHS) - 1, LENGTHS)
    wanted = batch["index"] + batch["goal_steps"][:, 0]
    assert painted_numbers(batch["now"]) == list(range(21)) and len(set(batch["goal_steps"].flat)) > 3
    assert painted_numbers(batch["goal"]) == np.minimum(wanted, last).tolist()
    assert np.array_equal(batch["goal_is_pad"][:, 0], wanted > last) and batch["goal_is_pad"].any()


def test_offsets_depend_on_the_seed_the_epoch_and_the_sample_alone(in_process):
    dataset = robot(pictures=True, cameras={"goal": "cam"}, delta_steps={"goal": future, "state": future})
    first = goals(dataset)
    assert (
        first
        == goals(dataset, batch_size=5, shuffle="blocks", block_size=2)
        == goals(dataset.select(range(20, -1, -1)))
    )
    assert first == goals(dataset, rank=0, world_size=3) | goals(dataset, rank=1, world_size=3) | goals(
        dataset, rank=2, world_size=3
    )
    assert first == {n: dataset[n]["goal_steps"].item() for n in range(21)} != goals(dataset, seed=1)
    loader = dataset.to_dataloader(21)
    (one,), (other,) = loader, loader
    assert np.array_equal(one["goal_steps"], one["state_steps"]) and not np.array_equal(
        one["goal_steps"], other["goal_steps"]
    )
    assert np.array_equal(one["state"][:, 0, 0], painted_numbers(one["goal"]))


def test_offsets_vary_in_a_mixture(anywhere):
    own = robot(pictures=True, delta_steps={"cam": future})
    given = ff.Mixture([robot(pictures=True)] * 2, rename={"cam": "goal"}, delta_steps={"goal": future})
    for mixture in given, ff.Mixture([own, own], rename={"cam": "goal"}):
        batch = everything(mixture)
        steps = batch["goal_steps"][:, 0]
        assert (
            painted_numbers(batch["goal"]) == (batch["index"] + steps - batch["goal_is_pad"][:, 0]).tolist()
        )
        assert steps[:21].tolist() != steps[21:].tolist()


@pytest.mark.parametrize(
    "function", [lambda index, length, random: random, lambda index, length, random: [[0, 1]]]
)
def test_offsets_must_be_whole_numbers_for_each_sample(function):
    with pytest.raises(BadValueError, match=r"delta_steps\['action'\] must give whole numbers"):
        robot(delta_steps={"action": function})


def test_an_episode_is_one_item(painted):
    item = read(painted, episodes=[1, 2], delta_steps={"action": range(4), "cam": [0, 1]}).episode(1)
    assert item["index"].tolist() == list(range(20, 33))
    assert painted_numbers(item["cam"]) == painted_numbers(
        np.stack([each["cam"] for each in read(painted)[20:33]])
    )
    assert item["action"].shape == (13, 3) and isinstance(item["task"], str) and "action_is_pad" not in item
    with pytest.raises(BadIndexError, match="no episode 3"):
        read(painted).episode(3)


def test_an_episode_has_one_draw_and_one_call_of_a_transform():
    still = [{"cam": np.stack([paint(7)] * 4)}] * 2
    dataset = ff.Dataset.from_episodes(
        still,
        array_type="numpy",
        augment=ff.Augment(brightness=0.5),
        image_transforms=lambda window: window[1:],
    )
    first, second = (dataset.episode(number)["cam"] for number in (0, 1))
    assert len(first) == 3 and (first == first[0]).all() and not np.array_equal(first, second)


def test_an_episode_of_a_mixture():
    mapped = robot(3, 30, delta_steps=WINDOW).map_columns(relative)
    for second, action in (mapped, 39 * 39 - 39), (robot(3, 30, delta_steps=WINDOW), 39 * 39):
        mixture = ff.Mixture([robot(pictures=True, delta_steps=WINDOW), second], [1, 2])
        filmed, blank = mixture.episode(1), mixture.episode(4)
        assert painted_numbers(filmed["cam"]) == list(range(9, 14)) and filmed["action_mask"][0].tolist() == [
            1,
            1,
            0,
        ]
        assert (
            blank["cam"].shape == filmed["cam"].shape
            and not blank["cam"].any()
            and not blank["cam_is_present"].any()
        )
        assert blank["action"].shape == (5, 3) and blank["action"][0, 0] == action


def test_windows_in_seconds_refuse_rows_that_belie_the_fps(tmp_path, anywhere):
    root = make_dataset(tmp_path, videos=())
    edit_json(root / "meta/info.json", lambda info: info.update(fps=10))
    in_seconds = {"delta_timestamps": {"z": [0, 0.1]}}
    plain = read(root).with_columns({"y": np.arange(50)})
    for dataset in (
        ff.Mixture([plain], rename={"action": "z"}, **in_seconds),
        plain.with_columns({"z": np.arange(50)}, **in_seconds),
    ):
        with pytest.raises(BadValueError, match="delta_steps=") as caught:
            everything(dataset)
        assert caught.value.kind == "wrong_fps"


def test_a_new_key_has_the_padding_of_the_window_that_it_is_made_of():
    plain = robot(delta_steps={"state": [-1, 0], "action": [0, 1]})
    dataset = plain.map_columns(lambda batch: batch | {"move": batch["action"] - batch["state"][:, -1:]})
    assert dataset.column("move")[:, 0].tolist() == [n * n - n for n in range(21)]
    batch = everything(ff.Mixture([dataset]))
    assert np.array_equal(batch["move_is_pad"], batch["action_is_pad"])
    assert_describes(dataset.meta.stats["move"], batch["move"][~batch["action_is_pad"]].astype(np.float64))


def test_a_window_that_is_cut_takes_its_padding_along():
    def thinned(*keys):
        return robot(delta_steps=WINDOW).map_columns(
            lambda batch: batch | {k: batch[k][:, ::2] for k in keys}
        )

    with pytest.raises(BadValueError, match="gives 'action' 2 steps, but leaves 4 in 'action_is_pad'"):
        thinned("action")
    assert thinned("action", "action_is_pad").meta.stats["action"]["count"] == 21 + 15


def test_lists_of_numbers_from_a_function_are_not_called_text():
    def lengths(batch):
        words = [np.arange(n + 1.0) for n in batch["index"]]
        return batch | {"letters": [len(task) for task in batch["task"]], "words": words}

    dataset = robot().map_columns(lengths)
    assert dataset.features["letters"]["dtype"] == "int64" and dataset.meta.stats["letters"]["mean"] == 6
    assert dataset.features["words"] == {"dtype": "float64", "shape": (None,), "names": None}
    assert dataset[2]["words"].tolist() == [0, 1, 2]


def test_a_function_keeps_the_statistics_of_a_column_whose_first_row_has_no_value(tmp_path):
    root = make_dataset(tmp_path, videos=())
    edit_column(root / "data/chunk-000/file-000.parquet", "action", lambda rows: [None, *rows[1:]])
    plain = read(root)
    stats = plain.map_columns(lambda batch: batch).compute_stats()["action"]
    assert stats["count"] == 49 and np.array_equal(stats["mean"], plain.compute_stats()["action"]["mean"])


def test_a_mixture_never_gives_a_mapped_key_the_statistics_of_the_stored_one():
    def spoiled(batch):
        return batch | {"action": np.where(batch["action"] == 400, np.nan, 0)}

    mean = ff.Mixture([robot().map_columns(spoiled)]).meta.stats["action"]["mean"]
    np.testing.assert_array_equal(mean, [np.nan, 0])


def test_whole_numbers_are_not_squeezed_into_another_sources_float16():
    sources = [robot().with_columns({"z": np.full(21, each)}) for each in (np.float16(0.5), 2049)]
    assert ff.Mixture(sources).column("z")[[0, 21]].tolist() == [0.5, 2049]


def test_episodes_may_differ_in_having_one_value_or_one_for_each_row():
    dataset = robot().with_columns({"label": ["a", list("bcdef"), "g"], "z": [0.5, np.arange(5), 7]})
    assert "".join(dataset.column("label")) == "a" * 9 + "bcdef" + "g" * 7
    assert dataset.column("z").tolist() == [0.5] * 9 + [0, 1, 2, 3, 4] + [7] * 7


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1] * 20 + ["a"], "some of each"),
        (np.ma.masked_equal(range(21), 0), "masked"),
        ([np.ma.masked_equal([1, 0], 0)] * 21, "masked"),
        ([[(np.ones(2), np.ma.masked_equal([1, 0], 0))]] * 21, "masked"),
        ([0.5] * 20 + [2**53 + 1], "integer 9007199254740993 beside"),
    ],
)
def test_values_that_would_change_in_an_array_are_refused(given, message):
    with pytest.raises(BadValueError, match=message):
        robot().with_columns({"z": given})


def test_the_statistics_of_a_clips_column_are_those_of_its_clips(tmp_path):
    write_video(tmp_path / "a.mp4", map(paint, range(10)))
    clips = ff.ClipDataset([tmp_path / "a.mp4"], 4, array_type="numpy")
    dataset = clips.with_columns({"z": np.arange(10.0)}, delta_steps={"z": range(4)})
    assert_describes(dataset.meta.stats["z"], everything(dataset)["z"].reshape(-1))


def test_episodes_may_share_a_video(tmp_path):
    write_video(tmp_path / "a.mp4", map(paint, range(4)))
    dataset = ff.Dataset.from_episodes([{"cam": tmp_path / "a.mp4"}] * 2, array_type="numpy")
    for each in dataset, dataset.with_columns({"won": [0, 1]}):
        assert ff.check(each).safe_episodes == [0, 1]


def test_whole_numbers_are_made_relative_as_floats():
    episode = {"action": np.uint8([[1, 9]]), "state": np.float32([[2.5, 4]])}
    dataset = Derived(relative={"action": "state"}).applied(
        ff.Dataset.from_episodes([episode], array_type="numpy")
    )
    assert dataset[0]["action"].tolist() == [-1.5, 5]


def test_any_rows_of_mapped_and_other_arrays(tmp_path):
    values, random = np.arange(60.0).reshape(30, 2), np.random.default_rng(0)
    parts = np.split(values, [7, 12, 20])
    for number, dtype in (0, "<f2"), (2, ">f4"), (3, "<f8"):
        np.save(tmp_path / f"{number}.npy", parts[number].astype(dtype))
        parts[number] = np.load(tmp_path / f"{number}.npy", mmap_mode="r")
    column = ArrayColumn("z", parts, Counters())
    for shape in [(0,), (0, 2), (1,), (5,), (4, 3), (40, 3)] * 5:
        rows = random.integers(random.integers(10), 30, shape)
        assert np.array_equal(column.take(rows), values[rows])


@pytest.mark.parametrize(
    ("key", "value", "names"),
    [
        ("new", lambda batch: batch["state"], "cab"),
        ("action", lambda batch: batch["state"], "cab"),
        ("action", lambda batch: batch["action"][:, 1:], "bc"),
        ("action", lambda batch: batch["action"] * [1, 0, 1] - batch["state"][:, :1] * [1, 0, 0], "abc"),
        ("new", lambda batch: np.concatenate([batch["state"][:, :1], batch["action"]], 1), "cabc"),
        ("new", lambda batch: batch["action"] - batch["state"][:, [1, 2, 0]], "abc"),
        ("new", lambda batch: batch["action"] - batch["state"], ""),
    ],
)
def test_names_follow_their_joints_into_any_key(key, value, names):
    plain = robot(3, names=list("abc"))
    plain.features["state"]["names"] = list("cab")
    assert plain.map_columns(lambda batch: batch | {key: value(batch)}).meta.names[key] == (
        list(names) or None
    )


def test_joints_are_aligned_after_a_function_renames_their_key():
    sources = [
        robot(3, names=list(names)).map_columns(lambda b: {"q": b["state"]}) for names in ("abc", "bca")
    ]
    assert ff.Mixture(sources)[21]["q"].tolist() == [2000, 0, 1000]


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: {"action": batch["action"] + 1},
        lambda batch: {"new": batch["action"] + 1},
        lambda batch: {"new": batch["action"] + 1, "new_mask": batch["action_mask"]},
    ],
)
def test_a_mixtures_padding_stays_padding_through_a_function(function):
    mixture = ff.Mixture([robot(2), robot(3)]).map_columns(function)
    (key,) = mixture.meta.stats
    assert mixture.meta.stats[key]["min"].tolist() == [1, 1001, 2001]
    assert everything(ff.Mixture([mixture]))[f"{key}_mask"][::21].sum(1).tolist() == [2, 3]


def test_a_window_of_text_that_one_source_lacks():
    labelled = robot().with_columns({"label": list("abcdefghijklmnopqrstu")}, delta_steps={"label": [0, 1]})
    mixture = ff.Mixture([labelled.map_columns(dict), robot()])
    assert mixture.column("label")[[1, 22]].tolist() == ["b", None]


def test_added_columns_keep_what_a_source_says_of_itself():
    """Look-ahead needs `rows_a_frame` to find the samples that share a slow camera's frame."""
    whole = (dataset := robot()).batch_driver().samples.source
    whole.rows_a_frame, whole.resident_bytes = 3, 1000
    source = dataset.with_columns({"z": np.zeros(len(dataset))}).batch_driver().samples.source
    assert (source.rows_a_frame, source.resident_bytes, source.may_share_frames) == (3, 1000, True)


def test_mixtures_and_joins_round_no_integer():
    whole, floats = (
        ff.Dataset.from_episodes([{"t": [each], "x": np.ones(1, "f4")}], array_type="numpy")
        for each in (2**24 + 1, np.float32(1))
    )
    with pytest.raises(ValueError, match="'t' has the integer 16777217 beside"):
        ff.Mixture([whole, floats])[0]
    with pytest.raises(ValueError, match="'t' has the integer 16777217 beside"):
        Joined(("x", "t")).of(whole.batch_driver().samples.source, np.zeros(1, np.int64))
