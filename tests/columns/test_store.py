"""The column store by itself, filled from plain arrays."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from framefeed.columns.kinds import NumberColumn, Numbers, ObjectColumn, Objects
from framefeed.columns.store import ColumnStore, Extras
from framefeed.storage import records

EDGES = np.array([0, 3, 12])
JOINTS = np.arange(24, dtype=np.float64).reshape(12, 2)


@pytest.fixture
def store(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "MIN_SHARED_BYTES", 0)
    columns = {"joints": NumberColumn(np.float64, (2,), "the file"), "word": ObjectColumn()}
    store = ColumnStore(str(tmp_path), columns, EDGES, other_bytes=1 << 16)
    for episode in (1, 0):
        first, stop = EDGES[episode : episode + 2].tolist()
        words = Objects(pa.chunked_array([[f"row {row}" for row in range(first, stop)]]))
        numbers = {"joints": Numbers(JOINTS, np.arange(12) == 7)}
        store.attach(
            episode, store.put(f"episode {episode}", episode, numbers, Extras({"word": words}), first)
        )
    return store


def gather(store, key, rows):
    return store.gather(key, store.addresses(np.array(rows), EDGES.searchsorted(rows, "right") - 1))


def test_rows_and_windows_come_from_any_episode(store):
    np.testing.assert_array_equal(gather(store, "joints", [[11, 3], [0, 2]]), JOINTS[[[11, 3], [0, 2]]])
    assert gather(store, "word", [[11, 3], [0, 2]]) == [["row 11", "row 3"], ["row 0", "row 2"]]
    assert [each is None for each in gather(store, "joints", [1, 7])] == [False, True]


def test_a_copy_finds_what_the_original_put(store):
    copy = pickle.loads(pickle.dumps(store))
    assert copy.find("another version", 1) is None
    copy.attach(1, copy.find("episode 1", 1))
    np.testing.assert_array_equal(copy.of_episode("joints", 1).values, JOINTS[3:])


def test_an_error_names_where_the_shape_was_declared():
    with pytest.raises(ValueError, match=r"its rows hold 3 values, but the file declares the shape \[2\]"):
        NumberColumn(np.float32, (2,), "the file").converted(pa.chunked_array([[[1.0, 2.0, 3.0]]]))


@pytest.mark.parametrize("values", [pa.array([1 << 63], pa.uint64()), pa.array([1e30])])
def test_a_value_that_its_type_cannot_hold_is_refused(values):
    with pytest.raises(ValueError, match="values that int64 cannot"):
        NumberColumn(np.int64, (1,), "the file").converted(pa.chunked_array([values]))
