"""A dataset in parts that begin at keyframes, so that no two of them decode the same GOP."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot_base.videos import VideoCamera
from framefeed.video.parts import whole_gops


def dataset_part(dataset: LeRobotDataset, first: int, stop: int, block_rows: int) -> Iterator[dict[str, Any]]:
    """Batches of the GOPs that begin at rows from `first` to `stop`. So each row is in exactly one part.

    The dataset must be the part's own copy. Unless it says otherwise, it is set to decode on one core.
    """
    driver = dataset.batch_driver()
    driver.engine._parallelism = driver.engine._parallelism or 1
    first_slot, last_slot = dataset._selection.slots_of(np.array([first, stop - 1])).tolist()
    for slot in range(first_slot, last_slot + 1):
        edges = _gop_edges(getattr(driver.samples.source, "_whole", driver.samples.source), slot)
        begin, end = np.minimum(edges.searchsorted([first, stop]), len(edges) - 1)
        for rows in whole_gops(edges[begin:end], int(edges[end]), block_rows):
            yield driver.read(dataset._indices(rows), True).batch


def _gop_edges(source: Any, slot: int) -> IntArray:
    """The rows of an episode at which a GOP begins, and then the row after its last."""
    first, stop = source.edges[slot : slot + 2].tolist()
    rows = np.arange(first, stop)
    if camera := next((each for each in source.cameras.values() if isinstance(each, VideoCamera)), None):
        slots = np.full(len(rows), slot)
        source.load(slots)
        (share,) = camera.shares(rows, slots)
        rows = rows[np.diff(share.stream.locate(share.frame_ids)[1], prepend=-1) != 0]
    return np.append(rows, stop)
