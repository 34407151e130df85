"""A LeRobot dataset as the commands see it, and the checks of its metadata and rows.

The reader's own code finds the faults, so the check and the reader agree.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.formats.lerobot.camera_checks import CameraCheck, by_file
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot.locate import Address, open_storage
from framefeed.formats.lerobot.metadata import LeRobotDatasetMetadata, metadata_of, storage_of
from framefeed.formats.lerobot_base.alignment import BY_POSITION
from framefeed.formats.lerobot_base.files import Discrepancy, bad_metadata
from framefeed.formats.lerobot_base.layout import Layout, Selection
from framefeed.formats.lerobot_base.modality import choose_names
from framefeed.formats.lerobot_base.row_checks import WRONG_FPS
from framefeed.formats.lerobot_base.source import EpisodeRows
from framefeed.formats.lerobot_base.storage import MetaFolderStorage
from framefeed.formats.lerobot_base.videos import Matching
from framefeed.inspection.dataset_checks import check_stats, not_finite
from framefeed.inspection.datasets import PLAIN, DatasetInspector
from framefeed.inspection.inspector import CameraStreams, Inspector, ReadOptions, spread
from framefeed.inspection.report import Checker
from framefeed.loader.driver import BatchDriver
from framefeed.samples.meta import POLICY_INPUTS
from framefeed.samples.source import SampleSource


class LeRobotInspector(DatasetInspector):
    """Its checks go by the metadata and the files, and not by the dataset's source."""

    meta: LeRobotDatasetMetadata

    def __init__(self, dataset: LeRobotDataset, options: ReadOptions) -> None:
        super().__init__(dataset, options)
        self.matching, self._chosen = Matching(dataset.frames_by, dataset.tolerance_s), dataset.episodes
        storage = storage_of(self.meta)
        assert isinstance(storage, MetaFolderStorage)
        self._storage, self._layout = storage, storage.layout

    @cached_property
    def _selection(self) -> Selection:
        """The chosen episodes, but for those whose entries cannot be used."""
        faulty, entries = self._layout.episodes.faults, self.meta.episodes
        usable = [each for each in entries["episode_index"] if each not in faulty] if faulty else []
        return Selection(self._layout, self._chosen or usable or None)

    @cached_property
    def _table(self) -> EpisodeRows:
        return self._storage.rows(self._selection)

    def episode_rows(self) -> tuple[IntArray, IntArray]:
        return self._selection.numbers, self._selection.edges

    def facts(self) -> dict[str, Any]:
        episodes = len(self._chosen) if self._chosen else self.meta.total_episodes
        return super().facts() | {"format": self.meta.info["codebase_version"], "episodes": episodes}

    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        """The metadata names the files, so no row is read."""
        opened = self._storage.camera(camera, self._table, self.matching)
        _, slots = np.unique(opened.file_of_slot, return_index=True)
        streams = map(opened.stream, slots[spread(len(slots), limit)].tolist())
        return CameraStreams(int(self._selection.edges[-1]), self.meta.fps, len(slots), streams)

    def tasks(self, source: SampleSource, episode: int, rows: IntArray) -> list[str]:
        """The episode's entry lists them, even where its rows name no known task."""
        entries = self.meta.episodes
        tasks = entries[entries["episode_index"].index(episode)].get("tasks") or []
        return list(map(str, tasks)) if isinstance(tasks, list) else [str(tasks)]

    def check(self, checker: Checker) -> list[int]:
        storage, layout = self._storage, self._layout
        faulty = layout.episodes.faults if self._chosen is None else {}  # Chosen episodes have been opened.
        for error in faulty.values():
            checker.add(error)
        check_stats(checker, self.meta)
        _check_metadata(layout, checker)
        if len(layout.episodes.faults) == len(layout.episodes):
            return sorted(layout.episodes.faults)
        table = storage.rows(self._selection, partial(_add_discrepancy, checker))
        unreadable = _check_data_files(table, checker)
        for slot, episode in enumerate(table.selection.numbers.tolist()):
            for error in [] if episode in unreadable else _row_faults(table, slot):
                is_unused = error.kind == "time_order" and self.matching.frames_by == "position"
                checker.add(error, None, [episode], stops_training=not is_unused)
        # Frames are judged by fps, so a wrong one would pass for faults in them.
        unreadable |= {fault.episode for fault in checker.faults() if fault.kind == WRONG_FPS}
        rest = _rows_without(storage, table, unreadable)
        for key in self.cameras:
            try:
                is_video = key in layout.video_keys
                found = _episodes_with_offsets(storage, rest or table, key, checker) if is_video else rest
                camera = found and storage.camera(key, found, self.matching)
            except FramefeedError as error:
                checker.add(error, key)
                continue
            if rest and found and camera:
                with checker.progress(key, int(found.selection.edges[-1])) as advance:
                    is_depth = key in self.meta.depth_keys
                    CameraCheck(checker, self.engine, is_depth, layout, found, key, camera).run(advance)
        return sorted({*table.selection.numbers.tolist(), *faulty})


