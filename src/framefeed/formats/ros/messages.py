"""Message bytes to objects, by the schema in the file: protobuf, JSON, ROS 1 and ROS 2's CDR."""

import dataclasses
import json
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, TypeAlias

from framefeed.formats.ros.records import Schema
from framefeed.formats.ros.ros_schemas import ros_decoder
from framefeed.storage.source import Buffer

Decode: TypeAlias = Callable[[Buffer], Any]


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
        return partial(_refuse, f"its schema, {schema.name!r}, cannot be used ({str(error)[:200]})")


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
    if encoding in ("cdr", "ros1") and schema.encoding in ("ros1msg", "ros2msg", "ros2idl"):
        # Some converters call every channel "cdr". A ROS 1 definition can only describe ROS 1 bytes.
        return ros_decoder(schema, encoding == "ros1" or schema.encoding == "ros1msg")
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


def field_names(message: Any) -> list[str]:
    """In the order of the definition. Empty for anything that is not a message."""
    if isinstance(message, dict):
        return list(message)
    if dataclasses.is_dataclass(message):
        constant = getattr(type(message), "__dict__", {})
        return [field.name for field in dataclasses.fields(message) if field.name not in constant]
    return [field.name for field in message.DESCRIPTOR.fields] if hasattr(message, "DESCRIPTOR") else []


def optional_field(message: Any, name: str) -> Any:
    """None if the message has no such field, or leaves it unset. A protobuf map comes as a dict."""
    if isinstance(message, dict):
        return message.get(name)
    if not hasattr(type(message), "HasField"):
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
        raise _NoFieldError(f"it has no field {name!r}, only {names}")
    return value


def whole_field(message: Any, name: str) -> int:
    try:
        return operator.index(field(message, name))
    except TypeError:
        raise MessageError(f"its field {name!r} is not a whole number") from None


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
