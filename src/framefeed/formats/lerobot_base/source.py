"""A LeRobot dataset as a source of samples. Rows are read when a batch first needs them, once a machine."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.stream import CodecConfig, Stream
from framefeed.columns.images import ImageColumn
from framefeed.columns.kinds import Column, NumberColumn, ObjectColumn, RaggedColumn
from framefeed.columns.parquet import RowFile
from framefeed.columns.store import ColumnStore, RowAddresses
from framefeed.engine.stills import PackedStills
from framefeed.errors import FramefeedError, errors_at, errors_within
from framefeed.executor import CancellableLock, map_parallel
from framefeed.formats.lerobot_base.files import Reporter, WarnOnce, open_inside
from framefeed.formats.lerobot_base.info import LANGUAGE_COLUMNS
from framefeed.formats.lerobot_base.layout import Layout, Selection
from framefeed.formats.lerobot_base.row_checks import RowChecks
from framefeed.formats.lerobot_base.row_locator import DataFiles, RowLocator
from framefeed.formats.lerobot_base.row_reader import REQUIRED, FoundEpisode, RowReader
from framefeed.formats.lerobot_base.tasks import EpisodeTasks
from framefeed.process import ProcessLocal
from framefeed.samples.source import INDEX_COLUMNS, SampleSource, StreamShare, places_by_value
from framefeed.storage.records import Records
from framefeed.storage.source import Folder, open_width

# Estimated sizes: of a frame in a video's index, of one column of an episode in a footer, of a file's other
# records, and of what a folder remembers of a file that it has opened.
_FRAME_BYTES, _CHUNK_BYTES, _FILE_BYTES, _OPENED_BYTES = 12, 128, 512, 300
_USUAL_IMAGE_BYTES = 480 * 640 * 3
_FRAMES_IN_A_FILE = 1 << 16
_FILES_AT_ONCE = 64
_REMEMBERED_ROWS = 1 << 12
_INFO = "meta/info.json"


def _column(feature: dict[str, Any], keeps_dtype: bool) -> Column:
    """lerobot gives floats as float32, and integers as int64."""
    is_ragged = None in feature["shape"] or -1 in feature["shape"]
    if keeps_dtype and not is_ragged and re.fullmatch(r"u?int(8|16|32)|float(16|64)", feature["dtype"]):
        return NumberColumn(np.dtype(feature["dtype"]).type, feature["shape"], _INFO)
    for prefixes, dtype in (
        (("float", "double"), np.float32),
        (("int", "uint"), np.int64),
        ("bool", np.bool_),
    ):
        if feature["dtype"].startswith(prefixes):
            return RaggedColumn(dtype, _INFO) if is_ragged else NumberColumn(dtype, feature["shape"], _INFO)
    return ObjectColumn()


def _new_store(
    layout: Layout, files: DataFiles, selection: Selection, keys: Collection[str] | None
) -> ColumnStore:
    """Its records also hold the data files' footers and the videos' indexes."""
    cameras, videos, columns = layout.camera_keys, len(layout.video_keys), {}
    features = {
        key: each | {"dtype": files.dtypes.get(key, each["dtype"])}
        for key, each in layout.features.items()
        if key not in cameras and (keys is None or key in keys or key in INDEX_COLUMNS)
    }
    features |= {key: {"dtype": dtype, "shape": (1,)} for key, dtype in REQUIRED.items()}
    for key, feature in features.items():
        with errors_within(f"{layout.info_name}, feature {key!r}", file=layout.info_name):
            columns[key] = _column(feature, files.keeps_dtypes)
    rows, episodes = int(selection.edges[-1]), len(selection.numbers)
    frames = min(layout.total_frames, max(rows, episodes * _FRAMES_IN_A_FILE)) if layout.is_v3 else rows
    episode_bytes = len(layout.features) * _CHUNK_BYTES + (1 + videos) * _FILE_BYTES
    other_bytes = frames * videos * _FRAME_BYTES + episodes * episode_bytes
    return ColumnStore(layout.name, columns, selection.edges, other_bytes, episodes * videos)


def _image_records_for(layout: Layout, selection: Selection) -> Records:
    """Where each image lies in its file. It may grow large: images that Parquet compressed are kept."""
    shapes = [layout.features[key]["shape"] for key in layout.image_keys]
    image_bytes = sum(
        math.prod(each) if min(side or 0 for side in each or [0]) > 0 else _USUAL_IMAGE_BYTES
        for each in shapes
    )
    rows, name = int(selection.edges[-1]), layout.name
    count = len(shapes) * (len(selection.numbers) + rows // 64)
    return Records(f"{name} images", min(rows * image_bytes, 1 << 38), count, name, on_disk=True)


class EpisodeRows:
    """The chosen episodes' rows. Thread-safe. A forked child or a pickle finds those that were read again.

    A fault in one episode's rows is an error for that episode alone. Each process checks each episode that
    it uses, whichever process read it.
    """

    def __init__(
        self,
        layout: Layout,
        files: DataFiles,
        selection: Selection,
        report: Reporter | None = None,
        keys: Collection[str] | None = None,
    ) -> None:
        self.name, self.is_remote = layout.name, layout.is_remote
        self.selection, self.report = selection, report or WarnOnce()
        self.store = _new_store(layout, files, selection, keys)
        self.image_records = _image_records_for(layout, selection)
        self.locator = RowLocator(layout, files, selection, self.report, self.store.records)
        self.tasks = EpisodeTasks(layout.tasks, layout.episodes, selection.positions)
        self.file_count = 0 if layout.is_v3 else len(selection.numbers) * (1 + len(layout.video_keys))
        """About how many files are read, if each episode has its own."""
        self._reader = RowReader(
            self.store, selection, self.locator, self.tasks, set(LANGUAGE_COLUMNS).difference(layout.features)
        )
        self._checks = RowChecks(layout, selection, self.tasks, self.report, files.has_holes)
        self._is_loaded = np.zeros(len(selection.numbers), bool)
        self._last: dict[int, tuple[object, RowAddresses]] = {}
        self._lock = ProcessLocal(CancellableLock)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_is_loaded": np.zeros_like(self._is_loaded), "_last": {}}

    def column(self, key: str, rows: IntArray) -> Any:
        """A fresh array that begins with the shape of `rows`, or lists for values that are not numbers."""
        # A batch asks for one column after another of the same rows, or of the same windows.
        asked, last = (rows.shape, rows.dtype, rows.tobytes()), self._last.get(rows.ndim)
        if last is None or last[0] != asked:
            self.load(slots := self.selection.edges.searchsorted(rows, "right") - 1)
            last = asked, self.store.addresses(np.ascontiguousarray(rows), np.ascontiguousarray(slots))
            if rows.size <= _REMEMBERED_ROWS:
                self._last[rows.ndim] = last
        return self.store.gather(key, last[1])

    def numbers(self, key: str, slot: int) -> Any:
        """A read-only view of an episode's values in a required column."""
        self.load(np.array([slot]))
        numbers = self.store.of_episode(key, slot)
        assert numbers is not None
        return numbers.values

    def file(self, slot: int) -> RowFile:
        """The data file of an episode."""
        with errors_at(self.selection.numbers[slot]):
            return self.locator.file(int(self.locator.file_of_slot[slot]))

    def load(self, slots: IntArray) -> None:
        """Make sure that these episodes' rows are at hand."""
        if not self._is_loaded[slots].all():
            for fault in self.try_to_load(slots):
                raise fault

    def try_to_load(self, slots: IntArray) -> list[FramefeedError]:
        """Load those that can be, and give an error for each of the others."""
        failed, width = dict[int, FramefeedError](), open_width(self.is_remote)
        with self._lock.get():
            missing = np.unique(slots[~self._is_loaded[slots]])
            files = places_by_value(self.locator.file_of_slot[missing]) if len(missing) else []
            for first in range(0, len(files), step := max(width, _FILES_AT_ONCE)):
                by_file = [missing[each].tolist() for each in files[first : first + step]]
                found = self._reader.read(by_file, width)
                for slot in sorted(found):
                    each = found[slot]
                    if fault := each if isinstance(each, FramefeedError) else self._attach(slot, each):
                        failed[slot] = fault
        return [failed[slot].at(self.selection.numbers[slot]) for slot in sorted(failed)]

    def _attach(self, slot: int, found: FoundEpisode) -> FramefeedError | None:
        self.store.attach(slot, found.stored)
        fault = self._checks.run(slot, self.store, found)
        self._is_loaded[slot] = fault is None
        return fault


