"""A LeRobot dataset in a Paimon table, with its metadata in the companion tables beside it."""

import json
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.columns.kinds import integers_to_arrow
from framefeed.errors import BadValueError, counted, warn_of
from framefeed.formats.lerobot_base.episodes import EpisodeList, sorted_episodes
from framefeed.formats.lerobot_base.files import Reporter, bad_metadata
from framefeed.formats.lerobot_base.info import checked_info
from framefeed.formats.lerobot_base.layout import Layout, Selection
from framefeed.formats.lerobot_base.libraries import TableAsDataFile, library_errors
from framefeed.formats.lerobot_base.row_locator import DataFiles
from framefeed.formats.lerobot_base.source import CameraFrames, EpisodeRows, LeRobotSource
from framefeed.formats.lerobot_base.stats import StoredStats, parse_stats
from framefeed.formats.lerobot_base.storage import Storage
from framefeed.formats.lerobot_base.tasks import TaskList
from framefeed.formats.lerobot_base.videos import Matching
from framefeed.formats.paimon.cameras import BlobFiles, PaimonCamera
from framefeed.formats.paimon.rows import PaimonRows
from framefeed.formats.paimon.snapshot import Snapshot
from framefeed.formats.paimon.warehouse import catalog_and_table, catalog_options
from framefeed.samples.source import StreamShare
from framefeed.storage.source import Access

_OPTION = "pypaimon.lerobot.{}-table"
_NEEDED, _OPTIONAL = ("info", "episodes", "tasks"), ("stats", "subtasks")
_IMPORT_AGAIN = "Import the dataset again."


class PaimonStorage(Storage):
    """The companions are read when it is made. Its list of episodes counts the rows that are left."""

    format, title = "paimon", "Paimon"
    gives_uint8_images = keeps_single_step = True  # As in pypaimon's own reader.

    def __init__(self, table: Any, tag_name: str | None, access: Access) -> None:
        catalog, table = catalog_and_table(table, access)
        identifiers = _companions(table)
        frames = Snapshot(table, tag_name)
        self.identifier: str = table.identifier.get_full_name()
        self._blobs = BlobFiles(frames, catalog_options(catalog), access)

        def read(identifier: str) -> tuple[Snapshot, Any]:
            with library_errors(f"{frames.name}: its table {identifier}", frames.is_remote, _IMPORT_AGAIN):
                companion = catalog.get_table(identifier)
            snapshot = Snapshot(companion, tag_name)
            columns = [key for key in snapshot.schema.names if not key.startswith("stats/")]
            return snapshot, snapshot.all_rows(columns)

        # In turn: pypaimon makes S3 clients as it goes, and each holds the GIL until no request is under way.
        parts = {part: read(identifier) for part, identifier in identifiers.items()}
        info, listed = _object(*parts["info"]), EpisodeList(parts["episodes"][1], parts["episodes"][0].name)
        if not len(listed):
            raise bad_metadata(listed.name, " lists no episodes", "Finish the recording or the import first.")
        self._rows = rows = PaimonRows(frames, listed)
        left = _episodes_left(rows, listed)
        if rows.deleted:
            info |= {"total_frames": rows.length, "total_episodes": len(left)}
        self._subtasks = _texts(*parts["subtasks"], "subtask") if "subtasks" in parts else None
        self._stats = (_object(*parts["stats"]), parts["stats"][0].name) if "stats" in parts else None
        tasks, info_name = TaskList(*_texts(*parts["tasks"], "task"), v3=True), parts["info"][0].name
        checked, episodes = checked_info(info, info_name), sorted_episodes(left, v3=True)
        super().__init__(Layout(frames.name, frames.is_remote, checked, info_name, episodes, tasks))

    def read_stats(self, features: Container[str]) -> StoredStats | None:
        return self._stats and StoredStats(parse_stats(*self._stats, features), bool(self._rows.deleted))

    def data_files(self) -> DataFiles:
        files = TableAsDataFile(self.layout, self._rows)
        files.has_holes = self._rows.is_renumbered
        return files

    def camera(self, key: str, rows: EpisodeRows, matching: Matching) -> CameraFrames:
        return PaimonCamera(key, self.layout, self._rows, self._blobs, rows)

    def source(
        self, selection: Selection, matching: Matching, report: Reporter, keys: Collection[str] | None
    ) -> LeRobotSource:
        keys = {*keys, "subtask_index"} if keys and "subtask" in keys else keys
        plain = super().source(selection, matching, report, keys)
        return PaimonSource(plain.rows, plain.cameras, self._rows.holes, self._subtasks)


