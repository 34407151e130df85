"""A pass's part in `on_error="skip"`: telling of what was left out, and filling a batch that lost all."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Self

import numpy as np

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.errors import BadValueError, FramefeedError, warn_of
from framefeed.loader.driver import Delivered
from framefeed.loader.prefetch import Picked
from framefeed.samples.indices import BatchIndices

# How many batches away a stand-in is looked for: at each of the nearest, and then ever further off.
_DISTANCES = [*range(1, 33), *(1 << power for power in range(6, 17))]


class Skips:
    """Passes an epoch's picks on, and remembers one sample of each. Used by one thread."""

    def __init__(
        self, picked: Iterator[Picked], first: int, earlier: Callable[[int], int], counters: Counters
    ) -> None:
        """`picked` begins with batch `first`, and `earlier` gives a sample of any batch before that."""
        self._picked, self._first, self._earlier, self._counters = picked, first, earlier, counters
        self._ahead: deque[Picked] = deque()
        self._samples = array("q")
        """By batch from `first` on, or -1 where the sampler failed."""
        self._told: set[tuple[object, ...]] = set()
        self._last_fault: FramefeedError | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Picked:
        self._look_ahead(0 if self._ahead else 1)
        if not self._ahead:
            raise StopIteration
        return self._ahead.popleft()

    def _look_ahead(self, batches: int) -> None:
        for picks in islice(self._picked, max(0, batches)):
            self._ahead.append(picks)
            self._samples.append(int(picks.rows[0]) if isinstance(picks, BatchIndices) else -1)

    def tell(self, faults: list[FramefeedError]) -> None:
        """Count them all, and warn once in a pass of each episode's file."""
        self._counters._count_skipped(len(faults))
        for fault in faults:
            self._last_fault = fault
            if (topic := (fault.episode, fault.camera, fault.file)) not in self._told:
                self._told.add(topic)
                warn_of(fault.within('on_error="skip" leaves out a sample'), stacklevel=4)

    def refuse_if_any(self) -> None:
        """For a whole pass that gave nothing. A trainer that loops over epochs would spin for ever."""
        if self._last_fault:
            raise self._last_fault.within('on_error="skip" has left out every sample. The last was')

    def stand_in(self, number: int, read: Callable[[IntArray, IntArray], Delivered]) -> Delivered:
        """One sound sample from another of this rank's batches, the same one after resuming.

        `read` takes it, and how often it has come before: a count that gives it a draw of its own.
        """
        for sign in (-1, 1):
            for distance in _DISTANCES:
                self._look_ahead(number + sign * distance + 1 - self._first - len(self._samples))
                last = self._first + len(self._samples) - 1
                other = min(max(0, number + sign * distance), last)
                sample = self._earlier(other) if other < self._first else self._samples[other - self._first]
                if other != number and sample >= 0:
                    delivered = read(np.array([sample]), np.array([-1 - number]))
                    if not delivered.is_empty:
                        return delivered
                if other in (0, last) and other != number + sign * distance:
                    break
        raise BadValueError(
            f"Batch {number} has no sound sample, and none was found to keep the ranks' batch counts equal.",
            kind="damaged",
            remedy="Run `framefeed check`, and leave the damaged episodes out with episodes=.",
        )
