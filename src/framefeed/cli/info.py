"""`framefeed info`: what a source holds, and what a random sample of it costs."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from framefeed.cli import options
from framefeed.cli.probe import decodable, decoded_sizes
from framefeed.cli.subject import Subject
from framefeed.cli.terminal import complain, in_flags, print_json, print_table, progress, say
from framefeed.engine.engine import Engine
from framefeed.engine.index import Stream
from framefeed.engine.raw_codec import COMPRESSED_DEPTH, RAW, STILL
from framefeed.errors import FramefeedError, counted
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.video.stream import FileStream

_FILES_TO_OPEN = 16
_FRAMES_TO_LOCATE = 128
_CODEC_NAMES = {STILL: "image", RAW: "raw", COMPRESSED_DEPTH: "compressedDepth"}


def info(
    source: options.SourceArgument,
    all_files: Annotated[
        bool, typer.Option("--all-files", help=f"Open every file of a camera, not {_FILES_TO_OPEN} of them.")
    ] = False,
    camera: options.Cameras = None,
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    as_json: options.AsJson = False,
) -> None:
    """List the cameras, and the cost of a random sample. Gives codecs, sizes, GOPs and frame counts."""
    subject = Subject(source, camera, storage_option, revision, tolerance_s=np.inf)
    report: dict[str, Any] = {"source": subject.name, "kind": subject.kind}
    dataset, errors = subject.readable_dataset() if subject.kind == "dataset" else (None, {})
    if dataset is not None:
        meta = dataset.meta
        report |= {"format": meta.info["codebase_version"], "fps": meta.fps, "episodes": meta.total_episodes}
        report |= {"samples": len(dataset), "tasks": meta.total_tasks}
    cameras = {}
    with progress("Indexing", len(subject.cameras)) as advance:
        for key in subject.cameras:
            try:
                if dataset is None:
                    cameras[key] = _of_video(subject, key)
                elif key not in errors:
                    cameras[key] = _of_dataset(dataset, key, all_files)
            except FramefeedError as error:
                errors[key] = error
            advance(1)
    report["cameras"] = cameras
    report["pictures_per_sample"] = round(sum(each["pictures_per_frame"] for each in cameras.values()), 2)
    report["errors"] = {key: in_flags(error) for key, error in errors.items()}
    if as_json:
        print_json(report)
    elif cameras or not errors or dataset is not None:
        _print(report)
    for message in report["errors"].values():
        complain("error", message)
    if errors:
        raise typer.Exit(2)


def _of_video(subject: Subject, key: str) -> dict[str, Any]:
    video = subject.video(key)
    span_s = int(np.ptp(video.timestamps_ns)) / 1e9
    fps = round((len(video) - 1) / span_s, 3) if span_s else None
    facts = _of_streams(video._engine, iter([video._stream]))
    return {"frames": len(video), "fps": fps, "files": 1} | facts


def _of_dataset(dataset: LeRobotDataset, key: str, all_files: bool) -> dict[str, Any]:
    camera: Any = dataset._lerobot_source.cameras[key]
    is_video = key in dataset.meta.video_keys
    _, slots = np.unique(
        camera._file_of_slot if is_video else dataset._lerobot_source.table.file_of_slot, return_index=True
    )
    facts = {"frames": len(dataset), "fps": dataset.fps, "files": len(slots)}
    if not all_files:
        slots = slots[np.unique(np.linspace(0, len(slots) - 1, _FILES_TO_OPEN).round().astype(np.int64))]
    streams = (
        camera.stream(slot)
        if is_video
        else next(camera.shares(dataset._lerobot_source.edges[[slot]], np.array([slot]))).stream
        for slot in slots.tolist()
    )
    return facts | _of_streams(dataset._engine, streams)


def _of_streams(engine: Engine, streams: Iterator[Stream]) -> dict[str, Any]:
    codecs, sizes, gop_lengths, costs = set(), set(), [], []
    for stream in streams:
        if isinstance(stream, FileStream):
            frame_ids = np.arange(len(stream))
            gop_lengths.append(np.diff(stream.index.gop_edges))
        else:
            # Only their payloads say which of a recording's frames are keyframes.
            picked = np.random.default_rng(0).choice(len(stream), min(len(stream), _FRAMES_TO_LOCATE), False)
            frame_ids = np.sort(picked)
            if (usable := decodable(stream, frame_ids)).any():  # Or else `locate` says why not.
                frame_ids = frame_ids[usable]
            gop_lengths.append(
                np.array([gop.frame_count for gop in set(map(stream.gop, frame_ids.tolist()))])
            )
        packets, starts = stream.locate(frame_ids)
        costs.append((len(stream), np.mean(np.subtract(packets, starts)) + 1))
        codecs.add(stream.fetch([(int(starts[0]), int(starts[0]) + 1)])[0]().config.codec)
        sizes |= decoded_sizes(engine, stream, frame_ids[:1])
    lengths = np.concatenate(gop_lengths)
    frames, means = zip(*costs)
    return {
        "files_opened": len(costs),
        "codecs": sorted(_CODEC_NAMES.get(codec, codec) for codec in codecs),
        "sizes": [{"height": height, "width": width} for height, width in sorted(sizes)],
        "gop": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "pictures_per_frame": round(float(np.average(means, weights=frames)), 2),
    }


def _print(report: dict[str, Any]) -> None:
    cameras = report["cameras"]
    if report["kind"] == "dataset":
        counts = ", ".join(counted(report[f"{noun}s"], noun) for noun in ("episode", "sample", "task"))
        say(f"{report['source']}: LeRobot {report['format']}, {counts}")
    else:
        say(f"{report['source']}: {report['kind']}, {counted(len(cameras), 'camera')}")
    if not cameras:
        return
    say()
    print_table(
        ["camera", "codec", "H x W", "fps", "frames", "files", "GOP", "cost"],
        (
            [
                key,
                ", ".join(each["codecs"]),
                ", ".join("{height}x{width}".format(**size) for size in each["sizes"]),
                f"{each['fps']:g}" if each["fps"] else "-",
                f"{each['frames']:,}",
                f"{each['files']:,}",
                ("{median}" if len(set(each["gop"].values())) == 1 else "{median} ({min}-{max})").format(
                    **each["gop"]
                ),
                f"{each['pictures_per_frame']:g}",
            ]
            for key, each in cameras.items()
        ),
    )
    say()
    cost = report["pictures_per_sample"]
    pictures = f"{cost:g} decoded picture{'s' * (cost != 1)}"
    say(f"A random sample of one frame a camera costs up to {pictures} on average.")
    if any(each["files_opened"] < each["files"] for each in cameras.values()):
        say(f"These come from {_FILES_TO_OPEN} files of each camera. Pass --all-files to open the rest.")
