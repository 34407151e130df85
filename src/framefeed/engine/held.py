"""One batch's frames, decoded and held in compact form, for its transforms to convert a few at a time.

Holding only ever saves time. Whatever was not held, because it failed or is in the cache, the later read
finds or decodes by itself, and that read reports any error.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.engine.engine import Engine, Request, Stores
from framefeed.engine.store import Found, FrameStore, partition_key
from framefeed.errors import FramefeedError
from framefeed.pixels.compact import PADDING, FrameLayout, compact, pack, unpack
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.output import OutputBuffer, process_buffers
from framefeed.pixels.picture import Orientation, Picture

Kept = dict[int, tuple[FrameLayout, NDArray[np.uint8]]]
"""By packet index."""


class _KeepingOutput(OutputBuffer):
    """Its slots are packet indexes. It copies, since a decoder never frees a buffer that it once needed."""

    def __init__(self, pixels: PixelFormat) -> None:
        super().__init__(pixels, 1)
        self.kept: Kept = {}

    def put(self, picture: Picture, orientation: Orientation, slots: list[int]) -> None:
        layout, arrays = pack(compact(picture, self.pixels, orientation))
        memory = process_buffers.get().empty((layout.nbytes + PADDING,), np.dtype(np.uint8))
        self.kept[slots[0]] = layout, np.concatenate(arrays, out=memory[:-PADDING])

    def take(self, block: int) -> Any:
        return self.kept[block]


class Hold:
    """The frames of some requests. Making it plans them, and their outputs are left alone."""

    def __init__(self, engine: Engine, requests: Sequence[Request], stores: Stores) -> None:
        self._engine = engine
        self._outputs: dict[str, _KeepingOutput] = {}
        keeping = []
        for request in requests:
            pixels = engine.routed(request.output, request.stream).pixels
            packets = request.stream.locate(request.frame_ids)[0]
            output = _KeepingOutput(pixels)
            output = self._outputs.setdefault(partition_key(request.stream, pixels), output)
            keeping.append(replace(request, output=output, slots=packets.astype(np.int64)))
        self._steps = engine.plan([replace(each, describe=None) for each in keeping], stores, with_kept=False)

    def start(self, priority: int) -> "Hold":
        self._job, self._steps = self._engine.start(self._steps, priority), []
        return self

    def wait(self) -> dict[str, Kept]:
        """By `partition_key`. A run's pictures are sound only if all of it is, so a failure leaves none."""
        with suppress(FramefeedError):
            self._job.wait()
            return {name: output.kept for name, output in self._outputs.items()}
        return {}


class Held(FrameStore):
    """A hold as a store. Making it waits for the hold."""

    def __init__(self, hold: Hold) -> None:
        self._kept = hold.wait()

    def find(self, partitions: Sequence[str], partition_of_packet: IntArray, packets: IntArray) -> Found:
        kept = [self._kept.get(name, {}) for name in partitions]
        found: list[Any] = [
            kept[n].get(packet) for n, packet in zip(partition_of_packet.tolist(), packets.tolist())
        ]
        return np.fromiter(map(bool, found), bool, len(found)), lambda place: unpack(*found[place])
