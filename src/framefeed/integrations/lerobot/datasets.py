"""The trainer's datasets, of any format. One LeRobot dataset is served as itself, and all else as a mixture.

Note [Weights under lerobot's sampler]
That sampler gives each epoch a permutation of all episodes' frames, less the first and last few of each, and
knows no weights. So here the frames to drop and the episodes to hold out are left out of the dataset itself,
and the sampler is shown one long episode, of just an epoch's samples. It orders their numbers, shards them
and resumes as ever, and our loader says which row a number means in that epoch. On one LeRobot dataset, that
gives the very order of lerobot-train.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadValueError, MissingFileError, StorageError, UnavailableError, errors_within
from framefeed.formats.lerobot_base.info import LANGUAGE_COLUMNS, is_channels_first
from framefeed.formats.registry import FORMATS, recognise
from framefeed.integrations.lerobot.episodes import Share, split
from framefeed.integrations.lerobot.patching import lerobot_module
from framefeed.integrations.lerobot.relative import take_relative_stats, with_absolute_actions
from framefeed.integrations.lerobot.side_files import local_root, refuse_without_folder, rows_for_groot
from framefeed.integrations.lerobot.statistics import count_padding_in, prepare_stats
from framefeed.mixture.file import MixtureFile, SourceEntry, is_mixture_file, read_mixture_file
from framefeed.mixture.mixture import Mixture
from framefeed.pixels.presets import Preset
from framefeed.storage.urls import shown

_PLACE = ("root", "revision", "repo_type", "storage_options", "subfolder")
# The policy and the trainer settle these, whatever a file says.
_THE_TRAINERS = (
    *("delta_steps", "delta_timestamps", "channels_last", "return_uint8"),
    *("array_type", "device", "hardware_decode"),
)
_UNCACHED: dict[str, Any] = {"cache": None, "cache_dir": None}


class Served:
    """A dataset of ours, behind the attributes that the trainer asks for."""

    def __init__(self, dataset: Dataset, meta: "_Meta", shares: Sequence[Share]) -> None:
        self.dataset, self.meta, self.root = dataset, meta, meta.root
        self.episodes = getattr(dataset, "episodes", None)
        self.num_episodes = sum(len(each.episodes) for each in shares)
        self.absolute_to_relative_idx = range(len(dataset))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        """torch wants it. Only our loader knows a mixture's epoch, so nothing else may read one."""
        if isinstance(self.dataset, Mixture):
            raise UnavailableError(
                "This lerobot reads a mixture past its DataLoader, which is not supported."
            )
        return self.dataset[index]

    @cached_property
    def hf_dataset(self) -> Any:
        """`max_eval_samples` is shared evenly among this column's values, which are each source's tasks."""
        driver = self.dataset.batch_driver()
        source, rows = driver.samples.source, driver.population.layout().values()
        source.load(np.unique(source.episodes_of(rows)))
        tasks = source.column("task_index", rows) if "task_index" in source.column_keys else 0
        sources = np.searchsorted(
            getattr(self.dataset, "cumulative_sizes", []), np.arange(len(rows)), "right"
        )
        return SimpleNamespace(data=pa.table({"task_index": (sources << 32) + tasks}))


def whole_dataset_sampler(*_: Any, absolute_to_relative_idx: range, **options: Any) -> Any:
    """What the trainer gets for its `EpisodeAwareSampler`. See Note [Weights under lerobot's sampler]."""
    order = {name: options[name] for name in ("shuffle", "seed") if name in options}
    return lerobot_module("datasets").EpisodeAwareSampler([0], [len(absolute_to_relative_idx)], **order)


class _Meta:
    """A dataset's `meta`, with what else the trainer, a policy and a model card ask of it."""

    def __init__(self, dataset: Dataset, config: Any, root: Path | str) -> None:
        self._meta, self.root = dataset.meta, root
        if isinstance(dataset, Mixture):
            self.repo_id, self.revision = config.dataset.repo_id, None
            self.has_language_columns = any(key in dataset.features for key in LANGUAGE_COLUMNS)
            self.tasks = SimpleNamespace(index=dataset.meta.task_sentences)
            robots = (getattr(each.meta, "robot_type", None) for each in dataset.datasets)
            self.robot_type = ", ".join(dict.fromkeys(map(str, filter(None, robots)))) or None
        # A policy is built from the names of a camera's axes, which older datasets may lack.
        for key in dataset.meta.camera_keys:
            feature, axes = dataset.meta.features[key], ["height", "width", "channels"]
            if len(feature["shape"]) == 3 and not (
                isinstance(names := feature.get("names"), list) and names[2:]
            ):
                names = [axes[2], *axes[:2]] if is_channels_first(feature["shape"]) else axes
                dataset.meta.features[key] = feature | {"names": names}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._meta, name)


