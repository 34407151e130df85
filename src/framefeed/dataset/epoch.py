"""The epoch of reads outside framefeed's own loader.

It is the one that `set_epoch` chose. Until a program calls that, each pass of torch's DataLoader is the next
epoch, with just the samples and draws that `set_epoch` would give it. Every rank makes the same passes, so
ranks agree without talking.

Note [Counting torch's passes]
torch tells a dataset nothing of its passes, and wrappers hide the loader from it, so the call stack is asked.
The trainer's process numbers a pass when it finds torch's iterator there: as it reads, or as it starts the
workers, which take the number along. A persistent worker counts on by itself, since torch makes it a new
fetcher for each pass. No number depends on which worker is faster, so a seeded program repeats.

Each process posts its datasets' epochs in a memory file, which its workers inherit. Through it `set_epoch`
reaches persistent workers, and workers say which epochs they have used.
"""

import itertools
import os
import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from framefeed.arguments import IntArray
from framefeed.executor import torch_worker
from framefeed.loader.ranks import rank_and_world_size
from framefeed.process import ProcessLocal, callers, module_of
from framefeed.samples.indices import BatchIndices, Repeats
from framefeed.samples.population import Draw
from framefeed.samples.spans import times_before
from framefeed.storage.mapping import HAS_MEMORY_FILES, create_memory_file

_NUMBER_BYTES = 8
MAX_EPOCH = (1 << 8 * _NUMBER_BYTES) - 1
# A dataset's numbers on the board: the chosen epoch, whether one was chosen, and the first unused epoch.
_CHOSEN, _IS_CHOSEN, _UNUSED = _FIELDS = range(3)
_MAX_NESTED_SAMPLERS = 8


class _Board:
    """The memory file. It is pickled only for a process that is being started."""

    def __init__(self, handed: Any = None) -> None:
        self.descriptor = handed.detach() if handed else create_memory_file("ff-epochs")
        self.offsets = itertools.count(0, _NUMBER_BYTES * len(_FIELDS))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Board, (DupFd(self.descriptor),)


_own_board = ProcessLocal(_Board)
_epochs: "weakref.WeakSet[Epoch]" = weakref.WeakSet()
_known_iterators = weakref.WeakKeyDictionary[Any, tuple[int, int]]()


def _torch_caller(module: str, function: str) -> Any:
    """The object whose method of this name, in this module of torch.utils.data, led here."""
    for frame in callers():
        if frame.f_code.co_name == function and module_of(frame) == f"torch.utils.data.{module}":
            return frame.f_locals["self"]
    return None


def _sampler_facts(iterator: Any) -> tuple[int, int]:
    """The epoch that a trainer has told the sampler of torch's iterator, or 0, and its number of batches.

    After resuming, nothing but the sampler knows the epoch.
    """
    if iterator not in _known_iterators:
        told, sampler = 0, iterator._index_sampler
        for _ in range(_MAX_NESTED_SAMPLERS):
            own = getattr(sampler, "__dict__", {})
            told = max(told, own["epoch"]) if type(own.get("epoch")) is int else told
            sampler = own.get("batch_sampler", own.get("sampler"))
        try:
            _known_iterators[iterator] = told, len(iterator._index_sampler)
        except (TypeError, OverflowError, NotImplementedError):
            _known_iterators[iterator] = told, sys.maxsize
    return _known_iterators[iterator]


class _WorkerPasses:
    """Counts the passes of this process, if it is one of torch's workers."""

    def __init__(self) -> None:
        self._fetcher: Any = None
        self._finished = -1

    def finished(self) -> int:
        """How many passes came before this one. A thread of the worker's cannot see a new one begin."""
        if (fetcher := _torch_caller("_utils.fetch", "fetch")) not in (None, self._fetcher):
            self._fetcher, self._finished = fetcher, self._finished + 1
        return max(0, self._finished)


_worker_passes = ProcessLocal(_WorkerPasses)


