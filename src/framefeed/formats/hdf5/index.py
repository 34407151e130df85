"""A file's index: its arrays' places, and its small values. h5py makes it once, and it is then stored."""

import math
from functools import partial
from graphlib import CycleError, TopologicalSorter
from posixpath import normpath
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from framefeed.errors import BadValueError
from framefeed.executor import map_parallel
from framefeed.formats.hdf5.arrays import CHUNK, OWN_FILTERS, SHUFFLE, Array, ArrayReader
from framefeed.formats.hdf5.images import row_shape
from framefeed.formats.hdf5.library import Library, bad_file
from framefeed.storage.source import WAITING_THREADS, Source
from framefeed.storage.stored import IndexFormat

Value: TypeAlias = bool | int | float | str

MAX_PATHS = 1 << 22
MAX_DEPTH = 32
MAX_CHUNKS = 1 << 24
MAX_TEXT_BYTES = 1 << 16
"""A longer attribute or single string is not kept."""
_SMALLEST_IMAGE_BYTES = 64
# robomimic keeps a simulator's whole scene in this attribute of each episode.
_UNREAD_ATTRIBUTES = (b"model_file",)
# After an empty header, a `FileIndex` in MessagePack.
_STORED = IndexFormat("hdf5-v3")


class FileIndex(msgspec.Struct, array_like=True):
    """By path, with no slash in front."""

    arrays: dict[str, Array]
    values: dict[str, Value]
    """The groups' attributes, as if they were members, and the datasets that are one number or one text."""


def file_index(file: Source) -> FileIndex:
    index = _STORED.load(file.identity, lambda _, data: msgspec.msgpack.decode(data, type=FileIndex))
    if index is None:
        library = Library(file)
        try:
            index = _walk(library)
        finally:
            library.close()
        unknown = {path: each for path, each in index.arrays.items() if _may_hold_images(each)}
        width = WAITING_THREADS if file.is_remote else 1
        found = map_parallel("images", width, partial(_with_image, file), list(unknown.values()))
        index.arrays |= dict(zip(unknown, found))
        if file.is_versioned:
            _STORED.save(file.identity, {}, [msgspec.msgpack.encode(index)])
    return index


def _may_hold_images(array: Array) -> bool:
    row_bytes = math.prod(array.shape[1:]) * np.dtype(array.dtype).itemsize
    # Strings of variable length end at a zero byte, so they cannot hold a file.
    is_long = array.dtype != "|S1" if array.is_variable else row_bytes >= _SMALLEST_IMAGE_BYTES
    return array.holds_bytes and is_long and array.shape[0] > 0 and array.chunks != b""


