"""The engine, which takes requests for frames through the stages: plan, fetch, decode and convert.

`Engine` is what readers call. It makes a `Read` of their requests, and the executor runs its steps.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, one_of, whole_number
from framefeed.codecs.decoder import CodecSource
from framefeed.codecs.stream import RENUMBERED, Packets, ReindexedError, Stream
from framefeed.counters import Counters
from framefeed.engine.decode import MAX_REORDER, CodecPool, Cursor, DecodeError, RunDecoder
from framefeed.engine.plan import Runs, Targets, group_edges, plan_runs, plan_targets
from framefeed.engine.store import (
    FrameStore,
    HeldFrames,
    Load,
    Partition,
    RawFrames,
    Reservation,
    partition_key,
)
from framefeed.errors import BadValueError, FramefeedError
from framefeed.executor import (
    URGENT,
    Job,
    ThreadPool,
    call,
    claimed,
    default_parallelism,
    giving_way,
    run_here,
)
from framefeed.gpu import open_backend
from framefeed.pixels import kernel
from framefeed.pixels.augmented import AugmentedOutput
from framefeed.pixels.compact import MarkedPlanes, compact
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.draws import Draws
from framefeed.pixels.levels import LevelsOutput
from framefeed.pixels.output import ArrayOutput, BufferPool, OutputBuffer, process_buffers
from framefeed.pixels.picture import Picture
from framefeed.process import ProcessLocal

if TYPE_CHECKING:
    from framefeed.gpu.device import Device
    from framefeed.pixels._kernel import Job as KernelJob

# Idle decoders belong to the process, so a thousand open videos hold no more than one.
_codecs = ProcessLocal(lambda: CodecPool(default_parallelism()))
KEPT_PER_STEP = 16
# While a cache has room, a GOP this short is finished, since its keyframe is nearly all of its cost.
SHORT_GOP = 4
# An epoch will come back for the rest of any GOP, so it finishes all but the very longest.
LONG_GOP = 1024

Step = Callable[[], None]
"""What one thread does in one go."""


_WAITERS = ThreadPool("held", 256)


@dataclass(frozen=True)
class _LateStep:
    """Delivers frames that another batch is decoding. If it runs before they are there, it decodes them."""

    wait: Callable[[], None]
    deliver: Step

    def __call__(self) -> None:
        self.deliver()


@dataclass(frozen=True)
class Request:
    """These frames of one stream go to these slots of an output. Any order; duplicates are welcome."""

    stream: Stream
    frame_ids: IntArray
    output: OutputBuffer
    slots: IntArray
    describe: Callable[[int], tuple[int, str]] | None = None
    """A slot's episode and camera, for errors."""
    cursor: Cursor | None = None
    """Given when the caller reads in order: go on from it, and leave it where this read stops."""
    cache: FrameStore | None = None


class LookAheadStore(Protocol):
    def exchange(
        self, requests: Sequence[Request], keys: Sequence[str], targets: Targets, chosen: IntArray
    ) -> HeldFrames | None:
        """Look these targets up, and reserve room for frames in the GOPs of those that must be decoded."""


@dataclass(frozen=True)
class Stores:
    """Where decoded frames may be found, besides a request's cache. A frame that is in none is decoded."""

    held: FrameStore | None = None
    finish_gops: int = SHORT_GOP
    """While the cache has room, GOPs of up to this many packets are decoded whole, and kept."""
    ahead: LookAheadStore | None = None


NO_STORES = Stores()


