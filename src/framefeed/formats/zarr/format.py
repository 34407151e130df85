"""How a Zarr store is recognised: by a group's metadata file in a folder, or as a zip file."""

from framefeed.formats.format import Format, Place
from framefeed.formats.zarr import BESIDE_VIDEOS


def _recognises(place: Place) -> bool:
    if place.file:
        return place.file.name.lower().endswith(".zip")
    return any(place.holds(root + name) for root in ("", BESIDE_VIDEOS) for name in (".zgroup", "zarr.json"))


FORMAT = Format(
    "zarr",
    "a Zarr store",
    _recognises,
    {"ZarrDataset": "framefeed.formats.zarr.dataset"},
    suffixes=(".zip",),
    dataset_inspector="framefeed.formats.zarr.checks:ZarrInspector",
)
