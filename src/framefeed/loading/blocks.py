"""When each block of `shuffle="blocks"` is decoded and let go. A pure function of the order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.plan import group_edges


class Block(NamedTuple):
    rows: IntArray
    first_batch: int
    last_batch: int


class BlockOrder(NamedTuple):
    rows: IntArray
    blocks: IntArray
    """The block of each of `rows`."""
    places: Sequence[slice]
    """Where each batch lies in them."""

    def arrivals(self, first: int) -> Iterator[list[Block]]:
        """For each batch from `first` on, the blocks to begin with it: a batch before their first samples."""
        begins = np.array([place.start for place in self.places[first:]])
        order = begins[0] + np.argsort(self.blocks[begins[0] : self.places[-1].stop], kind="stable")
        edges = group_edges(self.blocks[order])
        ends = order[edges[:-1]], order[edges[1:] - 1]
        firsts, lasts = (first + begins.searchsorted(each, "right") - 1 for each in ends)
        by_first, done = np.argsort(firsts, kind="stable"), 0
        for due in firsts[by_first].searchsorted(np.arange(first, len(self.places)) + 1, "right").tolist():
            yield [
                Block(self.rows[order[edges[n] : edges[n + 1]]], int(firsts[n]), int(lasts[n]))
                for n in by_first[done:due].tolist()
            ]
            done = due
