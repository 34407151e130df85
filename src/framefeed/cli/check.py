"""`framefeed check`: what would stop a run hours in."""

import shlex
import textwrap
from functools import partial
from typing import Annotated, Any

import typer

from framefeed.checking import check as checking
from framefeed.checking.report import Report, WayRound, way_round
from framefeed.cli import options
from framefeed.cli.terminal import in_flags, print_json, progress, remedy_in_flags, say
from framefeed.errors import counted, printable
from framefeed.inspecting.words import spans

_LINE_WIDTH = 100


def check(
    source: options.SourceArgument,
    decode: Annotated[bool, typer.Option("--decode", help="Also decode every frame.")] = False,
    camera: options.Cameras = None,
    tolerance_s: options.Tolerance = 1e-4,
    frames_by: options.FramesBy = "time",
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    as_json: options.AsJson = False,
) -> None:
    """Find what would stop a run, and the episodes that are safe. Exits with 1 if there is a fault."""
    check_with = partial(
        checking.check,
        source,
        decode,
        cameras=camera or None,
        tolerance_s=tolerance_s,
        frames_by=frames_by,
        revision=revision,
        storage_options=options.parse_storage_options(storage_option),
        progress=progress,
    )
    report = check_with()
    if as_json:
        content = {
            "source": report.source,
            "kind": report.kind,
            "decoded": decode,
            "faults": _entries(report),
        }
        if report.kind == "dataset":
            content |= {"safe_episodes": report.safe_episodes, "unsafe_episodes": report.unsafe_episodes}
        print_json(content)
    else:
        _print(report, way_round(report, check_with) if report.kind == "dataset" else None)
    if report.faults:
        raise typer.Exit(1)


def _entries(report: Report) -> list[dict[str, Any]]:
    """One for each thing to say, with all the episodes that it holds for."""
    entries: dict[object, dict[str, Any]] = {}
    for fault in report.faults:
        entry: dict[str, Any] = {
            "kind": fault.kind,
            "episodes": [],
            "camera": fault.camera,
            "file": fault.file,
            "message": in_flags(fault),
            "remedy": remedy_in_flags(fault.remedy),
            "stops_training": fault.stops_training,
            "tolerance_s": fault.tolerance_s,
            "frames_by": fault.frames_by,
        }
        key = fault.camera, entry["message"], fault.stops_training
        episodes = entries.setdefault(key, entry)["episodes"]
        if fault.episode is not None:
            episodes.append(fault.episode)
        elif fault.stops_training and report.kind == "dataset":
            episodes += report.unsafe_episodes
    return list(entries.values())


def _print(report: Report, way: WayRound | None) -> None:
    for entry in (entries := _entries(report)):
        episodes, camera = entry["episodes"], entry["camera"]
        place = [f"episode{'s' * (len(episodes) > 1)} {spans(episodes)}"] if episodes else []
        place += [f"camera {camera}"] if camera else []
        harm = "" if entry["stops_training"] else " (does not stop a run)"
        _say_wrapped((", ".join(place) or report.kind) + harm)
        _say_wrapped(entry["message"].replace(f"{report.source}/", ""), "    ")
    if entries:
        say()
    depth = "decoding every frame" if report.decoded else "from the indexes; --decode checks the pictures too"
    _say_wrapped(f"{report.source}: {counted(len(entries), 'fault') if entries else 'no faults'} ({depth}).")
    if report.kind != "dataset":
        return
    safe, unsafe = report.safe_episodes, report.unsafe_episodes
    if not safe:
        say("Safe to train on: no episode.")
    elif not unsafe:
        _say_wrapped(f"Safe to train on: every episode, {spans(safe)}.")
    else:
        _say_wrapped(f"Safe to train on: {len(safe):,} of {len(safe + unsafe):,} episodes, {spans(safe)}.")
        say(f"For framefeed train: --dataset.exclude_episodes='[{','.join(map(str, unsafe))}]'")
    if way:
        flags = [f"--camera={shlex.quote(camera)}" for camera in way.cameras or []]
        flags += [f"--tolerance-s={way.tolerance_s:g}"] if way.tolerance_s else []
        flags += [f"--frames-by={way.frames_by}"] if way.frames_by else []
        _say_wrapped(
            f"With {' '.join(flags)}: {counted(len(way.episodes), 'episode')}, {spans(way.episodes)}."
        )


def _say_wrapped(text: str, indent: str = "") -> None:
    width = _LINE_WIDTH - len(indent)
    for line in textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False):
        say(indent + line)
