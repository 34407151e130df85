"""Blosc chunks, whose blocks each decode alone.

A chunk has a 16-byte header, then a u32 offset for each block, and then the blocks, which threads may have
written in any order. The library decodes only whole chunks, so a block is given a header of its own.
"""

import struct
from typing import Any, NamedTuple, Self

from framefeed.storage.source import Buffer

HEADER = struct.Struct("<BBBBIII")
_IS_COPIED, _IS_NOT_SPLIT = 0x02, 0x10


class BloscHeader(NamedTuple):
    version: int
    codec_version: int
    flags: int
    item_bytes: int
    decoded_bytes: int
    block_bytes: int
    encoded_bytes: int

    @classmethod
    def of(cls, head: Buffer, chunk_bytes: int) -> Self:
        """The header of a chunk of this size, from its first bytes. Raises ValueError if it cannot be one."""
        if chunk_bytes < HEADER.size or (header := cls(*HEADER.unpack_from(head))).version not in (1, 2):
            raise ValueError("it has no Blosc header")
        if header.encoded_bytes != chunk_bytes:
            raise ValueError(
                f"it has {chunk_bytes:,} bytes, and its Blosc header says {header.encoded_bytes:,}"
            )
        if not header.block_bytes or header.data_at + header.is_copied * header.decoded_bytes > chunk_bytes:
            raise ValueError("its Blosc header calls for more bytes than it has")
        return header

    @property
    def is_copied(self) -> bool:
        """Whether the values follow the header as they are."""
        return bool(self.flags & _IS_COPIED)

    @property
    def blocks(self) -> int:
        return 0 if self.is_copied else -(-self.decoded_bytes // self.block_bytes)

    @property
    def data_at(self) -> int:
        return HEADER.size + 4 * self.blocks

    def chunk_of_block(self, number: int, block: Buffer) -> bytes:
        """A chunk that holds only this block."""
        size = min(self.block_bytes, self.decoded_bytes - number * self.block_bytes)
        # A whole block may be split into a part for each byte of an item. A shorter last one never is.
        flags = self.flags | (_IS_NOT_SPLIT if size < self.block_bytes else 0)
        head = HEADER.pack(*self[:2], flags, self.item_bytes, size, size, HEADER.size + 4 + len(block))
        return b"".join([head, struct.pack("<I", HEADER.size + 4), block])


def decode_blosc(data: Any, limit: int) -> Buffer:
    """A whole chunk's bytes, of which there may be up to `limit`."""
    import imagecodecs

    if (size := BloscHeader.of(data, len(data)).decoded_bytes) > limit:
        raise ValueError(f"its Blosc header declares {size:,} bytes, which is more than its shape holds")
    return bytes(imagecodecs.blosc_decode(data, numthreads=1, out=size))