class CameraFrames(ABC):
    """How one camera finds each row's frame. Thread-safe, and pickles."""

    @abstractmethod
    def shares(self, rows: IntArray, slots: IntArray) -> Iterator[StreamShare]:
        """The frames of these rows, whose episodes are `slots`, stream by stream."""

    def open_ahead(self, slots: IntArray) -> None:  # noqa: B027
        """Begin to open these episodes' remote files."""


class ImageCamera(CameraFrames):
    """A camera whose images are a column of the data files, or files in `folder` that the column names."""

    def __init__(self, key: str, stored_key: str, rows: EpisodeRows, folder: Folder) -> None:
        self._name, self._key, self._rows, self._folder = key, stored_key, rows, folder
        rows.image_records.hold()

    @property
    def file_of_slot(self) -> IntArray:
        return self._rows.locator.file_of_slot

    def stream(self, slot: int) -> ImageColumn:
        return ImageColumn(self._rows.file(slot), self._key, self._rows.image_records)

    def shares(self, rows: IntArray, slots: IntArray) -> Iterator[StreamShare]:
        file_rows = rows - self._rows.selection.edges[slots] + self._rows.locator.start_of_slot[slots]
        for places in places_by_value(self.file_of_slot[slots]):
            column = self.stream(int(slots[places[0]]))
            if column.has_paths:
                named = {at: path for at in places.tolist() if (path := column.path(file_rows.item(at)))}
                # Each file is a stream of its own, so that a cache never outlives a change to it.
                files = [(path, slots.item(at)) for at, path in named.items()]
                streams = map_parallel("open", open_width(self._rows.is_remote), self._file, files)
                for at, stream in zip(named, streams):
                    yield StreamShare(stream, np.zeros(1, np.int64), np.array([at]))
                places = places[~np.isin(places, list(named))]
            if len(places):
                yield StreamShare(column, file_rows[places], places)

    def _file(self, named: tuple[str, int]) -> Stream:
        path, slot = named
        with errors_at(self._rows.selection.numbers[slot], self._name):
            file = open_inside(self._folder, path)
        return PackedStills(file, CodecConfig("image"), (0, file.size))


