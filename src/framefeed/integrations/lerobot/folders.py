"""A LeRobot dataset in the trainer, in any version and on any storage.

lerobot picks a plug-in reader by a field of the dataset's meta/info.json, and refuses v2 before that. So
for an unmodified dataset, the two names through which its factory opens one are replaced for the run.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.errors import BadValueError, MissingFileError
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot_base.info import is_channels_first
from framefeed.formats.lerobot_base.layout import RowOfIndex
from framefeed.integrations.lerobot.patching import lerobot_module, replaced
from framefeed.integrations.lerobot.side_files import goes_by_position, local_root, rows_for_groot
from framefeed.integrations.lerobot.statistics import complete_stats
from framefeed.pixels.presets import Preset

_PLACE = ("root", "revision", "repo_type", "storage_options", "subfolder")


class TrainerDataset(LeRobotDataset):
    """Adds what only the trainer asks of a dataset."""

    @property
    def hf_dataset(self) -> Any:
        """The one column that the trainer takes from it. Without it, `max_eval_samples` would be ignored."""
        numbers = self._driver.samples.source.column("task_index", np.arange(self._selection.edges[-1]))
        return SimpleNamespace(data=pa.table({"task_index": numbers}))

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        """The sampler also needs it if the listed episodes leave gaps in `index`."""
        if np.array_equal(self._selection.first_indexes, self._selection.edges[:-1]):
            return super().absolute_to_relative_idx
        return RowOfIndex(self._selection)


def folder_datasets(
    config: Any, reader_options: Mapping[str, Any], preset: Preset | None, run: ExitStack
) -> tuple[Any, Any]:
    """The training set, and the evaluation set or None, as lerobot's own factory chooses them."""
    factory, source = lerobot_module("datasets.factory"), config.dataset
    place = {name: getattr(source, name) for name in _PLACE}
    open_plain = partial(TrainerDataset, source.repo_id, **place)
    uncached: dict[str, Any] = {**reader_options, "cache": None, "cache_dir": None}
    meta = open_plain(**uncached).meta
    _check_fit(config, meta)
    root = run.enter_context(local_root(config, meta))
    run.enter_context(
        rows_for_groot(config, lambda steps: open_plain(cameras=[], delta_steps=steps), meta.fps)
    )
    colour = [key for key in meta.camera_keys if key not in meta.depth_keys]

    def open_dataset(repo_id: str, **options: Any) -> TrainerDataset:
        options |= place | {**reader_options}
        if preset is not None:
            is_training = options.pop("image_transforms") is not None
            options |= (preset if is_training else preset.for_evaluation()).options(colour)
        dataset = TrainerDataset(repo_id, **options)
        dataset.root = dataset.meta.root = root
        name_axes(dataset.meta)
        return dataset

    # The factory would have a bucket streamed. With the other settings, it gives transforms to the training
    # set alone, which tells that apart.
    settings = {"repo_type": "dataset"}
    if preset is not None:
        settings["image_transforms"] = replace(
            source.image_transforms, enable=True, backend="dataloader", tfs={}
        )
    with (
        replaced(factory, LeRobotDataset=open_dataset, load_dataset_metadata=lambda *_, **__: meta),
        replaced(source, **settings),
    ):
        training, evaluation = factory.make_train_eval_datasets(config)
    complete_stats(config, training)
    return training, evaluation


def name_axes(meta: Any) -> None:
    """A policy is built from the names of a camera's axes, which older datasets may lack."""
    for key in meta.camera_keys:
        feature = meta.features[key]
        if len(feature["shape"]) == 3 and not (
            isinstance(feature.get("names"), list) and feature["names"][2:]
        ):
            is_first = is_channels_first(feature["shape"])
            names = ["channels", "height", "width"] if is_first else ["height", "width", "channels"]
            meta.features[key] = feature | {"names": names}


def _check_fit(config: Any, meta: Any) -> None:
    """Refuse what would make the trainer fail obscurely, or choose the wrong samples."""
    if meta.stats is None:
        raise MissingFileError(
            f"{meta.root} has no meta/stats.json, which policies normalise with. Compute its statistics."
        )
    source = config.dataset
    if source.eval_split and "tasks" not in meta.episodes.column_names:
        raise BadValueError(
            f"{meta.root} does not list its episodes' tasks, by which --dataset.eval_split chooses them.",
            remedy="Add them to its list of episodes, or leave the flag out.",
        )
    if (
        source.episodes is not None
        or source.exclude_episodes
        or source.eval_split
        or goes_by_position(config)
    ):
        numbers = meta.episodes["episode_index"]
        if numbers[-1] != len(numbers) - 1:
            raise BadValueError(
                f"{meta.root} has gaps in its episode numbers, and the trainer picks episodes by position. "
                "Renumber them, or leave out episodes, exclude_episodes, eval_split, RA-BC and SARM."
            )
