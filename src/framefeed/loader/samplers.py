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
from framefeed.loader.order import EpochSegment, ShardOptions
from framefeed.samples.indices import BatchIndices, IndicesOrError, Repeats
from framefeed.samples.spans import edges_of


class SamplerState(NamedTuple):
    """What a sampler's order in a pass depends on, as far as that can be seen."""

    epoch: int | None = None
    random: str | None = None
    """The state of the sampler's generator, in hexadecimal."""
    checksum: int | None = None
    """A checksum of a sharded sampler's first round, once that has been read."""


class Sampler(NamedTuple):
    """A user's `sampler` or `batch_sampler`."""

    given: Iterable[Any]
    gives_batches: bool
    is_sharded: bool

    def own_sharding(self, sharding: ShardOptions) -> ShardOptions:
        """How the sampler's items are divided among ranks."""
        world_size = sharding.world_size if self.is_sharded else 1
        if self.gives_batches:
            return ShardOptions(world_size, 1, bool(getattr(self.given, "drop_last", False)))
        return sharding._replace(world_size=world_size)

    def batch_count(self, sharding: ShardOptions) -> int:
        if not isinstance(self.given, Sized):
            raise BadTypeError("The loader has no length, because its sampler has none.")
        return self.own_sharding(sharding).batch_count(len(self.given))

    @property
    def _inner(self) -> Any:
        """The sampler that gives single samples."""
        return getattr(self.given, "sampler", None) if self.gives_batches else self.given

    def _with_epochs(self) -> list[Any]:
        return [
            each for each in (self.given, self._inner)[: 1 + self.gives_batches] if hasattr(each, "set_epoch")
        ]

    def _generator(self) -> Any:
        """The torch generator that a sharded sampler was given, if any."""
        generator = getattr(self._inner, "generator", None) if self.is_sharded else None
        return (
            generator if isinstance(generator, getattr(sys.modules.get("torch"), "Generator", ())) else None
        )

    def state(self, last_epoch_set: int | None) -> SamplerState:
        """The sampler's state now. Its `epoch` attribute, which torch's samplers have, takes precedence."""
        shown = [getattr(each, "epoch", None) for each in self._with_epochs()]
        epoch = next(
            (int(each) for each in shown if isinstance(each, Integral)), last_epoch_set if shown else None
        )
        generator = self._generator()
        return SamplerState(epoch, None if generator is None else bytes(generator.get_state().tolist()).hex())

    def restore(self, state: SamplerState) -> None:
        if state.random is not None and (generator := self._generator()) is not None:
            generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(state.random))))
        if state.epoch is not None:
            self.set_epoch(state.epoch)

    def check(self) -> None:
        if self.is_sharded and getattr(self._inner, "num_replicas", 1) > 1:
            raise BadValueError(
                "This sampler shards by itself, and shard_sampler=True would leave samples out. Drop it."
            )

    def set_epoch(self, epoch: int) -> None:
        for each in self._with_epochs():
            each.set_epoch(epoch)


class SamplerReader:
    """Reads a rank's batches from a sampler, ahead of time. An error is yielded in its batch's place."""

    def __init__(self, sampler: Sampler, dataset: Loadable, template: BatchIndices) -> None:
        self._sampler, self._dataset, self._template = sampler, dataset, template
        driver = dataset.batch_driver()
        self._name = driver.name
        self._repeats = Repeats(len(driver.population)) if driver.samples.has_draws else None
        self.checksum: int | None = None
        """A checksum of the first round, once that has been read."""

    def batches(
        self, earlier: Sequence[EpochSegment], sharding: ShardOptions, rank: int
    ) -> Iterator[IndicesOrError]:
        sampler, template = self._sampler, self._template
        try:
            items = iter(
                _seeded(sampler.given, template.seed, template.epoch) if sampler.is_sharded else sampler.given
            )
            for segment in earlier:
                rounds = sampler.own_sharding(segment.sharding).rounds(items)
                for each in islice(rounds, segment.batches):
                    self._rank_indices(each, segment.sharding._replace(world_size=1), 0)
                items = chain.from_iterable(rounds)
            sharding = sampler.own_sharding(sharding)
            for each in sharding.rounds(items):
                if len(each) == sharding.round_size or not sharding.drop_last:
                    yield self._rank_indices(each, sharding, rank if sampler.is_sharded else 0)
        except Exception as error:
            yield error

    def _rank_indices(self, items: list[Any], sharding: ShardOptions, rank: int) -> IndicesOrError:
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
            places = _for_each_rank([len(each) for each in parts], sharding.world_size)
        else:
            places = [
                slice(n, None, sharding.world_size) for n in range(min(len(numbers), sharding.world_size))
            ]
        again, mine = divmod(rank, len(places))
        indices = self._template._replace(rows=numbers, repeats=repeats + again * len(numbers))
        return indices.part(places[mine])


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
