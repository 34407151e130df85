"""`framefeed cache`: what framefeed has stored, and clearing it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from framefeed.cache.budget import SUFFIX
from framefeed.cli import options
from framefeed.cli.terminal import print_json, print_table, say
from framefeed.errors import MissingFileError, StorageError, counted
from framefeed.storage.stored import cache_home
from framefeed.tools.workloads import byte_size

# The home can be pointed at any folder, so only these parts of it count as ours.
_SUBFOLDERS = {"bytes": "remote bytes", "indexes": "video indexes", "hub": "Hub links and notes"}


def cache(
    folder: Annotated[
        Path | None, typer.Argument(help="A cache_dir of decoded frames. Default: framefeed's own folder.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete what is listed.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what framefeed has stored, or clear it. All of it can be made again."""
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
    files, size = (sum(entry[key] for entry in entries) for key in ("files", "bytes"))
    if as_json:
        print_json({"folder": str(place), "cleared": clear, "bytes": size, "entries": entries})
        return
    if entries:
        rows = ([entry["kind"], f"{entry['files']:,}", byte_size(entry["bytes"])] for entry in entries)
        print_table(["stored", "files", "size"], rows)
    amount = f"{counted(files, 'file')}, {byte_size(size)}" if entries else "nothing"
    say(f"{place}: {'cleared' if clear else 'holds'} {amount}.")
    if folder is None and not clear:
        say("Decoded frames lie in your cache_dir: see `framefeed cache FOLDER`.")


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
