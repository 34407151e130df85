"""A mixture in the trainer. Recordings and Paimon tables come this way too, as mixtures of one.

Note [Weights under lerobot's sampler]
That sampler gives each epoch a permutation of all episodes' frames, less the first and last few of each, and
knows no weights. So here the frames to drop and the episodes to hold out are left out of the mixture's own
population, and the sampler is shown one long episode, of just an epoch's samples. It orders their numbers,
shards them and resumes as ever, and our loader says which row a number means in that epoch.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.errors import BadValueError, errors_within
from framefeed.formats.lerobot.dataset import LeRobotDataset
from framefeed.formats.lerobot_base.info import LANGUAGE_COLUMNS
from framefeed.inspection.inspector import ReadOptions
from framefeed.integrations.lerobot.loader import Served
from framefeed.integrations.lerobot.patching import lerobot_module
from framefeed.integrations.lerobot.side_files import refuse_without_folder, rows_for_groot
from framefeed.integrations.lerobot.statistics import complete_stats, count_padding_in, set_imagenet_stats
from framefeed.mixture.file import MixtureFile
from framefeed.mixture.mixture import Mixture
from framefeed.pixels.presets import Preset
from framefeed.samples.population import Population
from framefeed.samples.spans import Spans
from framefeed.tools.mixtures import WINDOWS, adjusted

# The policy and the trainer settle these, whatever the file says.
_THE_TRAINERS = (*WINDOWS, "channels_last", "return_uint8", "array_type", "device", "hardware_decode")


class Episodes(NamedTuple):
    """One source's. Where rows were deleted, an episode is several here."""

    edges: IntArray
    numbers: IntArray
    tasks: list[str]
    """The first of each one's."""

    @classmethod
    def of(cls, dataset: Any) -> "Episodes":
        source, numbers = (
            dataset.batch_driver().samples.source,
            dataset.batch_driver().samples.source.episode_numbers,
        )
        if isinstance(dataset, LeRobotDataset):  # Its list of episodes spares a read of every file.
            listed = dataset.meta.episodes
            tasks = listed["tasks"] if "tasks" in listed.column_names else []
            first = {number: str(each[0]) for number, each in zip(listed["episode_index"], tasks) if each}
            return cls(source.edges, numbers, [first.get(number, "") for number in numbers.tolist()])
        source.load(slots := np.arange(len(numbers)))
        return cls(source.edges, numbers, source.tasks(source.edges[:-1], slots))

    def held_out(self, is_chosen: NDArray[np.bool_], share: float) -> NDArray[np.bool_]:
        """As in lerobot: of each task's chosen episodes, that share of the last, rounded up."""
        by_task: dict[str, dict[int, None]] = defaultdict(dict)
        for slot in np.flatnonzero(is_chosen).tolist():
            by_task[self.tasks[slot]][int(self.numbers[slot])] = None
        lasts = (list(each)[len(each) - math.ceil(len(each) * share) :] for each in by_task.values())
        return np.isin(self.numbers, [number for each in lasts for number in each])

    def rows(self, is_taken: NDArray[np.bool_], drops: tuple[int, int]) -> Population:
        spans = Spans.between(self.edges[:-1][is_taken] + drops[0], self.edges[1:][is_taken] - drops[1])
        return Population(self.edges, [spans], [spans.size])


Taken = list[tuple[Episodes, NDArray[np.bool_]]]
"""For each source, its episodes and which of them are taken."""


class _Meta:
    """A mixture's, with what else the trainer, a policy and a model card ask of it."""

    def __init__(self, mixture: Mixture, config: Any, drops: tuple[int, int], tasks: list[str]) -> None:
        self._meta = mixture.meta
        self.repo_id, self.root, self.revision = config.dataset.repo_id, Path(config.dataset.root), None
        self.has_language_columns = any(key in mixture.meta.features for key in LANGUAGE_COLUMNS)
        # See Note [Weights under lerobot's sampler].
        self.episodes = {"dataset_from_index": [-drops[0]], "dataset_to_index": [len(mixture) + drops[1]]}
        self.tasks = SimpleNamespace(index=tasks)
        robots = (getattr(each.meta, "robot_type", None) for each in list[Any](mixture.datasets))
        self.robot_type = ", ".join(dict.fromkeys(map(str, filter(None, robots)))) or None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._meta, name)


