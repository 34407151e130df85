"""What a data file itself says of its episodes."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, MissingFileError
from framefeed.formats.lerobot.columns import NumberColumn
from framefeed.formats.lerobot.layout import Files
from framefeed.formats.lerobot.row_file import RowFile


class Runs(NamedTuple):
    """Stretches of rows with one `episode_index`, sorted by it."""

    episodes: IntArray
    starts: IntArray
    counts: IntArray

    def spans(self, episodes: IntArray) -> tuple[IntArray, IntArray]:
        """Each episode's first run, and the one after its last."""
        return self.episodes.searchsorted(episodes), self.episodes.searchsorted(episodes, "right")

    def of(self, episode: int) -> tuple[IntArray, IntArray]:
        first, stop = self.episodes.searchsorted([episode, episode + 1])
        return self.starts[first:stop], self.counts[first:stop]

    def stranger(self, episode: int, start: int, stop: int) -> int | None:
        """Another episode that has one of these rows."""
        others = (self.episodes != episode) & (self.starts < stop) & (self.starts + self.counts > start)
        return int(self.episodes[others.argmax()]) if others.any() else None


def episode_indexes(values: Any, name: str) -> NDArray[np.int64]:
    """A data file's column, with -1 for a null."""
    try:
        numbers, is_null = NumberColumn(np.int64, (1,)).converted(values)
    except BadValueError as error:
        raise error.within(f"{name}, column 'episode_index'", kind="bad_column", file=name) from None
    return numbers if is_null is None else np.where(is_null, -1, numbers)


def episode_runs(parquet: RowFile) -> Runs:
    episodes = episode_indexes(parquet.read(["episode_index"])["episode_index"], parquet.name)
    starts = np.flatnonzero(np.diff(episodes, prepend=episodes[:1] - 1))
    order = episodes[starts].argsort(kind="stable")
    return Runs(episodes[starts][order], starts[order], np.diff(starts, append=len(episodes))[order])


def count_rows(files: Files, episodes: IntArray, positions: IntArray) -> IntArray:
    """How many rows the named data files have of the entries at these positions, or -1."""
    counts, numbers = np.full(len(positions), -1), files.of_episode[positions]
    for number in np.unique(numbers).tolist():
        with suppress(BadValueError, MissingFileError):  # Reading those episodes reports it.
            runs, here = episode_runs(files.rows(number)), numbers == number
            before, (first, stop) = np.append(0, runs.counts.cumsum()), runs.spans(episodes[positions[here]])
            counts[here] = np.where(stop > first, before[stop] - before[first], -1)
    return counts
