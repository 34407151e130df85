"""ROS message definitions, as recorders and people's editors save them, made into decoders by rosbags."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from framefeed.formats.ros.records import Schema
from framefeed.storage.source import Buffer

MAX_ROS_SCHEMA_BYTES = 1 << 18
# rosbags writes out code for each element of a fixed array of strings or messages.
MAX_ROS_ARRAY_LENGTH = 1024
_RULE = "=" * 80


def ros_decoder(schema: Schema, is_ros1: bool) -> Callable[[Buffer], Any]:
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
        types |= get_types_from_msg(text.partition("\n")[2], definitions[0][0])
    # Some writers leave out the definitions that every ROS installation has.
    due = [name, *(used for each in types.values() for used in _types_used(each))]
    for each in due:
        if each not in types:
            standard = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST).fielddefs
            if each not in standard:
                raise ValueError(f"it lacks the definition of {each}")
            types[each] = standard[each]
            due += _types_used(standard[each])
    _check_ros_types(types)
    store = get_typestore(Stores.EMPTY)
    store.register({key: value for key, value in types.items() if key not in store.fielddefs})
    store.get_msgdef(name)
    return partial(store.deserialize_ros1 if is_ros1 else store.deserialize_cdr, typename=name)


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
                if node == Nodetype.ARRAY and not 0 < length <= (
                    1 << 31 if is_number else MAX_ROS_ARRAY_LENGTH
                ):
                    raise ValueError(f"the length of {key!r} is past the limit of {MAX_ROS_ARRAY_LENGTH}")
                if element_node == Nodetype.NAME and not takes_room(element):
                    raise ValueError(f"{key!r} is a list of empty messages")
