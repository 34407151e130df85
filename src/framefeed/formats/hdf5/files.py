"""Which HDF5 files a path, a folder or a list means, and in what order."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from framefeed.errors import BadTypeError, BadValueError, StorageError
from framefeed.executor import default_parallelism, map_parallel
from framefeed.formats.clips.listing import local_files
from framefeed.storage.formats import HDF5_SUFFIXES, open_file, wrong_folder
from framefeed.storage.local import FileVersion, files_in, files_of
from framefeed.storage.locations import open_folder
from framefeed.storage.source import WAITING_THREADS, Access, ByteSpan, Folder, Location, Source
from framefeed.storage.urls import by_numbers, scheme_of, suffix_of

WANTED = "HDF5"


class Member(NamedTuple):
    """A file that was given, or one that lies at a relative path in a folder that was given."""

    place: Source | Folder
    relative: str = ""

    def open(self) -> Source:
        """Always the version that was first seen."""
        return self.place if isinstance(self.place, Source) else self.place.open(self.relative)


class Files:
    """A folder's at any depth, by the numbers in their paths; or those of a list, as given. Pickles."""

    def __init__(self, given: Location | Iterable[Location], access: Access) -> None:
        listed: Any = [given] if isinstance(given, str | os.PathLike | ByteSpan) else given
        if isinstance(listed, bytes | set | frozenset) or not isinstance(listed, Iterable):
            raise BadTypeError(f"files must be a file, a folder or a list, not {type(given).__name__}.")
        if not (listed := list(listed)):
            raise BadValueError("files is empty. Give a folder, or one or more HDF5 files.")
        found = map_parallel("open", WAITING_THREADS, lambda each: _members(each, access), listed)
        self.members = [member for each in found for member in each]
        self.places = [each[0].place for each in found]
        self.name = self.places[0].name + f" and {len(found) - 1} more" * (len(found) > 1)
        self.is_remote = any(each.is_remote for each in self.places)

    def open_width(self) -> int:
        return WAITING_THREADS if self.is_remote else default_parallelism()

    @property
    def local_folders(self) -> list[str]:
        return [each.name for each in self.places if isinstance(each, Folder) and not each.is_remote]

    def local_versions(self) -> Iterator[FileVersion]:
        yield from files_of(each.identity for each in self.places if isinstance(each, Source))
        yield from files_in(*self.local_folders)


def _is_hdf5(name: str) -> bool:
    return name.lower().endswith(HDF5_SUFFIXES)


def _members(location: Any, access: Access) -> list[Member]:
    text = os.fsdecode(location) if isinstance(location, str | os.PathLike) else ""
    is_url = scheme_of(text) is not None
    if not (suffix_of(text) not in HDF5_SUFFIXES if is_url else os.path.isdir(os.path.expanduser(text))):
        return [Member(open_file(location, access, WANTED))]
    folder = open_folder(text, access)
    names = folder.files_under("") if folder.is_remote else local_files(folder.name, _is_hdf5)
    # Hidden files include the "._a.hdf5" that macOS leaves beside each file, and the Hub's ".cache".
    if not (names := [name for name in names if _is_hdf5(name) and "/." not in f"/{name}"]):
        raise wrong_folder(folder, WANTED, StorageError) or BadValueError(
            f"{folder.name} cannot be read as {WANTED}: no name in it ends in {' or '.join(HDF5_SUFFIXES)}.",
            kind="wrong_format",
            file=folder.name,
            remedy="Check the path. Files with other names can be given as a list.",
        )
    members = [Member(folder, name) for name in sorted(names, key=by_numbers)]
    members[0].open()  # A folder pins the versions of its files as the first is opened.
    return members
