"""Remote files and folders, each file pinned to the version that was first seen."""

import re
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from framefeed.counters import Counters
from framefeed.errors import StorageError
from framefeed.executor import Scope, ThreadPool, call
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.byte_cache import CachedSource
from framefeed.storage.joining import announce
from framefeed.storage.route import BROKEN, Facts, Reply, Route, refusal, retried
from framefeed.storage.source import Buffer, Folder, Source, changed_error, removed_error

WAITING_THREADS = 64
# The request that learns a file's size and version also brings its start: a container's header, or the
# whole of a small table.
HEAD_BYTES = 16 << 10
TABLE_HEAD_BYTES = 64 << 10
_TABLES = (".json", ".jsonl", ".parquet")
_MAX_KEPT_HEAD_BYTES = 1 << 25
_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})")

_heads: ProcessLocal[Lru[Buffer]] = ProcessLocal(
    lambda: Lru(_MAX_KEPT_HEAD_BYTES, lambda head: len(head) + 1024)
)


def _version(reply: Reply) -> str:
    return reply.headers.get("etag", "").removeprefix("W/") or reply.headers.get("last-modified", "")


def _time_s(reply: Reply, header: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(reply.headers.get(header, "")).timestamp()
    return None


def _whole_size(reply: Reply) -> int | None:
    found = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", ""))
    return int(found[3]) if found else None


def _as_range(reply: Reply, begin: int, end: int) -> Reply:
    """Make a 206 mean exactly these bytes, as far as the object reaches."""
    size = len(reply.body)
    if reply.status == 200 and begin == 0 and size <= end:
        # A server may send the whole of an object that the range covers.
        if reply.headers.get("content-length", str(size or "")) != str(size):
            return reply
        return Reply(
            206, {**reply.headers, "content-range": f"bytes 0-{max(0, size - 1)}/{size}"}, reply.body
        )
    if reply.status == 206:
        found = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", ""))
        if not found or int(found[1]) != begin:
            return Reply(BROKEN, cause="the server sent other bytes than were asked for, or no size")
        if size != min(end, int(found[3])) - begin:
            return Reply(BROKEN, cause="the answer was cut short")
    return reply


class RemoteFile(Source):
    """Every answer's version and size are compared with the first's, so two versions never mix."""

    is_remote = True
    merge_gap = 96 << 10
    max_waste = 0.0
    """It joins announced reads itself, across batches."""

    def __init__(self, route: Route, counters: Counters, head_bytes: int = 0) -> None:
        self.name = route.name
        self._route = route
        self._counters = counters
        self._head_bytes = max(head_bytes, TABLE_HEAD_BYTES if route.name.endswith(_TABLES) else HEAD_BYTES)
        self._written_s = self._opened_s = 0.0
        head = None
        if (facts := route.recall()) is None:
            reply = self._reply(0, self._head_bytes)
            # No range of an empty object can be satisfied.
            head = b"" if reply.status == 416 else self._body(reply)
            facts = Facts((_whole_size(reply) or 0) if len(head) else 0, _version(reply))
            self._written_s = _time_s(reply, "last-modified") or 0.0
            self._opened_s = _time_s(reply, "date") or int(time.time())
            route.remember(facts)
        self.size, self._version = facts
        self.is_versioned = bool(self._version)
        self.identity = f"{route.place}:{self.size}:{self._version or secrets.token_hex(16)}"
        if head is not None:
            _heads.get().get(self.identity, lambda: head)

    def read(self, offset: int, length: int) -> Buffer:
        if (kept := self._kept(offset, length)) is not None:
            return kept
        data = self._same_version(self._reply(offset, offset + length))
        if length == self.size <= self._head_bytes:  # A small table's columns are read after its footer.
            _heads.get().get(self.identity, lambda: data)
        return data

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        if (kept := self._kept(offset, length)) is not None:
            return lambda: kept
        return announce(self, offset, offset + length, self._route.options.fetch_ahead)

    def check_against(self, first: "RemoteFile") -> None:
        """Raise if this may belong to a later dataset than a file that was opened before it."""
        if self._written_s < first._opened_s:
            return
        if first._written_s + 1 < first._opened_s < self._written_s:
            raise changed_error(self.name, "the object was written after its dataset was opened")
        # Times come in whole seconds, and some servers call every file new.
        first._same_version(first._reply(0, 1))

    def _kept(self, offset: int, length: int) -> Buffer | None:
        if not length:
            return b""
        head = _heads.get().peek(self.identity) if offset + length <= self._head_bytes else None
        return None if head is None or offset + length > len(head) else head[offset : offset + length]

    def begin(self, begin: int, end: int, future: Future[Buffer]) -> None:
        def on_reply(reply: Reply) -> None:
            reply = _as_range(reply, begin, end)
            if reply.status == 206 and self._is_same(reply):
                _settle(future, partial(self._body, reply))
            else:
                on_thread(reply if reply.is_transient or reply.status == 206 else None)

        def on_thread(first: Reply | None) -> None:
            read = lambda: self._same_version(self._reply(begin, end, first, future))  # noqa: E731
            # The thread that begins a read may be working for another reader. `future` alone cancels it.
            with Scope(detached=True).entered():
                call(ThreadPool("fetch", WAITING_THREADS), partial(_settle, future, read))

        if not self._route.ask_later(begin, end, future, on_reply):
            on_thread(None)

    def _reply(
        self, begin: int, end: int, first: Reply | None = None, wanted: Future[Buffer] | None = None
    ) -> Reply:
        route = self._route
        return retried(
            self.name, route.options, lambda: _as_range(route.ask(begin, end), begin, end), first, wanted
        )

    def _is_same(self, reply: Reply) -> bool:
        return (_version(reply), _whole_size(reply)) == (self._version, self.size)

    def _same_version(self, reply: Reply) -> Buffer:
        if reply.status == 416 or (reply.status == 206 and not self._is_same(reply)):
            self._route.remember(None)
            raise changed_error(self.name, "the object was replaced after it was opened")
        if reply.status in (404, 410):
            raise removed_error(self.name, f"no such object ({reply.status})")
        return self._body(reply)

    def _body(self, reply: Reply) -> Buffer:
        if not reply.is_good:
            raise refusal(self.name, reply, self._route.remedy)
        if reply.status != 206:
            raise StorageError(
                f"{self.name}: the server ignores Range requests, so it cannot give part of a file.",
                kind="unsupported",
                file=self.name,
                remedy="Serve the file from one that supports them, or download it.",
            )
        if reply.headers.get("content-encoding", "identity") not in ("identity", "", "aws-chunked"):
            cause, remedy = f"{self.name}: it is served compressed.", "Store it without a Content-Encoding."
            raise StorageError(cause, kind="unsupported", file=self.name, remedy=remedy)
        self._counters._count_read(len(reply.body))
        return reply.body


def _settle(future: Future[Buffer], read: Callable[[], Buffer]) -> None:
    with suppress(InvalidStateError):
        try:
            if not future.cancelled():
                future.set_result(read())
        except BaseException as error:
            future.set_exception(error)


def open_route(route: Route, counters: Counters) -> Source:
    return _through_disk_cache(RemoteFile(route, counters), route.options.disk_cache)


def _through_disk_cache(file: RemoteFile, limit: int | None) -> Source:
    return CachedSource(file, limit) if limit != 0 and file.is_versioned else file


def _new_gates() -> Lru[bool]:
    return Lru(0, int)


class RemoteFolder(Folder):
    """Remembers each file that it has opened, and hands that on to workers. A 404 is not remembered."""

    is_remote = True
    _is_fixed = False
    """Whether its name says which version of each file is meant."""

    def __init__(self, name: str, counters: Counters) -> None:
        self.name = name
        self._counters = counters
        self._opened: dict[str, Source] = {}
        self._first: RemoteFile | None = None
        """The first file that was opened, which stands for the dataset."""
        self._gates = ProcessLocal(_new_gates)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": self._opened.copy()}

    @abstractmethod
    def route(self, relative: str) -> Route: ...

    def open(self, relative: str, head_bytes: int = 0) -> Source:
        return self._open(self._inside(relative), head_bytes)

    def _open(self, relative: str, head_bytes: int = 0) -> Source:
        if relative not in self._opened:
            self._gates.get().get(relative, partial(self._open_once, relative, head_bytes))
        return self._opened[relative]

    def _open_once(self, relative: str, head_bytes: int) -> bool:
        if relative not in self._opened:
            route = self.route(relative)
            file = RemoteFile(route, self._counters, head_bytes)
            if self._first is None:
                self._first = file
            elif not self._is_fixed:
                file.check_against(self._first)
            self._opened.setdefault(relative, _through_disk_cache(file, route.options.disk_cache))
        return True

    def open_width(self) -> int:
        return WAITING_THREADS
