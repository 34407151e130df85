"""The frame cache: decoded frames shared by the threads, workers and ranks of a machine.

It keeps the first frames that fit and evicts no live one. Under a global shuffle each frame is wanted once an
epoch, so holding a fixed fraction f hits f of the time, where LRU evicts each frame before its turn.
"""

import hashlib
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import av
import numpy as np

from framefeed import cgroups
from framefeed.arguments import IntArray
from framefeed.cache import file as cache_file
from framefeed.cache.budget import SUFFIX, Budget, FolderBudget, MemoryBudget, stored_sizes
from framefeed.cache.file import CacheFile
from framefeed.cache.folder import CacheSpec, Files, choose_file
from framefeed.cache.notes import NOTES_FOR_EACH_FILE, Notes, PartitionIndex, StoredPartition
from framefeed.engine.store import Found, FrameStore, Partition
from framefeed.errors import BadValueError, StorageError, printable
from framefeed.pixels.compact import shape_of
from framefeed.pixels.picture import Picture
from framefeed.process import ProcessLocal
from framefeed.storage import shared_file
from framefeed.storage.local import FileVersion
from framefeed.storage.stored import lies_in

MIN_BYTES = 4096
# A run that fails leaves its frames unpublished, and a damaged one fails in every epoch.
_MAX_WASTED_WRITES = 3
_STAMPED_FILES = 64
# However small a frame is kept, it saves a whole decode.
_LEAST_WORTH_BYTES = 1 << 15
_is_noted = attrgetter("is_noted")


@cache
def _libraries() -> str:
    """The versions that stored pixels depend on. The GPU's checks run on machines with no Pillow."""
    try:
        from PIL import __version__ as pillow
    except ImportError:
        pillow = ""
    return f"{cache_file.VERSION}|{av.__version__}|{av.library_versions['libswscale']}|{pillow}"


def _digest(text: str) -> bytes:
    return hashlib.blake2b(f"{_libraries()}|{text}".encode(errors="surrogateescape"), digest_size=16).digest()


def _warn(where: object, cause: object) -> None:
    message = f"The frame cache in {where} takes no more frames: {cause}. Reading goes on, more slowly."
    warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


@dataclass
class _OpenCache:
    """The cache as one process has it."""

    file: CacheFile
    index: PartitionIndex
    where: object
    if_crowded_out: str
    """The warning for that, until it is given."""
    unpublished: Counter[tuple[bytes, int]] = field(default_factory=Counter)
    """How often each frame has been written in vain, or is still to be published."""


def _open_in_memory(group: str, name: str, spec: CacheSpec) -> _OpenCache | None:
    try:
        budget = MemoryBudget(spec.limit, group)
        prepare = partial(cache_file.prepare, spec.slots, budget.limit)
        descriptor = shared_file.open_memory_file(f"{group}-{name}", cache_file.is_sound, prepare)
        file = CacheFile(descriptor, budget, durable=False)
    except OSError as error:
        _warn("memory", error)
        return None
    others = 'other datasets and views with cache="auto"' if spec.is_shared else "its other views"
    remedy = "Give each a size of its own, and no two views the same"
    cause = f"{spec.dataset} shares {budget.limit:,} bytes with {others}, which have taken them. {remedy}"
    return _OpenCache(file, PartitionIndex(None, _digest), "memory", cause)


def _open_on_disk(path: Path, spec: CacheSpec) -> _OpenCache | None:
    budget = FolderBudget(spec.limit, path.parent) if spec.is_shared else Budget(spec.limit)
    try:
        prepare = partial(cache_file.prepare, spec.slots, spec.limit)
        file = CacheFile(shared_file.open_disk_file(path, cache_file.is_sound, prepare), budget, durable=True)
    except OSError as error:
        _warn(path.parent, error)
        return None
    remedy = "Give cache= a size, or clear the folder with `framefeed cache`"
    cause = f"{spec.dataset} shares {spec.limit:,} bytes with the other files there, which have taken them"
    return _OpenCache(file, PartitionIndex(Notes(file), _digest), path.parent, f"{cause}. {remedy}")


class Contents(NamedTuple):
    """All that a cache could hold of a dataset."""

    dataset: str
    frames: int
    """The most that can be asked for."""
    streams: int
    """The most files or topics that hold them."""
    files: Files
    members: tuple[str, ...] = ()
    """The names of the datasets that it joins, if it is a mixture's."""

    @classmethod
    def of_several(cls, contents: Sequence["Contents"]) -> Self:
        names = tuple(sorted({each.dataset for each in contents}))
        frames, streams = sum(each.frames for each in contents), sum(each.streams for each in contents)
        return cls(" + ".join(names), frames, streams, partial(_files_of_all, contents), names)


def _files_of_all(contents: Sequence[Contents]) -> Iterator[FileVersion]:
    return chain.from_iterable(each.files() for each in contents)


