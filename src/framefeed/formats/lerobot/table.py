"""The rows of the chosen episodes. Each row group is read when a batch first needs it, once on a machine."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError, errors_at, errors_within
from framefeed.executor import CancellableLock
from framefeed.formats.lerobot.columns import NumberColumn, Numbers, ObjectColumn, new_column
from framefeed.formats.lerobot.doubts import Doubt, OnDoubt, WarnOnce
from framefeed.formats.lerobot.layout import row_rules
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.places import DataFile, Places
from framefeed.formats.lerobot.row_checks import RowChecks
from framefeed.formats.lerobot.row_reader import REQUIRED, Found, RowReader
from framefeed.formats.lerobot.rows import Located, Rows, row_bytes
from framefeed.formats.lerobot.selection import Selection
from framefeed.formats.lerobot.tasks import EpisodeTasks
from framefeed.process import ProcessLocal
from framefeed.samples.meta import POLICY_INPUTS
from framefeed.samples.source import places_by_value
from framefeed.storage.records import Records

# Any other column that a file lacks is None in its items, as in lerobot.
_NEEDED = ("timestamp", "episode_index", *POLICY_INPUTS)
# For estimates: of a frame in a video's index, of a value that is no number, and of an episode's part of a
# footer, for each column.
_FRAME_BYTES, _OBJECT_BYTES, _CHUNK_BYTES = 12, 16, 128
_FILE_BYTES = 512
_USUAL_IMAGE_BYTES = 480 * 640 * 3
_FRAMES_IN_A_FILE = 1 << 16
_FILES_AT_ONCE = 64
_ROWS_AT_ONCE = 1 << 20
_REMEMBERED_ROWS = 1 << 12


def _records_for(meta: Metadata, selection: Selection, columns: dict[str, Any]) -> Records:
    """For the rows, the footers of their files, and the indexes of the videos."""
    rows, episodes = int(selection.edges[-1]), len(selection.numbers)
    frames = min(meta.total_frames, max(rows, episodes * _FRAMES_IN_A_FILE)) if meta._v3 else rows
    objects = sum(isinstance(each, ObjectColumn) for each in columns.values())
    count = episodes * (1 + len(meta.video_keys))
    expected = (
        (rows + 8 * episodes) * (row_bytes(columns) + objects * _OBJECT_BYTES)
        + frames * len(meta.video_keys) * _FRAME_BYTES
        + episodes * len(meta.features) * _CHUNK_BYTES
        + count * _FILE_BYTES
    )
    layout = [(key, type(each).__name__, vars(each)) for key, each in columns.items()]
    subject = f"{meta._folder.name} {layout} {np.__version__} {pa.__version__}"
    return Records(subject, expected, count, meta._folder.name)


def _image_records_for(meta: Metadata, selection: Selection) -> Records:
    """For the places of images. Those that Parquet has compressed are kept whole, so it may grow large."""
    shapes = [meta.features[key]["shape"] for key in meta.image_keys]
    image_bytes = sum(
        math.prod(each) if min(side or 0 for side in each or [0]) > 0 else _USUAL_IMAGE_BYTES
        for each in shapes
    )
    rows, name = int(selection.edges[-1]), meta._folder.name
    count = len(shapes) * (len(selection.numbers) + rows // 64)
    return Records(f"{name} images", min(rows * image_bytes, 1 << 38), count, name, on_disk=True)


class Table:
    """Thread-safe. The rows are in `records`, where a forked child or a pickle finds them again.

    A fault in one episode's rows is an error for that episode alone. Each process checks each episode that
    it uses, whichever process read it.
    """

    def __init__(self, meta: Metadata, selection: Selection, on_doubt: OnDoubt | None = None) -> None:
        self._folder, self._episodes_name = meta._folder, meta.episodes._name
        self.selection, self.on_doubt = selection, on_doubt or WarnOnce()
        features = {key: value for key, value in meta.features.items() if key not in meta.camera_keys}
        rules = row_rules(self._folder)
        features |= {
            key: features[key] | {"dtype": rules.dtypes[key]} for key in features.keys() & rules.dtypes
        }
        self._declares_tasks = "task_index" in features
        features |= {key: {"dtype": dtype, "shape": (1,)} for key, dtype in REQUIRED.items()}
        self.columns: dict[str, NumberColumn | ObjectColumn] = {}
        for key, feature in features.items():
            with errors_within(f"{meta._info_name}, feature {key!r}", file=meta._info_name):
                self.columns[key] = new_column(feature, rules.keeps_dtypes)
        self.records = _records_for(meta, selection, self.columns)
        self.image_records = _image_records_for(meta, selection)
        self.places = Places(meta, selection, self.on_doubt, self.records)
        self.tasks = EpisodeTasks(meta.tasks, meta.episodes, selection.positions)
        self._rows = Rows(self.columns, selection.edges, self.records)
        self._reader = RowReader(
            self.columns, _NEEDED, selection, self.places, self.tasks, self._rows, self.records
        )
        self._checks = RowChecks(meta, selection, self.tasks, self.on_doubt)
        self._is_loaded = np.zeros(len(selection.numbers), bool)
        self._last: tuple[object, Located] | None = None
        self._lock = ProcessLocal(CancellableLock)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_is_loaded": np.zeros_like(self._is_loaded), "_last": None}

    def column(self, key: str, rows: IntArray) -> Any:
        """A fresh array that begins with the shape of `rows`, or lists for values that are not numbers."""
        # A batch asks for one column after another of the same rows.
        asked, last = (rows.shape, rows.dtype, rows.tobytes()), self._last
        if last is None or last[0] != asked:
            self.load(slots := self.selection.slots_of(rows))
            last = asked, self._rows.located(np.ascontiguousarray(rows), np.ascontiguousarray(slots))
            self._last = last if rows.size <= _REMEMBERED_ROWS else None
        return self._rows.gather(key, last[1])

    def numbers(self, key: str, rows: IntArray | slice) -> Any:
        """A required column's values."""
        if not isinstance(rows, slice):
            return self.column(key, rows)
        first, stop, _ = rows.indices(int(self.selection.edges[-1]))
        parts = (np.arange(at, min(at + _ROWS_AT_ONCE, stop)) for at in range(first, stop + 1, _ROWS_AT_ONCE))
        return np.concatenate([self.column(key, part) for part in parts])

    def of_episode(self, key: str, slot: int) -> Numbers | None:
        """A loaded episode's values, or None if that is no column of numbers."""
        assert self._is_loaded[slot]
        return self._rows.of_episode(key, slot)

    def file(self, slot: int) -> DataFile:
        """The data file of an episode."""
        with errors_at(self.selection.numbers[slot]):
            return self.places.file(int(self.places.file_of_slot[slot]))

    def load(self, slots: IntArray) -> None:
        """Make sure that these episodes' rows are at hand."""
        if not self._is_loaded[slots].all():
            for fault in self.try_to_load(slots):
                raise fault

    def try_to_load(self, slots: IntArray) -> list[FramefeedError]:
        """Load those that can be, and give an error for each of the others."""
        failed, width = dict[int, FramefeedError](), self._folder.open_width()
        with self._lock.get():
            missing = np.unique(slots[~self._is_loaded[slots]])
            files = places_by_value(self.places.file_of_slot[missing]) if len(missing) else []
            for first in range(0, len(files), step := max(width, _FILES_AT_ONCE)):
                found = self._reader.read(
                    [missing[each].tolist() for each in files[first : first + step]], width
                )
                for slot in sorted(found):
                    each = found[slot]
                    if fault := each if isinstance(each, FramefeedError) else self._take_in(slot, each):
                        failed[slot] = fault
        return [failed[slot].at(self.selection.numbers[slot]) for slot in sorted(failed)]

    def _take_in(self, slot: int, found: Found) -> FramefeedError | None:
        self._rows.take_in(slot, found.record, found.extras)
        fault = self._report_lacking(slot, found) or self._checks.run(slot, self._rows, found.file)
        self._is_loaded[slot] = fault is None
        return fault

    def _report_lacking(self, slot: int, found: Found) -> FramefeedError | None:
        name = found.file
        for key in found.extras.lacking:
            is_task = key == "task_index"
            if is_task and found.extras.task is None:
                cause = f"{name} has no column {key!r}, and {self._episodes_name} gives it no task."
                return BadValueError(cause, kind="unknown_task", file=name, remedy="Add one to its tasks.")
            if not is_task or self._declares_tasks or len(self.tasks.listed(slot)) > 1:
                instead = "its rows get the first of its tasks" if is_task else "it is None in the items"
                fault = BadValueError(
                    f"{name} has no column {key!r}, so {instead}.",
                    kind="missing_column",
                    file=name,
                    remedy="Add the column." if is_task else "Take the feature out of meta/info.json.",
                )
                self.on_doubt(Doubt(fault.at(self.selection.numbers[slot])))
        return None
