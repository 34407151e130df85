"""How plain videos are recognised. A video may have any name, so any file is tried as one."""

from framefeed.formats.clips.listing import SUFFIXES
from framefeed.formats.format import Format, Place


def _recognises(place: Place) -> bool:
    if place.file:
        return True
    # The videos of a dataset that has lost its metadata must not pass for a sound folder of videos.
    names = place.first_files
    if any(name.endswith((".parquet", "meta/info.json")) or name.startswith("meta/") for name in names):
        return False
    return any(name.lower().endswith(SUFFIXES) for name in names)


FORMAT = Format(
    "clips",
    "a set of videos",
    _recognises,
    {"ClipDataset": "framefeed.formats.clips.dataset"},
    suffixes=SUFFIXES,
    takes_lists=True,
    sorts_as_text=True,
    inspector="framefeed.formats.clips.checks:open_inspector",
)
