"""Cameras stored as video: from rows to frames, through real timestamps or by position."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from framefeed.arguments import IntArray, one_of, seconds
from framefeed.codecs.stream import nearest, seconds_to_ns
from framefeed.errors import Advice, BadValueError, FramefeedError
from framefeed.executor import Job, ThreadPool, map_parallel
from framefeed.formats.lerobot_base.alignment import BY_POSITION, Alignment, FileAlignment, Offsets
from framefeed.formats.lerobot_base.files import Discrepancy
from framefeed.formats.lerobot_base.layout import Layout
from framefeed.formats.lerobot_base.source import CameraFrames, EpisodeRows
from framefeed.lru import Lru, dataset_lru
from framefeed.process import ProcessLocal
from framefeed.samples.source import StreamShare, places_by_value
from framefeed.storage.source import Source, open_width
from framefeed.video.indexes import SharedIndexes
from framefeed.video.stream import FileStream

_WITHOUT_EPISODE = Advice("To go without the episode, pass episodes=.")


class Matching(NamedTuple):
    """How a row finds its frame."""

    frames_by: str
    tolerance_s: float

    @classmethod
    def of(cls, frames_by: Any, tolerance_s: Any) -> Self:
        one_of("frames_by", frames_by, "time", "time_only", "position")
        return cls(frames_by, seconds("tolerance_s", tolerance_s))


def mirror_fault(stream: FileStream) -> BadValueError | None:
    if sum(stream.orientation) % 2 == 0:
        return None
    cause = (
        f"{stream.name} has a tag that mirrors its pictures. Where framefeed applies the tag, it does so as "
        "a player does, but lerobot turns them instead."
    )
    return BadValueError(cause, kind="mirrored", file=stream.name, remedy="Encode it again, with no tag.")


def _cost(_: object) -> int:
    return 768


class VideoFiles(NamedTuple):
    """One camera's videos, numbered from 0."""

    of_episode: IntArray
    """By position in the list of episodes, the video's number."""
    open: Callable[[int], Source]


