"""A recording's alignment, kept between runs with all that finding it taught its streams and paths.

Its key holds all that it follows from, so a kept one is the same as a fresh one, down to the warnings.
"""

import json
from collections.abc import Mapping
from itertools import islice

from framefeed.formats.ros.align import Aligned, Gap, align
from framefeed.formats.ros.features import FieldPath
from framefeed.formats.ros.recording import Recording
from framefeed.formats.ros.scan_cache import Record, load_record, save_record
from framefeed.formats.ros.stream import TopicStream
from framefeed.formats.ros.times import Grid


def kept_alignment(
    recording: Recording, streams: Mapping[str, TopicStream], paths: list[FieldPath], grid: Grid
) -> Aligned:
    """As `align`, with streams that have not been used yet."""
    asked = [(type(path).__name__, path.topic, path.text, path.is_latest, path.learnt()) for path in paths]
    key = (files := recording.key) and json.dumps([files, grid, list(streams), asked])
    if record := load_record("alignment", key):
        aligned = _recalled(record, recording, streams, paths)
    else:
        aligned = align(recording, streams, paths, grid)
        # What made a message unreadable may be this machine's memory or libraries, and may pass.
        if not any(stream.has_unreadable for stream in streams.values()):
            save_record("alignment", key, *_record(aligned, streams, paths), recording.name)
    for file in recording.files:
        file.keep()
    return aligned


def _record(aligned: Aligned, streams: Mapping[str, TopicStream], paths: list[FieldPath]) -> Record:
    learnt = [stream.learnt() for stream in streams.values()]
    header = {
        "streams": [(each.header, len(each.arrays)) for each in learnt],
        "paths": [path.learnt() for path in paths],
        "gaps": [gap[1:] for gap in aligned.gaps],
        "sentences": aligned.sentences,
        "awaited": aligned.awaited,
    }
    arrays = [aligned.times_ns, aligned.starts, *(array for each in learnt for array in each.arrays)]
    if len(aligned.times_ns):
        arrays += [
            *(aligned.frame_ids[topic] for topic in streams),
            *(aligned.values[path] for path in paths),
        ]
    return Record(header, arrays)


def _recalled(
    record: Record, recording: Recording, streams: Mapping[str, TopicStream], paths: list[FieldPath]
) -> Aligned:
    header, arrays = record.header, iter(record.arrays)
    times_ns, starts = islice(arrays, 2)
    for stream, (facts, count) in zip(streams.values(), header["streams"]):
        stream.recall(Record(facts, list(islice(arrays, count))))
    for path, learnt in zip(paths, header["paths"]):
        path.recall(learnt)
    gaps = [Gap(recording.name, *gap) for gap in header["gaps"]]
    frame_ids, values = dict(zip(streams, arrays)), dict(zip(paths, arrays))
    return Aligned(times_ns, starts, frame_ids, values, header["sentences"], gaps, header["awaited"])
