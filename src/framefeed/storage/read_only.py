"""The guard that keeps framefeed from writing into a user's data."""

import os
from contextlib import suppress
from pathlib import Path


def lies_in(path: str | os.PathLike[str], source: str) -> bool:
    """Whether `path` leads through `source`, to where its links lead, or into any LeRobot dataset."""
    guarded, written = _real_places(source), Path(os.path.abspath(path))
    # A folder that ".." steps out of again would still be made.
    made = [folder for folder in Path(path).parents if not os.path.exists(folder)]
    stops = [Path(os.path.realpath(each)) for each in (path, *made, written, *written.parents)]
    return any(
        str(place) in guarded or os.path.isfile(place / "meta/info.json")
        for place in {place for stop in stops for place in (stop, *stop.parents)}
    )


def _real_places(source: str) -> set[str]:
    places = {os.path.realpath(source)}
    waiting = [os.path.join(source, part) for part in ("meta", "data", "videos", "images")]
    while waiting:
        if (place := os.path.realpath(waiting.pop())) not in places:
            places.add(place)
            with suppress(OSError), os.scandir(place) as entries:
                waiting += [entry.path for entry in entries if entry.is_symlink() or entry.is_dir()]
    return places
