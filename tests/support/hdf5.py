"""HDF5 files in the layouts of the field's writers, made with h5py from painted frames."""

import json

import h5py
import numpy as np

from support.datasets import code
from support.media import paint
from support.recordings import image_file


def write_hdf5(path, arrays, attributes=None, **file_options):
    """`arrays` has, by path, a value, a link, or a dict of `create_dataset`'s arguments.

    `attributes` has those of each group, by its path.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", **file_options) as file:
        for name, value in arrays.items():
            if isinstance(value, dict):
                file.create_dataset(name, **value)
            else:
                file[name] = value
        for name, values in (attributes or {}).items():
            file.require_group(name).attrs.update(values)
    return path


def painted(episode, length, size=(64, 96)):
    return np.stack([paint(code(episode, frame), size) for frame in range(length)])


def actions(episode, length, width=7):
    return (100 * episode + np.arange(length)[:, None] + np.arange(width) / 8).astype(np.float32)


def opencv_jpegs(pictures):
    """As `cv2.imencode` makes of RGB, which it takes for BGR."""
    return [image_file(np.ascontiguousarray(each[..., ::-1]), "JPEG") for each in pictures]


def padded(files):
    """Mobile ALOHA's rows."""
    rows = np.array(files).view(np.uint8).reshape(len(files), -1)
    return {"data": rows, "chunks": (1, rows.shape[1])}


def variable(files, dtype="u1", **options):
    """RoboMIND's rows."""
    rows = np.empty(len(files), object)
    for number, each in enumerate(files):
        rows[number] = np.frombuffer(each, dtype)
    return {"data": rows, "dtype": h5py.vlen_dtype(dtype), **options}


def write_aloha(path, episode=0, length=12, *, compress=False, cameras=("top",), size=(64, 96)):
    """One episode, as ALOHA writes it, or with `compress` as Mobile ALOHA does."""
    pictures, state = painted(episode, length, size), actions(episode, length, 14)
    arrays = {"action": state, "observations/qpos": -state, "observations/qvel": 0 * state}
    stored = padded(opencv_jpegs(pictures)) if compress else {"data": pictures, "chunks": (1, *size, 3)}
    arrays |= {f"observations/images/{name}": stored for name in cameras}
    if compress:
        arrays |= {"base_action": state[:, :2], "compress_len": np.ones((len(cameras), length), "f4")}
    return write_hdf5(path, arrays, {"/": {"sim": False} | ({"compress": True} if compress else {})})


def write_libero(path, lengths=(12, 9), task="put the bowl on the plate", size=(64, 96), states=45):
    """One task's episodes, at 20 fps. The cameras are "obs/agentview_rgb" and "obs/eye_in_hand_rgb"."""
    arrays = {}
    for episode, length in enumerate(lengths):
        own = {
            "actions": actions(episode, length).astype("f8"),
            "dones": (np.arange(length) == length - 1).astype("u1"),
            "states": actions(episode, length, states).astype("f8"),
            "obs/joint_states": -actions(episode, length).astype("f8"),
            "obs/gripper_states": actions(episode, length, 2).astype("f8"),
            "obs/agentview_rgb": painted(episode, length, size),
            "obs/eye_in_hand_rgb": 255 - painted(episode, length, size),
        }
        arrays |= {f"data/demo_{episode}/{name}": value for name, value in own.items()}
    described = {
        "env_args": json.dumps({"env_kwargs": {"control_freq": 20}}),
        "problem_info": json.dumps({"language_instruction": task}),
        "macros_image_convention": "opengl",
    }
    return write_hdf5(path, arrays, {"data": described})
