"""A dataset's statistics, for normalising."""

import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError, MissingFileError, counted, printable
from framefeed.lerobot.files import as_json, read_json, read_json_lines
from framefeed.storage.source import Folder, Source

FeatureStats: TypeAlias = dict[str, NDArray[Any]]
_REMEDY = "Compute the statistics again."


def read_stats(folder: Folder, episodes: list[int] | None) -> dict[str, FeatureStats] | None:
    """The pooled statistics of `episodes`, which v2.1 gives, or else those of the whole, or None."""
    with suppress(MissingFileError):
        if episodes is not None:
            return _by_episode(folder.open("meta/episodes_stats.jsonl"), episodes)
    with suppress(MissingFileError):
        source = folder.open("meta/stats.json")
        return _features(read_json(source), source.name)
    return None


def _by_episode(source: Source, episodes: list[int]) -> dict[str, FeatureStats]:
    rows, by_key = read_json_lines(source), defaultdict(list)
    for line, row in rows.items():
        where = f"{source.name}, line {line}"
        for key, stats in _features(row.get("stats"), where).items():
            if lacking := {"min", "max", "mean", "std", "count"} - stats.keys():
                raise BadValueError(f"{where}: {key!r} has no {min(lacking)!r}. {_REMEDY}")
            by_key[key].append(stats)
    whole = [row.get("episode_index") for row in rows.values() if len(row["stats"]) == len(by_key)]
    covered = {number for number in whole if isinstance(number, int | float)}.intersection(episodes)
    if not len(covered) == len(episodes) == len(rows):
        message = (
            f"{source.name} covers {len(covered)} of {counted(len(episodes), 'episode')} in "
            f"{counted(len(rows), 'line')}, so what is pooled is not the dataset's. {_REMEDY}"
        )
        warnings.warn(printable(message), stacklevel=5)
    pooled = {}
    for key, parts in by_key.items():
        try:
            pooled[key] = _pooled(parts)
        except ValueError:
            raise BadValueError(
                f"{source.name}: the statistics of {key!r} differ in shape. {_REMEDY}"
            ) from None
    return pooled


def _features(by_key: Any, where: str) -> dict[str, FeatureStats]:
    def entries(value: Any, what: str) -> Any:
        if not isinstance(value, dict):
            raise BadValueError(f"{where}: {what} is {as_json(value)}, where an object is needed. {_REMEDY}")
        return value.items()

    return {
        key: {
            name: _array(value, f"{where}: the {name} of {key!r}")
            for name, value in entries(stats, repr(key))
        }
        for key, stats in entries(by_key, "'stats'")
    }


def _array(value: Any, what: str) -> NDArray[Any]:
    with suppress(ValueError):
        if (array := np.atleast_1d(np.array(value))).dtype.kind in "fiub":
            return array
    odd = (each for each in np.array(value, object).ravel() if not isinstance(each, int | float))
    raise BadValueError(f"{what} holds {as_json(next(odd, value))}, where a number is needed. {_REMEDY}")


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
        if name[:1] == "q" and name[1:].isdigit():
            pooled[name] = values.min(axis=0) if int(name[1:]) <= 50 else values.max(axis=0)
    return pooled
