"""The time that batches spend in each stage, taken on one decode thread so that the parts add up."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, cast

from framefeed.codecs.stream import Stream
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.pixels.output import OutputBuffer
from framefeed.tools.workloads import Workload

STAGES = ("index", "plan", "fetch", "decode", "deliver")


class _Clock:
    def __init__(self) -> None:
        self.spent_s: dict[str, float] = defaultdict(float)

    def run(self, stage: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start = perf_counter()
        try:
            return call(*arguments)
        finally:
            self.spent_s[stage] += perf_counter() - start


class _Timed:
    """A stream or an output, whose `fetch` or `put` is timed."""

    def __init__(self, inner: Any, clock: _Clock) -> None:
        self._inner = inner
        self._clock = clock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Any]]:
        return [partial(self._clock.run, "fetch", call) for call in self._inner.fetch(spans)]

    def put(self, *arguments: Any) -> None:
        self._clock.run("deliver", self._inner.put, *arguments)

    def begin_put(self, *arguments: Any) -> list[Any]:
        self.put(*arguments)
        return []


def profile_stages(workload: Workload, seconds: float) -> tuple[dict[str, float], float]:
    """Milliseconds a batch in each stage, and the packets decoded for a batch."""
    engine, clock = Engine(1, Counters()), _Clock()
    start, batches = perf_counter(), 0
    while not batches or perf_counter() - start < seconds:
        requests = [
            replace(
                each,
                stream=cast(Stream, _Timed(each.stream, clock)),
                output=cast(OutputBuffer, _Timed(each.output, clock)),
            )
            for each in clock.run("index", workload.requests, engine)
        ]
        clock.run(
            "decode", lambda steps: engine.start(steps).wait(), clock.run("plan", engine.plan, requests)
        )
        batches += 1
    clock.spent_s["decode"] -= clock.spent_s["fetch"] + clock.spent_s["deliver"]
    milliseconds = {stage: round(clock.spent_s[stage] * 1000 / batches, 3) for stage in STAGES}
    return milliseconds, engine.counters.packets_decoded / batches
