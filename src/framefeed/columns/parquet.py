"""Rows that are stored in groups, and Parquet files as such, with errors that name the file."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from framefeed.arguments import IntArray
from framefeed.columns.footers import KeptFooter, footer_record, group_lengths, read_footer
from framefeed.engine.fetch import fetch_ranges
from framefeed.errors import BadValueError, FramefeedError, Translating
from framefeed.storage.read_ahead import Announced
from framefeed.storage.records import Records
from framefeed.storage.source import Source, SourceFile

WHOLE_BYTES = 1 << 18


def damaged_error(name: str, cause: str) -> BadValueError:
    return BadValueError(cause, kind="damaged", file=name, remedy="Restore it from the dataset's source.")


def parse_errors(name: str, kind: str, where: str = "") -> Translating[Exception]:
    """Report whatever a parser raises as damage to the file."""

    def translate(error: Exception) -> FramefeedError | None:
        cause = f"{name}{where} is not valid {kind}: {str(error).rstrip('. ')}."
        return None if isinstance(error, FramefeedError) else damaged_error(name, cause)

    return Translating((ValueError, RecursionError, OSError, pa.ArrowException), translate)


class RowFile(ABC):
    """Rows in groups: a Parquet file, or a table that a library reads. Thread-safe."""

    name: str
    identity: str
    """Differs whenever the rows may differ."""
    is_remote: bool
    schema: Any
    """The Arrow schema."""
    source: Source | None = None
    """Its bytes, if it is one file."""
    footer_bytes = 0
    """The stored size of what it keeps in memory for as long as it lives."""
    if_no_column = "Restore the file."
    """The remedy for a column that it lacks."""
    _group_edges: IntArray | None = None

    @abstractmethod
    def group_lengths(self) -> list[int]: ...

    @property
    def group_edges(self) -> IntArray:
        """Each row group's first row, and then the number of rows."""
        # On Python 3.11, `cached_property` takes a lock, which a forked child may inherit held.
        if self._group_edges is None:
            self._group_edges = np.cumsum([0, *self.group_lengths()])
        return self._group_edges

    @property
    def row_count(self) -> int:
        return int(self.group_edges[-1])

    @abstractmethod
    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        """An Arrow table of these columns, from these row groups, which are in order, or from all."""

    def read_with_bytes(self, column: str, group: int) -> tuple[Any, tuple[bytes, int] | None]:
        """Also gives the bytes of `source` that hold most of the column, and their offset."""
        return self.read([column], [group]), None

    def has_nulls(self, field: str) -> bool:
        """Whether it is known, without reading rows, that some lack a field such as "image.bytes"."""
        return False

    def require(self, columns: Sequence[str]) -> None:
        """Raise an error unless it has each of these columns once."""
        counts, name = Counter(self.schema.names), self.name
        for column in columns:
            if not counts[column]:
                cause = f"{name} has no column {column!r}."
                raise BadValueError(cause, kind="missing_column", file=name, remedy=self.if_no_column)
            if counts[column] > 1:
                cause = f"{name} has two columns {column!r}."
                raise BadValueError(cause, kind="bad_column", file=name, remedy="Remove one.")


