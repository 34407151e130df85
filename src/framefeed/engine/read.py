"""Runs the stages: from a batch's requests to pictures on their canvases."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.engine.codec_pool import CodecSource
from framefeed.engine.codecs import Picture
from framefeed.engine.decode import MAX_REORDER, Cursor, DecodeError, Pass
from framefeed.engine.deliver import Canvas
from framefeed.engine.index import Packets, Stream
from framefeed.engine.plan import Runs, group_edges, plan_runs, plan_targets
from framefeed.engine.store import FrameStore, Load, Shelf, compact, shelf_name
from framefeed.errors import BadValueError, FramefeedError
from framefeed.executor import claimed
from framefeed.pixels import kernel

if TYPE_CHECKING:
    from framefeed.pixels._kernel import Job

KEPT_PER_STEP = 16
# While a cache has room, a GOP this short is finished, since its keyframe is nearly all of its cost.
SHORT_GOP = 4
# An epoch will come back for the rest of any GOP, so it finishes all but the very longest.
LONG_GOP = 1024

Step = Callable[[], None]
"""What one thread does in one go."""


@dataclass(frozen=True)
class Request:
    """These frames of one stream go to these slots of a canvas. Any order; duplicates are welcome."""

    stream: Stream
    frame_ids: IntArray
    canvas: Canvas
    slots: IntArray
    describe: Callable[[int], tuple[int, str]] | None = None
    """A slot's episode and camera, for errors."""
    cursor: Cursor | None = None
    """Given when the caller reads in order: go on from it, and leave it where this read stops."""


@dataclass(frozen=True)
class Stores:
    """Where decoded frames may be found. A frame that is in neither is decoded."""

    cache: FrameStore | None = None
    held: FrameStore | None = None
    finish_gops: int = SHORT_GOP
    """While the cache has room, GOPs of up to this many packets are decoded whole, and kept."""


NO_STORES = Stores()


