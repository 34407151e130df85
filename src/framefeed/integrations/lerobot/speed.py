"""lerobot's speed on the same batches, measured in a process of its own."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import asdict
from time import perf_counter
from typing import Any

from framefeed.executor import default_parallelism
from framefeed.formats.lerobot.checks import LeRobotInspector
from framefeed.inspection.datasets import windows
from framefeed.inspection.inspector import Inspector
from framefeed.pixels.augment import Augment, Crop, Recipe, settings_of
from framefeed.pixels.convert import PixelFormat, fitted_size
from framefeed.pixels.picture import UPRIGHT
from framefeed.pixels.presets import Preset
from framefeed.tools.workloads import Batches, Settings, samples_per_s

_START_UP_S = 600


def measure_lerobot(inspector: Inspector, settings: Settings) -> dict[str, Any]:
    """Its best `samples_per_s` and `num_workers`, or why it was `skipped`."""
    if importlib.util.find_spec("lerobot") is None:
        return {"skipped": "it is not installed"}
    if (
        not isinstance(inspector, LeRobotInspector)
        or inspector.meta.info["codebase_version"] != "v3.0"
        or not os.path.isdir(inspector.name)
    ):
        return {"skipped": "it reads only local v3.0 datasets at random"}
    if len(inspector.meta.features) < len(inspector.meta.info["features"]):
        return {"skipped": "it cannot leave cameras out"}
    if inspector.matching.frames_by == "position":
        return {"skipped": "it finds frames only by time"}
    if len({settings.preset.of_camera(key) for key in inspector.cameras}) > 1:
        return {"skipped": "it cannot give each camera transforms of its own"}
    steps = windows(inspector.meta.features, inspector.cameras, settings.window, settings.actions)
    offsets_s = {key: [step / inspector.meta.fps for step in each] for key, each in steps.items()}
    options = {"delta_timestamps": offsets_s, "tolerance_s": inspector.matching.tolerance_s}
    task = json.dumps([inspector.name, asdict(settings), options, inspector.cameras[0]])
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


class _Transforms:
    """A preset's work in torchvision, less any padding. It counts the time that it takes."""

    def __init__(self, preset: Preset, camera: str) -> None:
        from lerobot.transforms import ImageTransforms, ImageTransformsConfig

        v2, augment = _torchvision(), preset.of_camera(camera)
        self._crop, warp, steps, *_ = recipe = settings_of(augment)[0] if augment else Recipe()
        self._pixels, self.spent_s = PixelFormat(size=preset.image_size, letterbox=preset.letterbox), 0.0
        amounts = {step.op.name.lower(): step.amount for step in steps}
        sharpness = amounts.pop("sharpness", None)
        self._steps = (
            [v2.RandomAffine(warp.degrees, (warp.across[1], warp.down[1]))]
            if amounts.pop("warp", None)
            else []
        )
        colours = [v2.ColorJitter(**amounts)] if amounts else []
        colours += [v2.RandomAdjustSharpness(sharpness[1], p=1)] if sharpness else []
        self._steps += [v2.RandomApply(colours, recipe.colour_probability)] if colours else []
        if augment and augment == Augment.lerobot():
            self._steps = [ImageTransforms(ImageTransformsConfig(enable=True))]

    def __call__(self, window: Any) -> Any:
        v2, start, (height, width) = _torchvision(), perf_counter(), window.shape[-2:]
        size = fitted_size((height, width), self._pixels, UPRIGHT)
        ratios = [ratio * width / height for ratio in self._crop.ratio]
        resize = (
            v2.Resize(size) if self._crop == Crop() else v2.RandomResizedCrop(size, self._crop.scale, ratios)
        )
        window = v2.Compose([resize, *self._steps])(window)
        self.spent_s += perf_counter() - start
        return window


def _torchvision() -> Any:
    return importlib.import_module("torchvision.transforms.v2")


def _measure(root: str, settings: Settings, options: dict[str, Any], camera: str) -> dict[str, Any]:
    from lerobot.datasets import LeRobotDataset
    from torch.utils.data import DataLoader

    transforms = _Transforms(settings.preset, camera) if settings.image_size or settings.augment else None
    dataset = LeRobotDataset("local/bench", root, image_transforms=transforms, return_uint8=True, **options)
    collate = None
    if dataset.meta.has_language_columns:
        collate = importlib.import_module("lerobot.utils.collate").lerobot_collate_fn
    rates = {}
    for workers in (default_parallelism(), 0):
        start = perf_counter()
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
    # The last pass ran in this process.
    share = transforms.spent_s / (perf_counter() - start) if transforms else 0
    return {"samples_per_s": round(rates[best], 1), "num_workers": best, "transforms_share": round(share, 2)}


if __name__ == "__main__":
    _root, _settings, _options, _camera = json.load(sys.stdin)
    print(json.dumps(_measure(_root, Settings(**_settings), _options, _camera)))
