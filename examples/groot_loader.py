"""Fine-tune Isaac-GR00T (N1.6 and later) on framefeed's batches. Run it in GR00T's environment:

    python groot_loader.py gr00t/experiment/launch_finetune.py --dataset-path ... --embodiment-tag ...

GR00T decodes whole episodes and shuffles within shards. Here each sample is decoded by itself, in an exact
shuffle that resumes where it stopped. GR00T still builds its datasets, so its statistics, mixture weights and
processor are the ones that it would use. The processor crops, jitters and normalises, and makes actions
relative, so it gets the stored pictures and numbers.
"""

import json
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
from gr00t.data.types import MessageType, VLAStepData
from gr00t.experiment import experiment

import framefeed as ff

DEFAULT_COLUMNS = {"state": "observation.state", "action": "action"}


def key_of(source, modality, name):
    """Embodiments may use one name for different things, so each has its own keys in a mixture."""
    return f"{source.embodiment_tag.value}.{modality}.{name}"


def named_parts(parts, text_column, sentences, batch):
    """A batch's columns, cut into the joint groups of meta/modality.json, and its instructions."""
    groups = {}
    for key, (column, steps, numbers) in parts.items():
        values = batch[column][:, steps]
        groups[key] = values.reshape(*values.shape[:2], -1)[..., numbers].astype(np.float32)
    # framefeed tries this function on made-up numbers too, which have no sentence.
    texts = [sentences.get(int(n), "") for n in batch[text_column].flat] if text_column else batch["task"]
    return groups | {"text": texts}


def open_source(source):
    """The samples of one of GR00T's `ShardedSingleStepDataset`s."""
    root, configs = Path(source.dataset_path), source.modality_configs
    layout = json.loads((root / "meta/modality.json").read_text())
    cameras = {
        key_of(source, "video", name): layout["video"][name].get("original_key", f"observation.images.{name}")
        for name in configs["video"].modality_keys
    }
    windows, parts = {key: list(configs["video"].delta_indices) for key in cameras}, {}
    for modality, default in DEFAULT_COLUMNS.items():
        offsets = list(configs[modality].delta_indices)
        for name in configs[modality].modality_keys:
            group = layout[modality][name]
            window = windows.setdefault(column := group.get("original_key") or default, [])
            window += [offset for offset in offsets if offset not in window]
            steps, numbers = list(map(window.index, offsets)), slice(group["start"], group["end"])
            parts[key_of(source, modality, name)] = column, steps, numbers

    (language,), text_column = configs["language"].modality_keys, None
    if language.startswith("annotation."):
        text_column = layout["annotation"][language.removeprefix("annotation.")].get("original_key", language)
    elif language != "task":
        raise ValueError(f"This example reads 'task' or an annotation as the instruction, not {language!r}.")
    tasks = map(json.loads, filter(str.strip, (root / "meta/tasks.jsonl").read_text().splitlines()))
    sentences = {task["task_index"]: task["task"] for task in tasks}

    # GR00T gives row n frame n, whatever the timestamps say.
    pictures = {"cameras": cameras, "frames_by": "position", "channels_last": True, "return_uint8": True}
    dataset = ff.LeRobotDataset(root, delta_steps=windows, array_type="numpy", **pictures)
    if text_column and (unknown := set(dataset.column(text_column).ravel().tolist()) - sentences.keys()):
        raise ValueError(f"{root}: {text_column} has {min(unknown)}, which meta/tasks.jsonl lacks.")
    dataset = dataset.map_columns(partial(named_parts, parts, text_column, sentences))
    # GR00T leaves out the steps at an episode's end that have no whole chunk of actions.
    horizon = max(configs["action"].delta_indices) - min(configs["action"].delta_indices) + 1
    lengths = dataset.meta.episodes["length"]
    return dataset.select(np.concatenate([np.arange(n) <= n - horizon for n in lengths]))


def step_of(source, item):
    def named(modality):
        return {
            name: item[key_of(source, modality, name)]
            for name in source.modality_configs[modality].modality_keys
        }

    # As in lerobot, a window of one frame has no time axis.
    images = {name: list(each.reshape(-1, *each.shape[-3:])) for name, each in named("video").items()}
    return VLAStepData(
        images=images,
        states=named("state"),
        actions=named("action"),
        text=item["text"],
        embodiment=source.embodiment_tag,
    )


def processed_batch(sources, processor, collator, items):
    steps = [step_of(sources[int(item.get("dataset_index", 0))], item) for item in items]
    return collator(
        [processor([{"type": MessageType.EPISODE_STEP.value, "content": step}]) for step in steps]
    )


class Trainer(experiment.Gr00tTrainer):
    def get_train_dataloader(self):
        theirs = self.train_dataset
        sources = [open_source(each) for each in theirs.datasets]
        dataset = ff.Mixture(sources, weights=list(theirs.weights)) if len(sources) > 1 else sources[0]
        self.args.ignore_data_skip = False  # Skipping costs nothing here, so a resumed run goes on exactly.
        workers = self.args.dataloader_num_workers  # The processor is slow, and runs in these.
        return dataset.to_dataloader(
            self._train_batch_size,
            shuffle=True,
            seed=theirs.seed,
            drop_last=True,
            collate_fn=partial(processed_batch, theirs.datasets, theirs.processor, self.data_collator),
            pin_memory=self.args.dataloader_pin_memory,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
        )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    experiment.Gr00tTrainer, sys.argv = Trainer, sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
