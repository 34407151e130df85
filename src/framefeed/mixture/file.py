"""A mixture's TOML file, checked and with its paths resolved. Reading it opens no source."""

import glob
import inspect
import os
import posixpath
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import msgspec

from framefeed.arguments import check_keys
from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadTypeError, BadValueError, MissingFileError, StorageError, errors_within
from framefeed.formats.format import Format
from framefeed.formats.registry import FORMATS, name_of, recognise
from framefeed.formats.ros.features import Latest
from framefeed.mixture.derived import Derived
from framefeed.pixels.augment import Augment
from framefeed.pixels.camera import Camera
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access, SourceFile, check_descriptors
from framefeed.storage.urls import WEB_SCHEMES, by_numbers, is_hub_id, scheme_of, shown, suffix_of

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
# A file from elsewhere must not choose where this machine writes, or where its credentials are sent.
_ONLY_IN_LOCAL_FILES = ("cache_dir", "storage_options", "token")
_CAMERA_KEYS = tuple(inspect.signature(Camera).parameters)
_DERIVED_KEYS = tuple(inspect.signature(Derived).parameters)
_RANGE_KEYS = ("start", "stop", "step")
_Weight = Annotated[float, msgspec.Meta(ge=0, lt=1e100)]
_Bound = Annotated[int, msgspec.Meta(gt=-1 << 24, lt=1 << 24)]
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
    derived: Derived = field(default_factory=Derived)

    @property
    def name(self) -> str:
        return name_of(self.location)

    def open(self, **overrides: Any) -> Dataset:
        """Those of `overrides` that are None, or that its class does not take, are left out."""
        taken = FORMATS[self.kind].parameters
        given = {key: value for key, value in overrides.items() if key in taken and value is not None}
        return self.derived.applied(
            FORMATS[self.kind].dataset_class(self.location, **{**self.options, **given})
        )


