"""What accelerate, Hugging Face's Trainer and Lightning need of a loader.

Note [Trainers are told apart by the call stack]
These libraries take only torch's DataLoader, and shard it by building it again. A `Loader` shards itself and
needs no torch, so it is no subclass of that. It passes for one only where a library would otherwise refuse or
ignore it, and it learns who asks from the call stack. No library is patched or imported.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError
from framefeed.process import callers, module_of
from framefeed.samples.indices import BatchIndices, IndicesOrError
from framefeed.samples.spans import counting

FABRIC = ("lightning.fabric.fabric", "lightning_fabric.fabric")
FABRIC_LOOP = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
# The modules in which a loader is an instance of torch's DataLoader. Lightning's is for `overfit_batches`.
_TAKE_ONLY_TORCH = (
    *FABRIC,
    "accelerate.accelerator",
    "lightning.pytorch.utilities.data",
    "pytorch_lightning.utilities.data",
)


def asking_frame() -> Any:
    """The innermost frame outside the loader's package."""
    return next(frame for frame in callers() if not module_of(frame).startswith("framefeed.loader."))


def asking_module() -> str:
    return module_of(asking_frame())


def is_called_from(*modules: str, within: int) -> bool:
    """Whether one of so many frames outside the loader's package is in one of these packages or modules."""
    outside = (name for name in map(module_of, callers()) if not name.startswith("framefeed.loader."))
    return any(f"{name}.".startswith(f"{each}.") for name in islice(outside, within) for each in modules)


def class_for_caller(own: type) -> Any:
    return sys.modules["torch.utils.data"].DataLoader if asking_module() in _TAKE_ONLY_TORCH else own


def has_accelerator() -> bool:
    """Whether the program has made an `Accelerator` on several ranks."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return state is not None and state._shared_state.get("num_processes", 1) > 1


def awaits_accelerate() -> bool:
    """Whether the caller is likely to give a loader to `Accelerator.prepare` on several ranks."""
    if not has_accelerator() or is_called_from(
        "transformers", "tqdm", "lightning", "pytorch_lightning", within=2
    ):
        return False
    frame, kind = asking_frame(), sys.modules["accelerate.accelerator"].Accelerator
    values = [*frame.f_locals.values(), *frame.f_globals.values()]
    values += getattr(frame.f_locals.get("self"), "__dict__", {}).values()
    prepared = [one for each in values if type(each) is kind for one in each._optimizers]
    done = {id(each) for one in prepared for each in (one, one.optimizer)}
    optimizers = [each for each in values if issubclass(type(each), sys.modules["torch"].optim.Optimizer)]
    # A program that has prepared all its optimizers without the loader lets the loader shard itself.
    return not prepared or any(id(each) not in done for each in optimizers)


def evaluating_accelerator() -> Any:
    """The accelerator of Hugging Face's Trainer, if its evaluation loop is the caller."""
    for frame in islice(callers(), 8):
        if (module_of(frame), frame.f_code.co_name) == ("transformers.trainer", "evaluation_loop"):
            return frame.f_locals["self"].accelerator
    return None


class SamplerStandIn(SimpleNamespace):
    """Takes the place of a sampler that was not given, and is false like the None that it stands for.

    Lightning sets each epoch only through `sampler.set_epoch` and `batch_sampler.sampler.set_epoch`.
    """

    def __bool__(self) -> bool:
        return False


def sharded_sampler() -> Any:
    """What tells Fabric that a loader is sharded already."""
    return object.__new__(sys.modules["torch.utils.data"].DistributedSampler)


class Prepared(NamedTuple):
    """The settings of the accelerator that has prepared a loader."""

    device: Any
    non_blocking: bool
    rank: int
    world_size: int
    splits_batches: bool
    """Whether the batch size counts the samples of all ranks."""
    evens_batches: bool

    @classmethod
    def by(cls, accelerator: Any, places_on_device: bool | None = None) -> "Prepared":
        places = accelerator.device_placement if places_on_device is None else places_on_device
        rank, world_size = accelerator.process_index, accelerator.num_processes
        if config := getattr(accelerator, "parallelism_config", None):
            sharing = config.tp_size * config.cp_size  # So many ranks work on the same samples.
            rank, world_size = rank // sharing, world_size // sharing
        device = accelerator.device if places else None
        split, even = accelerator.split_batches, accelerator.even_batches
        return cls(device, accelerator.non_blocking, rank, world_size, split, even)

    def round_size(self, batch_size: int) -> int:
        if self.splits_batches and batch_size % self.world_size:
            raise BadValueError(
                f"With split_batches, batch_size must be a multiple of the {self.world_size} ranks, "
                f"not {batch_size}."
            )
        return batch_size if self.splits_batches else batch_size * self.world_size


