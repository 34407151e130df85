"""One split of a dataset: its shards, where each episode lies in them, and what each episode holds."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, checked_indices, of_kind
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.errors import BadValueError, FramefeedError, MissingFileError, errors_at
from framefeed.executor import map_parallel
from framefeed.formats.late_rows import task_changes
from framefeed.formats.rlds.features import Field, parse_features
from framefeed.formats.rlds.tfrecord import BYTES, COPY_AGAIN, RecordReader, Span
from framefeed.progress import progress
from framefeed.samples.spans import edges_of
from framefeed.storage.source import Folder, Source
from framefeed.storage.stored import IndexFormat

T = TypeVar("T")

MAX_JSON_BYTES = 1 << 26
MAX_EPISODES = 1 << 26
MAX_METADATA_VALUES = 64
"""A field of the episodes with more values than this, such as an embedding, is not in `meta.episodes`."""
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# The bytes that are read at once, from local and from remote storage. An image's length lies just before it.
# Where one read holds several images, reading through them is quicker than a read for each length.
_KEYS_AHEAD, _IMAGES_AHEAD, _IMAGES_A_READ = (4 << 10, 32 << 10), (256 << 10, 2 << 20), 4
# A shard's file has its `Episode`s in the header. An episode's has a u32 offset and size for each image.
_SHARDS, _IMAGES = IndexFormat("rlds-shards-v1"), IndexFormat("rlds-images-v1")


class Episode(NamedTuple):
    """What opening learns of an episode."""

    begin: int
    end: int
    length: int
    tasks: list[tuple[int, str]]
    """Each step at which the task changes, and the task from there on."""
    metadata: list[Any]


class Split:
    """Thread-safe, and pickles. Shards are opened on first use.

    Attributes:
        dataset: The name in dataset_info.json.
        steps: The fields of each step, by path.
        metadata: The fields of each episode that `scan` reads, by path.
    """

    def __init__(self, folder: Folder, split: str | None) -> None:
        of_kind("split", split, str, "the name of a split")
        self.folder = folder
        self.dataset, self.name, self._name_parts, counts = self._json(
            "dataset_info.json", partial(_split, split)
        )
        self._first_episodes, self.total_episodes = edges_of(counts), sum(counts)
        self.steps, others = self._json("features.json", parse_features)
        self.metadata = {
            path: field
            for path, field in others.items()
            if field.stored.kind in ("numbers", "text")
            and not field.sequences
            and math.prod(math.inf if each is None else each for each in field.shape) <= MAX_METADATA_VALUES
        }
        columns = [field for field in self.steps.values() if field.stored.kind in ("numbers", "text")]
        if not columns:
            cause = f"{folder.name} is not an RLDS dataset: its features.json has no numbers under 'steps'."
            raise BadValueError(cause, kind="wrong_format", file=folder.name, remedy="Give one that has.")
        # Nothing counts an episode's steps, so the smallest of its columns does.
        self._ruler = min(columns, key=lambda f: (f.dtype != "bool", len(f.sequences + f.shape), f.key))

    def _json(self, name: str, parse: Callable[[Any], T]) -> T:
        try:
            file = self.folder.open(name)
        except MissingFileError as error:
            error.remedy = "Give the folder NAME/VERSION, which holds dataset_info.json and features.json."
            raise
        try:
            if file.size > MAX_JSON_BYTES:
                raise ValueError(f"it is past the limit of {MAX_JSON_BYTES} bytes")
            return parse(json.loads(bytes(file.read(0, file.size))))
        except BadValueError as error:
            raise error.within(file.name, file=file.name) from None
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"{file.name} is not as TensorFlow Datasets writes it: {error!r:.200}."
            raise BadValueError(cause, kind="bad_metadata", file=file.name, remedy="Copy it again.") from None

    def shards_of(self, numbers: IntArray) -> IntArray:
        return self._first_episodes.searchsorted(numbers, "right").astype(np.int64) - 1

    def file(self, shard: int) -> Source:
        digits = len(f"{len(self._first_episodes) - 1:05}")
        return self.folder.open(f"{shard:0{digits}}".join(self._name_parts))

    def scan(self, episodes: Iterable[int] | None, task: str | None) -> dict[int, Episode]:
        """These episodes or else all, by rising number. Only the shards that hold them are opened."""
        shards, wanted = np.flatnonzero(np.diff(self._first_episodes)), None
        if episodes is not None:
            numbers = checked_indices(episodes, self.total_episodes, self.folder.name, "episode")
            shards, wanted = np.unique(self.shards_of(numbers)), set(numbers.tolist())
        # Reads from a disk that is not local wait as a service's do, so there are more threads than cores.
        width = max(8, self.folder.open_width())
        with progress(f"Opening {self.dataset}", len(shards)) as advance:

            def scanned(shard: int) -> dict[int, Episode]:
                first, stop = self._first_episodes[shard : shard + 2].tolist()
                try:
                    found = enumerate(self._scan_shard(self.file(shard), first, stop, task), first)
                except FramefeedError as error:
                    if error.remedy == COPY_AGAIN or error.kind == "missing_file":
                        error.remedy = (
                            f"Copy the file again, or leave {first} to {stop - 1} out of episodes=."
                        )
                    raise
                advance(1)
                return {number: each for number, each in found if wanted is None or number in wanted}

            parts = map_parallel("open", width, scanned, shards.tolist())
        return {number: each for part in parts for number, each in part.items()}

    def _scan_shard(self, file: Source, first: int, stop: int, task: str | None) -> list[Episode]:
        fields = [self._ruler, *self.metadata.values(), *([self.steps[task]] if task else [])]
        key = f"{file.identity} {stop - first} {[tuple(each) for each in fields]}"
        if found := _SHARDS.load(key, lambda header, _: [Episode(*each) for each in header["episodes"]]):
            return found
        reader, found = RecordReader(file, _KEYS_AHEAD[file.is_remote]), []
        for number, payload in enumerate(reader.records(stop - first), first):
            with errors_at(number):
                example = _Example(reader, payload, fields)
                if (length := len(example.values(self._ruler))) > MAX_PACKETS:
                    raise reader.fault(f"the episode is past the limit of {MAX_PACKETS} steps", "too_large")
                tasks = task_changes(example.values(self.steps[task], length) if task else ())
                metadata = list(map(example.single_value, self.metadata.values()))
            found.append(Episode(*payload, length, tasks, metadata))
        if file.is_versioned:
            _SHARDS.save(key, {"episodes": found}, ())
        return found

    def columns(self, file: Source, payload: Span, length: int, paths: Collection[str]) -> dict[str, Any]:
        """An episode's values of these paths, as `Field.values` gives them."""
        fields = {path: self.steps[path] for path in paths}
        example = _Example(RecordReader(file, _KEYS_AHEAD[file.is_remote]), payload, fields.values())
        return {path: example.values(field, length) for path, field in fields.items()}

    def images(self, file: Source, payload: Span, length: int, paths: Sequence[str]) -> dict[str, Any]:
        """For each of these cameras, each image's offset in the payload and its size."""
        key, shape = f"{file.identity} {payload} {length} {list(paths)}", (len(paths), length, 2)
        places = _IMAGES.load(key, lambda _, data: np.frombuffer(data, "<u4").reshape(shape))
        if places is None:
            fields = [self.steps[path] for path in paths]
            example = _Example(RecordReader(file, _KEYS_AHEAD[file.is_remote]), payload, fields)
            places = np.array([example.image_places(field, length) for field in fields], "<u4")
            if file.is_versioned:
                _IMAGES.save(key, {}, [places.tobytes()])
        return dict(zip(paths, places))


