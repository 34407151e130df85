"""`mixture.meta`: what a policy is built from, in the mixture's keys and lerobot's shapes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from framefeed.errors import counted
from framefeed.mixture.merging import Weighted, merged_stats, with_neutral
from framefeed.mixture.samples import MixedSource
from framefeed.samples.meta import DatasetMetadata, Feature, Stats, camera_feature, column_feature
from framefeed.samples.spans import Spans
from framefeed.samples.stats import sample_stats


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
        return [with_neutral(merged_stats(source, each), self.stats) for each in by_source]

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
