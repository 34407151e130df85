"""A mixture's statistics: its sources', merged by weight over the values that each really has."""

from collections.abc import Iterator, Sequence
from operator import lt
from typing import NamedTuple

import numpy as np

from framefeed.mixture.forms import corner
from framefeed.mixture.samples import MixedSource
from framefeed.samples.meta import Stats
from framefeed.samples.population import Population
from framefeed.samples.spans import Spans
from framefeed.samples.stats import QUANTILES, pooled, tally_columns, weighted_quantiles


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


def computed_stats(source: MixedSource, population: Population, weights: Sequence[float]) -> Stats:
    """Those of its samples, when each part has its weight."""
    stretches = [each for each in stretches_of(source, population) if weights[each.part]]
    tallies = {
        part: tally_columns(source.parts[part].samples.source, rows, (weights[part] + 1 / len(stretches)) / 2)
        for part, rows, _ in stretches
    }
    stats = merged_stats(
        source,
        [
            Weighted(n, weights[n], {key: each.stats() for key, each in own.items()})
            for n, own in tallies.items()
        ],
    )
    for key, by_name in stats.items():
        kept = [
            (source.columns[key].aligned(part, tallies[part][own].kept, 0), weights[part] * len(population))
            for part in tallies
            if (own := source.parts[part].keys.get(key)) in tallies[part]
        ]
        for place in np.ndindex(by_name["mean"].shape):
            if real := [(each[place], count) for each, count in kept if all(map(lt, place, each.shape))]:
                for name, value in zip(QUANTILES, weighted_quantiles(real)):
                    by_name[name][place] = value
    return stats


def merged_stats(source: MixedSource, weighted: Sequence[Weighted]) -> Stats:
    """A key has the statistics that all its sources have. Those with no weight count for nothing."""
    merged = {}
    for key in (*source.columns, *source.views):
        column = source.columns.get(key)
        holders = [
            (each, each.stats[own])
            for each in weighted
            if each.weight and (own := source.parts[each.part].keys.get(key)) in each.stats
        ]
        if not holders or (column and column.dtype is None):
            continue
        names = [name for name in holders[0][1] if all(name in stats for _, stats in holders)]
        # Some writers give a depth camera's statistics three channels.
        sizes = (np.size(stats[name]) for _, stats in holders for name in names if name != "count")
        shape = (column.shape or (1,)) if column else (max(sizes, default=1), 1, 1)
        values = {name: np.zeros((len(holders), *shape)) for name in names if name != "count"}
        weights = np.zeros((len(holders), *shape))
        for number, (each, stats) in enumerate(holders):
            own_shape = (column.own_shapes[each.part] or (1,)) if column else shape
            place = corner(number, own_shape)
            weights[place] = each.weight
            for name, stacked in values.items():
                own_values = np.asarray(stats[name], np.float64)
                if column:
                    stacked[place] = column.aligned(each.part, own_values.reshape(own_shape))
                else:
                    stacked[place] = own_values.reshape(-1, 1, 1)
        total = weights.sum(0)
        merged[key] = pooled(values, weights / np.where(total > 0, total, 1))
        if "count" in names:
            merged[key]["count"] = np.array([sum(np.max(stats["count"]) for _, stats in holders)])
    return merged


def with_neutral(stats: Stats, whole: Stats) -> Stats:
    """One source's, with an entry for each of the mixture's keys that it lacks."""
    neutral = {
        key: pooled(
            {name: np.zeros_like(each[None]) for name, each in by_name.items() if name != "count"},
            np.zeros(1),
        )
        | ({"count": np.array([0])} if "count" in by_name else {})
        for key, by_name in whole.items()
        if key not in stats
    }
    return stats | neutral
