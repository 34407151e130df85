"""The loader: epochs, ranks and resumable state over the passes that read its batches."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from framefeed.arguments import of_kind, one_of, seconds, whole_number
from framefeed.errors import BadValueError, warn_of
from framefeed.executor import may_wait
from framefeed.loader import trainers
from framefeed.loader.arrays import import_torch
from framefeed.loader.driver import Loadable
from framefeed.loader.epoch import Batches, PassOptions
from framefeed.loader.look_ahead import LookAhead
from framefeed.loader.order import Order, ShardOptions, running_weights
from framefeed.loader.prefetch import DEFAULT_PREFETCH
from framefeed.loader.ranks import RankCheck, rank_and_world_size
from framefeed.loader.reader import Reader
from framefeed.loader.samplers import Sampler, SamplerState
from framefeed.loader.state import EpochPosition, Progress, from_state, to_state
from framefeed.loader.workers import Workers

# The arguments that a loader does not keep for being made again with another order.
_NOT_KEPT = ("self", "weights", "block_size", "pool_blocks", "generator")


def _has_lightning() -> bool:
    return "lightning" in sys.modules or "pytorch_lightning" in sys.modules


def _given(sampler: Any) -> Any:
    return None if isinstance(sampler, trainers.SamplerStandIn) else sampler


class Loader:
    """An iterable of batches, which `Dataset.to_dataloader` makes. Each pass is one epoch, in a new order.

    Use it from one thread. It pickles if its dataset and its functions do. The caller owns each batch, whose
    memory is reused only once it is dropped. An error belongs to its batch, so the pass can go on after it.

    It starts at the epoch of `dataset.set_epoch`. If there is none and it shuffles with no `seed`, it goes on
    from the last such pass that was finished on the dataset. accelerate, Hugging Face's Trainer and Lightning
    take it in place of torch's DataLoader.

    Args:
        dataset: The dataset to read.
        batch_size: The samples in a batch, on each rank.
        shuffle: False, True, or "blocks", which decodes less and mixes less.
        seed: Decides the order and the augmentation, together with the epoch. Give every rank the same one.
            The default is `generator`'s initial seed, or else 0.
        sampler: An iterable of sample numbers, in place of the loader's own order.
        batch_sampler: An iterable of batches of sample numbers. It excludes `batch_size`, `shuffle`,
            `sampler` and `drop_last`.
        drop_last: Whether to leave out a last batch that is not full.
        num_workers: The number of torch worker processes, which pay only for slow `image_transforms`. At 0,
            framefeed decodes on every core by itself.
        collate_fn: Makes a batch from a list of items. By default, arrays are stacked.
        pin_memory: Whether to put tensors in pinned memory, where there is a CUDA device.
        prefetch_factor: How many batches are decoded ahead, or how many by each worker if there are workers.
        persistent_workers: Whether workers stay alive between passes.
        multiprocessing_context: How workers are started, as in torch's DataLoader.
        worker_init_fn: Called in each worker with its number.
        timeout: The most seconds to wait for a batch, or 0 for no limit. Past it, `next` raises a
            `RuntimeError`, and the batch is still to come.
        generator: A torch generator, whose initial seed is the default `seed`.
        in_order: Accepted as in torch's DataLoader. Batches always come in order.
        pin_memory_device: Accepted as in torch's DataLoader, and ignored.
        block_size: For `shuffle="blocks"`, the consecutive samples in a block. The default is 64.
        pool_blocks: For `shuffle="blocks"`, how many blocks are mixed at a time. The default is 32.
        rank: This process's rank. By default it comes from the process group, or from torchrun's variables.
        world_size: The number of ranks that share each epoch. It is found as `rank` is.
        on_error: "raise", or "skip" to leave damaged samples out of their batches with a warning.
        weights: A number from 0 for each sample. An epoch has each sample in proportion to it.
        shard_sampler: Whether to divide the sampler's samples among the ranks. Leave it off for a sampler
            that shards by itself.
        look_ahead: Memory for decoded frames that later batches need, which changes only the speed. It is a
            number of bytes, a size such as "4GiB", 0 for none, or "auto": up to 1 GiB for all of a rank's
            loaders, or what `shuffle="blocks"` needs, and less where memory is short.

    Raises:
        BadValueError: An argument is out of range, or two arguments exclude each other.
        BadTypeError: An argument has the wrong type.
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
        look_ahead: int | str | None = "auto",
    ) -> None:
        self._arguments = {name: each for name, each in locals().items() if name not in _NOT_KEPT}
        self._has_seed = seed is not None or generator is not None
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
        whole_number("num_workers", num_workers, 0)
        if shuffle != "blocks" and (block_size, pool_blocks) != (None, None):
            raise BadValueError('block_size and pool_blocks need shuffle="blocks".')
        rank_and_world_size(rank, world_size)
        self._ranks = rank, world_size
        """The values given. Missing ones are looked up for each pass, since the group may be made later."""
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
        self._rank_check = RankCheck(driver.name, f"{shuffle}/{self.batch_size}", samples, population)
        self._prepared: trainers.Prepared | None = None
        self._shards_itself = self._shards_sampler or (rank, world_size) != (None, None)
        """Whether the program is known not to wait for accelerate to shard it."""
        self._told_length: int | None = None
        """What `len` last gave while that was not known."""
        self._collate_fn = collate_fn
        self._skips_damage = on_error == "skip"
        self._prefetch = (
            None if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1)
        )
        self._pin = pin_memory and import_torch("pin_memory", "leave it off").cuda.is_available()
        self._timeout_s = seconds("timeout", timeout or 0)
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
        blocks = (self._order.pool_blocks, self._order.block_size) if shuffle == "blocks" else None
        self._look_ahead = LookAhead(look_ahead, blocks)
        self._progress = Progress()
        self._sampler_epoch: int | None = None
        """The epoch that the sampler was last given."""
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()
        self._readers: list[Reader] = []
        """The readers of its passes that may still have work running."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_iterators": None, "_readers": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"_iterators": weakref.WeakSet()}

    def close(self) -> None:
        """End its passes, and wait until nothing is read or decoded for them. A new pass may follow."""
        self._cancel()
        while self._readers and may_wait():
            self._readers.pop().close()

    def _cancel(self) -> None:
        for batches in list(self._iterators):
            batches.close()
        self._look_ahead.clear()
        if self._workers:
            self._workers.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # GeneratorExit comes from a generator's finaliser. See Note [Finalisers only signal].
        (self._cancel if kind is GeneratorExit else self.close)()

    # From here to `batch_sampler`, see Note [Trainers are told apart by the call stack].

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return trainers.class_for_caller(type(self))

    def __getattr__(self, name: str) -> Any:
        """The attributes of torch's DataLoader, and of their own, that only trainers read."""
        asker = trainers.asking_module()
        if (name, asker) == ("_is_accelerate_prepared", "accelerate.accelerator"):
            arguments = trainers.asking_frame().f_locals
            self._prepare(arguments["self"], arguments.get("device_placement"))
            return True
        if (name, asker) == ("use_stateful_dataloader", "accelerate.checkpointing"):
            return True
        if asker == "accelerate.data_loader" and name in trainers.TICKETED_OPTIONS:
            return trainers.TICKETED_OPTIONS[name]
        if asker.endswith(".utilities.data") and name.startswith(("__pl_saved_", "__dataset")):
            # For `overfit_batches`, Lightning makes the loader again from these, with a sequential sampler.
            batch_size = getattr(self._given_batch_sampler, "batch_size", self.batch_size)
            order = {"batch_size": batch_size, "seed": self._order.seed, "shard_sampler": True}
            saved = {"__pl_saved_kwargs": self._arguments | order, "__dataset": self.dataset}
            return saved.get(name, ())
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def _prepare(self, accelerator: Any, places_on_device: bool | None) -> None:
        """Become what `accelerator.prepare` makes of torch's DataLoader."""
        self._prepared = prepared = trainers.Prepared.by(accelerator, places_on_device)
        prepared.round_size(self.batch_size)
        self._shard_sampler_as_trainers_do()
        told, self._told_length = self._told_length, None
        if prepared.world_size > 1 and not prepared.splits_batches and told == len(self) > 1:
            warn_of(
                f"len(loader) gave the {told} batches of one rank before accelerator.prepare. A schedule of "
                f"that length that is prepared too runs {prepared.world_size} times too fast. Ask for the "
                "length after making the Accelerator and before preparing the optimizer."
            )

    def _shard_sampler_as_trainers_do(self) -> None:
        if (sampler := self._sampler) and not sampler.shards_itself:
            self._shards_sampler = True

    def _begin_at(self, batch: int) -> Iterator[Any]:
        """A pass from this batch of the epoch that is due, for `skip_first_batches`."""
        progress, sharding = self._progress, self._rank_and_sharding()[1]
        if progress.current_pass is not None:
            progress.go_to(progress.position.epoch + 1)
        position = progress.position
        if position.segments and not any(each.batches for each in position.segments) and batch >= len(self):
            # The state was saved after an epoch's last batch, and has the next epoch already.
            return iter(())
        # A state that was loaded at another size knows better what is left than a count of batches does.
        if all(each.sharding == sharding or not each.batches for each in position.segments):
            progress.position = position._replace(segments=()).sharded_by(sharding).after(batch)
        return iter(self)

    @property
    def dataset(self) -> Any:
        """The dataset that it reads."""
        dataset, is_skipping = vars(self)["dataset"], trainers.asking_module() == "accelerate.data_loader"
        return trainers.TicketedDataset(dataset) if is_skipping else dataset

    @dataset.setter
    def dataset(self, dataset: Loadable) -> None:
        vars(self)["dataset"] = dataset  # Fabric's wrapper copies it from there.

    @property
    def sampler(self) -> Any:
        """The `sampler` that was given, if any. It may be replaced between passes."""
        if trainers.asking_module() in trainers.FABRIC:  # It is about to shard the loader.
            self._shard_sampler_as_trainers_do()
            self._settle_sharding()
            return trainers.sharded_sampler()
        if self._given_sampler is None and self._given_batch_sampler is not None and _has_lightning():
            return trainers.SamplerStandIn(set_epoch=self._follow)
        return self._given_sampler

    @sampler.setter
    def sampler(self, sampler: Iterable[int] | None) -> None:
        self._given_sampler = _given(sampler)

    @property
    def batch_sampler(self) -> Any:
        """The `batch_sampler` that was given, if any. It may be replaced between passes."""
        if trainers.asking_module() == "accelerate.data_loader":
            self._settle_sharding()
            return trainers.Tickets(self, self._begin_at)
        is_rebuilding = trainers.asking_frame().f_code.co_name == "_dataloader_init_kwargs_resolve_sampler"
        if self._given_batch_sampler is None and _has_lightning() and not is_rebuilding:
            return trainers.SamplerStandIn(sampler=trainers.SamplerStandIn(set_epoch=self._follow))
        return self._given_batch_sampler

    @batch_sampler.setter
    def batch_sampler(self, batch_sampler: Iterable[Iterable[int]] | None) -> None:
        self._given_batch_sampler = _given(batch_sampler)

    @property
    def _sampler(self) -> Sampler | None:
        gives_batches = self._given_batch_sampler is not None
        given = self._given_batch_sampler if gives_batches else self._given_sampler
        return None if given is None else Sampler(given, gives_batches, self._shards_sampler)

    def _rank_and_sharding(self) -> tuple[int, ShardOptions]:
        if split := self._split():
            return 0, ShardOptions(1, split.round_size, self._drop_last)
        rank, world_size = self._rank_and_world_size()
        sharers = world_size if self._prepared and self._prepared.splits_batches else 1
        return rank, ShardOptions(world_size, self.batch_size // sharers, self._drop_last)

    def _rank_and_world_size(self) -> tuple[int, int]:
        if self._prepared and self._ranks == (None, None):
            return self._prepared.rank, self._prepared.world_size
        return rank_and_world_size(*self._ranks)

    def _split(self) -> trainers.RoundSplit | None:
        """Blocks stay whole on one rank, as do the batches of a batch sampler, so those are not split."""
        prepared, sampler = self._prepared, self._sampler
        if not prepared or prepared.world_size == 1 or self._ranks != (None, None):
            return None
        if self._order.shuffle == "blocks" or (sampler and (sampler.gives_batches or not sampler.is_sharded)):
            return None
        size, is_even = prepared.round_size(self.batch_size), prepared.evens_batches
        return trainers.RoundSplit(prepared.rank, prepared.world_size, size, self._is_shuffled, is_even)

    @property
    def _is_shuffled(self) -> bool:
        sampler = self._sampler
        return sampler.is_random if sampler else bool(self._order.shuffle) or self._order.weights is not None

    def _batch_count(self, sharding: ShardOptions) -> int:
        sampler = self._sampler
        return sampler.batch_count(sharding) if sampler else sharding.batch_count(self._order.samples)

    def __len__(self) -> int:
        """The number of batches that each rank gets in a whole epoch.

        Between the making of an `Accelerator` and its `prepare`, it counts those of all ranks, as torch's
        DataLoader does. accelerate's schedules rest on that.
        """
        if not (self._prepared or self._sampler) and (accelerator := trainers.evaluating_accelerator()):
            self._prepared = trainers.Prepared.by(accelerator, False)
        sharding = self._rank_and_sharding()[1]
        if self._prepared or self._shards_itself:
            return self._batch_count(sharding)
        is_whole = trainers.awaits_accelerate()
        self._told_length = self._batch_count(sharding._replace(world_size=1) if is_whole else sharding)
        return self._told_length

    def _settle_sharding(self) -> None:
        """The program uses the loader as it is."""
        told, self._told_length, self._shards_itself = self._told_length, None, True
        if told and trainers.has_accelerator() and told != (own := len(self)):
            warn_of(
                f"len(loader) gave the {told} batches of all ranks, as accelerate expects before "
                f"accelerator.prepare(loader), but this rank gets {own}. Prepare the loader, or ask for its "
                "length after loader.set_epoch(0).",
                stacklevel=3,
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, and call the sampler's `set_epoch` if it has one.

        If a state of this epoch has just been loaded, the pass still resumes where the state was saved.

        Args:
            epoch: A whole number from 0.
        """
        self._progress.go_to(epoch)
        self._progress.finished_passes = {}  # The program counts the epochs.
        self._settle_sharding()
        if sampler := self._sampler:
            sampler.set_epoch(epoch)
            self._sampler_epoch = int(epoch)

    def _follow(self, epoch: int) -> None:
        """Lightning makes its first iterator before it sets the epoch, so that iterator must follow."""
        if trainers.is_called_from(*trainers.FABRIC_LOOP, within=2):
            return  # Fabric only counts passes, from 0 again after resuming. The loader's count is better.
        self._progress.finished_passes = {}
        for batches in self._iterators:
            batches.follow_loader()
        self._progress.go_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Say which batches have been handed over, for `load_state_dict`.

        Returns:
            Plain data that JSON can hold. It is the same on every rank.
        """
        position = self._progress.position
        if self._prepared and any(each.last_round()[0] for each in self._iterators):
            position = EpochPosition(position.epoch + 1)  # accelerate's programs resume with the next epoch.
        if not position.segments:
            position = self._pass_options().start_from(position)
        return to_state(position, self._order, self._sampler)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give exactly the samples that remained in the saved epoch.

        They come in the same batches too, unless the world size or the batch size has changed.

        Args:
            state: What `state_dict` returned, on any rank.

        Raises:
            BadValueError: The state is damaged, or was saved with another dataset, seed or kind of order.
        """
        position = from_state(state, self._order, self._sampler, self._rank_and_sharding()[1])
        self._progress.position, self._progress.current_pass = position, None
        self._progress.finished_passes = {}
        if sampler := self._sampler:
            saved = position.sampler_state
            is_between_epochs = not any(segment.batches for segment in position.segments)
            # Between epochs, the sampler may have the coming epoch already, while the state has the last one.
            if is_between_epochs and (own := sampler.state(self._sampler_epoch).epoch):
                saved = saved._replace(epoch=own)
            sampler.restore(saved)
            self._sampler_epoch = saved.epoch

    def __iter__(self) -> Batches | trainers.AcceleratedPass:
        """Make the next pass. Nothing is read until its first batch is asked for."""
        self._settle_sharding()
        batches = Batches(self._progress, self._pass_options, self._readers)
        self._iterators.add(batches)
        sampler, epoch = self._sampler, self._progress.position.epoch
        if self._prepared and sampler and (sampler.state(self._sampler_epoch).epoch or 0) < epoch:
            sampler.set_epoch(epoch)  # accelerate does so for torch's DataLoader.
            self._sampler_epoch = epoch
        return trainers.AcceleratedPass(batches, self._prepared) if self._prepared else batches

    def _pass_options(self) -> PassOptions:
        """What a pass that began now would read, and how."""
        rank, sharding = self._rank_and_sharding()
        sampler = self._sampler
        return PassOptions(
            dataset=vars(self)["dataset"],
            order=self._order,
            sampler=sampler,
            sampler_state=sampler.state(self._sampler_epoch) if sampler else SamplerState(),
            rank=rank,
            sharding=sharding,
            split=self._split(),
            ranks=self._rank_and_world_size(),
            rank_check=self._rank_check,
            skips_damage=self._skips_damage,
            collate_fn=self._collate_fn,
            pin=self._pin,
            prefetch=self._prefetch,
            timeout_s=self._timeout_s,
            workers=self._workers,
            look_ahead=self._look_ahead,
        )


def start_from_dataset(
    loader: Loader, epoch: int | None, finished_passes: dict[tuple[int, int], int]
) -> None:
    """Choose a new loader's first epoch, so that one that is made anew in each epoch does not replay one."""
    if epoch is None and loader._is_shuffled and not loader._has_seed:
        loader._progress.finished_passes = finished_passes
        epoch = finished_passes.get(rank_and_world_size(*loader._ranks))
    loader._progress.go_to(epoch or 0)


def seed_workers_from(loader: Loader, generator: Any) -> None:
    """Have a torch generator decide the random numbers of the loader's workers, as in torch's own loader."""
    if loader._workers:
        loader._workers.seeds_from = generator
