"""Credentials that Python code keeps fresh for obstore."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime
from typing import Any

from framefeed.executor import CancellableLock
from framefeed.storage.route import Reply


class Login(ABC):
    """A credential provider, for one process. Thread-safe.

    `renew` comes before each use of the store. So its faults keep their causes, which obstore would blur,
    and obstore's threads never wait for an identity service.
    """

    remedy: str
    """What to do when the service refuses what it gives."""

    def __init__(self) -> None:
        self._gate = CancellableLock()
        self._current: dict[str, Any] = {}

    @abstractmethod
    def _fresh(self) -> dict[str, Any] | Reply:
        """Credentials that are good now, or why there are none. Cheap while the last ones are good."""

    def renew(self) -> Reply | None:
        with self._gate:
            if isinstance(found := self._fresh(), Reply):
                return found
            self._current = found
        return None

    def __call__(self) -> dict[str, Any]:
        # obstore keeps whatever has time left, and only the source knows when that runs out.
        return self._current | {"expires_at": datetime.now(UTC)}
