"""`RecordingDataset`: training samples straight from MCAP recordings."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, one_of, seconds
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.engine.pixels import PixelFormat, unit_floats
from framefeed.engine.read import Request
from framefeed.errors import BadTypeError, BadValueError
from framefeed.loading.batch import CameraWindows, Gathered, StreamShare, describe_slot
from framefeed.loading.dataset import ImageSize, SampleDataset, sized_formats
from framefeed.loading.windows import window_rows, window_steps
from framefeed.recording.align import Aligned, Gap, Grid, align
from framefeed.recording.container import Container, warn
from framefeed.recording.features import FieldPath
from framefeed.recording.sampling import checked_fps
from framefeed.recording.stream import TopicStream, camera_topics
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access, ByteSpan, Location

DEFAULT_TOLERANCE_TICKS = 0.75
_OFFSET_TOLERANCE_S = 1e-4
_COUNTING_KEYS = ("frame_index", "episode_index", "index", "task_index")


class Span(NamedTuple):
    """Where an episode lies: its recording, its first sample's time on the clock, and its length."""

    recording: str
    start_ns: int
    samples: int


@dataclass(frozen=True)
class _DepthValues:
    """ROS's convention: whole numbers are millimetres, and floats are metres."""

    unit: str

    def __call__(self, plane: NDArray[Any], out: NDArray[np.float32]) -> None:
        out[...] = plane
        if plane.dtype.kind == "f" and self.unit == "mm":
            out *= 1000
        elif plane.dtype.kind != "f" and self.unit == "m":
            out /= 1000


