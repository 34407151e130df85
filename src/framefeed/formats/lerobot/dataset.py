"""`LeRobotDataset`: lerobot's items, read a whole batch at a time."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray, of_kind
from framefeed.cache.frames import Contents
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Augments, Cameras, ImageSize, ImageTransforms, Options
from framefeed.errors import errors_within
from framefeed.formats.lerobot.locate import Address, open_storage
from framefeed.formats.lerobot.metadata import LeRobotDatasetMetadata, metadata_of
from framefeed.formats.lerobot.raw_rows import RawRows
from framefeed.formats.lerobot_base.depth import depth_pixels
from framefeed.formats.lerobot_base.files import WarnOnce
from framefeed.formats.lerobot_base.info import declared_size
from framefeed.formats.lerobot_base.layout import RowOfIndex, Selection
from framefeed.formats.lerobot_base.modality import ModalityKeys, Part, WithParts, choose_names
from framefeed.formats.lerobot_base.row_checks import WRONG_FPS
from framefeed.formats.lerobot_base.storage import Storage
from framefeed.formats.lerobot_base.videos import Matching
from framefeed.loader.arrays import split_rows
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.samples.camera import CameraSpec
from framefeed.samples.indices import BatchIndices
from framefeed.samples.mapping import UserFunction
from framefeed.samples.population import Population
from framefeed.samples.samples import Samples
from framefeed.samples.source import Description, SampleSource
from framefeed.samples.spans import Spans
from framefeed.samples.windows import Steps
from framefeed.storage.local import files_in

_RAW_COLOUR = PixelFormat(rotate=False, to_float=unit_floats)
_RAW_DEPTH = PixelFormat("depth", rotate=False, to_float=unit_floats)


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


def _describe(choice: Choice, options: Options, matching: Matching, video_backend: str | None) -> Description:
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


class LeRobotDataset(Dataset):
    """A LeRobot v2.0, v2.1 or v3.0 dataset, with lerobot 0.7.1's read-side arguments and items.

    Nothing is downloaded: where lerobot would download, the Hub is read in place.

    Args:
        repo_id: A folder, a URL, or an id on the Hub. With `root`, it is only a name.
        root: The dataset's folder or URL.
        episodes: The numbers of the episodes to read. The default is all.
        episode_filter: A function that takes a row of `meta.episodes`, and says whether to read that episode.
        tolerance_s: How far a frame may lie from its row's timestamp, and an offset from a whole row.
        revision: A branch, tag or commit on the Hub.
        force_cache_sync: Ask the Hub, even if the dataset has been downloaded.
        download_videos: It has no effect.
        video_backend: "pyav" leaves rotation tags unheeded, as in lerobot. Any other has no effect.
        repo_type: "dataset" or "bucket", on the Hub.
        token: A token for the Hub, or False to send none.
        video_decoder_cache_size: It has no effect.
        subfolder: Where the dataset lies within the repository or folder.
        modality_keys: Keys of GR00T's modality.json to add, such as "state.left_arm", or True for all.
        frames_by: How a row finds its frame. "time" goes by timestamps, and checks them against the video:
            if that has one frame for each row, counting decides, and frames that may be wrong are refused.
            "time_only" trusts the timestamps, as lerobot does. "position" gives row n its episode's frame n.

    The other arguments are those of every `Dataset`. As in lerobot, `return_uint8` applies only to video.
    """

    meta: LeRobotDatasetMetadata
    _number_of_index: Mapping[int, int] | None = None

    def __init__(
        self,
        repo_id: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        episodes: Iterable[int] | None = None,
        episode_filter: Callable[[dict[str, Any]], bool] | None = None,
        image_transforms: ImageTransforms = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        tolerance_s: float = 1e-4,
        revision: str | None = None,
        force_cache_sync: bool = False,
        download_videos: bool = True,
        video_backend: str | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        *,
        repo_type: str = "dataset",
        token: str | bool | None = None,
        video_decoder_cache_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        delta_steps: Steps | None = None,
        cameras: Cameras = None,
        modality_keys: ModalityKeys = None,
        columns: Iterable[str] | None = None,
        image_size: ImageSize = None,
        letterbox: bool | str = False,
        augment: Augments = None,
        channels_last: bool = False,
        cache: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        decode_parallelism: int | None = None,
        array_type: str = "torch",
        device: Any = "cpu",
        hardware_decode: str = "auto",
        frames_by: str = "time",
    ) -> None:
        options = Options.among(locals())
        address = Address(repo_id, root, revision, force_cache_sync, repo_type, token, subfolder)
        matching, access = Matching.of(frames_by, tolerance_s), options.access
        asked = _reusable(episodes), episode_filter, _reusable(modality_keys)
        storage = open_storage(folder := address.folder(access), access)
        choice = choose(storage, address, options, *asked)
        lacking = address.is_download(folder) and storage.first_missing_file(choice.selection.positions)
        if lacking and (hub := address.hub_for_partial_download(lacking, access)):
            choice = choose(open_storage(hub, access), address, options, *asked)
        self._open(choice, options, matching, video_backend)

    def _open(self, choice: Choice, options: Options, matching: Matching, video_backend: str | None) -> None:
        self.repo_id, self.root, self.revision = choice.meta.repo_id, choice.meta.root, choice.meta.revision
        self._selection, self.episodes = choice.selection, choice.selection.asked
        self.frames_by, self.tolerance_s = matching
        super().__init__(_describe(choice, options, matching, video_backend), options)

    @property
    def num_episodes(self) -> int:
        """The number of episodes that are read."""
        return self.meta.total_episodes if self.episodes is None else len(self.episodes)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        """From an item's `index` to its position here, or None if all episodes are read."""
        if self._number_of_index is not None:
            return self._number_of_index
        return None if self.episodes is None else RowOfIndex(self._selection)

    def _selected(self, numbers: Spans) -> Dataset:
        part = super()._selected(numbers)
        if isinstance(part, LeRobotDataset):
            rows = part._driver.population.layout().cut(self._selection.edges).firsts
            part._number_of_index = _NumberOfIndex(self._selection, part._driver.population)
            part.episodes = np.unique(self._selection.numbers[self._selection.slots_of(rows)]).tolist()
        return part

    def get_raw_item(self, idx: Any) -> Any:
        """A sample's row as it is stored: no window, video or `task`, and images as they are.

        Args:
            idx: The sample's number.
        """
        return self._raw_rows()[idx]

    def select_columns(self, column_names: str | Iterable[str]) -> RawRows:
        """These columns of `get_raw_item`, for all samples. It reads nothing until it is indexed.

        Args:
            column_names: A column's key, or a list of keys.
        """
        return self._raw_rows().select_columns(column_names)

    def _raw_rows(self) -> RawRows:
        features = self._driver.description.meta.features
        names = [key for key, feature in features.items() if feature["dtype"] != "video"]
        names += [key for key in self._driver.samples.source.column_keys if key not in names]
        return RawRows(self._driver.name, names, len(self._driver.population), self._read_raw)

    def _read_raw(self, names: Sequence[str], numbers: IntArray) -> dict[str, list[Any]]:
        driver, meta = self._driver, self.meta
        source, rows = driver.samples.source, driver.population.rows(numbers)
        source.load(np.unique(source.episodes_of(rows)))
        images = {
            key: CameraSpec(
                _RAW_DEPTH if key in meta.depth_keys else _RAW_COLOUR, declared_size(meta.features[key])
            )
            for key in meta.image_keys
            if key in names
        }
        items = []
        if images and len(rows):
            plain = replace(
                driver, samples=Samples(source, images, {}, None), population=Population.whole(source.edges)
            )
            items = plain.read(BatchIndices(rows), collate=False).batch
        return {
            key: [item[key] for item in items]
            if key in images
            else split_rows(source.column(key, rows), driver.array_type)
            for key in names
        }


class _NumberOfIndex(Mapping[int, int]):
    """From the whole dataset's `index` to its first position among selected rows."""

    def __init__(self, selection: Selection, population: Population) -> None:
        self._selection, self._population = selection, population

    @cached_property
    def _sorted(self) -> tuple[IntArray, IntArray]:
        """The indexes, and their positions."""
        selection, rows = self._selection, self._population.layout().values()
        slots = selection.slots_of(rows)
        return np.unique(selection.first_indexes[slots] + rows - selection.edges[slots], return_index=True)

    def __getitem__(self, index: int) -> int:
        indexes, numbers = self._sorted
        if (at := int(indexes.searchsorted(index))) == len(indexes) or indexes[at] != index:
            raise KeyError(index)
        return int(numbers[at])

    def __iter__(self) -> Iterator[int]:
        return map(int, self._sorted[0])

    def __len__(self) -> int:
        return len(self._sorted[0])


def _reusable(argument: Any) -> Any:
    return list(argument) if isinstance(argument, Iterator) else argument
