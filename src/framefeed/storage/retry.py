"""A server's response, and the one policy for trying again, whatever the service."""

import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from framefeed.errors import AccessDeniedError, MissingFileError, StorageError, warn_of
from framefeed.executor import POLL_S, check_stop
from framefeed.process import ProcessLocal
from framefeed.storage.options import RemoteOptions
from framefeed.storage.source import Buffer, check_descriptors

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
# The Hub counts requests in windows of five minutes. This outlasts two of them.
MAX_TOTAL_WAIT_S = 620.0
# The Hub names its reset in whole seconds, so it may come up to one later.
RESET_MARGIN_S = 1.0
_SILENT_WAIT_S = 5.0
_MAX_NEW_LINKS = 3
_FEWER_REQUESTS = "Log in, use fewer readers, or set disk_cache in storage_options."

# Note [Secrets]
# A URL's query and user name, request headers, and the body of an error, which may repeat those, are all
# treated as secret. Messages are built from an object's `name` and a status, and are never chained to a
# library's exception.

BROKEN = 0
"""The status of an answer that did not arrive whole."""
UNUSABLE = 1
"""The status of a request that no second try can help."""


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str] = {}
    """By lower-case name."""
    body: Buffer = b""
    cause: str = ""
    """What happened, where the status does not say."""
    remedy: str = ""
    """What to do, where that follows from the cause."""
    stale_link: object = None
    """The link that was asked, if a new one may do better: it may have expired, or be for another region."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_transient(self) -> bool:
        return self.status in (BROKEN, 408, 429) or (self.status >= 500 and self.status != 501)


def retried(
    name: str,
    options: RemoteOptions,
    send: Callable[[object], Response],
    first: Response | None = None,
    wanted: Future[Any] | None = None,
) -> Response:
    """The first response that is neither a passing fault nor a call for a new link.

    `send` makes one try, and is given the last one's `stale_link`. `first` is the response to a try that has
    been made already. Each wait for a quota that the server names is bounded alone, and all others in sum.
    """
    response, tries, new_links, waited_s = first or send(None), 1, 0, 0.0
    while True:
        if response.stale_link and new_links < _MAX_NEW_LINKS:
            response, new_links = send(response.stale_link), new_links + 1
            continue
        if not response.is_transient:
            return response
        asked_s = _asked_wait_s(response)
        backoff_s = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(tries - 1, 20))
        # The global generator belongs to the user, whose seeded transforms must not depend on faults.
        wait_s = asked_s + backoff_s * random.SystemRandom().uniform(0.5, 1)
        is_quota = response.status == 429 and asked_s > 0
        if tries > options.retries or wait_s + (0 if is_quota else waited_s) > MAX_TOTAL_WAIT_S:
            check_descriptors(name)
            raise _given_up(name, response, tries, asked_s)
        if is_quota or asked_s > _SILENT_WAIT_S:
            _warn_of_wait(name, response, asked_s)
        until = time.monotonic() + wait_s
        while (left_s := until - time.monotonic()) > 0:
            if wanted and wanted.cancelled():
                raise CancelledError
            check_stop()
            time.sleep(min(left_s, POLL_S))
        waited_s += 0 if is_quota else wait_s
        response, tries, new_links = send(None), tries + 1, 0


def _given_up(name: str, response: Response, tries: int, asked_s: float) -> StorageError:
    cause = response.cause or f"the server answered {response.status}"
    cause += f" and asks for a wait of {asked_s:.0f} s" if asked_s else ""
    remedy = (
        f"It limits the rate of requests. {_FEWER_REQUESTS}"
        if response.status == 429
        else "Check the address and the network, or raise retries or timeout_s in storage_options."
    )
    message = f"{name}: {cause}, on the last of {tries} tries."
    return StorageError(message, kind="unreachable", file=name, remedy=response.remedy or remedy)


def _warn_of_wait(name: str, response: Response, wait_s: float) -> None:
    """Once for all the requests that meet the same pause."""
    pauses, host, now = _pauses.get(), "/".join(name.split("/")[:3]), time.monotonic()
    with _pauses_lock.get():
        if now < pauses.get(host, 0):
            return
        pauses[host] = now + wait_s
    cause = (
        "the quota of requests is used up (429)"
        if response.status == 429
        else f"it is busy ({response.status})"
    )
    end = time.strftime("%H:%M:%S", time.localtime(time.time() + wait_s))
    message = f"{name}: {cause}, so framefeed waits {wait_s:.0f} s as the server asks, until {end}."
    warn_of(StorageError(message, kind="rate_limited", file=name, remedy=_FEWER_REQUESTS))


_pauses: ProcessLocal[dict[str, float]] = ProcessLocal(dict)
"""By host, the end of the last pause that was warned of."""
_pauses_lock = ProcessLocal(threading.Lock)


def _asked_wait_s(response: Response) -> float:
    """From Retry-After, in seconds or as a date, or from the Hub's RateLimit header."""
    after = response.headers.get("retry-after", "")
    if re.fullmatch(r"\d{1,9}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    reset = re.search(r";\s*t\s*=\s*(\d{1,9})", response.headers.get("ratelimit", ""))
    return int(reset[1]) + RESET_MARGIN_S if reset and response.status == 429 else 0


def refusal(name: str, response: Response, remedy: str) -> StorageError:
    """The error for a final response that is not good. `remedy` is that for denied access."""
    if response.cause:  # No connection can be made and no certificate be read without a descriptor.
        check_descriptors(name)
    if response.status in (401, 403):
        cause = f"{name}: {response.cause or f'access is denied ({response.status})'}."
        return AccessDeniedError(cause, kind="access_denied", file=name, remedy=response.remedy or remedy)
    if response.status in (404, 410):
        cause, remedy = f"{name}: no such object ({response.status}).", "Check the URL, or upload it again."
        return MissingFileError(cause, kind="missing_file", file=name, remedy=remedy)
    cause = response.cause or f"the server answered {response.status}"
    remedy = "Check the URL and storage_options." if response.cause else f"Check the URL. {remedy}"
    return StorageError(f"{name}: {cause}.", kind="unreachable", file=name, remedy=response.remedy or remedy)
