"""A mixture's TOML file, checked and with its paths resolved. Reading it opens no source."""

import glob
import inspect
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from framefeed.arguments import check_keys
from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadTypeError, BadValueError, MissingFileError, StorageError, errors_within
from framefeed.formats.registry import FORMATS, name_of
from framefeed.formats.ros.latest import Latest
from framefeed.pixels.augment import Augment
from framefeed.storage.urls import is_hub_id, shown, suffix_of

VERSION = 1
MAX_FILE_BYTES = 1 << 24
MAX_NESTING = 64
FOR_THE_MIXTURE = (
    *("samples", "size_power", "cameras", "delta_timestamps", "delta_steps", "image_size", "letterbox"),
    *("augment", "channels_last", "return_uint8", "cache", "cache_dir", "decode_parallelism"),
)
FOR_EACH_SOURCE = (
    *("array_type", "device", "hardware_decode", "depth_output_unit", "storage_options", "token"),
    *("tolerance_s", "frames_by", "video_backend"),
)
_ONLY_IN_PYTHON = ("image_transforms", "episode_filter")
_AUGMENT_KEYS = tuple(inspect.signature(Augment).parameters)
_RANGE_KEYS = ("start", "stop", "step")
# tomllib's time grows with the square of a dotted key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_NESTING}}}""")


def is_mixture_file(location: Any) -> bool:
    """Whether a location names a TOML file. Only its name is looked at."""
    if not isinstance(location, str | os.PathLike):
        return False
    return suffix_of(text := os.fsdecode(location)) == ".toml" and not os.path.isdir(os.path.expanduser(text))


@dataclass(frozen=True)
class SourceEntry:
    """One `[[source]]` table."""

    kind: str
    location: str | list[str] = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    """For its class."""
    rename: Mapping[str, str | None]
    weight: float | None

    @property
    def name(self) -> str:
        return name_of(self.location)

    def open(self, **overrides: Any) -> Dataset:
        """Those of `overrides` that are None, or that its class does not take, are left out."""
        taken = FORMATS[self.kind].parameters
        given = {key: value for key, value in overrides.items() if key in taken and value is not None}
        return FORMATS[self.kind].dataset_class(self.location, **{**self.options, **given})


@dataclass(frozen=True)
class MixtureFile:
    path: str
    options: Mapping[str, Any]
    """The mixture's own. Those for all sources are in each source's."""
    sources: list[SourceEntry]

    def arguments(self, **options: Any) -> dict[str, Any]:
        """Open the sources, and give `Mixture`'s arguments. `options` that are not None beat the file."""
        check_keys(options, (*FOR_THE_MIXTURE, *FOR_EACH_SOURCE, "weights", "image_transforms"), "from_file")
        given = {key: value for key, value in options.items() if value is not None}
        shared = {key: given.pop(key) for key in FOR_EACH_SOURCE if key in given}
        datasets = []
        for number, source in enumerate(self.sources):
            with errors_within(f"{self.path}, source {number}"):
                datasets.append(source.open(**shared))
        weights = None if self.sources[0].weight is None else [source.weight for source in self.sources]
        own = {**self.options, "weights": weights}
        if given.keys() & {"weights", "size_power"}:
            own |= {"weights": None, "size_power": None}
        for name, other in (("delta_steps", "delta_timestamps"), ("delta_timestamps", "delta_steps")):
            if isinstance(windows := given.get(name), Mapping):  # They beat the file key by key.
                own[other] = {key: each for key, each in own.get(other, {}).items() if key not in windows}
                given[name] = {**own.get(name, {}), **windows}
        return {"datasets": datasets, "rename": [source.rename for source in self.sources], **own, **given}


