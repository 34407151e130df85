"""The samples of several sources, whose rows lie end to end. This is what a mixture's helpers get."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices
from framefeed.counters import Counters
from framefeed.executor import map_parallel
from framefeed.mixture.forms import Column, Shape, View, corner, labels_of
from framefeed.mixture.parts import Part
from framefeed.samples.camera import CameraSpec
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
        self.column_keys = list(columns)
        sources = [part.samples.source for part in parts]
        self.first_rows = edges_of([int(each.edges[-1]) for each in sources])
        self._first_episodes = edges_of([len(each.edges) - 1 for each in sources])
        edges = [each.edges[:-1] + first for each, first in zip(sources, self.first_rows)]
        self.edges = np.concatenate([*edges, self.first_rows[-1:]])
        self.episode_numbers = np.concatenate([each.episode_numbers for each in sources])
        self.is_remote = any(each.is_remote for each in sources)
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

    @property
    def is_all_remote(self) -> bool:
        return all(part.samples.source.is_remote for part in self.parts)

    def parts_of(self, rows: IntArray) -> IntArray:
        return self.first_rows.searchsorted(rows, "right") - 1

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
        values = merged(self.columns[key], (), rows.size, pieces)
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


def merged(column: Column, window: Shape, count: int, pieces: Sequence[tuple[Group, Any]]) -> Any:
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
        values = column.aligned(part, values) if len(values) else values
        if values.shape[1:] == padded.shape[1:]:
            padded[places] = values
        else:
            shape = (*window, *column.own_shapes[part])
            padded[corner(places, shape)] = values.reshape(len(places), *shape)
    return [None if n in nulls else padded[n, ...].copy() for n in range(count)] if nulls else padded


class MixedSamples(Samples):
    """Each part gathers its own samples, with its own windows, and they are dealt into one batch.

    `cameras` and `cache` serve only for estimates: each part has its own.
    """

    source: MixedSource

    def __init__(self, source: MixedSource) -> None:
        cameras, steps = dict[str, CameraSpec](), dict[str, IntArray]()
        for part in source.parts:
            for key, camera in part.cameras.items():
                cameras[key] = min(cameras.get(key, camera), camera, key=lambda each: prod(each.stored_size))
            steps |= {
                key: part.samples.steps[own] for key, own in part.keys.items() if own in part.samples.steps
            }
        cache = next((part.samples.cache for part in source.parts if part.samples.cache), None)
        super().__init__(source, cameras, steps, cache)

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedSamples, (self.source,)

    @property
    def is_augmented(self) -> bool:
        return any(part.samples.is_augmented for part in self.source.parts)

    def sample_bytes(self, held: Any) -> int:
        parts = self.source.parts
        return 1 + sum(
            prod(view.window)
            * max(
                parts[n].samples.cameras[parts[n].keys[key]].frame_bytes(is_held=key in held)
                for n in view.frames
            )
            for key, view in self.source.views.items()
        )

    def gather(
        self, rows: IntArray, *, with_columns: bool = True
    ) -> tuple[dict[str, Any], list[CameraWindows]]:
        source = self.source
        groups = source.groups(rows := checked_indices(rows, int(source.edges[-1]), source.name, "sample"))
        gathered = map_parallel(
            "sources",
            _REMOTE_SOURCES_AT_ONCE if source.is_remote else 1,
            lambda group: source.parts[group.part].samples.gather(group.rows, with_columns=with_columns),
            groups,
        )
        columns = self._columns(rows, groups, [each[0] for each in gathered]) if with_columns else {}
        by_key = [{each.key: each for each in cameras} for _, cameras in gathered]
        return columns, [each for key in source.views for each in self._windows(key, rows, groups, by_key)]

    def _columns(self, rows: IntArray, groups: list[Group], gathered: list[dict[str, Any]]) -> dict[str, Any]:
        source, columns = self.source, {}
        numbers = source.parts_of(rows)
        labels: dict[str, NDArray[Any]] = {key: by_part[numbers] for key, by_part in source.labels.items()}
        pieces, tasks = defaultdict(list), np.full(len(rows), "", object)
        for group, own_columns in zip(groups, gathered):
            part = source.parts[group.part]
            for key, own in part.keys.items():
                if key in source.columns:
                    pieces[key].append((group, own_columns[own]))
                if own in part.samples.steps and not part.samples.source.is_bare:
                    labels[f"{key}_is_pad"][group.places] = own_columns[f"{own}_is_pad"]
            tasks[group.places] = own_columns.get("task", "")
        for key, column in source.columns.items():
            columns[key] = values = merged(column, column.window, len(rows), pieces[key])
            if isinstance(values, list) and column.dtype is not None and f"{key}_mask" in labels:
                labels[f"{key}_mask"][[each is None for each in values]] = False
        return columns | labels | ({} if source.is_bare else {"task": tasks.tolist()})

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
