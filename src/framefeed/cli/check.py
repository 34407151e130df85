"""`framefeed check`: what would stop a run hours in."""

import re
import shlex
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import typer

from framefeed.arguments import IntArray
from framefeed.cli import options
from framefeed.cli.dataset_faults import check_dataset
from framefeed.cli.faults import Fault, Faults, cut_frames, early_end
from framefeed.cli.probe import decoded_sizes
from framefeed.cli.recording_faults import check_other_topics, check_summary
from framefeed.cli.subject import Subject
from framefeed.cli.terminal import complain, print_json, progress, say, spans
from framefeed.engine.pixels import Size
from framefeed.errors import BadValueError, FramefeedError, counted, printable
from framefeed.recording.stream import TopicStream
from framefeed.video.video import Video

_FRAMES_AT_ONCE = 512
_LINE_WIDTH = 100


def check(
    source: options.SourceArgument,
    decode: Annotated[bool, typer.Option("--decode", help="Also decode every frame.")] = False,
    camera: options.Cameras = None,
    tolerance_s: options.Tolerance = 1e-4,
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    as_json: options.AsJson = False,
) -> None:
    """Find what would stop a run, and the episodes that are safe. Exits with 1 if there is a fault."""
    faults = Faults()
    with _held_warnings() as caught:
        subject = Subject(source, camera, storage_option, revision, tolerance_s=tolerance_s)
        if subject.kind == "dataset":
            check_dataset(subject, faults, decode)
        else:
            if subject.recording:
                if not any(warning.category is UserWarning for warning in caught):
                    check_summary(subject.recording, faults)  # Or else the reader has said what became of it.
                check_other_topics(subject.recording, faults)
            try:
                subject.require_cameras()
            except BadValueError as error:
                faults.add(error)
            for key in subject.cameras:
                try:
                    _check_video(subject.video(key), key, faults, decode)
                except FramefeedError as error:
                    faults.add(error, key)
    for warning in caught:
        # What the reader says of the first episode that it meets has been listed for each.
        if warning.category is UserWarning and not re.match(r"episode \d+[,:] ", str(warning.message)):
            faults.add(warning.message, stops_training=False)
    found = faults.listed()
    unsafe = {episode for fault in found if fault.stops_training for episode in fault.episodes}
    report: dict[str, Any] = {"source": subject.name, "kind": subject.kind, "decoded": decode}
    report["faults"] = [asdict(fault) for fault in found]
    if subject.kind == "dataset":
        numbers = subject.tables._selection.numbers.tolist()
        report["safe_episodes"] = [number for number in numbers if number not in unsafe]
        report["unsafe_episodes"] = [number for number in numbers if number in unsafe]
    if as_json:
        print_json(report)
    else:
        _print(report, found, subject.cameras)
    if found:
        raise typer.Exit(1)


