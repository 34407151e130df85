"""From `delta_timestamps` and `delta_steps` to offsets in rows."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from framefeed.arguments import IntArray, of_kind
from framefeed.errors import BadValueError

_LONGEST_WINDOW = 1 << 20
_FURTHEST_STEP = 1 << 40


def window_steps(
    delta_timestamps: Mapping[str, Sequence[float]] | None,
    keys: Collection[str],
    fps: float | None,
    tolerance_s: float,
    source: str,
    delta_steps: Mapping[str, Iterable[int]] | None = None,
) -> dict[str, IntArray]:
    """Each key's offsets as whole rows."""
    of_kind("delta_steps", delta_steps, Mapping, "a dict from keys to offsets in rows")
    of_kind("delta_timestamps", delta_timestamps, Mapping, "a dict from keys to offsets")
    steps = {}
    for key, offsets in (delta_timestamps or {}).items():
        if key not in keys:
            raise BadValueError(
                f"{source}: delta_timestamps names {key!r}, which is not among {sorted(keys)}."
            )
        if fps is None:
            raise BadValueError(
                f"{source} has no frame rate, which delta_timestamps needs.",
                remedy="Pass fps=, or give the window in rows with delta_steps.",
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
    for key, given in (delta_steps or {}).items():
        if key not in keys:
            raise BadValueError(f"{source}: delta_steps names {key!r}, which is not among {sorted(keys)}.")
        if key in steps:
            raise BadValueError(
                f"{source}: both delta_timestamps and delta_steps name {key!r}. Keep it in one of them."
            )
        steps[key] = _whole_steps(given, f"{source}: delta_steps[{key!r}]")
    return steps


def _whole_steps(given: Iterable[int], name: str) -> IntArray:
    try:
        offsets = list(islice(given, _LONGEST_WINDOW + 1))
        rows = [operator.index(each) for each in offsets if not isinstance(each, bool | np.bool_)]
    except TypeError:
        offsets = rows = []
    if len(offsets) > _LONGEST_WINDOW:
        raise BadValueError(f"{name} has more than {_LONGEST_WINDOW:,} offsets. Ask for a shorter window.")
    if not rows or len(rows) < len(offsets) or max(map(abs, rows)) > _FURTHEST_STEP:
        raise BadValueError(
            f"{name} must be one or more whole numbers of rows, such as range(16) or [-1, 0], "
            f"not {given!r:.200}. For seconds, use delta_timestamps."
        )
    return np.array(rows, np.int64)
