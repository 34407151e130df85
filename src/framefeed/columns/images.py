"""A column of image files, as a stream in which every row is a keyframe."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import pyarrow as pa

from framefeed.codecs.stream import CodecConfig, Packets
from framefeed.columns.image_ranges import ImageRanges, find_ranges
from framefeed.columns.parquet import RowFile
from framefeed.engine.fetch import fetch_ranges
from framefeed.engine.stills import StillStream
from framefeed.errors import BadValueError
from framefeed.executor import ThreadPool, call, result_of
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.records import Records
from framefeed.storage.source import Buffer

# Whole row groups of encoded images are kept, up to this size, where they are remote or have no ranges.
MAX_GROUP_BYTES = 1 << 30
# The others stay only for the threads that were waiting for them.
_PASSING_GROUP_BYTES = 1 << 24
# Decode threads only wait for these, and so can give way to an earlier batch.
_DOWNLOADS = ThreadPool("images", 8)
PATIENCE_S = 30.0


def _group_cost(images: Any) -> int:
    return 4096 + int(images.nbytes)


_groups: ProcessLocal[Lru[Any]] = ProcessLocal(lambda: Lru(MAX_GROUP_BYTES, _group_cost))
_passing: ProcessLocal[Lru[Any]] = ProcessLocal(
    lambda: Lru(min(MAX_GROUP_BYTES, _PASSING_GROUP_BYTES), _group_cost)
)


class ImageColumn(StillStream):
    """`ranges` keeps where each image lies in the file, for all of the machine's processes."""

    def __init__(self, file: RowFile, key: str, ranges: Records) -> None:
        self._file, self._key, self._ranges = file, key, ranges
        self.name = file.name
        self.released_identity = f"{file.identity}#{key}"
        self.identity = f"{self.released_identity}|checked"

    def __len__(self) -> int:
        return self._file.row_count

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        places = {row: place for row, _ in spans if (place := self._place(row))}
        fetches: dict[int, Callable[[], Packets]] = {}
        if (source := self._file.source) and places:
            reads = fetch_ranges(source, (place.ranges for place in places.values()))
            fetches = {row: partial(_from_place, places[row], read) for row, read in zip(places, reads)}
        downloads: dict[int, Future[None]] = {}
        if self._file.is_remote:
            for group in {self._group_of(row) for row, _ in spans if row not in places}:
                if _groups.get().peek((self.identity, group)) is None:
                    downloads[group] = call(_DOWNLOADS, partial(self._fetch_group, group)).future
        return [fetches.get(row) or partial(self._image, row, downloads) for row, _ in spans]

    def _place(self, row: int) -> ImageRanges | None:
        """None where the image must, or had better, come from its whole row group."""
        group = self._group_of(row)
        if self._file.source is None or _groups.get().peek((self.identity, group)) is not None:
            return None
        record = self._ranges.get(f"{self.identity} {group}")
        place = record and ImageRanges(record.data, row - self._file.group_edges.item(group))
        return place if place and place.pieces else None

    def _fetch_group(self, group: int) -> None:
        """One process fetches a remote group whole, and the others then find its images' ranges."""
        if _groups.get().peek((self.identity, group)) is None:
            with self._ranges.turn_to_make(f"{self.identity} {group}", PATIENCE_S) as ranges:
                if not ranges:
                    self._images(group)

    @property
    def has_paths(self) -> bool:
        """Whether some rows may name an image file, in place of holding one."""
        schema, at = self._file.schema, self._file.schema.get_field_index(self._key)
        if at < 0 or not pa.types.is_struct(kind := schema.field(at).type):
            return at >= 0 and _is_text(kind)
        has_path, has_bytes = (kind.get_field_index(name) >= 0 for name in ("path", "bytes"))
        return has_path and (not has_bytes or self._file.has_nulls(f"{self._key}.bytes"))

    def path(self, row: int) -> str | None:
        """The file that a row names, unless it holds the image itself."""
        group = self._group_of(row)
        paths = _groups.get().get((self.identity, group, "paths"), partial(self._read_paths, group))
        path: str | None = paths[row - self._file.group_edges.item(group)].as_py()
        return path

    def _read_paths(self, group: int) -> Any:
        column = self._file.read([self._key], [group])[self._key]
        fields = {"path": column}
        if pa.types.is_struct(column.type):
            fields = dict(zip((each.name for each in column.type), column.flatten()))
        paths = fields["path"].to_pylist() if _is_text(fields["path"].type) else [None] * len(column)
        is_held = fields["bytes"].is_valid().to_pylist() if "bytes" in fields else [False] * len(column)
        return pa.array([None if held else path for held, path in zip(is_held, paths)], pa.large_string())

    def _group_of(self, row: int) -> int:
        return int(self._file.group_edges.searchsorted(row, "right")) - 1

    def _images(self, group: int) -> Any:
        if (images := _groups.get().peek((self.identity, group))) is not None:
            return images
        return _passing.get().get((self.identity, group), partial(self._read_group, group))

    def _image(self, row: int, downloads: dict[int, Future[None]]) -> Packets:
        source, group = self._file.source, self._group_of(row)
        if group in downloads:
            result_of(downloads[group])
        if source and (place := self._place(row)):  # Its group has been read since the read was planned.
            return _from_place(place, fetch_ranges(source, [place.ranges])[0])
        if self._file.is_remote and _groups.get().peek((self.identity, group)) is None:
            images = result_of(call(_DOWNLOADS, partial(self._images, group)).future)
        else:
            images = self._images(group)
        image = images[row - int(self._file.group_edges[group])]
        if not image.is_valid:
            cause = f"{self.name}, row {row}: the image's bytes are not in the file."
            raise BadValueError(cause, kind="no_frame", file=self.name, remedy="Embed them.")
        return Packets(CodecConfig("image"), [memoryview(image.as_buffer())])

    def _read_group(self, group: int) -> Any:
        table, stored = self._file.read_with_bytes(self._key, group)
        column, key = table[self._key], f"{self.identity} {group}"
        if pa.types.is_struct(column.type) and (field := column.type.get_field_index("bytes")) >= 0:
            column = column.flatten()[field]
        if not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
            cause = f"{self.name}: the column holds {column.type}, not images."
            raise BadValueError(cause, kind="bad_column", file=self.name, remedy="Correct its dtype.")
        has_ranges = stored and (
            self._ranges.get(key) or self._ranges.offer(key, find_ranges(column, *stored))
        )
        if self._file.is_remote or not has_ranges:
            _groups.get().add((self.identity, group), column)
        return column


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _from_place(place: ImageRanges, read: Callable[[], list[Buffer]]) -> Packets:
    return Packets(CodecConfig("image"), [memoryview(place.image(read()))])
