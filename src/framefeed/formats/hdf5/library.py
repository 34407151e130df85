"""h5py, over a file of our own storage.

Note [No waiting inside h5py]
h5py runs one call at a time in a process, under one lock, which any thread's garbage collection may need
too. So a call never waits for a server. It fails at the first bytes that have not come, and is made again
once they have. Many calls are tried in turn, and the bytes that they all lack are fetched together.
A failed read may leave half an object in HDF5's cache, so the file is opened anew after each.
"""

import importlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from framefeed.engine.fetch import fetch_ranges
from framefeed.errors import BadValueError, FramefeedError
from framefeed.executor import CancellableLock, check_stop
from framefeed.extras import import_extra
from framefeed.formats.hdf5.heap import collection_bytes, is_sound
from framefeed.storage.formats import hdf5_start, wrong_file
from framefeed.storage.source import Buffer, Source, SourceFile, SpanSource

T = TypeVar("T")
R = TypeVar("R")

COPY_AGAIN = "Copy the file again, or leave it out."
_BLOCK_BYTES = 16 << 10
_KEPT_BLOCKS = 1024
_CALLS_AT_ONCE = 256
_MAX_USER_BLOCK = 1 << 18


def bad_file(file: Source, cause: str, kind: str = "damaged", remedy: str = COPY_AGAIN) -> BadValueError:
    return BadValueError(f"{file.name}: {cause}.", kind=kind, file=file.name, remedy=remedy)


class _NotHereError(Exception):
    """See Note [No waiting inside h5py]."""


class _File(SourceFile):
    """What h5py reads. It notes why a read failed, since h5py may hide that or word it as damage."""

    def __init__(self, file: Source, base: int) -> None:
        super().__init__(SpanSource(file, base, file.size - base) if base else file)
        self._whole = file
        self.blocks: dict[int, Buffer] = {}
        self.lacking: list[int] = []
        self.failure: BaseException | None = None

    def readinto(self, buffer: Any) -> int:
        begin = self.tell()
        try:
            data = self._bytes(begin, len(buffer))
            if (size := collection_bytes(data)) and not (
                size <= self._source.size and is_sound(self._bytes(begin, size))
            ):
                raise bad_file(self._whole, f"its heap at byte {begin} is damaged")
        except BaseException as error:
            self.failure = self.failure or error
            raise
        memoryview(buffer).cast("B")[: len(data)] = data
        self.seek(begin + len(data))
        return len(data)

    def _bytes(self, begin: int, size: int) -> Buffer:
        """There are fewer at the end of the file."""
        if (size := min(size, self._source.size - begin)) <= 0:
            return b""
        if not self._source.is_remote:
            return self._source.read(begin, size)
        numbers = _blocks_of(begin, begin + size)
        if lacking := [number for number in numbers if number not in self.blocks]:
            self.lacking += lacking
            raise _NotHereError
        return b"".join(self.blocks[number] for number in numbers)[begin % _BLOCK_BYTES :][:size]

    def fetch(self, numbers: Iterable[int]) -> None:
        size, wanted = self._source.size, sorted(set(numbers) - self.blocks.keys())
        begins = [number * _BLOCK_BYTES for number in wanted if number * _BLOCK_BYTES < size]
        reads = fetch_ranges(self._source, ([(begin, min(_BLOCK_BYTES, size - begin))] for begin in begins))
        self.blocks |= {number: read()[0] for number, read in zip(wanted, reads)}


def _blocks_of(begin: int, end: int) -> range:
    return range(begin // _BLOCK_BYTES, -(-end // _BLOCK_BYTES))


def _close(opened: list[Any]) -> None:
    while opened:
        opened.pop().close()


class Library:
    """One open file. Thread-safe, and it closes itself.

    Attributes:
        h5py: The module.
        base: Where the file's addresses count from. h5py is shown only what follows, since versions of HDF5
            differ in whether they add this to the addresses that they report.
    """

    def __init__(self, file: Source) -> None:
        starts = (hdf5_start(SourceFile(file).read(size)) for size in (8, _MAX_USER_BLOCK))
        if (base := next((start for start in starts if start is not None), None)) is None:
            raise wrong_file(file, "HDF5") or bad_file(file, "it is not an HDF5 file", "wrong_format")
        self.h5py = import_extra("h5py", "hdf5", f"{file.name} is an HDF5 file")
        self.file, self.base, self._lock = file, base, CancellableLock()
        self._file = _File(file, base)
        self._opened: list[Any] = []
        self.close = weakref.finalize(self, _close, self._opened)

    @property
    def root(self) -> Any:
        """The `h5py.File`. Use it only inside `each`."""
        if not self._opened:
            self._opened.append(self.h5py.File(self._file, "r"))
        return self._opened[0]

    def require_filters(self, path: str, filters: Iterable[int]) -> None:
        with suppress(ImportError):
            importlib.import_module("hdf5plugin")  # It registers its filters with h5py.
        for number in (number for number in filters if not self.h5py.h5z.filter_avail(number)):
            cause = f"{path!r} is compressed with HDF5's filter number {number}, which h5py lacks"
            raise bad_file(self.file, cause, "unsupported", "Run `pip install hdf5plugin`.")

    def each(
        self, call: Callable[[T], R], items: Sequence[T], ranges: Iterable[tuple[int, int]] = ()
    ) -> list[R]:
        """`call` of each item. It may be repeated. `ranges` has the (offset, size) of bytes that it needs."""
        results: dict[int, R] = {}
        file, base = self._file, self.base
        file_blocks = (n for at, size in ranges for n in _blocks_of(at - base, at - base + size))
        with self._lock:
            for first in range(0, len(items), _CALLS_AT_ONCE):
                if len(file.blocks) > _KEPT_BLOCKS:
                    file.blocks = {}
                waiting = list(range(first, min(first + _CALLS_AT_ONCE, len(items))))
                file.lacking = list(file_blocks) if self.file.is_remote else []
                while waiting:
                    file.fetch(file.lacking)
                    file.lacking = []
                    for number in waiting:
                        with suppress(_NotHereError):
                            results[number] = self._try(call, items[number])
                    waiting = [number for number in waiting if number not in results]
        return [results[number] for number in range(len(items))]

    def _try(self, call: Callable[[T], R], item: T) -> R:
        check_stop()
        try:
            return call(item)
        except FramefeedError:
            raise
        except Exception as error:
            kind = "cut_short" if "truncated file" in str(error) else "damaged"
            raise bad_file(
                self.file, f"h5py cannot read it ({str(error) or repr(error):.300})", kind
            ) from None
        finally:
            if failure := self._file.failure:
                _close(self._opened)
                self._file.failure = None
                raise failure from None
