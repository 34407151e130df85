"""Depth cameras: from stored values to metres or millimetres, with lerobot's arithmetic."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError
from framefeed.pixels.convert import PixelFormat
from framefeed.samples.camera import DepthValues, LiveDepth
from framefeed.samples.meta import camera_info

_CODES = 4096
_CODE_SETTINGS = {"video.depth_min", "video.depth_max", "video.shift", "video.use_log"}
# No depth camera sees farther in metres, or only nearer in millimetres.
_FARTHEST_M = 100


def depth_pixels(feature: dict[str, Any], unit: str) -> PixelFormat:
    """How a depth camera's pictures become distances in `unit`, or an error if nothing says what they hold.

    A video holds lerobot's 12-bit code, or millimetres as 16-bit grey. Its declared pixel format says which,
    and each decoded picture must agree.
    """
    info = {key: value for key, value in camera_info(feature).items() if value is not None}
    if feature["dtype"] == "image":
        return PixelFormat("depth", rotate=False, to_float=DepthDistances(_raw_unit(info), unit))
    declared, has_code = str(info.get("video.pix_fmt", "gray12le")), bool(info.keys() & _CODE_SETTINGS)
    if re.search("(gray|p)12[lb]e$", declared):
        _declared_unit(info)  # The statistics are in it.
        values, is_assumed = DepthVideoValues.of(info, unit), "video.pix_fmt" not in info
        return PixelFormat("depth", rotate=False, to_float=values, depth_bits=12, is_depth_assumed=is_assumed)
    if declared in ("gray16le", "gray16be") and not has_code and _raw_unit(info) != "m":
        return PixelFormat("depth", rotate=False, to_float=DepthDistances("mm", unit), depth_bits=16)
    coded = " with the settings of a 12-bit code" if has_code else " in metres" * ("gray16" in declared)
    raise _refusal(
        f"depth must be 12-bit codes or 16-bit grey millimetres, and this is {declared!r:.80}{coded}",
        "Correct its video.pix_fmt, or take is_depth_map out to read it as colour.",
    )


def _refusal(cause: str, remedy: str) -> BadValueError:
    without = "To go without the camera, pass cameras=."
    return BadValueError(f"{cause}.", kind="unsupported", remedy=f"{remedy} {without}")


def _declared_unit(info: dict[str, Any]) -> str | None:
    if (unit := info.get("depth_unit")) is None:
        return None
    if not (spelt := re.fullmatch(r"(mm|millimet(?:er|re)s?)|m|met(?:er|re)s?", str(unit).lower())):
        raise _refusal(f"its depth_unit is {unit!r:.80}", 'Only "mm" and "m" are read.')
    return "mm" if spelt[1] else "m"


def _raw_unit(info: dict[str, Any]) -> str | None:
    """The unit of stored distances. Writers disagree on whether a scale multiplies or divides."""
    unit = _declared_unit(info)
    for key, scale in info.items():
        if key.endswith("depth_scale") and scale not in ((1,) if unit == "m" else (1, 0.001, 1000)):
            raise _refusal(f"its {key} is {scale!r:.80}", "Store millimetres or metres.")
    return unit


def stats_unit(feature: dict[str, Any], stats: dict[str, NDArray[Any]]) -> str | None:
    """The unit of a camera's stored statistics. If none is declared, their size tells."""
    with suppress(BadValueError):  # Reading the camera reports it.
        if (unit := _declared_unit(camera_info(feature))) or "max" not in stats:
            return unit
        return "m" if stats["max"].max(initial=0) <= _FARTHEST_M else "mm"
    return None


@dataclass(frozen=True)
class DepthDistances:
    """Stored distances. With no unit, whole numbers are millimetres and floats metres, as lerobot records."""

    stored_unit: str | None
    unit: str

    def __call__(self, plane: NDArray[Any], out: NDArray[np.float32]) -> None:
        if plane.itemsize == 1:
            raise _refusal(
                "8-bit pictures hold no distances", "Take is_depth_map out to read them as they are."
            )
        stored = self.stored_unit or ("m" if plane.dtype.kind == "f" else "mm")
        is_assumed = stored == "m" and not self.stored_unit
        if is_assumed and plane.max(initial=0, where=np.isfinite(plane)) > _FARTHEST_M:
            cause = f"it has floats above {_FARTHEST_M}, which may be metres or millimetres"
            raise _refusal(cause, "Declare its depth_unit in meta/info.json.")
        out[...] = plane
        if stored != self.unit:
            (np.multiply if stored == "m" else np.divide)(out, np.float32(1000), out=out)

    def for_live(self) -> LiveDepth:
        """Whole numbers are millimetres. So are floats if the dataset declares that unit, and else metres."""
        usual = DepthValues(self.unit).for_live()
        return replace(usual, floats=usual.whole_numbers) if self.stored_unit == "mm" else usual


@dataclass(frozen=True)
class DepthVideoValues:
    """Turns 12-bit codes into distances, through a table."""

    nearest_m: float
    farthest_m: float
    shift_m: float
    logarithmic: bool
    unit: str

    @classmethod
    def of(cls, info: dict[str, Any], unit: str) -> "DepthVideoValues":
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

    def for_live(self) -> LiveDepth:
        """A camera gives distances, not codes. The encoding clipped them to its range."""
        return replace(
            DepthValues(self.unit).for_live(), limits=(float(self._table[0]), float(self._table[-1]))
        )
