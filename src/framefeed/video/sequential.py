"""Reading a video in order, a few frames a call: the calls that look set to come are decoded ahead."""

import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from framefeed.arguments import IntArray
from framefeed.codecs.stream import Stream
from framefeed.engine.engine import Engine, Request
from framefeed.engine.in_order import InOrder
from framefeed.errors import FramefeedError
from framefeed.executor import URGENT, Job, budget_bytes, next_priority
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.output import OutputBuffer
from framefeed.process import ProcessLocal

# Calls decoded ahead for each one that has kept the pattern, which bounds the waste when it ends.
_GROWTH = 16
# All videos together leave most of the budget to loaders.
_BUDGET_DIVISOR = 4
# Keeping a decoder open can cost a few packets past the last target. A random read does so only if it goes
# this far into a GOP, and only until another video's does, so that open videos hold no memory.
_DEEP_PACKETS = 64
_last_deep = ProcessLocal(lambda: (threading.Lock(), weakref.WeakSet["SequentialReader"]()))


class _Call(NamedTuple):
    frame_ids: IntArray
    output: OutputBuffer
    jobs: list[Job[None]]

    def result(self) -> Any:
        for job in self.jobs:
            job.wait()
        return self.output.take(0)


class SequentialReader:
    """Thread-safe: a call that meets another is simply read by itself."""

    _stream: Stream

    def __init__(self, engine: Engine, reads_ahead: bool) -> None:
        """Without `reads_ahead`, a call still goes on from the last, but nothing is read between calls."""
        self._engine, self._reads_ahead = engine, reads_ahead
        self._lock = threading.Lock()
        self._reader: InOrder | None = None
        self._ahead: deque[_Call] = deque()
        self._last: tuple[IntArray, PixelFormat] | None = None
        self._is_deep = False
        """Whether its decoder is kept for the sake of a random read alone."""
        self._step = self._streak = 0
        self._min_streak = 2
        """The equal steps that make a pattern. A wrong forecast loses a decoder's place, and doubles it."""

    def read(self, stream: Stream, frame_ids: IntArray, pixels: PixelFormat) -> Any:
        if not self._lock.acquire(blocking=False):
            return self._read_alone(stream, frame_ids, pixels)
        try:
            if self._last and stream is not self._stream:  # It has been reindexed.
                self._close_reader()
                self._last = None
            self._stream = stream
            return self._read(frame_ids, pixels)
        except BaseException:
            self._close_reader()
            raise
        finally:
            self._lock.release()
            if self._is_deep:
                self._displace_other()

    def _displace_other(self) -> None:
        lock, last = _last_deep.get()
        with lock:
            other = next(iter(last), None)
            last.clear()
            last.add(self)
        if other and other is not self and other._lock.acquire(False):  # One that is busy comes here again.
            try:
                if other._is_deep:
                    other._close_reader()
            finally:
                other._lock.release()

    def _read(self, frame_ids: IntArray, pixels: PixelFormat) -> Any:
        last, self._last = self._last, (frame_ids.copy(), pixels)
        is_decoded_ahead = (
            last and self._ahead and pixels == last[1] and np.array_equal(frame_ids, self._ahead[0][0])
        )
        if self._ahead and not is_decoded_ahead:
            self._close_reader()
            self._min_streak *= 2
        if not is_decoded_ahead and not self._follows(frame_ids, last):
            self._close_reader()
            packet, start = self._stream.locate(frame_ids.max(keepdims=True))
            if packet[0] - start[0] < _DEEP_PACKETS:
                return self._read_alone(self._stream, frame_ids, pixels)
            self._is_deep = True
            return self._start(frame_ids, pixels, URGENT).result()
        self._is_deep = False
        call = self._ahead.popleft() if is_decoded_ahead else self._start(frame_ids, pixels, URGENT)
        step = 0
        if last and pixels == last[1] and len(frame_ids) == len(last[0]) and not np.ptp(frame_ids - last[0]):
            step = int(frame_ids[0] - last[0][0])
        self._step, self._streak = step, self._streak + 1 if step == self._step else 1
        data = call.result()
        if self._reads_ahead and step and self._streak >= self._min_streak:
            self._decode_ahead(frame_ids, pixels, data.nbytes)
        return data

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader, self._ahead, self._streak = None, deque(), 0

    def _read_alone(self, stream: Stream, frame_ids: IntArray, pixels: PixelFormat) -> Any:
        request = self._request(stream, frame_ids, pixels)
        self._engine.read([request])
        return request.output.take(0)

    def _request(self, stream: Stream, frame_ids: IntArray, pixels: PixelFormat) -> Request:
        output = self._engine.output(pixels, len(frame_ids))
        return Request(stream, frame_ids, output, np.arange(len(frame_ids)))

    def _follows(self, frame_ids: IntArray, last: tuple[IntArray, PixelFormat] | None) -> bool:
        first = int(frame_ids.min())
        if last is None:
            return first == 0 < int(frame_ids.max())
        gop = self._stream.gop(previous := int(last[0].max()))
        return previous < first <= gop.first_frame_id + gop.frame_count

    def _start(self, frame_ids: IntArray, pixels: PixelFormat, priority: int) -> _Call:
        self._reader = self._reader or InOrder(self._engine)
        request = self._request(self._stream, frame_ids, pixels)
        starts = self._stream.locate(frame_ids)[1].tolist()
        goes_on = int(frame_ids.max()) < len(self._stream) - 1
        jobs = self._reader.start(request, starts, priority, goes_on=goes_on)
        return _Call(frame_ids, request.output, jobs)

    def _decode_ahead(self, frame_ids: IntArray, pixels: PixelFormat, call_bytes: int) -> None:
        """As far as gives each thread a GOP of its own."""
        assert self._reader is not None
        threads, step, length = self._engine.parallelism, self._step, len(self._stream)
        useful = 1 + threads * self._stream.gop(int(frame_ids[-1])).frame_count // step
        calls = min(_GROWTH * self._streak, max(useful, _GROWTH), (length - 1 - int(frame_ids.min())) // step)
        share = self._reader.scope.reserve(calls * call_bytes, budget_bytes(threads) // _BUDGET_DIVISOR)
        while len(self._ahead) < share // call_bytes:
            coming = frame_ids + step * (len(self._ahead) + 1)
            try:
                self._ahead.append(self._start(coming[coming < length], pixels, next_priority()))
            except FramefeedError:  # The call itself will meet it, if it comes.
                break
