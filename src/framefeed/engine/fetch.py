"""The fetch stage: it reads byte ranges, and merges those that lie near each other."""

from collections.abc import Callable, Iterable
from functools import partial

from framefeed.executor import CancellableLock
from framefeed.storage.source import Buffer, Source

# Larger reads would make one thread wait for the bytes of many others.
MAX_MERGED_BYTES = 1 << 21


class _Read:
    """One merged range, read once by whichever thread needs it first."""

    __slots__ = ("_data", "_lock", "begin", "complete", "end")
    complete: Callable[[], Buffer]

    def __init__(self, begin: int) -> None:
        self.begin = self.end = begin
        self._data: memoryview | None = None
        self._lock = CancellableLock()

    def part(self, offset: int, size: int) -> memoryview:
        if self._data is None:
            with self._lock:
                if self._data is None:
                    self._data = memoryview(self.complete())
        return self._data[offset - self.begin : offset - self.begin + size]


def _collect(parts: list[tuple[_Read, int, int]]) -> list[Buffer]:
    return [read.part(offset, size) for read, offset, size in parts]


def fetch_ranges(
    source: Source, groups: Iterable[Iterable[tuple[int, int]]]
) -> list[Callable[[], list[Buffer]]]:
    """For each group of (offset, size) ranges, a call that gives their bytes.

    Ranges merge within and across groups when they come in file order; across groups, only within the
    source's `max_waste`. A group ends early at the first range that lies past the end of the source.
    """
    reads: list[_Read] = []
    calls: list[Callable[[], list[Buffer]]] = []
    wanted = wasted = 0
    for group in groups:
        parts: list[tuple[_Read, int, int]] = []
        for offset, size in group:
            end = offset + size
            if end > source.size:
                break
            wanted += size
            gap = max(0, offset - reads[-1].end) if reads else 0
            if (
                reads
                and reads[-1].begin <= offset
                and gap <= source.merge_gap
                and end - reads[-1].begin <= MAX_MERGED_BYTES
                and (parts or not gap or not wasted + gap > source.max_waste * wanted)
            ):
                wasted += gap
            else:
                reads.append(_Read(offset))
            read = reads[-1]
            read.end = max(read.end, end)
            parts.append((read, offset, size))
        calls.append(partial(_collect, parts))
    for read in reads:
        read.complete = source.start_read(read.begin, read.end - read.begin)
    return calls
