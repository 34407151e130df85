"""Numbers from messages, picked by paths such as "/joint_states.position"."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framefeed.errors import BadTypeError, BadValueError
from framefeed.formats.ros.messages import MessageError, field, field_names, optional_field

MAX_FEATURE_VALUES = 1 << 16
_STEP = re.compile(r"\.(\w+)|\[(\d{1,9})\]")
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Latest:
    """A path whose value at a tick is that of its last message at or before the tick. Immutable; pickles.

    It is for commands and instructions that are published only when they change. Ticks before the topic's
    first message give no sample. It never ends an episode, and `tolerance_s` does not apply to it.
    """

    path: str

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise BadTypeError(
                f'Latest takes one path, such as "/gripper_cmd.data", not {self.path!r:.200}.',
                remedy="To join several, give a list with a Latest for each.",
            )


class FieldPath:
    """A topic and the way to numbers in its messages. The first message fixes their count and order."""

    def __init__(self, given: Any, topics: Collection[str], source: str) -> None:
        self.is_latest = isinstance(given, Latest)
        text = given.path if self.is_latest else given
        fitting = [
            topic
            for topic in topics
            if isinstance(text, str) and text.startswith(topic) and not _STEP.sub("", text[len(topic) :])
        ]
        if not fitting:
            raise BadValueError(
                f"{source}: {text!r} is not a topic followed by fields, as '/joint_states.position' and "
                f"'/pose.pose.position.x' are.",
                kind="missing_topic",
                file=source,
                remedy=f"The topics are {list(topics)}.",
            )
        self.topic = max(fitting, key=len)
        self.text: str = text
        self._steps = [name or int(index) for name, index in _STEP.findall(text[len(self.topic) :])]
        self.names: list[str] | None = None
        """A joint for each number, where the messages name them so."""
        self.width: int | None = None
        self._orders: dict[int, list[str]] = {}
        """The first list of joints that each step of the path met."""
        self._keys: list[list[Any]] | None = None
        """The keys of the first message's maps, in the order of their numbers."""

    def state(self) -> Any:
        """What messages have fixed so far, as JSON holds it."""
        return self.names, self.width, list(self._orders.items()), self._keys

    def restore(self, state: Any) -> None:
        self.names, self.width, orders, self._keys = state
        self._orders = dict(orders)

    def _follow(self, message: Any) -> tuple[Any, "_Joints | None"]:
        value, joints = message, None
        for position, step in enumerate(self._steps):
            if isinstance(step, str):
                if (names := _joint_names(value)) is not None:
                    joints = _Joints(names, self._orders.setdefault(position, names))
                value, joints = _child(value, step, joints)
            elif _is_list(value) and step < len(value):
                value, joints = _in_order(value[step], joints)
            else:
                raise MessageError(f"{self.text!r} asks for element {step} of something that has none such")
        return value, joints

    def values(self, message: Any) -> Any:
        value, joints = self._follow(message)
        keys: list[list[Any]] = []
        numbers = list(_numbers(value, joints, keys, 0))
        if self.width is None:
            if not 0 < len(numbers) <= MAX_FEATURE_VALUES:
                raise MessageError(
                    f"{self.text!r} holds {len(numbers)} numbers, not 1 to {MAX_FEATURE_VALUES}"
                )
            self.width, self._keys = len(numbers), keys
            if isinstance(value, _ByJoint) and len(value) == len(numbers):
                self.names = list(self._orders.values())[-1]
        if len(numbers) != self.width:
            raise MessageError(f"{self.text!r} holds {len(numbers)} numbers, and held {self.width} before")
        if keys != self._keys:
            raise MessageError(
                f"{self.text!r} has the keys {keys!r:.200}, and had {self._keys!r:.200} before"
            )
        return numbers


class TextPath(FieldPath):
    """A topic and the way to a sentence in its messages."""

    def values(self, message: Any) -> str:
        if not isinstance(value := self._follow(message)[0], str):
            held = f"the fields {names}" if (names := field_names(value)) else f"{value!r:.60}"
            raise MessageError(f"{self.text!r} holds {held} where text should be")
        return value


class _Joints(NamedTuple):
    """ROS lets each message list the joints in an order of its own, for all the lists below it."""

    listed: list[str]
    wanted: list[str]


class _ByJoint(list[Any]):
    """One element for each joint, in the wanted order."""


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, str | dict)


def _joint_names(message: Any) -> list[str] | None:
    for key in ("name", "joint_names"):
        if _is_list(names := optional_field(message, key)) and len(names):
            return [str(name) for name in names]
    return None


def _child(message: Any, name: str, joints: _Joints | None) -> tuple[Any, _Joints | None]:
    """A trajectory's points run through time, even when there are as many of them as joints."""
    value = field(message, name)
    return (value, joints) if name == "points" else _in_order(value, joints)


def _in_order(value: Any, joints: _Joints | None) -> tuple[Any, _Joints | None]:
    """The value, put in order if it has an element for each joint, and the joints for what is in it."""
    if joints is None or not _is_list(value) or len(value) != len(joints.listed):
        return value, joints
    listed, wanted = joints
    if listed == wanted:
        return _ByJoint(value), None
    if sorted(listed) != sorted(wanted) or len(set(listed)) < len(listed):
        raise MessageError(f"it lists the joints {listed}, where an earlier message lists {wanted}")
    by_name = dict(zip(listed, value))
    return _ByJoint(by_name[name] for name in wanted), None


def _numbers(value: Any, joints: _Joints | None, keys: list[list[Any]], depth: int) -> Iterator[float]:
    """The numbers in a value: a message's in the order of its fields, and a map's by key, added to `keys`."""
    if isinstance(value, int | float | np.number | np.bool_):
        try:
            yield float(value)
        except OverflowError:
            raise MessageError("it holds a number too large for a float") from None
    elif isinstance(value, np.ndarray):
        yield from value.tolist()
    elif depth < _MAX_DEPTH and _is_list(value):
        for element in value:
            yield from _numbers(*_in_order(element, joints), keys, depth + 1)
    elif depth < _MAX_DEPTH and (names := field_names(value)):
        if isinstance(value, dict):  # Each message may order its keys differently.
            keys.append(names := sorted(names))
        for name in names:
            yield from _numbers(*_child(value, name, joints), keys, depth + 1)
    else:
        raise MessageError(f"it holds {value!r:.60} where a number should be")