class RoundSplit(NamedTuple):
    """How a rank takes its batch from a round of all ranks' samples, as accelerate's `gather` needs it.

    All ranks' batches have one size. The last round is filled up with its own first samples, and those come
    last when the batches are gathered, where `gather_for_metrics` cuts them off.
    """

    rank: int
    world_size: int
    round_size: int
    takes_turns: bool
    """Whether ranks take the samples of a full round in turn, as without accelerate, or a stretch each."""
    is_even: bool

    def places(self, length: int) -> IntArray:
        """This rank's positions in a round. Those from `length` on stand for repeats."""
        if self.takes_turns and length == self.round_size:
            return np.arange(self.rank, length, self.world_size)
        if not self.is_even and length >= self.world_size:
            return np.array_split(np.arange(length), self.world_size)[self.rank]
        size = -(-length // self.world_size)
        return np.arange(self.rank * size, (self.rank + 1) * size)


class SplitOrder:
    """The `BatchOrder` of one rank, made from one whose batches are whole rounds."""

    def __init__(self, rounds: Any, split: RoundSplit) -> None:
        self.rounds, self._split = rounds, split

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rounds, name)

    def batch(self, number: int) -> IndicesOrError | None:
        whole: IndicesOrError | None = self.rounds.batch(number)
        if not isinstance(whole, BatchIndices):
            return whole
        again, places = np.divmod(self._split.places(len(whole.rows)), len(whole.rows))
        own = whole.part(places)
        # A sample that only fills the round gets a draw of its own.
        return own._replace(repeats=(again << 40) + (0 if own.repeats is None else own.repeats))

    def upcoming(self, first: int, stop: int) -> list[tuple[BatchIndices, IntArray]]:
        parts = []
        for indices, numbers in self.rounds.upcoming(first, stop):
            lengths = np.unique(numbers, return_counts=True)[1]
            is_own = np.isin(counting(0, lengths), self._split.places(self._split.round_size))
            is_own |= (lengths < self._split.round_size).repeat(lengths)
            parts.append((indices.part(is_own), numbers[is_own]))
        return parts


class AcceleratedPass:
    """A pass as accelerate expects it: on the device, and known to its `GradientState`.

    That reads `end_of_dataloader` to end an accumulation, and `remainder` in `gather_for_metrics`.
    """

    def __init__(self, batches: Any, prepared: Prepared) -> None:
        self._batches, self._prepared = batches, prepared
        self._state = sys.modules["accelerate.state"].GradientState()
        self._send = sys.modules["accelerate.utils"].send_to_device
        self.end_of_dataloader, self.remainder = False, -1
        self._is_active = False

    def __iter__(self) -> "AcceleratedPass":
        return self

    def __next__(self) -> Any:
        if not self._is_active:
            self._state._add_dataloader(self)
            self._is_active = True
        try:
            batch = next(self._batches)
        except StopIteration:
            self.close()
            raise
        self.end_of_dataloader, self.remainder = self._batches.last_round()
        device = self._prepared.device
        return batch if device is None else self._send(batch, device, self._prepared.non_blocking)

    def close(self) -> None:
        """Cancel the pass."""
        self._batches.close()
        if self._is_active:
            self._is_active = False
            others = self._state.dataloader_references[1:]
            self._state.dataloader_references = [None, *(each for each in others if each not in (None, self))]

    __del__ = close


class TicketedDataset:
    """A loader's `dataset`, as `skip_first_batches` sees it. Its batches are asked for by `Tickets`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, ticket: Callable[[], Any]) -> Any:
        return ticket()


class Tickets:
    """A loader's `batch_sampler`, as `skip_first_batches` sees it: a function for each batch, which reads it.

    `skip_first_batches` builds torch's DataLoader on these, and drops the first of them. The first that is
    called starts a pass of the loader at its batch, so nothing is decoded for those that were dropped.
    """

    def __init__(self, loader: Any, begin_at: Callable[[int], Iterator[Any]]) -> None:
        self._loader, self._begin_at, self.set_epoch = loader, begin_at, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Callable[[], Any]]:
        running: list[Iterator[Any]] = []

        def redeem(number: int) -> Any:
            running[:] = running or [self._begin_at(number)]
            return next(running[0])  # Its StopIteration ends the pass of torch's DataLoader too.

        return (partial(redeem, number) for number in count())


# The other arguments of the DataLoader that `skip_first_batches` builds.
TICKETED_OPTIONS = {"collate_fn": lambda batch: batch, "prefetch_factor": None}
