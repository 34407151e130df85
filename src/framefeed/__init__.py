"""Exact video frames for robot-learning training, at the speed of the codec."""

from framefeed.errors import FramefeedError
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.recording.dataset import RecordingDataset
from framefeed.recording.episode import Episode
from framefeed.storage.source import ByteSpan
from framefeed.video.frames import Frames
from framefeed.video.groups import Decoder, GopGroup, gop_groups, scatter
from framefeed.video.video import Video

__all__ = [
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
