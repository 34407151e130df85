"""A batch's samples, with all that their augmentation depends on."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from framefeed.arguments import IntArray
from framefeed.pixels.draws import Keys, sample_keys
from framefeed.samples.population import FIRST_DRAW, Draw
from framefeed.samples.spans import Spans, times_before

# Odd, and large, so that copies of copies are told apart from each other and from repeats.
_SPREAD = 0x2545_F491_4F6C_DD1D

Offsets = Mapping[tuple[int, str], IntArray]
"""By a mixture's part, or 0, and by key: a row of offsets for each sample."""


class BatchIndices(NamedTuple):
    rows: IntArray
    """A dataset's sample numbers, until `BatchDriver.rows` has replaced them with rows of the source."""
    seed: int = 0
    epoch: int = 0
    repeats: IntArray | None = None
    """For each sample, a number that differs each time it comes again in the epoch. None means zeros."""
    skips: bool = False
    """Whether damaged samples are left out. Otherwise they fail the batch."""
    draw: Draw = FIRST_DRAW
    """Which of a mixture's epochs the sample numbers belong to."""
    offsets: Offsets = {}  # noqa: RUF012
    """The offsets that vary by sample, once `BatchDriver.rows` has drawn them."""
    look_ahead: Any = None
    """The `Ticket` under which the batch finds held frames, and holds others."""

    def part(self, places: Any) -> Self:
        """The samples at these positions, or under this mask. They keep their draws."""
        repeats = None if self.repeats is None else self.repeats[places]
        offsets = {name: each[places] for name, each in self.offsets.items()}
        return self._replace(rows=self.rows[places], repeats=repeats, offsets=offsets)

    def through(self, values: Spans) -> Self:
        """The values at these positions. Two positions with one value get two draws."""
        rows, copies = values.at(self.rows)
        return self._replace(
            rows=rows, repeats=copies if self.repeats is None else self.repeats * _SPREAD + copies
        )

    def keys(self) -> Keys:
        repeats = np.zeros_like(self.rows) if self.repeats is None else self.repeats
        return sample_keys(self.seed, self.epoch, self.rows, repeats)


IndicesOrError = BatchIndices | Exception
"""A batch's samples, or the error that kept the sampler from giving them."""


class Repeats:
    """Counts how often each sample has come in a pass."""

    def __init__(self, sample_count: int) -> None:
        self._counts = np.zeros(sample_count, np.uint32)

    def before(self, numbers: IntArray) -> IntArray:
        """How often each of these came before, in `numbers` too."""
        numbers = numbers % len(self._counts)
        before: IntArray = self._counts[numbers] + times_before(numbers)
        return before

    def record(self, numbers: IntArray, before: IntArray) -> None:
        """Count these samples. Doing so twice changes nothing."""
        np.maximum.at(self._counts, numbers % len(self._counts), (before + 1).astype(np.uint32))
