"""The frame cache: decoded frames shared by the threads, workers and ranks of a machine.

It keeps the first frames that fit and never evicts. Under a global shuffle each frame is wanted once an
epoch, so holding a fixed fraction f hits f of the time, where LRU evicts each frame before its turn.
"""

import hashlib
import os
import warnings
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import av
import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine import cache_file
from framefeed.engine.cache_file import CacheFile
from framefeed.engine.codecs import Picture
from framefeed.engine.store import Found, FrameStore, Shelf
from framefeed.errors import BadValueError, StorageError, printable
from framefeed.process import ProcessLocal
from framefeed.storage import shared_file
from framefeed.storage.read_only import lies_in

SUFFIX = ".ffcache"
MIN_BYTES = 4096


@cache
def _libraries() -> str:
    """The versions that kept pixels depend on. Video needs no Pillow."""
    try:
        from PIL import __version__ as pillow
    except ImportError:
        pillow = ""
    return f"{cache_file.VERSION}|{av.__version__}|{av.library_versions['libswscale']}|{pillow}"


def _digest(text: str) -> bytes:
    return hashlib.blake2b(f"{_libraries()}|{text}".encode(errors="surrogateescape"), digest_size=16).digest()


def _warn(where: object, error: OSError) -> None:
    message = f"The frame cache in {where} takes no more frames: {error}. Reading goes on, more slowly."
    warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


def _open(name: str, folder: Path | None, slots: int, budget: int) -> CacheFile | None:
    prepare = partial(cache_file.prepare, slots, budget)
    try:
        if folder is None:
            descriptor = shared_file.open_memory_file(f"framefeed-{name}", cache_file.is_sound, prepare)
            return CacheFile(descriptor, durable=False, budget=None)
        descriptor = shared_file.open_disk_file(folder / f"{name}{SUFFIX}", cache_file.is_sound, prepare)
        return CacheFile(descriptor, durable=True, budget=budget)
    except OSError as error:
        _warn(folder or "memory", error)
        return None


class FrameCache(FrameStore):
    """Thread-safe, fork-safe, and pickles as the way to find the same cache again."""

    def __init__(
        self,
        dataset: str,
        size: int | str | None,
        cache_dir: str | os.PathLike[str] | None,
        frames: int,
        settings: str,
    ) -> None:
        given = None if size in (None, "auto") else shared_file.byte_count("cache", size)
        if given and given < MIN_BYTES:
            message = f'cache={size!r} is {given} bytes, which holds no frame. Give a size such as "8GiB".'
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        folder = None if cache_dir is None else _cache_folder(cache_dir, dataset)
        if folder is None:
            shared_file.require_memory_files()
            budget = shared_file.available_memory() // 2 if given is None else given
        else:
            # What is stored already counts as room, or each run would take half of what the last one left.
            stored = sum(path.stat().st_size for path in folder.glob(f"*{SUFFIX}"))
            budget = (shared_file.available_disk(folder) + stored) // 2 if given is None else given
        # The table stays under half full, and under 2% of the budget, for frames of 4 KiB and more.
        slots = 1 << (2 * min(frames, budget // MIN_BYTES)).bit_length()
        name = _digest(f"{dataset}|{given}" if folder is None else f"{dataset}|{settings}|{slots}").hex()
        self._where = folder or "memory"
        self._file = ProcessLocal(partial(_open, name, folder, slots, budget))
        self._file.get()  # This process holds the memory, so that it outlasts each epoch's workers.

    def find(self, shelves: Sequence[str], shelf_of_packet: IntArray, packets: IntArray) -> Found:
        if (file := self._file.get()) is None:
            return np.zeros(len(packets), bool), lambda _: None
        return file.find([_digest(name) for name in shelves], shelf_of_packet, packets)

    def shelf(self, name: str) -> Shelf | None:
        file = self._file.get()
        return None if file is None or file.is_full else _CacheShelf(file, _digest(name), self._where)


def _cache_folder(cache_dir: str | os.PathLike[str], dataset: str) -> Path:
    folder = Path(cache_dir).expanduser()
    if lies_in(folder, dataset):
        raise BadValueError(f"cache_dir {folder} lies inside a dataset, which is never written to. Move it.")
    folder = folder.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cache_dir {folder} cannot be made: {error.strerror}. Choose another.") from None
    return folder


class _CacheShelf(Shelf):
    def __init__(self, file: CacheFile, digest: bytes, where: object) -> None:
        self._file = file
        self._digest = digest
        self._where = where

    def find(self, packets: IntArray) -> Found:
        return self._file.find([self._digest], np.zeros_like(packets), packets)

    def key(self, packet: int) -> int:
        return cache_file.key_of(self._digest, packet) >> 2

    def has_room(self) -> bool:
        return not self._file.is_full

    def write(self, packet: int, picture: Picture) -> tuple[int, int] | None:
        try:
            offset = None if self._file.is_full else self._file.append(self._digest, packet, picture)
        except OSError as error:
            self._give_up(error)
            return None
        return None if offset is None else (packet, offset)

    def publish(self, receipts: list[Any]) -> None:
        try:
            self._file.enter(self._digest, list(filter(None, receipts)))
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._file.is_full = True
        _warn(self._where, error)
