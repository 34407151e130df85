"""`framefeed train` with the parts of lerobot that go behind the dataset to its folder."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from lerobot.datasets import LeRobotDataset
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.groot import processor_groot
from lerobot.rewards.scoring import FrameSignals, SignalDescriptor, score_dataset
from lerobot.scripts import lerobot_train

from support.datasets import edit_json, make_dataset
from support.object_server import HubServer, ObjectServer, SignedServer
from support.training import TOP, trainer_runs  # noqa: F401

RABC = ["--sample_weighting.type=rabc", "--sample_weighting.score_name=s", "--sample_weighting.signal_name=p"]
NO_EXTRAS = ["--dataset.repo_id=set", "--trackio.enable=false", "--num_workers=0"]


class Stop(Exception):
    """Ends a run at a model that would need a download."""


@pytest.fixture
def served(cameras, tmp_path):
    """A copy of the dataset, and its URL."""
    root = shutil.copytree(cameras, tmp_path / "served/set")
    with ObjectServer(root.parent) as server:
        yield root, f"{server.url}/set"


def test_a_bucket_is_read_in_place(run, cameras, tmp_path, monkeypatch):
    arguments = ["--dataset.eval_split=0.5", "--eval_steps=3"]
    expected = run("lerobot", cameras, *arguments)
    top = shutil.copytree(cameras, tmp_path / "hub/bucket").parent
    with SignedServer(top) as network, HubServer(top, network, {}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        place = [f"--dataset.repo_id={hub.repo}", "--dataset.repo_type=bucket", "--save_checkpoint=true"]
        assert run("framefeed", "null", *place, *arguments) == expected
        assert network.requests_for(".mp4")
    saved = json.loads((tmp_path / "run1/checkpoints/last/pretrained_model/train_config.json").read_text())
    assert saved["dataset"]["repo_type"] == "bucket"


class Scorer:
    name, provenance = "s", {}
    descriptors = {"p": SignalDescriptor("progress", True)}  # noqa: RUF012

    def score_episode(self, dataset, episode):
        length = dataset.meta.episodes[episode]["length"]
        return FrameSignals(np.arange(length), {"p": np.random.default_rng(episode).random(length) / 100})


def test_rabc_weighs_remote_samples_as_lerobot_does_local_ones(run, served, monkeypatch):
    root, url = served
    score_dataset(LeRobotDataset("test/set", root), Scorer())
    spy = ACTPolicy.forward

    def by_sample(policy, batch, reduction="mean"):  # ACT itself has no loss for each sample.
        loss, more = spy(policy, batch)
        return (loss * (batch["index"] + 1) if reduction == "none" else loss), more

    monkeypatch.setattr(ACTPolicy, "forward", by_sample)
    expected = run("lerobot", root, *RABC)
    assert expected != run("lerobot", root, "--sample_weighting.type=uniform")
    assert run("framefeed", url, *RABC) == expected == run("framefeed", root, *RABC)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(("flags", "cause"), [(RABC, "set/scores/s.parquet"), (RABC[:2], "signal_name")])
def test_rabc_without_its_scores_is_refused(run, served, capsys, is_remote, flags, cause):
    assert (run("framefeed", served[is_remote], *flags), run.status) == ([], 2)
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert "scores" not in os.listdir(served[0])


def test_sarm_gets_its_stages_from_a_remote_root(run, served, monkeypatch, capsys):
    root, url = served
    seen = {}

    def stop(config, dataset_meta, **_):
        seen.update(names=config.dense_subtask_names, episodes=dataset_meta.episodes.to_pandas())
        raise Stop

    monkeypatch.setattr(lerobot_train, "make_reward_pre_post_processors", stop)
    arguments = ["--reward_model.type=sarm", "--reward_model.annotation_mode=dense_only", *NO_EXTRAS]
    arguments += ["--reward_model.device=cpu", "--reward_model.push_to_hub=false", f"--dataset.root={url}"]
    arguments += ["--reward_model.hidden_dim=24", "--reward_model.num_layers=1"]
    run("framefeed", None, *arguments)
    assert run.status == 2 and "temporal_proportions_dense.json" in capsys.readouterr().err.splitlines()[-1]
    (root / "meta/temporal_proportions_dense.json").write_text('{"reach": 0.25, "lift": 0.75}')
    with pytest.raises(Stop):
        run("framefeed", None, *arguments)
    assert seen["names"] == ["reach", "lift"] and seen["episodes"]["length"].tolist() == [14, 9, 12, 7]


@pytest.fixture
def groot_statistics(run, monkeypatch):
    """Runs a trainer as far as GR00T's statistics of relative actions, and gives them."""

    def stop(cfg, ds_meta, **_):
        raise Stop(processor_groot._make_relative_action_training_stats_from_dataset_meta(cfg, ds_meta))

    def statistics(who, *place):
        policy = ["--policy.type=groot", "--policy.use_relative_actions=true", "--policy.device=cpu"]
        with pytest.raises(Stop) as stopped:
            run(who, None, *policy, "--policy.push_to_hub=false", *NO_EXTRAS, *place)
        return {
            name: torch.as_tensor(each).tolist() for name, each in stopped.value.args[0]["action"].items()
        }

    monkeypatch.setattr(lerobot_train, "make_policy", stop)
    return statistics


def test_groots_relative_actions_come_from_a_remote_v21(groot_statistics, data, g1, monkeypatch):
    expected = groot_statistics("lerobot", f"--dataset.root={g1}")
    monkeypatch.delattr(LeRobotDataset, "__init__")
    with ObjectServer(data / "lerobot") as server:
        assert groot_statistics("framefeed", f"--dataset.root={server.url}/g1_v21") == expected
        assert not server.requests_for(".mp4")


def test_a_tokenizer_is_not_fitted_on_files_that_it_cannot_read(run, served, tmp_path, capsys):
    policy = ["--policy.type=fineart_vla", "--policy.device=cpu", "--policy.push_to_hub=false", *NO_EXTRAS]
    for root in (served[1], make_dataset(tmp_path / "old", "v2.1", videos=[TOP])):
        run("framefeed", None, *policy, f"--dataset.root={root}")
        assert run.status == 2 and "auto_fit_fast_tokenizer" in capsys.readouterr().err.splitlines()[-1]


def test_what_an_older_dataset_leaves_unsaid(run, tmp_path):
    root = make_dataset(tmp_path / "set", "v2.0", videos=[TOP])
    edit_json(root / "meta/info.json", lambda info: info["features"][TOP].update(names=None))
    entries = [{"episode_index": number, "length": length} for number, length in enumerate((20, 13, 17))]
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, entries)))
    assert run("framefeed", root, "--steps=1")[0]["shapes"] == {TOP: (3, 64, 96)}
    # The rows say which task each episode has. Episode 2 is the last of its task, and episode 1 the only one.
    flags = ["--dataset.eval_split=0.5", "--eval_steps=1", "--steps=1", "--batch_size=30"]
    assert [sorted(step["index"]) for step in run("framefeed", root, *flags)] == [
        [*range(20)],
        [*range(20, 50)],
    ]
