"""Reading a batch a few blocks at a time, for callers that shrink each block before the next is built.

The whole batch is still planned at once, so no packet is decoded twice. A run pauses when it has given
what the current stage needs. A picture that a later stage needs too is held until then, unconverted.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from framefeed.engine.codecs import Picture
from framefeed.engine.deliver import Canvas
from framefeed.engine.engine import Engine
from framefeed.engine.plan import Target
from framefeed.engine.read import Reading, Request, Work
from framefeed.engine.store import FrameStore
from framefeed.threads import Job

Block: TypeAlias = tuple[Canvas, int]

MIN_HELD_PICTURES = 64


class _PausedWork:
    """A work whose pictures are handed out stage by stage."""

    def __init__(self, work: Work, stage_of: dict[Block, int]) -> None:
        self._work = work
        self._pictures = work.pictures()
        self._to_come = len(work.targets)
        self._held: dict[int, Picture] = {}
        self.needs: dict[int, dict[int, list[int]]] = defaultdict(dict)
        """By stage and frame, the slots to fill."""
        self._last_stage: dict[int, int] = {}
        canvas = work.request.canvas
        for frame_id, slots in work.targets.values():
            for slot in slots:
                stage = stage_of[canvas, slot // canvas.block_len]
                self.needs[stage].setdefault(frame_id, []).append(slot)
                self._last_stage[frame_id] = max(stage, self._last_stage.get(frame_id, 0))

    def held_spans(self) -> Iterator[tuple[int, int]]:
        """For each picture, the stage in which it comes out, and the last that needs it."""
        stages = sorted(self.needs)
        reached = list(accumulate((max(self.needs[stage]) for stage in stages), max))
        for frame_id, last in self._last_stage.items():
            yield stages[int(np.searchsorted(reached, frame_id))], last

    def deliver(self, stage: int) -> None:
        self._work.deliver_from(self._stage_pictures(stage))

    def _stage_pictures(self, stage: int) -> Iterator[tuple[Target, Picture]]:
        for frame_id, slots in sorted(self.needs[stage].items()):
            while frame_id not in self._held:
                target, picture = next(self._pictures)
                self._to_come -= 1
                self._held[target.frame_id] = picture
            yield Target(frame_id, slots), self._held[frame_id]
            if self._last_stage[frame_id] == stage:
                del self._held[frame_id]
        if not self._to_come:
            next(self._pictures, None)  # Lets the run check its last pictures, and free its decoder.


class StagedReading:
    """Yields the requests' blocks as they are finished, with at most two alive for each decode thread.

    The order depends on the requests alone, not on threads or caches. Take each block from its canvas
    and let go of it before asking for the next.
    """

    def __init__(self, engine: Engine, requests: list[Request], store: FrameStore | None) -> None:
        self._engine = engine
        self._requests = requests
        self._store = store
        self._width = engine.parallelism
        self._stages: list[tuple[Reading, list[Block], list[Callable[[], None]]]] = []
        self._job: Job | None = None
        # Blocks that share frames become neighbours.
        order: dict[Block, None] = {}
        for request in requests:
            slots = request.slots[np.argsort(request.frame_ids, kind="stable")]
            order.update({(request.canvas, b): None for b in (slots // request.canvas.block_len).tolist()})
        if order:
            self._plan(list(order))
        self._stages.reverse()

    def _plan(self, blocks: list[Block]) -> None:
        stage_of = {block: position // self._width for position, block in enumerate(blocks)}
        requests = []
        for request in self._requests:
            numbers = [number for canvas, number in blocks if canvas is request.canvas]
            mine = np.isin(request.slots // request.canvas.block_len, numbers)
            if mine.any():
                requests.append(
                    replace(request, frame_ids=request.frame_ids[mine], slots=request.slots[mine])
                )
        reading = self._engine.plan(requests, self._store)
        works, reading.works = [_PausedWork(work, stage_of) for work in reading.works], []
        count = stage_of[blocks[-1]] + 1
        change: Counter[int] = Counter()
        for work in works:
            for first, last in work.held_spans():
                change[first] += 1
                change[last] -= 1
        limit = max(MIN_HELD_PICTURES, 2 * self._width * max(canvas.block_len for canvas, _ in blocks))
        if max(accumulate(change[stage] for stage in range(count))) > limit:
            # Widely spread windows would hold most of the batch. Decoding some packets twice is the
            # lesser evil. One stage holds nothing, so this ends.
            middle = count // 2 * self._width
            self._plan(blocks[:middle])
            self._plan(blocks[middle:])
            return
        tasks: dict[int, list[Callable[[], None]]] = defaultdict(list)
        for work in works:
            for stage in work.needs:
                tasks[stage].append(partial(work.deliver, stage))
        for stage in range(count):
            self._stages.append((reading, blocks[stage * self._width :][: self._width], tasks[stage]))

    def start(self) -> None:
        """Begin the next stage, unless it has begun."""
        if self._job is None and self._stages:
            reading, _, tasks = self._stages[-1]
            self._job = reading.submit(tasks)

    def cancel(self) -> None:
        self._stages = []
        if self._job:
            self._job.cancel()

    def __iter__(self) -> Iterator[Block]:
        self.start()
        while self._job:
            self._job.wait()
            self._job = None
            blocks = self._stages.pop()[1]
            self.start()
            yield from blocks
