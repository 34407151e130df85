"""Remote files and folders, each file pinned to the version that was first seen."""

import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple

from framefeed.counters import Counters
from framefeed.errors import StorageError
from framefeed.executor import Scope, ThreadPool, call
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.byte_cache import CachedSource
from framefeed.storage.options import RemoteOptions
from framefeed.storage.prefetch import announce
from framefeed.storage.retry import BROKEN, Response, refusal, retried
from framefeed.storage.shared_answers import IS_COPY, SharedAnswers, answers_of_unpickled
from framefeed.storage.source import (
    WAITING_THREADS,
    Buffer,
    Folder,
    Source,
    changed_error,
    folders_of,
    removed_error,
)

# The request that learns a file's size and version also brings its start: a container's header, or the
# whole of a small table.
HEAD_BYTES = 16 << 10
TABLE_HEAD_BYTES = 64 << 10
_TABLES = (".json", ".jsonl", ".parquet")
_MAX_HEAD_BYTES = 1 << 25
_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})")

_heads: ProcessLocal[Lru[Buffer]] = ProcessLocal(lambda: Lru(_MAX_HEAD_BYTES, lambda head: len(head) + 1024))


class ObjectInfo(NamedTuple):
    size: int
    version: str


class RemoteObject(ABC):
    """How one service is asked for the bytes of one object. Thread-safe, fork-safe and pickles."""

    def __init__(self, name: str, address: str, options: RemoteOptions, remedy: str) -> None:
        self.name = name
        self.address = address
        """Tells this object from all others in the keys of stored files. Like `name`, it holds no secret."""
        self.options = options
        self.remedy = remedy
        """What to do when access is denied."""

    @abstractmethod
    def get_range(self, begin: int, end: int, stale_link: object) -> Response:
        """One try at these bytes, with another link than `stale_link`."""

    def start_get(
        self, begin: int, end: int, wanted: Future[Any], on_response: Callable[[Response], None]
    ) -> bool:
        """Begin one try that needs no thread, if that is possible. Cancelling `wanted` may drop it."""
        return False

    def cached_info(self) -> ObjectInfo | None:
        """What an earlier opening found, if the object's address says that it cannot have changed."""
        return None

    def cache_info(self, info: ObjectInfo | None) -> None:  # noqa: B027
        """Store what `cached_info` is to give. None takes it back."""


def _version(response: Response) -> str:
    return response.headers.get("etag", "").removeprefix("W/") or response.headers.get("last-modified", "")


def _time_s(response: Response, header: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(response.headers.get(header, "")).timestamp()
    return None


def _whole_size(response: Response) -> int | None:
    found = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    return int(found[3]) if found else None


def _as_range(response: Response, begin: int, end: int) -> Response:
    """Make a 206 mean exactly these bytes, as far as the object reaches."""
    size = len(response.body)
    if response.status == 200 and begin == 0 and size <= end:
        # A server may send the whole of an object that the range covers.
        if response.headers.get("content-length", str(size or "")) != str(size):
            return response
        headers = {**response.headers, "content-range": f"bytes 0-{max(0, size - 1)}/{size}"}
        return Response(206, headers, response.body)
    if response.status == 206:
        found = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
        if not found or int(found[1]) != begin:
            return Response(BROKEN, cause="the server sent other bytes than were asked for, or no size")
        if size != min(end, int(found[3])) - begin:
            return Response(BROKEN, cause="the answer was cut short")
    return response


class RemoteFile(Source):
    """Every answer's version and size are compared with the first's, so two versions never mix."""

    is_remote = True
    merge_gap = 96 << 10
    max_waste = 0.0
    """It joins announced reads itself, across batches."""

    def __init__(
        self,
        remote: RemoteObject,
        counters: Counters,
        head_bytes: int = 0,
        shared: SharedAnswers | None = None,
    ) -> None:
        self.name, self._shared = remote.name, shared
        self._remote = remote
        self._counters = counters
        self._head_bytes = max(head_bytes, TABLE_HEAD_BYTES if remote.name.endswith(_TABLES) else HEAD_BYTES)
        self._written_s = self._opened_s = 0.0
        head = None
        if (info := remote.cached_info()) is None:
            response = self._shared_response(0, self._head_bytes)
            # No range of an empty object can be satisfied.
            head = b"" if response.status == 416 else self._body(response)
            info = ObjectInfo((_whole_size(response) or 0) if len(head) else 0, _version(response))
            self._written_s = _time_s(response, "last-modified") or 0.0
            self._opened_s = _time_s(response, "date") or int(time.time())
            remote.cache_info(info)
        self.size, self._version = info
        self.is_versioned = bool(self._version)
        self.identity = f"{remote.address}:{self.size}:{self._version or secrets.token_hex(16)}"
        if head is not None:
            _heads.get().get(self.identity, lambda: head)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"_shared": answers_of_unpickled.get()}

    def read(self, offset: int, length: int) -> Buffer:
        if (head := self._from_head(offset, length)) is not None:
            return head
        data = self._same_version(self._shared_response(offset, offset + length))
        if length == self.size <= self._head_bytes:  # A small table's columns are read after its footer.
            _heads.get().get(self.identity, lambda: data)
        return data

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        if (head := self._from_head(offset, length)) is not None:
            return lambda: head
        return announce(self, offset, offset + length, self._remote.options.fetch_ahead)

    def check_against(self, first: "RemoteFile") -> None:
        """Raise if this may belong to a later dataset than a file that was opened before it."""
        if self._written_s < first._opened_s:
            return
        if first._written_s + 1 < first._opened_s < self._written_s:
            raise changed_error(self.name, "the object was written after its dataset was opened")
        # Times come in whole seconds, and some servers call every file new.
        first._same_version(first._response(0, 1))

    def _from_head(self, offset: int, length: int) -> Buffer | None:
        if not length:
            return b""
        head = _heads.get().peek(self.identity) if offset + length <= self._head_bytes else None
        return None if head is None or offset + length > len(head) else head[offset : offset + length]

    def begin(self, begin: int, end: int, future: Future[Buffer]) -> None:
        def on_response(response: Response) -> None:
            response = _as_range(response, begin, end)
            if response.status == 206 and self._is_same(response):
                _settle(future, partial(self._body, response))
            else:
                on_thread(response if response.is_transient or response.status == 206 else None)

        def on_thread(first: Response | None) -> None:
            read_on_thread(future, lambda: self._same_version(self._response(begin, end, first, future)))

        if not self._remote.start_get(begin, end, future, on_response):
            on_thread(None)

    def _shared_response(self, begin: int, end: int) -> Response:
        ask = partial(self._response, begin, end)
        return self._shared.answer(self._remote.address, begin, end, ask) if self._shared else ask()

    def _response(
        self, begin: int, end: int, first: Response | None = None, wanted: Future[Buffer] | None = None
    ) -> Response:
        def send(stale_link: object) -> Response:
            return _as_range(self._remote.get_range(begin, end, stale_link), begin, end)

        return retried(self.name, self._remote.options, send, first, wanted)

    def _is_same(self, response: Response) -> bool:
        return (_version(response), _whole_size(response)) == (self._version, self.size)

    def _same_version(self, response: Response) -> Buffer:
        if response.status == 416 or (response.status == 206 and not self._is_same(response)):
            self._remote.cache_info(None)
            raise changed_error(self.name, "the object was replaced after it was opened")
        if response.status in (404, 410):
            raise removed_error(self.name, f"no such object ({response.status})")
        return self._body(response)

    def _body(self, response: Response) -> Buffer:
        if not response.ok:
            raise refusal(self.name, response, self._remote.remedy)
        if response.status != 206:
            raise StorageError(
                f"{self.name}: the server ignores Range requests, so it cannot give part of a file.",
                kind="unsupported",
                file=self.name,
                remedy="Serve the file from one that supports them, or download it.",
            )
        if response.headers.get("content-encoding", "identity") not in ("identity", "", "aws-chunked"):
            cause, remedy = f"{self.name}: it is served compressed.", "Store it without a Content-Encoding."
            raise StorageError(cause, kind="unsupported", file=self.name, remedy=remedy)
        if IS_COPY not in response.headers:
            self._counters._count_read(len(response.body))
        return response.body


