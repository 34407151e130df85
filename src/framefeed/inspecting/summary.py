"""What a source holds, and what a random sample of it costs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from framefeed.engine.engine import Engine
from framefeed.engine.index import Stream
from framefeed.engine.raw_codec import codec_name
from framefeed.errors import FramefeedError
from framefeed.inspecting.probe import decodable, decoded_sizes
from framefeed.inspecting.progress import Progress
from framefeed.inspecting.subject import Subject
from framefeed.lerobot.table import Table
from framefeed.video.stream import FileStream

FILES_TO_OPEN = 16
_FRAMES_TO_LOCATE = 128


def summarise(
    subject: Subject, all_files: bool, progress: Progress
) -> tuple[dict[str, Any], dict[str, FramefeedError]]:
    """The facts, and why each camera that they lack cannot be read."""
    report: dict[str, Any] = {"source": subject.name, "kind": subject.kind}
    table = None
    if subject.kind == "dataset":
        meta, table = subject.meta, Table(subject.meta, subject.selection)
        report |= {"format": meta.info["codebase_version"], "fps": meta.fps, "episodes": meta.total_episodes}
        report |= {"samples": int(subject.selection.edges[-1]), "tasks": meta.total_tasks}
    cameras, errors = {}, {}
    with progress("Indexing", len(subject.cameras)) as advance:
        for key in subject.cameras:
            try:
                cameras[key] = (
                    _of_dataset(subject, table, key, all_files) if table else _of_video(subject, key)
                )
            except FramefeedError as error:
                errors[key] = error
            advance(1)
    report["cameras"] = cameras
    report["pictures_per_sample"] = round(sum(each["pictures_per_frame"] for each in cameras.values()), 2)
    return report, errors


def _of_video(subject: Subject, key: str) -> dict[str, Any]:
    stream = subject.stream(key)
    span_s = int(np.ptp(stream.times_ns)) / 1e9
    fps = round((len(stream) - 1) / span_s, 3) if span_s else None
    return {"frames": len(stream), "fps": fps, "files": 1} | _of_streams(subject.engine, iter([stream]))


def _of_dataset(subject: Subject, table: Table, key: str, all_files: bool) -> dict[str, Any]:
    camera = subject.camera(key, table)
    _, slots = np.unique(camera.file_of_slot, return_index=True)
    facts = {"frames": int(subject.selection.edges[-1]), "fps": subject.meta.fps, "files": len(slots)}
    if not all_files:
        slots = slots[np.unique(np.linspace(0, len(slots) - 1, FILES_TO_OPEN).round().astype(np.int64))]
    return facts | _of_streams(subject.engine, map(camera.stream, slots.tolist()))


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
