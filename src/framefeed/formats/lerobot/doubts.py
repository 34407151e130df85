"""What a reader does about a disagreement that it can read past."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from framefeed.errors import FramefeedError, warn_of


class Doubt(NamedTuple):
    fault: FramefeedError
    is_unsafe: bool = False
    """Whether the episode's samples may be wrong."""


OnDoubt: TypeAlias = Callable[[Doubt], None]


class WarnOnce:
    """One warning for each kind of doubt about each camera. `ff.check` lists them all."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, doubt: Doubt) -> None:
        topic = f"{doubt.fault.kind} {doubt.fault.camera} {doubt.is_unsafe}"
        if topic not in self._topics:
            self._topics.add(topic)
            warn_of(doubt.fault, topic)