class _Sources:
    """The data that the trainer's flags name, opened with the reader's options."""

    def __init__(self, file: MixtureFile, options: Mapping[str, Any]) -> None:
        self.file, self._options = file, options
        self.is_mixed = is_mixture_file(file.path) or file.sources[0].kind != "lerobot"

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return self.file.arguments(**self._options)

    def open(self, shares: Sequence[Share] = (), weights: Any = None, **changes: Any) -> Dataset:
        """All samples, or each source's share. Without `weights`, each sample of a share comes once."""
        if not self.is_mixed:
            episodes = shares[0].episodes if shares and not shares[0].has_all_episodes else None
            dataset = self.file.sources[0].open(**{**self._options, **changes}, episodes=episodes)
            return shares[0].selected_from(dataset) if shares else dataset
        arguments = self._arguments | changes
        if shares:
            sizes = [share.rows(each).size for share, each in zip(shares, arguments["datasets"])]
            arguments |= {
                "datasets": list(map(Share.selected_from, shares, arguments["datasets"])),
                "weights": weights or sizes,
                "size_power": None,
                "samples": (weights and arguments.get("samples")) or sum(sizes),
            }
        with errors_within(self.file.path):
            return Mixture(**arguments)


def make_datasets(
    config: Any, reader_options: Mapping[str, Any], preset: Preset | None, run: ExitStack, device: Any
) -> tuple[Served, Served | None]:
    """The training set, and the evaluation set or None. `device` is where the policy trains."""
    flags, options = config.dataset, {key: value for key, value in reader_options.items() if value}
    file = _as_file(config).adjusted(_THE_TRAINERS, options.pop("frames_by", "time"), config.tolerance_s)
    options |= {"return_uint8": True, "storage_options": flags.storage_options}
    options |= {"depth_output_unit": "m"} if flags.depth_output_unit == "m" else {}
    is_relative = any(each.derived.relative for each in file.sources)
    sources = on_cpu = _Sources(file := with_absolute_actions(config, file), options)
    transforms = None if preset else _python_transforms(flags.image_transforms)
    # Python transforms stay in lerobot's workers. NVDEC stays off, since its pixels are not lerobot-train's.
    if _takes_uploads(device) and not transforms:
        sources = _Sources(file, options := options | {"device": device, "hardware_decode": "off"})
    if sources.is_mixed:
        _check_flags(config, file)
    plain = sources.open(**_UNCACHED)
    if not sources.is_mixed and plain.meta.stats is None:
        raise MissingFileError(
            f"{file.path} has no meta/stats.json, which policies normalise with. Compute its statistics."
        )
    root = Path(file.path) if sources.is_mixed else run.enter_context(local_root(config, plain.meta))
    training, evaluation = _shares(config, file, plain)

    def rows_only(steps: Mapping[str, list[int]]) -> Dataset:
        unshaped: dict[str, Any] = dict.fromkeys(("image_size", "letterbox", "augment")) | _UNCACHED
        dataset = on_cpu.open(**unshaped, cameras=[], delta_steps=steps)
        count_padding_in(dataset)
        return dataset

    run.enter_context(rows_for_groot(config, rows_only, plain.meta.fps or 0))
    colour = [key for key in plain.meta.camera_keys if key not in plain.meta.depth_keys]
    steps = _policy_steps(config, plain.meta.features)
    shaping = {"image_transforms": transforms}
    if preset:
        shaping = {"augment": preset.options(colour)["augment"]}
    dataset = sources.open(training, getattr(plain, "weights", None), delta_steps=steps, **shaping)
    if is_relative:
        take_relative_stats(config, dataset)
    prepare_stats(config, dataset)
    served = Served(dataset, _Meta(dataset, config, root), training)
    if not flags.eval_split:
        return served, None
    shaping = {"augment": preset.for_evaluation().options(colour)["augment"]} if preset else {}
    dataset = _Sources(file.with_options(_for_evaluation), options).open(
        evaluation, delta_steps=steps, **shaping
    )
    return served, Served(dataset, _Meta(dataset, config, root), evaluation)


def _takes_uploads(device: Any) -> bool:
    """torch calls AMD's cards "cuda" too. accelerate moves the batches to those, and to any other device."""
    import torch

    return bool(device.type == "cuda" and torch.version.cuda)


