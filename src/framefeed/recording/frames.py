"""Frames of a recording, decoded a little ahead of the one who takes them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.engine.decode import Cursor
from framefeed.engine.deliver import Canvas
from framefeed.engine.engine import Engine
from framefeed.engine.pixels import PixelFormat
from framefeed.engine.read import Request
from framefeed.recording.chain import Fault
from framefeed.recording.container import warn
from framefeed.recording.stream import TopicStream
from framefeed.threads import Job

# Decoded frames that wait for their turn.
MAX_AHEAD_BYTES = 64 << 20
MAX_AHEAD_FRAMES = 256
_PIECES_A_THREAD = 4
_LOCATED_AT_ONCE = 8
_SKIPPED = (Fault.NO_KEYFRAME, Fault.LOST_MESSAGE, Fault.NO_PICTURE, Fault.NO_PARAMETERS)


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


@dataclass
class _Piece:
    """Frames that follow one another in the output, and decode from one keyframe."""

    start: int
    frame_ids: list[int]
    cursor: Cursor | None = None
    waits: bool = False
    """It goes on from the piece before it, or it raises, so it cannot begin before its turn."""
    canvas: Canvas | None = None
    job: Job | None = None


class FrameSequence:
    """Frames that are read only as they are iterated. Each iteration starts afresh. Pickles."""

    def __init__(
        self, engine: Engine, stream: TopicStream, frame_ids: IntArray, pixels: PixelFormat, *, skips: bool
    ) -> None:
        self._engine = engine
        self._stream = stream
        self._asked = frame_ids
        self._pixels = pixels
        self._skips = skips

    @cached_property
    def _frame_ids(self) -> IntArray:
        """What was asked for, less any frames at the start that must be skipped."""
        if not self._skips or not len(self._asked):
            return self._asked
        for count in range(len(self._asked)):
            if self._stream.starts(self._asked[count : count + 1])[0] not in _SKIPPED:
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
            first = skipped[0]
            cause = self._stream.cause(first, self._stream.starts(np.array([first]))[0])
            warn(
                f"{self._stream.name}: skipping {len(skipped)} sampled frame(s), from {first} to "
                f"{skipped[-1]}. Frame {first} cannot be decoded: {cause}."
            )

    def _located(self) -> Iterator[tuple[int, int]]:
        """Each frame that is not skipped, with its start."""
        skipped: list[int] = []
        for position in range(0, len(self._frame_ids), _LOCATED_AT_ONCE):
            frame_ids = self._frame_ids[position : position + _LOCATED_AT_ONCE]
            for frame_id, start in zip(frame_ids.tolist(), self._stream.starts(frame_ids)):
                if self._skips and start in _SKIPPED:
                    skipped.append(frame_id)
                    continue
                self._warn(skipped)
                skipped = []
                yield frame_id, start
        self._warn(skipped)

    def __iter__(self) -> Iterator[Frame]:
        located = self._located()
        following = next(located, None)
        pieces: deque[_Piece] = deque()
        cursor: Cursor | None = None
        room, held = 2, 0  # In frames. The first one tells how many fit.
        try:
            while following or pieces:
                while (
                    following
                    and len(pieces) < _PIECES_A_THREAD * self._engine.parallelism
                    and held <= room // 2
                ):
                    piece = _Piece(following[1], [], cursor, waits=cursor is not None or following[1] < 0)
                    while following and following[1] == piece.start and len(piece.frame_ids) < room // 2:
                        piece.frame_ids.append(following[0])
                        following = next(located, None)
                    goes_on = following is not None and following[1] == piece.start
                    cursor = (cursor or Cursor()) if goes_on else None
                    piece.cursor = piece.cursor or cursor
                    pieces.append(piece)
                    held += len(piece.frame_ids)
                    if not piece.waits:
                        self._begin(piece)
                canvas, job = self._begin(pieces[0])
                job.wait()
                frame_ids = pieces.popleft().frame_ids
                if pieces and pieces[0].start >= 0:
                    self._begin(pieces[0])
                for slot, frame_id in enumerate(frame_ids):
                    data = canvas.take(slot)[0]
                    room = min(max(2, MAX_AHEAD_BYTES // data.nbytes), MAX_AHEAD_FRAMES)
                    yield Frame(data, frame_id, int(self._stream.times_ns[frame_id]))
                held -= len(frame_ids)
        finally:
            for piece in pieces:
                if piece.job:
                    piece.job.cancel()

    def _begin(self, piece: _Piece) -> tuple[Canvas, Job]:
        if piece.canvas is None or piece.job is None:
            piece.canvas = self._engine.canvas(self._pixels, 1)
            frame_ids = np.array(piece.frame_ids, np.int64)
            slots = np.arange(len(frame_ids))
            request = Request(self._stream, frame_ids, piece.canvas, slots, cursor=piece.cursor)
            piece.job = self._engine.plan([request]).start()
        return piece.canvas, piece.job
