"""`ZarrDataset`: training samples straight from a replay buffer in Zarr."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, checked_fps, checked_indices
from framefeed.cache.frames import Contents
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Options
from framefeed.errors import BadValueError, errors_at
from framefeed.executor import map_parallel
from framefeed.formats.stored_paths import Features, ItemKeys, Stored, Task, paths_in
from framefeed.formats.zarr.archive import ZipFolder
from framefeed.formats.zarr.metadata import ArraySpec
from framefeed.formats.zarr.pictures import ArrayCamera, is_usual_camera, picture_layout
from framefeed.formats.zarr.source import Episodes, ZarrSource
from framefeed.formats.zarr.store import Store
from framefeed.formats.zarr.videos import VideoCamera, seconds_a_step, video_cameras
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import DatasetMetadata
from framefeed.samples.source import Description, TaskRuns
from framefeed.storage.late import local_versions
from framefeed.storage.local import files_in

_USUAL_TASKS = ("task", "language_instruction")
_TIMES = "timestamp"


class ZarrDataset(Dataset):
    """A replay buffer in Zarr 2 or 3, as diffusion_policy and UMI write it. Each step is a row.

    The store has `meta/episode_ends`, and arrays under `data/` that join all episodes along their first axis.
    A path names one of those, such as "img" or "action". Pictures are read where they lie, when they are
    needed. An episode's columns are read on its first use. It needs `pip install 'framefeed[zarr]'`.

    Args:
        store: The path or URL of the store's folder, or of a zip file of it. For a recording whose cameras
            are videos, it is the folder that holds `replay_buffer.zarr` and `videos`.
        fps: Steps a second, which is needed for `delta_timestamps` and "timestamp". The default is the
            store's attribute "fps", or for a recording with videos, the rate of its timestamps.
        features: From item key to a path, or to a list of paths whose numbers are joined. The default is
            every array of numbers, under its path.
        task: The items' `task`: the path of a text, a sentence, or a list with a sentence for each of the
            store's episodes. The default is the path "task" or "language_instruction", or else the store's
            attribute "task".
        episodes: The numbers of the episodes to read. The default is all. `meta` describes only these.
        white_level: The value of white in colour pictures that are not stored as uint8, such as 1 or 255.
            They are then rounded to 8 bits. Without it, they must hold whole numbers from 0 to 255.
        **options: The options of every `Dataset`. `cameras` takes paths, and "camera_0" for the videos
            called 0.mp4. The default is every array of pictures, and every video.

    Raises:
        ValueError: An argument is wrong, the metadata is damaged, an array has another length than the
            episodes, or it has a codec that framefeed does not run.
        FileNotFoundError: There is no such store. A camera's absent chunk raises this when it is read.
    """

    def __init__(
        self,
        store: str | os.PathLike[str],
        *,
        fps: float | None = None,
        features: Features = None,
        task: Task = None,
        episodes: Iterable[int] | None = None,
        white_level: float | None = None,
        **options: Any,
    ) -> None:
        given = Options.of(options)
        if fps is not None:
            checked_fps(fps)
        level = None if white_level is None else _checked_white_level(white_level)
        opened = Store(store, given.access)
        numbers = _chosen_episodes(opened, episodes)
        super().__init__(_describe(opened, numbers, fps, features, task, level, given), given)


class ZarrMetadata(DatasetMetadata):
    stored_episodes: Episodes
    """Where `check` finds the chunks."""


def _checked_white_level(level: Any) -> float:
    if isinstance(level, bool) or not isinstance(level, Real) or not 1e-6 < float(level) < 1e9:
        raise BadValueError(f"white_level must be a number above 0, such as 1 or 255, not {level!r:.200}.")
    return float(level)


def _chosen_episodes(store: Store, episodes: Iterable[int] | None) -> IntArray:
    """Their numbers, rising, without those that have no steps."""
    lengths = np.diff(store.edges)
    given = np.arange(len(lengths)) if episodes is None else episodes
    numbers = np.unique(checked_indices(given, len(lengths), store.name, "episode"))
    if not len(numbers := numbers[lengths[numbers] > 0]):
        cause, remedy = f"{store.name}: the chosen episodes have no steps.", "Choose others."
        raise BadValueError(cause, kind="wrong_length", file=store.name, remedy=remedy)
    return numbers


def _task_paths(task: Task) -> list[str]:
    """`task` if it may be a path, and not a sentence."""
    return [task] if isinstance(task, str) and re.fullmatch(r"\w+(/\w+)*", task) else []


def _stored(path: str, spec: ArraySpec, cameras: list[str], features: list[str]) -> Stored:
    if spec.dtype is None or not spec.shape:
        return Stored("unreadable")
    if spec.dtype.kind in "OSU":
        return Stored("text", shape=() if set(spec.shape[1:]) == {1} else spec.shape[1:])
    if picture_layout(spec) if path in cameras else path not in features and is_usual_camera(path, spec):
        return Stored("camera")
    return Stored("numbers", spec.dtype.name, spec.shape[1:])


def _describe(
    store: Store,
    numbers: IntArray,
    fps: float | None,
    features: Features,
    task: Task,
    white_level: float | None,
    options: Options,
) -> Description:
    as_cameras, as_features = paths_in(options.camera_names), paths_in(features)
    named = [*as_cameras, *as_features, *_task_paths(task), *_USUAL_TASKS, _TIMES]
    specs = store.specs(named, are_all=options.cameras is not None and features is not None)
    videos, attributes = video_cameras(store, numbers.item(0)), store.attributes()
    stored = dict.fromkeys(videos, Stored("camera"))
    stored |= {path: _stored(path, spec, as_cameras, as_features) for path, spec in specs.items()}
    keys = ItemKeys(store.name, stored, options, features, task, _USUAL_TASKS, attributes)

    cameras: dict[str, ArrayCamera | VideoCamera] = {}
    for path in keys.cameras.values():
        layout = picture_layout(specs[path]) if path in specs else None
        cameras[path] = (
            ArrayCamera(store.array(path, specs[path]), layout, white_level) if layout else videos[path]
        )
    with suppress(BadValueError):
        fps = fps or checked_fps(attributes.get("fps"))
    if videos := {path: each for path, each in cameras.items() if isinstance(each, VideoCamera)}:
        has_times = _TIMES in specs and stored[_TIMES].kind == "numbers"
        step_s = seconds_a_step(store, store.array(_TIMES, specs[_TIMES]) if has_times else None, fps)
        fps = fps or float(f"{1 / step_s:.4g}")
        for each in videos.values():
            each.step_s = step_s

    episodes = Episodes(store, numbers, {path: store.array(path, specs[path]) for path in keys.column_paths})
    if keys.task_path:
        read = partial(episodes.task_changes, store.array(keys.task_path, specs[keys.task_path]))
        tasks = map_parallel("open", episodes.open_width(), read, list(range(len(numbers))))
    elif task is None and isinstance(attributes.get("task"), str):
        tasks = [[(0, attributes["task"])]] * len(numbers)
    else:
        sentences = keys.sentences(len(store.edges) - 1)
        tasks = [[(0, sentences[number])] for number in numbers.tolist()]
    source = ZarrSource(episodes, keys, stored, cameras, TaskRuns(episodes.edges, tasks), fps)
    meta = ZarrMetadata(keys.column_features | source.index_features, fps, source.edges, source.sentences)
    meta.stored_episodes = episodes
    vars(meta)["episodes"] = meta.episodes | {"episode_index": numbers.tolist()}
    return Description(
        "Zarr",
        source,
        meta,
        {
            key: _camera_spec(key, cameras[path], numbers.item(0), options)
            for key, path in keys.cameras.items()
        },
        _contents(store, episodes, cameras.values()),
        unread_cameras=keys.unread_cameras,
        assumed=_assumed(cameras),
    )


def _camera_spec(key: str, camera: ArrayCamera | VideoCamera, episode: int, options: Options) -> CameraSpec:
    with errors_at(episode, key):
        shape = camera.shape if isinstance(camera, ArrayCamera) else (3, *camera.stream(episode).upright_size)
    spec = CameraSpec.of_shape(shape, options.return_uint8, options.depth_output_unit)
    return replace(spec, is_video=False, is_raw=True) if isinstance(camera, ArrayCamera) else spec


def _contents(store: Store, episodes: Episodes, cameras: Iterable[ArrayCamera | VideoCamera]) -> Contents:
    rows, count, local = (
        int(episodes.edges[-1]),
        len(episodes.numbers),
        [store.folder.name] * (not store.folder.is_remote),
    )
    steps = [
        each.array.spec.chunk_shape[0] if isinstance(each, ArrayCamera) else math.inf for each in cameras
    ]
    streams = sum(min(rows, int(rows / step) + 2 * count) for step in steps)
    files = (
        partial(local_versions, [local]) if isinstance(store.folder, ZipFolder) else partial(files_in, *local)
    )
    return Contents(store.folder.name, rows * len(steps), streams, files)


def _assumed(cameras: Mapping[str, ArrayCamera | VideoCamera]) -> str:
    arrays = {path: each for path, each in cameras.items() if isinstance(each, ArrayCamera)}
    words = ["Taken as upright RGB. Zarr does not say: ff.Camera sets channels and flip."] * bool(arrays)
    words += [
        f"White is {each.white_level or 255:g} in {path}."
        for path, each in arrays.items()
        if each.is_converted
    ]
    return " ".join(words)
