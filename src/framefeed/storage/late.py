"""Files that a dataset names when it is made, and opens only when it first needs them."""

import os
import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage.local import FileVersion, version_at
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access, ByteSpan, Location, Source, changed_error
from framefeed.storage.urls import scheme_of

_KEPT_OPEN = 1 << 16


def _new_files() -> Lru[Source]:
    return Lru(_KEPT_OPEN, bool)


class LateFiles:
    """Thread-safe, and pickles. A local file that was written after this was made counts as changed."""

    def __init__(self, access: Access) -> None:
        self._access, self._made_ns = access, time.time_ns()
        self._opened = ProcessLocal(_new_files)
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
        source = open_source(location, self._access)
        file = None if source.is_remote else FileVersion.at_start_of(source.identity)
        if file and self._made_ns < file.version.modified_ns <= time.time_ns():
            raise changed_error(source.name)
        return source


def local_versions(groups: Iterable[Iterable[Location]]) -> Iterator[FileVersion]:
    """Those of these anchored locations that are files on this machine."""
    for location in (each for group in groups for each in group):
        while isinstance(location, ByteSpan):
            location = location.source
        if os.path.isabs(location) and (version := version_at(os.fspath(location))):
            yield FileVersion(os.fspath(location), version)
