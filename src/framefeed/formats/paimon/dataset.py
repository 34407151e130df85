"""`PaimonDataset`: pypaimon's LeRobot items, with the videos read in place in the table's blob files."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from framefeed.arguments import of_kind
from framefeed.dataset.options import Augments, Cameras, ImageSize, ImageTransforms, Options
from framefeed.formats.lerobot.dataset import LeRobotDataset, choose
from framefeed.formats.lerobot.locate import Address
from framefeed.formats.lerobot_base.videos import Matching
from framefeed.formats.paimon.storage import PaimonStorage
from framefeed.samples.windows import Steps


class PaimonDataset(LeRobotDataset):
    """A LeRobot dataset in Apache Paimon tables, with the items of pypaimon's `PaimonLeRobotDataset`.

    It keeps to the snapshots that it opened, and leaves deleted rows out. Thread-safe, survives a fork, and
    pickles, with the catalog's credentials. Nothing is ever written into the warehouse.

    Args:
        table: pypaimon's multimodal table, or the path or S3 URL of its folder: WAREHOUSE/default.db/NAME.
        tag_name: A tag that the table and its companions all have. The default is each one's latest snapshot.
        episodes: The numbers of the episodes to read. The default is all.
        episode_filter: A function that takes a row of `meta.episodes`, and says whether to read that episode.
        tolerance_s: How far an offset in `delta_timestamps` may lie from a whole row.
        blob_parallelism: pypaimon takes it. It has no effect.
        video_backend: "pyav" leaves rotation tags unheeded. Any other has no effect.
        storage_options: For a URL. With pypaimon's table, they go before its catalog's settings for videos.

    The other arguments are those of every `Dataset`.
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
        delta_steps: Steps | None = None,
        tolerance_s: float = 1e-4,
        blob_parallelism: int = 16,
        video_backend: str | None = None,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        storage_options: Mapping[str, Any] | None = None,
        cameras: Cameras = None,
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
    ) -> None:
        options = Options.among(locals())
        of_kind("tag_name", tag_name, str, "the name of a tag")
        of_kind("storage_options", storage_options, Mapping, "a dict")
        matching, storage = Matching.of("time", tolerance_s), PaimonStorage(table, tag_name, options.access)
        address, self.tag_name = Address(storage.identifier, revision=tag_name), tag_name
        self._open(
            choose(storage, address, options, episodes, episode_filter), options, matching, video_backend
        )