class Engine:
    """One reader's settings and counters. Thread-safe, fork-safe and pickles."""

    def __init__(
        self,
        decode_parallelism: int | None,
        counters: Counters,
        device: Any = "cpu",
        hardware_decode: str = "auto",
        outputs: BufferPool | None = None,
    ) -> None:
        """`outputs` gives outputs their memory, in place of the process's own pool."""
        one_of("hardware_decode", hardware_decode, "auto", "require", "off")
        if decode_parallelism is not None:
            decode_parallelism = whole_number("decode_parallelism", decode_parallelism, 1)
        self._parallelism, self.hardware_decode = decode_parallelism, hardware_decode
        self._outputs = outputs
        self.counters = counters
        self._gpu = open_backend(device, hardware_decode)

    def another(self, decode_parallelism: int | None) -> "Engine":
        """One on the same device, with counters and routes of its own."""
        engine = Engine(decode_parallelism, Counters())
        engine.hardware_decode, engine._gpu = self.hardware_decode, self._gpu and self._gpu.another()
        return engine

    def default_to_one_core(self) -> None:
        """Decode on one core from now on, unless the user chose a parallelism."""
        self._parallelism = self._parallelism or 1

    @property
    def device(self) -> "Device | None":
        """None on the CPU."""
        return self._gpu.device if self._gpu else None

    @property
    def may_use_nvdec(self) -> bool:
        """If so, only this process can decode for it."""
        return bool(self._gpu and not self._gpu.why_cpu)

    def choose_route(self, first_streams: Callable[[], Sequence[Stream]]) -> None:
        """On a GPU, settle whether a dataset may use NVDEC, from the first stream of each camera."""
        if self._gpu:
            self._gpu.choose_for_dataset(first_streams)

    def note_cpu_routes(self, names: Iterable[str]) -> None:
        """Add streams to `decode_routes` that a helper may have decoded."""
        if self._gpu:
            self._gpu.note_cpu_routes(names)

    @property
    def decode_routes(self) -> dict[str, str]:
        return self._gpu.routes.copy() if self._gpu else {}

    @property
    def parallelism(self) -> int:
        if self._parallelism:
            return self._parallelism
        return self._gpu.limit_threads(default_parallelism()) if self._gpu else default_parallelism()

    @property
    def codecs(self) -> CodecSource:
        return self._gpu.codecs(_codecs.get()) if self._gpu else _codecs.get()

    def output(self, pixels: PixelFormat, block_len: int, draws: Draws | None = None) -> OutputBuffer:
        """Pictures can be put on it only if `draws` goes with any `augment` in `pixels`."""
        if self._gpu:
            return self._gpu.output(self.upload_output(pixels, block_len, draws), draws)
        return self._array_output(pixels, block_len, draws)

    def upload_output(self, pixels: PixelFormat, block_len: int, draws: Draws | None) -> LevelsOutput:
        """An output in host memory, whose blocks the caller sends to a GPU. It takes nothing from NVDEC."""
        return LevelsOutput(pixels, partial(self._array_output, block_len=block_len, draws=draws))

    def routed(self, output: OutputBuffer, stream: Stream) -> OutputBuffer:
        """The same output, whose `pixels` are the form in which this stream's frames are kept."""
        return self._gpu.routed(output, stream) if self._gpu else output

    def _array_output(self, pixels: PixelFormat, block_len: int, draws: Draws | None) -> ArrayOutput:
        buffers = self._outputs or process_buffers.get()
        if draws:
            return AugmentedOutput(pixels, block_len, buffers, draws)
        return ArrayOutput(pixels, block_len, buffers)

    @property
    def thread_pool(self) -> ThreadPool:
        return ThreadPool("decode", self.parallelism)

    def plan(
        self, requests: Sequence[Request], stores: Stores = NO_STORES, *, with_kept: bool = True
    ) -> list[Step]:
        """Plan the requests and announce their reads to storage. Nothing is decoded yet."""
        if self._gpu:
            requests = [replace(each, output=self.routed(each.output, each.stream)) for each in requests]
        by_cache = defaultdict(list)
        for request in requests:
            by_cache[request.cache].append(request)
        reads = (Read(self.codecs, self.counters, each, stores) for each in by_cache.values())
        return [step for read in reads for step in read.steps(with_kept=with_kept)]

    def start(self, steps: list[Step], priority: int = URGENT) -> Job[None]:
        if not (late := [step for step in steps if type(step) is _LateStep]):
            return Job(self.thread_pool, operator.call, steps, priority)
        first = Job(self.thread_pool, operator.call, [s for s in steps if type(s) is not _LateStep], priority)

        def finish() -> None:  # It waits outside the decode threads, which the other batch may need.
            first.wait()
            for step in late:
                step.wait()
            Job(self.thread_pool, operator.call, [step.deliver for step in late], priority).wait()

        return call(_WAITERS, finish, priority, first)

    def read(self, requests: Sequence[Request], stores: Stores = NO_STORES) -> None:
        self.start(self.plan(requests, stores)).wait()


