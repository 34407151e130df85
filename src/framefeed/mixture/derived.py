"""The columns that a mixture's file derives for a source: side files, joined columns and relative actions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadValueError
from framefeed.samples.added import Joined
from framefeed.samples.mapping import Columns
from framefeed.samples.meta import element_names

# A state as it is in the sample's own row, whatever window the state has.
_NOW = "state now"


@dataclass(frozen=True)
class Derived:
    """All are in the source's own keys, and apply in this order."""

    add: Mapping[str, str | list[str]] = field(default_factory=dict)
    """By key, a .npy file with a value for each row, or one file for each episode."""
    join: Mapping[str, list[str]] = field(default_factory=dict)
    relative: Mapping[str, str] = field(default_factory=dict)
    """From an action to the state that is subtracted from it."""
    absolute: Sequence[str] = ()
    """Joints whose names contain one of these words, in any case, stay absolute. That is lerobot's rule."""

    def applied(self, dataset: Dataset) -> Dataset:
        for columns in self.add, {key: Joined(tuple(keys)) for key, keys in self.join.items()}:
            dataset = dataset.with_columns(columns) if columns else dataset
        for action, state in self.relative.items():
            is_relative = relative_joints(dataset, action, state, self.absolute)
            dataset = dataset.with_columns({f"{_NOW} {action}": Joined((state,))})
            dataset = dataset.map_columns(Relative(action, f"{_NOW} {action}", is_relative, drops_state=True))
        return dataset


@dataclass(frozen=True)
class Relative:
    """For `map_columns`. The state has no window."""

    action: str
    state: str
    is_relative: tuple[bool, ...]
    drops_state: bool = False

    def __call__(self, batch: Columns) -> Columns:
        action, state = batch[self.action], batch.pop(self.state) if self.drops_state else batch[self.state]
        if isinstance(action, list) or isinstance(state, list):
            cause = f"{self.action!r} cannot be made relative, since a row lacks it or its state."
            raise BadValueError(cause, kind="bad_column", remedy="Leave that episode out.")
        if action.dtype.kind != "f":  # A difference may be negative, or a fraction.
            action = action.astype(np.float32)
        joints = np.flatnonzero(self.is_relative)
        now = np.zeros((len(state), len(self.is_relative)), action.dtype)
        now[:, joints] = state.reshape(len(state), -1)[:, joints]
        return batch | {self.action: action - (now[:, None] if action.ndim == 3 else now)}


def relative_joints(dataset: Dataset, action: str, state: str, absolute: Sequence[str]) -> tuple[bool, ...]:
    """For each joint of the action, whether the state's joint in the same place is to be subtracted."""
    features = dataset.features
    for key in action, state:
        if len(shape := features.get(key, {}).get("shape", ())) != 1 or shape[0] < 2:
            raise BadValueError(f"relative names {key!r:.200}, which is not one of its vectors.")
    (width,), names = features[action]["shape"], element_names(features[action])
    for word in absolute:
        if len(names) != width or not any(word.lower() in name.lower() for name in names):
            raise BadValueError(
                f"absolute has {word!r:.200}, which is in no name of a joint of {action!r}: {names}."
            )
    is_relative = [not any(word.lower() in names[n].lower() for word in absolute) for n in range(width)]
    state_names = element_names(features[state])
    for joint in np.flatnonzero(is_relative).tolist():
        is_elsewhere = (
            len(names) == width
            and names[joint] in state_names
            and state_names[joint : joint + 1] != [names[joint]]
        )
        if is_elsewhere or joint >= features[state]["shape"][0]:
            raise BadValueError(
                f"{state!r} does not have joint {joint} of {action!r} in the same place.",
                remedy="Join the state from the action's joints, or list the joint in absolute.",
            )
    return tuple(is_relative)
