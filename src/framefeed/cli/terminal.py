"""What the commands print. Results go to stdout, and progress and complaints to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from framefeed.errors import printable

JSON_VERSION = 1
# The library advises in Python's terms. Each phrase is replaced in turn.
_FLAG_WORDING = {
    "pass cameras=": "name the others with --camera",
    " To go without the episode, pass episodes=.": "",
    "tolerance_s=": "--tolerance-s ",
    "raise tolerance_s": "raise --tolerance-s",
    " as root=": "",
    "pass token=, set": "set",
    "than revision=": "than --revision ",
    "ass image_size=": "ass --image-size to bench or train",
    "ass cache_dir=": "ass --cache-dir",
    "storage_options={'skip_signature': True}": "--storage-option skip_signature=true",
    "storage_options={'headers': {...}}": "--storage-option 'headers={...}'",
}


def say(line: str = "") -> None:
    print(printable(line))


def in_flags(message: object) -> str:
    """A message of the library's, with its advice in the command line's terms."""
    text = str(message)
    for phrase, replacement in _FLAG_WORDING.items():
        text = text.replace(phrase, replacement)
    return text


def complain(kind: str, message: object) -> None:
    print(printable(f"{kind}: {in_flags(message)}"), file=sys.stderr)


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION} | report, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for position, heading in enumerate(headings):
        table.add_column(heading, justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and the call that advances it."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda steps: bar.advance(task, steps)


def spans(numbers: Iterable[int]) -> str:
    """Such as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
