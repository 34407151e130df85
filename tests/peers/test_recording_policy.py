"""lerobot's own factories build and normalise a policy from a recording dataset's `meta`."""

import pytest

import framefeed as ff
from support.recordings import CAMERA, GRIPPER, INSTRUCTION, JOINTS, make_bag


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_policy_is_built_and_normalised(tmp_path, torch, channels_last):
    from lerobot.policies.factory import make_policy, make_policy_config, make_pre_post_processors

    dataset = ff.RecordingDataset(
        make_bag(tmp_path / "bag"),
        30,
        {"observation.images.front": CAMERA},
        {
            "observation.state": f"{JOINTS}.position",
            "action": [f"{JOINTS}.velocity", ff.Latest(f"{GRIPPER}.data")],
        },
        delta_steps={"action": range(4)},
        task=ff.Latest(f"{INSTRUCTION}.data"),
        channels_last=channels_last,
    )
    small = {"dim_model": 32, "dim_feedforward": 32, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    config = make_policy_config(
        "act", device="cpu", pretrained_backbone_weights=None, chunk_size=4, n_action_steps=4, **small
    )
    policy = make_policy(config, ds_meta=dataset.meta)
    assert config.input_features["observation.images.front"].shape == (3, 64, 96)
    assert config.output_features["action"].shape == (4,)
    if channels_last:
        return
    normalise, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    (batch,) = map(normalise, dataset.to_dataloader(60))
    pixels = batch["observation.images.front"].transpose(1, 3).flatten(0, 2)
    for values in (batch["observation.state"], batch["action"][:, 0], pixels):
        assert values.mean(0).tolist() == pytest.approx([0] * values.shape[1], abs=1e-3)
        assert values.std(0, correction=0).tolist() == pytest.approx([1] * values.shape[1], abs=1e-3)
    assert policy.forward(batch)[0].isfinite()
