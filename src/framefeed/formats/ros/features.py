"""Numbers from messages, picked by paths such as "/joint_states.position".

Note [Names]
Many messages say by a string what they describe, and not by its place: /tf has a transform for each frame, in
any order and from several publishers. A name in brackets chooses by that string, as in
"/tf.transforms[gripper].transform", "/joint_states.position[elbow]" and "/poses[left].pose". Ticks then take
only the messages that have it. A path that meets several names in one place jumps between things, and is
refused, unless "[*]" follows that place to say that any will do.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from framefeed.errors import BadTypeError, BadValueError
from framefeed.formats.ros.messages import MessageError, field, field_names, frame_id, optional_field

MAX_FEATURE_VALUES = 1 << 16
_BARE_NAME = r"[A-Za-z_/][\w/.-]*"
_NAME = rf'{_BARE_NAME}|"[^"]*"'
_STEP = re.compile(rf"\.(\w+)|\[(\d{{1,9}})\]|\[(\*|(?:{_NAME})(?:, ?(?:{_NAME}))*)\]")
_ANY: tuple[str, ...] = ()
# The fields whose text names a thing, those whose text does not, and those that list the names of things.
_NAMING = re.compile(r"(.*_)?(id|name|frame|ns|link|joint|side|arm|hand|robot|sensor|camera|device|serial)")
_DESCRIBING = re.compile(r"(.*_)?(status|state|mode|message|text|description|value|units?)")
_LISTING = re.compile(r"(.*_)?(names?|ids|keys|labels|joints|links|frames)")
_CHILD = "child_frame_id"
# So many names with none repeated are serial numbers of the messages.
_LEAST_SERIALS = 5
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Latest:
    """A path whose value at a tick is that of its last message at or before the tick. Immutable; pickles.

    It is for commands and instructions that are published only when they change. Ticks before the topic's
    first message give no sample. Its silence makes no gap, and `tolerance_s` does not apply to it. But where
    the recording shows that one of its messages may be lost, the ticks up to the next one are a gap.

    Args:
        path: A topic and fields, such as "/gripper_cmd.data".

    Raises:
        TypeError: `path` is not a string.
    """

    path: str

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise BadTypeError(
                f'Latest takes one path, such as "/gripper_cmd.data", not {self.path!r:.200}.',
                remedy="To join several, give a list with a Latest for each.",
            )


class AbsentError(MessageError):
    """A message lacks the name that a path chooses. `names` are those that it has."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(f"it has only the names {names!r:.200}")
        self.names = names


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
        found = list(_STEP.finditer(text, len(self.topic)))
        self._steps = list(map(_step, found))
        self._offsets = [*(each.start() for each in found), len(text)]
        """Where each step begins in the text."""
        self._choosing_steps = max(
            (n + 1 for n, s in enumerate(self._steps) if isinstance(s, tuple) and s), default=0
        )
        self.series: str = text[: self._offsets[self._choosing_steps]]
        """The part of the text that says which messages count: the topic, and steps up to the last name."""
        self._steady_steps = {
            position: step
            for position, (before, step) in enumerate(pairwise([None, *self._steps, ""]))
            if isinstance(step, str) and before not in (_ANY, "header")
        }
        """The positions at which names must not change, each with the field that is taken next."""
        self._names_seen: dict[tuple[int, str], tuple[Counter[str], bool]] = {}
        """By position and field: the names met in this recording, and whether all recordings must agree."""
        self._fixed: dict[str, str] = {}
        """The names that earlier recordings had."""
        self.names: list[str] | None = None
        """A joint for each number, where the messages name them so."""
        self.width: int | None = None
        self._orders: dict[int, list[str]] = {}
        """The first list of joints that each step of the path met."""
        self._keys: list[list[Any]] | None = None
        """The keys of the first message's maps, in the order of their numbers."""

    def state(self) -> Any:
        """What messages have fixed so far, as JSON holds it."""
        return self.names, self.width, list(self._orders.items()), self._keys, self._fixed

    def restore(self, state: Any) -> None:
        self.names, self.width, orders, self._keys, self._fixed = state
        self._orders = dict(orders)

    def chosen(self, message: Any) -> list[Any]:
        """The message and its parts on the way to the last name, or an `AbsentError`."""
        return [value for value, _, _ in self._walk(message, self._steps[: self._choosing_steps])]

    def _walk(self, message: Any, steps: list[Any]) -> Iterator[tuple[Any, "_Joints | None", bool]]:
        """Before each step and after the last: the value, its joints, and whether it is a list's element."""
        value, joints, is_element = message, None, False
        for position, step in enumerate(steps):
            yield value, joints, is_element
            following = steps[position + 1] if position + 1 < len(steps) else None
            if isinstance(step, str):
                if position in self._steady_steps and (names := _listed_names(value, step)) is not None:
                    joints = _Joints(names, self._orders.setdefault(position, names))
                is_chosen_from = following and isinstance(following, tuple)
                value, joints = (
                    (field(value, step), joints) if is_chosen_from else _child(value, step, joints)
                )
                is_element = False
            elif isinstance(step, int):
                if not (_is_list(value) and step < len(value)):
                    raise MessageError(
                        f"{self.text!r} asks for element {step} of something that has none such"
                    )
                (value, joints), is_element = _in_order(value[step], joints), True
            elif step and _is_list(value):
                value, joints, is_element = *_element_named(step, value, joints), True
            elif isinstance(value, dict) and len(step) == 1 and step[0] in value:
                value = value[step[0]]
            elif step:
                own, listed = _names_in(value, is_element), _listed_names(value, "") or []
                if not (_is_named(step, own) or {*step} <= {*listed}):
                    raise AbsentError([*own.values(), *listed])
        yield value, joints, is_element

    def _follow(self, message: Any) -> tuple[Any, "_Joints | None"]:
        walked = list(self._walk(message, self._steps))
        for position, step in self._steady_steps.items():
            value, _, is_element = walked[position]
            if position == len(self._steps) and isinstance(value, list | float):  # Numbers have no names.
                continue
            for key, name in _names_in(value, is_element).items():
                if key != step and (is_element or self._is_identifying(key)):
                    if (position, key) not in self._names_seen:
                        is_lasting = is_element or ("frame" in key and self._compares_frames(value))
                        self._names_seen[position, key] = Counter(), is_lasting
                    self._names_seen[position, key][0][name] += 1
        return walked[-1][:2]

    def _is_identifying(self, key: str) -> bool:
        """Whether this field of a message, which is no list's element, says what the path reads of."""
        return True

    def _compares_frames(self, message: Any) -> bool:
        """Whether numbers mean the same only in the same frame. Those of joints have names of their own."""
        return _listed_names(message, "") is None

    def check_names(self, recording: str) -> None:
        """Refuse a path that has jumped between things, once a recording is read. See Note [Names]."""
        met, self._names_seen = self._names_seen, {}
        for (position, key), (counts, is_lasting) in met.items():
            is_id = key.endswith("id") and "frame" not in key
            is_serial = counts.total() == len(counts) >= (2 if is_id else _LEAST_SERIALS)
            if is_serial and not (position and isinstance(self._steps[position - 1], int)):
                continue
            names = list(counts)
            if is_lasting:
                names = list(dict.fromkeys([self._fixed.setdefault(f"{position} {key}", names[0]), *names]))
            if len(names) > 1:
                child = list(met[position, _CHILD][0])[:1] if (position, _CHILD) in met else []
                raise self._jump_error(recording, position, key, names, child)

    def _jump_error(
        self, recording: str, position: int, key: str, names: list[str], child: list[str]
    ) -> BadValueError:
        at = self._offsets[position]
        # A name takes the place of a position in a list, or of the names that proved too few.
        step = self._steps[position - 1] if position else ""
        begin = at if isinstance(step, str) else self._offsets[position - 1]
        chosen = dict.fromkeys([*(step if isinstance(step, tuple) else ()), *child, names[0]])
        listed = ", ".join(name if re.fullmatch(_BARE_NAME, name) else f'"{name}"' for name in chosen)
        return BadValueError(
            f"{recording}: {self.text!r} jumps between things: their {key} is one of {names!r:.200}.",
            kind="ambiguous_path",
            file=recording,
            remedy=f"Choose one by its name, as in '{self.text[:begin]}[{listed}]{self.text[at:]}'. "
            f"If any of them will do, give '{self.text[:at]}[*]{self.text[at:]}'.",
        )

    def values(self, message: Any) -> Any:
        value, joints = self._follow(message)
        keys: list[list[Any]] = []
        is_plain = isinstance(value, list) and {*map(type, value)} == {float}
        numbers = value if is_plain else list(_numbers(value, joints, keys, 0))
        if self.width is None:
            if not 0 < len(numbers) <= MAX_FEATURE_VALUES:
                raise MessageError(
                    f"{self.text!r} holds {len(numbers)} numbers, not 1 to {MAX_FEATURE_VALUES}"
                )
            self.width, self._keys = len(numbers), keys
            if isinstance(value, _ByJoint) and len(value) == len(numbers):
                self.names = list(self._orders.values())[-1]
            elif len(numbers) == 1 and self._steps and isinstance(last := self._steps[-1], tuple) and last:
                self.names = [last[0]]
        if len(numbers) != self.width:
            raise MessageError(f"{self.text!r} holds {len(numbers)} numbers, and held {self.width} before")
        if keys != self._keys:
            raise MessageError(
                f"{self.text!r} has the keys {keys!r:.200}, and had {self._keys!r:.200} before"
            )
        return numbers


