"""What a command or a check was pointed at, and all that the commands ask of it.

`kinds/` has an adapter for each kind of source, and `opening.py` chooses among them. They are the one place
outside their own packages that looks behind `Video`, `Episode` and the datasets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.stream import Stream
from framefeed.counters import Counters
from framefeed.dataset.dataset import Dataset
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, counted
from framefeed.formats.lerobot.videos import Matching
from framefeed.samples.samples import Samples
from framefeed.storage.read_only import lies_in
from framefeed.storage.source import Access
from framefeed.tools.reels import Reel
from framefeed.video.stream import TimedStream
from framefeed.video.video import Video

VIDEO_CAMERA = "video"
DEFAULT_MATCHING = Matching("time", 1e-4)


@dataclass(frozen=True)
class Reading:
    """How the user asked for the source to be read."""

    cameras: Sequence[str] | None = None
    storage_options: Mapping[str, Any] | None = None
    revision: str | None = None
    matching: Matching = DEFAULT_MATCHING
    decode_parallelism: int | None = None

    @property
    def access(self) -> Access:
        return Access(storage_options=self.storage_options)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that every reader takes."""
        return {"storage_options": self.storage_options, "decode_parallelism": self.decode_parallelism}


class Footage(NamedTuple):
    """What one camera holds. A figure is None if only opening every file would tell."""

    frames: int | None
    fps: float | None
    files: int | None
    streams: Iterator[Stream]


class Scene(NamedTuple):
    """One episode, as people look at it."""

    reels: list[Reel]
    episode: int | None = None
    titles: Sequence[str] = ()
    start_ns: int = 0
    """What the reels' times are counted from."""
    frame: int | None = None
    """The sample that was asked for, as a frame of the first reel."""


class Part(ABC):
    """One source of a mixture."""

    name: str
    rename: Mapping[str, str]
    """From its keys to the mixture's, where they differ."""

    @property
    @abstractmethod
    def subject(self) -> "Subject":
        """Opens it, or raises."""


class Subject(ABC):
    """Its `cameras` are those that the user chose, or else all."""

    kind: str
    """What reports call it."""
    noun: str
    """What messages call it."""
    parts: Sequence[Part] = ()
    cameras: list[str]

    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading
        self.engine = Engine(reading.decode_parallelism, Counters())

    def shares(self) -> list[float]:
        """Each part's, of the samples. It raises if they cannot be read together."""
        return []

    def part(self, number: int | None) -> "Subject":
        """That source of a mixture, or else the whole."""
        if number is None:
            return self
        if not self.parts:
            self.refuse("--dataset-index", number, "mixtures")
        if number >= len(self.parts):
            raise BadValueError(f"{self.name} has no source {number}. It has 0 to {len(self.parts) - 1}.")
        return self.parts[number].subject

    def facts(self) -> dict[str, Any]:
        return {}

    def headline(self) -> str:
        return f"{self.kind}, {counted(len(self.cameras), 'camera')}"

    @abstractmethod
    def footage(self, camera: str, most_files: int | None) -> Footage:
        """With that many of its streams at most, spread evenly."""

    @abstractmethod
    def scene(self, episode: int | None) -> Scene:
        """Of this episode, or else the first."""

    def scenes(self, episode: int | None, sample: int | None) -> list[Scene]:
        """What a sheet shows. With an episode, `sample` counts within it."""
        if sample is not None and episode is None:
            episode, sample = self.place_of_sample(sample)
        return [self.scene(episode)._replace(frame=sample)]

    def place_of_sample(self, sample: int) -> tuple[int | None, int]:
        """Its episode, and its frame within that."""
        return None, sample

    @property
    def places(self) -> list[str]:
        """The files and folders that it is read from."""
        return [self.name]

    def require_cameras(self) -> None:
        if not self.cameras:
            raise BadValueError(
                f"{self.name} has no cameras that can be read.",
                kind="no_cameras",
                file=self.name,
                remedy="Give a source that has pictures.",
            )

    def refuse(self, option: str, value: object, where: str = "datasets") -> None:
        """For an option that this kind has no use for, if it was given."""
        if value is not None:
            raise BadValueError(f"{option} is for {where}, and {self.name} is a {self.noun}.")

    def refuse_lerobots_options(self) -> None:
        self.refuse("A revision", self.reading.revision, "LeRobot datasets")
        self.refuse_frames_by()

    def refuse_frames_by(self) -> None:
        frames_by = self.reading.matching.frames_by
        self.refuse("frames_by", None if frames_by == "time" else frames_by, "LeRobot datasets")

    def check_output(self, path: Path) -> None:
        if any(lies_in(path, place) for place in self.places):
            raise BadValueError(
                f"{path} lies in the source or in a dataset, which are never written to. Pass --output."
            )


class Trainable(Subject):
    """A subject that a dataset reads."""

    @abstractmethod
    def dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        """Samples of the last `window` frames of each camera, and the next `actions` actions if it has any.

        They are NumPy's uint8. `options` are the arguments that all datasets share.
        """

    @property
    @abstractmethod
    def colour_cameras(self) -> list[str]: ...


def samples_of(dataset: Dataset) -> Samples:
    return dataset._sample_spec


def stream_of(video: Video) -> TimedStream:
    return video._stream


def rows_of(dataset: Dataset, samples: IntArray) -> IntArray:
    """Those of its source that these sample numbers mean, in the first epoch."""
    return dataset._population.rows(samples)


def spread(count: int, most: int | None) -> IntArray:
    """At most that many of the numbers below `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, min(count, most or count)).round().astype(np.int64))
