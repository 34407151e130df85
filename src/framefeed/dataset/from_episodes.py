"""The format of `Dataset.from_episodes`: videos, image files and arrays, listed episode by episode."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_fps
from framefeed.cache.frames import Contents
from framefeed.dataset.options import Options
from framefeed.errors import BadTypeError, BadValueError, errors_at, errors_within
from framefeed.executor import map_parallel
from framefeed.samples.array_column import ArrayColumn, check_conversion
from framefeed.samples.camera import CameraSpec
from framefeed.samples.footage import ARRAY_ENCODINGS, Footage, ImageFiles, PackedPictures, VideoFile
from framefeed.samples.meta import DatasetMetadata, column_feature
from framefeed.samples.source import INDEX_COLUMNS, Description, NumberedSource, StreamShare, places_by_value
from framefeed.samples.spans import edges_of
from framefeed.storage.late import LateFiles, local_versions
from framefeed.storage.source import WAITING_THREADS, ByteSpan
from framefeed.storage.urls import shown

T = TypeVar("T")
_JITTER = 0.1
"""How far the mean rates of videos may differ and still be one rate."""
_LOCATION = (str, os.PathLike, ByteSpan)
_BYTES = (bytes, bytearray)


def describe_episodes(
    episodes: Iterable[Mapping[str, Any]], fps: float | None, options: Options
) -> Description:
    listed = [] if isinstance(episodes, Mapping) or not np.iterable(episodes) else list(episodes)
    if not listed or not all(isinstance(e, Mapping) and all(isinstance(k, str) for k in e) for e in listed):
        raise BadTypeError("episodes must be a list of one or more dicts, from keys to files or arrays.")
    if fps is not None:
        checked_fps(fps)
    source, cameras = EpisodesSource(listed, fps, options), {}
    for key, shape in source.shapes.items():
        camera = CameraSpec.of_shape(shape, options.return_uint8, options.depth_output_unit)
        is_video = isinstance(source.footage[key][0], VideoFile)
        cameras[key] = replace(camera, is_video=is_video, is_raw=not is_video)
    columns = {key: column_feature(each.dtype.name, each.shape) for key, each in source.columns.items()}
    meta = DatasetMetadata(columns | source.index_features, source.fps, source.edges, source.sentences)
    files = [each.locations for by_episode in source.footage.values() for each in by_episode]
    frames, streams = meta.total_frames * len(cameras), sum(len(each) or 1 for each in files)
    name = "episodes from " + next((shown(str(each[0])) for each in files if each), "memory")
    contents = Contents(name, frames, streams, partial(local_versions, files))
    unread = dict.fromkeys(listed[0].keys() - {*cameras, *columns, "task"})
    return Description("episodes", source, meta, cameras, contents, unread_cameras=unread)


class EpisodesSource(NumberedSource):
    """Row n of an episode has frame n of each of its cameras."""

    may_share_frames = True

    def __init__(self, episodes: list[Mapping[str, Any]], fps: float | None, options: Options) -> None:
        self.name, self.episode_numbers = "from_episodes", np.arange(len(episodes))
        keys, files = [key for key in episodes[0] if key != "task"], LateFiles(options.access)
        for number, episode in enumerate(episodes):
            for key in sorted({*keys, "task"} ^ {*episode, "task"}):
                raise _bad(
                    number, key, "only one of this episode and episode 0 has it", "Give all the same keys."
                )
        numeric = [key for key in keys if not _is_camera(episodes[0][key])]
        stored = options.chosen_cameras([key for key in keys if key not in numeric], self.name)
        for key in (stored.keys() & {*numeric, "task"}) | ({*stored, *numeric} & INDEX_COLUMNS.keys()):
            raise _bad(0, key, "items use this name for something else", "Choose another name.")
        footage = {key: _each(episodes, key, partial(_footage, files, options)) for key in {*stored.values()}}
        self.footage, self.is_remote = {name: footage[key] for name, key in stored.items()}, files.has_remote
        arrays = {key: _each(episodes, key, _array) for key in numeric}
        tasks = _each([{"task": each.get("task", "")} for each in episodes], "task", _texts)
        given: dict[str, list[Any]] = arrays | self.footage | {"task": tasks}
        lengths = [_length(n, {key: each[n] for key, each in given.items()}) for n in range(len(episodes))]
        self.edges = edges_of(lengths)
        self.columns = {
            key: ArrayColumn(key, _rows(key, each, lengths), options.access.counters)
            for key, each in arrays.items()
        }
        numbers: dict[str, int] = {}
        by_episode = ([numbers.setdefault(str(task), len(numbers)) for task in each.flat] for each in tasks)
        self.task_of_row = np.concatenate(list(map(np.broadcast_to, by_episode, lengths)), dtype=np.int32)
        self.sentences = list(numbers)

        self.shapes: dict[str, tuple[int, ...]] = {}
        """By camera, that of its first picture."""
        videos = (each[0] for each in self.footage.values() if isinstance(each[0], VideoFile))
        self._first_fps = None if fps else next((each.stream.mean_fps or None for each in videos), None)
        self.fps = fps or self._first_fps
        self._checked, self._is_resized = set[tuple[str, int]](), set(filter(options.sets_size, stored))
        for key, each in self.footage.items():
            for number in (n for n in range(len(each)) if not (n and each[n].locations)):
                self._check(key, number, 0)
            if key not in self.shapes:
                cause = "its first picture is not a PNG, JPEG, TIFF, WebP or BMP image"
                raise _bad(0, key, cause, "Replace it.", "damaged")
        self.column_keys = [*self.columns, *self.index_features]

    def column(self, key: str, rows: IntArray) -> Any:
        return self.columns[key].take(rows) if key in self.columns else super().column(key, rows)

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> list[StreamShare]:
        footage, frame_ids = self.footage[camera], rows - self.edges[episodes]

        def share(slots: IntArray) -> StreamShare:
            self._check(camera, number := int(episodes[slots[0]]), int(frame_ids[slots[0]]))
            with errors_at(number, camera):
                return footage[number].share(frame_ids[slots], slots)

        groups = [
            each
            for at in places_by_value(episodes)
            for each in footage[episodes[at[0]]].by_stream(frame_ids[at], at)
        ]
        return map_parallel("open", WAITING_THREADS if self.is_remote else 1, share, groups)

    def _check(self, camera: str, number: int, frame_id: int) -> None:
        """Compare the footage's length with its episode's, and once its size with the first episode's."""
        footage, length = self.footage[camera][number], int(self.edges[number + 1] - self.edges[number])
        with errors_at(number, camera):
            count = len(footage)
            shape = None if (camera, number) in self._checked else footage.shape(frame_id)
        if count != length:
            raise _wrong_length(number, camera, count, f"the episode has {length}")
        if shape:
            first = self.shapes.setdefault(camera, shape) if number == 0 else self.shapes.get(camera, shape)
            if shape[0] != first[0] or (shape != first and camera not in self._is_resized):
                cause = f"its pictures have the shape {shape}, and episode 0's have {first}"
                is_depth = shape[0] != first[0]
                remedy = "Give depth a key of its own." if is_depth else "Pass image_size=(height, width)."
                raise _bad(number, camera, cause, remedy, "mixed_sizes")
            rate = footage.stream.mean_fps if isinstance(footage, VideoFile) else 0
            if rate and self._first_fps and not math.isclose(rate, self._first_fps, rel_tol=_JITTER):
                cause = f"it has {rate:g} frames a second, and the first video has {self._first_fps:g}"
                remedy = "Pass fps= if the rows have one rate. Otherwise mix a dataset for each rate."
                raise _bad(number, camera, cause, remedy, "wrong_fps")
            self._checked.add((camera, number))


