"""`framefeed train` against plain `lerobot-train`: a few CPU steps of a small ACT policy."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.scripts import lerobot_train

import framefeed as ff
from framefeed.integrations.lerobot import trainer
from support.datasets import edit_json, make_dataset
from support.stand_in_gpu import stand_in_gpu
from support.training import SMALL_ACT, TOP, trainer_runs  # noqa: F401


def test_same_losses_and_capped_evaluation(run, cameras, monkeypatch):
    arguments = ["--dataset.eval_split=0.5", "--eval_steps=3", "--max_eval_samples=6"]
    expected = run("lerobot", cameras, *arguments)
    assert [len(step["index"]) for step in expected if not step["train"]] == [4, 2]
    assert len({step["loss"] for step in expected}) == 5
    monkeypatch.delattr(lerobot_train.LeRobotDataset, "__init__")  # Its reader must play no part.
    assert run("framefeed", cameras, *arguments) == expected


def test_same_losses_with_dropped_frames_and_episodes_out_of_order(run, cameras, monkeypatch):
    monkeypatch.setattr(ACTConfig, "drop_n_first_frames", 1, raising=False)
    monkeypatch.setattr(ACTConfig, "drop_n_last_frames", 2, raising=False)
    arguments = ["--dataset.episodes=[3,2,0,1]", "--dataset.eval_split=0.3", "--eval_steps=2", "--steps=2"]
    expected = run("lerobot", cameras, *arguments, "--max_eval_samples=4")
    assert len(expected) == 3 and run("framefeed", cameras, *arguments, "--max_eval_samples=4") == expected


def test_same_losses_with_a_worker_and_a_cache(run, cameras, tmp_path):
    arguments = ["--dataset.exclude_episodes=[1]", "--num_workers=1", "--persistent_workers=false"]
    expected = run("lerobot", cameras, *arguments[:1])
    assert len(expected) == 3
    assert (
        run("framefeed", cameras, *arguments, "--cache=8MiB", "--cache-dir", str(tmp_path / "c")) == expected
    )
    cached = ff.LeRobotDataset(cameras, cache="8MiB", cache_dir=tmp_path / "c")
    cached.__getitems__(expected[0]["index"])
    assert (cached.counters.cache_hits, cached.counters.packets_decoded) == (12, 0)


def test_look_ahead_changes_only_the_packets_decoded(run, cameras, monkeypatch):
    def watched(*arguments, take_over=trainer.take_over):
        loaders.append(take_over(*arguments))
        return loaders[-1]

    loaders = []
    monkeypatch.setattr(trainer, "take_over", watched)
    cold, held = (run("framefeed", cameras, "--steps=12", f"--look-ahead={size}") for size in (0, "64MiB"))
    assert len(cold) == 12 and held == cold
    assert loaders[1].dataset.counters.packets_decoded < 0.8 * loaders[0].dataset.counters.packets_decoded


def test_on_a_gpu_batches_are_uploaded_ahead_with_the_same_losses(run, cameras, monkeypatch):
    def as_on_a_card(*arguments, make=trainer.make_datasets):
        with mock.patch.object(torch.version, "cuda", "13.0"):
            return make(*arguments[:-1], torch.device("cuda"))

    arguments = ["--dataset.eval_split=0.5", "--eval_steps=2", "--max_eval_samples=4", "--steps=2"]
    expected = run("lerobot", cameras, *arguments)
    monkeypatch.setattr(trainer, "make_datasets", as_on_a_card)
    with stand_in_gpu() as gpu:
        assert run("framefeed", cameras, *arguments) == expected and len(expected) == 3
        pictures = [(thread.name, dtype.name) for thread, _, dtype, size in gpu.cuda.uploads if size > 1000]
        assert set(pictures) == {("framefeed-waiting", "uint8")}
        gpu.cuda.uploads.clear()
        assert len(run("framefeed", cameras, "--steps=1", "--dataset.image_transforms.enable=true")) == 1
        assert not gpu.cuda.uploads


def test_augmentation_applies_to_the_same_samples(run, cameras):
    arguments = ["--dataset.image_transforms.enable=true"]
    expected = run("lerobot", cameras, *arguments)
    ours = run("framefeed", cameras, *arguments)
    assert [step["index"] for step in ours] == [step["index"] for step in expected]
    assert ours != run("framefeed", cameras)


def test_transforms_get_one_hint_unless_augment_takes_them_over(run, cameras, capsys, monkeypatch):
    arguments = ["--dataset.image_transforms.enable=true", "--dataset.eval_split=0.3"]
    plain = run("framefeed", cameras, *arguments)
    assert capsys.readouterr().err.count("--augment") == 1
    monkeypatch.setattr("lerobot.transforms.ImageTransforms.forward", None)
    ours = run("framefeed", cameras, "--augment", *arguments)
    assert "--augment" not in capsys.readouterr().err
    assert [step["index"] for step in ours] == [step["index"] for step in plain]
    assert ours == run("framefeed", cameras, *arguments[1:], "--augment")
    assert ours != run("framefeed", cameras, *arguments[1:])


def test_augment_leaves_evaluation_alone(run, cameras):
    arguments = ["--dataset.eval_split=0.5", "--eval_steps=1", "--steps=1", "--policy.optimizer_lr=0"]
    arguments += ["--policy.optimizer_lr_backbone=0"]
    plain, ours = run("framefeed", cameras, *arguments), run("framefeed", cameras, *arguments, "--augment")
    assert ours[0] != plain[0] and ours[1:] == plain[1:] != []


def test_a_recipe_sizes_the_policy_and_resumes_with_the_same_draws(run, cameras, tmp_path):
    flags = ["--augment", "openpi", "--image-size=48x48"]
    whole = run(
        "framefeed",
        cameras,
        *flags,
        "--batch_size=16",
        "--steps=7",
        "--save_checkpoint=true",
        "--save_freq=4",
    )
    assert set(whole[0]["shapes"].values()) == {(3, 48, 48)}
    saved = tmp_path / "run0/checkpoints/000004/pretrained_model/train_config.json"
    assert (
        run("framefeed", None, f"--config_path={saved}", "--resume=true", "--save_checkpoint=false")
        == whole[4:]
    )


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--augment=groot", "--dataset.image_transforms.enable=true"], "each augment"),
        (["--augment", '--dataset.image_transforms.tfs={"blur": {"type": "MotionBlur"}}'], "tfs.blur"),
    ],
)
def test_what_augment_cannot_take_over_is_refused(run, cameras, capsys, flags, cause):
    assert (run("framefeed", cameras, *flags), run.status) == ([], 2)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_python_transforms_keep_lerobots_workers_and_their_draws(run, cameras, monkeypatch):
    arguments = ["--dataset.image_transforms.enable=true", "--num_workers=1", "--batch_size=1"]
    arguments += ["--dataloader_multiprocessing_context=fork"]
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "take_over", lambda *_: None)
        in_torchs_loader = run("framefeed", cameras, *arguments)
    monkeypatch.setattr("framefeed.loader.epoch.PrefetchIterator", None)
    assert len(in_torchs_loader) == 3 and run("framefeed", cameras, *arguments) == in_torchs_loader


def test_the_trainers_process_decodes_nothing_over_several_epochs(run, cameras, monkeypatch):
    arguments = ["--batch_size=16", "--steps=9", "--dataset.eval_split=0.3", "--eval_steps=4"]
    expected = run("lerobot", cameras, *arguments)
    monkeypatch.setattr("framefeed.engine.decode.RunDecoder.pictures", None)
    assert len(expected) > 9 and run("framefeed", cameras, *arguments, "--num_workers=2") == expected


RANK_PROGRAM = """
import os, sys
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.scripts import lerobot_train
from framefeed.cli.app import main

