"""`framefeed cache`: listing and clearing what framefeed has stored."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from framefeed.cache.budget import SUFFIX
from framefeed.errors import MissingFileError, StorageError
from framefeed.storage.stored import cache_home

# The home can be pointed at any folder, so only these parts of it count as ours.
_SUBFOLDERS = {"bytes": "remote bytes", "indexes": "video indexes", "hub": "Hub links and notes"}


def list_stored(folder: Path | None, clear: bool) -> dict[str, Any]:
    """Count the files in a `cache_dir`, or else in framefeed's own folder. With `clear`, delete them."""
    place = cache_home() if folder is None else Path(os.path.expanduser(folder))
    if folder is not None and not os.path.isdir(place):
        raise MissingFileError(f"{place}: no such folder. Give the one that you passed as cache_dir.")
    try:
        stored = {"frames": [path for path in place.glob(f"*{SUFFIX}") if not path.is_dir()]}
        if folder is None:
            stored |= {kind: _files_under(place / name) for name, kind in _SUBFOLDERS.items()}
        entries = [_entry(kind, paths, clear) for kind, paths in stored.items() if paths]
    except OSError as error:
        raise StorageError(f"{error.filename}: {error.strerror}. Check its permissions.") from None
    size = sum(entry["bytes"] for entry in entries)
    return {"folder": str(place), "cleared": clear, "bytes": size, "entries": entries}


def _files_under(folder: Path) -> list[Path]:
    """Links are not followed."""
    walk = () if folder.is_symlink() else os.walk(folder)
    return [Path(parent, name) for parent, _, names in walk for name in names]


def _entry(kind: str, paths: list[Path], clear: bool) -> dict[str, Any]:
    size = 0
    for path in paths:
        with suppress(FileNotFoundError):  # A running job may replace its files.
            status = path.lstat()
            size += min(status.st_size, status.st_blocks * 512)  # Remote bytes lie in sparse files.
            if clear:
                path.unlink()
    return {"kind": kind, "files": len(paths), "bytes": size}
