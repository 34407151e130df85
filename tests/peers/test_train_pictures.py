"""On the robot, a policy that lerobot's own tools load sees what it saw in evaluation."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import make_pre_post_processors
from lerobot.policies.common.vla_utils import resize_with_pad, resize_with_pad_torch
from lerobot.policies.groot import processor_groot
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.scripts import lerobot_train

import framefeed as ff
from framefeed.integrations.lerobot.step import PreprocessorStep
from framefeed.pixels.presets import preset_of
from framefeed.samples.preprocessor import as_config, evaluation_settings
from support.training import TOP, trainer_runs  # noqa: F401

CROPPING = ["--augment=crop_scale=0.5,brightness=0.3", "--image-size=48x48", "--letterbox"]
SAVING = ["--save_checkpoint=true", "--steps=1", '--policy.normalization_mapping={"VISUAL": "IDENTITY"}']


def loaded(folder, **options):
    return make_pre_post_processors(PreTrainedConfig.from_pretrained(folder), folder, **options)[0]


def steps_of(folder):
    steps = json.loads((folder / "policy_preprocessor.json").read_text())["steps"]
    return [step["class"] for step in steps if "class" in step]


def test_a_loaded_policy_sees_raw_frames_as_evaluation_did(run, cameras, tmp_path, monkeypatch):
    preprocess, seen = lerobot_train._preprocess_dataset_batch, []
    spy = lambda *arguments: seen.append(preprocess(*arguments)) or seen[-1]  # noqa: E731
    monkeypatch.setattr(lerobot_train, "_preprocess_dataset_batch", spy)
    run("framefeed", cameras, *CROPPING, *SAVING, "--dataset.eval_split=0.5", "--eval_steps=1")
    saved, batch = tmp_path / "run0/checkpoints/last/pretrained_model", seen[-1]
    raw = ff.LeRobotDataset(cameras, return_uint8=True, channels_last=True, array_type="numpy")
    item = raw[int(batch["index"][0])]
    frame = {key: item[key] for key in (*raw.meta.camera_keys, "observation.state")}
    frame = prepare_observation_for_inference(frame, torch.device("cpu"))
    ours = loaded(saved, trust_remote_code=True)(frame)
    for key in raw.meta.camera_keys:
        assert ours[key].shape == (1, 3, 48, 48) and (ours[key][0] - batch[key][0]).abs().mean() < 1.5 / 255

    with pytest.raises(ValueError, match="trust_remote_code"):
        loaded(saved)
    program = (
        "import sys; sys.modules['framefeed'] = None; from lerobot.processor import PolicyProcessorPipeline\n"
    )
    program += "PolicyProcessorPipeline.from_pretrained("
    program += "sys.argv[1], 'policy_preprocessor.json', trust_remote_code=True)"
    failed = subprocess.run([sys.executable, "-c", program, saved], capture_output=True, text=True)
    assert failed.returncode and "Make sure the module 'framefeed" in failed.stderr


def test_a_checkpoint_has_the_step_of_its_own_run_and_none_without_geometry(run, cameras, tmp_path):
    run("framefeed", cameras, *CROPPING, *SAVING)
    first = tmp_path / "run0/checkpoints/last/pretrained_model"
    assert steps_of(first) == ["framefeed.integrations.lerobot.step.PreprocessorStep"]
    run("framefeed", None, f"--config_path={first}", "--resume=true", "--steps=2")
    second = tmp_path / "run0/checkpoints/000002/pretrained_model"
    for name in ("policy_preprocessor.json", "framefeed.json"):
        assert (second / name).read_text() == (
            second.parent.parent / "000001/pretrained_model" / name
        ).read_text()
    tuning = [
        f"--policy.path={second}",
        "--dataset.repo_id=test/set",
        f"--dataset.root={cameras}",
        *SAVING[:2],
    ]
    tuning += ["--output_dir=tuned", "--trackio.enable=false", "--num_workers=0", "--batch_size=2"]
    (step,) = run("framefeed", None, *tuning, "--augment", "--cache=8MiB")
    assert set(step["shapes"].values()) == {(3, 64, 96)}
    assert loaded(tmp_path / "tuned/checkpoints/last/pretrained_model")


def test_simulation_and_the_hub_get_the_step_under_the_policys_names(run, cameras, monkeypatch):
    published = []
    monkeypatch.setattr(
        lerobot_train,
        "publish_trained_model",
        lambda _, __, preprocessor, *a, **k: published.append(preprocessor),
    )
    run(
        "framefeed",
        cameras,
        *CROPPING,
        "--steps=1",
        "--policy.push_to_hub=true",
        "--policy.repo_id=test/none",
    )
    assert [type(step).__name__ for step in published[0].steps[:2]] == [
        "RenameObservationsProcessorStep",
        "PreprocessorStep",
    ]


def of_picture(picture, **options):
    return ff.Dataset.from_episodes([{TOP: picture[None]}], **options)


def ramps(height, width):
    y, x = np.mgrid[:height, :width]
    return np.stack([30 + 200 * x / width, 30 + 200 * y / height, 130 + 0 * x], -1).round().astype(np.uint8)


def test_the_step_keeps_leading_axes_and_types():
    picture = ramps(60, 80)
    dataset = of_picture(
        picture, image_size=(32, 32), augment=ff.Augment(0.5).for_evaluation(), return_uint8=True
    )
    step = PreprocessorStep(
        json.loads(json.dumps(as_config(evaluation_settings(dataset.batch_driver().samples))))
    )
    raw, wanted = torch.from_numpy(picture).permute(2, 0, 1), dataset[0][TOP]
    assert torch.equal(step.observation({TOP: raw})[TOP], wanted)
    window = step.observation({TOP: raw.expand(2, 3, -1, -1, -1) / 255, "other": 1})
    assert torch.equal(window[TOP], wanted.expand(2, 3, -1, -1, -1) / 255) and window["other"] == 1
    for bad in (raw.float(), raw.permute(1, 2, 0)):
        with pytest.raises(ff.FramefeedError, match=TOP):
            step.observation({TOP: bad})


def groot(transform, **settings):
    def process(picture):
        sizes = {"image_crop_size": [230, 230], "image_target_size": [256, 256]}
        levels = (picture[0] * 255).round().byte()
        if transform is processor_groot._transform_n1_7_image_for_vlm_torch:
            return transform(levels, **sizes, **settings) / 255
        return torch.from_numpy(transform(levels.permute(1, 2, 0).numpy(), **sizes, **settings)) / 255

    return process


POLICIES = [
    ("openpi", lambda picture: resize_with_pad_torch(picture, 224, 224)),
    ("smolvla", lambda picture: resize_with_pad(picture, 512, 512, pad_value=0)),
    (
        "groot",
        groot(
            processor_groot._transform_n1_7_image_for_vlm_torch, shortest_image_edge=None, crop_fraction=None
        ),
    ),
    (
        "groot",
        groot(
            processor_groot._transform_n1_7_image_for_vlm_albumentations,
            shortest_image_edge=256,
            crop_fraction=0.95,
        ),
    ),
]


@pytest.mark.parametrize(("recipe", "process"), POLICIES)
def test_a_recipes_evaluation_is_what_the_policy_makes_of_a_raw_picture(recipe, process):
    for size in [(480, 640), (480, 848), (720, 1280), (376, 672), (640, 427), (100, 233)]:
        picture = ramps(*size)
        ours = process(of_picture(picture, **preset_of(recipe).for_evaluation().options([TOP]))[0][TOP][None])
        theirs = process(torch.from_numpy(picture).permute(2, 0, 1)[None] / 255)
        assert ours.shape == theirs.shape and (ours - theirs).abs().max() < 2 / 255, size
