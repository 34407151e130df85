"""Which rows a dataset's sample numbers mean: all, a selection, or each epoch's draw for a mixture."""

import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.samples.spans import Spans, counting, edges_of


class Draw(NamedTuple):
    """All that decides which samples a mixture's epoch has."""

    seed: int = 0
    epoch: int = 0
    block_size: int = 1
    """Sources are drawn from in blocks of this many rows."""
    is_pooled: bool = False
    """Whether numbers count through all the sources' samples instead, for weights by sample to choose."""


FIRST_DRAW = Draw()
_POOLED = Draw(is_pooled=True)


def random_of(seed: int, *stream: int) -> np.random.RandomState:
    # NumPy keeps RandomState's sequences the same in every version, unlike Generator's.
    return np.random.RandomState([*divmod(seed % (1 << 64), 1 << 32), *stream])


def shuffled(random: np.random.RandomState, *counts: int) -> Any:
    """The numbers from 0, shuffled within stretches of these lengths. One is `random.permutation(count)`."""
    numbers = np.arange(sum(counts), dtype=np.int32 if sum(counts) < 1 << 31 else np.int64)
    for begin, end in pairwise(edges_of(counts).tolist()):
        random.shuffle(numbers[begin:end])
    return numbers


class Population:
    """Parts, each with its rows and its number of samples in an epoch. Thread-safe, and pickles.

    A part gives one permutation of its rows after another, and each epoch takes the next stretch of that.
    Sample numbers count through the parts in turn, and within a permutation in the part's own order. So
    a part that gives as many samples as it has rows is just those rows, in every epoch.
    """

    def __init__(
        self,
        episode_edges: IntArray,
        parts: Sequence[Spans],
        counts: Sequence[int],
        shares: Sequence[float] | None = None,
        is_whole: bool = False,
    ) -> None:
        """`shares` are what `counts` were rounded from."""
        self._shares = counts if shares is None else shares
        self.episode_edges, self.parts, self.counts = episode_edges, parts, counts
        self.is_whole = is_whole
        """Whether sample n is row n of one source."""
        self.is_fixed = all(count % max(1, part.size) == 0 for part, count in zip(parts, counts))
        """Whether a sample number means the same row in every epoch."""
        self.has_shares = False
        """Whether the user has given its parts their shares, which weights by sample then keep."""
        self._length = sum(counts)
        self._layouts: dict[Draw, Spans] = {}

    @classmethod
    def whole(cls, episode_edges: IntArray) -> Self:
        count = int(episode_edges[-1])
        return cls(episode_edges, [Spans.range(0, count)], [count], is_whole=True)

    @classmethod
    def mixed(cls, sources: Sequence["Population"], shares: Sequence[float], samples: int) -> Self:
        """Their rows end to end. Each gets its share of `samples` to within one: see `apportioned`.

        One that is empty must have no share.
        """
        first_rows = edges_of([each.episode_edges[-1] for each in sources])
        edges = [each.episode_edges[:-1] + first for each, first in zip(sources, first_rows)]
        parts, counts, within = [], [], []
        for each, first, share, count in zip(sources, first_rows, shares, apportioned(samples, shares)):
            parts += [part._replace(firsts=part.firsts + first) for part in each.parts]
            counts += apportioned(count, each._shares)
            within += [share * (own / (sum(each._shares) or 1)) for own in each._shares]
        return cls(np.concatenate([*edges, first_rows[-1:]]), parts, counts, within)

    def select(self, numbers: Spans) -> "Population":
        return Population(self.episode_edges, [self.layout().take(numbers)], [numbers.size])

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_layouts": {}}

    @cached_property
    def checksum(self) -> int:
        checksum = zlib.crc32(np.array(self.counts, np.int64).data)
        for part in self.parts:
            checksum = zlib.crc32(np.append(part.edges, part.firsts).data, checksum)
        return checksum

    def rows(self, numbers: IntArray, draw: Draw = FIRST_DRAW) -> IntArray:
        return self.layout(draw).at(numbers)[0]

    def first_rows(self) -> IntArray:
        """Three rows on which to try a user's function."""
        rows = next(part for part, count in zip(self.parts, self.counts) if count)
        return rows.at(np.arange(3) % rows.size)[0]

    def layout(self, draw: Draw = FIRST_DRAW) -> Spans:
        """The row of each sample number."""
        draw = _POOLED if draw.is_pooled else FIRST_DRAW if self.is_fixed else draw
        if (layout := self._layouts.get(draw)) is None:
            parts = [
                each if draw.is_pooled else each.take(self._drawn(n, draw))
                for n, each in enumerate(self.parts)
            ]
            layout = Spans.joined(parts)
            self._layouts = dict([*list(self._layouts.items())[-1:], (draw, layout)])
        return layout

    def permutation_lengths(self, epoch: int) -> Iterator[IntArray]:
        """For each part, how many of the epoch's samples come from each of its permutations."""
        return (np.diff(self._cuts(n, epoch)) for n in range(len(self.parts)))

    def grid(self, block_size: int) -> IntArray:
        """The first row of each block. Blocks count from their episode's first row."""
        counts = -(-np.diff(self.episode_edges) // block_size)
        return self.episode_edges[:-1].repeat(counts) + counting(0, counts) * block_size

    def _cuts(self, part: int, epoch: int) -> IntArray:
        """The epoch's stretch of a part's permutations, counted from the first of them that it touches."""
        size, count = max(1, self.parts[part].size), self.counts[part]
        begin = epoch * count % size
        return np.append(np.arange(0, begin + count, size).clip(begin), begin + count)

    def _drawn(self, part: int, draw: Draw) -> Spans:
        """The epoch's positions in a part. Only its first and last permutations can be incomplete."""
        size, count = self.parts[part].size, self.counts[part]
        if not count:
            return Spans.range(0, 0)
        permutation, begin = divmod(draw.epoch * count, size)
        head = min(count, -begin % size)
        whole, tail = divmod(count - head, size)
        first = self._permuted(part, draw, permutation, begin, begin + head)
        last = self._permuted(part, draw, permutation + bool(head) + whole, 0, tail)
        copies = np.arange(whole + 1) + bool(head)
        between = Spans(np.arange(whole + 1) * size, np.zeros(whole, np.int64), copies[:-1])
        return Spans.joined([first, between, last._replace(copies=last.copies + copies[-1])])

    def _permuted(self, part: int, draw: Draw, permutation: int, begin: int, end: int) -> Spans:
        """The positions that a stretch of one permutation has, rising."""
        if begin == end:
            return Spans.range(0, 0)
        rows, random = self.parts[part], random_of(draw.seed, *divmod(permutation, 1 << 32), part, 0)
        if draw.block_size == 1:
            # The permutation is by rising key. That takes a tenth of the time of a shuffle.
            keys = np.frombuffer(random.bytes(2 * rows.size), "<u2")
            return Spans.where(_lowest(keys, end) & ~_lowest(keys, begin))
        blocks = Blocks.of(rows, self.grid(draw.block_size)).shuffled(random)
        taken = blocks.positions.take(Spans.range(begin, end))
        rising = taken.firsts.argsort()
        return Spans.between(taken.firsts[rising], (taken.firsts + taken.lengths)[rising])


def _lowest(keys: NDArray[np.uint16], count: int) -> NDArray[np.bool_]:
    """Marks this many. Among equal keys, the earlier count as lower."""
    bound = bisect_left(range(1 << 16), count, key=lambda key: int(np.count_nonzero(keys <= key)))
    is_low: NDArray[np.bool_] = keys < bound
    is_low[np.flatnonzero(keys == bound)[: count - np.count_nonzero(is_low)]] = True
    return is_low


class Blocks(NamedTuple):
    """Positions in a list of rows, with those of each block together."""

    positions: Spans
    edges: IntArray

    @classmethod
    def of(cls, rows: Spans, grid: IntArray) -> Self:
        """A row that comes twice is in two blocks."""
        pieces = rows.cut(grid)
        order = np.lexsort((pieces.firsts, pieces.copies))
        positions = Spans.between(pieces.edges[:-1][order], pieces.edges[1:][order])
        cells, copies = grid.searchsorted(pieces.firsts[order], "right"), pieces.copies[order]
        begins = (np.diff(cells, prepend=-1) != 0) | (np.diff(copies, prepend=-1) != 0)
        return cls(positions, np.append(positions.edges[:-1][begins], rows.size))

    def shuffled(self, random: np.random.RandomState) -> "Blocks":
        order = shuffled(random, len(self.edges) - 1)
        blocks = Spans.between(self.edges[:-1][order], self.edges[1:][order])
        return Blocks(self.positions.take(blocks), blocks.edges)

    def where(self, is_kept: NDArray[np.bool_]) -> "Blocks":
        kept = Spans.where(is_kept).cut(self.edges)
        begins = np.diff(self.edges.searchsorted(kept.firsts, "right"), prepend=0) != 0
        return Blocks(self.positions.take(kept), np.append(kept.edges[:-1][begins], kept.size))


def apportioned(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`. The largest remainders are rounded up."""
    exact = [Fraction(float(share)) for share in shares]
    whole = sum(exact) or 1
    quotas = [total * share / whole for share in exact]
    counts = [int(quota) for quota in quotas]
    for n in sorted(range(len(counts)), key=lambda n: counts[n] - quotas[n])[: total - sum(counts)]:
        counts[n] += 1
    return counts
