"""Runs the stages: from a batch's requests to pictures on their canvases."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.engine.codecs import CodecSource, Picture
from framefeed.engine.decode import MAX_REORDER, Cursor, DecodeError, Pass
from framefeed.engine.deliver import Canvas
from framefeed.engine.index import Packets, Stream
from framefeed.engine.plan import Run, Target, join_overlapping, plan_gops
from framefeed.engine.store import Loader, Shelf, WritableShelf, compact
from framefeed.errors import BadValueError, FramefeedError
from framefeed.threads import Job

KEPT_PER_WORK = 16
# While a cache has room, a GOP this short is finished, since its keyframe is nearly all of its cost.
SHORT_GOP = 4


@dataclass(frozen=True)
class Request:
    """These frames of one stream go to these slots of a canvas. Any order; duplicates are welcome."""

    stream: Stream
    frame_ids: IntArray
    canvas: Canvas
    slots: IntArray
    describe: Callable[[int], str] | None = None
    """What an error should call a slot, such as its episode and camera."""
    cursor: Cursor | None = None
    """Given when the caller reads in order: go on from it, and leave it where this read stops."""


class Reading:
    """The planned work of one batch."""

    def __init__(self, codecs: CodecSource, counters: Counters, parallelism: int) -> None:
        self.codecs = codecs
        self.counters = counters
        self.parallelism = parallelism
        self.stop = threading.Event()
        self.works: list[Work] = []

    def add(self, request: Request, shelf: Shelf | None) -> None:
        packets, starts = request.stream.locate(request.frame_ids)
        wanted = list(zip(starts, packets, request.slots.tolist(), request.frame_ids.tolist()))
        if kept := shelf.find(packets) if shelf else None:
            if isinstance(shelf, WritableShelf):  # The pool of a block shuffle is not a cache.
                self.counters._count_hits(len(kept))
            # Cached pictures depend on nothing, so they are one "GOP" that can be cut anywhere.
            (hits,) = plan_gops([(0, *place[1:]) for place in wanted if place[1] in kept])
            targets = list(hits.targets.items())
            for begin in range(0, len(targets), KEPT_PER_WORK):
                self.works.append(KeptWork(self, request, dict(targets[begin : begin + KEPT_PER_WORK]), kept))
            wanted = [place for place in wanted if place[1] not in kept]
        self.works += _decode_works(self, request, join_overlapping(plan_gops(wanted)), shelf)

    def start(self) -> Job:
        """Decode and deliver everything. The longest runs go first, so that threads finish together."""
        works, self.works = sorted(self.works, key=lambda work: -work.cost), []
        return self.submit([work.deliver for work in works])

    def submit(self, tasks: list[Callable[[], None]]) -> Job:
        return Job("decode", self.parallelism, tasks, self.stop)


class Work:
    """Some of a request's pictures, which one thread produces in one go."""

    cost = 0

    def __init__(self, reading: Reading, request: Request, targets: dict[int, Target]) -> None:
        self.request = request
        self.targets = targets
        self._counters = reading.counters
        self._stop = reading.stop

    def pictures(self) -> Iterator[tuple[Target, Picture]]:
        """Each target's picture, in display order."""
        raise NotImplementedError

    def deliver(self) -> None:
        self.deliver_from(self.pictures())

    def deliver_from(self, pictures: Iterator[tuple[Target, Picture]]) -> None:
        request, counters = self.request, self._counters
        counters._count_decoding(1)
        try:
            for target, picture in pictures:
                try:
                    request.canvas.put(picture, request.stream.orientation, target.slots)
                except FramefeedError as error:
                    raise self._named(error.within(self._frame_name(target)), target) from None
        finally:
            counters._count_decoding(-1)

    def _frame_name(self, target: Target) -> str:
        return f"{self.request.stream.name}, frame {target.frame_id}"

    def _named(self, error: FramefeedError, target: Target) -> FramefeedError:
        describe = self.request.describe
        return error.within(describe(target.slots[0])) if describe else error


