"""`framefeed train --mixture`: shares, windows, splits and resuming, and real runs."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import av
import numpy as np
import pytest
import torch
from lerobot.common.train_utils import build_card_context
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.scripts import lerobot_train

import framefeed as ff
from support import recordings
from support.datasets import code, make_dataset
from support.hdf5 import write_libero
from support.media import painted_numbers
from support.rlds import write_bridge
from support.training import SMALL_ACT, TOP, trainer_runs  # noqa: F401

SIDE = "observation.images.side"
MIXTURE = f"""
samples = 24
[[source]]
lerobot = "fast"
weight = 1
[[source]]
lerobot = "slow"
weight = 2
rename = {{cam = "{TOP}"}}
"""
LENGTHS = [(9, 8, 7, 6), (8, 7, 9, 6)]
FLAGS = [flag for flag in SMALL_ACT if not flag.startswith("--dataset.")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    make_dataset(folder / "fast", lengths=LENGTHS[0], videos=[TOP, SIDE])
    make_dataset(folder / "slow", "v2.0", LENGTHS[1], fps=10)
    return folder


@pytest.fixture
def train(run, sources, tmp_path, monkeypatch):
    """Trains on a file with this text, and gives the steps. Each also has its `batch`, before any policy."""
    preprocess, batches = lerobot_train._preprocess_dataset_batch, []

    def spy(batch, *arguments):
        batches.append(dict(batch))
        return preprocess(batch, *arguments)

    def train(text, *arguments):
        batches.clear()
        (tmp_path / "mix.toml").write_text(text or MIXTURE)
        fresh = [*FLAGS, "--mixture=mix.toml", f"--output_dir={tmp_path / 'out'}"] if text else []
        shutil.rmtree(tmp_path / "out", ignore_errors=True) if text else None
        steps = run("framefeed", None, *fresh, *arguments)
        return [step | {"batch": batch} for step, batch in zip(steps, batches, strict=True)]

    for name in ("fast", "slow"):
        (tmp_path / name).symlink_to(sources / name)
    monkeypatch.setattr(lerobot_train, "_preprocess_dataset_batch", spy)
    return train


def samples(steps, is_training=True):
    """Each one's source, episode and frame."""
    keys = ("dataset_index", "episode_index", "frame_index")
    batches = (step["batch"] for step in steps if step["train"] == is_training)
    return [each for batch in batches for each in zip(*(batch[key].tolist() for key in keys))]


def frames_of(source, episodes, dropped=0):
    return [(source, e, frame) for e in episodes for frame in range(LENGTHS[source][e] - dropped)]


def test_shares_hold_in_every_epoch_with_dropped_frames_and_a_split(train, monkeypatch):
    monkeypatch.setattr(ACTConfig, "drop_n_last_frames", 2, raising=False)
    steps = train(MIXTURE, "--batch_size=12", "--steps=6", "--dataset.eval_split=0.5", "--eval_steps=6")
    seen = samples(steps)
    assert [Counter(each[0] for each in seen[at : at + 24]) for at in (0, 24, 48)] == [{0: 8, 1: 16}] * 3
    for source, drawn in ((0, 24), (1, 48)):  # Each goes through all its frames before it repeats one.
        kept, counts = frames_of(source, (0, 1), 2), Counter(each for each in seen if each[0] == source)
        assert sorted(counts) == kept and set(counts.values()) == {drawn // len(kept), drawn // len(kept) + 1}
    assert samples(steps, False) == frames_of(0, (2, 3), 2) + frames_of(1, (2, 3), 2)


RANK_PROGRAM = """
import json, os, sys
from lerobot.scripts import lerobot_train
from framefeed.cli.app import main

preprocess, log = lerobot_train._preprocess_dataset_batch, open("rank" + os.environ["RANK"], "w", 1)
def spy(batch, *more):
    print(json.dumps(list(zip(batch["dataset_index"].tolist(), batch["index"].tolist()))), file=log)
    return preprocess(batch, *more)
lerobot_train._preprocess_dataset_batch = spy
sys.exit(main(["train", *sys.argv[1:]]))
"""


def test_two_ranks_share_each_epoch(train, tmp_path):
    flags = ["--image-size=32x32", "--steps=4"]
    alone = [
        list(zip(s["batch"]["dataset_index"].tolist(), s["index"]))
        for s in train(MIXTURE, *flags, "--batch_size=12")
    ]
    (tmp_path / "rank.py").write_text(RANK_PROGRAM)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, "rank.py", *FLAGS, *flags, "--mixture=mix.toml", "--batch_size=6", "--output_dir=two"]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    ranks = (map(json.loads, (tmp_path / f"rank{n}").read_text().splitlines()) for n in (0, 1))
    assert [list(map(tuple, first + second)) for first, second in zip(*ranks)] == alone


