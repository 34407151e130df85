"""How a Paimon table is recognised: as its folder, or as pypaimon's own object."""

from framefeed.formats.format import Format, Place


def _recognises(place: Place) -> bool:
    return hasattr(place.location, "raw_table") or place.holds("schema/schema-0")


FORMAT = Format(
    "paimon",
    "a Paimon table",
    _recognises,
    {"PaimonDataset": "framefeed.formats.paimon.dataset"},
    revision_option="tag_name",
)
