"""The engine as the fronts see it."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from framefeed.arguments import one_of, whole_number
from framefeed.codecs.pool import CodecPool, CodecSource
from framefeed.counters import Counters
from framefeed.engine.read import NO_STORES, Read, Request, Step, Stores
from framefeed.executor import URGENT, Job, ThreadPool
from framefeed.gpu import open_backend
from framefeed.pixels.augmented import AugmentedOutput
from framefeed.pixels.buffers import BufferPool, process_buffers
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.draws import Draws
from framefeed.pixels.output import ArrayOutput, OutputBuffer
from framefeed.process import ProcessLocal
from framefeed.threads import default_parallelism

if TYPE_CHECKING:
    from framefeed.gpu.device import Device

# Idle decoders belong to the process, so a thousand open videos hold no more than one.
_codecs = ProcessLocal(lambda: CodecPool(default_parallelism()))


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
        engine = Engine(decode_parallelism, Counters(), "cpu", self.hardware_decode)
        engine._gpu = self._gpu and type(self._gpu)(self._gpu.device, self.hardware_decode)
        return engine

    @property
    def device(self) -> "Device | None":
        """None on the CPU."""
        return self._gpu.device if self._gpu else None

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

    def own_format(self, pixels: PixelFormat) -> PixelFormat:
        """`pixels` as this engine makes them. Kept frames are filed under it."""
        return self._gpu.own_format(pixels) if self._gpu else pixels

    def output(self, pixels: PixelFormat, block_len: int, draws: Draws | None = None) -> OutputBuffer:
        """Pictures can be put on it only if `draws` goes with any `augment` in `pixels`."""
        if self._gpu:
            return self._gpu.output(pixels, block_len, draws)
        buffers = self._outputs or process_buffers.get()
        if draws:
            return AugmentedOutput(pixels, block_len, buffers, draws)
        return ArrayOutput(pixels, block_len, buffers)

    @property
    def lane(self) -> ThreadPool:
        return ThreadPool("decode", self.parallelism)

    def plan(
        self, requests: Sequence[Request], stores: Stores = NO_STORES, *, with_kept: bool = True
    ) -> list[Step]:
        """Plan the requests and announce their reads to storage. Nothing is decoded yet."""
        by_cache = defaultdict(list)
        for request in requests:
            by_cache[request.cache].append(request)
        reads = (Read(self.codecs, self.counters, each, stores) for each in by_cache.values())
        return [step for read in reads for step in read.steps(with_kept=with_kept)]

    def start(self, steps: list[Step], priority: int = URGENT) -> Job[None]:
        return Job(self.lane, operator.call, steps, priority)

    def read(self, requests: Sequence[Request], stores: Stores = NO_STORES) -> None:
        self.start(self.plan(requests, stores)).wait()
