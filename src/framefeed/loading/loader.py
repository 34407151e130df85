"""The loader: epochs, ranks and resumable state over the passes that read its batches."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from framefeed.arguments import IntArray, of_kind, one_of, whole_number
from framefeed.errors import BadTypeError, BadValueError, FramefeedError
from framefeed.executor import may_wait
from framefeed.loading.ahead import DEFAULT_PREFETCH, Ahead, Picked, Settings
from framefeed.loading.arrays import import_torch, pinned
from framefeed.loading.blocks import BlockOrder
from framefeed.loading.feed import Feeds
from framefeed.loading.items import Delivered, ItemDataset
from framefeed.loading.order import Order, rank_and_world_size
from framefeed.loading.picks import Picks, Repeats
from framefeed.loading.skipping import Skips
from framefeed.loading.workers import Workers, WorkersPass

STATE_VERSION = 1


class Loader:
    """An iterable of batches; `to_dataloader` makes it. Each pass is one epoch, in a new order.

    Use it from one thread. The caller owns each batch, and its memory is reused only once it is dropped.
    An error belongs to its batch: the pass can go on after it.
    """

    def __init__(
        self,
        dataset: ItemDataset,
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
        on_error: str = "raise",
    ) -> None:
        one_of("on_error", on_error, "raise", "skip")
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
        self._skips = on_error == "skip"
        self._prefetch = (
            None if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1)
        )
        self._pin = pin_memory and import_torch("pin_memory", "leave it off").cuda.is_available()
        self._workers = None
        if num_workers and not dataset._engine.device:
            options = {
                "num_workers": num_workers,
                "pin_memory": self._pin,
                "prefetch_factor": self._prefetch or DEFAULT_PREFETCH,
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
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()
        self._feeds: list[Feeds] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_iterators": None, "_feeds": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"_iterators": weakref.WeakSet()}

    def close(self) -> None:
        """End its passes, and wait until nothing is read or decoded for them. A new pass may follow."""
        self._cancel()
        while self._feeds and may_wait():
            self._feeds.pop().close()

    def _cancel(self) -> None:
        for batches in list(self._iterators):
            batches.close()
        if self._workers:
            self._workers.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # That comes from a generator's finaliser. See Note [Finalisers only signal].
        (self._cancel if kind is GeneratorExit else self.close)()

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

    def __iter__(self) -> "Batches":
        if self._pass is not None:
            self._go_to(self._epoch + 1)
        self._pass = object()
        self._iterators.add(batches := Batches(self))
        return batches

    def _begin(
        self, epoch: int, skipped: int, feeds: list[Feeds]
    ) -> tuple[Ahead | WorkersPass, Skips | None]:
        given, blocks = self.sampler if self.batch_sampler is None else self.batch_sampler, None
        dataset, seed, base = self.dataset, self._order.seed, ItemDataset.__len__(self.dataset)
        repeats = Repeats(base) if dataset._sample_spec.is_augmented else None

        def picks_of(rows: IntArray | Exception) -> Picked:
            if isinstance(rows, Exception):
                return rows
            return Picks(rows, seed, epoch, repeats.count(rows % base) if repeats else None, self._skips)

        picked: Iterator[Picked]
        earlier: Iterable[int] = ()
        if given is None:
            rows, block_of_row = self._order.of_rank(
                self._rank, epoch, self.dataset._sample_spec.source.edges
            )
            places = list(self._order.batches(len(rows)))
            if repeats and skipped:
                repeats.count(rows[: places[skipped - 1].stop] % base)
            earlier = (rows[place.start] for place in places[:skipped])
            places = places[skipped:]
            picked = (picks_of(rows[place]) for place in places)
            blocks = BlockOrder(rows, block_of_row, places) if len(block_of_row) else None
        else:
            sampled = _sampled(self.dataset, given, self.batch_sampler is None and self._order)
            picked = map(picks_of, sampled)
        skips = Skips(picked, earlier, dataset._engine.counters) if self._skips else None
        picked = islice(skips or picked, 0 if given is None else skipped, None)
        if self._workers:
            return self._workers.read(picked, hash((seed, epoch, self._rank, skipped)) % (1 << 63)), skips
        is_users = not isinstance(given, Sequence | np.ndarray | None)
        settings = Settings(
            self.batch_size, self._prefetch, self._collate_fn is None, self._pin, is_users, blocks
        )
        return Ahead(self.dataset, picked, settings, feeds), skips

    @property
    def _has_peers(self) -> bool:
        """Whether other ranks may count on its number of batches. A sampler may be sharding by itself."""
        return self._order.world_size > 1 or self.sampler is not None or self.batch_sampler is not None

    def _read_here(self, epoch: int, rows: IntArray, repeats: IntArray) -> Delivered:
        picks = Picks(rows, self._order.seed, epoch, repeats, skips=True)
        return self.dataset._deliver(picks, self.dataset._read_here, self._collate_fn is None)

    def _finished(self, batch: Any) -> Any:
        batch = self._collate_fn(batch) if self._collate_fn else batch
        return pinned(batch) if self._pin else batch


def _sampled(
    dataset: ItemDataset, sampler: Iterable[Any], order: Order | bool
) -> Iterator[IntArray | Exception]:
    """A sampler is read ahead, so its errors wait for their turn. With `order`, it gives single samples."""
    try:
        for indices in _in_batches(iter(sampler), order) if isinstance(order, Order) else sampler:
            yield _checked(dataset, indices)
    except Exception as error:
        yield error


def _checked(dataset: ItemDataset, indices: Iterable[int]) -> IntArray | Exception:
    try:
        rows = dataset._rows(indices)
    except FramefeedError as error:
        return error.with_traceback(None)
    return rows if len(rows) else BadValueError("batch_sampler gave an empty batch.")


def _in_batches(numbers: Iterator[int], order: Order) -> Iterator[list[int]]:
    while batch := list(islice(numbers, order.batch_size)):
        if len(batch) == order.batch_size or not order.drop_last:
            yield batch


class Batches:
    """One pass of a loader. Nothing is read until the first batch is asked for."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, loader: Loader) -> None:
        self._loader, self._pass = loader, loader._pass
        self._epoch, self._skipped = loader._epoch, loader._delivered
        self._reader: Ahead | WorkersPass | None = None
        self._skips: Skips | None = None
        self._feeds: list[Feeds] = []
        self._is_closed = False
        self._is_barren = not self._skipped
        """Whether the epoch has yet to give a sample."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._is_closed:
            raise StopIteration
        loader = self._loader
        if self._reader is None:
            self._reader, self._skips = loader._begin(self._epoch, self._skipped, self._feeds)
        reader, skips = self._reader, self._skips
        try:
            while delivered := reader.next_batch():
                if skips:
                    skips.tell(delivered.faults)
                if not delivered.is_empty:
                    self._is_barren = False
                    return delivered.batch if loader._workers else loader._finished(delivered.batch)
                if skips and loader._has_peers:
                    self._is_barren = False
                    number, read = self._skipped + reader.taken - 1, partial(loader._read_here, self._epoch)
                    return loader._finished(skips.stand_in(number, read).batch)
        except StopIteration as error:
            raise RuntimeError("Code that the loader calls raised StopIteration.") from error
        finally:
            if loader._pass is self._pass:
                loader._delivered = self._skipped + reader.taken
        for feed in self._feeds:
            feed.close()
        self.close()
        if loader._pass is self._pass:
            loader._go_to(loader._epoch + 1)
        if skips and self._is_barren:
            skips.refuse_if_any()
        raise StopIteration

    def close(self) -> None:
        """Cancel the pass. The loader's `close` also waits for its work.

        The finaliser of a generator that yields from this calls it. See Note [Finalisers only signal].
        """
        if self._is_finalizing():  # Any module may have been emptied, and helpers end with the process.
            return
        if self._reader:
            self._reader.cancel()
        self._loader._feeds[:] = [feed for feed in (*self._loader._feeds, *self._feeds) if not feed.is_done]
        self._reader, self._skips, self._feeds, self._is_closed = None, None, [], True

    __del__ = close
