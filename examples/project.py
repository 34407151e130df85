"""A whole project on two robots. torchrun --nproc-per-node=2 examples/project.py DATASET DATASET FOLDER"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import framefeed as ff


def relative(batch):
    return batch | {"action": batch["action"] - batch["observation.state"][:, None]}


def split(root):
    """One robot's samples for training, without the idle ones, and those of its last episode."""
    cameras = {"image": ff.open_dataset(root).meta.camera_keys[0]}
    robot = ff.open_dataset(root, cameras=cameras, delta_steps={"action": range(4)}).map_columns(relative)
    is_held_out = robot.column("episode_index") == robot.num_episodes - 1
    is_moving = np.abs(robot.column("action")).max(axis=1) > 1e-3
    return robot.select(is_moving & ~is_held_out), robot.select(is_held_out)


def loss_of(batch):
    errors = (model(batch["image"]).view_as(batch["action"]) - (batch["action"] - mean) / std).abs()
    return errors[batch["action_mask"] & ~batch["action_is_pad"][..., None]].mean()


dist.init_process_group("gloo")
(training, held_out), folder = zip(*map(split, sys.argv[1:3])), Path(sys.argv[3])
mixture = ff.Mixture(training, weights=[1, 1], image_size=(32, 32), augment=ff.Augment(brightness=0.1))
stats = mixture.compute_stats(per_step=True)["action"]
mean, std = torch.tensor(stats["mean"]).float(), torch.tensor(stats["std"]).float() + 1e-6
layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, mean.numel()))
model, optimizer = torch.nn.parallel.DistributedDataParallel(layers), torch.optim.Adam(layers.parameters())
for stop in 3, None:  # The first run stops after three batches. The second resumes from its checkpoint.
    loader = mixture.to_dataloader(batch_size=4, shuffle=True, seed=0)
    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "checkpoint.pt"
    for name, state in torch.load(checkpoint).items() if stop is None else ():
        parts[name].load_state_dict(state)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
        if step == stop:
            break
    if dist.get_rank() == 0:
        folder.mkdir(exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        mixture.preprocessor().save(folder / "pictures.json")
    dist.barrier()
with torch.no_grad():
    losses = [loss_of(each) for each in ff.Mixture(held_out, image_size=(32, 32)).to_dataloader(8)]
    picture = ff.Preprocessor.load(folder / "pictures.json")(np.zeros((480, 640, 3), np.uint8), "image")
    actions = layers(torch.as_tensor(picture)[None]).view_as(mean) * std + mean
print(f"resumed for {step} batches; held-out loss {np.mean(losses):.3f}; actions {tuple(actions.shape)}")
dist.destroy_process_group()
