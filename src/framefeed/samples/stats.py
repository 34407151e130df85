"""Statistics: computed from a source's columns and pictures in bounded memory, or pooled from parts."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.counters import Counters
from framefeed.engine.engine import Engine, Request
from framefeed.errors import BadValueError
from framefeed.pixels.convert import unit_floats
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import Stats
from framefeed.samples.source import SampleSource
from framefeed.samples.spans import Spans

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# The most values that are read at once, and that are kept for the quantiles: of one column, and of all.
CHUNK_VALUES = 1 << 20
KEPT_VALUES = 1 << 23
ALL_KEPT_VALUES = 1 << 26
_MAX_CHUNK_ROWS = 1 << 16
SAMPLED_FRAMES = 100
_FRAMES_AT_ONCE = 4
_SAMPLED_SIDE = 128
_ROUNDING = 1e-6


def column_stats(source: SampleSource, rows: Spans) -> Stats:
    """Of each column of numbers with a fixed shape. A row counts as often as it is given.

    Quantiles are exact while a column's values fit `KEPT_VALUES`, and else those of a random sample of its
    rows that does, which is the same in every run.
    """
    return {key: tally.stats() for key, tally in tally_columns(source, rows).items()}


def tally_columns(source: SampleSource, rows: Spans, share: float = 1) -> dict[str, "Tally"]:
    """Read these rows, and keep values for the quantiles in this `share` of the memory."""
    order = rows.firsts.argsort()  # So that each part of the table is read once.
    spans = Spans.between(rows.firsts[order], (rows.firsts + rows.lengths)[order])
    total = spans.size
    forms = {key: source.column(key, np.empty(0, np.int64)) for key in source.column_keys}
    forms = {key: form for key, form in forms.items() if isinstance(form, np.ndarray)}
    room = int(share * min(KEPT_VALUES, ALL_KEPT_VALUES // max(1, len(forms))))
    tallies = {key: Tally(form, total, room) for key, form in forms.items() if np.prod(form.shape[1:])}
    widest = max((tally.width for tally in tallies.values()), default=1)
    step = max(1, min(_MAX_CHUNK_ROWS, CHUNK_VALUES // widest))
    for begin in range(0, total, step):
        chunk = spans.at(np.arange(begin, min(begin + step, total)))[0]
        source.load(np.unique(source.episodes_of(chunk)))
        for key, tally in tallies.items():
            tally.add(source.column(key, chunk))
    return {key: tally for key, tally in tallies.items() if tally.count}


class Tally:
    """The running statistics of one column."""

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


def source_stats(
    source: SampleSource,
    cameras: Mapping[str, CameraSpec],
    decode_parallelism: int | None,
    counters: Counters,
) -> Stats:
    """`meta.stats` for a format that stores none: the numbers of all rows, and the pixels of a few."""
    engine = Engine(decode_parallelism, counters)
    stats = column_stats(source, Spans.range(0, int(source.edges[-1])))
    for key, camera in cameras.items():
        frames = _sampled_pixels(source, key, camera, engine)
        if frames and (values := np.concatenate(frames, axis=1)).size:
            stats[key] = _by_channel(values) | {"count": np.array([len(frames)])}
    return stats


def _sampled_pixels(
    source: SampleSource, key: str, camera: CameraSpec, engine: Engine
) -> list[NDArray[np.float32]]:
    """(channels, pixels) of frames at their stored size, spread over all rows. Colour is from 0 to 1."""
    total, plain = int(source.edges[-1]), camera.shaped(None, False, None, False).pixels
    pixels = replace(plain, to_float=plain.to_float or unit_floats)
    spread = np.linspace(0, total - 1, min(total, SAMPLED_FRAMES)).round().astype(np.int64)
    found = []
    for rows in np.split(spread, range(_FRAMES_AT_ONCE, len(spread), _FRAMES_AT_ONCE)):
        output = engine.output(pixels, 1)
        with suppress(BadValueError):  # Damage is for the loader to raise, or to skip.
            shares = source.frames(key, rows, source.episodes_of(rows))
            engine.read([Request(stream, ids, output, slots) for stream, ids, slots in shares])
            for slot in range(len(rows)):
                frame = output.take(slot)[0]
                step = -(-max(frame.shape[1:]) // _SAMPLED_SIDE)
                values = frame[:, ::step, ::step].reshape(len(frame), -1)
                found.append(values[:, np.isfinite(values).all(0)])  # Float depth has NaN for no reading.
    return found


def _by_channel(values: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    stats = {
        "min": values.min(1),
        "max": values.max(1),
        "mean": values.mean(1, np.float64),
        "std": values.std(1, np.float64),
    }
    stats |= dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values()), axis=1)))
    return {name: each.astype(np.float64).reshape(-1, 1, 1) for name, each in stats.items()}


def weighted_quantiles(parts: Sequence[tuple[NDArray[Any], float]]) -> NDArray[Any]:
    """NumPy's quantiles of values that are repeated until each part has its number of samples."""
    values = np.concatenate([each for each, _ in parts], dtype=np.float64)
    repeats = np.repeat([count / len(each) for each, count in parts], [len(each) for each, _ in parts])
    order = values.argsort()
    if np.isnan(values[order[-1]]):
        return np.full(len(QUANTILES), np.nan)
    ends = np.cumsum(repeats[order] / min(1, repeats.min()))
    floors, rests = np.divmod(np.array(list(QUANTILES.values())) * (ends[-1] - 1), 1)
    places = ends.searchsorted([floors + _ROUNDING, floors + 1 + _ROUNDING]).clip(max=len(ends) - 1)
    low, high = values[order[places]]
    with np.errstate(invalid="ignore"):
        return np.asarray(low + (high - low) * rests)


def pooled(
    stats: Mapping[str, NDArray[Any]], weights: NDArray[Any], total: Any = 1
) -> dict[str, NDArray[Any]]:
    """The statistics of several parts together. The parts' own are stacked along the first axis.

    `weights` add up to `total` along that axis, or are all 0 for a value that no part has. Such a value gets
    statistics under which normalising leaves a zero at zero.
    """
    result = {}
    for name, stacked in stats.items():
        is_absent = np.broadcast_to(weights <= 0, stacked.shape)
        if side := _side(
            name
        ):  # Stored quantiles cannot be pooled exactly. Like lerobot, take the outermost.
            real = np.ma.masked_array(stacked, is_absent)
            result[name] = np.ma.filled(real.max(0) if side > 0 else real.min(0), side)
            continue
        if name == "std" and "mean" in stats:
            spread = stats["mean"] - (stats["mean"] * weights).sum(0) / total
            value = np.sqrt(((stacked**2 + spread**2) * weights).sum(0) / total)
        else:
            value = (stacked * weights).sum(0) / total
        result[name] = np.where(is_absent.all(0), name == "std", value)
    return result


def _side(name: str) -> int:
    """-1 for a lower bound, 1 for an upper one, and 0 for what is averaged, as the median is."""
    if quantile := re.fullmatch(r"q(\d\d)\d*", name):
        return int(np.sign(int(quantile[1]) - 50))
    return {"min": -1, "max": 1}.get(name, 0)
