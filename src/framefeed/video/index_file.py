"""Indexes in the user's cache folder. One that is damaged, or cannot be written, is simply built again."""

import hashlib
import json
import os
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from framefeed.engine.index import CodecConfig, Orientation, StreamIndex, Transport
from framefeed.storage.cache_home import cache_home

# Raise this when the layout changes, and when indexing the same file would give another result.
FORMAT = "v2"
UNCHECKED_FORMAT = "v1"
"""Its indexes were never held against a packet. They lack the fields from `transport` on."""
MAX_FOLDER_BYTES = 1 << 32
_ARRAYS = {
    "offsets": "<i8",
    "times_ns": "<i8",
    "sizes": "<i4",
    "start_of_packet": "<i4",
    "packet_of_frame": "<i4",
}
_FACTS = ("broken_at", "is_verified", "correction", "changes_frames", "starts_with_sets")
_PREFIX = struct.Struct("<II")
"""A checksum of the key and all that follows, and the length of the JSON header. The arrays come last."""


def _path(key: str, version: str = FORMAT) -> Path:
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return cache_home() / "indexes" / version / f"{digest}.index"


def load_index(key: str, version: str = FORMAT) -> StreamIndex | None:
    path = _path(key, version)
    with suppress(OSError, ValueError, TypeError, KeyError, struct.error):
        data = path.read_bytes()
        checksum, header_len = _PREFIX.unpack_from(data)
        if zlib.crc32(memoryview(data)[_PREFIX.size :], zlib.crc32(path.name.encode())) == checksum:
            with suppress(OSError):
                os.utime(path)
            return _parsed(data, header_len)
    return None


def _parsed(data: bytes, header_len: int) -> StreamIndex:
    at = _PREFIX.size + header_len
    header = json.loads(data[_PREFIX.size : at])
    arrays: dict[str, Any] = {}
    for name, dtype in _ARRAYS.items():
        arrays[name] = np.frombuffer(data, dtype, header[name], at)
        at += arrays[name].nbytes
    configs = tuple(
        CodecConfig(codec, bytes.fromhex(extra), *rest) for codec, extra, *rest in header["configs"]
    )
    starts, orientation = tuple(header["config_starts"]), Orientation(*header["orientation"])
    facts = {name: header[name] for name in _FACTS if name in header}
    transport = Transport(*header["transport"]) if header.get("transport") else None
    return StreamIndex(configs, starts, orientation, **arrays, **facts, transport=transport)


def save_index(key: str, index: StreamIndex) -> None:
    header = {name: len(getattr(index, name)) for name in _ARRAYS} | {
        "configs": [(codec, bytes(extra).hex(), *rest) for codec, extra, *rest in index.configs],
        "config_starts": index.config_starts,
        **{name: getattr(index, name) for name in (*_FACTS, "transport")},
        "orientation": [bool(each) for each in index.orientation],
    }
    text = json.dumps(header, default=int).encode()
    text += b" " * (-len(text) % 8)  # Keeps the arrays aligned.
    body = b"".join(
        [text, *(getattr(index, name).astype(dtype).tobytes() for name, dtype in _ARRAYS.items())]
    )
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_PREFIX.pack(zlib.crc32(body, zlib.crc32(path.name.encode())), len(text)) + body)
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise
        # Looking at every file is slow, so it is done about once for each 64 MiB that is written.
        if int(path.name[:8], 16) % (1 << 26) < max(len(body), 4096):
            prune(path.parent, MAX_FOLDER_BYTES)


def prune(folder: Path, limit: int) -> None:
    """Remove the files that were used longest ago, until the rest fit."""
    files = []
    for path in folder.iterdir():
        with suppress(OSError):
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
