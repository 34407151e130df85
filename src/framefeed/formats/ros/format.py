"""How a recording is recognised: as a container's file, or as a rosbag2 folder."""

from contextlib import suppress

from framefeed.errors import FramefeedError
from framefeed.formats.format import Format, Place
from framefeed.formats.ros.bags import CONTAINERS, is_bag
from framefeed.storage.source import SourceFile
from framefeed.storage.urls import suffix_of


def _recognises(place: Place) -> bool:
    if file := place.file:
        head = SourceFile(file).read(5)  # The version comes after these.
        return any(head == each.MAGIC[:5] or suffix_of(file.name) == each.SUFFIX for each in CONTAINERS)
    with suppress(FramefeedError):
        return place.folder is not None and is_bag(place.folder)
    return False


FORMAT = Format(
    "recordings",
    "a recording",
    _recognises,
    {"RecordingDataset": "framefeed.formats.ros.dataset"},
    suffixes=tuple(each.SUFFIX for each in CONTAINERS),
    takes_lists=True,
    inspector="framefeed.formats.ros.checks:RecordingInspector",
)
