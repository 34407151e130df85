"""`cameras=` and `modality_keys=`: new names for cameras, slices of columns and annotations."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadTypeError, BadValueError, FramefeedError
from framefeed.formats.lerobot_base.files import as_json, bad_metadata
from framefeed.formats.lerobot_base.stats import FeatureStats
from framefeed.formats.lerobot_base.storage import Storage
from framefeed.samples.source import SampleSource, StreamShare

ModalityKeys: TypeAlias = Iterable[str] | bool | None
Cameras: TypeAlias = Sequence[str] | Mapping[str, str] | None
_IN_EVERY_ITEM = ("task", "task_index", "timestamp", "episode_index")
# For each section, the feature that an entry with no `original_key` means.
_ORIGINALS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}
_NUMBER_TYPES = ("float", "double", "int", "uint", "bool")


class Part(NamedTuple):
    """A slice of a column of numbers or, with no `span`, the sentences that a column stands for."""

    column: str
    span: slice | None

    def feature(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        if self.span is None:
            return {"dtype": "string", "shape": (1,), "names": None}
        names, width = whole.get("names"), math.prod(whole["shape"])
        while (
            isinstance(names, dict | list) and len(names) == 1 and not isinstance(inner := _only(names), str)
        ):
            names = inner  # Such as {"motors": [...]}.
        names = names[self.span] if isinstance(names, list) and len(names) == width else None
        return {"dtype": whole["dtype"], "shape": (self.span.stop - self.span.start,), "names": names}

    def stats(self, stats: FeatureStats, whole: Mapping[str, Any]) -> FeatureStats:
        """Of a slice. Any that has not a value for each of the column's is left out, but for the count."""
        shape = (math.prod(whole["shape"]),)
        cut = {name: each[self.span].copy() for name, each in stats.items() if each.shape == shape}
        return cut | {name: stats[name].copy() for name in stats.keys() & {"count"}}


def _only(names: Any) -> Any:
    return next(iter(names.values() if isinstance(names, dict) else names))


class Modality:
    """The entries of GR00T's modality.json, under keys such as "state.left_arm". Each is checked on use."""

    def __init__(self, storage: Storage, *, must_exist: bool) -> None:
        self.name, self._features = (
            f"{storage.layout.name}/meta/modality.json",
            storage.layout.info["features"],
        )
        content = storage.read_modality(must_exist=must_exist)
        self.entries: dict[str, Any] = {}
        for section in _ORIGINALS:
            if not isinstance(entries := content.get(section) or {}, dict):
                raise self._bad(section, f"is {as_json(entries)}, where an object is needed")
            self.entries |= {f"{section}.{name}": entry for name, entry in entries.items()}

    def chosen(self, keys: ModalityKeys) -> list[str]:
        if keys is True:
            return list(self.entries)
        asked = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
        if not all(isinstance(key, str) for key in asked):
            raise BadTypeError(f"modality_keys must be a list of keys, or True for all, not {keys!r:.200}.")
        if unknown := [key for key in asked if key not in self.entries]:
            raise BadValueError(f"{self.name} has no {unknown[0]!r}. Choose from {list(self.entries)}.")
        return list(map(str, asked))

    @property
    def camera_keys(self) -> list[str]:
        return [key for key in self.entries if key.startswith("video.")]

    def camera(self, key: str) -> str:
        """The stored key."""
        stored, feature = self._original(key)
        if feature["dtype"] not in ("video", "image"):
            raise self._bad(key, f"stands for {stored!r}, which is no camera")
        return stored

    def part(self, key: str) -> Part:
        column, feature = self._original(key)
        dtype, shape = feature["dtype"], tuple(feature["shape"])
        if key.startswith("annotation."):
            if not dtype.startswith(("int", "uint", "string", "large_string")) or shape not in ((), (1,)):
                raise self._bad(key, f"stands for {column!r}, which holds neither a task's number nor text")
            return Part(column, None)
        if not dtype.startswith(_NUMBER_TYPES) or len(shape) > 1 or {None, -1} & {*shape}:
            raise self._bad(key, f"is a slice of {column!r}, which is not a vector of one length")
        if key in self._features:
            raise self._bad(key, "is also the name of a feature in meta/info.json")
        start, end, width = self.entries[key].get("start"), self.entries[key].get("end"), math.prod(shape)
        is_whole = all(type(each) in (int, float) and each % 1 == 0 for each in (start, end))
        if not (is_whole and 0 <= start < end <= width):
            cause = f"has start {as_json(start)} and end {as_json(end)}, where {column!r} needs whole numbers"
            raise self._bad(key, f"{cause} with 0 <= start < end <= {width}")
        return Part(column, slice(int(start), int(end)))

    def _original(self, key: str) -> tuple[str, Mapping[str, Any]]:
        if not isinstance(entry := self.entries[key], dict):
            raise self._bad(key, f"is {as_json(entry)}, where an object is needed")
        section, _, name = key.partition(".")
        original = entry.get("original_key") or _ORIGINALS[section].format(name)
        if original == "task_index" and section == "annotation":  # Rows have one even if it is not declared.
            return original, {"dtype": "int64", "shape": (1,)}
        if not isinstance(original, str) or original not in self._features:
            raise self._bad(key, f"stands for {as_json(original)}, which meta/info.json does not declare")
        return original, self._features[original]

    def _bad(self, key: str, cause: str) -> FramefeedError:
        return bad_metadata(self.name, f": {key!r} {cause}", kind="bad_modality")


