"""This process among the ranks of a distributed run, and whether their loaders agree."""

import json
import os
import sys
from collections import Counter
from typing import Any, NamedTuple

from framefeed.arguments import number_in_environment, whole_number
from framefeed.errors import BadValueError, warn_of

_EPOCHS_KEPT = 16
_loaders = Counter[str]()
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

    def has_skipped_past(self, other: "_RankProgress") -> bool:
        """Whether this rank has left an epoch that the other is going through, and is not just faster.

        A single batch is a look at the data, which any rank may take.
        """
        epoch, may_have_forgotten = str(other.epoch), len(self.taken) == _EPOCHS_KEPT
        own = self.taken.get(epoch, sys.maxsize if may_have_forgotten else 0)
        return self.epoch > other.epoch and other.taken[epoch] > max(1, own)


class RankCheck:
    """Compares a loader's progress with the next rank's, through the group's store, with no waiting."""

    def __init__(self, name: str, kind: str) -> None:
        """Ranks' loaders of one `kind` are paired in the order in which they give a second batch."""
        self._name, self._kind = name, kind
        self._key: str | None = None
        self._taken: dict[str, int] = {}
        self._is_over = False

    def record(self, epoch: int, taken: int) -> None:
        self._taken[str(epoch)] = max(taken, self._taken.pop(str(epoch), 0))
        if len(self._taken) > _EPOCHS_KEPT:
            del self._taken[next(iter(self._taken))]

    def compare(self, epoch: int, order: str | None) -> None:
        distributed = _distributed()
        if self._is_over or not distributed or distributed.group.WORLD in _inherited_groups:
            return
        if self._key is None:
            if max(self._taken.values()) < 2:  # It may be one that this rank alone made, for a look.
                return
            _loaders[self._kind] += 1
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
            self._key = f"framefeed/1/{attempt}/{self._kind}/{_loaders[self._kind]}"
        mine = _RankProgress(distributed.get_rank(), epoch, order, self._taken)
        store = distributed.distributed_c10d._get_default_store()
        next_key = f"{self._key}/{(mine.rank + 1) % distributed.get_world_size()}"
        try:
            store.set(f"{self._key}/{mine.rank}", json.dumps(mine))
            theirs = _RankProgress(*json.loads(store.get(next_key))) if store.check([next_key]) else mine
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
