"""The order of a user's sampler, whole or shared out among ranks."""

import copy
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice, pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import checked_indices
from framefeed.errors import BadTypeError, BadValueError, FramefeedError
from framefeed.loader.driver import Loadable
from framefeed.loader.prefetch import Picked
from framefeed.loader.sharding import EpochSegment, ShardOptions
from framefeed.samples.indices import BatchIndices, Repeats
from framefeed.samples.spans import edges_of


class Mark(NamedTuple):
    """What a sampler's order in a pass depends on, as far as that can be seen."""

    epoch: int | None = None
    random: str | None = None
    """Its generator's state, in hexadecimal."""
    checksum: int | None = None
    """Of a shared sampler's first round, once that has been read."""


class Sampler(NamedTuple):
    given: Iterable[Any]
    gives_batches: bool
    is_sharded: bool

    def own_deal(self, deal: ShardOptions) -> ShardOptions:
        """How what it gives is dealt."""
        world_size = deal.world_size if self.is_sharded else 1
        if self.gives_batches:
            return ShardOptions(world_size, 1, bool(getattr(self.given, "drop_last", False)))
        return deal._replace(world_size=world_size)

    def batch_count(self, deal: ShardOptions) -> int:
        if not isinstance(self.given, Sized):
            raise BadTypeError("The loader has no length, because its sampler has none.")
        return self.own_deal(deal).batch_count(len(self.given))

    @property
    def _inner(self) -> Any:
        """The one that gives single samples."""
        return getattr(self.given, "sampler", None) if self.gives_batches else self.given

    def _with_epochs(self) -> list[Any]:
        return [
            each for each in (self.given, self._inner)[: 1 + self.gives_batches] if hasattr(each, "set_epoch")
        ]

    def _generator(self) -> Any:
        """The torch generator that a shared sampler was given, if any."""
        generator = getattr(self._inner, "generator", None) if self.is_sharded else None
        return (
            generator if isinstance(generator, getattr(sys.modules.get("torch"), "Generator", ())) else None
        )

    def mark(self, last_epoch_set: int | None) -> Mark:
        """Its epoch is its own, where it shows that as torch's samplers do."""
        shown = [getattr(each, "epoch", None) for each in self._with_epochs()]
        epoch = next(
            (int(each) for each in shown if isinstance(each, Integral)), last_epoch_set if shown else None
        )
        generator = self._generator()
        return Mark(epoch, None if generator is None else bytes(generator.get_state().tolist()).hex())

    def restore(self, mark: Mark) -> None:
        if mark.random is not None and (generator := self._generator()) is not None:
            generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(mark.random))))
        if mark.epoch is not None:
            self.set_epoch(mark.epoch)

    def check(self) -> None:
        if self.is_sharded and getattr(self._inner, "num_replicas", 1) > 1:
            raise BadValueError(
                "This sampler shards by itself, and shard_sampler=True would leave samples out. Drop it."
            )

    def set_epoch(self, epoch: int) -> None:
        for each in self._with_epochs():
            each.set_epoch(epoch)


class Sampled:
    """A rank's picks from the start of a leg. A sampler is read ahead, so its errors wait for their turn."""

    def __init__(self, sampler: Sampler, dataset: Loadable, like: BatchIndices) -> None:
        self._sampler, self._dataset, self._like = sampler, dataset, like
        driver = dataset.batch_driver()
        self._name = driver.name
        self._repeats = Repeats(len(driver.population)) if driver.samples.is_augmented else None
        self.checksum: int | None = None
        """Of the first round, once that has been read."""

    def picks(self, earlier: Sequence[EpochSegment], deal: ShardOptions, rank: int) -> Iterator[Picked]:
        sampler, like = self._sampler, self._like
        try:
            items = iter(
                _seeded(sampler.given, like.seed, like.epoch) if sampler.is_sharded else sampler.given
            )
            for leg in earlier:
                rounds = sampler.own_deal(leg.deal).rounds(items)
                for each in islice(rounds, leg.batches):
                    self._picked(each, leg.deal._replace(world_size=1), 0)
                items = chain.from_iterable(rounds)
            deal = sampler.own_deal(deal)
            for each in deal.rounds(items):
                if len(each) == deal.round_size or not deal.drop_last:
                    yield self._picked(each, deal, rank if sampler.is_sharded else 0)
        except Exception as error:
            yield error

    def _picked(self, items: list[Any], deal: ShardOptions, rank: int) -> Picked:
        """Repeats are counted over all ranks' samples, so that draws do not depend on the world size."""
        try:
            batches = items if self._sampler.gives_batches else [items]
            parts = [checked_indices(each, len(self._dataset), self._name, "sample") for each in batches]
        except FramefeedError as error:
            return error.with_traceback(None)
        if not all(map(len, parts)):
            return BadValueError("batch_sampler gave an empty batch.")
        numbers = np.concatenate(parts)
        if self.checksum is None and self._sampler.is_sharded:
            self.checksum = zlib.crc32(numbers.data)
        repeats = self._repeats.count(numbers) if self._repeats else np.zeros_like(numbers)
        if self._sampler.gives_batches:
            places = _for_each_rank([len(each) for each in parts], deal.world_size)
        else:
            places = [slice(n, None, deal.world_size) for n in range(min(len(numbers), deal.world_size))]
        again, mine = divmod(rank, len(places))
        picks = self._like._replace(rows=numbers, repeats=repeats + again * len(numbers))
        return picks.part(places[mine])


def _for_each_rank(lengths: list[int], world_size: int) -> list[slice]:
    """Where batches of these lengths lie. If they are too few, the longest are halved."""
    while len(lengths) < world_size and (longest := max(lengths)) > 1:
        at = lengths.index(longest)
        lengths[at : at + 1] = [longest - longest // 2, longest // 2]
    return [slice(begin, end) for begin, end in pairwise(edges_of(lengths).tolist())]


def _seeded(sampler: Any, seed: int, epoch: int) -> Any:
    """torch's random samplers draw from the global generator, which differs between ranks and runs."""
    if not (data := sys.modules.get("torch.utils.data")):
        return sampler
    if isinstance(sampler, data.BatchSampler):
        sampler = copy.copy(sampler)
        sampler.sampler = _seeded(sampler.sampler, seed, epoch)
    kinds = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
    if isinstance(sampler, kinds) and sampler.generator is None:
        sampler = copy.copy(sampler)
        sampler.generator = sys.modules["torch"].Generator().manual_seed(hash((seed, epoch)) % (1 << 63))
    return sampler
