"""What the openpi example calls of openpi, which is on no package index.

JAX, lerobot and openpi-client, which has openpi's resize, are the real ones. The tokenizer gives bytes.
"""

import runpy
import sys
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import SimpleNamespace as Names
from unittest import mock

import jax
import numpy as np
import torch
from openpi_client.image_tools import convert_to_uint8, resize_with_pad

EXAMPLE = Path(__file__).parents[2] / "examples/openpi_loader.py"


@dataclass
class RepackTransform:
    structure: dict

    def __call__(self, item):
        return jax.tree.map(item.__getitem__, self.structure)


@dataclass
class ResizeImages:
    height: int
    width: int

    def __call__(self, item):
        return item | {
            "image": jax.tree.map(lambda x: resize_with_pad(x, self.height, self.width), item["image"])
        }


def robot_inputs(item):
    """Pictures become uint8 with the channels last, and actions become relative in place."""
    image = {key: convert_to_uint8(np.asarray(x)).transpose(1, 2, 0) for key, x in item["image"].items()}
    state, actions = np.asarray(item["state"]), np.asarray(item["actions"])
    actions[:, :2] -= state[:2]
    return item | {"image": image, "state": state, "actions": actions}


def tokenize(item):
    text = item.pop("prompt").encode()[:48].ljust(48, b"\0")
    return item | {"tokenized_prompt": np.frombuffer(text, np.uint8).astype(np.int32)}


def compose(functions):
    return lambda item: reduce(lambda value, function: function(value), functions, item)


class Transformed:
    def __init__(self, dataset, functions):
        self._dataset, self._function = dataset, compose(functions)

    def __len__(self):
        return len(self._dataset)

    def __getitem__(self, index):
        return self._function(self._dataset[index])


def transform_dataset(dataset, config, *, skip_norm_stats=False):
    def normalized(item):
        stats = {} if skip_norm_stats else config.norm_stats
        return item | {key: (item[key] - each.mean) / (each.std + 1e-6) for key, each in stats.items()}

    before = [*config.repack_transforms.inputs, *config.data_transforms.inputs]
    return Transformed(dataset, [*before, normalized, *config.model_transforms.inputs])


class RunningStats(list):
    def update(self, batch):
        self.append(batch.reshape(-1, batch.shape[-1]))

    def get_statistics(self):
        return Names(mean=np.concatenate(self).mean(0), std=np.concatenate(self).std(0))


def train_config(root, cameras, batch_size, horizon, size=224):
    keys = {"state": "observation.state", "actions": "action", "prompt": "prompt"}
    data = Names(
        repo_id=str(root),
        rlds_data_dir=None,
        action_sequence_keys=("action",),
        prompt_from_task=True,
        norm_stats=None,
        repack_transforms=Names(inputs=[RepackTransform(keys | {"image": {key: key for key in cameras}})]),
        data_transforms=Names(inputs=[robot_inputs]),
        model_transforms=Names(inputs=[ResizeImages(size, size), tokenize]),
    )
    factory, model = Names(create=lambda *_: data), Names(action_horizon=horizon)
    return Names(data=factory, model=model, assets_dirs=Path("assets"), batch_size=batch_size, seed=3)


def lerobots_samples(config, skip_norm_stats=False):
    """The samples as openpi reads them by itself: from lerobot, one at a time."""
    from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata

    data = config.data.create()
    meta = LeRobotDatasetMetadata("local/set", data.repo_id)
    window = [step / meta.fps for step in range(config.model.action_horizon)]
    dataset = LeRobotDataset("local/set", data.repo_id, delta_timestamps={"action": window})
    tasks = {int(number): task for task, number in meta.tasks["task_index"].items()}
    prompted = Transformed(dataset, [lambda item: item | {"prompt": tasks[int(item["task_index"])]}])
    return transform_dataset(prompted, data, skip_norm_stats=skip_norm_stats)


def lerobots_loader(config, skip_norm_stats=False, **options):
    def stacked(items):
        return jax.tree.map(lambda *values: np.stack(values), *items)

    samples = lerobots_samples(config, skip_norm_stats)
    return torch.utils.data.DataLoader(
        samples, config.batch_size, collate_fn=stacked, drop_last=True, **options
    )


def run_example(*arguments):
    """The example's names, and the statistics that it saves. With arguments, it runs as a program."""
    saved = {}
    transforms = Names(RepackTransform=RepackTransform, ResizeImages=ResizeImages, compose=compose)
    loading = Names(
        transform_dataset=transform_dataset,
        create_data_loader=None,
        DataLoaderImpl=lambda _, batches: batches,
    )
    modules = {
        "openpi": Names(transforms=transforms),
        "openpi.shared": Names(normalize=Names(RunningStats=RunningStats, save=saved.__setitem__)),
        "openpi.training": Names(data_loader=loading),
    }
    sys.modules.update(modules)
    try:
        with mock.patch.object(sys, "argv", [EXAMPLE, *arguments]):
            return Names(**runpy.run_path(str(EXAMPLE), run_name="__main__" if arguments else None)), saved
    finally:
        for name in modules:
            del sys.modules[name]
