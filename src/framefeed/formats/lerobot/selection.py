"""The episodes that a dataset reads, and how its samples are numbered."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadTypeError, BadValueError, warn_of
from framefeed.formats.lerobot.metadata import Metadata


class Selection:
    """Chosen episodes in stored order. A slot counts them from 0, and a row counts their samples from 0."""

    def __init__(
        self,
        meta: Metadata,
        episodes: Iterable[int] | None,
        episode_filter: Callable[[dict[str, Any]], bool] | None,
    ) -> None:
        numbers, lengths = meta.episodes._numbers("episode_index"), meta.episodes._numbers("length")
        try:
            self.asked = None if episodes is None else [operator.index(number) for number in episodes]
        except TypeError:
            raise BadTypeError(f"episodes must be a list of episode numbers, not {episodes!r}.") from None
        chosen = np.ones(len(numbers), bool)
        if self.asked is not None:
            absent = set(self.asked).difference(numbers.tolist())
            self.asked = [number for number in dict.fromkeys(self.asked) if number not in absent]
            chosen = np.isin(numbers, self.asked)
            if absent and self.asked:
                cause = f"{meta._folder.name} has no episodes {sorted(absent)}, so they are left out."
                warn_of(BadValueError(cause, kind="no_episode", file=meta.episodes._name), stacklevel=3)
        if episode_filter is not None:
            chosen &= [bool(keep and episode_filter(row)) for keep, row in zip(chosen, meta.episodes)]
            self.asked = numbers[chosen].tolist()
        for number, fault in meta.episodes._faults.items():
            if chosen[numbers.searchsorted(number)]:
                raise fault.at(number)
        positions = np.flatnonzero(chosen & (lengths > 0))
        firsts = meta.episodes._numbers("dataset_from_index")
        self.positions: IntArray = positions[firsts[positions].argsort(kind="stable")]
        """By slot, the position in `meta.episodes`."""
        if not len(self.positions):
            raise BadValueError(
                f"{meta._folder.name}: episodes= and episode_filter= match no episode that has frames. "
                f"The dataset has episodes {numbers[0]} to {numbers[-1]}.",
                kind="no_episode",
                file=meta.episodes._name,
            )
        self.numbers: IntArray = numbers[self.positions]
        self.edges: IntArray = np.concatenate(([0], lengths[self.positions].cumsum()))
        """By slot, the first row, and then the number of rows."""
        self.first_indexes: IntArray = firsts[self.positions]

    def slots_of(self, rows: IntArray) -> IntArray:
        return self.edges.searchsorted(rows, "right") - 1


class RowOfIndex(Mapping[int, int]):
    """From the whole dataset's `index` to the row, with no entry for each frame."""

    def __init__(self, selection: Selection) -> None:
        self._firsts, self._edges = selection.first_indexes, selection.edges

    def __getitem__(self, index: int) -> int:
        slot = int(self._firsts.searchsorted(index, "right")) - 1
        row = int(self._edges[slot] + index - self._firsts[slot])
        if slot < 0 or row >= self._edges[slot + 1]:
            raise KeyError(index)
        return row

    def __iter__(self) -> Iterator[int]:
        for first, length in zip(self._firsts.tolist(), np.diff(self._edges).tolist()):
            yield from range(first, first + length)

    def __len__(self) -> int:
        return int(self._edges[-1])
