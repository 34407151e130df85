"""From `delta_timestamps` and `delta_steps` to offsets in rows."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.arguments import IntArray, is_ordered, of_kind
from framefeed.errors import BadValueError
from framefeed.pixels.draws import Keys, uniform
from framefeed.samples.mapping import UserFunction

_LONGEST_WINDOW = 1 << 20
_FURTHEST_STEP = 1 << 40
_TRIAL_LENGTH = 1000


Steps: TypeAlias = Mapping[str, Iterable[int] | Callable[..., Any]]


class VaryingOffsets(NamedTuple):
    """The user's function for offsets that vary by sample."""

    function: UserFunction
    first_key: str
    """The first key that was given this function. The random numbers depend on it."""

    def of(self, frame_index: IntArray, length: IntArray, keys: Keys, width: int | None = None) -> IntArray:
        given = np.asarray(
            self.function.call(frame_index.copy(), length.copy(), uniform(keys, self.first_key))
        )
        offsets = given[:, None] if given.ndim == 1 else given
        is_whole = (
            offsets.dtype.kind in "iu" and offsets.ndim == 2 and 0 < offsets.shape[1] <= _LONGEST_WINDOW
        )
        if not is_whole or offsets.shape != (len(keys), width or offsets.shape[1]):
            raise BadValueError(
                f"The function in delta_steps[{self.first_key!r}] must give whole numbers of shape "
                f"({len(keys)}, {width or 'steps'}), but gave {given.dtype} of shape {given.shape}.",
                kind="bad_function",
                remedy="Give each sample the same number of offsets, with .astype(int).",
            )
        return offsets.astype(np.int64).clip(-_FURTHEST_STEP, _FURTHEST_STEP)


def varying_offsets(
    delta_steps: Steps | None, earlier: Mapping[str, VaryingOffsets] | None = None
) -> dict[str, VaryingOffsets]:
    """Keys that were given the same function share one, also with the `earlier` keys."""
    found, known = {}, list((earlier or {}).values())
    for key, function in (delta_steps or {}).items():
        if callable(function):
            known.append(VaryingOffsets(UserFunction(function), key))
            found[key] = next(each for each in known if each.function.call == function)
    return found


def window_steps(
    delta_timestamps: Mapping[str, Sequence[float]] | None,
    keys: Collection[str],
    fps: float | None,
    tolerance_s: float,
    source: str,
    delta_steps: Steps | None = None,
) -> dict[str, IntArray]:
    """Each key's offsets as whole rows. Those that vary by sample are zeros here."""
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
            offsets_s = np.fromiter(offsets if is_ordered(offsets) else (), np.float64)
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
        if callable(given):
            trial = VaryingOffsets(UserFunction(given), key).of(
                np.arange(2), np.full(2, _TRIAL_LENGTH), np.zeros(2, np.uint64)
            )
            steps[key] = np.zeros_like(trial[0])
        else:
            steps[key] = _whole_steps(given, f"{source}: delta_steps[{key!r}]")
    return steps


def _whole_steps(given: Iterable[int], name: str) -> IntArray:
    try:
        offsets = list(islice(given, _LONGEST_WINDOW + 1)) if is_ordered(given) else []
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
