"""The indexes of a dataset's videos, as records that a machine's processes share.

A record has the pickle of an index's facts and of where its arrays are. The arrays are records too. Times,
frames' packets and keyframes are mostly the start of one sequence for all of a dataset's files, which is
kept once. That leaves 8 to 12 bytes a frame.
"""

import pickle
import weakref
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.stream import StreamIndex
from framefeed.lru import dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.records import Record, Records
from framefeed.storage.source import Source
from framefeed.video.index_file import ARRAYS, FORMAT
from framefeed.video.indexes import cached_stream, heed_break, peek_stream
from framefeed.video.indexing import open_claims
from framefeed.video.stream import FileStream
from framefeed.video.verifier import IndexVerifier

_SEQUENCES = ("times_ns", "packet_of_frame", "start_of_packet")
_TELLING_VALUES = 8
_FACTS = [each.name for each in fields(StreamIndex) if each.name not in ARRAYS]
_DERIVED = ("has_open_gops", "is_in_order")


def _cost(claims: IndexVerifier) -> int:
    return 3072 + claims.own_bytes


class SharedIndexes:
    """Thread-safe, survives a fork, and pickles."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._claims = ProcessLocal(partial(dataset_lru, _cost))

    def stream(self, source: Source) -> FileStream:
        """The default video stream of `source`, as it is now known."""
        if not self._records.is_shared:
            return cached_stream(source)
        at_hand, key = self._claims.get(), f"index {FORMAT} {source.identity}"
        if (claims := at_hand.peek(key)) is None:
            if (stream := peek_stream(source)) is not None:
                return stream
            try:
                claims = at_hand.get(key, partial(self._opened, source, key))
            except _NoRoomError as refusal:
                return cached_stream(source, refusal.args[0])
        return FileStream(source, claims.successor or claims)

    def _opened(self, source: Source, key: str) -> IndexVerifier:
        records = self._records
        if (record := records.get(key)) is None:
            own = open_claims(source, None)
            record = records.get(key) or _share(
                records, key, own.index, is_start_checked=own.is_start_checked
            )
            if record is None:
                raise _NoRoomError(own)
        facts, derived, places, is_start_checked = pickle.loads(record.data.data)
        memory = records.memory  # Its arrays come before it.
        index = StreamIndex(**facts | {name: np.frombuffer(memory, *each) for name, each in places.items()})
        vars(index).update(derived)
        heed_break(source, index)
        claims = IndexVerifier(index, is_start_checked=is_start_checked)
        claims.on_rebuilt = partial(_share_rebuilt, weakref.ref(records), key)
        return claims


class _NoRoomError(Exception):
    """With the claims, for this process alone to keep."""


def _share_rebuilt(records: "weakref.ref[Records]", key: str, index: StreamIndex) -> None:
    if alive := records():
        _share(alive, key, index, is_start_checked=True)


def _share(records: Records, key: str, index: StreamIndex, *, is_start_checked: bool) -> Record | None:
    places = {}
    for name in ARRAYS:
        array = np.ascontiguousarray(getattr(index, name))
        if name == "offsets" and int(array.max()) + int(index.sizes.max()) < 1 << 31:
            array = array.astype(np.int32)
        kept = _sequence(records, name, array) if name in _SEQUENCES else records.offer(None, [array.data])
        if kept is None:
            return None
        places[name] = array.dtype.str, len(array), kept.offset
    facts, derived = ({name: getattr(index, name) for name in names} for names in (_FACTS, _DERIVED))
    return records.offer(key, [pickle.dumps((facts, derived, places, is_start_checked))])


def _sequence(records: Records, name: str, array: NDArray[Any]) -> Record | None:
    """A record that begins with these values."""
    key = f"{name} {array.dtype.str} {array[:_TELLING_VALUES].tolist()}"
    if (known := records.get(key)) is not None:
        values = known.data.view(array.dtype)
        if not np.array_equal(values[: len(array)], array[: len(values)]):
            return records.offer(None, [array.data])
        if len(values) >= len(array):
            return known
    return records.offer(key, [array.data])
