"""Statistics over rows, against NumPy's on the whole column."""

import json
import tracemalloc

import numpy as np
import pytest

import framefeed as ff
from framefeed.samples import stats as stats_module
from framefeed.samples.source import SampleSource
from framefeed.samples.spans import Spans
from framefeed.samples.stats import QUANTILES, column_stats
from support.datasets import edit_column, make_dataset
from support.loading import read


class Columns(SampleSource):
    """Each column is a function of the rows."""

    def __init__(self, rows, **columns):
        self.edges, self.column_keys, self._columns = np.array([0, rows]), list(columns), columns

    def column(self, key, rows):
        return self._columns[key](rows)

    tasks = frames = None


def stats_of(rows, **columns):
    spans = Spans.range(rows.start, rows.stop) if isinstance(rows, range) else Spans.of(rows)
    return column_stats(Columns(1 << 40, **columns), spans)


def assert_describes(stats, values):
    values = np.asarray(values, np.float64)
    values = values[:, None] if values.ndim == 1 else values
    expected = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
    expected |= {name: np.quantile(values, share, axis=0) for name, share in QUANTILES.items()}
    expected["count"] = np.array([len(values)])
    assert stats.keys() == expected.keys()
    for name, value in expected.items():
        assert stats[name].shape == value.shape
        np.testing.assert_allclose(stats[name], value, rtol=1e-7, err_msg=name)


@pytest.mark.parametrize("chunk", [13, 1 << 20])
def test_any_rows_give_what_numpy_gives(monkeypatch, chunk):
    monkeypatch.setattr(stats_module, "CHUNK_VALUES", chunk)
    random = np.random.default_rng(0)
    columns = {
        "far": (1e6 + random.normal(size=(300, 4))).astype(np.float32),
        "grid": random.integers(-9, 9, (300, 2, 3)),
        "flag": random.random(300) < 0.3,
        "large": 2**40 + np.arange(300),
    }
    rows = random.integers(0, 300, 500)
    stats = stats_of(
        rows, text=lambda rows: ["a"] * len(rows), **{key: each.__getitem__ for key, each in columns.items()}
    )
    assert stats.keys() == columns.keys()
    for key, values in columns.items():
        assert_describes(stats[key], values[rows])


def test_more_rows_than_are_kept_take_bounded_memory_and_give_close_quantiles(monkeypatch):
    monkeypatch.setattr(stats_module, "KEPT_VALUES", 1 << 17)
    monkeypatch.setattr(stats_module, "CHUNK_VALUES", 1 << 15)
    count = 4_000_000

    def rising(rows):
        return np.stack([rows, rows % 1000], 1).astype(np.float32)

    tracemalloc.start()
    stats = stats_of(range(count), rising=rising)["rising"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * 2 * 4 / 8
    assert (stats["max"].tolist(), stats["count"].tolist()) == ([count - 1, 999], [count])
    np.testing.assert_allclose(stats["mean"], [(count - 1) / 2, 499.5])
    for name, share in QUANTILES.items():
        np.testing.assert_allclose(stats[name] / [count, 1000], share, atol=0.006)


def test_a_dataset_gives_them_with_no_video_and_without_its_empty_rows(tmp_path):
    root = make_dataset(tmp_path, lengths=(20,))
    edit_column(next(root.glob("data/*/*")), "action", lambda values: [None, *values[1:]])
    next(root.glob("videos/*/*/*")).unlink()
    stats = read(root, delta_timestamps={"action": [0, 1 / 30]}).select(range(20)).compute_stats()
    state = np.arange(20)[:, None] + np.arange(3) / 4
    assert "cam" not in stats
    assert_describes(stats["observation.state"], state)
    assert_describes(stats["action"], -state[1:])
    assert_describes(stats["index"], np.arange(20))


def test_a_subclass_is_told_that_its_changes_are_not_counted(painted):
    class Relative(ff.LeRobotDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"action": 0}

    for dataset in (whole := read(painted, Relative), whole.select(range(50))):
        with pytest.warns(UserWarning, match="does not see what your subclass changes"):
            stats = dataset.compute_stats()
        assert np.array_equal(stats["action"]["max"], read(painted).compute_stats()["action"]["max"])


def test_the_medians_of_episodes_pool_to_their_weighted_mean(tmp_path):
    root = make_dataset(tmp_path, "v2.1", lengths=(2, 6), videos=())
    lines = [
        {
            "episode_index": n,
            "stats": {
                "z": {name: [at] for name in ("min", "max", "mean", "std", *QUANTILES)} | {"count": [count]}
            },
        }
        for n, (at, count) in enumerate([(1, 2), (9, 6)])
    ]
    (root / "meta/episodes_stats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    stats = read(root).meta.stats["z"]
    assert [stats[name].item() for name in QUANTILES] == [1, 1, 7, 9, 9]
