"""What the table of rows asks of whatever stores them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from framefeed.storage.source import Source


class RowFile(ABC):
    """Rows in groups: a Parquet file, or a table that stands in for a dataset's data files. Thread-safe."""

    name: str
    identity: str
    """Differs whenever the rows may differ."""
    is_remote: bool
    schema: Any
    """Arrow's, under the features' own names."""
    source: Source | None = None
    """Its bytes, if it is one file."""
    footer_bytes = 0
    """The stored size of what it keeps in memory for as long as it lives."""

    @abstractmethod
    def group_lengths(self) -> list[int]: ...

    @abstractmethod
    def read(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Any:
        """An Arrow table of these columns, from these groups or from all."""

    def read_with_bytes(self, column: str, group: int) -> tuple[Any, tuple[bytes, int] | None]:
        """Also the bytes of `source` that hold most of the column, and their offset."""
        return self.read([column], [group]), None
