"""`LeRobotDataset`: lerobot's items, read a whole batch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, of_kind
from framefeed.cache.frames import Contents
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Augments, Cameras, ImageSize, ImageTransforms, Options
from framefeed.errors import errors_within
from framefeed.formats.lerobot.dataset_metadata import LeRobotDatasetMetadata
from framefeed.formats.lerobot.depth import DepthImageValues, DepthVideoValues, unit_change
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot.modality import ModalityKeys, Part, WithParts, chosen_names
from framefeed.formats.lerobot.raw_rows import RawRows
from framefeed.formats.lerobot.selection import RowOfIndex, Selection
from framefeed.formats.lerobot.source import LeRobotSource, declared_size
from framefeed.formats.lerobot.videos import Matching
from framefeed.loader.arrays import split_rows
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.samples.camera import CameraSpec
from framefeed.samples.indices import BatchIndices
from framefeed.samples.population import Population
from framefeed.samples.samples import Samples
from framefeed.samples.source import Description, SampleSource
from framefeed.samples.spans import Spans
from framefeed.storage.source import Folder
from framefeed.storage.versions import files_in

_RAW_COLOUR = PixelFormat(rotate=False, to_float=unit_floats)
_RAW_DEPTH = PixelFormat("depth", rotate=False, to_float=DepthImageValues(0))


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
        frames_by: "time", as in lerobot, or "position": row n of an episode gets its frame n.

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
        delta_steps: Mapping[str, Iterable[int]] | None = None,
        cameras: Cameras = None,
        modality_keys: ModalityKeys = None,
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
        self._take_settings(tolerance_s, frames_by, options)
        names, modality_keys, episodes = map(_reusable, (options.camera_names, modality_keys, episodes))
        choose = partial(self._choose, address, names, modality_keys, episodes, episode_filter)
        parts = choose(folder := address.folder(options.access))
        lacking = address.is_download(folder) and self.meta._first_lacking_file(self._selection.positions)
        if lacking and (hub := address.with_the_rest(lacking, options.access)):
            parts = choose(hub)
        super().__init__(self._describe(parts, return_uint8, video_backend), options)

    def _take_settings(self, tolerance_s: float, frames_by: str, options: Options) -> None:
        self._matching = Matching.of(frames_by, tolerance_s)
        self.tolerance_s, self.frames_by = tolerance_s, frames_by
        self.depth_output_unit = options.depth_output_unit

    def _choose(
        self,
        address: Address,
        cameras: Sequence[str] | Mapping[str, str] | None,
        modality_keys: ModalityKeys,
        episodes: Iterable[int] | None,
        episode_filter: Callable[[dict[str, Any]], bool] | None,
        folder: Folder,
    ) -> dict[str, Part]:
        """Read the folder's metadata, and choose cameras and episodes. Gives the columns to add."""
        of_kind("episode_filter", episode_filter, Callable, "a function of an episode's row")
        self.meta = meta = LeRobotDatasetMetadata._in(folder, address)
        meta.rescale_depth_stats(self.depth_output_unit)
        self.repo_id, self.root, self.revision = meta.repo_id, meta.root, meta.revision
        self._stored_cameras = meta.camera_keys
        names, parts = chosen_names(folder, meta.features, cameras, modality_keys)
        meta._choose_cameras(names)
        self._selection = Selection(meta, episodes, episode_filter)
        self.episodes = self._selection.asked
        return parts

    def _describe(
        self, parts: Mapping[str, Part], return_uint8: bool, video_backend: str | None
    ) -> Description:
        meta, folder = self.meta, self.meta._folder
        self._lerobot_source = self._new_source(meta, self._selection, self._matching)
        source: SampleSource = self._lerobot_source
        if parts:
            source = WithParts(source, parts, meta.tasks._by_number)
            meta._add_parts(parts)
        cameras = {key: self._camera(key, return_uint8, video_backend) for key in meta.camera_keys}
        count = max(len(self._stored_cameras), len(cameras))
        holders = [] if folder.is_remote else ["videos", "data"] if meta.image_keys else ["videos"]
        files = partial(files_in, *(f"{folder.name}/{each}" for each in holders))
        contents = Contents(folder.name, meta.total_frames * count, meta.total_episodes * count, files)
        new_names = {key: name for name, key in meta._renamed.items()}
        unread = {key: new_names.get(key) for key in self._stored_cameras if key not in meta.features}
        name = f"LeRobot {meta.info['codebase_version']}" + " in Lance" * (meta.storage_format == "lance")
        name = "Paimon" if meta.storage_format == "paimon" else name
        return Description(name, source, meta, cameras, contents, None, None, self.tolerance_s, unread)

    def _new_source(
        self, meta: LeRobotDatasetMetadata, selection: Selection, matching: Matching
    ) -> LeRobotSource:
        return LeRobotSource(meta, selection, matching)

    def _camera(self, key: str, return_uint8: bool, video_backend: str | None) -> CameraSpec:
        pixels = self._pixel_format(key, return_uint8, video_backend)
        is_image, unit = (
            key in self.meta.image_keys,
            self.depth_output_unit if pixels.content == "depth" else None,
        )
        return CameraSpec(pixels, declared_size(self.meta.features[key]), is_image, not is_image, unit)

    def _pixel_format(self, key: str, return_uint8: bool, video_backend: str | None) -> PixelFormat:
        """lerobot heeds `return_uint8` only for colour video, and its rotation tag only with torchcodec."""
        feature, unit = self.meta.features[key], self.depth_output_unit
        is_video = feature["dtype"] == "video"
        if key not in self.meta.depth_keys:
            rotate = is_video and video_backend not in ("pyav", "video_reader")
            return PixelFormat(rotate=rotate, to_float=None if is_video and return_uint8 else unit_floats)
        if is_video:
            name = self.meta._info_name
            with errors_within(f"{name}, camera {key!r}", camera=key, file=name):
                values = DepthVideoValues.of(feature, unit)
            return PixelFormat("depth", rotate=False, to_float=values)
        return PixelFormat("depth", rotate=False, to_float=DepthImageValues(unit_change(feature, unit)))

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
        """A sample's row as it is stored: no window, video or `task`, and images as they are."""
        return self._raw_rows()[idx]

    def select_columns(self, column_names: str | Iterable[str]) -> RawRows:
        """These columns of `get_raw_item`, for all samples. It reads nothing until it is indexed."""
        return self._raw_rows().select_columns(column_names)

    def _raw_rows(self) -> RawRows:
        names = [key for key, feature in self.features.items() if feature["dtype"] != "video"]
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
