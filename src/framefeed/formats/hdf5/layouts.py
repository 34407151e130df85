"""What the writers of robot data mean by a file: its episodes, and their splits, rate, task and colours."""

import json
import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from posixpath import dirname
from typing import Any

from framefeed.arguments import checked_fps
from framefeed.formats.hdf5.arrays import Array, ArrayReader
from framefeed.formats.hdf5.images import is_usual_camera
from framefeed.formats.hdf5.index import FileIndex, Value
from framefeed.formats.hdf5.library import bad_file
from framefeed.storage.source import Source
from framefeed.storage.urls import by_numbers

TASK_NAMES = ("language_instruction", "language_raw", "instruction", "task", "prompt")
_EPISODE = re.compile(r"(demo|traj|trajectory|episode|ep|trial|rollout)[_ -]?[0-9].*", re.IGNORECASE)
# Any other numbered group is an episode too, unless it is named for a part of a robot.
_PART = "(?<![a-z])(robot|arm|hand|gripper|cam|camera|sensor|joint|link|obj|object)(?![a-z])"
_NUMBERED = re.compile(f"(?!.*{_PART}).*[0-9]", re.IGNORECASE)
_ACTIONS = ("action", "actions")
_NOT_BY_STEP = re.compile(r"initial_state/.*|compress_len|vision/[^/]*/shape")
_OBSERVED = re.compile(r"(obs|observations|env_states)(/.*)?")
_ROBOTWIN_CAMERA = re.compile(r"observation/[^/]*/rgb|vision/[^/]*/colors")
_ROBOMIND_CAMERAS = "observations/rgb_images/"


@dataclass
class Episode:
    """A group, or a whole file. Its paths count from there."""

    group: str
    arrays: dict[str, Array] = field(default_factory=dict)
    own_values: dict[str, Value] = field(default_factory=dict)
    levels: list[dict[str, Value]] = field(default_factory=list)
    """The values of each group, from its own up to the file's."""

    @cached_property
    def values(self) -> dict[str, Value]:
        """Those of all the levels. The nearest holds."""
        return dict(ChainMap(*self.levels))

    @cached_property
    def lengths(self) -> dict[str, int]:
        """By path, the steps. ManiSkill and Minari store one more observation, after the last action."""
        lengths = {path: array.shape[0] for path, array in self.arrays.items()}
        if "actions" in lengths and (self.group.startswith("traj_") or "terminations" in lengths):
            for path in filter(_OBSERVED.fullmatch, lengths):
                lengths[path] -= lengths[path] == lengths["actions"] + 1
        return lengths

    @cached_property
    def usual_length(self) -> int:
        """That of its actions, or else the commonest among its cameras, or else among all its arrays."""
        actions = [path for path in _ACTIONS if path in self.arrays]
        cameras = actions or [path for path, array in self.arrays.items() if is_usual_camera(array)]
        return _commonest(self.lengths[path] for path in cameras or self.arrays)

    @property
    def fps(self) -> float | None:
        return next(filter(None, map(_fps_in, self.levels)), None)

    @property
    def task(self) -> str:
        return next(filter(None, map(_task_in, self.levels)), "")

    @cached_property
    def is_robotwin(self) -> bool:
        has_mark = self.values.get("source_format") == "RoboTwin" or "joint_action/left_arm" in self.arrays
        return has_mark and any(map(_ROBOTWIN_CAMERA.fullmatch, self.arrays))

    @cached_property
    def swapped_by(self) -> str:
        """Its writer, if that gave RGB to OpenCV's encoder, which swaps red and blue in the image files."""
        if any(path.startswith(_ROBOMIND_CAMERAS) for path in self.arrays):
            # Only its Franka and UR have one arm, and only its Frankas have this camera.
            joints = self.arrays.get("puppet/joint_position")
            has_one_arm = joints is not None and joints.shape[1:] in ((7,), (8,))
            return "" if has_one_arm or f"{_ROBOMIND_CAMERAS}camera_left" in self.arrays else "RoboMIND"
        is_compressed = self.values.get("compress") in (True, "True")
        return "RoboTwin" if self.is_robotwin else "Mobile ALOHA" if is_compressed else ""

    @property
    def is_upside_down(self) -> bool:
        return self.values.get("macros_image_convention") == "opengl"


def _fps_in(values: dict[str, Value]) -> float | None:
    settings = _json(values, "env_args")
    for find in (
        lambda: values.get("fps", values.get("frame_rate")),
        lambda: settings["env_kwargs"]["control_freq"],
        lambda: round(1 / (settings["sim_args"]["dt"] * float(settings["sim_args"]["decimation"])), 6),
    ):
        with suppress(LookupError, TypeError, ValueError, ArithmeticError):
            return checked_fps(find())
    return None


