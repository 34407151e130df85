"""A Paimon table and its companions, seen as a LeRobot v3.0 folder."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from framefeed.errors import BadValueError, MissingFileError, counted, warn_of
from framefeed.executor import default_parallelism
from framefeed.formats.lerobot.columns import integers_to_arrow
from framefeed.formats.lerobot.episodes import EpisodeTable
from framefeed.formats.lerobot.files import bad_metadata
from framefeed.formats.lerobot.layout import RowRules, TableFolder
from framefeed.formats.lerobot.libraries import library_errors
from framefeed.formats.lerobot.metadata_files import HeldFiles
from framefeed.formats.paimon.blobs import BlobFiles
from framefeed.formats.paimon.rows import PaimonRows
from framefeed.formats.paimon.snapshot import Snapshot
from framefeed.formats.paimon.warehouse import catalog_and_table, catalog_options
from framefeed.storage.remote import WAITING_THREADS
from framefeed.storage.source import Access, Source

_OPTION = "pypaimon.lerobot.{}-table"
_NEEDED, _OPTIONAL = ("info", "episodes", "tasks"), ("stats", "subtasks")
_IMPORT_AGAIN = "Import the dataset again."


class PaimonFolder(TableFolder):
    """The companions are read when it is made. Its list of episodes counts the rows that are left."""

    storage_format = "paimon"

    def __init__(self, table: Any, tag_name: str | None, access: Access) -> None:
        catalog, table = catalog_and_table(table, access)
        identifiers = _companions(table)
        frames = Snapshot(table, tag_name)
        self.name, self.is_remote = frames.name, frames.is_remote
        self.identifier: str = table.identifier.get_full_name()
        self.blobs = BlobFiles(frames, catalog_options(catalog), access)

        def read(identifier: str) -> tuple[Snapshot, Any]:
            with library_errors(f"{self.name}: its table {identifier}", self.is_remote, _IMPORT_AGAIN):
                companion = catalog.get_table(identifier)
            snapshot = Snapshot(companion, tag_name)
            return snapshot, snapshot.all_rows(
                [key for key in snapshot.schema.names if "stats/" not in key[:6]]
            )

        # In turn: pypaimon makes S3 clients as it goes, and each holds the GIL until no request is under way.
        parts = {part: read(identifier) for part, identifier in identifiers.items()}
        self.names = {part: snapshot.name for part, (snapshot, _) in parts.items()}
        """Of the companions."""
        info, listed = _object(*parts["info"]), EpisodeTable(parts["episodes"][1], self.names["episodes"])
        if not len(listed):
            raise bad_metadata(
                listed._name, " lists no episodes", "Finish the recording or the import first."
            )
        self._rows = rows = PaimonRows(frames, listed)
        self.rules = RowRules(keeps_dtypes=True, has_holes=rows.is_renumbered)
        episodes = self._episodes_left(listed)
        if rows.deleted:
            info |= {"total_frames": rows.length, "total_episodes": len(episodes)}
        self.subtasks: dict[int, str] | None = None
        if "subtasks" in parts:
            texts = _texts(*parts["subtasks"], "subtask_index")
            self.subtasks = dict(zip(texts["subtask_index"].to_pylist(), texts["task"].to_pylist()))

        files = {"info": ("info.json", json.dumps(info).encode())}
        files["episodes"] = "episodes/chunk-000/file-000.parquet", _parquet(episodes)
        files["tasks"] = "tasks.parquet", _parquet(_texts(*parts["tasks"], "task_index"))
        if "stats" in parts:
            files["stats"] = "stats.json", json.dumps(_object(*parts["stats"])).encode()
        self._meta = HeldFiles(self.name)
        for part, (path, data) in files.items():
            self._meta.add(f"meta/{path}", data, self.names[part])

    def _episodes_left(self, listed: EpisodeTable) -> Any:
        rows, name = self._rows, listed._name
        if not rows.length:
            raise bad_metadata(self.name, f" has no rows of the episodes in {name}", "Open an earlier tag.")
        if rows.deleted:
            cause = (
                f" lacks {counted(rows.deleted, 'row')} that {name} lists. The other {rows.length:,} are "
                "read, but the statistics are still those of all"
            )
            warn_of(
                bad_metadata(self.name, cause, "compute_stats() gives new ones.", "deleted_rows"),
                stacklevel=6,
            )
        if rows.unlisted:
            cause = f" has {counted(rows.unlisted, 'row')} that {name} does not list. They are not read"
            warn_of(bad_metadata(self.name, cause, "List them, or delete them.", "spare_rows"), stacklevel=6)
        return listed._with(rows.ranges)._table.take(integers_to_arrow(rows.ranges["length"].nonzero()[0]))

    def name_of(self, relative: str) -> str:
        return self.names.get(relative.removeprefix("meta/").partition(".")[0], self.name)

    def rows(self) -> PaimonRows:
        return self._rows

    def video(self, camera: str, chunk: int, file: int) -> Source:
        cause = f"{self.name} keeps no video by its chunk and file: each row says where its frame is."
        raise MissingFileError(cause, kind="missing_file", file=self.name, remedy="Use ff.PaimonDataset.")

    def _open(self, relative: str) -> Source:
        return self._meta.open(relative)

    def files_under(self, relative: str) -> list[str]:
        return self._meta.files_under(relative)

    def open_width(self) -> int:
        return WAITING_THREADS if self.is_remote else default_parallelism()


def _companions(table: Any) -> dict[str, str]:
    options: Mapping[str, str] = table.table_schema.options
    found = {part: options[key] for part in _NEEDED + _OPTIONAL if options.get(key := _OPTION.format(part))}
    if lacking := [part for part in _NEEDED if part not in found]:
        name = table.identifier.get_full_name()
        main, _, part = name.rpartition("__")
        remedy = "Import one with load_from_lerobot."
        raise BadValueError(
            f"{name} is a Paimon table with the columns {table.field_names!r:.300}, but not a LeRobot "
            f"dataset's frames: it has no option {_OPTION.format(lacking[0])}.",
            kind="wrong_format",
            file=name,
            remedy=f"Open {main}, whose {part} it holds." if main and part in _NEEDED + _OPTIONAL else remedy,
        )
    return found


def _object(snapshot: Snapshot, table: Any) -> dict[str, Any]:
    """From a row for each key, with its value as JSON."""
    found = {}
    for row in table.to_pylist():
        if not isinstance(key := row.get("key"), str) or key in found:
            raise bad_metadata(
                snapshot.name, f" has the key {key!r:.80} twice, or not as text", _IMPORT_AGAIN
            )
        try:
            found[key] = json.loads(row.get("value"))
        except (TypeError, ValueError, RecursionError):
            raise bad_metadata(
                snapshot.name, f": the value of {key!r:.80} is not JSON", _IMPORT_AGAIN
            ) from None
    return found


def _texts(snapshot: Snapshot, table: Any, number: str) -> Any:
    """Sorted by `number`, with the text as "task". That was pandas's index, which is the last column."""
    others = [key for key in table.column_names if key != number]
    if number not in table.column_names or not others:
        raise bad_metadata(snapshot.name, f" needs a column {number!r} and one of text", _IMPORT_AGAIN)
    named = number.removesuffix("_index")
    return pa.table({number: table[number], "task": table[named if named in others else others[-1]]}).sort_by(
        number
    )


def _parquet(table: Any) -> bytes:
    file = pa.BufferOutputStream()
    pq.write_table(table, file)
    return bytes(file.getvalue())