def test_windows_are_in_steps_whatever_the_fps_or_the_file_says(train):
    (step,) = train(
        f'delta_steps = {{"{TOP}" = [-1, 0], action = [0]}}\n{MIXTURE}', "--batch_size=24", "--steps=1"
    )
    batch = step["batch"]
    assert step["shapes"] == {TOP: (3, 64, 96), SIDE: (3, 64, 96)}
    for n, (source, episode, frame) in enumerate(samples([step])):
        ahead = np.minimum(np.arange(5), LENGTHS[source][episode] - 1 - frame)
        assert batch["action"][n, :, 0].tolist() == (-batch["index"][n].item() - ahead).tolist()
        assert painted_numbers(batch[TOP][n].numpy()) == code(episode, frame)
        assert bool(batch[SIDE][n].any()) == (source == 0)


def test_a_resumed_run_needs_no_flag_and_goes_on_as_the_whole_one(train, tmp_path):
    text = "augment = {crop_scale = [0.5, 1.0]}\n" + MIXTURE
    whole = train(text, "--batch_size=9", "--steps=7", "--save_checkpoint=true", "--save_freq=4")
    saved = tmp_path / "out/checkpoints/000004/pretrained_model/train_config.json"
    assert json.loads(saved.read_text())["dataset"]["repo_id"] == "mixture-mix"
    (tmp_path / "mix.toml").rename(tmp_path / "kept.toml")
    saved.write_text(saved.read_text().replace("mix.toml", "kept.toml"))
    rest = train(None, f"--config_path={saved}", "--resume=true", "--save_checkpoint=false")
    assert samples(rest) == samples(whole[4:]) and len(rest) == 3
    assert [step["loss"] for step in rest] == [step["loss"] for step in whole[4:]]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("augment = {brightness = [0.2, 0.4]}\n" + MIXTURE, []),
        (MIXTURE + "augment = {brightness = [0.2, 0.4]}", []),
        (MIXTURE, ["--augment=brightness=0.2:0.4"]),
        (MIXTURE, ["--dataset.image_transforms.enable=true"]),
    ],
    ids=["file", "source", "flag", "python"],
)
def test_only_training_is_augmented_and_each_source_shares_the_cap(train, sources, text, flags):
    split = ["--dataset.eval_split=0.5", "--eval_steps=1", "--max_eval_samples=4", "--steps=1"]
    steps = train(text, *flags, *split, "--batch_size=6")
    assert samples(steps, False) == [(0, 2, 0), (0, 3, 0), (1, 2, 0), (1, 3, 0)]
    slow = ff.LeRobotDataset(sources / "slow", return_uint8=True)
    for batch, is_plain in ((steps[0]["batch"], False), (steps[1]["batch"], True)):
        places = batch["dataset_index"].nonzero()[:, 0]
        assert len(places)
        assert all(torch.equal(batch[TOP][n], slow[batch["index"][n]]["cam"]) for n in places) == is_plain


