"""Sources that turn a parser's many small reads into a few large requests. Not thread-safe."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from framefeed.storage.source import Buffer, Source, SpanSource

MAX_WINDOW_BYTES = 1 << 23
_MIN_WINDOW_BYTES = 1 << 14
_KEPT_WINDOWS = 3


class ReadAhead(SpanSource):
    """For a parser that moves forwards. The window doubles for as long as reads follow each other."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, 0, source.size)
        self.name = source.name
        self._windows: list[tuple[int, memoryview]] = []

    def read(self, offset: int, length: int) -> Buffer:
        known, window = b"", _MIN_WINDOW_BYTES
        for begin, data in self._windows:
            if begin <= offset and offset + length <= begin + len(data):
                return data[offset - begin :][:length]
            if begin <= offset <= begin + len(data) + self.merge_gap:
                known, window = bytes(data[offset - begin :]), min(2 * len(data), MAX_WINDOW_BYTES)
        size = max(length, window)
        # A jump to near the end is a jump to the index, which takes about a hundredth of a video.
        if offset and self.size - offset <= min(max(self.merge_gap, self.size // 50), MAX_WINDOW_BYTES):
            size = self.size
        begin = offset + len(known)
        data = memoryview(known + self._whole.read(begin, min(offset + size, self.size) - begin))
        self._windows = [*self._windows[1 - _KEPT_WINDOWS :], (offset, data)]
        return data[:length]


class Announced(SpanSource):
    """For a parser whose (offset, size) ranges are known, in file order, and are being fetched by `calls`."""

    def __init__(
        self, source: Source, ranges: Sequence[tuple[int, int]], calls: Sequence[Callable[[], list[Buffer]]]
    ) -> None:
        super().__init__(source, 0, source.size)
        self._ranges = ranges
        self._calls = calls

    def read(self, offset: int, length: int) -> Buffer:
        at = bisect_right(self._ranges, (offset, self.size + 1)) - 1
        if at >= 0 and offset + length <= sum(self._ranges[at]) and (parts := self._calls[at]()):
            return parts[0][offset - self._ranges[at][0] :][:length]
        return self._whole.read(offset, length)
