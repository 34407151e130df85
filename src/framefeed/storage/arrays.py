"""A caller's array as a source of bytes: its file if it is mapped, or else its memory."""

import hashlib
import os
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.counters import Counters
from framefeed.storage.local import LocalFile
from framefeed.storage.source import Buffer, Source, SpanSource


class _InMemory(Source):
    """It holds an array, and not bytes, since helpers map a source's arrays from one shared copy."""

    def __init__(self, array: NDArray[Any], name: str, is_versioned: bool) -> None:
        self._bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.name, self.size, self.is_versioned = name, len(self._bytes), is_versioned
        digest = hashlib.sha256(self._bytes.data).hexdigest() if is_versioned else secrets.token_hex(16)
        self.identity = f"array:{digest}"

    def read(self, offset: int, length: int) -> Buffer:
        return self._bytes[offset : offset + length].data


def mapped_file(array: NDArray[Any], counters: Counters) -> Source | None:
    """The part of a file that holds just this array's values, in order, if there is one."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # The changes to a copy-on-write mapping are not in its file.
    if not (isinstance(whole, np.memmap) and whole.mode != "c" and array.flags.c_contiguous and array.size):
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    if not (whole.filename and os.path.isfile(whole.filename)):
        return None
    file = LocalFile(os.fspath(whole.filename), counters)
    if offset + array.nbytes > file.size:
        return None
    span, ends = SpanSource(file, offset, array.nbytes), (array[:1].tobytes(), array[-1:].tobytes())
    # Another file may have taken the name since the array was mapped.
    is_same = ends == (span.read(0, len(ends[0])), span.read(span.size - len(ends[1]), len(ends[1])))
    return span if is_same else None


def array_source(array: NDArray[Any], name: str, counters: Counters, is_versioned: bool) -> Source:
    """If it `is_versioned`, an array in memory is known by a digest, so that a later run finds its frames."""
    return mapped_file(array, counters) or _InMemory(array, name, is_versioned)
