"""What a check finds."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong, with the fields of a `FramefeedError`. Immutable; pickles."""

    kind: str
    episode: int | None
    """None if it concerns the whole source or the whole camera."""
    camera: str | None
    file: str
    cause: str
    remedy: str
    stops_training: bool = True
    """Whether it ends a run or feeds it wrong data. The others leave their episodes safe."""
    tolerance_s: float | None = None
    """A tolerance that goes round it, with every row still on its own frame."""
    frames_by: str | None = None
    """It is "position" if that goes round it."""
    dataset_index: int | None = None
    """In a mixture, the source that has it."""

    @property
    def message(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


@dataclass(frozen=True)
class Report:
    """The result of `ff.check`. Pickles.

    A video or a recording is one episode, numbered 0. In a folder of videos, each is an episode.
    """

    source: str
    kind: str
    """Which it is: "dataset", "mixture", "recording", "video", or "videos" for a folder of them."""
    decoded: bool
    cameras: list[str]
    faults: list[Fault]
    safe_episodes: list[int]
    """Those that no fault stops, with these cameras and options."""
    unsafe_episodes: list[int]
    sources: list["Report"] = field(default_factory=list)
    """A mixture's, by `dataset_index`. They have its episodes: it has no numbers of its own for them."""


class WayRound(NamedTuple):
    """Options that make more episodes safe. None leaves one as it was."""

    cameras: list[str] | None
    tolerance_s: float | None
    frames_by: str | None
    episodes: list[int]


def way_round(report: Report, check_with: Callable[..., Report]) -> WayRound | None:
    """Without the cameras that spoil every episode, and with the options that go round other faults.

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
    mended = [fault for fault in stopping if fault.camera in kept and fault.episode in gained]
    cameras = None if kept == report.cameras else kept
    if any(fault.frames_by for fault in mended):
        # That changes the frames of all episodes, so one that was safe may no longer be.
        safe = check_with(cameras=kept, frames_by="position").safe_episodes
        return WayRound(cameras, None, "position", safe) if len(safe) > len(report.safe_episodes) else None
    tolerance_s = max((fault.tolerance_s or 0 for fault in mended), default=0) or None
    return WayRound(cameras, tolerance_s, None, sorted(gained.union(report.safe_episodes)))