class _ServedMixture(Served):
    """Of some of each source's episodes. `shares` is None to give each of their samples once."""

    episodes = absolute_to_relative_idx = None

    def __init__(
        self,
        mixture: Mixture,
        config: Any,
        taken: Taken,
        shares: list[float] | None,
        samples: int | None,
    ) -> None:
        super().__init__(mixture)
        drops = _drops(config)
        rows = [episodes.rows(is_taken, drops) for episodes, is_taken in taken]
        sizes = list(map(len, rows))
        population = Population.mixed(rows, shares or sizes, samples or sum(sizes))
        mixture._driver = replace(mixture._driver, population=population)
        self._taken, self._rows = taken, rows
        tasks = list(dict.fromkeys(task for episodes, _ in taken for task in episodes.tasks))
        self.meta, self.image_transforms = _Meta(mixture, config, drops, tasks), mixture.image_transforms
        self.num_frames = len(mixture)
        self.num_episodes = sum(len(set(each.numbers[is_taken])) for each, is_taken in taken)

    @property
    def hf_dataset(self) -> Any:
        """`max_eval_samples` is shared evenly among this column's values: here, each source's tasks."""
        groups: dict[tuple[int, str], int] = {}
        column = []
        for number, ((episodes, _), rows) in enumerate(zip(self._taken, self._rows)):
            slots = episodes.edges.searchsorted(rows.parts[0].firsts, "right") - 1
            own = [groups.setdefault((number, episodes.tasks[slot]), len(groups)) for slot in slots.tolist()]
            column.append(np.repeat(np.array(own, np.int64), rows.parts[0].lengths))
        return SimpleNamespace(data=pa.table({"task_index": np.concatenate(column)}))


def mixture_datasets(
    config: Any, file: MixtureFile, reader_options: Mapping[str, Any], preset: Preset | None, run: ExitStack
) -> tuple[Any, Any]:
    """The training set, and the evaluation set or None."""
    _check_flags(config, file)
    source, options = config.dataset, {key: value for key, value in reader_options.items() if value}
    file = adjusted(
        file,
        _THE_TRAINERS,
        ReadOptions(frames_by=options.pop("frames_by", "time"), tolerance_s=config.tolerance_s),
    )
    options |= {"return_uint8": True, "storage_options": source.storage_options}
    options |= {"depth_output_unit": "m"} if source.depth_output_unit == "m" else {}
    arguments = file.arguments(**options)

    def mixed(arguments: Mapping[str, Any], **changes: Any) -> Mixture:
        with errors_within(file.path):
            return Mixture(**{**arguments, **changes})

    plain = mixed(arguments, cache=None, cache_dir=None)
    _check_actions(config, file, plain)
    colour = [key for key in plain.meta.camera_keys if key not in plain.meta.depth_keys]
    steps = _policy_steps(config, plain.meta.features)
    training, evaluation = _split(config, file, plain)

    def rows_only(steps: Mapping[str, list[int]]) -> Mixture:
        unshaped = dict.fromkeys(("image_size", "letterbox", "augment", "cache", "cache_dir"))
        mixture = mixed(arguments, **unshaped, cameras=[], delta_steps=steps)
        count_padding_in(mixture)
        return mixture

    run.enter_context(rows_for_groot(config, rows_only, plain.meta.fps or 0))
    shaping = {"image_transforms": _python_transforms(source.image_transforms)}
    if preset:
        shaping = {"augment": preset.options(colour)["augment"]}
    mixture = mixed(arguments, delta_steps=steps, **shaping)
    train_set = _ServedMixture(mixture, config, training, plain.weights, arguments.get("samples"))
    complete_stats(config, mixture)
    count_padding_in(mixture)
    if source.use_imagenet_stats:
        set_imagenet_stats(train_set.meta)
    if not source.eval_split:
        return train_set, None
    shaping = {"augment": preset.for_evaluation().options(colour)["augment"]} if preset else {}
    unvaried = mixed(_for_evaluation(file).arguments(**options), delta_steps=steps, **shaping)
    return train_set, _ServedMixture(unvaried, config, evaluation, None, None)


