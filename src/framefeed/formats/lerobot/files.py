"""A dataset's JSON and Parquet files, with errors that name them."""

import json
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from framefeed.engine.fetch import fetch_ranges
from framefeed.errors import (
    AccessDeniedError,
    BadValueError,
    CannotListError,
    FramefeedError,
    MissingFileError,
)
from framefeed.formats.lerobot.footers import KeptFooter, footer_record, group_lengths, read_footer
from framefeed.formats.lerobot.row_file import RowFile
from framefeed.storage.read_ahead import Announced
from framefeed.storage.records import Records
from framefeed.storage.source import Folder, Source, SourceFile

MAX_JSON_BYTES = 1 << 30
MAX_UNLISTED_FILES = 1000
WHOLE_BYTES = 1 << 18


def bad_metadata(
    file: str, cause: str, remedy: str = "Correct it.", kind: str = "bad_metadata"
) -> BadValueError:
    """`cause` follows the file's name directly."""
    return BadValueError(f"{file}{cause}.", kind=kind, file=file, remedy=remedy)


@contextmanager
def _parsing(name: str, kind: str, where: str = "") -> Iterator[None]:
    try:
        yield
    except FramefeedError:
        raise
    except (ValueError, RecursionError, OSError, pa.ArrowException) as error:
        raise BadValueError(
            f"{name}{where} is not valid {kind}: {str(error).rstrip('. ')}.",
            kind="damaged",
            file=name,
            remedy="Restore it from the dataset's source.",
        ) from None


def _text(source: Source) -> str:
    if source.size > MAX_JSON_BYTES:
        cause = f" is past the limit of {MAX_JSON_BYTES} bytes for metadata"
        raise bad_metadata(source.name, cause, "Split the dataset.", "too_large")
    with _parsing(source.name, "UTF-8"):
        return SourceFile(source).read().decode("utf-8-sig")


def _object(text: str, name: str, where: str = "") -> dict[str, Any]:
    with _parsing(name, "JSON", where):
        try:
            value = json.loads(text)
        except json.JSONDecodeError as error:
            line = f"line {error.lineno}, " if "\n" in text else ""
            raise ValueError(f"{error.msg.removesuffix(' at')} at {line}column {error.colno}") from None
        if not isinstance(value, dict):
            raise ValueError("it must hold an object")
    return value


def read_json(source: Source) -> dict[str, Any]:
    return _object(_text(source), source.name)


def read_json_lines(source: Source) -> dict[int, dict[str, Any]]:
    """By line number."""
    texts = _text(source).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = {at: line for at, line in enumerate(texts, 1) if line.strip()}
    with suppress(ValueError, RecursionError):
        values = list(map(json.JSONDecoder().decode, lines.values()))
        if set(map(type, values)) <= {dict}:
            return dict(zip(lines, values))
    return {
        at: _object(line, source.name, f", line {at},") for at, line in lines.items()
    }  # It names the line.


def as_json(value: Any) -> str:
    """A value as its file spells it, for a message."""
    return f"{json.dumps(value, default=str):.80}"


class ParquetFile(RowFile):
    """A Parquet file's footer, and reads of its row groups. Thread-safe."""

    source: Source

    def __init__(
        self, source: Source, records: Records | None = None, whole_bytes: int = WHOLE_BYTES
    ) -> None:
        """A file of up to `whole_bytes` is read in one go. Another's footer is kept in `records`."""
        self.source = source
        self.name, self.identity, self.is_remote = source.name, source.identity, source.is_remote
        self._whole = bytes(source.read(0, source.size)) if source.size <= whole_bytes else None
        key, records = f"footer {self.identity}", records if self._whole is None else None
        with _parsing(self.name, "Parquet"):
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

    def _metadata_of(self, groups: Sequence[int] | None) -> tuple[Any, Sequence[int]]:
        """A footer that has these row groups, and their numbers in it."""
        if self._split is None:
            return self._metadata, range(self._metadata.num_row_groups) if groups is None else groups
        groups = range(len(self._split.lengths)) if groups is None else groups
        return _opened(self._split.of_groups(groups)).metadata, range(len(groups))

    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        """An Arrow table of these columns, from these row groups, which are in order, or from all."""
        return self._read(columns, groups, with_bytes=False)[0]

    def read_with_bytes(self, column: str, group: int) -> tuple[Any, tuple[bytes, int] | None]:
        return self._read([column], [group], with_bytes=True)

    def _read(
        self, columns: Sequence[str], groups: Sequence[int] | None, *, with_bytes: bool
    ) -> tuple[Any, tuple[bytes, int] | None]:
        counts, stored = Counter(self.schema.names), None
        for column in columns:
            if not counts[column]:
                remedy = "Restore the file, or take the feature out of meta/info.json."
                raise bad_metadata(self.name, f" has no column {column!r}", remedy, "missing_column")
            if counts[column] > 1:
                raise bad_metadata(self.name, f" has two columns {column!r}", "Remove one.", "bad_column")
        if groups is not None and not groups:  # Older releases of Arrow cannot read no row group.
            return pa.Table.from_batches([], self.schema).select(columns), None
        with _parsing(self.name, "Parquet"):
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