def _is_camera(value: Any) -> bool:
    with suppress(ValueError, TypeError, RuntimeError):
        has_rows = isinstance(value, list | tuple) or bool(getattr(value, "shape", False))
        if isinstance(first := value[:1] if has_rows else value, _LOCATION) or (
            isinstance(first, list | tuple) and first and isinstance(first[0], (*_LOCATION, *_BYTES))
        ):
            return True
        array = np.asarray(first)
        return array.ndim == 4 and (array.shape[3], array.dtype.newbyteorder("<").str) in ARRAY_ENCODINGS
    return False


def _footage(files: LateFiles, options: Options, value: Any, name: str) -> Footage:
    is_cached = options.cache is not None or options.cache_dir is not None
    if isinstance(value, _LOCATION):
        return VideoFile(value, files)
    if isinstance(value, list | tuple) and all(isinstance(each, _LOCATION) for each in value):
        return ImageFiles(value, files)
    if isinstance(value, list | tuple) and all(isinstance(each, _BYTES) for each in value):
        return PackedPictures.of_images(value, name, options.access.counters, is_cached)
    if _is_camera(array := _array(value, name)) and array.size:
        modes = [] if hasattr(value, "shape") else [getattr(each, "mode", None) for each in value]
        for mode in (each for each in modes if each in ("YCbCr", "HSV", "LAB")):
            raise BadValueError(f"it has a PIL image in {mode}.", remedy='Give its convert("RGB").')
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return PackedPictures.of_array(array, name, options.access.counters, is_cached)
    remedy = "Give a video, a list of image files, or uint8 of shape (frames, height, width, 3)."
    raise BadValueError(
        f"it has {array.dtype} of shape {array.shape}, where episode 0 has pictures.", remedy=remedy
    )


