"""A dataset's statistics, for normalising."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError, MissingFileError
from framefeed.lerobot.files import read_json, read_json_lines
from framefeed.storage.source import Folder

FeatureStats: TypeAlias = dict[str, NDArray[Any]]


def read_stats(folder: Folder, *, by_episode: bool) -> dict[str, FeatureStats] | None:
    """The pooled statistics of the episodes in v2.1, or else those of the whole, or None."""
    path = "meta/episodes_stats.jsonl"
    try:
        with suppress(MissingFileError):
            if by_episode:
                by_key = defaultdict(list)
                for row in read_json_lines(folder.open(path)):
                    for key, stats in row["stats"].items():
                        by_key[key].append(_arrays(stats))
                return {key: _pooled(parts) for key, parts in by_key.items()}
        path = "meta/stats.json"
        with suppress(MissingFileError):
            return {key: _arrays(stats) for key, stats in read_json(folder.open(path)).items()}
    except BadValueError:
        raise
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise BadValueError(
            f"{folder.name}/{path} does not hold statistics by feature ({error!r}). Compute them again."
        ) from None
    return None


def _arrays(stats: dict[str, Any]) -> FeatureStats:
    arrays = {name: np.atleast_1d(np.array(value)) for name, value in stats.items()}
    if text := [name for name, array in arrays.items() if array.dtype.kind == "U"]:
        raise ValueError(f"{text[0]} holds text")
    return arrays


def _pooled(parts: list[FeatureStats]) -> FeatureStats:
    stacked = {
        name: np.stack([part[name] for part in parts]) for name in parts[0] if all(name in p for p in parts)
    }
    means, count = stacked["mean"], stacked["count"].sum(axis=0)
    weights = stacked["count"].reshape(-1, *[1] * (means.ndim - 1))
    mean = (means * weights).sum(axis=0) / count
    variance = ((stacked["std"] ** 2 + (means - mean) ** 2) * weights).sum(axis=0) / count
    pooled = {"min": stacked["min"].min(axis=0), "max": stacked["max"].max(axis=0)}
    pooled |= {"mean": mean, "std": np.sqrt(variance), "count": count}
    for name, values in stacked.items():
        # Quantiles cannot be pooled exactly. Like lerobot, take the outermost.
        if name[0] == "q" and name[1:].isdigit():
            pooled[name] = values.min(axis=0) if int(name[1:]) <= 50 else values.max(axis=0)
    return pooled
