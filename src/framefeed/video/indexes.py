"""The indexes of video files that are kept in memory, so that a file is not parsed again for each batch."""

import pickle
import weakref
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.stream import StreamIndex
from framefeed.errors import BadValueError, warn_of
from framefeed.lru import Lru, dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.records import Record, Records
from framefeed.storage.source import Source
from framefeed.video.containers import open_index
from framefeed.video.index_file import ARRAYS, FORMAT
from framefeed.video.stream import FileStream
from framefeed.video.verifier import IndexVerifier

FRAME_BYTES = 33
# This holds the indexes of 16 million frames.
MAX_INDEX_BYTES = 1 << 29
_OBJECT_BYTES = 4096


def index_cost(verifier: IndexVerifier) -> int:
    return verifier.nbytes + _OBJECT_BYTES


_indexes = ProcessLocal(lambda: Lru(MAX_INDEX_BYTES, index_cost))


def cut_off_error(name: str, index: StreamIndex) -> BadValueError:
    return BadValueError(
        f"{name} is cut off or damaged at byte {index.broken_at}, so it ends after "
        f"{len(index.times_ns)} frames.",
        kind="cut_short",
        file=name,
        remedy="Copy the file again if it should have more.",
    )


def _warn_if_cut_off(source: Source, index: StreamIndex) -> None:
    if index.broken_at is not None:
        warn_of(cut_off_error(source.name, index), stacklevel=5, category=RuntimeWarning)


def _opened(source: Source, stream_index: int | None, verifier: IndexVerifier | None = None) -> IndexVerifier:
    verifier = verifier or open_index(source, stream_index)
    _warn_if_cut_off(source, verifier.index)
    return verifier


def open_stream(source: Source, stream_index: int | None) -> FileStream:
    return FileStream(source, _opened(source, stream_index), stream_index)


def cached_stream(source: Source, opened: IndexVerifier | None = None) -> FileStream:
    """The default video stream of `source`, as it is now known. `opened` saves parsing it."""
    verifier = _indexes.get().get(source.identity, lambda: _opened(source, None, opened))
    return FileStream(source, verifier.successor or verifier)


def peek_stream(source: Source) -> FileStream | None:
    verifier = _indexes.get().peek(source.identity)
    return FileStream(source, verifier.successor or verifier) if verifier else None


_SEQUENCES = ("times_ns", "packet_of_frame", "start_of_packet")
_TELLING_VALUES = 8
_FACTS = [each.name for each in fields(StreamIndex) if each.name not in ARRAYS]
_DERIVED = ("has_open_gops", "is_in_order")


def _cost(verifier: IndexVerifier) -> int:
    return 3072 + verifier.own_bytes


class SharedIndexes:
    """The indexes of a dataset's videos, as records that a machine's processes share.

    A record has the pickle of an index's facts and of where its arrays are. The arrays are records too.
    Times, frames' packets and keyframes are mostly the start of one sequence for all of a dataset's files,
    which is kept once. That leaves 8 to 12 bytes a frame. It is thread-safe, survives a fork, and pickles.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._verifiers = ProcessLocal(partial(dataset_lru, _cost))

    def stream(self, source: Source) -> FileStream:
        """The default video stream of `source`, as it is now known."""
        if not self._records.is_shared:
            return cached_stream(source)
        at_hand, key = self._verifiers.get(), f"index {FORMAT} {source.identity}"
        if (verifier := at_hand.peek(key)) is None:
            if (stream := peek_stream(source)) is not None:
                return stream
            try:
                verifier = at_hand.get(key, partial(self._opened, source, key))
            except _NoRoomError as refusal:
                return cached_stream(source, refusal.args[0])
        return FileStream(source, verifier.successor or verifier)

    def _opened(self, source: Source, key: str) -> IndexVerifier:
        records = self._records
        if (record := records.get(key)) is None:
            own = open_index(source, None)
            record = records.get(key) or _share(records, key, own.index, own.is_start_checked)
            if record is None:
                raise _NoRoomError(own)
        facts, derived, places, is_start_checked = pickle.loads(record.data.data)
        memory = records.memory  # Its arrays come before it.
        index = StreamIndex(**facts | {name: np.frombuffer(memory, *each) for name, each in places.items()})
        vars(index).update(derived)
        _warn_if_cut_off(source, index)
        verifier = IndexVerifier(index, is_start_checked=is_start_checked)
        verifier.on_rebuilt = partial(_share_rebuilt, weakref.ref(records), key)
        return verifier


class _NoRoomError(Exception):
    """The shared records are full. The argument is the index's verifier, for this process alone to keep."""


def _share_rebuilt(records: "weakref.ref[Records]", key: str, index: StreamIndex) -> None:
    if alive := records():
        _share(alive, key, index, is_start_checked=True)


def _share(records: Records, key: str, index: StreamIndex, is_start_checked: bool) -> Record | None:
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
