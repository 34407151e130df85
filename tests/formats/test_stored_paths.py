import numpy as np
import pytest

import framefeed as ff
from framefeed.dataset.options import Options
from framefeed.formats.stored_paths import ItemKeys, Stored

STORED = {
    "obs/top": Stored("camera"),
    "obs/wrist": Stored("camera"),
    "obs/joints": Stored("numbers", "float32", (2, 3)),
    "obs/closed": Stored("numbers", "bool"),
    "obs/contacts": Stored("numbers", "int32", (None,)),
    "timestamp": Stored("numbers", "float64"),
    "instruction": Stored("text"),
    "sound": Stored("unreadable"),
}


def keys_of(features=None, task=None, **options):
    return ItemKeys("set", STORED, Options(**options), features, task, ["absent", "instruction"])


def test_the_default_is_every_camera_and_every_array_of_numbers():
    keys = keys_of()
    assert list(keys.cameras) == ["obs/top", "obs/wrist"] and keys.task_path == "instruction"
    assert list(keys.features) == keys.column_paths == ["obs/joints", "obs/closed", "obs/contacts"]
    assert keys_of(columns=["obs/closed"]).column_paths == ["obs/closed"]
    assert keys_of(cameras={"top": "obs/top"}).unread_cameras == {"obs/top": "top", "obs/wrist": None}


@pytest.mark.parametrize("rows", [np.array([3, 0]), np.array([[1, 1, 2]]), np.empty(0, int)])
def test_joined_paths_are_flattened(rows):
    joints, closed = np.arange(24, dtype=np.float32).reshape(4, 2, 3), np.arange(4) % 2 == 1
    keys = keys_of({"state": ["obs/joints", "obs/closed"]})
    state = keys.column("state", rows, lambda path: (joints if path == "obs/joints" else closed)[rows])
    assert np.array_equal(state, np.c_[joints.reshape(4, 6), closed][rows]) and state.dtype == np.float32
    assert keys.column_features == {"state": {"dtype": "float32", "shape": (7,), "names": None}}


def test_a_task_may_be_sentences():
    assert keys_of(task="fold it").task_path is None and keys_of(task="fold").sentences(2) == ["fold"] * 2
    assert keys_of(task=["a_b", "c"]).sentences(2) == ["a_b", "c"]
    with pytest.raises(ValueError, match="for the 3 episodes"):
        keys_of(task=["a", "b"]).sentences(3)
    assert list(map(type, keys_of(task=np.array(["a", "b"])).sentences(2))) == [str, str]


@pytest.mark.parametrize("task", [{"0": "fold it", "1": "wipe it"}, {"fold it", "wipe it"}])
def test_a_dicts_keys_or_a_sets_order_never_give_the_tasks(task):
    with pytest.raises(ValueError, match="a list of sentences"):
        keys_of(task=task).sentences(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": {"state": "obs/joint"}}, "Did you mean 'obs/joints'"),
        ({"features": {"state": "sound"}}, "no numbers or text that can be read at 'sound'"),
        ({"features": {"state": ["obs/joints", "obs/contacts"]}}, "cannot join 'obs/contacts'"),
        ({"features": {"state": []}}, "a path or a list of paths"),
        ({"features": ["obs/joints"]}, "must be a dict"),
        ({"features": {"timestamp": "timestamp"}}, "key 'timestamp' for something else"),
        ({"features": {"obs/top": "obs/joints"}}, "key 'obs/top' for something else"),
        ({"task": "obs/instruction"}, "Did you mean 'instruction'"),
        ({"task": "timestamp"}, "no text"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ff.FramefeedError, match=message):
        keys_of(**arguments)
