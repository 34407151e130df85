"""`Augment`: which random changes a camera's pictures get. draws.py draws them for the kernel."""

import copy
import math
import numbers
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from framefeed.errors import BadTypeError, BadValueError
from framefeed.pixels import kernel

Range: TypeAlias = tuple[float, float]
Amount: TypeAlias = float | Sequence[float] | None

MAX_FACTOR = 100
MAX_STEPS = 8


class Op(IntEnum):
    """As native/kernel.h numbers them."""

    NONE = 0
    BRIGHTNESS = 1
    CONTRAST = 2
    SATURATION = 3
    HUE = 4
    SHARPNESS = 5
    WARP = 6


class Crop(NamedTuple):
    scale: Range = (1, 1)
    ratio: Range = (1, 1)
    is_centred: bool = False

    @property
    def squarest_ratio(self) -> float:
        return min(max(1, self.ratio[0]), self.ratio[1])

    @property
    def smallest_sides(self) -> tuple[float, float]:
        """As shares of the picture's height and width."""
        least = self.scale[0]
        return max(least, math.sqrt(least / self.ratio[1])), max(least, math.sqrt(least * self.ratio[0]))


class Warp(NamedTuple):
    degrees: Range = (0, 0)
    """Anticlockwise."""
    down: Range = (0, 0)
    across: Range = (0, 0)


class Step(NamedTuple):
    op: Op
    amount: Range = (0, 0)
    weight: float = 1


class Recipe(NamedTuple):
    """After the crop, `chosen` of the steps are drawn by weight. They run in their own order, or as drawn."""

    crop: Crop = Crop()
    warp: Warp = Warp()
    steps: tuple[Step, ...] = ()
    chosen: int = MAX_STEPS
    is_shuffled: bool = False
    colour_probability: float = 1
    """How often the colour steps run at all."""
    evaluation_crop: bool = True


class Augment:
    """Random crops and colour changes, applied as frames are decoded. Immutable, and pickles.

    Every operation is off by default, and they run in the order of the arguments. A pair is a range,
    (low, high), and a number means what it does in torchvision. A draw depends only on the seed, the epoch,
    the sample and the camera, and all frames of a window share it.

    Args:
        crop_scale: The share of the picture's area. The crop is resized to `image_size`, or to full size.
        crop_ratio: Its width over its height, relative to the picture's own.
        rotate_degrees: Anticlockwise, about the middle. A number is the most either way.
        translate: Shares of the width and the height, drawn apart. A number is the most either way.
        brightness: A factor. A number is the most that it differs from 1.
        contrast: A factor, given in the same way.
        saturation: A factor, given in the same way.
        hue: A share of the colour circle, from -0.5 to 0.5. A number is the most either way.
        sharpness: A factor, given as `brightness` is.
        share_cameras: Whether one draw serves all of a sample's cameras.
        colour_probability: The share of the draws that get the colour changes and `sharpness`. The others
            get none of them, but are still cropped, turned and shifted.
        evaluation_crop: Whether `for_evaluation()` crops. Without it, evaluation sees the whole picture.

    Raises:
        ValueError: An amount is out of its range.
        RuntimeError: framefeed was installed without its compiled kernel.
    """

    def __init__(
        self,
        crop_scale: Amount = None,
        crop_ratio: Amount = (1, 1),
        *,
        rotate_degrees: Amount = None,
        translate: Amount = None,
        brightness: Amount = None,
        contrast: Amount = None,
        saturation: Amount = None,
        hue: Amount = None,
        sharpness: Amount = None,
        share_cameras: bool = False,
        colour_probability: float = 1,
        evaluation_crop: bool = True,
    ) -> None:
        for name, flag in (("share_cameras", share_cameras), ("evaluation_crop", evaluation_crop)):
            if not isinstance(flag, bool | np.bool_):
                raise BadTypeError(f"{name} must be True or False, not {flag!r:.200}.")
        if not (_is_number(colour_probability) and 0 <= colour_probability <= 1):
            raise BadValueError(
                f"colour_probability must be a number from 0 to 1, not {colour_probability!r:.200}."
            )
        shift = checked_range("translate", translate, 0, -1, 1)
        warp = Warp(checked_range("rotate_degrees", rotate_degrees, 0, -360, 360), shift, shift)
        given = zip(list(Op)[1:], (brightness, contrast, saturation, hue, sharpness))
        steps = [Step(Op.WARP)] * (warp != Warp()) + [colour_step(op, amount) for op, amount in given]
        self._recipe = Recipe(
            _crop(crop_scale, crop_ratio),
            warp,
            tuple(step for step in steps if step.op),
            colour_probability=float(colour_probability),
            evaluation_crop=bool(evaluation_crop),
        )
        self._share_cameras = bool(share_cameras)
        self._text = _call_text(self._recipe, self._share_cameras)
        kernel.require()

    @classmethod
    def lerobot(cls) -> Self:
        """The distribution of lerobot's default `image_transforms`: three of its six, at full size."""
        steps = map(colour_step, list(Op)[1:], (0.2, 0.2, 0.5, 0.05, 0.5))
        warp = Warp((-5, 5), (-0.05, 0.05), (-0.05, 0.05))
        return following(cls(), Recipe(Crop(), warp, (*steps, Step(Op.WARP)), 3), "Augment.lerobot()")

    def for_evaluation(self) -> Self:
        """The centre crop, at the middle of `crop_scale` and of `crop_ratio`, and nothing else.

        With `evaluation_crop=False` it is the whole picture.
        """
        crop = self._recipe.crop if self._recipe.evaluation_crop else Crop()
        scale, ratio = sum(crop.scale) / 2, math.sqrt(math.prod(crop.ratio))
        ratio = min(max(ratio, scale), 1 / scale)
        recipe = Recipe(Crop((scale, scale), (ratio, ratio), is_centred=True))
        return following(self, recipe, f"{self!r}.for_evaluation()")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Augment) and settings_of(self) == settings_of(other)

    def __hash__(self) -> int:
        return hash(settings_of(self))

    def __repr__(self) -> str:
        return self._text


