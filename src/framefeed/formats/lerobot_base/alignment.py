"""A video's frames against its episodes' rows and offsets.

The layout says twice which frame is a row's: by time, and by position, since a sound video has one frame
for each row. Reading comes here only where the two do not confirm each other.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.codecs.stream import nearest, seconds_to_ns
from framefeed.errors import Advice, BadValueError, counted
from framefeed.formats.lerobot_base.files import Discrepancy
from framefeed.formats.lerobot_base.layout import Layout
from framefeed.video.stream import FileStream

BY_POSITION = Advice(
    'To give row n its frame n, pass frames_by="position".',
    "To give row n its frame n, pass --frames-by=position.",
)
_CORRECT = "Correct from_timestamp and to_timestamp, or restore the right video."


class Alignment(NamedTuple):
    """How one episode's rows fit its frames."""

    first_frame: int
    """Its frame 0 in the file."""
    is_counted: bool
    """Whether counting frames gave that, so that times do not matter."""
    refusal: BadValueError | None
    """Why none of its frames can be used."""
    discrepancies: list[Discrepancy]
    by_position: bool = False
    """Whether going by position would give each row its own frame."""
    tolerance_s: float | None = None
    """The tolerance within which each row finds its own frame."""
    is_shifted: bool = False
    """Whether the video has a frame for each row, and some row's time leads to another frame."""
    unsettled: BadValueError | None = None
    """Why the frames that its rows find by their times may be the wrong ones."""


class Offsets:
    """Where the list puts each episode that has frames, chosen or not, in one camera's videos.

    A place counts those episodes by file, and then by `from_s`.
    """

    def __init__(self, layout: Layout, camera: str, files: IntArray) -> None:
        episodes, self.fps, self.name = layout.episodes, layout.fps, layout.episodes.name

        def times(name: str, default: float) -> NDArray[np.float64]:
            column = f"videos/{camera}/{name}"
            has_it = layout.is_v3 and column in episodes.column_names
            return episodes.times(column) if has_it else np.full(len(episodes), default)

        from_s, lengths = times("from_timestamp", 0.0), episodes.numbers("length")
        order = np.lexsort((from_s, files))
        order = order[(lengths[order] > 0) & ~np.isnan(from_s[order])]
        self.place_of_episode = np.full(len(episodes), -1)
        """By position in the list of episodes."""
        self.place_of_episode[order] = np.arange(len(order))
        self.numbers, self.lengths = episodes.numbers("episode_index")[order], lengths[order]
        self.files, self.from_s, self.to_s = files[order], from_s[order], times("to_timestamp", np.nan)[order]
        # Each of to_timestamp and the length may be the wrong one. Unlike `minimum`, these skip a NaN.
        by_length_s = self.from_s + self.lengths / self.fps
        to_s = np.where(self.to_s > self.from_s, self.to_s, np.nan)
        self.least_end_s, self.most_end_s = np.fmin(to_s, by_length_s), np.fmax(to_s, by_length_s)
        self.misfits = np.abs(self.to_s - by_length_s) * self.fps > 0.75
        """Whether the span from `from_s` to `to_s` is too long or too short for the rows."""

        self.file_rows: IntArray = np.bincount(self.files, self.lengths).astype(np.int64)
        self.first_frames: IntArray = self.lengths.cumsum() - self.lengths
        """Each episode's first frame, if its file has one frame for each row."""
        self.first_frames -= (self.file_rows.cumsum() - self.file_rows)[self.files]

        joins = np.flatnonzero(np.diff(self.files) == 0)
        gaps_s = self.from_s.copy()
        gaps_s[joins + 1] -= self.least_end_s[joins]
        is_tangled = self.misfits | (np.abs(gaps_s) * self.fps > 0.75)
        is_shuffled = np.isin(self.files, self.files[joins[np.diff(self.numbers)[joins] < 0]])
        self.is_ordered = ~(is_shuffled & np.isin(self.files, self.files[is_tangled]))
        """Whether the order of its file's episodes is known: they go by number, or their spans tile it."""
        self.swapped_with = self._swaps()
        """The place of the episode that lies where this one's number would put it and the reverse, or -1."""
        self.limit_s = self._limits(joins)
        """The time from which frames surely belong to another episode."""

    def _swaps(self) -> IntArray:
        places, others = np.arange(len(self.numbers)), self.numbers.argsort()
        # Within one file, spans of different lengths say which is whose.
        is_told_apart = (self.files[others] == self.files) & (self.lengths[others] != self.lengths)
        return np.where((others != places) & (others[others] == places) & ~is_told_apart, others, -1)

    def _limits(self, joins: IntArray) -> NDArray[np.float64]:
        limit_s, steps_s = np.full(len(self.files), np.inf), np.diff(self.from_s)[joins]
        limit_s[joins[steps_s > 0]] = self.from_s[joins[steps_s > 0] + 1]
        np.fmax(limit_s, self.to_s, out=limit_s)
        # An episode that starts where another does, and so spans more than its rows, has lost its offset.
        tied = joins[(steps_s == 0) & (np.abs(np.diff(self.to_s)[joins]) > 0)]
        suspects = np.concatenate([tied, tied + 1])
        too_long = (self.to_s - self.from_s) * self.fps > self.lengths + 1.5
        limit_s[suspects[too_long[suspects]]] = -np.inf
        limit_s -= 0.25 / self.fps
        return limit_s

    def of_file(self, place: int) -> slice:
        """The places of the episodes that share this one's file."""
        file = int(self.files[place])
        return slice(*self.files.searchsorted([file, file + 1]).tolist())