def _asked_cameras(cameras: Cameras) -> dict[str, str] | None:
    """From each name in the items to the camera that the caller named."""
    if cameras is None:
        return None
    pairs: list[tuple[Any, Any]]
    if isinstance(cameras, Mapping):
        pairs = list(cameras.items())
    else:
        is_one = isinstance(cameras, str) or not isinstance(cameras, Iterable)
        pairs = [(name, name) for name in ([cameras] if is_one else cameras)]
    if not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise BadTypeError(
            f"cameras must be a list of names, or a dict from new name to camera, not {cameras!r:.200}."
        )
    return dict(pairs)


def _refuse_taken_names(names: Mapping[str, str], columns: Collection[str], source: str) -> None:
    """`names` leads from new names to stored keys. An item has only one value for each name."""
    taken = {*columns, *_IN_EVERY_ITEM, *(f"{key}_is_pad" for key in (*columns, *names))}
    for name, stored in names.items():
        if name != stored and name in taken:
            raise BadValueError(
                f"{source}: cameras= calls {stored!r} {name!r}, which items use for something else.",
                remedy="Choose another name.",
            )


def choose_names(storage: Storage, cameras: Cameras, modality_keys: ModalityKeys = None) -> dict[str, Part]:
    """Choose the cameras of the storage's layout. Gives the parts that `modality_keys` asks for."""
    features, place, stored = storage.layout.features, storage.layout.name, storage.layout.stored_cameras
    asked, keys = _asked_cameras(cameras), list[str]()
    is_asked_for = modality_keys is not None and modality_keys is not False
    modality = cache(partial(Modality, storage, must_exist=is_asked_for))
    if is_asked_for:
        keys = modality().chosen(modality_keys)
    videos = {key: key for key in keys if key.startswith("video.")}
    parts = {key: modality().part(key) for key in keys if key not in videos}

    def stored_key(camera: str) -> str:
        if camera in stored:
            return camera
        for key in (camera, f"video.{camera}"):
            if key in modality().camera_keys:
                return modality().camera(key)
        choices = [*stored, *modality().camera_keys]
        order = " A dict leads from the new name to the camera." * isinstance(cameras, Mapping)
        raise BadValueError(f"{place}: there is no camera {camera!r}. Choose from {choices}.{order}")

    if asked is None:
        asked = videos or {key: key for key in stored}
    elif modality_keys is not True:
        asked = asked | {key: key for key in videos if key not in asked}
    names = {name: stored_key(camera) for name, camera in asked.items()}
    if not isinstance(cameras, Mapping) and names.keys() <= set(stored):  # A list does not reorder them.
        names = {key: key for key in stored if key in names}
    _refuse_taken_names(names, [*(key for key in features if key not in stored), *parts], place)
    storage.layout.choose_cameras(names)
    return parts


class WithParts(SampleSource):
    """A source with more columns, each cut from one of its own, or spelt out from one."""

    def __init__(self, whole: SampleSource, parts: Mapping[str, Part], sentences: Mapping[int, str]) -> None:
        self._whole, self._parts, self._sentences = whole, parts, sentences
        self.name, self.is_remote, self.resident_bytes = whole.name, whole.is_remote, whole.resident_bytes
        self.edges, self.episode_numbers = whole.edges, whole.episode_numbers
        self.column_keys = list(dict.fromkeys([*whole.column_keys, *parts]))

    def load(self, episodes: IntArray) -> None:
        self._whole.load(episodes)

    def tasks(self, rows: IntArray, episodes: IntArray) -> list[str]:
        return self._whole.tasks(rows, episodes)

    def frames(self, camera: str, rows: IntArray, episodes: IntArray) -> Iterable[StreamShare]:
        return self._whole.frames(camera, rows, episodes)

    def column(self, key: str, rows: IntArray) -> Any:
        if (part := self._parts.get(key)) is None:
            return self._whole.column(key, rows)
        if part.span is None:
            return (
                np.array(self._texts(key, part.column, rows.reshape(-1)), object).reshape(rows.shape).tolist()
            )
        values = self._whole.column(part.column, rows)
        if isinstance(values, list):  # Some rows have no value.
            return [None if each is None else each.reshape(-1)[part.span].copy() for each in values]
        return (values if values.ndim > rows.ndim else values[..., None])[..., part.span].copy()

    def _texts(self, key: str, column: str, rows: IntArray) -> list[Any]:
        episodes = self.edges.searchsorted(rows, "right") - 1
        if column == "task_index":
            return self.tasks(rows, episodes)
        values = self._whole.column(column, rows)
        return [self._text(key, *pair) for pair in zip(values, self.episode_numbers[episodes].tolist())]

    def _text(self, key: str, value: Any, episode: int) -> str | None:
        if value is None or isinstance(value, str):
            return value
        with suppress(KeyError):
            return self._sentences[int(value)]
        cause = f"{self.name}: {key!r} is task {value}, which the list of tasks lacks."
        raise BadValueError(cause, kind="unknown_task", file=self.name, remedy="Add it.").at(episode)
