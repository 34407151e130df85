"""`cameras=` and `modality_keys=`: new names for cameras, slices of columns and annotations."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.arguments import IntArray, name_pairs, one_or_several
from framefeed.errors import BadTypeError, BadValueError, FramefeedError
from framefeed.formats.lerobot_base.files import as_json, bad_metadata
from framefeed.formats.lerobot_base.stats import FeatureStats
from framefeed.formats.lerobot_base.storage import Storage
from framefeed.samples.added import ExtendedSource
from framefeed.samples.source import SampleSource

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
_DTYPE_OF_KIND = {"f": "float32", "i": "int64", "b": "bool", "U": "string"}
_TASK_INDEX = {"dtype": "int64", "shape": (1,)}


class Part(NamedTuple):
    """A slice of a column's first axis or, with no `span`, the sentences that a column stands for."""

    column: str
    span: slice | None

    def feature(self, features: Mapping[str, Any]) -> dict[str, Any]:
        whole = features.get(self.column, _TASK_INDEX)
        if self.span is None:
            return {"dtype": "string", "shape": (1,), "names": None}
        names, (width, *others) = whole.get("names"), whole["shape"] or (1,)
        while (
            isinstance(names, dict | list) and len(names) == 1 and not isinstance(inner := _only(names), str)
        ):
            names = inner  # Such as {"motors": [...]}.
        names = names[self.span] if isinstance(names, list) and len(names) == width else None
        return {"dtype": whole["dtype"], "shape": (self.span.stop - self.span.start, *others), "names": names}

    def stats(self, stats: FeatureStats, features: Mapping[str, Any]) -> FeatureStats:
        """A slice's statistics. Those that lack the column's shape are left out, but for the count."""
        shape = tuple(features.get(self.column, _TASK_INDEX)["shape"]) or (1,)
        cut = {name: each[self.span].copy() for name, each in stats.items() if each.shape == shape}
        return cut | {name: stats[name].copy() for name in stats.keys() & {"count"}}


def _only(names: Any) -> Any:
    return next(iter(names.values() if isinstance(names, dict) else names))


