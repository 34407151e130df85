"""`HDF5Dataset`: training samples straight from HDF5 files."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from framefeed.arguments import checked_fps
from framefeed.cache.frames import Contents
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Options
from framefeed.errors import BadValueError, errors_at
from framefeed.executor import map_parallel
from framefeed.formats.hdf5.episodes import Found, find_episodes, stored_paths
from framefeed.formats.hdf5.files import Files
from framefeed.formats.hdf5.images import picture_shape
from framefeed.formats.hdf5.layouts import TASK_NAMES
from framefeed.formats.hdf5.source import Episodes, HDF5Source
from framefeed.formats.late_rows import task_changes
from framefeed.formats.stored_paths import Features, ItemKeys, Task, paths_in, with_stored_fields
from framefeed.pixels.picture import MAX_PIXELS
from framefeed.samples.camera import CameraSpec, DepthValues
from framefeed.samples.meta import DatasetMetadata
from framefeed.samples.source import Description
from framefeed.storage.source import Location
from framefeed.storage.stored import lies_in

MAX_FIELDS = 64
"""`meta.episodes` has at most this many of the episodes' own attributes and single values."""


class HDF5Dataset(Dataset):
    """Episodes in HDF5 files, as ALOHA, robomimic, LIBERO and many simulators write them. Each step is a row.

    A file is one episode, or holds numbered groups that are, such as "data/demo_0". A path names an array
    within an episode, such as "obs/agentview_rgb". It needs the `hdf5` extra. The first opening indexes each
    file with h5py, and keeps the index in the cache folder. After that, frames are read as ranges of bytes.

    Args:
        files: The path or URL of a file or of a folder, or a list of them. A folder's files are taken from
            any depth, in the order of the numbers in their names.
        split: The name of one of robomimic's masks, or of a subfolder or a group, such as "train". The
            default is every episode.
        fps: Steps a second. It is needed for `delta_timestamps` and "timestamp". The default is the rate that
            all the files state, if they do.
        features: From item key to a path, or to a list of paths whose numbers are joined. The default is
            every array of numbers that has a row for each step, under its path.
        task: The items' `task`: the path of a text or the name of an attribute, a sentence, or a list with a
            sentence for each of the split's episodes. The default is the files' own instruction, or "".
        episodes: The numbers of the episodes to read, counted from 0 through the split. The default is all.
            `meta` describes only these.
        **options: The options of every `Dataset`. `cameras` takes paths, and the default is every camera.

    Raises:
        ValueError: An argument is wrong, the split is absent, an episode's arrays differ in length, or a
            file is damaged or refers to another file.
        FileNotFoundError: There is no such file or folder.
        RuntimeError: h5py is not installed.
    """

    def __init__(
        self,
        files: Location | Iterable[Location],
        split: str | None = None,
        *,
        fps: float | None = None,
        features: Features = None,
        task: Task = None,
        episodes: Iterable[int] | None = None,
        **options: Any,
    ) -> None:
        given = Options.of(options)
        if fps is not None:
            checked_fps(fps)
        listed = Files(files, given.access)
        for name in listed.local_folders if given.cache_dir else ():
            if lies_in(os.path.expanduser(given.cache_dir or ""), name):
                cause = f"cache_dir lies inside {name}, which is never written to."
                raise BadValueError(cause, remedy="Move it.")
        super().__init__(_describe(listed, split, fps, features, task, episodes, given), given)


