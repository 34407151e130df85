"""`LeRobotDataset`: lerobot's items, read a whole batch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from framefeed.arguments import IntArray, of_kind, one_of
from framefeed.counters import Counters
from framefeed.dataset.dataset import Augments, Dataset, ImageSize, Look, frame_cache
from framefeed.dataset.items import ImageTransforms, _split
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, counted, errors_within
from framefeed.formats.lerobot.dataset_metadata import LeRobotDatasetMetadata
from framefeed.formats.lerobot.depth import DepthImageValues, DepthVideoValues, unit_change
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot.modality import ModalityKeys, Part, WithParts, chosen_names
from framefeed.formats.lerobot.raw_rows import RawRows
from framefeed.formats.lerobot.renaming import Cameras
from framefeed.formats.lerobot.selection import RowOfIndex, Selection
from framefeed.formats.lerobot.source import LeRobotSource, declared_size, is_channels_first
from framefeed.formats.lerobot.videos import Matching
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.samples.population import Population
from framefeed.samples.samples import CameraSpec, Samples, SampleSource
from framefeed.samples.spans import Spans
from framefeed.samples.windows import window_steps
from framefeed.storage.source import Access, Folder
from framefeed.storage.versions import files_in

_RAW_COLOUR = PixelFormat(rotate=False, to_float=unit_floats)
_RAW_DEPTH = PixelFormat("depth", rotate=False, to_float=DepthImageValues(0))


class LeRobotDataset(Dataset):
    """A LeRobot v2.0, v2.1 or v3.0 dataset, with lerobot 0.7.1's read-side arguments and items.

    Thread-safe, survives a fork, and pickles. The caller owns every array that it returns. Nothing is
    ever written into the dataset. Nothing is downloaded either: where lerobot would download, the Hub is
    read in place. `download_videos` and `video_decoder_cache_size` are accepted and have no effect.
    `video_backend="pyav"` only leaves rotation tags unheeded, as in lerobot.

    Args, beyond lerobot's:
        delta_steps: Windows in rows, whatever the fps, such as `{"action": range(50)}`.
        cameras: The cameras to read, or a dict from new name to camera. The others are not touched, and are
            left out of `meta`. Every other argument goes by the new names.
        modality_keys: Keys of GR00T's modality.json to add, such as "state.left_arm", or True for all.
        image_size: (height, width) for all cameras, or a dict by camera.
        letterbox: Keep the aspect ratio within `image_size`, and pad with zeros: all round, or "top_left".
        augment: An `Augment` for all colour cameras, or a dict by camera. `image_transforms` runs after it.
        channels_last: Give pictures the shape (height, width, channels).
        cache: How much of the decoded frames to keep: bytes, a size such as "8GiB", or "auto".
        cache_dir: Keep them in this folder, between runs, and not in memory.
        decode_parallelism: The most decodes at once. The default is this process's share of the cores.
        frames_by: "time", as in lerobot, or "position": row n of an episode gets its frame n.
        array_type: "torch", or "numpy", which needs no torch.
    """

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
        address = Address(repo_id, root, revision, force_cache_sync, repo_type, token, subfolder)
        self._take_settings(delta_timestamps, delta_steps, tolerance_s, frames_by, depth_output_unit)
        engine = Engine(decode_parallelism, Counters(), device, hardware_decode)
        access = Access(engine.counters, storage_options)
        cameras, modality_keys, episodes = map(_reusable, (cameras, modality_keys, episodes))
        choose = partial(self._choose, address, cameras, modality_keys, episodes, episode_filter)
        parts = choose(folder := address.folder(access))
        lacking = address.is_download(folder) and self.meta._first_lacking_file(self._selection.positions)
        if lacking and (hub := address.with_the_rest(lacking, access)):
            parts = choose(hub)
        look = Look(image_size, letterbox, augment, channels_last)
        samples = self._samples(parts, look, return_uint8, video_backend, cache, cache_dir)
        super().__init__(samples, engine, array_type, image_transforms, storage_options)

    def _take_settings(
        self,
        delta_timestamps: Mapping[str, Sequence[float]] | None,
        delta_steps: Mapping[str, Iterable[int]] | None,
        tolerance_s: float,
        frames_by: str,
        depth_output_unit: str,
    ) -> None:
        one_of("depth_output_unit", depth_output_unit, "mm", "m")
        self._matching = Matching.of(frames_by, tolerance_s)
        self.delta_timestamps, self.delta_steps = delta_timestamps, delta_steps
        self.tolerance_s, self.frames_by = tolerance_s, frames_by
        self.depth_output_unit = depth_output_unit

    def _choose(
        self,
        address: Address,
        cameras: Cameras,
        modality_keys: ModalityKeys,
        episodes: Iterable[int] | None,
        episode_filter: Callable[[dict[str, Any]], bool] | None,
        folder: Folder,
    ) -> dict[str, Part]:
        """Read the folder's metadata, and choose cameras and episodes. Gives the columns to add."""
        of_kind("episode_filter", episode_filter, Callable, "a function of an episode's row")
        self.meta = meta = LeRobotDatasetMetadata._in(folder, address)
        meta.rescale_depth_stats(self.depth_output_unit)
        self.repo_id, self.root, self.revision, self.fps = meta.repo_id, meta.root, meta.revision, meta.fps
        self._stored_cameras = meta.camera_keys
        names, parts = chosen_names(folder, meta.features, cameras, modality_keys)
        meta._choose_cameras(names)
        self.features = meta.features
        self._selection = Selection(meta, episodes, episode_filter)
        self.episodes = self._selection.asked
        return parts

    def _samples(
        self,
        parts: Mapping[str, Part],
        look: Look,
        return_uint8: bool,
        video_backend: str | None,
        cache: int | str | None,
        cache_dir: str | os.PathLike[str] | None,
    ) -> Samples:
        meta, folder, steps = self.meta, self.meta._folder, self._window_steps(parts)
        self._lerobot_source = self._new_source(meta, self._selection, self._matching)
        source: SampleSource = self._lerobot_source
        if parts:
            source = WithParts(source, parts, meta.tasks._by_number)
            meta._add_parts(parts)
        views = {key: self._camera(key, return_uint8, video_backend) for key in meta.camera_keys}
        views = look.applied(views, folder.name)
        for key, view in views.items():
            if view.pixels.size:
                self.features[key] = _resized_feature(self.features[key], view.pixels.size)
        count = max(len(self._stored_cameras), len(views))
        holders = [] if folder.is_remote else ["videos", "data"] if meta.image_keys else ["videos"]
        files = partial(files_in, *(f"{folder.name}/{each}" for each in holders))
        frames, streams = meta.total_frames * count, meta.total_episodes * count
        kept = frame_cache(folder.name, cache, cache_dir, frames, streams, look, views, files)
        return Samples(source, views, steps, kept)

    def _window_steps(self, parts: Mapping[str, Part]) -> dict[str, IntArray]:
        """The window of a camera that is left out is dropped."""
        meta, known = self.meta, {*self.features, *parts}
        keys = known.union(self._stored_cameras)
        steps = window_steps(
            self.delta_timestamps, keys, meta.fps, self.tolerance_s, meta._info_name, self.delta_steps
        )
        if self.delta_steps:  # What was given may be an iterator.
            self.delta_steps = {key: steps[key].tolist() for key in self.delta_steps}
        for name, key in meta._renamed.items():
            if key in steps and key not in known:
                raise BadValueError(
                    f"{meta.root}: a window is asked of {key!r}, but that camera is called {name!r} here.",
                    remedy="Use the new name.",
                )
        return {key: each for key, each in steps.items() if key in known}

    def _new_source(
        self, meta: LeRobotDatasetMetadata, selection: Selection, matching: Matching
    ) -> LeRobotSource:
        return LeRobotSource(meta, selection, matching)

    def _camera(self, key: str, return_uint8: bool, video_backend: str | None) -> CameraSpec:
        pixels = self._pixel_format(key, return_uint8, video_backend)
        return CameraSpec(pixels, declared_size(self.features[key]), key in self.meta.image_keys)

    def _pixel_format(self, key: str, return_uint8: bool, video_backend: str | None) -> PixelFormat:
        """lerobot heeds `return_uint8` only for colour video, and its rotation tag only with torchcodec."""
        feature, unit = self.features[key], self.depth_output_unit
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
    def num_frames(self) -> int:
        return len(self)

    @property
    def num_episodes(self) -> int:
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
            rows = part._population.layout().cut(self._selection.edges).firsts
            part._number_of_index = _NumberOfIndex(self._selection, part._population)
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
        names += [key for key in self._sample_spec.source.column_keys if key not in names]
        return RawRows(self._name, names, len(self._population), self._read_raw)

    def _read_raw(self, names: Sequence[str], numbers: IntArray) -> dict[str, list[Any]]:
        source, meta, rows = self._sample_spec.source, self.meta, self._population.rows(numbers)
        source.load(np.unique(self._sample_spec.episodes_of(rows)))
        images = {
            key: CameraSpec(
                _RAW_DEPTH if key in meta.depth_keys else _RAW_COLOUR, declared_size(meta.features[key])
            )
            for key in meta.image_keys
            if key in names
        }
        items = []
        if images:
            plain = Dataset(Samples(source, images, {}, None), self._engine, "numpy", None, None)
            plain._array_type = self._array_type
            items = plain.__getitems__(rows)
        return {
            key: [item[key] for item in items]
            if key in images
            else _split(source.column(key, rows), self._array_type)
            for key in names
        }

    def __repr__(self) -> str:
        counts = f"{counted(self.num_episodes, 'episode')}, {counted(len(self), 'sample')}"
        return f"LeRobotDataset({self._name!r}, {counts})"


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


def _resized_feature(feature: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Policies are built from the declared shapes, so those must be the shapes that they will get."""
    shape = feature["shape"]
    if len(shape) != 3:
        return feature
    return feature | {"shape": (shape[0], *size) if is_channels_first(shape) else (*size, shape[2])}