def _with_image(file: Source, array: Array) -> Array:
    """Three rows are tried, so that a damaged one does not make numbers of a camera."""
    camera = array
    for row in sorted({0, array.shape[0] // 2, array.shape[0] - 1}):
        try:
            if array.is_variable and not (array.needs_h5py or camera.pointers):
                camera = replace(array, pointers=ArrayReader(file, array).fetch_values()().tobytes())
            if shape := row_shape(array, ArrayReader(file, camera).fetch_strings([row])[0]()):
                return replace(camera, image=shape)
        except BadValueError as error:
            if error.kind == "unsupported":  # Once its filter is installed, the answer will be another.
                raise
    return array


class _Link(NamedTuple):
    path: bytes
    above: tuple[int, ...]
    """The hashes of the groups on the way to it."""
    is_soft: bool = False


class _Found(NamedTuple):
    array: Array | None
    values: dict[bytes, Value | None]
    members: list[_Link]
    sources: tuple[str, ...] = ()
    """For a virtual dataset, the paths of the arrays that it maps."""


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _walk(library: Library) -> FileIndex:
    """Level by level. A soft link may lead through a link to another file, so those are followed last."""
    index, waiting = FileIndex({}, {}), [_Link(b"", ())]
    virtual: dict[str, tuple[str, ...]] = {}
    # Groups that are linked more than once can give a small file any number of paths.
    left = limit = min(MAX_PATHS, 1024 + library.file.size // 16)
    while waiting:
        level = [link for link in waiting if not link.is_soft] or waiting
        waiting = [link for link in waiting if link.is_soft] if level is not waiting else []
        for link, found in zip(level, library.each(partial(_visit, library), level)):
            if found.array:
                index.arrays[_text(link.path[1:])] = found.array
            if found.sources:
                virtual[_text(link.path[1:])] = found.sources
            index.values |= {_text(at[1:]): each for at, each in found.values.items() if each is not None}
            waiting += found.members
            if (left := left - len(found.members)) < 0 or len(link.above) > MAX_DEPTH:
                cause = f"it is past the limit of {limit} paths, or of {MAX_DEPTH} groups in a path"
                raise bad_file(library.file, cause, "too_large", "Split it, or leave it out.")
    try:
        TopologicalSorter(virtual).prepare()
    except CycleError as error:  # Reading it would crash HDF5.
        cause = f"the virtual dataset {error.args[1][0]!r} maps itself"
        raise bad_file(library.file, cause, "bad_path", "Map it to the arrays that hold the data.") from None
    return index


def _leaves(library: Library, path: bytes, how: str) -> BadValueError:
    remedy = "Give the files that hold the data, or copy the data into one file."
    return bad_file(library.file, f"{_text(path)!r} {how}, and only this file is read", "bad_path", remedy)


def _visit(library: Library, link: _Link) -> _Found:
    h5py, path = library.h5py, link.path
    try:
        item = h5py.h5o.open(library.root.id, path or b"/")
    except (KeyError, RuntimeError):
        # It leads nowhere, or round in a circle. Damage would have been met on the way of the hard links.
        if link.is_soft:
            return _Found(None, {}, [])
        raise
    if isinstance(item, h5py.h5d.DatasetID):
        array = _array(library, path, item, settings := item.get_create_plist())
        if settings.get_layout() == h5py.h5d.VIRTUAL:
            names = map(settings.get_virtual_dsetname, range(settings.get_virtual_count()))
            sources = (normpath(f"/{name}").lstrip("/").replace("%%", "%") for name in names)
            return _Found(array and replace(array, is_virtual=True), {}, [], tuple(sources))
        is_single = item.shape == () or (_has_one_value(item) and h5py.check_string_dtype(item.dtype))
        is_single = is_single and _is_small(h5py, item)
        return _Found(array, {path: _value(h5py.Dataset(item)[()])} if is_single else {}, [])
    if not isinstance(item, h5py.h5g.GroupID) or (address := hash(item)) in link.above:
        return _Found(None, {}, [])
    kinds: dict[bytes, int] = {}
    item.links.iterate(lambda name, info: kinds.update({name: info.type}), info=True)
    for name in (name for name in kinds if kinds[name] not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)):
        raise _leaves(library, b"%s/%s" % (path, name), "is a link to another file")
    attributes, values = h5py.Group(item).attrs, {}
    for each in (h5py.h5a.open(item, index=number) for number in range(h5py.h5a.get_num_attrs(item))):
        if each.name not in _UNREAD_ATTRIBUTES and _has_one_value(each) and _is_small(h5py, each):
            values[b"%s/%s" % (path, each.name)] = _value(attributes[each.name])
    above, soft = (*link.above, address), h5py.h5l.TYPE_SOFT
    return _Found(
        None, values, [_Link(b"%s/%s" % (path, name), above, kinds[name] == soft) for name in kinds]
    )


def _dtype(item: Any) -> np.dtype[Any] | None:
    try:
        dtype: np.dtype[Any] = item.dtype
    except (TypeError, ValueError):  # NumPy has no such type.
        return None
    return dtype


def _has_one_value(item: Any) -> bool:
    return item.shape is not None and math.prod(item.shape) == 1


def _is_small(h5py: Any, item: Any) -> bool:
    if (dtype := _dtype(item)) is None or dtype.itemsize > MAX_TEXT_BYTES:
        return False
    return dtype.kind in "biuf" or h5py.check_string_dtype(dtype) is not None


def _value(stored: Any) -> Value | None:
    value = np.ravel(stored).tolist()[0]
    value = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if isinstance(value, bytes):
        return value.decode(errors="replace") if len(value) <= MAX_TEXT_BYTES else None
    return value if isinstance(value, bool | int | float) else None


def _array(library: Library, path: bytes, item: Any, settings: Any) -> Array | None:
    """None unless it has an axis, and holds numbers or strings."""
    h5py, layout = library.h5py, settings.get_layout()
    if settings.get_external_count():
        raise _leaves(library, path, "keeps its values in another file")
    sources = range(settings.get_virtual_count() if layout == h5py.h5d.VIRTUAL else 0)
    if any(settings.get_virtual_filename(number) != "." for number in sources):
        raise _leaves(library, path, "is a virtual dataset of other files")
    if not (shape := item.shape) or (dtype := _dtype(item)) is None:
        return None
    element = h5py.check_vlen_dtype(dtype)
    stored = dtype if element is None else np.dtype("S1" if element in (str, bytes) else element)
    is_number = stored.kind in "biuf" and stored.itemsize <= 8
    if not (is_number or stored.kind == "S" or (stored.kind == "V" and not (stored.fields or stored.shape))):
        return None

    filters = tuple(settings.get_filter(number)[0] for number in range(settings.get_nfilters()))
    chunk, chunks, fill = tuple(max(1, side) for side in shape), None, b""
    has_gaps = False
    if layout == h5py.h5d.CHUNKED:
        chunks, has_gaps = _chunks(library, path, item, chunk := settings.get_chunk())
    elif layout == h5py.h5d.CONTIGUOUS:
        offsets = [library.base + item.get_offset()] if item.get_storage_size() else []
        chunks = np.array([(0, offset, 0, 0) for offset in offsets], CHUNK).tobytes()
    # A type that NumPy only comes close to, such as an integer of 12 bits, needs converting.
    is_plain = element in (str, bytes) or item.get_type() == h5py.h5t.py_create(dtype, logical=True)
    if element is not None:
        is_plain &= library.root.id.get_create_plist().get_sizes() == (8, 8) and SHUFFLE not in filters
    elif settings.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        fill = np.array(h5py.Dataset(item).fillvalue, stored).tobytes()
    needs_h5py = chunks is None or filters not in OWN_FILTERS or not is_plain
    storage = chunk, filters, chunks, fill, needs_h5py, library.base, has_gaps
    return Array(path, shape, stored.str, element is not None, *storage)


def _chunks(library: Library, path: bytes, item: Any, chunk: tuple[int, ...]) -> tuple[bytes | None, bool]:
    """`chunks` and `has_unknown_gaps`, as `Array` has them."""
    grid = [-(-side // part) for side, part in zip(item.shape, chunk, strict=True)]
    if max(math.prod(grid), written := item.get_num_chunks()) > MAX_CHUNKS:
        cause = f"{_text(path)!r} is past the limit of {MAX_CHUNKS} chunks"
        raise bad_file(library.file, cause, "too_large", "Store it in larger chunks.")
    # For its newer files, HDF5 lists chunks at the wrong corners if the only unlimited axis is not the first.
    limits = item.get_space().get_simple_extent_dims(True)
    if written and limits.count(unlimited := library.h5py.h5s.UNLIMITED) == 1 and limits[0] != unlimited:
        return None, written < math.prod(grid)
    found: list[Any] = []
    item.chunk_iter(found.append)
    if not found:
        return b"", False
    corners, skipped, offsets, sizes = zip(*found)
    chunks = np.empty(len(found), CHUNK)
    chunks["number"] = np.ravel_multi_index(tuple((np.array(corners) // chunk).T), grid)
    chunks["offset"], chunks["size"], chunks["skipped"] = offsets, sizes, skipped
    chunks["offset"] += library.base
    if len(np.unique(chunks["number"])) < len(chunks):
        raise bad_file(library.file, f"{_text(path)!r} lists a chunk twice")
    return chunks[chunks["number"].argsort()].tobytes(), False
