"""Where the list of episodes puts each one in a camera's videos."""

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.formats.lerobot.metadata import Metadata


def offset_columns(meta: Metadata, camera: str) -> list[str]:
    """Those that an episode needs in order to be found. A lone episode may do without them."""
    columns = [f"videos/{camera}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]
    is_lone = len(meta.episodes) == 1
    return [each for each in columns if meta._v3 and (not is_lone or each in meta.episodes.column_names)]


class Offsets:
    """Of all episodes with frames, chosen or not. A place counts them by file, and then by `from_s`."""

    def __init__(self, meta: Metadata, camera: str, files: IntArray) -> None:
        episodes, self.fps, self.name = meta.episodes, meta.fps, meta.episodes._name

        def times(name: str, default: float) -> NDArray[np.float64]:
            column = f"videos/{camera}/{name}"
            has_it = meta._v3 and column in episodes.column_names
            return episodes._times(column) if has_it else np.full(len(episodes), default)

        from_s, lengths = times("from_timestamp", 0.0), episodes._numbers("length")
        order = np.lexsort((from_s, files))
        order = order[(lengths[order] > 0) & ~np.isnan(from_s[order])]
        self.place_of_episode = np.full(len(episodes), -1)
        """By position in `meta.episodes`."""
        self.place_of_episode[order] = np.arange(len(order))
        self.numbers, self.lengths = episodes._numbers("episode_index")[order], lengths[order]
        self.files, self.from_s, self.to_s = files[order], from_s[order], times("to_timestamp", np.nan)[order]
        # Each of to_timestamp and the length may be the wrong one. Unlike `minimum`, these skip a NaN.
        by_length_s = self.from_s + self.lengths / self.fps
        to_s = np.where(self.to_s > self.from_s, self.to_s, np.nan)
        self.least_end_s, self.most_end_s = np.fmin(to_s, by_length_s), np.fmax(to_s, by_length_s)
        self.misfits = np.abs(self.to_s - by_length_s) * self.fps > 0.75
        """Whether the span from `from_s` to `to_s` is too long or too short for the rows."""

        self.file_rows: IntArray = np.bincount(self.files, self.lengths).astype(np.int64)
        self.first_frames: IntArray = self.lengths.cumsum() - self.lengths
        """Each episode's first frame, if its file has one frame for each row."""
        self.first_frames -= (self.file_rows.cumsum() - self.file_rows)[self.files]

        joins = np.flatnonzero(np.diff(self.files) == 0)
        gaps_s = self.from_s.copy()
        gaps_s[joins + 1] -= self.least_end_s[joins]
        is_tangled = self.misfits | (np.abs(gaps_s) * self.fps > 0.75)
        is_shuffled = np.isin(self.files, self.files[joins[np.diff(self.numbers)[joins] < 0]])
        self.is_ordered = ~(is_shuffled & np.isin(self.files, self.files[is_tangled]))
        """Whether the order of its file's episodes is known: they go by number, or their spans tile it."""
        self.swapped_with = self._swaps()
        """The place of the episode that lies where this one's number would put it and the reverse, or -1."""
        self.limit_s = self._limits(joins)
        """The time from which frames surely belong to another episode."""

    def _swaps(self) -> IntArray:
        places, others = np.arange(len(self.numbers)), self.numbers.argsort()
        # Within one file, spans of different lengths say which is whose.
        is_told_apart = (self.files[others] == self.files) & (self.lengths[others] != self.lengths)
        return np.where((others != places) & (others[others] == places) & ~is_told_apart, others, -1)

    def _limits(self, joins: IntArray) -> NDArray[np.float64]:
        limit_s, steps_s = np.full(len(self.files), np.inf), np.diff(self.from_s)[joins]
        limit_s[joins[steps_s > 0]] = self.from_s[joins[steps_s > 0] + 1]
        np.fmax(limit_s, self.to_s, out=limit_s)
        # An episode that starts where another does, and so spans more than its rows, has lost its offset.
        tied = joins[(steps_s == 0) & (np.abs(np.diff(self.to_s)[joins]) > 0)]
        suspects = np.concatenate([tied, tied + 1])
        too_long = (self.to_s - self.from_s) * self.fps > self.lengths + 1.5
        limit_s[suspects[too_long[suspects]]] = -np.inf
        limit_s -= 0.25 / self.fps
        return limit_s

    def of_file(self, place: int) -> slice:
        """The places of the episodes that share this one's file."""
        file = int(self.files[place])
        return slice(*self.files.searchsorted([file, file + 1]).tolist())
