"""The faults of any dataset, found through the source protocol: by asking it for all that a loader would."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, FramefeedError
from framefeed.formats.lerobot.table import POLICY_INPUTS
from framefeed.pixels.convert import Size
from framefeed.samples.samples import SampleSource, StreamShare
from framefeed.tools.check.faults import Faults
from framefeed.tools.check.streams import cut_frames, cut_off, early_end, odd_sizes, verified, wrong_tables
from framefeed.tools.check.values import stats_faults, unfinite
from framefeed.tools.kinds.samples import SamplesSubject
from framefeed.tools.probe import decoded_sizes
from framefeed.tools.progress import Progress
from framefeed.video.stream import FileStream


def check_samples(subject: SamplesSubject, faults: Faults, decode: bool, progress: Progress) -> list[int]:
    source = subject.samples.source
    numbers: list[int] = source.episode_numbers.tolist()
    for error in stats_faults(subject.meta):
        faults.add(error)
    readable = []
    with progress("Rows", len(numbers)) as advance:
        for slot, episode in enumerate(numbers):
            try:
                source.load(np.array([slot]))
            except FramefeedError as error:
                faults.add(error, None, [episode])
            else:
                readable.append(slot)
                for fault in _row_faults(source, slot):
                    faults.add(fault, None, [episode])
            advance(1)
    for key in subject.cameras:
        camera = _CameraCheck(subject, key, faults, decode)
        with progress(key, len(readable)) as advance:
            for slot in readable:
                camera.check(slot)
                advance(1)
        camera.compare_episodes()
    return sorted(set(numbers))


def _rows(source: SampleSource, slot: int) -> tuple[IntArray, IntArray]:
    """An episode's rows, and the episode of each."""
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
            yield from unfinite(key, ~_are_finite(values), source.name)


def _are_finite(values: Any) -> NDArray[np.bool_]:
    """For each row. A column is a list if its rows differ in length, or some have no value."""
    if isinstance(values, list):
        return np.array([np.isfinite(np.array(each, np.float64)).all() for each in values])
    return np.asarray(np.isfinite(values).reshape(len(values), -1).all(axis=1))


class _CameraCheck:
    def __init__(self, subject: SamplesSubject, key: str, faults: Faults, decode: bool) -> None:
        self._source, self._engine = subject.samples.source, subject.engine
        self._key, self._camera = key, subject.samples.cameras[key]
        self._faults, self._decode = faults, decode
        self._files_by_size: dict[Size, list[tuple[int, str]]] = defaultdict(list)
        self._spans: dict[str, list[tuple[int, int, int, str]]] = defaultdict(list)
        """For each video, the first and last frames that an episode takes, its slot, and the video's name."""

    def check(self, slot: int) -> None:
        try:
            for stream, _, _ in self._shares(slot):
                if isinstance(stream, FileStream):
                    stream = verified(stream, self._decode)
                    for error in filter(None, (early_end(stream), wrong_tables(stream))):
                        self._add(error, slot, stops_training=False)
            for share in self._shares(slot):  # Again, since a video's tables may have been corrected.
                self._check_frames(share, slot)
        except FramefeedError as error:
            self._add(error, slot)

    def compare_episodes(self) -> None:
        for slot, error in odd_sizes(self._files_by_size, [self._camera.stored_size]):
            self._add(error, slot)
        for spans in self._spans.values():
            for (_, last, one, name), (first, _, other, _) in pairwise(sorted(spans)):
                if first <= last:
                    cause = f"They overlap in {name}: both have its frame {first}, so one has the other's."
                    error = BadValueError(cause, kind="wrong_offset", file=name, remedy="Write them again.")
                    self._add(error, one)
                    self._add(error, other)

    def _shares(self, slot: int) -> list[StreamShare]:
        return list(self._source.frames(self._key, *_rows(self._source, slot)))

    def _check_frames(self, share: StreamShare, slot: int) -> None:
        stream, frame_ids = share.stream, np.unique(share.frame_ids)
        if len(cut_frames(stream, frame_ids)):
            raise cut_off(stream, "is cut off before these frames")
        stream.locate(frame_ids)
        if isinstance(stream, FileStream):
            self._spans[stream.identity].append((int(frame_ids[0]), int(frame_ids[-1]), slot, stream.name))
        is_turned = stream.orientation.transpose and self._camera.pixels.rotate
        for size in decoded_sizes(self._engine, stream, frame_ids if self._decode else frame_ids[:1]):
            self._files_by_size[size[::-1] if is_turned else size].append((slot, stream.name))

    def _add(self, error: FramefeedError, slot: int, stops_training: bool = True) -> None:
        episode = int(self._source.episode_numbers[slot])
        self._faults.add(error, self._key, [episode], stops_training=stops_training)