@dataclass(frozen=True)
class MixtureFile:
    path: str
    options: Mapping[str, Any]
    """The mixture's own. Those for all sources are in each source's."""
    sources: list[SourceEntry]

    def with_options(self, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> "MixtureFile":
        """The same file, with `change` applied to the mixture's options and to each source's."""
        sources = [replace(each, options=change(each.options)) for each in self.sources]
        return replace(self, options=change(self.options), sources=sources)

    def adjusted(self, without: Collection[str], frames_by: str, tolerance_s: float) -> "MixtureFile":
        """With these options left out everywhere, and a command's two flags put in, unless they are defaults.

        The flags go only to formats that take both, since `tolerance_s` means something else in the others.
        """
        file = self.with_options(lambda options: {k: v for k, v in options.items() if k not in without})
        usual, flags = FORMATS["lerobot"].parameters, {"frames_by": frames_by, "tolerance_s": tolerance_s}
        changed = {key: value for key, value in flags.items() if value != usual[key].default}
        sources = [
            replace(each, options={**each.options, **changed})
            if "frames_by" in FORMATS[each.kind].parameters
            else each
            for each in file.sources
        ]
        return replace(file, sources=sources)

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


def read_mixture_file(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> MixtureFile:
    """`storage_options` are for a file that is itself in remote storage."""
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"A mixture's file must be given as a path or a URL, not {path!r:.200}.")
    home = _Home(os.path.expanduser(os.fspath(path)), Access(storage_options=storage_options))
    content = _parsed(home.read(), name := home.name)
    with errors_within(name, kind="bad_mixture", file=name):
        version = _typed(
            content.pop("version", VERSION), int | float, "version must be a number, with no quotes"
        )
        if version != VERSION:
            raise BadValueError(
                f"its version is {version!r:.80}, not {VERSION}.", remedy="Look for a newer framefeed."
            )
        check_keys(content, (*FOR_THE_MIXTURE, *FOR_EACH_SOURCE, "version", "source"), "the top of the file")
        tables = content.pop("source", None)
        if not (isinstance(tables, list) and tables and all(isinstance(each, dict) for each in tables)):
            raise BadValueError(
                "it has no [[source]] table.", remedy="Write one for each dataset, in double brackets."
            )
        options = _options(content, home)
        shared = {key: options.pop(key) for key in FOR_EACH_SOURCE if key in options}
        sources = []
        for number, table in enumerate(tables):
            with errors_within(f"source {number}"):
                sources.append(_source(table, shared, home))
        if 0 < len(lacking := [n for n, each in enumerate(sources) if each.weight is None]) < len(sources):
            raise BadValueError(
                f"source {lacking[0]} has no weight.", remedy="Give every source one, or none."
            )
    return MixtureFile(name, options, sources)


class _Home:
    """Where a file lies, on this machine or in remote storage. The paths in it count from there."""

    def __init__(self, location: str, access: Access) -> None:
        self.is_remote = scheme_of(location) not in (None, "file")
        if scheme_of(location) == "file":
            location = unquote(urlsplit(location).path)
        self.name = shown(location) if self.is_remote else location
        self._location, self._access = location, access

    @property
    def folder(self) -> str:
        return os.path.realpath(os.path.dirname(self._location))

    def read(self) -> bytes:
        """It stops one byte past the limit."""
        if self.is_remote:
            return SourceFile(open_source(self._location, self._access)).read(MAX_FILE_BYTES + 1)
        try:
            with open(self._location, "rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError) as error:
            check_descriptors(shown(self.name), error)
            is_missing = isinstance(error, FileNotFoundError)
            raise (MissingFileError if is_missing else StorageError)(
                f"{shown(self.name)} cannot be read: {getattr(error, 'strerror', error)}.",
                kind="missing_file" if is_missing else None,
                file=shown(self.name),
                remedy="Give the path or the URL of a mixture's TOML file.",
            ) from None

    def path(self, key: str, given: Any) -> str:
        if not isinstance(given, str) or not given or "\0" in given:
            raise BadValueError(f"{key} must be a path or a URL, in quotes.")
        if scheme_of(given) not in (None, "file"):
            return given
        is_file_url = given.lower().startswith("file:/")
        if not self.is_remote:
            return given if is_file_url else os.path.join(self.folder, os.path.expanduser(given))
        if is_file_url or given.startswith(("/", "~")):
            remedy = "Give a URL or a relative path, or copy the file to this machine."
            raise BadValueError(f"{key} names a path on this machine, but the file is remote.", remedy=remedy)
        if scheme_of(self._location) in WEB_SCHEMES:  # The query, such as a signature, goes along.
            url = urlsplit(self._location)
            return url._replace(path=urljoin(url.path, quote(given))).geturl()
        scheme, _, place = self._location.partition("://")
        return f"{scheme}://{posixpath.normpath(f'{place}/../{given}')}"

    def has(self, path: str) -> bool:
        """Whether anything lies at a path that `path` gave. In remote storage, it must be a dataset."""
        if not self.is_remote:
            return os.path.lexists(path)
        try:
            recognise(path, {"storage_options": self._access.storage_options})
        except MissingFileError:
            return False
        return True


def _parsed(data: bytes, name: str) -> dict[str, Any]:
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


def _typed(value: Any, kind: Any, rule: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise BadValueError(f"{rule}, not {value!r:.200}.") from None


def _source(table: dict[str, Any], shared: Mapping[str, Any], home: _Home) -> SourceEntry:
    if len(kinds := [kind for kind in FORMATS if kind in table]) != 1:
        raise BadValueError(
            f"it must have exactly one of {', '.join(FORMATS)}, and has {len(kinds)}.",
            remedy='Say what and where it is, as in lerobot = "path/to/dataset".',
        )
    found = FORMATS[kind := kinds[0]]
    for key in table.keys() & {"samples", "size_power", "version"}:
        raise BadValueError(f"{key} is the whole mixture's.", remedy="Move it above the first [[source]].")
    for key in table.keys() & _ONLY_IN_PYTHON:
        raise BadValueError(
            f"a source in a file takes no {key!r}.", remedy="A function can be given in Python."
        )
    found.check_options(table, f"a {kind} source", also=(kind, "weight", "rename", "drop", *_DERIVED_KEYS))
    for key, parameter in found.parameters.items():
        if parameter.annotation is bool and key in table:
            _typed(table[key], bool, f"{key} must be true or false, with no quotes")
    weight = _typed(table.pop("weight", None), _Weight | None, "weight must be a number from 0")
    drop = _typed(table.pop("drop", []), list[str], "drop must be a list of keys")
    rename = _dotted("rename", table.pop("rename", {}))
    if both := [key for key in drop if key in rename]:
        raise BadValueError(f"both rename and drop name {both[0]!r}.", remedy="Keep it in one of them.")
    given = table.pop(kind)
    if found.takes_lists:
        location = _files(kind, given, home, as_text=found.sorts_as_text)
    else:
        location = _place(found, given, home, "root" in table)
    derived = _derived(table, home, location, found)
    options = {key: value for key, value in shared.items() if key in found.parameters} | _options(table, home)
    return SourceEntry(kind, location, options, rename | dict.fromkeys(drop), weight, derived)


def _derived(table: dict[str, Any], home: _Home, location: str | list[str], found: Format) -> Derived:
    """It takes its keys out of the table."""
    add, join, relative = (_dotted(key, table.pop(key, {})) for key in ("add", "join", "relative"))
    absolute = _typed(table.pop("absolute", []), list[str], "absolute must be a list of joints' names")
    if absolute and not relative:
        raise BadValueError("absolute is for relative actions.", remedy="Add relative, or take it out.")
    files = {key: _files("add", each, home) for key, each in add.items()}
    for key, each in files.items():
        if isinstance(each, list) and len(each) > (len(add[key]) if isinstance(add[key], list) else 1):
            _check_pairing(location, each, found)
    for path in (path for each in files.values() for path in ([each] if isinstance(each, str) else each)):
        if "://" in path or not path.endswith(".npy"):
            raise BadValueError(f"add takes .npy files on this machine, not {shown(path)}.")
    join = _typed(
        join,
        dict[str, Annotated[list[str], msgspec.Meta(min_length=1)]],
        "join must give each key a list of keys",
    )
    return Derived(
        files,
        join,
        _typed(relative, dict[str, str], "relative must give each action its state's key"),
        absolute,
    )


def _place(found: Format, given: Any, home: _Home, has_root: bool) -> str:
    """With a `root`, what is given is a name. So is one like a Hub id, unless it is there as a folder."""
    path = home.path(found.name, given)
    is_id = not has_root and found.takes_hub_ids and is_hub_id(given) and not home.has(path)
    if is_id and os.path.isdir(os.path.join(given, "meta")):
        raise BadValueError(
            f"{given} lies in the working folder, but paths count from the file's own, as in {shown(path)}.",
            remedy="Correct it.",
        )
    return str(given) if has_root or is_id else path


def _check_pairing(places: str | list[str], files: list[str], found: Format) -> None:
    """A pattern's side files come by their numbers, so the source's own must too."""
    if isinstance(places, str):  # Nothing has listed the folder yet, but its names are likely to be alike.
        places = sorted(files) if found.sorts_as_text else []
    for given, by_number in zip(places, sorted(places, key=by_numbers)):
        if given != by_number:
            raise BadValueError(
                f"{shown(given)} comes before {shown(by_number)}, so a pattern cannot pair add's files with "
                "the episodes.",
                remedy="List the source's files and add's, in one order.",
            )


def _files(kind: str, given: Any, home: _Home, *, as_text: bool = False) -> str | list[str]:
    """One path or a list of them, with each pattern replaced by the files on this machine that match it."""
    paths = []
    for each in given if isinstance(given, list) and given else [given]:
        path = home.path(kind, each)
        if "://" in path or os.path.lexists(path) or glob.escape(each) == each:
            paths.append(path)
        elif found := glob.glob(os.path.expanduser(each), root_dir=home.folder, recursive=True):
            matches = (os.path.join(home.folder, match) for match in found)
            paths += sorted(matches, key=None if as_text else by_numbers)
        else:
            raise MissingFileError(
                f"nothing matches {path}.", kind="missing_file", remedy="Correct the pattern."
            )
    return paths[0] if len(paths) == 1 and isinstance(given, str) else paths


def _options(table: Mapping[str, Any], home: _Home) -> dict[str, Any]:
    """The table as Python's arguments. The datasets' classes check the values."""
    options = dict(table)
    for key, value in table.items():
        if home.is_remote and key in _ONLY_IN_LOCAL_FILES:
            remedy = "Give it as an argument or a flag, or copy the file to this machine."
            raise BadValueError(f"a remote file cannot set {key}.", remedy=remedy)
        if key in ("root", "cache_dir"):
            options[key] = home.path(key, value)
        elif key == "delta_steps":
            options[key] = {k: _range(k, each) for k, each in _dotted(key, value, _RANGE_KEYS).items()}
        elif key == "delta_timestamps" or (key == "image_size" and isinstance(value, dict)):
            options[key] = _dotted(key, value)
        elif key == "cameras" and isinstance(value, dict):
            options[key] = {k: _camera(each) for k, each in _dotted(key, value, ["key"]).items()}
        elif key == "cameras" and isinstance(value, list):
            options[key] = list(map(_camera, value))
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
    rule = f"the range for {name!r} must have whole numbers, as in {{start = 0, stop = 16}}"
    numbers = {"start": 0, "step": 1} | _typed(value, dict[str, _Bound], rule)
    if "stop" not in numbers or not numbers["step"]:
        raise BadValueError(f"{rule}.")
    return range(*(numbers[key] for key in _RANGE_KEYS))


def _camera(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    check_keys(value, _CAMERA_KEYS, "a camera")
    if "key" not in value:
        raise BadValueError("a camera needs key.", remedy='Write it as {key = "top", flip = "vertical"}.')
    return Camera(**value)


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
