"""How a recording is recognised: as a container's file, or as a rosbag2 folder."""

from contextlib import suppress

from framefeed.errors import FramefeedError
from framefeed.formats.format import Format, Place
from framefeed.formats.ros.bags import CONTAINERS, is_bag
from framefeed.storage.source import SourceFile
from framefeed.storage.urls import suffix_of

# A ROS 1 bag is called NAME.bag.active until its recorder stops.
_SUFFIXES = (*(each.SUFFIX for each in CONTAINERS), ".active")


def _recognises(place: Place) -> bool:
    if place.is_file and isinstance(place.location, str) and suffix_of(place.location) in _SUFFIXES:
        return True  # It is not opened here, since a rosbag2 folder in a bucket may be called NAME.bag.
    if file := place.file:
        head = SourceFile(file).read(5)  # The version comes after these.
        return any(head == each.MAGIC[:5] for each in CONTAINERS)
    with suppress(FramefeedError):
        return place.folder is not None and is_bag(place.folder)
    return False


FORMAT = Format(
    "recordings",
    "a recording",
    _recognises,
    {"RecordingDataset": "framefeed.formats.ros.dataset"},
    suffixes=_SUFFIXES,
    takes_lists=True,
    sorts_as_text=True,
    inspector="framefeed.formats.ros.checks:RecordingInspector",
)