def settings_of(augment: Augment) -> tuple[Recipe, bool]:
    """Its recipe, and whether cameras share a draw."""
    return augment._recipe, augment._share_cameras


_AnyAugment = TypeVar("_AnyAugment", bound=Augment)


def following(augment: _AnyAugment, recipe: Recipe, text: str) -> _AnyAugment:
    """A copy of an `Augment` with any recipe, such as one that its arguments cannot express."""
    augment = copy.copy(augment)
    augment._recipe, augment._text = recipe, text
    return augment


def centre_crop(scale: float, ratio: float) -> Augment:
    """What `for_evaluation` gives, from its crop's share of the area and its relative ratio."""
    recipe = Recipe(Crop((scale, scale), (ratio, ratio), is_centred=True))
    return following(Augment(), recipe, f"Augment({scale:g}, {ratio:g}).for_evaluation()")


def colour_step(op: Op, amount: Any) -> Step:
    """Its op is NONE if it would change nothing."""
    neutral, lowest, highest = (0, -0.5, 0.5) if op == Op.HUE else (1, 0, MAX_FACTOR)
    span = checked_range(op.name.lower(), amount, neutral, lowest, highest)
    return Step(Op.NONE) if span == (neutral, neutral) else Step(op, span)


def checked_range(name: str, value: Any, middle: float, lowest: float, highest: float) -> Range:
    """A pair as it is, and a number as that far to each side of `middle`."""
    if _is_number(value) and 0 <= value <= highest - middle:
        return float(max(lowest, middle - value)), float(middle + value)
    wording = f"a number from 0 to {highest - middle:g}, or (low, high) from {lowest:g} to {highest:g}"
    return (middle, middle) if value is None else _pair(name, value, lowest, highest, wording)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _pair(name: str, value: Any, lowest: float, highest: float, wording: str) -> Range:
    parts = value.tolist() if isinstance(value, np.ndarray) else value
    is_list = isinstance(parts, Sequence) and not isinstance(parts, str | bytes)
    if is_list and len(parts) == 2 and all(map(_is_number, parts)):
        if lowest <= parts[0] <= parts[1] <= highest:
            return float(parts[0]), float(parts[1])
    elif not is_list and not _is_number(value):
        raise BadTypeError(f"{name} must be {wording}, not {value!r:.200}.")
    raise BadValueError(f"{name} must be {wording}, not {value!r:.200}.")


def _crop(scale: Any, ratio: Any) -> Crop:
    def span(name: str, value: Any, lowest: float, highest: float) -> Range:
        wording = f"a number, or (low, high), from {lowest:g} to {highest:g}"
        if _is_number(value) and lowest <= value <= highest:
            return float(value), float(value)
        return (1, 1) if value is None else _pair(name, value, lowest, highest, wording)

    crop = Crop(span("crop_scale", scale, 1e-8, 1), span("crop_ratio", ratio, 0.001, 1000))
    most = min(crop.squarest_ratio, 1 / crop.squarest_ratio)
    if crop.scale[0] > most or (crop.scale[0] == 1 and crop.ratio != (1, 1)):
        raise BadValueError(
            f"No crop with crop_ratio={ratio!r} and crop_scale={scale!r} fits in a picture. "
            f"Let crop_scale go below {most:g}. crop_ratio is relative to the picture's own."
        )
    return crop


def _call_text(recipe: Recipe, share_cameras: bool) -> str:
    ranges = {"crop_scale": recipe.crop.scale, "crop_ratio": recipe.crop.ratio}
    given: dict[str, Any] = {name: span for name, span in ranges.items() if span != (1, 1)}
    ranges = {"rotate_degrees": recipe.warp.degrees, "translate": recipe.warp.down}
    given |= {name: span for name, span in ranges.items() if span != (0, 0)}
    given |= {step.op.name.lower(): step.amount for step in recipe.steps if step.op != Op.WARP}
    parts = [f"{name}=({low:g}, {high:g})" for name, (low, high) in given.items()]
    parts += ["share_cameras=True"] * share_cameras
    parts += [f"colour_probability={recipe.colour_probability:g}"] * (recipe.colour_probability != 1)
    parts += ["evaluation_crop=False"] * (not recipe.evaluation_crop)
    return f"Augment({', '.join(parts)})"
