"""Reading the statistics that a LeRobot dataset stores."""

import re
from collections import defaultdict
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.errors import BadValueError, MissingFileError, counted, errors_within, warn_of
from framefeed.formats.lerobot_base.files import as_json, bad_metadata, read_json, read_json_lines
from framefeed.samples.stats import pooled
from framefeed.storage.source import Folder, Source

FeatureStats: TypeAlias = dict[str, NDArray[Any]]
_REMEDY = "Compute the statistics again."


class StoredStats(NamedTuple):
    by_feature: dict[str, FeatureStats]
    is_stale: bool = False
    """Whether they were computed from other rows than the dataset has."""


def read_stats(folder: Folder, episodes: list[int] | None, features: Container[str]) -> StoredStats | None:
    """The pooled statistics of `episodes`, which v2.1 gives, or else those of the whole, or None.

    Faulty ones are dropped, unless they are of `features`.
    """
    with suppress(MissingFileError):
        if episodes is not None:
            return _by_episode(folder.open("meta/episodes_stats.jsonl"), episodes, features)
    with suppress(MissingFileError):
        source = folder.open("meta/stats.json")
        return StoredStats(parse_stats(read_json(source), source.name, features))
    return None


def parse_stats(content: dict[str, Any], name: str, features: Container[str]) -> dict[str, FeatureStats]:
    with errors_within(name, file=name):
        return _features(content, features)


def _bad(cause: str) -> BadValueError:
    return BadValueError(cause, kind="bad_stats", remedy=_REMEDY)


def _unless_unused(key: str, features: Container[str]) -> AbstractContextManager[None]:
    return suppress(BadValueError) if key not in features else nullcontext()


def _by_episode(source: Source, episodes: list[int], features: Container[str]) -> StoredStats:
    rows, by_key = read_json_lines(source), defaultdict(list)
    for line, row in rows.items():
        with errors_within(f"{source.name}, line {line}", file=source.name):
            for key, stats in _features(row.get("stats"), features).items():
                with _unless_unused(key, features):
                    if lacking := {"min", "max", "mean", "std", "count"} - stats.keys():
                        raise _bad(f"{key!r} has no {min(lacking)!r}.")
                    by_key[key].append(stats)
    keys = {key for key in by_key if key in features}
    whole = [row.get("episode_index") for row in rows.values() if keys <= row["stats"].keys()]
    covered = {number for number in whole if isinstance(number, int | float)}.intersection(episodes)
    if is_stale := not len(covered) == len(episodes) == len(rows):
        cause = (
            f" covers {len(covered)} of {counted(len(episodes), 'episode')} in "
            f"{counted(len(rows), 'line')}, so the columns' statistics are computed from the rows"
        )
        warn_of(bad_metadata(source.name, cause, _REMEDY, "partial_stats"), stacklevel=5)
    whole_stats = {}
    for key, parts in by_key.items():
        try:
            whole_stats[key] = _of_all_episodes(parts)
        except ValueError:
            if key in features:
                cause = f": the statistics of {key!r} differ in shape"
                raise bad_metadata(source.name, cause, _REMEDY, "bad_stats") from None
    return StoredStats(whole_stats, is_stale)


def _features(by_key: Any, features: Container[str]) -> dict[str, FeatureStats]:
    def entries(value: Any, what: str) -> Any:
        if not isinstance(value, dict):
            raise _bad(f"{what} is {as_json(value)}, where an object is needed.")
        return value.items()

    parsed = {}
    for key, stats in entries(by_key, "'stats'"):
        with _unless_unused(key, features):
            named = entries(stats, repr(key))
            parsed[key] = {name: _array(value, f"the {name} of {key!r}") for name, value in named}
    return parsed


def _array(value: Any, what: str) -> NDArray[Any]:
    with suppress(ValueError):
        if (array := np.atleast_1d(np.array(value))).dtype.kind in "fiub":
            return array
    odd = (each for each in np.array(value, object).ravel() if not isinstance(each, int | float))
    raise _bad(f"{what} holds {as_json(next(odd, value))}, where a number is needed.")


def _of_all_episodes(parts: list[FeatureStats]) -> FeatureStats:
    quantiles = [name for name in parts[0] if re.fullmatch(r"q\d+", name) and all(name in p for p in parts)]
    names = ["min", "max", "mean", "std", "count", *quantiles]
    stacked = {name: np.stack([part[name] for part in parts]) for name in names}
    counts = stacked.pop("count")
    weights, total = counts.reshape(-1, *[1] * (stacked["mean"].ndim - 1)), counts.sum(axis=0)
    return dict.fromkeys(names, total) | pooled(stacked, weights, total)
