"""A way to one remote object, and the one policy for what goes wrong on it, whatever the service."""

import random
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from framefeed.errors import AccessDeniedError, MissingFileError, StorageError, warn_of
from framefeed.executor import POLL_S, check_stop
from framefeed.process import ProcessLocal
from framefeed.storage.options import RemoteOptions
from framefeed.storage.source import Buffer

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
# The Hub counts requests in windows of five minutes. This outlasts two of them.
MAX_TOTAL_WAIT_S = 620.0
# The Hub names its reset in whole seconds, so it may come up to one later.
RESET_MARGIN_S = 1.0
_SILENT_WAIT_S = 5.0
_FEWER_REQUESTS = "Log in, use fewer readers, or set disk_cache in storage_options."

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
    """What happened, where the status does not say."""
    remedy: str = ""
    """What to do, where that follows from the cause."""

    @property
    def is_good(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_transient(self) -> bool:
        return self.status in (BROKEN, 408, 429) or (self.status >= 500 and self.status != 501)


class Facts(NamedTuple):
    """What opening an object tells."""

    size: int
    version: str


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

    def recall(self) -> Facts | None:
        """What an earlier opening found, if the object's address says that it cannot have changed."""
        return None

    def remember(self, facts: Facts | None) -> None:  # noqa: B027
        """For `recall`. None takes it back."""


def retried(
    name: str,
    options: RemoteOptions,
    ask: Callable[[], Reply],
    first: Reply | None = None,
    wanted: Future[Any] | None = None,
) -> Reply:
    """The first reply that is not a passing fault. `first` is that of a try already made.

    Each wait for a quota that the server names is bounded by itself, and all other waits in sum.
    """
    reply, tries, waited_s = first or ask(), 1, 0.0
    while reply.is_transient:
        asked_s, backoff_s = (
            _asked_wait_s(reply),
            min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(tries - 1, 20)),
        )
        # The global generator belongs to the user, whose seeded transforms must not depend on faults.
        wait_s = asked_s + backoff_s * random.SystemRandom().uniform(0.5, 1)
        is_quota = reply.status == 429 and asked_s > 0
        if tries > options.retries or wait_s + (0 if is_quota else waited_s) > MAX_TOTAL_WAIT_S:
            raise _given_up(name, reply, tries, asked_s)
        if is_quota or asked_s > _SILENT_WAIT_S:
            _tell_of_wait(name, reply, asked_s)
        until = time.monotonic() + wait_s
        while (left_s := until - time.monotonic()) > 0:
            if wanted and wanted.cancelled():
                raise CancelledError
            check_stop()
            time.sleep(min(left_s, POLL_S))
        reply, tries, waited_s = ask(), tries + 1, waited_s + (0 if is_quota else wait_s)
    return reply


def _given_up(name: str, reply: Reply, tries: int, asked_s: float) -> StorageError:
    cause = reply.cause or f"the server answered {reply.status}"
    cause += f" and asks for a wait of {asked_s:.0f} s" if asked_s else ""
    remedy = (
        f"It limits the rate of requests. {_FEWER_REQUESTS}"
        if reply.status == 429
        else "Check the address and the network, or raise retries or timeout_s in storage_options."
    )
    message = f"{name}: {cause}, on the last of {tries} tries."
    return StorageError(message, kind="unreachable", file=name, remedy=reply.remedy or remedy)


def _tell_of_wait(name: str, reply: Reply, wait_s: float) -> None:
    """Once for all the requests that meet the same pause."""
    pauses, host, now = _pauses.get(), "/".join(name.split("/")[:3]), time.monotonic()
    with pauses.lock:
        if now < pauses.until.get(host, 0):
            return
        pauses.until[host] = now + wait_s
    cause = (
        "the quota of requests is used up (429)" if reply.status == 429 else f"it is busy ({reply.status})"
    )
    end = time.strftime("%H:%M:%S", time.localtime(time.time() + wait_s))
    message = f"{name}: {cause}, so framefeed waits {wait_s:.0f} s as the server asks, until {end}."
    warn_of(StorageError(message, kind="rate_limited", file=name, remedy=_FEWER_REQUESTS))


class _Pauses:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.until: dict[str, float] = {}


_pauses = ProcessLocal(_Pauses)


def _asked_wait_s(reply: Reply) -> float:
    """From Retry-After, in seconds or as a date, or from the Hub's RateLimit header."""
    after = reply.headers.get("retry-after", "")
    if re.fullmatch(r"\d{1,9}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    reset = re.search(r";\s*t\s*=\s*(\d{1,9})", reply.headers.get("ratelimit", ""))
    return int(reset[1]) + RESET_MARGIN_S if reset and reply.status == 429 else 0


def refusal(name: str, reply: Reply, remedy: str) -> StorageError:
    """The error for a final reply that is not good. `remedy` is that for denied access."""
    if reply.status in (401, 403):
        cause = f"{name}: {reply.cause or f'access is denied ({reply.status})'}."
        return AccessDeniedError(cause, kind="access_denied", file=name, remedy=reply.remedy or remedy)
    if reply.status in (404, 410):
        cause, remedy = f"{name}: no such object ({reply.status}).", "Check the URL, or upload it again."
        return MissingFileError(cause, kind="missing_file", file=name, remedy=remedy)
    cause = reply.cause or f"the server answered {reply.status}"
    remedy = "Check the URL and storage_options." if reply.cause else f"Check the URL. {remedy}"
    return StorageError(f"{name}: {cause}.", kind="unreachable", file=name, remedy=reply.remedy or remedy)
