"""Each episode's length and first `index`, where the layout says them twice. Settled on opening."""

from collections.abc import Callable

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import warn_of
from framefeed.formats.lerobot.episodes import EpisodeTable
from framefeed.formats.lerobot.files import bad_metadata

_RANGE = ("dataset_from_index", "dataset_to_index")


def numbered_by_length(episodes: EpisodeTable) -> EpisodeTable:
    lengths = episodes._numbers("length").clip(0)
    return _with_ranges(episodes, lengths.cumsum() - lengths, lengths)


def numbered_v3(episodes: EpisodeTable, count_rows: Callable[[IntArray], IntArray]) -> EpisodeTable:
    """`count_rows` gives the rows that the data files hold of the entries at some positions."""
    name, numbers = episodes._name, episodes._numbers("episode_index")
    has_ranges = set(_RANGE) <= set(episodes.column_names)
    for refusal in episodes._refusals(_RANGE if has_ranges else ["length"], np.arange(len(numbers))):
        assert refusal.episode is not None
        episodes._faults.setdefault(refusal.episode, refusal)
    if not has_ranges:
        return numbered_by_length(episodes)
    firsts, stops = map(episodes._numbers, _RANGE)
    for at in np.flatnonzero(stops < firsts).tolist():
        cause = f": episode {numbers[at]} has rows {firsts[at]} to {stops[at]}"
        remedy = "Correct its dataset_from_index or dataset_to_index."
        episodes._faults.setdefault(int(numbers[at]), bad_metadata(name, cause, remedy).at(numbers[at]))
    has_range = (firsts >= 0) & (stops >= firsts)
    declared = episodes._numbers("length") if "length" in episodes.column_names else np.full(len(numbers), -1)
    lengths = np.where(has_range, stops - firsts, declared.clip(0))
    if len(disputed := np.flatnonzero((declared != lengths) & (declared >= 0))):
        is_right = count_rows(disputed) == declared[disputed]
        lengths[disputed[is_right]] = declared[disputed[is_right]]
        at, others = disputed[0], f" In all, {len(disputed)} episodes disagree so." * (len(disputed) > 1)
        which = "The data file confirms the length" if is_right[0] else "As in lerobot, the rows count"
        cause = (
            f": episode {numbers[at]} has length {declared[at]}, but rows {firsts[at]} to {stops[at]}."
            f"{others} {which}"
        )
        warn_of(bad_metadata(name, cause, "Correct the other.", "wrong_length").at(numbers[at]), stacklevel=4)
    summed = lengths.cumsum() - lengths
    firsts = np.where(firsts < 0, summed, firsts)
    return _with_ranges(episodes, _without_overlaps(name, numbers, firsts, lengths), lengths)


def _without_overlaps(name: str, numbers: IntArray, firsts: IntArray, lengths: IntArray) -> IntArray:
    """Samplers draw from these ranges, so no row may be in two. Only an unlisted episode explains a gap."""
    order = np.flatnonzero(lengths)
    order = order[firsts[order].argsort(kind="stable")]
    gaps = firsts[order] - np.append(0, (firsts + lengths)[order])[:-1]
    lists_all = numbers[-1] == len(numbers) - 1
    if not (wrong := gaps != 0 if lists_all else gaps < 0).any():
        return firsts
    summed: IntArray = lengths.cumsum() - lengths
    at = int((firsts != summed).argmax()) if lists_all else int(order[wrong.argmax()])
    cause = (
        f": the episodes' ranges of rows {'overlap' if (gaps < 0).any() else 'leave gaps'}. Episode "
        f"{numbers[at]} starts at {firsts[at]}, after episodes that hold {summed[at]} rows. meta.episodes "
        "gives ranges that follow one another, so that a sampler draws each row once"
    )
    remedy = "Correct dataset_from_index and dataset_to_index."
    warn_of(bad_metadata(name, cause, remedy, "wrong_range").at(numbers[at]), stacklevel=5)
    return summed


def _with_ranges(episodes: EpisodeTable, firsts: IntArray, lengths: IntArray) -> EpisodeTable:
    return episodes._with({"length": lengths} | dict(zip(_RANGE, (firsts, firsts + lengths))))
