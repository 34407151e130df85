"""The source protocol, and samples over any source: windows, their padding, and the frames that they need."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices
from framefeed.cache.frames import FrameCache
from framefeed.codecs.stream import Stream
from framefeed.engine.plan import group_edges
from framefeed.engine.read import Request
from framefeed.engine.store import FrameStore
from framefeed.pixels.convert import PixelFormat, Size
from framefeed.pixels.draws import Draws
from framefeed.pixels.output import OutputBuffer
from framefeed.samples.indices import BatchIndices
from framefeed.samples.windows import window_rows


class StreamShare(NamedTuple):
    """The frames that one stream has for some of the rows asked for, and those rows' positions."""

    stream: Stream
    frame_ids: IntArray
    slots: IntArray


class SampleSource(ABC):
    """Episodes of rows: all that a format implements. Both are numbered from 0, whatever the format's own.

    Thread-safe. It is pickled for helper processes, so it must hold nothing that a user made or may change.
    """

    name: str
    edges: IntArray
    """Each episode's first row, and then the number of rows."""
    episode_numbers: IntArray
    """What errors call each episode."""
    column_keys: Collection[str]
    is_remote: bool
    resident_bytes: int = 0
    """About the most that it comes to keep in each process that reads it, such as columns and indexes."""
    is_bare: bool = False
    """Whether items have only its columns and cameras: no task, and no pads, since every window fits."""

    @property
    def is_all_remote(self) -> bool:
        """A mixture `is_remote` if any of its sources is."""
        return self.is_remote

    def load(self, episodes: IntArray) -> None:  # noqa: B027
        """Called before rows of these episodes are asked for."""

    @abstractmethod
    def column(self, key: str, rows: IntArray) -> Any:
        """A fresh array that begins with the shape of `rows`, or lists for values that are not numbers.

        No rows need no `load`, and tell the column's shape and type.
        """

    @abstractmethod
    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]: ...

    @abstractmethod
    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        """Each row's frame, stream by stream. `episodes` has each row's episode."""


def places_by_value(values: IntArray) -> list[IntArray]:
    """The positions that have each value, by rising value."""
    order = values.argsort(kind="stable")
    edges = group_edges(values[order]).tolist()
    return [order[begin:end] for begin, end in pairwise(edges)]


@dataclass(frozen=True)
class CameraSpec:
    pixels: PixelFormat
    stored_size: Size
    """As the source declares it. Only estimates of memory and work rest on it."""
    keeps_single_step: bool = False
    """Whether a window of one frame has a time axis. In lerobot, that of an image does, and a video's not."""

    @property
    def is_depth(self) -> bool:
        return self.pixels.content == "depth"

    def frame_bytes(self, *, is_held: bool) -> int:
        """About what a frame takes when it is held as YUV or planes, or else when it is finished."""
        pixels = self.pixels.before_augment if is_held else self.pixels
        height, width = pixels.size or (pixels.shrink[1] if pixels.shrink else self.stored_size)
        as_planes = pixels.size or pixels.adjustment or self.keeps_single_step
        held_bits = 16 if self.is_depth else 24 if as_planes else 12
        bits = (1 if self.is_depth else 3) * (32 if pixels.to_float else 8)
        return max(1, height * width * (held_bits if is_held else bits) // 8)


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

    def episodes_of(self, rows: IntArray) -> IntArray:
        return self.source.edges.searchsorted(rows, "right") - 1

    def describe(self, key: str, rows: IntArray, window_len: int, slot: int) -> tuple[int, str]:
        return int(self.source.episode_numbers[self.episodes_of(rows[slot // window_len])]), key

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
        episodes = self.episodes_of(checked_indices(rows, int(source.edges[-1]), source.name, "sample"))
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
            cameras.append(CameraWindows(key, camera, shape, shares, describe, self.cache or None))
        return columns, cameras