def test_the_readers_flags_and_the_model_card(train, monkeypatch):
    cards, make_loaders = [], lerobot_train.make_dataloaders

    def spy(config, dataset, *more):
        cards.append(build_card_context(config, dataset.meta, {}, {}))
        return make_loaders(config, dataset, *more)

    monkeypatch.setattr(lerobot_train, "make_dataloaders", spy)
    flags = ["--camera", TOP, "--image-size=32x48", "--cache=8MiB", "--steps=1"]
    (step,) = train(MIXTURE, *flags)
    assert step["shapes"] == {TOP: (3, 32, 48)}
    assert (cards[0]["dataset"]["episodes"], cards[0]["cameras"]) == (8, ["top"])
    assert cards[0]["dataset"]["tasks"] == ["pick up the cube", "put it down"]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (MIXTURE, ["--dataset.exclude_episodes=[1]"], "Set episodes in the [[source]]"),
        (MIXTURE, ["--dataset.revision=main"], "--dataset.revision"),
        (MIXTURE, ["--sample_weighting.type=rabc"], "rabc reads the files of one"),
        (MIXTURE + "episodes = [0, 1]", ["--dataset.eval_split=0.1"], "slow) has nothing left to train on"),
        (MIXTURE + 'drop = ["action"]', [], "slow) has no 'action'"),
        (MIXTURE + "colour = 1", [], "takes no 'colour'"),
    ],
    ids=["episodes", "revision", "rabc", "split", "action", "typo"],
)
def test_what_cannot_apply_is_refused(train, run, capsys, text, flags, cause):
    assert (train(text, *flags), run.status) == ([], 2)
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_quantiles_that_are_not_stored_are_computed(run, train, sources, capsys, monkeypatch, is_mixed):
    make_policy, stats = lerobot_train.make_policy, {}
    monkeypatch.setattr(
        lerobot_train,
        "make_policy",
        lambda **given: stats.update(given["ds_meta"].stats) or make_policy(**given),
    )
    flags = ['--policy.normalization_mapping={"ACTION": "QUANTILES"}', "--steps=1"]
    text = MIXTURE.replace("weight = 2", "weight = 0")
    assert train(text, *flags) if is_mixed else run("framefeed", sources / "fast", *flags)
    assert stats["action"]["q01"][0] == pytest.approx(np.quantile(-np.arange(30), 0.01), abs=0.3)
    assert "q01" not in stats["observation.state"] and "lack the q01 of 'action'" in capsys.readouterr().err


def test_a_bare_recording_is_sent_to_the_file(run, tmp_path, capsys):
    assert (run("framefeed", recordings.make_bag(tmp_path / "bag")), run.status) == ([], 2)
    assert "pass that as --mixture" in capsys.readouterr().err


def test_groot_gets_relative_statistics_of_a_mixture(run, monkeypatch):
    from lerobot.policies.groot import processor_groot

    def stop(cfg, ds_meta, **_):
        raise InterruptedError(
            processor_groot._make_relative_action_training_stats_from_dataset_meta(cfg, ds_meta)
        )

    monkeypatch.setattr(lerobot_train, "make_policy", stop)
    make_dataset("long", lengths=(45, 50), fps=10)
    with open("one.toml", "w") as file:
        file.write('[[source]]\nlerobot = "long"\n')
    policy = ["--policy.type=groot", "--policy.use_relative_actions=true", "--policy.device=cpu"]
    policy += ["--policy.push_to_hub=false", "--trackio.enable=false"]
    means = []
    for place in (["--mixture=one.toml"], ["--dataset.repo_id=long", "--dataset.root=long"]):
        with pytest.raises(InterruptedError) as stopped:
            run("framefeed", None, *policy, *place)
        means.append(np.asarray(stopped.value.args[0]["action"]["mean"]))
    assert means[0].any() and np.array_equal(*means)


REAL_RUN = ["--batch_size=8", "--steps=60", "--policy.optimizer_lr=1e-3", "--policy.use_vae=false"]
REAL_MIXTURE = """
image_size = [64, 64]
[[source]]
lerobot = "{data}/lerobot/g1_v30"
weight = 3
[[source]]
lerobot = "{data}/lerobot/gr00t_sim_v20"
weight = 1
cameras = ["observation.images.ego_view"]
frames_by = "position"
"""
REAL_RECORDINGS = """
[[source]]
recordings = "bags/*"
fps = 15
cameras = {"observation.images.front" = "/camera/front"}
features = {"observation.state" = "/joint_states.position", action = {latest = "/joint_cmd.position"}}
task = {latest = "/instruction.data"}
"""


def assert_learns(steps):
    first, last = (np.mean([step["loss"] for step in part]) for part in (steps[:5], steps[-5:]))
    print(f"Mean loss of the first five steps: {first:.2f}; of the last five: {last:.2f}")
    assert len(steps) == 60 and last < 0.9 * first


def test_a_real_run_on_two_robots(train, data):
    steps = train(REAL_MIXTURE.format(data=data), *REAL_RUN)
    assert_learns(steps)
    assert list(steps[0]["shapes"]) == ["observation.images.cam_high", "observation.images.ego_view"]
    assert steps[0]["batch"]["action"].shape == (8, 5, 44)
    assert 90 < sum(each[0] for each in samples(steps)) < 150  # Of 480, from a shuffled epoch.


