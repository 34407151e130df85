"""What the commands' `--augment` names: the pictures that well-known policies train on."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from framefeed.errors import BadValueError
from framefeed.pixels.augment import Augment

LEROBOT = "lerobot"
_ARGUMENTS = (
    *("crop_scale", "crop_ratio", "rotate_degrees", "translate"),
    *("brightness", "contrast", "saturation", "hue", "sharpness", "colour_probability"),
)
_SWITCHES = {
    f"{name}={str(value).lower()}": {name: value}
    for name in ("share_cameras", "evaluation_crop")
    for value in (False, True)
}
_NUMBER = r"-?\d{0,9}\.?\d{1,9}"


@dataclass(frozen=True)
class Preset:
    augment: Augment | None
    image_size: tuple[int, int] | None = None
    letterbox: bool | str = False
    for_wrists: Augment | None = None
    """In place of `augment`, for cameras with "wrist" in their names."""

    def of_camera(self, key: str) -> Augment | None:
        return self.for_wrists if self.for_wrists and "wrist" in key else self.augment

    def sized(self, image_size: tuple[int, int] | None, letterbox: bool = False) -> "Preset":
        """The user's own choices come first."""
        return replace(self, image_size=image_size or self.image_size, letterbox=letterbox or self.letterbox)

    def for_evaluation(self) -> "Preset":
        augment, for_wrists = (each and each.for_evaluation() for each in (self.augment, self.for_wrists))
        return replace(self, augment=augment, for_wrists=for_wrists)

    def options(self, colour_cameras: Iterable[str]) -> dict[str, Any]:
        """As a dataset's arguments."""
        augment = {key: self.of_camera(key) for key in colour_cameras}
        return {"augment": augment, "image_size": self.image_size, "letterbox": self.letterbox}


def _openpi() -> Preset:
    """As openpi's JAX trainer. The hue and the probability are the defaults of the jitter that it calls."""
    colour: dict[str, Any] = {"brightness": 0.3, "contrast": 0.4, "saturation": 0.5, "hue": 0.1}
    colour |= {"colour_probability": 0.5, "share_cameras": True}
    return Preset(
        Augment(0.95**2, rotate_degrees=5, evaluation_crop=False, **colour),
        (224, 224),
        True,
        Augment(**colour),
    )


def _groot() -> Preset:
    """The colour jitter of GR00T's fine-tuning. Its own processor resizes and crops, also on the robot."""
    return Preset(Augment(brightness=0.3, contrast=0.4, saturation=0.5, hue=0.08, share_cameras=True))


PRESETS: dict[str, Callable[[], Preset]] = {
    LEROBOT: lambda: Preset(Augment.lerobot()),
    "openpi": _openpi,
    "groot": _groot,
    "smolvla": lambda: Preset(None, (512, 512), "top_left"),
}


def preset_of(text: str | None) -> Preset:
    """From a name, or from `Augment`'s arguments written as "crop_scale=0.9:1,hue=0.05"."""
    if text is None:
        return Preset(None)
    if make := PRESETS.get(text.replace("gr00t", "groot")):
        return make()
    arguments: dict[str, Any] = {}
    for part in text.replace(" ", "").split(","):
        if part.lower() in _SWITCHES:
            arguments |= _SWITCHES[part.lower()]
            continue
        match = re.fullmatch(rf"({'|'.join(_ARGUMENTS)})=({_NUMBER})(?::({_NUMBER}))?", part)
        if not match or match[1] in arguments:
            raise BadValueError(
                f"--augment cannot use {part!r:.200}.",
                remedy=f"Give one of {', '.join(PRESETS)}; or values such as crop_scale=0.9:1,hue=0.05, "
                f"each once, for {', '.join(_ARGUMENTS)}; and share_cameras=true or evaluation_crop=false.",
            )
        arguments[match[1]] = (float(match[2]), float(match[3])) if match[3] else float(match[2])
    return Preset(Augment(**arguments))
