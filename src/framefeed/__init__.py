"""Exact video frames for robot-learning training, at the speed of the codec."""

import importlib
from typing import TYPE_CHECKING

from framefeed.dataset.dataset import Dataset
from framefeed.errors import FramefeedError
from framefeed.formats.registry import FORMATS
from framefeed.formats.ros.episode import Episode
from framefeed.formats.ros.features import Latest
from framefeed.mixture.mixture import Mixture
from framefeed.pixels.augment import Augment
from framefeed.pixels.camera import Camera
from framefeed.storage.source import ByteSpan
from framefeed.video.frames import Frames
from framefeed.video.groups import Decoder, GopGroup, gop_groups, scatter
from framefeed.video.video import Video

__version__ = "0.1.0"
# These are imported on first use, since some of them need PyArrow's 40 MB.
_LATE = {
    **{name: module for each in FORMATS.values() for name, module in each.public_names.items()},
    "check": "framefeed.tools.check",
    "Preprocessor": "framefeed.samples.preprocessor",
    "open_dataset": "framefeed.opening",
}

if TYPE_CHECKING:  # Type checkers cannot follow the registry.
    from framefeed.formats.clips.dataset import ClipDataset as ClipDataset
    from framefeed.formats.hdf5.dataset import HDF5Dataset as HDF5Dataset
    from framefeed.formats.lerobot.dataset import LeRobotDataset as LeRobotDataset
    from framefeed.formats.lerobot.metadata import LeRobotDatasetMetadata as LeRobotDatasetMetadata
    from framefeed.formats.paimon.dataset import PaimonDataset as PaimonDataset
    from framefeed.formats.rlds.dataset import RLDSDataset as RLDSDataset
    from framefeed.formats.ros.dataset import RecordingDataset as RecordingDataset
    from framefeed.formats.zarr.dataset import ZarrDataset as ZarrDataset
    from framefeed.opening import open_dataset as open_dataset
    from framefeed.samples.preprocessor import Preprocessor as Preprocessor
    from framefeed.tools.check import check as check
else:

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module 'framefeed' has no attribute {name!r}")
        return getattr(importlib.import_module(_LATE[name]), name)

    def __dir__():
        return sorted({*globals(), *_LATE})


__all__ = [
    "Augment",
    "ByteSpan",
    "Camera",
    "Dataset",
    "Decoder",
    "Episode",
    "FramefeedError",
    "Frames",
    "GopGroup",
    "Latest",
    "Mixture",
    "Video",
    "gop_groups",
    "scatter",
]
__all__ += _LATE
