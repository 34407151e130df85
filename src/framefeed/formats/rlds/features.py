"""features.json, and the values that each of its features stands for in an episode's Example."""

import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framefeed.errors import BadValueError
from framefeed.formats.rlds.tfrecord import BYTES, FLOATS, INTEGERS, MAX_VALUES
from framefeed.formats.stored_paths import Stored

Shape: TypeAlias = tuple[int | None, ...]

_NUMBERS = {"bool", "float16", "float32", "float64"}
_NUMBERS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
# By type and channels. TensorFlow Datasets stores no other kind of picture but 16-bit colour.
_PICTURES = {("uint16", 1), ("float32", 1), *(("uint8", channels) for channels in (None, 1, 2, 3, 4))}


class Field(NamedTuple):
    """One leaf of features.json."""

    key: str
    """Its key in an Example."""
    dtype: str
    shape: Shape
    encoding: str
    """One of "none", "bytes", "zlib" and "image". The last three store bytes for each tensor."""
    sequences: Shape
    """The lengths of the sequences that it lies in, without that of the steps."""

    @property
    def stored(self) -> Stored:
        is_plain = self.encoding == "none" and None not in self.shape
        if self.encoding == "image":
            if not self.sequences and len(self.shape) == 3 and (self.dtype, self.shape[2]) in _PICTURES:
                return Stored("camera", self.dtype, self.shape)
        elif len(self.sequences) < 2 and 0 not in self.shape:
            if self.dtype == "string" and is_plain and self.shape in ((), (1,)):
                return Stored("text", shape=self.sequences)
            if self.dtype in _NUMBERS and (is_plain or self.encoding in ("bytes", "zlib")):
                return Stored("numbers", self.dtype, self.sequences + self.shape)
        return Stored("unreadable")

    @property
    def lists(self) -> dict[str, int]:
        """The key and kind of each of its lists in an Example: its values, any shapes, and any lengths."""
        if self.encoding == "image":
            return {}
        has_shapes, is_bytes = self.shape.count(None) > 1, self.dtype == "string" or self.encoding != "none"
        key, flat = self.key + "/value" * has_shapes, "/ragged_flat_values" * len(self.sequences)
        lists = {key + flat: BYTES if is_bytes else FLOATS if self.dtype.startswith("float") else INTEGERS}
        lists |= {f"{self.key}/shape{flat}": INTEGERS} if has_shapes else {}
        return lists | ({f"{key}/ragged_row_lengths_0": INTEGERS} if flat else {})

    def values(self, lists: Sequence[Any]) -> Any:
        """From its `lists`, a value for each step: one array if `stored.is_array`, and else a list.

        Raises ValueError, without the file's name, if they do not fit the feature.
        """
        members: Any
        if self.dtype == "string":  # Some datasets keep other bytes than text here, and those are not lost.
            texts = {each: each.decode(errors="surrogateescape") for each in set(lists[0])}
            # Items share a step's several texts, so those must not be a list.
            members = (tuple if self.sequences else list)(texts[each] for each in lists[0])
        elif self.encoding == "none":
            with np.errstate(all="ignore"):
                members = lists[0].astype(self.dtype).reshape(-1, *self.shape)
        else:
            members = list(self._tensors(lists[0], lists[1] if self.shape.count(None) > 1 else None))
            if None not in self.shape:
                members = np.array(members, self.dtype).reshape(-1, *self.shape)
        if not self.sequences:
            return members
        lengths = lists[-1].tolist()
        if min(lengths, default=0) < 0 or sum(lengths) != len(members):
            raise ValueError(f"its rows' lengths do not add up to its {len(members)} values")
        if self.sequences[0] is not None and set(lengths) - {self.sequences[0]}:
            raise ValueError(f"not all of its rows have {self.sequences[0]} values")
        if (stored := self.stored).is_array:
            return members.reshape(len(lengths), *stored.shape)
        return [members[begin:end] for begin, end in pairwise(np.cumsum([0, *lengths]).tolist())]

    def _tensors(self, entries: list[bytes], shapes: Any) -> Iterator[Any]:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        room, declared = MAX_VALUES * dtype.itemsize, [-1 if each is None else each for each in self.shape]
        if None not in self.shape:
            room = min(room, len(entries) * math.prod(declared) * dtype.itemsize)
        found = [declared] * len(entries) if shapes is None else shapes.reshape(-1, len(declared)).tolist()
        for data, shape in zip(entries, found, strict=True):
            inflater = zlib.decompressobj() if self.encoding == "zlib" else None
            try:
                data = inflater.decompress(data, room + 1) if inflater else data
            except zlib.error as error:
                raise ValueError(error) from None
            if (room := room - len(data)) < 0:
                raise ValueError(f"it holds more than its shape does, or than {MAX_VALUES} values")
            if inflater and not inflater.eof:
                raise ValueError("its compressed data stops early")
            yield np.frombuffer(data, dtype).reshape(shape)


def _length(text: Any) -> int | None:
    if not -1 <= (length := int(text)) <= MAX_VALUES:
        raise ValueError(f"{length} is not a length from -1 to {MAX_VALUES}")
    return None if length == -1 else length


def _leaves(feature: Any, key: str, sequences: Shape) -> Iterator[Field]:
    """`pythonClassName` is never looked at."""
    if "featuresDict" in feature:
        for name, inner in sorted(feature["featuresDict"].get("features", {}).items()):
            yield from _leaves(inner, f"{key}/{name}" if key else name, sequences)
    elif "sequence" in feature:
        sequence = feature["sequence"]
        yield from _leaves(sequence["feature"], key, (*sequences, _length(sequence.get("length", -1))))
    elif "tensor" in feature or "image" in feature:
        said = feature.get("tensor") or feature["image"]
        shape = tuple(map(_length, said.get("shape", {}).get("dimensions", ())))
        encoding = "image" if "image" in feature else (said.get("encoding") or "none").lower()
        yield Field(key, str(said["dtype"]), shape, encoding, sequences)
    else:
        dtype = "string" if "text" in feature else "int64" if "classLabel" in feature else ""
        yield Field(key, dtype, (), "none", sequences)


def parse_features(document: Any) -> tuple[dict[str, Field], dict[str, Field]]:
    """The fields of each step, by their paths within it, and those of the episode as a whole."""
    if "type" in document:
        remedy = (
            "Write it again with `tfds.features.FeatureConnector.from_config(FOLDER).save_config(FOLDER)`."
        )
        raise BadValueError("it is in TensorFlow Datasets' legacy form.", kind="unsupported", remedy=remedy)
    steps, others = {}, {}
    for field in _leaves(document, "", ()):
        if field.key.startswith("steps/") and field.sequences:
            steps[field.key.removeprefix("steps/")] = field._replace(sequences=field.sequences[1:])
        else:
            others[field.key] = field
    return steps, others
