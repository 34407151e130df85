"""Progress bars, which go to stderr and only to a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from framefeed.errors import printable


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and the call that advances it. Any thread may make that call."""
    if not (sys.stderr and sys.stderr.isatty()):  # Older versions of rich print a line for a disabled bar.
        yield lambda _: None
        return
    from rich.console import Console  # Late, since few programs need it.
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda steps: bar.advance(task, steps)
