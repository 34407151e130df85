"""The order of a user's sampler, whole or shared out among ranks."""

import copy
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadTypeError, BadValueError, FramefeedError
from framefeed.loading.ahead import Picked
from framefeed.loading.dealing import Deal, Leg
from framefeed.loading.items import ItemDataset
from framefeed.loading.picks import Picks, Repeats


class Sampler(NamedTuple):
    given: Iterable[Any]
    gives_batches: bool
    is_sharded: bool

    def own_deal(self, deal: Deal) -> Deal:
        """How what it gives is dealt."""
        world_size = deal.world_size if self.is_sharded else 1
        if self.gives_batches:
            return Deal(world_size, 1, bool(getattr(self.given, "drop_last", False)))
        return deal._replace(world_size=world_size)

    def batch_count(self, deal: Deal) -> int:
        if not isinstance(self.given, Sized):
            raise BadTypeError("The loader has no length, because its sampler has none.")
        return self.own_deal(deal).batch_count(len(self.given))

    def _with_epochs(self) -> list[Any]:
        inner = getattr(self.given, "sampler", None) if self.gives_batches else None
        return [each for each in (self.given, inner) if hasattr(each, "set_epoch")]

    def set_epoch(self, epoch: int) -> None:
        for each in self._with_epochs():
            each.set_epoch(epoch)

    def epoch(self, last_set: int | None) -> int | None:
        """Its own, where it shows that as torch's samplers do, or else the last that the loader set."""
        shown = [getattr(each, "epoch", None) for each in self._with_epochs()]
        return next((int(each) for each in shown if isinstance(each, Integral)), last_set if shown else None)


class Sampled:
    """A rank's picks from the start of a leg. A sampler is read ahead, so its errors wait for their turn."""

    def __init__(self, sampler: Sampler, dataset: ItemDataset, like: Picks) -> None:
        self._sampler, self._dataset, self._like = sampler, dataset, like
        self._repeats = Repeats(len(dataset._population)) if dataset._sample_spec.is_augmented else None
        self.checksum: int | None = None
        """Of the first round, once that has been read."""

    def picks(self, earlier: Sequence[Leg], deal: Deal, rank: int) -> Iterator[Picked]:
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

    def _picked(self, items: list[Any], deal: Deal, rank: int) -> Picked:
        """Repeats are counted over all ranks' samples, so that draws do not depend on the world size."""
        try:
            parts = list(map(self._dataset._rows, items if self._sampler.gives_batches else [items]))
        except FramefeedError as error:
            return error.with_traceback(None)
        if not all(map(len, parts)):
            return BadValueError("batch_sampler gave an empty batch.")
        numbers = np.concatenate(parts)
        self.checksum = zlib.crc32(numbers.data) if self.checksum is None else self.checksum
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
    stops: IntArray = np.cumsum(lengths)
    return [slice(stop - length, stop) for stop, length in zip(stops.tolist(), lengths)]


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
