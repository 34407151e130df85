"""lerobot's own trainer, on our reader.

Its datasets come from `datasets.py`, and its accelerator is made to hand each prepared
DataLoader to `loader.py`. `checkpoints.py` adds to what it saves.
"""

import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from msgspec.structs import asdict

from framefeed.errors import BadValueError, FramefeedError, printable
from framefeed.integrations.lerobot.augment import augment_of
from framefeed.integrations.lerobot.checkpoints import Checkpoints, Flags
from framefeed.integrations.lerobot.datasets import make_datasets, whole_dataset_sampler
from framefeed.integrations.lerobot.loader import take_over
from framefeed.integrations.lerobot.patching import lerobot_module, replaced
from framefeed.loader.ranks import rank_and_world_size
from framefeed.pixels.presets import LEROBOT, Preset, preset_of


def train(arguments: Sequence[str], flags: Flags) -> None:
    """Run `lerobot-train` with these arguments, on framefeed's reader with these flags."""
    script = lerobot_module("scripts.lerobot_train")
    make_accelerator, checkpoints, devices = script.make_accelerator, Checkpoints(), list[Any]()

    def make_our_datasets(config: Any) -> tuple[Any, Any]:
        if config.dataset.streaming:
            raise BadValueError(
                "--dataset.streaming=true would bypass framefeed, which reads remote data where it lies "
                "with a full shuffle. Leave the flag out."
            )
        used = (
            flags.resumed_from(config.checkpoint_path / script.PRETRAINED_MODEL_DIR)
            if config.resume
            else flags
        )
        preset = preset_of(used.augment).sized(used.image_size, bool(used.letterbox))
        options = asdict(used) | {
            "image_size": preset.image_size,
            "letterbox": preset.letterbox,
            "augment": None,
        }
        del options["look_ahead"]  # It is the loader's.
        chosen = _chosen_preset(
            config.dataset.image_transforms, preset if used.augment else None, used.augment == LEROBOT
        )
        training, evaluation = make_datasets(config, options, chosen, run, devices[-1])
        checkpoints.describe(used, training.dataset, config.rename_map)
        _warn_of_other_sizes(config, training.meta)
        return training, evaluation

    def make_our_accelerator(config: Any) -> Any:
        accelerator = make_accelerator(config)
        devices.append(accelerator.device)
        prepare = accelerator.prepare_data_loader

        def prepare_ours(*arguments: Any, **options: Any) -> Any:
            prepared = prepare(*arguments, **options)
            look_ahead = checkpoints.flags.look_ahead or "auto"
            if (loader := take_over(prepared, config.seed or 0, look_ahead)) is not None:
                run.enter_context(loader)
            return prepared

        accelerator.prepare_data_loader = prepare_ours
        return accelerator

    ours = {"make_train_eval_datasets": make_our_datasets, "make_accelerator": make_our_accelerator}
    with (
        ExitStack() as run,
        replaced(script, submit_to_hf=_refuse_remote_job, EpisodeAwareSampler=whole_dataset_sampler, **ours),
        checkpoints.patching(script),
        replaced(sys, argv=["framefeed train", *arguments]),
    ):
        script.main()


def _chosen_preset(transforms: Any, preset: Preset | None, takes_settings: bool) -> Preset | None:
    """A preset shapes the pictures in place of lerobot's transforms, or else as their settings say."""
    if preset is None:
        _hint_at_augment(transforms)
        return None
    if transforms.enable and (transforms.backend != "dataloader" or not takes_settings):
        raise BadValueError(
            "--augment and --dataset.image_transforms.enable=true would each augment the pictures.",
            remedy="Leave one out. On the dataloader backend, a bare --augment takes those over.",
        )
    return replace(preset, augment=augment_of(transforms)) if takes_settings else preset


def _hint_at_augment(transforms: Any) -> None:
    if transforms.enable and transforms.backend == "dataloader" and rank_and_world_size()[0] == 0:
        with suppress(FramefeedError):
            augment_of(transforms)
            message = (
                "These image_transforms run in Python, and cost several times as much as decoding. "
                "--augment draws from the same distribution as frames are decoded, with other random numbers."
            )
            warnings.warn(message, stacklevel=2)


def _refuse_remote_job(config: Any) -> None:
    raise BadValueError("--job.target would train elsewhere, without framefeed. Run this command there.")


def _warn_of_other_sizes(config: Any, meta: Any) -> None:
    trained = (config.trainable_config.input_features or {}) if config.resume else {}
    for key in meta.camera_keys:
        if key in trained and sorted(trained[key].shape) != sorted(meta.shapes[key]):
            message = (
                f"The checkpoint's policy takes {key!r} as {trained[key].shape}, but this run gives "
                f"{meta.shapes[key]}. Resume with the --image-size and --augment of the first run."
            )
            warnings.warn(printable(message), stacklevel=2)
