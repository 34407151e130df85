"""Statistics: computed from a source's columns and pictures in bounded memory, or pooled from parts."""

import copy
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.engine.engine import Engine, Request
from framefeed.errors import BadValueError
from framefeed.pixels.convert import unit_floats
from framefeed.samples.camera import CameraSpec
from framefeed.samples.indices import BatchIndices
from framefeed.samples.meta import DatasetMetadata, Feature, Stats
from framefeed.samples.samples import Samples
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
_CHUNKS_WORTH_A_BAR = 256

Tallies: TypeAlias = dict[str, list["Tally"]]
"""By key, a tally for each step of its window, or one for all."""


def column_stats(source: SampleSource, rows: Spans) -> Stats:
    """Of each stored column of numbers with a fixed shape. A row counts as often as it is given.

    Quantiles are exact while a column's values fit `KEPT_VALUES`, and else those of a random sample of its
    rows that does, which is the same in every run.
    """
    return {key: each.stats() for key, (each,) in _tally_rows(source, source.column_keys, rows, 1).items()}


def sample_stats(samples: Samples, rows: Spans, per_step: bool) -> Stats:
    """`compute_stats`: of the items' columns."""
    tallies, forms = tally_samples(samples, rows, per_step), samples.forms
    return {
        key: by_step([each.stats() for each in steps], per_step and bool(forms[key].window))
        for key, steps in tallies.items()
    }


def _derived_stats(samples: Samples, stored: DatasetMetadata) -> Stats:
    """`meta.stats` of a dataset with added or mapped columns. The others keep those of `stored`."""
    rows, own = stored._sample_rows or Spans.range(0, int(samples.source.edges[-1])), stored.stats
    tallies = tally_samples(samples, rows, False, with_stored=own is None)
    keys = {*samples.cameras, *(key for key, form in samples.forms.items() if form.dtype)}
    kept = {key: each for key, each in (own or {}).items() if key in keys}
    return copy.deepcopy(kept) | {key: each.stats() for key, (each,) in tallies.items()}


def derived_meta(
    stored: DatasetMetadata, samples: Samples, added: Mapping[str, Feature] | None = None
) -> DatasetMetadata:
    """The `meta` of samples with `added` or mapped columns, from that of the stored ones."""
    features = stored.features | dict(added or {})
    if samples.mapping:
        mapped, cameras = dict(samples.mapping.features), stored.camera_keys
        features = {key: each for key, each in features.items() if key in mapped or key in cameras} | mapped
    meta = copy.copy(stored)
    vars(meta).pop("stats", None)
    meta.features, meta._derived_stats = features, partial(_derived_stats, samples, stored)
    return meta


def by_step(stats: Sequence[Mapping[str, NDArray[Any]]], has_time_axis: bool) -> dict[str, NDArray[Any]]:
    if not has_time_axis:
        return dict(stats[0])
    return {
        name: (np.concatenate if name == "count" else np.stack)([each[name] for each in stats])
        for name in stats[0]
    }


