"""`ClipDataset.meta`: its videos, under lerobot's names."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from framefeed.clips.catalogue import Facts
from framefeed.clips.source import CAMERA

# What a stream that has no times is taken to run at.
_DEFAULT_FPS = 25


class ClipMetadata:
    """Of the videos that give clips. Where they differ, it has the size and the rate of most frames."""

    def __init__(self, videos: Sequence[Facts]) -> None:
        sizes, rates = Counter[tuple[int, int]](), Counter[float]()
        for each in videos:
            sizes[each.height, each.width] += each.frames
            rates[each.fps or _DEFAULT_FPS] += each.frames
        fps = rates.most_common(1)[0][0]
        self.fps = int(fps) if fps == int(fps) else fps
        self.total_episodes, self.total_frames = len(videos), sizes.total()
        self.camera_keys, self.video_keys = [CAMERA], [CAMERA]
        self.image_keys, self.depth_keys = list[str](), list[str]()
        shape, axes = (*sizes.most_common(1)[0][0], 3), ["height", "width", "channels"]
        self.features: dict[str, dict[str, Any]] = {
            CAMERA: {"dtype": "video", "shape": shape, "names": axes},
            "video_index": {"dtype": "int64", "shape": (1,), "names": None},
            "frame_indices": {"dtype": "int64", "shape": (1,), "names": None},
        }
        self.stats: dict[str, dict[str, Any]] = {}
