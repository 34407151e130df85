"""A batch's samples, with all that their augmentation depends on."""

from typing import Any, NamedTuple, Self

import numpy as np

from framefeed.arguments import IntArray
from framefeed.pixels.draws import Keys, sample_keys


class Picks(NamedTuple):
    rows: IntArray
    seed: int = 0
    epoch: int = 0
    repeats: IntArray | None = None
    """How often each has come before in the epoch. None is never."""
    skips: bool = False
    """Whether those that are damaged are left out, or fail the batch."""

    def part(self, places: Any) -> Self:
        """Those at these positions, or under this mask. They keep their draws."""
        return self._replace(
            rows=self.rows[places], repeats=None if self.repeats is None else self.repeats[places]
        )

    def keys(self) -> Keys:
        repeats = np.zeros_like(self.rows) if self.repeats is None else self.repeats
        return sample_keys(self.seed, self.epoch, self.rows, repeats)


class Repeats:
    """Counts how often each row has come in a pass."""

    def __init__(self, row_count: int) -> None:
        self._counts = np.zeros(row_count, np.uint32)

    def count(self, rows: IntArray) -> IntArray:
        """Note these, and give how often each came before, earlier in `rows` too."""
        order = rows.argsort(kind="stable")
        rising, before = rows[order], np.empty_like(rows)
        before[order] = self._counts[rising] + np.arange(len(rows)) - rising.searchsorted(rising)
        self.skip(rows)
        return before

    def skip(self, rows: IntArray) -> None:
        np.add.at(self._counts, rows, np.uint32(1))
