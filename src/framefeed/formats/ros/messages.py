"""Message bytes to objects, by the schema in the file: protobuf, JSON, ROS 1 and ROS 2's CDR."""

import dataclasses
import json
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from framefeed.storage.source import Buffer

Decode: TypeAlias = Callable[[Buffer], Any]

MAX_ROS_SCHEMA_BYTES = 1 << 18
# rosbags writes out code for each element of a fixed array of strings or messages.
MAX_ROS_ARRAY_LENGTH = 1024
_RULE = "=" * 80
# The variable that lists the folders in which ROS 2 packages are installed.
_PREFIXES = "AMENT_PREFIX_PATH"
_INSTALLED = "installed"
"""The language of a schema that was put together from the user's .msg files."""
_TYPE_NAME = re.compile(r"\w{1,99}/msg/\w{1,99}", re.ASCII)
_FIELD_TYPE = re.compile(r"^[ \t]*(?:(\w{1,99})/(?:msg/)?)?([A-Z]\w{0,98})", re.ASCII | re.MULTILINE)
# Constants take no room in a message, and rosbags refuses some that ROS 1 allows, such as lower-case ones.
_CONSTANT = re.compile(r"^\w+ \w+ ?=.*", re.MULTILINE)
# rosbags reads ROS 1's `time` and `duration` as ROS 2's, which have signed seconds and unsigned nanoseconds.
_ROS1_TIMES = {"builtin_interfaces/msg/Time": "uint32", "builtin_interfaces/msg/Duration": "int32"}


class Schema(NamedTuple):
    """The definition of a message type, as a recording holds it."""

    name: str
    encoding: str
    data: bytes


class MessageError(Exception):
    """A message cannot be used. The caller adds the file, the topic and the message's number."""

    kind, remedy = "damaged", "Leave this part of the recording out."


class _NoFieldError(MessageError):
    kind = "missing_field"


class UnsupportedError(MessageError):
    """The message may be just as its writer meant it."""

    kind = "unsupported"

    def __init__(self, cause: str, remedy: str = "Convert the topic, or leave it out.") -> None:
        super().__init__(cause)
        self.remedy = remedy


@lru_cache(maxsize=256)
def decoder_for(schema: Schema, encoding: str) -> Decode:
    # The libraries report malformed input with errors of every kind, down to failed assertions.
    try:
        return partial(_guarded, _build(schema, encoding), schema.name or encoding)
    except Exception as error:
        return partial(_refuse, f"its schema, {schema.name!r}, cannot be used ({str(error)[:400]})")


def _guarded(decode: Decode, name: str, payload: Buffer) -> Any:
    try:
        return decode(payload)
    except Exception as error:
        raise MessageError(f"its bytes are not a whole {name} message ({error!r:.200})") from None


def _refuse(cause: str, payload: Buffer) -> Any:
    raise UnsupportedError(cause)


def _build(schema: Schema, encoding: str) -> Decode:
    if encoding == "json":
        return lambda payload: json.loads(bytes(payload))
    if encoding == "protobuf":
        return _protobuf(schema)
    # Where rosbag2 finds no definition, it writes an empty one, in the language "" or "unknown".
    languages = ("ros1msg", "ros2msg", "ros2idl", "", "unknown", _INSTALLED)
    is_ros = schema.encoding in languages or not schema.data.strip()
    if encoding in ("cdr", "ros1") and is_ros and schema.name:
        # Some converters call every channel "cdr". A ROS 1 definition can only describe ROS 1 bytes.
        if encoding == "ros1" or schema.encoding == "ros1msg":
            return _ros_decoder(schema, "ROS1_NOETIC")
        newest = _ros_decoder(schema, "LATEST")
        return newest if schema.data.strip() else partial(_by_any_distribution, schema, newest)
    raise ValueError(
        f"{encoding!r} with a {schema.encoding!r} schema is none of protobuf, JSON, ROS 1 and ROS 2's CDR"
    )


def _protobuf(schema: Schema) -> Decode:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    pool = descriptor_pool.DescriptorPool()
    files = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(schema.data).file}

    def add(name: str) -> None:
        if file := files.pop(name, None):
            for dependency in file.dependency:
                add(dependency)
            pool.Add(file)

    for name in list(files):
        add(name)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(schema.name)).FromString  # type: ignore[return-value]


def _by_any_distribution(schema: Schema, newest: Decode, payload: Buffer) -> Any:
    """A few standard types have gained fields, such as sensor_msgs/Range. Only the right one fits."""
    try:
        return newest(payload)
    except Exception:
        for distribution in ("ROS2_JAZZY", "ROS2_HUMBLE", "ROS2_FOXY"):
            with suppress(Exception):
                return _ros_decoder(schema, distribution)(payload)
        raise


