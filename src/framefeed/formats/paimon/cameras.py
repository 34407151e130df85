"""From rows to frames, by each row's descriptor. The list of episodes goes stale when a video is replaced."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.stream import CodecConfig, Packets, Stream
from framefeed.engine.fetch import fetch_ranges
from framefeed.engine.stills import StillStream
from framefeed.errors import BadValueError, FramefeedError, counted, errors_at
from framefeed.executor import CancellableLock, map_parallel
from framefeed.extras import import_extra
from framefeed.formats.lerobot_base.layout import Layout
from framefeed.formats.lerobot_base.libraries import LibrarySource
from framefeed.formats.lerobot_base.source import CameraFrames, EpisodeRows
from framefeed.formats.paimon.rows import PaimonRows
from framefeed.formats.paimon.snapshot import Snapshot
from framefeed.formats.paimon.warehouse import S3_SCHEMES, local_path, s3_options
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.samples.source import StreamShare, places_by_value
from framefeed.storage.locations import open_source
from framefeed.storage.options import remote_options, store_config
from framefeed.storage.source import Access, Buffer, Source, SpanSource, open_width
from framefeed.storage.urls import scheme_of, shown
from framefeed.video.indexes import cached_stream

MAX_OPEN_FILES = 1 << 16
# Descriptors repeat their URI, so those of a large selection are read in parts.
_ROWS_AT_ONCE = 1 << 16
_REPLACE = "Replace it, or go without the episode."


class BlobFiles:
    """The files that descriptors point into. Paimon never changes a file that it has written.

    Those on disk and on S3 are read as any other file is. The rest need pypaimon and its catalog.
    """

    def __init__(self, snapshot: Snapshot, catalog: Mapping[str, Any] | None, access: Access) -> None:
        self._snapshot, self._catalog, self._access = snapshot, catalog, access
        self._files: ProcessLocal[Lru[Source]] = ProcessLocal(partial(Lru, MAX_OPEN_FILES))

    def open(self, uri: str) -> Source:
        if (file := self._files.get().peek(uri)) is not None:
            return file
        with self._snapshot.files.missing_as_changed():
            return self._files.get().get(uri, partial(self._open, uri))

    def _open(self, uri: str) -> Source:
        if path := local_path(uri):
            return open_source(path, self._access)
        if self._catalog is None or scheme_of(uri) not in S3_SCHEMES:
            return _CatalogFile(self._snapshot, uri, self._access)
        given = store_config("S3", self._access.storage_options or {})
        options = s3_options(self._catalog, urlsplit(uri).netloc)
        if "endpoint" in given:
            options.pop("virtual_hosted_style_request", None)
        if {"access_key_id", "credential_provider", "profile", "skip_signature"} & given.keys():
            options = {
                key: each for key, each in options.items() if not key.endswith(("_id", "_key", "_token"))
            }
        return open_source(uri, Access(self._access.counters, options | given))


class _CatalogFile(LibrarySource):
    def __init__(self, snapshot: Snapshot, uri: str, access: Access) -> None:
        super().__init__(access.counters, remote_options(access.storage_options))
        self._snapshot, self._uri = snapshot, uri
        self.name, self.size = shown(uri), snapshot.with_files(lambda files: files.get_file_size(uri))
        self.identity = f"{self.name}:{self.size}"

    def _read(self, offset: int, length: int) -> bytes:
        def read(files: Any) -> bytes:
            with files.new_input_stream(self._uri) as stream:
                stream.seek(offset)
                data = b""
                while len(data) < length and (more := stream.read(length - len(data))):
                    data += more
            return data

        return self._snapshot.with_files(read)


class _Video(NamedTuple):
    uri: str
    offset: int
    length: int


@dataclass(frozen=True, eq=False)
class _Images:
    """Those of an episode that lie in one file."""

    uri: str
    spans: IntArray


class _Runs(NamedTuple):
    """Stretches of rows that show consecutive frames of one holder, sorted by their first rows."""

    first_rows: IntArray
    holders: IntArray
    """-1 for rows with no picture."""
    first_frames: IntArray


class PaimonCamera(CameraFrames):
    """Thread-safe. An episode's descriptors are read when a batch first needs them, and kept as runs."""

    def __init__(
        self, key: str, layout: Layout, table: PaimonRows, blobs: BlobFiles, rows: EpisodeRows
    ) -> None:
        self._key, self._column, self._is_video = key, layout.stored_key(key), key in layout.video_keys
        self._table, self._blobs = table, blobs
        self._selection = rows.selection
        with errors_at(camera=key):
            table.require([self._column])
        self._is_loaded = np.zeros(len(self._selection.numbers), bool)
        self._runs = _Runs(*np.empty((3, 0), np.int64))
        self._holders: list[_Video | _Images] = []
        self._numbers: dict[_Video | _Images, int] = {}
        self._lock = ProcessLocal(CancellableLock)
        self._opened: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock.get():
            kept = {"_is_loaded": self._is_loaded.copy(), "_holders": self._holders.copy(), "_opened": set()}
            return self.__dict__ | kept | {"_numbers": self._numbers.copy()}

    def shares(self, rows: IntArray, slots: IntArray) -> Iterator[StreamShare]:
        if not self._is_loaded[slots].all():
            self._load(slots)
        runs = self._runs
        at = runs.first_rows.searchsorted(rows, "right") - 1
        holders, frame_ids = runs.holders[at], runs.first_frames[at] + rows - runs.first_rows[at]
        if (holders < 0).any():
            raise self._no_frame(rows, slots, int(holders.argmin()), f"has no picture in {self._table.name}")
        by_holder = places_by_value(holders)
        wanted = [(int(holders[places[0]]), int(slots[places[0]])) for places in by_holder]
        is_known = self._opened.issuperset(number for number, _ in wanted)
        streams = map_parallel(
            "open", 1 if is_known else open_width(self._table.is_remote), self._stream, wanted
        )
        for stream, places in zip(streams, by_holder):
            if frame_ids[last := int(places[frame_ids[places].argmax()])] >= len(stream):
                held = counted(len(stream), "frame")
                cause = f"needs frame {frame_ids[last]} of {stream.name}, which has {held}"
                raise self._no_frame(rows, slots, last, cause)
        return (StreamShare(stream, frame_ids[places], places) for stream, places in zip(streams, by_holder))

    def _no_frame(self, rows: IntArray, slots: IntArray, place: int, cause: str) -> FramefeedError:
        slot = slots[place]
        cause = f"row {rows[place] - self._selection.edges[slot]} {cause}."
        error = BadValueError(cause, kind="no_frame", file=self._table.name, remedy=_REPLACE)
        return error.at(self._selection.numbers[slot], self._key)

    def _stream(self, wanted: tuple[int, int]) -> Stream:
        number, slot = wanted
        holder = self._holders[number]
        with errors_at(self._selection.numbers[slot], self._key):
            file = self._blobs.open(holder.uri)
            stream: Stream
            if isinstance(holder, _Images):
                stream = _ImageStream(file, holder.spans)
            else:
                stream = cached_stream(SpanSource(file, holder.offset, holder.length))
        self._opened.add(number)
        return stream

    def _load(self, slots: IntArray) -> None:
        with self._lock.get():
            missing = np.unique(slots[~self._is_loaded[slots]])
            lengths = np.diff(self._selection.edges)[missing]
            for part in places_by_value(lengths.cumsum() // _ROWS_AT_ONCE) if len(missing) else []:
                self._load_episodes(missing[part], lengths[part])

    def _load_episodes(self, slots: IntArray, lengths: IntArray) -> None:
        selection, begins = self._selection, lengths.cumsum() - lengths
        positions = np.repeat(selection.first_indexes[slots] - begins, lengths) + np.arange(lengths.sum())
        with errors_at(camera=self._key):
            cells = self._table.take([self._column], positions)[self._column]
        found = [np.stack(self._runs)]
        for slot, begin, length in zip(slots.tolist(), begins.tolist(), lengths.tolist()):
            holders, frames = self._places(cells.slice(begin, length).to_pylist())
            firsts = np.flatnonzero(np.append(True, (np.diff(holders) != 0) | (np.diff(frames) != 1)))
            found.append(np.stack([firsts + selection.edges[slot], holders[firsts], frames[firsts]]))
        runs = np.concatenate(found, axis=1)
        self._runs = _Runs(*runs[:, runs[0].argsort(kind="stable")])
        self._is_loaded[slots] = True

    def _places(self, cells: list[Any]) -> tuple[IntArray, IntArray]:
        """For each of an episode's rows, its holder and its frame there."""
        blob = import_extra("pypaimon.table.row.blob", "paimon", f"{self._table.name} is a Paimon table")
        parse = (blob.VideoFrameDescriptor if self._is_video else blob.BlobDescriptor).deserialize
        holders, frames = np.full(len(cells), -1), np.arange(len(cells))
        by_holder: dict[Any, list[tuple[int, ...]]] = {}
        for row, cell in enumerate(cells):
            try:
                each = parse(cell)
            except (TypeError, ValueError):  # A null, or no descriptor.
                continue
            if self._is_video:
                by_holder.setdefault((each.uri, each.offset, each.length), []).append((row, each.frame_index))
            else:
                by_holder.setdefault(each.uri, []).append((row, each.offset, each.length))
        for key, entries in by_holder.items():
            values = np.array(entries, np.int64)
            holder = _Video(*key) if self._is_video else _Images(key, values[:, 1:].copy())
            if holder not in self._numbers:
                self._holders.append(holder)
                self._numbers[holder] = len(self._holders) - 1
            holders[values[:, 0]] = self._numbers[holder]
            frames[values[:, 0]] = values[:, 1] if self._is_video else np.arange(len(values))
        return holders, frames


class _ImageStream(StillStream):
    """Image files at these (offset, length) spans of one file. Each is a keyframe."""

    def __init__(self, file: Source, spans: IntArray) -> None:
        self._file, self._spans = file, spans
        self.name = file.name
        self.identity = f"{file.identity}#{hashlib.sha256(spans.tobytes()).hexdigest()[:32]}"

    def __len__(self) -> int:
        return len(self._spans)

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        ranges = self._spans[[first for first, _ in spans]].tolist()
        return [partial(self._image, read) for read in fetch_ranges(self._file, ([each] for each in ranges))]

    def _image(self, read: Callable[[], list[Buffer]]) -> Packets:
        if not (data := read()):
            cause = f"{self.name} ends before an image that the table puts in it."
            raise BadValueError(cause, kind="no_frame", file=self.name, remedy="Restore the file.")
        return Packets(CodecConfig("image"), data)
