"""`RecordingDataset`: training samples straight from MCAP recordings."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import one_of, seconds
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.engine.pixels import PixelFormat, unit_floats
from framefeed.errors import BadTypeError, BadValueError, warn_of
from framefeed.loading.dataset import Augments, ImageSize, Look, SampleDataset, frame_cache
from framefeed.loading.items import ImageTransforms
from framefeed.loading.samples import Camera, Samples
from framefeed.loading.windows import window_steps
from framefeed.recording.align import Aligned, Gap, Grid, align
from framefeed.recording.container import Container, open_recording
from framefeed.recording.features import FieldPath
from framefeed.recording.sampling import checked_fps
from framefeed.recording.source import COUNTING_KEYS, RecordingSource
from framefeed.recording.stream import TopicStream, camera_topics
from framefeed.storage.source import Access, ByteSpan, Location
from framefeed.storage.versions import files_of

DEFAULT_TOLERANCE_TICKS = 0.75
_OFFSET_TOLERANCE_S = 1e-4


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
        image_transforms: ImageTransforms = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        image_size: ImageSize = None,
        letterbox: bool | str = False,
        augment: Augments = None,
        channels_last: bool = False,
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
        first = open_recording(locations[0], access)
        name = first.name if len(locations) == 1 else f"{first.name} and {len(locations) - 1} more"
        topics = _camera_topics(cameras, first)
        fields = _field_paths(features, first)
        keys = [*topics, *fields, *COUNTING_KEYS]
        if len({*keys, "task"}) <= len(keys) or not (topics or fields):
            raise BadValueError(f"{name}: cameras and features must give one or more distinct keys: {keys}.")
        steps = window_steps(delta_timestamps, keys, fps, _OFFSET_TOLERANCE_S, name)

        grid = Grid(float(fps), clock, self.tolerance_s)
        streams: list[dict[str, TopicStream]] = []
        self.gaps: list[Gap] = []
        self.spans: list[Span] = []
        """One for each episode, in the order of `episode_index`."""
        parts: list[Aligned] = []
        is_remote = False
        for location in locations:
            container = open_recording(location, access) if parts else first
            is_remote |= container.source.is_remote
            streams.append({topic: TopicStream(container, topic) for topic in topics.values()})
            every_path = [path for each in fields.values() for path in each]
            parts.append(part := align(container, streams[-1], every_path, grid))
            self.gaps += part.gaps
            if part.gaps and on_gap == "raise":
                raise _gap_error("", part.gaps[0], 'Pass on_gap="split" to go round it.')
            lengths = np.diff(part.starts, append=len(part.times_ns)).tolist()
            self.spans += map(partial(Span, container.name), part.times_ns[part.starts].tolist(), lengths)
        if not self.spans:
            raise _gap_error(f"{name} gives no samples. ", self.gaps[0])
        if self.gaps:
            lead = "gap(s) give no samples, and episodes end at them; `gaps` lists them all. "
            warn_of(_gap_error(f"{len(self.gaps)} {lead}", self.gaps[0]))

        self.tasks = list(dict.fromkeys(tasks))
        """The distinct tasks, in the order of `task_index`."""
        source = RecordingSource(name, fps, streams, parts, topics, fields, tasks, is_remote)

        shapes = {key: source.first_shape(key, engine) for key in topics}
        for by_topic in streams:
            for key, topic in topics.items():
                by_topic[topic].must_be_depth = shapes[key][0] == 1
        colour = PixelFormat(to_float=None if return_uint8 else unit_floats)
        depth = PixelFormat("depth", to_float=_DepthValues(depth_output_unit))
        views = {key: Camera(depth if c == 1 else colour, (h, w)) for key, (c, h, w) in shapes.items()}
        look = Look(image_size, letterbox, augment, channels_last)
        views = look.applied(views, name)
        self.features: dict[str, dict[str, Any]] = {}
        """Each camera's and feature's dtype, shape and names, as LeRobot describes them."""
        axes = ["height", "width", "channels"] if channels_last else ["channels", "height", "width"]
        for key, view in views.items():
            shape = view.pixels.frame_shape(shapes[key][0], view.stored_size)
            self.features[key] = {"dtype": "video", "shape": shape, "names": axes}
        for key, each in fields.items():
            names = [name for path in each for name in path.names or []]
            width = source.values[key].shape[1]
            self.features[key] = {
                "dtype": "float32",
                "shape": (width,),
                "names": names if len(names) == width else None,
            }
        frames = sum(len(stream) for each in streams for stream in each.values())
        files = partial(files_of, [stream.identity for each in streams for stream in each.values()])
        kept = frame_cache(name, cache, cache_dir, frames, len(streams) * len(topics), look, views, files)
        super().__init__(
            Samples(source, views, steps, kept), engine, array_type, image_transforms, storage_options
        )

    @property
    def num_frames(self) -> int:
        return len(self)

    @property
    def num_episodes(self) -> int:
        return len(self.spans)

    def __repr__(self) -> str:
        return f"RecordingDataset({self._name!r}, {self.num_episodes} episodes, {len(self)} samples)"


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


def _gap_error(lead: str, gap: Gap, remedy: str | None = None) -> BadValueError:
    times = f"from {gap.start_ns / 1e9:.3f} to {gap.end_ns / 1e9:.3f} s"
    message = f"{lead}{gap.recording}, topic {gap.topic!r}, {times}: {gap.cause}."
    return BadValueError(message, kind="gap", file=gap.recording, remedy=remedy)
