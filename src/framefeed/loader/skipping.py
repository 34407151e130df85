"""A pass's part in `on_error="skip"`: reporting what was left out, and filling a batch that is empty."""

from collections.abc import Callable

import numpy as np

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.errors import BadValueError, FramefeedError, warn_of
from framefeed.loader.driver import Delivered
from framefeed.loader.order import BatchOrder

# How many batches away a substitute is looked for: at each of the nearest, and then ever further off.
_DISTANCES = [*range(1, 33), *(1 << power for power in range(6, 17))]


class SkipTracker:
    """Used by one thread."""

    def __init__(self, order: BatchOrder, counters: Counters) -> None:
        self._order, self._counters = order, counters
        self._counted_until = 0
        self._reported: set[tuple[object, ...]] = set()
        self._last_fault: FramefeedError | None = None

    def report(self, number: int, faults: list[FramefeedError]) -> None:
        """Count a batch's faults, and warn once in a pass about each file of each episode."""
        if number >= self._counted_until:  # A batch is read again after Ctrl-C.
            self._counted_until = number + 1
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
                other, sample = self._order.first_sample(max(0, number + sign * distance))
                if other != number and sample >= 0:
                    delivered = read(np.array([sample]), np.array([-1 - number]))
                    if not delivered.is_empty:
                        return delivered
                if other != number + sign * distance:
                    break
        raise BadValueError(
            f"Batch {number} has no sound sample, and none was found to keep the ranks' batch counts equal.",
            kind="damaged",
            remedy="Run `framefeed check`, and leave the damaged episodes out with episodes=.",
        )
