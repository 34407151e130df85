"""What a check finds."""

from collections import defaultdict
from dataclasses import dataclass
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

    @property
    def message(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


@dataclass(frozen=True)
class Report:
    """The result of `ff.check`. A video or a recording is one episode, numbered 0. Pickles."""

    source: str
    kind: str
    """Which it is: "dataset", "recording" or "video"."""
    decoded: bool
    cameras: list[str]
    faults: list[Fault]
    safe_episodes: list[int]
    """Those that no fault stops, with these cameras and options."""
    unsafe_episodes: list[int]


class WayRound(NamedTuple):
    """Options that make more episodes safe. None leaves one as it was."""

    cameras: list[str] | None
    tolerance_s: float | None
    episodes: list[int]


def way_round(report: Report) -> WayRound | None:
    """Without the cameras that spoil every episode, and with the options that go round other faults."""
    stopping, unsafe = [each for each in report.faults if each.stops_training], set(report.unsafe_episodes)
    spoilt: dict[str | None, set[int]] = defaultdict(set)
    for fault in stopping:
        if fault.tolerance_s is None:
            spoilt[fault.camera] |= unsafe if fault.episode is None else {fault.episode}
    kept = [key for key in report.cameras if report.safe_episodes or unsafe - spoilt[None] - spoilt[key]]
    gained = unsafe.difference(spoilt[None], *(spoilt[key] for key in kept))
    if not (kept and gained):
        return None
    mended = [fault for fault in stopping if fault.camera in kept and fault.episode in gained]
    return WayRound(
        None if kept == report.cameras else kept,
        max((fault.tolerance_s or 0 for fault in mended), default=0) or None,
        sorted(gained.union(report.safe_episodes)),
    )
