"""Which videos a folder or a list means, and in what order. None of them is opened."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from framefeed.errors import (
    BadTypeError,
    BadValueError,
    FramefeedError,
    MissingFileError,
    StorageError,
    counted,
)
from framefeed.lru import Lru
from framefeed.storage.formats import wrong_folder
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access, ByteSpan, Folder, Location, Source, SpanSource, check_descriptors
from framefeed.storage.urls import scheme_of, shown

_CONTAINERS = (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts")
SUFFIXES = (*_CONTAINERS, ".h264", ".264", ".h265", ".265", ".hevc")
# These cannot be read. They are listed so that they are refused by name, and never passed over in silence.
_FOREIGN_SUFFIXES = (".flv", ".mpg", ".mpeg", ".ogv", ".wmv", ".mxf")
_WANTED = "a folder of videos"
_MAX_ARCHIVES = 1024


@dataclass(frozen=True)
class Listing:
    name: str
    locations: list[Location]
    """In the order of `video_index`. Paths are absolute."""
    access: Access
    folder: Folder | None = None
    """A remote one, which holds them all at these `relative` paths."""
    relative: tuple[str, ...] = ()
    _archives: Lru[Source] = field(default_factory=lambda: Lru(_MAX_ARCHIVES))

    def open(self, number: int) -> Source:
        if self.folder:
            return self.folder.open(self.relative[number])
        if isinstance(span := self.locations[number], ByteSpan) and isinstance(span.source, str):
            whole = self._archives.get(span.source, partial(open_source, span.source, self.access))
            return SpanSource(whole, span.offset, span.length)
        return open_source(self.locations[number], self.access)


def list_videos(videos: Location | Iterable[Location], access: Access) -> Listing:
    """A folder's at any depth, sorted by path; one file; or a list, as given. Raises if there is none."""
    if isinstance(videos, str | os.PathLike) and not _is_file(text := os.fsdecode(videos)):
        return _of_folder(open_folder(text, access), text, access)
    is_one = isinstance(videos, str | os.PathLike | ByteSpan)
    if not is_one and (isinstance(videos, bytes | set | frozenset) or not isinstance(videos, Iterable)):
        raise BadTypeError(
            f"videos must be a folder, a file or a list of files, not {type(videos).__name__}."
        )
    given: Any = [videos] if is_one else videos
    if not (locations := list(map(_absolute, given))):
        raise BadValueError("videos is empty. Give a folder, or one or more video files.")
    first = name_of(locations[0])
    name = first if len(locations) == 1 else f"{first} and {len(locations) - 1} more"
    return Listing(name, locations, access)


def name_of(location: Location) -> str:
    """Without a URL's secrets."""
    if isinstance(location, ByteSpan):
        return f"{name_of(location.source)}[{location.offset}:{location.offset + location.length}]"
    text = os.fsdecode(location)
    return shown(text) if scheme_of(text) else text


def _absolute(location: Any) -> Location:
    """Files are opened again long after, when the working directory may be another."""
    if isinstance(location, ByteSpan):
        return replace(location, source=_absolute(location.source))
    if not isinstance(location, str | os.PathLike):
        raise BadTypeError(
            f"Each of videos must be a path, a URL or an ff.ByteSpan, not {type(location).__name__}."
        )
    text = os.fsdecode(location)
    return text if scheme_of(text) else os.path.join(os.getcwd(), os.path.expanduser(text))


def _is_video(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + _FOREIGN_SUFFIXES)


def _is_file(text: str) -> bool:
    if scheme_of(text):
        return _is_video(shown(text))
    return os.path.isfile(os.path.expanduser(text))


def _of_folder(folder: Folder, text: str, access: Access) -> Listing:
    files = folder.files_under("") if folder.is_remote else local_files(folder.name, _is_video)
    # Hidden files include the "._a.mp4" that macOS leaves beside each file, and the Hub's ".cache".
    files = [name for name in files if "/." not in f"/{name}"]
    if not (relative := sorted(filter(_is_video, files))):
        raise wrong_folder(folder, _WANTED, StorageError) or _no_videos(folder.name, files)
    if folder.is_remote:
        urls: list[Location] = [f"{text.rstrip('/')}/{name}" for name in relative]
        return Listing(folder.name, urls, access, folder, tuple(relative))
    root = os.path.join(folder.name, "")
    return Listing(folder.name, [root + name for name in relative], access)


def local_files(root: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """All files. A wanted one that links lead to is listed once: by its own path here, or by the first."""
    real_root = os.path.join(os.path.realpath(root), "")
    found = sorted(_walk(root, real_root, "", frozenset()))
    linked = {real for name, real in found if real != real_root + name}
    ways = [(name, real) for name, real in found if real in linked and is_wanted(name)]
    names = {real: name for name, real in reversed(ways)}
    names |= {real: name for name, real in ways if real == real_root + name}
    return [name for name, real in found if names.get(real, name) == name]


def _walk(path: str, real: str, prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[tuple[str, str]]:
    """Each file's path within the folder, and its real path.

    Links are followed, but not back up. A broken one counts as a file, and so is reported.
    """
    try:
        status = os.stat(path)
        if (place := (status.st_dev, status.st_ino)) in above:
            return
        with os.scandir(path) as entries:
            found = [(each.name, each.is_dir(), each.is_symlink()) for each in entries if each.name[0] != "."]
    except FileNotFoundError:
        cause, remedy = f"{path}: no such file or folder.", "Check the path."
        raise MissingFileError(cause, kind="missing_file", file=path, remedy=remedy) from None
    except OSError as error:
        check_descriptors(path, error)
        cause, remedy = f"{path}: {error.strerror}.", "Check its permissions, or list the files yourself."
        raise StorageError(cause, kind="unreadable", file=path, remedy=remedy) from None
    real = os.path.join(real, "")
    for name, is_folder, is_link in found:
        target = os.path.realpath(real + name) if is_link else real + name
        if is_folder:
            yield from _walk(os.path.join(path, name), target, f"{prefix}{name}/", above | {place})
        else:
            yield prefix + name, target


def _no_videos(name: str, files: list[str]) -> FramefeedError:
    kinds = Counter(os.path.splitext(each)[1].lower() or "no suffix" for each in files).most_common(4)
    found = f"{counted(len(files), 'file')} ({', '.join(kind for kind, _ in kinds)})" if files else "no files"
    return BadValueError(
        f"{name} cannot be read as {_WANTED}: it holds {found}, and no name ends in {', '.join(SUFFIXES)}.",
        kind="wrong_format",
        file=name,
        remedy="Check the path. Videos with other names can be given as a list.",
    )