def tally_samples(
    samples: Samples, rows: Spans, per_step: bool, share: float = 1, *, with_stored: bool = True
) -> Tallies:
    """A column that was added or changed counts over its window, without the padding. So does any window
    under `per_step`. Any other column counts by its stored rows.

    The values for the quantiles are kept in this `share` of the memory.
    """
    source, mapping = samples.source, samples.mapping
    forms = {key: form for key, form in samples.forms.items() if form.dtype and np.prod(form.shape)}
    # In a part of a mapped mixture, a key may have been renamed and padded on its way to the functions.
    wanted = {
        k
        for k, form in forms.items()
        if k in source.added_keys or (per_step and form.window) or (mapping and mapping.before)
    }
    tried = forms if mapping else {key: form for key, form in forms.items() if key in wanted}
    room, tallies = _room(share, len(tried)), Tallies()
    for key, form in tried.items():
        count, steps = (form.window[0], 1) if per_step and form.window else (1, max(form.window, default=1))
        tallies[key] = [
            Tally(np.empty((0, *form.shape), form.dtype), rows.size * steps, room // count)
            for _ in range(count)
        ]
    widest = max(
        (int(np.prod(form.window + form.shape)) for form in samples.gathered_forms.values()), default=1
    )
    for chunk in _chunks(rows, widest) if tried else ():
        columns = inputs = samples.inputs(BatchIndices(chunk))
        if mapping:
            columns = mapping.result({k: v.copy() for k, v in inputs.items()}, len(chunk))
            wanted |= {key for key in tried.keys() - wanted if not _is_same(columns[key], inputs.get(key))}
            columns |= mapping.pads(inputs, columns)
        for key, form in tried.items():
            _add_windows(tallies[key], columns[key], columns.get(f"{key}_is_pad"), bool(form.window))
    tallies = {
        key: each for key, each in tallies.items() if key in wanted and any(step.count for step in each)
    }
    stored = [key for key in source.column_keys if key in samples.forms and key not in wanted and with_stored]
    tallies |= _tally_rows(source, stored, rows, share)
    return {key: tallies[key] for key in forms if key in tallies}


def _is_same(values: Any, given: Any) -> bool:
    if isinstance(values, list) and isinstance(given, list):
        return all(one is other for one, other in zip(values, given))
    return isinstance(given, np.ndarray) and np.array_equal(values, given, equal_nan=True)


def _add_windows(tallies: list["Tally"], values: Any, is_pad: Any, has_window: bool) -> None:
    if not has_window:
        return tallies[0].add(values)
    if isinstance(values, list):  # Some samples have no value.
        has_value = [each is not None and not any(step is None for step in each) for each in values]
        values = np.array([each for each, has in zip(values, has_value) if has])
        is_pad = None if is_pad is None else is_pad[has_value]
    is_real = np.ones(values.shape[:2], bool) if is_pad is None else ~is_pad
    if len(tallies) == 1 and len(values):
        return tallies[0].add(values.reshape(is_real.size, -1).compress(is_real.reshape(-1), axis=0))
    for step, tally in enumerate(tallies if len(values) else ()):
        tally.add(values[:, step].compress(is_real[:, step], axis=0))


def _tally_rows(source: SampleSource, keys: Iterable[str], rows: Spans, share: float) -> Tallies:
    forms = {key: source.column(key, np.empty(0, np.int64)) for key in keys}
    forms = {key: form for key, form in forms.items() if isinstance(form, np.ndarray)}
    room = _room(share, len(forms))
    tallies = {key: Tally(form, rows.size, room) for key, form in forms.items() if np.prod(form.shape[1:])}
    for chunk in _chunks(rows, max(each.width for each in tallies.values())) if tallies else ():
        source.load(np.unique(source.episodes_of(chunk)))
        for key, tally in tallies.items():
            tally.add(source.column(key, chunk))
    return {key: [tally] for key, tally in tallies.items() if tally.count}


def _room(share: float, columns: int) -> int:
    return int(share * min(KEPT_VALUES, ALL_KEPT_VALUES // max(1, columns)))


def _chunks(rows: Spans, width: int) -> Iterator[IntArray]:
    """The rows in stored order, so that each part of a table is read once. On a terminal, many get a bar."""
    order = rows.firsts.argsort()
    spans = Spans.between(rows.firsts[order], (rows.firsts + rows.lengths)[order])
    step = max(1, min(_MAX_CHUNK_ROWS, CHUNK_VALUES // max(1, width)))
    begins: Iterable[int] = range(0, spans.size, step)
    if spans.size >= _CHUNKS_WORTH_A_BAR * step and sys.stderr.isatty():
        from rich.console import Console  # Late, since few programs need it.
        from rich.progress import track

        begins = track(begins, "Computing statistics", console=Console(stderr=True), transient=True)
    return (spans.at(np.arange(begin, min(begin + step, spans.size)))[0] for begin in begins)


class Tally:
    """The running statistics of one column."""

    def __init__(self, form: NDArray[Any], rows: int, room: int) -> None:
        self._shape, self.width = form.shape[1:] or (1,), int(np.prod(form.shape[1:]))
        self.count, self._rows = 0, rows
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
        self._least = np.minimum(self._least, values.min(1))
        self._most = np.maximum(self._most, values.max(1))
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
    def real_share(self) -> float:
        """The share of its rows that had a value, and were not padding."""
        return self.count / max(1, self._rows)

    @property
    def kept(self) -> NDArray[Any]:
        """All rows' values, or a random sample's, along the last axis."""
        return self._kept[:, : self.count].reshape(*self._shape, -1)

    def stats(self) -> dict[str, NDArray[Any]]:
        if not self.count:  # A step that is padding in every sample.
            return neutral(
                dict.fromkeys(["min", "max", "mean", "std", *QUANTILES, "count"], np.zeros(self._shape))
            )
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
        # Stored quantiles cannot be pooled exactly. Like lerobot, take the outermost.
        if side := _side(name):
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


def neutral(like: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Statistics of no values, with these names and shapes."""
    zeros = {name: np.zeros_like(each[None]) for name, each in like.items() if name != "count"}
    return pooled(zeros, np.zeros(1)) | ({"count": np.array([0])} if "count" in like else {})


def _side(name: str) -> int:
    """-1 for a lower bound, 1 for an upper one, and 0 for what is averaged, as the median is."""
    if quantile := re.fullmatch(r"q(\d\d)\d*", name):
        return int(np.sign(int(quantile[1]) - 50))
    return {"min": -1, "max": 1}.get(name, 0)
