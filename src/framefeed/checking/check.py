"""`ff.check`: what would stop a run hours in, or feed it wrong data."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from framefeed.arguments import one_of
from framefeed.checking.datasets import check_dataset
from framefeed.checking.faults import Faults
from framefeed.checking.recordings import check_other_topics, check_summary
from framefeed.checking.report import Report
from framefeed.checking.streams import check_stream
from framefeed.errors import FramefeedError, warn_of
from framefeed.inspecting.progress import Progress, no_progress
from framefeed.inspecting.subject import Subject
from framefeed.storage.source import Location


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
    with _held_warnings() as warned:
        subject = Subject(
            source, cameras, storage_options, revision, tolerance_s=tolerance_s, frames_by=frames_by
        )
        faults, episodes = Faults(subject.name), [0]
        if subject.kind == "dataset":
            episodes = check_dataset(subject, faults, decode, progress)
        else:
            if subject.recording:
                if not warned:  # Or else the reader has said what became of it.
                    check_summary(subject.container, faults)
                check_other_topics(subject.container, subject.recording.cameras, faults, progress)
            _check_cameras(subject, faults, decode, progress)
    for error in warned:
        faults.add(error, stops_training=False)
    found = faults.listed()
    stopped = {fault.episode for fault in found if fault.stops_training}
    unsafe = set(episodes) if None in stopped else stopped
    return Report(
        subject.name,
        subject.kind,
        bool(decode),
        subject.cameras,
        found,
        [number for number in episodes if number not in unsafe],
        [number for number in episodes if number in unsafe],
    )


def _check_cameras(subject: Subject, faults: Faults, decode: bool, progress: Progress) -> None:
    try:
        subject.require_cameras()
    except FramefeedError as error:
        faults.add(error)
    for key in subject.cameras:
        try:
            check_stream(subject, key, faults, decode, progress)
        except FramefeedError as error:
            faults.add(error, key)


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
