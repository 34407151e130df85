"""How a LeRobot dataset is recognised, whether its rows are in Parquet files or in Lance tables."""

import warnings

from framefeed.errors import MissingFileError
from framefeed.formats.format import Format, Place

# No other format takes these, and with them the location may be only a name.
_OWN_OPTIONS = ("root", "subfolder", "repo_type", "force_cache_sync", "token")


def _recognises(place: Place) -> bool:
    if any(place.options.get(name) for name in _OWN_OPTIONS):
        return True
    if not isinstance(place.location, str) or place.is_file:
        return False
    # These need PyArrow.
    from framefeed.formats.lance.storage import has_meta_table
    from framefeed.formats.lerobot.locate import Address
    from framefeed.formats.lerobot_base.storage import no_info

    with warnings.catch_warnings(action="ignore"):  # The dataset gives them when it opens.
        folder = Address(place.location, revision=place.options.get("revision")).folder(place.access)
    try:
        folder.open("meta/info.json")
    except MissingFileError:
        if not has_meta_table(folder):
            raise no_info(folder) from None
    return True


FORMAT = Format(
    "lerobot",
    "a LeRobot dataset",
    _recognises,
    {
        "LeRobotDataset": "framefeed.formats.lerobot.dataset",
        "LeRobotDatasetMetadata": "framefeed.formats.lerobot.metadata",
    },
    takes_hub_ids=True,
    revision_option="revision",
    inspector="framefeed.formats.lerobot.checks:LeRobotFolderInspector",
    dataset_inspector="framefeed.formats.lerobot.checks:LeRobotInspector",
)
