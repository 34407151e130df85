"""`RecordingDataset`: training samples straight from recordings."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.arguments import checked_fps, name_pairs, one_for_each, one_of, seconds
from framefeed.cache.frames import Contents
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Augments, Cameras, ImageSize, ImageTransforms, Options
from framefeed.errors import BadTypeError, BadValueError, counted, warn_of
from framefeed.executor import map_parallel
from framefeed.formats.ros.align import Alignment, Gap, align
from framefeed.formats.ros.bags import BagFiles, find_files
from framefeed.formats.ros.features import FieldPath, Latest, TextPath
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.source import RecordingSource
from framefeed.formats.ros.stream import TopicStream, camera_topics
from framefeed.formats.ros.ticks import TickOptions
from framefeed.samples.camera import CameraSpec, DepthValues
from framefeed.samples.meta import DatasetMetadata, column_feature
from framefeed.samples.source import INDEX_COLUMNS, Description
from framefeed.samples.windows import Steps
from framefeed.storage.local import files_of
from framefeed.storage.source import Access, ByteSpan, Location
from framefeed.storage.stored import lies_in
from framefeed.storage.urls import scheme_of

Field: TypeAlias = str | Latest

DEFAULT_TOLERANCE_TICKS = 0.75
_OPENED_AT_ONCE = 32


class Span(NamedTuple):
    """Where an episode lies: its recording, its first sample's time on the clock, and its length."""

    recording: str
    start_ns: int
    samples: int


