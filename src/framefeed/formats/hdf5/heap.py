"""HDF5's global heap, which holds the entries of an array whose rows differ in length.

Such a row is a `POINTER`. It names a collection: a header of 16 bytes, and then objects, each of which is a
header of 16 bytes and its data, padded to a multiple of 8.
"""

import struct

import numpy as np

from framefeed.storage.source import Buffer

POINTER = np.dtype([("count", "<u4"), ("address", "<u8"), ("number", "<u4")])
HEADER_BYTES = 16
_SIGNATURE = b"GCOL\x01"
_OBJECT = struct.Struct("<H6xQ")
# HDF5 lets a collection grow to this size to take in further objects.
_SHARED_BYTES = 1 << 16


def likely_bytes(number: int, size: int) -> int:
    """How much of its collection is almost sure to reach the end of an object of this number and size."""
    return max(2 * HEADER_BYTES + size, 0 if number == 1 else _SHARED_BYTES)


def collection_bytes(head: Buffer) -> int:
    """A collection's size, from its first bytes. It is 0 if they are not those of a collection."""
    return int.from_bytes(head[8:HEADER_BYTES], "little") if head[:5] == _SIGNATURE else 0


def heap_objects(head: Buffer) -> dict[int, memoryview]:
    """By number, the objects that lie whole within these first bytes of a collection."""
    data, position, found = memoryview(head)[: collection_bytes(head)], HEADER_BYTES, {}
    while position + HEADER_BYTES <= len(data):
        number, size = _OBJECT.unpack_from(data, position)
        position += HEADER_BYTES
        if not number or number in found or position + size > len(data):  # Number 0 is the free space.
            break
        found[number] = data[position : position + size]
        position += size + -size % 8
    return found


def is_sound(collection: Buffer) -> bool:
    """Whether each object leads on to the next. The HDF5 library loops for ever at one that does not."""
    position = HEADER_BYTES
    while position + HEADER_BYTES <= len(collection):
        number, size = _OBJECT.unpack_from(collection, position)
        if not (step := HEADER_BYTES + size + -size % 8 if number else size):
            return False
        position += step
    return position <= len(collection)