class FileAlignment:
    """How one file fits all the episodes that are listed in it. It keeps no index."""

    def __init__(self, offsets: Offsets, place: int, stream: FileStream) -> None:
        self._offsets, self._places = offsets, offsets.of_file(place)
        here, fps, times_s = self._places, offsets.fps, stream.times_ns / 1e9
        self._name, self.frame_count = stream.name, len(stream)
        self._rows = int(offsets.file_rows[offsets.files[place]])
        self._is_joined = here.stop - here.start > 1
        from_s, to_s, first_frames = offsets.from_s[here], offsets.to_s[here], offsets.first_frames[here]
        self._start_s, self._end_s = float(times_s[0]), float(times_s[-1]) + 1 / fps
        self._is_ordered = bool(offsets.is_ordered[place])
        self._has_all = self._rows == len(stream) and self._is_ordered

        # A join at which two entries agree must be where counting puts it.
        is_firm = np.append(False, np.abs(to_s[:-1] - from_s[1:]) * fps < 0.5)
        by_rate = np.abs((from_s - from_s[0]) * fps - first_frames) < 0.5
        by_time = (
            nearest(stream.times_ns, stream.times_ns[0] + seconds_to_ns(from_s - from_s[0])) == first_frames
        )
        self._is_counted = self._has_all and bool((by_rate | by_time)[is_firm].all())
        # A frame dropped within an episode, and a spare one elsewhere, would also give the right count.
        steps_s = np.diff(times_s)
        gaps = np.flatnonzero(steps_s > 1.75 * np.median(steps_s)) + 1 if len(steps_s) else steps_s
        self._is_smooth = bool(np.isin(gaps, first_frames).all())

        # Videos that are joined as they are break the rhythm of keyframes where they meet.
        keyframes = stream.keyframes()
        gops = np.diff(keyframes, append=len(stream))
        seams = keyframes[1:][gops[:-1] < np.median(gops)]
        self._has_late_seam = bool(np.isin(seams - 1, first_frames[1:]).any())
        is_seam = np.isin(first_frames, seams) & np.logical_and.accumulate(np.isin(first_frames, keyframes))
        self._whole_until = int(first_frames[is_seam].max(initial=0))
        """The last join that a seam confirms. No frame was lost before it."""
        edges = np.append(first_frames, self._rows)
        self._ends_at_join = bool(np.isin(edges, keyframes).all() and np.isin(edges, seams).any())
        """Whether keyframes confirm each join and the end, so that what follows is an unlisted episode."""

        ends_s = offsets.least_end_s[here]
        reach_s = np.maximum.accumulate(ends_s)
        farthest = np.maximum.accumulate(np.where(ends_s == reach_s, np.arange(len(ends_s)), 0))
        later = np.flatnonzero(from_s[1:] < reach_s[:-1] - 0.5 / fps) + 1
        self._overlapping = dict(zip(farthest[later - 1].tolist(), later.tolist()))
        """For an episode whose span overlaps another's, that one. Both are counted within the file."""
        self._overlapping |= dict(zip(later.tolist(), farthest[later - 1].tolist()))
        self._least_end_s, self._most_end_s = float(reach_s[-1]), float(offsets.most_end_s[here].max())

    def align_by_time(
        self, place: int, stream: FileStream, row_s: NDArray[np.float64], tolerance_s: float
    ) -> Alignment:
        """For rows that go by time. `row_s` has the episode's timestamps."""
        offsets = self._offsets
        first, length, fps = int(offsets.first_frames[place]), int(offsets.lengths[place]), offsets.fps
        from_s, by_position = float(offsets.from_s[place]), self._is_counted and self._is_smooth
        frames = nearest(stream.times_ns, seconds_to_ns(from_s + row_s))
        gaps_s = np.abs(stream.times_ns[frames] / 1e9 - from_s - row_s)
        # Rows that find no frame are errors of their own.
        is_found = gaps_s <= tolerance_s + np.spacing(row_s.astype(np.float32))
        is_own = frames == first + np.arange(length)
        strays = self._has_all and not 0 <= frames.min() - first <= frames.max() - first < length

        refusal, discrepancies = None, list(self._faults_at_ends(place, row_s, stream))
        if self._has_all and is_own.all():
            discrepancies = []
        elif shift := self._shift(row_s):
            fault = self._fault(shift[0], "wrong_offset", BY_POSITION if by_position else _CORRECT)
            is_allowed = not self._is_joined and abs(shift[1]) <= tolerance_s * fps
            refusal, discrepancies = (None, [Discrepancy(fault, True)]) if is_allowed else (fault, [])
        elif overlap := self._overlap(place, by_position):
            is_sure = self._is_counted and strays
            refusal, discrepancies = (overlap, []) if is_sure else (None, [Discrepancy(overlap, True)])
        elif self._has_all:
            wrong = np.flatnonzero(is_found & ~is_own)
            discrepancies = [
                self._shifted_row(place, row_s, frames, int(at), by_position) for at in wrong[:1]
            ]

        discrepancies += self._swap(place)
        wider_s = None
        is_sound = (
            is_own.all() if self._has_all else (np.diff(frames) > 0).all() and gaps_s.max() * fps < 0.25
        )
        if is_sound and not (refusal or is_found.all() or any(each.is_unsafe for each in discrepancies)):
            is_inside = stream.times_ns[frames[-1]] / 1e9 < offsets.limit_s[place]
            wider_s = _rounded_up(float(gaps_s.max())) if is_inside else None
        is_shifted = self._has_all and not is_own.all()
        return Alignment(int(frames[0]), False, refusal, discrepancies, by_position, wider_s, is_shifted)

    def settled(self, place: int, by_time: Alignment, row_s: NDArray[np.float64]) -> Alignment:
        """Counting decides where times lead to other frames, if it can. Any other uncertainty is refused."""
        # Rows whose times run backwards may be out of order themselves.
        if by_time.is_shifted and by_time.by_position and (np.diff(row_s) >= 0).all():
            first, swap = int(self._offsets.first_frames[place]), self._swap(place)
            faults = [by_time.refusal, *(each.fault for each in by_time.discrepancies)]
            kinds = (
                each.kind for each in faults if each and each.kind in ("late_timestamps", "wrong_offset")
            )
            cause = (
                f"{self._name} has one frame for each row, but the timestamps and offsets lead to other "
                "frames. Row n gets the episode's frame n, where lerobot gives another or an error."
            )
            notice = Discrepancy(self._fault(cause, next(kinds, "shifted_frames"), BY_POSITION))
            result = Alignment(first, True, None, [notice, *swap], True)
        else:
            listed = [
                each._replace(is_unsafe=each.is_unsafe or by_time.is_shifted)
                for each in by_time.discrepancies
            ]
            result = by_time._replace(discrepancies=listed)
        if not (fault := next((each.fault for each in result.discrepancies if each.is_unsafe), None)):
            return result
        advice = "To take the frames at the rows' times all the same, as lerobot does, pass"
        remedy = Advice(
            f'{fault.remedy} {advice} frames_by="time_only".',
            f"{getattr(fault.remedy, 'in_flags', fault.remedy)} {advice} --frames-by=time_only.",
        )
        return result._replace(unsettled=self._fault(fault.detail, fault.kind, remedy))

    def align_by_position(self, place: int, stream: FileStream, row_s: NDArray[np.float64]) -> Alignment:
        offsets = self._offsets
        from_s, steps = float(offsets.from_s[place]), np.arange(len(row_s))
        if self._is_counted:
            return Alignment(int(offsets.first_frames[place]), True, None, self._swap(place))
        if self._is_joined or from_s * offsets.fps > 0.5:
            alignment = self.align_by_time(place, stream, steps / offsets.fps, 0.5 / offsets.fps)
        else:
            alignment = Alignment(
                0, True, None, [*self._spare_frames(len(stream) - self._rows), *self._swap(place)]
            )
        # Without a frame for each row, only times can tell whether frames or rows were dropped.
        start_s = stream.times_ns[alignment.first_frame] / 1e9
        frames = nearest(stream.times_ns, seconds_to_ns(start_s + row_s - row_s[0])) - alignment.first_frame
        if (wrong := frames != steps).any():
            cause = (
                f"{self._name} has {counted(len(stream), 'frame')} for {counted(self._rows, 'row')}, and "
                f"from row {wrong.argmax()} on, times and positions lead to different ones."
            )
            alignment.discrepancies.append(
                Discrepancy(self._fault(cause, "shifted_frames", "Restore the right video."), True)
            )
        if not alignment.is_counted and not alignment.refusal and abs(start_s - from_s) * offsets.fps > 0.5:
            cause = f"{self._name} has no frame at its from_timestamp, {from_s:.3f} s."
            return alignment._replace(refusal=self._fault(cause, "wrong_offset", _CORRECT))
        return alignment

    def _fault(self, cause: str, kind: str | None, remedy: str) -> BadValueError:
        return BadValueError(cause, kind=kind, file=self._name, remedy=remedy)

    def _margins(self, row_s: NDArray[np.float64]) -> tuple[float, float]:
        """In frames, how much later the video starts than its episodes, and how much later it ends."""
        offsets = self._offsets
        listed_s = float(offsets.from_s[self._places.start])
        # Timestamps may start late together with the video.
        lead_s = self._start_s - listed_s
        lead_s = max(0, lead_s - max(0, row_s.min())) if lead_s > 0 else lead_s
        least_s, most_s = self._least_end_s, self._most_end_s
        if not self._is_joined and math.isnan(offsets.to_s[self._places.start]):
            least_s = most_s = listed_s + row_s.max() + 1 / offsets.fps
        return lead_s * offsets.fps, (self._end_s - np.clip(self._end_s, least_s, most_s)) * offsets.fps

    def _continues(self) -> bool:
        """Whether the offsets go on from those of the episode before, in the file before."""
        offsets, first = self._offsets, self._places.start
        follows = first > 0 and offsets.numbers[first] == offsets.numbers[first - 1] + 1
        return bool(
            follows and abs(offsets.from_s[first] - offsets.most_end_s[first - 1]) * offsets.fps < 1.5
        )

    def _shift(self, row_s: NDArray[np.float64]) -> tuple[str, float] | None:
        """What is wrong, and by how many frames, if both ends show that all the file's offsets are off."""
        lead, trail = self._margins(row_s)
        if not (self._is_ordered and (min(lead, trail) > 0.5 or max(lead, trail) < -0.5)):
            return None
        if not (self._has_all or abs(lead - trail) < 1.5 or (lead < 0 and self._continues())):
            return None
        cause = self._span_mismatch(
            f"so rows would get frames {abs(lead):.0f} from their own: the offset is wrong"
        )
        return cause, lead

    def _span_mismatch(self, consequence: str) -> str:
        listed_s = self._offsets.from_s[self._places.start]
        return (
            f"{self._name} runs from {self._start_s:.3f} to {self._end_s:.3f} s, but its episodes from "
            f"{listed_s:.3f} to {self._most_end_s:.3f} s, {consequence}."
        )

    def _faults_at_ends(
        self, place: int, row_s: NDArray[np.float64], stream: FileStream
    ) -> Iterator[Discrepancy]:
        offsets, (lead, trail) = self._offsets, self._margins(row_s)
        if lead > 0.5 or (lead < -0.5 and (trail < -0.5 or self._continues())):
            cause = self._span_mismatch("so rows may get others' frames")
            yield Discrepancy(self._fault(cause, "wrong_offset", _CORRECT), True)
        elif trail < -0.5 and (self._is_joined or len(stream) < self._rows):
            cause = (
                f"{self._name} ends {counted(round(-trail), 'frame')} before its episodes do. Unless those "
                "are missing from its end, the rows after them get later rows' frames."
            )
            is_lost_later = (
                stream.index.broken_at is not None or offsets.first_frames[place] < self._whole_until
            )
            yield Discrepancy(
                self._fault(cause, "missing_frames", "Restore the whole video."), not is_lost_later
            )
        yield from self._spare_frames(round(trail))
        if offsets.misfits[place] and not self._is_ordered:
            cause = (
                f"Its span of {self._name} does not fit its rows, and the episodes there are out of order."
            )
            yield Discrepancy(self._fault(cause, "wrong_offset", _CORRECT), True)

    def _spare_frames(self, count: int) -> Iterator[Discrepancy]:
        if count > 0:
            cause = (
                f"{self._name} has {counted(count, 'frame')} after its last row's, of {self.frame_count:,} "
                "in all, so it may be the wrong video, or have frames that shift the rest."
            )
            fault = self._fault(cause, "spare_frames", "Restore the right file, or trim it.")
            # A recorder may well stop its camera a frame after its rows.
            yield Discrepancy(fault, (count > 1 and not self._ends_at_join) or self._has_late_seam)

    def _swap(self, place: int) -> list[Discrepancy]:
        offsets, other = self._offsets, self._offsets.swapped_with[place]
        if other < 0 or (self._has_all and self._rows != offsets.file_rows[offsets.files[other]]):
            return []
        cause = (
            f"It and episode {offsets.numbers[other]} have each other's places in the videos, by their "
            "numbers, and nothing there confirms it. They may get each other's frames."
        )
        remedy = "Look at them with `framefeed show`. Correct their offsets, or else swap their numbers."
        return [Discrepancy(self._fault(cause, "swapped_episodes", remedy), True)]

    def _overlap(self, place: int, by_position: bool) -> BadValueError | None:
        if (rival := self._overlapping.get(place - self._places.start)) is None:
            return None
        offsets, other = self._offsets, self._places.start + rival
        cause = (
            f"It starts at {offsets.from_s[place]:.3f} s of {self._name}, and episode "
            f"{offsets.numbers[other]} at {offsets.from_s[other]:.3f} s. They overlap, so one of them gets "
            "another episode's frames."
        )
        return self._fault(cause, "wrong_offset", BY_POSITION if by_position else _CORRECT)

    def _shifted_row(
        self, place: int, row_s: NDArray[np.float64], frames: NDArray[np.int64], row: int, by_position: bool
    ) -> Discrepancy:
        """Of a file with a frame for each row, in which this row's time leads to another frame."""
        frames = frames - self._offsets.first_frames[place]
        late = round(float(row_s[0] * self._offsets.fps))
        if late > 0 and frames[0] == late:
            cause = (
                f"{self._name} has a frame for each row, but the timestamps start {counted(late, 'frame')} "
                f"late. As in lerobot, row n gets the frame at its time, n+{late}, and the last row has none."
            )
            remedy = BY_POSITION if by_position else "Start the timestamps at 0."
            return Discrepancy(self._fault(cause, "late_timestamps", remedy), bool(frames[-1] >= len(frames)))
        cause = (
            f"{self._name} has a frame for each row, but the time of row {row} leads to frame {frames[row]}, "
            "counted from the episode's first. As in lerobot, the time counts."
        )
        remedy = BY_POSITION if by_position else "Correct the timestamps or the offsets."
        is_unsafe = frames[0] != 0 or frames.min() < 0 or frames.max() >= len(frames)
        return Discrepancy(self._fault(cause, "shifted_frames", remedy), bool(is_unsafe))


def _rounded_up(value: float) -> float:
    """To one digit."""
    unit = 10 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value * 1.01 / unit) * unit:.1g}")
