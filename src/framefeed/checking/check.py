"""`ff.check`: what would stop a run hours in, or feed it wrong data."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from framefeed.arguments import one_of
from framefeed.checking.datasets import check_dataset
from framefeed.checking.faults import Faults
from framefeed.checking.files import check_file, check_recording
from framefeed.checking.report import Report
from framefeed.checking.samples import check_samples
from framefeed.errors import FramefeedError, warn_of
from framefeed.inspecting.kinds.files import RecordingSubject, VideoSubject
from framefeed.inspecting.kinds.lerobot import LeRobotSubject
from framefeed.inspecting.kinds.samples import SamplesSubject
from framefeed.inspecting.opening import open_subject
from framefeed.inspecting.progress import Progress, no_progress
from framefeed.inspecting.subject import Reading, Subject
from framefeed.lerobot.videos import Matching
from framefeed.storage.source import Location

# Each gives the episodes that it checked. By exact type, so that a new kind cannot pass by another's check.
_CHECKS: dict[type[Subject], Callable[[Any, Faults, bool, Progress], list[int]]] = {
    LeRobotSubject: check_dataset,
    SamplesSubject: check_samples,
    RecordingSubject: check_recording,
    VideoSubject: check_file,
}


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
    """The faults of a LeRobot dataset, an MCAP recording or a video, and the episodes that are safe.

    It reads metadata, rows and indexes, and with `decode` every frame too. A source that cannot be opened
    at all raises. What a reader would warn of becomes a fault, so, like `warnings.catch_warnings`, this is
    not for two threads at once.

    Args, beyond those of `LeRobotDataset`:
        progress: Takes a label and a total, and gives a context whose value is called with steps done.
    """
    one_of("decode", decode, True, False)
    reading = Reading(cameras, storage_options, revision, Matching.of(frames_by, tolerance_s))
    with _held_warnings() as warned:
        subject = open_subject(source, reading)
        return _report(subject, warned, bool(decode), progress)


def _report(subject: Subject, warned: list[FramefeedError], decode: bool, progress: Progress) -> Report:
    """`warned` has what opening the subject warned of, and collects what checking it does."""
    faults = Faults(subject.name, warned)
    episodes = _CHECKS[type(subject)](subject, faults, decode, progress)
    for error in warned:
        faults.add(error, stops_training=False)
    found = faults.listed()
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

    def hold(warning: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        if category is UserWarning:
            warned.append(getattr(warning, "fault", None) or FramefeedError(warning, kind="irregular"))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = hold  # type: ignore[assignment]
            yield warned
    except FramefeedError:
        for error in {str(each): each for each in warned}.values():
            warn_of(error, stacklevel=4)
        raise
