"""`RLDSDataset`: training samples straight from an RLDS dataset's shards."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from posixpath import basename
from typing import Any

from framefeed.arguments import checked_fps
from framefeed.cache.frames import Contents
from framefeed.codecs.raw import FLOAT_AS_RGBA, STILL
from framefeed.codecs.stream import CodecConfig
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Options
from framefeed.errors import BadValueError
from framefeed.formats.rlds.features import Field
from framefeed.formats.rlds.source import SWAPPED, Episodes, RLDSSource
from framefeed.formats.rlds.split import Split
from framefeed.formats.stored_paths import Features, ItemKeys, Stored, Task, with_stored_fields
from framefeed.pixels.picture import MAX_PIXELS
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import DatasetMetadata
from framefeed.samples.source import Description
from framefeed.storage.local import files_in
from framefeed.storage.locations import open_folder
from framefeed.storage.stored import lies_in

_USUAL_TASKS = [
    f"{place}{name}"
    for place in ("", "observation/")
    for name in ("language_instruction", "natural_language_instruction")
]
# The cameras of Open X-Embodiment that store BGR, with the size at which they were published. OpenVLA's and
# Octo's preparation corrects the colours and keeps the name, but it also resizes the pictures.
_STORED_AS_BGR = {
    "berkeley_autolab_ur5": ((480, 640), ["hand_image"]),
    "berkeley_fanuc_manipulation": ((224, 224), ["image", "wrist_image"]),
    "fmb": ((256, 256), ["image_side_1", "image_side_2", "image_wrist_1", "image_wrist_2"]),
    "stanford_hydra_dataset_converted_externally_to_rlds": ((240, 320), ["image", "wrist_image"]),
    "utaustin_mutex": ((128, 128), ["image", "wrist_image"]),
}
_BY_DTYPE = {"uint8": b"", "uint16": b"16uc1", "float32": FLOAT_AS_RGBA.encode()}
_DEPTH_UNITS = {"uint16": "millimetres", "float32": "metres"}


class RLDSDataset(Dataset):
    """One split of an RLDS dataset, such as Bridge, DROID or any of Open X-Embodiment. Each step is a row.

    It needs no TensorFlow. Opening reads a little of each episode, and keeps what it finds in the cache
    folder. The rest of an episode is indexed when it is first used. After that, a frame takes one read.

    A path names a feature within a step, such as "observation/image_0" or "action/world_vector". The fields
    outside the steps, such as "episode_metadata/file_path", are columns of `meta.episodes`.

    Args:
        folder: The path or URL of the folder NAME/VERSION, which holds dataset_info.json and features.json.
        split: The split's name. The default is the only one, or else "train".
        fps: Steps a second, which RLDS does not store. It is needed for `delta_timestamps` and "timestamp".
        features: From item key to a path, or to a list of paths whose numbers are joined. The default is
            every array of numbers, under its path.
        task: The items' `task`: the path of a text, a sentence, or a list with a sentence for each of the
            split's episodes. The default is "language_instruction" or "natural_language_instruction".
        episodes: The numbers of the episodes to read, counted through the split's shards. The default is
            all. Shards that hold none of them are not opened, and `meta` describes only these.
        **options: The options of every `Dataset`. `cameras` takes paths, and the default is every image.

    Raises:
        ValueError: An argument is wrong, the split is absent, or a shard is cut off or damaged.
        FileNotFoundError: The folder lacks a shard, or one of its two JSON files.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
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
        chosen = Split(open_folder(folder, given.access), split)
        super().__init__(_describe(chosen, fps, features, task, episodes, given), given)


class RLDSMetadata(DatasetMetadata):
    stored_episodes: Episodes
    """Where `check` finds the records."""


def _describe(
    split: Split, fps: float | None, features: Features, task: Task, episodes: Any, options: Options
) -> Description:
    name, is_local = split.folder.name, not split.folder.is_remote
    if is_local and options.cache_dir and lies_in(os.path.expanduser(options.cache_dir), name):
        raise BadValueError(f"cache_dir lies inside {name}, which is never written to.", remedy="Move it.")
    stored = {path: field.stored for path, field in split.steps.items()}
    texts = [path for path, field in split.metadata.items() if field.stored == Stored("text")]
    is_outside = isinstance(task, str) and task in texts and task not in stored
    keys = ItemKeys(name, stored, options, features, "" if is_outside else task, _USUAL_TASKS, split.metadata)
    found = split.scan(episodes, keys.task_path)
    if is_outside or (task is None and not keys.task_path):
        paths = [each for each in texts if (each == task if task else basename(each) in _USUAL_TASKS)]
        places = list(map(list(split.metadata).index, paths))
        for number, each in found.items():
            sentence = next(filter(None, map(each.metadata.__getitem__, places)), "")
            found[number] = each._replace(tasks=[(0, sentence)])
    elif not keys.task_path:
        sentences = keys.sentences(split.total_episodes)
        found = {number: each._replace(tasks=[(0, sentences[number])]) for number, each in found.items()}
    if not (found := {number: each for number, each in found.items() if each.length}):
        cause, remedy = f"{name}: the chosen episodes of {split.name!r} have no steps.", "Choose others."
        raise BadValueError(cause, kind="wrong_length", file=name, remedy=remedy)

    configs = {path: _config(split.dataset, split.steps[path]) for path in keys.cameras.values()}
    source = RLDSSource(split, found, keys, configs, fps)
    cameras = {key: _camera(source, key, split.steps[path], options) for key, path in keys.cameras.items()}
    meta = RLDSMetadata(keys.column_features | source.index_features, fps, source.edges, source.sentences)
    meta.stored_episodes = source.episodes
    fields = dict(zip(split.metadata, map(list, zip(*(each.metadata for each in found.values())))))
    vars(meta)["episodes"] = with_stored_fields(meta.episodes | {"episode_index": list(found)}, fields)

    files = partial(files_in, *[name] * is_local)
    contents = Contents(
        f"{name} {split.name}", meta.total_frames * len(configs), len(found) * len(configs), files
    )
    swapped = ", ".join(key for key in cameras if source.stored_order(key) == "bgr")
    assumed = f"{swapped} taken as BGR" if swapped else "Taken as upright RGB"
    assumed += ". RLDS does not say: ff.Camera sets channels and flip."
    for key, path in keys.cameras.items():
        if unit := _DEPTH_UNITS.get(split.steps[path].dtype):
            assumed += f" {key} taken as depth in {unit}."
    return Description(
        "RLDS", source, meta, cameras, contents, unread_cameras=keys.unread_cameras, assumed=assumed
    )


def _config(dataset: str, field: Field) -> CodecConfig:
    size, names = _STORED_AS_BGR.get(dataset, ((), []))
    is_bgr = field.shape == (*size, 3) and field.key.removeprefix("steps/observation/") in names
    return SWAPPED if is_bgr else CodecConfig(STILL, _BY_DTYPE[field.dtype])


def _camera(source: RLDSSource, key: str, field: Field, options: Options) -> CameraSpec:
    height, width, _ = field.shape
    if not (height and width and height * width <= MAX_PIXELS):
        height, width = source.first_shape(key, options.engine)[1:]
    shape = 3 if field.dtype == "uint8" else 1, height, width
    camera = CameraSpec.of_shape(shape, options.return_uint8, options.depth_output_unit)
    return replace(camera, is_video=False)
