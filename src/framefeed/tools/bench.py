"""`framefeed bench`: speed on the user's own data, where the time goes, and what would help."""

import resource
import sys
from collections.abc import Callable
from contextlib import closing
from time import perf_counter
from typing import Any

from framefeed.inspection.inspector import Inspector, StreamInspector
from framefeed.inspection.report import Progress
from framefeed.loader.helpers.pool import helper_pool
from framefeed.tools.stages import profile_stages
from framefeed.tools.workloads import Settings, samples_per_s, workload_of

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
    workload = workload_of(inspector, settings)
    with closing(workload.batches()) as batches:
        samples = next(batches)
        first_batch_s = perf_counter() - start
    report: dict[str, Any] = {"source": inspector.name, "kind": inspector.kind, "cameras": inspector.cameras}
    report |= {
        "batch_size": samples,
        "window": settings.window,
        "threads": inspector.engine.parallelism,
    }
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
