"""A pass's part in `on_error="skip"`: reporting what was left out, and filling a batch that is empty."""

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
from framefeed.samples.indices import BatchIndices, IndicesOrError

# How many batches away a substitute is looked for: at each of the nearest, and then ever further off.
_DISTANCES = [*range(1, 33), *(1 << power for power in range(6, 17))]


class SkipTracker:
    """Passes on an epoch's batches of indices, and remembers one sample of each. Used by one thread."""

    def __init__(
        self,
        upcoming: Iterator[IndicesOrError],
        first: int,
        earlier: Callable[[int], int],
        counters: Counters,
    ) -> None:
        """`upcoming` begins with batch `first`, and `earlier` gives a sample of any batch before that."""
        self._upcoming, self._first, self._earlier, self._counters = upcoming, first, earlier, counters
        self._ahead: deque[IndicesOrError] = deque()
        self._samples = array("q")
        """By batch from `first` on, or -1 where the sampler failed."""
        self._reported: set[tuple[object, ...]] = set()
        self._last_fault: FramefeedError | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> IndicesOrError:
        self._read_ahead(0 if self._ahead else 1)
        if not self._ahead:
            raise StopIteration
        return self._ahead.popleft()

    def _read_ahead(self, batches: int) -> None:
        for indices in islice(self._upcoming, max(0, batches)):
            self._ahead.append(indices)
            self._samples.append(int(indices.rows[0]) if isinstance(indices, BatchIndices) else -1)

    def report(self, faults: list[FramefeedError]) -> None:
        """Count every fault, and warn once in a pass about each file of each episode."""
        self._counters._count_skipped(len(faults))
        for fault in faults:
            self._last_fault = fault
            if (topic := (fault.episode, fault.camera, fault.file)) not in self._reported:
                self._reported.add(topic)
                warn_of(fault.within('on_error="skip" leaves out a sample'), stacklevel=4)

    def refuse_if_any(self) -> None:
        """Raise if a whole pass gave nothing, since a trainer that loops over epochs would spin for ever."""
        if self._last_fault:
            raise self._last_fault.within('on_error="skip" has left out every sample. The last was')

    def substitute(self, number: int, read: Callable[[IntArray, IntArray], Delivered]) -> Delivered:
        """One sound sample from another of this rank's batches, the same one after resuming.

        `read` takes the sample and a count of repeats, which gives it a random draw of its own.
        """
        for sign in (-1, 1):
            for distance in _DISTANCES:
                self._read_ahead(number + sign * distance + 1 - self._first - len(self._samples))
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
