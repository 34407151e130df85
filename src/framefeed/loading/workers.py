"""Batches from worker processes, through torch's DataLoader.

For the CPU, a worker makes a whole batch. For a GPU it only gathers the columns and fetches the packets,
and the trainer's process decodes them, so that no worker touches CUDA.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from framefeed.arguments import IntArray
from framefeed.counters import Counters
from framefeed.engine.fetched import FetchedStream
from framefeed.errors import FramefeedError
from framefeed.loading.arrays import import_torch
from framefeed.loading.batch import CameraWindows, Delivery, Gathered, PendingBatch
from framefeed.loading.prefetch import Lookahead, prefetched

if TYPE_CHECKING:
    from framefeed.loading.dataset import SampleDataset

# The workers do the waiting for storage. This many batches keep the decoders busy.
_DECODED_AHEAD = 2
_PLANNED_AHEAD = Lookahead(batches=0, planners=1)


class _WholeBatches:
    """A dataset whose keys are whole batches. Each comes with the work that it took.

    An error of ours comes as the batch, since torch would bury its message in a traceback.
    """

    def __init__(self, dataset: "SampleDataset", collate_fn: Callable[[Any], Any] | None) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._counting_in: int | None = None

    def __getitem__(self, rows: IntArray) -> tuple[Any, Counters]:
        counters = self.dataset.counters
        if self._counting_in != os.getpid():
            self._counting_in = os.getpid()
            counters._take()  # These are the parent's.
        try:
            return self._batch(rows), counters._take()
        except FramefeedError as error:
            return error, counters._take()

    def _batch(self, rows: IntArray) -> Any:
        dataset = self.dataset
        if dataset._engine.device:
            return _fetched(dataset._gather(rows))
        batch = dataset._plan(rows, self._collate_fn is None, dataset._cache).finish()
        return self._collate_fn(batch) if self._collate_fn else batch


def _fetched(gathered: Gathered) -> Gathered:
    """The same batch as plain data, with its packets in place of its files."""
    streams = [[FetchedStream(s.stream, s.frame_ids) for s in camera.shares] for camera in gathered.cameras]
    cameras = [_completed(*each, gathered.count) for each in zip(gathered.cameras, streams)]
    return replace(gathered, cameras=cameras)


def _completed(camera: CameraWindows, streams: list[FetchedStream], count: int) -> CameraWindows:
    names = [camera.describe(slot) for slot in range(count * camera.window_len)]
    for share, stream in zip(camera.shares, streams):
        for frame_id, slot in zip(share.frame_ids.tolist(), share.slots.tolist()):
            try:
                stream.complete(frame_id)
            except FramefeedError as error:
                raise error.within(names[slot]) from None
    shares = [share._replace(stream=stream) for share, stream in zip(camera.shares, streams)]
    return replace(camera, shares=shares, describe=names.__getitem__)


class _Keys:
    """A sampler whose batches are set anew for each pass, so that persistent workers can stay."""

    batches: Iterable[IntArray] = ()

    def __iter__(self) -> Iterator[IntArray]:
        return iter(self.batches)


def _unchanged(value: Any) -> Any:
    return value


class Workers:
    def __init__(
        self, dataset: "SampleDataset", collate_fn: Callable[[Any], Any] | None, options: dict[str, Any]
    ) -> None:
        self._torch = import_torch("num_workers above 0", "leave it at 0, which decodes on threads")
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._keys = _Keys()
        self._generator = self._torch.Generator()
        if dataset._engine.device:
            collate_fn, options = None, options | {"pin_memory": False}
        self._loader = self._torch.utils.data.DataLoader(
            _WholeBatches(dataset, collate_fn),
            batch_size=None,
            sampler=self._keys,
            collate_fn=_unchanged,
            generator=self._generator,
            **options,
        )

    def read(self, batches: Iterable[IntArray], seed: int) -> Iterator[Any]:
        """`seed` decides the workers' random numbers."""
        self._keys.batches = batches
        self._generator.manual_seed(seed)
        with closing(self._received()) as received:
            if not self._dataset._engine.device:
                yield from map(_or_raise, received)
                return
            finished = prefetched(self._plan, received, _DECODED_AHEAD, _PLANNED_AHEAD, lambda: None)
            with closing(finished):
                yield from map(self._collate_fn or _unchanged, finished)

    def _received(self) -> Generator[Any, None, None]:
        for batch, counters in self._loader:
            self._dataset.counters._merge(counters)
            yield batch

    def _plan(self, received: Gathered | FramefeedError) -> PendingBatch:
        dataset = self._dataset
        delivery = Delivery(dataset._array_type, self._collate_fn is None, dataset.image_transforms)
        return PendingBatch(dataset._engine, _or_raise(received), delivery, dataset._cache)


def _or_raise(received: Any) -> Any:
    if isinstance(received, FramefeedError):
        # A copy, as this frame would hold the original, its traceback and so the workers in a cycle.
        raise type(received)(*received.args)
    return received
