"""One batch in the process that decodes it: from rows to plain arrays, with or without damaged samples."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from framefeed import cgroups
from framefeed.arguments import IntArray
from framefeed.codecs.stream import RENUMBERED
from framefeed.engine.engine import Engine, Request, Step, Stores
from framefeed.engine.held import Held, Hold
from framefeed.errors import BadValueError, FramefeedError, MissingFileError, UnavailableError, errors_at
from framefeed.executor import URGENT, Job
from framefeed.loader.look_ahead import BatchLookAhead
from framefeed.pixels.output import OutputBuffer
from framefeed.pixels.picture import UPRIGHT, Orientation, Picture
from framefeed.samples.indices import BatchIndices
from framefeed.samples.samples import Blank, CameraWindows, Samples

# Smaller batches are not compared with the machine's memory, since that takes a while.
_LARGE_BYTES = 1 << 29


class OutputSpec(NamedTuple):
    """How a batch's pictures are wanted."""

    collated: bool
    """As one array for each camera, or else as one for each sample."""
    staged: frozenset[str]
    """The cameras whose windows are converted a few at a time, for a transform to shrink."""
    hold_bytes: int
    """The most of their frames to hold at once."""
    is_uploaded: bool
    """Whether the CPU converts them all for a GPU, which makes their floats."""


class Decoded(NamedTuple):
    columns: dict[str, Any]
    pictures: dict[str, Any]
    """Of the cameras that are not staged."""
    stages: int
    faults: Mapping[int, FramefeedError] = {}
    """By position, why each sample that is not in it was left out."""
    streams: Collection[str] = ()
    """If it is to be uploaded, the names of its streams, for `decode_routes`."""


Stage = list[tuple[str, int, Any]]
"""Full-size windows, each after its camera and its sample's position."""
_Window = tuple[int, int]
"""A position among the staged cameras, and a sample's."""


