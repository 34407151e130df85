"""An array's metadata, from Zarr 2's .zarray or Zarr 3's zarr.json, in one form."""

import base64
import json
import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from framefeed.errors import BadValueError
from framefeed.formats.zarr.codecs import IMAGES, NUMBER_FILTERS, TEXT, Codec
from framefeed.storage.source import Source

MAX_JSON_BYTES = 1 << 26
_Shape = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)], ...], msgspec.Meta(max_length=16)]
_ChunkShape = tuple[Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)], ...]
_DTYPES_2 = re.compile(r"[<>|](b1|[iu][1248]|f[248]|[SU][1-9]\d{0,4}|O)")
_DTYPES_3 = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


class Sharding(NamedTuple):
    """Several chunks in each file, with an index of a u64 offset and a u64 size for each."""

    grid: tuple[int, ...]
    """The number of chunks along each axis of a shard."""
    index_is_first: bool
    index_has_checksum: bool


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    """With the stored byte order, and `object` for text of any length. None if it is not text or numbers."""
    chunk_shape: tuple[int, ...]
    fill_value: Any = None
    """What an absent chunk holds, or None if the metadata does not say."""
    codecs: tuple[Codec, ...] = ()
    """In the order in which they encode, without the ones that the other fields stand for."""
    axes: tuple[int, ...] | None = None
    """The order in which a chunk's axes are stored, unless it is C order."""
    key_prefix: str = ""
    separator: str = "."
    sharding: Sharding | None = None
    why_unreadable: str = ""
    """What it has that is valid Zarr, but is not read. That is an error only if the array is asked for."""


class _Version2(msgspec.Struct):
    zarr_format: Literal[2]
    shape: _Shape
    chunks: _ChunkShape
    dtype: Any
    compressor: dict[str, Any] | None
    fill_value: Any
    order: Literal["C", "F"]
    filters: list[dict[str, Any]] | None = None
    dimension_separator: Literal[".", "/"] | None = None


class _Named(msgspec.Struct):
    name: str
    configuration: dict[str, Any] = {}


class _Version3(msgspec.Struct):
    zarr_format: Literal[3]
    shape: _Shape
    data_type: str | _Named
    chunk_grid: _Named
    chunk_key_encoding: str | _Named
    fill_value: Any
    codecs: list[str | _Named]
    storage_transformers: list[Any] = []


class _ShardingOptions(msgspec.Struct):
    chunk_shape: _ChunkShape
    codecs: list[str | _Named]
    index_codecs: list[str | _Named]
    index_location: Literal["start", "end"] = "end"


_FIELDS_3 = {*_Version3.__struct_fields__, "node_type", "attributes", "dimension_names"}


def _malformed(file: Source, cause: object) -> BadValueError:
    message = f"{file.name} is not valid Zarr metadata: {cause!s:.200}."
    return BadValueError(message, kind="bad_metadata", file=file.name, remedy="Copy it again, or correct it.")


def read_json(file: Source) -> dict[str, Any]:
    if file.size > MAX_JSON_BYTES:
        raise _malformed(file, f"it is past the limit of {MAX_JSON_BYTES:,} bytes")
    text = bytes(file.read(0, file.size))
    try:
        return msgspec.convert(json.loads(text), dict[str, Any])  # zarr writes NaN, which msgspec refuses.
    except (msgspec.ValidationError, *_MALFORMED) as error:
        raise _malformed(file, error) from None


def array_spec(file: Source, document: dict[str, Any]) -> ArraySpec:
    """`document` is what `file` holds."""
    try:
        spec = _of_version_2(document) if file.name.endswith(".zarray") else _of_version_3(document)
        if len(spec.chunk_shape) != len(spec.shape):
            raise ValueError("its chunks and its shape have different numbers of axes")
        spec = replace(spec, fill_value=_fill_value(spec.fill_value, spec.dtype))
    except (msgspec.ValidationError, *_MALFORMED) as error:
        raise _malformed(file, error) from None
    if spec.axes == tuple(range(len(spec.shape))):
        return replace(spec, axes=None)
    if spec.axes and any(codec.name in IMAGES for codec in spec.codecs):
        return replace(spec, why_unreadable="its images are not in C order")
    return spec


def _fill_value(value: Any, dtype: np.dtype[Any] | None) -> Any:
    if dtype is None or dtype.kind in "OSU":
        text = value if isinstance(value, str) else ""
        return base64.b64decode(text) if dtype is not None and dtype.kind == "S" else text
    if isinstance(value, str) and value.startswith("0x"):
        return np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">")).item()
    with np.errstate(all="ignore"):
        return None if value is None else np.array([value], dtype).reshape(()).item()


