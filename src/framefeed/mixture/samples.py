"""The samples of several sources, whose rows lie end to end. This is what a mixture's helpers get."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices
from framefeed.counters import Counters
from framefeed.executor import map_parallel
from framefeed.mixture.forms import Column, Shape, View, corner, labels_of
from framefeed.mixture.parts import Part
from framefeed.samples.array_column import check_widening
from framefeed.samples.camera import CameraSpec
from framefeed.samples.indices import BatchIndices, Offsets
from framefeed.samples.mapping import ColumnForm, ColumnMapping, Columns
from framefeed.samples.samples import Blank, CameraWindows, Samples
from framefeed.samples.source import SampleSource, StreamShare, places_by_value
from framefeed.samples.spans import edges_of

_REMOTE_SOURCES_AT_ONCE = 16


class Group(NamedTuple):
    """The positions that one part has among some rows, and its own numbers for those rows."""

    part: int
    places: IntArray
    rows: IntArray


class MixedSource(SampleSource):
    def __init__(
        self,
        name: str,
        parts: Sequence[Part],
        columns: Mapping[str, Column],
        views: Mapping[str, View],
        renames: Sequence[Mapping[str, str | None]],
        counters: Counters,
    ) -> None:
        self.renames = renames
        """By `dataset_index`, the mixture's `rename`."""
        self.name, self.parts, self.columns, self.views = name, parts, columns, views
        self.labels = labels_of(parts, columns, views)
        made = {
            key
            for part in parts
            for key, own in part.keys.items()
            if part.samples.mapping or own not in part.samples.source.column_keys
        }
        self.column_keys = [key for key in columns if key not in made]
        sources = [part.samples.source for part in parts]
        self.first_rows = edges_of([int(each.edges[-1]) for each in sources])
        self._first_episodes = edges_of([len(each.edges) - 1 for each in sources])
        edges = [each.edges[:-1] + first for each, first in zip(sources, self.first_rows)]
        self.edges = np.concatenate([*edges, self.first_rows[-1:]])
        self.episode_numbers = np.concatenate([each.episode_numbers for each in sources])
        self.is_remote = any(each.is_remote for each in sources)
        self.rows_a_frame = max(each.rows_a_frame for each in sources)
        self.is_bare = all(each.is_bare for each in sources)
        self.resident_bytes = sum({id(each): each.resident_bytes for each in sources}.values())
        self._counters = counters
        self._count_reads()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state
        self._count_reads()

    def _count_reads(self) -> None:
        for part in self.parts:
            part.counters._report_reads_to(self._counters)

    def parts_of(self, rows: IntArray) -> IntArray:
        return self.first_rows.searchsorted(rows, "right") - 1

    def stretches_of(self, episode: int) -> IntArray:
        """The sources' own numbers repeat, so episodes count through all of them."""
        return np.arange(len(self.episode_numbers))[episode : episode + 1]

    def changed(
        self, parts: Sequence[Part], columns: Mapping[str, Column], views: Mapping[str, View]
    ) -> Self:
        return type(self)(self.name, parts, columns, views, self.renames, self._counters)

    def groups(self, rows: IntArray) -> list[Group]:
        numbers = self.parts_of(rows)
        own = rows - self.first_rows[numbers]
        return [Group(int(numbers[at[0]]), at, own[at]) for at in places_by_value(numbers) if len(at)]

    def load(self, episodes: IntArray) -> None:
        for part, places, _ in self.groups(self.edges[episodes]):
            self.parts[part].samples.source.load(episodes[places] - self._first_episodes[part])

    def column(self, key: str, rows: IntArray) -> Any:
        pieces = [
            (group, part.samples.source.column(part.keys[key], group.rows))
            for group in self.groups(rows.reshape(-1))
            if key in (part := self.parts[group.part]).keys
        ]
        values = merged(key, self.columns[key], (), rows.size, pieces)
        if isinstance(values, np.ndarray):
            return values.reshape(*rows.shape, *values.shape[1:])
        return (
            values
            if rows.ndim == 1
            else [values[at : at + rows.shape[1]] for at in range(0, rows.size, rows.shape[1])]
        )

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        tasks = np.empty(len(rows), object)
        for part, places, own in self.groups(rows):
            tasks[places] = self.parts[part].samples.source.tasks(
                own, episodes[places] - self._first_episodes[part]
            )
        return list(tasks)

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterator[StreamShare]:
        """None for the rows of sources that lack the camera."""
        for number, places, own in self.groups(rows):
            if camera in (part := self.parts[number]).keys:
                own_episodes = episodes[places] - self._first_episodes[number]
                for share in part.samples.source.frames(part.keys[camera], own, own_episodes):
                    yield share._replace(slots=places[share.slots])

    def merge(self, rows: IntArray, groups: list[Group], gathered: list[Columns]) -> Columns:
        """The parts' gathered columns as one batch, after any functions of their own."""
        columns = {}
        numbers = self.parts_of(rows)
        labels: dict[str, NDArray[Any]] = {key: by_part[numbers] for key, by_part in self.labels.items()}
        pieces, tasks = defaultdict(list), np.full(len(rows), "", object)
        for group, own_columns in zip(groups, gathered):
            part = self.parts[group.part]
            own_columns = part.samples.finished(own_columns, group.rows, with_pads=True)
            for key, own in part.keys.items():
                if key in self.columns:
                    pieces[key].append((group, own_columns[own]))
                    column, mask = self.columns[key], own_columns.get(f"{own}_mask")
                    # An inner mixture's function may have dropped its mask, or made a key that has none.
                    if group.part in column.masks and mask is not None and _fits(mask, own_columns[own]):
                        alone = group._replace(places=np.arange(len(group.rows)))
                        mask = merged(key, column, column.window, len(group.rows), [(alone, mask)])
                        labels[f"{key}_mask"][group.places] = mask
                if f"{own}_is_pad" in own_columns and f"{key}_is_pad" in labels and part.has_window(key):
                    labels[f"{key}_is_pad"][group.places] = own_columns[f"{own}_is_pad"]
            tasks[group.places] = own_columns.get("task", "")
        for key, column in self.columns.items():
            columns[key] = values = merged(key, column, column.window, len(rows), pieces[key])
            if isinstance(values, list) and column.dtype is not None and f"{key}_mask" in labels:
                labels[f"{key}_mask"][[each is None for each in values]] = False
        return columns | labels | ({} if self.is_bare else {"task": tasks.tolist()})

    def merge_by_part(self, columns: Columns, rows: IntArray) -> Columns:
        """The same, from one dict whose keys begin with their part's number."""
        groups, by_part = self.groups(rows), defaultdict[int, Columns](dict)
        for name, values in columns.items():
            part, _, key = name.partition("/")
            by_part[int(part)][key] = values
        return self.merge(rows, groups, [by_part[each.part] for each in groups])

    def merge_one(self, part: int, columns: Columns, rows: IntArray) -> Columns:
        """The same, for a batch of one part's own rows."""
        return self.merge(rows + self.first_rows[part], [Group(part, np.arange(len(rows)), rows)], [columns])