class LeRobotSource(SampleSource):
    def __init__(self, rows: EpisodeRows, cameras: Mapping[str, CameraFrames]) -> None:
        self.name, self.is_remote, self.rows, self.cameras = rows.name, rows.is_remote, rows, cameras
        self.edges, self.episode_numbers = rows.selection.edges, rows.selection.numbers
        self.column_keys, records = list(rows.store.columns), rows.store.records
        records.hold()
        own_bytes = 0 if records.is_shared else records.expected_bytes
        self.resident_bytes = rows.file_count * _OPENED_BYTES + own_bytes

    def load(self, episodes: IntArray) -> None:
        self.rows.load(episodes)

    def column(self, key: str, rows: IntArray) -> Any:
        try:
            return self.rows.column(key, rows)
        except FramefeedError as error:
            numbers = np.unique(self.episode_numbers[self.episodes_of(rows)]).tolist()
            place = f"{self.name}, column {key!r}, episodes {numbers}"
            episode = numbers[0] if len(numbers) == 1 else None
            raise error.within(place, kind="bad_column", episode=episode, file=self.name) from None

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        numbers = self.rows.column("task_index", rows).tolist()
        try:
            return list(map(self.rows.tasks.unambiguous.__getitem__, numbers))
        except KeyError:
            return list(map(self.rows.tasks.sentence, numbers, episodes.tolist()))

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        if self.is_remote:  # The other cameras are asked for next, so they need not each wait in turn.
            for other in self.cameras.values():
                if other is not self.cameras[camera]:
                    other.open_ahead(episodes)
        return self.cameras[camera].shares(rows, episodes)
