"""A replay buffer: arrays under data/ that join all episodes, and the episodes' ends in meta/episode_ends."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, CannotListError, MissingFileError
from framefeed.executor import map_parallel
from framefeed.formats.format import Place
from framefeed.formats.zarr import BESIDE_VIDEOS
from framefeed.formats.zarr.archive import ZipFolder
from framefeed.formats.zarr.array import ZarrArray
from framefeed.formats.zarr.metadata import ArraySpec, array_spec, read_json
from framefeed.storage.formats import wrong_file
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access, Folder, Source

MAX_NODES = 1 << 12
MAX_EPISODES = 1 << 22
MAX_EPISODE_STEPS = 1 << 24
MAX_STEPS = 1 << 27
_ENDS = "meta/episode_ends"
_ARRAY_FILES = {2: ".zarray", 3: "zarr.json"}
_MAX_ZIP_DEPTH = 3


def open_if_there(folder: Folder, path: str) -> Source | None:
    try:
        return folder.open(path)
    except MissingFileError as error:
        if error.kind != "missing_file":
            raise
        return None


class Store:
    """Thread-safe, and pickles.

    Attributes:
        folder: What the user named, be it a folder or a zip file.
        root: Where the store lies in that. It is empty, or ends with a slash.
        edges: Each episode's first row, and then the number of rows.
    """

    def __init__(self, location: str | os.PathLike[str], access: Access) -> None:
        self.folder = folder = _open_folder(location, access)
        self.root, self._version = _find_root(folder)
        self.name = f"{folder.name}/{self.root}".rstrip("/")
        self.edges = self._read_edges()

    def _document(self, path: str) -> dict[str, Any]:
        file = open_if_there(self.folder, self.root + path)
        return read_json(file) if file else {}

    def attributes(self) -> dict[str, Any]:
        """Those of the root group."""
        found = (
            self._document(".zattrs") if self._version == 2 else self._document("zarr.json").get("attributes")
        )
        return found if isinstance(found, dict) else {}

    def _node(self, path: str) -> ArraySpec | bool:
        """The array at this path, or else whether a group is there."""
        if file := open_if_there(self.folder, f"{self.root}{path}/{_ARRAY_FILES[self._version]}"):
            document = read_json(file)
            return document.get("node_type") == "group" or array_spec(file, document)
        return self._version == 2 and bool(open_if_there(self.folder, f"{self.root}{path}/.zgroup"))

    def _read_edges(self) -> IntArray:
        spec, name = self._node(_ENDS), f"{self.name}/{_ENDS}"
        if not isinstance(spec, ArraySpec) or len(spec.shape) != 1 or np.dtype(spec.dtype).kind not in "iu":
            raise _wrong_ends(name, "it is not a list of whole numbers")
        if spec.shape[0] > MAX_EPISODES:
            raise _wrong_ends(name, f"it is past the limit of {MAX_EPISODES:,} episodes", "too_large")
        ends = (array := ZarrArray(self.folder, self.root + _ENDS, spec)).read(0, spec.shape[0])
        for chunk in (each for n in array.slab_numbers(0, len(ends)) for each in array.slab(n).chunks):
            if isinstance(chunk, MissingFileError):  # Its fill value would join episodes.
                cause, remedy = f"{name}: its chunk {chunk.file} is absent.", "Copy the store again."
                raise MissingFileError(cause, kind="missing_file", file=chunk.file, remedy=remedy)
        edges = np.concatenate([[0], ends.astype(np.int64)])
        if (falls := edges[1:] < edges[:-1]).any():
            raise _wrong_ends(name, f"episode {falls.argmax()} ends before it begins")
        if edges[-1] > MAX_STEPS or np.diff(edges).max(initial=0) > MAX_EPISODE_STEPS:
            cause = f"it is past the limit of {MAX_EPISODE_STEPS:,} steps an episode, or {MAX_STEPS:,} in all"
            raise _wrong_ends(name, cause, "too_large")
        return edges

    def specs(self, named: Sequence[str], *, are_all: bool) -> dict[str, ArraySpec]:
        """The arrays under data/, by their paths there.

        Where nothing lists them, the `named` paths are tried, provided that they `are_all` that is wanted.
        """
        try:
            found = self._walk()
        except CannotListError as error:
            if not ((paths := self._consolidated()) or are_all):
                remedy = (
                    "Name its arrays in both cameras= and features=, or run zarr.consolidate_metadata on it."
                )
                raise CannotListError(
                    f"{self.name} cannot be listed.", kind=error.kind, remedy=remedy
                ) from None
            found = self._nodes(sorted({*paths, *(f"data/{path}" for path in named)}))
        specs = sorted((path, spec) for path, spec in found.items() if isinstance(spec, ArraySpec))
        return {path.removeprefix("data/"): spec for path, spec in specs}

    def _nodes(self, paths: list[str], before: int = 0) -> dict[str, ArraySpec | bool]:
        if before + len(paths) > MAX_NODES:
            cause = f"{self.name}: data/ is past the limit of {MAX_NODES:,} arrays and groups."
            raise BadValueError(
                cause, kind="too_large", file=self.name, remedy="Look for a link in a circle."
            )
        return dict(zip(paths, map_parallel("open", self.folder.open_width(), self._node, paths)))

    def _walk(self) -> dict[str, ArraySpec | bool]:
        found, groups = dict[str, ArraySpec | bool](), ["data"]
        for group in groups:
            nodes = self._nodes(
                [f"{group}/{n}" for n in self.folder.folders_in(self.root + group)], len(found)
            )
            groups += [path for path, node in nodes.items() if node is True]
            found |= nodes
        return found

    def _consolidated(self) -> list[str]:
        """Only the paths are taken from consolidated metadata, which goes stale when an array grows."""
        with suppress(LookupError, TypeError):
            if self._version == 2:
                files = self._document(".zmetadata")["metadata"]
                paths = [
                    str(name).removesuffix("/.zarray") for name in files if str(name).endswith("/.zarray")
                ]
            else:
                paths = list(map(str, self._document("zarr.json")["consolidated_metadata"]["metadata"]))
            return [path for path in paths if path.startswith("data/")]
        return []

    def array(self, path: str, spec: ArraySpec) -> ZarrArray:
        """The array at this path under data/, which must have a row for each step."""
        array = ZarrArray(self.folder, f"{self.root}data/{path}", spec)
        if spec.shape[0] != self.edges[-1]:
            raise BadValueError(
                f"{array.name} has {spec.shape[0]:,} rows, but {_ENDS} ends at {self.edges[-1]:,}.",
                kind="wrong_length",
                file=array.name,
                remedy="Cut the arrays to one length, or leave this one out with cameras= and features=.",
            )
        return array


def _wrong_ends(name: str, cause: str, kind: str = "bad_metadata") -> BadValueError:
    remedy = "It must have the number of rows up to each episode's end."
    return BadValueError(f"{name}: {cause}.", kind=kind, file=name, remedy=remedy)


def _open_folder(location: str | os.PathLike[str], access: Access) -> Folder:
    text = os.fsdecode(location) if isinstance(location, os.PathLike) else location
    if not Place(text, {}, [".zip"]).is_file:
        return open_folder(location, access)
    file = open_source(location, access)
    if file.read(0, min(file.size, 2)) != b"PK" and (error := wrong_file(file, "a Zarr store")):
        raise error
    return ZipFolder(file)


def _find_root(folder: Folder) -> tuple[str, int]:
    """Where the store is, and its version. A zip file may have it under the folders that were zipped."""
    roots = ["", BESIDE_VIDEOS]
    if isinstance(folder, ZipFolder):
        roots = [""]
        for root in roots:
            if root.count("/") < _MAX_ZIP_DEPTH and len(roots) < MAX_NODES:
                names = (name for name in folder.folders_in(root) if name not in ("data", "..", "__MACOSX"))
                roots += [f"{root}{name}/" for name in names]
    found = []
    for root in roots:
        versions = (n for n, file in _ARRAY_FILES.items() if open_if_there(folder, f"{root}{_ENDS}/{file}"))
        found += [(root, version)] if (version := next(versions, None)) else []
        if found and not root:
            break
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"{folder.name} holds several stores, such as {found[0][0]} and {found[1][0]}."
        raise BadValueError(cause, kind="wrong_format", file=folder.name, remedy="Unzip it, and give one.")
    raise MissingFileError(
        f"{folder.name} is not a replay buffer in Zarr: it has no array {_ENDS}.",
        kind="missing_file",
        file=folder.name,
        remedy="Give the store that holds data/ and meta/, with its hidden files. For another layout, give "
        "its arrays to ff.Dataset.from_episodes.",
    )
