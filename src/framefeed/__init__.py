"""Exact video frames for robot-learning training, at the speed of the codec."""

from typing import TYPE_CHECKING

from framefeed.errors import FramefeedError
from framefeed.pixels.augment import Augment
from framefeed.recording.dataset import RecordingDataset
from framefeed.recording.episode import Episode
from framefeed.storage.source import ByteSpan
from framefeed.video.frames import Frames
from framefeed.video.groups import Decoder, GopGroup, gop_groups, scatter
from framefeed.video.video import Video

if TYPE_CHECKING:
    from framefeed.lerobot.dataset import LeRobotDataset
else:

    def __getattr__(name):
        if name != "LeRobotDataset":
            raise AttributeError(f"module 'framefeed' has no attribute {name!r}")
        from framefeed.lerobot.dataset import LeRobotDataset  # Late, since only it needs PyArrow's 40 MB.

        return LeRobotDataset


__all__ = [
    "Augment",
    "ByteSpan",
    "Decoder",
    "Episode",
    "FramefeedError",
    "Frames",
    "GopGroup",
    "LeRobotDataset",
    "RecordingDataset",
    "Video",
    "gop_groups",
    "scatter",
]
