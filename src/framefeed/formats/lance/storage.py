"""lerobot's Lance layout: the usual meta/, with the rows in frames.lance and the MP4s in videos.lance."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.columns.kinds import arrow_to_numpy, integers_to_arrow
from framefeed.counters import Counters
from framefeed.errors import FramefeedError, MissingFileError
from framefeed.formats.lance.table import BLOB_COLUMN, LanceBlob, LanceTable
from framefeed.formats.lerobot_base.files import bad_metadata
from framefeed.formats.lerobot_base.info import Info
from framefeed.formats.lerobot_base.layout import numbered_files
from framefeed.formats.lerobot_base.libraries import TableAsDataFile, TableRows
from framefeed.formats.lerobot_base.row_locator import DataFiles, whole_numbers
from framefeed.formats.lerobot_base.storage import MetaFolderStorage
from framefeed.formats.lerobot_base.videos import VideoFiles
from framefeed.lru import Lru, dataset_lru
from framefeed.process import ProcessLocal
from framefeed.storage.byte_cache import CachedSource
from framefeed.storage.given import MemorySource
from framefeed.storage.options import RemoteOptions, remote_options
from framefeed.storage.source import Access, Folder, Source, changed_error
from framefeed.storage.urls import scheme_of

# A group of images is read whole.
_IMAGE_GROUP_ROWS = 64
_ROW_ID = "_rowid"
_CONVERT_AGAIN = "Convert the dataset again."


def is_lance(folder: Folder, info: Info) -> bool:
    def has(name: str) -> bool:
        return not folder.is_remote and os.path.isdir(f"{folder.name}/{name}")

    # The first converters did not say so.
    said = info.get("storage_format")
    return said == "lance" or (said is None and has("frames.lance") and not has("data"))


def has_meta_table(folder: Folder) -> bool:
    """lerobot needs no meta/ in a bucket, since it reads the copy in meta.lance."""
    with suppress(FramefeedError):
        versions = [] if scheme_of(folder.name) == "hf" else folder.files_under("meta.lance/_versions")
        return any(name.endswith(".manifest") for name in versions)
    return False


def _options_of(folder: Folder, access: Access) -> RemoteOptions | None:
    return remote_options(access.storage_options) if folder.is_remote else None


class MetaTable(Folder):
    """The files of meta/, each of which is a row of meta.lance."""

    def __init__(self, root: Folder, access: Access) -> None:
        self.name, self.is_remote = root.name, root.is_remote
        table = LanceTable(root.name, "meta", _options_of(root, access))
        _require_columns(table, "path", "data")
        self._files: dict[str, Source] = {}
        for row in table.use(lambda t: t.search().select(["path", "data"]).to_list()):
            name = f"{table.name}, row {row['path']!r}"
            self._files[f"meta/{row['path']}"] = MemorySource(row["data"] or b"", name, name, Counters())

    def _open(self, relative: str) -> Source:
        if relative not in self._files:
            cause = f"{self.name} has nothing that stands for {relative}."
            raise MissingFileError(cause, kind="missing_file", file=self.name, remedy="Restore its tables.")
        return self._files[relative]

    def files_under(self, relative: str) -> list[str]:
        return sorted(name for name in self._files if name.startswith(f"{relative}/".lstrip("/")))


def _require_columns(table: LanceTable, *columns: str) -> None:
    names = table.use(lambda t: t.schema.names)
    if lacking := [column for column in columns if column not in names]:
        cause = f" is not lerobot's: it has the columns {names!r:.300}, and no {lacking[0]!r}"
        raise bad_metadata(table.name, cause, _CONVERT_AGAIN, "wrong_format")


class LanceStorage(MetaFolderStorage):
    """Each table is opened when it is first needed, so the metadata alone needs no lancedb."""

    format = "lance"

    def __init__(self, folder: Folder, info: Info, access: Access) -> None:
        self._counters = access.counters
        self._remote = _options_of(folder, access)
        self._frames: _Frames | None = None
        self._videos: _Videos | None = None
        super().__init__(folder, info)

    @property
    def title(self) -> str:
        return f"{super().title} in Lance"

    def data_files(self) -> DataFiles:
        layout = self.layout
        if self._frames is None:
            self._frames = _Frames(LanceTable(layout.name, "frames", self._remote), layout.info["features"])
        files = TableAsDataFile(layout, self._frames)
        # lerobot's Lance reader gives numbers as they are stored, whatever is declared.
        files.dtypes = _number_types(self._frames.schema)
        return files

    def video_files(self, stored_key: str) -> VideoFiles:
        if self._videos is None:
            self._videos = _Videos(LanceTable(self.layout.name, "videos", self._remote), self._counters)
        pairs, of_episode = numbered_files(self.layout, stored_key)
        return VideoFiles(of_episode, partial(self._videos.open, stored_key, pairs))

    def first_missing_file(self, positions: IntArray) -> str | None:
        names = ["frames", "videos"] if self.layout.video_keys else ["frames"]
        tables = (f"{self.layout.name}/{name}.lance" for name in names)
        return next((path for path in tables if not os.path.isdir(path)), None)


class _Frames(TableRows):
    """The rows, under the features' own names, where the table has an underscore for each dot."""

    def __init__(self, table: LanceTable, features: Mapping[str, Any]) -> None:
        _require_columns(table, "episode_index")
        self.name, self.identity, self.is_remote = table.name, table.identity, table.remote is not None
        self._table = table
        length, stored = table.use(lambda t: (t.count_rows(), t.schema))
        has_images = any(feature["dtype"] == "image" for feature in features.values())
        super().__init__(length, _IMAGE_GROUP_ROWS if has_images else None)
        keys = {key.replace(".", "_"): key for key in features}
        fields = [field.with_name(keys.get(field.name, field.name)) for field in stored]
        self.schema = pa.schema([_with_json_calls(field) for field in fields])
        step = next((key for key in ("index", "frame_index") if key in stored.names), None)
        self._order = ["episode_index", step] if step else []
        """The columns that put the rows in order. `update` moves the rows that it changes to the end."""
        self._runs: ProcessLocal[Lru[IntArray]] = ProcessLocal(partial(dataset_lru, attrgetter("nbytes")))

    def _read(self, columns: Sequence[str], first: int, stop: int) -> Any:
        stored, positions = [key.replace(".", "_") for key in columns], np.arange(first, stop)
        wanted = list(dict.fromkeys([*stored, *self._order[-1:]]))
        table = self._table.use(
            lambda t: t.search().select(wanted).with_row_id(True).offset(first).limit(stop - first).to_arrow()
        )
        if table.num_rows != stop - first:
            raise changed_error(self.name)
        indexes = whole_numbers(table, "index", self.name) if "index" in self._order else positions[:0]
        if self._order and not np.array_equal(indexes, positions):
            table = self._in_order(table, wanted, positions)
        schema = pa.schema(map(self.schema.field, columns))
        return table.select(stored).rename_columns(columns).cast(schema)

    def _in_order(self, table: Any, columns: list[str], positions: IntArray) -> Any:
        """The rows that belong at these positions, in place of those that lie there."""
        starts, first_ids = self._runs.get().get(None, self._sorted_runs)
        runs = starts.searchsorted(positions, "right") - 1
        row_ids = first_ids[runs] + positions - starts[runs]
        if np.array_equal(whole_numbers(table, _ROW_ID, self.name), row_ids):
            return table
        table = self._table.use(
            lambda t: t.take_row_ids(row_ids.tolist(), with_row_id=True).select(columns).to_arrow()
        )
        order = (found := whole_numbers(table, _ROW_ID, self.name)).argsort()
        if not np.array_equal(found[order], np.sort(row_ids)):
            raise changed_error(self.name)
        return table.take(integers_to_arrow(order[found[order].searchsorted(row_ids)]))

    def _sorted_runs(self) -> IntArray:
        """With the rows in order, where each run of consecutive row ids starts, and its first id."""
        table = self._table.use(lambda t: t.search().select(self._order).with_row_id(True).to_arrow())
        episodes, steps, row_ids = (whole_numbers(table, key, self.name) for key in (*self._order, _ROW_ID))
        is_global = "index" in self._order and len(np.unique(steps)) == len(steps)
        row_ids = row_ids[steps.argsort() if is_global else np.lexsort((steps, episodes))]
        starts = np.flatnonzero(np.diff(row_ids, prepend=-2) != 1)
        return np.stack([starts, row_ids[starts]])