class ParquetFile(RowFile):
    """A Parquet file's footer, and reads of its row groups. Thread-safe."""

    source: Source

    def __init__(
        self, source: Source, records: Records | None = None, whole_bytes: int = WHOLE_BYTES
    ) -> None:
        """A file of up to `whole_bytes` is read in one go. Another's footer is kept in `records`."""
        self.source = source
        self.name, self.identity, self.is_remote = source.name, source.identity, source.is_remote
        self._has_nulls: dict[str, bool] = {}
        self._whole = bytes(source.read(0, source.size)) if source.size <= whole_bytes else None
        key, records = f"footer {self.identity}", records if self._whole is None else None
        with parse_errors(self.name, "Parquet"):
            record = records and records.get(key)
            tail = KeptFooter(record.data).of_groups([]) if record else self._whole or read_footer(source)
            file = _opened(tail)
            if records and not record:
                record = records.get(key) or records.offer(key, footer_record(tail, file.metadata))
            self._split = kept if record and (kept := KeptFooter(record.data)).is_split else None
            if self._split and file.num_row_groups > 1:
                file = _opened(self._split.of_groups([]))
            self._metadata, self.schema = file.metadata, file.schema_arrow
        # A parsed footer takes several times its stored size, which whole bytes do not.
        self.footer_bytes = int(self._metadata.serialized_size) + len(self._whole or b"") // 8

    def group_lengths(self) -> list[int]:
        return self._split.lengths.tolist() if self._split else group_lengths(self._metadata)

    def has_nulls(self, field: str) -> bool:
        if field not in self._has_nulls:
            with parse_errors(self.name, "Parquet"):
                metadata, groups = self._metadata_of(None)
                self._has_nulls[field] = any(map(_may_have_nulls, _chunks(metadata, [field], groups)))
        return self._has_nulls[field]

    def _metadata_of(self, groups: Sequence[int] | None) -> tuple[Any, Sequence[int]]:
        """A footer that has these row groups, and their numbers in it."""
        if self._split is None:
            return self._metadata, range(self._metadata.num_row_groups) if groups is None else groups
        groups = range(len(self._split.lengths)) if groups is None else groups
        return _opened(self._split.of_groups(groups)).metadata, range(len(groups))

    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        return self._read(columns, groups, with_bytes=False)[0]

    def read_with_bytes(self, column: str, group: int) -> tuple[Any, tuple[bytes, int] | None]:
        return self._read([column], [group], with_bytes=True)

    def _read(
        self, columns: Sequence[str], groups: Sequence[int] | None, *, with_bytes: bool
    ) -> tuple[Any, tuple[bytes, int] | None]:
        self.require(columns)
        stored = None
        if groups is not None and not groups:  # Older releases of Arrow cannot read no row group.
            return pa.Table.from_batches([], self.schema).select(columns), None
        with parse_errors(self.name, "Parquet"):
            metadata, groups = self._metadata_of(groups)
            data = SourceFile(self.source) if self._whole is None else pa.BufferReader(self._whole)
            if self._whole is None and (self.is_remote or with_bytes):
                # Arrow reads one column chunk after another. This asks for all of them at once.
                ranges = _chunk_ranges(metadata, columns, groups)
                calls = fetch_ranges(self.source, ([each] for each in ranges))
                data = SourceFile(Announced(self.source, ranges, calls))
                if with_bytes and ranges:
                    (offset, _), call = max(zip(ranges, calls), key=lambda each: each[0][1])
                    stored = b"".join(call()), offset
            file = pq.ParquetFile(data, metadata=metadata, pre_buffer=False)
            # A name also selects the columns that it is a dotted prefix of.
            return file.read_row_groups(groups, list(columns), use_threads=False).select(columns), stored


def _opened(data: bytes) -> Any:
    """A whole file, or just its end."""
    return pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)


def _chunks(metadata: Any, columns: Sequence[str], groups: Sequence[int]) -> Iterator[Any]:
    prefixes = tuple(f"{column}." for column in columns)
    for group in map(metadata.row_group, groups):
        chunks = map(group.column, range(group.num_columns))
        yield from (chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))


def _may_have_nulls(chunk: Any) -> bool:
    """A chunk with no count of its nulls may be all nulls if it has next to no bytes."""
    if chunk.statistics is not None and chunk.statistics.has_null_count:
        return bool(chunk.statistics.null_count)
    return bool(chunk.total_uncompressed_size < 128 + chunk.num_values)


def _chunk_ranges(metadata: Any, columns: Sequence[str], groups: Sequence[int]) -> list[tuple[int, int]]:
    """The offsets and sizes of these columns' bytes, in file order."""
    ranges = []
    for chunk in _chunks(metadata, columns, groups):
        begin = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        if begin >= 0 and chunk.total_compressed_size > 0:
            ranges.append((begin, chunk.total_compressed_size))
    return sorted(ranges)


class JoinedFiles(RowFile):
    """Files that are read as one, under the first one's name."""

    def __init__(self, parts: Sequence[RowFile]) -> None:
        self._parts, first = parts, parts[0]
        self.name, self.is_remote, self.schema = first.name, first.is_remote, first.schema
        self.identity = "+".join(part.identity for part in parts)
        self.footer_bytes = sum(part.footer_bytes for part in parts)
        self._groups = [(part, group) for part in parts for group in range(len(part.group_lengths()))]
        self._lengths = [length for part in parts for length in part.group_lengths()]

    def group_lengths(self) -> list[int]:
        return self._lengths

    def has_nulls(self, field: str) -> bool:
        return any(part.has_nulls(field) for part in self._parts)

    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        chosen = self._groups if groups is None else [self._groups[group] for group in groups]
        tables = [part.read(columns, [group]) for part, group in chosen] or [self._parts[0].read(columns, [])]
        with parse_errors(self.name, "Parquet"):
            return pa.concat_tables(tables, promote_options="permissive")