def _settle(future: Future[Buffer], read: Callable[[], Buffer]) -> None:
    with suppress(InvalidStateError):
        try:
            if not future.cancelled():
                future.set_result(read())
        except BaseException as error:
            future.set_exception(error)


def read_on_thread(future: Future[Buffer], read: Callable[[], Buffer]) -> None:
    """Settle the future with a read that waits, on one of the threads for fetches."""
    # The thread that begins a read may be working for another reader. `future` alone cancels it.
    with Scope(detached=True).entered():
        call(ThreadPool("fetch", WAITING_THREADS), partial(_settle, future, read))


def open_object(remote: RemoteObject, counters: Counters) -> Source:
    return _through_disk_cache(RemoteFile(remote, counters), remote.options.disk_cache)


def _through_disk_cache(file: RemoteFile, limit: int | None) -> Source:
    return CachedSource(file, limit) if limit != 0 and file.is_versioned else file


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
        self._shared: SharedAnswers | None = None
        self._locks: ProcessLocal[Lru[bool]] = ProcessLocal(partial(Lru, 0))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": self._opened.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"_shared": answers_of_unpickled.get()}

    @abstractmethod
    def _object(self, relative: str) -> RemoteObject: ...

    def open(self, relative: str, head_bytes: int = 0) -> Source:
        return self._open(self._inside(relative), head_bytes)

    def _open(self, relative: str, head_bytes: int = 0) -> Source:
        if relative not in self._opened:
            self._locks.get().get(relative, partial(self._open_once, relative, head_bytes))
        return self._opened[relative]

    def _open_once(self, relative: str, head_bytes: int) -> bool:
        if relative not in self._opened:
            remote = self._object(relative)
            file = RemoteFile(remote, self._counters, head_bytes, self._shared)
            if self._first is None:
                self._first = file
            elif not self._is_fixed:
                file.check_against(self._first)
            self._opened.setdefault(relative, _through_disk_cache(file, remote.options.disk_cache))
        return True

    @abstractmethod
    def _list(self, relative: str, **how: bool) -> list[str]:
        """Sorted names. `how` is `one_page=True`, or `recursive=False`, which gives folders as "name/"."""

    def files_under(self, relative: str) -> list[str]:
        return self._list(relative)

    def first_files(self) -> list[str]:
        return self._list("", one_page=True)

    def files_at_top(self) -> list[str]:
        return [name for name in self._list("", recursive=False) if "/" not in name]

    def folders_in(self, relative: str) -> list[str]:
        return folders_of(self._list(relative, recursive=False), relative)
