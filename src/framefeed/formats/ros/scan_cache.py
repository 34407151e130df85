"""The cache of scans: what reading a recording found out, stored between runs."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.storage.local import FileVersion
from framefeed.storage.source import Source
from framefeed.storage.stored import IndexFormat, lies_in

# Raise this when a record's layout changes, or a scan of the same files would give another result.
# Alignments have a version of their own.
FORMAT = IndexFormat("recordings-v1")


class Record(NamedTuple):
    header: dict[str, Any]
    """Anything that JSON holds."""
    arrays: list[NDArray[Any]]


def key_of(source: Source) -> str | None:
    """None if nothing will tell, in a later run, that the bytes are the same."""
    if not source.is_versioned:
        return None
    if source.is_remote or (file := FileVersion.at_start_of(source.identity)) is None:
        return source.identity
    # A file's times move in steps, of two seconds on some disks, so they can miss a prompt rewrite.
    fingerprint = file.fingerprint()
    return fingerprint and f"{source.identity}|{fingerprint}"


def load_record(kind: str, key: str | None) -> Record | None:
    return FORMAT.load(f"{kind}|{key}", _parsed) if key else None


def _parsed(header: Any, data: memoryview) -> Record:
    arrays, at = [], 0
    for dtype, shape in header.pop("arrays"):
        arrays.append(np.frombuffer(data, dtype, prod(shape), at).reshape(shape).copy())
        at += arrays[-1].nbytes
    return Record(header, arrays)


def save_record(
    kind: str, key: str | None, header: Mapping[str, Any], arrays: list[NDArray[Any]], recording: str
) -> None:
    if key and not lies_in(FORMAT.path(f"{kind}|{key}"), recording):
        shapes = [(each.dtype.str, each.shape) for each in arrays]
        FORMAT.save(f"{kind}|{key}", {**header, "arrays": shapes}, (each.tobytes() for each in arrays))
