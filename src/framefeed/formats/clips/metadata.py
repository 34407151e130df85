"""`ClipDataset.meta`: its videos, under lerobot's names."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from framefeed.arguments import IntArray
from framefeed.formats.clips.catalogue import Facts
from framefeed.formats.clips.source import CAMERA
from framefeed.samples.meta import Meta

# What a stream that has no times is taken to run at.
_DEFAULT_FPS = 25


def describe(videos: Iterable[Facts], edges: IntArray) -> Meta:
    """Where they differ, it has the size and the rate of most frames. No column calls for statistics."""
    sizes, rates = Counter[tuple[int, int]](), Counter[float]()
    for each in videos:
        sizes[each.height, each.width] += each.frames
        rates[each.fps or _DEFAULT_FPS] += each.frames
    size, fps = sizes.most_common(1)[0][0], rates.most_common(1)[0][0]
    axes = ["height", "width", "channels"]
    features: dict[str, dict[str, Any]] = {CAMERA: {"dtype": "video", "shape": (*size, 3), "names": axes}}
    features |= {
        key: {"dtype": "int64", "shape": (1,), "names": None} for key in ("video_index", "frame_indices")
    }
    return Meta(features, int(fps) if fps == int(fps) else fps, edges, dict)
