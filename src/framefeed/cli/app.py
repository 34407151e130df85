"""The `framefeed` program: its commands, and how it ends."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from framefeed import __version__
from framefeed.cli.bench import bench
from framefeed.cli.cache import cache
from framefeed.cli.check import check
from framefeed.cli.frames import frames
from framefeed.cli.info import info
from framefeed.cli.options import with_recipes_named
from framefeed.cli.show import show
from framefeed.cli.terminal import complain, say
from framefeed.cli.train import train
from framefeed.errors import FramefeedError

ERROR_STATUS = 2

app = typer.Typer(
    help="Inspect, check and train on datasets, mixtures, recordings and videos, local or remote.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (info, check, show, frames, bench, cache):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(train)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"framefeed {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 if `check` found faults, 2 on an error, or 130 after Ctrl-C."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain("warning", message)
        try:
            app(with_recipes_named(sys.argv[1:] if arguments is None else arguments), prog_name="framefeed")
        except SystemExit as stop:
            if isinstance(stop.code, str):
                raise
            return stop.code or 0
        except FramefeedError as error:
            complain("error", error)
            return ERROR_STATUS
    return 0
