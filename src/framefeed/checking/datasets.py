"""The faults of a LeRobot dataset's metadata and rows. The reader's own code finds them, so the two agree."""

from collections.abc import Iterator

import numpy as np

from framefeed.checking.cameras import CameraCheck, by_file
from framefeed.checking.faults import Faults
from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.inspecting.progress import Progress
from framefeed.inspecting.subject import Subject
from framefeed.lerobot.columns import NumberColumn
from framefeed.lerobot.metadata import Metadata
from framefeed.lerobot.selection import Selection
from framefeed.lerobot.table import Table

_POLICY_INPUTS = ("action", "observation.state", "observation.environment_state")


def check_dataset(subject: Subject, faults: Faults, decode: bool, progress: Progress) -> list[int]:
    """Gives the episodes that were checked."""
    meta, numbers = subject.meta, subject.selection.numbers.tolist()
    _check_metadata(meta, faults)
    table = Table(meta, subject.selection)
    if rest := _without(meta, table, _check_data_files(meta, table, faults, progress)):
        _check_rows(meta, rest, faults)
        # Frames are judged by fps, so a wrong one would pass for faults in them.
        rest = _without(meta, rest, _check_rates(rest, faults))
    for key in subject.cameras:
        try:
            camera = subject.camera(key, rest or table)
        except FramefeedError as error:
            faults.add(error, key)
            continue
        if rest:
            with progress(key, int(rest.selection.edges[-1])) as advance:
                CameraCheck(subject, rest, key, camera, faults, decode).run(advance)
    return sorted(numbers)


def _without(meta: Metadata, table: Table, episodes: set[int]) -> Table | None:
    """The other episodes, loaded, if there are any."""
    if not episodes:
        return table
    if not (rest := [number for number in table.selection.numbers.tolist() if number not in episodes]):
        return None
    table = Table(meta, Selection(meta, rest, None))
    table.load(np.arange(len(rest)))
    return table


def _check_metadata(meta: Metadata, faults: Faults) -> None:
    declared = meta.info.get("total_episodes", meta.total_episodes)
    if declared != meta.total_episodes:
        cause = (
            f"{meta._info_name} has total_episodes {declared!r}, but the list holds {meta.total_episodes}."
        )
        error = BadValueError(cause, kind="wrong_total", file=meta._info_name, remedy="Correct it.")
        faults.add(error, stops_training=False)
    for each in _stats_faults(meta):
        faults.add(each)


def _stats_faults(meta: Metadata) -> Iterator[FramefeedError]:
    try:
        stats = meta.stats
    except FramefeedError as error:
        yield error
        return
    if stats is None:
        yield BadValueError(meta._no_stats(), kind="no_stats")
        return
    for key in (key for key in _POLICY_INPUTS if key in meta.features):
        if not {"mean", "std"} <= stats.get(key, {}).keys():
            cause = f"The statistics lack the mean or std of {key!r}, to normalise it with."
            yield BadValueError(cause, kind="bad_stats", remedy="Compute them again.")
        if not all(np.isfinite(values).all() for values in stats.get(key, {}).values()):
            cause = f"The statistics of {key!r} are not all finite, so nor is anything normalised by them."
            yield BadValueError(cause, kind="bad_stats", remedy="Compute them again.")


def _check_data_files(meta: Metadata, table: Table, faults: Faults, progress: Progress) -> set[int]:
    """Load every row, and give the episodes whose rows cannot be loaded."""
    numbers, unreadable = table.selection.numbers, set[int]()
    with progress("Rows", len(numbers)) as advance:
        for slots in by_file(meta, table.file_of_slot, lambda some: table.load(np.concatenate(some))):
            episodes, opened = numbers[slots].tolist(), False
            try:
                table.file(int(slots[0]))
                opened = True
                table.load(slots)
            except FramefeedError as error:
                for some, cause in _blame(meta, episodes, error) if opened else [(episodes, error)]:
                    faults.add(cause, None, some)
                    unreadable.update(some)
            advance(len(slots))
    return unreadable


def _blame(
    meta: Metadata, episodes: list[int], error: FramefeedError
) -> Iterator[tuple[list[int], FramefeedError]]:
    """Narrow down, by halves, which episodes of one file fail to load."""
    halves = [episodes[: len(episodes) // 2], episodes[len(episodes) // 2 :]] if len(episodes) > 1 else []
    errors = [_load_error(meta, half) for half in halves]
    if len({each and each.detail for each in errors}) <= 1:
        yield episodes, error
        return
    for half, narrower in zip(halves, errors):
        if narrower:
            yield from _blame(meta, half, narrower)


def _load_error(meta: Metadata, episodes: list[int]) -> FramefeedError | None:
    try:
        Table(meta, Selection(meta, episodes, None)).load(np.arange(len(episodes)))
    except FramefeedError as error:
        return error
    return None


def _check_rows(meta: Metadata, table: Table, faults: Faults) -> None:
    edges = table.selection.edges.tolist()
    for slot, episode in enumerate(table.selection.numbers.tolist()):
        rows = np.arange(edges[slot], edges[slot + 1])
        for task in np.unique(table.numbers("task_index", rows)).tolist():
            try:
                meta.tasks._sentence(task, episode)
            except FramefeedError as error:
                faults.add(error, None, [episode])
        if not (rising := np.diff(table.numbers("timestamp", rows)) > 0).all():
            cause = f"Its timestamps do not rise at row {rising.argmin() + 1}."
            faults.add(BadValueError(cause, kind="time_order", remedy="Correct them."), None, [episode])
        for key in _POLICY_INPUTS:
            if isinstance(column := table.columns.get(key), NumberColumn):
                finite = np.isfinite(column.values[rows]).reshape(len(rows), -1).all(axis=1)
                if (bad := column._is_null[rows] | ~finite).any():
                    count = counted(int(bad.sum()), "row")
                    cause = f"{key!r} is missing, NaN or infinite in {count}, from row {bad.argmax()}."
                    faults.add(
                        BadValueError(cause, kind="not_finite", remedy="Correct the values."), None, [episode]
                    )


def _check_rates(table: Table, faults: Faults) -> set[int]:
    """Gives the episodes whose rows do not come at the declared fps."""
    wrong = set()
    for slot, episode in enumerate(table.selection.numbers.tolist()):
        if error := table.rate_fault(slot):
            faults.add(error, None, [episode])
            wrong.add(episode)
    return wrong
