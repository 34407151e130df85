"""An `Augment`'s draws, as pure functions of whole numbers, and the programs that they make for the kernel.

Seeded runs repeat only while the hash, and the use of each random number, stay as they are.
"""

import hashlib
from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.pixels.augment import MAX_STEPS, Augment, Crop, Op, Recipe, settings_of

Keys: TypeAlias = NDArray[np.uint64]
Floats: TypeAlias = NDArray[np.float64]
Size: TypeAlias = tuple[int, int]

PROGRAM = np.dtype(
    [
        *((name, np.float64, 2) for name in ("begin", "length", "reach")),
        ("cosine", np.float64),
        ("sine", np.float64),
        ("shift", np.float64, 2),
        *((name, np.float64, MAX_STEPS) for name in ("kinds", "amounts")),
    ]
)
"""`Program` of native/kernel.h. Pairs are down, then across."""

# Like torchvision, draw a crop's area and shape again when it does not fit.
_CROP_TRIES = 10
_USES = np.dtype(
    [
        ("place", np.float64, 2),
        *((name, np.float64, _CROP_TRIES) for name in ("scale", "ratio")),
        ("degrees", np.float64),
        ("shift", np.float64, 2),
        *((name, np.float64, MAX_STEPS) for name in ("choice", "amount")),
        ("coloured", np.float64),  # New uses go last, so that the others keep their numbers.
    ]
)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_COUNTERS = np.arange(1, _USES.itemsize // 8 + 1, dtype=np.uint64) * _GOLDEN


def _mixed(keys: Keys) -> Keys:
    """SplitMix64's finaliser."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)


def _hashed(parts: Iterable[object]) -> np.uint64:
    text = "|".join(map(str, parts)).encode(errors="backslashreplace")
    return np.uint64(int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()))


def sample_keys(seed: int, epoch: int, rows: IntArray, repeats: IntArray) -> Keys:
    """`repeats` has how often each row has come before, in this epoch."""
    keys = _mixed(_hashed((seed, epoch)) + rows.astype(np.uint64) * _GOLDEN)
    return _mixed(keys + repeats.astype(np.uint64) * _GOLDEN)


def uniform(keys: Keys, purpose: str) -> Floats:
    """A number in [0, 1) for each sample, which has nothing to do with those of its augmentation."""
    return (_mixed(keys ^ _hashed(["uniform", purpose])) >> np.uint64(11)) * 2.0**-53


@cache
def whole_picture(size: Size) -> NDArray[np.void]:
    """One program, which changes nothing."""
    programs = np.zeros(1, PROGRAM)
    programs["length"], programs["reach"], programs["cosine"] = size, 1, 1
    return programs


class Draws:
    """One camera's, for the samples of a batch."""

    def __init__(self, augment: Augment, camera: str, keys: Keys, window_len: int) -> None:
        """Slot n belongs to the sample with `keys[n // window_len]`."""
        self.window_len = window_len
        self._recipe, is_shared = settings_of(augment)
        keys = keys if is_shared else _mixed(keys ^ _hashed([camera]))
        self._random = ((_mixed(keys[:, None] + _COUNTERS) >> np.uint64(11)) * 2.0**-53).view(_USES)[:, 0]

    def programs(self, whole: Size, kept: Size, size: Size) -> NDArray[np.void]:
        """For pictures of size `whole`, that arrive at size `kept`, and leave at `size`."""
        recipe, random = self._recipe, self._random
        programs = np.zeros(len(random), PROGRAM)
        lengths = np.rint(_crop_sides(recipe.crop, random) * whole).clip(1, whole)
        room = whole - lengths
        begins = np.rint(room / 2) if recipe.crop.is_centred else np.floor(random["place"] * (room + 1))
        shrink = np.divide(kept, whole)
        programs["begin"], programs["length"] = begins * shrink, lengths * shrink
        # Shrinking has blurred the picture by a tent of one kept pixel, and blurs add up in their squares.
        blur = (programs["length"] / size) ** 2 - (shrink < 1)
        programs["reach"] = np.sqrt(np.maximum(blur, 1))
        angles = np.radians(_within(recipe.warp.degrees, random["degrees"]))
        programs["cosine"], programs["sine"] = np.cos(angles), np.sin(angles)
        programs["shift"] = np.rint(_within(np.transpose(recipe.warp[1:]), random["shift"]) * size)
        if count := len(recipe.steps):
            programs["kinds"][:, :count], programs["amounts"][:, :count] = _steps(recipe, random)
        return programs


def _within(span: tuple[float, float] | Floats, random: Floats) -> Floats:
    values: Floats = np.minimum(span[0] + (span[1] - span[0]) * random, span[1])
    return values


def _crop_sides(crop: Crop, random: NDArray[np.void]) -> Floats:
    scales = _within(crop.scale, random["scale"])
    ratios = np.exp(_within(np.log(crop.ratio), random["ratio"]))
    fits = scales <= np.minimum(ratios, 1 / ratios)
    first, is_found = (np.arange(len(random)), fits.argmax(1)), fits.any(1)
    scale = np.where(is_found, scales[first], crop.scale[0])
    ratio = np.where(is_found, ratios[first], crop.squarest_ratio)
    return np.stack([np.sqrt(scale / ratio), np.sqrt(scale * ratio)], 1)


def _steps(recipe: Recipe, random: NDArray[np.void]) -> tuple[Floats, Floats]:
    ops, spans, weights = map(np.array, zip(*recipe.steps))
    amounts = _within(spans.T, random["amount"][:, : len(ops)])
    # A race of exponential times draws by weight, without replacement.
    drawn = (-np.log1p(-random["choice"][:, : len(ops)]) / weights).argsort(1, kind="stable")
    is_chosen = drawn.argsort(1) < recipe.chosen
    if recipe.colour_probability < 1:
        is_chosen &= (random["coloured"][:, None] < recipe.colour_probability) | (ops == Op.WARP)
    kinds, amounts = np.where(is_chosen, ops, Op.NONE), np.where(is_chosen, amounts, 0)
    if recipe.is_shuffled:
        return np.take_along_axis(kinds, drawn, 1), np.take_along_axis(amounts, drawn, 1)
    return kinds, amounts
