"""The faults that a check finds, how it collects them, and its report."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from framefeed.errors import FramefeedError

Advance: TypeAlias = Callable[[int], object]
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes a label and a total, and gives a context whose value is called with each number of steps done."""


def no_progress(label: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda steps: None)


@dataclass(frozen=True)
class Fault:
    """One thing that `ff.check` found wrong. It is immutable, and pickles.

    Attributes:
        kind: A stable name for the sort of fault, such as "missing_file". Match on this and not on the
            text, whose wording may change.
        episode: The episode's number, or None if the fault concerns every episode.
        camera: The camera's key, or None if the fault does not concern one camera.
        file: The path or URL of the file at fault.
        cause: What is wrong, in words.
        remedy: What to do about it, in words. It may be empty.
        stops_training: Whether the fault ends a run or feeds it wrong data. If not, its episode stays safe.
        tolerance_s: A value of `tolerance_s` that avoids the fault and still gives each row its own frame,
            or None if there is none.
        frames_by: "position" if `frames_by="position"` avoids the fault, or else None.
        dataset_index: In a mixture's report, the source that has the fault. It is None for a fault of the
            mixture itself, and in other reports.
    """

    kind: str
    episode: int | None
    camera: str | None
    file: str
    cause: str
    remedy: str
    stops_training: bool = True
    tolerance_s: float | None = None
    frames_by: str | None = None
    dataset_index: int | None = None

    @property
    def message(self) -> str:
        """The cause, followed by the remedy."""
        return f"{self.cause} {self.remedy}".rstrip()


@dataclass(frozen=True)
class Report:
    """The result of `ff.check`. It pickles.

    A lone video or recording is one episode, numbered 0. In a folder of videos, each video is an episode.

    Attributes:
        source: The path or URL of what was checked, or the name of an open dataset.
        kind: "dataset", "mixture", "recording", "video", "videos" for a folder of them, or "unopened" for
            a mixture's source that cannot be opened.
        decoded: Whether every frame was decoded.
        cameras: The cameras that were checked.
        faults: Every `Fault`, by episode and then by camera. A mixture lists its own, and then those of
            each source in turn.
        safe_episodes: The numbers of the episodes that no fault stops, with these cameras and options.
            It is empty for a mixture, whose episodes are in `sources`.
        unsafe_episodes: The numbers of the other episodes that were checked.
        sources: For a mixture, the report of each source, by `dataset_index`.
    """

    source: str
    kind: str
    decoded: bool
    cameras: list[str]
    faults: list[Fault]
    safe_episodes: list[int]
    unsafe_episodes: list[int]
    sources: list["Report"] = field(default_factory=list)


@dataclass(frozen=True)
class Checker:
    """One check of one source while it runs: its settings, and the faults that it has found so far."""

    file: str
    """The file of a fault that names none."""
    decode: bool = False
    """Whether to decode every frame."""
    progress: Progress = no_progress
    warned: Sequence[FramefeedError] = ()
    """What the readers have warned of so far. Each becomes a fault when the check ends."""
    episode: int | None = None
    """The episode of a fault that names none."""
    _found: dict[tuple[int | None, str | None, str], Fault] = field(default_factory=dict)

    def of_episode(self, episode: int, file: str) -> Self:
        """A checker for one episode's file, which adds its faults to this one's and shows no progress."""
        return replace(self, file=file, episode=episode, progress=no_progress)

    def add(
        self, error: FramefeedError, camera: str | None = None, episodes: Iterable[int] = (), **fields: Any
    ) -> None:
        """Add a fault for each of `episodes`, or else for the error's own. A repeated fault is kept once.

        `fields` are further fields of `Fault`, such as `stops_training`.
        """
        camera, cause = error.camera if camera is None else camera, error.detail
        kind, file = error.kind or "unreadable", error.file or self.file
        numbers: list[int | None] = [*episodes]
        for episode in numbers or [self.episode if error.episode is None else error.episode]:
            fault = Fault(kind, episode, camera, file, cause, error.remedy or "", **fields)
            self._found.setdefault((episode, camera, cause), fault)

    def faults(self) -> list[Fault]:
        """The faults found so far, by episode and then by camera."""
        return sorted(
            self._found.values(), key=lambda f: (-1 if f.episode is None else f.episode, f.camera or "")
        )


def number_ranges(numbers: Iterable[int]) -> str:
    """The numbers as a message lists them, such as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
