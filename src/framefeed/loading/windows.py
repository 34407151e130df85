"""Windows: the rows around a sample that `delta_timestamps` asks for."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, of_kind
from framefeed.errors import BadValueError


def window_steps(
    delta_timestamps: Mapping[str, Sequence[float]] | None,
    keys: Collection[str],
    fps: float,
    tolerance_s: float,
    source: str,
) -> dict[str, IntArray]:
    """Each key's offsets as whole rows."""
    of_kind("delta_timestamps", delta_timestamps, Mapping, "a dict from keys to offsets")
    steps = {}
    for key, offsets in (delta_timestamps or {}).items():
        if key not in keys:
            raise BadValueError(
                f"{source}: delta_timestamps names {key!r}, which is not among {sorted(keys)}."
            )
        try:
            offsets_s = np.fromiter(offsets, np.float64)
        except (TypeError, ValueError):
            offsets_s = np.empty(0)
        if not len(offsets_s) or not (np.abs(offsets_s) < 1e9).all():
            raise BadValueError(
                f"{source}: delta_timestamps[{key!r}] must be a list of one or more offsets in seconds."
            )
        rows = np.rint(offsets_s * fps)
        off_grid = np.abs(offsets_s * fps - rows) / fps > tolerance_s
        if off_grid.any():
            raise BadValueError(
                f"{source}: the offsets {offsets_s[off_grid].tolist()} for {key!r} are not within "
                f"tolerance_s={tolerance_s} of a multiple of 1/{fps} s, so no episode has frames there. "
                f"Write each as n / {fps}."
            )
        steps[key] = rows.astype(np.int64)
    return steps


def window_rows(
    rows: IntArray, steps: IntArray, first_rows: IntArray, stop_rows: IntArray
) -> tuple[IntArray, NDArray[np.bool_]]:
    """Each sample's window, held inside its episode by repeating the edge, and where that happened."""
    wanted = rows[:, None] + steps
    held = np.minimum(np.maximum(wanted, first_rows[:, None]), stop_rows[:, None] - 1)
    return held, held != wanted
