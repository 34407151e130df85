"""What a source holds, and what a random sample of it costs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from framefeed.codecs.raw import codec_name
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine
from framefeed.errors import FramefeedError
from framefeed.tools.probe import decodable, decoded_sizes
from framefeed.tools.progress import Progress
from framefeed.tools.subject import Subject
from framefeed.video.stream import FileStream

FILES_TO_OPEN = 16
_FRAMES_TO_LOCATE = 128


def summarise(
    subject: Subject, all_files: bool, progress: Progress
) -> tuple[dict[str, Any], dict[str, FramefeedError]]:
    """The facts, and why each camera or source that they lack cannot be read."""
    report = {"source": subject.name, "kind": subject.kind, "headline": subject.headline(), **subject.facts()}
    if subject.parts:
        return _with_parts(subject, report, all_files, progress)
    cameras: dict[str, dict[str, Any]] = {}
    errors = {}
    with progress("Indexing", len(subject.cameras)) as advance:
        for key in subject.cameras:
            try:
                frames, fps, files, streams = subject.footage(key, None if all_files else FILES_TO_OPEN)
                found = _of_streams(subject.engine, streams)
                cameras[key] = {"frames": frames, "fps": fps, "files": files} | found
            except FramefeedError as error:
                errors[key] = error
            advance(1)
    report["cameras"] = cameras
    report["pictures_per_sample"] = round(sum(each["pictures_per_frame"] for each in cameras.values()), 2)
    return report, errors


def _with_parts(
    subject: Subject, report: dict[str, Any], all_files: bool, progress: Progress
) -> tuple[dict[str, Any], dict[str, FramefeedError]]:
    sources: list[dict[str, Any]] = []
    errors: dict[str, FramefeedError] = {}
    for number, part in enumerate(subject.parts):
        try:
            found, failed = summarise(part.subject, all_files, progress)
        except FramefeedError as error:
            found, failed = {"source": part.name, "headline": "cannot be opened", "cameras": {}}, {"": error}
        sources.append({"dataset_index": number, "share": None, "rename": dict(part.rename)} | found)
        errors |= {
            f"{number}: {key}".strip(": "): each.within(f"Source {number}") for key, each in failed.items()
        }
    try:
        for source, share in zip(sources, subject.shares()):
            source["share"] = share
    except FramefeedError as error:
        errors = errors or {"mixture": error}
    cost = None if errors else round(sum(each["share"] * each["pictures_per_sample"] for each in sources), 2)
    return report | {"cameras": {}, "sources": sources, "pictures_per_sample": cost}, errors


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
        codecs.add(codec_name(stream.fetch([(int(starts[0]), int(starts[0]) + 1)])[0]().config))
        sizes |= decoded_sizes(engine, stream, frame_ids[:1])
    lengths = np.concatenate(gop_lengths)
    frames, means = zip(*costs)
    return {
        "files_opened": len(costs),
        "codecs": sorted(codecs),
        "sizes": [{"height": height, "width": width} for height, width in sorted(sizes)],
        "gop": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "pictures_per_frame": round(float(np.average(means, weights=frames)), 2),
    }
