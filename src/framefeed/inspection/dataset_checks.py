"""The checks that suit any dataset. They ask its source for all that a loader would."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine
from framefeed.errors import BadValueError, FramefeedError, counted
from framefeed.inspection.report import Checker
from framefeed.inspection.streams import (
    container_faults,
    cut_frames,
    cut_off,
    decoded_sizes_of,
    odd_sizes,
    upright,
    verified,
)
from framefeed.pixels.convert import Size
from framefeed.samples.camera import CameraSpec
from framefeed.samples.meta import POLICY_INPUTS
from framefeed.samples.source import SampleSource
from framefeed.video.stream import FileStream


def check_stats(checker: Checker, meta: Any) -> None:
    """Check the statistics by which a policy normalises its inputs."""
    try:
        stats = meta.stats
    except FramefeedError as error:
        checker.add(error)
        return
    if stats is None:
        cause = "There are no statistics for a policy to normalise with."
        unexplained = BadValueError(cause, kind="no_stats", remedy="Compute them.")
        # The reader's warning names the file that is missing.
        checker.add(next((each for each in checker.warned if each.kind == "no_stats"), unexplained))
        return
    for key in (key for key in POLICY_INPUTS if key in meta.features):
        if not {"mean", "std"} <= stats.get(key, {}).keys():
            cause = f"The statistics lack the mean or std of {key!r}, to normalise it with."
            checker.add(BadValueError(cause, kind="bad_stats", remedy="Compute them again."))
        if not all(np.isfinite(values).all() for values in stats.get(key, {}).values()):
            cause = f"The statistics of {key!r} are not all finite, so nor is anything normalised by them."
            checker.add(BadValueError(cause, kind="bad_stats", remedy="Compute them again."))


def not_finite(key: str, is_bad: NDArray[np.bool_], file: str) -> Iterator[FramefeedError]:
    """Give a fault if `is_bad` marks any of an episode's rows."""
    if is_bad.any():
        count = counted(int(is_bad.sum()), "row")
        cause = f"{key!r} is missing, NaN or infinite in {count}, from row {is_bad.argmax()}."
        yield BadValueError(cause, kind="not_finite", file=file, remedy="Correct the values.")


def check_rows(checker: Checker, source: SampleSource, slots: list[int]) -> list[int]:
    """Check the values and tasks of the episodes in these slots, and give the slots that can be loaded."""
    readable = []
    with checker.progress("Rows", len(slots)) as advance:
        for slot in slots:
            episode = [int(source.episode_numbers[slot])]
            try:
                source.load(np.array([slot]))
            except FramefeedError as error:
                checker.add(error, None, episode)
            else:
                readable.append(slot)
                for fault in _row_faults(source, slot):
                    checker.add(fault, None, episode)
            advance(1)
    return readable


def _rows(source: SampleSource, slot: int) -> tuple[IntArray, IntArray]:
    """An episode's rows, and the slot of each."""
    rows = np.arange(*source.edges[slot : slot + 2])
    return rows, np.full(len(rows), slot)


def _row_faults(source: SampleSource, slot: int) -> Iterator[FramefeedError]:
    rows, slots = _rows(source, slot)
    try:
        source.tasks(rows, slots)
    except FramefeedError as error:
        yield error
    for key in source.column_keys:
        try:
            values = source.column(key, rows)
        except FramefeedError as error:
            yield error
            continue
        if key in POLICY_INPUTS and not isinstance(values[0], str):
            yield from not_finite(key, ~_finite_rows(values), source.name)


def _finite_rows(values: Any) -> NDArray[np.bool_]:
    """A column is a list if its rows differ in length, or if some have no value."""
    if isinstance(values, list):
        return np.array([np.isfinite(np.array(each, np.float64)).all() for each in values])
    return np.asarray(np.isfinite(values).reshape(len(values), -1).all(axis=1))


def check_camera(
    checker: Checker, engine: Engine, source: SampleSource, key: str, camera: CameraSpec, slots: list[int]
) -> None:
    """Check one camera's frames in the episodes in these slots, and then compare the episodes."""
    files_by_size: dict[Size, list[tuple[int, str]]] = defaultdict(list)
    # For each video: the first and last frames that an episode takes, the episode, and the video's name.
    ranges: dict[str, list[tuple[int, int, int, str]]] = defaultdict(list)

    def check_episode(slot: int, episode: int) -> None:
        for stream, _, _ in list(source.frames(key, *_rows(source, slot))):
            for error in container_faults(verified(stream, checker.decode)):
                checker.add(error, key, [episode], stops_training=False)
        wanted: list[tuple[Stream, IntArray]] = []
        # The frames are asked for again, since a video's tables may have been corrected.
        for stream, frame_ids, _ in list(source.frames(key, *_rows(source, slot))):
            if len(cut_frames(stream, frame_ids := np.unique(frame_ids))):
                raise cut_off(stream)
            stream.locate(frame_ids)
            if isinstance(stream, FileStream):
                ranges[stream.identity].append((int(frame_ids[0]), int(frame_ids[-1]), episode, stream.name))
            if checker.decode or not wanted or len(stream) > 1:  # Of single images, the first stands for all.
                wanted.append((stream, frame_ids if checker.decode else frame_ids[:1]))
        for (stream, _), sizes in zip(wanted, decoded_sizes_of(engine, wanted, camera.pixels)):
            for size in sizes:
                files_by_size[upright(size, stream, camera.pixels.rotate)].append((episode, stream.name))

    with checker.progress(key, len(slots)) as advance:
        for slot, episode in zip(slots, source.episode_numbers[slots].tolist()):
            try:
                check_episode(slot, episode)
            except FramefeedError as error:
                checker.add(error, key, [episode])
            advance(1)
    for episode, fault in odd_sizes(files_by_size, [camera.stored_size]):
        checker.add(fault, key, [episode])
    for in_video in () if source.may_share_frames else ranges.values():
        for (_, last, one, name), (first, _, other, _) in pairwise(sorted(in_video)):
            if first <= last:
                cause = f"They overlap in {name}: both have its frame {first}, so one has the other's."
                fault = BadValueError(cause, kind="wrong_offset", file=name, remedy="Write them again.")
                checker.add(fault, key, [one, other])
