"""What a format implements: a source of samples, and a plain description of what that holds."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.cache.frames import Contents
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine, Request
from framefeed.engine.plan import group_edges
from framefeed.pixels.camera import Camera
from framefeed.pixels.convert import PixelFormat
from framefeed.samples.camera import CameraSpec
from framefeed.samples.mapping import UserFunction
from framefeed.samples.meta import DatasetMetadata, Feature, column_feature
from framefeed.samples.population import Population

OFFSET_TOLERANCE_S = 1e-4
INDEX_COLUMNS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
"""The columns that say where a row lies, under lerobot's names, with their types."""


class StreamShare(NamedTuple):
    """The frames that one stream has for some of the rows asked for, and those rows' positions."""

    stream: Stream
    frame_ids: IntArray
    slots: IntArray


class SampleSource(ABC):
    """Episodes of rows. Both are numbered from 0, whatever the format's own numbers are.

    Thread-safe. It is pickled for helper processes, so it must hold none of the user's functions.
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
    rows_a_frame: int = 1
    """About how many rows in turn take one frame, where a camera is slower than the rows."""
    is_bare: bool = False
    """Whether items have only its columns and cameras: no task, and no pads, since every window fits."""
    may_share_frames: bool = False
    """Whether two episodes may rightly have the same frames of one video."""
    added_keys: frozenset[str] = frozenset()
    """The columns that the user has added."""
    reopen: UserFunction | None = None
    """What opens it again, for a source that loads its columns together and checks their times."""

    def episodes_of(self, rows: IntArray) -> IntArray:
        return self.edges.searchsorted(rows, "right").astype(np.int64, copy=False) - 1

    def stretches_of(self, episode: int) -> IntArray:
        """The episodes here that have this number. There are several only where rows were deleted."""
        return np.flatnonzero(self.episode_numbers == episode)

    def narrowed(self, keys: Collection[str]) -> Self:
        """The same source with only those of its columns that are among `keys`. It reads no others."""
        narrowed: Self = self.reopen.call(keys=keys) if self.reopen else copy.copy(self)
        narrowed.column_keys = [key for key in self.column_keys if key in keys]
        return narrowed

    def for_seconds(self) -> Self:
        """The same source for windows in seconds. It refuses rows whose times contradict its fps."""
        source: Self = self.reopen.call(in_seconds=True) if self.reopen else copy.copy(self)
        source.column_keys = self.column_keys
        return source

    def load(self, episodes: IntArray) -> None:  # noqa: B027
        """Called before rows of these episodes are asked for."""

    @abstractmethod
    def column(self, key: str, rows: IntArray) -> Any:
        """A fresh array that begins with the shape of `rows`, or lists for values that are not numbers.

        An empty `rows` needs no `load`, and tells the column's shape and type.
        """

    @abstractmethod
    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]: ...

    @abstractmethod
    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        """Each row's frame, stream by stream. `episodes` has each row's episode."""

    def stored_order(self, camera: str) -> str:
        """The order in which the camera's decoder takes colours to be stored: "rgb" or "bgr"."""
        return "rgb"

    def adjusted(self, camera: str, spec: CameraSpec, given: Camera) -> CameraSpec:
        """One of its cameras under a `Camera`. The stored order may cost reads, so it is asked for last."""
        return spec.adjusted(given, self.stored_order(camera) if given.channels else "rgb")

    def first_shape(self, camera: str, engine: Engine) -> tuple[int, ...]:
        """The channels, height and width of the first row's picture, for files that do not declare them."""
        first, output = np.zeros(1, np.int64), engine.output(PixelFormat(), 1)
        shares = self.frames(camera, first, first)
        describe = lambda _: (int(self.episode_numbers[0]), camera)  # noqa: E731
        engine.read([Request(stream, ids, output, slots, describe) for stream, ids, slots in shares])
        return tuple(output.take(0).shape[1:])


class TaskRuns:
    """Each row's `task_index`, kept as runs of rows, since tasks seldom change within an episode."""

    def __init__(self, edges: IntArray, changes: Iterable[Iterable[tuple[int, str]]]) -> None:
        """For each episode, `changes` has each step at which the task changes, and the task from there on."""
        numbers: dict[str, int] = {}
        runs = [
            (first + step, numbers.setdefault(sentence, len(numbers)))
            for first, each in zip(edges.tolist(), changes)
            for step, sentence in each
        ]
        self._starts, self._numbers = np.array(runs, np.int64).T.copy()
        self.sentences = list(numbers)

    def __getitem__(self, rows: IntArray) -> Any:
        return self._numbers[self._starts.searchsorted(rows, "right") - 1]


class NumberedSource(SampleSource):
    """A source whose files lack `INDEX_COLUMNS`, which are worked out here. Without `fps` it has no times."""

    fps: float | None
    sentences: Sequence[str]
    """The distinct tasks, by `task_index`."""
    task_of_row: NDArray[np.int32] | TaskRuns

    @property
    def index_features(self) -> dict[str, Feature]:
        return {
            key: column_feature(each) for key, each in INDEX_COLUMNS.items() if self.fps or key != "timestamp"
        }

    def column(self, key: str, rows: IntArray) -> Any:
        if key == "task_index":
            return self.task_of_row[rows].astype(np.int64)
        if key == "episode_index":
            return self.episode_numbers[self.episodes_of(rows)]
        steps = rows - (0 if key == "index" else self.edges[self.episodes_of(rows)])
        return (steps / self.fps).astype(np.float32) if key == "timestamp" and self.fps else steps

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return list(map(self.sentences.__getitem__, self.task_of_row[rows].tolist()))


@dataclass(frozen=True, eq=False)
class Description:
    """All that `Dataset` knows of a format. The dataset's options have not been applied to it. Pickles."""

    format: str
    """The name of the format, for people."""
    source: SampleSource
    meta: DatasetMetadata
    cameras: Mapping[str, CameraSpec]
    """By their keys in the items, as they are stored."""
    contents: Contents
    """All that a frame cache could hold of it."""
    population: Population | None = None
    """The rows that are samples, if not all are."""
    steps: Mapping[str, IntArray] | None = None
    """The windows, if the format fixes them."""
    tolerance_s: float = OFFSET_TOLERANCE_S
    """How far an offset in `delta_timestamps` may lie from a whole number of rows."""
    unread_cameras: Mapping[str, str | None] = field(default_factory=dict)
    """The stored cameras that no item has under their own key, each with its new name if it has one."""
    assumed: str = ""
    """What was assumed of the pictures where the files cannot say. `info` and `show` state it."""


def places_by_value(values: IntArray) -> list[IntArray]:
    """The positions that have each value, by rising value."""
    order = values.argsort(kind="stable")
    edges = group_edges(values[order]).tolist()
    return [order[begin:end] for begin, end in pairwise(edges)]
