"""Files that a dataset names when it is made, and opens only when it first needs them."""

import os
import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from framefeed.errors import MissingFileError
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.local import FileVersion, Version, version_at
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access, ByteSpan, Location, Source, changed_error, removed_error
from framefeed.storage.urls import scheme_of

_KEPT_OPEN = 1 << 16


class LateFiles:
    """Thread-safe, and pickles. A local file that was written after this was made counts as changed."""

    def __init__(self, access: Access) -> None:
        self._access, self._made_ns = access, time.time_ns()
        self._opened: ProcessLocal[Lru[Source]] = ProcessLocal(partial(Lru, _KEPT_OPEN))
        self.has_remote = False

    def anchored(self, location: Location) -> Location:
        """Note a file, and give a name for it that holds in any working folder."""
        if isinstance(location, ByteSpan):
            return replace(location, source=self.anchored(location.source))
        if ":/" not in (text := os.fsdecode(location)):
            return os.path.abspath(os.path.expanduser(text))
        self.has_remote |= scheme_of(text) not in (None, "file")
        return text

    def open(self, location: Location) -> Source:
        return self._opened.get().get(cast(Hashable, location), partial(self._open, location))

    def _open(self, location: Location) -> Source:
        try:
            source = open_source(location, self._access)
        except MissingFileError as error:
            # Removing a file changes its folder. One that was never there is damage, which may be skipped.
            folders = (version_at(str(each)) for each in Path(error.file or "").parents)
            if os.path.isabs(error.file or "") and self._is_later(next(filter(None, folders))):
                raise removed_error(error.file or "") from None
            raise
        file = None if source.is_remote else FileVersion.at_start_of(source.identity)
        if file and self._is_later(file.version):
            raise changed_error(source.name)
        return source

    def _is_later(self, version: Version) -> bool:
        """A time in the future tells nothing."""
        return self._made_ns < version.modified_ns <= time.time_ns()


def local_versions(groups: Iterable[Iterable[Location]]) -> Iterator[FileVersion]:
    """Those of these anchored locations that are files on this machine."""
    for location in (each for group in groups for each in group):
        while isinstance(location, ByteSpan):
            location = location.source
        if os.path.isabs(location) and (version := version_at(os.fspath(location))):
            yield FileVersion(os.fspath(location), version)
