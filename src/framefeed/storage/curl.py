"""HTTP requests, all on one thread of each process.

A shuffled epoch makes a request for each frame, so a request's CPU time comes straight out of decoding.
libcurl's multi interface costs a fraction of what a thread for each request does.
"""

import os
import selectors
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pycurl

from framefeed.executor import result_of
from framefeed.process import ProcessLocal
from framefeed.storage.network import Connection
from framefeed.storage.retry import BROKEN, UNUSABLE, Response
from framefeed.storage.source import check_descriptors

MAX_BACKGROUND_REQUESTS = 64
_TICK_S = 0.1
# Error pages may be longer than the range that was asked for.
_SPARE_BYTES = 1 << 16
_CAUSES = {
    pycurl.E_UNSUPPORTED_PROTOCOL: (UNUSABLE, "the server does not speak HTTP"),
    pycurl.E_URL_MALFORMAT: (UNUSABLE, "the URL is malformed"),
    pycurl.E_SSL_CONNECT_ERROR: (BROKEN, "the TLS handshake failed"),
    pycurl.E_COULDNT_RESOLVE_PROXY: (BROKEN, "the proxy's name cannot be resolved"),
    pycurl.E_COULDNT_RESOLVE_HOST: (BROKEN, "the host's name cannot be resolved"),
    pycurl.E_COULDNT_CONNECT: (BROKEN, "no connection can be made"),
    pycurl.E_PARTIAL_FILE: (BROKEN, "the answer was cut short"),
    pycurl.E_OPERATION_TIMEDOUT: (BROKEN, "the server stalled"),
}


@dataclass(slots=True)
class Request:
    url: str = field(repr=False)
    headers: list[str] = field(repr=False)
    max_bytes: int
    """A longer answer is dropped, and its response has the status and headers alone."""
    timeout_s: float
    """The longest time without progress."""
    connection: Connection


class _Transfer:
    __slots__ = ("deadline", "lines", "on_response", "parts", "progress", "request", "wanted")

    def __init__(
        self, request: Request, wanted: Future[Any], on_response: Callable[[Response], None]
    ) -> None:
        self.request, self.wanted, self.on_response = request, wanted, on_response
        self.lines: list[bytes] = []
        self.parts: list[bytes] = []
        self.progress, self.deadline = -1, 0.0

    def has_stalled(self, now: float) -> bool:
        if (progress := len(self.lines) + len(self.parts)) != self.progress:
            self.progress, self.deadline = progress, now + self.request.timeout_s
        return now > self.deadline

    def response(self, handle: Any, error: int) -> Response:
        status, connection = handle.getinfo(pycurl.RESPONSE_CODE), self.request.connection
        if connection.proxy:
            tunnel = handle.getinfo(pycurl.HTTP_CONNECTCODE) if error else 0
            if tunnel >= 300 or status == 407:
                return connection.refused(tunnel or status)
        if error in (pycurl.E_SSL_CACERT, pycurl.E_SSL_CACERT_BADFILE):
            return connection.untrusted()
        if error and error != pycurl.E_FILESIZE_EXCEEDED:
            status, cause = _CAUSES.get(error, (BROKEN, f"the connection broke (curl error {error})"))
            return connection.broken(cause)._replace(status=status)
        headers = {}
        for line in b"".join(self.lines).decode("latin-1").split("\n"):
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        return Response(status, headers, b"" if error else b"".join(self.parts))