class _Example:
    """Some fields of one record. Their lists are read in passing, so that no byte is fetched twice."""

    def __init__(self, reader: RecordReader, payload: Span, fields: Iterable[Field]) -> None:
        self._reader, self._begin = reader, payload[0]
        kinds = {key: kind for field in fields for key, kind in field.lists.items()}
        self._spans: dict[str, Span] = {}
        self._lists: dict[str, Any] = {}
        for key, span in reader.entries(payload):
            self._spans[key] = span
            if key in kinds:
                try:
                    self._lists[key] = reader.values(span, kinds[key])
                except BadValueError as error:
                    raise error.within(repr(key)) from None

    def _fault(self, field: Field, cause: object, kind: str) -> FramefeedError:
        return self._reader.fault(f"{field.key!r} does not fit features.json: {cause}", kind)

    def _check_length(self, field: Field, count: int, length: int | None) -> None:
        if length not in (None, count):
            cause = f"{field.key!r} has a length of {count}, but the episode has {length} steps"
            raise self._reader.fault(cause, "wrong_length")

    def values(self, field: Field, length: int | None = None) -> Any:
        if not field.lists.keys() <= self._lists.keys():
            raise self._fault(field, "the episode lacks it", "missing_column")
        try:
            values = field.values([self._lists[key] for key in field.lists])
        except ValueError as error:
            raise self._fault(field, error, "bad_column") from None
        self._check_length(field, len(values), length)
        return values

    def single_value(self, field: Field) -> Any:
        """A field of the whole episode as plain Python values, or None if the episode lacks it."""
        if field.key not in self._lists:
            return None
        if len(values := self.values(field)) != 1:
            raise self._fault(field, f"it has {len(values)} values", "bad_column")
        return values[0] if isinstance(values, list) else values[0].tolist()

    def image_places(self, field: Field, length: int) -> NDArray[np.int64]:
        if field.key not in self._spans:
            raise self._fault(field, "the episode lacks it", "missing_column")
        file, (first, stop) = self._reader.file, self._spans[field.key]
        ahead = _IMAGES_AHEAD[file.is_remote]
        reader = RecordReader(file, ahead if (stop - first) * _IMAGES_A_READ < ahead * length else 1 << 10)
        spans = islice(reader.pieces((first, stop), BYTES), length + 1)
        places = np.array([(begin - self._begin, end - begin) for begin, end in spans], np.int64)
        if len(places) > length:
            raise self._fault(field, f"it has more images than the episode's {length} steps", "wrong_length")
        self._check_length(field, len(places), length)
        return places


