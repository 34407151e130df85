"""A dataset in parts that begin at keyframes, so that no two of them decode the same GOP."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.dataset.dataset import Dataset
from framefeed.samples.samples import Samples

# How many samples are looked at in one go, in the search for the end of a GOP.
_SEARCH_SAMPLES = 256


def dataset_part(dataset: Dataset, first: int, stop: int, block_rows: int) -> Iterator[dict[str, Any]]:
    """Batches of the GOPs that begin at samples from `first` to `stop`. Each sample is in exactly one part.

    A batch keeps to one episode, since the pictures of another may have another size. The dataset must be the
    part's own copy: unless it says otherwise, it is set to decode on one core.
    """
    driver, count = dataset.batch_driver(), len(dataset)
    driver.engine.default_to_one_core()

    def cuts(begin: int, end: int) -> tuple[IntArray, IntArray]:
        """The samples from `begin` to `end` that begin a GOP, and those that begin an episode."""
        numbers = np.arange(begin - 1, min(end, count))
        episodes, keyframes = _gops(driver.samples, driver.rows(dataset._indices(numbers)).rows)
        is_new = np.diff(episodes) != 0
        return numbers[1:][is_new | (np.diff(keyframes) != 0)], numbers[1:][is_new]

    def next_gop(number: int) -> int:
        """The first sample from this one on that begins a GOP."""
        found = (cuts(at, at + _SEARCH_SAMPLES)[0] for at in range(number, count, _SEARCH_SAMPLES))
        return number and next((int(each[0]) for each in found if len(each)), count)

    at, end = next_gop(first), next_gop(stop)
    while at < end:
        most = min(at + block_rows, end)
        gops, episodes = cuts(at + 1, most + 1)
        if len(episodes):
            after = int(episodes[0])
        else:
            after = end if most == end else int(gops[-1]) if len(gops) else next_gop(most)
        yield driver.read(dataset._indices(np.arange(at, after)), True).batch
        at = after


def _gops(samples: Samples, rows: IntArray) -> tuple[IntArray, IntArray]:
    """Each row's episode, and its keyframe in the first video camera that it has. Others stand alone."""
    source = samples.source
    source.load(episodes := source.episodes_of(rows))
    keyframes = -1 - rows
    for key in (key for key, camera in samples.cameras.items() if camera.is_video):
        if len(left := np.flatnonzero(keyframes < 0)):  # A mixture's sources may have different cameras.
            for stream, frame_ids, slots in source.frames(key, rows[left], episodes[left]):
                keyframes[left[slots]] = stream.locate(frame_ids)[1]
    return episodes, keyframes
