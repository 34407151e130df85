"""Indexes in the user's cache folder. One that is damaged, or cannot be written, is simply built again."""

from typing import Any

import numpy as np

from framefeed.codecs.stream import CodecConfig, StreamIndex, Transport
from framefeed.pixels.picture import Orientation
from framefeed.storage.stored import IndexFormat

# Raise this when the layout changes, and when indexing the same file would give another result.
FORMAT = "v2"
UNCHECKED_FORMAT = "v1"
"""Its indexes were never held against a packet. They lack the fields from `transport` on."""
ARRAYS = {
    "offsets": "<i8",
    "times_ns": "<i8",
    "sizes": "<i4",
    "start_of_packet": "<i4",
    "packet_of_frame": "<i4",
}
_FIELDS = ("broken_at", "is_verified", "correction", "changes_frames", "starts_with_sets")


def load_index(key: str, version: str = FORMAT) -> StreamIndex | None:
    return IndexFormat(version).load(key, _parsed)


def _parsed(header: Any, data: memoryview) -> StreamIndex:
    at, arrays = 0, dict[str, Any]()
    for name, dtype in ARRAYS.items():
        arrays[name] = np.frombuffer(data, dtype, header[name], at)
        at += arrays[name].nbytes
    configs = tuple(
        CodecConfig(codec, bytes.fromhex(extra), *rest) for codec, extra, *rest in header["configs"]
    )
    starts, orientation = tuple(header["config_starts"]), Orientation(*header["orientation"])
    fields = {name: header[name] for name in (*_FIELDS, "chosen_stream") if name in header}
    transport = Transport(*header["transport"]) if header.get("transport") else None
    return StreamIndex(configs, starts, orientation, **arrays, **fields, transport=transport)


def save_index(key: str, index: StreamIndex) -> None:
    header = {name: len(getattr(index, name)) for name in ARRAYS} | {
        "configs": [(codec, bytes(extra).hex(), *rest) for codec, extra, *rest in index.configs],
        "config_starts": index.config_starts,
        **{name: getattr(index, name) for name in (*_FIELDS, "transport")},
        "orientation": [bool(each) for each in index.orientation],
    }
    if index.chosen_stream is not None:
        header["chosen_stream"] = index.chosen_stream
    arrays = (getattr(index, name).astype(dtype).tobytes() for name, dtype in ARRAYS.items())
    IndexFormat(FORMAT).save(key, header, arrays)