class FrameCache(FrameStore):
    """Thread-safe, fork-safe, and pickles as the way to find the same cache again."""

    def __init__(
        self,
        contents: Contents,
        size: int | str | None,
        cache_dir: str | os.PathLike[str] | None,
        frame_bytes: int,
        settings: str,
    ) -> None:
        """`settings` names whatever shapes the stored frames, and `frame_bytes` is their mean size."""
        dataset, frames, streams, files, members = contents
        for member in members if cache_dir is not None else ():
            _check_outside(Path(cache_dir or "").expanduser(), member)
        given = None if size in (None, "auto") else shared_file.byte_count("cache", size)
        if given and given < MIN_BYTES:
            message = f'cache={size!r} is {given} bytes, which holds no frame. Give a size such as "8GiB".'
            warnings.warn(message, RuntimeWarning, stacklevel=7)
        folder = None if cache_dir is None else _cache_folder(cache_dir, dataset)
        if folder is None:
            shared_file.require_memory_files()
        limit = _half_of_the_room(folder) if given is None else given
        # The table stays under half full, and under 2% of the budget, for frames of 4 KiB and more.
        most = min(frames, limit // MIN_BYTES)
        slots = 1 << (2 * most).bit_length()
        # With notes it stays under two thirds full, which takes a larger one only for very short files.
        notes = 0 if folder is None else NOTES_FOR_EACH_FILE * min(streams, most)
        all_slots = max(slots, 1 << (3 * (most + notes) // 2).bit_length())
        spec = CacheSpec(
            dataset, _digest(settings).hex(), all_slots, frames * frame_bytes, limit, given is None
        )
        if folder is None:
            # Jobs under different limits have a budget each.
            group = f"auto|{next(iter(cgroups.memory_room()), '')}" if given is None else f"{dataset}|{given}"
            # A dataset that is opened again after a change starts afresh, and the old frames go with the old.
            stamp = sorted(file.identity for file in islice(files(), _STAMPED_FILES))
            name = _digest(f"{dataset}|{settings}|{frames}|{stamp}").hex()
            opener = partial(_open_in_memory, f"framefeed-{_digest(group).hex()}", name, spec)
        else:
            path = folder / f"{_digest(f'{dataset}|{settings}|{slots}').hex()}{SUFFIX}"
            with suppress(OSError):  # Opening meets it again, and warns.
                path = choose_file(path, spec, files)
            opener = partial(_open_on_disk, path, spec)
        self._memory_bytes = min(limit, frames * frame_bytes) if folder is None else 0
        self._opened = ProcessLocal(opener)
        self._opened.get()  # This process holds the memory, so that it outlasts each epoch's workers.

    def memory_to_come(self) -> int:
        """About how many more bytes of memory it will take."""
        opened = self._opened.get()
        return max(0, self._memory_bytes - opened.file.size) if opened else 0

    def find(self, partitions: Sequence[str], partition_of_packet: IntArray, packets: IntArray) -> Found:
        if (opened := self._opened.get()) is None:
            return np.zeros(len(packets), bool), lambda _: None
        stored = list(map(opened.index.partition, partitions))
        is_found, load = opened.file.find([each.digest for each in stored], partition_of_packet, packets)
        if not all(map(_is_noted, stored)):
            for number in np.unique(partition_of_packet[is_found]).tolist():
                if not stored[number].is_noted:  # An earlier release stored them.
                    opened.index.note(stored[number])
                    opened.index.count_stored(stored[number], 0)
        return is_found, load

    def partition(self, name: str) -> Partition | None:
        opened = self._opened.get()
        return None if opened is None or opened.file.is_full else _CachePartition(opened, name)


def _half_of_the_room(folder: Path | None) -> int:
    if folder is None:
        return shared_file.available_memory() // 2
    # What is stored already counts as room, or each run would take half of what the last one left.
    return (shared_file.available_disk(folder) + sum(stored_sizes(folder).values())) // 2


def _check_outside(folder: Path, dataset: str) -> None:
    if lies_in(folder, dataset):
        raise BadValueError(f"cache_dir {folder} lies inside a dataset, which is never written to. Move it.")


def _cache_folder(cache_dir: str | os.PathLike[str], dataset: str) -> Path:
    _check_outside(folder := Path(cache_dir).expanduser(), dataset)
    folder = folder.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cache_dir {folder} cannot be made: {error.strerror}. Choose another.") from None
    return folder


class _CachePartition(Partition):
    def __init__(self, opened: _OpenCache, name: str) -> None:
        self._opened, self._file = opened, opened.file
        self._stored: StoredPartition = opened.index.partition(name)
        self._digest = self._stored.digest

    def find(self, packets: IntArray) -> Found:
        return self._file.find([self._digest], np.zeros_like(packets), packets)

    def key(self, packet: int) -> int:
        return cache_file.key_of(self._digest, packet) >> 2

    def has_room(self) -> bool:
        return not self._file.is_full

    def write(self, packet: int, picture: Picture) -> tuple[int, int, int] | None:
        """The receipt has the packet, its record's offset, and about what keeping it is worth, in bytes."""
        opened, frame = self._opened, (self._digest, packet)
        if self._file.is_full or opened.unpublished[frame] >= _MAX_WASTED_WRITES:
            return None
        try:
            offset = self._file.append(self._digest, packet, picture)
        except OSError as error:
            self._stop_writing(error)
            return None
        if offset is None:
            if self._file.is_crowded_out and (cause := opened.if_crowded_out):
                opened.if_crowded_out = ""
                self._stop_writing(cause)
            return None
        opened.unpublished[frame] += 1
        return packet, offset, max(_LEAST_WORTH_BYTES, math.prod(shape_of(picture)) // 2)

    def publish(self, receipts: list[Any]) -> None:
        written, index = list(filter(None, receipts)), self._opened.index
        if not written or not index.may_add_to(self._stored):
            return
        index.note(self._stored)
        try:
            self._file.enter(self._digest, [(packet, offset) for packet, offset, _ in written])
        except OSError as error:
            return self._stop_writing(error)
        for packet, _, _ in written:
            self._opened.unpublished.pop((self._digest, packet), None)
        index.count_stored(self._stored, sum(size for _, _, size in written))

    def _stop_writing(self, cause: object) -> None:
        self._file.is_full = True
        _warn(self._opened.where, cause)