def _fits(mask: NDArray[np.bool_], values: Any) -> bool:
    return isinstance(values, list) or mask.shape == values.shape


def merged(key: str, column: Column, window: Shape, count: int, pieces: Sequence[tuple[Group, Any]]) -> Any:
    """The parts' values in their places. Elsewhere numbers are zero, and other values None."""
    if column.dtype is None:
        listed: list[Any] = [None] * count
        for group, values in pieces:
            for place, value in zip(group.places.tolist(), values):
                listed[place] = value.copy() if isinstance(value, np.ndarray) else value
        return listed
    padded, nulls = np.zeros((count, *window, *column.shape), column.dtype), set[int]()
    for (part, places, _), values in pieces:
        if isinstance(values, list):  # Some of its rows have no value.
            is_null = np.array([each is None for each in values])
            nulls.update(places[is_null].tolist())
            places, values = places[~is_null], np.array([each for each in values if each is not None])
        if values.dtype != padded.dtype:
            check_widening(values, padded.dtype, f"The mixture's {key!r}")
        values = column.aligned(part, values) if len(values) else values
        if values.shape[1:] == padded.shape[1:]:
            padded[places] = values
        else:
            shape = (*window, *column.own_shapes[part])
            padded[corner(places, shape)] = values.reshape(len(places), *shape)
    return [None if n in nulls else padded[n, ...].copy() for n in range(count)] if nulls else padded


