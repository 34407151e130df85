"""This process among the ranks of a distributed run, and whether their loaders agree."""

import json
import os
import sys
import time
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import number_in_environment, whole_number
from framefeed.errors import BadValueError, warn_of
from framefeed.samples.population import Population

_EPOCHS_KEPT = 16
# How long a rank at the end of a pass waits for the next to make its loader, before it says that it is alone.
_PATIENCE_S = 2
_loaders = Counter[str]()
_datasets = defaultdict[str, list[list[int]]](list)
"""By a loader's options, the length and a checksum of each dataset that this rank has sharded."""
_inherited_groups: list[Any] = []


def _distributed() -> Any:
    """`torch.distributed`, if this process is in a group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _note_inherited_group() -> None:
    """A forked child shares its parent's connection to the store, and must keep off it."""
    _inherited_groups.append(
        getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)
    )


os.register_at_fork(after_in_child=_note_inherited_group)


def rank_and_world_size(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """The values given, or else the process group's, or else those of torchrun's variables."""
    found_rank, found_size = 0, 1
    if distributed := _distributed():
        found_rank, found_size = distributed.get_rank(), distributed.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found_rank, found_size = number_in_environment("RANK", 0), number_in_environment("WORLD_SIZE", 1)
    world_size = whole_number("world_size", found_size if world_size is None else world_size, 1)
    rank = whole_number("rank", (found_rank if world_size > 1 else 0) if rank is None else rank, 0)
    if rank >= world_size:
        raise BadValueError(f"rank must be below world_size={world_size}, not {rank}.")
    return rank, world_size


class _RankProgress(NamedTuple):
    rank: int
    epoch: int
    order: str | None
    """What must be the same on all ranks that are in this epoch, once it is known."""
    taken: dict[str, int]
    """By recent epoch, the most batches that a pass over it gave."""

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self.taken[str(self.epoch)]

    def has_skipped_past(self, other: "_RankProgress") -> bool:
        """Whether this rank has left an epoch that the other is going through, and is not just faster.

        A single batch is a look at the data, which any rank may take.
        """
        epoch, may_have_forgotten = str(other.epoch), len(self.taken) == _EPOCHS_KEPT
        own = self.taken.get(epoch, sys.maxsize if may_have_forgotten else 0)
        return self.epoch > other.epoch and other.taken[epoch] > max(1, own)


class _Post(NamedTuple):
    """The group's store, with the keys of this rank and of the next."""

    store: Any
    rank: int
    next_rank: int

    @classmethod
    def find(cls) -> "_Post | None":
        distributed = _distributed()
        if not distributed or distributed.group.WORLD in _inherited_groups:
            return None
        prefix = f"framefeed/2/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        store = distributed.PrefixStore(prefix, distributed.distributed_c10d._get_default_store())
        return cls(store, distributed.get_rank(), (distributed.get_rank() + 1) % distributed.get_world_size())

    def exchange(self, key: str, value: Any) -> Any:
        """Post a value, and return the next rank's, or None if that has posted none yet."""
        self.store.set(f"{key}/{self.rank}", json.dumps(value))
        theirs = f"{key}/{self.next_rank}"
        return json.loads(self.store.get(theirs)) if self.store.check([theirs]) else None

    def count(self, key: str) -> int:
        return int(self.store.add(f"{key}/{self.rank}", 1))

    def next_count(self, key: str) -> int:
        return int(self.store.add(f"{key}/{self.next_rank}", 0))


class _LonePass(NamedTuple):
    """A pass that this rank has finished and the next has not begun, perhaps only because it is slower."""

    check: "RankCheck"
    number: int
    marks: dict[str, tuple[int, int]]
    """By other loader, where this rank was in it afterwards. A rank that gets further left it out."""


_lone_passes: dict[str, _LonePass] = {}


class RankCheck:
    """Compares a loader with the next rank's, through the group's store, with no collective."""

    def __init__(self, name: str, options: str, samples: int, population: Population) -> None:
        """Ranks' loaders with equal `options` are paired in the order in which they give a second batch."""
        self._name, self._options, self._kind = name, options, f"{samples}/{options}"
        self._samples, self._population = samples, population
        self._key: str | None = None
        self._place = 0
        """How many loaders with these options came before it."""
        self._taken: dict[str, int] = {}
        self._counted_epoch: int | None = None
        self._passes = 0
        """The passes that this rank has begun with loaders of this kind."""
        self._is_over = self._was_announced = False
        with suppress(RuntimeError):  # The rank that kept the store has ended.
            if post := _Post.find():
                self._was_announced = post.count(f"made/{options}") > 0

    def record(self, epoch: int, taken: int) -> None:
        self._taken[str(epoch)] = max(taken, self._taken.pop(str(epoch), 0))
        if len(self._taken) > _EPOCHS_KEPT:
            del self._taken[next(iter(self._taken))]

    def end_pass(self, world_size: int) -> None:
        """Warn if no other rank has a loader like this one. If one has, a later comparison tells."""
        counted, self._counted_epoch = self._counted_epoch, None
        if self._is_over or counted is None or not (post := _Post.find()):
            return
        with suppress(RuntimeError):
            if world_size != _distributed().get_world_size():
                return
            if post.next_count(f"passes/{self._kind}") >= self._passes:
                return
            deadline = time.monotonic() + _PATIENCE_S
            while self._was_announced and not post.next_count(f"made/{self._options}"):
                if time.monotonic() > deadline:
                    return self._warn_alone(post)
                time.sleep(0.02)
            _lone_passes.setdefault(self._kind, _LonePass(self, self._passes, {}))

    def _warn_alone(self, post: _Post) -> None:
        self._is_over = True
        warn_of(
            f"{self._name}: rank {post.rank} went through a pass that rank {post.next_rank} has not begun, "
            f"and got only its share of the {self._samples} samples. To read them all on one rank, pass "
            "world_size=1.",
            stacklevel=4,
        )

    def _settle_lone_passes(self, post: _Post, key: str, mine: _RankProgress, theirs: _RankProgress) -> None:
        for kind, lone in list(_lone_passes.items()):
            if post.next_count(f"passes/{kind}") >= lone.number:
                del _lone_passes[kind]
            elif kind != self._kind and theirs.position > lone.marks.setdefault(key, mine.position):
                _lone_passes.pop(kind).check._warn_alone(post)

    def _compare_datasets(self, post: _Post) -> None:
        """A rank may have used a loader alone, so any of the other's datasets counts as a match."""
        mine = _datasets[self._options]
        theirs = post.exchange(f"datasets/{self._options}", mine) or []
        if len(theirs) > self._place and mine[self._place] not in theirs and theirs[self._place] not in mine:
            other = theirs[self._place][0]
            raise BadValueError(
                f"{self._name}: ranks {post.rank} and {post.next_rank} have different datasets, with "
                f"{self._samples} and {other} samples, so their shares would not fit together.",
                remedy="Give every rank the same files, episodes and selection. For a rank that is meant "
                "to read a dataset of its own, pass world_size=1.",
            )

    def compare(self, epoch: int, order: str | None) -> None:
        # A single batch may be a look at the data, which a rank may take alone.
        if self._is_over or (self._key is None and max(self._taken.values()) < 2):
            return
        if not (post := _Post.find()):
            return
        if self._key is None:
            _loaders[self._kind] += 1
            self._key, self._place = f"{self._kind}/{_loaders[self._kind]}", len(_datasets[self._options])
            edges = np.ascontiguousarray(self._population.episode_edges, np.int64)
            _datasets[self._options].append(
                [self._samples, zlib.crc32(edges.data, self._population.checksum)]
            )
        mine = _RankProgress(post.rank, epoch, order, self._taken)
        try:
            if self._counted_epoch != epoch and self._taken[str(epoch)] >= 2:
                self._counted_epoch, self._passes = epoch, post.count(f"passes/{self._kind}")
            self._compare_datasets(post)
            theirs = _RankProgress(*(post.exchange(self._key, mine) or mine))
            if theirs.rank != mine.rank:
                self._settle_lone_passes(post, self._key, mine, theirs)
        except RuntimeError:  # The rank that kept the store has ended.
            self._is_over = True
            return
        if mine.has_skipped_past(theirs) or theirs.has_skipped_past(mine):
            cause = f"rank {mine.rank} is in epoch {epoch} and rank {theirs.rank} in epoch {theirs.epoch}"
            remedy = (
                "Each pass is the next epoch, even one that takes a single batch. "
                "Call loader.set_epoch(epoch) or load_state_dict on every rank."
            )
        elif theirs.epoch == epoch and order and theirs.order not in (None, order):
            cause = f"ranks {mine.rank} and {theirs.rank} shuffle epoch {epoch} differently"
            remedy = "Give the loader, and any sampler, the same seed on every rank."
        else:
            return
        self._is_over = True
        warn_of(f"{self._name}: {cause}, so some samples come twice and others never. {remedy}", stacklevel=4)