def read_mixture_file(path: str | os.PathLike[str]) -> MixtureFile:
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"A mixture's file must be given as a path, not {path!r:.200}.")
    name = os.path.expanduser(os.fspath(path))
    content = _parsed(name)
    folder = os.path.realpath(os.path.dirname(name))
    with errors_within(name, kind="bad_mixture", file=name):
        if (version := content.pop("version", VERSION)) != VERSION or isinstance(version, bool):
            raise BadValueError(
                f"its version is {version!r:.80}, not {VERSION}.", remedy="Look for a newer framefeed."
            )
        check_keys(content, (*FOR_THE_MIXTURE, *FOR_EACH_SOURCE, "version", "source"), "the top of the file")
        tables = content.pop("source", None)
        if not (isinstance(tables, list) and tables and all(isinstance(each, dict) for each in tables)):
            raise BadValueError(
                "it has no [[source]] table.", remedy="Write one for each dataset, in double brackets."
            )
        options = _options(content, folder)
        shared = {key: options.pop(key) for key in FOR_EACH_SOURCE if key in options}
        sources = []
        for number, table in enumerate(tables):
            with errors_within(f"source {number}"):
                sources.append(_source(table, shared, folder))
        if 0 < len(lacking := [n for n, each in enumerate(sources) if each.weight is None]) < len(sources):
            raise BadValueError(
                f"source {lacking[0]} has no weight.", remedy="Give every source one, or none."
            )
    return MixtureFile(name, options, sources)


def _parsed(name: str) -> dict[str, Any]:
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        is_missing = isinstance(error, FileNotFoundError)
        raise (MissingFileError if is_missing else StorageError)(
            f"{shown(name)} cannot be read: {getattr(error, 'strerror', error)}.",
            kind="missing_file" if is_missing else None,
            file=shown(name),
            remedy="Give the path of a mixture's TOML file on this machine.",
        ) from None
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        if _LONG_KEY.search(text := data.decode("utf-8-sig")):
            raise RecursionError
        _check_nesting(content := tomllib.loads(text), MAX_NESTING)
        return content
    except UnicodeDecodeError:
        cause, remedy = "it is not in UTF-8", "Save it as that."
    except RecursionError:
        cause, remedy = f"it is nested more than {MAX_NESTING} deep", "Correct it."
    except ValueError as error:
        cause, remedy = str(error), "Correct it."
    raise BadValueError(
        f"{name} is not a TOML file that can be used: {cause}.", kind="bad_mixture", file=name, remedy=remedy
    )


