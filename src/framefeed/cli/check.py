"""`framefeed check`: what would stop a run hours in."""

import shlex
import textwrap
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from framefeed.cli import options
from framefeed.cli.terminal import in_flags, print_json, remedy_in_flags, say
from framefeed.errors import counted, printable
from framefeed.inspection.report import Report, number_ranges
from framefeed.progress import progress
from framefeed.tools import check as checking

_LINE_WIDTH = 100
# The kinds that have several episodes, and what they call one.
_UNITS = {"dataset": "episode", "videos": "video"}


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
        print_json(_content(report))
    elif report.sources:
        _print_mixture(report)
    else:
        _print(report, checking.find_workaround(report, check_with) if report.kind == "dataset" else None)
    if report.faults:
        raise typer.Exit(1)


def _content(report: Report) -> dict[str, Any]:
    content: dict[str, Any] = {"source": report.source, "kind": report.kind, "decoded": report.decoded}
    content["faults"] = _entries(report)
    if report.kind in _UNITS:
        content |= {"safe_episodes": report.safe_episodes, "unsafe_episodes": report.unsafe_episodes}
    return content | ({"sources": list(map(_content, report.sources))} if report.sources else {})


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
        entry |= {"dataset_index": fault.dataset_index} if report.sources else {}
        key = fault.dataset_index, fault.camera, entry["message"], fault.stops_training
        episodes = entries.setdefault(key, entry)["episodes"]
        if fault.episode is not None:
            episodes.append(fault.episode)
        elif fault.stops_training and report.kind in _UNITS:
            episodes += report.unsafe_episodes
    return list(entries.values())


def _print_mixture(report: Report) -> None:
    for number, source in enumerate(report.sources):
        say(f"Source {number}")
        _print_faults(source)
        _print_safe(source)
        if source.safe_episodes and source.unsafe_episodes and source.kind == "dataset":
            say(f"To keep to them, if the source takes this option: episodes = {source.safe_episodes}")
        say()
    own = [fault for fault in report.faults if fault.dataset_index is None]
    _print_faults(replace(report, faults=own), len(_entries(report)))
    is_safe = not any(fault.stops_training for fault in report.faults)
    say("Safe to train on: the whole mixture." if is_safe else "Not safe to train on as it stands.")


def _print_faults(report: Report, count: int | None = None) -> None:
    """`count` is of all, where some have been printed before."""
    unit = _UNITS.get(report.kind, "episode")
    for entry in (entries := _entries(report)):
        episodes, camera = entry["episodes"], entry["camera"]
        place = [f"{unit}{'s' * (len(episodes) > 1)} {number_ranges(episodes)}"] if episodes else []
        place += [f"camera {camera}"] if camera and report.kind != "videos" else []
        harm = "" if entry["stops_training"] else " (does not stop a run)"
        _say_wrapped((", ".join(place) or report.kind) + harm)
        is_named = report.kind != "videos" or len(episodes) != 1 or entry["file"] in entry["message"]
        message = entry["message"] if is_named else f"{entry['file']}: {entry['message']}"
        _say_wrapped(message.replace(f"{report.source}/", ""), "    ")
    if entries:
        say()
    count = len(entries) if count is None else count
    depth = "decoding every frame" if report.decoded else "from the indexes; --decode checks the pictures too"
    _say_wrapped(f"{report.source}: {counted(count, 'fault') if count else 'no faults'} ({depth}).")


def _print_safe(report: Report) -> None:
    safe, unsafe, unit = report.safe_episodes, report.unsafe_episodes, _UNITS.get(report.kind, "episode")
    if not safe:
        say(f"Safe to train on: no {unit}.")
    elif not unsafe:
        _say_wrapped(f"Safe to train on: every {unit}, {number_ranges(safe)}.")
    else:
        _say_wrapped(
            f"Safe to train on: {len(safe):,} of {len(safe + unsafe):,} {unit}s, {number_ranges(safe)}."
        )


def _print(report: Report, workaround: checking.Workaround | None) -> None:
    _print_faults(report)
    if report.kind in _UNITS:
        _print_safe(report)
    if report.kind == "dataset" and report.safe_episodes and (unsafe := report.unsafe_episodes):
        say(f"For framefeed train: --dataset.exclude_episodes='[{','.join(map(str, unsafe))}]'")
    if workaround:
        flags = [f"--camera={shlex.quote(camera)}" for camera in workaround.cameras or []]
        flags += [f"--tolerance-s={workaround.tolerance_s:g}"] if workaround.tolerance_s else []
        flags += [f"--frames-by={workaround.frames_by}"] if workaround.frames_by else []
        gained = f"{counted(len(workaround.episodes), 'episode')}, {number_ranges(workaround.episodes)}"
        _say_wrapped(f"With {' '.join(flags)}: {gained}.")


def _say_wrapped(text: str, indent: str = "") -> None:
    width = _LINE_WIDTH - len(indent)
    for line in textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False):
        say(indent + line)