@lru_cache(maxsize=256)
def _ros_decoder(schema: Schema, distribution: str) -> Decode:
    """From definitions as recorders and people's editors save them. `distribution` gives the rest."""
    from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

    if len(schema.data) > MAX_ROS_SCHEMA_BYTES:
        raise ValueError(f"it is past the limit of {MAX_ROS_SCHEMA_BYTES} bytes")
    name = _full_name(schema.name)
    types: dict[str, Any] = {}
    definitions = list(_definitions(schema.data, name))
    if schema.encoding == "ros2idl":
        for _, lines in definitions:
            # What rosidl writes has lines for the preprocessor, which rosbags does not parse.
            types |= get_types_from_idl("\n".join(line for line in lines if not line.startswith("#")))
    elif definitions:
        text = f"\n{_RULE}\n".join("\n".join([f"MSG: {each}", *lines, ""]) for each, lines in definitions)
        types |= get_types_from_msg(_CONSTANT.sub("", text.partition("\n")[2]), definitions[0][0])
    # Some writers leave out the definitions that every ROS installation has.
    due = [name, *(used for each in types.values() for used in _types_used(each))]
    for each in due:
        if each not in types:
            standard = _standard_types(distribution)
            if each not in standard:
                where = f", and no folder in ${_PREFIXES} has share/{each}.msg"
                is_sought = schema.encoding == _INSTALLED or _is_only_named(schema)
                raise ValueError(f"it lacks the definition of {each}{where * is_sought}")
            types[each] = standard[each]
            due += _types_used(standard[each])
    _check_ros_types(types)
    store = get_typestore(Stores.EMPTY)
    if distribution == "ROS1_NOETIC":
        for key, number in _ROS1_TIMES.items():
            store.fielddefs[key] = get_types_from_msg(f"{number} sec\n{number} nanosec", key)[key]
    else:
        types = {key: ([], [(n, _unsigned(kind)) for n, kind in each[1]]) for key, each in types.items()}
    store.register({key: value for key, value in types.items() if key not in store.fielddefs})
    store.get_msgdef(name)
    return partial(
        store.deserialize_ros1 if distribution == "ROS1_NOETIC" else store.deserialize_cdr, typename=name
    )


def _unsigned(kind: Any) -> Any:
    """A field's type with uint8 for byte. rosbags reads a byte as signed, which it is only in ROS 1."""
    node, detail = kind
    if isinstance(detail[0], tuple):  # An array or a sequence, with its length.
        return node, (_unsigned(detail[0]), detail[1])
    return (node, ("uint8", 0)) if detail in (("byte", 0), ("octet", 0)) else kind


@cache
def _standard_types(distribution: str) -> Mapping[str, Any]:
    from rosbags.typesys import Stores, get_typestore

    return get_typestore(Stores[distribution]).fielddefs


def _is_only_named(schema: Schema) -> bool:
    """Whether it is a ROS 2 type with no definition, as all are in SQLite bags up to Humble."""
    return not schema.data.strip() and bool(_TYPE_NAME.fullmatch(schema.name))


def installed_schemas(schemas: dict[int, Schema]) -> dict[int, Schema]:
    """For the custom types that a recording only names, their .msg files from where ROS 2 looks for them."""
    prefixes = list(filter(None, os.environ.get(_PREFIXES, "").split(os.pathsep)))
    found = {
        n: _installed(each, prefixes) for n, each in schemas.items() if prefixes and _is_only_named(each)
    }
    return {number: schema for number, schema in found.items() if schema.data}


def _installed(schema: Schema, prefixes: list[str]) -> Schema:
    texts, due = dict[str, str](), [schema.name]
    for name in due:
        if name in texts or name in _standard_types("LATEST"):
            continue
        for prefix in prefixes:
            with suppress(OSError):
                texts[name] = Path(prefix, "share", f"{name}.msg").read_text("utf-8-sig", "replace")
                own = name.partition("/")[0]
                due += [f"{package or own}/msg/{each}" for package, each in _FIELD_TYPE.findall(texts[name])]
                break
    joined = f"\n{_RULE}\n".join(f"MSG: {name}\n{text}" for name, text in texts.items())
    return Schema(schema.name, _INSTALLED, joined.encode())


def _full_name(name: str) -> str:
    package, *rest = re.split("/|::", name.strip())
    return "/".join([package, *(rest[:-1] or ["msg"]), *rest[-1:]])