def _chunk_ranges(metadata: Any, columns: Sequence[str], groups: Sequence[int]) -> list[tuple[int, int]]:
    """The offsets and sizes of these columns' bytes, in file order."""
    prefixes = tuple(f"{column}." for column in columns)
    ranges = []
    for group in map(metadata.row_group, groups):
        for chunk in map(group.column, range(group.num_columns)):
            if f"{chunk.path_in_schema}.".startswith(prefixes):
                begin = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
                if begin >= 0 and chunk.total_compressed_size > 0:
                    ranges.append((begin, chunk.total_compressed_size))
    return sorted(ranges)


class JoinedFiles(RowFile):
    """Files that are read as one, under the first one's name."""

    def __init__(self, parts: Sequence[RowFile]) -> None:
        self._first = first = parts[0]
        self.name, self.is_remote, self.schema = first.name, first.is_remote, first.schema
        self.identity = "+".join(part.identity for part in parts)
        self.footer_bytes = sum(part.footer_bytes for part in parts)
        self._groups = [(part, group) for part in parts for group in range(len(part.group_lengths()))]
        self._lengths = [length for part in parts for length in part.group_lengths()]

    def group_lengths(self) -> list[int]:
        return self._lengths

    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        chosen = self._groups if groups is None else [self._groups[group] for group in groups]
        tables = [part.read(columns, [group]) for part, group in chosen] or [self._first.read(columns, [])]
        with _parsing(self.name, "Parquet"):
            return pa.concat_tables(tables, promote_options="permissive")


def chunk_files(folder: Folder, relative: str) -> list[str]:
    """The Parquet files one folder down, which are all that lerobot reads. With none there, any others."""
    # Names that start with a dot are what archivers and file managers leave behind.
    paths = [
        path for path in _numbered_files(folder, relative) if path.endswith(".parquet") and "/." not in path
    ]
    return [path for path in paths if path.count("/") == relative.count("/") + 2] or paths


def _numbered_files(folder: Folder, relative: str) -> list[str]:
    """The files under a v3.0 folder. Where listing is impossible, its usual names are tried in order."""
    with suppress(CannotListError):
        return folder.files_under(relative)
    found: list[str] = []
    chunk = file = 0
    while len(found) < MAX_UNLISTED_FILES:
        path = f"{relative}/chunk-{chunk:03d}/file-{file:03d}.parquet"
        try:
            folder.open(path)
        except (MissingFileError, AccessDeniedError):
            # A bucket that forbids listing answers 403 for what it lacks.
            if not found:
                raise
            if not file:
                return found
            chunk, file = chunk + 1, 0
        else:
            found.append(path)
            file += 1
    cause = f" is past the limit of {MAX_UNLISTED_FILES} files for a server that cannot list them"
    raise bad_metadata(f"{folder.name}/{relative}", cause, "Read it from a bucket.", "too_large")


def check_template(template: Any, names: Sequence[str], file: str, key: str) -> str:
    """A path template that is safe to fill: only these names, and only plain number formats."""
    try:
        fields = [part[1:] for part in string.Formatter().parse(template) if part[1] is not None]
    except (ValueError, TypeError):
        raise bad_metadata(file, f": {key} must be a path template, not {template!r}") from None
    for name, spec, conversion in fields:
        spec_pattern = "s?" if name == "video_key" else r"\d{0,2}d?"
        if name not in names or conversion or not re.fullmatch(spec_pattern, spec or ""):
            cause = f": {key} is {template!r}, whose field {name!r} cannot be filled"
            raise bad_metadata(file, cause, f"Use only {list(names)}, with formats such as :03d.")
    return str(template)
