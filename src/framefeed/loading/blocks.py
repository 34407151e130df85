"""The pool of decoded blocks behind `shuffle="blocks"`."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.buffers import BufferPool
from framefeed.engine.codecs import Picture
from framefeed.engine.deliver import Canvas
from framefeed.engine.engine import Engine
from framefeed.engine.index import Orientation, Stream
from framefeed.engine.pixels import PixelFormat
from framefeed.engine.read import Request
from framefeed.engine.store import PADDING, Form, FrameStore, Loader, Shelf, compact, pack, shelf_name, unpack
from framefeed.loading.batch import Gathered
from framefeed.threads import Job

Kept = tuple[Form, NDArray[np.uint8]]


class _KeepingCanvas(Canvas):
    """Keeps each picture in compact form. Its slots are packet indexes."""

    def __init__(self, pixels: PixelFormat, buffers: BufferPool) -> None:
        super().__init__(pixels, 1)
        self._buffers = buffers
        self.kept: dict[int, Kept] = {}

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        form, arrays = pack(compact(picture, self.pixels, orientation))
        memory = self._buffers.empty((form.nbytes + PADDING,), np.dtype(np.uint8))
        self.kept[slots[0]] = form, np.concatenate(arrays, out=memory[:-PADDING])

    def take(self, block: int) -> Kept:
        return self.kept[block]


class _PoolShelf(Shelf):
    def __init__(self, canvases: list[_KeepingCanvas]) -> None:
        self._canvases = canvases

    def find(self, packets: list[int]) -> dict[int, Loader]:
        wanted = set(packets)
        return {
            packet: partial(unpack, *canvas.take(packet))
            for canvas in self._canvases
            for packet in canvas.kept.keys() & wanted
        }


class BlockPool(FrameStore):
    """Decodes each block one batch before its first sample, and lets go of it after its last.

    Used by the one thread that plans batches, in their order.
    """

    def __init__(
        self,
        engine: Engine,
        gather: Callable[[IntArray], Gathered],
        cache: FrameStore | None,
        batches: list[tuple[IntArray, IntArray]],
    ) -> None:
        """`batches` has the rows of each batch to come, and the block of each row."""
        self._engine, self._gather, self._cache = engine, gather, cache
        rows, blocks = (np.concatenate(column) for column in zip(*batches))
        numbers = np.repeat(np.arange(len(batches)), [len(batch) for batch, _ in batches])
        order = np.argsort(blocks, kind="stable")
        self._arrivals: dict[int, list[tuple[IntArray, int]]] = defaultdict(list)
        for members in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            self._arrivals[int(numbers[members[0]])].append((rows[members], int(numbers[members[-1]])))
        self._loading: dict[int, list[tuple[Job, list[tuple[str, _KeepingCanvas, int]]]]] = {}
        self._held: list[tuple[str, _KeepingCanvas, int]] = []
        self._by_shelf: dict[str, list[_KeepingCanvas]] = {}
        self._cancelled = False

    def advance(self, number: int) -> None:
        """Make the pool hold what batch `number` needs."""
        self._held = [entry for entry in self._held if entry[2] >= number]
        self._by_shelf = defaultdict(list)
        for upcoming in (number, number + 1):
            jobs = self._loading.setdefault(upcoming, [])
            for rows, last_batch in self._arrivals.pop(upcoming, []):
                if not self._cancelled:
                    jobs.append(self._load(rows, last_batch))
        for job, entries in self._loading[number]:
            job.wait()
            self._held += entries
        del self._loading[number]
        for name, canvas, _ in self._held:
            self._by_shelf[name].append(canvas)

    def _load(self, rows: IntArray, last_batch: int) -> tuple[Job, list[tuple[str, _KeepingCanvas, int]]]:
        requests, entries = [], []
        for camera in self._gather(rows).cameras:
            pixels = self._engine.own_format(camera.pixels)
            for stream, wanted, slots in camera.shares:
                frame_ids, firsts = np.unique(wanted, return_index=True)
                packets = stream.locate(frame_ids)[0]
                slot_of = dict(zip(packets, slots[firsts].tolist()))
                canvas = _KeepingCanvas(pixels, self._engine.buffers)
                describe = partial(_describe_packet, camera.describe, slot_of)
                requests.append(Request(stream, frame_ids, canvas, np.array(packets), describe))
                entries.append((shelf_name(stream, pixels), canvas, last_batch))
        return self._engine.plan(requests, self._cache).start(), entries

    def shelf(self, stream: Stream, wanted: PixelFormat) -> Shelf:
        return _PoolShelf(self._by_shelf.get(shelf_name(stream, wanted), []))

    def cancel(self) -> None:
        """May be called from any thread."""
        self._cancelled = True
        for jobs in list(self._loading.values()):
            for job, _ in list(jobs):
                job.cancel()


def _describe_packet(describe: Callable[[int], str], slot_of: dict[int, int], packet: int) -> str:
    return describe(slot_of[packet])
