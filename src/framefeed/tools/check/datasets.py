"""The faults of a LeRobot dataset's metadata and rows. The reader's own code finds them, so the two agree."""

from collections.abc import Iterator

import numpy as np

from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.formats.lerobot.files import bad_metadata
from framefeed.formats.lerobot.metadata import Metadata
from framefeed.formats.lerobot.offsets import offset_columns
from framefeed.formats.lerobot.row_checks import WRONG_FPS
from framefeed.formats.lerobot.selection import Selection
from framefeed.formats.lerobot.table import POLICY_INPUTS, Table
from framefeed.tools.check.cameras import CameraCheck, by_file
from framefeed.tools.check.faults import Faults
from framefeed.tools.check.values import stats_faults, unfinite
from framefeed.tools.kinds.lerobot import LeRobotSubject
from framefeed.tools.progress import Progress


def check_dataset(subject: LeRobotSubject, faults: Faults, decode: bool, progress: Progress) -> list[int]:
    """Gives the episodes that were checked."""
    meta = subject.meta
    faulty = meta.episodes._faults if subject.episodes is None else {}  # Chosen ones have been opened.
    for error in faulty.values():
        faults.add(error)
    _check_metadata(meta, faults)
    if len(meta.episodes._faults) == len(meta.episodes):
        return sorted(meta.episodes._faults)
    table = Table(meta, subject.selection, faults.doubt)
    unreadable = _check_data_files(meta, table, faults, progress)
    for slot, episode in enumerate(table.selection.numbers.tolist()):
        for error in [] if episode in unreadable else _row_faults(table, slot):
            is_unused = error.kind == "time_order" and subject.matching.frames_by == "position"
            faults.add(error, None, [episode], stops_training=not is_unused)
    # Frames are judged by fps, so a wrong one would pass for faults in them.
    unreadable |= {fault.episode for fault in faults.listed() if fault.kind == WRONG_FPS}
    rest = _without(meta, table, unreadable, faults)
    for key in subject.cameras:
        try:
            found = _with_offsets(meta, rest or table, key, faults) if key in meta.video_keys else rest
            camera = found and subject.camera(key, found)
        except FramefeedError as error:
            faults.add(error, key)
            continue
        if rest and found and camera:
            with progress(key, int(found.selection.edges[-1])) as advance:
                CameraCheck(subject, found, key, camera, faults, decode).run(advance)
    return sorted({*table.selection.numbers.tolist(), *faulty})


def _with_offsets(meta: Metadata, table: Table, camera: str, faults: Faults) -> Table | None:
    """The episodes whose entries say where they are in this camera's videos."""
    errors = list(meta.episodes._refusals(offset_columns(meta, camera), table.selection.positions))
    for error in errors:
        faults.add(error, camera)
    return _without(meta, table, {error.episode for error in errors}, faults)


def _without(meta: Metadata, table: Table, episodes: set[int | None], faults: Faults) -> Table | None:
    """The other episodes, loaded, if there are any."""
    if not episodes:
        return table
    if not (rest := [number for number in table.selection.numbers.tolist() if number not in episodes]):
        return None
    table = Table(meta, Selection(meta, rest, None), faults.doubt)
    table.try_to_load(np.arange(len(rest)))
    return table


def _check_metadata(meta: Metadata, faults: Faults) -> None:
    for error in stats_faults(meta):
        faults.add(error)
    for error in (*meta._wrong_totals("frames", "episodes", "tasks"), *meta.tasks._faults.values()):
        faults.add(error, stops_training=False)
    numbers = meta.episodes._numbers("episode_index")
    if meta._v3 and numbers[-1] != len(numbers) - 1:
        absent = int((numbers != np.arange(len(numbers))).argmax())
        cause = f" has no episode {absent}. framefeed goes by number, but lerobot by position"
        error = bad_metadata(meta.episodes._name, cause, "Number them from 0, with no gaps.", "episode_order")
        faults.add(error, stops_training=False)


def _check_data_files(meta: Metadata, table: Table, faults: Faults, progress: Progress) -> set[int | None]:
    """Load every row, and give the episodes whose rows cannot be loaded."""
    unreadable = set[int | None]()
    with progress("Rows", len(table.selection.numbers)) as advance:
        files = table.places.file_of_slot.copy()
        for slots in by_file(meta, files, lambda some: table.try_to_load(np.concatenate(some))):
            for error in table.try_to_load(slots):
                faults.add(error)
                unreadable.add(error.episode)
            advance(len(slots))
    is_whole = table.selection.asked is None
    if is_whole and not (unreadable or table.places.joined):
        for error in _spare_rows(table):
            faults.add(error, stops_training=False)
    return unreadable


def _spare_rows(table: Table) -> Iterator[FramefeedError]:
    listed = np.bincount(table.places.file_of_slot, np.diff(table.selection.edges)).astype(np.int64)
    for number in np.flatnonzero(listed).tolist():
        file = table.places.file(number)
        if spare := int(file.group_edges[-1] - listed[number]):
            cause = f" has {counted(spare, 'row')} of no listed episode. They are not read"
            yield bad_metadata(file.parquet.name, cause, "List them, or remove them.", "spare_rows")


def _row_faults(table: Table, slot: int) -> Iterator[FramefeedError]:
    rows = slice(*table.selection.edges[slot : slot + 2])
    for task in np.unique(table.numbers("task_index", rows)).tolist():
        try:
            table.tasks.sentence(task, slot)
        except FramefeedError as error:
            yield error
    if not (rising := np.diff(table.numbers("timestamp", rows)) > 0).all():
        cause = f"Its timestamps do not rise at row {rising.argmin() + 1}."
        yield BadValueError(
            cause, kind="time_order", file=table.file(slot).parquet.name, remedy="Correct them."
        )
    for key in POLICY_INPUTS:
        if numbers := table.of_episode(key, slot):
            is_bad = ~np.isfinite(numbers.values).reshape(rows.stop - rows.start, -1).all(axis=1)
            is_bad |= numbers.is_null is not None and numbers.is_null
            yield from unfinite(key, is_bad, table.file(slot).parquet.name)