class RecordingDataset(SampleDataset):
    """Cameras and numeric fields of MCAP recordings, aligned at `fps`, as items like `LeRobotDataset`'s.

    Each tick takes each topic's nearest message. Nothing is interpolated. Thread-safe, survives a fork,
    and pickles. The caller owns every array that it returns.

    Args, beyond those of `LeRobotDataset`:
        paths: One recording, or several.
        cameras: Topics, or a dict from item key to topic. The default is all of the first recording's.
        features: From item key to a path such as "/joint_states.position", or a list of paths to join.
        clock: "log" for when a message was recorded, or "capture" for the time that it carries.
        tolerance_s: How far from its tick a message may lie. The default is 0.75 / fps.
        on_gap: Where a topic has no usable message, "split" ends the episode, warns, and lists the place
            in `gaps`. "raise" refuses the recording.
        task: The items' `task`, for all recordings or as a list with one for each.
    """

    def __init__(
        self,
        paths: Location | Iterable[Location],
        fps: float,
        cameras: Sequence[str] | Mapping[str, str] | None = None,
        features: Mapping[str, str | Sequence[str]] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        *,
        clock: str = "log",
        tolerance_s: float | None = None,
        on_gap: str = "split",
        task: str | Sequence[str] = "",
        image_transforms: Callable[[Any], Any] | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        image_size: ImageSize = None,
        letterbox: bool = False,
        cache: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        decode_parallelism: int | None = None,
        array_type: str = "torch",
        device: Any = "cpu",
        hardware_decode: str = "auto",
    ) -> None:
        one_of("clock", clock, "log", "capture")
        one_of("on_gap", on_gap, "split", "raise")
        one_of("depth_output_unit", depth_output_unit, "mm", "m")
        checked_fps(fps)
        self.fps, self.clock, self.delta_timestamps = fps, clock, delta_timestamps
        self.tolerance_s = seconds(
            "tolerance_s", DEFAULT_TOLERANCE_TICKS / fps if tolerance_s is None else tolerance_s
        )
        locations = _listed(paths)
        tasks = [task] * len(locations) if isinstance(task, str) or not np.iterable(task) else list(task)
        if len(tasks) != len(locations) or not all(isinstance(each, str) for each in tasks):
            raise BadValueError(
                f"task must be a sentence, or one for each of the {len(locations)} recordings."
            )
        engine = Engine(decode_parallelism, Counters(), device, hardware_decode)
        access = Access(engine.counters, storage_options)
        first = Container(open_source(locations[0], access))
        name = first.name if len(locations) == 1 else f"{first.name} and {len(locations) - 1} more"
        super().__init__(name, engine, array_type, image_transforms)

        self._topics = _camera_topics(cameras, first)
        fields = _field_paths(features, first)
        keys = [*self._topics, *fields, "timestamp", *_COUNTING_KEYS]
        if len({*keys, "task"}) <= len(keys) or not (self._topics or fields):
            raise BadValueError(f"{name}: cameras and features must give one or more distinct keys: {keys}.")
        self._steps = window_steps(delta_timestamps, keys, fps, _OFFSET_TOLERANCE_S, name)

        grid = Grid(float(fps), clock, self.tolerance_s)
        self._streams: list[dict[str, TopicStream]] = []
        self.gaps: list[Gap] = []
        self.spans: list[Span] = []
        """One for each episode, in the order of `episode_index`."""
        parts: list[Aligned] = []
        for location in locations:
            container = Container(open_source(location, access)) if parts else first
            self._is_remote |= container.source.is_remote
            self._streams.append({topic: TopicStream(container, topic) for topic in self._topics.values()})
            every_path = [path for each in fields.values() for path in each]
            parts.append(part := align(container, self._streams[-1], every_path, grid))
            self.gaps += part.gaps
            if part.gaps and on_gap == "raise":
                raise BadValueError(f'{_gap_text(part.gaps[0])}. Pass on_gap="split" to go round it.')
            lengths = np.diff(part.starts, append=len(part.times_ns)).tolist()
            self.spans += map(partial(Span, container.name), part.times_ns[part.starts].tolist(), lengths)
        if not self.spans:
            raise BadValueError(f"{name} gives no samples. {_gap_text(self.gaps[0])}.")
        if self.gaps:
            warn(
                f"{len(self.gaps)} gap(s) give no samples, and episodes end at them; `gaps` lists them all. "
                f"{_gap_text(self.gaps[0])}."
            )

        self._edges = np.cumsum([0, *(span.samples for span in self.spans)], dtype=np.int64)
        self._recording_of_episode = np.arange(len(parts)).repeat([len(part.starts) for part in parts])
        self.tasks = list(dict.fromkeys(tasks))
        """The distinct tasks, in the order of `task_index`."""
        numbers = {each: number for number, each in enumerate(self.tasks)}
        self._task_of_episode = np.array([numbers[each] for each in tasks])[self._recording_of_episode]
        parts = [part for part in parts if len(part.starts)]
        self._frame_ids = {
            key: np.concatenate([part.frame_ids[topic] for part in parts])
            for key, topic in self._topics.items()
        }
        self._values = {
            key: np.concatenate([np.hstack([part.values[path] for path in each]) for part in parts])
            for key, each in fields.items()
        }

        shapes = {key: self._first_shape(key) for key in self._topics}
        self._depth_keys = {key for key, shape in shapes.items() if shape[0] == 1}
        colour = PixelFormat(to_float=None if return_uint8 else unit_floats)
        depth = PixelFormat("depth", to_float=_DepthValues(depth_output_unit))
        formats = {key: depth if key in self._depth_keys else colour for key in shapes}
        self._formats = sized_formats(formats, image_size, letterbox, name)
        self.features: dict[str, dict[str, Any]] = {}
        """Each camera's and feature's dtype, shape and names, as LeRobot describes them."""
        for key, (channels, *size) in shapes.items():
            shape, axes = (channels, *(self._formats[key].size or size)), ["channels", "height", "width"]
            self.features[key] = {"dtype": "video", "shape": shape, "names": axes}
        for key, each in fields.items():
            names = [name for path in each for name in path.names or []]
            width = self._values[key].shape[1]
            self.features[key] = {
                "dtype": "float32",
                "shape": (width,),
                "names": names if len(names) == width else None,
            }
        frames = sum(len(stream) for streams in self._streams for stream in streams.values())
        self._use_cache(cache, cache_dir, frames, (image_size, letterbox))

    def _first_shape(self, key: str) -> tuple[int, ...]:
        """Only a picture tells its size, and whether it is depth."""
        stream = self._streams[self._recording_of_episode[0]][self._topics[key]]
        canvas = self._engine.canvas(PixelFormat(), 1)
        self._engine.read([Request(stream, self._frame_ids[key][:1], canvas, np.zeros(1, np.int64))])
        return tuple(canvas.take(0).shape[1:])

    @property
    def num_frames(self) -> int:
        return len(self)

    @property
    def num_episodes(self) -> int:
        return len(self.spans)

    def __repr__(self) -> str:
        return f"RecordingDataset({self._name!r}, {self.num_episodes} episodes, {len(self)} samples)"

    def _gather(self, rows: IntArray) -> Gathered:
        episodes = self._edges.searchsorted(rows, "right") - 1
        first_rows, stop_rows = self._edges[episodes], self._edges[episodes + 1]
        windows, pads = {}, {}
        for key, steps in self._steps.items():
            windows[key], pads[f"{key}_is_pad"] = window_rows(rows, steps, first_rows, stop_rows)
        columns: dict[str, Any] = {
            key: values[windows.get(key, rows)] for key, values in self._values.items()
        }
        for key in ("timestamp", *_COUNTING_KEYS):
            columns[key] = self._counting_column(key, windows.get(key, rows))
        cameras = []
        for key, topic in self._topics.items():
            window = windows.get(key, rows[:, None])
            length = window.shape[1]
            frame_ids = self._frame_ids[key][window.reshape(-1)]
            recordings = self._recording_of_episode[episodes].repeat(length)
            shares = []
            for recording in np.unique(recordings).tolist():
                slots = np.flatnonzero(recordings == recording)
                shares.append(StreamShare(self._streams[recording][topic], frame_ids[slots], slots))
            describe = partial(describe_slot, key, episodes.tolist(), length)
            is_depth = key in self._depth_keys
            # As for lerobot's videos, a window of one frame has no time axis.
            cameras.append(
                CameraWindows(key, self._formats[key], length, length > 1, is_depth, shares, describe)
            )
        tasks = [self.tasks[number] for number in self._task_of_episode[episodes].tolist()]
        return Gathered(len(rows), columns | pads | {"task": tasks}, cameras)

    def _counting_column(self, key: str, rows: IntArray) -> NDArray[Any]:
        episodes = self._edges.searchsorted(rows, "right").astype(np.int64) - 1
        if key in ("episode_index", "task_index"):
            return episodes if key == "episode_index" else self._task_of_episode[episodes]
        steps = rows - (0 if key == "index" else self._edges[episodes])
        return (steps / self.fps).astype(np.float32) if key == "timestamp" else steps


