"""What each video holds, kept in the user's cache folder so that no video is read twice to be counted."""

import hashlib
import os
import struct
import zlib
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from framefeed.storage.stored import IndexFormat
from framefeed.video.stream import FileStream

# Raise this when the layout changes, and when the same file would be counted otherwise.
FORMAT = IndexFormat("clips-v1")
# Those of files that have since changed or gone are kept only up to this many in all.
_MAX_RECORDS = 1 << 19
_RECORD = struct.Struct("<16sIIIId")
"""A `stamp_of`, and then the `VideoInfo`."""


class VideoInfo(NamedTuple):
    frames: int
    height: int
    width: int
    """Of the first pictures, once they are upright."""
    signature: int
    """A checksum of the packets' sizes, by which a copy of the file is known."""
    fps: float
    """The mean rate, or 0 if there is no telling."""

    @classmethod
    def of(cls, stream: FileStream) -> Self:
        sizes = np.asarray(stream.index.sizes, "<i4").tobytes()
        signature = zlib.crc32(sizes, stream.source.size & 0xFFFFFFFF)
        return cls(len(stream), *stream.upright_size, signature, stream.mean_fps)


def stamp_of(identity: str) -> bytes:
    """It stands for one version of one file."""
    return hashlib.blake2b(identity.encode(errors="backslashreplace"), digest_size=16).digest()


def catalogue_key(names: list[str]) -> str:
    """Lists of one folder's videos, such as its splits, share one."""
    return os.path.commonpath([f"/{name}" for name in (min(names), max(names))])


def load_catalogue(key: str) -> dict[bytes, VideoInfo]:
    def parse(_: object, body: memoryview) -> dict[bytes, VideoInfo]:
        # Where earlier releases counted one frame, they may have taken a thumbnail for the film.
        records = (record for record in _RECORD.iter_unpack(body) if record[1] > 1)
        return {record[0]: VideoInfo._make(record[1:]) for record in records}

    return FORMAT.load(key, parse) or {}


def save_catalogue(key: str, current: dict[bytes, VideoInfo]) -> None:
    """With whatever other processes, and other lists, have put there."""
    records = islice((current | load_catalogue(key) | current).items(), max(len(current), _MAX_RECORDS))
    FORMAT.save(key, {}, (_RECORD.pack(stamp, *info) for stamp, info in records))
