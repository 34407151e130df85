"""The loader: epochs, ranks and resumable state over the passes that read its batches."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from framefeed.arguments import IntArray, of_kind, one_of, whole_number
from framefeed.errors import BadValueError, warn_of
from framefeed.executor import may_wait
from framefeed.loader.arrays import import_torch, pinned
from framefeed.loader.driver import Delivered, Loadable
from framefeed.loader.epoch_plan import EpochPlan, plan_epoch
from framefeed.loader.order import Order, running_weights
from framefeed.loader.prefetch import DEFAULT_PREFETCH, PrefetchIterator, Settings
from framefeed.loader.ranks import Agreement, rank_and_world_size
from framefeed.loader.reader import Reader
from framefeed.loader.samplers import Sampler
from framefeed.loader.sharding import ShardOptions
from framefeed.loader.state import Place, from_state, to_state
from framefeed.loader.workers import Workers, WorkersPass
from framefeed.samples.indices import BatchIndices


class _StandIn(SimpleNamespace):
    """In place of a sampler that was not given, and false like the None that it stands for.

    Lightning names each epoch through `sampler.set_epoch` and `batch_sampler.sampler.set_epoch` alone.
    """

    def __bool__(self) -> bool:
        return False


def _has_lightning() -> bool:
    return "lightning" in sys.modules or "pytorch_lightning" in sys.modules


def _given(sampler: Any) -> Any:
    return None if isinstance(sampler, _StandIn) else sampler


class Loader:
    """An iterable of batches; `to_dataloader` makes it. Each pass is one epoch, in a new order.

    Use it from one thread. The caller owns each batch, and its memory is reused only once it is dropped.
    An error belongs to its batch: the pass can go on after it.
    """

    def __init__(
        self,
        dataset: Loadable,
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
        weights: Iterable[float] | None = None,
        shard_sampler: bool = False,
    ) -> None:
        one_of("on_error", on_error, "raise", "skip")
        one_of("shard_sampler", shard_sampler, False, True)
        shuffle = shuffle or False
        sampler, batch_sampler = _given(sampler), _given(batch_sampler)
        one_of("shuffle", shuffle, False, True, "blocks")
        of_kind("sampler", sampler, Iterable, "an iterable of sample numbers")
        of_kind("batch_sampler", batch_sampler, Iterable, "an iterable of batches")
        of_kind("collate_fn", collate_fn, Callable, "callable")
        if batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last):
            raise BadValueError("batch_sampler excludes batch_size, shuffle, sampler and drop_last.")
        if sampler is not None and shuffle:
            raise BadValueError("sampler excludes shuffle.")
        if weights is not None and (sampler is not None or batch_sampler is not None):
            raise BadValueError("weights excludes sampler and batch_sampler.")
        if whole_number("num_workers", num_workers, 0) and shuffle == "blocks":
            raise BadValueError('shuffle="blocks" keeps its pool in one process. Leave num_workers at 0.')
        if shuffle != "blocks" and (block_size, pool_blocks) != (None, None):
            raise BadValueError('block_size and pool_blocks need shuffle="blocks".')
        rank_and_world_size(rank, world_size)
        self._ranks = rank, world_size
        """As given. What was not is looked up for each pass, since the group may be made after the loader."""
        if seed is None:
            seed = 0 if generator is None else generator.initial_seed()
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._given_sampler, self._given_batch_sampler = sampler, batch_sampler
        self._shards_sampler, self._drop_last = bool(shard_sampler), bool(drop_last)
        if self._sampler:
            self._sampler.check()
        driver = dataset.batch_driver()
        population, samples = driver.population, len(dataset)
        self._order = Order(
            population,
            samples,
            shuffle,
            whole_number("seed", seed, 0),
            whole_number("block_size", 64 if block_size is None else block_size, 1),
            whole_number("pool_blocks", 32 if pool_blocks is None else pool_blocks, 1),
            None if weights is None else running_weights(weights, population, samples, driver.name),
        )
        self._agreement = Agreement(driver.name, f"{samples}/{shuffle}/{self.batch_size}")
        self._collate_fn = collate_fn
        self._skips = on_error == "skip"
        self._prefetch = (
            None if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1)
        )
        self._pin = pin_memory and import_torch("pin_memory", "leave it off").cuda.is_available()
        self._workers = None
        if num_workers and not driver.engine.device:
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
        self._place = Place()
        self._epoch_told: int | None = None
        """To the sampler."""
        self._pass: object | None = None
        """The pass over the current epoch, once one has begun."""
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()
        self._feeds: list[Reader] = []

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

    @property
    def sampler(self) -> Any:
        if self._given_sampler is None and self._given_batch_sampler is not None and _has_lightning():
            return _StandIn(set_epoch=self._follow)
        return self._given_sampler

    @sampler.setter
    def sampler(self, sampler: Iterable[int] | None) -> None:
        self._given_sampler = _given(sampler)

    @property
    def batch_sampler(self) -> Any:
        if self._given_batch_sampler is None and _has_lightning():
            return _StandIn(sampler=_StandIn(set_epoch=self._follow))
        return self._given_batch_sampler

    @batch_sampler.setter
    def batch_sampler(self, batch_sampler: Iterable[Iterable[int]] | None) -> None:
        self._given_batch_sampler = _given(batch_sampler)

    @property
    def _sampler(self) -> Sampler | None:
        gives_batches = self._given_batch_sampler is not None
        given = self._given_batch_sampler if gives_batches else self._given_sampler
        return None if given is None else Sampler(given, gives_batches, self._shards_sampler)

    def _rank_and_deal(self) -> tuple[int, ShardOptions]:
        rank, world_size = rank_and_world_size(*self._ranks)
        return rank, ShardOptions(world_size, self.batch_size, self._drop_last)

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        sampler, deal = self._sampler, self._rank_and_deal()[1]
        return sampler.batch_count(deal) if sampler else deal.batch_count(self._order.samples)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, for the sampler too. A loaded state of it keeps its place."""
        self._go_to(epoch)
        if sampler := self._sampler:
            sampler.set_epoch(epoch)
            self._epoch_told = int(epoch)

    def _follow(self, epoch: int) -> None:
        """Lightning makes its first iterator before it names the epoch, so that moves along."""
        for batches in self._iterators:
            if batches._pass is self._pass and not batches._has_begun:
                batches._pass = self._pass = None
        self._go_to(epoch)

    def _go_to(self, epoch: int) -> None:
        if whole_number("epoch", epoch, 0) != self._place.epoch or self._pass is not None:
            self._place, self._pass = Place(int(epoch)), None

    def _marked(self, place: Place) -> Place:
        """With what the sampler's next pass depends on."""
        if not (sampler := self._sampler):
            return place
        return place._replace(mark=sampler.mark(self._epoch_told)._replace(checksum=place.mark.checksum))

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says which batches have been handed over. It is the same on every rank."""
        place = self._place
        if not place.legs:
            place = self._marked(place).dealt(self._rank_and_deal()[1])
        return to_state(place, self._order, self._sampler)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give exactly the samples that remained in the saved epoch.

        They come in the same batches too, unless the world size or the batch size has changed.
        """
        self._place = from_state(state, self._order, self._sampler, self._rank_and_deal()[1])
        self._pass = None
        if sampler := self._sampler:
            mark, is_between_epochs = self._place.mark, not any(leg.batches for leg in self._place.legs)
            # There, the sampler may have been given the coming epoch already, and the state has the last one.
            if is_between_epochs and (own := sampler.mark(self._epoch_told).epoch):
                mark = mark._replace(epoch=own)
            sampler.restore(mark)
            self._epoch_told = mark.epoch

    def __iter__(self) -> "Batches":
        if self._pass is not None:
            self._go_to(self._place.epoch + 1)
        self._pass = object()
        self._iterators.add(batches := Batches(self))
        return batches

    def _reader(
        self, course: EpochPlan, rank: int, done: int, feeds: list[Reader]
    ) -> PrefetchIterator | WorkersPass:
        if self._workers:
            seed = hash((course.like.seed, course.like.epoch, rank, done)) % (1 << 63)
            return self._workers.read(course.picked, seed)
        sampler = self._sampler
        is_users = sampler is not None and not isinstance(sampler.given, Sequence | np.ndarray)
        settings = Settings(
            self.batch_size, self._prefetch, self._collate_fn is None, self._pin, is_users, course.pool
        )
        return PrefetchIterator(self.dataset, course.picked, settings, feeds)

    def _read_here(self, like: BatchIndices, numbers: IntArray, repeats: IntArray) -> Delivered:
        picks = like._replace(rows=numbers, repeats=repeats)
        return self.dataset.batch_driver().read(picks, self._collate_fn is None)

    def _finished(self, batch: Any) -> Any:
        batch = self._collate_fn(batch) if self._collate_fn else batch
        return pinned(batch) if self._pin else batch


