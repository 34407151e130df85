"""lerobot's `--dataset.image_transforms` settings, as an `Augment` that draws from the same distribution."""

import math
from collections.abc import Mapping
from typing import Any

from framefeed.errors import BadValueError, FramefeedError
from framefeed.pixels.augment import (
    MAX_STEPS,
    Augment,
    Crop,
    Op,
    Recipe,
    Step,
    Warp,
    checked_range,
    colour_step,
    following,
)

_COLOURS = {
    "Identity": (),
    "ColorJitter": ("brightness", "contrast", "saturation", "hue"),
    "SharpnessJitter": ("sharpness",),
}
# The values at which the other arguments of a turn or a shift change nothing.
_PLAIN: dict[str, tuple[Any, ...]] = {"fill": (0,), "interpolation": ("nearest", 0), "expand": (False,)}


def augment_of(config: Any) -> Augment:
    """`config` is lerobot's `ImageTransformsConfig`. Whatever has no equal is refused, by name."""
    steps, warps = [], []
    for name, transform in config.tfs.items():
        if transform.weight <= 0:
            continue
        given = {key: value for key, value in transform.kwargs.items() if value is not None}
        try:
            if transform.type in ("RandomAffine", "RandomRotation"):
                warps.append(_warp(given, transform.type == "RandomAffine"))
                step = Step(Op.WARP)
            else:
                step = _colour(transform.type, given)
            steps.append(Step(step.op, step.amount, float(transform.weight)))
            if len(warps) > 1 or len(steps) > MAX_STEPS or not math.isfinite(transform.weight):
                raise BadValueError(f"it takes {MAX_STEPS} transforms of finite weight, and one that turns.")
        except FramefeedError as error:
            raise BadValueError(
                f"--augment cannot draw as --dataset.image_transforms.tfs.{name} does: {error}",
                remedy="Change that transform, or leave out --augment, and they all run in Python.",
            ) from None
    recipe = Recipe(Crop(), (*warps, Warp())[0], tuple(steps), config.max_num_transforms, config.random_order)
    return following(Augment(), recipe, "Augment of --dataset.image_transforms")


def _colour(kind: str, given: Mapping[str, Any]) -> Step:
    if kind not in _COLOURS:
        raise BadValueError(f"Augment has nothing like {kind}.")
    if unknown := [key for key in given if key not in _COLOURS[kind]]:
        raise BadValueError(f"{kind} has no {unknown[0]}.")
    steps = [step for key, amount in given.items() if (step := colour_step(Op[key.upper()], amount)).op]
    if len(steps) > 1:
        raise BadValueError("it changes several things in a random order. Give each a transform of its own.")
    return steps[0] if steps else Step(Op.NONE)


def _warp(given: dict[str, Any], is_affine: bool) -> Warp:
    low, high = checked_range("degrees", given.pop("degrees", None), 0, -360, 360)
    shares = given.pop("translate", (0, 0)) if is_affine else (0, 0)
    for key, value in given.items():
        if getattr(value, "value", value) not in _PLAIN.get(key, ()):
            raise BadValueError(f"Augment has nothing like {key}={value!r:.200}.")
    if not isinstance(shares, list | tuple) or len(shares) != 2:
        raise BadValueError(f"translate must be two shares, not {shares!r:.200}.")
    across, down = (checked_range("translate", share, 0, -1, 1) for share in shares)
    # An affine transform turns clockwise, and a rotation anticlockwise.
    return Warp((-high, -low) if is_affine else (low, high), down, across)