def replay(dataset, folder):
    """An episode as its robot would have recorded it: H.264, joints and commands, in two files."""
    items = dataset[:]
    pictures = (av.VideoFrame.from_ndarray(item["observation.images.cam_high"], "rgb24") for item in items)
    topics = [recordings.video_messages(recordings.encode(pictures))]
    for topic, key in ((recordings.JOINTS, "observation.state"), ("/joint_cmd", "action")):
        fields = ({"name": [], "position": item[key].tolist(), "velocity": []} for item in items)
        kind = topic, "sensor_msgs/JointState", "cdr"
        topics.append(
            [recordings.Message(*kind, recordings.tick_ns(n), each) for n, each in enumerate(fields)]
        )
    topics.append(recordings.on_change(recordings.INSTRUCTION, {0: items[0]["task"]}))
    recordings.write_bag(folder, recordings.by_time(*topics), [100])


def test_a_real_run_on_recordings(train, g1, tmp_path):
    look = {"image_size": (64, 96), "channels_last": True, "return_uint8": True, "array_type": "numpy"}
    for episode in (0, 1):
        replay(ff.LeRobotDataset(g1, episodes=[episode], **look), tmp_path / f"bags/run{episode}")
    steps = train(REAL_RECORDINGS, *REAL_RUN)
    assert_learns(steps)
    assert steps[0]["batch"]["action"].shape == (8, 5, 26)
    assert {each[1] for each in samples(steps)} == {0, 1}


def test_an_rlds_dataset_trains(train, tmp_path):
    write_bridge(tmp_path / "bridge")
    text = f"""
    [[source]]
    rlds = "bridge"
    fps = 5
    cameras = {{"{TOP}" = "observation/image_0"}}
    features = {{action = "action", "observation.state" = "observation/state"}}
    """
    batches = [step["batch"] for step in train(text)]
    rows = [row for batch in batches for row in painted_numbers(batch[TOP])]
    assert rows == [row for batch in batches for row in batch["action"][:, 0, 0].tolist()]
    assert sorted(rows) == list(range(12))


FOUR_FORMATS = """
image_size = [64, 64]
[[source]]
rlds = "{data}/rlds/octo_bridge"
weight = 1
fps = 5
cameras = {{"{top}" = "observation/image_0"}}
features = {{action = "action", "observation.state" = "observation/state"}}
[[source]]
zarr = "{data}/zarr/pusht_cchi_v7_replay.zarr"
weight = 1
fps = 10
episodes = [0, 1]
cameras = {{"{top}" = "img"}}
features = {{action = "action", "observation.state" = "state"}}
task = "push the T onto the target"
[[source]]
hdf5 = "bowl_demo.hdf5"
weight = 1
cameras = {{"{top}" = "obs/agentview_rgb"}}
features = {{action = "actions", "observation.state" = ["obs/joint_states", "obs/gripper_states"]}}
[[source]]
lerobot = "{data}/lerobot/g1_v30"
weight = 1
rename = {{"observation.images.cam_high" = "{top}"}}
"""


def test_bridge_push_t_hdf5_and_g1_train_together(train, run, data, tmp_path):
    """Each sample that the policy gets must be the one that its source gives alone."""
    libero = write_libero(tmp_path / "bowl_demo.hdf5")
    steps = train(f"samples = 24{FOUR_FORMATS.format(data=data, top=TOP)}", "--batch_size=8")
    assert run.status == 0 and np.isfinite([step["loss"] for step in steps]).all()
    assert Counter(each[0] for each in samples(steps)) == dict.fromkeys(range(4), 6)

    def alone(path, camera, action, **more):
        look = {"image_size": (64, 64), "return_uint8": True, "delta_steps": {action: range(5)}}
        return ff.open_dataset(path, cameras={TOP: camera}, **look, **more), action

    pushing = {"episodes": [0, 1], "task": "push the T onto the target"}
    sources = [
        alone(data / "rlds/octo_bridge", "observation/image_0", "action"),
        alone(data / "zarr/pusht_cchi_v7_replay.zarr", "img", "action", **pushing),
        alone(libero, "obs/agentview_rgb", "actions"),
        alone(data / "lerobot/g1_v30", "observation.images.cam_high", "action"),
    ]
    for batch in (step["batch"] for step in steps):
        for n, source in enumerate(batch["dataset_index"].tolist()):
            dataset, action = sources[source]
            item = dataset[batch["index"][n]]
            width = item[action].shape[1]
            assert torch.equal(batch[TOP][n], item[TOP]) and batch["task"][n] == item["task"]
            assert torch.equal(batch["action"][n, :, :width], item[action].float())
            assert not batch["action"][n, :, width:].any()
