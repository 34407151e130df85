"""What the layers above may ask of a file and of a folder."""

import errno
import io
import math
import os
import resource
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from framefeed.arguments import whole_number
from framefeed.counters import Counters
from framefeed.errors import BadValueError, MissingFileError, StorageError
from framefeed.executor import default_parallelism
from framefeed.storage.urls import shown

Buffer: TypeAlias = bytes | memoryview
WAITING_THREADS = 64
"""The width of a pool whose threads only wait for remote storage."""


@dataclass(frozen=True)
class ByteSpan:
    """A part of a larger file, such as a video inside a tar. It is immutable, and pickles.

    Args:
        source: The larger file: a path, a URL or another `ByteSpan`.
        offset: The position of the part's first byte.
        length: The number of bytes in the part.
    """

    source: "Location"
    offset: int
    length: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", whole_number("offset", self.offset, 0))
        object.__setattr__(self, "length", whole_number("length", self.length, 0))

    def __repr__(self) -> str:
        source = shown(self.source) if isinstance(self.source, str) else self.source
        return f"ByteSpan({source!r}, {self.offset}, {self.length})"


Location: TypeAlias = str | os.PathLike[str] | ByteSpan


@dataclass(frozen=True)
class Access:
    """How to reach storage, and where to count the reads."""

    counters: Counters = field(default_factory=Counters)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)


def changed_error(name: str, cause: str = "the file changed after it was opened") -> StorageError:
    return StorageError(f"{name}: {cause}.", kind="changed", file=name, remedy="Open it again.")


def removed_error(name: str, cause: str = "no such file") -> MissingFileError:
    message = f"{name}: {cause}: it was removed after it was opened."
    remedy = "Restore it, and open it again."
    return MissingFileError(message, kind="changed", file=name, remedy=remedy)


def check_descriptors(name: str, error: BaseException | None = None) -> None:
    """Raise if `error` came of running out of file descriptors, or with no error, if none is left now."""
    try:
        if error is None:
            return os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as failure:
        error = failure
    number = getattr(error, "errno", None)
    # Libraries that are not written in Python keep only the system's words.
    if number in (errno.EMFILE, errno.ENFILE) or (number is None and "Too many open files" in str(error)):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        cause = f"{name}: Too many open files. This process may have {limit:,} file descriptors."
        remedy = "Raise the limit with `ulimit -n`, or keep fewer files and loaders open."
        raise StorageError(cause, kind="too_many_files", file=name, remedy=remedy) from None


@contextmanager
def ignoring_os_errors(name: str) -> Iterator[None]:
    """For a look whose failure tells something of a file. Running out of descriptors does not, and raises."""
    try:
        yield
    except OSError as error:
        check_descriptors(name, error)
        error.__traceback__ = None  # From Python 3.12 on it is a cycle, which keeps the callers' datasets.


def open_width(is_remote: bool) -> int:
    """How many files are worth opening at once."""
    return WAITING_THREADS if is_remote else default_parallelism()


class Source(ABC):
    """One version of one file. Thread-safe, fork-safe, pickles, and needs no closing."""

    name: str
    """What errors call it."""
    size: int
    identity: str
    """Differs whenever the bytes may differ."""
    merge_gap: int = 4096
    """Ranges closer than this many bytes are cheaper to read as one."""
    max_waste: float = math.inf
    """The unwanted bytes that joining separate reads may add, as a share of the wanted ones."""
    is_remote: bool = False
    is_versioned: bool = True
    """Whether `identity` will mean the same bytes in a later run."""

    def _copy_traits(self, other: "Source") -> None:
        """Take on the traits of the source that this one reads through."""
        self.merge_gap, self.max_waste = other.merge_gap, other.max_waste
        self.is_remote, self.is_versioned = other.is_remote, other.is_versioned

    @abstractmethod
    def read(self, offset: int, length: int) -> Buffer:
        """Exactly these bytes, which must lie within `size`, or a `StorageError`."""

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        """Announce a read, and return the call that completes it. Slow storage begins at once."""
        return partial(self.read, offset, length)


class Folder(ABC):
    """A dataset's root. Thread-safe, fork-safe and pickles."""

    name: str
    is_remote: bool = False
    why_partial: str = ""
    """If it may lack some of the dataset's files, a space and then the cause and the remedy."""

    def open(self, relative: str, head_bytes: int = 0) -> Source:
        """The file at a path that may come from untrusted metadata, or a `MissingFileError`.

        The caller will soon read `head_bytes` from its start, which slow storage then fetches as it opens.
        """
        return self._open(self._inside(relative))

    def _inside(self, relative: str) -> str:
        parts = relative.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or "\0" in relative or ":" in parts[0]:
            raise BadValueError(
                f"{self.name}: the path {relative!r} leaves the dataset's folder.",
                kind="bad_path",
                file=self.name,
                remedy="Paths in the metadata must be relative, without '..'.",
            )
        return "/".join(part for part in parts if part not in ("", "."))

    @abstractmethod
    def _open(self, relative: str) -> Source: ...

    @abstractmethod
    def files_under(self, relative: str) -> list[str]:
        """Every file at any depth below a subfolder, sorted, relative to the root, or a `CannotListError`."""

    def first_files(self) -> list[str]:
        """Some of its files, at a bounded cost: it may be a whole disk or bucket. Raises as `files_under`."""
        return self.files_under("")

    def files_at_top(self) -> list[str]:
        """The names of all the files that lie directly in it, sorted. Raises as `files_under`."""
        return [name for name in self.files_under("") if "/" not in name]

    def folders_in(self, relative: str) -> list[str]:
        """The names of the folders that lie directly in a subfolder, sorted. Raises as `files_under`."""
        return folders_of(self.files_under(relative), relative)

    def open_width(self) -> int:
        return open_width(self.is_remote)


def folders_of(paths: Iterable[str], relative: str) -> list[str]:
    """The folders in the subfolder `relative` that these paths below it lead through, sorted."""
    parts = (path[len(relative) :].lstrip("/").partition("/") for path in paths)
    return sorted({name for name, slash, _ in parts if slash})


class SpanSource(Source):
    """Part of another source."""

    def __init__(self, whole: Source, offset: int, length: int) -> None:
        self.name = f"{whole.name}[{offset}:{offset + length}]"
        if offset + length > whole.size:
            raise BadValueError(
                f"{self.name}: the span ends past the object's {whole.size} bytes.",
                kind="bad_span",
                file=whole.name,
                remedy="Check its offset and length.",
            )
        self.size = length
        self.identity = f"{whole.identity}[{offset}:{offset + length}]"
        self._copy_traits(whole)
        self._whole = whole
        self._offset = offset

    def read(self, offset: int, length: int) -> Buffer:
        return self._whole.read(self._offset + offset, length)

    def start_read(self, offset: int, length: int) -> Callable[[], Buffer]:
        return self._whole.start_read(self._offset + offset, length)


class SourceFile(io.RawIOBase):
    """A source as a seekable file, for libraries that want one. Not thread-safe."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._source.size - self._position)
        size = left if size < 0 else min(size, left)
        data = bytes(self._source.read(self._position, size)) if size else b""
        self._position += size
        return data
