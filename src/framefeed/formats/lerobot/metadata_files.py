"""A meta folder that exists only in memory, for formats that keep their metadata in tables."""

from framefeed.counters import Counters
from framefeed.errors import MissingFileError
from framefeed.storage.given import MemorySource
from framefeed.storage.source import Folder, Source


class HeldFiles(Folder):
    def __init__(self, name: str) -> None:
        self.name = name
        self._files: dict[str, Source] = {}

    def add(self, relative: str, data: bytes, name: str) -> None:
        """`name` says where it came from."""
        self._files[relative] = MemorySource(data, name, name, Counters())

    def _open(self, relative: str) -> Source:
        if relative not in self._files:
            cause = f"{self.name} has nothing that stands for {relative}."
            raise MissingFileError(cause, kind="missing_file", file=self.name, remedy="Restore its tables.")
        return self._files[relative]

    def files_under(self, relative: str) -> list[str]:
        return sorted(name for name in self._files if name.startswith(f"{relative}/".lstrip("/")))

    def open_width(self) -> int:
        return 1