def _as_file(config: Any) -> MixtureFile:
    """What the --dataset flags name: a mixture's file, or one dataset as if a file listed it."""
    flags = config.dataset
    if flags.root and is_mixture_file(flags.root):
        return read_mixture_file(flags.root, flags.storage_options)
    place = {name: getattr(flags, name) for name in _PLACE}
    given: Any = flags.repo_id if not flags.root else flags.root if ":/" in flags.root else Path(flags.root)
    found, location, name = FORMATS["lerobot"], given, shown(str(given))
    try:
        within = {key: each for key, each in place.items() if key != "root" and each != "dataset"}
        found, location, _ = recognise(given, within)
    except StorageError as error:  # lerobot has more places to look, such as the Hub for an empty root.
        if error.kind not in ("missing_file", "wrong_format"):
            raise
    if found.name == "lerobot":
        location, options = flags.repo_id, place | {"video_backend": flags.video_backend}
    elif any(each.default is each.empty for each in found.parameters.values()):
        raise BadValueError(
            f"{name} is {found.noun}, which does not say at what rate it is read, or what the actions are.",
            remedy="Describe it as a [[source]] in a TOML file, and pass that as --mixture.",
        )
    else:
        options = {found.revision_option: flags.revision} if found.revision_option else {}
    return MixtureFile(name, {}, [SourceEntry(found.name, location, options, {}, None)])


def _check_flags(config: Any, file: MixtureFile) -> None:
    flags, found = config.dataset, None if is_mixture_file(file.path) else FORMATS[file.sources[0].kind]
    refuse_without_folder(config, file.path, found.noun if found else "a mixture's file")
    given = {
        "revision": flags.revision and not (found and found.revision_option),
        "subfolder": flags.subfolder,
    }
    given["repo_type"] = flags.repo_type != "dataset"
    if len(file.sources) > 1:
        given |= {"episodes": flags.episodes is not None, "exclude_episodes": flags.exclude_episodes}
    for flag in filter(given.__getitem__, given):
        own = "episodes" if flag.endswith("episodes") else flag
        raise BadValueError(
            f"--dataset.{flag} is for one LeRobot dataset, which {file.path} is not.",
            remedy="Leave it out." if found else f"Set {own} in the [[source]] that it is meant for.",
        )


def _shares(config: Any, file: MixtureFile, plain: Dataset) -> tuple[list[Share], list[Share]]:
    """Each source's share for training, and for evaluation. One with no weight has neither."""
    datasets, weights = (plain.datasets, plain.weights) if isinstance(plain, Mixture) else ([plain], [1])
    pairs = []
    for number, (entry, dataset, weight) in enumerate(zip(file.sources, datasets, weights)):
        name = f"{file.path}: source {number} ({entry.name})" if is_mixture_file(file.path) else file.path
        source = dataset.batch_driver().samples.source
        keys = {entry.rename.get(key, key) for key in source.column_keys}
        has_actions = "action" in {config.rename_map.get(key, key) for key in keys}
        # lerobot's policies heed no mask, and would learn to give zeros.
        if source.is_bare or not (has_actions or config.is_reward_model_training):
            raise BadValueError(
                f"{name} has no 'action' to learn from.",
                remedy="Give it one, with rename or a recording's features, or take the source out.",
            )
        pairs.append(split(config, dataset, name) if weight else (Share([], (0, 0)),) * 2)
    training, evaluation = map(list, zip(*pairs))
    if config.dataset.eval_split and not any(
        share.rows(each).size for share, each in zip(evaluation, datasets)
    ):
        raise BadValueError(
            f"{file.path}: the policy drops every frame of the episodes that --dataset.eval_split holds out.",
            remedy="Hold out more, or leave the flag out.",
        )
    return training, evaluation


def _policy_steps(config: Any, features: Mapping[str, Any]) -> dict[str, list[int]]:
    """At one frame a second, lerobot's windows in seconds are the policy's in steps."""
    resolve = lerobot_module("datasets.factory").resolve_delta_timestamps
    windows = resolve(config.trainable_config, SimpleNamespace(features=features, fps=1), config.rename_map)
    return {key: list(map(round, steps)) for key, steps in (windows or {}).items()}


def _python_transforms(settings: Any) -> Any:
    is_on = settings.enable and settings.backend == "dataloader"
    return lerobot_module("transforms").ImageTransforms(settings) if is_on else None


def _for_evaluation(options: Mapping[str, Any]) -> dict[str, Any]:
    """The same options, with each `Augment` as it is in evaluation."""

    def unvaried(augment: Any) -> Any:
        if isinstance(augment, Mapping):
            return {key: unvaried(each) for key, each in augment.items()}
        return augment and augment.for_evaluation()

    return {key: unvaried(each) if key == "augment" else each for key, each in options.items()}