def _array(value: Any, name: str) -> NDArray[Any]:
    array: NDArray[Any] = np.empty(0, object)
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.asanyarray(value)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":  # torch has no long doubles.
        raise _not_of_one_kind(value, "numbers of one shape, nor files of one kind")
    check_conversion(value, array, "it")
    return array


def _texts(value: Any, name: str) -> NDArray[Any]:
    with suppress(ValueError, TypeError):
        array = np.array(value, object)  # Or else NumPy makes text of any number among them.
        if array.ndim < 2 and all(isinstance(each, str) for each in array.flat):
            return array
    raise _not_of_one_kind(value, "text")


def _not_of_one_kind(value: Any, wanted: str) -> BadValueError:
    remedy = "Give a value for each row, or one for all."
    return BadValueError(f"{value!r:.80} is not {wanted}.", remedy=remedy)


def _each(episodes: list[Any], key: str, convert: Callable[[Any, str], T]) -> list[T]:
    def converted(number: int) -> T:
        with errors_within(f"episode {number}, key {key!r}", kind="bad_column", episode=number):
            return convert(episodes[number][key], f"<episode {number}, {key}>")

    return list(map(converted, range(len(episodes))))


def _length(number: int, values: Mapping[str, Any]) -> int:
    """A video is opened for this only if nothing else in its episode tells."""
    videos = [key for key, each in values.items() if isinstance(each, VideoFile)]
    keys = [
        key for key, each in values.items() if key not in videos and (isinstance(each, Footage) or each.ndim)
    ] or videos[:1]
    with errors_at(number, keys[0] if keys else None):
        length = len(values[keys[0]]) if keys else 0
    for key in (key for key in keys[1:] if len(values[key]) != length):
        raise _wrong_length(number, key, len(values[key]), f"{keys[0]!r} has {length}")
    if not length:
        raise _bad(
            number, next(iter(keys or values)), "it has no rows", "Leave the episode out.", "wrong_length"
        )
    return length


def _rows(key: str, arrays: list[NDArray[Any]], lengths: list[int]) -> list[NDArray[Any]]:
    """A single number holds for all of its episode."""
    for number in (n for n, each in enumerate(arrays) if each.shape[1:] != arrays[0].shape[1:]):
        cause = (
            f"its rows have the shape {arrays[number].shape[1:]}, and episode 0's have {arrays[0].shape[1:]}"
        )
        raise _bad(number, key, cause, "Pad them to one shape.", "mixed_sizes")
    return [each if each.ndim else np.full(length, each) for each, length in zip(arrays, lengths)]


def _bad(number: int, key: str, cause: str, remedy: str, kind: str = "bad_column") -> BadValueError:
    return BadValueError(f"episode {number}, key {key!r}: {cause}.", kind=kind, episode=number, remedy=remedy)


def _wrong_length(number: int, key: str, count: int, other: str) -> BadValueError:
    remedy = "Row n takes frame n, so cut them to one length."
    return _bad(number, key, f"it has a length of {count}, but {other}", remedy, "wrong_length")