def _of_version_2(document: dict[str, Any]) -> ArraySpec:
    given = msgspec.convert(document, _Version2)
    configs = [*(given.filters or ()), *filter(None, [given.compressor])]
    is_known = isinstance(given.dtype, str) and _DTYPES_2.fullmatch(given.dtype)
    return ArraySpec(
        given.shape,
        np.dtype(given.dtype) if is_known else None,
        given.chunks,
        given.fill_value,
        tuple(Codec(str(each["id"]), each) for each in configs),
        tuple(reversed(range(len(given.shape)))) if given.order == "F" else None,
        separator=given.dimension_separator or ".",
    )


def _named(given: str | _Named) -> Codec:
    name, config = (given, {}) if isinstance(given, str) else (given.name, given.configuration)
    return Codec(name.removeprefix("numcodecs."), config)


def _of_version_3(document: dict[str, Any]) -> ArraySpec:
    given = msgspec.convert(document, _Version3)
    keys, codecs = _named(given.chunk_key_encoding), list(map(_named, given.codecs))
    spec = ArraySpec(given.shape, _dtype_3(_named(given.data_type)), given.shape, given.fill_value)
    unknown = [
        key
        for key, value in document.items()
        if key not in _FIELDS_3 and not (isinstance(value, dict) and value.get("must_understand") is False)
    ]
    unknown += ["storage_transformers"] * bool(given.storage_transformers)
    unknown += [name for name in [given.chunk_grid.name] if name != "regular"]
    unknown += [name for name in [keys.name] if name not in ("default", "v2")]
    if unknown:
        return replace(spec, why_unreadable=f"it has the extension {unknown[0]!r:.80}")
    separator = keys.config.get("separator", "/" if keys.name == "default" else ".")
    spec = replace(
        spec,
        chunk_shape=msgspec.convert(given.chunk_grid.configuration["chunk_shape"], _ChunkShape),
        key_prefix=f"c{separator}" if keys.name == "default" else "",
        separator=msgspec.convert(separator, Literal[".", "/"]),
    )
    if [codec.name for codec in codecs] == ["sharding_indexed"]:
        return _sharded(spec, msgspec.convert(codecs[0].config, _ShardingOptions))
    return _with_codecs(spec, codecs)


def _dtype_3(given: Codec) -> np.dtype[Any] | None:
    if given.name in ("fixed_length_utf32", "null_terminated_bytes"):
        size = int(given.config["length_bytes"])
        code = f"<U{size // 4}" if given.name == "fixed_length_utf32" else f"|S{size}"
        return np.dtype(code) if _DTYPES_2.fullmatch(code) else None
    if given.name == "string":
        return np.dtype(object)
    return np.dtype(given.name).newbyteorder("<") if _DTYPES_3.fullmatch(given.name) else None


def _sharded(spec: ArraySpec, options: _ShardingOptions) -> ArraySpec:
    grid = tuple(whole // part for whole, part in zip(spec.chunk_shape, options.chunk_shape, strict=True))
    if math.prod(grid) * math.prod(options.chunk_shape) != math.prod(spec.chunk_shape):
        raise ValueError("its chunks do not divide its shards")
    as_bytes, *others = map(_named, options.index_codecs)
    checks = [codec.name for codec in others]
    if as_bytes != ("bytes", {"endian": "little"}) or checks not in ([], ["crc32c"]):
        return replace(spec, why_unreadable="the index of its shards has unusual codecs")
    sharding = Sharding(grid, options.index_location == "start", bool(checks))
    spec = replace(spec, chunk_shape=options.chunk_shape, sharding=sharding)
    return _with_codecs(spec, list(map(_named, options.codecs)))


def _with_codecs(spec: ArraySpec, codecs: list[Codec]) -> ArraySpec:
    """Zarr 3 states the order of the axes and of the bytes as codecs, which become fields here."""
    in_order = axes = tuple(range(len(spec.shape)))
    while codecs and codecs[0].name == "transpose":
        if tuple(sorted(order := msgspec.convert(codecs.pop(0).config["order"], list[int]))) != in_order:
            raise ValueError("its transpose codec does not list each axis once")
        axes = tuple(axes[each] for each in order)
    if not any(codec.name in ("bytes", "sharding_indexed", TEXT, *IMAGES) for codec in codecs):
        return replace(spec, why_unreadable=f"its codecs are {[codec.name for codec in codecs]!r:.200}")
    endians = {codec.config.get("endian") or "little" for codec in codecs if codec.name == "bytes"}
    is_big = "big" in msgspec.convert(list(endians), list[Literal["little", "big"]])
    if (is_big or axes != in_order) and any(codec.name in NUMBER_FILTERS for codec in codecs):
        return replace(spec, why_unreadable="it has a filter, and is transposed or big-endian")
    dtype = spec.dtype.newbyteorder(">") if is_big and spec.dtype is not None else spec.dtype
    return replace(
        spec, dtype=dtype, axes=axes, codecs=tuple(each for each in codecs if each.name != "bytes")
    )
