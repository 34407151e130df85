"""`mixture.meta`: what a policy is built from, in the mixture's keys and lerobot's shapes.

Its statistics are the sources', merged by weight over the values that each really has.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import counted
from framefeed.mixture.forms import Column, corner
from framefeed.mixture.samples import MixedSource
from framefeed.samples.meta import (
    DatasetMetadata,
    Feature,
    Stats,
    camera_feature,
    column_feature,
    with_red_and_blue_swapped,
)
from framefeed.samples.population import Population
from framefeed.samples.spans import Spans
from framefeed.samples.stats import (
    QUANTILES,
    Tally,
    by_step,
    neutral,
    pooled,
    sample_stats,
    tally_samples,
    weighted_quantiles,
)

KeyStats = dict[str, NDArray[Any]]


class Weighted(NamedTuple):
    part: int
    weight: float
    stats: Stats
    """By the part's own keys."""


class Stretch(NamedTuple):
    """Rows of one part, by its own numbers, and about how many of an epoch's samples they give."""

    part: int
    rows: Spans
    samples: float


def stretches_of(source: MixedSource, population: Population) -> Iterator[Stretch]:
    for spans, count in zip(population.parts, population.counts):
        pieces = spans.cut(source.first_rows)
        numbers, lengths = source.parts_of(pieces.firsts), pieces.lengths
        for part in np.unique(numbers).tolist():
            firsts = pieces.firsts[numbers == part] - source.first_rows[part]
            rows = Spans.between(firsts, firsts + lengths[numbers == part])
            yield Stretch(part, rows, count * rows.size / spans.size)


def computed_stats(
    source: MixedSource, population: Population, weights: Sequence[float], per_step: bool
) -> Stats:
    """Those of its samples, when each part has its weight."""
    stretches = [each for each in stretches_of(source, population) if weights[each.part]]
    tallies = {
        part: tally_samples(
            source.parts[part].samples, rows, per_step, (weights[part] + 1 / len(stretches)) / 2
        )
        for part, rows, _ in stretches
    }
    stats = {}
    for key, column in source.columns.items():
        held = {n: own[name] for n, own in tallies.items() if (name := source.parts[n].keys.get(key)) in own}
        if held and column.dtype:
            steps = [
                _of_tallies(column, dict(zip(held, each)), weights, len(population))
                for each in zip(*held.values())
            ]
            stats[key] = by_step(steps, per_step and bool(column.window))
    return stats


def _of_tallies(
    column: Column, tallies: Mapping[int, Tally], weights: Sequence[float], samples: int
) -> KeyStats:
    stats = _merged(column, [(n, weights[n] * each.real_share, each.stats()) for n, each in tallies.items()])
    kept = [
        (
            column.aligned(n, each.kept, 0),
            np.atleast_1d(column.real(n)),
            weights[n] * each.real_share * samples,
        )
        for n, each in tallies.items()
        if each.count
    ]
    for place in np.ndindex(stats["mean"].shape):
        if real := [(values[place], count) for values, is_real, count in kept if is_real[place]]:
            for name, value in zip(QUANTILES, weighted_quantiles(real)):
                stats[name][place] = value
    return stats


def merged_stats(source: MixedSource, weighted: Sequence[Weighted]) -> Stats:
    """A key has the statistics that all its sources have. Those with no weight count for nothing."""
    merged = {}
    for key in (*source.columns, *source.views):
        column = source.columns.get(key)
        holders = [
            (part, weight, stats[own])
            for part, weight, stats in weighted
            if weight and (own := source.parts[part].keys.get(key)) in stats
        ]
        if holders and not (column and column.dtype is None):
            merged[key] = _merged(column, holders)
    return merged


def _merged(column: Column | None, holders: Sequence[tuple[int, float, KeyStats]]) -> KeyStats:
    """One column's, or one camera's, from each part's number, weight and statistics."""
    names = [name for name in holders[0][2] if all(name in stats for *_, stats in holders)]
    # Some writers give a depth camera's statistics three channels.
    sizes = (np.size(stats[name]) for *_, stats in holders for name in names if name != "count")
    shape = (column.shape or (1,)) if column else (max(sizes, default=1), 1, 1)
    values = {name: np.zeros((len(holders), *shape)) for name in names if name != "count"}
    weights = np.zeros((len(holders), *shape))
    for number, (part, weight, stats) in enumerate(holders):
        weights[number] = weight * (column.real(part) if column else 1)
        for name, stacked in values.items():
            own = np.asarray(stats[name], np.float64)
            if column:
                own_shape = column.own_shapes[part] or (1,)
                stacked[corner(number, own_shape)] = column.aligned(part, own.reshape(own_shape))
            else:
                stacked[number] = own.reshape(-1, 1, 1)
    total = weights.sum(0)
    merged = pooled(values, weights / np.where(total > 0, total, 1))
    if "count" in names:
        merged["count"] = np.array([sum(np.max(stats["count"]) for *_, stats in holders)])
    return merged


