"""How far a file of the frame cache may grow: by itself, or together with others."""

import os
import struct
import weakref
from contextlib import suppress
from pathlib import Path

from framefeed.storage import shared_file

SUFFIX = ".ffcache"
_COUNTER = struct.Struct("<QQ")


def stored_sizes(folder: Path) -> dict[Path, int]:
    sizes = {}
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError):
            sizes[path] = path.lstat().st_size
    return sizes


class Budget:
    """One file's own. A process makes one for each file that it opens, and calls it under the file's lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Frames leave a little for the notes on them, which are never refused.
        self._for_frames = limit - min(limit // 16, 4096 + limit // 256)
        self._sizes: list[int] = []
        """The sizes of the files that share it, as last counted."""

    def take(self, size: int, more: int) -> bool:
        """Whether a file of this size may grow by this much."""
        return size + more <= self._for_frames

    def is_crowded_out(self, size: int) -> bool:
        """Whether a file that was refused at this size has under half of an even share."""
        return len(self._sizes) > 1 and 2 * size * len(self._sizes) < self.limit


class FolderBudget(Budget):
    """For all the files in a folder, which are counted again whenever this one has grown a little."""

    def __init__(self, limit: int, folder: Path) -> None:
        super().__init__(limit)
        self._folder = folder
        self._granted = 0

    def take(self, size: int, more: int) -> bool:
        if size + more > self._granted:
            self._sizes = list(stored_sizes(self._folder).values())
            self._granted = size + min(self._for_frames - sum(self._sizes), max(more, self.limit // 256))
        return size + more <= self._granted


class MemoryBudget(Budget):
    """For all the memory files whose names begin with `group`, in any of this user's processes.

    They keep a counter in a memory file of its own, whose maker sets the limit. Files vanish without a word,
    so they are counted again before anything is refused.
    """

    def __init__(self, limit: int, group: str) -> None:
        self._group = group
        self._counter = shared_file.open_memory_file(
            f"tally-{group}",
            lambda counter: os.fstat(counter).st_size == _COUNTER.size,
            lambda counter: os.pwrite(counter, _COUNTER.pack(limit, 0), 0),
        )
        weakref.finalize(self, os.close, self._counter).atexit = False
        super().__init__(_COUNTER.unpack(os.pread(self._counter, _COUNTER.size, 0))[0])

    def take(self, size: int, more: int) -> bool:
        with shared_file.locked(self._counter):
            used = _COUNTER.unpack(os.pread(self._counter, _COUNTER.size, 0))[1]
            if used + more > self.limit or not self._sizes:
                self._sizes = [size for _, size in shared_file.memory_files(self._group)]
                used = sum(self._sizes)
            fits = bool(used + more <= self.limit)
            os.pwrite(self._counter, _COUNTER.pack(self.limit, used + more * fits), 0)
        return fits
