"""Statistics of a source's columns over any of its rows, in one pass and in bounded memory."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.samples.samples import Samples
from framefeed.samples.spans import Spans

Stats: TypeAlias = dict[str, dict[str, NDArray[Any]]]
"""By key, and then by name, as in lerobot's meta/stats.json."""

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# The most values that are read at once, and that are kept for the quantiles: of one column, and of all.
CHUNK_VALUES = 1 << 20
KEPT_VALUES = 1 << 23
ALL_KEPT_VALUES = 1 << 26
_MAX_CHUNK_ROWS = 1 << 16


def compute_stats(samples: Samples, rows: Spans) -> Stats:
    """Of each column of numbers with a fixed shape. A row counts as often as it is given.

    Quantiles are exact while a column's values fit `KEPT_VALUES`, and else those of a random sample of its
    rows that does, which is the same in every run.
    """
    return {key: tally.stats() for key, tally in tally_columns(samples, rows).items()}


def tally_columns(samples: Samples, rows: Spans, share: float = 1) -> dict[str, "Tally"]:
    """In this `share` of the memory."""
    order = rows.firsts.argsort()  # So that each part of the table is read once.
    spans = Spans.between(rows.firsts[order], (rows.firsts + rows.lengths)[order])
    source, total = samples.source, spans.size
    forms = {key: source.column(key, np.empty(0, np.int64)) for key in source.column_keys}
    forms = {key: form for key, form in forms.items() if isinstance(form, np.ndarray)}
    room = int(share * min(KEPT_VALUES, ALL_KEPT_VALUES // max(1, len(forms))))
    tallies = {key: Tally(form, total, room) for key, form in forms.items() if np.prod(form.shape[1:])}
    widest = max((tally.width for tally in tallies.values()), default=1)
    step = max(1, min(_MAX_CHUNK_ROWS, CHUNK_VALUES // widest))
    for begin in range(0, total, step):
        chunk = spans.at(np.arange(begin, min(begin + step, total)))[0]
        source.load(np.unique(samples.episodes_of(chunk)))
        for key, tally in tallies.items():
            tally.add(source.column(key, chunk))
    return {key: tally for key, tally in tallies.items() if tally.count}


class Tally:
    """One column's."""

    def __init__(self, form: NDArray[Any], rows: int, room: int) -> None:
        self._shape, self.width = form.shape[1:] or (1,), int(np.prod(form.shape[1:]))
        self.count = 0
        self._origin = np.zeros(self.width)
        """The first row. Counted from zero, values that lie far from it would lose their spread."""
        self._mean, self._squares = np.zeros(self.width), np.zeros(self.width)
        self._least, self._most = np.full(self.width, np.inf), np.full(self.width, -np.inf)
        # By dimension, since each is then sorted by itself.
        self._kept = np.empty((self.width, max(1, min(rows, room // self.width))), form.dtype)
        self._random = np.random.RandomState(0)

    def add(self, column: Any) -> None:
        """A list has None for each row with no value, and those are left out."""
        if isinstance(column, list):
            column = [each for each in column if each is not None]
        if not (count := len(column)):
            return
        given = np.reshape(column, (count, self.width)).T
        self._keep(given)
        values, total = given.astype(np.float64, order="C"), self.count + count
        self._least, self._most = (
            np.minimum(self._least, values.min(1)),
            np.maximum(self._most, values.max(1)),
        )
        if not self.count:
            self._origin = np.nan_to_num(values[:, 0], posinf=0, neginf=0)
        with np.errstate(invalid="ignore"):
            values -= self._origin[:, None]
            mean = values.mean(1)
            values -= mean[:, None]
            shift = mean - self._mean
            self._squares += np.einsum("ij,ij->i", values, values) + shift**2 * (self.count * count / total)
            self._mean += shift * (count / total)
        self.count = total

    def _keep(self, values: NDArray[Any]) -> None:
        """Reservoir sampling: each row so far is as likely as any other to be among those kept."""
        room = self._kept.shape[1]
        free = min(max(0, room - self.count), values.shape[1])
        self._kept[:, self.count : self.count + free] = values[:, :free]
        seen = np.arange(self.count + free, self.count + values.shape[1]) + 1
        places = (self._random.random_sample(len(seen)) * seen).astype(np.int64)
        (chosen,) = (places < room).nonzero()
        self._kept[:, places[chosen]] = values[:, free + chosen]

    @property
    def kept(self) -> NDArray[Any]:
        """All rows' values, or a random sample's, along the last axis."""
        return self._kept[:, : self.count].reshape(*self._shape, -1)

    def stats(self) -> dict[str, NDArray[Any]]:
        kept, shares = self._kept[:, : self.count], list(QUANTILES.values())
        step = max(1, CHUNK_VALUES // kept.shape[1])
        with np.errstate(invalid="ignore"):
            parts = [
                np.quantile(kept[at : at + step].astype(np.float64), shares, axis=1, overwrite_input=True)
                for at in range(0, self.width, step)
            ]
        std = np.sqrt(self._squares / self.count)
        stats = {"min": self._least, "max": self._most, "mean": self._origin + self._mean, "std": std}
        stats |= dict(zip(QUANTILES, np.concatenate(parts, axis=1)))
        shaped = {name: values.reshape(self._shape) for name, values in stats.items()}
        return shaped | {"count": np.array([self.count])}
