"""A dataset's statistics as lerobot's policies need them."""

import re
import warnings
from typing import Any

import numpy as np

from framefeed.dataset.dataset import Dataset
from framefeed.errors import printable
from framefeed.integrations.lerobot.patching import lerobot_module
from framefeed.mixture.mixture import Mixture
from framefeed.mixture.samples import MixedSource

_NEEDED = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def prepare_stats(config: Any, dataset: Dataset) -> None:
    """Change the training set's `meta.stats` into those that the policy is to normalise with."""
    import torch

    _complete_stats(config, dataset)
    count_padding_in(dataset)
    if config.dataset.use_imagenet_stats:  # As in lerobot's factory.
        for key in set(dataset.meta.camera_keys).difference(dataset.meta.depth_keys):
            for name, values in lerobot_module("utils.constants").IMAGENET_STATS.items():
                dataset.meta.stats.setdefault(key, {})[name] = torch.tensor(values, dtype=torch.float32)


def _complete_stats(config: Any, dataset: Dataset) -> None:
    """Compute those that the policy would fail without. Older datasets have no quantiles."""
    meta, modes = dataset.meta, getattr(config.trainable_config, "normalization_mapping", None) or {}
    columns = {key: each for key, each in meta.features.items() if key not in meta.camera_keys}
    lacking = [
        (key, name)
        for key, feature in lerobot_module("utils.feature_utils").dataset_to_policy_features(columns).items()
        if key in meta.stats and (mode := modes.get(feature.type.value))
        for name in _NEEDED.get(getattr(mode, "value", mode), ())
        if name not in meta.stats[key]
    ]
    if lacking:
        message = (
            "The stored statistics lack the {1} of {0!r}, so all rows are read to compute what is missing."
        )
        warnings.warn(printable(message.format(*lacking[0])), stacklevel=2)
        computed = dataset.compute_stats()
        for key, name in lacking:
            meta.stats[key][name] = computed[key][name]


def count_padding_in(mixture: Dataset) -> None:
    """A mixture's own leave out the zeros that pad its vectors, but lerobot normalises those too.

    Where the widest robot holds a joint still at 3, each such zero would become -300 million.
    """
    source = mixture.batch_driver().samples.source
    if not (isinstance(mixture, Mixture) and isinstance(source, MixedSource)):
        return
    for key, column in source.columns.items():
        if not (stats := mixture.meta.stats.get(key)):
            continue
        padded = np.zeros(column.shape or (1,))
        for number, part in enumerate(source.parts):
            is_padding = np.ones(padded.shape, bool)
            if key in part.keys:
                is_padding[tuple(map(slice, column.own_shapes[number] or (1,)))] = False
            padded += is_padding * mixture.weights[part.number]
        if padded.any():
            stats |= {name: _with_zeros(name, stats, padded) for name in stats if name != "count"}


def _with_zeros(name: str, stats: dict[str, Any], share: Any) -> Any:
    """One statistic, once this share of each number's values is zeros. Bounds take the zero in."""
    values, percent = stats[name], re.match(r"q(\d\d)", name)
    side = {"min": 0, "max": 100}.get(name, int(percent[1]) if percent else 50)
    if side != 50:
        return np.where(share > 0, (np.minimum if side < 50 else np.maximum)(values, 0), values)
    if name == "std":
        return np.sqrt((1 - share).clip(0) * (values**2 + share * stats.get("mean", 0) ** 2))
    return values * (1 - share)