def _number_types(schema: Any) -> dict[str, str]:
    found = {}
    for field in schema:
        kind = field.type
        while hasattr(kind, "storage_type") or hasattr(kind, "value_type"):
            kind = kind.storage_type if hasattr(kind, "storage_type") else kind.value_type
        if pa.types.is_floating(kind) or pa.types.is_integer(kind):
            found[field.name] = f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind)
    return found


def _with_json_calls(field: Any) -> Any:
    """The converter stores a language row's tool calls as plain text, where Parquet marks them as JSON."""
    if not (pa.types.is_list(field.type) and pa.types.is_struct(row := field.type.value_type)):
        return field
    as_text = "tool_calls", pa.list_(pa.string())
    parts = [
        part.with_type(pa.list_(pa.json_())) if (part.name, part.type) == as_text else part for part in row
    ]
    return field.with_type(pa.list_(pa.struct(parts)))


class _Videos:
    """Which row holds each MP4."""

    def __init__(self, table: LanceTable, counters: Counters) -> None:
        columns = ["video_key", "chunk_index", "file_index", BLOB_COLUMN]
        _require_columns(table, *columns)
        if BLOB_COLUMN not in table.use(lambda t: t.blob_columns()):
            cause = f": {BLOB_COLUMN!r} is not a blob column, so no part of a video can be read by itself"
            raise bad_metadata(table.name, cause, _CONVERT_AGAIN, "wrong_format")
        self._table, self._counters = table, counters
        self._by_camera: dict[str, IntArray] = table.use(
            lambda t: _by_camera(t.search().select(columns).with_row_id(True).to_arrow())
        )

    def open(self, camera: str, pairs: IntArray, number: int) -> Source:
        """`pairs` has the chunk and file of each of the camera's videos."""
        chunk, file = pairs[number].tolist()
        name = f"{self._table.name}[{camera}/chunk-{chunk:03d}/file-{file:03d}]"
        places, row_ids, sizes = self._by_camera.get(camera, np.empty((3, 0), np.int64))
        first, stop = places.searchsorted([chunk << 32 | file, (chunk << 32 | file) + 1]).tolist()
        if first == stop:
            cause = f"{name}: the table has no such video."
            raise MissingFileError(cause, kind="missing_file", file=name, remedy=_CONVERT_AGAIN)
        if stop - first > 1:
            raise bad_metadata(name, f": the table has {stop - first} such videos", "Keep one.", "damaged")
        blob = LanceBlob(self._table, name, int(row_ids[first]), int(sizes[first]), self._counters)
        remote = self._table.remote
        return CachedSource(blob, remote.disk_cache) if remote and remote.disk_cache != 0 else blob


def _by_camera(listed: Any) -> dict[str, IntArray]:
    """Each camera's (chunk, file) as one sorted number, the row ids and the sizes."""
    columns = {key: listed[key] for key in ("video_key", "chunk_index", "file_index", _ROW_ID)}
    whole = pa.table(columns | {"size": listed.flatten()[f"{BLOB_COLUMN}.size"]}).drop_null()
    chunks, files, row_ids, sizes = (
        arrow_to_numpy(column.cast(pa.int64()).combine_chunks()) for column in whole.columns[1:]
    )
    rows, keys = np.stack([chunks << 32 | files, row_ids, sizes]), np.array(whole["video_key"].to_pylist())
    order = rows[0].argsort()
    return {key: rows[:, order[keys[order] == key]] for key in set(keys.tolist())}