class _Client:
    """Other threads only append to the queues and write to the pipe."""

    def __init__(self) -> None:
        self._urgent: deque[_Transfer] = deque()
        self._background: deque[_Transfer] = deque()
        self._active: dict[Any, _Transfer] = {}
        self._idle: dict[Connection, list[Any]] = defaultdict(list)
        self._is_woken = False
        try:
            self._selector = selectors.DefaultSelector()
            self._wake_read, self._wake_write = os.pipe()
        except OSError as error:
            check_descriptors("The HTTP client", error)
            raise
        self._selector.register(self._wake_read, selectors.EVENT_READ)
        self._multi: Any = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(pycurl.M_MAXCONNECTS, 2 * MAX_BACKGROUND_REQUESTS)
        threading.Thread(target=self._run, name="framefeed-http", daemon=True).start()

    def send(self, transfer: _Transfer, *, urgent: bool) -> None:
        (self._urgent if urgent else self._background).append(transfer)
        if not self._is_woken:
            self._is_woken = True
            os.write(self._wake_write, b"\0")

    def _watch(self, what: int, descriptor: int, *_: object) -> None:
        with suppress(KeyError):
            self._selector.unregister(descriptor)
        events = selectors.EVENT_READ if what in (pycurl.POLL_IN, pycurl.POLL_INOUT) else 0
        events |= selectors.EVENT_WRITE if what in (pycurl.POLL_OUT, pycurl.POLL_INOUT) else 0
        if events:
            self._selector.register(descriptor, events)

    def _run(self) -> None:
        next_tick = 0.0
        while True:
            try:
                self._step()
                if (now := time.monotonic()) > next_tick:
                    next_tick = now + _TICK_S
                    for handle, transfer in list(self._active.items()):
                        if transfer.wanted.cancelled() or transfer.has_stalled(now):
                            self._finish(handle, pycurl.E_OPERATION_TIMEDOUT)
            except (OSError, pycurl.error):
                # Such as running out of descriptors. Every waiter must still get a response.
                for handle in list(self._active):
                    self._finish(handle, pycurl.E_FAILED_INIT)

    def _step(self) -> None:
        multi = self._multi
        while self._urgent or (self._background and len(self._active) < MAX_BACKGROUND_REQUESTS):
            self._begin((self._urgent or self._background).popleft())
        wait_s = None
        if self._active:
            due_ms = multi.timeout()
            wait_s = _TICK_S if due_ms < 0 else min(due_ms / 1000, _TICK_S)
        for key, events in self._selector.select(wait_s):
            if key.fd == self._wake_read:
                os.read(key.fd, 4096)
                self._is_woken = False
            else:
                ready = pycurl.CSELECT_IN if events & selectors.EVENT_READ else 0
                ready |= pycurl.CSELECT_OUT if events & selectors.EVENT_WRITE else 0
                multi.socket_action(key.fd, ready)
        if multi.timeout() == 0:
            multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        _, done, failed = multi.info_read()
        for handle in done:
            self._finish(handle, 0)
        for handle, error, _ in failed:
            self._finish(handle, error)

    def _begin(self, transfer: _Transfer) -> None:
        if transfer.wanted.cancelled():
            return
        request = transfer.request
        try:
            idle = self._idle[request.connection]
            handle = idle.pop() if idle else _new_handle(request.connection)
            handle.setopt(pycurl.URL, request.url)
            handle.unsetopt(pycurl.HTTPHEADER)  # An empty list would leave the last request's in place.
            handle.setopt(pycurl.HTTPHEADER, request.headers)
            handle.setopt(pycurl.MAXFILESIZE_LARGE, request.max_bytes + _SPARE_BYTES)
            handle.setopt(pycurl.HEADERFUNCTION, transfer.lines.append)
            handle.setopt(pycurl.WRITEFUNCTION, transfer.parts.append)
            self._multi.add_handle(handle)
        except (ValueError, TypeError, pycurl.error):
            transfer.on_response(Response(UNUSABLE, cause="the URL or a header cannot be sent"))
        else:
            self._active[handle] = transfer

    def _finish(self, handle: Any, error: int) -> None:
        transfer = self._active.pop(handle)
        response = transfer.response(handle, error)
        try:
            self._multi.remove_handle(handle)
            transfer.parts.clear()
            self._idle[transfer.request.connection].append(handle)
        finally:
            transfer.on_response(response)


def _new_handle(connection: Connection) -> Any:
    handle = pycurl.Curl()
    # Empty values keep libcurl from reading the variables itself.
    handle.setopt(pycurl.PROXY, os.fsencode(connection.proxy))
    handle.setopt(pycurl.NOPROXY, "")
    if connection.bundle:
        handle.setopt(pycurl.CAINFO, os.fsencode(connection.bundle.path))
        handle.setopt(pycurl.PROXY_CAINFO, os.fsencode(connection.bundle.path))
        handle.unsetopt(pycurl.CAPATH)  # With one, it parses the file again for each connection.
    if not connection.options.verify:
        handle.setopt(pycurl.SSL_VERIFYPEER, 0)
        handle.setopt(pycurl.SSL_VERIFYHOST, 0)
    handle.setopt(pycurl.PATH_AS_IS, connection.options.path_as_is)
    handle.setopt(pycurl.PROTOCOLS, pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS)
    # Object stores limit each connection's speed, and HTTP/2 would put every request on one.
    handle.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
    handle.setopt(pycurl.USERAGENT, "framefeed")
    handle.setopt(pycurl.NOSIGNAL, 1)
    handle.setopt(pycurl.BUFFERSIZE, 1 << 17)
    # A server that drips bytes never looks stalled.
    handle.setopt(pycurl.LOW_SPEED_LIMIT, 256)
    handle.setopt(pycurl.LOW_SPEED_TIME, 300)
    return handle


_client = ProcessLocal(_Client)


def get_later(request: Request, wanted: Future[Any], on_response: Callable[[Response], None]) -> None:
    """`on_response` runs on the HTTP thread, and must neither wait nor raise."""
    _client.get().send(_Transfer(request, wanted, on_response), urgent=False)


def get_now(request: Request) -> Response:
    """Goes ahead of the requests that nobody waits for yet. Redirects are not followed."""
    responses: list[Response] = []
    arrived: Future[None] = Future()

    def on_response(response: Response) -> None:
        responses.append(response)
        if arrived.set_running_or_notify_cancel():
            arrived.set_result(None)

    _client.get().send(_Transfer(request, arrived, on_response), urgent=True)
    try:
        result_of(arrived)
    finally:
        arrived.cancel()
    return responses[0]
