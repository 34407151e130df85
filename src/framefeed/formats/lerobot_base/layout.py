"""What the metadata says of a dataset, and which of its episodes and cameras are read."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from framefeed.arguments import IntArray
from framefeed.errors import BadIndexError, BadTypeError, BadValueError, FramefeedError, warn_of
from framefeed.formats.lerobot_base.episodes import EpisodeList
from framefeed.formats.lerobot_base.files import bad_metadata
from framefeed.formats.lerobot_base.info import Info, check_feature
from framefeed.formats.lerobot_base.tasks import TaskList


class Layout:
    """The metadata as the readers use it. Users get a `meta` that is made from it."""

    def __init__(
        self,
        name: str,
        is_remote: bool,
        info: Info,
        info_name: str,
        episodes: EpisodeList,
        tasks: TaskList,
        why_partial: str = "",
    ) -> None:
        """`why_partial` says why the storage may lack some of the dataset, if it may."""
        self.name, self.is_remote, self.info, self.info_name = name, is_remote, info, info_name
        self.episodes, self.tasks, self._why_partial = episodes, tasks, why_partial
        self.is_v3: bool = info["codebase_version"] == "v3.0"
        self.fps: float = info["fps"]
        self.features = dict(info["features"])
        self.stored_cameras = self.camera_keys
        self.renamed: dict[str, str] = {}
        """From each chosen camera's name to its stored key. It is empty unless one has a new name."""

    def _keys(self, *dtypes: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature["dtype"] in dtypes]

    @property
    def camera_keys(self) -> list[str]:
        return self._keys("video", "image")

    @property
    def video_keys(self) -> list[str]:
        return self._keys("video")

    @property
    def image_keys(self) -> list[str]:
        return self._keys("image")

    def choose_cameras(self, names: Mapping[str, str]) -> None:
        """Keep these cameras, by name and stored key, and forget the others with all their faults."""
        stored = self.features
        for key in names.values():
            check_feature(key, stored[key], self.info_name)
        self.features, in_order = {}, iter(names)
        for key, feature in stored.items():
            if key not in self.stored_cameras:
                self.features[key] = feature
            for name in islice(in_order, list(names.values()).count(key)):
                self.features[name] = stored[names[name]]
        if any(name != key for name, key in names.items()):
            self.renamed = dict(names)

    def stored_key(self, key: str) -> str:
        return self.renamed.get(key, key)

    @property
    def total_frames(self) -> int:
        return int(self.episodes.numbers("length").sum())

    def wrong_totals(self, *nouns: str) -> Iterator[FramefeedError]:
        """A fault for each of "frames", "episodes" and "tasks" that info.json miscounts."""
        found = {
            "frames": self.total_frames,
            "episodes": len(self.episodes),
            "tasks": len(self.tasks.numbers),
        }
        for noun in () if self.episodes.faults else nouns:  # An entry that cannot be used has no length.
            if (declared := self.info.get(f"total_{noun}", count := found[noun])) != count:
                cause = f" counts {declared!r:.80} {noun}, but the lists hold {count}. Only those are read"
                remedy = self._why_partial.strip() or f"Correct total_{noun}."
                yield bad_metadata(self.info_name, cause, remedy, "wrong_total")

    def no_stats(self) -> FramefeedError:
        file = "episodes_stats.jsonl" if self.info["codebase_version"] == "v2.1" else "stats.json"
        cause = " does not exist, so there are no statistics for a policy to normalise with"
        return bad_metadata(f"{self.name}/meta/{file}", cause, "Restore it, or compute them.", "no_stats")

    def offset_faults(self, camera: str, positions: IntArray) -> Iterator[FramefeedError]:
        """A fault for each of these episodes whose entry does not say where it is in a camera's videos."""
        episodes, prefix = self.episodes, f"videos/{self.stored_key(camera)}/"
        columns = [prefix + name for name in ("chunk_index", "file_index", "from_timestamp")]
        if len(episodes) == 1:  # A lone episode may do without them.
            columns = [each for each in columns if each in episodes.column_names]
        return episodes.number_faults(columns if self.is_v3 else [], positions)

    @cached_property
    def _episode_numbers(self) -> IntArray:
        return self.episodes.numbers("episode_index")

    def position_of(self, episode: Any) -> int:
        """An episode's place in the list. A negative number counts from the end."""
        numbers, number = self._episode_numbers, episode_number(episode)
        position = number + len(numbers) if number < 0 else int(numbers.searchsorted(number))
        if not 0 <= position < len(numbers) or 0 <= number != numbers[position]:
            raise BadIndexError(
                f"{self.name}: there is no episode {number}. It has episodes {numbers[0]} to {numbers[-1]}."
            )
        return position