class Read:
    """The plan of some requests that have one cache or none, and the steps that carry it out."""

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
        has_store = requests[0].cache or stores.held or stores.ahead
        self._keys = [partition_key(each.stream, each.output.pixels) for each in requests if has_store]
        self._has_marks = any(each.stream.marks_frames for each in requests if has_store)
        # Threads look at one value at a time, for which lists are quicker.
        self._request_of, self._packet_of = targets.request.tolist(), targets.packet.tolist()
        self._slot_edges, self._slots = targets.slot_edges.tolist(), targets.slots.tolist()

    def steps(self, *, with_kept: bool = True) -> list[Step]:
        """The longest first, so that threads finish together. This announces their reads to storage."""
        targets, cache, kept = self._targets, self._requests[0].cache, list[Step]()
        missing, self._with_kept = np.arange(len(targets.packet)), with_kept
        for store in (self._stores.held, cache or (self._raw_frames() if with_kept else None)):
            if store is not None and len(missing):
                is_found, load = store.find(self._keys, targets.request[missing], targets.packet[missing])
                for found in _in_steps(missing, is_found) if with_kept else ():
                    kept.append(partial(self._deliver_kept, found, load, store is cache))
                missing = missing[~is_found]
        if cache is not None and len(missing):
            missing = self._find_released(cache, missing, kept)
        ahead = self._stores.ahead if len(missing) else None
        # A cache that has room keeps all that look-ahead could.
        if ahead and cache and cache.partition(self._keys[targets.request[missing[0]]]):
            ahead = None
        if not (ahead and (held := ahead.exchange(self._requests, self._keys, targets, missing))):
            return self._decode_steps(missing, cache) + kept
        for found in _in_steps(missing, held.is_found & ~held.is_late) if with_kept else ():
            kept.append(partial(self._deliver_kept, found, held.load, False))
        for found in _in_steps(missing, held.is_late):
            kept.append(_LateStep(held.wait, partial(self._deliver_kept, found, held.load, False)))
        return self._decode_steps(missing[~held.is_found], cache, held.reservations) + kept

    def _raw_frames(self) -> RawFrames | None:
        streams = [
            each.stream if each.stream.is_raw and not each.output.pixels.is_resized else None
            for each in self._requests
        ]
        return RawFrames(streams, self._counters) if any(each is not None for each in streams) else None

    def _find_released(self, cache: FrameStore, missing: IntArray, kept: list[Step]) -> IntArray:
        """Add steps for the frames that an earlier release stored, and give the rest.

        See Note [Verified indexes].
        """
        targets, requests = self._targets, self._requests
        has_past = np.array([each.stream.released_identity is not None for each in requests])
        asked = missing[has_past[targets.request[missing]]]
        if not len(asked):
            return missing
        partitions = [partition_key(each.stream, each.output.pixels, released=True) for each in requests]
        is_found, load = cache.find(partitions, targets.request[asked], targets.packet[asked])
        if not is_found.any():
            return missing
        for found in _in_steps(asked, is_found) if self._with_kept else ():
            vouchers: list[Callable[[], bool]] = []
            for number, group in groupby((target for target, _ in found), self._request_of.__getitem__):
                spans = [(int(targets.start[target]), self._packet_of[target] + 1) for target in group]
                vouchers += requests[number].stream.vouch(spans)
            kept.append(partial(self._deliver_released, found, load, vouchers))
        return np.setdiff1d(missing, asked[is_found])

    def _deliver_released(
        self, found: list[tuple[int, int]], load: Load, vouchers: list[Callable[[], bool]]
    ) -> None:
        sound, again = [], []
        for (target, place), vouch in zip(found, vouchers):
            try:
                sound.append((target, place if giving_way(vouch) else -1))
            except ReindexedError:
                again.append(target)
            except FramefeedError as error:
                raise self._named(error, target) from error.__cause__
        self._deliver_kept(sound, lambda place: None if place < 0 else load(place), True)
        self._read_again(again)

    def _read_again(self, targets: list[int]) -> None:
        """Here and now, from the streams that have taken the place of theirs."""
        for number, group in groupby(targets, self._request_of.__getitem__):
            places = [(t, place) for t in group for place in range(*self._slot_edges[t : t + 2])]
            chosen, slots = np.array(places).T
            request = replace(
                self._requests[number],
                stream=self._requests[number].stream.current(),
                frame_ids=self._targets.frame_id[chosen],
                slots=self._targets.slots[slots],
                cursor=None,
            )
            read = Read(self._codecs, self._counters, [request], self._stores)
            run_here(read.steps(with_kept=self._with_kept))

    def _runs(self, chosen: IntArray) -> Runs:
        """Requests that need the same GOP, as one camera under two names does, share the first one's run."""
        targets, requests = self._targets, self._requests
        names = self._keys if requests[0].cache else [each.stream.identity for each in requests]
        if len(set(names)) == len(names):
            return plan_runs(targets, chosen)
        first_request = dict[tuple[str, int], int]()
        gops = zip(targets.request[chosen].tolist(), targets.start[chosen].tolist())
        shared = targets.request.copy()
        shared[chosen] = [first_request.setdefault((names[number], start), number) for number, start in gops]
        order = np.lexsort((targets.packet[chosen], targets.start[chosen], shared[chosen]))
        return plan_runs(targets._replace(request=shared), chosen[order])

    def _decode_steps(
        self,
        chosen: IntArray,
        cache: FrameStore | None,
        reservations: dict[tuple[str, int], Reservation] | None = None,
    ) -> list[Step]:
        if not len(chosen):
            return []
        runs = self._runs(chosen)
        starts = self._targets.start.tolist() if reservations else []
        numbers, edges = runs.chosen.tolist(), runs.edges.tolist()
        steps: list[Step] = []
        for begin, end in pairwise(group_edges(runs.request).tolist()):
            number = int(runs.request[begin])
            request = self._requests[number]
            partition = cache.partition(self._keys[number]) if cache else None
            firsts, stops = runs.first_packet[begin:end].tolist(), runs.stop_packet[begin:end].tolist()
            wanted = [numbers[a:b] for a, b in pairwise(edges[begin : end + 1])]
            if partition:
                whole = self._stores.finish_gops
                stops = [self._further(request, *run, whole=whole) for run in zip(wanted, stops)]
            reserved: list[list[Reservation]] = [[] for _ in firsts]
            for n, own in enumerate(wanted) if reservations and not partition else ():
                for start in {starts[target] for target in own}:
                    if reservations and (each := reservations.pop((request.stream.identity, start), None)):
                        reserved[n].append(each)
                        stops[n] = max(stops[n], max(each.packets) + 1)
            new_decoder = partial(RunDecoder, self._codecs.for_stream(request.stream), self._counters)
            decoders, stays_open = list(map(new_decoder, firsts)), [False] * len(firsts)
            if request.cursor:
                parked = request.cursor.take()
                if parked and parked.can_give(firsts[0], [self._packet_of[target] for target in wanted[0]]):
                    decoders[0] = parked
                elif parked:
                    parked.close()
                stops[-1] = self._further(request, wanted[-1], stops[-1], more=MAX_REORDER)
                stays_open[-1] = True
                # A decoder that was parked further on has those packets already.
                stops[0] = max(stops[0], decoders[0].stop_packet)
            fetches = request.stream.fetch([(one.stop_packet, stop) for one, stop in zip(decoders, stops)])
            for run in zip(firsts, stops, wanted, decoders, fetches, stays_open, reserved):
                steps.append(partial(self._decode, request, partition, *run))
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
        partition: Partition | None,
        first: int,
        stop: int,
        targets: list[int],
        decoder: RunDecoder,
        fetch: Callable[[], Packets],
        stay_open: bool,
        reserved: list[Reservation],
    ) -> None:
        wanted: dict[int, list[int]] = {}
        for target in targets:
            wanted.setdefault(self._packet_of[target], []).append(target)
        also = {packet: each for each in reserved for packet in each.packets}
        partition = partition if partition and partition.has_room() else None
        # Batches in flight may need the same GOP. One decodes it, and the others then find it in the cache.
        with claimed(partition.key(first)) if partition else nullcontext():
            if partition:
                is_known, load = partition.find(np.arange(first, stop))
                known = set((first + is_known.nonzero()[0]).tolist())
                if known.issuperset(wanted):
                    return self._deliver_kept([(t, self._packet_of[t] - first) for t in targets], load, True)
            receipts, at_fault, is_stale, is_in_doubt = [], None, False, False
            self._counters._count_decoding(1)
            try:
                decoder.add(giving_way(fetch), request.stream.leading_packets(first, stop))
                for packet, picture in decoder.pictures(
                    wanted, everything=bool(partition), stay_open=stay_open, also=also
                ):
                    own = wanted.get(packet, ())
                    at_fault = own[0] if own else None
                    if partition and packet not in known:
                        picture = compact(picture, request.output.pixels, request.stream.orientation)
                        if request.stream.marks_frames and isinstance(picture, np.ndarray):
                            picture = picture.view(MarkedPlanes)
                        receipts.append(partition.write(packet, picture))
                    forms = packet in also and also[packet].write(packet, picture, request.stream.orientation)
                    for at_fault in own:
                        form = (
                            forms.get(self._keys[self._request_of[at_fault]], picture) if forms else picture
                        )
                        kernel.render(self._begin_put(at_fault, form))
                    at_fault = None
            except DecodeError as error:
                target = wanted[min((p for p in wanted if p >= error.packet), default=max(wanted))][0]
                if partition or also or len(self._by_gop(targets)) > 1:
                    is_in_doubt = True
                elif error.kind == "cut_short" or not request.stream.blames_index(first):
                    raise self._named(self._undecodable(target, error), target) from None
                else:
                    receipts, is_stale = [], True
            except ReindexedError:
                is_stale = True
            except FramefeedError as error:
                if at_fault is not None:
                    raise self._named(error.within(self._frame_name(at_fault)), at_fault) from None
                is_shared = partition or also or len(self._by_gop(targets)) > 1
                if not (is_shared and isinstance(error, BadValueError) and error.kind != RENUMBERED):
                    raise self._named(error, targets[0]) from error.__cause__
                is_in_doubt = True
            finally:
                self._counters._count_decoding(-1)
            if partition and not is_in_doubt:
                partition.publish(receipts)
        for each in reserved:
            each.settle(not (is_stale or is_in_doubt or decoder.met_damage))
        if is_in_doubt:  # The damage may lie in a packet that only a store wanted, or only another GOP.
            for gop in self._by_gop(targets):
                run_here(self._decode_steps(gop, None))
        elif is_stale:
            self._read_again(sorted(targets))
        elif stay_open and request.cursor:
            request.cursor.park(decoder)

    def _by_gop(self, targets: list[int]) -> list[IntArray]:
        chosen = np.sort(targets)
        starts = self._targets.start[chosen]
        return [chosen[starts == start] for start in np.unique(starts)]

    def _deliver_kept(self, found: Iterable[tuple[int, int]], load: Load, is_cache: bool) -> None:
        """`found` has each target, and what to load for it."""
        loaded = [(target, load(place)) for target, place in found]
        if is_cache and self._has_marks:
            loaded = [(target, each if self._is_usable(target, each) else None) for target, each in loaded]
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
            run_here(self._decode_steps(np.array(damaged), None))

    def _is_usable(self, target: int, cached: Picture | None) -> bool:
        """See Note [Marked frames]. An error here is met again, and reported, as the frame is decoded."""
        stream: Stream = self._requests[self._request_of[target]].stream
        packet = self._packet_of[target]
        if cached is None or isinstance(cached, MarkedPlanes) or not stream.marks_frames:
            return True
        with suppress(FramefeedError):
            return stream.vouch([(packet, packet + 1)])[0]()
        return False

    def _begin_put(self, target: int, picture: Picture) -> "list[KernelJob]":
        request: Request = self._requests[self._request_of[target]]
        slots = self._slots[self._slot_edges[target] : self._slot_edges[target + 1]]
        return request.output.begin_put(picture, request.stream.orientation, slots)

    def _undecodable(self, target: int, error: DecodeError) -> BadValueError:
        mend = "Copy the file again" if error.kind == "cut_short" else "Replace the file with a sound one"
        return BadValueError(
            f"{self._frame_name(target)} cannot be decoded. At packet {error.packet}, {error}.",
            kind=error.kind,
            file=self._requests[self._request_of[target]].stream.file,
            remedy=f"{mend}, or leave this part of it out.",
        )

    def _frame_name(self, target: int) -> str:
        return (
            f"{self._requests[self._request_of[target]].stream.name}, frame {self._targets.frame_id[target]}"
        )

    def _named(self, error: FramefeedError, target: int) -> FramefeedError:
        describe = self._requests[self._request_of[target]].describe
        return error.at(*describe(self._slots[self._slot_edges[target]])) if describe else error


def _in_steps(targets: IntArray, is_found: NDArray[np.bool_]) -> list[list[tuple[int, int]]]:
    """The targets that were found, each with its place among all, a step's worth at a time."""
    places = is_found.nonzero()[0]
    found = list(zip(targets[places].tolist(), places.tolist()))
    return [found[begin : begin + KEPT_PER_STEP] for begin in range(0, len(found), KEPT_PER_STEP)]


def _longest_first(runs: Runs) -> list[int]:
    order: list[int] = (runs.first_packet - runs.stop_packet).argsort(kind="stable").tolist()
    return order
