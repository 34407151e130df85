"""Exact video frames for robot-learning training, at the speed of the codec."""

import importlib
from typing import TYPE_CHECKING

from framefeed.clips.dataset import ClipDataset
from framefeed.errors import FramefeedError
from framefeed.pixels.augment import Augment
from framefeed.recording.dataset import RecordingDataset
from framefeed.recording.episode import Episode
from framefeed.recording.latest import Latest
from framefeed.storage.source import ByteSpan
from framefeed.video.frames import Frames
from framefeed.video.groups import Decoder, GopGroup, gop_groups, scatter
from framefeed.video.video import Video

__version__ = "0.1.0"
# Imported on first use, since only they need PyArrow's 40 MB.
_LATE = {
    "LeRobotDataset": "framefeed.lerobot.dataset",
    "LeRobotDatasetMetadata": "framefeed.lerobot.dataset_metadata",
    "Mixture": "framefeed.mixing.mixture",
    "PaimonDataset": "framefeed.paimon.dataset",
    "check": "framefeed.checking.check",
}

if TYPE_CHECKING:
    from framefeed.checking.check import check
    from framefeed.lerobot.dataset import LeRobotDataset
    from framefeed.lerobot.dataset_metadata import LeRobotDatasetMetadata
    from framefeed.mixing.mixture import Mixture
    from framefeed.paimon.dataset import PaimonDataset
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
