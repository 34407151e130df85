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
from framefeed.lerobot.footers import SplitFooter, read_footer
from framefeed.lerobot.row_file import RowFile
from framefeed.storage.read_ahead import Announced
from framefeed.storage.records import Records
from framefeed.storage.source import Folder, Source, SourceFile

MAX_JSON_BYTES = 1 << 30
MAX_UNLISTED_FILES = 1000
# A Parquet file up to this size is read in one go.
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
    lines = enumerate(re.split("\r\n?|\n", _text(source)), 1)
    return {at: _object(line, source.name, f", line {at},") for at, line in lines if line.strip()}


def as_json(value: Any) -> str:
    """A value as its file spells it, for a message."""
    return f"{json.dumps(value, default=str):.80}"


class ParquetFile(RowFile):
    """A Parquet file's footer, and reads of its row groups. Thread-safe."""

    def __init__(self, source: Source, records: Records | None = None) -> None:
        """With `records`, a long footer is parsed whole by one process only."""
        self.source = source
        self.name, self.identity, self.is_remote = source.name, source.identity, source.is_remote
        with _parsing(self.name, "Parquet"):
            self._whole = bytes(source.read(0, source.size)) if source.size <= WHOLE_BYTES else None
            key = f"footer {self.identity}"
            if not (record := records.get(key) if records and self._whole is None else None):
                file = _opened(tail := read_footer(source) if self._whole is None else self._whole)
                if records and self._whole is None and (split := SplitFooter.of(tail, file.metadata)):
                    record = records.get(key) or records.offer(key, [split.record.data])
            self._split = SplitFooter(record.data) if record else None
            if self._split:
                file = _opened(self._split.of_groups([]))
            self._metadata, self.schema = file.metadata, file.schema_arrow
        self.footer_bytes = int(self._metadata.serialized_size) + len(self._whole or b"") // 8

    def group_lengths(self) -> list[int]:
        if self._split:
            return list(self._split.lengths.tolist())
        return [self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups)]

    def _metadata_of(self, groups: Sequence[int] | None) -> tuple[Any, Sequence[int]]:
        """A footer that has these row groups, and their numbers in it."""
        if self._split is None:
            return self._metadata, range(self._metadata.num_row_groups) if groups is None else groups
        groups = range(len(self._split.lengths)) if groups is None else groups
        return _opened(self._split.of_groups(groups)).metadata, range(len(groups))

    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        """An Arrow table of these columns, from these row groups, in their order in the file, or from all."""
        counts = Counter(self.schema.names)
        for column in columns:
            if not counts[column]:
                remedy = "Restore the file, or take the feature out of meta/info.json."
                raise bad_metadata(self.name, f" has no column {column!r}", remedy, "missing_column")
            if counts[column] > 1:
                raise bad_metadata(self.name, f" has two columns {column!r}", "Remove one.", "bad_column")
        with _parsing(self.name, "Parquet"):
            metadata, groups = self._metadata_of(groups)
            if self._whole is not None:
                data = pa.BufferReader(self._whole)
            elif self.is_remote:  # Arrow reads one column chunk after another. This asks for all at once.
                ranges = _chunk_ranges(metadata, columns, groups)
                calls = fetch_ranges(self.source, ([each] for each in ranges))
                data = SourceFile(Announced(self.source, ranges, calls))
            else:
                data = SourceFile(self.source)
            file = pq.ParquetFile(data, metadata=metadata, pre_buffer=False)
            # A name also selects the columns that it is a dotted prefix of.
            return file.read_row_groups(groups, list(columns), use_threads=False).select(columns)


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


class JoinedFiles(ParquetFile):
    """Files that are read as one, under the first one's name."""

    def __init__(self, parts: Sequence[RowFile]) -> None:
        vars(self).update(vars(parts[0]), identity="+".join(part.identity for part in parts))
        self._groups = [(part, group) for part in parts for group in range(len(part.group_lengths()))]
        self._lengths = [length for part in parts for length in part.group_lengths()]

    def group_lengths(self) -> list[int]:
        return self._lengths

    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        chosen = self._groups if groups is None else [self._groups[group] for group in groups]
        tables = [part.read(columns, [group]) for part, group in chosen] or [super().read(columns, [])]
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
