"""What `check` adds for an RLDS dataset: the checksum of each episode's record."""

from functools import partial

import numpy as np

from framefeed.errors import FramefeedError, or_fault
from framefeed.executor import map_parallel
from framefeed.formats.rlds.dataset import RLDSMetadata
from framefeed.formats.rlds.source import Episodes
from framefeed.formats.rlds.tfrecord import RecordReader
from framefeed.inspection.datasets import DatasetInspector
from framefeed.inspection.report import Advance, Checker


class RLDSInspector(DatasetInspector):
    meta: RLDSMetadata

    def check(self, checker: Checker) -> list[int]:
        numbers, episodes = super().check(checker), self.meta.stored_episodes
        slots = np.searchsorted(episodes.numbers, numbers).tolist()
        with checker.progress("Checksums", len(slots)) as advance:
            verify = partial(or_fault, partial(_verify, episodes, advance))
            faults = map_parallel("open", episodes.split.folder.open_width(), verify, slots)
        for number, fault in zip(numbers, faults):
            if isinstance(fault, FramefeedError):
                checker.add(fault, None, [number])
        return numbers


def _verify(episodes: Episodes, advance: Advance, slot: int) -> None:
    advance(1)
    file, payload = episodes.place(slot)
    RecordReader(file, 0).verify(*payload)
