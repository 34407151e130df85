"""Cameras stored as video: from rows to frames, through real timestamps."""

from collections.abc import Iterator

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.index import Stream, nearest
from framefeed.errors import Advice, BadValueError, FramefeedError, MissingFileError, counted, warn_of
from framefeed.executor import map_parallel
from framefeed.lerobot.layout import Files
from framefeed.lerobot.metadata import Metadata
from framefeed.lerobot.selection import Selection
from framefeed.lerobot.table import Table
from framefeed.loading.samples import StreamShare, places_by_value
from framefeed.video.indexes import cached_stream
from framefeed.video.stream import FileStream


class VideoCamera:
    def __init__(
        self, key: str, meta: Metadata, selection: Selection, table: Table, tolerance_s: float
    ) -> None:
        self._key = key
        self._selection = selection
        self._table = table
        self._tolerance_s = tolerance_s
        self._fps = meta.fps
        self._open_width = meta._folder.open_width
        try:
            self._files = Files(meta, key)
            from_s, limit_s = _episode_times(meta, key, self._files.of_episode)
        except FramefeedError as error:
            raise error.within(f"camera {key!r} cannot be found in its files") from None
        self.file_of_slot = self._files.of_episode[selection.positions]
        self._from_s, self._limit_s = from_s[selection.positions], limit_s[selection.positions]
        self._was_opened = np.zeros(len(self._files), bool)
        self._warned = False

    def shares(self, rows: IntArray, slots: IntArray) -> Iterator[StreamShare]:
        """The frames of these rows, whose episodes are `slots`, file by file."""
        stored_s = self._table.numbers("timestamp", rows)
        times_s = self._from_s[slots] + stored_s
        # Past 2,048 s, float32 itself cannot hold a time to within the default tolerance.
        tolerance_s = np.maximum(self._tolerance_s, np.spacing(stored_s) / 2, dtype=np.float64) + 1e-9
        wanted_ns = np.rint(np.nan_to_num(times_s).clip(-4e9, 4e9) * 1e9).astype(np.int64)
        by_file = places_by_value(self.file_of_slot[slots])
        streams = self._streams([int(slots[places[0]]) for places in by_file])
        found_ns = np.empty_like(wanted_ns)
        shares = []
        for stream, places in zip(streams, by_file):
            frame_ids = nearest(stream.times_ns, wanted_ns[places])
            found_ns[places] = stream.times_ns[frame_ids]
            shares.append(StreamShare(stream, frame_ids, places))
        found_s = found_ns / 1e9
        near = np.abs(found_s - times_s) <= tolerance_s
        good = near & (found_s < self._limit_s[slots])
        if not good.all():
            at = int(good.argmin())
            raise self._time_error(int(rows[at]), int(slots[at]), times_s[at], found_s[at], near[at])
        return iter(shares)

    def _streams(self, slots: list[int]) -> list[FileStream]:
        files = self.file_of_slot[slots]
        if self._was_opened[files].all():
            return [self.stream(slot) for slot in slots]
        streams = map_parallel("open", self._open_width(), self.stream, slots)
        self._was_opened[files] = True
        for slot, stream in zip(slots, streams):
            if not self._warned and (cause := self._late_start(slot, stream)):
                self._warned = True
                message = f"{stream.name}: {cause} As in lerobot, each row gets the frame at its time."
                warn_of(
                    BadValueError(message, kind="late_timestamps").at(
                        self._selection.numbers[slot], self._key
                    ),
                    f"late start of {self._key}",
                )
        return streams

    def stream(self, slot: int) -> FileStream:
        try:
            return cached_stream(self._files.open(int(self.file_of_slot[slot])))
        except MissingFileError as error:
            error.remedy = Advice("To go without it, pass cameras=.", "Name the others with --camera.")
            raise error.at(self._selection.numbers[slot], self._key) from None
        except FramefeedError as error:
            raise error.at(self._selection.numbers[slot], self._key) from None

    def _late_start(self, slot: int, stream: Stream) -> str | None:
        first, stop = self._selection.edges[slot : slot + 2].tolist()
        late_s = self._table.numbers("timestamp", np.array(first))
        if len(stream) != stop - first or not late_s * self._fps > 0.5:
            return None
        late = counted(round(float(late_s * self._fps)), "frame")
        return f"There is a frame for each row, but the timestamps start {late} late, so the last has none."

    def _time_error(self, row: int, slot: int, time_s: float, found_s: float, near: bool) -> FramefeedError:
        stream = self.stream(slot)
        remedy = Advice("To go without the episode, pass episodes=.")
        if near:
            cause = "That frame is another episode's: the video lacks listed frames, or the offset is wrong."
        elif late := self._late_start(slot, stream):
            cause = f"{late} Start the timestamps at 0."
        elif time_s > stream.times_ns[-1] / 1e9 + 0.5 / self._fps:
            cause = "The video ends there: it lacks frames that the metadata lists, or the offset is wrong."
        else:
            cause = "The timestamps or the offset disagree with the video."
            remedy = Advice("If harmless, raise tolerance_s.", "If harmless, raise --tolerance-s.")
        return BadValueError(
            f"row {row - self._selection.edges[slot]} needs a frame of "
            f"{stream.name} within {self._tolerance_s} s of {time_s:.6f} s, and the nearest is at "
            f"{found_s:.6f} s. {cause}",
            kind="no_frame",
            file=stream.name,
            remedy=remedy,
        ).at(self._selection.numbers[slot], self._key)


def _episode_times(meta: Metadata, key: str, files: IntArray) -> tuple[np.ndarray, np.ndarray]:
    """When each episode starts in its file, and the time from which frames surely belong to another."""
    episodes, column = meta.episodes, f"videos/{key}/from_timestamp"
    limit_s = np.full(len(episodes), np.inf)
    if not meta._v3 or (len(episodes) == 1 and column not in episodes.column_names):
        return np.zeros(len(episodes)), limit_s
    from_s = episodes._numbers(column, np.float64)
    order = np.lexsort((from_s, files))
    followed = (np.diff(files[order]) == 0) & (np.diff(from_s[order]) > 0)
    limit_s[order[:-1][followed]] = from_s[order[1:][followed]]
    if f"videos/{key}/to_timestamp" in episodes.column_names:
        to_s = episodes._numbers(f"videos/{key}/to_timestamp", np.float64)
        limit_s = np.maximum(limit_s, to_s)
        # An episode that starts where another does, and so spans more than its rows, has lost its offset.
        tied = (np.diff(files[order]) == 0) & (np.diff(from_s[order]) == 0) & (np.diff(to_s[order]) != 0)
        suspects = np.concatenate([order[:-1][tied], order[1:][tied]])
        too_long = (to_s - from_s) * meta.fps > episodes._numbers("length") + 1.5
        limit_s[suspects[too_long[suspects]]] = -np.inf
    return from_s, limit_s - 0.25 / meta.fps