@contextmanager
def _held_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """They become faults. If an error ends the check first, they are printed, since they may explain it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield caught
        except FramefeedError:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                complain("warning", message)
            raise


def _check_video(video: Video, camera: str, faults: Faults, decode: bool) -> None:
    stream, frame_ids = video._stream, np.arange(len(video))
    if (backwards := np.diff(video.timestamps_ns) < 0).any():
        faults.add(
            f"Time runs backwards {counted(int(backwards.sum()), 'time')}, first at frame "
            f"{backwards.argmax() + 1}. Read it by frame number, not by time.",
            camera,
            stops_training=False,
        )
    if message := early_end(stream):
        faults.add(message, camera)
    if len(cut := cut_frames(stream, frame_ids)):
        faults.add(
            f"{stream.name} is cut off, and lacks frames {spans(cut.tolist())}. Copy it again.", camera
        )
    lost = _lost_frames(stream, camera, faults) if isinstance(stream, TopicStream) else cut
    if not decode:
        return
    frame_ids, sizes = np.setdiff1d(frame_ids, lost), set[Size]()
    with progress(camera, len(frame_ids)) as advance:
        for first in range(0, len(frame_ids), _FRAMES_AT_ONCE):
            part = frame_ids[first : first + _FRAMES_AT_ONCE]
            for damaged, error in _damage(video, part, sizes):
                faults.add(f"In frames {spans(damaged.tolist())}: {error}", camera)
            advance(len(part))
    if len(sizes) > 1:
        listed = " and ".join(f"{height}x{width}" for height, width in sorted(sizes))
        faults.add(f"Its pictures are {listed}, so they cannot share a batch. Pass image_size=.", camera)


def _lost_frames(stream: TopicStream, camera: str, faults: Faults) -> IntArray:
    """A recording has no index of keyframes, so this reads the headers in its messages."""
    starts: list[int] = []
    with progress(camera, len(stream)) as advance:
        for first in range(0, len(stream), _FRAMES_AT_ONCE):
            starts += stream.starts(np.arange(first, min(first + _FRAMES_AT_ONCE, len(stream))))
            advance(len(starts) - first)
    lost = np.flatnonzero(np.array(starts) < 0)
    by_cause: dict[str, list[int]] = defaultdict(list)
    for run in np.split(lost, np.flatnonzero(np.diff(lost) > 1) + 1) if len(lost) else []:
        by_cause[stream.cause(int(run[0]), starts[run[0]])] += run.tolist()
    for cause, frames in by_cause.items():
        faults.add(f"Frames {spans(frames)} cannot be decoded: {cause}. Leave them out.", camera)
    return lost


def _damage(video: Video, frame_ids: IntArray, sizes: set[Size]) -> Iterator[tuple[IntArray, BadValueError]]:
    """Decode these frames, and give each GOP of them that fails."""
    try:
        sizes |= decoded_sizes(video._engine, video._stream, frame_ids)
    except BadValueError:
        _, starts = video._stream.locate(frame_ids)
        for gop in np.split(frame_ids, np.flatnonzero(np.diff(starts)) + 1):
            try:
                sizes |= decoded_sizes(video._engine, video._stream, gop)
            except BadValueError as error:
                yield gop, error


def _print(report: dict[str, Any], found: list[Fault], cameras: list[str]) -> None:
    for fault in found:
        place = (
            [f"episode{'s' * (len(fault.episodes) > 1)} {spans(fault.episodes)}"] if fault.episodes else []
        )
        place += [f"camera {fault.camera}"] if fault.camera else []
        harm = "" if fault.stops_training else " (does not stop a run)"
        _say_wrapped((", ".join(place) or report["kind"]) + harm)
        _say_wrapped(fault.message.replace(f"{report['source']}/", ""), "    ")
    if found:
        say()
    depth = (
        "decoding every frame" if report["decoded"] else "from the indexes; --decode checks the pictures too"
    )
    _say_wrapped(f"{report['source']}: {counted(len(found), 'fault') if found else 'no faults'} ({depth}).")
    if report["kind"] != "dataset":
        return
    safe, unsafe = report["safe_episodes"], report["unsafe_episodes"]
    if not unsafe:
        _say_wrapped(f"Safe to train on: every episode, {spans(safe)}.")
    elif not safe:
        say("Safe to train on: no episode.")
    else:
        _say_wrapped(f"Safe to train on: {len(safe):,} of {len(safe + unsafe):,} episodes, {spans(safe)}.")
        say(f"For framefeed train: --dataset.exclude_episodes='[{','.join(map(str, unsafe))}]'")
    for line in _way_round([fault for fault in found if fault.stops_training], safe, unsafe, cameras):
        _say_wrapped(line)


def _way_round(faults: list[Fault], safe: list[int], unsafe: list[int], cameras: list[str]) -> Iterator[str]:
    """Flags that make more episodes safe: a wider tolerance, and without the cameras that spoil them all."""
    hard = [fault for fault in faults if fault.tolerance_s is None]
    spoilt = {
        camera: set().union(*(fault.episodes for fault in hard if fault.camera == camera))
        for camera in (None, *cameras)
    }
    kept = [camera for camera in cameras if safe or set(unsafe) - spoilt[None] - spoilt[camera]]
    gained = set(unsafe).difference(spoilt[None], *(spoilt[camera] for camera in kept))
    if not (kept and gained):
        return
    flags = [f"--camera={shlex.quote(camera)}" for camera in kept if kept != cameras]
    tolerance_s = max((fault.tolerance_s or 0 for fault in faults if fault.camera in kept), default=0)
    flags += [f"--tolerance-s={tolerance_s:g}"] if tolerance_s else []
    episodes = gained.union(safe)
    yield f"With {' '.join(flags)}: {counted(len(episodes), 'episode')}, {spans(episodes)}."
    if tolerance_s:
        yield "A row with no frame at its time then gets a neighbouring one."


def _say_wrapped(text: str, indent: str = "") -> None:
    width = _LINE_WIDTH - len(indent)
    for line in textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False):
        say(indent + line)
