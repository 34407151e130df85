"""The guard that keeps framefeed from writing into a user's data."""

import os
from pathlib import Path


def lies_in(path: str | os.PathLike[str], source: str) -> bool:
    """Whether `path` leads through `source`, to where its links lead, or into any LeRobot dataset."""
    places = [source]
    for part in ("meta", "data", "videos", "images"):
        for parent, folders, _ in os.walk(os.path.join(source, part)):
            places += [parent, *(os.path.join(parent, folder) for folder in folders)]
    guarded = set(map(os.path.realpath, places))
    written = Path(os.path.abspath(path))
    stops = [Path(os.path.realpath(each)) for each in (path, written, *written.parents)]
    return any(
        str(place) in guarded or os.path.isfile(place / "meta/info.json")
        for place in {place for stop in stops for place in (stop, *stop.parents)}
    )