def _check_nesting(value: Any, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise RecursionError
        for each in value.values() if isinstance(value, dict) else value:
            _check_nesting(each, room - 1)


def _source(table: dict[str, Any], shared: Mapping[str, Any], folder: str) -> SourceEntry:
    if len(kinds := [kind for kind in FORMATS if kind in table]) != 1:
        raise BadValueError(
            f"it must have exactly one of {', '.join(FORMATS)}, and has {len(kinds)}.",
            remedy='Say what and where it is, as in lerobot = "path/to/dataset".',
        )
    (kind,) = kinds
    taken = {key: each for key, each in FORMATS[kind].parameters.items() if key not in _ONLY_IN_PYTHON}
    if misplaced := [key for key in ("samples", "size_power", "version") if key in table]:
        raise BadValueError(
            f"{misplaced[0]} is the whole mixture's.", remedy="Move it above the first [[source]]."
        )
    check_keys(table, (kind, "weight", "rename", "drop", *taken), f"a {kind} source")
    for key, parameter in taken.items():
        if parameter.default is parameter.empty and key not in table:
            raise BadValueError(f"a {kind} source needs {key}.", remedy="Add it.")
        if parameter.annotation is bool and not isinstance(table.get(key, False), bool):
            raise BadValueError(f"{key} must be true or false, with no quotes, not {table[key]!r:.80}.")
    weight, drop = table.pop("weight", None), table.pop("drop", [])
    if weight is not None and not (type(weight) in (int, float) and 0 <= weight < 1e100):
        raise BadValueError(f"weight must be a number from 0, not {weight!r:.80}.")
    if not (isinstance(drop, list) and all(isinstance(key, str) for key in drop)):
        raise BadValueError(f"drop must be a list of keys, not {drop!r:.200}.")
    rename = _dotted("rename", table.pop("rename", {}))
    if both := [key for key in drop if key in rename]:
        raise BadValueError(f"both rename and drop name {both[0]!r}.", remedy="Keep it in one of them.")
    location = _location(kind, table.pop(kind), folder, is_name="root" in table)
    options = {key: value for key, value in shared.items() if key in taken} | _options(table, folder)
    return SourceEntry(kind, location, options, rename | dict.fromkeys(drop), weight)


def _location(kind: str, given: Any, folder: str, *, is_name: bool) -> str | list[str]:
    """With a `root`, lerobot's is a name. So is one like a Hub id, unless it is there as a folder."""
    if not FORMATS[kind].takes_lists:
        path = _path(kind, given, folder)
        is_id = FORMATS[kind].takes_hub_ids and is_hub_id(given) and not os.path.lexists(path)
        if is_id and not is_name and os.path.isdir(os.path.join(given, "meta")):
            raise BadValueError(
                f"{given} lies in the working folder, but paths count from the file's own, {folder}.",
                remedy="Correct it.",
            )
        return str(given) if is_name or is_id else path
    paths = []
    for each in given if isinstance(given, list) and given else [given]:
        path = _path(kind, each, folder)
        if "://" in path or os.path.lexists(path) or glob.escape(each) == each:
            paths.append(path)
        elif found := glob.glob(os.path.expanduser(each), root_dir=folder, recursive=True):
            paths += sorted(os.path.join(folder, match) for match in found)
        else:
            raise MissingFileError(
                f"nothing matches {path}.", kind="missing_file", remedy="Correct the pattern."
            )
    return paths[0] if len(paths) == 1 and isinstance(given, str) else paths


def _path(key: str, given: Any, folder: str) -> str:
    if not isinstance(given, str) or not given or "\0" in given:
        raise BadValueError(f"{key} must be a path or a URL, in quotes.")
    is_url = "://" in given or given.startswith("file:/")
    return given if is_url else os.path.join(folder, os.path.expanduser(given))


def _options(table: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """As Python's arguments. Their classes check the values."""
    options = dict(table)
    for key, value in table.items():
        if key in ("root", "cache_dir"):
            options[key] = _path(key, value, folder)
        elif key == "delta_steps":
            options[key] = {k: _range(k, each) for k, each in _dotted(key, value, _RANGE_KEYS).items()}
        elif key == "delta_timestamps" or (key in ("image_size", "cameras") and isinstance(value, dict)):
            options[key] = _dotted(key, value)
        elif key == "episodes":
            options[key] = _range(key, value)
        elif key == "features":
            options[key] = {k: _latest(each) for k, each in _dotted(key, value, ["latest"]).items()}
        elif key == "task":
            options[key] = _latest(value)
        elif key == "augment":
            options[key] = _augments(value)
    return options


def _dotted(name: str, table: Any, value_keys: Collection[str] = ()) -> dict[str, Any]:
    """To TOML, a.b without quotes is a table in a table. One with any of `value_keys` is a value."""
    if not isinstance(table, dict):
        raise BadValueError(f"{name} must be a table, such as {{key = value}}, not {table!r:.200}.")
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_group = isinstance(value, dict) and value and not value.keys() & value_keys
        inner = (
            {f"{key}.{k}": v for k, v in _dotted(name, value, value_keys).items()}
            if is_group
            else {key: value}
        )
        for each in inner.keys() & flat.keys():
            raise BadValueError(f"{name} has {each!r} twice.", remedy="Keep one.")
        flat |= inner
    return flat


def _range(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    check_keys(value, _RANGE_KEYS, f"the range for {name!r}")
    numbers: tuple[Any, ...] = value.get("start", 0), value.get("stop"), value.get("step", 1)
    if not all(type(each) is int and abs(each) < 1 << 24 for each in numbers) or not numbers[2]:
        raise BadValueError(
            f"the range for {name!r} must have whole numbers, as in {{start = 0, stop = 16}}."
        )
    return range(*numbers)


def _latest(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_latest, value))
    if not isinstance(value, dict):
        return value
    if value.keys() != {"latest"}:
        raise BadValueError(f'a table here must be {{latest = "/topic.field"}}, not {value!r:.200}.')
    return Latest(value["latest"])


def _augments(value: Any) -> Any:
    """One, or a table of them by camera."""
    if isinstance(value, dict) and value and not value.keys() & _AUGMENT_KEYS:
        by_camera = _dotted("augment", value, _AUGMENT_KEYS)
        if all(isinstance(each, dict | str) or each is False for each in by_camera.values()):
            return {key: None if each is False else _augment(each) for key, each in by_camera.items()}
    return _augment(value)


def _augment(value: Any) -> Augment:
    if value == "lerobot":
        return Augment.lerobot()
    if not isinstance(value, dict):
        raise BadValueError(
            f'augment must be "lerobot", or a table of Augment\'s arguments, not {value!r:.200}.'
        )
    check_keys(value, _AUGMENT_KEYS, "augment")
    return Augment(**value)
