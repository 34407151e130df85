"""`ff.check`: what would stop a run hours in, or feed it wrong data."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from framefeed.arguments import one_of
from framefeed.dataset.dataset import Dataset
from framefeed.errors import FramefeedError, warn_of
from framefeed.inspection.inspector import Inspector, ReadOptions
from framefeed.inspection.report import Checker, Fault, Progress, Report, no_progress
from framefeed.storage.source import Location
from framefeed.tools.mixtures import MixtureInspector, MixtureSource
from framefeed.tools.opening import open_inspector

_UNOPENED = "unopened"


def check(
    source: Location | Dataset,
    decode: bool = False,
    *,
    cameras: Sequence[str] | None = None,
    tolerance_s: float = 1e-4,
    frames_by: str = "time",
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
) -> Report:
    """Find what would stop a training run or feed it wrong data, and which episodes are safe.

    The check reads the metadata, the rows and the videos' indexes. One bad episode, camera or source does
    not hide the others. Whatever a reader would warn of becomes a fault, so, like `warnings.catch_warnings`,
    this function must not run on two threads at once.

    Args:
        source: The path, URL or Hub id of a dataset in any format, a recording, a video, a folder of videos
            or a mixture's TOML file. It may also be an open `Dataset`, which is checked with the options
            that it was opened with, so only `decode`, `cameras` and `progress` may be given. Of a selection,
            the episodes that have a sample are checked. Of a mixture, each source is checked whole.
        decode: Whether to decode every frame too, which finds damaged packets and images.
        cameras: The cameras to check. The default is all.
        tolerance_s: How far a frame may be from its row's time, as for `LeRobotDataset`.
        frames_by: "time", "time_only" or "position", as for `LeRobotDataset`.
        revision: A Hub dataset's branch, tag or commit, or a Paimon table's tag.
        storage_options: The settings and credentials for remote storage.
        progress: A function that takes a label and a total, and gives a context manager. The context's
            value is called with the number of steps each time that some are done.

    Returns:
        A `Report`, with a `Fault` for each thing that is wrong.

    Raises:
        FramefeedError: The source cannot be opened at all, or it has no use for an option that was given.
    """
    one_of("decode", decode, True, False)
    options = ReadOptions(cameras, storage_options, revision, frames_by, tolerance_s)
    with _held_warnings() as warned:
        inspector = open_inspector(source, options)
        return _report(inspector, Checker(inspector.name, bool(decode), progress, warned))


def _report(inspector: Inspector, checker: Checker, is_mixed: bool = False) -> Report:
    def is_harmless(fault: Fault) -> bool:
        """A mixture computes the statistics that a source lacks."""
        is_resized = fault.kind == "mixed_sizes" and fault.camera in inspector.resized
        return is_resized or (fault.kind == "no_stats" and is_mixed)

    if isinstance(inspector, MixtureInspector):
        return _mixture_report(inspector, checker)
    episodes = inspector.check(checker)
    faults = [replace(each, stops_training=False) if is_harmless(each) else each for each in _finish(checker)]
    stopped = {fault.episode for fault in faults if fault.stops_training}
    safe = [] if None in stopped else [number for number in episodes if number not in stopped]
    unsafe = sorted(set(episodes).difference(safe))
    return Report(inspector.name, inspector.kind, checker.decode, inspector.cameras, faults, safe, unsafe)


def _finish(checker: Checker) -> list[Fault]:
    for error in checker.warned:
        checker.add(error, stops_training=False)
    return checker.faults()


def _mixture_report(mixture: MixtureInspector, checker: Checker) -> Report:
    sources = [_source_report(each, checker.decode, checker.progress) for each in mixture.sources]
    faults = [replace(fault, dataset_index=n) for n, each in enumerate(sources) for fault in each.faults]
    cameras = []
    if all(each.kind != _UNOPENED for each in sources):
        cameras = mixture.cameras
        is_mixable = not isinstance(mixture.mixture, FramefeedError)
        # A source's own fault would explain statistics that cannot be merged.
        if not (is_mixable and any(fault.stops_training for fault in faults)):
            with _held_warnings():  # The sources' reports already have any warnings about their statistics.
                mixture.check(checker)
    return Report(
        mixture.name, mixture.kind, checker.decode, cameras, _finish(checker) + faults, [], [], sources
    )


def _source_report(source: MixtureSource, decode: bool, progress: Progress) -> Report:
    with _held_warnings() as warned:
        try:
            inspector = source.inspector()
            return _report(inspector, Checker(inspector.name, decode, progress, warned), is_mixed=True)
        except FramefeedError as error:
            (checker := Checker(source.name)).add(error)
            return Report(source.name, _UNOPENED, decode, [], checker.faults(), [], [])


@contextmanager
def _held_warnings() -> Iterator[list[FramefeedError]]:
    """Collect the readers' warnings. If an error ends the check, give them, since they may explain it."""
    warned: list[FramefeedError] = []
    show = warnings.showwarning

    def hold(warning: Any, category: type[Warning], *rest: Any, **named: Any) -> None:
        fault = getattr(warning, "fault", None)
        if fault is not None and fault.kind == "rate_limited":  # It explains a wait, and is not the source's.
            show(warning, category, *rest, **named)
        elif category is UserWarning:
            warned.append(fault or FramefeedError(warning, kind="irregular"))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = hold  # type: ignore[assignment]
            yield warned
    except FramefeedError:
        for error in {str(each): each for each in warned}.values():
            warn_of(error, stacklevel=4)
        raise


class Workaround(NamedTuple):
    """Options that make more episodes safe, and those episodes. None leaves an option as it was."""

    cameras: list[str] | None
    tolerance_s: float | None
    frames_by: str | None
    episodes: list[int]


def find_workaround(report: Report, check_with: Callable[..., Report]) -> Workaround | None:
    """Leave out the cameras that spoil every episode, and set the options that avoid other faults.

    `check_with` checks the same source again, with the options that it is given changed.
    """
    stopping, unsafe = [each for each in report.faults if each.stops_training], set(report.unsafe_episodes)
    spoilt: dict[str | None, set[int]] = defaultdict(set)
    for fault in stopping:
        if not (fault.tolerance_s or fault.frames_by):
            spoilt[fault.camera] |= unsafe if fault.episode is None else {fault.episode}
    kept = [key for key in report.cameras if report.safe_episodes or unsafe - spoilt[None] - spoilt[key]]
    gained = unsafe.difference(spoilt[None], *(spoilt[key] for key in kept))
    if not (kept and gained):
        return None
    avoided = [fault for fault in stopping if fault.camera in kept and fault.episode in gained]
    cameras = None if kept == report.cameras else kept
    if any(fault.frames_by for fault in avoided):
        # That option changes the frames of all episodes, so one that was safe may no longer be.
        safe = check_with(cameras=kept, frames_by="position").safe_episodes
        return Workaround(cameras, None, "position", safe) if len(safe) > len(report.safe_episodes) else None
    tolerance_s = max((fault.tolerance_s or 0 for fault in avoided), default=0) or None
    return Workaround(cameras, tolerance_s, None, sorted(gained.union(report.safe_episodes)))