def _task_in(values: dict[str, Value]) -> str:
    found: list[Any] = [values.get(name) for name in TASK_NAMES]
    for name, key in (("problem_info", "language_instruction"), ("ep_meta", "lang"), ("instructions", 0)):
        with suppress(LookupError, TypeError):
            found.append(None if isinstance(parsed := _json(values, name), str) else parsed[key])
    return next((each for each in found if each and isinstance(each, str)), "")


def _json(values: dict[str, Value], name: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(str(values[name])) if name in values else None
    return None


def _commonest(lengths: Iterable[int]) -> int:
    return max(Counter(lengths).items(), key=lambda each: each[::-1], default=(0, 0))[0]


def _group_of(path: str, name: re.Pattern[str]) -> str | None:
    """The first group on the way to a path that has such a name."""
    parts = path.split("/")[:-1]
    return next(("/".join(parts[: n + 1]) for n, part in enumerate(parts) if name.fullmatch(part)), None)


def _episode_names(arrays: dict[str, Array]) -> re.Pattern[str] | None:
    """None if the whole file is one episode."""
    if any(_group_of(path, _EPISODE) for path in arrays):
        return _EPISODE
    inside, outside = defaultdict(list), set()
    for path, array in arrays.items():
        if group := _group_of(path, _NUMBERED):
            inside[group].append(array.shape[0])
        else:
            outside.add(array.shape[0])
    # Numbered groups may also be the parts of one episode, whose other arrays then lie beside them.
    lengths = set(map(_commonest, inside.values()))
    are_parts = len(inside) < 2 or (len(lengths) == 1 and lengths <= outside) or arrays.keys() & _ACTIONS
    return None if outside and are_parts else _NUMBERED


def episodes_in(index: FileIndex) -> list[Episode]:
    """In the order of their numbers."""
    name, episodes = _episode_names(index.arrays), dict[str, Episode]()
    outer: dict[str, dict[str, Value]] = defaultdict(dict)
    for path, array in index.arrays.items():
        if (group := _group_of(path, name) if name else "") is not None:
            episode, path = episodes.setdefault(group, Episode(group)), path[len(group) + bool(group) :]
            if all(array.shape[1:]) and not _NOT_BY_STEP.fullmatch(path):
                episode.arrays[path] = array
    for path, value in index.values.items():
        if (group := _group_of(path, name) if name else "") in episodes:
            episodes[group].own_values[path[len(group) + bool(group) :]] = value
        else:
            outer[path.rpartition("/")[0]][path.rpartition("/")[2]] = value
    for group, episode in episodes.items():
        above = ("", *accumulate(group.split("/")[:-1], "{}/{}".format))
        episode.levels = [episode.own_values, *(outer.get(each, {}) for each in reversed(above))]
    return [episodes[group] for group in sorted(episodes, key=by_numbers)]


def misnamed_episodes(index: FileIndex, episodes: list[Episode]) -> list[str]:
    """The groups beside the first episode that hold all that it holds, but are not named as episodes."""
    if not ((first := episodes[0].group) and (paths := list(episodes[0].arrays))):
        return []
    groups = {path.removesuffix(f"/{paths[0]}") for path in index.arrays} - {each.group for each in episodes}
    beside = (group for group in groups if dirname(group) == dirname(first))

    def rows(group: str) -> list[tuple[int, ...] | None]:
        arrays = (index.arrays.get(f"{group}/{path}") for path in paths)
        return [each.shape[1:] if each else None for each in arrays]

    return sorted(group for group in beside if rows(group) == rows(first))


def split_names(index: FileIndex, episodes: list[Episode]) -> list[str]:
    """robomimic's masks, and the groups that hold only some of the episodes."""
    masks = [path[5:] for path in index.arrays if path.startswith("mask/") and episodes and episodes[0].group]
    above = Counter(part for each in episodes for part in set(each.group.split("/")[:-1]))
    return [*masks, *(name for name, count in above.items() if count < len(episodes))]


def in_split(file: Source, index: FileIndex, episodes: list[Episode], split: str) -> list[Episode]:
    """`split` is among the `split_names`."""
    if (mask := index.arrays.get(f"mask/{split}")) is None:
        return [each for each in episodes if split in each.group.split("/")[:-1]]
    if mask.shape[0] and mask.dtype[1] != "S":
        raise bad_file(
            file, f"'mask/{split}' does not hold the names of episodes", "bad_metadata", "Correct it."
        )
    names = set(ArrayReader(file, mask).texts()) if mask.shape[0] else set()
    for name in sorted(names - {each.group.rpartition("/")[2] for each in episodes}):
        cause = f"'mask/{split}' names {name!r:.80}, which is not among its episodes"
        raise bad_file(
            file, cause, "bad_metadata", "Correct it, or choose with episodes= in place of split=."
        )
    return [each for each in episodes if each.group.rpartition("/")[2] in names]