class RecordingDataset(Dataset):
    """Cameras and numeric fields of recordings, aligned at `fps`, as items like `LeRobotDataset`'s.

    Each tick takes each topic's nearest message. Nothing is interpolated.

    A path is a topic and then fields, such as "/tcp.pose.position". Brackets choose by position or by name:
    "/joint_states.position[6]", "/joint_states.position[elbow]", "/tf.transforms[gripper].transform". After a
    topic, they choose the messages with that frame id or joint: "/poses[left].pose".

    Args:
        paths: One recording, or several. Each is an .mcap, .bag or .db3 file, a rosbag2 folder, or a folder
            with the splits of one ROS 1 bag.
        fps: The ticks a second. Each tick is a row.
        cameras: Topics, or a dict from item key to topic. The default is all of the first recording's. Where
            two cameras share a topic, "/images[left]" chooses one by its frame id.
        features: From item key to a path, or to a list of paths whose numbers are joined. `Latest(path)`
            takes the last message at or before each tick.
        clock: "log" for when a message was recorded, or "capture" for the time that it carries.
        tolerance_s: How far from its tick a message may lie. The default is 0.75 / fps.
        on_gap: Where a topic has no usable message, "split" ends the episode, warns, and lists the place
            in `gaps`. "raise" refuses the recording.
        task: The items' `task`: a sentence, or a `Latest` with the path to one. Or a list with one of those
            for each recording.
        depth_scale: The metres that a recorded depth of 1 stands for, or a dict of that by item key. By
            default, as in ROS, integers are millimetres and floats are metres.

    The other arguments are those of every `Dataset`.

    Attributes:
        gaps: The stretches that give no samples, each with its recording, topic, times and cause.
        spans: Each episode's recording, first time and length, in the order of `episode_index`.
        tasks: The distinct tasks, in the order of `task_index`.
        features: The cameras and features that were asked for, as `meta.features` describes them.

    Raises:
        ValueError: An argument is wrong, a recording cannot be read or gives no samples, or a path jumps
            between things that the messages name.
    """

    def __init__(
        self,
        paths: Location | Iterable[Location],
        fps: float,
        cameras: Cameras = None,
        features: Mapping[str, Field | Sequence[Field]] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        *,
        delta_steps: Steps | None = None,
        clock: str = "log",
        tolerance_s: float | None = None,
        on_gap: str = "split",
        task: Field | Sequence[Field] = "",
        image_transforms: ImageTransforms = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        depth_scale: float | Mapping[str, float] | None = None,
        columns: Iterable[str] | None = None,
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
        options = Options.among(locals())
        one_of("clock", clock, "log", "capture")
        one_of("on_gap", on_gap, "split", "raise")
        checked_fps(fps)
        self.clock = clock
        self.tolerance_s = seconds(
            "tolerance_s", DEFAULT_TOLERANCE_TICKS / fps if tolerance_s is None else tolerance_s
        )
        ticks = TickOptions(float(fps), clock, self.tolerance_s)
        description, self.gaps, self.spans = _describe(
            paths, fps, features, task, ticks, on_gap, depth_scale, options
        )
        super().__init__(description, options)
        meta = description.meta
        self.tasks = list(meta.task_sentences)
        self.features = {
            key: {part: meta.features[key][part] for part in ("dtype", "shape", "names")}
            for key in meta.features
            if key not in INDEX_COLUMNS
        }


def _describe(
    paths: Any,
    fps: float,
    features: Any,
    task: Any,
    ticks: TickOptions,
    on_gap: str,
    depth_scale: Any,
    options: Options,
) -> tuple[Description, list[Gap], list[Span]]:
    locations = _listed(paths)
    tasks = _listed_tasks(task, len(locations))
    recordings = list(map(Recording, _found(locations, options.access)))
    first = recordings[0]
    name = first.name if len(locations) == 1 else f"{first.name} and {len(locations) - 1} more"
    topics = _camera_topics(options.camera_names, first)
    # A topic that is published only on a change may be absent from the first recording.
    all_topics = sorted({topic for recording in recordings for topic in recording.topics})
    fields = _field_paths(features, first, all_topics)
    keys = [*topics, *fields, *INDEX_COLUMNS]
    if len({*keys, "task"}) <= len(keys) or not (topics or fields):
        raise BadValueError(f"{name}: cameras and features must give one or more distinct keys: {keys}.")
    every_path = [path for each in fields.values() for path in each]
    if not topics and all(path.is_latest for path in every_path):
        raise BadValueError(
            f"{name}: every feature is a Latest, so nothing says when the ticks begin and end.",
            remedy="Add a camera, or a feature whose topic is published steadily.",
        )
    task_paths = [each if isinstance(each, str) else TextPath(each, all_topics, name) for each in tasks]
    _check_cache_dir(options.cache_dir, recordings)

    streams: list[dict[str, TopicStream]] = []
    parts: list[Alignment] = []
    spans: list[Span] = []
    for recording, its_task in zip(recordings, task_paths):
        streams.append({text: TopicStream(recording, _topic_of(text, recording)) for text in topics.values()})
        its_paths = every_path if isinstance(its_task, str) else [*every_path, its_task]
        parts.append(part := align(recording, streams[-1], its_paths, ticks))
        if part.gaps and on_gap == "raise":
            raise _gap_error("", part.gaps[0], 'Pass on_gap="split" to go round it.')
        lengths = np.diff(part.starts, append=len(part.times_ns)).tolist()
        spans += map(partial(Span, recording.name), part.times_ns[part.starts].tolist(), lengths)
    gaps = [gap for part in parts for gap in part.gaps]
    silent = [(each.name, part.silent_topic) for each, part in zip(recordings, parts) if part.silent_topic]
    if not spans:
        lead = f"{name} gives no samples. "
        raise _gap_error(lead, gaps[0]) if gaps else _silence_error(lead, *silent[0])
    if gaps:
        lead = f"{len(gaps)} gap(s) give no samples, and episodes end at them; `gaps` lists them all. "
        warn_of(_gap_error(lead, gaps[0]), stacklevel=3)
    if silent:
        lead = f"No samples come from {counted(len(silent), 'recording')}, which `spans` leaves out. "
        warn_of(_silence_error(lead, *silent[0]), stacklevel=3)

    is_remote = any(recording.is_remote for recording in recordings)
    source = RecordingSource(name, fps, streams, parts, topics, fields, task_paths, is_remote)
    cameras = _camera_specs(source, _depth_scales(depth_scale, topics), options)
    columns = {}
    for key, each in fields.items():
        names, width = [name for path in each for name in path.names or []], source.values[key].shape[1]
        columns[key] = column_feature("float32", (width,), names if len(names) == width else None)
    meta = DatasetMetadata(columns | source.index_features, fps, source.edges, source.sentences)
    frames = sum(len(stream) for each in streams for stream in each.values())
    files = partial(files_of, [file.source.identity for each in recordings for file in each.files])
    contents = Contents(name, frames, len(streams) * len(topics), files)
    return Description("recordings", source, meta, cameras, contents), gaps, spans


def _topic_of(camera: str, recording: Recording) -> str:
    return camera if camera in recording.topics else camera.partition("[")[0]


def _depth_scales(given: Any, topics: Mapping[str, str]) -> dict[str, float]:
    if given is None:
        return {}
    scales = dict(given) if isinstance(given, Mapping) else dict.fromkeys(topics, given)
    for key, scale in scales.items():
        if key not in topics:
            raise BadValueError(f"depth_scale names {key!r:.200}, but the cameras are {list(topics)}.")
        if isinstance(scale, bool) or not isinstance(scale, Real) or not 0 < float(scale) < np.inf:
            raise BadValueError(f"depth_scale must be a positive number of metres, not {scale!r:.200}.")
    return scales


def _camera_specs(
    source: RecordingSource, scales: Mapping[str, float], options: Options
) -> dict[str, CameraSpec]:
    """Each camera as its first picture shows it. Its streams are told what all later ones must be."""
    orders = {key: camera.channels for key, camera in options.adjustments.items()}
    for key, streams in source.streams.items():
        given = {"channels": orders.get(key), "depth_scale": scales.get(key)}
        for stream in streams:  # One that two keys share is settled only if both say so.
            settled = frozenset(filter(given.get, given))
            stream.settled = settled if stream.settled is None else settled & stream.settled
    specs = {}
    for key, streams in source.streams.items():
        spec = CameraSpec.of_shape(
            source.first_shape(key, options.engine), options.return_uint8, options.depth_output_unit
        )
        first = next(iter(source.frames(key, np.zeros(1, np.int64), np.zeros(1, np.int64)))).stream
        for stream in streams:
            stream.must_be_depth = spec.is_depth
            if stream is first:
                stream.gave_declared_size = True
                is_video = stream.is_video(range(len(stream)))
                spec = replace(spec, is_video=is_video, is_raw=not is_video)
        if spec.is_depth and key in scales:
            values = DepthValues(options.depth_output_unit, float(scales[key]))
            spec = replace(spec, pixels=replace(spec.pixels, to_float=values))
        specs[key] = spec
    return specs


def _listed(paths: Any) -> list[Location]:
    is_one = isinstance(paths, str | bytes | os.PathLike | ByteSpan) or not np.iterable(paths)
    if not (locations := [paths] if is_one else list(paths)):
        raise BadValueError("paths is empty. Give one or more .mcap, .bag or .db3 files, or rosbag2 folders.")
    return locations


def _listed_tasks(task: Any, count: int) -> list[Field]:
    tasks = one_for_each(task, count)
    if len(tasks) != count or not all(isinstance(each, str | Latest) for each in tasks):
        raise BadValueError(
            f"task must be a sentence or a Latest, or one for each of the {count} recordings."
        )
    return tasks


def _found(locations: list[Location], access: Access) -> list[BagFiles]:
    is_remote = any(isinstance(each, str) and scheme_of(each) for each in locations)
    width = _OPENED_AT_ONCE if is_remote else 1
    return map_parallel("recordings", width, partial(find_files, access=access), locations)


def _check_cache_dir(cache_dir: Any, recordings: list[Recording]) -> None:
    if isinstance(cache_dir, str | os.PathLike):
        for name in (each.name for each in recordings if each.is_folder and not each.is_remote):
            if lies_in(os.path.expanduser(cache_dir), name):
                raise BadValueError(
                    f"cache_dir {cache_dir} lies inside {name}, which is never written to. Move it."
                )


def _camera_topics(cameras: Any, first: Recording) -> dict[str, str]:
    pairs = name_pairs(camera_topics(first) if cameras is None else cameras)
    if not all(isinstance(each, str) for pair in pairs for each in pair):
        raise BadTypeError(
            f"cameras must be a list of topics, or a dict from item key to topic, not {cameras!r:.200}."
        )
    return dict(pairs)


def _field_paths(features: Any, first: Recording, all_topics: list[str]) -> dict[str, list[FieldPath]]:
    if not isinstance(features, Mapping | None) or not all(isinstance(key, str) for key in features or {}):
        raise BadTypeError('features must be a dict, such as {"action": "/joint_commands.position"}.')
    return {
        key: [
            FieldPath(text, all_topics if isinstance(text, Latest) else first.topics, first.name)
            for text in (texts if isinstance(texts, list | tuple) and texts else [texts])
        ]
        for key, texts in (features or {}).items()
    }


def _silence_error(lead: str, recording: str, topic: str) -> BadValueError:
    message = f"{lead}{recording}: the Latest topic {topic!r} has no message at or before any tick."
    remedy = "Publish its first value when recording begins, or leave the recording out."
    return BadValueError(message, kind="missing_topic", file=recording, remedy=remedy)


def _gap_error(lead: str, gap: Gap, remedy: str | None = None) -> BadValueError:
    times = f"from {gap.start_ns / 1e9:.3f} to {gap.end_ns / 1e9:.3f} s"
    message = f"{lead}{gap.recording}, topic {gap.topic!r}, {times}: {gap.cause}."
    return BadValueError(message, kind="gap", file=gap.recording, remedy=remedy)
