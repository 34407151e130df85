"""lerobot's Lance layout: the usual meta/, with the rows in frames.lance and the MP4s in videos.lance."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.errors import BadValueError, FramefeedError, MissingFileError
from framefeed.formats.lance.blob import BLOB_COLUMN, LanceBlob
from framefeed.formats.lance.table import LanceTable
from framefeed.formats.lerobot.columns import arrow_to_numpy
from framefeed.formats.lerobot.files import bad_metadata, read_json
from framefeed.formats.lerobot.layout import RowRules, TableFolder
from framefeed.formats.lerobot.libraries import TableRows
from framefeed.formats.lerobot.metadata_files import HeldFiles
from framefeed.storage.byte_cache import CachedSource
from framefeed.storage.options import remote_options
from framefeed.storage.source import Access, Folder, Source, changed_error
from framefeed.storage.urls import scheme_of

# A group of images is read whole.
_IMAGE_GROUP_ROWS = 64
_CONVERT_AGAIN = "Convert the dataset again."


def lance_or(folder: Folder, access: Access) -> Folder:
    """The dataset in Lance tables, if that is what the folder holds, or else the folder."""
    try:
        info = read_json(folder.open("meta/info.json"))
    except MissingFileError:
        return folder if scheme_of(folder.name) == "hf" else _without_meta_folder(folder, access)
    except BadValueError:  # It is for the metadata to complain.
        return folder
    said = info.get("storage_format")
    # The first converters did not say so.
    is_unmarked = said is None and _has(folder, "frames.lance") and not _has(folder, "data")
    return LanceFolder(folder, folder, info, access) if said == "lance" or is_unmarked else folder


def _has(folder: Folder, name: str) -> bool:
    return not folder.is_remote and os.path.isdir(f"{folder.name}/{name}")


def _without_meta_folder(folder: Folder, access: Access) -> Folder:
    """lerobot needs no meta/ in a bucket, since it reads the copy in meta.lance."""
    versions = []
    with suppress(FramefeedError):
        versions = folder.files_under("meta.lance/_versions")
    if not any(name.endswith(".manifest") for name in versions):
        return folder
    table = LanceTable(
        folder.name, "meta", remote_options(access.storage_options) if folder.is_remote else None
    )
    _require_columns(table, "path", "data")
    rows = table.use(lambda t: t.search().select(["path", "data"]).to_list())
    meta = HeldFiles(folder.name)
    for row in rows:
        meta.add(f"meta/{row['path']}", row["data"] or b"", f"{table.name}, row {row['path']!r}")
    return LanceFolder(folder, meta, read_json(meta.open("meta/info.json")), access)


def _require_columns(table: LanceTable, *columns: str) -> None:
    names = table.use(lambda t: t.schema.names)
    if lacking := [column for column in columns if column not in names]:
        cause = f" is not lerobot's: it has the columns {names!r:.300}, and no {lacking[0]!r}"
        raise bad_metadata(table.name, cause, _CONVERT_AGAIN, "wrong_format")


class LanceFolder(TableFolder):
    storage_format = "lance"

    def __init__(self, folder: Folder, meta: Folder, info: Mapping[str, Any], access: Access) -> None:
        self.name, self.is_remote, self.why_partial = folder.name, folder.is_remote, folder.why_partial
        self._meta, self._width, self._counters = meta, folder.open_width, access.counters
        self._remote = remote_options(access.storage_options) if folder.is_remote else None
        self._features = info.get("features")
        self._rows: _Frames | None = None
        self._videos: _Videos | None = None

    def pin(self, camera: str | None) -> None:
        if camera:
            self._videos = self._videos or _Videos(LanceTable(self.name, "videos", self._remote))
        else:
            # lerobot's Lance reader gives numbers as they are stored, whatever is declared.
            self.rules = RowRules(keeps_dtypes=True, dtypes=_number_types(self.rows().schema))

    def rows(self) -> "_Frames":
        assert isinstance(self._features, dict)
        self._rows = self._rows or _Frames(LanceTable(self.name, "frames", self._remote), self._features)
        return self._rows

    def video(self, camera: str, chunk: int, file: int) -> Source:
        assert self._videos
        blob = self._videos.blob(camera, chunk, file, self._counters)
        return (
            CachedSource(blob, self._remote.disk_cache)
            if self._remote and self._remote.disk_cache != 0
            else blob
        )

    def _open(self, relative: str) -> Source:
        return self._meta.open(relative)

    def files_under(self, relative: str) -> list[str]:
        return self._meta.files_under(relative) if relative.startswith("meta") else []

    def open_width(self) -> int:
        return self._width()


class _Frames(TableRows):
    """Under the features' own names, where the table has an underscore for each dot."""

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

    def _read(self, columns: Sequence[str], first: int, stop: int) -> Any:
        stored = [key.replace(".", "_") for key in columns]
        table = self._table.use(
            lambda t: t.search().select(stored).offset(first).limit(stop - first).to_arrow()
        )
        if table.num_rows != stop - first:
            raise changed_error(self.name)
        schema = pa.schema(map(self.schema.field, columns))
        return table.select(stored).rename_columns(columns).cast(schema)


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

    def __init__(self, table: LanceTable) -> None:
        columns = ["video_key", "chunk_index", "file_index", BLOB_COLUMN]
        _require_columns(table, *columns)
        if BLOB_COLUMN not in table.use(lambda t: t.blob_columns()):
            cause = f": {BLOB_COLUMN!r} is not a blob column, so no part of a video can be read by itself"
            raise bad_metadata(table.name, cause, _CONVERT_AGAIN, "wrong_format")
        self._table = table
        self._by_camera: dict[str, IntArray] = table.use(
            lambda t: _by_camera(t.search().select(columns).with_row_id(True).to_arrow())
        )

    def blob(self, camera: str, chunk: int, file: int, counters: Counters) -> Source:
        name = f"{self._table.name}[{camera}/chunk-{chunk:03d}/file-{file:03d}]"
        places, row_ids, sizes = self._by_camera.get(camera, np.empty((3, 0), np.int64))
        first, stop = places.searchsorted([chunk << 32 | file, (chunk << 32 | file) + 1]).tolist()
        if first == stop:
            cause = f"{name}: the table has no such video."
            raise MissingFileError(cause, kind="missing_file", file=name, remedy=_CONVERT_AGAIN)
        if stop - first > 1:
            raise bad_metadata(name, f": the table has {stop - first} such videos", "Keep one.", "damaged")
        return LanceBlob(self._table, name, int(row_ids[first]), int(sizes[first]), counters)


def _by_camera(listed: Any) -> dict[str, IntArray]:
    """Each camera's (chunk, file) as one sorted number, the row ids and the sizes."""
    columns = {key: listed[key] for key in ("video_key", "chunk_index", "file_index", "_rowid")}
    whole = pa.table(columns | {"size": listed.flatten()[f"{BLOB_COLUMN}.size"]}).drop_null()
    chunks, files, row_ids, sizes = (
        arrow_to_numpy(column.cast(pa.int64()).combine_chunks()) for column in whole.columns[1:]
    )
    rows, keys = np.stack([chunks << 32 | files, row_ids, sizes]), np.array(whole["video_key"].to_pylist())
    order = rows[0].argsort()
    return {key: rows[:, order[keys[order] == key]] for key in set(keys.tolist())}
