"""`open_dataset`: any data as a dataset, with one call."""

from typing import Any

from framefeed.dataset.dataset import Dataset
from framefeed.formats.registry import name_of, recognise
from framefeed.mixture.file import is_mixture_file
from framefeed.mixture.mixture import Mixture


def open_dataset(location: Any, **options: Any) -> Dataset:
    """Open data of any format that framefeed reads, on this machine or in remote storage.

    Args:
        location: A path, a URL or a Hub id. It may name a LeRobot dataset (with its rows in Parquet or in
            Lance), a Paimon table, a recording, a video, a folder of videos, or a mixture's TOML file. It
            may also be a list of recordings or of videos, a `ByteSpan`, or pypaimon's table.
        **options: The keyword arguments of the format's class, such as `image_size`, `delta_steps` and
            `storage_options`. A recording needs `fps`. For a TOML file, they are `Mixture.from_file`'s.

    Returns:
        A dataset of the format's own class, such as `LeRobotDataset`, or a `Mixture`.

    Raises:
        BadValueError: The format does not take one of the options, or it needs one that is not given.
        StorageError: Nothing is there, it cannot be read, or it is in no format that framefeed reads.
    """
    if is_mixture_file(location):
        return Mixture.from_file(location, **options)
    found, location, _ = recognise(location, options)
    found.check_options(options, f"{name_of(location)} is {found.noun}, which")
    return found.dataset_class(location, **options)
