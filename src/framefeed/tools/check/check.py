"""`ff.check`: what would stop a run hours in, or feed it wrong data."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any

from framefeed.arguments import one_of
from framefeed.errors import FramefeedError, or_fault, warn_of
from framefeed.formats.lerobot.videos import Matching
from framefeed.storage.source import Location
from framefeed.tools.check.datasets import check_dataset
from framefeed.tools.check.faults import Faults
from framefeed.tools.check.files import check_file, check_recording
from framefeed.tools.check.report import Fault, Report
from framefeed.tools.check.samples import check_samples
from framefeed.tools.check.videos import check_videos
from framefeed.tools.kinds.files import RecordingSubject, VideoSubject
from framefeed.tools.kinds.lerobot import LeRobotSubject
from framefeed.tools.kinds.mixture import MixtureSubject, Source
from framefeed.tools.kinds.samples import SamplesSubject
from framefeed.tools.kinds.videos import VideosSubject
from framefeed.tools.opening import open_subject
from framefeed.tools.progress import Progress, no_progress
from framefeed.tools.subject import Reading, Subject

# Each gives the episodes that it checked. By exact type, so that a new kind cannot pass by another's check.
_CHECKS: dict[type[Subject], Callable[[Any, Faults, bool, Progress], list[int]]] = {
    LeRobotSubject: check_dataset,
    SamplesSubject: check_samples,
    RecordingSubject: check_recording,
    VideoSubject: check_file,
    VideosSubject: check_videos,
}
_UNOPENED = "unopened"


def check(
    source: Location,
    decode: bool = False,
    *,
    cameras: Sequence[str] | None = None,
    tolerance_s: float = 1e-4,
    frames_by: str = "time",
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
) -> Report:
    """The faults of a source, and the episodes that are safe.

    It takes a LeRobot or Lance dataset, a Paimon table's folder, an MCAP file, a rosbag2 folder, a video, a
    folder of videos, or a mixture's TOML file. It reads metadata, rows and indexes, and with `decode` every
    frame too. A source that cannot be opened at all raises. What a reader would warn of becomes a fault, so,
    like `warnings.catch_warnings`, this is not for two threads at once.

    Args, beyond those of `LeRobotDataset`:
        progress: Takes a label and a total, and gives a context whose value is called with steps done.
    """
    one_of("decode", decode, True, False)
    reading = Reading(cameras, storage_options, revision, Matching.of(frames_by, tolerance_s))
    with _held_warnings() as warned:
        subject = open_subject(source, reading)
        if isinstance(subject, MixtureSubject):
            return _of_mixture(subject, warned, bool(decode), progress)
        return _report(subject, warned, bool(decode), progress)


def _of_mixture(
    mixture: MixtureSubject, warned: list[FramefeedError], decode: bool, progress: Progress
) -> Report:
    sources = [_of_source(part, decode, progress) for part in mixture.parts]
    faults, cameras = Faults(mixture.name), []
    if all(each.kind != _UNOPENED for each in sources):
        cameras = mixture.cameras
        if refusal := _refusal(mixture, sources):
            refusal.kind = refusal.kind or "bad_mixture"
            faults.add(refusal)
    for error in warned:
        faults.add(error, stops_training=False)
    found = faults.listed()
    found += [replace(fault, dataset_index=n) for n, each in enumerate(sources) for fault in each.faults]
    return Report(mixture.name, mixture.kind, decode, cameras, found, [], [], sources)


def _refusal(mixture: MixtureSubject, sources: list[Report]) -> FramefeedError | None:
    """Why its sources cannot be mixed, or their statistics merged, unless their own faults explain that."""
    if isinstance(whole := mixture.whole, FramefeedError):
        return whole
    if any(fault.stops_training for each in sources for fault in each.faults):
        return None
    with _held_warnings():  # Each source's report has them.
        stats = or_fault(attrgetter("stats"), whole.meta)
    return stats if isinstance(stats, FramefeedError) else None


def _of_source(part: Source, decode: bool, progress: Progress) -> Report:
    def is_mended(fault: Fault) -> bool:
        """A mixture computes the statistics that a source lacks, and may resize its pictures."""
        return fault.kind == "no_stats" or (
            fault.kind == "mixed_sizes" and part.is_resized(fault.camera or "")
        )

    with _held_warnings() as warned:
        try:
            return _report(part.subject, warned, decode, progress, is_mended)
        except FramefeedError as error:
            (faults := Faults(part.name)).add(error)
            return Report(part.name, _UNOPENED, decode, [], faults.listed(), [], [])


def _report(
    subject: Subject,
    warned: list[FramefeedError],
    decode: bool,
    progress: Progress,
    is_mended: Callable[[Fault], bool] = lambda _: False,
) -> Report:
    """`warned` has what opening the subject warned of, and collects what checking it does."""
    faults = Faults(subject.name, warned)
    episodes = _CHECKS[type(subject)](subject, faults, decode, progress)
    for error in warned:
        faults.add(error, stops_training=False)
    found = [replace(each, stops_training=False) if is_mended(each) else each for each in faults.listed()]
    stopped = {fault.episode for fault in found if fault.stops_training}
    unsafe = set(episodes) if None in stopped else stopped
    return Report(
        subject.name,
        subject.kind,
        decode,
        subject.cameras,
        found,
        [number for number in episodes if number not in unsafe],
        [number for number in episodes if number in unsafe],
    )


@contextmanager
def _held_warnings() -> Iterator[list[FramefeedError]]:
    """The readers' warnings. If an error ends the check, they are given after all: they may explain it."""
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
