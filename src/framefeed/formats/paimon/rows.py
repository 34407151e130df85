"""Which rows a snapshot has of each episode. A deletion leaves holes, and changes no other table."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.arguments import IntArray
from framefeed.columns.kinds import arrow_to_numpy
from framefeed.formats.lerobot_base.episodes import ROW_RANGE, EpisodeList
from framefeed.formats.lerobot_base.files import bad_metadata
from framefeed.formats.lerobot_base.libraries import TableRows
from framefeed.formats.paimon.snapshot import ROW_ID, Snapshot


class PaimonRows(TableRows):
    """The rows of the listed episodes, in order. A position counts them from 0, and so skips deleted ones.

    It keeps one entry for each run of rows whose `index` and row id both count up.
    """

    def __init__(self, snapshot: Snapshot, listed: EpisodeList) -> None:
        self.name, self.is_remote, self.schema = snapshot.name, snapshot.is_remote, snapshot.schema
        self._snapshot = snapshot
        self.require(["episode_index", "index"])
        for refusal in listed.number_faults(["episode_index", *ROW_RANGE], np.arange(len(listed))):
            raise refusal
        numbers, entries, of_entry = np.unique(listed.numbers("episode_index"), True, True)
        firsts, stops = (listed.numbers(column)[entries] for column in ROW_RANGE)

        episodes, indexes, row_ids, counts = _runs(snapshot)
        stored, at = int(counts.sum()), numbers.searchsorted(episodes).clip(None, len(numbers) - 1)
        begins, ends = np.maximum(indexes, firsts[at]), np.minimum(indexes + counts, stops[at])
        order = np.lexsort((begins, at, firsts[at]))
        order = order[((numbers[at] == episodes) & (begins < ends))[order]]
        at, begins, ends = at[order], begins[order], ends[order]
        self._row_ids = (row_ids - indexes)[order] + begins
        self._edges = np.append(0, (ends - begins).cumsum())
        super().__init__(int(self._edges[-1]))
        chosen = hashlib.sha256(self._row_ids.tobytes() + self._edges.tobytes()).hexdigest()
        self.identity = f"{self.name}@{snapshot.digest[:32]}:{chosen[:32]}"
        steps = np.where(at[1:] == at[:-1], begins[1:] - ends[:-1], 0)
        if (steps < 0).any():
            cause = f" has two rows with index {begins[1:][steps.argmin()]}"
            raise bad_metadata(self.name, cause, "Delete one, or open an earlier tag.", "wrong_rows")

        self.holes: IntArray = self._edges[1:-1][steps > 0]
        """The positions that follow deleted rows within an episode."""
        self.unlisted = stored - self.length
        self.deleted = int((stops - firsts).clip(0).sum()) - self.length
        lengths = np.bincount(at, ends - begins, len(numbers)).astype(np.int64)
        starts, by_first = np.empty_like(lengths), firsts.argsort(kind="stable")
        starts[by_first] = lengths[by_first].cumsum() - lengths[by_first]
        self.is_renumbered = bool(self.deleted or (starts != firsts).any())
        ranges = {"length": lengths, ROW_RANGE[0]: starts, ROW_RANGE[1]: starts + lengths}
        self.ranges = {column: values[of_entry] for column, values in ranges.items()}
        """For each entry of the list of episodes, those columns in positions."""

    def take(self, columns: Sequence[str], positions: IntArray) -> Any:
        runs = self._edges.searchsorted(positions, "right") - 1
        return self._snapshot.take(columns, self._row_ids[runs] + positions - self._edges[runs])

    def _read(self, columns: Sequence[str], first: int, stop: int) -> Any:
        return self.take(columns, np.arange(first, stop))


def _runs(snapshot: Snapshot) -> IntArray:
    """Each run's episode, first `index`, first row id and length. Rows that lack a number are in none."""
    found = [np.empty((4, 0), np.int64)]
    for batch in snapshot.batches(columns := ["episode_index", "index", ROW_ID]):
        whole = batch.select(columns).drop_null()
        if any(not pa.types.is_integer(column.type) for column in whole.columns):
            cause = ": its episode_index and index must be integers"
            raise bad_metadata(snapshot.name, cause, "Import the dataset again.", "bad_column")
        values = [arrow_to_numpy(column) for column in whole.columns]
        found.append(_joined(np.stack([*values, np.ones(len(whole), np.int64)])))
    return _joined(np.concatenate(found, axis=1))


def _joined(runs: IntArray) -> IntArray:
    episodes, indexes, row_ids, counts = runs
    is_new = np.ones(len(counts), bool)
    is_new[1:] = (
        (np.diff(episodes) != 0) | (np.diff(indexes) != counts[:-1]) | (np.diff(row_ids) != counts[:-1])
    )
    joined: IntArray = runs[:, is_new]
    joined[3] = np.diff((counts.cumsum() - counts)[is_new], append=counts.sum())
    return joined
