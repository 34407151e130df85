"""The episodes of all of a dataset's files: which are chosen, what they hold, and whether they agree."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from framefeed.arguments import checked_indices, of_kind
from framefeed.codecs.stream import MAX_PACKETS
from framefeed.errors import BadValueError, warn_of
from framefeed.executor import map_parallel
from framefeed.formats.hdf5.arrays import Array
from framefeed.formats.hdf5.files import Files, Member
from framefeed.formats.hdf5.images import is_usual_camera, picture_shape
from framefeed.formats.hdf5.index import file_index
from framefeed.formats.hdf5.layouts import Episode, episodes_in, in_split, misnamed_episodes, split_names
from framefeed.formats.hdf5.library import bad_file
from framefeed.formats.stored_paths import Stored
from framefeed.progress import progress

MAX_CONSTANT_ROWS = 16
"""An array with more rows than this is never taken for a constant, such as a camera's matrix."""


class Found(NamedTuple):
    """An episode, with its number in the split and its file."""

    number: int
    member: Member
    file: str
    episode: Episode

    def fault(self, cause: str, kind: str, remedy: str) -> BadValueError:
        place = f"{self.file}: in {self.episode.group!r}," if self.episode.group else f"{self.file}:"
        error = BadValueError(f"{place} {cause}.", kind=kind, file=self.file, remedy=remedy)
        error.episode = self.number
        return error


def find_episodes(files: Files, split: str | None, numbers: Iterable[int] | None) -> tuple[list[Found], int]:
    """The chosen episodes that have steps, and how many the split has in all."""
    of_kind("split", split, str, "the name of a split")
    members = [each for each in files.members if split in each.relative.split("/")[:-1]]
    members, within = (members, None) if members else (files.members, split)

    def episodes_of(member: Member) -> list[tuple[Member, str, Episode]]:
        episodes = episodes_in(index := file_index(file := member.open()))
        if not episodes:
            raise bad_file(file, "it holds no arrays of numbers or pictures", "wrong_format", "Leave it out.")
        if others := misnamed_episodes(index, episodes):
            cause = f"the groups {others!r:.200} are left out, since they are not named as its episodes are"
            remedy = f"To read them, name them like {episodes[0].group!r}."
            warn_of(bad_file(file, cause, "bad_metadata", remedy))
        if within is not None:
            if within not in (names := split_names(index, episodes)):
                remedy = f"Pass split= as one of {names}." if names else "It has none, so leave split= out."
                raise bad_file(file, f"there is no split {within!r:.200}", "bad_metadata", remedy)
            episodes = in_split(file, index, episodes, within)
        advance(1)
        return [(member, file.name, each) for each in episodes]

    with progress(f"Opening {files.name}", len(members)) as advance:
        by_file = map_parallel("open", files.open_width(), episodes_of, members)
    found = [Found(number, *each) for number, each in enumerate(each for part in by_file for each in part)]
    total = len(found)
    if numbers is not None:
        found = [
            found[number] for number in np.unique(checked_indices(numbers, total, files.name, "episode"))
        ]
    if not (found := [each for each in found if each.episode.usual_length]):
        cause = f"{files.name}: the chosen episodes have no steps."
        raise BadValueError(cause, kind="wrong_length", file=files.name, remedy="Choose others.")
    return found, total


def stored_paths(found: list[Found], cameras: list[str], features: list[str]) -> dict[str, Stored]:
    """What any episode has for each step, by path. The user has named `cameras` and `features` as such."""
    by_path: dict[str, list[Array]] = defaultdict(list)
    for each in found:
        for path, array in each.episode.arrays.items():
            by_path[path].append(array)
    usual = {each.episode.usual_length for each in found}
    stored = {}
    for path, arrays in sorted(by_path.items()):
        length, *others = {array.shape[0] for array in arrays}
        is_constant = not others and length <= min(MAX_CONSTANT_ROWS, max(usual) // 2)
        is_column = path in features and path not in cameras and not any(each.image for each in arrays)
        if not is_column and any(map(picture_shape if path in cameras else is_usual_camera, arrays)):
            stored[path] = Stored("camera")
        elif not is_constant:
            stored[path] = _column(arrays)
    return stored


def _column(arrays: list[Array]) -> Stored:
    """Shapes may differ by episode, as the simulator's states do between LIBERO's tasks."""
    if all(each.dtype[1] == "S" and set(each.shape[1:]) <= {1} for each in arrays):
        return Stored("text")
    if any(each.is_variable or each.dtype[1] in "SV" for each in arrays):
        return Stored("unreadable")
    dtype, shapes = np.result_type(*{each.dtype for each in arrays}), {each.shape[1:] for each in arrays}
    if len(set(map(len, shapes))) > 1:
        return Stored("numbers", dtype.name, (None,))
    sides = map(set, zip(*shapes))
    return Stored("numbers", dtype.name, tuple(each.pop() if len(each) == 1 else None for each in sides))


def checked_length(found: Found, paths: Mapping[str, Stored]) -> int:
    """The episode's steps. It must have all of these paths, each with a row for every step."""
    episode, remedy = (
        found.episode,
        "Leave the array out with cameras= or features=, or the episode with episodes=.",
    )
    for path, stored in paths.items():
        if path not in episode.arrays:
            raise found.fault(f"{path!r} is absent, though other episodes have it", "missing_column", remedy)
        if stored.kind == "camera" and not picture_shape(episode.arrays[path]):
            raise found.fault(
                f"{path!r} holds no pictures, as it does in other episodes", "bad_column", remedy
            )
    lengths = {episode.lengths[path]: path for path in paths}
    length = episode.usual_length if episode.usual_length in lengths or not lengths else max(lengths)
    for other in lengths.keys() - {length}:
        cause = f"{lengths[other]!r} has a length of {other}, but {lengths[length]!r} has {length}"
        raise found.fault(cause, "wrong_length", remedy)
    if not 0 < length <= MAX_PACKETS:
        cause = f"there are {length} steps, where an episode has from 1 to {MAX_PACKETS}"
        raise found.fault(cause, "too_large" if length else "wrong_length", remedy)
    return length
