"""lerobot's own trainer, on our reader.

lerobot picks a plug-in reader by a field of the dataset's meta/info.json, and refuses v2 before that. So
for an unmodified dataset, the two names through which its factory opens one are replaced for the run.
Its accelerator is made to hand each prepared DataLoader to `loader.py`.
"""

import importlib
import importlib.metadata
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.errors import BadValueError, FramefeedError, MissingFileError, UnavailableError, printable
from framefeed.lerobot.dataset import LeRobotDataset
from framefeed.lerobot.selection import RowOfIndex
from framefeed.loading.order import rank_and_world_size
from framefeed.pixels.presets import Preset
from framefeed.training.augment import augment_of
from framefeed.training.loader import take_over

_SUPPORTED = "lerobot[training]>=0.7.1,<0.8"
_REMEDY = f"Run `pip install '{_SUPPORTED}'`, or use framefeed.LeRobotDataset in a loop of your own."


class TrainerDataset(LeRobotDataset):
    """Adds what only the trainer asks of a dataset."""

    @property
    def hf_dataset(self) -> Any:
        """The one column that the trainer takes from it. Without it, `max_eval_samples` would be ignored."""
        self._lerobot_source.table.load(np.arange(len(self._selection.numbers)))
        return SimpleNamespace(
            data=pa.table({"task_index": self._lerobot_source.table.numbers("task_index", slice(None))})
        )

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        """The sampler also needs it if the listed episodes leave gaps in `index`."""
        if np.array_equal(self._selection.first_indexes, self._selection.edges[:-1]):
            return super().absolute_to_relative_idx
        return RowOfIndex(self._selection)


def train(
    arguments: Sequence[str],
    reader_options: Mapping[str, Any],
    preset: Preset | None = None,
    takes_settings: bool = False,
) -> None:
    """Run `lerobot-train` with these arguments. `reader_options` go to `LeRobotDataset`.

    A `preset` shapes the pictures in place of lerobot's transforms, or else as their settings say.
    """
    script, factory = _import_trainer()
    open_dataset = partial(TrainerDataset, **reader_options)
    make_datasets, make_accelerator = script.make_train_eval_datasets, script.make_accelerator

    def load_metadata(*names: Any, **place: Any) -> Any:
        return open_dataset(*names, **place, cache=None, cache_dir=None).meta

    def make_checked_datasets(config: Any) -> Any:
        if config.dataset.streaming:
            raise BadValueError(
                "--dataset.streaming=true would bypass framefeed, which reads remote data where it lies "
                "with a full shuffle. Leave the flag out."
            )
        source, transforms = config.dataset, config.dataset.image_transforms
        place = ("root", "revision", "repo_type", "storage_options", "subfolder")
        meta = load_metadata(source.repo_id, **{name: getattr(source, name) for name in place})
        _check_fit(config, meta)
        if preset is None:
            _hint_at_augment(transforms)
            return make_datasets(config)
        if transforms.enable and (transforms.backend != "dataloader" or not takes_settings):
            raise BadValueError(
                "--augment and --dataset.image_transforms.enable=true would each augment the pictures.",
                remedy="Leave one out. On the dataloader backend, a bare --augment takes those over.",
            )
        chosen = replace(preset, augment=augment_of(transforms)) if takes_settings else preset
        cameras = [key for key in meta.camera_keys if key not in meta.depth_keys]

        def open_augmented(*names: Any, image_transforms: Any, **options: Any) -> Any:
            shaping = chosen.for_evaluation() if image_transforms is None else chosen
            return open_dataset(*names, **options, **shaping.options(cameras))

        # With these settings, the factory gives transforms to the training set alone, which tells it apart.
        marking = replace(transforms, enable=True, backend="dataloader", tfs={})
        with (
            _replaced(factory, "LeRobotDataset", open_augmented),
            _replaced(source, "image_transforms", marking),
        ):
            return make_datasets(config)

    def make_our_accelerator(config: Any) -> Any:
        accelerator = make_accelerator(config)
        prepare = accelerator.prepare_data_loader

        def prepare_ours(*arguments: Any, **options: Any) -> Any:
            if (
                loader := take_over(prepared := prepare(*arguments, **options), config.seed or 0)
            ) is not None:
                stack.enter_context(loader)
            return prepared

        accelerator.prepare_data_loader = prepare_ours
        return accelerator

    with ExitStack() as stack:
        for owner, name, value in (
            (factory, "LeRobotDataset", open_dataset),
            (factory, "load_dataset_metadata", load_metadata),
            (script, "make_train_eval_datasets", make_checked_datasets),
            (script, "make_accelerator", make_our_accelerator),
            (script, "submit_to_hf", _refuse_remote_job),
            (sys, "argv", ["framefeed train", *arguments]),
        ):
            stack.enter_context(_replaced(owner, name, value))
        script.main()


def _import_trainer() -> tuple[Any, Any]:
    try:
        version = importlib.metadata.version("lerobot")
    except importlib.metadata.PackageNotFoundError:
        raise UnavailableError(f"framefeed train needs lerobot, which is not installed. {_REMEDY}") from None
    if not (0, 7, 1) <= tuple(map(int, re.findall(r"\d+", version)[:3])) < (0, 8):
        raise UnavailableError(
            f"framefeed train works with lerobot 0.7, from 0.7.1, but {version} is installed. {_REMEDY}"
        )
    try:
        return (
            importlib.import_module("lerobot.scripts.lerobot_train"),
            importlib.import_module("lerobot.datasets.factory"),
        )
    except ImportError as error:
        raise UnavailableError(f"lerobot's trainer cannot be imported ({error}). {_REMEDY}") from None


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    if not hasattr(owner, name):
        raise UnavailableError(f"This lerobot is not supported: it has no {owner.__name__}.{name}. {_REMEDY}")
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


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


def _check_fit(config: Any, meta: Any) -> None:
    """Refuse what would make the trainer fail obscurely, or choose the wrong samples."""
    if meta.stats is None:
        raise MissingFileError(
            f"{meta.root} has no meta/stats.json, which policies normalise with. Compute its statistics."
        )
    source = config.dataset
    if source.episodes is not None or source.exclude_episodes or source.eval_split:
        numbers = meta.episodes._numbers("episode_index")
        if numbers[-1] != len(numbers) - 1:
            raise BadValueError(
                f"{meta.root} has gaps in its episode numbers, and the trainer picks episodes by position. "
                "Renumber them, or leave out episodes, exclude_episodes and eval_split."
            )
    trained = (config.trainable_config.input_features or {}) if config.resume else {}
    for key in meta.camera_keys:
        if key in trained and sorted(trained[key].shape) != sorted(meta.shapes[key]):
            message = (
                f"The checkpoint's policy takes {key!r} as {trained[key].shape}, but this run gives "
                f"{meta.shapes[key]}. Checkpoints do not record --image-size or --augment: "
                "repeat them when you resume."
            )
            warnings.warn(printable(message), stacklevel=2)
