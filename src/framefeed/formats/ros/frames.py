"""Frames of a recording, decoded a little ahead of the one who takes them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.engine import Engine
from framefeed.engine.in_order import InOrder
from framefeed.engine.read import Request
from framefeed.errors import BadValueError, warn_of
from framefeed.executor import Job, next_priority
from framefeed.formats.ros.chain import Fault
from framefeed.formats.ros.stream import TopicStream
from framefeed.pixels.convert import PixelFormat

# Decoded frames that wait for their turn.
MAX_AHEAD_BYTES = 64 << 20
MAX_AHEAD_FRAMES = 256
_PIECES_A_THREAD = 4
_LOCATED_AT_ONCE = 8
_SKIPPED = (Fault.NO_KEYFRAME, Fault.LOST_MESSAGE, Fault.NO_PICTURE, Fault.NO_PARAMETERS, Fault.CUT)
# How many messages from one that is no frame its picture may lie.
_MAX_EXTRAS = 256


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture with its message's number and log time. The caller owns the memory. Pickles."""

    data: Any
    """uint8 (3, H, W), or (1, H, W) of the recorded type for depth. A torch tensor on a GPU."""
    index: int
    log_time_ns: int

    def __repr__(self) -> str:
        data = f"{self.data.dtype}{tuple(self.data.shape)}"
        return f"Frame(data={data}, index={self.index}, log_time_ns={self.log_time_ns})"


class FrameSequence:
    """Frames that are read only as they are iterated. Each iteration starts afresh. Pickles."""

    def __init__(
        self,
        engine: Engine,
        stream: TopicStream,
        frame_ids: IntArray,
        pixels: PixelFormat,
        *,
        skips: bool,
        is_sampled: bool = False,
    ) -> None:
        """`is_sampled` says that the messages were chosen for their times, so a neighbour may stand in."""
        self._engine = engine
        self._stream = stream
        self._asked = frame_ids
        self._pixels = pixels
        self._skips = skips
        self._is_sampled = is_sampled

    @cached_property
    def _frame_ids(self) -> IntArray:
        """What was asked for, less any frames at the start that must be skipped."""
        if not self._skips or not len(self._asked):
            return self._asked
        for count in range(len(self._asked)):
            if self._placed(self._asked[count : count + 1])[0][1] not in _SKIPPED:
                break
        else:
            self._stream.locate(self._asked[:1])  # Nothing can be decoded, and this says why.
        self._warn(self._asked[:count].tolist())
        return self._asked[count:]

    def __len__(self) -> int:
        return len(self._frame_ids)

    def __repr__(self) -> str:
        return f"FrameSequence({self._stream.name!r}, {len(self._asked)} frames asked for)"

    def _warn(self, skipped: list[int]) -> None:
        if skipped:
            first, fault = self._placed(np.array(skipped[:1]))[0]
            message = (
                f"{self._stream.name}: skipping {len(skipped)} sampled frame(s), from {skipped[0]} to "
                f"{skipped[-1]}. Frame {first} cannot be decoded: {self._stream.why(first, fault)}."
            )
            warn_of(BadValueError(message, kind="skipped", file=self._stream.file), None, 3)

    def _placed(self, frame_ids: IntArray) -> list[tuple[int, int]]:
        """Each frame with its start."""
        return [
            self._nearest_picture(frame_id)
            if self._is_sampled and start == Fault.NO_PICTURE
            else (frame_id, start)
            for frame_id, start in zip(frame_ids.tolist(), self._stream.starts(frame_ids))
        ]

    def _nearest_picture(self, number: int) -> tuple[int, int]:
        """Of those before and after a message that is no frame. A tie goes to the later one."""
        stream, found = self._stream, list[tuple[int, int]]()
        for side in (range(number + 1, len(stream)), range(number - 1, -1, -1)):
            placed = ((each, stream.starts(np.array([each]))[0]) for each in side[:_MAX_EXTRAS])
            found += islice((each for each in placed if each[1] != Fault.NO_PICTURE), 1)
        times_ns = stream.times_ns
        return min(
            found,
            key=lambda each: abs(int(times_ns[each[0]] - times_ns[number])),
            default=(number, Fault.NO_PICTURE),
        )

    def _located(self) -> Iterator[tuple[int, int]]:
        """Each frame that is not skipped, with its start."""
        skipped: list[int] = []
        last, has_met_extra = -1, False
        for position in range(0, len(self._frame_ids), _LOCATED_AT_ONCE):
            for frame_id, start in self._placed(self._frame_ids[position : position + _LOCATED_AT_ONCE]):
                # Every picture may have messages beside it that are no frame. One warning tells of them all.
                if (self._is_sampled and frame_id == last) or (has_met_extra and start == Fault.NO_PICTURE):
                    continue
                last = frame_id
                if self._skips and start in _SKIPPED:
                    has_met_extra |= start == Fault.NO_PICTURE and not skipped
                    skipped.append(frame_id)
                    continue
                self._warn(skipped)
                skipped = []
                yield frame_id, start
        self._warn(skipped)

    def __iter__(self) -> Iterator[Frame]:
        reader, located = InOrder(self._engine), self._located()
        following = next(located, None)
        pieces: deque[tuple[Request, list[Job[None]]]] = deque()
        room, held = 2, 0  # In frames. The first one tells how many fit.
        most_pieces = _PIECES_A_THREAD * self._engine.parallelism
        # Ending this generator drops `reader`, which cancels what it has begun.
        while following or pieces:
            while following and following[1] >= 0 and len(pieces) < most_pieces and held <= room // 2:
                # A piece has frames that follow one another in the output, and decode from one keyframe.
                start, frame_ids = following[1], list[int]()
                while following and following[1] == start and len(frame_ids) < room // 2:
                    frame_ids.append(following[0])
                    following = next(located, None)
                output, slots = self._engine.output(self._pixels, 1), np.arange(len(frame_ids))
                request = Request(self._stream, np.array(frame_ids, np.int64), output, slots)
                goes_on = following is not None and following[1] == start
                pieces.append((request, reader.start(request, [start], next_priority(), goes_on=goes_on)))
                held += len(frame_ids)
            if following and not pieces:
                self._stream.locate(np.array(following[:1]))  # It cannot be decoded, and this says why.
            request, jobs = pieces.popleft()
            for job in jobs:
                job.wait()
            for slot, frame_id in enumerate(request.frame_ids.tolist()):
                data = request.output.take(slot)[0]
                room = min(max(2, MAX_AHEAD_BYTES // data.nbytes), MAX_AHEAD_FRAMES)
                yield Frame(data, frame_id, int(self._stream.times_ns[frame_id]))
            held -= len(request.frame_ids)
