"""examples/openpi_loader.py beside lerobot's items, under the same transforms."""

import jax
import numpy as np
import pytest
import torch

from support.openpi_stand_in import lerobots_loader, lerobots_samples, run_example, train_config

CAMERAS = ["observation.images.top", "observation.images.left"]


def with_statistics(example, saved, config):
    example.compute_norm_stats(config)
    config.data.create().norm_stats = saved[config.assets_dirs / config.data.create().repo_id]
    return config


def test_the_statistics_are_those_of_lerobots_transformed_samples(cameras):
    config = with_statistics(*run_example(), train_config(cameras, CAMERAS, 8, 5))
    samples = lerobots_samples(config, skip_norm_stats=True)
    samples = [samples[n] for n in range(len(samples))]
    for key, stats in config.data.create().norm_stats.items():
        values = np.vstack([sample[key] for sample in samples])
        np.testing.assert_allclose([stats.mean, stats.std], [values.mean(0), values.std(0)], 1e-5)


@pytest.mark.parametrize(("framework", "kind"), [("jax", jax.Array), ("pytorch", torch.Tensor)])
def test_batches_equal_those_from_lerobot(cameras, framework, kind):
    example, saved = run_example()
    config = with_statistics(example, saved, train_config(cameras, CAMERAS, 8, 5, size=48))
    batches = example.create_data_loader(config, num_batches=5, framework=framework)
    assert batches.loader.dataset.meta.camera_keys == CAMERAS
    for ours, theirs in zip(batches, lerobots_loader(config), strict=True):
        assert jax.tree.structure(ours) == jax.tree.structure(theirs)
        assert all(isinstance(each, kind) for each in jax.tree.leaves(ours))
        for key in ("state", "actions", "tokenized_prompt"):
            np.testing.assert_allclose(ours[key], theirs[key], 1e-6)
        for key in CAMERAS:
            assert np.asarray(ours["image"][key]).dtype == np.uint8
            assert np.abs(np.asarray(ours["image"][key], int) - theirs["image"][key]).mean() < 1.5


def test_real_footage_is_resized_as_openpi_does(g1):
    config = train_config(g1, [camera := "observation.images.cam_high"], 4, 50)
    (ours,) = run_example()[0].create_data_loader(config, num_batches=1, skip_norm_stats=True)
    theirs = next(iter(lerobots_loader(config, skip_norm_stats=True)))["image"][camera]
    assert np.abs(np.asarray(ours["image"][camera], int) - theirs).mean() < 1


def test_a_training_script_gets_another_order_in_each_epoch(cameras, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, numpy\n"
        "from openpi.training import data_loader\n"
        "from support.openpi_stand_in import train_config\n"
        "config, unnormalized = train_config(sys.argv[1], [], 21, 2), {'skip_norm_stats': True}\n"
        "batches = data_loader.create_data_loader(config, shuffle=True, num_batches=4, **unnormalized)\n"
        "numpy.save(sys.argv[2], [batch['state'][:, 0] for batch in batches])\n"
    )
    run_example(str(script), str(cameras), str(tmp_path / "seen.npy"))
    first, second = np.load(tmp_path / "seen.npy").reshape(2, 42).tolist()
    assert first != second and sorted(first) == sorted(second)
