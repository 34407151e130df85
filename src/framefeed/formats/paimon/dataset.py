"""`PaimonDataset`: pypaimon's LeRobot items, with the videos read in place in the table's blob files."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from framefeed.arguments import of_kind
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Augments, Cameras, ImageSize, ImageTransforms, Options
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot.dataset_metadata import LeRobotDatasetMetadata
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot.selection import Selection
from framefeed.formats.lerobot.videos import Matching
from framefeed.formats.paimon.folder import PaimonFolder
from framefeed.formats.paimon.source import PaimonSource
from framefeed.samples.camera import CameraSpec


class PaimonDataset(LeRobotDataset):
    """A LeRobot dataset in Apache Paimon tables, with the items of pypaimon's `PaimonLeRobotDataset`.

    It keeps to the snapshots that it opened, and leaves deleted rows out. Thread-safe, survives a fork, and
    pickles, with the catalog's credentials. Nothing is ever written into the warehouse.

    Args:
        table: pypaimon's multimodal table, or the path or S3 URL of its folder: WAREHOUSE/default.db/NAME.
        tag_name: A tag that the table and its companions all have. The default is each one's latest snapshot.
        blob_parallelism: pypaimon's. It has no effect.
        storage_options: For a URL. With pypaimon's table, they go before its catalog's settings for videos.

    The others are `LeRobotDataset`'s.
    """

    def __init__(
        self,
        table: Any,
        tag_name: str | None = None,
        *,
        episodes: Iterable[int] | None = None,
        episode_filter: Callable[[dict[str, Any]], bool] | None = None,
        image_transforms: ImageTransforms = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        delta_steps: Mapping[str, Iterable[int]] | None = None,
        tolerance_s: float = 1e-4,
        blob_parallelism: int = 16,
        video_backend: str | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        storage_options: Mapping[str, Any] | None = None,
        cameras: Cameras = None,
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
    ) -> None:
        options = Options.among(locals())
        of_kind("tag_name", tag_name, str, "the name of a tag")
        of_kind("storage_options", storage_options, Mapping, "a dict")
        self._take_settings(tolerance_s, "time", options)
        folder = PaimonFolder(table, tag_name, options.access)
        self.tag_name = tag_name
        address = Address(folder.identifier, revision=tag_name)
        parts = self._choose(address, options.camera_names, None, episodes, episode_filter, folder)
        Dataset.__init__(self, self._describe(parts, return_uint8, video_backend), options)

    def _new_source(
        self, meta: LeRobotDatasetMetadata, selection: Selection, matching: Matching
    ) -> PaimonSource:
        return PaimonSource(meta, selection, matching)

    def _camera(self, key: str, return_uint8: bool, video_backend: str | None) -> CameraSpec:
        """Unlike lerobot, pypaimon heeds `return_uint8` for images, and gives any window a time axis."""
        camera = replace(super()._camera(key, return_uint8, video_backend), keeps_single_step=True)
        if return_uint8 and not camera.is_depth:
            return replace(camera, pixels=replace(camera.pixels, to_float=None))
        return camera
