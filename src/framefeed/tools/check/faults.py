"""The faults found so far."""

from collections.abc import Iterable, Sequence
from typing import Any

from framefeed.errors import FramefeedError
from framefeed.formats.lerobot.alignment import BY_POSITION
from framefeed.formats.lerobot.doubts import Doubt
from framefeed.tools.check.report import Fault


class Faults:
    """Each is kept once, as it was first added."""

    def __init__(self, source: str, warned: Sequence[FramefeedError] = ()) -> None:
        self._source = source
        self._episode: int | None = None
        self.warned = warned
        """What the readers have warned of so far."""
        self._found: dict[tuple[int | None, str | None, str], Fault] = {}

    def of_episode(self, episode: int, file: str) -> "Faults":
        """Adds to these, with this episode and file for a fault that names none."""
        own = Faults(file, self.warned)
        own._found, own._episode = self._found, episode
        return own

    def add(
        self, error: FramefeedError, camera: str | None = None, episodes: Iterable[int] = (), **more: Any
    ) -> None:
        """One fault for each of `episodes`, or else for the error's own. `more` has other fields."""
        camera, cause = error.camera if camera is None else camera, error.detail
        kind, file = error.kind or "unreadable", error.file or self._source
        numbers: list[int | None] = [*episodes]
        for episode in numbers or [self._episode if error.episode is None else error.episode]:
            fault = Fault(kind, episode, camera, file, cause, error.remedy or "", **more)
            self._found.setdefault((episode, camera, cause), fault)

    def doubt(self, doubt: Doubt) -> None:
        """What a reader would warn of."""
        frames_by = "position" if doubt.fault.remedy is BY_POSITION else None
        self.add(doubt.fault, stops_training=doubt.is_unsafe, frames_by=frames_by)

    def listed(self) -> list[Fault]:
        """By episode and then by camera."""
        return sorted(
            self._found.values(), key=lambda f: (-1 if f.episode is None else f.episode, f.camera or "")
        )
