"""The loader: epochs, ranks and resumable state over the prefetching threads or worker processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

from framefeed.arguments import IntArray, of_kind, one_of, whole_number
from framefeed.errors import BadTypeError, BadValueError
from framefeed.loading.arrays import import_torch, is_tensor
from framefeed.loading.batch import PendingBatch
from framefeed.loading.blocks import BlockPool
from framefeed.loading.order import Order, rank_and_world_size
from framefeed.loading.prefetch import lookahead, prefetched
from framefeed.loading.workers import Workers

if TYPE_CHECKING:
    from framefeed.loading.dataset import SampleDataset

STATE_VERSION = 1


class Loader:
    """An iterable of batches; `to_dataloader` makes it. Each pass is one epoch, in a new order.

    Use it from one thread. The caller owns each batch, and its memory is reused only once it is dropped.
    """

    def __init__(
        self,
        dataset: "SampleDataset",
        batch_size: int,
        shuffle: bool | str | None,
        *,
        seed: int | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[dict[str, Any]]], Any] | None = None,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
        timeout: float = 0,
        generator: Any = None,
        in_order: bool = True,
        pin_memory_device: str = "",
        block_size: int | None = None,
        pool_blocks: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        shuffle = shuffle or False
        one_of("shuffle", shuffle, False, True, "blocks")
        of_kind("sampler", sampler, Iterable, "an iterable of sample numbers")
        of_kind("batch_sampler", batch_sampler, Iterable, "an iterable of batches")
        of_kind("collate_fn", collate_fn, Callable, "callable")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise BadValueError("batch_sampler excludes batch_size, shuffle, sampler and drop_last.")
        if sampler is not None and shuffle:
            raise BadValueError("sampler excludes shuffle.")
        if whole_number("num_workers", num_workers, 0) and shuffle == "blocks":
            raise BadValueError('shuffle="blocks" keeps its pool in one process. Leave num_workers at 0.')
        if shuffle != "blocks" and (block_size, pool_blocks) != (None, None):
            raise BadValueError('block_size and pool_blocks need shuffle="blocks".')
        found_rank, found_size = rank_and_world_size()
        world_size = whole_number("world_size", found_size if world_size is None else world_size, 1)
        self._rank = whole_number("rank", (found_rank if world_size > 1 else 0) if rank is None else rank, 0)
        if self._rank >= world_size:
            raise BadValueError(f"rank must be below world_size={world_size}, not {self._rank}.")
        if seed is None:
            seed = 0 if generator is None else generator.initial_seed()
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self._order = Order(
            len(dataset),
            self.batch_size,
            bool(drop_last),
            shuffle,
            whole_number("seed", seed, 0),
            world_size,
            whole_number("block_size", 64 if block_size is None else block_size, 1),
            whole_number("pool_blocks", 32 if pool_blocks is None else pool_blocks, 1),
        )
        self._collate_fn = collate_fn
        self._prefetch = 2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1)
        self._pin = pin_memory and import_torch("pin_memory", "leave it off").cuda.is_available()
        self._workers = None
        if num_workers:
            options = {
                "num_workers": num_workers,
                "pin_memory": self._pin,
                "prefetch_factor": self._prefetch,
                "persistent_workers": persistent_workers,
                "multiprocessing_context": multiprocessing_context,
                "worker_init_fn": worker_init_fn,
                "timeout": timeout,
            }
            self._workers = Workers(dataset, collate_fn, options)
        self._epoch = 0
        self._delivered = 0
        self._pass: object | None = None
        """The pass over the current epoch, once one has begun."""

    def __len__(self) -> int:
        """Batches in an epoch."""
        given = self.sampler if self.batch_sampler is None else self.batch_sampler
        if given is None:
            return self._order.batch_count()
        if not isinstance(given, Sized):
            raise BadTypeError("The loader has no length, because its sampler has none.")
        full, rest = divmod(len(given), self.batch_size)
        return full + bool(rest and not self._order.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, for the sampler too. A loaded state of it keeps its place."""
        self._go_to(epoch)
        for sampler in (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _go_to(self, epoch: int) -> None:
        if whole_number("epoch", epoch, 0) != self._epoch or self._pass is not None:
            self._epoch, self._delivered, self._pass = int(epoch), 0, None

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says which batches have been handed over. It is the same on every rank."""
        place = {"epoch": self._epoch, "batches": self._delivered}
        return {"version": STATE_VERSION, **place, "order": asdict(self._order)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give exactly the batches that remained in the saved epoch."""
        is_state = isinstance(state, Mapping) and isinstance(state.get("order"), Mapping)
        if not is_state or state.get("version") != STATE_VERSION:
            raise BadValueError(
                f"This is not a loader state of version {STATE_VERSION}. Pass what state_dict() returned, "
                "to the framefeed that wrote it or a newer one."
            )
        for name, value in asdict(self._order).items():
            if state["order"].get(name) != value:
                raise BadValueError(
                    f"The state was saved with {name}={state['order'].get(name)!r}, but this loader has "
                    f"{value!r}, so the remaining samples would differ. Match it, or use set_epoch()."
                )
        epoch, delivered = (whole_number(key, state.get(key), 0) for key in ("epoch", "batches"))
        if self.sampler is None and self.batch_sampler is None and delivered > len(self):
            raise BadValueError(f"The state is at batch {delivered} of {len(self)}, so it is damaged.")
        self._epoch, self._delivered, self._pass = epoch, delivered, None

    def __iter__(self) -> Iterator[Any]:
        if self._pass is not None:
            self._go_to(self._epoch + 1)
        self._pass = object()
        return self._counted(self._read(self._epoch, self._delivered), self._pass)

    def _counted(self, batches: Any, this_pass: object) -> Iterator[Any]:
        def count(batch: Any) -> Any:
            self._delivered += self._pass is this_pass
            return batch

        with closing(batches):
            yield from map(count, batches)
        if self._pass is this_pass:
            self._go_to(self._epoch + 1)

    def _read(self, epoch: int, skipped: int) -> Iterator[Any]:
        errors: list[Exception] = []
        yield from self._read_ahead(epoch, skipped, errors)
        if errors:
            raise errors.pop()

    def _read_ahead(self, epoch: int, skipped: int, errors: list[Exception]) -> Iterator[Any]:
        dataset, pool = self.dataset, None
        batches: Iterable[IntArray]
        if self.sampler is None and self.batch_sampler is None:
            rows, blocks = self._order.of_rank(self._rank, epoch, dataset._edges)
            places = list(self._order.batches(len(rows)))[skipped:]
            batches = (rows[place] for place in places)
            if len(blocks) and places:
                both = [(rows[place], blocks[place]) for place in places]
                pool = BlockPool(dataset._engine, dataset._gather, dataset._cache, both)
        else:
            batches = islice(_until_error(self._sampled(), errors), skipped, None)
        if self._workers:
            seed = hash((self._order.seed, epoch, self._rank, skipped)) % (1 << 63)
            yield from self._workers.read(batches, seed)
            return

        def plan(numbered: tuple[int, IntArray]) -> PendingBatch:
            if pool:
                pool.advance(numbered[0])
            return dataset._plan(numbered[1], self._collate_fn is None, pool or dataset._cache)

        interrupt = pool.cancel if pool else lambda: None
        ahead = lookahead(self.batch_size, dataset._is_remote and not pool)
        with closing(prefetched(plan, enumerate(batches), self._prefetch, ahead, interrupt)) as finished:
            yield from map(self._finished, finished)

    def _sampled(self) -> Iterator[IntArray]:
        if self.batch_sampler is not None:
            for indices in self.batch_sampler:
                if not len(rows := self.dataset._rows(indices)):
                    raise BadValueError("batch_sampler gave an empty batch.")
                yield rows
            return
        assert self.sampler is not None
        numbers = iter(self.sampler)
        while batch := list(islice(numbers, self.batch_size)):
            if len(batch) == self.batch_size or not self._order.drop_last:
                yield self.dataset._rows(batch)

    def _finished(self, batch: Any) -> Any:
        batch = self._collate_fn(batch) if self._collate_fn else batch
        return _pinned(batch) if self._pin else batch


def _until_error(batches: Iterator[IntArray], errors: list[Exception]) -> Iterator[IntArray]:
    """A sampler is read ahead of the trainer, so its error waits until the good batches are handed over."""
    try:
        yield from batches
    except Exception as error:
        errors.append(error)


def _pinned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pinned(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_pinned, value))
    return value.pin_memory() if is_tensor(value) and value.is_cpu else value
