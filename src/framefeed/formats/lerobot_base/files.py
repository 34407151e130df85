"""A dataset's JSON files and numbered files, and how faults in them are reported."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from framefeed.columns.parquet import parse_errors
from framefeed.errors import (
    AccessDeniedError,
    BadValueError,
    CannotListError,
    FramefeedError,
    MissingFileError,
    warn_of,
)
from framefeed.storage.source import Folder, Source, SourceFile

MAX_JSON_BYTES = 1 << 30
MAX_UNLISTED_FILES = 1000


def bad_metadata(
    file: str, cause: str, remedy: str = "Correct it.", kind: str = "bad_metadata"
) -> BadValueError:
    """`cause` follows the file's name directly."""
    return BadValueError(f"{file}{cause}.", kind=kind, file=file, remedy=remedy)


class Discrepancy(NamedTuple):
    """Two places in a dataset disagree, and reading can go on."""

    fault: FramefeedError
    is_unsafe: bool = False
    """Whether the episode's samples may be wrong."""


Reporter: TypeAlias = Callable[[Discrepancy], None]


class WarnOnce:
    """One warning for each kind of discrepancy about each camera. `ff.check` lists them all."""

    def __init__(self, refused: Mapping[str, str] | None = None) -> None:
        """The kinds in `refused` are errors, each with that further remedy."""
        self._refused, self._topics = refused or {}, set[str]()

    def __call__(self, discrepancy: Discrepancy) -> None:
        fault, is_unsafe = discrepancy
        if remedy := self._refused.get(fault.kind or ""):
            fault.remedy = f"{fault.remedy} {remedy}"
            raise fault
        topic = f"{fault.kind} {fault.camera} {is_unsafe}"
        if topic not in self._topics:
            self._topics.add(topic)
            warn_of(fault, topic)


def _text(source: Source) -> str:
    if source.size > MAX_JSON_BYTES:
        cause = f" is past the limit of {MAX_JSON_BYTES} bytes for metadata"
        raise bad_metadata(source.name, cause, "Split the dataset.", "too_large")
    with parse_errors(source.name, "UTF-8"):
        return SourceFile(source).read().decode("utf-8-sig")


def _object(text: str, name: str, where: str = "") -> dict[str, Any]:
    with parse_errors(name, "JSON", where):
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
    # A line is faulty, and this slower way names it.
    return {at: _object(line, source.name, f", line {at},") for at, line in lines.items()}


def as_json(value: Any) -> str:
    """A value as its file spells it, for a message."""
    return f"{json.dumps(value, default=str):.80}"


def open_inside(folder: Folder, path: str) -> Source:
    """The file that a row names, by a path from the root or a full one. Nothing outside the root is read."""
    relative = path.removeprefix(f"{folder.name}/")
    if not folder.is_remote and "\0" not in path:
        root, target = (Path(os.path.realpath(each)) for each in (folder.name, Path(folder.name, path)))
        # In the Hub's cache, each file of a snapshot is a link into the repository's blobs.
        blobs = [each.parent / "blobs" for each in root.parents if each.name == "snapshots"]
        if target.is_relative_to(root):
            relative = target.relative_to(root).as_posix()
        elif target.parent not in blobs:
            raise BadValueError(
                f"{folder.name}: the image {path!r:.300} is outside the dataset's folder.",
                kind="bad_path",
                file=folder.name,
                remedy="Embed the images, or put them in the folder and store their paths from its root.",
            )
    return folder.open(relative)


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