def _listed(paths: Any) -> list[Location]:
    is_one = isinstance(paths, str | bytes | os.PathLike | ByteSpan) or not np.iterable(paths)
    if not (locations := [paths] if is_one else list(paths)):
        raise BadValueError("paths is empty. Give one or more MCAP files.")
    return locations


def _camera_topics(cameras: Any, first: Container) -> dict[str, str]:
    if cameras is None:
        cameras = camera_topics(first)
    if isinstance(cameras, Mapping):
        pairs = list(cameras.items())
    else:
        is_one = isinstance(cameras, str) or not np.iterable(cameras)
        pairs = [(topic, topic) for topic in ([cameras] if is_one else cameras)]
    if not all(isinstance(each, str) for pair in pairs for each in pair):
        raise BadTypeError(
            f"cameras must be a list of topics, or a dict from item key to topic, not {cameras!r:.200}."
        )
    return dict(pairs)


def _field_paths(features: Any, first: Container) -> dict[str, list[FieldPath]]:
    if not isinstance(features, Mapping | None) or not all(isinstance(key, str) for key in features or {}):
        raise BadTypeError('features must be a dict, such as {"action": "/joint_commands.position"}.')
    return {
        key: [
            FieldPath(text, first.topics, first.name)
            for text in (texts if isinstance(texts, list | tuple) and texts else [texts])
        ]
        for key, texts in (features or {}).items()
    }


def _gap_text(gap: Gap) -> str:
    return (
        f"{gap.recording}, topic {gap.topic!r}, from {gap.start_ns / 1e9:.3f} to {gap.end_ns / 1e9:.3f} s: "
        f"{gap.cause}"
    )
