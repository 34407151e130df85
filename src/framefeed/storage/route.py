"""A way to one remote object, and the one policy for what goes wrong on it, whatever the service."""

import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from framefeed.errors import AccessDeniedError, MissingFileError, StorageError
from framefeed.executor import POLL_S, check_stop
from framefeed.storage.options import RemoteOptions
from framefeed.storage.source import Buffer

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
# The Hub counts requests in windows of five minutes. This outlasts two of them.
MAX_TOTAL_WAIT_S = 620.0

# Note [Secrets]
# A URL's query and user name, request headers, and the body of an error, which may repeat those, are all
# treated as secret. Messages are built from a route's `name` and a status, and are never chained to a
# library's exception.

BROKEN = 0
"""The status of an answer that did not arrive whole."""
UNUSABLE = 1
"""The status of a request that no second try can help."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str] = {}
    """By lower-case name."""
    body: Buffer = b""
    cause: str = ""
    """What happened, for `BROKEN` and `UNUSABLE`."""

    @property
    def is_good(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_transient(self) -> bool:
        return self.status in (BROKEN, 408, 429) or (self.status >= 500 and self.status != 501)


class Route(ABC):
    """Thread-safe, fork-safe and pickles."""

    def __init__(self, name: str, place: str, options: RemoteOptions, remedy: str) -> None:
        self.name = name
        self.place = place
        """Tells this object from all others. Like `name`, it holds no secret."""
        self.options = options
        self.remedy = remedy
        """What to do when access is denied."""

    @abstractmethod
    def ask(self, begin: int, end: int) -> Reply:
        """One try at these bytes."""

    def ask_later(self, begin: int, end: int, wanted: Future[Any], on_reply: Callable[[Reply], None]) -> bool:
        """Begin one try that needs no thread, if that is possible. Cancelling `wanted` may drop it."""
        return False


def retried(
    name: str,
    options: RemoteOptions,
    ask: Callable[[], Reply],
    first: Reply | None = None,
    wanted: Future[Any] | None = None,
) -> Reply:
    """The first reply that is not a passing fault. `first` is that of a try already made."""
    reply, tries, waited_s = first or ask(), 1, 0.0
    while reply.is_transient:
        backoff_s = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(tries - 1, 20))
        # The global generator belongs to the user, whose seeded transforms must not depend on faults.
        wait_s = _asked_wait_s(reply) + backoff_s * random.SystemRandom().uniform(0.5, 1)
        if tries > options.retries or waited_s + wait_s > MAX_TOTAL_WAIT_S:
            remedy = (
                "It limits the rate of requests: log in, use fewer readers, or set disk_cache"
                if reply.status == 429
                else "Check the address and the network, or raise retries or timeout_s"
            )
            cause = reply.cause or f"the server answered {reply.status}"
            raise StorageError(
                f"{name}: {cause}, on the last of {tries} tries.",
                kind="unreachable",
                file=name,
                remedy=f"{remedy} in storage_options.",
            )
        until = time.monotonic() + wait_s
        while (left_s := until - time.monotonic()) > 0:
            if wanted and wanted.cancelled():
                raise CancelledError
            check_stop()
            time.sleep(min(left_s, POLL_S))
        reply, tries, waited_s = ask(), tries + 1, waited_s + wait_s
    return reply


def _asked_wait_s(reply: Reply) -> float:
    """From Retry-After, in seconds or as a date, or from the Hub's RateLimit header."""
    after = reply.headers.get("retry-after", "")
    if re.fullmatch(r"\d{1,9}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    reset = re.search(r";\s*t\s*=\s*(\d{1,9})", reply.headers.get("ratelimit", ""))
    return int(reset[1]) if reset and reply.status == 429 else 0


def refusal(name: str, reply: Reply, remedy: str) -> StorageError:
    """The error for a final reply that is not good. `remedy` is that for denied access."""
    if reply.status in (401, 403):
        cause = f"{name}: access is denied ({reply.status})."
        return AccessDeniedError(cause, kind="access_denied", file=name, remedy=remedy)
    if reply.status in (404, 410):
        cause, remedy = f"{name}: no such object ({reply.status}).", "Check the URL, or upload it again."
        return MissingFileError(cause, kind="missing_file", file=name, remedy=remedy)
    cause = reply.cause or f"the server answered {reply.status}"
    remedy = "Check the URL and storage_options." if reply.cause else f"Check the URL. {remedy}"
    return StorageError(f"{name}: {cause}.", kind="unreachable", file=name, remedy=remedy)
