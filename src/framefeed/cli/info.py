"""`framefeed info`: what a source holds, and what a random sample of it costs."""

from typing import Annotated, Any

import typer

from framefeed.cli import options
from framefeed.cli.terminal import complain, in_flags, print_json, print_table, say
from framefeed.progress import progress
from framefeed.tools.info import FILES_TO_OPEN, summarise
from framefeed.tools.opening import open_inspector


def info(
    source: options.SourceArgument,
    all_files: Annotated[
        bool, typer.Option("--all-files", help=f"Open every file of a camera, not {FILES_TO_OPEN} of them.")
    ] = False,
    camera: options.Cameras = None,
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    as_json: options.AsJson = False,
) -> None:
    """List the cameras, and the cost of a random sample. Gives codecs, sizes, GOPs and frame counts."""
    inspector = open_inspector(source, options.read_options(camera, storage_option, revision))
    report, errors = summarise(inspector, all_files, progress)
    report["errors"] = {key: in_flags(error) for key, error in errors.items()}
    if as_json:
        print_json(report)
    elif report["cameras"] or not errors or inspector.facts():
        _print(report)
    for message in report["errors"].values():
        complain("error", message)
    if errors:
        raise typer.Exit(2)


def _print(report: dict[str, Any]) -> None:
    say(f"{report['source']}: {report['headline']}")
    _print_cameras(report["cameras"], report.get("assumed"))
    if topics := report.get("other_topics"):
        say()
        print_table(["other topic", "type"], map(list, topics.items()))
    for number, source in enumerate(sources := report.get("sources", [])):
        share = "" if source["share"] is None else f", {source['share']:.1%} of the samples"
        say()
        say(f"Source {number}{share}: {source['source']}: {source['headline']}")
        _print_cameras(source["cameras"], source.get("assumed"), source["rename"])
    cameras = [each for part in (report, *sources) for each in part["cameras"].values()]
    if cameras and (cost := report["pictures_per_sample"]) is not None:
        pictures = f"{cost:g} decoded picture{'s' * (cost != 1)}"
        say()
        say(f"A random sample of one frame a camera costs up to {pictures} on average.")
    if any(each["files_opened"] != each["files"] for each in cameras):
        say(f"These come from {FILES_TO_OPEN} files or episodes a camera. Pass --all-files to open the rest.")


def _figure(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _print_cameras(
    cameras: dict[str, Any], assumed: str | None, rename: dict[str, str] | None = None
) -> None:
    if not cameras:
        return
    say()
    names = {key: f"{key} as {rename[key]}" if rename and key in rename else key for key in cameras}
    rows = ([names[key], *_cells(each)] for key, each in cameras.items())
    print_table(["camera", "codec", "H x W", "fps", "frames", "files", "GOP", "cost"], rows)
    if assumed:
        say(assumed)


def _cells(camera: dict[str, Any]) -> list[str]:
    gop = "{median}" if len(set(camera["gop"].values())) == 1 else "{median} ({min}-{max})"
    return [
        ", ".join(camera["codecs"]),
        ", ".join("{height}x{width}".format(**size) for size in camera["sizes"]),
        f"{camera['fps']:g}" if camera["fps"] else "-",
        _figure(camera["frames"]),
        _figure(camera["files"]),
        gop.format(**camera["gop"]),
        f"{camera['pictures_per_frame']:g}",
    ]