class VideoCamera(CameraFrames):
    """Thread-safe: at worst, two threads align the same episode."""

    def __init__(
        self, key: str, layout: Layout, files: VideoFiles, rows: EpisodeRows, matching: Matching
    ) -> None:
        self._key, self._rows, self._selection, self._open = key, rows, rows.selection, files.open
        self._frames_by, self._tolerance_s = matching
        positions = rows.selection.positions
        self.offsets = Offsets(layout, layout.stored_key(key), files.of_episode)
        self.file_of_slot = files.of_episode[positions]
        self.place_of_slot = places = self.offsets.place_of_episode[positions]
        self._from_s, self._limit_s = self.offsets.from_s[places], self.offsets.limit_s[places]
        self._row_to_frame = self.offsets.first_frames[places] - rows.selection.edges[:-1]
        is_plain = self.offsets.is_ordered[places] & (self.offsets.swapped_with[places] < 0)
        self._frame_count = np.where(is_plain, self.offsets.file_rows[self.file_of_slot], -1)
        """How many frames each slot's file has, if they can be told apart by counting."""
        self._indexes = SharedIndexes(rows.store.records)
        self._was_opened, self._was_announced = np.zeros((2, files.of_episode.max() + 1), bool)
        self._fits: ProcessLocal[Lru[Any]] = ProcessLocal(partial(dataset_lru, _cost))
        self._alignments: ProcessLocal[Lru[Any]] = ProcessLocal(partial(dataset_lru, _cost))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_was_announced": np.zeros_like(self._was_announced)}

    def shares(self, rows: IntArray, slots: IntArray) -> Iterator[StreamShare]:
        by_file = places_by_value(self.file_of_slot[slots])
        streams = self._streams([int(slots[places[0]]) for places in by_file])
        find = self._at_positions if self._frames_by == "position" else self._at_times
        frame_ids = find(rows, slots, streams, by_file)
        return (StreamShare(stream, frame_ids[places], places) for stream, places in zip(streams, by_file))

    def _at_times(
        self, rows: IntArray, slots: IntArray, streams: list[FileStream], by_file: list[IntArray]
    ) -> IntArray:
        stored_s = self._rows.column("timestamp", rows)
        times_s = self._from_s[slots] + stored_s
        # Past 2,048 s, float32 itself cannot hold a time to within the default tolerance.
        tolerance_s = np.maximum(self._tolerance_s, np.spacing(stored_s) / 2, dtype=np.float64) + 1e-9
        wanted_ns = seconds_to_ns(times_s)
        frame_ids, found_ns, frame_counts = np.empty((3, len(rows)), np.int64)
        for stream, places in zip(streams, by_file):
            frame_ids[places] = found = nearest(stream.times_ns, wanted_ns[places])
            found_ns[places], frame_counts[places] = stream.times_ns[found], len(stream)
        is_confirmed = frame_ids == rows + self._row_to_frame[slots]
        is_confirmed &= frame_counts == self._frame_count[slots]
        found_s = found_ns / 1e9
        near = np.abs(found_s - times_s) <= tolerance_s
        good = near & (found_s < self._limit_s[slots])
        if (is_confirmed := is_confirmed & good).all():
            return frame_ids
        unsettled = None
        for stream, places in zip(streams, by_file):
            for slot in dict.fromkeys(slots[places[~is_confirmed[places]]].tolist()):
                alignment = self._checked_alignment(slot, stream)
                if alignment.is_counted:
                    own = slots == slot
                    frame_ids[own], good[own] = rows[own] + self._row_to_frame[slot], True
                if alignment.unsettled and not unsettled:
                    unsettled = alignment.unsettled.at(self._selection.numbers[slot], self._key)
        if not good.all():
            at = int(good.argmin())
            raise self._time_error(int(rows[at]), int(slots[at]), times_s[at], found_s[at], near[at])
        if unsettled:
            raise unsettled
        return frame_ids

    def _at_positions(
        self, rows: IntArray, slots: IntArray, streams: list[FileStream], by_file: list[IntArray]
    ) -> IntArray:
        frame_ids = rows - self._selection.edges[slots]
        for stream, in_file in zip(streams, by_file):
            for places in (in_file[each] for each in places_by_value(slots[in_file])):
                slot, row = int(slots[places[0]]), int(frame_ids[places].max())
                alignment = self._checked_alignment(slot, stream)
                frame_ids[places] += alignment.first_frame
                last = row + alignment.first_frame
                if last >= len(stream) or not (
                    alignment.is_counted or stream.times_ns[last] / 1e9 < self._limit_s[slot]
                ):
                    cause = (
                        f"row {row} needs the episode's frame {row}, but {stream.name} lacks frames of it."
                    )
                    raise self._no_frame(slot, stream, cause, _WITHOUT_EPISODE)
        return frame_ids

    def alignment(self, slot: int, stream: FileStream) -> Alignment:
        """How a loaded episode fits its video. Its discrepancies are reported when it is first asked for."""
        alignment: Alignment | None = self._alignments.get().peek((slot, len(stream)))
        if alignment is None:
            file, place = int(self.file_of_slot[slot]), int(self.place_of_slot[slot])
            new_fit = partial(FileAlignment, self.offsets, place, stream)
            fit: FileAlignment = self._fits.get().get((file, len(stream)), new_fit)
            row_s = np.nan_to_num(self._rows.numbers("timestamp", slot)).astype(np.float64).clip(-4e9, 4e9)
            if self._frames_by == "position":
                alignment = fit.align_by_position(place, stream, row_s)
            else:
                alignment = fit.align_by_time(place, stream, row_s, self._tolerance_s)
                alignment = fit.settled(place, alignment, row_s) if self._frames_by == "time" else alignment
            for each in alignment.discrepancies:
                fault = each.fault.at(self._selection.numbers[slot], self._key)
                self._rows.report(each._replace(fault=fault))
            self._alignments.get().add((slot, len(stream)), alignment._replace(discrepancies=[]))
        return alignment

    def _checked_alignment(self, slot: int, stream: FileStream) -> Alignment:
        alignment = self.alignment(slot, stream)
        if alignment.refusal:
            raise alignment.refusal.at(self._selection.numbers[slot], self._key)
        return alignment

    def open_ahead(self, slots: IntArray) -> None:
        files, firsts = np.unique(self.file_of_slot[slots], return_index=True)
        if (is_new := ~(self._was_opened[files] | self._was_announced[files])).any():
            self._was_announced[files] = True
            # A failure here is met again, and reported, by the thread that needs the file.
            pool = ThreadPool("opening ahead", open_width(self._rows.is_remote))
            Job(pool, self._open_quietly, slots[firsts[is_new]].tolist())

    def _open_quietly(self, slot: int) -> None:
        with suppress(FramefeedError):
            self.stream(slot)

    def _streams(self, slots: list[int]) -> list[FileStream]:
        files = self.file_of_slot[slots]
        if self._was_opened[files].all():
            return [self.stream(slot) for slot in slots]
        streams = map_parallel("open", open_width(self._rows.is_remote), self.stream, slots)
        self._was_opened[files] = True
        for fault in filter(None, map(mirror_fault, streams)):
            self._rows.report(Discrepancy(fault.at(camera=self._key)))
        return streams

    def stream(self, slot: int) -> FileStream:
        try:
            return self._indexes.stream(self._open(int(self.file_of_slot[slot])))
        except FramefeedError as error:
            if error.kind == "missing_file":
                error.remedy = Advice("To go without it, pass cameras=.", "Name the others with --camera.")
            raise error.at(self._selection.numbers[slot], self._key) from None

    def _time_error(self, row: int, slot: int, time_s: float, found_s: float, near: bool) -> FramefeedError:
        stream = self.stream(slot)
        alignment, step = self.alignment(slot, stream), row - self._selection.edges[slot]
        first_s = self._rows.numbers("timestamp", slot)[0]
        if alignment.by_position and first_s * self.offsets.fps > 0.5:
            why = "There is a frame for each row, but the timestamps start late."
        elif near:
            why = "That frame is another episode's: the video lacks listed frames, or the offset is wrong."
        elif time_s > stream.times_ns[-1] / 1e9 + 0.5 / self.offsets.fps:
            why = "The video ends there: it lacks frames that the metadata lists, or the offset is wrong."
        else:
            why = "The timestamps or the offset disagree with the video."
        remedy = BY_POSITION if alignment.by_position else _WITHOUT_EPISODE
        if wider_s := alignment.tolerance_s:
            advice = "Each row of the episode finds its own frame with"
            remedy = Advice(f"{advice} tolerance_s={wider_s:g}.", f"{advice} --tolerance-s={wider_s:g}.")
        cause = (
            f"row {step} needs a frame of {stream.name} within {self._tolerance_s} s of {time_s:.6f} s, and "
            f"the nearest is at {found_s:.6f} s. {why}"
        )
        return self._no_frame(slot, stream, cause, remedy)

    def _no_frame(self, slot: int, stream: FileStream, cause: str, remedy: str) -> FramefeedError:
        error = BadValueError(cause, kind="no_frame", file=stream.name, remedy=remedy)
        return error.at(self._selection.numbers[slot], self._key)
