"""examples/groot_loader.py on GR00T's own sample dataset, in the real Trainer of transformers.

GR00T is on no package index. Its step type and its datasets' attributes are stood in for, and the processor
only keeps what it is given.
"""

import enum
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace as Names

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.media import decode_from_start

EXAMPLE = Path(__file__).parents[2] / "examples/groot_loader.py"
Tag = enum.Enum("Tag", {"ARMS": "arms", "WAIST": "waist"})


@pytest.fixture
def example(monkeypatch, in_process):
    transformers = pytest.importorskip("transformers")
    types = Names(VLAStepData=Names, MessageType=enum.Enum("MessageType", {"EPISODE_STEP": "episode_step"}))
    monkeypatch.setitem(sys.modules, "gr00t.data.types", types)
    experiment = Names(Gr00tTrainer=transformers.Trainer)
    monkeypatch.setitem(sys.modules, "gr00t.experiment", Names(experiment=experiment))
    return Names(**runpy.run_path(str(EXAMPLE)))


def source(data, tag, joints, frames, horizon, language="annotation.human.action.task_description"):
    modalities = {
        "video": (["ego_view"], frames),
        "state": (joints, [0]),
        "action": (joints, list(range(horizon))),
        "language": ([language], [0]),
    }
    configs = {name: Names(modality_keys=keys, delta_indices=at) for name, (keys, at) in modalities.items()}
    return Names(dataset_path=data / "lerobot/gr00t_sim_v20", embodiment_tag=tag, modality_configs=configs)


def test_steps_have_the_stored_pictures_joint_groups_and_instruction(example, data):
    arms = source(data, Tag.ARMS, ["left_arm", "right_hand"], [-2, 0], 16)
    root, dataset = arms.dataset_path, example.open_source(arms)
    assert len(dataset) == 2096 - 5 * 15
    step = example.step_of(arms, dataset[416 - 15 + 9])
    rows = pq.read_table(root / "data/chunk-000/episode_000001.parquet").to_pydict()
    np.testing.assert_array_equal(step.states["left_arm"], np.float32(rows["observation.state"])[9:10, :7])
    np.testing.assert_array_equal(step.actions["right_hand"], np.float32(rows["action"])[9:25, 29:35])
    assert step.actions["left_arm"].dtype == np.float32 and step.embodiment is Tag.ARMS
    assert step.text == json.loads((root / "meta/tasks.jsonl").read_text().splitlines()[2])["task"]
    video = decode_from_start(root / "videos/chunk-000/observation.images.ego_view/episode_000001.mp4")
    frames = [frame.to_ndarray(format="rgb24") for _, frame in zip(range(10), video)]
    np.testing.assert_array_equal(step.images["ego_view"], [frames[7], frames[9]])
    with pytest.raises(ValueError, match="sub_task"):
        example.open_source(source(data, Tag.ARMS, ["neck"], [0], 4, "sub_task"))


def test_the_trainer_mixes_embodiments_and_resumes(example, data, torch, tmp_path):
    from transformers import TrainingArguments

    steps = []

    def processor(messages):
        assert [each["type"] for each in messages] == ["episode_step"]
        steps.append(messages[0]["content"])
        return {"state": torch.tensor(next(iter(steps[-1].states.values()))[0, :1])}

    class Model(torch.nn.Linear):
        def forward(self, state):
            return {"loss": super().forward(state).mean()}

    def train(checkpoint=None):
        steps.clear()
        sources = [
            source(data, Tag.ARMS, ["left_arm"], [-2, 0], 16),
            source(data, Tag.WAIST, ["waist"], [0], 4),
        ]
        mixture = type("Sharded", (torch.utils.data.IterableDataset,), {"__iter__": None})()
        vars(mixture).update(datasets=sources, weights=[0.75, 0.25], processor=processor, seed=1)
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ignore_data_skip": True}
        arguments = TrainingArguments(
            tmp_path, max_steps=3, save_steps=2, per_device_train_batch_size=8, **quiet
        )
        collator = torch.utils.data.default_collate
        example.Trainer(Model(1, 1), arguments, collator, train_dataset=mixture).train(checkpoint)
        return [
            (step.embodiment, len(step.images["ego_view"]), chunk.shape, chunk.tobytes())
            for step in steps
            for chunk in step.actions.values()
        ]

    whole = train()
    assert {each[:3] for each in whole} == {(Tag.ARMS, 2, (16, 7)), (Tag.WAIST, 1, (4, 3))}
    assert len(whole) == 24 and train(str(tmp_path / "checkpoint-2")) == whole[16:]
