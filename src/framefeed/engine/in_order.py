"""Reads that follow one another through a stream, with no packet decoded again for each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from framefeed.engine.decode import Cursor
from framefeed.engine.engine import Engine, Request
from framefeed.executor import Job, Scope, call, run_here


class InOrder:
    """A read goes on with the decoder of the one before it, and reads of different GOPs run at once.

    Used by one thread at a time. Dropping it cancels its reads.
    """

    def __init__(self, engine: Engine) -> None:
        self.scope = Scope(detached=True)
        self._engine = engine
        self._cursor = Cursor()
        self._last: Job[None] | None = None
        self._last_start = -1

    def __del__(self) -> None:
        self.scope.cancel()

    def close(self) -> None:
        """Cancel its reads, and give the decoder back."""
        self.scope.cancel()
        if self._last:
            self._let_go()

    def start(
        self, request: Request, starts: Sequence[int], priority: int, *, goes_on: bool
    ) -> list[Job[None]]:
        """`starts` has each frame's keyframe, or their common one. `goes_on` keeps the decoder open."""
        shared = next((n for n, start in enumerate(starts) if start != self._last_start), None)
        self._last_start, jobs = starts[-1], []
        with self.scope.entered():
            if shared is not None and self._last and not self._last.future.done():
                # What lies past the GOP under way need not wait for it.
                if shared:
                    jobs.append(self._start(_part(request, slice(shared)), priority, False))
                self._let_go()
                request = _part(request, slice(shared, None))
            jobs.append(self._start(request, priority, goes_on))
        if not goes_on:
            self._let_go()
        return jobs

    def _start(self, request: Request, priority: int, goes_on: bool) -> Job[None]:
        # A cursor costs a look at the whole GOP, and packets past the last target. A lone read needs none.
        engine, request = (
            self._engine,
            replace(request, cursor=self._cursor if goes_on or self._last else None),
        )
        if self._last and not self._last.future.done():
            # Its plan depends on where that decoder stops.
            self._last = call(engine.thread_pool, partial(_read_here, engine, request), priority, self._last)
        else:
            self._last = engine.start(engine.plan([request]), priority)
        return self._last

    def _let_go(self) -> None:
        """Have the decoder go back to the pool after the last read, and begin afresh."""
        assert self._last is not None
        cursor = self._cursor
        self._last.future.add_done_callback(lambda _: cursor.clear())
        self._cursor, self._last = Cursor(), None


def _part(request: Request, part: slice) -> Request:
    return replace(request, frame_ids=request.frame_ids[part], slots=request.slots[part])


def _read_here(engine: Engine, request: Request) -> None:
    run_here(engine.plan([request]))