def _check_flags(config: Any, file: MixtureFile) -> None:
    source = config.dataset
    is_table = not file.path.lower().endswith(".toml")
    refuse_without_folder(config, file.path, "a Paimon table" if is_table else "a mixture's file")
    flags = {"revision": not is_table and source.revision, "subfolder": source.subfolder}
    flags["repo_type"] = source.repo_type != "dataset"
    if len(file.sources) > 1:
        flags |= {"episodes": source.episodes is not None, "exclude_episodes": source.exclude_episodes}
    for flag in filter(flags.__getitem__, flags):
        own = "episodes" if flag.endswith("episodes") else flag
        raise BadValueError(
            f"--dataset.{flag} is for one LeRobot dataset, which {file.path} is not.",
            remedy="Leave it out." if is_table else f"Set {own} in the [[source]] that it is meant for.",
        )


def _check_actions(config: Any, file: MixtureFile, mixture: Mixture) -> None:
    """lerobot's policies heed no mask, and would learn to give zeros."""
    for number, (entry, dataset) in enumerate(zip(file.sources, mixture.datasets)):
        keys = {entry.rename.get(key, key) for key in dataset.batch_driver().samples.source.column_keys}
        has_actions = "action" in {config.rename_map.get(key, key) for key in keys}
        if entry.kind == "clips" or not (has_actions or config.is_reward_model_training):
            raise BadValueError(
                f"{file.path}: source {number} ({entry.name}) has no 'action' to learn from.",
                remedy="Give it one, with rename or a recording's features, or take the source out.",
            )


def _policy_steps(config: Any, features: Mapping[str, Any]) -> dict[str, list[int]]:
    """At one frame a second, lerobot's windows in seconds are the policy's in steps."""
    resolve = lerobot_module("datasets.factory").resolve_delta_timestamps
    windows = resolve(config.trainable_config, SimpleNamespace(features=features, fps=1), config.rename_map)
    return {key: list(map(round, steps)) for key, steps in (windows or {}).items()}


def _drops(config: Any) -> tuple[int, int]:
    first, last = (getattr(config.trainable_config, f"drop_n_{end}_frames", 0) for end in ("first", "last"))
    return first, last


def _split(config: Any, file: MixtureFile, mixture: Mixture) -> tuple[Taken, Taken]:
    """Each source's episodes for training, and for evaluation. One with no share gives neither."""
    source, drops = config.dataset, _drops(config)
    training, evaluation = Taken(), Taken()
    for number, (dataset, share) in enumerate(zip(mixture.datasets, mixture.weights)):
        episodes = Episodes.of(dataset)
        is_chosen = ~np.isin(episodes.numbers, source.exclude_episodes or []) & (share > 0)
        if source.episodes is not None:
            is_chosen &= np.isin(episodes.numbers, source.episodes)
        is_held = episodes.held_out(is_chosen, source.eval_split)
        training.append((episodes, is_chosen & ~is_held))
        evaluation.append((episodes, is_held))
        if share and not len(episodes.rows(is_chosen & ~is_held, drops)):
            raise BadValueError(
                f"{file.path}: source {number} ({file.sources[number].name}) has nothing left to train on. "
                f"Of its episodes, {is_chosen.sum()} are chosen, --dataset.eval_split holds out "
                f"{is_held.sum()}, and the policy drops {sum(drops)} frames of each.",
                remedy="Hold out less, or take the source out.",
            )
    if source.eval_split and not any(len(each.rows(is_held, drops)) for each, is_held in evaluation):
        raise BadValueError(
            f"{file.path}: the policy drops every frame of the episodes that --dataset.eval_split holds out.",
            remedy="Hold out more, or leave the flag out.",
        )
    return training, evaluation


def _python_transforms(settings: Any) -> Any:
    is_on = settings.enable and settings.backend == "dataloader"
    return lerobot_module("transforms").ImageTransforms(settings) if is_on else None


def _for_evaluation(file: MixtureFile) -> MixtureFile:
    """With the centre crop of each `augment` in it."""

    def unvaried(augment: Any) -> Any:
        if isinstance(augment, Mapping):
            return {key: unvaried(each) for key, each in augment.items()}
        return augment and augment.for_evaluation()

    def changed(options: Mapping[str, Any]) -> dict[str, Any]:
        return {key: unvaried(each) if key == "augment" else each for key, each in options.items()}

    sources = [replace(each, options=changed(each.options)) for each in file.sources]
    return replace(file, options=changed(file.options), sources=sources)
