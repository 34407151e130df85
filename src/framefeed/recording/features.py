"""Numbers from messages, picked by paths such as "/joint_states.position"."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from framefeed.errors import BadValueError
from framefeed.recording.messages import MessageError, field, field_names, optional_field

MAX_FEATURE_VALUES = 1 << 16
_STEP = re.compile(r"\.(\w+)|\[(\d{1,9})\]")
_MAX_DEPTH = 32


class FieldPath:
    """A topic and the way to numbers in its messages. The first message fixes their count and order."""

    def __init__(self, text: Any, topics: Collection[str], source: str) -> None:
        fitting = [
            topic
            for topic in topics
            if isinstance(text, str) and text.startswith(topic) and not _STEP.sub("", text[len(topic) :])
        ]
        if not fitting:
            raise BadValueError(
                f"{source}: {text!r} is not a topic followed by fields, as '/joint_states.position' and "
                f"'/pose.pose.position.x' are. The topics are {list(topics)}."
            )
        self.topic = max(fitting, key=len)
        self.text: str = text
        self._steps = [name or int(index) for name, index in _STEP.findall(text[len(self.topic) :])]
        self.names: list[str] | None = None
        """The joints, where the message lists them beside their values."""
        self.width: int | None = None

    def values(self, message: Any) -> list[float]:
        value, names = message, None
        for step in self._steps:
            if isinstance(step, str):
                parent, value = value, field(value, step)
                names = _joint_names(parent, value)
            elif _is_list(value) and step < len(value):
                value, names = self._in_order(value, names)[step], None
            else:
                raise MessageError(f"{self.text!r} asks for element {step} of something that has none such")
        numbers = list(_numbers(self._in_order(value, names), 0))
        if self.width is None:
            if not 0 < len(numbers) <= MAX_FEATURE_VALUES:
                raise MessageError(
                    f"{self.text!r} holds {len(numbers)} numbers, not 1 to {MAX_FEATURE_VALUES}"
                )
            self.width = len(numbers)
        if len(numbers) != self.width:
            raise MessageError(f"{self.text!r} holds {len(numbers)} numbers, and held {self.width} before")
        return numbers

    def _in_order(self, values: Any, names: list[str] | None) -> Any:
        """ROS lets each JointState message list the joints in an order of its own."""
        if names is None:
            return values
        if self.names is None:
            self.names = names
        if names == self.names:
            return values
        if sorted(names) != sorted(self.names) or len(set(names)) < len(names):
            raise MessageError(f"it lists the joints {names}, where an earlier message lists {self.names}")
        by_name = dict(zip(names, values))
        return [by_name[name] for name in self.names]


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, str | dict)


def _joint_names(parent: Any, values: Any) -> list[str] | None:
    names = optional_field(parent, "name")
    names = optional_field(parent, "joint_names") if names is None else names
    if _is_list(names) and _is_list(values) and 0 < len(names) == len(values):
        return [str(name) for name in names]
    return None


def _numbers(value: Any, depth: int) -> Iterator[float]:
    """The numbers in a value: a message's in the order of its fields, and JSON's by key."""
    if isinstance(value, int | float | np.number | np.bool_):
        try:
            yield float(value)
        except OverflowError:
            raise MessageError("it holds a number too large for a float") from None
    elif isinstance(value, np.ndarray):
        yield from value.tolist()
    elif depth < _MAX_DEPTH and _is_list(value):
        for element in value:
            yield from _numbers(element, depth + 1)
    elif depth < _MAX_DEPTH and (names := field_names(value)):
        # Each JSON message may order its keys differently.
        for name in sorted(names) if isinstance(value, dict) else names:
            yield from _numbers(field(value, name), depth + 1)
    else:
        raise MessageError(f"it holds {value!r:.60} where a number should be")