class LeRobotFolderInspector(LeRobotInspector):
    """It opens only the metadata at first, so that a bad episode or camera does not hide the others."""

    def __init__(self, location: str, options: ReadOptions, is_file: bool) -> None:
        address = Address(location, revision=options.revision)
        self._storage = storage = open_storage(address.folder(options.access), options.access)
        self.meta = metadata_of(storage, address, choose_names(storage, options.cameras), "mm")
        self._layout, self.format, self.cameras = storage.layout, storage.title, self.meta.camera_keys
        Inspector.__init__(self, storage.layout.name, options)
        self.matching, self._chosen = Matching.of(options.frames_by, options.tolerance_s), None
        given = PLAIN | options.common | options.given("revision", "frames_by", "tolerance_s")
        cameras = {key: storage.layout.stored_key(key) for key in self.cameras}
        self._open = partial(LeRobotDataset, location, cameras=cameras, **given)

    def driver(self, episode: int | None = None) -> BatchDriver:
        return self._open(episodes=None if episode is None else [episode]).batch_driver()


def _add_discrepancy(checker: Checker, discrepancy: Discrepancy) -> None:
    """Add what the reader would only warn of."""
    frames_by = "position" if discrepancy.fault.remedy is BY_POSITION else None
    checker.add(discrepancy.fault, stops_training=discrepancy.is_unsafe, frames_by=frames_by)


def _episodes_with_offsets(
    storage: MetaFolderStorage, table: EpisodeRows, camera: str, checker: Checker
) -> EpisodeRows | None:
    """The episodes whose entries say where they are in this camera's videos."""
    errors = list(storage.layout.offset_faults(camera, table.selection.positions))
    for error in errors:
        checker.add(error, camera)
    return _rows_without(storage, table, {error.episode for error in errors})


def _rows_without(
    storage: MetaFolderStorage, table: EpisodeRows, episodes: set[int | None]
) -> EpisodeRows | None:
    """The other episodes, loaded, if there are any."""
    if not episodes:
        return table
    if not (rest := [number for number in table.selection.numbers.tolist() if number not in episodes]):
        return None
    table = storage.rows(Selection(storage.layout, rest), table.report)
    table.try_to_load(np.arange(len(rest)))
    return table


def _check_metadata(layout: Layout, checker: Checker) -> None:
    for error in (*layout.wrong_totals("frames", "episodes", "tasks"), *layout.tasks.faults.values()):
        checker.add(error, stops_training=False)
    numbers = layout.episodes.numbers("episode_index")
    if layout.is_v3 and numbers[-1] != len(numbers) - 1:
        absent = int((numbers != np.arange(len(numbers))).argmax())
        cause = f" has no episode {absent}. framefeed goes by number, but lerobot by position"
        error = bad_metadata(
            layout.episodes.name, cause, "Number them from 0, with no gaps.", "episode_order"
        )
        checker.add(error, stops_training=False)


def _check_data_files(table: EpisodeRows, checker: Checker) -> set[int | None]:
    """Load every row, and give the episodes whose rows cannot be loaded."""
    unreadable = set[int | None]()
    with checker.progress("Rows", len(table.selection.numbers)) as advance:
        files = table.locator.file_of_slot.copy()
        for slots in by_file(table, files, lambda some: table.try_to_load(np.concatenate(some))):
            for error in table.try_to_load(slots):
                checker.add(error)
                unreadable.add(error.episode)
            advance(len(slots))
    is_whole = table.selection.asked is None
    if is_whole and not (unreadable or table.locator.joined):
        for error in _spare_rows(table):
            checker.add(error, stops_training=False)
    return unreadable


def _spare_rows(table: EpisodeRows) -> Iterator[FramefeedError]:
    listed = np.bincount(table.locator.file_of_slot, np.diff(table.selection.edges)).astype(np.int64)
    for number in np.flatnonzero(listed).tolist():
        file = table.locator.file(number)
        if spare := file.row_count - int(listed[number]):
            cause = f" has {counted(spare, 'row')} of no listed episode. They are not read"
            yield bad_metadata(file.name, cause, "List them, or remove them.", "spare_rows")


def _row_faults(table: EpisodeRows, slot: int) -> Iterator[FramefeedError]:
    for task in np.unique(table.numbers("task_index", slot)).tolist():
        try:
            table.tasks.sentence(task, slot)
        except FramefeedError as error:
            yield error
    if not (rising := np.diff(table.numbers("timestamp", slot)) > 0).all():
        cause = f"Its timestamps do not rise at row {rising.argmin() + 1}."
        yield BadValueError(cause, kind="time_order", file=table.file(slot).name, remedy="Correct them.")
    for key in POLICY_INPUTS:
        if numbers := table.store.of_episode(key, slot):
            is_bad = ~np.isfinite(numbers.values).reshape(len(numbers.values), -1).all(axis=1)
            is_bad |= numbers.is_null is not None and numbers.is_null
            yield from not_finite(key, is_bad, table.file(slot).name)