@dataclass
class _Pass:
    """What this process has read in one pass. An endless sampler's pass goes round the dataset many times."""

    epoch: int
    batches: int = sys.maxsize
    samples_read: int = 0
    lap: int = 0
    repeats: Repeats | None = None

    def count(self, numbers: IntArray, samples: int, readers: int, has_draws: bool) -> IntArray | None:
        """Count these samples, and return in how many earlier batches of this lap each came."""
        # In a pass of a usual length, a reader may well get more than an even share of this dataset.
        readers = readers if self.batches > samples else 1
        if (lap := self.samples_read * readers // samples) != self.lap:
            self.lap, self.repeats = lap, None
        self.samples_read += len(numbers)
        if not has_draws:
            return None
        self.repeats = repeats = self.repeats or Repeats(samples)
        before: IntArray = repeats.before(numbers) - times_before(numbers % samples)
        repeats.record(numbers, before)
        return before


class Epoch:
    """One dataset's. Only torch's workers follow another process's, and only until they set their own."""

    def __init__(
        self, numbers: tuple[int, ...] = (0, 0, 0), slot: Any = None, first_in_worker: _Pass | None = None
    ) -> None:
        self._numbers, self._owner = list(numbers), 0
        self._slot: tuple[_Board, int] | None = slot
        self._first_in_worker = first_in_worker
        """The pass for which workers were last started."""
        self._by_iterator = weakref.WeakKeyDictionary[Any, _Pass]()
        self._by_sampler = weakref.WeakKeyDictionary[Any, int]()
        """The latest epoch of each DataLoader, which is known by its sampler."""
        self._own_pass: _Pass | None = None
        """A worker's pass, or the endless one of a program that calls `__getitems__` itself."""
        self.finished_passes: dict[tuple[int, int], int] = {}
        """By rank and world size, the epoch after the last that a loader with no seed shuffled to its end."""
        if slot is None:
            self._own_slot()
        _epochs.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if not get_spawning_popen():
            return Epoch, (tuple(map(self._get, _FIELDS)),)
        self.prepare_workers(_torch_caller("dataloader", "__init__"))
        return Epoch, (tuple(map(self._get, _FIELDS)), self._slot, self._first_in_worker)

    def copied(self) -> "Epoch":
        """For a copy of its dataset. One that has come from another process still follows that."""
        slot = None if self._owner == os.getpid() else self._slot
        return Epoch(tuple(map(self._get, _FIELDS)), slot, self._first_in_worker)

    def set(self, number: int) -> None:
        self._own_slot()
        self._put(_CHOSEN, number)
        self._put(_IS_CHOSEN, 1)

    @property
    def chosen(self) -> int | None:
        """The epoch that the program chose, if it did."""
        return self._get(_CHOSEN) if self._get(_IS_CHOSEN) else None

    def fixed_indices(self, numbers: IntArray) -> BatchIndices:
        """These samples in the chosen epoch, or else in the first."""
        return _in_epoch(numbers, self._get(_CHOSEN))

    def indices(self, numbers: IntArray, samples: int, has_draws: bool, is_batch: bool) -> BatchIndices:
        """These samples in the epoch that is due. See Note [Counting torch's passes].

        Args:
            numbers: Sample numbers.
            samples: The length of the dataset.
            has_draws: Whether a sample that comes again needs another draw.
            is_batch: Whether `__getitems__` was called, which counts outside torch's DataLoader too.
        """
        if self._get(_IS_CHOSEN):
            return self.fixed_indices(numbers)
        readers, is_endless = rank_and_world_size()[1], False
        if worker := torch_worker():
            current, readers = self._worker_pass(worker), readers * worker.num_workers
        elif (iterator := _torch_caller("dataloader", "__next__")) is not None:
            current = self._loader_pass(iterator)
        elif is_batch and all(frame.f_code.co_name != "__getitem__" for frame in callers()):
            if self._own_pass is None or self._own_pass.epoch + self._own_pass.lap + 1 < self._get(_UNUSED):
                self._own_pass = _Pass(self._get(_UNUSED))
            current, is_endless = self._own_pass, True
        else:
            return self.fixed_indices(numbers)
        repeats = current.count(numbers, samples, readers, has_draws)
        epoch = current.epoch + current.lap
        if (used := epoch if is_endless else current.epoch) >= self._get(_UNUSED):
            self._put(_UNUSED, used + 1)
        # Further laps take a seed of their own, so that they do not replay the epochs of later passes.
        seed = 1 + current.epoch if current.lap and not is_endless else 0
        return _in_epoch(numbers, epoch, seed)._replace(repeats=repeats)

    def prepare_workers(self, iterator: Any) -> None:
        """Number the pass for which torch's iterator is starting a worker."""
        if hasattr(iterator, "_index_sampler") and not self._get(_IS_CHOSEN):
            self._own_slot()
            self._first_in_worker, self._own_pass = self._loader_pass(iterator), None

    def _loader_pass(self, iterator: Any) -> _Pass:
        """A DataLoader counts its own passes, so that another's, for evaluation, does not disturb it."""
        if (current := self._by_iterator.get(iterator)) is None:
            sampler, (told, batches) = iterator._index_sampler, _sampler_facts(iterator)
            can_be_key = hasattr(sampler, "__weakref__") and isinstance(sampler, Hashable)
            last = self._by_sampler.get(sampler) if can_be_key else None
            epoch = told or self._get(_UNUSED) if last is None else max(last + 1, told)
            current = self._by_iterator[iterator] = _Pass(epoch, batches)
            if can_be_key:
                self._by_sampler[sampler] = epoch
        return current

    def _worker_pass(self, worker: Any) -> _Pass:
        # For a dataset that was opened in the worker, the seed that torch drew for the workers must serve.
        first = self._first_in_worker or _Pass((worker.seed - worker.id) % (1 << 31), 0)
        epoch = first.epoch + _worker_passes.get().finished()
        if self._own_pass is None or self._own_pass.epoch != epoch:
            self._own_pass = _Pass(epoch, first.batches)
        return self._own_pass

    def _own_slot(self) -> None:
        """Move to this process's own board."""
        if HAS_MEMORY_FILES and self._owner != os.getpid():
            numbers, board = list(map(self._get, _FIELDS)), _own_board.get()
            self._slot, self._owner = (board, next(board.offsets)), os.getpid()
            for field, number in enumerate(numbers):
                self._put(field, number)

    def _place(self, field: int) -> tuple[int, int] | None:
        """The descriptor and offset of a number, unless this process only has a copy of it."""
        if self._slot and (self._owner == os.getpid() or torch_worker()):
            return self._slot[0].descriptor, self._slot[1] + field * _NUMBER_BYTES
        return None

    def _get(self, field: int) -> int:
        place = self._place(field) if field == _UNUSED or self._owner != os.getpid() else None
        return int.from_bytes(os.pread(place[0], _NUMBER_BYTES, place[1])) if place else self._numbers[field]

    def _put(self, field: int, number: int) -> None:
        self._numbers[field] = number
        if place := self._place(field):
            os.pwrite(place[0], number.to_bytes(_NUMBER_BYTES), place[1])


def _in_epoch(numbers: IntArray, epoch: int, seed: int = 0) -> BatchIndices:
    return BatchIndices(numbers, seed, epoch, draw=Draw(seed, epoch))


def _before_fork() -> None:
    if (iterator := _torch_caller("dataloader", "__init__")) is not None:
        for epoch in list(_epochs):
            epoch.prepare_workers(iterator)


os.register_at_fork(before=_before_fork)