class DecodeWork(Work):
    def __init__(
        self,
        reading: Reading,
        request: Request,
        run: Run,
        shelf: Shelf | None,
        decode_pass: Pass,
        fetch: Callable[[], Packets],
        stay_open: bool,
    ) -> None:
        super().__init__(reading, request, run.targets)
        self.cost = run.stop_packet - decode_pass.stop_packet
        self._run = run
        self._shelf = shelf
        self._pass = decode_pass
        self._fetch = fetch
        self._stay_open = stay_open

    def pictures(self) -> Iterator[tuple[Target, Picture]]:
        request, run, targets = self.request, self._run, self.targets
        shelf = self._shelf if isinstance(self._shelf, WritableShelf) and self._shelf.has_room() else None
        receipts = []
        try:
            self._pass.add(self._fetch(), request.stream.leading_packets(run.first_packet, run.stop_packet))
            known = shelf.find(list(range(run.first_packet, run.stop_packet))) if shelf else {}
            for packet, picture in self._pass.pictures(
                targets, self._stop, everything=shelf is not None, stay_open=self._stay_open
            ):
                if shelf and packet not in known:
                    picture = compact(picture, request.canvas.pixels, request.stream.orientation)
                    if (receipt := shelf.write(packet, picture)) is not None:
                        receipts.append(receipt)
                if packet in targets:
                    yield targets[packet], picture
        except DecodeError as error:
            target = targets[min((p for p in targets if p >= error.packet), default=max(targets))]
            message = (
                f"{self._frame_name(target)} cannot be decoded. At packet {error.packet}, {error}. "
                "Copy or encode the file again, or leave this part of it out."
            )
            raise self._named(BadValueError(message), target) from None
        except FramefeedError as error:
            raise self._named(error, next(iter(targets.values()))) from error.__cause__
        if shelf:
            shelf.publish(receipts)
        if self._stay_open and request.cursor:
            request.cursor.park(self._pass)


class KeptWork(Work):
    def __init__(
        self, reading: Reading, request: Request, targets: dict[int, Target], loaders: dict[int, Loader]
    ) -> None:
        super().__init__(reading, request, targets)
        self._loaders = loaders
        self._codecs = reading.codecs

    def pictures(self) -> Iterator[tuple[Target, Picture]]:
        # Loading borrows memory and copies nothing. Done in one go, it leaves little Python between the
        # conversions, where threads would queue for the interpreter.
        loaded = [(target, self._loaders[packet]()) for packet, target in self.targets.items()]
        for target, picture in sorted(loaded, key=lambda pair: pair[0].frame_id):
            if picture is not None:
                yield target, picture
            else:
                yield from self._decoded(target)

    def _decoded(self, target: Target) -> Iterator[tuple[Target, Picture]]:
        self._counters._count_hits(-1)
        again = Reading(self._codecs, self._counters, 1)
        again.stop = self._stop
        frame_ids = np.full(len(target.slots), target.frame_id)
        again.add(replace(self.request, frame_ids=frame_ids, slots=np.array(target.slots)), None)
        return again.works.pop().pictures()


def _decode_works(reading: Reading, request: Request, runs: list[Run], shelf: Shelf | None) -> list[Work]:
    if not runs:
        return []
    new_pass = partial(Pass, reading.codecs.for_stream(request.stream), reading.counters)
    passes = [new_pass(run.first_packet) for run in runs]
    if isinstance(shelf, WritableShelf) and shelf.has_room():
        for run in runs:
            if run.stop_packet - run.first_packet < SHORT_GOP:
                gop = request.stream.gop(run.targets[run.stop_packet - 1].frame_id)
                if gop.stop_packet - gop.first_packet <= SHORT_GOP:
                    run.stop_packet = max(run.stop_packet, gop.stop_packet)
    if request.cursor:
        parked = request.cursor.take()
        if parked and parked.can_give(runs[0].first_packet, runs[0].targets):
            passes[0] = parked
        last = runs[-1]
        gop = request.stream.gop(max(target.frame_id for target in last.targets.values()))
        last.stop_packet = max(last.stop_packet, min(gop.stop_packet, last.stop_packet + MAX_REORDER))
        # A pass that was parked further on has those packets already.
        runs[0].stop_packet = max(runs[0].stop_packet, passes[0].stop_packet)
    fetches = request.stream.fetch([(one.stop_packet, run.stop_packet) for one, run in zip(passes, runs)])
    return [
        DecodeWork(reading, request, run, shelf, one, fetch, bool(request.cursor) and run is runs[-1])
        for run, one, fetch in zip(runs, passes, fetches)
    ]