class TextPath(FieldPath):
    """A topic and the way to a sentence in its messages."""

    def _is_identifying(self, key: str) -> bool:
        """The name or id of a sentence changes with it."""
        return key.rpartition("_")[2] not in ("id", "name") or "frame" in key

    def values(self, message: Any) -> str:
        if not isinstance(value := self._follow(message)[0], str):
            held = f"the fields {list(names)}" if (names := field_names(value)) else f"{value!r:.60}"
            raise MessageError(f"{self.text!r} holds {held} where text should be")
        return value


class CameraPath(FieldPath):
    """A camera's topic, and perhaps a frame id that chooses among its messages."""

    def __init__(self, given: str, topics: Collection[str], source: str) -> None:
        super().__init__(given, topics, source)
        if not all(isinstance(step, tuple) for step in self._steps):
            raise BadValueError(f"{source}: a camera is a topic, and perhaps a [frame id], not {given!r}.")

    def _is_identifying(self, key: str) -> bool:
        return key == "frame_id"

    def _compares_frames(self, message: Any) -> bool:
        return False

    def values(self, message: Any) -> None:
        self._follow(message)

    def steady_frame_id(self) -> str:
        """Before `check_names`: the one frame id that several messages have shown, or else ""."""
        counts, _ = self._names_seen.get((len(self._steps), "frame_id"), (Counter(), False))
        return next(iter(counts)) if len(counts) == 1 < counts.total() else ""