class Batches:
    """One pass of a loader. Nothing is read until the first batch is asked for."""

    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, loader: Loader) -> None:
        self._loader, self._place = loader, loader._place
        self._pass = loader._pass
        """None if it is to be whichever pass is due when it begins."""
        self._running: tuple[EpochPlan, PrefetchIterator | WorkersPass] | None = None
        self._feeds: list[Reader] = []
        self._has_begun = self._is_closed = False

    def __iter__(self) -> Self:
        return self

    def _begin(self) -> tuple[EpochPlan, PrefetchIterator | WorkersPass]:
        loader = self._loader
        if self._pass is None:
            self._place = loader._place
            self._pass = loader._pass = object()
        rank, deal = loader._rank_and_deal()
        self._place = place = loader._marked(self._place).dealt(deal)
        self._has_begun, self._done = True, place.legs[-1].batches
        self._is_barren = place.legs == ((deal, 0),)
        """Whether the epoch has yet to give a sample."""
        sampler = loader._sampler
        self._has_peers = deal.world_size > 1 or sampler is not None
        """Whether other ranks may count on its number of batches. A sampler may be sharding by itself."""
        self._is_shared = deal.world_size > 1 and (sampler is None or sampler.is_sharded)
        course = plan_epoch(loader.dataset, loader._order, sampler, place, rank, loader._skips)
        return course, loader._reader(course, rank, self._done, self._feeds)

    def __next__(self) -> Any:
        if self._is_closed:
            raise StopIteration
        course, reader = self._running = self._running or self._begin()
        loader, skips = self._loader, course.skips
        # Before the batch, so that a warning that is raised as an error loses none.
        self._compare(course, reader.taken, reader.taken.bit_count() <= 1)
        try:
            while delivered := reader.next_batch():
                if skips:
                    skips.tell([delivered.faults[place] for place in sorted(delivered.faults)])
                if not delivered.is_empty:
                    self._is_barren = False
                    return delivered.batch if loader._workers else loader._finished(delivered.batch)
                if skips and self._has_peers:
                    self._is_barren = False
                    number, read = self._done + reader.taken - 1, partial(loader._read_here, course.like)
                    return loader._finished(skips.stand_in(number, read).batch)
        except StopIteration as error:
            raise RuntimeError("Code that the loader calls raised StopIteration.") from error
        finally:
            self._compare(course, reader.taken, False)
            self._note_sampled(course)
            if loader._pass is self._pass:
                loader._place = self._place.after(self._done + reader.taken)
        self._compare(course, reader.taken + 1, True)
        for feed in self._feeds:
            feed.close()
        self.close()
        if loader._pass is self._pass:
            loader._go_to(loader._place.epoch + 1)
        if skips and self._is_barren:
            skips.refuse_if_any()
        raise StopIteration

    def _note_sampled(self, course: EpochPlan) -> None:
        mark = self._place.mark
        if course.sampled and course.sampled.checksum not in (None, mark.checksum):
            self._place = self._place._replace(mark=mark._replace(checksum=course.sampled.checksum))
            if mark.checksum is not None:
                warn_of(
                    f"{self._loader.dataset.batch_driver().name}: the sampler gives another order than when "
                    "the state was saved, so this epoch repeats some samples and loses others. "
                    "Seed it as it was then.",
                    stacklevel=3,
                )

    def _compare(self, course: EpochPlan, taken: int, with_others: bool) -> None:
        if not self._is_shared:
            return
        agreement, order = self._loader._agreement, self._loader._order
        agreement.note(self._place.epoch, self._done + taken)
        if with_others:
            seed = order.seed if order.is_random else None
            checksum = course.sampled.checksum if course.sampled else (seed, order.checksum)
            agreement.compare(self._place.epoch, None if checksum is None else str(checksum))

    def close(self) -> None:
        """Cancel the pass. The loader's `close` also waits for its work.

        The finaliser of a generator that yields from this calls it. See Note [Finalisers only signal].
        """
        if self._is_finalizing():  # Any module may have been emptied, and helpers end with the process.
            return
        if self._running:
            self._running[1].cancel()
        self._loader._feeds[:] = [feed for feed in (*self._loader._feeds, *self._feeds) if not feed.is_done]
        self._running, self._feeds, self._is_closed = None, [], True

    __del__ = close