@dataclass(frozen=True, eq=False)
class MixedSamples(Samples):
    """Each part gathers its own samples, with its own windows, and they are dealt into one batch.

    `cameras` and `cache` serve only for estimates: each part has its own.
    """

    source: MixedSource

    @classmethod
    def of(cls, source: MixedSource) -> Self:
        cameras, steps = dict[str, CameraSpec](), dict[str, IntArray]()
        for part in source.parts:
            for key, camera in part.cameras.items():
                cameras[key] = min(cameras.get(key, camera), camera, key=lambda each: prod(each.stored_size))
            steps |= {
                key: part.samples.steps[own] for key, own in part.keys.items() if own in part.samples.steps
            }
        cache = next((part.samples.cache for part in source.parts if part.samples.cache), None)
        # The users' functions never run in a helper, so the merge after them must wait too.
        is_mapped = any(part.samples.mapping for part in source.parts)
        mapping = ColumnMapping(source.name, (), source.merge_by_part) if is_mapped else None
        return cls(source, cameras, steps, cache, mapping=mapping)

    @property
    def has_draws(self) -> bool:
        return any(part.samples.has_draws for part in self.source.parts)

    @cached_property
    def gathered_forms(self) -> Mapping[str, ColumnForm]:
        return {
            key: ColumnForm(each.window, each.shape, each.dtype, key if each.window else None, each.present)
            for key, each in self.source.columns.items()
        }

    @cached_property
    def _has_varying(self) -> bool:
        return any(part.samples.varying for part in self.source.parts)

    def without_windows(self) -> Self:
        source = self.source
        parts = [part.with_samples(part.samples.without_windows(), part.keys) for part in source.parts]
        keys = {key for part in parts for key in part.keys}
        columns = {
            key: each._replace(window=(), present=None) for key, each in source.columns.items() if key in keys
        }
        return self.of(
            source.changed(parts, columns, {k: v._replace(window=()) for k, v in source.views.items()})
        )

    def over_episode(self, length: int) -> Samples:
        source = self.source
        parts = [part.with_samples(part.samples.over_episode(length), part.keys) for part in source.parts]
        return self.of(
            source.changed(parts, {}, {k: v._replace(window=(length,)) for k, v in source.views.items()})
        )

    def with_offsets(self, indices: BatchIndices) -> BatchIndices:
        if not self._has_varying:
            return indices
        source, offsets = self.source, {}
        for part, places, rows in source.groups(
            checked_indices(indices.rows, int(source.edges[-1]), source.name, "sample")
        ):
            # Sources number their rows alike, so each gets a seed of its own.
            own = indices.part(places)
            own = own._replace(rows=rows, seed=own.seed + (int(source.first_rows[part]) << 64))
            for (_, key), drawn in source.parts[part].samples.with_offsets(own).offsets.items():
                offsets[part, key] = np.zeros((len(indices.rows), drawn.shape[1]), np.int64)
                offsets[part, key][places] = drawn
        return indices._replace(offsets=offsets)

    def cameras_by_source(self) -> list[tuple[int | None, Mapping[str, CameraSpec]]]:
        return [(part.number, part.cameras) for part in self.source.parts]

    def sample_bytes(self, held: Any, without: Any = ()) -> int:
        parts = self.source.parts
        return 1 + sum(
            prod(view.window)
            * max(
                parts[n].samples.cameras[parts[n].keys[key]].frame_bytes(is_held=key in held)
                for n in view.frames
            )
            for key, view in self.source.views.items()
            if key not in without
        )

    def gather(
        self,
        rows: IntArray,
        offsets: Offsets | None = None,
        *,
        with_columns: bool = True,
        with_frames: bool = True,
    ) -> tuple[dict[str, Any], list[CameraWindows]]:
        source = self.source
        groups = source.groups(rows := checked_indices(rows, int(source.edges[-1]), source.name, "sample"))

        def gather(group: Group) -> tuple[Columns, list[CameraWindows]]:
            own = offsets and {
                (0, k): v[group.places] for (part, k), v in offsets.items() if part == group.part
            }
            samples = source.parts[group.part].samples
            return samples.gather(group.rows, own, with_columns=with_columns, with_frames=with_frames)

        gathered = map_parallel("sources", _REMOTE_SOURCES_AT_ONCE if source.is_remote else 1, gather, groups)
        columns = {}
        if with_columns and self.mapping and self.mapping.before:
            columns = {
                f"{group.part}/{k}": v for group, (own, _) in zip(groups, gathered) for k, v in own.items()
            }
        elif with_columns:
            columns = source.merge(rows, groups, [each[0] for each in gathered])
        by_key = [{each.key: each for each in cameras} for _, cameras in gathered]
        keys = source.views if with_frames else ()
        return columns, [each for key in keys for each in self._windows(key, rows, groups, by_key)]

    def _windows(
        self, key: str, rows: IntArray, groups: list[Group], gathered: list[dict[str, CameraWindows]]
    ) -> Iterator[CameraWindows]:
        """Parts that treat the camera's pictures alike share one."""
        view, blanks = self.source.views[key], list[int]()
        length, alike = prod(view.window), dict[Any, CameraWindows]()
        describe = partial(self.describe, key, rows, length)
        for (part, places, _), by_key in zip(groups, gathered):
            slots = (places[:, None] * length + np.arange(length)).reshape(-1) if length > 1 else places
            if part not in view.frames:
                blanks += slots.tolist()
                continue
            own = by_key[self.source.parts[part].keys[key]]
            if (windows := alike.get(kind := (own.camera, own.cache))) is None:
                windows = alike[kind] = CameraWindows(key, own.camera, view.window, [], describe, own.cache)
            windows.shares.extend(StreamShare(stream, ids, slots[at]) for stream, ids, at in own.shares)
        yield from alike.values()
        if blanks:
            blank = Blank(view.frame.blank_planes(), blanks)
            yield CameraWindows(key, view.frame.blank_camera, view.window, [], describe, None, blank)
