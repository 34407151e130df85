"""How a recording is recognised: as an MCAP file, or as a rosbag2 folder."""

from contextlib import suppress

from framefeed.errors import FramefeedError
from framefeed.formats.format import Format, Place
from framefeed.formats.ros.bags import is_bag
from framefeed.storage.source import SourceFile
from framefeed.storage.urls import suffix_of


def _recognises(place: Place) -> bool:
    if file := place.file:
        return SourceFile(file).read(5) == b"\x89MCAP" or suffix_of(file.name) == ".mcap"
    with suppress(FramefeedError):
        return place.folder is not None and is_bag(place.folder)
    return False


FORMAT = Format(
    "recordings",
    "a recording",
    _recognises,
    {"RecordingDataset": "framefeed.formats.ros.dataset"},
    suffixes=(".mcap",),
    takes_lists=True,
    inspector="framefeed.formats.ros.checks:RecordingInspector",
)
