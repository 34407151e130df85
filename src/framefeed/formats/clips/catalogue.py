"""What each video holds, kept in the user's cache folder so that no video is read twice to be counted."""

import hashlib
import os
import struct
import zlib
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from framefeed.errors import FramefeedError
from framefeed.executor import map_parallel
from framefeed.formats.clips.listing import Listing
from framefeed.loader.batch import is_damage
from framefeed.storage.local import FileVersion, version_at
from framefeed.storage.source import Location, Source, open_width
from framefeed.storage.stored import IndexFormat
from framefeed.storage.urls import scheme_of
from framefeed.video.indexes import open_stream
from framefeed.video.stream import FileStream

# Raise this when the layout changes, and when the same file would be counted otherwise.
FORMAT = IndexFormat("clips-v1")
# Those of files that have since changed or gone are kept only up to this many in all.
_MAX_RECORDS = 1 << 19
_RECORD = struct.Struct("<16sIIIId")
"""A `stamp_of`, and then the `VideoInfo`."""


class VideoInfo(NamedTuple):
    frames: int
    height: int
    width: int
    """Of the first pictures, once they are upright."""
    signature: int
    """A checksum of the packets' sizes, by which a copy of the file is known."""
    fps: float
    """The mean rate, or 0 if there is no telling."""

    @classmethod
    def of(cls, stream: FileStream) -> Self:
        sizes = np.asarray(stream.index.sizes, "<i4").tobytes()
        signature = zlib.crc32(sizes, stream.source.size & 0xFFFFFFFF)
        return cls(len(stream), *stream.upright_size, signature, stream.mean_fps)


def stamp_of(identity: str) -> bytes:
    """It stands for one version of one file."""
    return hashlib.blake2b(identity.encode(errors="backslashreplace"), digest_size=16).digest()


def _catalogue_key(names: list[str]) -> str:
    """Lists of one folder's videos, such as its splits, share one."""
    return os.path.commonpath([f"/{name}" for name in (min(names), max(names))])


def _load_catalogue(key: str) -> dict[bytes, VideoInfo]:
    def parse(_: object, body: memoryview) -> dict[bytes, VideoInfo]:
        # Where earlier releases counted one frame, they may have taken a thumbnail for the film.
        records = (record for record in _RECORD.iter_unpack(body) if record[1] > 1)
        return {record[0]: VideoInfo._make(record[1:]) for record in records}

    return FORMAT.load(key, parse) or {}


def _save_catalogue(key: str, current: dict[bytes, VideoInfo]) -> None:
    """With whatever other processes, and other lists, have put there."""
    records = islice((current | _load_catalogue(key) | current).items(), max(len(current), _MAX_RECORDS))
    FORMAT.save(key, {}, (_RECORD.pack(stamp, *info) for stamp, info in records))


class VideoFile(NamedTuple):
    """A video as it was when the dataset was opened."""

    file: Location | Source
    """A remote one stays open, since opening it costs a request."""
    identity: str
    info: VideoInfo


def survey(listing: Listing, names: list[str]) -> list[VideoFile | FramefeedError]:
    """Each video, or what is wrong with it. Errors that are not the video's own are raised."""
    known, new = _load_catalogue(key := _catalogue_key(names)), dict[bytes, VideoInfo]()

    def look_up(location: Location) -> VideoFile | None:
        """A plain file that is known is not even opened."""
        if not isinstance(location, str) or "\0" in location or not (version := version_at(location)):
            return None
        info = known.get(stamp_of(identity := FileVersion(os.path.normpath(location), version).identity))
        return info and VideoFile(location, identity, info)

    def read(number: int) -> VideoFile | FramefeedError:
        try:
            source = listing.open(number)
            if (info := known.get(stamp := stamp_of(source.identity))) is None:
                info = VideoInfo.of(stream := open_stream(source, None))
                if source.is_versioned and stream.index.broken_at is None:  # That is warned of each time.
                    new[stamp] = info
        except FramefeedError as error:
            if not is_damage(error):
                raise
            return error.at()  # With no traceback.
        return VideoFile(source if source.is_remote else listing.locations[number], source.identity, info)

    found = list(map(look_up, listing.locations))
    unknown = [number for number, each in enumerate(found) if each is None]
    width = open_width(any(scheme_of(names[number]) for number in unknown))
    try:
        others = iter(map_parallel("open", width, read, unknown))
    finally:
        if new:  # Also after Ctrl-C, so that the next try goes on from here.
            in_use = {stamp_of(each.identity): each.info for each in found if each}
            _save_catalogue(key, in_use | new.copy())
    return [next(others) if each is None else each for each in found]
