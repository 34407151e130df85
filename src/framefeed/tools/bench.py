"""`framefeed bench`: speed on the user's own data, where the time goes, and what would help."""

import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, cast

from framefeed.codecs.stream import Stream
from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.inspection.inspector import Inspector, StreamInspector
from framefeed.inspection.report import Progress
from framefeed.loader.helpers.pool import helper_pool
from framefeed.pixels.output import OutputBuffer
from framefeed.tools.workloads import DatasetWorkload, Settings, StreamWorkload, Workload, samples_per_s

STAGES = ("index", "plan", "fetch", "decode", "deliver")
# A smaller gain cannot be told from the noise of so short a run.
_WORTHWHILE = 1.2


def measure_speed(
    open_inspector: Callable[[], Inspector],
    settings: Settings,
    compare: Callable[[Inspector, Settings], dict[str, Any]] | None,
    progress: Progress,
) -> dict[str, Any]:
    """Opening is timed too. `compare` measures lerobot on the same batches."""
    start, seconds = perf_counter(), settings.seconds
    inspector = open_inspector()
    inspector.require_cameras()
    workload: Workload
    if isinstance(inspector, StreamInspector):
        workload = StreamWorkload(inspector, settings)
    else:
        workload = DatasetWorkload(inspector, settings)
    with closing(workload.batches()) as batches:
        samples = next(batches)
        first_batch_s = perf_counter() - start
    report: dict[str, Any] = {"source": inspector.name, "kind": inspector.kind, "cameras": inspector.cameras}
    report |= {"batch_size": samples, "window": settings.window, "threads": inspector.engine.parallelism}
    with progress("Measuring", 2) as advance:
        rate = samples_per_s(workload.batches(), seconds)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak += helper_pool.get().peak_bytes()
        advance(1)
        stages_ms, packets = profile_stages(workload, seconds / 2)
    report |= {"samples_per_s": round(rate, 1), "first_batch_s": round(first_batch_s, 3)}
    report |= {"peak_memory_bytes": peak, "packets_per_sample": round(packets / samples, 2)}
    is_slowest = settings.augment is not None and max(stages_ms, key=stages_ms.__getitem__) == "deliver"
    report |= {"augment": settings.augment, "transforms_are_slowest": is_slowest}
    report |= {"stage_ms_per_batch": stages_ms, "trials": []}
    trials = workload.trials()
    with progress("Trying other settings", len(trials)) as advance:
        for run in trials:
            trial = run()
            speeds = {
                "samples_per_s": round(trial.samples_per_s, 1),
                "gain": round(trial.samples_per_s / rate, 2),
            }
            report["trials"].append({"setting": trial.setting, **speeds, "price": trial.price})
            advance(1)
    best = max(report["trials"], key=lambda each: each["gain"])
    report["best_setting"] = best["setting"] if best["gain"] >= _WORTHWHILE else None
    report["lerobot"] = None
    if compare and not isinstance(inspector, StreamInspector):
        with progress("Measuring lerobot", 1):
            report["lerobot"] = compare(inspector, settings)
    return report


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
    """Give the milliseconds that a batch spends in each stage, and the packets decoded for a batch.

    It runs on one decode thread, so that the stages add up.
    """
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
        steps = clock.run("plan", engine.plan, requests)
        clock.run("decode", lambda each: engine.start(each).wait(), steps)
        batches += 1
    clock.spent_s["decode"] -= clock.spent_s["fetch"] + clock.spent_s["deliver"]
    milliseconds = {stage: round(clock.spent_s[stage] * 1000 / batches, 3) for stage in STAGES}
    return milliseconds, engine.counters.packets_decoded / batches
