"""The order of a user's sampler, whole or shared out among ranks."""

import copy
import pickle
import random
import sys
import zlib
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import cached_property
from itertools import islice, pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray, checked_indices
from framefeed.errors import BadTypeError, BadValueError, FramefeedError, UnavailableError
from framefeed.loader.driver import Loadable
from framefeed.loader.order import EpochSegment, ShardOptions
from framefeed.samples.indices import BatchIndices, IndicesOrError, Repeats
from framefeed.samples.spans import edges_of

# For look-ahead, so many rounds are read before the first batch, and so many with each later one.
_FIRST_ROUNDS, _ROUNDS_A_BATCH = 64, 16
_MAX_ROUNDS_AHEAD = 1 << 14
# These draw at most once from torch's global generator, before their first sample.
_TORCH_SAMPLERS = (
    "SequentialSampler",
    "RandomSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "DistributedSampler",
)


class ForeseeableSampler:
    """The base of a sampler of ours that shares no random number with the trainer after its first batch."""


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

    @property
    def generator(self) -> Any:
        """The torch generator that the sampler was given, if any."""
        generator = getattr(self._inner, "generator", None)
        return (
            generator if isinstance(generator, getattr(sys.modules.get("torch"), "Generator", ())) else None
        )

    def _saved_generator(self) -> Any:
        return self.generator if self.is_sharded else None

    @property
    def is_foreseeable(self) -> bool:
        """Whether reading it further ahead moves no random number that the program may use."""
        data, inner = sys.modules.get("torch.utils.data"), self.given
        if data and type(inner) is data.BatchSampler:
            inner = self._inner
        if self.is_sharded or isinstance(inner, Sequence | np.ndarray | ForeseeableSampler):
            return True
        if inner is self._inner and self.generator is not None:
            return self.generator is not sys.modules["torch"].default_generator
        return bool(data) and type(inner) in [getattr(data, name) for name in _TORCH_SAMPLERS]

    def state(self, last_epoch_set: int | None) -> SamplerState:
        """The sampler's state now. Its `epoch` attribute, which torch's samplers have, takes precedence."""
        shown = [getattr(each, "epoch", None) for each in self._with_epochs()]
        epoch = next(
            (int(each) for each in shown if isinstance(each, Integral)), last_epoch_set if shown else None
        )
        generator = self._saved_generator()
        return SamplerState(epoch, None if generator is None else bytes(generator.get_state().tolist()).hex())

    def restore(self, state: SamplerState) -> None:
        if state.random is not None and (generator := self._saved_generator()) is not None:
            generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(state.random))))
        if state.epoch is not None:
            self.set_epoch(state.epoch)

    @property
    def shards_itself(self) -> bool:
        return any(getattr(each, "num_replicas", 1) > 1 for each in (self.given, self._inner))

    @property
    def is_random(self) -> bool:
        """Whether it is known to shuffle, as torch's random samplers and those with `shuffle` set do."""
        kinds = [kind.__name__ for kind in type(self._inner).__mro__]
        return (
            any(name.endswith("RandomSampler") for name in kinds)
            or getattr(self._inner, "shuffle", 0) is True
        )

    def check(self) -> None:
        if self.is_sharded and self.shards_itself:
            raise BadValueError(
                "This sampler shards by itself, and shard_sampler=True would leave samples out. Drop it."
            )

    def set_epoch(self, epoch: int) -> None:
        for each in self._with_epochs():
            each.set_epoch(epoch)


