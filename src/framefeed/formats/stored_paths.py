"""`cameras=`, `features=` and `task=`, for the formats whose episodes hold arrays under paths."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, of_kind, one_for_each
from framefeed.dataset.options import Options
from framefeed.errors import BadTypeError, BadValueError, counted
from framefeed.samples.array_column import check_widening
from framefeed.samples.meta import Feature, column_feature
from framefeed.samples.source import INDEX_COLUMNS

Features: TypeAlias = Mapping[str, str | Sequence[str]] | None
Task: TypeAlias = str | Sequence[str] | None

_TAKEN = {*INDEX_COLUMNS, "task"}
_LIKE_A_PATH = re.compile(r"\S*[/_]\S*|(task|instruction|prompt)s?|lang|language")


class Stored(NamedTuple):
    """What an episode holds under one path."""

    kind: Literal["camera", "numbers", "text", "unreadable"]
    dtype: str = "string"
    """NumPy's name, for numbers."""
    shape: tuple[int | None, ...] = ()
    """That of one row. An axis is None if its length differs from row to row."""

    @property
    def is_array(self) -> bool:
        """Whether its rows are numbers of one shape. Other columns are lists."""
        return self.kind == "numbers" and None not in self.shape


def paths_in(given: Any) -> list[str]:
    """The paths that `cameras` or `features` names. `ItemKeys` refuses their wrong forms."""
    if isinstance(given, str) or not isinstance(given, Collection):
        return [given] if isinstance(given, str) else []
    values = given.values() if isinstance(given, Mapping) else given
    listed = (each if isinstance(each, list | tuple) else [each] for each in values)
    return [path for paths in listed for path in paths if isinstance(path, str)]


def with_stored_fields(own: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """`meta.episodes`, from the fields that every dataset has and those that the files hold."""
    return {f"stored/{name}" if name in own else name: each for name, each in stored.items()} | dict(own)


class ItemKeys:
    """The stored paths that each key of the items comes from. Immutable, and pickles.

    By default the items have every camera and every array of numbers, each under its path. A path that
    items use for something else, such as "timestamp", is read only if `features` gives it another key.

    Attributes:
        cameras: From item key to path.
        features: From item key to one path, or to several whose numbers are joined.
        column_paths: The paths that the columns come from, without those that `columns=` leaves out.
        task_path: The path of the text that is the task, or None if `sentences` gives the tasks.
        unread_cameras: For the `Description`.
    """

    def __init__(
        self,
        name: str,
        stored: Mapping[str, Stored],
        options: Options,
        features: Features,
        task: Task,
        usual_tasks: Sequence[str] = (),
        other_paths: Iterable[str] = (),
    ) -> None:
        """Where `task` is None, the first of `usual_tasks` that is the path of some text stands for it.

        `other_paths` has what is stored but has no row for each step, such as attributes.
        """
        self._name, self._stored = name, dict(stored)
        available = [path for path, each in stored.items() if each.kind == "camera"]
        self.cameras = options.chosen_cameras(available, name)
        new_names = {path: key for key, path in self.cameras.items()}
        self.unread_cameras = {path: new_names.get(path) for path in available if path not in self.cameras}

        of_kind("features", features, Mapping, 'a dict, such as {"state": ["obs/joints", "obs/gripper"]}')
        if features is None:
            free = (path for path in stored if path not in _TAKEN and path not in self.cameras)
            features = {path: path for path in free if stored[path].kind == "numbers"}
        self.features = {key: self._paths(key, given) for key, given in features.items()}
        for key in (_TAKEN & {*self.cameras, *self.features}) | (self.cameras.keys() & self.features.keys()):
            raise BadValueError(f"{name}: items use the key {key!r} for something else.", remedy="Rename it.")
        wanted = [options.columns] if isinstance(options.columns, str) else options.columns
        keys = [key for key in self.features if not isinstance(wanted, Collection) or key in wanted]
        self.column_paths = list(dict.fromkeys(path for key in keys for path in self.features[key]))

        texts = [path for path, each in stored.items() if each.kind == "text" and not each.shape]
        self._task = next((path for path in usual_tasks if path in texts), "") if task is None else task
        self.task_path = self._task if isinstance(self._task, str) and self._task in texts else None
        # A mistyped path must not become every item's sentence.
        names = {*stored, *(path.rpartition("/")[2] for path in {*texts, *other_paths})}
        if isinstance(task, str) and not self.task_path and (task in names or _LIKE_A_PATH.fullmatch(task)):
            raise self._no_such("text", task, texts, " A sentence with no spaces goes in a list by episode.")

    def _no_such(self, noun: str, path: str, known: list[str], hint: str = "") -> BadValueError:
        near = [] if path in self._stored else difflib.get_close_matches(path[:200], known, 1)
        return BadValueError(
            f"{self._name} has no {noun} that can be read at {path!r:.200}.",
            kind="missing_column",
            remedy=(f"Did you mean {near[0]!r}?" if near else f"Choose from {known}.") + hint,
        )

    def _paths(self, key: Any, given: Any) -> tuple[str, ...]:
        paths = tuple(given) if isinstance(given, list | tuple) and given else (given,)
        if not all(isinstance(each, str) for each in (key, *paths)):
            raise BadTypeError(f"features must map a key to a path or a list of paths, not {given!r:.200}.")
        for path in paths:
            if path not in self._stored or self._stored[path].kind not in ("numbers", "text"):
                known = [each for each, found in self._stored.items() if found.kind in ("numbers", "text")]
                raise self._no_such("numbers or text", path, known)
            if len(paths) > 1 and not self._stored[path].is_array:
                cause = f"{self._name}: {key!r} cannot join {path!r}, which is not numbers of one shape."
                raise BadValueError(cause, kind="bad_column", remedy="Give it a key of its own.")
        return paths

    def _form(self, key: str) -> Stored:
        first, *others = parts = [self._stored[path] for path in self.features[key]]
        if not others:
            return first
        width = sum(math.prod(length or 0 for length in each.shape) for each in parts)
        return Stored("numbers", np.result_type(*(each.dtype for each in parts)).name, (width,))

    @property
    def column_features(self) -> dict[str, Feature]:
        """The columns as `meta.features` describes them."""
        forms: dict[str, Any] = {key: self._form(key) for key in self.features}
        return {key: column_feature(each.dtype, each.shape) for key, each in forms.items()}

    def column(self, key: str, rows: IntArray, read: Callable[[str], Any]) -> Any:
        """A key's values. `read` gives a path's fresh values at these rows, as `SampleSource.column` does."""
        if len(paths := self.features[key]) == 1:
            return read(paths[0])
        parts = [each.reshape(*rows.shape, math.prod(each.shape[rows.ndim :])) for each in map(read, paths)]
        joined: NDArray[Any] = np.concatenate(parts, axis=-1)
        for part in parts:
            check_widening(part, joined.dtype, f"{self._name}: {key!r}")
        return joined

    def sentences(self, episodes: int) -> list[str]:
        """Each episode's task, where there is no `task_path`."""
        tasks = one_for_each(self._task, episodes)
        if len(tasks) != episodes or not all(isinstance(each, str) for each in tasks):
            count = counted(episodes, "episode")
            raise BadValueError(f"task must be a path, a sentence, or a list of sentences for the {count}.")
        return list(map(str, tasks))
