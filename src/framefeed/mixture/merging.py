"""A mixture's statistics: its sources', merged by weight over the values that each really has."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.mixture.forms import Column, corner
from framefeed.mixture.samples import MixedSource
from framefeed.samples.meta import Stats
from framefeed.samples.population import Population
from framefeed.samples.spans import Spans
from framefeed.samples.stats import (
    QUANTILES,
    Tally,
    by_step,
    neutral,
    pooled,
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
    stats = _merged(column, [(n, weights[n] * bool(each.count), each.stats()) for n, each in tallies.items()])
    kept = [
        (column.aligned(n, each.kept, 0), np.atleast_1d(column.real(n)), weights[n] * samples)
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


def with_neutral(stats: Stats, whole: Stats) -> Stats:
    """One source's, with an entry for each of the mixture's keys that it lacks."""
    return stats | {key: neutral(each) for key, each in whole.items() if key not in stats}
