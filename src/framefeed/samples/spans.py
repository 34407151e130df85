"""Long lists of numbers that mostly count upwards, such as the rows of an epoch, kept as their stretches."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray


def edges_of(lengths: IntArray | Sequence[int]) -> IntArray:
    """Where each of these begins when they are laid end to end, and then their total."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def counting(firsts: IntArray | int, lengths: IntArray) -> IntArray:
    """Each `range(first, first + length)`, end to end."""
    edges = edges_of(lengths)
    return np.repeat(firsts - edges[:-1], lengths) + np.arange(edges[-1])


def times_before(values: IntArray) -> IntArray:
    """For each value, how many before it are the same."""
    order = values.argsort(kind="stable")
    rising, before = values[order], np.empty_like(values)
    firsts = np.flatnonzero(np.diff(rising, prepend=rising[:1] - 1))
    before[order] = counting(0, np.diff(firsts, append=len(values)))
    return before


class Spans(NamedTuple):
    """Position `edges[n] + k` has the value `firsts[n] + k`. No span is empty."""

    edges: IntArray
    firsts: IntArray
    copies: IntArray
    """For each span, a number that differs between any two that have a value in common."""

    @classmethod
    def between(cls, firsts: IntArray, stops: IntArray) -> Self:
        firsts, stops = firsts[firsts < stops], stops[firsts < stops]
        return cls(edges_of(stops - firsts), firsts, np.zeros_like(firsts))

    @classmethod
    def range(cls, first: int, stop: int) -> Self:
        return cls.between(np.array([first]), np.array([stop]))

    @classmethod
    def where(cls, mask: NDArray[np.bool_]) -> Self:
        changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        return cls.between(changes[::2], changes[1::2])

    @classmethod
    def of(cls, values: IntArray, copies: IntArray | None = None) -> Self:
        if copies is None and not (values[1:] > values[:-1]).all():
            copies = times_before(values)
        begins = np.ones(len(values), bool)
        begins[1:] = np.diff(values) != 1
        if copies is not None:
            begins[1:] |= copies[1:] != copies[:-1]
        at = np.flatnonzero(begins)
        return cls(
            np.append(at, len(values)), values[at], np.zeros_like(at) if copies is None else copies[at]
        )

    @classmethod
    def joined(cls, parts: Sequence["Spans"]) -> Self:
        lengths, firsts, copies = map(np.concatenate, zip(*((p.lengths, p.firsts, p.copies) for p in parts)))
        return cls(edges_of(lengths), firsts, copies)

    @property
    def size(self) -> int:
        return int(self.edges[-1])

    @property
    def lengths(self) -> IntArray:
        return np.diff(self.edges)

    def values(self) -> IntArray:
        return counting(self.firsts, self.lengths)

    def at(self, positions: IntArray) -> tuple[IntArray, IntArray]:
        """Their values and copy numbers. The last span goes on past the end."""
        spans = self.edges[:-1].searchsorted(positions, "right") - 1
        return self.firsts[spans] + (positions - self.edges[spans]), self.copies[spans]

    def cut(self, grid: IntArray) -> "Spans":
        """The same values, with a new span at each of these, which rise."""
        lengths = self.lengths
        after = grid.searchsorted(self.firsts, "right")
        cuts = grid.searchsorted(self.firsts + lengths) - after
        if not cuts.any():
            return self
        spans, pieces = np.arange(len(cuts)).repeat(cuts + 1), counting(0, cuts + 1)
        firsts = np.where(pieces > 0, grid[after[spans] + pieces - 1], self.firsts[spans])
        edges = np.append(self.edges[spans] + firsts - self.firsts[spans], self.size)
        return Spans(edges, firsts, self.copies[spans])

    def take(self, positions: "Spans") -> "Spans":
        """The values at these positions."""
        pieces = positions.cut(self.edges)
        firsts, copies = self.at(pieces.firsts)
        return Spans(pieces.edges, firsts, copies + pieces.copies * (self.copies.max(initial=0) + 1))
