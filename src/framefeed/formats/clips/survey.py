"""Opening a dataset's videos: each one's length and size, from the catalogue or else from its index."""

import os
from typing import NamedTuple

from framefeed.errors import FramefeedError
from framefeed.executor import map_parallel
from framefeed.formats.clips.catalogue import (
    VideoInfo,
    catalogue_key,
    load_catalogue,
    save_catalogue,
    stamp_of,
)
from framefeed.formats.clips.listing import Listing, name_of
from framefeed.loader.batch import is_damage
from framefeed.storage.local import FileVersion, version_at
from framefeed.storage.source import Location, Source, open_width
from framefeed.storage.urls import scheme_of
from framefeed.video.indexes import open_stream


class VideoFile(NamedTuple):
    """A video as it was when the dataset was opened."""

    file: Location | Source
    """A remote one stays open, since opening it costs a request."""
    identity: str
    info: VideoInfo


def survey(listing: Listing) -> list[VideoFile | FramefeedError]:
    """Each video, or what is wrong with it. Errors that are not the video's own are raised."""
    names = list(map(name_of, listing.locations))
    known, new = load_catalogue(key := catalogue_key(names)), dict[bytes, VideoInfo]()

    def look_up(location: Location) -> VideoFile | None:
        """A plain file that is known is not even opened."""
        if not isinstance(location, str) or "\0" in location or not (version := version_at(location)):
            return None
        info = known.get(stamp_of(identity := FileVersion(os.path.abspath(location), version).identity))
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
            save_catalogue(key, in_use | new.copy())
    return [next(others) if each is None else each for each in found]
