"""Exact video frames for robot-learning training, at the speed of the codec."""

import importlib
from typing import TYPE_CHECKING

from framefeed.errors import FramefeedError
from framefeed.formats.clips.dataset import ClipDataset
from framefeed.formats.ros.dataset import RecordingDataset
from framefeed.formats.ros.episode import Episode
from framefeed.formats.ros.latest import Latest
from framefeed.pixels.augment import Augment
from framefeed.storage.source import ByteSpan
from framefeed.video.frames import Frames
from framefeed.video.groups import Decoder, GopGroup, gop_groups, scatter
from framefeed.video.video import Video

__version__ = "0.1.0"
# Imported on first use, since only they need PyArrow's 40 MB.
_LATE = {
    "LeRobotDataset": "framefeed.formats.lerobot.dataset",
    "LeRobotDatasetMetadata": "framefeed.formats.lerobot.dataset_metadata",
    "Mixture": "framefeed.mixture.mixture",
    "PaimonDataset": "framefeed.formats.paimon.dataset",
    "check": "framefeed.tools.check.check",
}

if TYPE_CHECKING:
    from framefeed.formats.lerobot.dataset import LeRobotDataset
    from framefeed.formats.lerobot.dataset_metadata import LeRobotDatasetMetadata
    from framefeed.formats.paimon.dataset import PaimonDataset
    from framefeed.mixture.mixture import Mixture
    from framefeed.tools.check.check import check
else:

    def __getattr__(name):
        if name not in _LATE:
            raise AttributeError(f"module 'framefeed' has no attribute {name!r}")
        return getattr(importlib.import_module(_LATE[name]), name)


__all__ = [
    "Augment",
    "ByteSpan",
    "ClipDataset",
    "Decoder",
    "Episode",
    "FramefeedError",
    "Frames",
    "GopGroup",
    "Latest",
    "LeRobotDataset",
    "LeRobotDatasetMetadata",
    "Mixture",
    "PaimonDataset",
    "RecordingDataset",
    "Video",
    "check",
    "gop_groups",
    "scatter",
]
