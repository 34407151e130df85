"""How HDF5 is recognised: a file by its name or its signature, and a folder by the names of its files."""

from framefeed.formats.clips.listing import SUFFIXES as VIDEO_SUFFIXES
from framefeed.formats.format import Format, Place
from framefeed.storage.formats import HDF5_SUFFIXES, hdf5_start
from framefeed.storage.source import SourceFile
from framefeed.storage.urls import suffix_of


def _recognises(place: Place) -> bool:
    if file := place.file:
        return suffix_of(file.name) in HDF5_SUFFIXES or hdf5_start(SourceFile(file).read(8)) is not None
    # Recorders write a video beside each episode, but a set of videos may have one file of features.
    names = [name.lower() for name in place.first_files if "/." not in f"/{name}"]
    own, videos = (sum(name.endswith(each) for name in names) for each in (HDF5_SUFFIXES, VIDEO_SUFFIXES))
    return own >= max(1, videos)


FORMAT = Format(
    "hdf5",
    "a set of HDF5 files",
    _recognises,
    {"HDF5Dataset": "framefeed.formats.hdf5.dataset"},
    suffixes=HDF5_SUFFIXES,
    takes_lists=True,
)
