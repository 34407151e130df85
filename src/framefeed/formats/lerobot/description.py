"""From a storage and a dataset's arguments to the `Description` that `Dataset` reads."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from framefeed.arguments import of_kind
from framefeed.cache.frames import Contents
from framefeed.dataset.options import Options
from framefeed.errors import errors_within
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot.metadata import LeRobotDatasetMetadata, metadata_of
from framefeed.formats.lerobot_base.depth import depth_pixels
from framefeed.formats.lerobot_base.files import WarnOnce
from framefeed.formats.lerobot_base.info import declared_size
from framefeed.formats.lerobot_base.layout import Selection
from framefeed.formats.lerobot_base.modality import ModalityKeys, Part, WithParts, choose_names
from framefeed.formats.lerobot_base.row_checks import WRONG_FPS
from framefeed.formats.lerobot_base.storage import Storage
from framefeed.formats.lerobot_base.videos import Matching
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.samples.camera import CameraSpec
from framefeed.samples.mapping import UserFunction
from framefeed.samples.source import Description, SampleSource
from framefeed.storage.local import files_in


class Choice(NamedTuple):
    """A storage with the cameras and episodes to read, and the columns to add. No row has been read."""

    storage: Storage
    meta: LeRobotDatasetMetadata
    selection: Selection
    parts: Mapping[str, Part]


def choose(
    storage: Storage,
    address: Address,
    options: Options,
    episodes: Iterable[int] | None,
    episode_filter: Callable[[dict[str, Any]], bool] | None,
    modality_keys: ModalityKeys = None,
) -> Choice:
    of_kind("episode_filter", episode_filter, Callable, "a function of an episode's row")
    parts = choose_names(storage, options.camera_names, modality_keys)
    meta = metadata_of(storage, address, parts, options.depth_output_unit)
    accepted = None if episode_filter is None else partial(meta.filter_episodes, episode_filter)
    return Choice(storage, meta, Selection(storage.layout, episodes, accepted), parts)


def describe(choice: Choice, options: Options, matching: Matching, video_backend: str | None) -> Description:
    storage, meta, selection, parts = choice
    layout = storage.layout
    source = _source(
        storage, selection, parts, matching, keys=None, in_seconds=bool(options.delta_timestamps)
    )
    cameras = {key: _camera(choice, key, options, video_backend) for key in layout.camera_keys}
    count = max(len(layout.stored_cameras), len(cameras))
    folders = [] if layout.is_remote else ["videos", "data"] if layout.image_keys else ["videos"]
    files = partial(files_in, *(f"{layout.name}/{each}" for each in folders))
    contents = Contents(layout.name, meta.total_frames * count, meta.total_episodes * count, files)
    new_names = {key: name for name, key in layout.renamed.items()}
    unread = {key: new_names.get(key) for key in layout.stored_cameras if key not in meta.features}
    return Description(
        storage.title,
        source,
        meta,
        cameras,
        contents,
        tolerance_s=matching.tolerance_s,
        unread_cameras=unread,
    )


def _source(
    storage: Storage,
    selection: Selection,
    parts: Mapping[str, Part],
    matching: Matching,
    *,
    keys: Collection[str] | None,
    in_seconds: bool,
) -> SampleSource:
    """With `keys`, it reads only the stored columns that those need."""
    parts = {key: part for key, part in parts.items() if keys is None or key in keys}
    report = WarnOnce({WRONG_FPS: "Or give the windows in rows, with delta_steps=."} if in_seconds else {})
    needed = None if keys is None else {*keys, *(part.column for part in parts.values())}
    source: SampleSource = storage.source(selection, matching, report, needed)
    if parts:
        source = WithParts(source, parts, storage.layout.tasks.by_number)
    source.reopen = UserFunction(
        partial(_source, storage, selection, parts, matching, keys=keys, in_seconds=in_seconds)
    )
    return source


def _camera(choice: Choice, key: str, options: Options, video_backend: str | None) -> CameraSpec:
    """lerobot heeds a video's rotation tag only with torchcodec, and never for depth."""
    storage, feature, unit = choice.storage, choice.meta.features[key], None
    is_video, name = feature["dtype"] == "video", storage.layout.info_name
    if key in choice.meta.depth_keys:
        unit = options.depth_output_unit
        with errors_within(f"{name}, camera {key!r}", camera=key, file=name):
            pixels = depth_pixels(feature, unit)
    else:
        is_uint8 = options.return_uint8 and (is_video or storage.gives_uint8_images)
        rotate = is_video and video_backend not in ("pyav", "video_reader")
        pixels = PixelFormat(rotate=rotate, to_float=None if is_uint8 else unit_floats)
    return CameraSpec(
        pixels, declared_size(feature), storage.keeps_single_step or not is_video, is_video, unit
    )
