"""The faults of the numbers that a policy learns from, in any kind of dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.formats.lerobot.table import POLICY_INPUTS


def stats_faults(meta: Any) -> Iterator[FramefeedError]:
    try:
        stats = meta.stats
    except FramefeedError as error:
        yield error
        return
    if stats is None:
        yield meta._no_stats()
        return
    for key in (key for key in POLICY_INPUTS if key in meta.features):
        if not {"mean", "std"} <= stats.get(key, {}).keys():
            cause = f"The statistics lack the mean or std of {key!r}, to normalise it with."
            yield BadValueError(cause, kind="bad_stats", remedy="Compute them again.")
        if not all(np.isfinite(values).all() for values in stats.get(key, {}).values()):
            cause = f"The statistics of {key!r} are not all finite, so nor is anything normalised by them."
            yield BadValueError(cause, kind="bad_stats", remedy="Compute them again.")


def unfinite(key: str, is_bad: NDArray[np.bool_], file: str) -> Iterator[FramefeedError]:
    """A fault, if any of an episode's rows is marked."""
    if is_bad.any():
        count = counted(int(is_bad.sum()), "row")
        cause = f"{key!r} is missing, NaN or infinite in {count}, from row {is_bad.argmax()}."
        yield BadValueError(cause, kind="not_finite", file=file, remedy="Correct the values.")