class _Texts(NamedTuple):
    """A table of tasks or subtasks, sorted by their numbers."""

    name: str
    sentences: list[Any]
    numbers: list[Any]


class PaimonSource(LeRobotSource):
    """An episode with rows deleted from its midst is several here, so that no window spans the gap."""

    def __init__(
        self,
        stored: EpisodeRows,
        cameras: Mapping[str, CameraFrames],
        holes: IntArray,
        subtasks: _Texts | None,
    ) -> None:
        super().__init__(stored, cameras)
        selection = stored.selection
        slots = (selection.first_indexes.searchsorted(holes, "right") - 1).clip(0)
        rows = holes - selection.first_indexes[slots] + selection.edges[slots]
        is_chosen = (rows > selection.edges[slots]) & (rows < selection.edges[slots + 1])
        self.edges = np.union1d(selection.edges, rows[is_chosen])
        self._slots = selection.slots_of(self.edges[:-1])
        self.episode_numbers = selection.numbers[self._slots]
        self._subtasks: dict[int, str] | None = None
        if subtasks and "subtask_index" in self.column_keys:
            self._subtasks = dict(zip(subtasks.numbers, subtasks.sentences))
            self._subtasks_name = subtasks.name
            self.column_keys = [*self.column_keys, "subtask"]

    def load(self, episodes: IntArray) -> None:
        super().load(self._slots[episodes])

    def column(self, key: str, rows: IntArray) -> Any:
        if key != "subtask" or self._subtasks is None:
            return super().column(key, rows)
        numbers = [None if each is None else int(each) for each in super().column("subtask_index", rows)]
        if unknown := [number for number in numbers if number not in self._subtasks]:
            cause = f" lacks subtask_index {unknown[0]}, which {self.name} uses"
            raise bad_metadata(self._subtasks_name, cause, "Add it.", "unknown_task")
        return [self._subtasks[number] for number in numbers if number is not None]

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return super().tasks(rows, self._slots[episodes])

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        return super().frames(camera, rows, self._slots[episodes])


def _episodes_left(rows: PaimonRows, listed: EpisodeList) -> EpisodeList:
    name = listed.name
    if not rows.length:
        raise bad_metadata(rows.name, f" has no rows of the episodes in {name}", "Open an earlier tag.")
    if rows.deleted:
        cause = (
            f" lacks {counted(rows.deleted, 'row')} that {name} lists. The other {rows.length:,} are "
            "read, and the columns' statistics are computed from them"
        )
        warn_of(
            bad_metadata(rows.name, cause, "To read them all, open an earlier tag.", "deleted_rows"),
            stacklevel=6,
        )
    if rows.unlisted:
        cause = f" has {counted(rows.unlisted, 'row')} that {name} does not list. They are not read"
        warn_of(bad_metadata(rows.name, cause, "List them, or delete them.", "spare_rows"), stacklevel=6)
    table = listed.with_columns(rows.ranges).table
    return EpisodeList(table.take(integers_to_arrow(rows.ranges["length"].nonzero()[0])), name)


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
    """A dict, from a row for each key, with its value as JSON."""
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


def _texts(snapshot: Snapshot, table: Any, noun: str) -> _Texts:
    """Unless a column has the noun's name, the text is the last column, which was pandas's index."""
    number = f"{noun}_index"
    others = [key for key in table.column_names if key != number]
    if number not in table.column_names or not others:
        raise bad_metadata(snapshot.name, f" needs a column {number!r} and one of text", _IMPORT_AGAIN)
    table, text = table.sort_by(number), noun if noun in others else others[-1]
    return _Texts(snapshot.name, table[text].to_pylist(), table[number].to_pylist())