class Batch:
    """Making a batch plans it. Call `decode`, then `next_stage` for each stage, one call at a time.

    The order of staged windows depends on the samples alone, not on threads, caches or memory.
    """

    def __init__(
        self, samples: Samples, engine: Engine, indices: BatchIndices, spec: OutputSpec, stores: Stores
    ) -> None:
        self._samples, self._indices, self._count = samples, indices, len(indices.rows)
        self._engine, self._spec, self._stores = engine, spec, stores
        self._renumbered: set[str | None] = set()
        self._columns, cameras = samples.gather(indices.rows, indices.offsets)
        self._output = engine.upload_output if spec.is_uploaded else engine.output
        self._streams = _stream_names(cameras) if spec.is_uploaded else ()
        self._plan_direct(cameras)
        self._take_staged(cameras)
        self._draws = [each.draws(indices) for each in self._staged]
        # Windows that share frames become neighbours.
        order = [
            (number, sample) for number, each in enumerate(self._staged) for sample in _by_first_frame(each)
        ]
        width = engine.parallelism
        self._stages = [order[begin : begin + width] for begin in range(0, len(order), width)]
        self._begun = 0
        self._held: Held | None = None
        self._converting: tuple[Job[None], list[_Window], dict[int, OutputBuffer]] | None = None
        self._held_until = 0
        self._hold = self._plan_hold(0) if self._stages else None

    def _plan_direct(self, cameras: list[CameraWindows]) -> None:
        engine, windows = self._engine, self._count if self._spec.collated else 1
        self._direct: dict[str, tuple[CameraWindows, OutputBuffer]] = {}
        requests, blanks = list[Request](), list[Step]()
        for each in cameras:
            if each.key in self._spec.staged:
                continue
            output = self._output(each.camera.pixels, each.window_len * windows, each.draws(self._indices))
            if (first := self._direct.setdefault(each.key, (each, output))[1]) is not output:
                output.join(first)
            requests += each.requests(output)
            if each.blank:
                blanks.append(partial(_put_blank, output, each.key, each.blank))
        self._steps = engine.plan(requests, self._stores) + blanks

    def _take_staged(self, cameras: list[CameraWindows]) -> None:
        self._staged = [each for each in cameras if each.key in self._spec.staged and each.shares]
        self._share_of = [_share_of_slot(each, self._count) for each in self._staged]

    def _wait(self, job: Job[None]) -> list[CameraWindows] | None:
        """If a file has turned out to have other frames than it lists, the rows' frames as now known."""
        try:
            job.wait()
        except BadValueError as error:
            if error.kind != RENUMBERED or error.file in self._renumbered:
                raise
            self._renumbered.add(error.file)
            return self._samples.gather(self._indices.rows, self._indices.offsets, with_columns=False)[1]
        return None

    def decode(self, priority: int) -> Decoded:
        job, self._steps = self._engine.start(self._steps, priority), []
        if self._hold:
            self._held, self._hold = Held(self._hold.start(priority)), None
        while cameras := self._wait(job):
            self._plan_direct(cameras)
            job, self._steps = self._engine.start(self._steps, priority), []
        pictures = {}
        for each, output in self._direct.values():
            if self._spec.collated:
                pictures[each.key] = _shaped(output.take(0), self._count, *each.window_shape)
            else:
                pictures[each.key] = [_shaped(output.take(n), *each.window_shape) for n in range(self._count)]
        columns, self._columns = self._columns, {}
        return Decoded(columns, pictures, len(self._stages), streams=self._streams)

    def staged_reads(self) -> tuple[list[Request], Stores]:
        """After `decode`, the frames that all the stages will ask for, and where some of them are."""
        requests, _ = self._requests([*chain.from_iterable(self._stages)])
        return requests, replace(self._stores, held=self._held)

    def next_stage(self) -> Stage:
        """A window for each thread. Those of the next stage are begun, so drop these before asking again."""
        job, windows, outputs = self._converting or self._convert_next()
        self._converting = None
        while renumbered := self._wait(job):
            self._take_staged(renumbered)
            job, windows, outputs = self._convert(windows)
        if self._begun < len(self._stages):
            self._converting = self._convert_next()
        cameras = self._staged
        return [
            (cameras[n].key, at, _shaped(outputs[n].take(at), *cameras[n].window_shape)) for n, at in windows
        ]

    def _convert_next(self) -> tuple[Job[None], list[_Window], dict[int, OutputBuffer]]:
        stage, self._begun = self._begun, self._begun + 1
        if stage == self._held_until:
            self._held = None
            self._held = Held(self._plan_hold(stage).start(URGENT))
        return self._convert(self._stages[stage])

    def _convert(self, windows: list[_Window]) -> tuple[Job[None], list[_Window], dict[int, OutputBuffer]]:
        requests, outputs = self._requests(windows)
        stores = replace(self._stores, held=self._held)
        return self._engine.start(self._engine.plan(requests, stores)), windows, outputs

    def _plan_hold(self, stage: int) -> Hold:
        """For as many stages from this one as fit. With little room, a few packets are decoded twice."""
        self._held_until = len(self._stages)
        while True:
            requests, outputs = self._requests([*chain.from_iterable(self._stages[stage : self._held_until])])
            frame_bytes = {
                output: self._staged[n].camera.frame_bytes(is_held=True) for n, output in outputs.items()
            }
            needed = sum(len(np.unique(each.frame_ids)) * frame_bytes[each.output] for each in requests)
            if needed <= self._spec.hold_bytes or self._held_until == stage + 1:
                return Hold(self._engine, requests, self._stores)
            self._held_until = (stage + self._held_until) // 2

    def _requests(self, windows: Sequence[_Window]) -> tuple[list[Request], dict[int, OutputBuffer]]:
        chosen: dict[int, Any] = defaultdict(lambda: np.zeros(self._count, bool))
        for number, sample in windows:
            chosen[number][sample] = True
        requests, outputs = [], {}
        for number, is_chosen in chosen.items():
            each = self._staged[number]
            outputs[number] = output = self._output(each.camera.pixels, each.window_len, self._draws[number])
            for share in np.unique(self._share_of[number][is_chosen]).tolist():
                stream, frame_ids, slots = each.shares[share]
                mine = is_chosen[slots // each.window_len]
                requests.append(
                    Request(stream, frame_ids[mine], output, slots[mine], each.describe, cache=each.cache)
                )
        return requests, outputs


def _stream_names(cameras: list[CameraWindows]) -> Collection[str]:
    return {share.stream.whole_name for each in cameras for share in each.shares}


def _put_blank(output: OutputBuffer, key: str, blank: Blank) -> None:
    with errors_at(camera=key):
        output.put(blank.planes, UPRIGHT, blank.slots)


def _shaped(frames: Any, *leading: int) -> Any:
    return frames.reshape(*leading, *frames.shape[1:])


def _by_first_frame(windows: CameraWindows) -> list[int]:
    """The samples, stream by stream, in the order of their earliest frames."""
    slots = np.concatenate([slots[ids.argsort(kind="stable")] for _, ids, slots in windows.shares])
    return list(dict.fromkeys((slots // windows.window_len).tolist()))


def _share_of_slot(windows: CameraWindows, samples: int) -> IntArray:
    """By sample and step, for the samples that it has."""
    slots, shares = [share.slots for share in windows.shares], np.full(samples * windows.window_len, -1)
    shares[np.concatenate(slots)] = np.arange(len(slots)).repeat(list(map(len, slots)))
    return shares.reshape(samples, -1)


def is_damage(error: Exception) -> TypeGuard[FramefeedError]:
    """Whether an error of reading is the data's own. A server that is down, or a changed file, is not."""
    return isinstance(error, BadValueError | MissingFileError) and error.kind not in (
        "changed",
        "mixed_sizes",
    )


class _DiscardingOutput(OutputBuffer):
    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        """Only the success of the decode matters."""

    def take(self, block: int) -> Any:
        raise KeyError(block)


class SkippingBatch:
    """A `Batch` for `on_error="skip"`. It costs the same until it fails, and then tries each sample.

    All faults are found before the first stage, so no transform runs for a sample that is left out.
    """

    def __init__(
        self, samples: Samples, engine: Engine, indices: BatchIndices, spec: OutputSpec, stores: Stores
    ) -> None:
        self._samples, self._engine, self._indices, self._stores = samples, engine, indices, stores
        self._plan = partial(Batch, samples, engine, spec=spec, stores=stores)
        self._batch: Batch | None = None
        self._renumbered: set[str | None] = set()
        """The files whose indexes have been rebuilt meanwhile. That calls for a new plan, and no skip."""
        try:
            self._batch = self._plan(indices)
        except FramefeedError as error:
            if not is_damage(error):
                raise

    def decode(self, priority: int) -> Decoded:
        faults: dict[int, FramefeedError] = {}
        places = list(range(len(self._indices.rows)))
        while places:
            try:
                self._batch = self._batch or self._plan(self._indices.part(np.array(places)))
                decoded = self._batch.decode(priority)
                self._engine.start(self._trial(*self._batch.staged_reads()), priority).wait()
                return decoded._replace(faults=faults)
            except FramefeedError as error:
                if not is_damage(error):
                    raise
                # What fails in planning, such as a missing file, is found again with no decode.
                was_planned, self._batch, rebuilt = self._batch is not None, None, len(self._renumbered)
                found = {} if self._is_renumbering(error) else self._faults(places, was_planned, priority)
                if not found and len(self._renumbered) == rebuilt:
                    raise
                faults |= found
                places = [place for place in places if place not in found]
        return Decoded({}, {}, 0, faults)

    def next_stage(self) -> Stage:
        assert self._batch
        return self._batch.next_stage()

    def _trial(self, requests: Sequence[Request], stores: Stores) -> list[Step]:
        """Steps that decode whichever of these frames are not kept already."""
        requests = [replace(each, output=_DiscardingOutput(each.output.pixels, 1)) for each in requests]
        return self._engine.plan(requests, stores, with_kept=False)

    def _faults(self, places: list[int], with_frames: bool, priority: int) -> dict[int, FramefeedError]:
        found, jobs = {}, {}
        for place in places:
            try:
                one = self._indices.part(slice(place, place + 1))
                cameras = self._samples.gather(one.rows, one.offsets)[1]
                if with_frames:
                    requests = [
                        r for each in cameras for r in each.requests(_DiscardingOutput(each.camera.pixels, 1))
                    ]
                    jobs[place] = self._engine.start(self._trial(requests, self._stores), priority)
            except FramefeedError as error:
                found[place] = self._fault(error, place)
        for place, job in jobs.items():
            try:
                job.wait()
            except FramefeedError as error:
                if not self._is_renumbering(error):
                    found[place] = self._fault(error, place)
        return found

    def _is_renumbering(self, error: FramefeedError) -> bool:
        if error.kind == RENUMBERED:
            self._renumbered.add(error.file)
        return error.kind == RENUMBERED

    def _fault(self, error: FramefeedError, place: int) -> FramefeedError:
        """A copy with its episode, and with no traceback to keep the batch alive."""
        if not is_damage(error):
            raise error
        return error.at(self._samples.describe("", self._indices.rows, 1, place)[0])


def check_fits(batch_bytes: int, subject: str) -> None:
    """The system grants shared memory of any size, and kills a process only once it is filled."""
    if batch_bytes > _LARGE_BYTES and batch_bytes > (total := cgroups.total_memory()):
        raise UnavailableError(
            f"{subject}: one batch's pictures would take {batch_bytes / 1e9:,.1f} GB, and this process can "
            f"have {total / 1e9:,.1f} GB of memory.",
            kind="too_large",
            remedy="Lower batch_size, shorten the windows, or pass image_size or return_uint8=True.",
        )


def plan_batch(
    samples: Samples, engine: Engine, indices: BatchIndices, spec: OutputSpec, stores: Stores
) -> Batch | SkippingBatch:
    if not engine.may_use_nvdec:
        check_fits(len(indices.rows) * samples.sample_bytes((), without=spec.staged), samples.source.name)
    if (ticket := indices.look_ahead) and ticket.table:
        stores = replace(stores, ahead=BatchLookAhead(samples, engine, indices.rows, ticket.table, ticket))
    return (SkippingBatch if indices.skips else Batch)(samples, engine, indices, spec, stores)
