"""The engine as the fronts see it."""

from typing import Any

from framefeed.arguments import one_of, whole_number
from framefeed.counters import Counters
from framefeed.engine.buffers import BufferPool
from framefeed.engine.codecs import CodecPool
from framefeed.engine.deliver import ArrayCanvas, Canvas
from framefeed.engine.pixels import PixelFormat
from framefeed.engine.read import Reading, Request
from framefeed.engine.store import FrameStore
from framefeed.process import ProcessLocal
from framefeed.threads import default_parallelism

# Decoders and idle output memory belong to the process, so a thousand open videos hold no more than one.
_codecs = ProcessLocal(lambda: CodecPool(default_parallelism()))
_buffers = ProcessLocal(BufferPool)


class Engine:
    """One reader's settings and counters. Thread-safe, fork-safe and pickles."""

    def __init__(
        self,
        decode_parallelism: int | None,
        counters: Counters,
        device: Any = "cpu",
        hardware_decode: str = "auto",
    ) -> None:
        one_of("device", str(device), "cpu")
        one_of("hardware_decode", hardware_decode, "auto", "require", "off")
        self.decode_routes: dict[str, str] = {}
        if decode_parallelism is not None:
            decode_parallelism = whole_number("decode_parallelism", decode_parallelism, 1)
        self._parallelism = decode_parallelism
        self.counters = counters

    @property
    def parallelism(self) -> int:
        return self._parallelism or default_parallelism()

    @property
    def codecs(self) -> CodecPool:
        return _codecs.get()

    def own_format(self, pixels: PixelFormat) -> PixelFormat:
        """`pixels` as this engine makes them. Kept frames are filed under it."""
        return pixels

    def canvas(self, pixels: PixelFormat, block_len: int) -> Canvas:
        return ArrayCanvas(pixels, block_len, _buffers.get())

    def plan(self, requests: list[Request], store: FrameStore | None = None) -> Reading:
        """Plan the requests and announce their reads to storage. Nothing is decoded yet."""
        reading = Reading(self.codecs, self.counters, self.parallelism)
        for request in requests:
            shelf = store.shelf(request.stream, request.canvas.pixels) if store else None
            reading.add(request, shelf)
        return reading

    def read(self, requests: list[Request], store: FrameStore | None = None) -> None:
        self.plan(requests, store).start().wait()