forward, who, log = ACTPolicy.forward, sys.argv.pop(1), open(sys.argv.pop(1) + os.environ["RANK"], "w", 1)
def spy(policy, batch):
    result = forward(policy, batch)
    print(batch["index"].tolist(), result[0].item(), file=log)
    return result
ACTPolicy.forward = spy
lerobot_train.main() if who == "lerobot" else sys.exit(main(["train", *sys.argv[1:]]))
"""


def test_two_ranks_get_lerobots_samples_and_losses(cameras, tmp_path):
    (tmp_path / "rank.py").write_text(RANK_PROGRAM)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    for who in ("lerobot", "framefeed"):
        arguments = [
            *SMALL_ACT,
            f"--dataset.root={cameras}",
            f"--output_dir={tmp_path}/run-{who}",
            "--steps=9",
        ]
        command = [*launch, tmp_path / "rank.py", who, tmp_path / who, *arguments]
        subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    theirs, ours = (
        [(tmp_path / f"{who}{n}").read_text() for n in (0, 1)] for who in ("lerobot", "framefeed")
    )
    assert ours == theirs and ours[0] != ours[1] and ours[0].count("\n") == 9


def test_same_losses_with_language_columns(run, language):
    expected = run("lerobot", language)
    assert len(expected) == 3
    assert run("framefeed", language) == expected


def test_v21_trains_as_its_conversion_does(run, data, g1):
    arguments = ["--batch_size=1", "--steps=2", "--dataset.episodes=[2,5]"]
    expected = run("lerobot", g1, *arguments)
    assert len(expected) == 2
    assert run("framefeed", data / "lerobot/g1_v21", *arguments) == expected


def test_image_size_shapes_the_policy_and_a_resumed_run(run, cameras, tmp_path):
    flags = ["--image-size", "32x48", "--camera", TOP]
    whole = run("framefeed", cameras, *flags, "--save_checkpoint=true", "--save_freq=2")
    assert [step["shapes"] for step in whole] == [{TOP: (3, 32, 48)}] * 3
    saved = tmp_path / "run0/checkpoints/000002/pretrained_model"
    assert json.loads((saved / "config.json").read_text())["input_features"][TOP]["shape"] == [3, 32, 48]
    resume = [f"--config_path={saved}/train_config.json", "--resume=true", "--save_checkpoint=false"]
    assert run("framefeed", None, *resume) == whole[2:]


def test_a_flag_beats_the_checkpoints_and_another_size_warns(run, cameras, tmp_path, capsys):
    run("framefeed", cameras, "--image-size=32x48", "--save_checkpoint=true", "--steps=1")
    saved = tmp_path / "run0/checkpoints/last/pretrained_model"
    resume = [f"--config_path={saved}", "--resume=true"]
    run("framefeed", None, *resume, "--image-size=48x48")
    assert "Resume with the --image-size and --augment of the first run" in capsys.readouterr().err
    (saved / "framefeed.json").write_text('{"version": 2, "flags": {"new": 1}}')
    assert (run("framefeed", None, *resume), run.status) == ([], 2)
    assert "framefeed.json cannot be used: its version is 2" in capsys.readouterr().err
    (saved / "framefeed.json").unlink()  # Older checkpoints have none.
    run("framefeed", None, *resume, "--image-size=32x48")
    assert run.status == 0 and "Resume with" not in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--dataset.streaming=true", "--job.target=a10g-small"])
def test_flags_that_would_bypass_the_reader_are_refused(run, cameras, capsys, flag):
    assert (run("framefeed", cameras, flag), run.status) == ([], 2)
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_missing_statistics_are_named(run, tmp_path, capsys):
    root = make_dataset(tmp_path / "set", videos=[TOP])
    (root / "meta/stats.json").unlink()
    assert (run("framefeed", root), run.status) == ([], 2)
    assert "meta/stats.json" in capsys.readouterr().err.splitlines()[-1]


def test_gaps_in_episode_numbers(run, tmp_path, capsys):
    root = make_dataset(tmp_path / "set", "v2.1", videos=[TOP])
    first, _, last = (root / "meta/episodes.jsonl").read_text().splitlines()
    (root / "meta/episodes.jsonl").write_text(f"{first}\n{last}\n")
    edit_json(root / "meta/info.json", lambda info: info.update(total_frames=37))
    steps = run("framefeed", root, "--batch_size=37", "--steps=1")
    assert sorted(steps[0]["index"]) == [*range(20), *range(33, 50)]
    assert torch.tensor(steps[0]["loss"]).isfinite()
    (step,) = run("framefeed", root, "--dataset.episodes=[2]", "--batch_size=17", "--steps=1")
    assert sorted(step["index"]) == list(range(33, 50))
    assert (run("framefeed", root, "--dataset.episodes=[1]"), run.status) == ([], 2)
    assert "has no episode 1" in capsys.readouterr().err
    assert (run("framefeed", root, "--sample_weighting.type=rabc"), run.status) == ([], 2)
    assert "gaps in its episode numbers" in capsys.readouterr().err
