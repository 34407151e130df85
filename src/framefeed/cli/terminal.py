"""What the commands print. Results go to stdout, and progress and complaints to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from framefeed.errors import Advice, FramefeedError, printable
from framefeed.inspection.report import Fault

JSON_VERSION = 1


def say(line: str = "") -> None:
    print(printable(line))


def in_flags(message: object) -> str:
    """An error, a warning or a fault of the library's, with its remedy in the command line's terms."""
    fault = getattr(message, "fault", message)
    if isinstance(fault, FramefeedError | Fault):
        return f"{fault.cause} {remedy_in_flags(fault.remedy or '')}".rstrip()
    return str(message)


def remedy_in_flags(remedy: str) -> str:
    return remedy.in_flags if isinstance(remedy, Advice) else remedy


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
