"""Train with openpi on framefeed's batches. Run it in openpi's environment, from openpi's folder:

    python openpi_loader.py --stats CONFIG                           # for scripts/compute_norm_stats.py
    python openpi_loader.py scripts/train.py CONFIG --exp-name=run   # or scripts/train_pytorch.py

openpi reads one item at a time, as floats at full size, and then resizes it. Here whole batches are decoded
straight to the size that the model takes, so its `ResizeImages` has nothing left to do. All of the config's
transforms and statistics still apply, through openpi's own code. If one of your data transforms crops
pictures, give that crop to `ff.Camera` instead, since the resize now comes first.
"""

import itertools
import runpy
import sys
from functools import partial

import jax
import numpy as np
from openpi import transforms
from openpi.shared import normalize
from openpi.training import data_loader

import framefeed as ff

openpis_own_loader = data_loader.create_data_loader


def with_prompt(batch):
    return batch | {"prompt": batch["task"]}


def used_cameras(data_config):
    """The cameras that the config's repacking keeps. The others need not be decoded."""
    cameras = ff.LeRobotDataset(data_config.repo_id).meta.camera_keys
    first = next(iter(data_config.repack_transforms.inputs), None)
    if not isinstance(first, transforms.RepackTransform):
        return cameras
    return [key for key in cameras if key in jax.tree.leaves(first.structure)]


def open_dataset(data_config, action_horizon, cameras):
    """Items with lerobot's keys, and pictures as uint8 at the model's size."""
    resizes = [each for each in data_config.model_transforms.inputs if type(each) is transforms.ResizeImages]
    size = {"image_size": (resizes[0].height, resizes[0].width), "letterbox": True} if resizes else {}
    dataset = ff.LeRobotDataset(
        data_config.repo_id,
        cameras=cameras,
        delta_steps={key: range(action_horizon) for key in data_config.action_sequence_keys},
        return_uint8=True,
        channels_last=True,
        array_type="numpy",
        **(size if cameras else {}),
    )
    return dataset.map_columns(with_prompt) if data_config.prompt_from_task else dataset


def transformed_batch(data_config, cameras, skip_norm_stats, items):
    # The transforms take lerobot's layout and move the channels last again. From these views that is free.
    items = [item | {key: item[key].transpose(2, 0, 1) for key in cameras} for item in items]
    samples = data_loader.transform_dataset(items, data_config, skip_norm_stats=skip_norm_stats)
    return jax.tree.map(lambda *values: np.stack(values), *(samples[n] for n in range(len(items))))


class Batches:
    """A loader's batches, epoch after epoch, as the trainer's arrays."""

    def __init__(self, loader, to_array, count):
        self.loader, self._to_array, self._count = loader, to_array, count

    def __iter__(self):
        batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        return (jax.tree.map(self._to_array, batch) for batch in itertools.islice(batches, self._count))


def create_data_loader(
    config, *, sharding=None, shuffle=False, num_batches=None, skip_norm_stats=False, framework="jax"
):
    """Takes the place of `openpi.training.data_loader.create_data_loader`."""
    data_config = config.data.create(config.assets_dirs, config.model)
    if data_config.rlds_data_dir is not None or data_config.repo_id == "fake":
        options = {"shuffle": shuffle, "num_batches": num_batches, "skip_norm_stats": skip_norm_stats}
        return openpis_own_loader(config, sharding=sharding, framework=framework, **options)
    if framework == "jax":
        rank, world_size = jax.process_index(), jax.process_count()
        if sharding is None:
            mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
            sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
        to_array = partial(jax.make_array_from_process_local_data, sharding)
    else:
        import torch

        group, to_array = torch.distributed, torch.as_tensor
        rank, world_size = (group.get_rank(), group.get_world_size()) if group.is_initialized() else (0, 1)
    cameras = used_cameras(data_config)
    dataset = open_dataset(data_config, config.model.action_horizon, cameras)
    if len(dataset) < config.batch_size:
        raise ValueError(f"{data_config.repo_id} has {len(dataset)} samples, which is less than one batch.")
    loader = dataset.to_dataloader(
        config.batch_size // world_size,
        shuffle,
        seed=config.seed,
        drop_last=True,
        rank=rank,
        world_size=world_size,
        collate_fn=partial(transformed_batch, data_config, cameras, skip_norm_stats),
    )
    return data_loader.DataLoaderImpl(data_config, Batches(loader, to_array, num_batches))


def compute_norm_stats(config):
    """Save openpi's statistics of the transformed state and actions. No picture is decoded."""
    data_config = config.data.create(config.assets_dirs, config.model)
    transform = transforms.compose(
        [*data_config.repack_transforms.inputs, *data_config.data_transforms.inputs]
    )
    blanks = dict.fromkeys(used_cameras(data_config), np.zeros((3, 2, 2), np.uint8))
    running = {key: normalize.RunningStats() for key in ("state", "actions")}
    dataset = open_dataset(data_config, config.model.action_horizon, cameras=[])
    for items in dataset.to_dataloader(config.batch_size, collate_fn=list, world_size=1):
        samples = [transform(item | blanks) for item in items]
        for key, stats in running.items():
            stats.update(np.stack([sample[key] for sample in samples]))
    found = {key: stats.get_statistics() for key, stats in running.items()}
    normalize.save(config.assets_dirs / data_config.repo_id, found)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    if sys.argv[1] == "--stats":
        from openpi.training.config import get_config

        compute_norm_stats(get_config(sys.argv[2]))
    else:
        data_loader.create_data_loader, sys.argv = create_data_loader, sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
