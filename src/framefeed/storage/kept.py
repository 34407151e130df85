"""What was worked out about a file, kept between runs in the user's cache folder: a header and flat arrays.

A record takes its place in one step, so processes may share the folder. One that is damaged, or cannot be
written, is simply worked out again.
"""

import hashlib
import json
import os
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from framefeed.storage.cache_home import cache_home

T = TypeVar("T")

MAX_FOLDER_BYTES = 1 << 32
_PREFIX = struct.Struct("<II")
"""A checksum of the file's name and all that follows, and the length of the JSON header."""


def kept_path(folder: str, key: str) -> Path:
    """`folder` names the kind of record and its version. `key` holds the identity of all that it rests on."""
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return cache_home().joinpath("indexes", folder, f"{digest}.index")


def load(path: Path, parse: Callable[[Any, memoryview], T]) -> T | None:
    """`parse` gets the header, and the bytes after it, which are aligned to 8."""
    with suppress(OSError, ValueError, TypeError, LookupError, struct.error):
        data = memoryview(path.read_bytes())
        checksum, header_len = _PREFIX.unpack_from(data)
        if zlib.crc32(data[_PREFIX.size :], zlib.crc32(path.name.encode())) == checksum:
            with suppress(OSError):
                os.utime(path)
            end = _PREFIX.size + header_len
            return parse(json.loads(bytes(data[_PREFIX.size : end])), data[end:])
    return None


def save(path: Path, header: Mapping[str, Any], parts: Iterable[bytes]) -> None:
    text = json.dumps(header, default=int).encode()
    text += b" " * (-len(text) % 8)
    body = b"".join([text, *parts])
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_PREFIX.pack(zlib.crc32(body, zlib.crc32(path.name.encode())), len(text)))
                file.write(body)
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