def _step(found: re.Match[str]) -> str | int | tuple[str, ...]:
    """A field, a position, or names."""
    if found[3]:
        return tuple(name.strip('"') for name in re.findall(_NAME, found[3]))
    return found[1] or int(found[2])


@lru_cache(maxsize=1024)
def _matching(pattern: re.Pattern[str], keys: tuple[Any, ...]) -> list[str]:
    """The fields whose names fit, in snake case or in camel case."""
    texts = (key for key in keys if isinstance(key, str))
    return [key for key in texts if pattern.fullmatch(re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower())]


def _names_in(message: Any, is_element: bool) -> dict[str, str]:
    """The names by which a message says what it describes, by field. See Note [Names]."""
    if not (keys := field_names(message)):
        return {}
    found = {key: optional_field(message, key) for key in _matching(_NAMING, keys)}
    if "header" in keys:
        found["frame_id"] = frame_id(message)
    if not is_element:
        return {key: name for key, name in found.items() if isinstance(name, str) and name}
    if not any(isinstance(name, str) for key, name in found.items() if key != "frame_id"):
        # In a list, any other text tells the elements apart.
        others = {
            key: optional_field(message, key) for key in keys if key not in _matching(_DESCRIBING, keys)
        }
        found |= {key: name for key, name in others.items() if isinstance(name, str)}
    return {key: str(name) for key, name in found.items() if type(name) in (str, int) and name != ""}


def _is_named(wanted: tuple[str, ...], names: dict[str, str]) -> bool:
    """A transform goes by its child frame. Its parent only narrows the choice."""
    return {*wanted} <= {*names.values()} and names.get(_CHILD, wanted[0]) in wanted


def _element_named(
    wanted: tuple[str, ...], elements: Any, joints: "_Joints | None"
) -> tuple[Any, "_Joints | None"]:
    if joints and len(joints.listed) == len(elements):
        every, joints = [{"name": name} for name in joints.listed], None
    else:
        every = [_names_in(each, True) for each in elements]
    matches = [at for at, names in enumerate(every) if _is_named(wanted, names)]
    if len(matches) > 1:
        raise MessageError(
            f"it has several elements named {', '.join(wanted)}: {[every[at] for at in matches]!r:.200}"
        )
    if not matches:
        raise AbsentError([name for names in every for name in names.values()])
    return elements[matches[0]], joints


class _Joints(NamedTuple):
    """ROS lets each message list the joints in an order of its own, for all the lists below it."""

    listed: list[str]
    wanted: list[str]


class _ByJoint(list[Any]):
    """One element for each joint, in the wanted order."""


def _is_list(value: Any) -> bool:
    if isinstance(value, list):
        return True
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, str | dict)


@lru_cache(maxsize=1024)
def _listing_keys(keys: tuple[Any, ...], step: str) -> list[str]:
    """The fields that may list names, with the likeliest first: "link_names" goes with "link_poses"."""
    stem = f"{step.partition('_')[0]}_"
    return sorted(
        _matching(_LISTING, keys), key=lambda k: (not k.startswith(stem), k != "name", k != "joint_names")
    )


def _listed_names(message: Any, step: str) -> list[str] | None:
    """The names of the elements in a message's lists."""
    for key in _listing_keys(field_names(message), step):
        names = optional_field(message, key)
        if _is_list(names) and len(names) and (key in ("name", "joint_names") or isinstance(names[0], str)):
            return list(map(str, names))
    return None


def _child(message: Any, name: str, joints: _Joints | None) -> tuple[Any, _Joints | None]:
    """A trajectory's points run through time, even when there are as many of them as joints."""
    value = field(message, name)
    return (value, joints) if name == "points" else _in_order(value, joints)


def _in_order(value: Any, joints: _Joints | None) -> tuple[Any, _Joints | None]:
    """The value, put in order if it has an element for each joint, and the joints for what is in it."""
    if joints is None or not _is_list(value) or len(value) != len(joints.listed):
        return value, joints
    (listed, wanted), value = joints, value.tolist() if isinstance(value, np.ndarray) else value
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
            keys.append(sorted(names))
        for name in keys[-1] if isinstance(value, dict) else names:
            yield from _numbers(*_child(value, name, joints), keys, depth + 1)
    else:
        raise MessageError(f"it holds {value!r:.60} where a number should be")
