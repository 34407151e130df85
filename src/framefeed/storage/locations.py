"""From what a user wrote to the storage that it names."""

import os

from framefeed.errors import BadTypeError
from framefeed.storage.local import LocalFile, LocalFolder
from framefeed.storage.source import Access, ByteSpan, Folder, Location, Source, SpanSource


def _text(location: object) -> str:
    if not isinstance(location, str | os.PathLike):
        raise BadTypeError(f"Expected a path or a URL, not {type(location).__name__}.")
    return os.path.expanduser(os.fsdecode(location))


def open_source(location: Location, access: Access) -> Source:
    if isinstance(location, ByteSpan):
        return SpanSource(open_source(location.source, access), location.offset, location.length)
    return LocalFile(_text(location), access.counters)


def open_folder(location: str | os.PathLike[str], access: Access) -> Folder:
    return LocalFolder(_text(location), access.counters)
