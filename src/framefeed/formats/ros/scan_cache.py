"""What reading a recording found out, kept between runs: the records, and that of a file's layout."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.formats.ros.layout import Cut, Layout
from framefeed.formats.ros.records import Channel, Definitions, Places, Schema, interned, merged
from framefeed.formats.ros.summary import IndexedLayout
from framefeed.storage import kept
from framefeed.storage.read_only import lies_in
from framefeed.storage.source import Source
from framefeed.storage.versions import FileVersion

# Raise this when a record's layout changes, and when scanning or aligning the same files would give another
# result.
FOLDER = "recordings-v1"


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
    return kept.load(kept.kept_path(FOLDER, f"{kind}|{key}"), _parsed) if key else None


def _parsed(header: Any, data: memoryview) -> Record:
    arrays, at = [], 0
    for dtype, shape in header.pop("arrays"):
        arrays.append(np.frombuffer(data, dtype, prod(shape), at).reshape(shape).copy())
        at += arrays[-1].nbytes
    return Record(header, arrays)


def save_record(
    kind: str, key: str | None, header: Mapping[str, Any], arrays: list[NDArray[Any]], recording: str
) -> None:
    path = kept.kept_path(FOLDER, f"{kind}|{key}")
    if key and not lies_in(path, recording):
        shapes = [(each.dtype.str, each.shape) for each in arrays]
        kept.save(path, {**header, "arrays": shapes}, (each.tobytes() for each in arrays))


def save_layout(key: str | None, layout: Layout, places: Mapping[int, Places], recording: str) -> None:
    """`places` is by channel. That of a scanned file has them all."""
    schemas = layout.definitions.schemas
    header = {
        "schemas": [(number, each.name, each.encoding) for number, each in schemas.items()],
        "channels": list(layout.definitions.channels.items()),
        "used_channels": sorted(layout.used_channels),
        "placed_channels": list(places),
        "is_scanned": layout.is_scanned,
        "cut": layout.cut,
        "fault": layout.fault,
    }
    texts = [np.frombuffer(each.data, np.uint8) for each in schemas.values()]
    columns: Iterable[NDArray[Any]] = (column for each in places.values() for column in each)
    save_record("layout", key, header, [layout.chunk_ranges, *texts, *columns], recording)


class KeptLayout(Layout):
    def __init__(self, source: Source, record: Record) -> None:
        header, arrays = record.header, iter(record.arrays)
        self._source = source
        self.chunk_ranges = next(arrays)
        self.definitions = Definitions(
            {n: interned(Schema(name, form, next(arrays).tobytes())) for n, name, form in header["schemas"]},
            {number: Channel(*fields) for number, fields in header["channels"]},
        )
        self.used_channels = set(header["used_channels"])
        self.kept_places = {
            n: Places(next(arrays), next(arrays), next(arrays)) for n in header["placed_channels"]
        }
        self.is_scanned, self.fault = header["is_scanned"], header["fault"]
        self.cut = header["cut"] and Cut(*header["cut"])

    @cached_property
    def _indexed(self) -> IndexedLayout:
        return IndexedLayout(self._source)

    def places(self, channel_id: int) -> Places:
        if channel_id in self.kept_places:
            return self.kept_places[channel_id]
        return merged([]) if self.is_scanned else self._indexed.places(channel_id)
