"""How a list of samples is dealt to ranks in batches."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple


class ShardOptions(NamedTuple):
    """Each round gives every rank a batch. Saved loader states rest on this never changing.

    A rank that is one sample short of a last batch takes it from the round before. Only where that has
    none to spare is a sample repeated.
    """

    world_size: int
    batch_size: int
    drop_last: bool

    @property
    def round_size(self) -> int:
        return self.world_size * self.batch_size

    @property
    def _kept_for_last(self) -> int:
        return self.world_size if min(self.world_size, self.batch_size) > 1 and not self.drop_last else 0

    def batch_count(self, samples: int) -> int:
        return samples // self.round_size if self.drop_last else -(-samples // self.round_size)

    def dealt(self, batches: int, samples: int) -> int:
        """How many of the samples this many rounds give."""
        kept = self._kept_for_last if batches < self.batch_count(samples) else 0
        return max(0, min(batches * self.round_size, samples - kept))

    def place(self, batch: int, samples: int, own: int) -> slice:
        """Where a batch lies in a rank's `own` share of the samples."""
        last = self.batch_count(samples) - 1
        begin, end = (min(n * self.batch_size, own - (n == last)) for n in (batch, batch + 1))
        return slice(begin, max(end, begin + 1))

    def rounds(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        """The same over samples whose number is not known. A short last round comes whatever `drop_last`."""
        size, kept = self.round_size, self._kept_for_last
        waiting: list[Any] = []
        while waiting := waiting + list(islice(items, size + kept - len(waiting))):
            count = len(waiting) - kept if len(waiting) > size else len(waiting)
            yield waiting[:count]
            waiting = waiting[count:]


class EpochSegment(NamedTuple):
    """The part of an epoch that was dealt in one way. The next leg deals what it has left."""

    deal: ShardOptions
    batches: int
