"""A process's helpers, which serve all its loaders, and how a pass is shared among them."""

import atexit
import itertools
import math
import os
import re
import threading
import warnings
import weakref
from collections import defaultdict, deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from framefeed.arguments import number_in_environment
from framefeed.counters import Counters
from framefeed.errors import UnavailableError, printable
from framefeed.executor import budget_bytes, result_of
from framefeed.loader.batch import Decoded, OutputSpec, Stage
from framefeed.loader.helpers.process import EXIT_PATIENCE_S, Helper, HelperEndedError
from framefeed.loader.helpers.transport import SharedPickle, memory_file
from framefeed.loader.reader import Task
from framefeed.lru import DATASETS_BYTES
from framefeed.process import ProcessLocal
from framefeed.samples.samples import Samples
from framefeed.storage.mapping import HAS_MEMORY_FILES

START_PATIENCE_S = 60.0
MAX_HELPERS = 32
# A frame costs the same Python whatever its size. At this many pixels for each of its threads, a helper's
# interpreter is about half full.
PIXELS_A_THREAD = 36_000
MAX_THREADS = 8
_INTERPRETER_BYTES = 100 << 20
_AT_HAND_BYTES_A_ROW = 32


def threads_a_helper(samples: Samples) -> int:
    if samples.cache:  # A cached frame costs about as much in Python as in the kernel.
        return 1
    shares = (math.prod(camera.stored_size) // PIXELS_A_THREAD for camera in samples.cameras.values())
    return max(1, min([MAX_THREADS, *shares]))


def helpers_wanted(samples: Samples, threads: int) -> int:
    """As many as keep each interpreter far from full, as far as the budget holds what each of them keeps."""
    source = samples.source
    at_hand = min(DATASETS_BYTES, int(source.edges[-1]) * _AT_HAND_BYTES_A_ROW)
    fitting = 1 + budget_bytes(threads) // (source.resident_bytes + at_hand + _INTERPRETER_BYTES)
    limit = number_in_environment("FRAMEFEED_HELPERS", MAX_HELPERS)
    needed = math.ceil(threads / threads_a_helper(samples))
    return min(helper_pool.get().split_of(threads) or needed, fitting, limit)


class _DatasetRecord:
    """What the helpers have said about one dataset."""

    def __init__(self, samples: Samples, counters: Counters) -> None:
        self.counters = counters
        self.shared = SharedPickle((samples, counters))
        self.peaks: dict[Helper, int] = defaultdict(int)
        self.topics: dict[str, object] = {}
        """Not the warnings: one that a filter raises has a traceback, which would keep the dataset."""
        self.warnings: deque[Warning] = deque()


class HelperPool:
    """Thread-safe."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._helpers: list[Helper] = []
        self._abandoned: list[Helper] = []
        self._claims: int | None = None
        self._sources: dict[int, _DatasetRecord] = {}
        self._readers: weakref.WeakSet[HelperReader] = weakref.WeakSet()
        self._can_start: bool | None = None
        self._has_warned = False
        atexit.register(self._shut_down)
        os.register_at_fork(after_in_child=self._after_fork)

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must not signal its parent's helpers."""
        return self._pid == os.getpid()

    def _after_fork(self) -> None:
        for helper in self._helpers:
            helper.channel.socket.close()
        # See Note [Inherited state is abandoned].
        self._abandoned, self._helpers = [*self._abandoned, *self._helpers], []

    def _shut_down(self) -> None:
        for helper in self._helpers:
            helper.channel.end()
        for helper in self._helpers:
            helper.receiver.join(EXIT_PATIENCE_S)

    def split_of(self, threads: int) -> int | None:
        """Passes that run at once share their threads, by splitting them among as many helpers."""
        with self._lock:
            return next(
                (each.split for each in self._readers if each.is_open and each.threads == threads), None
            )

    def open(
        self,
        samples: Samples,
        counters: Counters,
        threads: int,
        count: int,
        spec: OutputSpec,
        timeout_s: float | None,
    ) -> "HelperReader | None":
        """A reader on up to `count` helpers with `threads` in all, or None if they cannot be used."""
        with self._lock:
            if self._can_start is False:
                return None
            split = self.split_of(threads) or count
            try:
                helpers = self._ready(samples, counters, min(count, split), timeout_s)
            except Exception as error:
                if isinstance(error, HelperEndedError | TimeoutError):
                    if self._can_start:
                        raise
                    self._can_start = False
                self._warn_of_fallback(error)
                return None
            self._can_start = True
            source = self._sources[samples.token]
            source.peaks.clear()
            reader = HelperReader(self, helpers, samples.token, source.warnings, threads, split, spec)
            self._readers.add(reader)
            return reader

    def _ready(
        self, samples: Samples, counters: Counters, count: int, timeout_s: float | None
    ) -> list[Helper]:
        if not HAS_MEMORY_FILES:
            raise UnavailableError("this system has no memory files")
        if self._claims is None:
            self._claims = memory_file("claims", 0)
        for position in range(count):  # They all start up while the source is pickled.
            if position == len(self._helpers) or not self._helpers[position].is_alive():
                self._helpers[position : position + 1] = [Helper(self._claims, self)]
        if (token := samples.token) not in self._sources:
            self._sources[token] = _DatasetRecord(samples, counters)
            weakref.finalize(samples, self._forget, token).atexit = False
        shared = self._sources[token].shared
        for helper in self._helpers[:count]:
            if token not in helper.sources:
                helper.sources[token] = helper.ask(
                    "learn", token, shared.pickled, environment(), descriptor=shared.descriptor()
                )
        for helper in self._helpers[:count]:
            # The user's timeout is for batches, and starting a process may take longer.
            has_patience = self._can_start and not timeout_s
            helper.sources[token].result(None if has_patience else max(START_PATIENCE_S, timeout_s or 0))
        return self._helpers[:count]

    def _warn_of_fallback(self, error: Exception) -> None:
        if self._can_start is False:
            for helper in self._helpers:
                helper.channel.end()
        if not self._has_warned:
            self._has_warned = True
            cause = f"one {error.ending}" if isinstance(error, HelperEndedError) else repr(error)
            message = (
                f"framefeed cannot use helper processes ({cause}), so loaders decode in this one, where they "
                "share the interpreter with the trainer. FRAMEFEED_HELPERS=0 chooses that with no warning."
            )
            warnings.warn(printable(message), RuntimeWarning, stacklevel=2)

    def _forget(self, token: int) -> None:
        del self._sources[token]
        for helper in self._helpers:
            if helper.sources.pop(token, None):
                helper.tell("forget", token)

    def peak_bytes(self) -> int:
        """The sum of the living helpers' peak resident sizes."""
        texts = [
            Path(f"/proc/{each.process.pid}/status").read_text() for each in self._helpers if each.is_alive()
        ]
        return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", "".join(texts))))

    def counted(self, helper: Helper, token: int, counts: Counters) -> None:
        if source := self._sources.get(token):
            source.peaks[helper] = max(source.peaks[helper], counts.peak_parallel_decodes)
            counts.peak_parallel_decodes = sum(source.peaks.copy().values())
            source.counters._merge(counts)

    def warned(self, token: int | None, warning: Warning) -> None:
        """What several helpers say comes once. A warning about no source in particular goes with any."""
        for key, source in self._sources.copy().items():
            topic, ours = getattr(warning, "topic", str(warning)), object()
            if token in (key, None) and source.topics.setdefault(topic, ours) is ours:
                source.warnings.append(warning)


helper_pool = ProcessLocal(HelperPool)


def environment() -> dict[bytes, bytes]:
    """The variables, and under the empty name the working folder."""
    with suppress(OSError):
        return {**os.environb, b"": os.getcwdb()}
    return {**os.environb, b"": b"/"}


class HelperReader:
    """A `BatchReader` on each of some helpers. Each batch goes to one, in proportion to their threads."""

    _numbers = itertools.count()

    def __init__(
        self,
        pool: HelperPool,
        helpers: list[Helper],
        token: int,
        warned: deque[Warning],
        threads: int,
        split: int,
        spec: OutputSpec,
    ) -> None:
        self.threads, self.split = threads, split
        self._pool, self._helpers, self._warned = pool, helpers, warned
        self._number = next(self._numbers)
        self._closing: list[Future[None]] | None = None
        self._by_thread = [helpers[n % split] for n in range(threads) if n % split < len(helpers)]
        for helper in helpers:
            own = self._by_thread.count(helper)
            helper.tell("open", self._number, token, own, len(helpers) == 1, spec, environment())

    @property
    def is_open(self) -> bool:
        return self._closing is None

    @property
    def is_done(self) -> bool:
        return self._closing is not None and all(future.done() for future in self._closing)

    def _helper(self, number: int) -> Helper:
        return self._by_thread[number % len(self._by_thread)]

    def plan(self, task: Task) -> None:
        self._helper(task.number).tell("ask", self._number, "plan", task)

    def decode(self, task: Task) -> Future[Decoded]:
        return self._helper(task.number).ask("ask", self._number, "decode", task)

    def next_stage(self, number: int, is_last: bool) -> Future[Stage]:
        return self._helper(number).ask("ask", self._number, "next_stage", number, is_last)

    def check(self) -> None:
        for helper in self._helpers:
            if helper.ending:
                raise helper.ended_error()

    def pass_on_warnings(self) -> None:
        with suppress(IndexError):
            while True:
                warnings.warn(self._warned.popleft(), stacklevel=3)

    def cancel(self) -> None:
        if self._closing is None and self._pool.is_ours:
            self._closing = [helper.ask("close", self._number) for helper in self._helpers]

    def close(self) -> None:
        self.cancel()
        if self._closing and self._pool.is_ours:
            for future in self._closing:
                with suppress(HelperEndedError):
                    result_of(future)
            self.pass_on_warnings()
