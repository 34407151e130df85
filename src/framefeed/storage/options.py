"""`storage_options`: the few that framefeed reads itself, and the rest, which are the service's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from framefeed.arguments import whole_number
from framefeed.errors import BadTypeError, BadValueError
from framefeed.storage.shared_file import byte_count

FETCH_AHEAD_BYTES = 1 << 28
_OWN = ("fetch_ahead", "disk_cache", "retries", "timeout_s")


@dataclass(frozen=True)
class RemoteOptions:
    """Immutable; pickles with its credentials, and never prints them."""

    fetch_ahead: int
    disk_cache: int | None
    """Bytes: 0 for no cache, and None for a size that suits the disk."""
    retries: int
    timeout_s: float
    service: Mapping[str, Any] = field(repr=False)

    def only(self, name: str, *allowed: str) -> None:
        """Refuse the service options that `name` has no use for."""
        if unknown := [key for key in self.service if key not in allowed]:
            raise BadValueError(
                f"{name}: storage_options has the unknown key {unknown[0]!r}. "
                f"Choose from {[*allowed, *_OWN]}."
            )


def remote_options(given: Mapping[str, Any] | None) -> RemoteOptions:
    if not isinstance(given, Mapping | None):
        raise BadTypeError(f"storage_options must be a dict, not {type(given).__name__}.")
    given = {key: value for key, value in (given or {}).items() if value is not None}
    timeout_s = given.get("timeout_s", 20.0)
    if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
        raise BadValueError(f"timeout_s must be a positive number of seconds, not {timeout_s!r}.")
    fetch_ahead, disk_cache = given.get("fetch_ahead", "auto"), given.get("disk_cache", 0)
    return RemoteOptions(
        FETCH_AHEAD_BYTES if fetch_ahead == "auto" else byte_count("fetch_ahead", fetch_ahead),
        None if disk_cache == "auto" else byte_count("disk_cache", disk_cache),
        whole_number("retries", given.get("retries", 7), 0),
        timeout_s,
        {key: value for key, value in given.items() if key not in _OWN},
    )
