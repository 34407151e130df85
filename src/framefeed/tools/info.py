"""`framefeed info`: what a source holds, and what a random sample of it costs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from framefeed.codecs.raw import codec_name
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine
from framefeed.errors import FramefeedError
from framefeed.inspection.inspector import Inspector
from framefeed.inspection.report import Progress
from framefeed.inspection.streams import decoded_sizes
from framefeed.tools.mixtures import MixtureInspector
from framefeed.video.stream import FileStream

FILES_TO_OPEN = 16
_FRAMES_TO_LOCATE = 128


def summarise(
    inspector: Inspector, all_files: bool, progress: Progress
) -> tuple[dict[str, Any], dict[str, FramefeedError]]:
    """Give the report, and the error of each camera or source that it lacks."""
    report: dict[str, Any] = {
        "source": inspector.name,
        "kind": inspector.kind,
        "headline": inspector.headline(),
        **inspector.facts(),
        **({"assumed": inspector.assumed} if inspector.assumed else {}),
    }
    if isinstance(inspector, MixtureInspector):
        return _with_sources(inspector, report, all_files, progress)
    cameras: dict[str, dict[str, Any]] = {}
    errors = {}
    with progress("Indexing", len(inspector.cameras)) as advance:
        for key in inspector.cameras:
            try:
                limit = None if all_files else FILES_TO_OPEN
                frames, fps, files, streams = inspector.camera_streams(key, limit)
                found = _of_streams(inspector.engine, streams)
                cameras[key] = {"frames": frames, "fps": fps, "files": files} | found
            except FramefeedError as error:
                errors[key] = error
            advance(1)
    report["cameras"] = cameras
    report["pictures_per_sample"] = round(sum(each["pictures_per_frame"] for each in cameras.values()), 2)
    return report, errors


def _with_sources(
    inspector: MixtureInspector, report: dict[str, Any], all_files: bool, progress: Progress
) -> tuple[dict[str, Any], dict[str, FramefeedError]]:
    sources: list[dict[str, Any]] = []
    errors: dict[str, FramefeedError] = {}
    for number, source in enumerate(inspector.sources):
        try:
            found, failed = summarise(source.inspector(), all_files, progress)
        except FramefeedError as error:
            found = {"source": source.name, "headline": "cannot be opened", "cameras": {}}
            failed = {"": error}
        rename = {old: new for old, new in source.rename.items() if new is not None}
        sources.append({"dataset_index": number, "share": None, "rename": rename} | found)
        errors |= {
            f"{number}: {key}".strip(": "): each.within(f"Source {number}") for key, each in failed.items()
        }
    try:
        for entry, share in zip(sources, inspector.opened().weights):
            entry["share"] = share
    except FramefeedError as error:
        errors = errors or {"mixture": error}
    cost = None if errors else round(sum(each["share"] * each["pictures_per_sample"] for each in sources), 2)
    return report | {"cameras": {}, "sources": sources, "pictures_per_sample": cost}, errors


def _of_streams(engine: Engine, streams: Iterable[Stream]) -> dict[str, Any]:
    codecs, sizes, gop_lengths, costs = set(), set(), [], []
    for stream in streams:
        if isinstance(stream, FileStream):
            frame_ids = np.arange(len(stream))
            gop_lengths.append(np.diff(stream.index.gop_edges))
        else:
            # Only their payloads say which of a recording's frames are keyframes.
            picked = np.random.default_rng(0).choice(len(stream), min(len(stream), _FRAMES_TO_LOCATE), False)
            frame_ids = np.sort(picked)
            if (usable := stream.decodable(frame_ids)).any():  # Or else `locate` says why not.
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