def _split(wanted: str | None, info: Any) -> tuple[str, str, list[str], list[int]]:
    """From dataset_info.json: the names of the dataset and the split, and its shards' names and lengths.

    The shards' names are given as the parts between which a shard's number goes.
    """
    file_format = info.get("fileFormat", "tfrecord")
    # A conversion in place adds its shards beside the old ones, and lists their format as an alternative.
    if "tfrecord" not in (file_format, *info.get("alternativeFileFormats", ())):
        cause = f"its shards are in the format {file_format!r:.80}, and only TFRecord is read."
        raise BadValueError(cause, kind="unsupported", remedy="Convert it with `tfds convert_format`.")
    splits = {str(each["name"]): each for each in info.get("splits", ())}
    name = wanted or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        remedy = f"Pass split= as one of {list(splits)}. For part of a split, add episodes=."
        raise BadValueError(f"there is no split {name!r:.200}.", kind="bad_metadata", remedy=remedy)
    counts = [int(each) for each in splits[name]["shardLengths"]]
    if min(counts, default=0) < 0 or sum(counts) > MAX_EPISODES:
        raise ValueError(f"shardLengths must be from 0, and add up to at most {MAX_EPISODES}")
    dataset, template = str(info["name"]), splits[name].get("filepathTemplate") or _USUAL_TEMPLATE
    if len(template) + len(dataset) + len(name) > 1024:
        raise ValueError("its shards' names are too long")
    total = f"{len(counts):05}"
    known = {"DATASET": dataset, "SPLIT": name, "FILEFORMAT": "tfrecord", "NUM_SHARDS": total}
    parts = template.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}").split("{SHARD_INDEX}")
    parts = [re.sub(r"\{(\w+)\}", lambda found: known[found[1]], part) for part in parts]
    if len(parts) == 1 < len(counts):
        raise ValueError("filepathTemplate gives every shard the same name")
    return dataset, name, parts, counts
