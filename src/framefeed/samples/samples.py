"""Samples over any source: their windows, the padding of those, and the frames that they need."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices
from framefeed.cache.frames import FrameCache
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Request
from framefeed.engine.store import FrameStore
from framefeed.errors import BadValueError
from framefeed.pixels.draws import Draws
from framefeed.pixels.output import OutputBuffer
from framefeed.samples.camera import CameraSpec
from framefeed.samples.indices import BatchIndices, Offsets
from framefeed.samples.mapping import ColumnForm, ColumnMapping, Columns
from framefeed.samples.source import SampleSource, StreamShare
from framefeed.samples.windows import VaryingOffsets


class Blank(NamedTuple):
    """Planes of zeros, and the slots of the samples that have no such camera."""

    planes: NDArray[Any]
    slots: list[int]


class CameraWindows(NamedTuple):
    """One camera's part in a batch. Slot `sample * window_len + step` gets each frame.

    A mixture has several for one key: for each way in which its sources treat pictures, and for the blanks.
    """

    key: str
    camera: CameraSpec
    window_shape: tuple[int, ...]
    """The time axis, if there is one."""
    shares: list[StreamShare]
    describe: Callable[[int], tuple[int, str]]
    """A slot's episode and camera, for errors."""
    cache: FrameStore | None
    blank: Blank | None = None

    @property
    def window_len(self) -> int:
        return self.window_shape[0] if self.window_shape else 1

    def draws(self, indices: BatchIndices) -> Draws | None:
        augment = self.camera.pixels.augment
        return Draws(augment, self.key, indices.keys(), self.window_len) if augment else None

    def requests(self, output: OutputBuffer) -> list[Request]:
        return [
            Request(stream, ids, output, slots, self.describe, cache=self.cache)
            for stream, ids, slots in self.shares
        ]