class Read:
    """The plan of some requests, and the steps that carry it out."""

    def __init__(
        self, codecs: CodecSource, counters: Counters, requests: Sequence[Request], stores: Stores
    ) -> None:
        self._codecs, self._counters, self._requests, self._stores = codecs, counters, requests, stores
        packets, starts = zip(*(request.stream.locate(request.frame_ids) for request in requests))
        facts = starts, packets, [each.frame_ids for each in requests], [each.slots for each in requests]
        self._targets = targets = plan_targets(
            np.arange(len(requests)).repeat([len(each) for each in packets]),
            *(np.concatenate(fact, dtype=np.int64) for fact in facts),
        )
        has_store = stores.cache or stores.held
        self._shelves = (
            [shelf_name(each.stream, each.canvas.pixels) for each in requests] if has_store else []
        )
        # Threads look at one value at a time, for which lists are quicker.
        self._request_of, self._packet_of = targets.request.tolist(), targets.packet.tolist()
        self._slot_edges, self._slots = targets.slot_edges.tolist(), targets.slots.tolist()

    def steps(self, *, with_kept: bool = True) -> list[Step]:
        """The longest first, so that threads finish together. This announces their reads to storage."""
        targets, kept = self._targets, list[Step]()
        missing = np.arange(len(targets.packet))
        for store in (self._stores.held, self._stores.cache):
            if store is not None and len(missing):
                is_found, load = store.find(self._shelves, targets.request[missing], targets.packet[missing])
                places = is_found.nonzero()[0]
                if with_kept:
                    found, is_cache = (
                        list(zip(missing[places].tolist(), places.tolist())),
                        store is self._stores.cache,
                    )
                    for begin in range(0, len(found), KEPT_PER_STEP):
                        kept.append(
                            partial(self._deliver_kept, found[begin : begin + KEPT_PER_STEP], load, is_cache)
                        )
                missing = missing[~is_found]
        return self._decode_steps(missing, self._stores.cache) + kept

    def _decode_steps(self, chosen: IntArray, cache: FrameStore | None) -> list[Step]:
        if not len(chosen):
            return []
        runs = plan_runs(self._targets, chosen)
        numbers, edges = chosen.tolist(), runs.edges.tolist()
        steps: list[Step] = []
        for begin, end in pairwise(group_edges(runs.request).tolist()):
            number = int(runs.request[begin])
            request, shelf = self._requests[number], cache.shelf(self._shelves[number]) if cache else None
            firsts, stops = runs.first_packet[begin:end].tolist(), runs.stop_packet[begin:end].tolist()
            wanted = [numbers[a:b] for a, b in pairwise(edges[begin : end + 1])]
            if shelf:
                stops = list(
                    map(partial(self._further, request, whole=self._stores.finish_gops), wanted, stops)
                )
            new_pass = partial(Pass, self._codecs.for_stream(request.stream), self._counters)
            passes, stays_open = list(map(new_pass, firsts)), [False] * len(firsts)
            if request.cursor:
                parked = request.cursor.take()
                if parked and parked.can_give(firsts[0], [self._packet_of[target] for target in wanted[0]]):
                    passes[0] = parked
                elif parked:
                    parked.close()
                stops[-1], stays_open[-1] = (
                    self._further(request, wanted[-1], stops[-1], more=MAX_REORDER),
                    True,
                )
                # A pass that was parked further on has those packets already.
                stops[0] = max(stops[0], passes[0].stop_packet)
            fetches = request.stream.fetch([(one.stop_packet, stop) for one, stop in zip(passes, stops)])
            steps += map(
                partial(partial, self._decode, request, shelf),
                firsts,
                stops,
                wanted,
                passes,
                fetches,
                stays_open,
            )
        return [steps[run] for run in _longest_first(runs)]

    def _further(
        self, request: Request, wanted: list[int], stop: int, *, whole: int = 0, more: int = 0
    ) -> int:
        """Where a run stops that finishes a GOP of up to `whole` packets, or else goes `more` into it."""
        gop = request.stream.gop(int(self._targets.frame_id[wanted].max()))
        is_short = gop.stop_packet - gop.first_packet <= whole
        return max(stop, gop.stop_packet if is_short else min(gop.stop_packet, stop + more))

    def _decode(
        self,
        request: Request,
        shelf: Shelf | None,
        first: int,
        stop: int,
        targets: list[int],
        decode_pass: Pass,
        fetch: Callable[[], Packets],
        stay_open: bool,
    ) -> None:
        wanted = {self._packet_of[target]: target for target in targets}
        shelf = shelf if shelf and shelf.has_room() else None
        # Batches in flight may need the same GOP. One decodes it, and the others then find it in the cache.
        with claimed(shelf.key(first)) if shelf else nullcontext():
            if shelf:
                is_known, load = shelf.find(np.arange(first, stop))
                known = set((first + is_known.nonzero()[0]).tolist())
                if known.issuperset(wanted):
                    return self._deliver_kept(
                        [(t, packet - first) for packet, t in wanted.items()], load, True
                    )
            receipts, at_fault = [], None
            self._counters._count_decoding(1)
            try:
                decode_pass.add(fetch(), request.stream.leading_packets(first, stop))
                for packet, picture in decode_pass.pictures(
                    wanted, everything=bool(shelf), stay_open=stay_open
                ):
                    at_fault = wanted.get(packet)
                    if shelf and packet not in known:
                        picture = compact(picture, request.canvas.pixels, request.stream.orientation)
                        receipts.append(shelf.write(packet, picture))
                    if at_fault is not None:
                        kernel.render(self._begin_put(at_fault, picture))
                    at_fault = None
            except DecodeError as error:
                target = wanted[min((p for p in wanted if p >= error.packet), default=max(wanted))]
                message = (
                    f"{self._frame_name(target)} cannot be decoded. At packet {error.packet}, {error}. "
                    "Copy or encode the file again, or leave this part of it out."
                )
                raise self._named(BadValueError(message), target) from None
            except FramefeedError as error:
                if at_fault is None:
                    raise self._named(error, targets[0]) from error.__cause__
                raise self._named(error.within(self._frame_name(at_fault)), at_fault) from None
            finally:
                self._counters._count_decoding(-1)
            if shelf:
                shelf.publish(receipts)
        if stay_open and request.cursor:
            request.cursor.park(decode_pass)

    def _deliver_kept(self, found: Iterable[tuple[int, int]], load: Load, is_cache: bool) -> None:
        """`found` has each target, and what to load for it."""
        loaded = [(target, load(place)) for target, place in found]
        damaged = [target for target, picture in loaded if picture is None]
        self._counters._count_hits(is_cache * (len(loaded) - len(damaged)))
        jobs = []
        for target, picture in loaded:
            try:
                if picture is not None:
                    jobs += self._begin_put(target, picture)
            except FramefeedError as error:
                raise self._named(error.within(self._frame_name(target)), target) from None
        kernel.render(jobs)
        if damaged:
            for step in self._decode_steps(np.array(damaged), None):
                step()

    def _begin_put(self, target: int, picture: Picture) -> "list[Job]":
        request: Request = self._requests[self._request_of[target]]
        slots = self._slots[self._slot_edges[target] : self._slot_edges[target + 1]]
        return request.canvas.begin_put(picture, request.stream.orientation, slots)

    def _frame_name(self, target: int) -> str:
        return (
            f"{self._requests[self._request_of[target]].stream.name}, frame {self._targets.frame_id[target]}"
        )

    def _named(self, error: FramefeedError, target: int) -> FramefeedError:
        describe = self._requests[self._request_of[target]].describe
        return error.at(*describe(self._slots[self._slot_edges[target]])) if describe else error


def _longest_first(runs: Runs) -> list[int]:
    order: list[int] = (runs.first_packet - runs.stop_packet).argsort(kind="stable").tolist()
    return order