def _definitions(data: bytes, name: str) -> Iterator[tuple[str, list[str]]]:
    """Each type's name and lines, whatever their ends, blanks and byte order marks."""
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8", "replace")
    lines: list[str] = []
    is_named = False
    for line in re.split("[\r\n]", text.replace("\ufeff", "").replace("\0", "")):
        # After a file with no final newline, the rule goes on from its last line.
        line = " ".join(line.removesuffix(_RULE).split())
        if title := re.fullmatch(r"(?:MSG|IDL): ?(\S+)", line):
            if lines or is_named:
                yield name, lines
            name, lines, is_named = _full_name(title[1]), [], True
        elif line.strip("="):
            lines.append(line)
    if lines or is_named:
        yield name, lines


def _types_used(definition: Any) -> Iterator[str]:
    from rosbags.interfaces import Nodetype

    for _, (node, detail) in definition[1]:
        if node in (Nodetype.ARRAY, Nodetype.SEQUENCE):
            node, detail = detail[0]
        if node == Nodetype.NAME:
            yield detail


def _check_ros_types(types: dict[str, Any]) -> None:
    """Refuse definitions that would cost time out of all proportion to their bytes."""
    from rosbags.interfaces import Nodetype

    @cache
    def takes_room(name: str) -> bool:
        if name not in types:
            return True
        fields = [kind for key, kind in types[name][1] if key != "structure_needs_at_least_one_member"]
        return any(node != Nodetype.NAME or takes_room(detail) for node, detail in fields)

    for _, fields in types.values():
        for key, (node, detail) in fields:
            if node in (Nodetype.ARRAY, Nodetype.SEQUENCE):
                (element_node, element), length = detail
                is_number = element_node == Nodetype.BASE and element[0] != "string"
                limit = 1 << 31 if is_number else MAX_ROS_ARRAY_LENGTH
                if node == Nodetype.ARRAY and not 0 < length <= limit:
                    raise ValueError(f"the length of {key!r} is past the limit of {MAX_ROS_ARRAY_LENGTH}")
                if element_node == Nodetype.NAME and not takes_room(element):
                    raise ValueError(f"{key!r} is a list of empty messages")


def field_names(message: Any) -> tuple[str, ...]:
    """In the order of the definition. Empty for anything that is not a message."""
    kind: Any = type(message)
    return tuple(message) if isinstance(message, dict) else _fields_of_type(kind)


@lru_cache(maxsize=1024)
def _fields_of_type(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):  # Constants are attributes of the class.
        return tuple(field.name for field in dataclasses.fields(kind) if field.name not in vars(kind))
    return tuple(field.name for field in kind.DESCRIPTOR.fields) if hasattr(kind, "DESCRIPTOR") else ()


@lru_cache(maxsize=1024)
def _is_protobuf(kind: Any) -> bool:
    return hasattr(kind, "HasField")


def optional_field(message: Any, name: str) -> Any:
    """None if the message has no such field, or leaves it unset. A protobuf map comes as a dict."""
    if isinstance(message, dict):
        return message.get(name)
    if not _is_protobuf(message.__class__):
        return getattr(message, name, None)
    described = message.DESCRIPTOR.fields_by_name.get(name)
    if not described or (
        described.has_presence and not described.has_default_value and not message.HasField(name)
    ):
        return None
    value = getattr(message, name)
    return dict(value) if described.message_type and isinstance(value, Mapping) else value


def field(message: Any, name: str) -> Any:
    if (value := optional_field(message, name)) is None:
        if name in (names := field_names(message)):
            raise MessageError(f"it leaves its field {name!r} unset")
        raise _NoFieldError(f"it has no field {name!r}, only {list(names)}")
    return value


def whole_field(message: Any, name: str) -> int:
    try:
        return operator.index(field(message, name))
    except TypeError:
        raise MessageError(f"its field {name!r} is not a whole number") from None


def frame_id(message: Any) -> str:
    """The frame in a ROS header or in a Foxglove message. It is empty if there is none."""
    header = optional_field(message, "header")
    name = optional_field(message if header is None else header, "frame_id")
    return name if isinstance(name, str) else ""


def capture_time_ns(message: Any) -> int:
    """The time in a ROS header, or in a Foxglove `timestamp`."""
    stamp = optional_field(optional_field(message, "header"), "stamp")
    stamp = optional_field(message, "timestamp") if stamp is None else stamp
    for seconds, nanos in (("sec", "nanosec"), ("seconds", "nanos"), ("sec", "nsec"), ("secs", "nsecs")):
        if optional_field(stamp, nanos) is not None:
            time_ns = whole_field(stamp, seconds) * 10**9 + whole_field(stamp, nanos)
            if not 0 <= time_ns < 1 << 63:
                raise MessageError(f"its capture time, {time_ns} ns, is out of range")
            return time_ns
    raise MessageError("it carries no capture time in header.stamp or timestamp")
