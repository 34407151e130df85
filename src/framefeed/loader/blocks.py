"""`shuffle="blocks"`: a rank's order, worked out a stretch at a time. Look-ahead holds its frames."""

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.plan import group_edges
from framefeed.samples.population import Blocks
from framefeed.samples.spans import counting

_NUMBERS_PER_STATE = 1 << 15
_STRETCH_SAMPLES = 1 << 16


class _RandomNumbers:
    """`random.random_sample(length)`, kept as the generator's state at every so many numbers."""

    def __init__(self, random: np.random.RandomState, length: int) -> None:
        self._random, self._states = random, [random.get_state()]
        for _ in range(_NUMBERS_PER_STATE, length, _NUMBERS_PER_STATE):
            random.random_sample(_NUMBERS_PER_STATE)
            self._states.append(random.get_state())

    def at(self, rising: IntArray) -> NDArray[np.float64]:
        states, offsets = np.divmod(rising, _NUMBERS_PER_STATE)
        parts = []
        for first, part in zip(edges := group_edges(states), np.split(offsets, edges[1:-1])):
            self._random.set_state(self._states[states[first]])
            parts.append(self._random.random_sample(part[-1] + 1)[part])
        return np.concatenate(parts)


class ShuffleBuffer:
    """One rank's share of shuffled blocks. Saved loader states rest on its order never changing.

    The blocks lie end to end, and are cut into one list for each slot of the buffer. Each round takes one
    random sample from the current block of every slot. A block that is cut in two becomes two blocks.
    """

    def __init__(
        self, blocks: Blocks, rank: int, world_size: int, pool_blocks: int, random: np.random.RandomState
    ) -> None:
        self._positions, total = blocks.positions, blocks.positions.size
        self._begin = begin = rank * total // world_size
        self.size = size = max(1, (rank + 1) * total // world_size - begin)
        self._width = width = min(pool_blocks, size)
        self._slot_edges = -(-np.arange(width + 1) * size // width)
        own = blocks.edges[slice(*blocks.edges.searchsorted([begin, begin + size]))] - begin
        self._edges = np.union1d(own, self._slot_edges)
        self._longest = int(np.diff(self._edges).max())
        self._rounds = max(self._longest, _STRETCH_SAMPLES // width)
        self._random_numbers = _RandomNumbers(random, 2 * size)
        self._stretches: dict[int, IntArray] = {}

    def at(self, place: slice) -> IntArray:
        return self._positions.at(self._begin + self._places(place.start, place.stop))[0]

    def mark_left(self, taken: int, is_left: NDArray[np.bool_]) -> None:
        """SamplerState, among the blocks' positions, this rank's samples after the first so many."""
        own = is_left[self._begin : self._begin + self.size]
        # No sample comes further from its own round than a block is long.
        sure = taken // self._width + self._longest
        own[self._places(taken, min((sure + self._longest) * self._width, self.size))] = True
        for first, stop in zip(self._slot_edges.tolist(), self._slot_edges[1:].tolist()):
            own[first + sure : stop] = True

    def _places(self, begin: int, end: int) -> IntArray:
        size = self._rounds * self._width
        parts = [
            self._stretch(n)[max(0, begin - n * size) : end - n * size]
            for n in range(begin // size, -(-end // size) if begin < end else 0)
        ]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def _stretch(self, number: int) -> IntArray:
        if (stretch := self._stretches.get(number)) is None:
            stretch = self._draw(number * self._rounds, (number + 1) * self._rounds)
            self._stretches = dict([*list(self._stretches.items())[-1:], (number, stretch)])
        return stretch

    def _draw(self, first_round: int, stop_round: int) -> IntArray:
        edges, slots = self._edges, self._slot_edges
        is_long_enough = slots[:-1] + first_round < slots[1:]
        slot_firsts, slot_stops = slots[:-1][is_long_enough], slots[1:][is_long_enough]
        firsts = edges[edges.searchsorted(slot_firsts + first_round, "right") - 1]
        stops = edges[edges.searchsorted(np.minimum(slot_firsts + stop_round, slot_stops))]
        places = counting(firsts, stops - firsts)
        rounds = places - slot_firsts.repeat(stops - firsts)
        within = np.argsort(
            edges.searchsorted(places, "right") + self._random_numbers.at(places) / 2, kind="stable"
        )
        is_due = (first_round <= rounds) & (rounds < stop_round)
        keys = rounds[is_due] + self._random_numbers.at(self.size + places[is_due]) / 2
        return places[within][is_due][np.argsort(keys, kind="stable")]