def _with_neutral(stats: Stats, whole: Stats) -> Stats:
    """One source's, with an entry for each of the mixture's keys that it lacks."""
    return stats | {key: neutral(each) for key, each in whole.items() if key not in stats}


class MixtureMetadata(DatasetMetadata):
    """A mixture's `meta`. Its `fps` is that of the source with the largest share."""

    def __init__(
        self,
        source: MixedSource,
        metas: Sequence[DatasetMetadata],
        shares: Sequence[float],
        within: Sequence[float],
    ) -> None:
        """`shares` is by source. Each part has its own meta, and its share `within` its source."""
        self._source, self._metas, self._shares, self._within = source, metas, shares, within
        self._weights = [shares[part.number] * share for part, share in zip(source.parts, within)]
        tasks = dict.fromkeys(task for meta in metas for task in meta.task_sentences)
        super().__init__({}, source.parts[int(np.argmax(self._weights))].fps, source.edges, list(tasks))
        keys = dict.fromkeys(key for part in source.parts for key in part.keys)
        for key in keys:
            declared = {
                number: meta.features[own]
                for number, (part, meta) in enumerate(zip(source.parts, metas))
                if (own := part.keys.get(key)) in meta.features
            }
            if declared:
                self.features[key] = (self._camera if key in source.views else self._column)(key, declared)
        self.features["dataset_index"] = column_feature("int64")

    def over(self, source: MixedSource, metas: Sequence[DatasetMetadata]) -> "MixtureMetadata":
        """That of the same shares of parts with other columns."""
        return MixtureMetadata(source, metas, self._shares, self._within)

    def _camera(self, key: str, declared: Mapping[int, Feature]) -> Feature:
        frame, (number, first) = self._source.views[key].frame, next(iter(declared.items()))
        is_depth = self._source.parts[number].cameras[key].is_depth
        return camera_feature(first["dtype"], frame.shape, frame.channels_last, is_depth)

    def _column(self, key: str, declared: Mapping[int, Feature]) -> Feature:
        """Its numbers keep their names if no source calls them otherwise."""
        column = self._source.columns[key]
        if column.dtype is None:
            return dict(next(iter(declared.values())))
        declared = {number: each for number, each in declared.items() if number not in column.orders}
        widest = declared[max(declared, key=column.own_shapes.__getitem__)].get("names")
        is_agreed = all(
            (names := each.get("names")) == widest
            or (isinstance(names, list) and isinstance(widest, list) and names == widest[: len(names)])
            for each in declared.values()
        )
        return column_feature(column.dtype.name, column.shape, widest if is_agreed else None)

    def _find_stats(self) -> Stats:
        """The sources' own, merged by weight."""
        return merged_stats(self._source, self._weighted(self._weights))

    @cached_property
    def stats_by_source(self) -> list[Stats]:
        """By `dataset_index`, padded like the items."""
        source, by_source = self._source, [list[Weighted]() for _ in self._shares]
        for each in self._weighted(self._within):
            by_source[source.parts[each.part].number].append(each)
        return [_with_neutral(merged_stats(source, each), self.stats) for each in by_source]

    def _weighted(self, weights: Sequence[float]) -> list[Weighted]:
        return [Weighted(n, weight, self._stats_by_part[n]) for n, weight in enumerate(weights)]

    @cached_property
    def _stats_by_part(self) -> list[Stats]:
        """Each part's. Those that it lacks, or that cannot be right, are computed from its rows."""
        parts, columns = self._source.parts, self._source.columns
        stored = [meta.stats for meta in self._metas]
        known = {
            key
            for part, stats in zip(parts, stored)
            for key, own in part.keys.items()
            if own in (stats or ()) and key in columns and columns[key].dtype is not None
        }
        own_stats = []
        for number, (part, stats) in enumerate(zip(parts, stored)):
            sizes = {
                own: {prod(columns[key].own_shapes[number])}
                if key in columns
                else {1, 3, self._source.views[key].frame.channels}
                for key, own in part.keys.items()
            }
            sound = {
                own: each
                for own, each in (stats or {}).items()
                if own in sizes and _is_sound(each, sizes[own])
            }
            if stats is None or any(part.keys[key] not in sound for key in known if key in part.keys):
                rows = Spans.range(0, int(part.samples.source.edges[-1]))
                sound = sample_stats(part.samples, rows, per_step=False) | sound
            for own, camera in part.samples.cameras.items():
                if own in sound and camera.is_swapped != (own in self._metas[number]._swapped):
                    sound[own] = with_red_and_blue_swapped(sound[own])
            own_stats.append(sound)
        return own_stats

    def __repr__(self) -> str:
        counts = f"{counted(self.total_episodes, 'episode')}, {counted(self.total_frames, 'frame')}"
        return f"MixtureMetadata({counted(len(self._shares), 'source')}, {counts})"


def _is_sound(stats: Mapping[str, Any], sizes: set[int]) -> bool:
    """Whether stored statistics are finite, and each has one of these numbers of values."""
    arrays = {name: np.asarray(values, np.float64) for name, values in stats.items()}
    return all(
        np.isfinite(each).all() and (name == "count" or each.size in sizes) for name, each in arrays.items()
    )
