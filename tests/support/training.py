"""Runs of lerobot's trainer on a small ACT policy, in this process. It needs the real lerobot."""

import sys

import pytest
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.scripts import lerobot_train

from framefeed.cli.app import main

SMALL_ACT = [
    "--dataset.repo_id=test/set", "--policy.type=act", "--policy.device=cpu", "--policy.push_to_hub=false",
    "--policy.pretrained_backbone_weights=null", "--policy.dim_model=32", "--policy.n_heads=2",
    "--policy.dim_feedforward=32", "--policy.n_encoder_layers=1", "--policy.n_vae_encoder_layers=1",
    "--policy.chunk_size=5", "--policy.n_action_steps=5", "--batch_size=4", "--steps", "3",
    "--num_workers=0", "--save_checkpoint=false", "--trackio.enable=false",
]  # fmt: skip
TOP = "observation.images.top"


@pytest.fixture(name="run")
def trainer_runs(monkeypatch, tmp_path):
    """Runs a trainer, and gives what the policy saw and the loss for each batch."""
    forward, steps, runs = ACTPolicy.forward, [], []

    def spy(policy, batch):
        result = forward(policy, batch)
        shapes = {key: tuple(batch[key].shape[1:]) for key in policy.config.image_features}
        steps.append({"train": policy.training, "index": batch["index"].tolist(), "shapes": shapes})
        steps[-1]["loss"] = result[0].item()
        return result

    def run(who, root, *arguments):
        steps.clear()
        runs.append(tmp_path / f"run{len(runs)}")
        if root is not None:
            arguments = [*SMALL_ACT, f"--dataset.root={root}", f"--output_dir={runs[-1]}", *arguments]
        if who == "lerobot":
            monkeypatch.setattr(sys, "argv", ["lerobot-train", *arguments])
            lerobot_train.main()
        else:
            run.status = main(["train", *arguments])
        return list(steps)

    monkeypatch.setattr(ACTPolicy, "forward", spy)
    monkeypatch.chdir(tmp_path)
    return run
