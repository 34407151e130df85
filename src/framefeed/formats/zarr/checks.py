"""What `check` adds for a Zarr store: the absent chunks of numbers, which are read as the fill value."""

from contextlib import suppress

import numpy as np

from framefeed.errors import FramefeedError, MissingFileError
from framefeed.formats.zarr.dataset import ZarrMetadata
from framefeed.inspection.datasets import DatasetInspector
from framefeed.inspection.report import Checker

_REMEDY = (
    "zarr leaves out a chunk that holds nothing else. If those are not the values, copy the store again."
)


class ZarrInspector(DatasetInspector):
    meta: ZarrMetadata

    def check(self, checker: Checker) -> list[int]:
        numbers, episodes = super().check(checker), self.meta.stored_episodes
        for number, slot in zip(numbers, np.searchsorted(episodes.numbers, numbers).tolist()):
            for array in (each for each in episodes.arrays.values() if each.spec.fill_value is not None):
                with suppress(FramefeedError):  # The general checks have reported it.
                    chunks = (
                        c for n in array.slab_numbers(*episodes.span(slot)) for c in array.slab(n).chunks
                    )
                    if absent := next((each for each in chunks if isinstance(each, MissingFileError)), None):
                        cause = f"{absent.detail} Its values are read as {array.spec.fill_value!r}."
                        fault = MissingFileError(cause, kind=absent.kind, file=absent.file, remedy=_REMEDY)
                        checker.add(fault, None, [number], stops_training=False)
        return numbers
