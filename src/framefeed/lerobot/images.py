"""Cameras stored as image files inside Parquet, as streams in which every row is a keyframe."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.image_codec import is_whole
from framefeed.engine.index import CodecConfig, Gop, Packets, Places, Stream
from framefeed.errors import BadValueError
from framefeed.executor import Lane, call
from framefeed.lerobot.places import DataFile
from framefeed.lerobot.selection import Selection
from framefeed.lerobot.table import Table
from framefeed.loading.samples import StreamShare, places_by_value
from framefeed.lru import Lru
from framefeed.process import ProcessLocal

# Parquet cannot give one row by itself, so whole row groups of encoded images are kept, up to this size.
MAX_GROUP_BYTES = 1 << 30
_GROUPS_AT_ONCE = 8

_groups: ProcessLocal[Lru[Any]] = ProcessLocal(
    lambda: Lru(MAX_GROUP_BYTES, lambda array: 4096 + array.nbytes)
)
# For each column of a file, the rows whose images have proved whole.
_vouched: ProcessLocal[Lru[NDArray[np.bool_]]] = ProcessLocal(
    lambda: Lru(1 << 26, lambda rows: 512 + len(rows))
)


class _ImageStream(Stream):
    def __init__(self, file: DataFile, key: str) -> None:
        self._file = file
        self._key = key
        self.name = file.parquet.name
        self.released_identity = f"{file.parquet.identity}#{key}"
        self.identity = f"{self.released_identity}|checked"

    def __len__(self) -> int:
        return int(self._file.group_edges[-1])

    def locate(self, frame_ids: IntArray) -> Places:
        return frame_ids, frame_ids

    def gop(self, frame_id: int) -> Gop:
        return Gop(frame_id, 1, frame_id, frame_id + 1)

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        if self._file.parquet.is_remote:
            for group in {self._group_of(row) for row, _ in spans}:
                if _groups.get().peek((self.identity, group)) is None:
                    # A failure here is met again, and reported, by the thread that needs the image.
                    call(Lane("images", _GROUPS_AT_ONCE), partial(self._fetch_group, group))
        return [partial(self._image, row) for row, _ in spans]

    def vouch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], bool]]:
        """Those releases filled in an image that stops early."""
        sound = _vouched.get().get(self.identity, lambda: np.zeros(len(self), bool))
        return [partial(self._vouch, sound, row) for row, _ in spans]

    def _vouch(self, sound: NDArray[np.bool_], row: int) -> bool:
        sound[row] = sound[row] or is_whole(self._image(row).data[0])
        return bool(sound[row])

    def _fetch_group(self, group: int) -> None:
        self._images(group)

    def _group_of(self, row: int) -> int:
        return int(self._file.group_edges.searchsorted(row, "right")) - 1

    def _images(self, group: int) -> Any:
        return _groups.get().get((self.identity, group), partial(self._read_group, group))

    def _image(self, row: int) -> Packets:
        group = self._group_of(row)
        image = self._images(group)[row - int(self._file.group_edges[group])]
        if not image.is_valid:
            cause = f"{self.name}, row {row}: the image's bytes are not in the file."
            raise BadValueError(cause, kind="no_frame", file=self.name, remedy="Embed them.")
        return Packets(CodecConfig("image"), [memoryview(image.as_buffer())])

    def _read_group(self, group: int) -> Any:
        column = self._file.parquet.read([self._key], [group])[self._key]
        if pa.types.is_struct(column.type) and (field := column.type.get_field_index("bytes")) >= 0:
            column = column.flatten()[field]
        if not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
            cause = f"{self.name}: the column holds {column.type}, not images."
            raise BadValueError(cause, kind="bad_column", file=self.name, remedy="Correct its dtype.")
        return column


class ImageCamera:
    def __init__(self, key: str, selection: Selection, table: Table) -> None:
        self._key = key
        self._selection = selection
        self._table = table

    @property
    def file_of_slot(self) -> IntArray:
        return self._table.places.file_of_slot

    def stream(self, slot: int) -> Stream:
        return _ImageStream(self._table.file(slot), self._key)

    def shares(self, rows: IntArray, slots: IntArray) -> Iterator[StreamShare]:
        """The frames of these rows, whose episodes are `slots`, file by file."""
        stored = self._table.places
        file_rows = rows - self._selection.edges[slots] + stored.start_of_slot[slots]
        for places in places_by_value(stored.file_of_slot[slots]):
            yield StreamShare(self.stream(int(slots[places[0]])), file_rows[places], places)