class SamplerOrder:
    """The `BatchOrder` of a user's sampler. It is read ahead, so an error waits in its batch's place.

    Ctrl-C may come at any point, so a round changes nothing until its last statement.
    """

    def __init__(
        self,
        sampler: Sampler,
        dataset: Loadable,
        template: BatchIndices,
        segments: Sequence[EpochSegment],
        rank: int,
        usual_ahead: int,
    ) -> None:
        """However far it is read, the sampler's generator moves as if only `usual_ahead` batches were."""
        self._arguments = sampler, dataset, template, segments, rank, usual_ahead
        self._usual_ahead = usual_ahead
        self._generator = sampler.generator
        self._unshown: deque[tuple[int, Any, Any]] = deque()
        """Each round that was read early and moved the generator, with its states before and after."""
        self._sampler, self._dataset, self._template = sampler, dataset, template
        self._rank = rank if sampler.is_sharded else 0
        self._shardings = [sampler.own_sharding(each.sharding) for each in segments]
        ends = edges_of([each.batches for each in segments[:-1]])
        self._segment_ends: list[int] = (ends[1:] - ends[-1]).tolist()
        self._next = -int(ends[-1])
        """The number of the next round. Those of earlier segments are negative."""
        self._first_kept = segments[-1].batches
        driver = dataset.batch_driver()
        self._name = driver.name
        self._repeats = Repeats(len(driver.population)) if driver.samples.has_draws else None
        self._uncounted: tuple[IntArray, IntArray] | None = None
        self._items: Iterator[Any] | None = None
        self._at_hand: list[Any] = []
        self._batches: dict[int, IndicesOrError] = {}
        self._first_samples = array("q")
        self._has_ended = self._was_interrupted = False
        self._checksum_so_far = 0
        self.checksum: int | None = None

    @cached_property
    def is_foreseeable(self) -> bool:
        """The rounds that are read in any case show whether it goes on drawing from a global generator."""
        if not self._sampler.is_foreseeable or self._usual_ahead < 2:
            return False
        self.batch(self._first_kept)
        before = _global_random_states()
        self.batch(self._first_kept + self._usual_ahead - 1)
        return before == _global_random_states()

    def batch(self, number: int) -> IndicesOrError | None:
        while self._next <= number and not self._has_ended:
            self._read_round()
        return self._batches.get(number)

    def release(self, number: int) -> None:
        while self._first_kept < number:
            self._batches.pop(self._first_kept, None)
            self._first_kept += 1
        while self._unshown and self._unshown[0][0] <= number + self._usual_ahead:
            _, before, after = self._unshown.popleft()
            if self._generator.get_state().equal(before):  # Otherwise the program has drawn from it too.
                self._generator.set_state(after)

    def foresee(self, first: int, samples: int) -> tuple[int, bool]:
        size = len(indices.rows) if isinstance(indices := self._batches.get(first), BatchIndices) else 1
        most = first + min(_MAX_ROUNDS_AHEAD, max(1, samples // size))
        self.batch(min(most, max(first + _FIRST_ROUNDS, self._next + _ROUNDS_A_BATCH)) - 1)
        return self._next, self._has_ended

    def upcoming(self, first: int, stop: int) -> list[tuple[BatchIndices, IntArray]]:
        batches = ((number, self._batches.get(number)) for number in range(first, stop))
        if not (rows := {number: each.rows for number, each in batches if isinstance(each, BatchIndices)}):
            return []
        numbers = np.repeat(list(rows), list(map(len, rows.values())))
        return [(self._template._replace(rows=np.concatenate(list(rows.values()))), numbers)]

    def first_sample(self, number: int) -> tuple[int, int]:
        self.batch(number)
        number = min(number, len(self._first_samples) - 1)
        return number, self._first_samples[number]

    def _read_round(self) -> None:
        number, sharding = self._next, self._shardings[bisect_right(self._segment_ends, self._next)]
        if self._repeats and self._uncounted:
            self._repeats.record(*self._uncounted)
        try:
            self._take_unseen(sharding.round_supply)
            length = sharding.round_length(len(self._at_hand))
            if not length or (length < sharding.round_size and sharding.drop_last):
                self._has_ended = True
                return
            whole, indices = self._round(self._at_hand[:length], sharding)
        except Exception as error:
            self._batches[max(number, self._first_kept)], self._has_ended = error, True
            return
        if number >= self._first_kept:
            self._batches[number] = indices
        if self._template.skips and number == len(self._first_samples):
            self._first_samples.append(int(indices.rows[0]) if isinstance(indices, BatchIndices) else -1)
        checksum = zlib.crc32(whole[0].data, self._checksum_so_far) if whole else self._checksum_so_far
        if self.checksum is None and self._sampler.is_sharded and whole:
            self.checksum = checksum
        left = self._at_hand[length:]
        self._next, self._at_hand, self._uncounted, self._checksum_so_far = number + 1, left, whole, checksum

    def _take_unseen(self, count: int) -> None:
        """A pass may be left early, and the next one's order must not depend on how far this one had read."""
        generator = self._generator
        if generator is None or (not self._unshown and self._next <= self._first_kept + self._usual_ahead):
            return self._take_items(count)
        shown = generator.get_state()
        before = self._unshown[-1][2] if self._unshown else shown
        try:
            generator.set_state(before)
            self._take_items(count)
        finally:
            after = generator.get_state()
            generator.set_state(shown)
            if not after.equal(before):
                self._unshown.append((self._next, before, after))

    def _take_items(self, count: int) -> None:
        sampler, template, had = self._sampler, self._template, len(self._at_hand)
        try:
            if self._items is None:
                seeded = (
                    _seeded(sampler.given, template.seed, template.epoch)
                    if sampler.is_sharded
                    else sampler.given
                )
                self._items = iter(seeded)
            self._at_hand.extend(islice(self._items, max(0, count - had)))
        except BaseException as error:
            self._was_interrupted |= bool(error.__traceback__ and error.__traceback__.tb_next)
            raise
        if self._was_interrupted and len(self._at_hand) == had < count:
            self._read_again()
            self._take_items(count)
        self._was_interrupted &= len(self._at_hand) == had

    def _read_again(self) -> None:
        """Ctrl-C inside a generator ends it, so the sampler is read anew as far as it had come."""
        again = SamplerOrder(*self._arguments)
        again._first_kept = self._next
        again.batch(self._next - 1)
        if (again._next, again._checksum_so_far) != (self._next, self._checksum_so_far):
            raise UnavailableError(
                f"{self._name}: the sampler was interrupted in its own code, and gives another order when it "
                "is read again, so this pass cannot go on.",
                remedy="Begin a new pass, or seed the sampler by its epoch.",
            )
        self._items, self._at_hand, self._was_interrupted = again._items, again._at_hand, False

    def _round(
        self, items: list[Any], sharding: ShardOptions
    ) -> tuple[tuple[IntArray, IntArray] | None, IndicesOrError]:
        """All ranks' samples with how often each came before, and this rank's batch.

        Repeats are counted over all ranks' samples, so that draws do not depend on the world size.
        """
        try:
            batches = items if self._sampler.gives_batches else [items]
            parts = [checked_indices(each, len(self._dataset), self._name, "sample") for each in batches]
        except FramefeedError as error:
            return None, error.with_traceback(None)
        if not all(map(len, parts)):
            return None, BadValueError("batch_sampler gave an empty batch.")
        numbers, world_size = np.concatenate(parts), sharding.world_size
        repeats = self._repeats.before(numbers) if self._repeats else np.zeros_like(numbers)
        if self._sampler.gives_batches:
            places = _for_each_rank([len(each) for each in parts], world_size)
        else:
            places = [slice(n, None, world_size) for n in range(min(len(numbers), world_size))]
        again, mine = divmod(self._rank, len(places))
        indices = self._template._replace(rows=numbers, repeats=repeats + again * len(numbers))
        return (numbers, repeats), indices.part(places[mine])


def _global_random_states() -> bytes:
    torch = sys.modules.get("torch")
    return pickle.dumps((random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()))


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
