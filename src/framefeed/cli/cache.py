"""`framefeed cache`: what framefeed has stored, and clearing it."""

from pathlib import Path
from typing import Annotated

import typer

from framefeed.cli import options
from framefeed.cli.terminal import print_json, print_table, say
from framefeed.errors import counted
from framefeed.tools.cache import list_stored
from framefeed.tools.workloads import byte_size


def cache(
    folder: Annotated[
        Path | None, typer.Argument(help="A cache_dir of decoded frames. Default: framefeed's own folder.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete what is listed.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what framefeed has stored, or clear it. All of it can be made again."""
    report = list_stored(folder, clear)
    if as_json:
        print_json(report)
        return
    if entries := report["entries"]:
        rows = ([entry["kind"], f"{entry['files']:,}", byte_size(entry["bytes"])] for entry in entries)
        print_table(["stored", "files", "size"], rows)
    files = counted(sum(entry["files"] for entry in entries), "file")
    amount = f"{files}, {byte_size(report['bytes'])}" if entries else "nothing"
    say(f"{report['folder']}: {'cleared' if clear else 'holds'} {amount}.")
    if folder is None and not clear:
        say("Decoded frames lie in your cache_dir: see `framefeed cache FOLDER`.")
