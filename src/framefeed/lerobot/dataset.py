"""`LeRobotDataset`: lerobot's items, read a whole batch at a time."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from framefeed.arguments import of_kind, one_of
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.engine.pixels import PixelFormat, unit_floats
from framefeed.errors import BadTypeError, counted, errors_within
from framefeed.lerobot.depth import DepthImageValues, DepthVideoValues, unit_change
from framefeed.lerobot.locate import locate_dataset
from framefeed.lerobot.metadata import Metadata
from framefeed.lerobot.selection import RowOfIndex, Selection
from framefeed.lerobot.source import LeRobotSource, declared_size, is_channels_first
from framefeed.lerobot.videos import Matching
from framefeed.loading.dataset import Augments, ImageSize, Look, SampleDataset, chosen_cameras, frame_cache
from framefeed.loading.items import ImageTransforms
from framefeed.loading.samples import Camera, Samples
from framefeed.loading.windows import window_steps
from framefeed.storage.source import Access
from framefeed.storage.urls import shown
from framefeed.storage.versions import files_in


class LeRobotDataset(SampleDataset):
    """A LeRobot v2.0, v2.1 or v3.0 dataset, with lerobot 0.7.1's read-side arguments and items.

    Thread-safe, survives a fork, and pickles. The caller owns every array that it returns. Nothing is
    ever written into the dataset. `force_cache_sync`, `download_videos` and `video_decoder_cache_size` are
    accepted and have no effect. `video_backend="pyav"` only leaves rotation tags unheeded, as in lerobot.

    Args, beyond lerobot's:
        cameras: The cameras to read. The others are not touched, and are left out of `meta`.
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
        cameras: Sequence[str] | None = None,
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
        if not isinstance(repo_id, str | os.PathLike):
            raise BadTypeError(
                f"repo_id must be one Hub id, path or URL, not {repo_id!r:.200}. With root=, any name does."
            )
        of_kind("root", root, str | os.PathLike, "a path or a URL")
        of_kind("subfolder", subfolder, str | os.PathLike, "a path within the dataset's root")
        of_kind("revision", revision, str, 'a branch, tag or commit, such as "v3.0"')
        subfolder = None if subfolder is None else os.fspath(subfolder)
        one_of("depth_output_unit", depth_output_unit, "mm", "m")
        one_of("repo_type", repo_type, "dataset", "bucket")
        matching = Matching.of(frames_by, tolerance_s)
        of_kind("episode_filter", episode_filter, Callable, "a function of an episode's row")
        engine = Engine(decode_parallelism, Counters(), device, hardware_decode)
        self.repo_id = shown(os.fspath(repo_id))
        access = Access(engine.counters, storage_options)
        folder = locate_dataset(repo_id, root, subfolder, access, revision, token, repo_type)
        self.meta = meta = Metadata(self.repo_id, folder, revision, depth_output_unit)
        self.root, self.revision, self.fps = meta.root, meta.revision, meta.fps
        self.delta_timestamps = delta_timestamps
        self.tolerance_s, self.frames_by = tolerance_s, frames_by
        self.depth_output_unit = depth_output_unit

        all_cameras = meta.camera_keys
        cameras = chosen_cameras(cameras, all_cameras, folder.name)
        steps = window_steps(delta_timestamps, meta.features, meta.fps, tolerance_s, meta._info_name)
        meta._choose_cameras(cameras)
        self.features = meta.features
        steps = {key: value for key, value in steps.items() if key in self.features}

        self._selection = Selection(meta, episodes, episode_filter)
        self.episodes = self._selection.asked
        self._lerobot_source = LeRobotSource(meta, self._selection, matching)
        views = {
            key: Camera(
                self._pixel_format(key, return_uint8, video_backend),
                declared_size(self.features[key]),
                key in meta.image_keys,
            )
            for key in meta.camera_keys
        }
        look = Look(image_size, letterbox, augment, channels_last)
        views = look.applied(views, folder.name)
        for key, view in views.items():
            if view.pixels.size:
                self.features[key] = _resized_feature(self.features[key], view.pixels.size)
        frames = meta.total_frames * len(all_cameras)
        parts = [] if folder.is_remote else ["videos", "data"] if meta.image_keys else ["videos"]
        files = partial(files_in, *(f"{folder.name}/{part}" for part in parts))
        streams = meta.total_episodes * len(all_cameras)
        kept = frame_cache(folder.name, cache, cache_dir, frames, streams, look, views, files)
        samples = Samples(self._lerobot_source, views, steps, kept)
        super().__init__(samples, engine, array_type, image_transforms, storage_options)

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
        return None if self.episodes is None else RowOfIndex(self._selection)

    def __repr__(self) -> str:
        counts = f"{counted(self.num_episodes, 'episode')}, {counted(len(self), 'sample')}"
        return f"LeRobotDataset({self._name!r}, {counts})"


def _resized_feature(feature: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Policies are built from the declared shapes, so those must be the shapes that they will get."""
    shape = feature["shape"]
    if len(shape) != 3:
        return feature
    return feature | {"shape": (shape[0], *size) if is_channels_first(shape) else (*size, shape[2])}
