"""All that the commands and `ff.check` ask of a source.

`DatasetInspector` answers for any dataset. A format has an inspector of its own only if it has checks of its
own, or if its files can be looked at before they are a dataset, as a lone video or recording can.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray, one_of, seconds
from framefeed.codecs.stream import Stream
from framefeed.counters import Counters
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import chosen_cameras
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.inspection.report import Checker
from framefeed.inspection.streams import check_stream
from framefeed.inspection.tracks import EpisodeTracks
from framefeed.pixels.camera import Camera
from framefeed.storage.source import Access
from framefeed.video.stream import TimedStream


@dataclass(frozen=True)
class ReadOptions:
    """The options that every command and `ff.check` take. They mean what they do for `LeRobotDataset`."""

    cameras: Sequence[str] | None = None
    storage_options: Mapping[str, Any] | None = None
    revision: str | None = None
    frames_by: str = "time"
    tolerance_s: float = 1e-4
    decode_parallelism: int | None = None

    def __post_init__(self) -> None:
        one_of("frames_by", self.frames_by, "time", "time_only", "position")
        seconds("tolerance_s", self.tolerance_s)

    @property
    def access(self) -> Access:
        return Access(storage_options=self.storage_options)

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these options that the user changed from their defaults."""
        return {name: value for name in names if (value := getattr(self, name)) != getattr(ReadOptions, name)}

    @property
    def common(self) -> dict[str, Any]:
        """The arguments that every reader takes."""
        return self.given("storage_options", "decode_parallelism")


class CameraStreams(NamedTuple):
    """One camera's totals, and some of its streams. A total is None if only opening every file would tell."""

    frames: int | None
    fps: float | None
    files: int | None
    streams: Iterable[Stream]


class Inspector(ABC):
    """A source as the commands see it. It opens its parts one by one, so that a bad part hides no other."""

    kind: str
    """What reports call it: see `Report.kind`."""
    noun: str
    """What messages call it."""
    cameras: list[str]
    """The cameras that the user chose, or else all."""
    adjustments: Mapping[str, Camera] = {}
    """By camera, what a mixture changes of this source's pictures."""
    resized: Collection[str] = ()
    """The cameras whose pictures are brought to one size as they are read, so that mixed sizes do no harm."""
    assumed = ""
    """What was assumed of the pictures where the files cannot say."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options
        self.engine = Engine(options.decode_parallelism, Counters())
        self.locations = [name]
        """The files and folders that it is read from, which a command must not write into."""

    def headline(self) -> str:
        """The first line of `info`."""
        return f"{self.kind}, {counted(len(self.cameras), 'camera')}"

    def facts(self) -> dict[str, Any]:
        """What `info --json` says of the whole source."""
        return {}

    @abstractmethod
    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        """Open at most `limit` of a camera's streams, spread evenly."""

    @abstractmethod
    def episode(self, number: int | None) -> EpisodeTracks:
        """Open this episode, or else the first."""

    def locate_sample(self, sample: int) -> tuple[int | None, int]:
        """A sample's episode, and its frame within that."""
        return None, sample

    @abstractmethod
    def check(self, checker: Checker) -> list[int]:
        """Add the source's faults to `checker`, and give the numbers of the episodes that were checked."""

    def open_dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        """The dataset that `bench` reads: `window` frames of each camera, and `actions` steps of any action.

        Its pictures are NumPy's uint8. `options` are among those that every dataset takes.
        """
        raise BadValueError(f"{self.name} is a {self.noun}, and no dataset.")

    @property
    def colour_cameras(self) -> list[str]:
        return self.cameras

    def require_cameras(self) -> None:
        if not self.cameras:
            cause = f"{self.name} has no cameras that can be read."
            remedy = "Give a source that has pictures."
            raise BadValueError(cause, kind="no_cameras", file=self.name, remedy=remedy)

    def refuse(self, option: str, value: object, where: str = "datasets") -> None:
        """Raise if an option was given that this source has no use for."""
        if value is not None:
            raise BadValueError(f"{option} is for {where}, and {self.name} is a {self.noun}.")

    def refuse_dataset_options(self) -> None:
        self.refuse("A revision", self.options.revision, "LeRobot datasets")
        self.refuse("frames_by", self.options.given("frames_by") or None, "LeRobot datasets")


class StreamInspector(Inspector):
    """A lone video or recording: one episode with no rows, whose cameras each keep their own time."""

    def __init__(self, name: str, cameras: list[str], options: ReadOptions) -> None:
        super().__init__(name, options)
        self.cameras = chosen_cameras(options.cameras, cameras, name)
        self.refuse_dataset_options()

    @abstractmethod
    def stream(self, camera: str) -> TimedStream: ...

    def camera_streams(self, camera: str, limit: int | None) -> CameraStreams:
        stream = self.stream(camera)
        return CameraStreams(len(stream), frame_rate(stream), 1, [stream])

    def check(self, checker: Checker) -> list[int]:
        try:
            self.require_cameras()
        except FramefeedError as error:
            checker.add(error)
        for camera in self.cameras:
            try:
                self.check_camera(checker, camera)
            except FramefeedError as error:
                checker.add(error, camera)
        return [0]

    def check_camera(self, checker: Checker, camera: str) -> None:
        check_stream(checker, self.engine, camera, self.stream(camera))


def frame_rate(stream: TimedStream) -> float | None:
    span_s = int(np.ptp(stream.times_ns)) / 1e9
    return round((len(stream) - 1) / span_s, 3) if span_s else None


def spread(count: int, limit: int | None) -> IntArray:
    """At most `limit` of the numbers below `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, min(count, limit or count)).round().astype(np.int64))
