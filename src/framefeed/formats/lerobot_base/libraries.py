"""Reading through a table format's own library: its import, its errors, its settings and its bytes."""

import hashlib
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa

from framefeed.columns.parquet import RowFile, damaged_error
from framefeed.counters import Counters
from framefeed.errors import (
    AccessDeniedError,
    BadValueError,
    FramefeedError,
    MissingFileError,
    StorageError,
    Translating,
)
from framefeed.formats.lerobot_base.layout import Layout
from framefeed.formats.lerobot_base.row_locator import DataFiles
from framefeed.storage.options import SERVICES, RemoteOptions, store_config
from framefeed.storage.prefetch import announce
from framefeed.storage.records import Records
from framefeed.storage.remote import RemoteFile, read_on_thread
from framefeed.storage.source import Buffer, Source, changed_error, check_descriptors
from framefeed.storage.urls import scheme_of

# A query of this many rows of numbers costs about twice as much as a query of one.
GROUP_ROWS = 8192
_DENIED = re.compile(r"(?i)access.?denied|permission denied|forbidden|unauthorized|status code: 40[13]")
_MISSING = re.compile(
    r"(?i)not.?found|does not exist|no longer exists|no.?such.?(key|file|bucket)|status code: 404"
)


def library_errors(name: str, is_remote: bool, if_missing: str) -> Translating[BaseException]:
    """Make ours of whatever a library raises. `if_missing` is the remedy for a file that is not there."""
    return Translating(BaseException, partial(_translated, name, is_remote, if_missing))


class PinnedFiles:
    """The files of a table that has been opened. Upkeep removes those of old versions."""

    def __init__(self, name: str, is_remote: bool, if_gone: str) -> None:
        self._name, self._is_remote, self._if_gone = name, is_remote, if_gone
        self._at_first = self._listing()

    def _listing(self) -> bytes:
        walk = () if self._is_remote else os.walk(self._name)
        return hashlib.sha256(repr(sorted((at, sorted(names)) for at, _, names in walk)).encode()).digest()

    def errors(self) -> Translating[BaseException]:
        """Make ours of whatever the table's library raises."""
        return Translating(BaseException, self._translated)

    def _translated(self, error: BaseException) -> FramefeedError | None:
        ours = _translated(self._name, self._is_remote, self._if_gone, error)
        self._mark_if_changed(ours or error)
        return ours

    def missing_as_changed(self) -> Translating[MissingFileError]:
        return Translating(MissingFileError, self._mark_if_changed)

    def _mark_if_changed(self, error: BaseException) -> None:
        """A missing file means that the table has changed, unless its folder is known to be as it was."""
        if isinstance(error, MissingFileError) and (self._is_remote or self._listing() != self._at_first):
            error.kind, error.remedy = "changed", self._if_gone


def _translated(name: str, is_remote: bool, if_missing: str, error: BaseException) -> FramefeedError | None:
    is_failure = isinstance(error, Exception) or type(error).__name__ == "PanicException"  # Rust's panic.
    if isinstance(error, FramefeedError | MemoryError) or not is_failure:
        return None
    check_descriptors(name, error)
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    # What a library says of remote storage may repeat a request. See Note [Secrets].
    said = type(error).__name__ if is_remote else f"{text:.400}".rstrip(". ")
    if _DENIED.search(text):
        remedy = "Check the credentials." if is_remote else "Check the files' permissions."
        return AccessDeniedError(
            f"{name}: access is denied ({said}).", kind="access_denied", file=name, remedy=remedy
        )
    if _MISSING.search(text):
        cause = f"{name}, or a file of it, does not exist ({said})."
        return MissingFileError(cause, kind="missing_file", file=name, remedy=if_missing)
    cause = f"{name} cannot be read ({said})."
    if is_remote:
        remedy = "Check the address, the network and the credentials, and that the table is whole."
        return StorageError(cause, kind="unreachable", file=name, remedy=remedy)
    return damaged_error(name, cause)


def plain_settings(url: str, options: RemoteOptions) -> dict[str, str]:
    """A bucket's `storage_options` as text, under obstore's names."""
    service = SERVICES[scheme_of(url) or ""]
    config = store_config(service, options.service)
    if service == "S3":
        from framefeed.storage.aws import AwsSettings

        config = AwsSettings(urlsplit(url).netloc, config).library_config()
    config |= config.pop("client_options", {})
    if code := [key for key, value in config.items() if callable(value)]:
        raise BadValueError(
            f"{url} is read by its format's own library, which cannot call {code[0]} in storage_options.",
            remedy="Give the credentials as text.",
        )
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in config.items()
        if value is not None
    }


class TableRows(RowFile):
    """A table's rows, in groups of one size."""

    if_no_column = "Restore the table, or take the feature out of its metadata."

    def __init__(self, length: int, group_rows: int | None = None) -> None:
        self.length, self.group_rows = length, group_rows or GROUP_ROWS

    def group_lengths(self) -> list[int]:
        return [min(self.group_rows, self.length - first) for first in range(0, self.length, self.group_rows)]

    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        self.require(columns)
        size = self.group_rows
        spans = [(group * size, min(self.length, (group + 1) * size)) for group in groups or ()]
        tables = [self._read(columns, *span) for span in ([(0, self.length)] if groups is None else spans)]
        return pa.concat_tables(tables) if tables else self.schema.empty_table().select(columns)

    @abstractmethod
    def _read(self, columns: Sequence[str], first: int, stop: int) -> Any:
        """An Arrow table of exactly these rows."""


class TableAsDataFile(DataFiles):
    """One table holds the rows of all episodes, with numbers in their own types."""

    keeps_dtypes = True

    def __init__(self, layout: Layout, table: TableRows) -> None:
        self.of_episode, self._table = np.zeros(len(layout.episodes), np.int64), table

    def rows(self, number: int, footers: Records | None = None) -> RowFile:
        return self._table


class LibrarySource(Source):
    """Bytes that a library reads with calls that wait. Remote ones wait on the threads for fetches."""

    def __init__(self, counters: Counters, remote: RemoteOptions | None) -> None:
        self._counters, self._remote = counters, remote
        if remote:
            self.is_remote, self.merge_gap, self.max_waste = True, RemoteFile.merge_gap, RemoteFile.max_waste

    @abstractmethod
    def _read(self, offset: int, length: int) -> bytes: ...

    def read(self, offset: int, length: int) -> Buffer:
        if not length:
            return b""
        if len(data := self._read(offset, length)) != length:
            raise changed_error(self.name)
        self._counters._count_read(length)
        return data

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        if not self._remote:
            return super().start_read(offset, length)
        return announce(self, offset, offset + length, self._remote.fetch_ahead)

    def begin(self, begin: int, end: int, future: Future[Buffer]) -> None:
        read_on_thread(future, lambda: self.read(begin, end - begin))