@dataclass(frozen=True, eq=False)
class Samples:
    """A sample for each row of a source. This is the description that a helper process gets."""

    source: SampleSource
    cameras: Mapping[str, CameraSpec]
    steps: Mapping[str, IntArray]
    """For each key that has a window, its offsets in rows."""
    cache: FrameCache | None
    varying: Mapping[str, VaryingOffsets] = field(default_factory=dict)
    """For the keys whose offsets vary by sample."""
    mapping: ColumnMapping | None = None
    token: int = field(default_factory=lambda: uuid4().int, init=False)
    """What helpers know it by. A copy gets its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.cameras, self.steps, self.cache, self.varying, self.mapping)

    @property
    def has_draws(self) -> bool:
        """Whether a sample that comes twice differs."""
        return bool(self.varying) or any(camera.pixels.augment for camera in self.cameras.values())

    @cached_property
    def gathered_forms(self) -> Mapping[str, ColumnForm]:
        """Those of the columns that the user's functions get."""
        forms = {}
        for key in (key for key in self.source.column_keys if key != "task"):
            empty = self.source.column(key, np.empty(0, np.int64))
            follows = key if key in self.steps else None
            shape, dtype = (empty.shape[1:], empty.dtype) if isinstance(empty, np.ndarray) else ((), None)
            zeros = (
                np.flatnonzero(self.steps[key] == 0).tolist() if follows and key not in self.varying else []
            )
            forms[key] = ColumnForm(self.window_shape(key), shape, dtype, follows, next(iter(zeros), None))
        return forms | {
            f"{k}_steps": ColumnForm((), self.steps[k].shape, np.dtype(np.int64)) for k in self.varying
        }

    @property
    def forms(self) -> Mapping[str, ColumnForm]:
        """Those of the items' columns."""
        return self.mapping.forms if self.mapping and self.mapping.functions else self.gathered_forms

    def mapped(self, mapping: ColumnMapping, forms: Mapping[str, ColumnForm] | None = None) -> Self:
        """The same samples under these functions, whose input has `forms`, or else the gathered ones."""
        assert mapping.trial
        features, rows = mapping.trial
        inputs = mapping.inputs(self._gathered(BatchIndices(rows)), rows)
        mapping = mapping.probed(inputs, forms or self.gathered_forms, features)
        for key in mapping.layout.keys() & self.cameras.keys():
            cause = f"{mapping.name}: the function of map_columns gives {key!r}, which is a camera."
            raise BadValueError(cause, kind="bad_function", remedy="Choose another name.")
        return replace(self, mapping=mapping)

    def without_windows(self) -> Self:
        return replace(self, steps={}, varying={})

    def over_episode(self, length: int) -> "Samples":
        """Samples that have only cameras, each with a window of this many frames."""
        cameras = {key: replace(each, keeps_single_step=True) for key, each in self.cameras.items()}
        return Samples(
            self.source.narrowed(()), cameras, dict.fromkeys(cameras, np.arange(length)), self.cache
        )

    def with_offsets(self, indices: BatchIndices) -> BatchIndices:
        """These rows, with the offsets that vary by sample. The user's functions run here."""
        if not self.varying:
            return indices
        source, drawn = self.source, {}
        episodes = source.episodes_of(
            checked_indices(indices.rows, int(source.edges[-1]), source.name, "sample")
        )
        first, stop = source.edges[episodes], source.edges[episodes + 1]
        for key, each in self.varying.items():
            if id(each) not in drawn:
                drawn[id(each)] = each.of(
                    indices.rows - first, stop - first, indices.keys(), len(self.steps[key])
                )
        return indices._replace(offsets={(0, key): drawn[id(each)] for key, each in self.varying.items()})

    def finished(self, columns: Columns, rows: IntArray, *, with_pads: bool = False) -> Columns:
        """Gathered columns after the user's functions. `with_pads` restores any pads that those dropped."""
        if not self.mapping:
            return columns
        inputs = self.mapping.inputs(columns, rows)
        result = self.mapping.result(inputs, len(rows))
        if not with_pads:
            return result
        return (
            {k: v for k, v in columns.items() if k.endswith("_is_pad")}
            | result
            | self.mapping.pads(inputs, result)
        )

    def sample_columns(self, indices: BatchIndices) -> Columns:
        """The items' columns, with no picture read."""
        return self.finished(self._gathered(indices), indices.rows)

    def inputs(self, indices: BatchIndices) -> Columns:
        """The columns that the user's functions get."""
        columns = self._gathered(indices)
        return self.mapping.inputs(columns, indices.rows) if self.mapping else columns

    def _gathered(self, indices: BatchIndices) -> Columns:
        return self.gather(indices.rows, self.with_offsets(indices).offsets, with_frames=False)[0]

    def cameras_by_source(self) -> list[tuple[int | None, Mapping[str, CameraSpec]]]:
        """Each source's `dataset_index`, which is None outside a mixture, and its cameras."""
        return [(None, self.cameras)]

    def streams_of(self, rows: IntArray) -> list[Stream]:
        return [share.stream for each in self.gather(rows, with_columns=False)[1] for share in each.shares]

    def describe(self, key: str, rows: IntArray, window_len: int, slot: int) -> tuple[int, str]:
        return int(self.source.episode_numbers[self.source.episodes_of(rows[slot // window_len])]), key

    def window_shape(self, key: str) -> tuple[int, ...]:
        """The time axis of a camera or a column, if it has one."""
        if key not in self.steps:
            return ()
        length, camera = len(self.steps[key]), self.cameras.get(key)
        return (length,) if length > 1 or camera is None or camera.keeps_single_step else ()

    def sample_bytes(self, held: Collection[str], without: Collection[str] = ()) -> int:
        """About what a sample's pictures take, with those of the `held` cameras not yet converted."""
        return 1 + sum(
            len(self.steps.get(key, [0])) * camera.frame_bytes(is_held=key in held)
            for key, camera in self.cameras.items()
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
        """The columns of these samples, with a row for each, and the frames that they need.

        Without `offsets`, any that vary by sample are taken to be 0.
        """
        source = self.source
        episodes = source.episodes_of(checked_indices(rows, int(source.edges[-1]), source.name, "sample"))
        source.load(episodes)
        first_rows, stop_rows = source.edges[episodes], source.edges[episodes + 1]
        windows, pads, columns = {}, {}, {}
        drawn = {key: offsets[0, key] for key in self.varying} if offsets is not None else {}
        for key, steps in {**self.steps, **drawn}.items():
            windows[key], pads[f"{key}_is_pad"] = window_rows(rows, steps, first_rows, stop_rows)
        if with_columns:
            columns = {key: source.column(key, windows.get(key, rows)) for key in source.column_keys}
            if not source.is_bare:
                columns |= pads | {"task": source.tasks(rows, episodes)}
            columns |= {f"{key}_steps": each.copy() for key, each in drawn.items()}
        cameras = []
        for key, camera in self.cameras.items() if with_frames else ():
            window = windows.get(key, rows[:, None])
            length, shape = window.shape[1], self.window_shape(key)
            shares = list(source.frames(key, window.reshape(-1), np.repeat(episodes, length)))
            describe = partial(self.describe, key, rows, length)
            cameras.append(CameraWindows(key, camera, shape, shares, describe, self.cache))
        return columns, cameras


def window_rows(
    rows: IntArray, steps: IntArray, first_rows: IntArray, stop_rows: IntArray
) -> tuple[IntArray, NDArray[np.bool_]]:
    """Each sample's window, held inside its episode by repeating the edge, and where that happened."""
    wanted = rows[:, None] + steps
    held = np.minimum(np.maximum(wanted, first_rows[:, None]), stop_rows[:, None] - 1)
    return held, held != wanted