class Modality:
    """The entries of GR00T's modality.json, under keys such as "state.left_arm". Each is checked on use."""

    def __init__(self, storage: Storage, *, must_exist: bool) -> None:
        self.name = f"{storage.layout.name}/meta/modality.json"
        self._features = storage.layout.info["features"]
        self._storage = storage
        content = storage.read_modality(must_exist=must_exist)
        self.entries: dict[str, Any] = {}
        for section in _ORIGINALS:
            if not isinstance(entries := content.get(section) or {}, dict):
                raise self._bad(section, f"is {as_json(entries)}, where an object is needed")
            self.entries |= {f"{section}.{name}": entry for name, entry in entries.items()}

    def chosen(self, keys: ModalityKeys) -> list[str]:
        if keys is True:
            return list(self.entries)
        asked = one_or_several(keys)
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
        if (stored := self._original(key)) not in self._features:
            raise self._bad(key, f"stands for {as_json(stored)}, which meta/info.json does not declare")
        if stored not in self._storage.layout.stored_cameras:
            raise self._bad(key, f"stands for {stored!r}, which is no camera")
        return stored

    def part(self, key: str) -> Part:
        """The entry as GR00T's loader takes it: a slice is Python's, and a scalar or text is taken whole."""
        feature = self._feature(key, column := self._original(key))
        dtype, shape = feature["dtype"], tuple(feature["shape"])
        is_number, is_scalar = dtype.startswith(_NUMBER_TYPES), shape in ((), (1,))
        if is_scalar and ("string" in dtype or (is_number and key.startswith("annotation."))):
            return Part(column, None)
        if key.startswith("annotation."):
            raise self._bad(key, f"stands for {column!r}, which holds neither a task's number nor text")
        if not is_number:
            raise self._bad(key, f"is a slice of {column!r}, which is not a vector of numbers")
        if is_scalar:
            return Part(column, slice(0, 1))
        entry = self.entries[key]
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            start, end = _slice_end(entry["start"]), _slice_end(entry["end"])
            if len(span := range(shape[0])[start:end]) or start == end:
                return Part(column, slice(span.start, span.start + len(span)))
        cause = f"has start {as_json(entry.get('start'))} and end {as_json(entry.get('end'))}"
        raise self._bad(key, f"{cause}, which name none of the {shape[0]} values of {column!r}")

    def _original(self, key: str) -> str:
        if not isinstance(entry := self.entries[key], dict):
            raise self._bad(key, f"is {as_json(entry)}, where an object is needed")
        section, _, name = key.partition(".")
        usual = [_ORIGINALS[section].format(name), *([name, key] if section == "video" else [])]
        original = entry.get("original_key") or next(filter(self._features.__contains__, usual), usual[0])
        if not isinstance(original, str):
            raise self._bad(key, f"stands for {as_json(original)}, which meta/info.json does not declare")
        return original

    def _feature(self, key: str, column: str) -> Mapping[str, Any]:
        """GR00T reads a column whatever info.json declares. Where that is too little, the first row tells."""
        features = self._storage.layout.features
        if column == "task_index":  # Rows have one even if it is not declared.
            return _TASK_INDEX
        feature: dict[str, Any] = features.get(column, {"dtype": "object", "shape": (), "names": None})
        is_vague = feature["dtype"].startswith(("object", "list")) or {None, -1} & {*feature["shape"]}
        if is_vague and column not in self._storage.layout.stored_cameras:
            file = self._storage.data_files().rows(0)
            if column not in file.schema.names or not file.row_count:
                raise self._bad(key, f"stands for {column!r}, which is no column of {file.name}")
            value = file.read([column], [0])[column][0].as_py()
            try:
                first = np.array(value)
            except ValueError:
                raise self._bad(key, f"stands for {column!r}, whose lists differ in length") from None
            found = {"dtype": _DTYPE_OF_KIND.get(first.dtype.kind, "object"), "shape": first.shape or (1,)}
            feature = features[column] = feature | found
        return feature

    def _bad(self, key: str, cause: str) -> FramefeedError:
        return bad_metadata(self.name, f": {key!r} {cause}", kind="bad_modality")


def _slice_end(value: Any) -> int | None:
    """GR00T's schema also takes a whole number that is written as text."""
    if value is not None and float(value) != int(value):
        raise ValueError
    return None if value is None else int(value)


def _asked_cameras(cameras: Cameras) -> dict[str, str] | None:
    """From each name in the items to the camera that the caller named."""
    if cameras is None:
        return None
    pairs = name_pairs(cameras)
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


class WithParts(ExtendedSource):
    """A source with more columns, each cut from one of its own, or spelt out from one."""

    def __init__(self, whole: SampleSource, parts: Mapping[str, Part], sentences: Mapping[int, str]) -> None:
        super().__init__(whole, parts)
        self._parts, self._sentences = parts, sentences

    def column(self, key: str, rows: IntArray) -> Any:
        if (part := self._parts.get(key)) is None:
            return self._whole.column(key, rows)
        if part.span is None:
            texts = self._texts(key, part.column, rows.reshape(-1))
            return np.array(texts, object).reshape(rows.shape).tolist()
        values = self._whole.column(part.column, rows)
        if isinstance(values, list):  # Some rows have no value.
            return [None if each is None else np.atleast_1d(each)[part.span].copy() for each in values]
        values = values if values.ndim > rows.ndim else values[..., None]
        return values[*[slice(None)] * rows.ndim, part.span].copy()

    def _texts(self, key: str, column: str, rows: IntArray) -> list[Any]:
        episodes = self.episodes_of(rows)
        if column == "task_index":
            return self.tasks(rows, episodes)
        values = self._whole.column(column, rows)
        return [self._text(key, *pair) for pair in zip(values, self.episode_numbers[episodes].tolist())]

    def _text(self, key: str, value: Any, episode: int) -> str | None:
        if value is None or isinstance(value, str):
            return value
        with suppress(KeyError):
            return self._sentences[value.item()]
        cause = f"{self.name}: {key!r} is task {value}, which the list of tasks lacks."
        raise BadValueError(cause, kind="unknown_task", file=self.name, remedy="Add it.").at(episode)
