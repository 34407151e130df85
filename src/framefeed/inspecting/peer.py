"""lerobot's speed on the same batches, measured in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from framefeed.inspecting.subject import Subject
from framefeed.inspecting.workloads import Batches, Settings, samples_per_s
from framefeed.threads import default_parallelism

_START_UP_S = 600


def measure_lerobot(subject: Subject, settings: Settings, options: dict[str, Any]) -> dict[str, Any]:
    """Its best `samples_per_s` and `num_workers`, or why it was `skipped`. `options` are for its dataset."""
    if importlib.util.find_spec("lerobot") is None:
        return {"skipped": "it is not installed"}
    if (
        subject.kind != "dataset"
        or subject.meta.info["codebase_version"] != "v3.0"
        or not os.path.isdir(subject.name)
    ):
        return {"skipped": "it reads only local v3.0 datasets at random"}
    if not subject.has_all_cameras:
        return {"skipped": "it cannot leave cameras out"}
    task = json.dumps([subject.name, asdict(settings), options])
    try:
        # Offline, or it would fill any gap in the user's folder from the Hub.
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=task,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            timeout=_START_UP_S + 8 * settings.seconds,
        )
    except subprocess.TimeoutExpired:
        return {"skipped": f"it did not start within {_START_UP_S} s"}
    if done.returncode:
        return {"skipped": f"it failed: {done.stderr.strip().rpartition(chr(10))[2][:300]}"}
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def _endless(loader: Any) -> Batches:
    while True:
        yield from (len(batch["task"]) for batch in loader)


def _measure(root: str, settings: Settings, options: dict[str, Any]) -> dict[str, Any]:
    from lerobot.datasets import LeRobotDataset
    from torch.utils.data import DataLoader

    resize = None
    if settings.image_size:
        resize = importlib.import_module("torchvision.transforms.v2").Resize(settings.image_size)
    dataset = LeRobotDataset("local/bench", root, image_transforms=resize, return_uint8=True, **options)
    collate = None
    if dataset.meta.has_language_columns:
        collate = importlib.import_module("lerobot.utils.collate").lerobot_collate_fn
    rates = {}
    for workers in (default_parallelism(), 0):
        spawned: dict[str, Any] = (
            {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}
        )
        loader = DataLoader(
            dataset, settings.batch_size, True, num_workers=workers, collate_fn=collate, **spawned
        )
        # Its workers start before the clock does.
        batches = _endless(loader)
        for _ in range(max(1, workers)):
            next(batches)
        rates[workers] = samples_per_s(batches, settings.seconds)
        del loader
    best = max(rates, key=rates.__getitem__)
    return {"samples_per_s": round(rates[best], 1), "num_workers": best}


if __name__ == "__main__":
    _root, _settings, _options = json.load(sys.stdin)
    print(json.dumps(_measure(_root, Settings(**_settings), _options)))