def _describe(
    files: Files,
    split: str | None,
    fps: float | None,
    features: Features,
    task: Task,
    numbers: Iterable[int] | None,
    options: Options,
) -> Description:
    found, total = find_episodes(files, split, numbers)
    stored = stored_paths(found, paths_in(options.camera_names), paths_in(features))
    others = {path for each in found for path in (*each.episode.values, *each.episode.arrays)} - stored.keys()
    keys = ItemKeys(files.name, stored, options, features, _own_task(found, total, task), TASK_NAMES, others)
    paths = [*keys.cameras.values(), *keys.column_paths, *filter(None, [keys.task_path])]
    episodes = Episodes(files, found, {path: stored[path] for path in paths})

    def task_runs(slot: int) -> list[tuple[int, str]]:
        if not keys.task_path:
            return [(0, found[slot].episode.task if task is None else sentences[found[slot].number])]
        with errors_at(found[slot].number):
            return task_changes(episodes.read(slot, [keys.task_path])[keys.task_path])

    sentences = [] if keys.task_path else keys.sentences(total)
    tasks = map_parallel("open", files.open_width() if keys.task_path else 1, task_runs, [*range(len(found))])
    if fps is None and len(rates := {each.episode.fps for each in found}) == 1:
        fps = rates.pop()
    # Where the user states the order of the colours, the `Camera` alone changes them.
    stated = {key for key, camera in options.adjustments.items() if camera.channels}
    usual = [bool(each.episode.swapped_by) for each in found]
    swaps: dict[str, Any] = {key: [None] * len(found) if key in stated else usual for key in keys.cameras}
    source = HDF5Source(episodes, stored, keys, tasks, swaps, fps, files.is_remote)

    cameras = {key: _camera(found, path, options) for key, path in keys.cameras.items()}
    meta = DatasetMetadata(keys.column_features | source.index_features, fps, source.edges, source.sentences)
    own = meta.episodes | {"episode_index": episodes.numbers.tolist()}
    own |= {"file": [each.file for each in found], "group": [each.episode.group for each in found]}
    vars(meta)["episodes"] = with_stored_fields(own, _fields(found))
    name = f"{files.name} {split}" if split else files.name
    contents = Contents(
        name, meta.total_frames * len(cameras), len(found) * len(cameras), files.local_versions
    )
    colours = {
        key: path for key, path in keys.cameras.items() if not (key in stated or cameras[key].is_depth)
    }
    assumed = _assumed(found, colours) if cameras else ""
    return Description(
        "HDF5", source, meta, cameras, contents, unread_cameras=keys.unread_cameras, assumed=assumed
    )


def _own_task(found: list[Found], total: int, task: Task) -> Task:
    """The sentences, in place of a `task` that names a text of the whole episode."""
    if not (isinstance(task, str) and any(isinstance(each.episode.values.get(task), str) for each in found)):
        return task
    sentences = [""] * total
    for each in found:
        if not isinstance(sentence := each.episode.values.get(task), str):
            raise each.fault(f"there is no text {task!r}", "missing_column", "Give task= as a list.")
        sentences[each.number] = sentence
    return sentences


def _fields(found: list[Found]) -> dict[str, list[Any]]:
    names = Counter(name for each in found for name in each.episode.own_values).most_common(MAX_FIELDS)
    return {name: [each.episode.own_values.get(name) for each in found] for name, _ in names}


def _camera(found: list[Found], path: str, options: Options) -> CameraSpec:
    shapes: list[Any] = [picture_shape(each.episode.arrays[path]) for each in found]
    remedy = "Leave it out with cameras=."
    for each, (channels, height, width) in zip(found, shapes):
        if channels != shapes[0][0]:
            raise each.fault(f"{path!r} is depth in only some episodes", "bad_column", remedy)
        if height * width > MAX_PIXELS:
            raise each.fault(f"{path!r} is past the limit of {MAX_PIXELS} pixels", "too_large", remedy)
    usual, *others = (shape for shape, _ in Counter(shapes).most_common())
    camera = CameraSpec.of_shape(usual, options.return_uint8, options.depth_output_unit)
    if camera.is_depth and found[0].episode.is_robotwin:  # It stores millimetres as floats.
        in_mm = DepthValues(options.depth_output_unit, scale=0.001)
        camera = replace(camera, pixels=replace(camera.pixels, to_float=in_mm))
    return replace(camera, is_video=False, is_raw=True, other_sizes=frozenset(each[1:] for each in others))


def _assumed(found: list[Found], colours: dict[str, str]) -> str:
    """`colours` has the paths of the cameras whose order of colours the user has not stated, by key."""
    swapped = [
        (key, each.episode.swapped_by)
        for each in found
        for key, path in colours.items()
        if each.episode.swapped_by and each.episode.arrays[path].image
    ]
    keys, writers = (", ".join(dict.fromkeys(each[n] for each in swapped)) for n in (0, 1))
    said = f"{keys} taken as BGR, as {writers} writes image files" if swapped else "Colours taken as RGB"
    if any(each.episode.is_upside_down for each in found):
        return f'{said}. The file\'s pictures are upside down: ff.Camera(path, flip="vertical") rights them.'
    return f"{said}. HDF5 does not say: ff.Camera sets channels and flip."
