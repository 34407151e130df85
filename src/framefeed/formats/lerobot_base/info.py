"""meta/info.json: its defaults, and what is refused in it."""

import copy
import json
import math
import re
from contextlib import suppress
from functools import partial
from typing import Any

from framefeed.errors import BadValueError, warn_of
from framefeed.formats.lerobot_base.files import bad_metadata
from framefeed.pixels.convert import Size

LANGUAGE_COLUMNS = ("language_persistent", "language_events")
_VERSIONS = ("v2.0", "v2.1", "v3.0")
# lerobot's own, Arrow's, and what other writers call columns of Python values.
_DTYPE = re.compile(
    r"video|image|language|(u?int|float)\d*|double|bool(ean)?|(large_)?(string|binary)(_view)?"
    r"|(time|date|duration|decimal|list).*|null|str|bytes|object|dict|json"
)
# What lerobot takes for a field that the file leaves out.
_INFO_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("robot_type", "storage_format", "tools", "data_path", "video_path")),
    **dict.fromkeys(("total_episodes", "total_frames", "total_tasks"), 0),
    "data_files_size_in_mb": 100,
    "video_files_size_in_mb": 200,
    "splits": {},
}


class Info(dict[str, Any]):
    """meta/info.json, by key or by attribute. Its features are the file's, whatever the dataset reads."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in _INFO_DEFAULTS:
            raise AttributeError(name)
        return self[name] if name in self else copy.copy(_INFO_DEFAULTS[name])

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self, *_INFO_DEFAULTS})

    def to_dict(self) -> dict[str, Any]:
        """A copy that is plain JSON, with lists for shapes."""
        return dict(json.loads(json.dumps(self)))


def _refusal(name: str, what: str, value: Any, needed: str) -> BadValueError:
    return bad_metadata(name, f": {what} is {value!r:.200}, where {needed} is needed")


def checked_info(info: dict[str, Any], name: str) -> Info:
    refuse = partial(_refusal, name)
    spelt = re.fullmatch(r"v?(\d)(\.\d+)?(\.\d+)?", str(info.get("codebase_version")))
    version = spelt and f"v{spelt[1]}{spelt[2] or '.0'}"
    if version not in _VERSIONS:
        if not (spelt and spelt[1] == "3"):
            raise refuse("codebase_version", info.get("codebase_version"), f"one of {_VERSIONS}")
        cause = f": codebase_version is {version:.20}, which is read as v3.0, as in lerobot"
        warn_of(bad_metadata(name, cause, "Look for a newer framefeed.", "newer_version"), stacklevel=4)
        version = "v3.0"
    if info.get("storage_format") not in (None, "lerobot", "lance"):
        cause = (
            f": storage_format is {info['storage_format']!r:.200}, and only 'lerobot' and 'lance' are read"
        )
        raise bad_metadata(name, cause, "Convert the dataset to one of them, or look for a newer framefeed.")
    if type(fps := info.get("fps")) not in (int, float) or not 0 < info["fps"] < math.inf:
        raise refuse("fps", fps, "a positive number")
    chunks_size = info.get("chunks_size", 1000)
    if type(chunks_size) not in (int, float) or not 1 <= chunks_size < math.inf:
        raise refuse("chunks_size", chunks_size, "a positive number")
    if not isinstance(info.get("features"), dict):
        raise refuse("features", info.get("features"), "an object")
    for key, feature in info["features"].items():
        is_camera = isinstance(feature, dict) and feature.get("dtype") in ("video", "image")
        with suppress(*[BadValueError] * is_camera):  # It is checked again if it is chosen.
            check_feature(key, feature, name)
    return Info(info, codebase_version=version, chunks_size=int(chunks_size))


def check_feature(key: str, feature: Any, name: str) -> None:
    """Also makes its shape a tuple. A side of None or -1 varies from row to row."""
    if not (
        isinstance(feature, dict)
        and isinstance(feature.get("dtype"), str)
        and isinstance(shape := feature.get("shape"), list | tuple)
        and all(
            side is None or (type(side) in (int, float) and side >= -1 and side % 1 == 0) for side in shape
        )
        and all(isinstance(feature.get(part) or {}, dict) for part in ("info", "video_info"))
    ):
        raise _refusal(name, f"the feature {key!r}", feature, "an object with a dtype and a shape")
    if not _DTYPE.fullmatch(feature["dtype"]):
        needed = "video, image, string, language, bool or a number type such as float32"
        raise _refusal(name, f"the dtype of {key!r}", feature["dtype"], needed)
    feature["shape"] = tuple(None if side is None else int(side) for side in shape)


def is_channels_first(shape: tuple[Any, ...]) -> bool:
    return shape[0] in range(5) and shape[2] not in range(5)


def declared_size(feature: dict[str, Any]) -> Size:
    """A camera's height and width, or the usual ones if its shape does not say."""
    shape = feature["shape"]
    if len(shape) == 3 and is_channels_first(shape):
        shape = shape[1:]
    return (shape[0], shape[1]) if len(shape) >= 2 and not {None, -1} & {*shape[:2]} else (480, 640)
