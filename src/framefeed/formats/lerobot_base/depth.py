"""Depth cameras: from stored values to metres or millimetres, with lerobot's arithmetic."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError
from framefeed.pixels.convert import unit_floats
from framefeed.samples.meta import camera_info

_CODES = 4096


def unit_change(feature: dict[str, Any], output_unit: str | None) -> int:
    """The power of 1000 that takes stored values to `output_unit`, or 0 if either unit is unknown."""
    stored = camera_info(feature).get("depth_unit")
    return 0 if output_unit is None or stored in (None, output_unit) else 1 if stored == "m" else -1


@dataclass(frozen=True)
class DepthImageValues:
    change: int

    def __call__(self, plane: NDArray[Any], out: NDArray[np.float32]) -> None:
        unit_floats(plane, out)
        if self.change:
            (np.multiply if self.change > 0 else np.divide)(out, np.float32(1000), out=out)


@dataclass(frozen=True)
class DepthVideoValues:
    """Turns 12-bit codes into distances, through a table."""

    nearest_m: float
    farthest_m: float
    shift_m: float
    logarithmic: bool
    unit: str

    @classmethod
    def of(cls, feature: dict[str, Any], unit: str) -> "DepthVideoValues":
        info = {key: value for key, value in camera_info(feature).items() if value is not None}
        defaults = {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5}
        nearest, farthest, shift = (info.get(key, default) for key, default in defaults.items())
        logarithmic = bool(info.get("video.use_log", True))
        numbers = all(type(value) in (int, float) for value in (nearest, farthest, shift))
        if not (numbers and nearest < farthest and (nearest + shift > 0 or not logarithmic)):
            raise BadValueError(
                f"the depth range {nearest!r} to {farthest!r} with shift {shift!r} cannot be used.",
                kind="bad_metadata",
                remedy="It needs depth_min < depth_max and depth_min + shift > 0.",
            )
        return cls(nearest, farthest, shift, logarithmic, unit)

    @cached_property
    def _table(self) -> NDArray[np.float32]:
        low, high = self.nearest_m, self.farthest_m
        if self.logarithmic:
            low, high = math.log(low + self.shift_m), math.log(high + self.shift_m)
        step = np.float32((high - low) / (_CODES - 1))
        values = np.arange(_CODES, dtype=np.float32) * step + np.float32(low)
        if self.logarithmic:
            # Rounded from float64. torch's float32 exp is one step away for about one code in a hundred.
            values = np.exp(values, dtype=np.float64).astype(np.float32) - np.float32(self.shift_m)
        values = values.clip(np.float32(self.nearest_m), np.float32(self.farthest_m))
        if self.unit == "mm":
            values = np.rint(values * np.float32(1000)).clip(0, 65535)
        return values.astype(np.float32)

    def __call__(self, plane: NDArray[Any], out: NDArray[np.float32]) -> None:
        self._table.take(plane, out=out, mode="clip")
