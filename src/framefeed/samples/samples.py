"""Samples over any source: their windows, the padding of those, and the frames that they need."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices
from framefeed.cache.frames import FrameCache
from framefeed.engine.engine import Request
from framefeed.engine.store import FrameStore
from framefeed.pixels.draws import Draws
from framefeed.pixels.output import OutputBuffer
from framefeed.samples.camera import CameraSpec
from framefeed.samples.indices import BatchIndices
from framefeed.samples.source import SampleSource, StreamShare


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

    def draws(self, picks: BatchIndices) -> Draws | None:
        augment = self.camera.pixels.augment
        return Draws(augment, self.key, picks.keys(), self.window_len) if augment else None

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
    token: int = field(default_factory=lambda: uuid4().int)
    """What helpers know it by. A copy gets its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self.source, self.cameras, self.steps, self.cache)

    @property
    def is_augmented(self) -> bool:
        return any(camera.pixels.augment for camera in self.cameras.values())

    def describe(self, key: str, rows: IntArray, window_len: int, slot: int) -> tuple[int, str]:
        return int(self.source.episode_numbers[self.source.episodes_of(rows[slot // window_len])]), key

    def window_shape(self, key: str) -> tuple[int, ...]:
        """The time axis of a camera or a column, if it has one."""
        if key not in self.steps:
            return ()
        length, camera = len(self.steps[key]), self.cameras.get(key)
        return (length,) if length > 1 or camera is None or camera.keeps_single_step else ()

    def sample_bytes(self, held: Collection[str]) -> int:
        """About what a sample's pictures take, with those of the `held` cameras not yet converted."""
        return 1 + sum(
            len(self.steps.get(key, [0])) * camera.frame_bytes(is_held=key in held)
            for key, camera in self.cameras.items()
        )

    def gather(
        self, rows: IntArray, *, with_columns: bool = True
    ) -> tuple[dict[str, Any], list[CameraWindows]]:
        """The columns of these samples, with a row for each, and the frames that they need."""
        source = self.source
        episodes = source.episodes_of(checked_indices(rows, int(source.edges[-1]), source.name, "sample"))
        source.load(episodes)
        first_rows, stop_rows = source.edges[episodes], source.edges[episodes + 1]
        windows, pads, columns = {}, {}, {}
        for key, steps in self.steps.items():
            windows[key], pads[f"{key}_is_pad"] = window_rows(rows, steps, first_rows, stop_rows)
        if with_columns:
            columns = {key: source.column(key, windows.get(key, rows)) for key in source.column_keys}
            if not source.is_bare:
                columns |= pads | {"task": source.tasks(rows, episodes)}
        cameras = []
        for key, camera in self.cameras.items():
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