def episode_number(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise BadTypeError(f"An episode's number must be an integer, not {value!r:.200}.") from None


def numbered_files(layout: Layout, stored_key: str | None) -> tuple[IntArray, IntArray]:
    """The distinct (chunk, file) pairs of the data files or a camera's videos, and each episode's pair."""
    episodes, prefix = layout.episodes, f"videos/{stored_key}/" if stored_key else "data/"
    names = episodes.column_names
    is_listed = f"{prefix}file_index" in names and (stored_key or "data/chunk_index" in names)
    if not layout.is_v3:
        files = episodes.numbers("episode_index")
        chunks = files // layout.info["chunks_size"]
    elif is_listed or (stored_key and len(episodes) > 1):
        chunks, files = (episodes.numbers(f"{prefix}{part}_index") for part in ("chunk", "file"))
    else:
        # A lone episode can only be in the first file. For rows, the file's own content confirms it.
        chunks = files = np.zeros(len(episodes), np.int64)
    order = np.lexsort((files, chunks))
    pairs = np.stack([chunks, files], axis=1)[order]
    is_new = np.append(True, (pairs[1:] != pairs[:-1]).any(axis=1))
    of_episode = np.empty_like(order)
    of_episode[order] = is_new.cumsum() - 1
    return pairs[is_new], of_episode


class Selection:
    """Chosen episodes in stored order. A slot counts them from 0, and a row counts their samples from 0."""

    def __init__(
        self,
        layout: Layout,
        episodes: Iterable[int] | None = None,
        accepted: Callable[[list[int]], list[int]] | None = None,
    ) -> None:
        """`accepted` gives those of some episodes that pass the user's filter."""
        numbers, lengths = layout.episodes.numbers("episode_index"), layout.episodes.numbers("length")
        try:
            self.asked = None if episodes is None else list(map(_episode_number, episodes))
        except TypeError:
            raise BadTypeError(f"episodes must be a list of episode numbers, not {episodes!r}.") from None
        chosen = np.ones(len(numbers), bool)
        if self.asked is not None:
            absent = set(self.asked).difference(numbers.tolist())
            self.asked = [number for number in dict.fromkeys(self.asked) if number not in absent]
            chosen = np.isin(numbers, self.asked)
            if absent and self.asked:
                cause = f"{layout.name} has no episodes {sorted(absent)}, so they are left out."
                warn_of(BadValueError(cause, kind="no_episode", file=layout.episodes.name), stacklevel=3)
        if accepted is not None:
            self.asked = accepted(numbers[chosen].tolist())
            chosen = np.isin(numbers, self.asked)
        for number, fault in layout.episodes.faults.items():
            if chosen[numbers.searchsorted(number)]:
                raise fault.at(number)
        positions = np.flatnonzero(chosen & (lengths > 0))
        firsts = layout.episodes.numbers("dataset_from_index")
        self.positions: IntArray = positions[firsts[positions].argsort(kind="stable")]
        """By slot, the position in the list of episodes."""
        if not len(self.positions):
            raise BadValueError(
                f"{layout.name}: episodes= and episode_filter= match no episode that has frames. "
                f"The dataset has episodes {numbers[0]} to {numbers[-1]}.",
                kind="no_episode",
                file=layout.episodes.name,
            )
        self.numbers: IntArray = numbers[self.positions]
        self.edges: IntArray = np.concatenate(([0], lengths[self.positions].cumsum()))
        """By slot, the first row, and then the number of rows."""
        self.first_indexes: IntArray = firsts[self.positions]

    def slots_of(self, rows: IntArray) -> IntArray:
        return self.edges.searchsorted(rows, "right") - 1


class RowOfIndex(Mapping[int, int]):
    """From the whole dataset's `index` to the row, with no entry for each frame."""

    def __init__(self, selection: Selection) -> None:
        self._firsts, self._edges = selection.first_indexes, selection.edges

    def __getitem__(self, index: int) -> int:
        slot = int(self._firsts.searchsorted(index, "right")) - 1
        row = int(self._edges[slot] + index - self._firsts[slot])
        if slot < 0 or row >= self._edges[slot + 1]:
            raise KeyError(index)
        return row

    def __iter__(self) -> Iterator[int]:
        for first, length in zip(self._firsts.tolist(), np.diff(self._edges).tolist()):
            yield from range(first, first + length)

    def __len__(self) -> int:
        return int(self._edges[-1])


def _episode_number(given: Any) -> int:
    """A list of booleans is meant as a mask, and would choose episodes 0 and 1."""
    if isinstance(given, bool) or str(getattr(given, "dtype", "")).endswith("bool"):
        raise TypeError
    return operator.index(given)
