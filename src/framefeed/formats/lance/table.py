"""One Lance table at one version, in any process, and each MP4 in its blob column as a source of bytes."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

from framefeed.counters import Counters
from framefeed.errors import BadValueError, FramefeedError
from framefeed.executor import CancellableLock
from framefeed.extras import import_extra
from framefeed.formats.lerobot_base.libraries import (
    LibrarySource,
    PinnedFiles,
    library_errors,
    plain_settings,
)
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.options import SERVICES, RemoteOptions
from framefeed.storage.source import Buffer, changed_error
from framefeed.storage.urls import scheme_of

T = TypeVar("T")

MAX_OPEN_TABLES = 256
# A local one holds a descriptor.
MAX_OPEN_BLOBS = 128
_LANCE_SCHEMES = {"S3": "s3", "GCS": "gs", "Azure": "az"}
_GONE = "If its old versions were cleaned up or it was converted again, open it again. If not, restore it."

# A blob's handle hangs in a forked child, so these outlive their datasets: no child may use or free one.
_tables: ProcessLocal[Lru[Any]] = ProcessLocal(lambda: Lru(MAX_OPEN_TABLES))
_blobs: ProcessLocal[Lru[Any]] = ProcessLocal(lambda: Lru(MAX_OPEN_BLOBS))
BLOB_COLUMN = "video_bytes"
_MAX_CALL_BYTES = 1 << 22


class LanceTable:
    """Keeps to the version that was the latest when it was made. Thread-safe, fork-safe and pickles."""

    def __init__(self, root: str, table: str, remote: RemoteOptions | None) -> None:
        self.name = f"{root}/{table}.lance"
        self.remote = remote
        self._root, self._table, self._token = root, table, uuid4().int
        self._version: int | None = None
        self._written_s: float | None = None
        self._opened()
        self._files = PinnedFiles(self.name, remote is not None, _GONE)
        self.identity = f"{self.name}@{self._version}:{self._written_s!r}"

    def use(self, query: Callable[[Any], T]) -> T:
        """`query` of lancedb's table."""
        table = self._opened()
        with self._errors():
            return query(table)

    def read_blob(self, column: str, row_id: int, ranges: list[tuple[int, int]]) -> list[bytes]:
        """These (offset, length) ranges."""
        handle = _blobs.get().get(
            (self._token, column, row_id), lambda: self.use(lambda t: t.fetch_blob_files(column, [row_id])[0])
        )
        with self._errors():
            data: list[bytes] = handle.read_ranges(ranges)
        return data

    def _errors(self) -> AbstractContextManager[None]:
        if self._version is None:
            return library_errors(
                self.name, self.remote is not None, "Restore it, or convert the dataset again."
            )
        return self._files.errors()

    def _opened(self) -> Any:
        return _tables.get().get(self._token, self._open)

    def _open(self) -> Any:
        lancedb = import_extra("lancedb", "lance", f"{self._root} is a LeRobot dataset in the Lance layout")
        uri, settings = _connection(self._root, self.remote)
        with self._errors():
            if not self.remote:
                os.stat(self.name)  # Connecting would make the folder again.
            database = lancedb.connect(uri, storage_options=settings)
            table = database.open_table(self._table, version=self._version)
            version = table.version
            written_s = next(
                each["timestamp"].timestamp() for each in table.list_versions() if each["version"] == version
            )
        # A table that is written anew counts its versions from 1 again.
        if self._written_s not in (None, written_s):
            raise changed_error(self.name, "the table was written anew after it was opened")
        self._version, self._written_s = version, written_s
        return table


def _connection(root: str, remote: RemoteOptions | None) -> tuple[str, dict[str, str]]:
    """The URI and the `storage_options` for lancedb."""
    scheme = scheme_of(root)
    if remote is None:
        return root, {}
    if scheme in SERVICES:
        timeout = f"{remote.timeout_s * 1000:.0f}ms"
        settings = {"allow_http": "true", "connect_timeout": timeout, "timeout": timeout}
        settings |= {"client_max_retries": str(remote.retries)} | plain_settings(root, remote)
        return f"{_LANCE_SCHEMES[SERVICES[scheme]]}://{root.partition('://')[2]}", settings
    if scheme == "hf" and not (remote.service.get("endpoint") or os.environ.get("HF_ENDPOINT")):
        from huggingface_hub import get_token

        from framefeed.storage.hub import parse_hub_url

        kind, repo, commit, path = parse_hub_url(root)
        token = remote.service.get("token")
        given = {"revision": commit, "token": get_token() if token in (None, True) else token}
        return f"hf://{kind}/{repo}/{path}".rstrip("/"), {key: each for key, each in given.items() if each}
    place = "a mirror of the Hub" if scheme == "hf" else "a web server"
    raise BadValueError(
        f"{root} is a LeRobot dataset in the Lance layout, which cannot be read from {place}.",
        kind="unsupported",
        file=root,
        remedy="Download it, or read it from a bucket.",
    )


class _BatchedRead:
    """Ranges that go to lancedb together, when the first of them is needed."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []
        self._room = _MAX_CALL_BYTES
        self._parts: list[bytes] | None = None
        self._lock, self._reading = threading.Lock(), CancellableLock()

    def join(self, offset: int, length: int) -> int | None:
        """The range's number, or None if the call is full or has begun."""
        with self._lock:
            if self._room <= 0:
                return None
            self._room -= length
            self._ranges.append((offset, length))
            return len(self._ranges) - 1

    def parts(self, read: Callable[[list[tuple[int, int]]], list[bytes]]) -> list[bytes]:
        """None of them, if any fails."""
        with self._reading:
            if self._parts is None:
                with self._lock:
                    self._room = 0
                try:
                    self._parts = read(self._ranges)
                except FramefeedError:
                    self._parts = []
            return self._parts


def _first_batch() -> list[_BatchedRead]:
    return [_BatchedRead()]


class LanceBlob(LibrarySource):
    """A call into lancedb costs ten times a local read, so the local reads that are announced share one."""

    def __init__(self, table: LanceTable, name: str, row_id: int, size: int, counters: Counters) -> None:
        super().__init__(counters, table.remote)
        self.name, self.size, self.identity = name, size, f"{table.identity}#{row_id}"
        self._read_ranges = partial(table.read_blob, BLOB_COLUMN, row_id)
        self._latest = ProcessLocal(_first_batch)

    def _read(self, offset: int, length: int) -> bytes:
        return self._read_ranges([(offset, length)])[0]

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        if self.is_remote or not length:
            return super().start_read(offset, length)
        latest = self._latest.get()
        while (number := (call := latest[0]).join(offset, length)) is None:
            latest[0] = _BatchedRead()
        return partial(self._part, call, number, offset, length)

    def _part(self, call: _BatchedRead, number: int, offset: int, length: int) -> Buffer:
        if not (parts := call.parts(self._read_ranges)) or len(parts[number]) != length:
            return self.read(offset, length)  # By itself, so that a fault is its own.
        self._counters._count_read(length)
        return parts[number]
