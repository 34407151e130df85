"""How an RLDS dataset is recognised: by the two files in which its folder describes itself."""

from framefeed.formats.format import Format, Place


def _recognises(place: Place) -> bool:
    return place.holds("features.json") and place.holds("dataset_info.json")


FORMAT = Format(
    "rlds",
    "an RLDS dataset",
    _recognises,
    {"RLDSDataset": "framefeed.formats.rlds.dataset"},
    dataset_inspector="framefeed.formats.rlds.checks:RLDSInspector",
)
